"""Decomposing a compound float layer into simpler ones, for a backend that takes only those."""

import functools
import math

import numpy as np

from nnplug.graphs.composer import Composer
from nnplug.graphs.compositions import Gate, LstmCell
from nnplug.graphs.sharing import derived
from nnplug.passes.parts import Results, build_parts
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BatchMatMul,
    BinaryOperation,
    Convolution2d,
    DepthwiseConvolution2d,
    ElementwiseBinary,
    ElementwiseUnary,
    FullyConnected,
    Layer,
    LayerNormalization,
    LogSoftmax,
    Lstm,
    Node,
    ReduceOperation,
    Shape,
    Softmax,
    Tensor,
    UnaryOperation,
)


def lower(node: Node) -> tuple[Node, ...] | None:
    """Return simpler nodes that read the node's inputs and write its outputs, if there are any.

    Some of those may be lowered in turn, but never back to the layer that they came from. A float16
    or bfloat16 layer has no parts if they would round between them: lower its widened form.
    """
    tensors = node.inputs + node.outputs
    if not all(tensor.dtype.is_float and tensor.info.size for tensor in tensors):
        return None

    def build(op: Composer) -> Results:
        results = _decompose(node.layer, op, *node.inputs)
        return None if op.tracker.narrows else results

    return build_parts(node, build, node.name)


@functools.singledispatch
def _decompose(layer: Layer, op: Composer, *inputs: Tensor) -> Results:
    return None


def _transposed(op: Composer, weights: Tensor, permutation: Shape) -> Tensor:
    transpose = functools.partial(op.transpose, weights, permutation)
    return derived(permutation, [weights], transpose) if weights.is_constant else transpose()


def _rectified(op: Composer, x: Tensor, negative: Tensor, slope: Tensor | float) -> Tensor:
    # One of the two terms is always 0, so the sum adds no error to the product's.
    below = op.allow_rounding(op.mul(negative, slope))
    return op.add(op.activate(ActivationFunction.RELU, x), below)


@_decompose.register
def _activation(layer: Activation, op: Composer, x: Tensor) -> Results:
    kind = ActivationFunction

    def gated(curve: Tensor) -> Tensor:
        return op.mul(x, op.add(op.mul(curve, 0.5), 0.5))

    def hard_sigmoid(slope: float, offset: float) -> Tensor:
        return op.activate(kind.CLIP, op.add(op.mul(x, slope), offset), 0, 1)

    match layer.function:
        case kind.CLIP:
            return op.minimum(op.maximum(x, layer.alpha), layer.beta)
        case kind.ELU:
            negative = op.sub(op.unary(UnaryOperation.EXP, op.minimum(x, 0)), 1)
            return _rectified(op, x, negative, layer.alpha)
        case kind.GELU:
            return gated(op.unary(UnaryOperation.ERF, op.mul(x, math.sqrt(0.5))))
        case kind.GELU_TANH:
            scale = math.sqrt(2 / math.pi)
            cubic = op.mul(x, op.add(op.mul(op.mul(x, x), 0.044715 * scale), scale))
            return gated(op.activate(kind.TANH, cubic))
        case kind.HARD_SIGMOID:
            return hard_sigmoid(layer.alpha, layer.beta)
        case kind.HARD_SWISH:
            return op.mul(x, hard_sigmoid(1 / 6, 0.5))
        case kind.LEAKY_RELU:
            return _rectified(op, x, op.minimum(x, 0), layer.alpha)
        case kind.SOFTPLUS:
            # exp(x) itself would overflow.
            exponent = op.unary(UnaryOperation.NEG, op.unary(UnaryOperation.ABS, x))
            rest = op.unary(UnaryOperation.LOG, op.add(op.unary(UnaryOperation.EXP, exponent), 1))
            return op.add(op.activate(kind.RELU, x), rest)
    return None


@_decompose.register
def _binary(layer: ElementwiseBinary, op: Composer, a: Tensor, b: Tensor) -> Results:
    if layer.operation is BinaryOperation.SQUARED_DIFFERENCE:
        difference = op.sub(a, b)
        return op.mul(difference, difference)
    if layer.operation is BinaryOperation.PRELU:
        return _rectified(op, a, op.minimum(a, 0), b)
    return None


