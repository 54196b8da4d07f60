"""Elements in OpenCL C: their types, literals, and the way between stored and real values."""

import math

import numpy as np

from nnplug_spec import DataType, Rounding, TensorInfo

_C_TYPES = {
    "float16": "ushort",
    "float32": "float",
    "bool": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
}


def c_type(dtype: DataType) -> str:
    """Return the type that elements are stored as. OpenCL C has no variables of type `half`."""
    return _C_TYPES[dtype.value.removeprefix("quantized ")]


def float_literal(value: float) -> str:
    """Spell the nearest float32 exactly."""
    with np.errstate(over="ignore"):
        single = float(np.float32(value))
    if math.isnan(single):
        return "NAN"
    if math.isinf(single):
        return "INFINITY" if single > 0 else "(-INFINITY)"
    return f"({single:.9e}f)"


def literal(value: float, dtype: DataType) -> str:
    """Spell a stored element."""
    if dtype is DataType.FLOAT16:
        return f"half_bits({float_literal(value)})"
    if dtype.is_float:
        return float_literal(value)
    # Through the unsigned bits, as the most negative long has no literal.
    return f"(({c_type(dtype)}){int(value) % 2**64:#x}UL)"


def limits(dtype: DataType) -> tuple[float, float]:
    """Return the lowest and the highest stored element."""
    if dtype.is_float:
        return -math.inf, math.inf
    if dtype is DataType.BOOLEAN:
        return 0, 1
    info = np.iinfo(dtype.numpy)
    return info.min, info.max


def zero_point(info: TensorInfo) -> int:
    """Return the stored element that means 0."""
    return info.quantization.zero_point if info.quantization else 0


def scale(info: TensorInfo) -> float:
    """Return the real size of one step between stored elements."""
    return info.quantization.scale if info.quantization else 1.0


def centred(info: TensorInfo, stored: str) -> str:
    """Express a stored element less its zero point, in a type that has arithmetic."""
    if info.dtype is DataType.FLOAT16:
        return f"half_value({stored})"
    return f"({stored} - ({zero_point(info)}))" if zero_point(info) else stored


def to_real(info: TensorInfo, stored: str) -> str:
    """Express the number that a stored element stands for."""
    if info.quantization is None:
        return centred(info, stored)
    return f"({centred(info, stored)} * {float_literal(scale(info))})"


def from_real(info: TensorInfo, real: str) -> str:
    """Express the stored element for a number."""
    if info.dtype is DataType.FLOAT16:
        return f"half_bits({real})"
    if info.quantization is None:
        return f"(({c_type(info.dtype)})({real}))"
    return from_steps(info, f"({real}) * {float_literal(1 / scale(info))}")


def from_steps(
    info: TensorInfo,
    steps: str,
    rounding: Rounding = Rounding.HALF_AWAY_FROM_ZERO,
    zero: str | None = None,
) -> str:
    """Express the quantized element that lies `steps` from the zero point, or from `zero`."""
    zero = zero or f"({zero_point(info)})"
    low, high = limits(info.dtype)
    nearest = "round_to_even" if rounding is Rounding.HALF_TO_EVEN else "round_away"
    bounded = f"bound({steps}, {low} - {zero}, {high} - {zero})"
    return f"(({c_type(info.dtype)})({nearest}({bounded}) + {zero}))"


def requantize(
    source: TensorInfo,
    target: TensorInfo,
    stored: str,
    rounding: Rounding = Rounding.HALF_AWAY_FROM_ZERO,
) -> str:
    """Express an element of one tensor in the quantization of another."""
    if source.is_type_space_match(target):
        return stored
    ratio = float_literal(scale(source) / scale(target))
    return from_steps(target, f"{centred(source, stored)} * {ratio}", rounding)
