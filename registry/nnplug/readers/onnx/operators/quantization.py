"""Operators on quantized numbers.

With constant scales and 8 bits they give quantized tensors, as `quantized` describes. Otherwise
they are the arithmetic that ONNX defines, in floats.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from attrs import evolve
from onnx import TensorProto

from nnplug.graphs.shapes import normalize_axis
from nnplug.graphs.stand_ins import STANDARD
from nnplug.readers.onnx.blockwise import Blockwise, in_blocks
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import (
    TRANSLATORS,
    Operator,
    Takes,
    UnsupportedConstant,
    Value,
    as_tensor,
    as_tensors,
    filled,
    translates,
)
from nnplug.readers.onnx.operators.convolution import convolution
from nnplug.readers.onnx.operators.linear import matmul
from nnplug.readers.onnx.quantized import PendingResult, QuantizedValue, apply, requantize, shifted
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import (
    ActivationFunction,
    BinaryOperation,
    Cast,
    ComparisonOperation,
    DataType,
    Quantization,
    ReduceOperation,
    Tensor,
    UnaryOperation,
)

_OFFSETS: Final = {DataType.SIGNED8: 0, DataType.UNSIGNED8: 128}
"""How much larger the numbers of each 8-bit type are than those of int8."""

_EXACT_IN_FLOAT32: Final = 2**24


@translates("DequantizeLinear", takes=Takes.VALUES)
def dequantize_linear(op: Operator, x: Value, scale: Value, zero_point: Value = None) -> Value:
    dtype = data_type(op["output_dtype"]) if op.get("output_dtype") else None
    expand = functools.partial(dequantize, op, x, scale, zero_point, op.get("axis", 1), dtype)
    if dtype in (None, as_tensor(scale).dtype) and (found := in_blocks(op, x, scale, zero_point)):
        return Blockwise(*found, lambda: as_tensor(expand()))
    return expand()


@translates("QuantizeLinear", takes=Takes.VALUES)
def quantize(op: Operator, x: Value, scale: Value, zero_point: Value = None) -> Value:
    """Round real numbers to stored ones."""
    step, (zero,) = as_tensor(scale), as_tensors([zero_point])
    dtype = zero.dtype if zero else data_type(op.get("output_dtype") or TensorProto.UINT8)
    require(dtype.is_integer, f"it cannot quantize to {dtype.name}")
    axis = op.get("axis", 1)
    if step.info.size == 1 and (quantization := _int8_quantization(op, dtype, step, zero, 0)):
        if isinstance(x, PendingResult) and (result := x.quantized(quantization)):
            return QuantizedValue(op, result, dtype)
        real = x.tensor if isinstance(x, QuantizedValue) and x.dtype.is_float else as_tensor(x)
        if not real.dtype.is_integer:
            return QuantizedValue(op, requantize(op, real, quantization), dtype)
    real = as_tensor(x)
    precision = data_type(op["precision"]) if op.get("precision") else step.dtype
    steps = op.div(op.cast(real, precision), _spread(op, op.cast(step, precision), real, axis))
    steps = op.unary(UnaryOperation.ROUND, op.widen(steps))
    if zero is not None:
        steps = op.add(steps, _spread(op, op.cast(zero, steps.dtype), real, axis))
    return _saturate(op, steps, dtype)


@translates("DynamicQuantizeLinear")
def dynamic_quantize(op: Operator, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to uint8, with the smallest scale that covers the tensor's range and 0."""
    axes = range(x.info.rank)
    low = op.binary(BinaryOperation.MINIMUM, op.reduce(ReduceOperation.MIN, x, axes), 0)
    high = op.binary(BinaryOperation.MAXIMUM, op.reduce(ReduceOperation.MAX, x, axes), 0)
    is_zero = op.compare(ComparisonOperation.EQUAL, high, low)
    scale = op.select(is_zero, 1, op.div(op.sub(high, low), 255))
    steps = op.unary(UnaryOperation.ROUND, op.div(op.unary(UnaryOperation.NEG, low), scale))
    zero_point = _saturate(op, steps, DataType.UNSIGNED8)
    return as_tensor(quantize(op, x, scale, zero_point)), scale, zero_point


