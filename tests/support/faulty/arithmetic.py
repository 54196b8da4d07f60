"""Pieces of kernels, written from the layers' definitions and not from the reference backend."""

import numpy as np

import nnplug_spec as spec

INT8 = spec.DataType.QASYMM_S8


def windows(layer, x, fill=0):
    """An NHWC image as `[batch, row, column, kernel row, kernel column, channel]`."""
    padded = np.pad(x, ((0, 0), *layer.padding, (0, 0)), constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, layer.extent, (1, 2))
    (down, across), (tall, wide) = layer.stride, layer.dilation
    return np.moveaxis(every[:, ::down, ::across, :, ::tall, ::wide], 3, 5)


def as_matrices(layer, x, weights):
    """The operands of a dense layer or an ungrouped convolution, as `[..., K]` and `[N, K]`."""
    if isinstance(layer, spec.Convolution2d):
        x = windows(layer, x)
        x = x.reshape(*x.shape[:3], -1)
    return x, weights.reshape(len(weights), -1)


def centred(tensor, stored):
    """Stored integers, less their zero point."""
    return stored.astype(np.int64) - tensor.info.quantization.broadcast(stored.ndim)[1]


def multipliers(node):
    """What takes each channel of a layer with weights from its sum to the output's steps."""
    x, weights, y = (t.info.quantization for t in (*node.inputs[:2], node.output))
    return x.scale * np.array(weights.scales) / y.scale


def fixed_point(multiplier, bits=31):
    """A mantissa of so many bits, and the shift to the right that follows its product."""
    fraction, exponent = np.frexp(multiplier)
    return np.rint(fraction * 2**bits).astype(np.int64), bits - exponent.astype(np.int64)


def shifted(value, shift):
    """Divide by a power of two, with halves going up."""
    shift = np.minimum(shift, 62)
    return (value + ((1 << shift) >> 1)) >> shift


def stored(node, steps):
    """Whole steps of the output, moved to its zero point and saturated."""
    limits = np.iinfo(node.output.dtype.numpy)
    steps = np.asarray(steps) + node.output.info.quantization.zero_point
    return np.clip(steps, limits.min, limits.max).astype(limits.dtype)
