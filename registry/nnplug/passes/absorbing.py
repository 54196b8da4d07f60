"""Passes that fold neighbouring layers, such as a batch normalization, into one with weights."""

from collections.abc import Iterator

import numpy as np
from attrs import evolve

from nnplug.graphs.precision import NARROW_FLOATS, holds_exactly
from nnplug.passes.editing import constant_like
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug_spec import (
    Activation,
    Array,
    BatchMatMul,
    BinaryOperation,
    BlockQuantizedFullyConnected,
    Convolution2d,
    DataLayout,
    DepthwiseConvolution2d,
    ElementwiseBinary,
    ElementwiseUnary,
    FullyConnected,
    Layer,
    LayerNormalization,
    Node,
    Pad,
    PaddingMode,
    Reshape,
    SpatialLayer,
    Tensor,
    TransposeConvolution2d,
)

# The layers that compute `f(input) * weights + bias`, and their weights' axis of output channels.
_FILTER_AXIS: dict[type[Layer], int] = {
    BlockQuantizedFullyConnected: 0,
    Convolution2d: 0,
    DepthwiseConvolution2d: 3,
    FullyConnected: 0,
    LayerNormalization: 0,
    TransposeConvolution2d: 0,
}


@rewrites(ElementwiseBinary)
def fold_channel_scales(node: Node, layer: ElementwiseBinary, sweep: Sweep) -> Replacement:
    """Fold a per-channel MUL or DIV into the weights and bias of the layer before it."""
    apply = {BinaryOperation.MUL: np.multiply, BinaryOperation.DIV: np.divide}.get(layer.operation)
    if apply is None:
        return None
    for source, factors in _channel_operands(node, sweep, commutes=apply is np.multiply):
        inputs = list(source.inputs)
        # The scales of packed weights stand in for the weights.
        index = 2 if isinstance(source.layer, BlockQuantizedFullyConnected) else 1
        weights, bias = inputs[index], inputs[-1]
        shape = [1] * weights.info.rank
        shape[_FILTER_AXIS[type(source.layer)]] = -1
        new_weights = _folded(apply, weights, factors.reshape(shape))
        if new_weights and (new_bias := _folded(apply, bias, factors)):
            inputs[index], inputs[-1] = new_weights, new_bias
            return evolve(source, inputs=inputs, outputs=node.outputs)
    return None


@rewrites(ElementwiseBinary)
def fold_channel_offsets(node: Node, layer: ElementwiseBinary, sweep: Sweep) -> Replacement:
    """Fold a per-channel ADD or SUB into the bias of the layer before it."""
    apply = {BinaryOperation.ADD: np.add, BinaryOperation.SUB: np.subtract}.get(layer.operation)
    if apply is None:
        return None
    for source, offsets in _channel_operands(node, sweep, commutes=apply is np.add):
        *others, bias = source.inputs
        if new_bias := _folded(apply, bias, offsets):
            return evolve(source, inputs=[*others, new_bias], outputs=node.outputs)
    return None


def _folded(apply: np.ufunc, parameter: Tensor, operand: Array) -> Tensor | None:
    """Apply the operation to a constant, unless the result overflows or, if narrow, is rounded."""
    if parameter.value is None:
        return None
    is_narrow = parameter.dtype in NARROW_FLOATS
    with np.errstate(all="ignore"):
        values = apply(parameter.value, operand.astype(np.float64) if is_narrow else operand)
    if not np.isfinite(values).all() or (is_narrow and not holds_exactly(parameter.dtype, values)):
        return None
    return constant_like(parameter, values)


