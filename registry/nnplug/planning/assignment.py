"""The assignment of operators to backends with the least predicted time, from their costs alone."""

from collections.abc import Mapping, Sequence
from typing import Final, TypeAlias

from attrs import frozen

from nnplug.passes.mincut import Penalty, cheapest_sides

Assignment: TypeAlias = Mapping[str, str]
"""A backend's id for each operator, by the `origin` of its layers."""

_TICKS_PER_SECOND: Final = 10**9


@frozen
class Flow:
    """A tensor on its way from one operator to another. None stands for the caller."""

    source: str | None
    target: str | None
    nbytes: int


@frozen
class Link:
    """What it takes to pass a tensor between a backend and the host, in seconds."""

    latency: float = 0.0
    per_byte: float = 0.0

    def seconds(self, flow: Flow) -> float:
        """The time for one tensor."""
        return self.latency + self.per_byte * flow.nbytes


@frozen
class Costs:
    """All that is known of a graph's speed."""

    operators: Mapping[str, Mapping[str, float]]
    """The seconds of each, on every backend that takes it."""
    flows: Sequence[Flow]
    links: Mapping[str, Link]

    def crossing(self, flow: Flow, source: str | None, target: str | None) -> float:
        """The seconds to pass a tensor between two backends, through the host, which is None."""
        ends = () if source == target else filter(None, (source, target))
        return sum(self.links[backend].seconds(flow) for backend in ends)

    def predict(self, assignment: Assignment) -> float:
        """The seconds of a run."""
        where = with_caller(assignment)
        work = sum(self.operators[name][backend] for name, backend in assignment.items())
        return work + sum(self.crossing(f, where[f.source], where[f.target]) for f in self.flows)


def with_caller(assignment: Assignment) -> dict[str | None, str | None]:
    """Return where each end of a flow lies. The caller is on the host."""
    return dict([(None, None), *assignment.items()])


def quickest(costs: Costs, start: Assignment) -> Assignment:
    """Improve on `start` by alpha-expansion: let one backend at a time take all that it gains by.

    Each move is a minimum cut. For two backends the result is the best there is.
    """
    best, is_improving = start, True
    while is_improving:
        is_improving = False
        for backend in costs.links:
            moved = _expand(costs, best, backend)
            if costs.predict(moved) < costs.predict(best):
                best, is_improving = moved, True
    return best


def _expand(costs: Costs, assignment: Assignment, backend: str) -> Assignment:
    """Return the best assignment in which each operator stays, or moves to this backend."""
    stay = with_caller(assignment)
    takes = [name for name in assignment if backend in costs.operators[name]]
    move = stay | dict.fromkeys(takes, backend)
    index = {name: i for i, name in enumerate(stay)}
    extra = [
        0.0,
        *(
            costs.operators[n].get(backend, 0) - costs.operators[n][b]
            for n, b in assignment.items()
        ),
    ]
    penalties = []
    for flow in costs.flows:
        a, b = flow.source, flow.target
        neither, second, first, both = (
            costs.crossing(flow, source[a], target[b])
            for source in (stay, move)
            for target in (stay, move)
        )
        extra[index[a]] += first - neither
        extra[index[b]] += second - neither
        # Moving both saves this much on those two terms, so it is paid if either stays.
        saving = first + second - neither - both
        penalties.append(Penalty(max(_ticks(saving), 0), False, (index[a], index[b])))
    penalties += [Penalty(abs(_ticks(cost)), cost > 0, (i,)) for i, cost in enumerate(extra)]
    sides = cheapest_sides([False] * len(index), penalties)
    return {**assignment, **{name: backend for name in takes if sides[index[name]]}}


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_PER_SECOND)
