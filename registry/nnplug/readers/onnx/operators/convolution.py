"""Convolutions along any number of axes, brought to the two that layers have."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import evolve

from nnplug.graphs.shapes import product, with_length
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug.readers.onnx.operators.linear import as_bias
from nnplug.readers.onnx.operators.windows import (
    Window,
    auto_pad,
    layer_fields,
    sliding_windows,
    stated_windows,
)
from nnplug_spec import (
    Array,
    Convolution2d,
    DepthwiseConvolution2d,
    Tensor,
    TransposeConvolution2d,
)


@translates("Conv", takes=Takes.QUANTIZED)
def convolution(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return _convolve(op, x, weights, bias, sliding_windows(op, x, weights.shape[2:]))


def _convolve(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window]
) -> Tensor:
    if len(windows) == 1:
        weights = _reshape_weights(
            op, weights, with_length(weights.shape, 2, 1, weights.shape[2]), 0
        )
        return op.squeeze(_convolve(op, op.unsqueeze(x, 2), weights, bias, [Window(), *windows]), 2)
    if len(windows) > 2:
        filters, channels, depth, *rest = weights.shape
        weights = _reshape_weights(op, weights, (filters, channels * depth, *rest), 0)
        planes = _planes_as_channels(op, x, windows[0].positions(op))
        return _batch_as_depth(
            op, _convolve(op, planes, weights, bias, windows[1:]), x, windows[0].count
        )
    groups, filters, fields = op.get("group", 1), weights.shape[0], layer_fields(*windows)
    if 0 in weights.shape[:2] and x.shape[1] == weights.shape[1] * groups:
        # The layers need at least one channel. With none, only the bias is left.
        require(x.dtype.is_float, "it has no quantized form")
        planes = op.unsqueeze(bias or op.zeros((filters,), x.dtype), 1, 2)
        return op.broadcast_to(planes, (x.shape[0], filters, *(w.count for w in windows)))
    bias = as_bias(op, x, weights, bias, filters)
    if 1 < groups == x.shape[1]:
        layer = DepthwiseConvolution2d(multiplier=filters // groups, **fields)
        return op.emit(layer, x, op.transpose(weights, (1, 2, 3, 0)), bias)
    weights = op.transpose(weights, (0, 2, 3, 1))
    return op.emit(Convolution2d(groups=groups, **fields), x, weights, bias)


@translates("ConvTranspose", takes=Takes.QUANTIZED)
def transpose_convolution(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    windows = stated_windows(op, x.shape[2:], weights.shape[2:])
    extras = op.get("output_padding") or [0] * len(windows)
    mode, sizes = auto_pad(op), op.get("output_shape", ())[-len(windows) :]
    if not sizes and mode.startswith("SAME"):
        sizes = [window.length * window.stride for window in windows]
    # Here padding crops the result, so a negative amount at the end extends it.
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True)):
        if sizes:
            excess = _spread(window) + extra - sizes[axis]
            window = (
                window.padded(excess, mode)
                if excess >= 0
                else evolve(window, before=0, after=excess)
            )
        windows[axis] = evolve(window, after=window.after - extra)
    return _convolve_transposed(op, x, weights, bias, windows)


def _spread(window: Window) -> int:
    return (window.length - 1) * window.stride + window.extent


def _convolve_transposed(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window]
) -> Tensor:
    if len(windows) == 1:
        weights = _reshape_weights(
            op, weights, with_length(weights.shape, 2, 1, weights.shape[2]), 1
        )
        y = _convolve_transposed(op, op.unsqueeze(x, 2), weights, bias, [Window(), *windows])
        return op.squeeze(y, 2)
    (channels, each, *kernel), groups = weights.shape, op.get("group", 1)
    if len(windows) > 2:
        depth = windows[0]
        count = _spread(depth) - depth.before - depth.after
        op.reserve_table([count, depth.kernel])
        reach = np.arange(count)[:, None] + depth.before - np.arange(depth.kernel) * depth.dilation
        planes = _planes_as_channels(
            op, x, np.where(reach % depth.stride, -1, reach // depth.stride)
        )
        weights = op.reshape(op.move_axis(weights, 2, 1), (channels * kernel[0], each, *kernel[1:]))
        return _batch_as_depth(
            op, _convolve_transposed(op, planes, weights, bias, windows[1:]), x, count
        )
    uncropped = x.info.with_shape((x.shape[0], max(groups, 0) * each, *map(_spread, windows)))
    op.reserve(uncropped, "the uncropped result")
    require(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    if groups == 1:
        weights = op.transpose(weights, (1, 2, 3, 0))
    else:
        grouped = op.reshape(weights, (groups, channels // groups, each, *kernel))
        weights = op.reshape(
            op.move_axis(grouped, 1, -1), (groups * each, *kernel, channels // groups)
        )
    layer = TransposeConvolution2d(
        groups=groups,
        output_padding=[max(-window.after, 0) for window in windows],
        **layer_fields(*(evolve(window, after=max(window.after, 0)) for window in windows)),
    )
    return op.emit(layer, x, weights, as_bias(op, x, weights, bias, groups * each))


def _reshape_weights(op: Operator, weights: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """Reshape the axes after the filters', which is the one that may have a scale for each."""
    code = weights.info.quantization
    if weights.value is not None and code is not None and code.axis == axis:
        return op.constant(weights.value.reshape(shape), quantization=code)
    return op.reshape(weights, shape)


