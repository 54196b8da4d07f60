"""MediaPipe's custom operators. Their options are the bytes of C structures."""

import math
import struct

from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.operators.spatial import same_padding
from nnplug.readers.tflite.operators.weighted import float_weights, transposed_convolution
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    ComparisonOperation,
    DataType,
    Reduce,
    ReduceOperation,
    Select,
    Tensor,
)

_SAME = 1
"""SAME padding in TFLite's C interface, whose numbers differ from the schema's."""


def _integers(op: Operation, count: int) -> tuple[int, ...]:
    options = op.operator.custom_options
    op.require(len(options) >= 4 * count, f"it has {len(options)} bytes of options")
    return struct.unpack_from(f"<{count}i", options)


@reads("Convolution2DTransposeBias", custom=True)
def transpose_conv_bias(op: Operation) -> Tensor:
    x, weights = op.input(), float_weights(op, 1)
    padding, stride_w, stride_h = _integers(op, 3)
    op.require(min(stride_h, stride_w) >= 1, "strides must be at least 1")
    before, size = [], []
    for n, k, stride in zip(x.shape[1:3], weights.shape[1:3], (stride_h, stride_w), strict=True):
        whole = (n - 1) * stride + k
        size.append(n * stride if padding == _SAME else whole)
        before.append(max(whole - size[-1], 0) // 2)
    return transposed_convolution(op, x, weights, op.input(2), (stride_h, stride_w), before, size)


def _tiling(op: Operation) -> tuple[int, int, int, int]:
    """Return the padding, height, width and activation of pooling windows that do not overlap."""
    padding, stride_w, stride_h, width, height, activation = _integers(op, 6)
    op.require(
        (stride_h, stride_w) == (height, width) and min(height, width) >= 1,
        "it is supported only where the stride equals the window",
    )
    return padding, height, width, activation


@reads("MaxPoolingWithArgmax2D", custom=True, note="where the stride equals the window")
def max_pool_with_argmax(op: Operation) -> tuple[Tensor, Tensor]:
    x, (padding, high, wide, activation) = op.input(), _tiling(op)
    sides = [same_padding(n, k, k) for n, k in zip(x.shape[1:3], (high, wide), strict=True)]
    if padding == _SAME:
        x = op.pad(x, [*sides, (0, 0)], value=-math.inf)
    batch, height, width, channels = op.static_shape(x)
    rows, columns = height // high, width // wide
    x = op.crop(x, [slice(None), slice(rows * high), slice(columns * wide)])
    x = op.reshape(x, (batch * rows, high, columns, wide * channels))
    x = op.transpose(x, (0, 2, 1, 3))
    x = op.reshape(x, (batch, rows, columns, high * wide, channels))
    largest = fused_activation(op, op.main(Reduce(ReduceOperation.MAX, [3]), x), activation)
    position = op.emit(ArgMinMax(ArgMinMaxFunction.MAX, 3), x)
    return largest, op.cast(position, DataType.FLOAT32)


@reads("MaxUnpooling2D", custom=True, note="where the stride equals the window")
def max_unpool(op: Operation) -> Tensor:
    x, (_, high, wide, _) = op.input(0), _tiling(op)
    batch, rows, columns, channels = op.static_shape(x)
    spread_out = (batch * rows, 1, columns, 1, channels)
    position = op.reshape(op.cast(op.input(1), DataType.SIGNED32), spread_out)
    row_starts = op.mul(op.positions(high, 1, 5), wide)
    places = op.add(row_starts, op.positions(wide, 3, 5))
    chosen = op.compare(ComparisonOperation.EQUAL, position, places)
    y = op.main(Select(), chosen, op.reshape(x, spread_out), op.like(x, 0))
    return op.reshape(y, (batch, rows * high, columns * wide, channels))