def _channel_operands(node: Node, sweep: Sweep, *, commutes: bool) -> Iterator[tuple[Node, Array]]:
    """Yield a float layer with weights that only `node` reads, and a constant for each channel."""
    a, b = node.inputs
    for result, constant in [(a, b), (b, a)] if commutes else [(a, b)]:
        source = sweep.sole_producer(result)
        if source is None or constant.value is None or not result.dtype.is_float:
            continue
        layer = source.layer
        if type(layer) not in _FILTER_AXIS or result.info != node.output.info:
            continue
        channels_first = isinstance(layer, SpatialLayer) and layer.data_layout is DataLayout.NCHW
        axis = -3 if channels_first else -1
        lengths = (1,) * result.info.rank + constant.shape
        if constant.info.size == lengths[axis]:
            yield source, constant.value.ravel()


@rewrites(Convolution2d, DepthwiseConvolution2d)
def fold_zero_padding(
    node: Node, layer: Convolution2d | DepthwiseConvolution2d, sweep: Sweep
) -> Replacement:
    """Let a convolution do its own padding."""
    if (found := sweep.producer(node.inputs[0], Pad)) is None:
        return None
    source, pad = found
    batch, height, width, channels = (pad.padding[i] for i in layer.data_layout.split((0, 1, 2, 3)))
    if pad.mode is not PaddingMode.CONSTANT or pad.value != 0 or any(batch + channels):
        return None
    if source.inputs[0].info.size == 0:
        return None
    padded = evolve(layer, padding=np.add(layer.padding, (height, width)).tolist())
    return evolve(node, layer=padded, inputs=source.inputs + node.inputs[1:])


@rewrites(BatchMatMul)
def fully_connected_for_constant_product(node: Node, _: BatchMatMul, sweep: Sweep) -> Replacement:
    """Turn a float product by a constant matrix into FullyConnected, so backends pack it."""
    x, matrix = node.inputs
    if matrix.value is None or not x.dtype.is_float or not matrix.info.size:
        return None
    rows, columns = matrix.shape[-2:]
    if matrix.info.size != rows * columns or matrix.info.rank > x.info.rank or x.shape[-1] != rows:
        return None
    weights = constant_like(matrix, matrix.value.reshape(rows, columns).T)
    bias = constant_like(matrix, np.zeros(columns), f"{node.name}/bias")
    return evolve(node, layer=FullyConnected(), inputs=(x, weights, bias))


@rewrites(Activation, ElementwiseBinary, ElementwiseUnary)
def keep_sequences_as_images(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """Move an elementwise layer in front of the 4-D to 3-D reshape that feeds it.

    Readers write a 1-D convolution as a 2-D one between reshapes. Once the second reshape has moved
    past the batch norm, activation and sum, it cancels the next convolution's first reshape.
    """
    sequences = [tensor for tensor in node.inputs if not tensor.is_constant]
    reshapes = [found[0] for tensor in sequences if (found := sweep.producer(tensor, Reshape))]
    spare = next((each for each in reshapes if sweep.sole_producer(each.output)), None)
    if spare is None or len(reshapes) < len(sequences) or node.is_dynamic:
        return None
    image, sequence = spare.inputs[0].shape, node.output.shape
    axes = [i for i, n in enumerate(image) if n == 1 and image[:i] + image[i + 1 :] == sequence]
    if len(image) != 4 or not axes:
        return None
    if any((each.inputs[0].shape, each.output.shape) != (image, sequence) for each in reshapes):
        return None
    images = {each.output: each.inputs[0] for each in reshapes}
    for tensor in node.inputs:
        if tensor.value is not None:
            value = np.expand_dims(np.array(tensor.value, ndmin=3, copy=None), axes[0])
            images[tensor] = constant_like(tensor, value)
    result = Tensor(f"{node.output.name}/image", node.output.info.with_shape(image))
    return [
        evolve(node, inputs=[images[tensor] for tensor in node.inputs], outputs=[result]),
        evolve(spare, inputs=[result], outputs=node.outputs),
    ]


ABSORBING = (
    keep_sequences_as_images,
    fold_channel_scales,
    fold_channel_offsets,
    fold_zero_padding,
    fully_connected_for_constant_product,
)
