"""The sizes at which varying lengths are planned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final

from attrs import frozen

from nnplug.graphs.symbols import Length, LengthSpace, lengths_in
from nnplug_spec import Concat, Graph

_SMALLEST_CACHE: Final = 128


def capacity_for(length: int) -> int:
    """Return the next of 2, 4, 8, 16, 24, 32, 48, 64, 96, 128 and so on."""
    power = max(1 << (length - 1).bit_length(), 2)
    between = power // 4 * 3
    return between if 16 < length <= between else power


def cache_capacity_for(length: int) -> int:
    """Return the next power of two. Attention skips a cache's padding, so steps can be wide."""
    return max(1 << (length - 1).bit_length(), _SMALLEST_CACHE)


@frozen
class Ladder:
    """Chooses capacities for the symbols that one graph's shapes are made of."""

    space: LengthSpace
    symbols: frozenset[int]
    growth: Mapping[int, Length | int]
    """For each symbol that is the length of a cache: how much a run appends to it."""

    @classmethod
    def of(cls, graph: Graph, space: LengthSpace) -> "Ladder":
        """Find the symbols. A cache is an input to which the graph appends."""
        tensors = (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs))
        lengths = {id(n): n for tensor in tensors for n in lengths_in(tensor.shape)}
        symbols = {symbol for n in lengths.values() for symbol in space.symbols_in(n.terms)}
        positions = {id(symbol): index for index, symbol in enumerate(space.symbols)}
        growth: dict[int, Length | int] = {}
        for tensor in graph.inputs:
            for node in graph.consumers(tensor):
                if isinstance(node.layer, Concat) and node.inputs[0] is tensor:
                    past, present = (t.shape[node.layer.axis] for t in (tensor, node.output))
                    if id(past) in positions and not node.is_dynamic:
                        growth.setdefault(positions[id(past)], present - past)
        added = {s for n in lengths_in(list(growth.values())) for s in space.symbols_in(n.terms)}
        return cls(space, frozenset(symbols), {s: n for s, n in growth.items() if s not in added})

    def capacities(
        self, symbols: Sequence[int], preferred: Mapping[str, Sequence[int]] | None = None
    ) -> tuple[int, ...]:
        """Return the most that each symbol may be in the plan for these values. 0 if it is unused.

        A cache and what is appended to it must together fit the cache's capacity. A symbol that
        has `preferred` capacities gets the least of them that will do, if any will. So does
        one that has none but is just as long, as a mask is that the model names differently.
        """
        own = [preferred.get(str(symbol)) for symbol in self.space.symbols] if preferred else []
        by_value = {n: each for n, each in zip(symbols, own, strict=False) if each}

        def choose(index: int, length: int, ladder: Callable[[int], int]) -> int:
            choices = (own[index] or by_value.get(symbols[index], ())) if own else ()
            return min((each for each in choices if each >= length), default=ladder(length))

        most = [
            choose(i, n, capacity_for) if i in self.symbols else 0 for i, n in enumerate(symbols)
        ]
        for index in self.growth:
            added = self._added(index, most)
            most[index] = choose(index, symbols[index] + added, cache_capacity_for) - added
        return tuple(most)

    def describe(self, most: Sequence[int]) -> dict[str, int]:
        """Return each symbol's capacity by its name."""
        used = (self.space.symbols[index] for index in sorted(self.symbols))
        return {str(symbol): self._extent(symbol, most) for symbol in used}

    def extents(self, most: Sequence[int]) -> Callable[[Length], int]:
        """Return what gives the static length of an axis, from its true length."""
        known: dict[int, int] = {}

        def extent(length: Length) -> int:
            if id(length) not in known:
                known[id(length)] = self._extent(length, most)
            return known[id(length)]

        return extent

    def _extent(self, length: Length, most: Sequence[int]) -> int:
        equals = self.space.equals(length)
        for index in self.growth:
            # A cache has room for the next entries already, so that they can be written in place.
            if any(self.space.symbols[index] is other for other in equals):
                return most[index] + self._added(index, most)
        return max(min(self.space.upper_bound(other, most) for other in equals), 1)

    def _added(self, index: int, most: Sequence[int]) -> int:
        added = self.growth[index]
        return self.space.upper_bound(added, most) if isinstance(added, Length) else added
