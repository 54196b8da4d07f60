"""Giving every layer a backend.

Each round rewrites layers into the forms that their backends take, applies fusions, groups the
layers into partitions and offers each to its backend. A layer that its backend keeps is *settled*.
One that is given back goes through the next round, without that backend.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from attrs import evolve, frozen

from nnplug.errors import PlanningError
from nnplug.graphs.names import Names
from nnplug.passes.layout import adapt_layouts
from nnplug.passes.splitting import SPLITTABLE, merge_movements
from nnplug.passes.widen import widen
from nnplug.planning.choice import Chooser
from nnplug.planning.fusion import Fuser
from nnplug.planning.partition import partitions, runs
from nnplug.planning.restrictions import Restrictions
from nnplug.planning.settings import Settings
from nnplug.planning.substitution import offer
from nnplug.plugins.backend import Backend
from nnplug_spec import (
    Accepted,
    BlockQuantizedLayer,
    Fused,
    Graph,
    Node,
    OptimizationViews,
    PreCompiled,
    SpatialLayer,
    SubgraphView,
)

GIVEN_BACK = "it gave the layer back: "
"""The start of the reason for a layer that a backend claimed and then refused."""
UNPACKED = "its packed weights became floats, since its backend takes no block-quantized form"
"""The note on a layer that has taken a block-quantized one's place."""

# Lowering gives layers that may need widening, then a layout, whose transposes may need widening.
_ADAPTATION_ROUNDS = 8
_LAYERS_IN_AN_ERROR = 8


@frozen
class Placement:
    """A graph in running order, with a backend for each node."""

    graph: Graph
    backends: Mapping[Node, Backend]
    accepted: Mapping[Node, Accepted]
    declined: Mapping[str, Mapping[str, str]]
    """By layer name: why each better backend did not get it."""
    notes: Mapping[str, str]
    answers: Sequence[tuple[Backend, SubgraphView, OptimizationViews]]
    sources: Mapping[Node, tuple[Node, ...]]
    """For each node that a backend wrote, the part that it replaces."""
    immovable: Set[str]
    """The names of the layers that are pinned."""
    owner: object
    """What the backends hold its payloads for."""

    @property
    def used(self) -> list[Backend]:
        """The backends that have layers, in order of first use."""
        return list(dict.fromkeys(self.backends[node] for node in self.graph.nodes))


def members(node: Node) -> Iterator[Node]:
    """The model's layers that a node runs: itself, unless it is a substitute for several."""
    if isinstance(node.layer, Fused | PreCompiled):
        for inner in node.layer.subgraph.nodes:
            yield from members(inner)
    else:
        yield node


def place(graph: Graph, settings: Settings, restrictions: Restrictions, owner: object) -> Placement:
    """Place the graph, rewriting it as the backends need. Payloads are held for `owner`."""
    return _Placer(graph, settings, restrictions, owner).place()


def _named_apart(node: Node, parts: Iterable[Node], names: Names) -> Iterator[Node]:
    """Parts are named after their node, and another layer may have such a name already."""
    for part in parts:
        name = part.name if part.name == node.name else names.fresh(part.name)
        yield part if name == part.name else evolve(part, name=name)


