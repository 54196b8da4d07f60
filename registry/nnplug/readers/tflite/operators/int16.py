"""TFLite's 16-bit functions, which the format defines by interpolated tables.

Those tables differ from the true functions by many quantization steps, so the contract's exact
layers would not match LiteRT. Here each becomes integer layers around a gather.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnplug.readers.tflite.operation import Operation
from nnplug_spec import (
    Array,
    Cast,
    ComparisonOperation,
    DataType,
    Gather,
    Reduce,
    ReduceOperation,
    Tensor,
)

_LOWEST, _HIGHEST, _VALUES = -(2**15), 2**15 - 1, 2**16
_SEGMENTS = 512
_EXP_RANGE = 10
"""Softmax treats a score further than this below the best as only this far."""


def _gelu(x: Array, *, approximate: bool) -> Array:
    if approximate:
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)


def is_tabulated(op: Operation) -> bool:
    """Whether TFLite takes this operator's results from a table."""
    has_table = op.kind in ("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH")
    types = {op.input().dtype, op.outputs[0].dtype}
    return has_table and types == {DataType.QSYMM_S16}


def look_up(op: Operation) -> Tensor:
    """Apply a function of one number, through a table with an entry for every input."""
    x, output = op.input(), op.outputs[0].info
    op.translation.reserve(2 * _VALUES, op.name)
    (first, last), (low, high) = (i.dequantize([_LOWEST, _HIGHEST]) for i in (x.info, output))
    functions: Mapping[str, Callable[[Array], Any]] = {
        "EXP": np.exp,
        "GELU": functools.partial(_gelu, approximate=op.option("approximate")),
        "LOG": lambda x: np.where(x > 0, np.log(x), low),
        "RSQRT": lambda x: np.where(x > 0, x**-0.5, high),
    }
    if op.kind in functions:
        table = _interpolated(functions[op.kind], first, last, _VALUES / (high - low))
    else:
        table = _logistic_or_tanh(x.require_quantization().scale, is_tanh=op.kind == "TANH")
    # Negative inputs count from the table's end.
    entries = op.constant(
        np.roll(table, _LOWEST).astype(np.int16), quantization=output.quantization
    )
    return op.main(Gather(), entries, op.cast(x, DataType.SIGNED32))


def softmax(op: Operation) -> Tensor:
    """Compute `exp(x - max) * (1 / sum)`, where both factors have 15 fractional bits."""
    op.require(op.option("beta") > 0, "beta must be positive")
    op.require(op.input().shape[-1] <= _VALUES, "its rows are too long for a 32-bit sum")
    op.translation.reserve(4 * _VALUES, op.name)
    exponentials = _exponentials(op.input().require_quantization().scale * op.option("beta"))
    x = op.cast(op.input(), DataType.SIGNED32)
    largest = Reduce(ReduceOperation.MAX, [-1], keep_dims=True)
    terms = op.gather(op.constant(exponentials), op.sub(op.emit(largest, x), x))
    total = op.reduce(ReduceOperation.SUM, terms, [-1], keep_dims=True)

    # With total = power * (1 + fraction), a second table gives 1 / (1 + fraction).
    powers = op.like(x, 2 ** np.arange(31))
    reached = op.compare(ComparisonOperation.GREATER_OR_EQUAL, total, powers)
    power = op.emit(largest, op.select(reached, powers, 1))
    fraction = op.mul(op.sub(total, power), op.div(2**30, power))
    reciprocal = op.gather(op.constant(_reciprocals()), op.div(op.add(fraction, 2**13), 2**14))

    result = op.div(op.add(op.mul(terms, reciprocal), op.div(power, 2)), power)
    result = op.minimum(result, _HIGHEST)
    return op.main(Cast(DataType.QSYMM_S16, op.outputs[0].code), result)


def _round(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))


def _interpolated(
    function: Callable[[Array], Any], first: float, last: float, steps_per_unit: float
) -> Array:
    """Tabulate from `first` to `last`, by straight lines between 513 knots."""
    samples = function(np.linspace(first, last, 2 * _SEGMENTS + 1)) * steps_per_unit
    knots, middles = _round(samples[::2]), _round(samples[1::2])
    # Each knot moves by half of the error in the middle of the segment that it starts.
    knots[:-1] -= _round((_round((samples[2::2] + knots[:-1]) / 2) - middles) / 2)
    knots = np.clip(np.nan_to_num(knots, nan=_HIGHEST), _LOWEST, _HIGHEST).astype(np.int32)
    segment, offset = np.divmod(np.arange(_VALUES), _VALUES // _SEGMENTS)
    return np.asarray(knots[segment] + ((np.diff(knots)[segment] * offset + 64) >> 7), np.int32)


@functools.cache
def _reciprocals() -> Array:
    return _interpolated(lambda x: 1 / (1 + x), 0, 1, 2**15)


def _exponentials(scale: float) -> Array:
    """Tabulate `exp(-distance * scale)`, for each distance in steps from the best score."""
    mantissa, exponent = math.frexp(min(scale * (_VALUES - 1) / _EXP_RANGE, _VALUES))
    # TFLite's fixed-point product rounds twice: half up, then half away from zero.
    left, right = max(exponent, 0), min(max(-exponent, 0), 31)
    product = (
        -(np.arange(_VALUES) << left) * min(round(mantissa * 2**31), 2**31 - 1) + 2**30
    ) >> 31
    position = (-product + (1 << right >> 1)) >> right
    descending = _interpolated(np.exp, -_EXP_RANGE, 0, 2**15)[::-1]
    return np.asarray(descending.take(position, mode="clip"))


def _logistic_or_tanh(scale: float, *, is_tanh: bool) -> Array:
    """Tabulate either, from 256 values of the logistic function that lie 1/24 apart."""
    knots = _round(2**16 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64)
    factor = min(scale * 3 * 2**12, _HIGHEST)
    shift = min(15 - math.frexp(factor)[1], 31)
    x = (np.arange(_LOWEST, _HIGHEST + 1) * int(factor * 2**shift) + (1 << shift >> 1)) >> shift
    bits = 8 if is_tanh else 9  # tanh(x) is 2 * logistic(2 * x) - 1.
    segment, offset = np.divmod(np.abs(x), 2**bits)
    line = (knots.take(segment, mode="clip") << bits) + offset * np.diff(knots).take(
        segment, mode="clip"
    )
    if is_tanh:
        above_half = np.where(segment < 255, line, 0xFFFF << 8) - 2**23
        return np.asarray((np.where(x >= 0, above_half, -above_half - 1) + 2**7) >> 8)
    upper = np.where(segment < 255, line, _HIGHEST << 10)
    return np.asarray((np.where(x >= 0, upper, 2**25 - upper - 1) + 2**9) >> 10)
