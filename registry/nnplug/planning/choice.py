"""Which backend takes a layer, and in what form."""

import itertools
from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen

from nnplug.errors import PlanningError
from nnplug.passes.layout import with_layout
from nnplug.passes.lowering import lower
from nnplug.passes.widen import widened
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug_spec import (
    LAYER_TYPES,
    Accepted,
    DataLayout,
    Declined,
    Graph,
    Maybe,
    Node,
    SpatialLayer,
)
from nnplug_spec.errors import did_you_mean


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


class Chooser:
    """Tries each preferred backend on a layer as it is, then in float32, then in parts."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._settings = settings
        self._pins_by_name, self._pins_by_type = _resolve_pins(graph, settings.pins)
        self._excluded: dict[str, dict[str, str]] = {}
        self._choices: dict[Node, Choice] = {}

    def pin(self, node: Node) -> Backend | None:
        """The backend that the caller demands for this node."""
        return (
            self._pins_by_name.get(node.name)
            or self._pins_by_type.get(node.type.lower())
            or self._pins_by_type.get(type(node.layer).__name__.lower())
        )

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
        chosen, preferred = self.choose(node).backend, self._settings.preferred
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
        first = (pinned,) if pinned else self._settings.preferred
        declined = dict(self._settings.unavailable)
        if pinned:
            others = [backend.id for backend in self._settings.preferred if backend is not pinned]
            declined |= dict.fromkeys(others, f"pinned to {pinned.id}")
        choice = self._among(first, node, declined)
        last_resort = self._settings.last_resort
        if choice is None and not pinned and last_resort and last_resort not in first:
            choice = self._among((last_resort,), node, declined)
        return self._turned_for_fusion(node, choice or Choice(backend=None, declined=declined))

    def _turned_for_fusion(self, node: Node, choice: Choice) -> Choice:
        """Ask for the layout in which a better backend's fusion could take the layer."""
        layer, chosen = node.layer, choice.backend
        if not isinstance(layer, SpatialLayer) or choice.widen or choice.parts or self.pin(node):
            return choice
        for backend in itertools.takewhile(lambda b: b is not chosen, self._settings.preferred):
            steps = (step for fusion in backend.fusions for step in fusion.steps)
            rules = [step.rule if isinstance(step, Maybe) else step for step in steps]
            for layout in DataLayout if rules else ():
                turned = with_layout(node, layout)
                if any(isinstance(backend.judge(turned, rule), Accepted) for rule in rules) and (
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
        for backend in candidates:
            verdict, layout = _ask(backend, node)
            if isinstance(verdict, Accepted):
                return Choice(backend=backend, accepted=verdict, declined=declined, layout=layout)
            declined[backend.id] = verdict.reason
        wide = widened(node) if candidates else None
        if wide:
            for backend in candidates:
                verdict, _ = _ask(backend, wide)
                if isinstance(verdict, Accepted):
                    return Choice(backend=backend, widen=True)
                if verdict.reason != declined[backend.id]:
                    declined[backend.id] += f"; in float32, {verdict.reason}"
        if candidates and (parts := lower(node)):
            for backend in candidates:
                if all(_takes(backend, part) for part in parts):
                    if self.pin(node):
                        self._pins_by_name |= {part.name: backend for part in parts}
                    self._excluded |= {part.name: dict(excluded) for part in parts if excluded}
                    return Choice(backend=backend, parts=parts)
        elif wide and (parts := lower(wide)):
            # The parts must compute in float32. Once widened, the layer is offered again.
            for backend in candidates:
                if all(_takes(backend, part) for part in parts):
                    return Choice(backend=backend, widen=True)
        return None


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


def _resolve_pins(
    graph: Graph, pins: Mapping[str, Backend]
) -> tuple[dict[str, Backend], dict[str, Backend]]:
    names = {node.name for node in graph.nodes}
    types = {layer.__name__ for layer in LAYER_TYPES} | {node.type for node in graph.nodes}
    by_name, by_type = {}, {}
    for key, backend in pins.items():
        if key in names:
            by_name[key] = backend
        if key.lower() in map(str.lower, types):
            by_type[key.lower()] = backend
        elif key not in names:
            # The names of an operator's parts change between releases, so `OPERATOR/anything`
            # stands for the whole operator if no layer has that name.
            origins = {node.origin for node in graph.nodes}
            owners = (name for name in origins if f"{key}/".startswith((f"{name}/", f"{name}#")))
            operator = max(owners, key=len, default=None)
            parts = [node.name for node in graph.nodes if node.origin == operator]
            if not parts:
                raise PlanningError(
                    f'the pin "{key}" is neither a layer\'s name nor a layer type.'
                    f"{did_you_mean(key, names | types)} `nnplug explain` lists both."
                )
            by_name = dict.fromkeys(parts, backend) | by_name
    return by_name, by_type
