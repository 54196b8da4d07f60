"""Choosing between two sides for many items at the least cost, as a minimum cut."""

from collections.abc import Sequence
from typing import Final

from attrs import frozen

_SOURCE: Final = 0
_SINK: Final = 1
_FIRST_ITEM: Final = 2


@frozen
class Penalty:
    """A cost that is paid once if any of `items` takes `side`."""

    cost: int
    side: bool
    items: tuple[int, ...]


def cheapest_sides(present: Sequence[bool], penalties: Sequence[Penalty]) -> list[bool]:
    """Return a side for each item at the least total cost. Ties lean towards `present`."""
    network = _Network(_FIRST_ITEM + len(present))
    unbounded = sum(penalty.cost for penalty in penalties) + 1
    for penalty in penalties:
        # True is the source's side. Any of the penalty's items drags `vertex` along to its own.
        members = [_FIRST_ITEM + item for item in penalty.items]
        vertex = network.add_vertex() if len(members) > 1 else members.pop()
        edges = [(member, vertex, unbounded) for member in members]
        edges.append((vertex, _SINK if penalty.side else _SOURCE, penalty.cost))
        for tail, head, capacity in edges:
            network.connect(*((tail, head) if penalty.side else (head, tail)), capacity)
    network.saturate()

    def rank(sides: list[bool]) -> tuple[int, int]:
        paid = (c.cost for c in penalties if any(sides[item] == c.side for item in c.items))
        return sum(paid), sum(a != b for a, b in zip(sides, present, strict=True))

    items = slice(_FIRST_ITEM, _FIRST_ITEM + len(present))
    fewest_true = [level >= 0 for level in network.levels(_SOURCE)[items]]
    fewest_false = [level < 0 for level in network.levels(_SINK)[items]]
    return min(list(present), fewest_true, fewest_false, key=rank)


class _Network:
    """Dinic's algorithm, without recursion. Edges `e` and `e ^ 1` are each other's reverse."""

    def __init__(self, vertices: int) -> None:
        self._leaving: list[list[int]] = [[] for _ in range(vertices)]
        self._heads: list[int] = []
        self._room: list[int] = []

    def add_vertex(self) -> int:
        self._leaving.append([])
        return len(self._leaving) - 1

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self._leaving[tail].append(len(self._heads))
        self._leaving[head].append(len(self._heads) + 1)
        self._heads += head, tail
        self._room += capacity, 0

    def levels(self, terminal: int) -> list[int]:
        """Each vertex's distance from the source, or to the sink, over edges with room; or -1."""
        backwards = terminal == _SINK
        levels = [-1] * len(self._leaving)
        levels[terminal] = 0
        queue = [terminal]
        for vertex in queue:
            for edge in self._leaving[vertex]:
                if self._room[edge ^ backwards] and levels[head := self._heads[edge]] < 0:
                    levels[head] = levels[vertex] + 1
                    queue.append(head)
        return levels

    def saturate(self) -> None:
        """Send as much as will go from the source to the sink."""
        while (levels := self.levels(_SINK))[_SOURCE] >= 0:
            untried = list(map(len, self._leaving))
            path: list[int] = []
            while path or untried[_SOURCE]:
                vertex = self._heads[path[-1]] if path else _SOURCE
                if vertex == _SINK:
                    self._push(path)
                    del path[next(i for i, e in enumerate(path) if not self._room[e]) :]
                elif not untried[vertex]:
                    levels[vertex] = -1
                    path.pop()
                elif self._leads_on(
                    edge := self._leaving[vertex][-untried[vertex]], vertex, levels
                ):
                    path.append(edge)
                else:
                    untried[vertex] -= 1

    def _leads_on(self, edge: int, vertex: int, levels: Sequence[int]) -> bool:
        # Any way out of the source will do, so that separate regions all advance in each round.
        level = levels[self._heads[edge]]
        is_nearer = level >= 0 and (vertex == _SOURCE or level == levels[vertex] - 1)
        return bool(self._room[edge]) and is_nearer and self._heads[edge] != _SOURCE

    def _push(self, path: Sequence[int]) -> None:
        flow = min(self._room[edge] for edge in path)
        for edge in path:
            self._room[edge] -= flow
            self._room[edge ^ 1] += flow