class _Placer:
    def __init__(
        self, graph: Graph, settings: Settings, restrictions: Restrictions, owner: object
    ) -> None:
        self._owner = owner
        self._graph = graph
        self._settings = settings
        self._chooser = Chooser(graph, settings, restrictions)
        self._answers: list[tuple[Backend, SubgraphView, OptimizationViews]] = []
        self._cuts = restrictions.cuts
        self._sources: dict[Node, tuple[Node, ...]] = {}
        self._settled: dict[Node, Backend] = {}
        self._accepted: dict[Node, Accepted] = {}
        self._declined: dict[str, Mapping[str, str]] = {}
        self._notes: dict[str, str] = {}

    def place(self) -> Placement:
        # Each round settles some layers or rules out a backend for them, so the loop ends.
        while any(node not in self._settled for node in self._graph.nodes):
            self._adapt()
            graph, backends = self._assign()
            groups = partitions(graph, {node: backends.get(node) for node in graph.nodes})
            self._settle(graph, groups, backends)
        nodes = [node for run in runs(self._graph, self._settled) for node in run]
        graph = self._with(nodes)
        pinned = {m.name for node in nodes for m in members(node) if self._chooser.pin(m)}
        return Placement(
            graph,
            self._settled,
            self._accepted,
            self._declined,
            self._notes,
            self._answers,
            self._sources,
            pinned,
            self._owner,
        )

    def _adapt(self) -> None:
        """Rewrite the graph until each layer is in the form in which its backend takes it."""
        for _ in range(_ADAPTATION_ROUNDS):
            graph = self._chooser.graph = self._graph
            choices = {n: self._chooser.choose(n) for n in graph.nodes if n not in self._settled}
            if parts := {node: choice.parts for node, choice in choices.items() if choice.parts}:
                names = Names(layer for node in graph.nodes for layer in members(node))
                parts = {n: tuple(_named_apart(n, each, names)) for n, each in parts.items()}
                self._graph = self._with(p for n in graph.nodes for p in parts.get(n, (n,)))
                packed = (n for n in parts if isinstance(n.layer, BlockQuantizedLayer))
                self._notes |= {parts[node][-1].name: UNPACKED for node in packed}
                split = {p for n in parts if isinstance(n.layer, SPLITTABLE) for p in parts[n]}
                self._graph = merge_movements(self._graph, split) if split else self._graph
            elif narrow := {node for node, choice in choices.items() if choice.widen}:
                self._graph = widen(graph, narrow, self._settings.resident)
            elif any(choice.layout for choice in choices.values()):
                wanted = {
                    node: choice.layout or node.layer.data_layout
                    for node, choice in choices.items()
                    if isinstance(node.layer, SpatialLayer)
                }
                self._graph = adapt_layouts(graph, wanted, self._settled.keys())
            else:
                return
        raise PlanningError("the backends keep changing their answers about layouts and types")

    def _assign(self) -> tuple[Graph, dict[Node, Backend]]:
        """Return the graph with fusions applied, and a backend for each node not yet settled."""
        graph, backends = self._graph, {}
        if self._settings.optimizations.fusion:
            fuser = Fuser(graph, self._chooser, self._settled.keys())
            graph, backends = fuser.fuse(self._settings.backends), fuser.backends
            self._notes |= fuser.notes
        unplaced = []
        for node in graph.nodes:
            if node in self._settled:
                continue
            for layer in members(node):
                self._declined[layer.name] = self._chooser.choose(layer).declined
            if node in backends:
                continue
            choice = self._chooser.choose(node)
            if choice.backend is None:
                unplaced.append(node)
            else:
                backends[node], self._accepted[node] = choice.backend, choice.accepted
        if unplaced:
            raise PlanningError(self._explain(unplaced))
        return graph, backends

    def _settle(
        self, graph: Graph, groups: list[list[Node]], backends: Mapping[Node, Backend]
    ) -> None:
        """Offer the partitions, best backend first, and stop once one gives any layer back.

        Those layers may join the partitions of later backends, which must then be formed anew.
        """
        names = {layer.name for node in graph.nodes for layer in members(node)}
        for backend in self._settings.backends:
            own = [group for group in groups if backends.get(group[0]) is backend]
            if len(groups) > 1 and self._evict_islands(own, backend):
                break
            if self._cuts:
                groups = [p for g in groups for p in (self._cut(g) if g in own else [g])]
                own = [group for group in groups if backends.get(group[0]) is backend]
            gave_back = False
            for group in own:
                partition = SubgraphView.of(graph, group)
                answer = offer(backend, partition, names, self._owner)
                self._answers.append((backend, partition, answer.views))
                group[:] = answer.nodes
                self._sources |= answer.sources
                self._settled |= dict.fromkeys(answer.kept, backend)
                for failed, reason in answer.failed:
                    layers = [layer for node in failed for layer in members(node)]
                    self._chooser.exclude(layers, backend, f"{GIVEN_BACK}{reason}")
                    gave_back = True
            groups = [group for group in groups if group]
            if gave_back:
                break
        nodes = (node for group in groups for node in group)
        self._graph = self._with(
            layer
            for node in nodes
            for layer in ([node] if node in self._settled else members(node))
        )

    def _cut(self, group: list[Node]) -> list[list[Node]]:
        starts = [i for i, node in enumerate(group) if not i or node.name in self._cuts]
        return [group[a:b] for a, b in itertools.pairwise([*starts, len(group)])]

    def _evict_islands(self, groups: list[list[Node]], backend: Backend) -> bool:
        """Pass partitions below `min_partition_layers` on. Return whether there were any."""
        least, evicted = backend.capabilities.min_partition_layers, False
        for group in groups:
            layers = [layer for node in group for layer in members(node)]
            if len(layers) >= least or any(map(self._chooser.pin, layers)):
                continue
            # A small partition is still better than none.
            if self._chooser.can_spare(layers, backend):
                reason = (
                    f"its partition is too small: {len(layers)} of the {least} layers that "
                    "min_partition_layers asks for"
                )
                self._chooser.exclude(layers, backend, reason)
                evicted = True
        return evicted

    def _with(self, nodes: Iterable[Node]) -> Graph:
        return Graph(nodes, self._graph.inputs, self._graph.outputs)

    def _explain(self, unplaced: list[Node]) -> str:
        alike: dict[tuple[str, str], list[Node]] = {}
        for node in unplaced:
            reasons = "".join(f"\n    {id}: {why}" for id, why in self._declined[node.name].items())
            alike.setdefault((node.type, reasons), []).append(node)
        lines = [f"no backend takes {len(unplaced)} of the model's layers:"]
        for (_, reasons), nodes in list(alike.items())[:_LAYERS_IN_AN_ERROR]:
            more = f" and {len(nodes) - 1} more like it" if len(nodes) > 1 else ""
            lines.append(f"  {nodes[0]}{more}{reasons}")
        if others := sorted({kind for kind, _ in list(alike)[_LAYERS_IN_AN_ERROR:]}):
            lines.append(f"  and more of: {', '.join(others)}")
        if any(map(self._chooser.pin, unplaced)):
            lines.append("Drop the pin, or pin to a backend that takes the layer.")
        elif self._settings.last_resort is None:
            lines.append("Add a backend that does, or turn strict mode off.")
        else:
            lines.append("A plugin can claim such an operator with a rule for StandIn.")
        return "\n".join(lines)
