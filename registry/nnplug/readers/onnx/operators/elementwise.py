"""Operators that work on each element apart."""

import functools
import math
from typing import Final

import numpy as np

from nnplug.graphs.precision import holds_exactly
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, Value, as_tensor, translates
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import (
    ActivationFunction,
    BinaryOperation,
    ComparisonOperation,
    DataType,
    ElementwiseBinary,
    Tensor,
    TensorInfo,
    UnaryOperation,
)

_UNARY: Final = {
    "Abs": UnaryOperation.ABS,
    "BitwiseNot": UnaryOperation.NOT,
    "Ceil": UnaryOperation.CEIL,
    "Cos": UnaryOperation.COS,
    "Erf": UnaryOperation.ERF,
    "Exp": UnaryOperation.EXP,
    "Floor": UnaryOperation.FLOOR,
    "Log": UnaryOperation.LOG,
    "Neg": UnaryOperation.NEG,
    "Not": UnaryOperation.NOT,
    "Round": UnaryOperation.ROUND,
    "Sign": UnaryOperation.SIGN,
    "Sin": UnaryOperation.SIN,
    "Sqrt": UnaryOperation.SQRT,
}

# Each function, with the attributes that are its parameters and their defaults.
_ACTIVATIONS: Final[dict[str, tuple[ActivationFunction, dict[str, float]]]] = {
    "Elu": (ActivationFunction.ELU, {"alpha": 1.0}),
    "HardSigmoid": (ActivationFunction.HARD_SIGMOID, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (ActivationFunction.HARD_SWISH, {}),
    "LeakyRelu": (ActivationFunction.LEAKY_RELU, {"alpha": 0.01}),
    "Sigmoid": (ActivationFunction.SIGMOID, {}),
    "Softplus": (ActivationFunction.SOFTPLUS, {}),
    "Tanh": (ActivationFunction.TANH, {}),
}

_BINARY: Final = {
    "Add": BinaryOperation.ADD,
    "And": BinaryOperation.AND,
    "BitwiseAnd": BinaryOperation.AND,
    "BitwiseOr": BinaryOperation.OR,
    "BitwiseXor": BinaryOperation.XOR,
    "Div": BinaryOperation.DIV,
    "Max": BinaryOperation.MAXIMUM,
    "Min": BinaryOperation.MINIMUM,
    "Mul": BinaryOperation.MUL,
    "Or": BinaryOperation.OR,
    "PRelu": BinaryOperation.PRELU,
    "Sub": BinaryOperation.SUB,
    "Sum": BinaryOperation.ADD,
    "Xor": BinaryOperation.XOR,
}

_COMPARISONS: Final = {
    "Equal": ComparisonOperation.EQUAL,
    "Greater": ComparisonOperation.GREATER,
    "GreaterOrEqual": ComparisonOperation.GREATER_OR_EQUAL,
    "Less": ComparisonOperation.LESS,
    "LessOrEqual": ComparisonOperation.LESS_OR_EQUAL,
}


@translates(*_UNARY)
def unary(op: Operator, x: Tensor) -> Tensor:
    return op.unary(_UNARY[op.node.type], x)


@translates(*_ACTIVATIONS, takes=Takes.QUANTIZED)
def activation(op: Operator, x: Tensor) -> Tensor:
    function, parameters = _ACTIVATIONS[op.node.type]
    return op.activate(function, x, *(op.get(*parameter) for parameter in parameters.items()))


@translates("Celu")
def celu(op: Operator, x: Tensor) -> Tensor:
    """ONNX's first body for this has a constant of shape [1], which makes a scalar a vector."""
    return op.mul(op.activate(ActivationFunction.ELU, op.div(x, op["alpha"]), 1.0), op["alpha"])


@translates("Gelu", takes=Takes.QUANTIZED)
def gelu(op: Operator, x: Tensor) -> Tensor:
    exact = op.choice("approximate", "none", "tanh") == "none"
    return op.activate(ActivationFunction.GELU if exact else ActivationFunction.GELU_TANH, x)


@translates("Relu", takes=Takes.CLAMPED)
def relu(op: Operator, x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        return op.binary(BinaryOperation.MAXIMUM, x, 0)
    return op.activate(ActivationFunction.RELU, x)


@translates("Clip", takes=Takes.CLAMPED)
def clip(op: Operator, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if not x.dtype.is_integer and all(t is None or t.is_constant for t in (low, high)):
        bounds = (
            op.scalar(low) if low else op.get("min", -math.inf),
            op.scalar(high) if high else op.get("max", math.inf),
        )
        return op.activate(ActivationFunction.CLIP, x, *bounds)
    for operation, bound in ((BinaryOperation.MAXIMUM, low), (BinaryOperation.MINIMUM, high)):
        x = op.binary(operation, x, op.reshape(bound, ())) if bound else x
    return x


@translates(*_BINARY, takes=Takes.QUANTIZED)
def binary(op: Operator, *operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(op.binary, _BINARY[op.node.type]), operands)


@translates("Mean")
def mean(op: Operator, *operands: Tensor) -> Tensor:
    return op.div(functools.reduce(op.add, operands), len(operands))


@translates("Pow")
def power(op: Operator, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.value is not None and exponent.shape == () and exponent.value == 2:
        return op.mul(x, x)
    dtype = _type_for_power(x.dtype, exponent)
    base, rounded = op.cast(x, dtype), op.cast(exponent, dtype)
    y = op.binary(BinaryOperation.POWER, base, rounded)
    if dtype.is_float and exponent.dtype.is_integer and not _fits(exponent, dtype):
        # An odd exponent too large for the float becomes even, and a negative result positive.
        is_odd, stays_odd = (
            op.compare(ComparisonOperation.EQUAL, op.binary(BinaryOperation.FLOOR_MOD, n, 2), 1)
            for n in (exponent, rounded)
        )
        lost = op.binary(BinaryOperation.XOR, is_odd, stays_odd)
        # The reciprocal shows the sign of a zero, whose negative powers are infinite.
        is_negative = op.compare(ComparisonOperation.LESS, op.minimum(base, op.div(1, base)), 0)
        flips = op.binary(BinaryOperation.AND, lost, is_negative)
        y = op.select(flips, op.unary(UnaryOperation.NEG, y), y)
    return op.cast(y, x.dtype)


def _type_for_power(base: DataType, exponent: Tensor) -> DataType:
    """Choose the base's own type if that holds the exponent, and else one that holds both."""
    if _fits(exponent, base):
        return base
    if exponent.dtype.is_integer:
        return base if base.is_float else DataType.SIGNED64
    is_single = base.is_float and DataType.FLOAT64 not in (base, exponent.dtype)
    return DataType.FLOAT32 if is_single else DataType.FLOAT64


def _fits(x: Tensor, dtype: DataType) -> bool:
    """Whether a cast to this type is sure to leave every element unchanged."""
    if x.value is None:
        is_wider = dtype.is_float and dtype.numpy.itemsize > x.dtype.numpy.itemsize
        return x.dtype is dtype or is_wider
    if dtype.is_float:
        return holds_exactly(dtype, x.value)
    limits = np.iinfo(dtype.numpy)
    return all(n % 1 == 0 and limits.min <= n <= limits.max for n in x.value.ravel().tolist())


@translates("Mod")
def modulo(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    if not op["fmod"] and a.dtype.is_float:
        # ONNX gives a zero remainder the divisor's sign, which the layer does not promise.
        rest = op.allow_rounding(op.binary(BinaryOperation.FLOOR_MOD, a, b))
        zero = op.mul(op.allow_rounding(op.unary(UnaryOperation.SIGN, b)), 0)
        return op.select(op.compare(ComparisonOperation.EQUAL, rest, 0), zero, rest)
    if not op["fmod"] or a.dtype.numpy.kind == "u":
        return op.binary(BinaryOperation.FLOOR_MOD, a, b)
    if a.dtype.is_float:
        sizes = [op.unary(UnaryOperation.ABS, x) for x in (a, b)]
        is_zero = op.compare(ComparisonOperation.EQUAL, a, 0)
        sign = op.select(is_zero, a, op.unary(UnaryOperation.SIGN, a))  # SIGN turns -0 into 0.
        return op.mul(op.binary(BinaryOperation.FLOOR_MOD, *sizes), sign)
    # The lowest integer has no absolute value, so correct the floored remainder instead.
    rest = op.binary(BinaryOperation.FLOOR_MOD, a, b)
    signs = op.mul(op.unary(UnaryOperation.SIGN, rest), op.unary(UnaryOperation.SIGN, a))
    return op.select(op.compare(ComparisonOperation.LESS, signs, 0), op.sub(rest, b), rest)


@translates("Reciprocal")
def reciprocal(op: Operator, x: Tensor) -> Tensor:
    return op.div(1, x)


@translates("Tan")
def tangent(op: Operator, x: Tensor) -> Tensor:
    return op.div(op.unary(UnaryOperation.SIN, x), op.unary(UnaryOperation.COS, x))


# Formulas in exp and log exist for most of these, but lose their digits near zero.
@translates("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", stand_in=True)
@translates("Expm1", "Log1p", stand_in=True)
def special_function(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    require(x.dtype.is_float, f"the input is {x.dtype.name}, not a float type")
    return op.stand_in([x], x.info)


@translates("BitShift", stand_in=True)
def bit_shift(op: Operator, x: Tensor, amount: Tensor) -> tuple[Tensor, ...]:
    op.choice("direction", "LEFT", "RIGHT")
    return op.stand_in(
        [x, amount], *ElementwiseBinary(BinaryOperation.AND).infer(x.info, amount.info)
    )


@translates(*_COMPARISONS)
def comparison(op: Operator, a: Tensor, b: Tensor) -> Tensor:
    return op.compare(_COMPARISONS[op.node.type], a, b)


@translates("IsNaN")
def is_nan(op: Operator, x: Tensor) -> Tensor:
    return op.compare(ComparisonOperation.NOT_EQUAL, x, x)


@translates("IsInf")
def is_infinite(op: Operator, x: Tensor) -> Tensor:
    positive, negative = op["detect_positive"], op["detect_negative"]
    x = op.unary(UnaryOperation.ABS, x) if positive and negative else x
    sought = math.inf if positive else -math.inf if negative else math.nan
    return op.compare(ComparisonOperation.EQUAL, x, sought)


@translates("Where")
def where(op: Operator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return op.select(condition, a, b)


@translates("Cast")
def cast(op: Operator, x: Tensor) -> Tensor:
    return op.cast(x, data_type(op["to"]))


@translates("CastLike")
def cast_like(op: Operator, x: Tensor, like: Tensor) -> Tensor:
    return op.cast(x, like.dtype)


@translates("BitCast", stand_in=True)
def bit_cast(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    dtype = data_type(op["to"])
    require(dtype.numpy.itemsize == x.dtype.numpy.itemsize, "the two types differ in width")
    return op.stand_in([x], TensorInfo(x.shape, dtype))


@translates("Identity", takes=Takes.VALUES)
def identity(op: Operator, x: Value) -> Value:
    return x


@translates("Dropout", takes=Takes.VALUES)
def dropout(
    op: Operator, x: Value, ratio: Value = None, training: Value = None
) -> tuple[Value, ...]:
    if training is not None and op.scalar(as_tensor(training)):
        require(
            ratio is not None and op.scalar(as_tensor(ratio)) == 0,
            "in training mode it is random. Export the model for inference.",
        )
    if not op.wants(1):
        return (x,)
    tensor = as_tensor(x)
    kept = op.broadcast_to(op.constant(True), tensor.shape)
    return x, kept if op.opset >= 10 else op.cast(kept, tensor.dtype)
