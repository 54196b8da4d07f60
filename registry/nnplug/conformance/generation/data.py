"""The numbers that a layer is fed: varied enough to show faults, and inside its domain."""

import enum
import math
from collections.abc import Sequence
from typing import Final

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.generation.transformer_data import special_input
from nnplug.conformance.tolerances import DISCONTINUOUS, operation_of
from nnplug.graphs.shapes import with_length
from nnplug_spec import Array, BinaryOperation, DataType, Layer, TensorInfo, UnaryOperation

_POSITIVE: Final = (UnaryOperation.LOG, UnaryOperation.SQRT, UnaryOperation.RSQRT)
_MODERATE: Final = (UnaryOperation.EXP, UnaryOperation.SIN, UnaryOperation.COS)
_ACCUMULATING: Final = (
    spec.ReduceOperation.SUM,
    spec.ReduceOperation.MEAN,
    spec.ReduceOperation.PROD,
)
_MASKS: Final = (-1e4, -np.inf, -1e9, -8e37)
"""What attention puts in place of the scores that it hides."""


class Pattern(enum.Enum):
    """The kind of data in one run. A network's runs come in this order."""

    ORDINARY = "spread about zero, or over the whole quantized range"
    EXTREME = "large enough to overflow an exponential, with the type's limits"
    NEGATIVE = "all below zero, which shows a maximum that starts from zero"
    COARSE = "on a grid of halves, so with zeros, repeats and ties"
    SMALL = "close to zero, which shows a misplaced epsilon or a dropped zero point"


FEW_PATTERNS: Final = (Pattern.ORDINARY, Pattern.NEGATIVE)
"""The runs of a large layer. Those of one sign make its long sums as large as they can be."""


def make_data(
    layer: Layer,
    inputs: Sequence[TensorInfo],
    position: int,
    pattern: Pattern,
    rng: np.random.Generator,
) -> Array:
    """Return values for the input of a layer at this position."""
    info = inputs[position]
    role = layer.input_names[position] if layer.input_names else "input"
    values: Array
    is_wild = pattern in (Pattern.EXTREME, Pattern.COARSE)
    if (special := special_input(layer, role, inputs, rng, wild=is_wild)) is not None:
        values = special
    elif role == "indices":
        length = inputs[0].shape[getattr(layer, "axis", 0)]
        bounds = {Pattern.EXTREME: (-length - 3, length + 3), Pattern.NEGATIVE: (-length, 0)}
        values = rng.integers(*bounds.get(pattern, (0, length)), info.shape)
    elif role not in ("input", "a", "b", "query", "key", "value", "cache", "update"):
        values = _parameter(layer, role, inputs, info, pattern, rng)
    elif info.dtype is DataType.BOOLEAN:
        share = {Pattern.SMALL: 0.03, Pattern.EXTREME: 0.97}.get(pattern, 0.5)
        values = rng.random(info.shape) < share
    elif info.dtype.is_float:
        values = _floats(layer, info, position, pattern, rng)
    else:
        values = _integers(layer, info, position, pattern, rng)
    return np.array(values).astype(info.dtype.numpy)


def _parameter(
    layer: Layer,
    role: str,
    inputs: Sequence[TensorInfo],
    info: TensorInfo,
    pattern: Pattern,
    rng: np.random.Generator,
) -> Array:
    if isinstance(layer, spec.Lstm):
        pattern = Pattern.ORDINARY  # Other weights would feed back more than a step of error.
    if info.dtype is DataType.BOOLEAN:
        return np.asarray(rng.random(info.shape) < 0.5)
    if role == "bias" and pattern is Pattern.EXTREME:
        return np.zeros(info.shape)
    if info.dtype.is_integer:
        # A quantized bias, of about the size of the sum that it joins.
        terms = inputs[1].size / info.size
        bound = int(np.iinfo(inputs[0].dtype.numpy).max * 32 * math.sqrt(terms))
        bound = 9 if pattern is Pattern.SMALL else bound
        return rng.integers(-bound, bound, info.shape)
    if "weights" not in role:
        return info.quantize(rng.uniform(-1.5, 1.5, info.shape))
    if info.quantization:
        weights = _quantized_weights(info, info.quantization, pattern, rng)
    else:
        filters = next(other.size for other in inputs[2:] if other.rank == 1)
        weights = rng.standard_normal(info.shape) * math.sqrt(filters / info.size)
    if pattern is Pattern.COARSE:  # Pruned: half the weights are zero, and so is all of one filter.
        kept = rng.random(info.shape) < 0.5
        by_filter = np.moveaxis(kept, 3 if isinstance(layer, spec.DepthwiseConvolution2d) else 0, 0)
        by_filter[rng.integers(len(by_filter))] = len(by_filter) == 1
        weights = np.where(kept, weights, info.quantize(np.zeros(info.shape)))
    return weights


