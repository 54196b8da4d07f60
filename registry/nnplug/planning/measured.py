"""Placement by measured time. It ends in restrictions, under which the usual placement runs.

Each backend is timed step by step on all that it takes. Those times predict a mixed assignment.
That, and each backend's own, are then timed as whole plans against the preferred one.
"""

import contextlib
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeAlias

import attrs
from attrs import evolve

from nnplug.errors import PlanningError
from nnplug.graphs.work import count_operations
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.assignment import Assignment, Costs, Flow, Link, quickest, with_caller
from nnplug.planning.placement import members
from nnplug.planning.restrictions import Restrictions
from nnplug.planning.settings import IStopwatch, NoRoomError, Settings
from nnplug.plugins.backend import Backend
from nnplug_spec import Graph, Node, PreCompiled

Planner: TypeAlias = Callable[[Graph, Settings, Restrictions], tuple[Blueprint, list[Backend]]]

_NOISE: Final = 0.02
"""Another plan must be quicker by this share to replace the preferred one."""
_CLOSE: Final = 2.5
"""Plans within this factor of the quickest are timed again. A shared core can halve its speed."""
_TURNS: Final = 3
_PIECES: Final = 12
"""A compiled partition has one time, so it is also timed in about this many pieces."""


def measured_restrictions(
    graph: Graph, settings: Settings, stopwatch: IStopwatch, plan: Planner
) -> Restrictions:
    """Return the backends to favour over the preferred ones, because the model is then quicker."""
    return _Trials(graph, settings, stopwatch, plan).choose()


