"""What a graph needs when a session carries some of its outputs over to its inputs."""

from collections.abc import Collection, Iterator
from typing import Final

from attrs import frozen

from nnplug_spec import (
    BinaryOperation,
    BlockQuantizedGather,
    ElementwiseBinary,
    Gather,
    Graph,
    Tensor,
)

_REMAINDER: Final = ElementwiseBinary(BinaryOperation.FLOOR_MOD)


@frozen
class Table:
    """A constant that a layer looks rows up in, such as the embeddings of positions."""

    layer: str
    rows: int


def with_indices_as_outputs(graph: Graph) -> tuple[Graph, dict[str, Table]]:
    """Add an output for the indices into each table, so that the host can see one run out.

    `Gather` clamps, so a decoder past its context would go on at its last position.
    """
    shortest: dict[Tensor, Table] = {}
    for indices, found in _lookups(graph):
        if not indices.is_constant:
            shortest[indices] = min(shortest.get(indices, found), found, key=lambda t: t.rows)
    names = {f"nnplug/indices#{index}": tensor for index, tensor in enumerate(shortest)}
    tables = {name: shortest[tensor] for name, tensor in names.items()}
    return Graph(graph.nodes, graph.inputs, {**graph.outputs, **names}), tables


def _lookups(graph: Graph) -> Iterator[tuple[Tensor, Table]]:
    gathering = {node.origin for node in graph.nodes if isinstance(node.layer, Gather)}
    for node in graph.nodes:
        if node.layer == Gather(0) or isinstance(node.layer, BlockQuantizedGather):
            table = node.inputs[0]
            if table.is_constant and (table.dtype.is_float or table.info.rank > 1):
                yield node.inputs[-1], Table(node.origin, table.shape[0])
        elif node.layer == _REMAINDER and node.origin in gathering:
            # This is how GatherElements counts from the end, and it would wrap around as well.
            indices, rows = node.inputs
            if rows.value is not None and rows.value.size == 1:
                yield indices, Table(node.origin, int(rows.value.item()))


def resident_inputs(graph: Graph, carry: Collection[tuple[str, str]]) -> dict[str, str | None]:
    """Return the inputs that can stay in a backend's memory, each with the output that updates it.

    That is None for one that the run leaves as it is. Exporters give an empty output for an
    encoder's keys, which never change.
    """
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    resident: dict[str, str | None] = {}
    for output, name in carry:
        before, after = inputs[name], graph.outputs[output]
        if 0 in after.shape:
            resident[name] = None
        elif after.info == before.info and after is not before:
            resident[name] = output
    return resident
