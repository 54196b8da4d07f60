"""The ONNX forms of the matrix products, the LSTM and the layers over images."""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from nnplug.graphs.precision import NARROW_FLOATS
from nnplug.passes.lowering import lower
from nnplug.passes.reordering import TOWARDS
from nnplug.services.onnx_export.dispatch import to_onnx, to_onnx_in_float32, write
from nnplug.services.onnx_export.writer import ExportError, Value, Writer, int64
from nnplug_spec import (
    Array,
    BatchMatMul,
    Convolution2d,
    DataLayout,
    DepthwiseConvolution2d,
    FullyConnected,
    Lstm,
    Node,
    Pooling2d,
    PoolingAlgorithm,
    Quantization,
    Resize,
    ResizeCoordinates,
    ResizeMethod,
    SpatialLayer,
    Tensor,
    TransposeConvolution2d,
    WindowLayer,
)

# ONNX orders an LSTM's gates input, output, forget, cell.
_GATE_ORDER: Final = (0, 3, 1, 2)


def _bias(node: Node, op: Writer) -> Value:
    """The bias in real numbers. A quantized layer's counts steps of input times weight scale."""
    x, weights, bias = node.inputs
    if x.info.quantization is None or weights.info.quantization is None:
        return op.stored(bias)
    scales = np.multiply(x.info.quantization.scale, weights.info.quantization.scales, dtype="f4")
    if bias.dtype.numpy == np.int32 and scales.all():
        return op.dequantize(op.stored(bias), Quantization(scales, axis=0))
    return op("Mul", op.cast(op.stored(bias), np.float32), scales)


@to_onnx.register
def _fully_connected(layer: FullyConnected, node: Node, op: Writer) -> Value:
    x, weights, _ = node.inputs
    if x.info.rank == 2:
        return op("Gemm", op.real(x), op.real(weights), _bias(node, op), transB=1)
    if x.info.quantization is None and x.dtype not in NARROW_FLOATS:
        return op("Add", op("MatMul", op.real(x), op.real(weights, (1, 0))), _bias(node, op))
    # Only Gemm lets an engine add the bias before it rounds.
    rows = op.reshape(op.stored(x), (math.prod(x.shape[:-1]), x.shape[-1]))
    rows = op.dequantize(rows, x.info.quantization) if x.info.quantization else rows
    operands = rows, op.real(weights), _bias(node, op)
    op.define(node.output, op("Gemm", *operands, transB=1))
    return op.reshape(op.stored(node.output), node.output.shape)


@to_onnx.register
def _batch_mat_mul(layer: BatchMatMul, node: Node, op: Writer) -> Value:
    return op("MatMul", *map(op.real, node.inputs))


@to_onnx.register
def _lstm(layer: Lstm, node: Node, op: Writer) -> Value | Sequence[Value]:
    x, weights, recurrent_weights, bias, hidden, cell = node.inputs
    if x.dtype.is_quantized:
        raise ExportError("ONNX has nothing that rounds at each step as TFLite's integer LSTM does")
    if layer.cell_clip > 0 and x.dtype in NARROW_FLOATS:
        return to_onnx_in_float32(node, op)
    # ONNX's `clip` bounds the gates, not the cell state, so such a layer is unrolled.
    if layer.cell_clip > 0 and (steps := lower(node)):
        for step in steps:
            write(step, op)
        return [op.stored(tensor) for tensor in node.outputs]
    (batch, time, _), units = x.shape, hidden.shape[1]
    rows = int64(np.arange(4 * units).reshape(4, units)[list(_GATE_ORDER)].reshape(1, -1))

    def by_gate(tensor: Tensor) -> Value | Array:
        return op("Gather", op.real(tensor), rows) if tensor.value is None else tensor.value[rows]

    biases = op("Concat", by_gate(bias), np.zeros((1, 4 * units), bias.dtype.numpy), axis=1)
    states = [op.reshape(op.real(state), (1, batch, units)) for state in (hidden, cell)]
    operands = [op.real(x, (1, 0, 2)), by_gate(weights), by_gate(recurrent_weights), biases]
    sequence, *last = op.many(
        "LSTM", [*operands, None, *states], [x.dtype.numpy] * 3, {"hidden_size": units}
    )
    sequence = op.transpose(op.reshape(sequence, (time, batch, units)), (1, 0, 2))
    return [sequence, *(op.reshape(state, hidden.shape) for state in last)]


def _image(layer: SpatialLayer, node: Node, op: Writer) -> Value:
    """The input in NCHW, ONNX's only layout. Engines cancel the transposes between layers."""
    is_nhwc = layer.data_layout is DataLayout.NHWC
    return op.real(node.inputs[0], TOWARDS[DataLayout.NCHW] if is_nhwc else None)


