"""Translating a model once for all the lengths that its inputs may have."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from attrs import frozen

from nnplug.graphs.signature import UNNAMED, TensorSpec
from nnplug.graphs.symbols import Length, LengthSpace
from nnplug.lengths.carrying import Table
from nnplug.lengths.evaluation import Evaluator, Rows
from nnplug.lengths.stages import Stage
from nnplug_spec import Array, Shape

_HINT_FOR_ONE: Final = 7
"""A length of 1 would pass for a broadcast, so it is traced as another and checked afterwards."""


class Source(NamedTuple):
    """An input's shape, or else the elements of an input whose value decides the structure."""

    name: str
    is_value: bool = False


Numbers: TypeAlias = Mapping[Source, tuple[Any, ...]]
Slot: TypeAlias = tuple[Source, int]
"""One of those numbers."""


def label_of(slot: Slot, name: str) -> str:
    """Return what users call a length: the model's name for it, or else `INPUT[AXIS]`."""
    return f"{slot[0].name}[{slot[1]}]" if name == UNNAMED else name


@frozen
class Symbols:
    """The symbols for one run's varying numbers, and each source's numbers written in them."""

    space: LengthSpace
    patterns: Numbers
    slots: Sequence[Slot]
    """Where each symbol is read."""

    @classmethod
    def assign(
        cls, numbers: Numbers, varying: Mapping[Slot, str], independent: Collection[str] = ()
    ) -> "Symbols":
        """Give a symbol to each slot, which `varying` names.

        Equal numbers of one name share a symbol. A number that is the sum of two others, such as
        past and new tokens, is written as that sum, unless its label is `independent`.
        Those are guesses, and `match` holds each later run to them.
        """
        space, slots = LengthSpace(), []
        lengths: dict[tuple[str, int], Any] = {}
        keys = {slot: (name, numbers[slot[0]][slot[1]]) for slot, name in varying.items()}
        for slot, (name, number) in sorted(keys.items(), key=lambda item: item[1][1]):
            if (name, number) in lengths:
                continue
            # A length of 1 has no symbol, as when a decoder is given one new token.
            known = [*((n, length) for (_, n), length in lengths.items()), (1, 1)]
            sums = (a + b for (m, a), (n, b) in itertools.combinations(known, 2) if m + n == number)
            label = label_of(slot, name)
            if label in independent or (length := next(sums, None)) is None:
                length = space.symbol(label, number if number > 1 else _HINT_FOR_ONE)
                slots.append(slot)
            lengths[name, number] = length
        patterns = {
            source: tuple(
                lengths[keys[source, i]] if (source, i) in keys else n for i, n in enumerate(row)
            )
            for source, row in numbers.items()
        }
        return cls(space, patterns, slots)

    def inputs(self, specs: Sequence[TensorSpec]) -> tuple[list[Shape], dict[str, Array]]:
        """Return the inputs' shapes, and the values of those that decide the structure."""
        shapes = [self.patterns[Source(spec.name)] for spec in specs]
        values = {
            source.name: np.array(row, object).reshape(self.patterns[Source(source.name)])
            for source, row in self.patterns.items()
            if source.is_value
        }
        return shapes, values

    def match(self, numbers: Numbers) -> list[int] | None:
        """Return the symbols' values in a run, or None if it breaks a pattern or a guard."""
        try:
            symbols = [numbers[source][index] for source, index in self.slots]
        except LookupError:
            return None
        if (values := self.space.resolve(symbols)) is None:
            return None
        expected = self._rows.evaluate(Evaluator(values))
        return symbols if expected.items() <= numbers.items() else None

    @functools.cached_property
    def _rows(self) -> Rows[Source]:
        return Rows(self.patterns)

    def slots_of(self, length: Length | None) -> list[Slot]:
        """The numbers that are written in this length's symbols alone, or all that have any."""
        everything = set(range(len(self.slots)))
        symbols = everything if length is None else self.space.symbols_in(length.terms)
        return [
            (source, index)
            for source, row in self.patterns.items()
            for index, n in enumerate(row)
            if isinstance(n, Length) and self.space.symbols_in(n.terms) <= symbols
        ]


@frozen(eq=False)
class Trace:
    """A model's graph for all the runs that `symbols` matches."""

    symbols: Symbols
    stages: Sequence[Stage]
    tables: Mapping[str, Table]
    """For a session: the outputs that hold indices, and what each indexes."""
    exact_reason: str | None = None
    """Why some length that varies has no symbol."""
