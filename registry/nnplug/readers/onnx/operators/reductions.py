"""Operators that look along whole axes."""

from typing import Final

import numpy as np

from nnplug.graphs import compositions
from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug.readers.onnx.operators.movement import as_matrix
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    ComparisonOperation,
    DataType,
    LogSoftmax,
    ReduceOperation,
    Softmax,
    Tensor,
    UnaryOperation,
)

_REDUCTIONS: Final = {
    "ReduceMax": ReduceOperation.MAX,
    "ReduceMean": ReduceOperation.MEAN,
    "ReduceMin": ReduceOperation.MIN,
    "ReduceProd": ReduceOperation.PROD,
    "ReduceSum": ReduceOperation.SUM,
}


def _axes(op: Operator, x: Tensor, axes: Tensor | None) -> list[int]:
    default = [] if op.get("noop_with_empty_axes") else list(range(x.info.rank))
    return op.integers(axes, "axes") or default


def _sum(op: Operator, x: Tensor, axes: Tensor | None) -> Tensor:
    return op.reduce(ReduceOperation.SUM, x, _axes(op, x, axes), bool(op["keepdims"]))


def _as_real(op: Operator, x: Tensor) -> Tensor:
    return x if x.dtype.is_float else op.cast(x, DataType.FLOAT64)


@translates(*_REDUCTIONS, takes=Takes.QUANTIZED)
def reduce(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return op.reduce(_REDUCTIONS[op.node.type], x, _axes(op, x, axes), bool(op["keepdims"]))


@translates("ReduceL1")
def reduce_l1(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return _sum(op, op.unary(UnaryOperation.ABS, x), axes)


@translates("ReduceSumSquare")
def reduce_sum_square(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return _sum(op, op.mul(x, x), axes)


@translates("ReduceL2")
def reduce_l2(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    squares = reduce_sum_square(op, _as_real(op, x), axes)
    return op.cast(op.unary(UnaryOperation.SQRT, squares), x.dtype)


@translates("ReduceLogSum")
def reduce_log_sum(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return op.cast(op.unary(UnaryOperation.LOG, _sum(op, _as_real(op, x), axes)), x.dtype)


@translates("ReduceLogSumExp")
def reduce_log_sum_exp(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    real, along = _as_real(op, x), _axes(op, x, axes)
    # Taking the largest element out keeps exp finite, unless that element is itself infinite.
    peak = op.reduce(ReduceOperation.MAX, real, along, keep_dims=True)
    finite = op.compare(ComparisonOperation.LESS, op.unary(UnaryOperation.ABS, peak), np.inf)
    peak = op.select(finite, peak, 0)
    logarithm = reduce_log_sum(op, op.unary(UnaryOperation.EXP, op.sub(real, peak)), axes)
    return op.cast(op.add(logarithm, peak if op["keepdims"] else op.squeeze(peak, *along)), x.dtype)


@translates("ArgMax", "ArgMin")
def arg_extreme(op: Operator, x: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.info.rank)
    largest = op.node.type == "ArgMax"
    layer = ArgMinMax(ArgMinMaxFunction.MAX if largest else ArgMinMaxFunction.MIN, axis)
    if op.get("select_last_index"):
        index = op.sub(x.shape[axis] - 1, op.emit(layer, op.take(x, axis, slice(None, None, -1))))
    else:
        index = op.emit(layer, x)
    return op.unsqueeze(index, axis) if op["keepdims"] else index


@translates("Softmax", takes=Takes.QUANTIZED)
@translates("LogSoftmax", "Hardmax")
def softmax(op: Operator, x: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.info.rank)
    # Before opset 13 these work on all the axes from `axis` on, as if they were one.
    merged = op.opset < 13 and any(length != 1 for length in x.shape[axis + 1 :])
    scores, axis = (as_matrix(op, x, axis), 1) if merged else (x, axis)
    if op.node.type == "Hardmax":
        if scores.shape[axis] == 0:
            return x
        best = op.emit(ArgMinMax(ArgMinMaxFunction.MAX, axis), scores)
        y = compositions.one_hot(op, best, scores.shape[axis], axis, op.like(x, 1), 0)
    else:
        y = op.emit((Softmax if op.node.type == "Softmax" else LogSoftmax)(axis=axis), scores)
    return op.reshape(y, x.shape)


@translates("CumSum", "CumProd", stand_in=True)
def cumulative(op: Operator, x: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    require(axis.info.size == 1 and axis.dtype.is_integer, "the axis must be one integer")
    if axis.is_constant:
        normalize_axis(op.scalar(axis), x.info.rank)
    return op.stand_in([x, axis], x.info)
