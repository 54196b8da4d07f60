"""Giving symbolic lengths their values in one run."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from nnplug.graphs.polynomials import evaluate
from nnplug.graphs.symbols import Length, by_identity

_K = TypeVar("_K", bound=Hashable)


class Evaluator:
    """Works each length out once, from the values of the variables."""

    def __init__(self, variables: Mapping[int, int]) -> None:
        self._variables = variables
        self._known: dict[int, int] = {}

    def all(self, row: Iterable[Any]) -> tuple[Any, ...]:
        """Return the row with a number for each length."""
        return tuple([self.one(n) if type(n) is Length else n for n in row])

    def one(self, length: Length) -> int:
        """Return one length's value."""
        if id(length) not in self._known:
            self._known[id(length)] = evaluate(length.terms, self._variables)
        return self._known[id(length)]


class Rows(Generic[_K]):
    """Rows of lengths by key. Equal ones, such as a decoder's many caches, are evaluated once."""

    def __init__(self, rows: Mapping[_K, tuple[Any, ...]]) -> None:
        distinct = {by_identity(row): row for row in rows.values()}
        places = {identity: place for place, identity in enumerate(distinct)}
        self._keys = list(rows)
        self._distinct = list(distinct.values())
        self._places = [places[by_identity(row)] for row in rows.values()]

    def evaluate(self, lengths: Evaluator) -> dict[_K, tuple[Any, ...]]:
        """Return each row with a number for each length."""
        numbers = [lengths.all(row) for row in self._distinct]
        return dict(zip(self._keys, map(numbers.__getitem__, self._places), strict=True))
