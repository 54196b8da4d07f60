"""What a graph needs when a session carries some of its outputs over to its inputs."""

from collections.abc import Collection

from attrs import frozen

from nnplug_spec import BlockQuantizedGather, Gather, Graph, Tensor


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
    for node in graph.nodes:
        if node.layer == Gather(0) or isinstance(node.layer, BlockQuantizedGather):
            table, indices = node.inputs[0], node.inputs[-1]
            holds_rows = table.dtype.is_float or table.info.rank > 1
            if table.is_constant and holds_rows and not indices.is_constant:
                found = Table(node.origin, table.shape[0])
                shortest[indices] = min(shortest.get(indices, found), found, key=lambda t: t.rows)
    names = {f"nnplug/indices#{index}": tensor for index, tensor in enumerate(shortest)}
    tables = {name: shortest[tensor] for name, tensor in names.items()}
    return Graph(graph.nodes, graph.inputs, {**graph.outputs, **names}), tables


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
