"""Which backend takes a layer, and in what form."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from attrs import evolve, field, frozen

from nnplug.passes.layout import with_layout
from nnplug.passes.lowering import lower
from nnplug.passes.splitting import SPLITTABLE, rounds_between_parts, split
from nnplug.passes.widen import widened
from nnplug.planning.pins import Pins
from nnplug.planning.restrictions import Restrictions
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug_spec import (
    Accepted,
    BatchMatMul,
    DataLayout,
    Declined,
    FullyConnected,
    Graph,
    Maybe,
    Node,
    Reduce,
    Softmax,
    SpatialLayer,
)

_SUBSTANTIAL: Final = (BatchMatMul, FullyConnected, Reduce, Softmax)
"""The parts that are worth splitting a layer for, when a later backend would take it whole."""


@frozen(kw_only=True)
class Choice:
    """Where a layer goes. The graph must first be rewritten if `widen` or `parts` says so."""

    backend: Backend | None
    accepted: Accepted = field(factory=Accepted)
    declined: Mapping[str, str] = field(factory=dict)
    """Why each backend ahead of this one did not get the layer."""
    layout: DataLayout | None = None
    """The layout that the layer must be turned to, if it is not in it."""
    widen: bool = False
    parts: tuple[Node, ...] = ()


@frozen
class _Split:
    """A layer's parts, and the backend to which each would go."""

    parts: tuple[Node, ...]
    homes: Mapping[Node, Backend | None]
    widens: bool
    """Whether they are the parts of the layer's float32 form."""

    def taken_by(self, backend: Backend) -> list[Node]:
        """The parts that would go to this backend."""
        return [part for part in self.parts if self.homes[part] is backend]


