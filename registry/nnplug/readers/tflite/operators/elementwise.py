"""Activations, arithmetic, comparisons and conversions."""

import functools
import math
from typing import Final

import numpy as np

from nnplug.readers.tflite.operation import Operation, UnreadableError
from nnplug.readers.tflite.operators import int16
from nnplug.readers.tflite.table import reads
from nnplug.readers.tflite.values import Complex, Value
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BinaryOperation,
    Cast,
    Comparison,
    ComparisonOperation,
    DataType,
    Dequantize,
    ElementwiseBinary,
    ElementwiseUnary,
    Quantize,
    Select,
    Tensor,
    UnaryOperation,
)

_ACTIVATIONS: Final = {
    "RELU": Activation(ActivationFunction.RELU),
    "RELU6": Activation(ActivationFunction.CLIP, 0, 6),
    "RELU_N1_TO_1": Activation(ActivationFunction.CLIP, -1, 1),
    "RELU_0_TO_1": Activation(ActivationFunction.CLIP, 0, 1),
    "ELU": Activation(ActivationFunction.ELU, 1),
    "LOGISTIC": Activation(ActivationFunction.SIGMOID),
    "TANH": Activation(ActivationFunction.TANH),
    "HARD_SWISH": Activation(ActivationFunction.HARD_SWISH),
}

_FUSED_ACTIVATIONS: Final = dict(enumerate([None, "RELU", "RELU_N1_TO_1", "RELU6", "TANH"]))
"""By the schema's `ActivationFunctionType`."""

_UNARY: Final = {"LOGICAL_NOT": UnaryOperation.NOT} | {
    operation.name: operation
    for operation in UnaryOperation
    if operation not in (UnaryOperation.NOT, UnaryOperation.ERF)
}

_BINARY: Final = {
    "ADD": BinaryOperation.ADD,
    "SUB": BinaryOperation.SUB,
    "MUL": BinaryOperation.MUL,
    "DIV": BinaryOperation.DIV,
    "FLOOR_DIV": BinaryOperation.FLOOR_DIV,
    "FLOOR_MOD": BinaryOperation.FLOOR_MOD,
    "POW": BinaryOperation.POWER,
    "MAXIMUM": BinaryOperation.MAXIMUM,
    "MINIMUM": BinaryOperation.MINIMUM,
    "SQUARED_DIFFERENCE": BinaryOperation.SQUARED_DIFFERENCE,
    "PRELU": BinaryOperation.PRELU,
    "LOGICAL_AND": BinaryOperation.AND,
    "LOGICAL_OR": BinaryOperation.OR,
    "BITWISE_XOR": BinaryOperation.XOR,
    "STABLEHLO_ADD": BinaryOperation.ADD,
    "STABLEHLO_MULTIPLY": BinaryOperation.MUL,
    "STABLEHLO_MAXIMUM": BinaryOperation.MAXIMUM,
    "STABLEHLO_MINIMUM": BinaryOperation.MINIMUM,
    "STABLEHLO_OR": BinaryOperation.OR,
    "STABLEHLO_AND": BinaryOperation.AND,
}

_ON_BOOLEANS: Final = {
    BinaryOperation.ADD: BinaryOperation.OR,
    BinaryOperation.MAXIMUM: BinaryOperation.OR,
    BinaryOperation.MUL: BinaryOperation.AND,
    BinaryOperation.MINIMUM: BinaryOperation.AND,
}

_COMPARISONS: Final = {
    "EQUAL": ComparisonOperation.EQUAL,
    "NOT_EQUAL": ComparisonOperation.NOT_EQUAL,
    "LESS": ComparisonOperation.LESS,
    "LESS_EQUAL": ComparisonOperation.LESS_OR_EQUAL,
    "GREATER": ComparisonOperation.GREATER,
    "GREATER_EQUAL": ComparisonOperation.GREATER_OR_EQUAL,
}


