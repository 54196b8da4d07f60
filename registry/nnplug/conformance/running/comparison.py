"""Comparing a backend's results with the expected ones: each element, then their bias."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np

from nnplug.conformance.cases import CaseFailedError, Element, Kind
from nnplug.conformance.oracle import Expectation
from nnplug_spec import Array, Quantize, Tensor, TensorInfo

BIAS_LIMIT: Final = 0.25
"""In steps. Rounding twice, as TFLite's kernels do, stays within it; flooring gives 0.5."""

_ON_A_STEP: Final = 0.05
_NEAR_A_TIE: Final = 0.1


def compare(
    actual: Array, expected: Expectation, when: str = "", poison: int | None = None
) -> float:
    """Fail if any element is outside its tolerance, or return the largest share of one in use.

    `poison` is the byte that the output held.
    """
    stored, where = expected.stored, f'the output "{expected.tensor.name}" of {expected.node}'
    if (actual.shape, actual.dtype) != (stored.shape, stored.dtype):
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, stored))
        raise CaseFailedError(Kind.WRONG, f"{where} is {found}, not {wanted}{when}")
    if actual.dtype.kind == "b":
        actual, stored = actual.view(np.uint8), stored.view(np.uint8)
    with np.errstate(all="ignore"):
        error = np.asarray(np.nan_to_num(_distance(actual, stored), nan=np.inf, posinf=np.inf))
        excess = np.where(np.isinf(expected.allowed), 0, error - expected.allowed)
    wrong = excess > 0
    if not wrong.any():
        counts = np.isfinite(expected.allowed) & (error > 0)
        return float((error[counts] / expected.allowed[counts]).max(initial=0))
    index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    got, wanted = (x[index].item() for x in (actual, stored))
    allowed = float(expected.allowed[index])
    worst = Element(
        tensor=expected.tensor.name, index=index, actual=got, expected=wanted, tolerance=allowed
    )
    share = f"{int(wrong.sum())} of {wrong.size} elements"
    if poison is not None and (np.ascontiguousarray(actual[wrong]).view(np.uint8) == poison).all():
        message = (
            f"{where} has {share} left unwritten{when}, such as {list(index)}. It looks the same "
            "if synchronize returns early, or if scratch is read before it is written"
        )
        raise CaseFailedError(Kind.UNWRITTEN, message, worst)
    raise CaseFailedError(
        Kind.WRONG,
        f"{where} is wrong in {share}{when}. The worst, at {list(index)}, is {got:.8g} and should "
        f"be {wanted:.8g}, give or take {worst.tolerance:.2g}",
        worst,
    )


def compare_all(results: Mapping[Tensor, Array], expected: Mapping[Tensor, Expectation]) -> None:
    """Fail if a result of one run is wrong or biased. Tensors with no result are passed over."""
    for tensor in (tensor for tensor in expected if tensor in results):
        compare(results[tensor], expected[tensor])
        compare_bias([(results[tensor], expected[tensor])])


def relative_error(actual: Array, expected: Array, info: TensorInfo) -> float:
    """The length of the error over the length of the expected tensor, as real numbers."""
    if actual.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        got, wanted = info.dequantize(actual), info.dequantize(expected)
        defined = np.isfinite(wanted)
        error = float(np.linalg.norm((got - wanted)[defined]))
        length = float(np.linalg.norm(wanted[defined]))
    return math.inf if math.isnan(error) else error / length if length else float(error > 0)


def _distance(a: Array, b: Array) -> Array:
    if a.dtype.kind in "iu" and a.itemsize == 8:
        # Floats would lose the low bits.
        difference = np.asarray(np.maximum(a, b) - np.minimum(a, b))
        return difference.view(np.uint64).astype(np.float64)
    return np.asarray(np.abs(a.astype(np.float64) - b.astype(np.float64)))


def compare_bias(runs: Sequence[tuple[Array, Expectation]]) -> None:
    """Fail if a quantized tensor's errors, each within tolerance, are biased over its runs."""
    known = [(actual, e, e.steps) for actual, e in runs if e.steps is not None]
    if not known:
        return
    expected = known[0][1]
    code, limits = expected.tensor.info.quantization, np.iinfo(expected.tensor.dtype.numpy)
    assert code is not None
    columns = []
    for actual, each, steps in known:
        exact = steps + code.broadcast(steps.ndim)[1]
        beyond = np.maximum(limits.min - exact, exact - limits.max)
        error = actual.astype(np.float64) - each.stored
        columns.append(np.stack([steps, beyond, error, each.allowed])[:, np.isfinite(each.allowed)])
    steps, beyond, error, allowed = np.concatenate(columns, axis=1)
    # Later layers of a chain magnify the bias that an earlier one is allowed.
    gain = max(1.0, float(allowed.mean()) - 1) if allowed.size else 1.0
    for label, groups in _groups(expected, steps, beyond):
        count = min(map(len, groups))
        if not count:
            continue
        errors = [np.abs(error[g]) if label.startswith("ties") else error[g] for g in groups]
        bias = float(np.mean([each.mean() for each in errors]))
        limit = gain * (BIAS_LIMIT + 1 / math.sqrt(count))
        if abs(bias) > limit:
            raise CaseFailedError(
                Kind.BIASED,
                f'the output "{expected.tensor.name}" of {expected.node} is within tolerance but '
                f"biased: {label} are off by {bias:+.2f} steps on average, and {limit:.2f} is the "
                "limit. Round to the nearest step, and saturate at the type's limits",
                tensor=expected.tensor.name,
            )


def _groups(
    expected: Expectation, steps: Array, beyond: Array
) -> Iterator[tuple[str, list[Array]]]:
    """Yield sets of elements, by index, whose groups' mean errors should cancel."""
    # Equal results are rounded alike, so each counts once.
    distinct = np.zeros(steps.shape, bool)
    distinct[np.unique(steps, return_index=True)[1]] = True
    residue = steps - np.rint(steps)
    inside = distinct & (beyond < -1)
    between = (np.abs(residue) > _ON_A_STEP) & (np.abs(residue) < 0.5 - _NEAR_A_TIE)
    for sign, side in (("positive", steps > 0), ("negative", steps < 0)):
        # Those that round up and down weigh equally, so that skewed data does not look biased.
        halves = [inside & side & between & half for half in (residue > 0, residue < 0)]
        yield f"{sign} results", list(map(np.flatnonzero, halves))
        on_a_step = inside & side & (np.abs(residue) <= _ON_A_STEP)
        yield f"{sign} results that need no rounding", [np.flatnonzero(on_a_step)]
        if not expected.inherits:
            yield f"{sign} results that saturate", [np.flatnonzero(side & (beyond > 1))]
            if isinstance(layer := expected.node.layer, Quantize):
                ties = np.flatnonzero(inside & side & (np.abs(residue) == 0.5))
                yield f"ties, which go {layer.rounding.value},", [ties]
