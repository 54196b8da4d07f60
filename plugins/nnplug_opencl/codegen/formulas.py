"""Each elementwise layer as a C expression. Standalone kernels and epilogues both use these."""

from collections.abc import Sequence

from nnplug_opencl.codegen.scalars import (
    c_type,
    float_literal,
    from_real,
    from_steps,
    requantize,
    scale,
    to_real,
)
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
    Node,
    Quantize,
    Select,
    UnaryOperation,
)

_ACTIVATIONS = {
    ActivationFunction.RELU: "at_least({0}, 0.0f)",
    ActivationFunction.CLIP: "clip({0}, {alpha}, {beta})",
    ActivationFunction.LEAKY_RELU: "leaky_relu({0}, {alpha})",
    ActivationFunction.ELU: "elu({0}, {alpha})",
    ActivationFunction.SIGMOID: "sigmoid({0})",
    ActivationFunction.TANH: "hyperbolic_tangent({0})",
    ActivationFunction.HARD_SIGMOID: "clip({alpha} * {0} + {beta}, 0.0f, 1.0f)",
    ActivationFunction.HARD_SWISH: "hard_swish({0})",
    ActivationFunction.GELU: "gelu({0})",
    ActivationFunction.GELU_TANH: "gelu_tanh({0})",
    ActivationFunction.SOFTPLUS: "softplus({0})",
}

_ON_REALS = {
    UnaryOperation.ABS: "FABS({0})",
    UnaryOperation.NEG: "-{0}",
    UnaryOperation.SIGN: "signum({0})",
    UnaryOperation.EXP: "exponential({0})",
    UnaryOperation.LOG: "log({0})",
    UnaryOperation.SQRT: "SQRT({0})",
    UnaryOperation.RSQRT: "1.0f / SQRT({0})",
    UnaryOperation.SIN: "sin({0})",
    UnaryOperation.COS: "cos({0})",
    UnaryOperation.ERF: "error_function({0})",
    UnaryOperation.FLOOR: "FLOOR({0})",
    UnaryOperation.CEIL: "CEIL({0})",
    UnaryOperation.ROUND: "RINT({0})",
    BinaryOperation.ADD: "{0} + {1}",
    BinaryOperation.SUB: "{0} - {1}",
    BinaryOperation.MUL: "{0} * {1}",
    BinaryOperation.DIV: "quotient({0}, {1})",
    BinaryOperation.FLOOR_DIV: "floor_div({0}, {1})",
    BinaryOperation.FLOOR_MOD: "floor_mod({0}, {1})",
    BinaryOperation.POWER: "pow({0}, {1})",
    BinaryOperation.MAXIMUM: "maximum({0}, {1})",
    BinaryOperation.MINIMUM: "minimum({0}, {1})",
    BinaryOperation.SQUARED_DIFFERENCE: "squared({0} - {1})",
    BinaryOperation.PRELU: "leaky_relu({0}, {1})",
}

# Arithmetic goes through an unsigned type, {U}, since only those are sure to wrap around.
_ON_INTEGERS = {
    UnaryOperation.ABS: "{0} < 0 ? -({U}){0} : ({U}){0}",
    UnaryOperation.NEG: "-({U}){0}",
    UnaryOperation.SIGN: "({0} > 0) - ({0} < 0)",
    UnaryOperation.NOT: "~{0}",
    BinaryOperation.ADD: "({U}){0} + ({U}){1}",
    BinaryOperation.SUB: "({U}){0} - ({U}){1}",
    BinaryOperation.MUL: "({U}){0} * ({U}){1}",
    BinaryOperation.DIV: "{sign}_div({0}, {1})",
    BinaryOperation.FLOOR_DIV: "{sign}_floor_div({0}, {1})",
    BinaryOperation.FLOOR_MOD: "{sign}_floor_mod({0}, {1})",
    BinaryOperation.POWER: "{sign}_power({0}, {1})",
    BinaryOperation.MAXIMUM: "MAX({0}, {1})",
    BinaryOperation.MINIMUM: "MIN({0}, {1})",
    BinaryOperation.SQUARED_DIFFERENCE: "(({U}){0} - ({U}){1}) * (({U}){0} - ({U}){1})",
    BinaryOperation.PRELU: "{0} > 0 ? ({U}){0} : ({U}){0} * ({U}){1}",
    BinaryOperation.AND: "{0} & {1}",
    BinaryOperation.OR: "{0} | {1}",
    BinaryOperation.XOR: "{0} ^ {1}",
}

