"""The ONNX forms of the layers that work on each element apart."""

import math
from typing import Final

import numpy as np

from nnplug.services.onnx_export.dispatch import to_onnx
from nnplug.services.onnx_export.writer import Value, Writer, int64
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BinaryOperation,
    Cast,
    Comparison,
    ComparisonOperation,
    Dequantize,
    ElementwiseBinary,
    ElementwiseUnary,
    Node,
    Quantize,
    Rounding,
    Select,
    UnaryOperation,
)

_DIVISIONS: Final = (BinaryOperation.DIV, BinaryOperation.FLOOR_DIV, BinaryOperation.FLOOR_MOD)
_MAY_GIVE_NAN: Final = (
    *_DIVISIONS,
    BinaryOperation.POWER,
    UnaryOperation.LOG,
    UnaryOperation.RSQRT,
    UnaryOperation.SQRT,
)


def _operator(name: str) -> str:
    """Spell a member's name as ONNX does: LEAKY_RELU is LeakyRelu."""
    return name.title().replace("_", "")


@to_onnx.register
def _activation(layer: Activation, node: Node, op: Writer) -> Value:
    x, kind = op.real(node.inputs[0]), _operator(layer.function.name)
    match layer.function:
        case ActivationFunction.CLIP if math.isinf(layer.alpha) or math.isinf(layer.beta):
            return op("Min", op("Max", x, layer.alpha), layer.beta)
        case ActivationFunction.CLIP:
            return op(kind, x, layer.alpha, layer.beta)
        case ActivationFunction.LEAKY_RELU | ActivationFunction.ELU:
            return op(kind, x, alpha=layer.alpha)
        case ActivationFunction.HARD_SIGMOID:
            return op(kind, x, alpha=layer.alpha, beta=layer.beta)
        case ActivationFunction.GELU_TANH:
            return op("Gelu", x, approximate="tanh")
    return op(kind, x)


@to_onnx.register
def _arithmetic(layer: ElementwiseUnary | ElementwiseBinary, node: Node, op: Writer) -> Value:
    y = _unary(layer, node, op) if isinstance(layer, ElementwiseUnary) else _binary(layer, node, op)
    if node.output.dtype.is_quantized and layer.operation in _MAY_GIVE_NAN:
        # The contract stores NaN as 0, and ONNX leaves it open.
        y = op("Where", op("IsNaN", y, gives=bool), np.zeros((), y.dtype), y, gives=y.dtype)
    return y


def _unary(layer: ElementwiseUnary, node: Node, op: Writer) -> Value:
    x = op.real(node.inputs[0])
    match layer.operation:
        case UnaryOperation.RSQRT:
            return op("Reciprocal", op("Sqrt", x))
        case UnaryOperation.NOT if x.dtype != bool:
            return op("BitwiseNot", x)
        case UnaryOperation.NEG if x.dtype.kind == "u":
            return op("Sub", np.zeros((), x.dtype), x)
    return op(_operator(layer.operation.name), x)


def _binary(layer: ElementwiseBinary, node: Node, op: Writer) -> Value:
    a, b = map(op.real, node.inputs)
    kind = _operator(layer.operation.name)
    if layer.operation in _DIVISIONS and node.output.dtype.is_integer:
        return _divide_integers(layer.operation, a, b, op)
    match layer.operation:
        case BinaryOperation.POWER | BinaryOperation.MAXIMUM | BinaryOperation.MINIMUM:
            return op(kind[:3], a, b)
        case BinaryOperation.AND | BinaryOperation.OR | BinaryOperation.XOR if a.dtype != bool:
            return op(f"Bitwise{kind}", a, b)
        case BinaryOperation.FLOOR_DIV:
            return _floor_divide(a, b, op)
        case BinaryOperation.FLOOR_MOD:
            return _floor_mod(a, b, op)
        case BinaryOperation.SQUARED_DIFFERENCE:
            difference = op("Sub", a, b)
            return op("Mul", difference, difference)
        case BinaryOperation.PRELU:
            if not node.output.dtype.is_integer:
                # ONNX broadcasts only the slope.
                if node.inputs[0].shape != node.output.shape:
                    a = op("Expand", a, int64(node.output.shape))
                return op("PRelu", a, b)
            positive = op("Greater", a, 0, gives=bool)
            return op("Where", positive, a, op("Mul", a, b), gives=a.dtype)
    return op(kind, a, b)


