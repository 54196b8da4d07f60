"""Running 16-bit float layers in float32, for backends that lack the narrow types."""

from collections.abc import Callable, Iterator, Mapping, Set

import numpy as np
from attrs import evolve

from nnplug.graphs.names import Names
from nnplug.graphs.precision import NARROW_FLOATS
from nnplug_spec import Cast, DataType, Dequantize, Graph, Node, StandIn, Tensor


def widened(node: Node) -> Node | None:
    """Return the node on float32 tensors, or None for a Cast, StandIn or no narrow tensor."""
    return _widened(node, _Float32Tensors()) if _can_widen(node) else None


def widen(
    graph: Graph, nodes: Set[Node], resident: Mapping[str, str | None] | None = None
) -> Graph:
    """Widen these nodes. A tensor is cast once, and only where it meets a node left narrow.

    `resident` has the inputs that stay in the plan from run to run, each with the output that
    updates it. Where only widened nodes touch such ends, they become float32 themselves.
    """
    chosen = set(filter(_can_widen, nodes))
    if not chosen:
        return graph
    names, as_float32 = Names(graph.nodes), _Float32Tensors()
    result: list[Node] = []
    ends = set(_wide_ends(graph, chosen, resident or {}))
    written = {tensor for tensor in graph.inputs if tensor in ends}
    inputs = [as_float32(t, t.name) if t in ends else t for t in graph.inputs]

    def cast(source: Tensor, target: Tensor, served: Node) -> None:
        name = names.fresh(f"{served.name}/to_{target.dtype.value}")
        result.append(Node(name, Cast(target.dtype), [source], [target], served.origin))

    for node in graph.nodes:
        if node not in chosen:
            result.append(node)
            continue
        for tensor in node.inputs:
            if tensor.dtype in NARROW_FLOATS and not tensor.is_constant and tensor not in written:
                cast(tensor, as_float32(tensor), node)
                written.add(tensor)
        result.append(_widened(node, as_float32))
        written.update(node.outputs)
        for tensor in node.outputs:
            leaves = graph.is_output(tensor) or not chosen.issuperset(graph.consumers(tensor))
            if tensor.dtype in NARROW_FLOATS and leaves and tensor not in ends:
                cast(as_float32(tensor), tensor, node)
    outputs = {name: as_float32(t) if t in ends else t for name, t in graph.outputs.items()}
    return Graph(result, inputs, outputs)


def _wide_ends(
    graph: Graph, chosen: Set[Node], resident: Mapping[str, str | None]
) -> Iterator[Tensor]:
    results = list(graph.outputs.values())
    for before in graph.inputs:
        if before.name not in resident or before.dtype not in NARROW_FLOATS or before in results:
            continue
        after = [graph.outputs[name]] if (name := resident[before.name]) else []
        users = [*map(graph.producer, after), *graph.consumers(before)]
        users += (node for tensor in after for node in graph.consumers(tensor))
        if set(users) <= chosen and all(results.count(tensor) == 1 for tensor in after):
            yield from (before, *after)


class _Float32Tensors:
    """Gives each narrow tensor one float32 counterpart. Any other tensor is its own."""

    def __init__(self) -> None:
        self._made: dict[Tensor, Tensor] = {}

    def __call__(self, tensor: Tensor, name: str | None = None) -> Tensor:
        if tensor.dtype in NARROW_FLOATS and tensor not in self._made:
            value = None if tensor.value is None else tensor.value.astype(np.float32)
            info = evolve(tensor.info, dtype=DataType.FLOAT32)
            self._made[tensor] = Tensor(name or f"{tensor.name}/float32", info, value)
        return self._made.get(tensor, tensor)


def _can_widen(node: Node) -> bool:
    is_narrow = any(tensor.dtype in NARROW_FLOATS for tensor in node.inputs + node.outputs)
    return is_narrow and not isinstance(node.layer, Cast | StandIn)


def _widened(node: Node, as_float32: Callable[[Tensor], Tensor]) -> Node:
    layer = Dequantize(DataType.FLOAT32) if isinstance(node.layer, Dequantize) else node.layer
    return evolve(
        node,
        layer=layer,
        inputs=map(as_float32, node.inputs),
        outputs=map(as_float32, node.outputs),
    )