def fused_activation(op: Operation, x: Tensor, function: int | None = None) -> Tensor:
    """Apply a fused activation, by default the operator's own, as a separate layer."""
    function = op.option("fused_activation_function") if function is None else function
    op.require(function in _FUSED_ACTIVATIONS, f"the fused activation {function} is not supported")
    if (name := _FUSED_ACTIVATIONS[function]) is None:
        return x
    layer = _ACTIVATIONS[name]
    if name == "TANH":
        # The output's scale covers -1 to 1, so the value before the tanh would saturate.
        op.require(x.dtype.is_float, "a fused TANH is supported only on floats")
    if not x.dtype.is_integer:
        return op.main(layer, x, role=name.lower())
    x = op.maximum(x, max(int(layer.alpha), np.iinfo(x.dtype.numpy).min))
    return x if name == "RELU" else op.minimum(x, layer.beta)


@reads(*_ACTIVATIONS, *_UNARY)
def unary(op: Operation) -> Tensor:
    if int16.is_tabulated(op):
        return int16.look_up(op)
    return op.main(_ACTIVATIONS.get(op.kind) or ElementwiseUnary(_UNARY[op.kind]), op.input())


@reads("LEAKY_RELU")
def leaky_relu(op: Operation) -> Tensor:
    return op.main(Activation(ActivationFunction.LEAKY_RELU, op.option("alpha")), op.input())


@reads("GELU")
def gelu(op: Operation) -> Tensor:
    if int16.is_tabulated(op):
        return int16.look_up(op)
    function = ActivationFunction.GELU_TANH if op.option("approximate") else ActivationFunction.GELU
    return op.main(Activation(function), op.input())


@reads(*_BINARY)
def binary(op: Operation) -> Tensor:
    a, b, operation = op.input(0), op.input(1), _BINARY[op.kind]
    if a.dtype is DataType.BOOLEAN:
        return op.main(ElementwiseBinary(_ON_BOOLEANS.get(operation, operation)), a, b)
    if a.dtype.is_quantized and {b.dtype, op.outputs[0].dtype} != {a.dtype}:
        a, b = op.dequantize(a), op.dequantize(b)
    return fused_activation(op, op.main(ElementwiseBinary(operation), a, b))


@reads("SQUARE")
def square(op: Operation) -> Tensor:
    return op.main(ElementwiseBinary(BinaryOperation.MUL), op.input(), op.input())


@reads("ADD_N")
def add_n(op: Operation) -> Tensor:
    terms = map(op.dequantize, op.inputs())
    return functools.reduce(op.add, terms)


@reads("RIGHT_SHIFT", note="as a division")
def right_shift(op: Operation) -> Tensor:
    x, bits = (op.cast(op.input(index), DataType.SIGNED64) for index in (0, 1))
    bits = clamp(op, bits, 0, 8 * op.input().dtype.numpy.itemsize - 1)
    divisor = op.binary(BinaryOperation.POWER, 2, bits)
    return op.main(ElementwiseBinary(BinaryOperation.FLOOR_DIV), x, divisor)


@reads("STABLEHLO_SHIFT_LEFT", note="as a multiplication")
def shift_left(op: Operation) -> Tensor:
    x = op.input(0)
    width = 8 * x.dtype.numpy.itemsize
    # A count beyond either end of the type's width reads the last factor, and shifts all bits out.
    factors = np.array([*(1 << bits for bits in range(width)), 0], np.uint64)
    counts = clamp(op, op.cast(op.input(1), DataType.SIGNED64), -1, width)
    return op.main(
        ElementwiseBinary(BinaryOperation.MUL), x, op.gather(op.like(x, factors), counts)
    )


def clamp(op: Operation, x: Tensor, low: int, high: int) -> Tensor:
    """Bound integers."""
    return op.minimum(op.maximum(x, low), high)


