"""Symbolic lengths behave as Python's integers do, wherever their guards hold."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nnplug.graphs.shapes import sliced
from nnplug.graphs.symbols import Length, LengthSpace, PinnedError
from nnplug.lengths.capacities import cache_capacity_for, capacity_for
from nnplug.lengths.evaluation import Evaluator

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda a, b: abs(a) - b,
]
formulas = st.recursive(
    st.sampled_from("ab") | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
NEARBY = [(a, b) for a in range(1, 13) for b in range(1, 13)]


def compute(formula, a, b):
    if not isinstance(formula, tuple):
        return {"a": a, "b": b}.get(formula, formula)
    return formula[0](compute(formula[1], a, b), compute(formula[2], a, b))


def value(space, row, symbols):
    values = space.resolve(symbols)
    return None if values is None else Evaluator(values).all(row)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(formulas, st.sampled_from(NEARBY))
def test_a_formula_is_right_and_within_its_bound_wherever_its_guards_hold(formula, hints):
    space = LengthSpace()
    try:
        result = compute(formula, *map(space.symbol, "ab", hints))
    except (PinnedError, ZeroDivisionError):
        assume(False)
    assert value(space, [result], hints) is not None
    for symbols in NEARBY:
        if found := value(space, [result], symbols):
            assert found == (compute(formula, *symbols),)
            assert not isinstance(result, Length) or found[0] <= space.upper_bound(result, (12, 12))


_bounds = st.none() | st.integers(-9, 9) | st.sampled_from([2**63 - 1, -(2**63)])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(_bounds, _bounds, st.sampled_from([1, 2, 3, -1, -2]), st.integers(2, 14))
def test_a_slice_of_a_symbolic_length_takes_what_python_does(start, stop, step, hint):
    space, part = LengthSpace(), slice(start, stop, step)
    row = sliced(space.symbol("n", hint), part)
    for n in range(1, 20):
        if found := value(space, row, [n]):
            first, count, stride = found
            assert [first + i * stride for i in range(count)] == list(range(n)[part])


def test_equal_polynomials_are_one_object_and_need_no_guard():
    space = LengthSpace()
    a, b = space.symbol("a", 5), space.symbol("b", 7)
    assert (a + b) * (a - b) is a * a - b * b
    assert 6 * a * b // (2 * b) is 3 * a
    assert (2 * a + 3) // 2 is a + 1
    assert all(space.resolve(symbols) for symbols in NEARBY)


@pytest.mark.parametrize("use", [int, float, range, lambda n: n / 2, lambda n: n * 0.5])
def test_whatever_needs_the_number_itself_is_refused(use):
    with pytest.raises(PinnedError, match="needs the value of n"):
        use(LengthSpace().symbol("n", 5))


def test_a_refusal_that_is_swallowed_is_still_reported():
    space = LengthSpace()
    with pytest.raises(PinnedError), space.reporting_pins():
        try:
            int(space.symbol("n", 5))
        except PinnedError:
            raise TypeError("as numpy does") from None


def test_a_quotient_of_early_symbols_is_known_before_the_later_ones():
    space = LengthSpace()
    early, late = space.symbol("early", 5), space.symbol("late", 7)
    assert late // 2 > 1
    assert value(space, [early // 2], [9]) == (4,)


def test_a_capacity_holds_its_length_and_wastes_at_most_half():
    for n in range(1, 3000):
        assert n <= capacity_for(n) <= 2 * n
        assert n <= cache_capacity_for(n) <= max(2 * n, 128)