@_decompose.register
def _unary(layer: ElementwiseUnary, op: Composer, x: Tensor) -> Results:
    is_rsqrt = layer.operation is UnaryOperation.RSQRT
    return op.div(1, op.unary(UnaryOperation.SQRT, x)) if is_rsqrt else None


@_decompose.register
def _softmax(layer: Softmax, op: Composer, x: Tensor) -> Results:
    shifted = op.sub(x, op.reduce(ReduceOperation.MAX, x, [layer.axis], keep_dims=True))
    scaled = shifted if layer.beta == 1 else op.mul(shifted, layer.beta)
    powers = op.unary(UnaryOperation.EXP, scaled)
    return op.div(powers, op.reduce(ReduceOperation.SUM, powers, [layer.axis], keep_dims=True))


@_decompose.register
def _log_softmax(layer: LogSoftmax, op: Composer, x: Tensor) -> Results:
    shifted = op.sub(x, op.reduce(ReduceOperation.MAX, x, [layer.axis], keep_dims=True))
    powers = op.unary(UnaryOperation.EXP, shifted)
    total = op.reduce(ReduceOperation.SUM, powers, [layer.axis], keep_dims=True)
    return op.sub(shifted, op.unary(UnaryOperation.LOG, total))


@_decompose.register
def _layer_normalization(
    layer: LayerNormalization, op: Composer, x: Tensor, scale: Tensor, bias: Tensor
) -> Results:
    centred = op.sub(x, op.reduce(ReduceOperation.MEAN, x, [-1], keep_dims=True))
    variance = op.reduce(ReduceOperation.MEAN, op.mul(centred, centred), [-1], keep_dims=True)
    deviation = op.unary(UnaryOperation.SQRT, op.add(variance, layer.epsilon))
    return op.add(op.mul(op.div(centred, deviation), scale), bias)


@_decompose.register
def _depthwise(
    layer: DepthwiseConvolution2d, op: Composer, x: Tensor, weights: Tensor, bias: Tensor
) -> Results:
    grouped = Convolution2d(
        kernel=layer.kernel,
        stride=layer.stride,
        dilation=layer.dilation,
        padding=layer.padding,
        data_layout=layer.data_layout,
        groups=layer.data_layout.split(x.shape)[3],
    )
    return op.emit(grouped, x, _transposed(op, weights, (3, 1, 2, 0)), bias)


@_decompose.register
def _fully_connected(
    layer: FullyConnected, op: Composer, x: Tensor, weights: Tensor, bias: Tensor
) -> Results:
    is_vector = x.info.rank == 1
    rows = op.unsqueeze(x, 0) if is_vector else x
    product = op.emit(BatchMatMul(), rows, _transposed(op, weights, (1, 0)))
    product = op.squeeze(product, 0) if is_vector else product
    return product if bias.value is not None and not bias.value.any() else op.add(product, bias)


@_decompose.register
def _lstm(layer: Lstm, op: Composer, *inputs: Tensor) -> Results:
    x, weights, recurrent_weights, bias, hidden, cell = inputs
    (batch, time, _), units = x.shape, hidden.shape[1]
    no_bias = op.like(bias, np.zeros(bias.shape))
    # The inputs' share of the gates does not depend on the state, so one product serves all steps.
    shares = op.emit(FullyConnected(), op.reshape(x, (batch * time, -1)), weights, bias)
    lstm, steps = LstmCell(op, cell_clip=layer.cell_clip), []
    for share in op.split(op.reshape(shares, (batch, -1)), 1, [4 * units] * time):
        total = op.add(share, op.emit(FullyConnected(), hidden, recurrent_weights, no_bias))
        sums = dict(zip(Gate, op.split(total, 1, [units] * 4), strict=True))
        hidden, cell = lstm.step(sums, cell)
        steps.append(hidden)
    return op.reshape(op.concat(steps, 1), (batch, time, units)), hidden, cell
