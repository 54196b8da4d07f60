"""Running 16-bit float layers in float32, for backends that lack the narrow types."""

from collections.abc import Callable, Set

import numpy as np
from attrs import evolve

from nnplug.graphs.names import Names
from nnplug.graphs.precision import NARROW_FLOATS
from nnplug_spec import Cast, DataType, Dequantize, Graph, Node, StandIn, Tensor


def widened(node: Node) -> Node | None:
    """Return the node on float32 tensors, or None for a Cast, StandIn or no narrow tensor."""
    return _widened(node, _Float32Tensors()) if _can_widen(node) else None


def widen(graph: Graph, nodes: Set[Node]) -> Graph:
    """Widen these nodes. A tensor is cast once, and only where it meets a node left narrow."""
    chosen = set(filter(_can_widen, nodes))
    if not chosen:
        return graph
    names, as_float32 = Names(graph.nodes), _Float32Tensors()
    result: list[Node] = []
    written: set[Tensor] = set()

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
            if tensor.dtype in NARROW_FLOATS and leaves:
                cast(as_float32(tensor), tensor, node)
    return Graph(result, graph.inputs, graph.outputs)


class _Float32Tensors:
    """Gives each narrow tensor one float32 counterpart. Any other tensor is its own."""

    def __init__(self) -> None:
        self._made: dict[Tensor, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in NARROW_FLOATS and tensor not in self._made:
            value = None if tensor.value is None else tensor.value.astype(np.float32)
            info = evolve(tensor.info, dtype=DataType.FLOAT32)
            self._made[tensor] = Tensor(f"{tensor.name}/float32", info, value)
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