def _planes_as_channels(op: Operator, x: Tensor, positions: Array) -> Tensor:
    """Drop the first spatial axis: its places join the batch, and its kernel the channels."""
    (batch, channels, depth, *rest), (count, kernel) = x.shape, positions.shape
    with_zeros = op.pad(x, [(0, 1)] + [(0, 0)] * len(rest))
    planes = op.gather(
        with_zeros, np.where((positions < 0) | (positions > depth), depth, positions), 2
    )
    return op.reshape(
        op.move_axis(planes, 2, 1), (product([batch, count]), channels * kernel, *rest)
    )


def _batch_as_depth(op: Operator, y: Tensor, x: Tensor, count: int) -> Tensor:
    return op.move_axis(op.reshape(y, (x.shape[0], count, *y.shape[1:])), 1, 2)


@translates("Col2Im")
def columns_to_image(op: Operator, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    kernel = op.integers(block) or []
    windows = stated_windows(op, op.integers(image) or [], kernel)
    batch, size = x.shape[0], math.prod(kernel)
    channels = x.shape[1] // size
    op.reserve_table([size, size])
    # A transposed convolution whose filters each put one channel in one place of the block.
    weights = op.constant(np.eye(size).reshape(size, 1, *kernel), x.dtype)
    blocks = op.reshape(x, (product([batch, channels]), size, *(w.count for w in windows)))
    spreads = [evolve(window, length=window.count) for window in windows]
    spreads = [
        evolve(spread, after=_spread(spread) - window.before - window.length)
        for spread, window in zip(spreads, windows, strict=True)
    ]
    y = _convolve_transposed(op, blocks, weights, None, spreads)
    return op.reshape(y, (batch, channels, *y.shape[2:]))


@translates("DeformConv", stand_in=True)
def deformable_convolution(
    op: Operator, x: Tensor, weights: Tensor, offsets: Tensor, *rest: Tensor | None
) -> tuple[Tensor, ...]:
    windows = stated_windows(op, x.shape[2:], weights.shape[2:])
    size = tuple(window.count for window in windows)
    taps = op["offset_group"] * math.prod(weights.shape[2:])
    require(
        offsets.shape[1:] == (taps * len(windows), *size)
        and x.shape[1] == weights.shape[1] * op["group"],
        f"offsets {list(offsets.shape)} and weights {list(weights.shape)} do not fit the input",
    )
    output = x.info.with_shape((x.shape[0], weights.shape[0], *size))
    return op.stand_in(
        [x, weights, offsets, *rest],
        output,
        kernel_shape=weights.shape[2:],
        strides=tuple(window.stride for window in windows),
        dilations=tuple(window.dilation for window in windows),
        pads=(*(window.before for window in windows), *(window.after for window in windows)),
    )
