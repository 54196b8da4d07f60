"""Element types, the values at their edges, and the ranges that operators can be asked about."""

import math

import ml_dtypes
import numpy as np
from attrs import frozen

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
SIGNED = ("int32", "int64", "int8", "int16")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
QUANTIZED = ("qint8", "quint8", "qint16")


def dtype_of(type_name):
    return np.dtype(type_name.removeprefix("q"))


@frozen
class Domain:
    """The numbers from `low` to `high`, and perhaps NaN. Quantized tensors are in every domain."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = False
    zero: bool = True
    every_integer: bool = False

    def contains(self, array):
        x = array.astype(np.float64)
        inside = (self.low <= x) & (x <= self.high) & (self.zero | (x != 0))
        inside |= self.every_integer and array.dtype.kind in "iu"
        return inside | (self.nan & np.isnan(x))


ANY = Domain(nan=True)
# Neither format says whether an operator that picks or sorts passes NaN on.
ORDERED = Domain()
FINITE = Domain(-np.finfo(np.float64).max, np.finfo(np.float64).max)
# Beyond this, whether a sum of products overflows float32 depends on the order of its steps. It
# holds every float16, whose operators must not overflow inside. Integers wrap alike in any order.
MODERATE = Domain(-1e6, 1e6, every_integer=True)
POSITIVE = Domain(1e-3, 1e6)
SMALL = Domain(-8, 8)


def edges(dtype):
    """Return the values at which arithmetic in this type, or a conversion, changes its ways."""
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        sizes = [0, 1, 2, 127, 128, 255, 2**15, 2**24 + 1, 2**31, 2**53 + 1, limits.max // 2 + 1]
        values = {*sizes, *(-size for size in sizes), limits.max, limits.max - 1}
        values |= {limits.min, limits.min + 1}
        return np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 1e-4, 20, 90, 300, 65504, 2**24, 2**31, math.inf, math.nan]
    sizes += [info.smallest_subnormal, info.tiny, info.eps, 1 + info.eps, info.max]
    sizes = np.array(sizes, np.float64)
    return np.concatenate([sizes, -sizes]).astype(dtype)


def sample(rng, dtype, shape, domain):
    """Mix ordinary values with none, some or many from the edges."""
    ordinary = rng.normal(0, 2 if dtype.name in FLOATS else 20, 256)
    if dtype == np.bool_:
        ordinary = ordinary > 0
    ordinary = (np.abs(ordinary) if dtype.kind == "u" else ordinary).astype(dtype)
    pools = [rng.choice(pool[domain.contains(pool)], shape) for pool in (edges(dtype), ordinary)]
    return np.asarray(np.where(rng.random(shape) < rng.choice([0, 0.3, 0.6, 0.9]), *pools))