def _result(layer: SpatialLayer, node: Node, op: Writer, image: Value) -> Value:
    """Bring an NCHW result to the layer's layout, quantizing first to keep the QDQ group whole."""
    if layer.data_layout is DataLayout.NCHW:
        return image
    op.define(node.output, image)
    return op.transpose(op.stored(node.output), TOWARDS[DataLayout.NHWC])


def _window(layer: WindowLayer) -> dict[str, Any]:
    (top, bottom), (left, right) = layer.padding
    window = {"kernel_shape": layer.kernel, "strides": layer.stride}
    dilations = {} if layer.dilation == (1, 1) else {"dilations": layer.dilation}
    return {**window, **dilations, "pads": (top, left, bottom, right)}


@to_onnx.register
def _convolution(layer: Convolution2d | DepthwiseConvolution2d, node: Node, op: Writer) -> Value:
    if isinstance(layer, Convolution2d):
        groups, order = layer.groups, (0, 3, 1, 2)
    else:
        groups, order = layer.data_layout.split(node.inputs[0].shape)[3], (3, 0, 1, 2)
    operands = _image(layer, node, op), op.real(node.inputs[1], order), _bias(node, op)
    return _result(layer, node, op, op("Conv", *operands, group=groups, **_window(layer)))


@to_onnx.register
def _transpose_convolution(layer: TransposeConvolution2d, node: Node, op: Writer) -> Value:
    x, groups, window = _image(layer, node, op), layer.groups, _window(layer)
    filters, height, width, channels = node.inputs[1].shape
    if groups == 1:
        weights = op.real(node.inputs[1], (3, 0, 1, 2))
    else:
        shape = groups, filters // groups, height, width, channels
        weights = op.transpose(op.reshape(op.real(node.inputs[1]), shape), (0, 4, 1, 2, 3))
        weights = op.reshape(weights, (groups * channels, filters // groups, height, width))
    # ONNX wants output_padding below the stride. A row of zeros at the input adds one stride.
    zeros, window["output_padding"] = np.divmod(layer.output_padding, layer.stride)
    if zeros.any():
        x = op("Pad", x, int64([0] * 6 + zeros.tolist()))
    y = op("ConvTranspose", x, weights, _bias(node, op), group=groups, **window)
    return _result(layer, node, op, y)


@to_onnx.register
def _pooling(layer: Pooling2d, node: Node, op: Writer) -> Value:
    x, kind = _image(layer, node, op), f"{layer.algorithm.name.title()}Pool"
    size = layer.data_layout.split(node.inputs[0].shape)[1:3]
    if layer.kernel == layer.extent == size and not any(map(any, layer.padding)):
        y = op(f"Global{kind}", x)
    elif layer.algorithm is PoolingAlgorithm.MAX:
        y = op(kind, x, **_window(layer))
    else:
        y = op(kind, x, count_include_pad=layer.count_padding, **_window(layer))
    return _result(layer, node, op, y)


@to_onnx.register
def _resize(layer: Resize, node: Node, op: Writer) -> Value:
    x, coordinates = _image(layer, node, op), layer.coordinates
    batch, height, width, channels = layer.data_layout.split(node.inputs[0].shape)
    sizes = None, None, int64((batch, channels, *layer.size))
    repeats = not (layer.size[0] % height or layer.size[1] % width)
    if layer.method is ResizeMethod.BILINEAR:
        mode = coordinates.name.lower()
        x = op("Resize", x, *sizes, mode="linear", coordinate_transformation_mode=mode)
    elif repeats and coordinates is not ResizeCoordinates.ALIGN_CORNERS:
        # Half-pixel positions keep clear of the ties that float rounding would decide.
        x = op("Resize", x, *sizes, mode="nearest", nearest_mode="round_prefer_ceil")
    else:
        for axis, before, after in (2, height, layer.size[0]), (3, width, layer.size[1]):
            x = op("Gather", x, _nearest(coordinates, before, after), axis=axis)
    return _result(layer, node, op, x)


def _nearest(coordinates: ResizeCoordinates, before: int, after: int) -> Array:
    """The input index for each output index, in exact arithmetic."""
    index = np.arange(after, dtype=np.int64)
    if coordinates is ResizeCoordinates.ASYMMETRIC:
        return index * before // after
    if coordinates is ResizeCoordinates.HALF_PIXEL:
        return (2 * index + 1) * before // (2 * after)
    gaps = max(after - 1, 1)
    return (2 * index * (before - 1) + gaps) // (2 * gaps)