def _saturate(op: Operator, whole: Tensor, dtype: DataType) -> Tensor:
    """Store floats that hold whole numbers, clamped to the type's range."""
    limits = np.iinfo(dtype.numpy)
    clamped = op.activate(ActivationFunction.CLIP, whole, limits.min, limits.max)
    stored = op.cast(clamped, dtype)
    if clamped.dtype is DataType.FLOAT32 and limits.max < _EXACT_IN_FLOAT32:
        op.draft.exact_floats[stored] = clamped
    return stored


def dequantize(
    op: Operator,
    x: Value,
    scale: Value,
    zero_point: Value,
    axis: int = 1,
    dtype: DataType | None = None,
) -> Value:
    """Return the real numbers that stored ones stand for."""
    # Each number of a type narrower than a byte is a float32 too.
    x, zero_point = (
        op.constant(value.value, DataType.FLOAT32)
        if isinstance(value, UnsupportedConstant)
        else value
        for value in (x, zero_point)
    )
    step, (zero,) = as_tensor(scale), as_tensors([zero_point])
    dtype = dtype or step.dtype
    if (
        isinstance(x, QuantizedValue)
        and step.info.size == 1
        and (quantization := _int8_quantization(op, x.dtype, step, zero, 0))
    ):
        return QuantizedValue(op, _relabelled(op, x.tensor, quantization), dtype)
    stored = as_tensor(x)
    if step.info.size == 1 or stored.is_constant:
        along = normalize_axis(axis, stored.info.rank) if step.info.size > 1 else 0
        if quantization := _int8_quantization(op, stored.dtype, step, zero, along):
            return QuantizedValue(op, _as_int8(op, stored, quantization), dtype)
    steps = op.cast(stored, DataType.FLOAT32)
    if zero is not None:
        steps = op.sub(steps, _spread(op, op.cast(zero, DataType.FLOAT32), stored, axis))
    return op.cast(op.mul(steps, _spread(op, op.cast(step, DataType.FLOAT32), stored, axis)), dtype)


def _int8_quantization(
    op: Operator, dtype: DataType, scale: Tensor, zero_point: Tensor | None, axis: int
) -> Quantization | None:
    """Return the equivalent int8 quantization, or None if a tensor cannot carry it."""
    zeros = np.zeros((), np.int8) if zero_point is None else zero_point.value
    if dtype not in _OFFSETS or op.get("block_size") or scale.value is None or zeros is None:
        return None
    scales = scale.value.astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    return Quantization(scales, zeros.astype(np.int64) - _OFFSETS[dtype], axis)


def _relabelled(op: Operator, x: Tensor, quantization: Quantization) -> Tensor:
    """Give the tensor another quantization, without changing its stored integers."""
    return (
        x
        if x.info.quantization == quantization
        else op.emit(Cast(DataType.QASYMM_S8, quantization), x)
    )


def _as_int8(op: Operator, stored: Tensor, quantization: Quantization) -> Tensor:
    offset = _OFFSETS[stored.dtype]
    if stored.value is not None:
        value = (stored.value ^ offset).view(np.int8) if offset else stored.value
        return op.builder.constant(value, quantization, name=stored.name)
    if not offset:
        return _relabelled(op, stored, quantization)
    return requantize(
        op, op.emit(Cast(DataType.QASYMM_U8, shifted(quantization, offset)), stored), quantization
    )


