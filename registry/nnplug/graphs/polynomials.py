"""Polynomials with whole coefficients, in which lengths are written. A variable is a number."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from attrs import frozen

Monomial: TypeAlias = tuple[int, ...]
"""The variables that are multiplied, in ascending order. The constant term has none."""

Polynomial: TypeAlias = Mapping[Monomial, int]
"""No coefficient is 0."""


def constant(value: int) -> Polynomial:
    """Return a number as a polynomial."""
    return {(): value} if value else {}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """Return `a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return `a * b`."""
    total: Polynomial = {}
    for left, factor in a.items():
        total = add(total, {tuple(sorted(left + right)): c for right, c in b.items()}, factor)
    return total


def divide_exactly(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Return `a / b` by long division, or None if something remains."""
    quotient: Polynomial = {}
    leading = max(b, key=_order)
    while a:
        rest = list(top := max(a, key=_order))
        for variable in leading:
            if variable not in rest:
                return None
            rest.remove(variable)
        if a[top] % b[leading]:
            return None
        term = {tuple(rest): a[top] // b[leading]}
        quotient, a = add(quotient, term), add(a, multiply(term, b), -1)
    return quotient


def evaluate(a: Polynomial, values: Sequence[int] | Mapping[int, int]) -> int:
    """Return the value, given each variable's."""
    return sum(c * math.prod([values[variable] for variable in m]) for m, c in a.items())


def bounds(a: Polynomial, lows: Sequence[int], highs: Sequence[int]) -> tuple[int, int]:
    """Bound the value from below and above, given such bounds of each variable."""
    low = high = 0
    for monomial, coefficient in a.items():
        ends = [coefficient]
        for variable in monomial:
            products = [end * side[variable] for end in ends for side in (lows, highs)]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


@frozen
class Quotient:
    """A variable that stands for a division, rounded down, by something positive."""

    dividend: Polynomial
    divisor: Polynomial

    def bounds(self, lows: Sequence[int], highs: Sequence[int]) -> tuple[int, int]:
        """Bound the value from below and above, given such bounds of the other variables."""
        divisors = [max(end, 1) for end in bounds(self.divisor, lows, highs)]
        ends = [a // b for a in bounds(self.dividend, lows, highs) for b in divisors]
        return min(ends), max(ends)


def _order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]