_COMPARISONS = {
    ComparisonOperation.EQUAL: "==",
    ComparisonOperation.NOT_EQUAL: "!=",
    ComparisonOperation.LESS: "<",
    ComparisonOperation.LESS_OR_EQUAL: "<=",
    ComparisonOperation.GREATER: ">",
    ComparisonOperation.GREATER_OR_EQUAL: ">=",
}


def wrapping_type(dtype: DataType) -> str:
    """Return the unsigned type in which arithmetic on these integers wraps around."""
    return "ulong" if dtype.numpy.itemsize == 8 else "uint"


def formula(node: Node, operands: Sequence[str]) -> str:
    """Express a stored element of the output by those of the inputs."""
    layer, source, result = node.layer, node.inputs[0].info, node.output.info
    reals = [to_real(x.info, operand) for x, operand in zip(node.inputs, operands, strict=True)]
    match layer:
        case Activation():
            alpha, beta = float_literal(layer.alpha), float_literal(layer.beta)
            real = _ACTIVATIONS[layer.function].format(*reals, alpha=alpha, beta=beta)
            return from_real(result, real)
        case ElementwiseUnary(UnaryOperation.NOT) if source.dtype is DataType.BOOLEAN:
            return f"(!{operands[0]})"
        case ElementwiseUnary() | ElementwiseBinary() if _is_real(source.dtype):
            real = _ON_REALS[layer.operation].format(*reals)
            return from_real(result, f"nan_to_zero({real})" if _may_be_nan(node) else real)
        case ElementwiseUnary() | ElementwiseBinary():
            sign = "signed" if source.dtype.numpy.kind == "i" else "unsigned"
            template = _ON_INTEGERS[layer.operation]
            return from_real(
                result, template.format(*reals, U=wrapping_type(source.dtype), sign=sign)
            )
        case Comparison():
            return f"({reals[0]} {_COMPARISONS[layer.operation]} {reals[1]})"
        case Select():
            return f"({operands[0]} ? {operands[1]} : {operands[2]})"
        case Cast():
            number = reals[0] if source.dtype.is_float else operands[0]
            if layer.to.is_float:
                return from_real(result, f"(float){number}")
            return _cast(source.dtype, layer.to, number)
        case Quantize() if source.quantization is None:
            steps = f"nan_to_zero(quotient({reals[0]}, {float_literal(scale(result))}))"
            return from_steps(result, steps, layer.rounding)
        case Quantize():
            return requantize(source, result, operands[0], layer.rounding)
        case Dequantize():
            return from_real(result, reals[0])
    raise AssertionError(f"{node.type} is not elementwise")


def _is_real(dtype: DataType) -> bool:
    return dtype.is_float or dtype.is_quantized


def _may_be_nan(node: Node) -> bool:
    """Whether finite inputs can give a NaN that must then be quantized."""
    total = (BinaryOperation.ADD, BinaryOperation.SUB, BinaryOperation.MUL)
    return node.output.dtype.is_quantized and getattr(node.layer, "operation", None) not in total


def _cast(source: DataType, to: DataType, operand: str) -> str:
    if to is DataType.BOOLEAN:
        return f"({operand} != 0)"
    if source.is_float:
        wide = c_type(to) if to in (DataType.SIGNED64, DataType.UNSIGNED64) else "int"
        operand = f"truncate_to_{'long' if to is DataType.UNSIGNED32 else wide}({operand})"
    return f"(({c_type(to)}){operand})"
