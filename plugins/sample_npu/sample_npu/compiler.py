"""Turning layers into a command stream. All floating-point work happens here, ahead of time."""

import math
from collections.abc import Callable
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from nnplug_spec import (
    Activation,
    ActivationFunction,
    Array,
    DepthwiseConvolution2d,
    ElementwiseBinary,
    Error,
    Layer,
    Node,
    Pooling2d,
    PoolingAlgorithm,
    Reshape,
    SubgraphView,
    Tensor,
    WindowLayer,
)
from sample_npu.simulator.commands import (
    CHANNEL,
    CONSTANTS,
    FIRST_PORT,
    SRAM,
    Add,
    Command,
    Convolve,
    Dma,
    FeatureMap,
    Lookup,
    Pool,
    Program,
    Window,
)
from sample_npu.simulator.device import is_installed
from sample_npu.sram import Stage, stages

ACTIVATIONS: Final[dict[ActivationFunction, Callable[[Activation, Array], Array]]] = {
    ActivationFunction.RELU: lambda layer, x: np.maximum(x, 0),
    ActivationFunction.CLIP: lambda layer, x: np.clip(x, layer.alpha, layer.beta),
    ActivationFunction.SIGMOID: lambda layer, x: (1 + np.tanh(x / 2)) / 2,
    ActivationFunction.TANH: lambda layer, x: np.tanh(x),
}
"""The functions that become lookup tables."""

_MULTIPLIER_BITS: Final = 24
_LONGEST_SHIFT: Final = 54
_SATURATING_FACTOR: Final = 2.0**16
"""From here up, even the smallest nonzero mean of the largest window saturates."""


def compile_part(part: SubgraphView, sram_bytes: int) -> bytes:
    """Compile a part that fits. The stream knows inputs and outputs by position, not by name."""
    if not is_installed("compiler"):
        raise Error("its compiler is not installed. Load a bundle that was compiled elsewhere")
    ports = {tensor: FIRST_PORT + i for i, tensor in enumerate(part.inputs + part.outputs)}
    commands: list[Command] = []
    constants = bytearray()

    def load_constant(data: bytes, address: int) -> None:
        commands.append(Dma(CONSTANTS, len(constants), SRAM, address, len(data)))
        constants.extend(data)

    for node, stage in zip(part.nodes, stages(part, sram_bytes), strict=True):
        at = stage.addresses
        for tensor in stage.loads:
            if tensor.is_constant:
                load_constant(tensor.require_value().tobytes(), at[tensor])
            else:
                commands.append(Dma(ports[tensor], 0, SRAM, at[tensor], tensor.info.nbytes))
        command, parameters = _translate(stage)
        if parameters:
            load_constant(parameters, stage.parameters)
        commands.append(command)
        if (output := node.output) in ports:
            commands.append(Dma(SRAM, at[output], ports[output], 0, output.info.nbytes))
    return Program(tuple(commands), bytes(constants)).to_bytes()


def rescaling(source: Tensor, target: Tensor) -> float:
    """How many steps of the target make one step of the source."""
    return source.require_quantization().scale / target.require_quantization().scale


def _translate(stage: Stage) -> tuple[Command, bytes]:
    """Return the layer's command, and the bytes that it expects at `stage.parameters`."""
    node = stage.node
    source, target = node.inputs[0], node.output
    x, y = _feature_map(stage, source), _feature_map(stage, target)
    match layer := node.layer:
        case Reshape():
            return Dma(SRAM, x.address, SRAM, y.address, target.info.nbytes), b""
        case Activation():
            real = ACTIVATIONS[layer.function](layer, source.info.dequantize(np.arange(-128, 128)))
            return Lookup(x, y, stage.parameters), target.info.quantize(real).tobytes()
        case Pooling2d():
            average = layer.algorithm is PoolingAlgorithm.AVERAGE
            multiplier, shift = _fixed_point(rescaling(source, target))
            return Pool(x, y, _window(layer), average, int(multiplier), int(shift)), b""
        case ElementwiseBinary():
            factors = [rescaling(tensor, target) for tensor in node.inputs]
            shared = int(_fixed_point(max(factors))[1])
            a, b = (math.ceil(math.ldexp(factor, shared)) for factor in factors)
            return Add(x, _feature_map(stage, node.inputs[1]), y, a, b, shared), b""
        case _:  # The convolutions, and FullyConnected as one with a 1x1 kernel.
            channels, at = _channels(node), stage.parameters
            depthwise = isinstance(layer, DepthwiseConvolution2d)
            command = Convolve(x, y, _window(layer), at + len(channels), at, depthwise)
            return command, channels + node.inputs[1].require_value().tobytes()


def _channels(node: Node) -> bytes:
    source, weights, bias = node.inputs
    factors = np.multiply(rescaling(source, node.output), weights.require_quantization().scales)
    table = np.empty(bias.shape, CHANNEL)
    table["bias"] = bias.require_value()
    table["multiplier"], table["shift"] = _fixed_point(factors)
    return table.tobytes()


def _fixed_point(factor: ArrayLike) -> tuple[Array, Array]:
    """Write a factor as `multiplier / 2 ** shift`, rounded up so that exact ties stay ties."""
    bounded = np.minimum(factor, _SATURATING_FACTOR)
    shift = np.minimum(_MULTIPLIER_BITS - np.frexp(bounded)[1], _LONGEST_SHIFT)
    return np.ceil(np.ldexp(bounded, shift)), shift


def _feature_map(stage: Stage, tensor: Tensor) -> FeatureMap:
    *outer, height, width, channels = (1, 1, 1, *tensor.shape)
    address, zero_point = stage.addresses[tensor], tensor.require_quantization().zero_point
    return FeatureMap(address, math.prod(outer), height, width, channels, zero_point)


def _window(layer: Layer) -> Window:
    if not isinstance(layer, WindowLayer):
        return Window()
    (top, _), (left, _) = layer.padding
    return Window(*layer.kernel, *layer.stride, top, left)
