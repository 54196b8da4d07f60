"""Looking at a partition's layers, and substituting groups of them."""

from collections.abc import Sequence

from nnplug_opencl.layers.rearranging import MOST_READS
from nnplug_spec import (
    Activation,
    ElementwiseBinary,
    ElementwiseUnary,
    Fused,
    Graph,
    Node,
    OptimizationViews,
    SubgraphView,
    Tensor,
)


def layers_of(node: Node) -> Sequence[Node]:
    """Return the layers that a node stands for."""
    return node.layer.subgraph.nodes if isinstance(node.layer, Fused) else [node]


def is_arithmetic(node: Node) -> bool:
    """Whether the node is elementwise arithmetic on floats."""
    return all(
        isinstance(layer.layer, Activation | ElementwiseBinary | ElementwiseUnary)
        and all(tensor.dtype.is_float for tensor in layer.inputs + layer.outputs)
        for layer in layers_of(node)
    )


def sole_reader(graph: Graph, node: Node) -> Node | None:
    """Return the one node that needs this one's result, if nobody else does."""
    readers = set(graph.consumers(node.output))
    return readers.pop() if len(readers) == 1 and not graph.is_output(node.output) else None


def count_reads(node: Node, reads: dict[Tensor, int]) -> bool:
    """Note how many places an element of each output comes from, and say if they are few enough."""
    for layer in layers_of(node):
        reads |= dict.fromkeys(layer.outputs, sum(reads.get(x, 1) for x in layer.inputs))
    return reads[layers_of(node)[-1].outputs[0]] <= MOST_READS


def graph_of(partition: SubgraphView) -> Graph:
    """Return a partition as a graph, which knows each tensor's readers."""
    outputs = {str(number): y for number, y in enumerate(partition.outputs)}
    return Graph(partition.nodes, partition.inputs, outputs)


def substitute(graph: Graph, groups: Sequence[Sequence[Node]]) -> OptimizationViews:
    """Make each group one layer, and leave the other layers as they are."""
    views = OptimizationViews()
    parts = [part for group in groups if (part := SubgraphView.of(graph, group)).outputs]
    for part in parts:
        layers = [layer for node in part.nodes for layer in layers_of(node)]
        views.add_precompiled(part, SubgraphView(layers, part.inputs, part.outputs))
    merged = {node for part in parts for node in part.nodes}
    rest = [node for node in graph.nodes if node not in merged]
    return views.add_untouched(SubgraphView.of(graph, rest)) if rest else views
