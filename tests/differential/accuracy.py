"""How far a result may be from the peer's, worked out from the arithmetic that led to it.

Each tensor has several versions. The first is the peer's. In the others every operator on the way
made an error as large as it is allowed to, and the peer computed on from there. The spread of the
versions bounds the error at each element: nothing for integers and moved values, a few units in
the last place after one function, and more only where the graph cancels or crosses a step.
"""

import ml_dtypes
import numpy as np
from attrs import frozen

from differential.values import FLOATS, HALVES, QUANTIZED, dtype_of

VERSIONS = 9
_UP, _DOWN, _ALTERNATING, _UNROUNDED, _NEGATED_ZEROS = range(1, 6)


@frozen
class Accuracy:
    """An operator's error, in units in the last place of float32, or of float64 on that type.

    Narrow floats are computed in float32 and rounded once. Whatever computes a quantized result
    may be one step off.
    """

    relative: int = 0
    backward: int = 0
    """It may give the result for inputs that are this far off, as any order of summing does."""
    absolute: int = 0
    """In units of the last place of 1, for formulas such as `exp(x) - 1`."""
    steps: bool = False
    """Whether its result is quantized, though its type does not say so."""


EXACT = Accuracy()
ROUNDED = Accuracy(relative=1)
FUNCTION = Accuracy(relative=16)  # OpenCL's bound for its loosest built-in functions
SUMMED = Accuracy(relative=16, backward=16)
FORMULA = Accuracy(relative=16, backward=16, absolute=16)
REQUANTIZED = Accuracy(steps=True)


def computed_in(type_name):
    return dtype_of("float32" if type_name in HALVES else type_name)


def perturb_input(array, accuracy, version, rng):
    if version == 0 or not accuracy.backward or array.dtype.kind != "f":
        return array
    error = accuracy.backward * np.finfo(array.dtype).eps * rng.uniform(-1, 1, array.shape)
    return np.asarray(array * (1 + error), array.dtype)


def perturb_result(array, type_name, accuracy, version, rng, *, depth, must_round):
    """Return one version of a result. A narrow float may stay unrounded for the next operator."""
    # Errors of one sign cancel through a decreasing function, and alternating ones then add up.
    fixed = {0: 0, _UP: 1, _DOWN: -1, _ALTERNATING: (-1) ** depth}
    signs = fixed[version] if version in fixed else rng.choice([-1, 1], array.shape)
    if (accuracy.steps and array.dtype.kind in "iu") or (
        type_name in QUANTIZED and accuracy != EXACT
    ):
        limits = np.iinfo(array.dtype)
        return np.asarray(np.clip(array.astype(int) + signs, limits.min, limits.max), array.dtype)
    if type_name not in FLOATS:
        return array
    if version == _NEGATED_ZEROS:  # The peers do not keep the sign of zero.
        array = np.where(array == 0, -array, array)
    elif version and accuracy != EXACT:
        wide, stored = np.finfo(array.dtype), ml_dtypes.finfo(dtype_of(type_name))
        stored = wide if version == _UNROUNDED else stored
        relative = max(accuracy.relative * float(wide.eps), float(stored.eps))
        # A device may flush the subnormal numbers of the type that it computes in.
        least = max(float(wide.tiny), float(stored.smallest_subnormal))
        error = np.abs(array, dtype=float) * relative + accuracy.absolute * float(wide.eps) + least
        array = np.where(np.isfinite(array), array + signs * error, array).astype(array.dtype)
    if version != _UNROUNDED or must_round:
        array = array.astype(dtype_of(type_name)).astype(array.dtype)
    return np.asarray(array)


def disagreement(actual, versions):
    """Return the elements that lie outside the versions' spread. Floats get twice that spread."""
    expected, *others = versions
    spread = np.max([_distance(other, expected) for other in others], axis=0)
    if expected.dtype.name in FLOATS:
        spread = 2 * spread
    return _distance(actual, expected) > spread


def _distance(a, b):
    if a.dtype.name not in FLOATS:  # No float holds every 64-bit integer.
        return np.asarray(abs(a.astype(object) - b.astype(object)), float)
    a, b = a.astype(float), b.astype(float)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