@reads("ATAN2", note="with ONNX's Atan")
def atan2(op: Operation) -> Tensor:
    y, x = op.input(0), op.input(1)
    rise, run = (op.unary(UnaryOperation.ABS, side) for side in (y, x))
    # 0 / 0 and inf / inf are NaN, but C's atan2 takes those slopes as 0 and 1.
    equal = op.compare(ComparisonOperation.EQUAL, rise, run)
    tie = op.unary(UnaryOperation.SIGN, rise)
    slope = op.select(equal, tie, op.div(rise, run))
    (angle,) = op.onnx("Atan", [slope], [slope.info])
    mirrored = op.sub(math.pi, angle)
    angle = op.select(_sign_bit(op, x), mirrored, angle)
    negated = op.unary(UnaryOperation.NEG, angle)
    return op.select(_sign_bit(op, y), negated, angle)


def _sign_bit(op: Operation, x: Tensor) -> Tensor:
    """Whether each element is negative or -0, which only its reciprocal tells from 0."""
    return op.compare(ComparisonOperation.LESS, op.add(x, op.div(1, x)), 0)


@reads(*_COMPARISONS)
def comparison(op: Operation) -> Tensor:
    return op.main(Comparison(_COMPARISONS[op.kind]), op.input(0), op.input(1))


@reads("SELECT", "SELECT_V2")
def select(op: Operation) -> Tensor:
    condition, a, b = op.input(0), op.input(1), op.input(2)
    if op.kind == "SELECT" and condition.info.rank == 1:  # It picks whole rows.
        condition = op.reshape(condition, condition.shape + (1,) * (a.info.rank - 1))
    return op.main(Select(), condition, a, op.cast(b, a.dtype, a.info.quantization))


@reads("CAST")
def cast(op: Operation) -> Value:
    x, output = op.value(0), op.outputs[0]
    if output.type == "COMPLEX64":
        if isinstance(x, Complex):
            return x
        real = op.cast(op.tensor(x), DataType.FLOAT32)
        return Complex(real, op.full(real.shape, real))
    return op.main(Cast(output.dtype, output.code), op.real_part())


@reads("BITCAST", note="between integer types of one width")
def bitcast(op: Operation) -> Tensor:
    x, output = op.input(), op.outputs[0]
    op.require(
        x.dtype.numpy.itemsize == output.dtype.numpy.itemsize
        and not (x.dtype.is_float or output.dtype.is_float),
        "it is supported only between integer types of one width",
    )
    return op.main(Cast(output.dtype, output.code), x)


@reads("QUANTIZE")
def quantize(op: Operation) -> Tensor:
    output = op.outputs[0]
    if output.code is None:
        raise UnreadableError(f"it cannot quantize to {output.type}, or without a scale")
    return op.main(
        Quantize(output.dtype, output.code), op.real() if _is_scaled_integer(op) else op.input()
    )


@reads("DEQUANTIZE", note="also of float16")
def dequantize(op: Operation) -> Tensor:
    x, dtype = op.input(), op.outputs[0].dtype
    if _is_scaled_integer(op):
        return op.real()
    return op.main(Cast(dtype) if x.dtype.is_float else Dequantize(dtype), x)


def _is_scaled_integer(op: Operation) -> bool:
    """Whether the input has a scale, but a type that no layer takes as quantized."""
    return op.input().dtype.is_integer and op.declared(0).quantization is not None


@reads("FAKE_QUANT", note="as float arithmetic")
def fake_quant(op: Operation) -> Tensor:
    low, high = np.float32(op.option("min")), np.float32(op.option("max"))
    bits = op.option("num_bits")
    op.require(low < high and 2 <= bits <= 16, "it needs min below max, and 2 to 16 bits")
    first, last = int(op.option("narrow_range")), 2**bits - 1
    scale = (high - low) / np.float32(last - first)
    # The range moves by less than a step, so that 0 is one of its values.
    zero = min(max(math.floor(first - low / scale + 0.5), first), last)
    low, high = (first - zero) * scale, (last - zero) * scale
    x = op.activate(ActivationFunction.CLIP, op.input(), float(low), float(high))
    steps = op.unary(UnaryOperation.FLOOR, op.add(op.div(op.sub(x, low), scale), 0.5))
    return op.add(op.mul(steps, scale), low)