def _quantized_weights(
    info: TensorInfo, code: spec.Quantization, pattern: Pattern, rng: np.random.Generator
) -> Array:
    limits = np.iinfo(info.dtype.numpy)
    if pattern is Pattern.EXTREME:
        # The lowest weight cannot be negated, and two products of such overflow 16 bits.
        return rng.choice([limits.min, limits.max], info.shape)
    if pattern is Pattern.SMALL:
        return np.asarray(code.broadcast(info.rank)[1] + rng.integers(-2, 3, info.shape))
    high = limits.min + 32 if pattern is Pattern.NEGATIVE else limits.max
    return rng.integers(limits.min + 1, high, info.shape, endpoint=True)


def _floats(
    layer: Layer, info: TensorInfo, position: int, pattern: Pattern, rng: np.random.Generator
) -> Array:
    operation = operation_of(layer)
    x = np.asarray(2 * rng.standard_normal(info.shape))
    if operation is spec.ReduceOperation.PROD:
        return np.asarray(np.copysign(np.exp(x / 32), x))
    is_moderate = operation in (*_MODERATE, BinaryOperation.POWER) or isinstance(layer, spec.Lstm)
    is_moderate |= isinstance(layer, spec.Attention)  # Its scores are products of two inputs.
    if pattern is Pattern.EXTREME:
        x = x * (2 if is_moderate else 8 if info.dtype is DataType.FLOAT16 else 60)
        if isinstance(layer, spec.Softmax):
            masks = _MASKS[: 2 if info.dtype is DataType.FLOAT16 else None]
            x = np.where(rng.random(x.shape) < 0.15, rng.choice(masks, x.shape), x)
    elif pattern is Pattern.NEGATIVE:
        x = -np.abs(x) - 0.1
        if isinstance(layer, spec.LayerNormalization | spec.Softmax | spec.LogSoftmax):
            # These ignore what a row has in common, but a careless formula does not.
            rows = with_length(x.shape, getattr(layer, "axis", x.ndim - 1), 1)
            offsets = (0, 30) if info.dtype.numpy.itemsize == 2 else (0, 30, 1000, 1000)
            x = x - rng.choice(offsets, rows)
    elif pattern is Pattern.COARSE:
        x = np.round(2 * x) / 2
        if isinstance(layer, spec.Quantize):
            steps = rng.integers(-120, 120, info.shape) + 0.5
            x = steps * layer.quantization.broadcast(info.rank)[0]
    elif pattern is Pattern.SMALL:
        x = x / 64
    if operation in DISCONTINUOUS:
        x = np.round(16 * x) / 16  # No quotient is then within rounding error of a jump.
    if operation is BinaryOperation.POWER:
        # A negative base is defined only with whole exponents, which the coarse run has.
        x = np.round(x) if pattern is Pattern.COARSE else x / 2 if position else np.abs(x)
    if isinstance(layer, spec.Cast):
        x = x.astype(np.float32)
        if not layer.to.is_float and layer.to is not DataType.BOOLEAN:
            limits = np.iinfo(layer.to.numpy)  # C leaves a cast from beyond them undefined.
            x = np.clip(x, limits.min, limits.max)
    return np.asarray(np.abs(x) if operation in _POSITIVE else x)


def _integers(
    layer: Layer, info: TensorInfo, position: int, pattern: Pattern, rng: np.random.Generator
) -> Array:
    limits, operation = np.iinfo(info.dtype.numpy), operation_of(layer)
    low, high, zero, unit = int(limits.min), int(limits.max), 0, 1
    if info.quantization is not None:
        zero, unit = info.quantization.zero_points[0], (high - low + 1) // 256
        if operation is spec.ReduceOperation.PROD:
            return info.quantize(_floats(layer, info, position, pattern, rng))
    elif operation is BinaryOperation.POWER:
        low, high = max(low, -2 if position else -9), 5 if position else 9
    elif pattern is not Pattern.EXTREME or operation in _ACCUMULATING or _to_half(layer):
        low, high = max(low, -100), 100
    bounds = {
        Pattern.NEGATIVE: (low, max(zero - 1, low + 9)),
        Pattern.COARSE: (zero - 3, zero + 3),
        Pattern.SMALL: (zero - 16 * unit, zero + 16 * unit),
    }
    first, last = bounds.get(pattern, (low, high))
    dtype = info.dtype.numpy
    x = rng.integers(max(first, low), min(last, high), info.shape, dtype, endpoint=True)
    if pattern is Pattern.EXTREME:
        ends = rng.choice(np.array([low, high, high], dtype), info.shape)
        x = np.where(rng.random(info.shape) < 0.4, ends, x)
    if operation is spec.ReduceOperation.PROD:
        x = np.where(rng.random(info.shape) < 0.9, dtype.type(1), x | dtype.type(1))
    return np.asarray(x)


def _to_half(layer: Layer) -> bool:
    """A large integer may reach a 16-bit float by way of float32, and so be rounded twice."""
    return isinstance(layer, spec.Cast) and layer.to in (DataType.FLOAT16, DataType.BFLOAT16)
