"""Operators with weights: matrix products and convolutions."""

from collections.abc import Sequence

import numpy as np

from nnplug.graphs.blocks import PackedMatrix
from nnplug.graphs.shapes import product
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.operators.spatial import padding, pair, window
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    BatchMatMul,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    FullyConnected,
    Shape,
    Tensor,
    TransposeConvolution2d,
)
from nnplug_spec.layers.linear import parameter_types


def float_weights(op: Operation, index: int) -> Tensor:
    """Return the weights of a float operator. In a dynamic-range model they are stored as int8."""
    weights = op.input(index)
    code = weights.info.quantization
    if weights.dtype is DataType.QASYMM_U8 and code and not any(code.zero_points):
        # Before TFLite had an int8 type, it kept symmetric weights under the name of uint8.
        weights = op.cast(weights, DataType.QASYMM_S8, code)
    return op.cast(op.dequantize(weights), DataType.FLOAT32)


def _operands(
    op: Operation, x: Tensor, bias_index: int, channel_axis: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return an input, the weights and a bias, in types that go together."""
    weights = op.input(1)
    has_bias = op.has(bias_index) and op.input(bias_index).info.size > 0
    weight_type, bias_type = parameter_types(x.dtype)
    if (weights.dtype, op.outputs[0].dtype) == (weight_type, x.dtype):
        bias = op.input(bias_index) if has_bias else None
    else:
        weights = op.dequantize(weights) if x.dtype.is_quantized else float_weights(op, 1)
        x, bias_type = op.cast(op.dequantize(x), DataType.FLOAT32), DataType.FLOAT32
        bias = op.real(bias_index) if has_bias else None
    if bias is None:
        bias = op.zeros((weights.shape[channel_axis],), bias_type)
    op.require(bias.dtype.is_float == bias_type.is_float, f"the bias is {bias.dtype.name}")
    return x, weights, op.reshape(op.cast(bias, bias_type), [bias.info.size])


@reads("FULLY_CONNECTED", note="blockwise weights stay packed", packed_input=1)
def fully_connected(op: Operation) -> Tensor:
    op.require(not op.option("weights_format"), "shuffled weights are not supported")
    if isinstance(matrix := op.value(1), PackedMatrix):
        x = _rows(op, op.cast(op.dequantize(op.input()), DataType.FLOAT32), op.declared(1).shape)
        has_bias = op.has(2) and op.input(2).info.size > 0
        offsets = op.reshape(op.cast(op.real(2), x.dtype), [-1]) if has_bias else None
        return fused_activation(op, matrix.multiply(op, x, offsets, op.main))
    x, weights, bias = _operands(op, op.input(), bias_index=2)
    return fused_activation(
        op, op.main(FullyConnected(), _rows(op, x, weights.shape), weights, bias)
    )


def _rows(op: Operation, x: Tensor, weights: Shape) -> Tensor:
    if op.option("keep_num_dims"):
        return x
    return op.reshape(x, (-1 if x.info.is_dynamic else x.info.size // weights[-1], weights[-1]))


@reads("BATCH_MATMUL")
def batch_matmul(op: Operation) -> Tensor:
    a, b, result = op.input(0), op.input(1), op.outputs[0].dtype
    if a.dtype.is_quantized and result is DataType.SIGNED32:
        a, b = _minus_zero_point(op, a), _minus_zero_point(op, b)
    elif not (a.dtype is b.dtype is result) or _per_channel(b):
        a, b = op.dequantize(a), op.dequantize(b)
    a, b = (
        op.transpose(x, [*range(x.info.rank - 2), x.info.rank - 1, x.info.rank - 2]) if swap else x
        for x, swap in ((a, op.option("adj_x")), (b, op.option("adj_y")))
    )
    return op.main(BatchMatMul(), a, b)


def _per_channel(x: Tensor) -> bool:
    return x.info.quantization is not None and x.info.quantization.per_channel


def _minus_zero_point(op: Operation, x: Tensor) -> Tensor:
    zero_point = x.info.quantization.zero_point if x.info.quantization else 0
    return op.sub(op.cast(x, DataType.SIGNED32), zero_point)


@reads("CONV_2D", note="also grouped")
def conv_2d(op: Operation) -> Tensor:
    x, weights, bias = _operands(op, op.input(), bias_index=2)
    layer = Convolution2d(
        **window(op, x, weights.shape[1:3]), groups=x.shape[3] // weights.shape[3]
    )
    return fused_activation(op, op.main(layer, x, weights, bias))


@reads("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(op: Operation) -> Tensor:
    x, weights, bias = _operands(op, op.input(), bias_index=2, channel_axis=3)
    # TFLite itself ignores the option depth_multiplier, which some files get wrong.
    multiplier = weights.shape[3] // x.shape[3]
    layer = DepthwiseConvolution2d(**window(op, x, weights.shape[1:3]), multiplier=multiplier)
    return fused_activation(op, op.main(layer, x, weights, bias))


@reads("TRANSPOSE_CONV")
def transpose_conv(op: Operation) -> Tensor:
    x, weights, bias = _operands(op, op.input(2), bias_index=3)
    size, kernel, stride = op.integers(0)[1:3], weights.shape[1:3], pair(op, "stride_{}")
    before = [padding(op, *axis)[0] for axis in zip(size, kernel, stride, strict=True)]
    return fused_activation(op, transposed_convolution(op, x, weights, bias, stride, before, size))


def transposed_convolution(
    op: Operation,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    stride: Sequence[int],
    before: Sequence[int],
    size: Sequence[int],
) -> Tensor:
    """Add a transposed convolution, cropped by `before` at the top left and then to `size`."""
    kernel = weights.shape[1:3]
    whole = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], stride, kernel, strict=True)]
    after = [
        total - first - wanted for total, first, wanted in zip(whole, before, size, strict=True)
    ]
    op.require(
        all(surplus < k + s for surplus, k, s in zip(after, kernel, stride, strict=True)),
        f"an output of {list(size)} is too small for an input of {list(x.shape[1:3])}",
    )
    layer = TransposeConvolution2d(
        kernel=kernel,
        stride=stride,
        padding=[(first, max(last, 0)) for first, last in zip(before, after, strict=True)],
        output_padding=[max(-last, 0) for last in after],
    )
    return op.main(layer, x, weights, bias)


@reads("CONV_3D", note="as one 2-D convolution, with the kernel's depth among the channels")
def conv_3d(op: Operation) -> Tensor:
    x, weights, bias = _operands(op, op.input(), bias_index=2, channel_axis=4)
    depth, height, width, channels, filters = weights.shape
    stride, dilation = op.option("stride_d"), op.option("dilation_d_factor", 1)
    op.require(min(stride, dilation) >= 1, "strides and dilations must be at least 1")
    extent = (depth - 1) * dilation + 1
    x = op.pad(x, [padding(op, x.shape[1], extent, stride), *[(0, 0)] * 3])
    starts = x.shape[1] - extent + 1
    op.require(starts > 0, "the kernel is deeper than the input")
    taps = [
        op.take(x, 1, slice(first, first + starts, stride)) for first in range(0, extent, dilation)
    ]
    x = op.concat(taps, 4)
    images = op.reshape(x, (product(x.shape[:2]), *x.shape[2:]))
    weights = op.transpose(weights, (4, 1, 2, 0, 3))
    weights = op.reshape(weights, (filters, height, width, depth * channels))
    layer = Convolution2d(**window(op, images, (height, width)))
    y = fused_activation(op, op.main(layer, images, weights, bias))
    return op.reshape(y, x.shape[:2] + y.shape[1:])


@reads("CONV_3D_TRANSPOSE", note="as one 2-D one, with the kernel's depth among the channels")
def conv_3d_transpose(op: Operation) -> Tensor:
    x, weights, bias = _operands(op, op.input(2), bias_index=3, channel_axis=3)
    dilations = [op.option(f"dilation_{axis}_factor", 1) for axis in "dhw"]
    op.require(dilations == [1, 1, 1], "dilation is not supported")
    *kernel, filters, channels = weights.shape
    size, stride = op.integers(0)[1:4], [op.option(f"stride_{axis}") for axis in "dhw"]
    before = [padding(op, *axis)[0] for axis in zip(size, kernel, stride, strict=True)]
    batch, depth, height, width, _ = op.static_shape(x)

    # For each output plane and kernel tap, the input plane to read, or an added plane of zeros.
    op.translation.reserve(8 * size[0] * kernel[0], op.name)
    plane, between = np.divmod(
        np.arange(size[0])[:, None] + before[0] - range(kernel[0]), stride[0]
    )
    sources = np.where((between == 0) & (plane >= 0) & (plane < depth), plane, depth)
    x = op.gather(op.pad(x, [(0, 1), *[(0, 0)] * 3]), sources, 1)
    images = op.transpose(x, (0, 1, 3, 4, 2, 5))
    images = op.reshape(images, (batch * size[0], height, width, kernel[0] * channels))
    weights = op.transpose(weights, (3, 1, 2, 0, 4))
    weights = op.reshape(weights, (filters, *kernel[1:], kernel[0] * channels))
    y = fused_activation(
        op, transposed_convolution(op, images, weights, bias, stride[1:], before[1:], size[1:])
    )
    return op.reshape(y, (batch, *size, filters))
