"""Padded forms of the layers that mix along an axis. Padding gets the layer's neutral value."""

import functools
import math
from collections.abc import Callable
from typing import Final

import numpy as np
from attrs import evolve

from nnplug.graphs.symbols import Length, hint, is_symbolic, surely_equal
from nnplug.lengths.moving import clamped, pad_at_run_time
from nnplug.lengths.padder import Padder, Results, padded_axes, rule
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    Attention,
    BatchMatMul,
    BlockQuantizedLayer,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    Dequantize,
    FullyConnected,
    Layer,
    LayerNormalization,
    LogSoftmax,
    Lstm,
    Node,
    Pad,
    Pooling2d,
    PoolingAlgorithm,
    Reduce,
    ReduceOperation,
    Resize,
    ResizeCoordinates,
    ResizeMethod,
    RmsNormalization,
    RotaryEmbedding,
    Softmax,
    SpatialLayer,
    Tensor,
    TransposeConvolution2d,
    WindowLayer,
)

_SATURATING: Final = 1e4
"""A gate's sum at which its sigmoid is exactly 0 or 1. float16 holds it."""


@rule.register(BlockQuantizedLayer)
@rule.register(LayerNormalization)
@rule.register(RmsNormalization)
@rule.register(RotaryEmbedding)
def _row_by_row(layer: Layer, op: Padder, node: Node, *inputs: Tensor) -> Results:
    if isinstance(layer, RotaryEmbedding):
        for tensor in node.inputs:
            _require_static(op, tensor.shape[-1:], "it rotates pairs along {}")
    return op.apply(node, layer, *inputs)


def needs_lowering(node: Node) -> bool:
    """Whether the node normalizes over a padded axis, which only its parts can mask."""
    normalizes = isinstance(node.layer, LayerNormalization | RmsNormalization)
    return normalizes and is_symbolic(node.output.shape[-1])


@rule.register
def _reduce(layer: Reduce, op: Padder, node: Node, x: Tensor) -> Results:
    shape, kind = node.inputs[0].shape, layer.operation
    if kind is ReduceOperation.MEAN and padded_axes(shape, layer.axes):

        def mean(real: Tensor) -> Tensor:
            wide = op.widen(real) if real.dtype.is_float else op.cast(real, DataType.SIGNED64)
            total = op.emit(
                evolve(layer, operation=ReduceOperation.SUM), op.masked(wide, shape, layer.axes, 0)
            )
            return op.cast(op.div(total, math.prod(shape[a] for a in layer.axes)), real.dtype)

        if x.dtype is DataType.UNSIGNED64:
            op.refuse(shape, "it averages 64-bit unsigned integers along {}")
        return _on_reals(op, node, x, mean)
    if kind is ReduceOperation.PROD and x.dtype.is_quantized and padded_axes(shape, layer.axes):
        return _on_reals(op, node, x, lambda r: op.emit(layer, op.masked(r, shape, layer.axes, 1)))
    lowest, highest = _extremes(x.dtype)
    neutral = {ReduceOperation.PROD: 1, ReduceOperation.MAX: lowest, ReduceOperation.MIN: highest}
    return op.apply(node, layer, op.masked(x, shape, layer.axes, neutral.get(kind, 0)))


@rule.register
def _arg_min_max(layer: ArgMinMax, op: Padder, node: Node, x: Tensor) -> Results:
    """The first of equals wins, and the padding comes last."""
    worst = _extremes(x.dtype)[layer.function is ArgMinMaxFunction.MIN]
    return op.apply(node, layer, op.masked(x, node.inputs[0].shape, [layer.axis], worst))


@rule.register(LogSoftmax)
@rule.register(Softmax)
def _softmax(layer: Softmax | LogSoftmax, op: Padder, node: Node, x: Tensor) -> Results:
    shape = node.output.shape
    mask = functools.partial(op.masked, shape=shape, axes=[layer.axis], value=-math.inf)
    if x.dtype.is_quantized and padded_axes(shape, [layer.axis]):
        return _on_reals(op, node, x, lambda real: op.emit(layer, mask(real)))
    (y,) = op.apply(node, layer, mask(x))
    if isinstance(layer, Softmax):
        op.declare_masked(y, shape, layer.axis, 0)  # Or NaN, in a row that is all NaN anyway.
    return y


@rule.register(BatchMatMul)
@rule.register(FullyConnected)
def _product(layer: Layer, op: Padder, node: Node, a: Tensor, b: Tensor, *bias: Tensor) -> Results:
    """Both sides are masked, since 0 times NaN is NaN."""
    left, right = (tensor.shape for tensor in node.inputs[:2])
    a = op.masked(a, left, [len(left) - 1], 0)
    b = op.masked(b, right, [len(right) - (1 if bias else 2)], 0)
    return op.apply(node, layer, a, b, *bias)


@rule.register
def _attention(layer: Attention, op: Padder, node: Node, *inputs: Tensor) -> Results:
    query, key, value, mask, length, start = inputs
    _require_static(op, node.inputs[0].shape[1::2], "its heads or their depth vary with {}")
    keys = node.inputs[1].shape[2]
    if isinstance(keys, Length) and length is not op.lengths([keys]):
        length = op.once(("length", length, keys), functools.partial(op.minimum, length, keys))
    return op.apply(node, layer, query, key, value, mask, length, start)


