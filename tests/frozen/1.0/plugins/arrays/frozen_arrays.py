"""A plugin written for API 1.0, in the short form."""

import numpy as np

from nnplug_spec import (
    Activation,
    ActivationFunction,
    ArrayBackend,
    Between,
    BinaryOperation,
    Concat,
    Convolution2d,
    DataType,
    ElementwiseBinary,
    FullyConnected,
    OneOf,
    Option,
    Softmax,
    Splitter,
    StandIn,
)

backend = ArrayBackend(
    description="Functions on arrays",
    options=[Option("gain", 1.0, "multiplies the result of acme's Scale")],
)


@backend.implements(Convolution2d, kernel=(Between(1, 3), [1, 3]), dilation=1, groups=1)
def convolve(layer, x, weights, bias):
    padded = np.pad(x, [(0, 0), *layer.padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, layer.kernel, axis=(1, 2))
    strided = windows[:, :: layer.stride[0], :: layer.stride[1]]
    return np.einsum("nyxcij,fijc->nyxf", strided.astype(np.float64), weights) + bias


@backend.implements(
    FullyConnected, dtypes=DataType.QASYMM_S8, symmetric_weights=True, constant_inputs="weights"
)
def fully_connected(layer, x, weights, bias, *, info):
    x_code, weight_code = (tensor.require_quantization() for tensor in info.node.inputs[:2])
    packed = info.shared("packed", lambda: weights.T.astype(np.int64))
    total = (x.astype(np.int64) - x_code.zero_point) @ packed + bias
    return info.node.output.info.quantize(total * x_code.scale * np.array(weight_code.scales))


@backend.implements(Activation, function=ActivationFunction.RELU, strided=True)
def relu(layer, x, *, out):
    np.maximum(x, 0, out=out)


@backend.implements(
    ElementwiseBinary, operation=OneOf(BinaryOperation.ADD, BinaryOperation.SUB), equal_shapes=True
)
def add_or_subtract(layer, a, b):
    return a + b if layer.operation is BinaryOperation.ADD else a - b


def is_short(node):
    return node.output.shape[-1] <= 1000 or "its rows are longer than 1000"


@backend.implements(Softmax, axis=-1, rank=Between(1, 4), when=is_short)
def softmax(layer, x):
    powers = np.exp(layer.beta * (x.astype(np.float64) - x.max(-1, keepdims=True)))
    return powers / powers.sum(-1, keepdims=True)


@backend.implements(Concat)
def concatenate(layer, *parts):
    return np.concatenate(parts, layer.axis)


@backend.implements(Splitter)
def split(layer, x):
    return [x[box] for box in layer.views.slices]


@backend.implements(StandIn, domain="acme", name="Scale")
def scale(layer, x, *, setup):
    return x * layer.attributes["by"] * setup.options["gain"]
