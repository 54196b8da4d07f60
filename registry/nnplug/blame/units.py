"""The pieces in which backends run a model: layers, fusions and subgraphs."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from attrs import evolve, frozen

import nnplug_spec as spec
from nnplug.conformance.cases import Trial
from nnplug.planning.placement import members
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug_spec import Array, Graph, Node, OptimizationViews, SubgraphView, Tensor


@frozen(eq=False)
class Unit:
    """Layers whose inner tensors only their backend sees, as they were before it rewrote them."""

    backend: Backend
    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def up_to(self, last: Node) -> "Unit":
        """Return the prefix that ends with this layer."""
        whole = SubgraphView(self.nodes, self.inputs, self.outputs)
        part = whole.part(self.nodes[: self.nodes.index(last) + 1])
        return Unit(self.backend, part.nodes, part.inputs, part.outputs)

    def trial(self, values: Mapping[Tensor, Array]) -> Trial:
        """Return the unit as a network of its own, in which each tensor has its own name."""
        twins: dict[Tensor, Tensor] = {}
        taken: set[str] = set()
        for tensor in dict.fromkeys(t for node in self.nodes for t in node.inputs + node.outputs):
            name = tensor.name
            while name in taken:
                name += "'"
            taken.add(name)
            twins[tensor] = evolve(tensor, name=name)
        nodes = [
            evolve(
                node,
                inputs=[twins[t] for t in node.inputs],
                outputs=[twins[t] for t in node.outputs],
            )
            for node in self.nodes
        ]
        outputs = {twins[tensor].name: twins[tensor] for tensor in self.outputs}
        feed = {twins[tensor].name: values[tensor] for tensor in self.inputs}
        return Trial(Graph(nodes, [twins[t] for t in self.inputs], outputs), (feed,))


class _RecordingBackend:
    """Wraps a backend while a plan is made, and records what it does with each partition.

    A plan keeps only the replacement of a part that was rewritten, and that may be what is wrong.
    """

    def __init__(self, backend: Backend, units: list[Unit]) -> None:
        self._backend = backend
        self._units = units

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend.instance, name)

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        views = self._backend.instance.optimize_subgraph_view(subgraph)
        if isinstance(views, OptimizationViews):  # The planner refuses anything else.
            parts = [subgraph.part(change.part.nodes) for change in views.substitutions]
            for part in parts:
                nodes = tuple(layer for node in part.nodes for layer in members(node))
                self._units.append(Unit(self._backend, nodes, part.inputs, part.outputs))
            for node in (node for part in views.untouched for node in part.nodes):
                inputs = tuple(dict.fromkeys(t for t in node.inputs if not t.is_constant))
                self._units.append(Unit(self._backend, tuple(members(node)), inputs, node.outputs))
        return views


def recording_units(settings: Settings) -> tuple[Settings, list[Unit]]:
    """Return settings that plan alike, and a list that planning with them fills."""
    units: list[Unit] = []
    wrappers: dict[Backend, Backend] = {}

    def wrap(backend: Backend) -> Backend:
        if backend not in wrappers:
            wrappers[backend] = copy.copy(backend)
            wrappers[backend].instance = cast(
                "spec.IBackendInternal", _RecordingBackend(backend, units)
            )
        return wrappers[backend]

    return evolve(
        settings,
        preferred=tuple(map(wrap, settings.preferred)),
        last_resort=settings.last_resort and wrap(settings.last_resort),
        pins={key: wrap(backend) for key, backend in settings.pins.items()},
    ), units
