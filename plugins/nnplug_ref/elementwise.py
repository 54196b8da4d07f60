"""Layers that work on each element apart."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np

from nnplug_ref.arithmetic import (
    divide_towards_zero,
    load,
    requantize,
    round_half_away,
    saturate,
    steps,
    store,
)
from nnplug_ref.backend import QUANTIZED, REALS, implements
from nnplug_ref.erf import erf
from nnplug_spec import (
    Activation,
    ActivationFunction,
    Array,
    BinaryOperation,
    Cast,
    Comparison,
    ComparisonOperation,
    DataType,
    Dequantize,
    ElementwiseBinary,
    ElementwiseUnary,
    Node,
    Quantize,
    Rounding,
    Select,
    UnaryOperation,
    WorkloadInfo,
)


def sigmoid(x: Array) -> Array:
    """The logistic function."""
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b) if a.dtype.kind == "f" else divide_towards_zero(a, b)


def _floor_divide(a: Array, b: Array) -> Array:
    # As LiteRT does, divide in float64. In float32, 1 / 0.1 would round up to 10.
    return np.asarray(np.floor(a / b.astype(np.float64)) if a.dtype.kind == "f" else a // b)


def _floor_mod(a: Array, b: Array) -> Array:
    rest = np.mod(a, b)
    # A zero remainder has the dividend's sign, as in LiteRT. numpy gives it the divisor's.
    return np.where(rest == 0, np.copysign(rest, a), rest) if a.dtype.kind == "f" else rest


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "i":
        return np.asarray(a**b)
    # numpy refuses negative integer powers. They truncate to 0, unless the base is 1 or -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.where(b < 0, b & 1, b))


_ACTIVATIONS: Final[Mapping[ActivationFunction, Callable[[Array, float, float], Any]]] = {
    ActivationFunction.RELU: lambda x, *_: np.maximum(x, 0),
    ActivationFunction.CLIP: lambda x, alpha, beta: np.clip(x, alpha, beta),
    ActivationFunction.LEAKY_RELU: lambda x, alpha, _: np.where(x > 0, x, alpha * x),
    ActivationFunction.ELU: lambda x, alpha, _: np.where(x > 0, x, alpha * np.expm1(x)),
    ActivationFunction.SIGMOID: lambda x, *_: sigmoid(x),
    ActivationFunction.TANH: lambda x, *_: np.tanh(x),
    ActivationFunction.HARD_SIGMOID: lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    ActivationFunction.HARD_SWISH: lambda x, *_: x * (np.clip(x + 3, 0, 6) / 6),
    ActivationFunction.GELU: lambda x, *_: x * ((1 + erf(x / math.sqrt(2))) / 2),
    ActivationFunction.GELU_TANH: lambda x, *_: _gelu_tanh(x),
    ActivationFunction.SOFTPLUS: lambda x, *_: np.logaddexp(x, 0),
}

_UNARY: Final[Mapping[UnaryOperation, Callable[[Array], Any]]] = {
    UnaryOperation.ABS: np.abs,
    UnaryOperation.NEG: np.negative,
    UnaryOperation.SIGN: np.sign,
    UnaryOperation.EXP: np.exp,
    UnaryOperation.LOG: np.log,
    UnaryOperation.SQRT: np.sqrt,
    UnaryOperation.RSQRT: lambda x: 1 / np.sqrt(x),
    UnaryOperation.SIN: np.sin,
    UnaryOperation.COS: np.cos,
    UnaryOperation.ERF: erf,
    UnaryOperation.FLOOR: np.floor,
    UnaryOperation.CEIL: np.ceil,
    UnaryOperation.ROUND: np.rint,
    UnaryOperation.NOT: np.invert,
}

_BINARY: Final[Mapping[BinaryOperation, Callable[[Array, Array], Any]]] = {
    BinaryOperation.ADD: np.add,
    BinaryOperation.SUB: np.subtract,
    BinaryOperation.MUL: np.multiply,
    BinaryOperation.DIV: _divide,
    BinaryOperation.FLOOR_DIV: _floor_divide,
    BinaryOperation.FLOOR_MOD: _floor_mod,
    BinaryOperation.POWER: _power,
    BinaryOperation.MAXIMUM: np.maximum,
    BinaryOperation.MINIMUM: np.minimum,
    BinaryOperation.SQUARED_DIFFERENCE: lambda a, b: np.square(a - b),
    BinaryOperation.PRELU: lambda a, b: np.where(a > 0, a, a * b),
    BinaryOperation.AND: np.bitwise_and,
    BinaryOperation.OR: np.bitwise_or,
    BinaryOperation.XOR: np.bitwise_xor,
}

_COMPARISONS: Final[Mapping[ComparisonOperation, Callable[[Array, Array], Any]]] = {
    ComparisonOperation.EQUAL: np.equal,
    ComparisonOperation.NOT_EQUAL: np.not_equal,
    ComparisonOperation.LESS: np.less,
    ComparisonOperation.LESS_OR_EQUAL: np.less_equal,
    ComparisonOperation.GREATER: np.greater,
    ComparisonOperation.GREATER_OR_EQUAL: np.greater_equal,
}


@implements(Activation, REALS)
def activation(layer: Activation, x: Array, *, info: WorkloadInfo) -> Array:
    return _apply(lambda x: _ACTIVATIONS[layer.function](x, layer.alpha, layer.beta), x, info)


@implements(ElementwiseUnary)
def unary(layer: ElementwiseUnary, x: Array, *, info: WorkloadInfo) -> Array:
    return _apply(_UNARY[layer.operation], x, info)


def _apply(function: Callable[[Array], Any], x: Array, info: WorkloadInfo) -> Array:
    source, target = info.node.inputs[0], info.node.output

    def evaluate(stored: Array) -> Array:
        return store(function(load(stored, source)), target)

    if source.dtype not in (DataType.QASYMM_U8, DataType.QASYMM_S8):
        return evaluate(x)
    table = info.shared("table", lambda: evaluate(np.arange(256, dtype=np.uint8).view(x.dtype)))
    return np.asarray(table.take(x.view(np.uint8)))


@implements(ElementwiseBinary)
def binary(layer: ElementwiseBinary, a: Array, b: Array, *, info: WorkloadInfo) -> Array:
    node = info.node
    if node.output.dtype.is_quantized and layer.operation in _INTEGER_FORMS:
        return _quantized_binary(layer.operation, a, b, node)
    return store(_BINARY[layer.operation](*map(load, (a, b), node.inputs)), node.output)


_INTEGER_FORMS: Final = (BinaryOperation.ADD, BinaryOperation.SUB, BinaryOperation.MUL)


def _quantized_binary(operation: BinaryOperation, a: Array, b: Array, node: Node) -> Array:
    a, b = (x.astype(np.int64) for x in map(steps, (a, b), node.inputs))
    a_scale, b_scale = (tensor.require_quantization().scale for tensor in node.inputs)
    if operation is BinaryOperation.MUL:
        return requantize(a * b, a_scale * b_scale, node.output)
    # Terms need a common step: 24 bits finer than the output's, unless that would overflow int64.
    step = max(node.output.require_quantization().scale / 2**24, max(a_scale, b_scale) / 2**44)
    total = _BINARY[operation](a * round(a_scale / step), b * round(b_scale / step))
    return requantize(total, step, node.output)


@implements(Comparison)
def comparison(layer: Comparison, a: Array, b: Array, *, info: WorkloadInfo) -> Array:
    return np.asarray(_COMPARISONS[layer.operation](*map(load, (a, b), info.node.inputs)))


@implements(Select)
def select(layer: Select, condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@implements(Cast)
def cast(layer: Cast, x: Array) -> Array:
    return x.astype(layer.to.numpy)


@implements(Quantize, REALS)
def quantize(layer: Quantize, x: Array, *, info: WorkloadInfo) -> Array:
    real = load(x, info.node.inputs[0])
    scales, zero_points = layer.quantization.broadcast(x.ndim)
    # Both formats divide float32 in float32, and that rounding decides which values are ties.
    ratio = np.nan_to_num(real / scales.astype(real.dtype))
    rounded = np.rint(ratio) if layer.rounding is Rounding.HALF_TO_EVEN else round_half_away(ratio)
    return saturate(rounded + zero_points, layer.to)


@implements(Dequantize, QUANTIZED)
def dequantize(layer: Dequantize, x: Array, *, info: WorkloadInfo) -> Array:
    source = info.node.inputs[0]
    precision = np.float64 if layer.to is DataType.FLOAT64 else np.float32
    scales, _ = source.require_quantization().broadcast(x.ndim)
    return store(np.multiply(steps(x, source), scales, dtype=precision), info.node.output)
