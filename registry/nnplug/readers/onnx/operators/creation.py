"""Operators that make a tensor from a few numbers."""

import math
from typing import Final

import numpy as np

from nnplug.graphs import compositions
from nnplug.graphs.stand_ins import standard
from nnplug.graphs.symbols import is_symbolic
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, UnsupportedConstant, Value, translates
from nnplug.readers.onnx.operators.movement import expand
from nnplug.readers.onnx.tensors import ELEMENT_TYPES, data_type
from nnplug_spec import (
    DYNAMIC,
    ComparisonOperation,
    DataType,
    LayerValidationError,
    ReduceOperation,
    Tensor,
    TensorInfo,
)

_LITERALS: Final[dict[str, type]] = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@translates("Constant")
def constant(op: Operator) -> Value:
    require(len(op.attributes) == 1, "it must have exactly one value")
    ((kind, given),) = op.attributes.items()
    value = np.asarray(given, _LITERALS.get(kind))
    try:
        return op.builder.constant(value, name=op.node.outputs[0])
    except LayerValidationError:
        return UnsupportedConstant(value)


@translates("ConstantOfShape")
def constant_of_shape(op: Operator, shape: Tensor) -> Tensor:
    return expand(op, op.constant(np.reshape(op.get("value", np.float32(0)), ())), shape)


@translates("Shape")
def shape_of(op: Operator, x: Tensor) -> Tensor:
    return op.take(op.shape_of(x), 0, slice(op.get("start"), op.get("end")))


@translates("Size")
def size_of(op: Operator, x: Tensor) -> Tensor:
    if x.info.is_dynamic:
        return op.reduce(ReduceOperation.PROD, op.shape_of(x), [0])
    return op.indices(x.info.size)


@translates("Range")
def number_range(op: Operator, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = start, limit, delta
    require(all(t.info.size == 1 for t in bounds), "start, limit and delta must be scalars")
    if any(op.draft.known(tensor) is None for tensor in bounds):
        return op.stand_in(bounds, TensorInfo([DYNAMIC], start.dtype))[0]
    first, end, step = map(op.scalar, bounds)
    require(step != 0, "delta is 0")
    if is_symbolic([first, end, step]):
        return compositions.symbolic_range(op, first, end, step, start.dtype)
    if start.dtype.is_float:
        # The quotient is rounded as the type would round it: 0 to 1 by 0.1 has ten elements.
        real = np.float64 if start.dtype is DataType.FLOAT64 else np.float32
        count = math.ceil((real(end) - real(first)) / real(step))
    else:
        count = len(range(first, end, step))
    op.reserve_table([count])
    return op.constant(first + step * np.arange(count), start.dtype)


@translates("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", stand_in=True)
def random_numbers(op: Operator, like: Tensor | None = None) -> Tensor:
    if like is None:
        like = op.zeros(op["shape"], data_type(op["dtype"]))
    code = op.get("dtype", ELEMENT_TYPES[like.dtype])
    output = TensorInfo(like.shape, data_type(code))
    require(output.dtype.is_float, f"it cannot draw numbers of type {output.dtype.name}")
    name = op.node.type.removesuffix("Like") + "Like"
    return op.emit(standard(name, [like.info], [output], {**op.attributes, "dtype": code}), like)


@translates("EyeLike")
def eye_like(op: Operator, x: Tensor) -> Tensor:
    rows, columns = x.shape
    op.reserve_table(x.shape)
    dtype = data_type(op["dtype"]) if op.get("dtype") else x.dtype
    if is_symbolic(x.shape):
        above = op.sub(op.positions(columns), op.positions(rows, 0, 2))
        return op.cast(op.compare(ComparisonOperation.EQUAL, above, op["k"]), dtype)
    return op.constant(np.eye(rows, columns, op["k"], bool), dtype)


@translates("OneHot")
def one_hot(op: Operator, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count = math.floor(op.scalar(depth))
    if indices.dtype is not DataType.UNSIGNED64:
        indices = op.cast(indices, DataType.SIGNED64)
    negative = op.compare(ComparisonOperation.LESS, indices, 0)
    indices = op.select(negative, op.add(indices, count), indices)
    off, on = op.take(values, 0, 0), op.take(values, 0, 1)
    return compositions.one_hot(op, indices, count, op["axis"], on, off)
