"""Operators that read shapes, change them, or make tensors from them."""

import math

import numpy as np

from nnplug.graphs import compositions
from nnplug.graphs.shapes import normalize_axis
from nnplug.graphs.symbols import is_symbolic
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.table import reads
from nnplug_spec import DYNAMIC, BroadcastTo, DataType, Reshape, Shape, Tensor, TensorInfo
from nnplug_spec.layers.base import broadcast

_ONNX_FLOAT32 = 1


@reads("SHAPE")
def shape(op: Operation) -> Tensor:
    x = op.real_part()
    if x.info.is_dynamic:
        return op.onnx("Shape", [x], [TensorInfo([x.info.rank], DataType.SIGNED64)])[0]
    return op.indices(x.shape)


@reads("RANK")
def rank(op: Operation) -> Tensor:
    return op.constant(np.int32(op.real_part().info.rank))


@reads("BROADCAST_ARGS")
def broadcast_args(op: Operation) -> Tensor:
    return op.indices(broadcast(op.integers(0), op.integers(1)))


@reads("RESHAPE", by_parts=True)
def reshape(op: Operation) -> Tensor:
    x = op.input()
    if not (op.has(1) and op.input(1).info.rank == 1):
        # Old files give the shape as an option, in which [0] means a scalar.
        lengths: Shape = op.option("new_shape", ())
        lengths = () if lengths == (0,) else lengths
    elif x.info.is_dynamic and not op.input(1).is_constant:
        lengths = op.outputs[0].signature
    else:
        lengths = op.integers(1)
    if DYNAMIC not in lengths and math.prod(lengths) != x.info.size:
        # A converter may freeze a batch of 1 into the shape, yet declare that axis open.
        signature = op.outputs[0].signature
        lengths = signature if signature.count(DYNAMIC) == 1 else lengths
    return op.main(Reshape(lengths), x)


@reads("SQUEEZE", by_parts=True)
def squeeze(op: Operation) -> Tensor:
    x = op.input()
    axes = {normalize_axis(axis, x.info.rank) for axis in op.option("squeeze_dims", ())}
    axes = axes or {axis for axis, length in enumerate(x.shape) if length == 1}
    return op.main(Reshape(n for axis, n in enumerate(x.shape) if axis not in axes), x)


@reads("EXPAND_DIMS", by_parts=True)
def expand_dims(op: Operation) -> Tensor:
    x = op.input()
    axis = normalize_axis(op.scalar(1), x.info.rank + 1)
    return op.main(Reshape((*x.shape[:axis], 1, *x.shape[axis:])), x)


@reads("BROADCAST_TO", by_parts=True)
def broadcast_to(op: Operation) -> Tensor:
    return op.main(BroadcastTo(op.integers(1)), op.input())


@reads("FILL")
def fill(op: Operation) -> Tensor:
    return op.main(BroadcastTo(op.integers(0)), op.reshape(op.input(1), ()))


@reads("ZEROS_LIKE", by_parts=True)
def zeros_like(op: Operation) -> Tensor:
    return op.full(op.static_shape(op.input()), op.input())


@reads("RANGE")
def range_(op: Operation) -> Tensor:
    start, limit, step = (op.scalar(index) for index in range(3))
    op.require(step != 0 and (limit - start) * step >= 0, f"{step} never leads to {limit}")
    if is_symbolic([start, limit, step]):
        return compositions.symbolic_range(op, start, limit, step, op.input().dtype)
    dtype = op.input().dtype.numpy
    if dtype.kind == "f":
        count = math.ceil(abs((dtype.type(limit) - dtype.type(start)) / dtype.type(step)))
    else:
        count = -((start - limit) // step)
    op.translation.reserve(count * dtype.itemsize, op.name)
    # TFLite accumulates the step, which in floats rounds differently from multiplying.
    terms = np.full(count, step, dtype)
    terms[:1] = start
    return op.constant(np.cumsum(terms, out=terms))


@reads("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", note="as ONNX's; the seeds are not used")
def random_numbers(op: Operation) -> Tensor:
    like = op.full(op.integers(0), op.constant(np.float32(0)))
    name = "RandomUniformLike" if op.kind == "RANDOM_UNIFORM" else "RandomNormalLike"
    return op.onnx(name, [like], [like.info], dtype=_ONNX_FLOAT32)[0]


@reads("DENSIFY", note="at load")
def densify(op: Operation) -> Tensor:
    return op.input()