@rule.register(Convolution2d)
@rule.register(DepthwiseConvolution2d)
@rule.register(TransposeConvolution2d)
def _convolution(layer: WindowLayer, op: Padder, node: Node, x: Tensor, *rest: Tensor) -> Results:
    shape = node.inputs[0].shape
    _require_static(op, [tensor.shape for tensor in node.inputs[1:]], "its weights vary with {}")
    if isinstance(layer, TransposeConvolution2d):
        _require_static(op, layer, "it crops by an amount that depends on {}")
        return op.apply(node, layer, op.masked(x, shape, _image_axes(layer), 0), *rest)
    x, layer = _padded_image(op, node, layer, x, 0)
    return op.apply(node, layer, x, *rest)


@rule.register
def _pooling(layer: Pooling2d, op: Padder, node: Node, x: Tensor) -> Results:
    if layer.algorithm is PoolingAlgorithm.MAX:
        x, window = _padded_image(op, node, layer, x, -math.inf)
        return op.apply(node, window, x)
    sides = [side for pair in layer.padding for side in pair]
    if layer.count_padding or surely_equal(sides, [0] * 4):
        x, window = _padded_image(op, node, layer, x, 0)
        return op.apply(node, window, x)

    def average(real: Tensor) -> Tensor:
        """Divide by the share of each window that lies inside the true image."""
        wide = op.widen(real)
        plane = [n if axis in _image_axes(layer) else 1 for axis, n in enumerate(real.shape)]
        ones = op.broadcast_to(op.constant(1, wide.dtype), plane)
        padded = (_padded_image(op, node, layer, each, 0) for each in (wide, ones))
        total, share = (op.emit(window, image) for image, window in padded)
        return op.cast(op.div(total, share), real.dtype)

    return _on_reals(op, node, x, average)


def _padded_image(
    op: Padder, node: Node, layer: WindowLayer, x: Tensor, neutral: float
) -> tuple[Tensor, WindowLayer]:
    """Put the neutral value wherever a window may reach beyond the true image."""
    shape, axes = node.inputs[0].shape, _image_axes(layer)
    _require_static(op, layer.kernel, "its window varies with {}")
    if is_symbolic(layer.padding):
        padding = [layer.padding[axes.index(a)] if a in axes else (0, 0) for a in range(4)]
        x, rest = pad_at_run_time(op, x, shape, Pad(padding, value=neutral))
        return op.pad(x, rest.padding, value=neutral), evolve(layer, padding=0)
    # Even a window that stays inside needs this: Winograd's method mixes neighbouring windows.
    reached = [
        axis
        for axis, size, sides in zip(axes, layer.kernel, layer.padding, strict=True)
        if size > 1 or sides[1]
    ]
    return op.masked(x, shape, reached, neutral), layer


@rule.register
def _resize(layer: Resize, op: Padder, node: Node, x: Tensor) -> Results:
    """Positions do not depend on the length where that is scaled by a whole number."""
    shape, size = node.inputs[0].shape, []
    for axis, wanted in zip(_image_axes(layer), layer.size, strict=True):
        length = shape[axis]
        if not is_symbolic([length, wanted]):
            size.append(wanted)
            continue
        factor = hint(wanted) // hint(length)
        is_scaled = surely_equal([wanted], [factor * length])
        if not is_scaled or (factor > 1 and layer.coordinates is ResizeCoordinates.ALIGN_CORNERS):
            op.refuse([length, wanted], "it samples at positions that depend on {}")
        if layer.method is ResizeMethod.BILINEAR:
            x = op.gather(x, clamped(op, op.steps(length), length), axis)
        size.append(factor * x.shape[axis])
    return op.apply(node, evolve(layer, size=size), x)


@rule.register
def _lstm(
    layer: Lstm, op: Padder, node: Node, x: Tensor, weights: Tensor, *rest: Tensor
) -> Results:
    """Steps over the padding come last, so they can spoil only the final states."""
    shape = node.inputs[0].shape
    _require_static(op, [t.shape for t in node.inputs[1:4]], "its weights vary with {}")
    if not isinstance(time := shape[1], Length):
        return op.apply(node, layer, x, weights, *rest)
    if not x.dtype.is_float:
        op.refuse(time, "its quantized cell state cannot be held still beyond {}")
    # One more feature is 1 in the padding. It shuts the input gate and opens the forget gate.
    beyond = op.select(op.valid(time, 1, 3), op.constant(0, x.dtype), 1)
    x = op.concat([op.masked(x, shape, [1], 0), op.broadcast_to(beyond, (*x.shape[:2], 1))], 2)
    gates = np.repeat([-_SATURATING, _SATURATING, 0, 0], weights.shape[0] // 4)
    weights = op.concat([weights, op.constant(gates[:, None], x.dtype)], 1)
    steps, _, cell = op.apply(node, layer, x, weights, *rest)
    return steps, op.squeeze(op.gather(steps, op.lengths([time - 1]), 1), 1), cell


def _image_axes(layer: SpatialLayer) -> tuple[int, int]:
    return layer.data_layout.split((0, 1, 2, 3))[1:3]


def _require_static(op: Padder, holder: object, problem: str) -> None:
    if is_symbolic(holder):
        op.refuse(holder, problem)


def _on_reals(op: Padder, node: Node, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute in floats where the input is quantized, and round once, as the layer's meaning is."""
    if not x.dtype.is_quantized:
        return compute(x)
    return op.converted(compute(op.emit(Dequantize(), x)), node.output)


def _extremes(dtype: DataType) -> tuple[float, float]:
    if dtype.is_integer:
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return (False, True) if dtype is DataType.BOOLEAN else (-math.inf, math.inf)
