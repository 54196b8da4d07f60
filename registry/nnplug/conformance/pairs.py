"""Pairwise coverage: choosing layers so that every two traits meet in one, and counting those."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Final, TypeAlias

import numpy as np

Traits: TypeAlias = Sequence[str]
"""A layer's kind of number, then its traits, such as `stride: 2`."""
Pair: TypeAlias = tuple[str, str, str]

_WORTH_AGAIN: Final = 1 / 8
"""What a pair is worth each time that it is covered again, since a fault may need a third trait."""


def pairs_of(layers: Iterable[Traits]) -> set[Pair]:
    """The pairs of traits that meet in a layer. Each kind of number is counted apart."""
    return {(kind, *pair) for kind, *rest in layers for pair in itertools.combinations(rest, 2)}


def covering(pool: Sequence[Traits], count: int, chosen: Sequence[Traits] = ()) -> list[int]:
    """Return the indices of `count` layers, each adding the most pairs to those before it."""
    columns: dict[Pair, int] = {}
    # Sorted, so that a seed gives the same cases whatever the hashes of this process.
    rows = [[columns.setdefault(p, len(columns)) for p in sorted(pairs_of([t]))] for t in pool]
    worth = np.ones(len(columns) + 1)
    worth[-1] = 0  # The column that short rows are filled with.
    table = np.full((len(rows), max(map(len, rows), default=0)), -1)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    worth[[columns[pair] for pair in pairs_of(chosen) if pair in columns]] *= _WORTH_AGAIN
    picks: list[int] = []
    for _ in range(min(count, len(pool))):
        gains = worth[table].sum(1)
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        worth[table[picks[-1]]] *= _WORTH_AGAIN
    return picks
