"""Building the nodes that take one node's place."""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

import numpy as np
from attrs import evolve

from nnplug.graphs.composer import Composer
from nnplug_spec import (
    Array,
    BinaryOperation,
    Cast,
    Comparison,
    ComparisonOperation,
    ElementwiseBinary,
    GraphBuilder,
    Layer,
    Node,
    Reshape,
    Select,
    Tensor,
)

Results: TypeAlias = Tensor | Sequence[Tensor] | None
Build: TypeAlias = Callable[[Composer], Results]

_ON_POSITIONS: Final[dict[Layer, Callable[..., Array]]] = {
    ElementwiseBinary(BinaryOperation.ADD): np.add,
    ElementwiseBinary(BinaryOperation.SUB): np.subtract,
    ElementwiseBinary(BinaryOperation.MUL): np.multiply,
    Comparison(ComparisonOperation.LESS): np.less,
    Comparison(ComparisonOperation.LESS_OR_EQUAL): np.less_equal,
    Comparison(ComparisonOperation.NOT_EQUAL): np.not_equal,
    Select(): np.where,
}


def build_parts(node: Node, build: Build, prefix: str) -> tuple[Node, ...] | None:
    """Return the layers that `build` adds, made to write the node's outputs, unless it gives None.

    Their names start with `prefix`.
    """
    parts = _NodeList()
    op = Composer(parts, prefix)
    if (results := build(op)) is None:
        return None
    written = {tensor for part in parts.nodes for tensor in part.outputs}
    real = {
        result if result in written else op.emit(Reshape(result.shape), result): output
        for result, output in zip(
            [results] if isinstance(results, Tensor) else results, node.outputs, strict=True
        )
    }
    needed, live = set(real), []
    for part in reversed(parts.nodes):
        if not needed.isdisjoint(part.outputs):
            needed.update(part.inputs)
            inputs, outputs = ([real.get(x, x) for x in xs] for xs in (part.inputs, part.outputs))
            live.append(evolve(part, inputs=inputs, outputs=outputs, origin=node.origin))
    return tuple(reversed(live))


class _NodeList(GraphBuilder):
    """Collects nodes that read tensors of another graph, and so make no graph themselves.

    Positions and flags that follow from constants are computed on the spot, so that a part which
    they make idle can be left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def append(self, node: Node) -> tuple[Tensor, ...]:
        if (value := _fold(node)) is not None:
            return (Tensor(node.output.name, node.output.info, value),)
        self.nodes.append(node)
        return node.outputs


def _fold(node: Node) -> Array | None:
    layer, dtype = node.layer, node.output.dtype
    if dtype.is_float or dtype.is_quantized or not all(x.is_constant for x in node.inputs):
        return None
    values = [x.require_value() for x in node.inputs]
    if isinstance(layer, Cast) and node.inputs[0].dtype.is_integer:
        return values[0].astype(dtype.numpy)
    function = _ON_POSITIONS.get(layer)
    return None if function is None else np.asarray(function(*values), dtype.numpy)