def _spread(op: Operator, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape scales or zero points so that they broadcast against the tensor."""
    if parameter.info.size == 1:
        return op.reshape(parameter, ())
    if block := op.get("block_size"):
        axis = normalize_axis(axis, x.info.rank)
        op.reserve_table([x.shape[axis]])
        return op.gather(parameter, np.arange(x.shape[axis]) // block, axis)
    if parameter.info.rank > 1:
        return parameter
    return op.unsqueeze(parameter, *range(1, x.info.rank - normalize_axis(axis, x.info.rank)))


def apply_and_quantize(
    op: Operator,
    name: str,
    inputs: Sequence[Value],
    scale: Value,
    zero_point: Value,
    **changes: Any,
) -> Value:
    """Apply the standard operator `name` to dequantized inputs, and quantize its result."""
    inner = evolve(op, node=evolve(op.node, domain=STANDARD, type=name), **changes)
    (result,) = apply(inner, TRANSLATORS[STANDARD, name], inputs)
    return quantize(op, result, scale, zero_point)


def dequantize_bias(op: Operator, bias: Value, x_scale: Value, weights_scale: Value) -> Value:
    """Return the real numbers for a bias that counts in steps of the two scales' product."""
    if bias is None:
        return None
    stored, a, b = map(as_tensor, (bias, x_scale, weights_scale))
    real = op.mul(op.cast(stored, DataType.FLOAT32), op.mul(op.widen(a), op.widen(b)))
    if real.is_constant:
        exact = math.prod(t.require_value().astype(np.float64) for t in (a, b, stored))
        op.draft.exact_biases[real] = np.asarray(exact)
    return real


@translates("QLinearConv", takes=Takes.VALUES)
def quantized_convolution(op: Operator, *inputs: Value) -> Value:
    x, x_scale, x_zero, weights, scale, zero, y_scale, y_zero, bias = filled(inputs, 9)
    real = [
        dequantize(op, x, x_scale, x_zero, dtype=DataType.FLOAT32),
        dequantize(op, weights, scale, zero, axis=0, dtype=DataType.FLOAT32),
        dequantize_bias(op, bias, x_scale, scale),
    ]
    return apply_and_quantize(op, "Conv", real, y_scale, y_zero)


@translates("QLinearMatMul", takes=Takes.VALUES)
def quantized_matmul(op: Operator, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    real = [
        dequantize(op, a, a_scale, a_zero, axis=-2, dtype=DataType.FLOAT32),
        dequantize(op, b, b_scale, b_zero, axis=-1, dtype=DataType.FLOAT32),
    ]
    return apply_and_quantize(op, "MatMul", real, op.widen(as_tensor(y_scale)), y_zero)


def _centred(op: Operator, x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """Return, as float32, how far each element lies from its zero point."""
    require(x.dtype in _OFFSETS, f"an input is {x.dtype.name}, not an 8-bit type")
    wide = op.cast(x, DataType.FLOAT32)
    if zero_point is None or (zero_point.value is not None and not zero_point.value.any()):
        return wide
    return op.sub(wide, _spread(op, op.cast(zero_point, DataType.FLOAT32), x, axis))


def _largest_sum(weights: Tensor, axes: tuple[int, ...]) -> float:
    """Bound any partial sum of products between these weights and 8-bit differences."""
    if weights.value is None:
        return 255 * 255 * math.prod(weights.shape[axis] for axis in axes)
    return 255.0 * float(abs(weights.value).sum(axes, np.float64).max(initial=0))


def _as_int32(op: Operator, sums: Sequence[Tensor]) -> Tensor:
    parts = [op.cast(part, DataType.SIGNED32) for part in sums]
    if len(sums) == 1 and sums[0].dtype is DataType.FLOAT32:
        op.draft.exact_floats[parts[0]] = sums[0]
    return functools.reduce(op.add, parts)


@translates("MatMulInteger")
def integer_matmul(
    op: Operator, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """Multiply in float32, which is exact on whole numbers, a safe number of terms at a time."""
    a, b = _centred(op, a, a_zero, -2), _centred(op, b, b_zero, -1)
    axis = max(b.info.rank - 2, 0)

    def exact_products(left: Tensor, right: Tensor) -> list[Tensor]:
        if _largest_sum(right, (axis,)) <= _EXACT_IN_FLOAT32:
            return [matmul(op, left, right)]
        middle = right.shape[axis] // 2
        return [
            product
            for half in (slice(middle), slice(middle, None))
            for product in exact_products(op.take(left, -1, half), op.take(right, axis, half))
        ]

    return _as_int32(op, exact_products(a, b))


@translates("ConvInteger")
def integer_convolution(
    op: Operator,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    """Convolve in float32, which is exact on whole numbers, a safe number of channels at a time."""
    x, weights = _centred(op, x, x_zero, 1), _centred(op, weights, zero, 0)
    axes = tuple(range(1, weights.info.rank))

    def exact_sums(image: Tensor, filters: Tensor) -> list[Tensor]:
        if _largest_sum(filters, axes) <= _EXACT_IN_FLOAT32:
            return [convolution(op, image, filters)]
        middle = filters.shape[1] // 2
        if op["group"] > 1 or not middle:
            return [convolution(op, *(op.cast(t, DataType.FLOAT64) for t in (image, filters)))]
        return [
            part
            for half in (slice(middle), slice(middle, None))
            for part in exact_sums(op.take(image, 1, half), op.take(filters, 1, half))
        ]

    return _as_int32(op, exact_sums(x, weights))
