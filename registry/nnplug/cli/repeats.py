"""Finding the blocks of rows that repeat, as those of a transformer's layers do."""

from collections.abc import Hashable, Sequence
from typing import Final, NamedTuple

import numpy as np

from nnplug_spec import Array

_LONGEST_BLOCK: Final = 1024
_FEWEST_HIDDEN: Final = 8


class Repeat(NamedTuple):
    """Stands for `times` more copies of the `length` rows before it, which end with row `last`."""

    length: int
    times: int
    last: int


def fold_repeats(keys: Sequence[Hashable]) -> list[int | Repeat]:
    """Return the indices of the rows to show, with a `Repeat` in place of each run of copies."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
    return _folded(codes, 0, len(codes))


def _folded(codes: Array, start: int, stop: int) -> list[int | Repeat]:
    at, length, times = _best_repeat(codes[start:stop])
    if length * times < _FEWEST_HIDDEN:
        return list(range(start, stop))
    first = start + at
    end = first + length * (times + 1)
    block: list[int | Repeat] = [*range(first, first + length), Repeat(length, times, end - 1)]
    return _folded(codes, start, first) + block + _folded(codes, end, stop)


def _best_repeat(codes: Array) -> tuple[int, int, int]:
    """Return the start, the length and the further copies of the block that hides most rows."""
    best = 0, 0, 0
    for length in range(1, min(len(codes) // 2, _LONGEST_BLOCK) + 1):
        breaks = np.flatnonzero(np.r_[True, codes[length:] != codes[:-length], True])
        longest = int(np.diff(breaks).argmax())
        times = int(breaks[longest + 1] - breaks[longest] - 1) // length
        if length * times > best[1] * best[2]:
            best = int(breaks[longest]), length, times
    return best