class Chooser:
    """Tries each preferred backend on a layer as it is, then in float32, then in parts.

    A layer that arrived after API 1.0 is tried in all three ways on one backend before the next.
    """

    def __init__(self, graph: Graph, settings: Settings, restrictions: Restrictions) -> None:
        self.graph = graph
        """The graph as it has been rewritten so far."""
        self._settings = settings
        self._pins = Pins(graph, settings.pins)
        self._excluded = {name: dict(reasons) for name, reasons in restrictions.excluded.items()}
        self._favoured = restrictions.favoured
        self._choices: dict[Node, Choice] = {}

    def pin(self, node: Node) -> Backend | None:
        """The backend that the caller demands for this node."""
        return self._pins.of(node)

    def exclude(self, nodes: Iterable[Node], backend: Backend, reason: str) -> None:
        """Never offer these layers to the backend again."""
        for node in nodes:
            self._excluded.setdefault(node.name, {})[backend.id] = reason
            self._choices.pop(node, None)

    def can_spare(self, nodes: Iterable[Node], backend: Backend) -> bool:
        """Whether each of these layers has another backend to go to."""
        settings = self._settings
        others = [b for b in (*settings.preferred, settings.last_resort) if b and b is not backend]
        return all(self._among(others, node, {}) for node in nodes)

    def is_open_to(self, node: Node, backend: Backend) -> bool:
        """Whether a fusion of this backend may have the layer: nobody has a better claim."""
        if backend.id in self._excluded.get(node.name, ()):
            return False
        if pinned := self.pin(node):
            return pinned is backend
        chosen, preferred = self.choose(node).backend, self._ranking(node)
        if chosen is backend or backend not in preferred:
            return chosen is backend
        return chosen not in preferred[: preferred.index(backend)]

    def choose(self, node: Node) -> Choice:
        """Return the choice for a node. It has no backend if all declined."""
        if node not in self._choices:
            self._choices[node] = self._choose(node)
        return self._choices[node]

    def _choose(self, node: Node) -> Choice:
        pinned = self.pin(node)
        if self._pins and not pinned and any(map(self.pin, parts := self._split(node))):
            if (wide := _widened_to_split(node)) and all(
                _takes(backend, part) for part in self._split(wide) if (backend := self.pin(part))
            ):
                return Choice(backend=None, widen=True)
            return Choice(backend=None, parts=parts)
        first = (pinned,) if pinned else self._ranking(node)
        declined = dict(self._settings.unavailable)
        if pinned:
            others = [backend.id for backend in self._settings.preferred if backend is not pinned]
            declined |= dict.fromkeys(others, f"pinned to {pinned.id}")
        favourite, slower = self._favoured.get(node.origin, (None, {}))
        choice = None
        if favourite and not pinned and favourite.id not in self._excluded.get(node.name, ()):
            # Float32 on the quicker backend beats the layer's own type on another.
            choice = _whole([favourite], node, dict(declined))
        choice = choice or self._among(first, node, declined)
        last_resort = self._settings.last_resort
        if choice is None and not pinned and last_resort and last_resort not in first:
            choice = self._among((last_resort,), node, declined)
        if choice and not pinned and choice.backend is favourite:
            choice = evolve(choice, declined={**slower, **choice.declined})
        return self._turned_for_fusion(node, choice or Choice(backend=None, declined=declined))

    def _ranking(self, node: Node) -> tuple[Backend, ...]:
        """The preferred backends, after the one that was measured to suit the node's operator."""
        if node.origin not in self._favoured:
            return self._settings.preferred
        return tuple(dict.fromkeys([self._favoured[node.origin][0], *self._settings.preferred]))

    def _turned_for_fusion(self, node: Node, choice: Choice) -> Choice:
        """Ask for the layout in which a better backend's fusion could take the layer."""
        layer, chosen = node.layer, choice.backend
        if not isinstance(layer, SpatialLayer) or choice.widen or choice.parts or self.pin(node):
            return choice
        for backend in itertools.takewhile(lambda b: b is not chosen, self._ranking(node)):
            for layout in DataLayout if backend.fusions else ():
                turned = with_layout(node, layout)
                if _may_fuse(backend, turned) and (
                    chosen is None or isinstance(chosen.judge(turned), Accepted)
                ):
                    return evolve(choice, layout=None if turned is node else layout)
        return choice

    def _among(
        self, backends: Iterable[Backend], node: Node, declined: dict[str, str]
    ) -> Choice | None:
        excluded = self._excluded.get(node.name, {})
        declined |= excluded
        candidates = [backend for backend in backends if backend.id not in excluded]
        if isinstance(node.layer, SPLITTABLE):
            return self._whole_or_split(candidates, node, declined)
        return _whole(candidates, node, declined) or self._lowered(candidates, node)

    def _lowered(self, candidates: Sequence[Backend], node: Node) -> Choice | None:
        """Find a backend that takes all of a layer's parts."""
        if candidates and (parts := lower(node)):
            for backend in candidates:
                if all(_takes(backend, part) for part in parts):
                    if self.pin(node):
                        self._pins.add(parts, backend)
                    return Choice(backend=backend, parts=self._inheriting(node, parts))
        elif candidates and (wide := widened(node)) and (parts := lower(wide)):
            # The parts must compute in float32. Once widened, the layer is offered again.
            for backend in candidates:
                if all(_takes(backend, part) for part in parts):
                    return Choice(backend=backend, widen=True)
        return None

    def _whole_or_split(
        self, candidates: Sequence[Backend], node: Node, declined: dict[str, str]
    ) -> Choice | None:
        """Find a backend that takes the layer, or enough of its parts to split it for."""
        splits: list[_Split] | None = None
        for index, backend in enumerate(candidates):
            if choice := _whole([backend], node, declined):
                return choice
            if splits is None:
                forms = filter(None, (_widened_to_split(node), node))
                splits = [self._homes(form, candidates, widens=form is not node) for form in forms]
            # Float32 comes first, and so wins unless the backend takes more of the narrow parts.
            best = max(splits, key=lambda each: len(each.taken_by(backend)))
            if not (taken := best.taken_by(backend)):
                continue
            is_all = len(taken) == len(best.parts)
            is_worthwhile = is_all or any(isinstance(part.layer, _SUBSTANTIAL) for part in taken)
            if self.pin(node):
                # API 1.0 gave an operator's name to its last layer, so a pin may mean that alone.
                is_named = not self._pins.of_type(node)
                if not (is_all or (is_named and (is_worthwhile or best.parts[-1] in taken))):
                    continue
                self._pins.add(() if best.widens else taken, backend)
            elif any(_takes(later, node) for later in candidates[index + 1 :]) and not (
                is_worthwhile and all(self._choose(part).backend for part in best.parts)
            ):
                continue
            if best.widens:
                return Choice(backend=backend, widen=True)
            return Choice(backend=backend, parts=best.parts)
        return None

    def _split(self, node: Node) -> tuple[Node, ...]:
        return self._inheriting(node, split(node, self.graph.producer) or ())

    def _homes(self, node: Node, candidates: Sequence[Backend], *, widens: bool) -> _Split:
        parts, homes = self._split(node), {}
        for part in parts:
            choice = self._among(candidates, part, {})
            chosen = choice.backend if choice else None
            homes[part] = next((b for b in candidates if b is chosen or _may_fuse(b, part)), None)
        return _Split(parts, homes, widens)

    def _inheriting(self, node: Node, parts: tuple[Node, ...]) -> tuple[Node, ...]:
        """Close to the parts the backends that are closed to the whole."""
        if excluded := self._excluded.get(node.name):
            self._excluded |= {p.name: self._excluded.get(p.name, {}) | excluded for p in parts}
        return parts


