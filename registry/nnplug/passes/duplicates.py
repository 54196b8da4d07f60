"""Computing once the masks, positions and angles that every block of a transformer asks for."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Final

from nnplug.graphs.sharing import identity
from nnplug.passes.editing import reading
from nnplug.passes.rewriting import run_passes
from nnplug_spec import (
    Attention,
    CacheUpdate,
    Graph,
    Layer,
    Node,
    RotaryEmbedding,
    StandIn,
    Tensor,
)

_SIDE_INPUTS: Final[Mapping[type[Layer], int]] = {Attention: 3, CacheUpdate: 2, RotaryEmbedding: 1}
"""From which of its inputs on a layer reads what other blocks may read too."""


def share_side_inputs(graph: Graph) -> Graph:
    """Have those layers read the first of any tensors that are computed alike.

    Other layers are left alone, because a second reader would cost them their fusions.
    """
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            needed.update(node.inputs[_SIDE_INPUTS.get(type(node.layer), len(node.inputs)) :])
        else:
            needed.update(node.inputs)

    first: dict[Tensor, Tensor] = {}
    earlier: defaultdict[Hashable, list[Node]] = defaultdict(list)
    nodes = []
    for node in graph.nodes:
        # A stand-in may be random.
        if not needed.isdisjoint(node.outputs) and not isinstance(node.layer, StandIn):
            alike = earlier[type(node.layer), *(identity(first.get(x, x)) for x in node.inputs)]
            if twin := next((other for other in alike if _does_the_same(other, node)), None):
                first.update(zip(node.outputs, twin.outputs, strict=True))
            else:
                alike.append(node)
        own = _SIDE_INPUTS.get(type(node.layer), len(node.inputs))
        shared = (first.get(x, x) for x in node.inputs[own:])
        nodes.append(reading(node, (*node.inputs[:own], *shared)))
    if tuple(nodes) == graph.nodes:
        return graph
    return run_passes(Graph(nodes, graph.inputs, graph.outputs), ())


def _does_the_same(a: Node, b: Node) -> bool:
    return a.layer == b.layer and [x.info for x in a.outputs] == [x.info for x in b.outputs]