def _floor_mod(a: Value, b: Value, op: Writer) -> Value:
    # On floats this opset has only C's remainder, which takes the sign of a, not that of b.
    rest = op("Mod", a, b, fmod=1)
    opposed = op("Less", op("Mul", rest, op("Sign", b)), 0, gives=bool)
    return op("Where", opposed, op("Add", rest, b), rest, gives=a.dtype)


def _floor_divide(a: Value, b: Value, op: Writer) -> Value:
    """A whole quotient with a remainder near `b` was rounded up, so its floor is 1 too large."""
    quotient = op("Div", a, b)
    whole = op("Floor", quotient)
    is_near = op("Greater", op("Div", _floor_mod(a, b, op), b), 0.5, gives=bool)
    rounded_up = op("And", op("Equal", whole, quotient, gives=bool), is_near)
    return op("Sub", whole, op.cast(rounded_up, a.dtype))


def _divide_integers(operation: BinaryOperation, a: Value, b: Value, op: Writer) -> Value:
    """Divide by 1 in place of 0 or -1, on which processors trap, then correct the result."""
    traps = (0, -1) if b.dtype.kind == "i" else (0,)
    factor = None
    if b.array is None or np.isin(b.array, traps).any():
        flags = [op.cast(op("Equal", b, trap, gives=bool), b.dtype) for trap in traps]
        # This is 1 where b is 0, and 2 where b is -1.
        shift = op("Add", flags[0], op("Mul", flags[1], 2)) if flags[1:] else flags[0]
        b, factor = op("Add", b, shift), op("Sub", np.ones((), b.dtype), shift)
    if operation is BinaryOperation.FLOOR_MOD:
        return op("Mod", a, b)
    quotient = op("Div", a, b)
    if operation is BinaryOperation.FLOOR_DIV:
        rest = op("Sub", a, op("Mul", quotient, b))
        rounded_up = op("Not", op("Equal", rest, op("Mod", a, b), gives=bool))
        quotient = op("Sub", quotient, op.cast(rounded_up, a.dtype))
    return op("Mul", quotient, factor) if factor else quotient


@to_onnx.register
def _comparison(layer: Comparison, node: Node, op: Writer) -> Value:
    a, b = (op.cast(x, np.uint8) if x.dtype == bool else x for x in map(op.real, node.inputs))
    if layer.operation is ComparisonOperation.NOT_EQUAL:
        return op("Not", op("Equal", a, b, gives=bool))
    return op(_operator(layer.operation.name), a, b, gives=bool)


@to_onnx.register
def _select(layer: Select, node: Node, op: Writer) -> Value:
    condition, a, b = map(op.real, node.inputs)
    return op("Where", condition, a, b, gives=a.dtype)


@to_onnx.register
def _cast(layer: Cast, node: Node, op: Writer) -> Value:
    return op.cast(op.stored(node.inputs[0]), layer.to.numpy)


@to_onnx.register
def _quantize(layer: Quantize, node: Node, op: Writer) -> Value:
    x = op.real(node.inputs[0])
    if layer.rounding is Rounding.HALF_TO_EVEN:
        return x
    # QuantizeLinear takes ties to the even step, so it is given numbers that are on a step already.
    x = op.cast(x, np.float32)
    scales = layer.quantization.broadcast(node.output.info.rank)[0].astype(np.float32)
    steps = op("Floor", op("Add", op("Abs", op("Div", x, scales)), 0.5))
    return op("Mul", op("Mul", steps, op("Sign", x)), scales)


@to_onnx.register
def _dequantize(layer: Dequantize, node: Node, op: Writer) -> Value:
    return op.real(node.inputs[0])