class _Trials:
    def __init__(
        self, graph: Graph, settings: Settings, stopwatch: IStopwatch, plan: Planner
    ) -> None:
        self._graph, self._stopwatch, self._plan = graph, stopwatch, plan
        self._settings = evolve(settings, on_answer=None, progress=None)
        self._progress = settings.progress or (lambda done, total: None)
        ranked = (*settings.preferred, settings.last_resort)
        self._ranked = {backend.id: backend for backend in ranked if backend}
        self._key = _describe(graph, settings)
        self._start: Assignment = {}
        """Where preference alone puts each operator."""

    def choose(self) -> Restrictions:
        if len(self._ranked) < 2 or not self._graph.nodes:
            return Restrictions()
        total, first = len(self._ranked) + 1, next(iter(self._ranked.values()))
        self._progress(0, total)
        try:
            preferred = self._cached(None, self._survey, first, False)
        except NoRoomError as error:
            return self._without_room(error)
        if preferred is None:
            return Restrictions()  # Placing it again gives the error.
        start, surveys = preferred["homes"], [(first.id, preferred)]
        for done, backend in enumerate(self._ranked.values()):
            is_known = backend is first and set(start.values()) == {first.id}
            if not is_known and (survey := self._if_room(backend.id, self._survey, backend, True)):
                surveys.append((backend.id, survey))
            self._progress(done + 1, total)
        self._start = start
        costs = self._costs(surveys)
        others = [survey for _, survey in surveys[1:]]
        singles = [{n: s["homes"].get(n, b) for n, b in start.items()} for s in others]
        timed: list[tuple[float, Assignment]] = [(preferred["total"], start)]
        timed += zip((survey["total"] for survey in others), singles, strict=True)
        mixed = quickest(costs, min([start, *singles], key=costs.predict))
        if mixed not in [start, *singles] and (
            seconds := self._if_room(mixed, self._time, mixed, costs)
        ):
            timed.append((seconds, mixed))

        def weighed(pair: tuple[float, Assignment]) -> float:
            """In a tie the preferred plan stays, and one backend is safer than a mix."""
            seconds, plan = pair
            return seconds * (1 - _NOISE if plan is start else 1 if plan in singles else 1 + _NOISE)

        best = min(self._run_off(timed, costs), key=weighed)[1]
        self._progress(total, total)
        return Restrictions() if best is start else self._restrictions(best, costs)

    def _without_room(self, error: NoRoomError) -> Restrictions:
        """The preferred plan could not be timed. Favour the quickest backend whose plan could."""
        if error.is_held_by_sessions and any(self._settings.resident.values()):
            # A session that has outgrown its plan frees that memory once it has the next one.
            return Restrictions()
        total, times = len(self._ranked) + 1, dict[str, float]()
        for done, (id, backend) in enumerate(self._ranked.items()):
            if survey := self._if_room(id, self._survey, backend, True):
                times[id] = survey["total"]
            self._progress(done + 1, total)
        self._progress(total, total)
        if not times:
            return Restrictions()  # Loading it gives the error.
        best, ranks = min(times, key=times.__getitem__), list(self._ranked)
        reason = f"the preferred plan found no room: {error}"
        favourite = self._ranked[best], dict.fromkeys(ranks[: ranks.index(best)], reason)
        return Restrictions(favoured={node.origin: favourite for node in self._graph.nodes})

    def _run_off(
        self, timed: list[tuple[float, Assignment]], costs: Costs
    ) -> list[tuple[float, Assignment]]:
        """Time the close plans again in turns, since a machine's speed drifts between timings."""
        least, close = min(seconds for seconds, _ in timed), list[Assignment]()
        for seconds, assignment in timed:
            if seconds < _CLOSE * least and assignment not in close:
                close.append(assignment)

        def in_turns() -> list[float]:
            rounds = [[self._time(each, costs) for each in close] for _ in range(_TURNS)]
            return list(map(statistics.median, zip(*rounds, strict=True)))

        if len(close) > 1 and (again := self._if_room(close, in_turns)):
            return list(zip(again, close, strict=True))
        return timed

    def _if_room(self, key: object, measure: Callable[..., Any], *arguments: object) -> Any:
        """As `_cached`, but also None if memory runs out. That is not cached, since it may pass."""
        with contextlib.suppress(NoRoomError):
            return self._cached(key, measure, *arguments)
        return None

    def _cached(self, key: object, measure: Callable[..., Any], *arguments: object) -> Any:
        """Return a measurement, or None if its plan is impossible, as under a pin or `strict`."""

        def attempt() -> Any:
            with contextlib.suppress(PlanningError):
                return measure(*arguments)
            return None

        return self._stopwatch.cached((self._key, key), self._settings.backends, attempt)

    def _survey(self, backend: Backend, is_favoured: bool) -> dict[str, Any]:
        """Time the plan that prefers this backend: as a whole, by operator, and its transfers."""
        origins = (node.origin for node in self._graph.nodes if is_favoured)
        restrictions = functools.partial(
            Restrictions, favoured={origin: (backend, dict[str, str]()) for origin in origins}
        )
        preferred = tuple(dict.fromkeys([backend, *self._settings.preferred]))
        settings = evolve(self._settings, preferred=preferred)
        plan, backends = self._plan(self._graph, settings, restrictions())
        total, steps = self._stopwatch.time(plan, backends, settings)
        compiled = [n.layer for n in plan.graph.nodes if isinstance(n.layer, PreCompiled)]
        layers = [node.name for whole in compiled for node in whole.subgraph.nodes[1:]]
        if cuts := set(layers[len(layers) // _PIECES // 2 :: len(layers) // _PIECES + 1]):
            with contextlib.suppress(PlanningError, NoRoomError):
                pieces, backends = self._plan(self._graph, settings, restrictions(cuts=cuts))
                plan, steps = pieces, self._stopwatch.time(pieces, backends, settings)[1]
        # Waiting after each step takes longer than the whole. That is the price of a crossing.
        apart = sum(steps.values())
        latency, scale = max(apart - total, 0) / max(len(steps), 1), min(total / (apart or 1), 1)
        seconds: defaultdict[str, float] = defaultdict(float)
        for node, taken in steps.items():
            for layer, share in _shares(node):
                seconds[layer.origin] += taken * share * scale
        own = [layer for layer in plan.layers if layer.backend == backend.id]
        homes = {
            layer.node.origin: layer.backend for layer in plan.layers if not layer.is_conversion
        }
        homes |= {layer.node.origin: backend.id for layer in own if not layer.is_conversion}
        infos = [tensor.info for layer in own for tensor in layer.runs_as.outputs]
        link = self._stopwatch.link(backend, infos)
        return {
            "total": total,
            "homes": homes,
            "seconds": {name: seconds[name] for name in homes},
            "link": [link.latency + latency / 2, link.per_byte],
        }

    def _time(self, assignment: Assignment, costs: Costs) -> float:
        planned = self._plan(self._graph, self._settings, self._restrictions(assignment, costs))
        return self._stopwatch.time(*planned, self._settings)[0]

    def _costs(self, surveys: Sequence[tuple[str, Any]]) -> Costs:
        operators: dict[str, dict[str, float]] = {name: {} for name in self._start}
        for surveyed, survey in surveys:
            for name, home in survey["homes"].items():
                if name in operators and (home == surveyed or home not in operators[name]):
                    operators[name][home] = survey["seconds"][name]
        links = {backend.id: Link() for backend in self._settings.backends}
        links |= {id: Link(*survey["link"]) for id, survey in surveys}
        known = {None, *operators}
        flows = [f for f in _flows(self._graph) if {f.source, f.target} <= known]
        return Costs(operators, flows, links)

    def _restrictions(self, assignment: Assignment, costs: Costs) -> Restrictions:
        """Put each operator's backend ahead of the others. Those that move alike share a reason."""
        ranks, moves = list(self._ranked), dict[tuple[str, str], set[str]]()
        for name, chosen in assignment.items():
            if chosen not in ranks:
                continue
            for passed in dict.fromkeys([*ranks[: ranks.index(chosen)], self._start[name]]):
                if passed != chosen and passed in costs.operators[name]:
                    moves.setdefault((passed, chosen), set()).add(name)
        restrictions = Restrictions()
        for (passed, chosen), names in moves.items():
            work, instead = (sum(costs.operators[n][id] for n in names) for id in (passed, chosen))
            there = with_caller({**assignment, **dict.fromkeys(names, passed)})
            copies = sum(
                costs.links[passed].seconds(flow)
                for flow in costs.flows
                if there[flow.source] != there[flow.target] and names & {flow.source, flow.target}
            )
            reason = (
                f"{passed} would take {_ms(work)}, and its copies {_ms(copies)}; "
                f"{chosen} takes {_ms(instead)}"
            )
            for name in names:
                restrictions.favoured.setdefault(name, (self._ranked[chosen], {}))[1][passed] = (
                    reason
                )
        return restrictions


def _shares(node: Node) -> Iterator[tuple[Node, float]]:
    """Divide a workload's time among its layers by their arithmetic."""
    weights = {layer: count_operations(layer) + 1 for layer in members(node)}
    total = sum(weights.values())
    return ((layer, weight / total) for layer, weight in weights.items())


def _flows(graph: Graph) -> Iterator[Flow]:
    for tensor in [*graph.inputs, *(t for node in graph.nodes for t in node.outputs)]:
        source = producer.origin if (producer := graph.producer(tensor)) else None
        targets = [node.origin for node in graph.consumers(tensor)]
        for target in dict.fromkeys([*targets, *[None] * graph.is_output(tensor)]):
            if target != source:
                yield Flow(source, target, tensor.info.nbytes)


def _describe(graph: Graph, settings: Settings) -> Sequence[object]:
    """What the timings depend on, besides the backends. Weights' values are left out."""
    nodes = [
        (n.name, n.origin, n.layer, [(t.name, t.info, t.is_constant) for t in n.inputs + n.outputs])
        for n in graph.nodes
    ]
    pins = {key: backend.id for key, backend in settings.pins.items()}
    ranks = len(settings.preferred), settings.last_resort is None
    return (
        nodes,
        list(graph.outputs),
        pins,
        ranks,
        settings.resident,
        attrs.astuple(settings.optimizations),
    )


def _ms(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.2g}'):,g} ms" if seconds >= 1e-6 else "0 ms"
