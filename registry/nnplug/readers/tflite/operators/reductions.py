"""Reductions, normalizations and other operators along whole axes."""

import math
from typing import Final

import numpy as np

from nnplug.graphs import compositions
from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators import int16
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    DYNAMIC,
    ArgMinMax,
    ArgMinMaxFunction,
    BinaryOperation,
    ComparisonOperation,
    DataType,
    ElementwiseBinary,
    LogSoftmax,
    Reduce,
    ReduceOperation,
    Softmax,
    Tensor,
    TensorInfo,
    UnaryOperation,
)

_REDUCTIONS: Final = {
    "SUM": ReduceOperation.SUM,
    "MEAN": ReduceOperation.MEAN,
    "REDUCE_PROD": ReduceOperation.PROD,
    "REDUCE_MAX": ReduceOperation.MAX,
    "REDUCE_MIN": ReduceOperation.MIN,
    "REDUCE_ANY": ReduceOperation.MAX,
    "REDUCE_ALL": ReduceOperation.MIN,
}

_SMALLEST_NORM = 1e-6


@reads("SOFTMAX", note="on int16, as TFLite's tables")
def softmax(op: Operation) -> Tensor:
    if int16.is_tabulated(op):
        return int16.softmax(op)
    x = op.input()
    if op.option("beta") <= 0:  # The schema's default is 0, but `Softmax` takes a positive beta.
        return op.main(Softmax(), op.mul(op.dequantize(x), op.option("beta")))
    mixed = x.dtype is not op.outputs[0].dtype
    return op.main(Softmax(beta=op.option("beta")), op.dequantize(x) if mixed else x)


@reads("LOG_SOFTMAX")
def log_softmax(op: Operation) -> Tensor:
    return op.main(LogSoftmax(), op.input())


@reads(*_REDUCTIONS)
def reduce(op: Operation) -> Tensor:
    x = op.input()
    axes = {normalize_axis(axis, x.info.rank) for axis in op.integers(1)} if x.info.rank else ()
    if not axes:
        return op.dequantize(x)
    return op.main(Reduce(_REDUCTIONS[op.kind], sorted(axes), bool(op.option("keep_dims"))), x)


@reads("ARG_MAX", "ARG_MIN")
def arg_min_max(op: Operation) -> Tensor:
    return op.main(ArgMinMax(ArgMinMaxFunction[op.kind[-3:]], op.scalar(1)), op.input())


@reads("L2_NORMALIZATION", note="in floats")
def l2_normalization(op: Operation) -> Tensor:
    x = op.real()
    total = op.reduce(ReduceOperation.SUM, op.mul(x, x), [-1], keep_dims=True)
    norm = op.maximum(op.unary(UnaryOperation.SQRT, total), _SMALLEST_NORM)
    return fused_activation(op, op.main(ElementwiseBinary(BinaryOperation.DIV), x, norm))


@reads("LOCAL_RESPONSE_NORMALIZATION", note="as pooling across channels")
def local_response_normalization(op: Operation) -> Tensor:
    x = op.real()
    size = 2 * min(op.option("radius"), x.shape[-1]) + 1
    alpha = op.option("alpha") * size  # TFLite scales the window's sum, not its mean.
    return compositions.local_response_normalization(
        op, x, -1, size, alpha=alpha, beta=op.option("beta"), bias=op.option("bias")
    )


@reads("CUMSUM", note="as ONNX's CumSum")
def cumsum(op: Operation) -> Tensor:
    x = op.dequantize(op.input())
    axis = op.indices(normalize_axis(op.scalar(1), x.info.rank))
    flags = {name: int(op.option(name)) for name in ("exclusive", "reverse")}
    return op.onnx("CumSum", [x, axis], [x.info], **flags)[0]


@reads("TOPK_V2", note="as ONNX's TopK")
def top_k(op: Operation) -> tuple[Tensor, ...]:
    x, k = op.stored(op.input()), op.scalar(1)
    length = x.shape[-1]
    op.require(k >= 0 and (k <= length or length == DYNAMIC), f"it takes {k} of {length} elements")
    shape = (*x.shape[:-1], k)
    outputs = [x.info.with_shape(shape), TensorInfo(shape, DataType.SIGNED64)]
    return op.onnx("TopK", [x, op.indices([k])], outputs, axis=-1, largest=1, sorted=1)


@reads("UNIQUE", note="as ONNX's Unique")
def unique(op: Operation) -> tuple[Tensor, Tensor]:
    x = op.stored(op.input())
    op.require(x.info.rank == 1, f"the input has rank {x.info.rank}, not 1")
    indices = TensorInfo([DYNAMIC], DataType.SIGNED64)
    outputs = [x.info.with_shape([DYNAMIC]), indices, indices.with_shape(x.shape), indices]
    values, _, inverse, _ = op.onnx("Unique", [x], outputs, sorted=0)
    return values, inverse


@reads("BUCKETIZE", note="as a count of comparisons")
def bucketize(op: Operation) -> Tensor:
    x, boundaries = op.input(), op.option("boundaries", ())
    if not x.dtype.is_float:  # Compare integers as integers, since a float would round large ones.
        x, limits = op.stored(x), np.iinfo(x.dtype.numpy)
        boundaries = [math.ceil(max(b, limits.min)) for b in boundaries if b <= limits.max]
    column = op.unsqueeze(x, -1)
    passed = op.compare(ComparisonOperation.GREATER_OR_EQUAL, column, op.like(x, boundaries))
    return op.main(Reduce(ReduceOperation.SUM, [-1]), op.cast(passed, DataType.SIGNED32))