def _whole(candidates: Sequence[Backend], node: Node, declined: dict[str, str]) -> Choice | None:
    """Find a backend that takes the layer as it is, or else one that takes it in float32."""
    for backend in candidates:
        verdict, layout = _ask(backend, node)
        if isinstance(verdict, Accepted):
            return Choice(backend=backend, accepted=verdict, declined=declined, layout=layout)
        declined[backend.id] = verdict.reason
    if candidates and (wide := widened(node)):
        for backend in candidates:
            verdict, _ = _ask(backend, wide)
            if isinstance(verdict, Accepted):
                return Choice(backend=backend, widen=True)
            if verdict.reason != declined[backend.id]:
                declined[backend.id] += f"; in float32, {verdict.reason}"
    return None


def _widened_to_split(node: Node) -> Node | None:
    return widened(node) if rounds_between_parts(node) else None


def _may_fuse(backend: Backend, node: Node) -> bool:
    steps = (step for fusion in backend.fusions for step in fusion.steps)
    rules = (step.rule if isinstance(step, Maybe) else step for step in steps)
    return any(isinstance(backend.judge(node, rule), Accepted) for rule in rules)


def _takes(backend: Backend, node: Node) -> bool:
    forms = (node, widened(node))
    return any(isinstance(_ask(backend, form)[0], Accepted) for form in forms if form)


def _ask(backend: Backend, node: Node) -> tuple[Accepted | Declined, DataLayout | None]:
    """Return the verdict, and the other layout if the backend takes the layer only in that."""
    verdict = backend.judge(node)
    layer = node.layer
    if isinstance(verdict, Accepted) or not isinstance(layer, SpatialLayer):
        return verdict, None
    other = next(layout for layout in DataLayout if layout is not layer.data_layout)
    turned = backend.judge(with_layout(node, other))
    if isinstance(turned, Accepted):
        return turned, other
    # The host would have adapted the layout, so give the reason that remains once it has.
    rules = [rule for rule in backend.rules if isinstance(layer, rule.layer)]
    if rules and not any(rule.fields["data_layout"].allows(layer.data_layout) for rule in rules):
        return turned, None
    return verdict, None
