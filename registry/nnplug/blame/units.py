"""The pieces in which backends run a model: layers, fusions and subgraphs."""

from collections.abc import Iterator, Mapping

from attrs import evolve, frozen

from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.planning.placement import members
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

    def case(self, values: Mapping[Tensor, Array], probe: Probe) -> Case:
        """Return the unit as a network of its own, in which each tensor has its own name."""
        twins: dict[Tensor, Tensor] = {}
        taken: set[str] = set()
        for tensor in dict.fromkeys(t for node in self.nodes for t in node.inputs + node.outputs):
            name = tensor.name
            while name in taken:
                name += "'"
            taken.add(name)
            twins[tensor] = evolve(tensor, name=name)
        twin = twins.__getitem__
        nodes = [
            evolve(node, inputs=map(twin, node.inputs), outputs=map(twin, node.outputs))
            for node in self.nodes
        ]
        outputs = {twin(tensor).name: twin(tensor) for tensor in self.outputs}
        feed = {twin(tensor).name: values[tensor] for tensor in self.inputs}
        return Case(probe, (Trial(Graph(nodes, map(twin, self.inputs), outputs), (feed,)),))


def units_in(backend: Backend, partition: SubgraphView, views: OptimizationViews) -> Iterator[Unit]:
    """Yield the units that a backend made of a partition."""
    for part in (partition.part(change.part.nodes) for change in views.substitutions):
        nodes = tuple(layer for node in part.nodes for layer in members(node))
        yield Unit(backend, nodes, part.inputs, part.outputs)
    for node in (node for part in views.untouched for node in part.nodes):
        inputs = tuple(dict.fromkeys(t for t in node.inputs if not t.is_constant))
        yield Unit(backend, tuple(members(node)), inputs, node.outputs)
