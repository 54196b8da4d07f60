"""Layers that look along whole axes."""

import math
from typing import Any

import numpy as np

from nnplug_ref.arithmetic import divide_towards_zero, load, requantize, steps, store
from nnplug_ref.backend import FLOATS, HALF_FLOATS, REALS, implements
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    Array,
    LayerNormalization,
    LogSoftmax,
    Reduce,
    ReduceOperation,
    RmsNormalization,
    Softmax,
    WorkloadInfo,
)


@implements(Softmax, REALS)
def softmax(layer: Softmax, x: Array, *, info: WorkloadInfo) -> Array:
    output = info.node.output
    powers = np.exp(layer.beta * _below_maximum(load(x, info.node.inputs[0]), layer.axis))
    if output.dtype not in HALF_FLOATS:
        return store(powers / powers.sum(layer.axis, np.float64, keepdims=True), output)
    # ONNX defines the powers and their sum as half floats too. Only the sum's digits are rounded
    # here, so that a long row cannot overflow.
    powers = load(store(powers, output), output)
    digits, exponent = np.frexp(powers.sum(layer.axis, np.float64, keepdims=True))
    return store(powers / np.ldexp(load(store(digits, output), output), exponent), output)


@implements(LogSoftmax, REALS)
def log_softmax(layer: LogSoftmax, x: Array, *, info: WorkloadInfo) -> Array:
    scores = _below_maximum(load(x, info.node.inputs[0]), layer.axis)
    # The best score's term is exactly 1. Left out of the sum, it cannot swamp the small ones.
    is_best = scores == 0
    others = np.where(is_best, 0, np.exp(scores)).sum(layer.axis, np.float64, keepdims=True)
    others += is_best.sum(layer.axis, keepdims=True) - 1
    return store(scores - np.log1p(others), info.node.output)


def _below_maximum(x: Array, axis: int) -> Array:
    """Shift scores so that their exponentials cannot overflow."""
    return np.asarray(x - x.max(axis, keepdims=True, initial=-math.inf))


@implements(LayerNormalization, FLOATS)
def layer_normalization(
    layer: LayerNormalization, x: Array, scale: Array, bias: Array, *, info: WorkloadInfo
) -> Array:
    x, scale, bias = map(load, (x, scale, bias), info.node.inputs)
    centred = x - x.sum(-1, np.float64, keepdims=True) / x.shape[-1]
    variance = np.square(centred).sum(-1, keepdims=True) / x.shape[-1]
    return store(centred / np.sqrt(variance + layer.epsilon) * scale + bias, info.node.output)


@implements(RmsNormalization, FLOATS)
def rms_normalization(
    layer: RmsNormalization, x: Array, scale: Array, *, info: WorkloadInfo
) -> Array:
    x, scale = map(load, (x, scale), info.node.inputs)
    mean_square = np.square(x, dtype=np.float64).sum(-1, keepdims=True) / x.shape[-1]
    return store(x / np.sqrt(mean_square + layer.epsilon) * scale, info.node.output)


@implements(Reduce)
def reduce(layer: Reduce, x: Array, *, info: WorkloadInfo) -> Array:
    source, output = info.node.inputs[0], info.node.output
    over: dict[str, Any] = {"axis": layer.axes, "keepdims": layer.keep_dims}
    count = math.prod(x.shape[axis] for axis in layer.axes)
    is_mean = layer.operation is ReduceOperation.MEAN
    if source.dtype.is_quantized and (is_mean or layer.operation is ReduceOperation.SUM):
        scale = source.require_quantization().scale / (max(count, 1) if is_mean else 1)
        return requantize(steps(x, source).sum(dtype=np.int64, **over), scale, output)

    x = load(x, source)
    wide = {"f": np.float64, "u": np.uint64}.get(x.dtype.kind, np.int64)
    match layer.operation:
        case ReduceOperation.SUM:
            y = x.sum(dtype=wide, **over)
        case ReduceOperation.MEAN:
            total = x.sum(dtype=wide, **over)
            y = divide_towards_zero(total, count) if source.dtype.is_integer else total / count
        case ReduceOperation.PROD:
            y = x.prod(dtype=wide, **over)
        case ReduceOperation.MAX:
            y = x.max(initial=_extremes(x)[0], **over)
        case ReduceOperation.MIN:
            y = x.min(initial=_extremes(x)[1], **over)
    return store(y, output)


def _extremes(x: Array) -> tuple[float, float]:
    """The lowest and highest values of the array's type, which an empty axis reduces to."""
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-math.inf, math.inf)


@implements(ArgMinMax)
def arg_min_max(layer: ArgMinMax, x: Array, *, info: WorkloadInfo) -> Array:
    find = np.argmax if layer.function is ArgMinMaxFunction.MAX else np.argmin
    return np.asarray(find(load(x, info.node.inputs[0]), layer.axis), np.int64)
