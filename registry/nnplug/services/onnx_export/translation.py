"""A whole subgraph, layer by layer, and the layers that stand for other operators."""

from collections.abc import Sequence

import onnx

from nnplug.graphs.precision import NARROW_FLOATS
from nnplug.passes.splitting import SPLITTABLE, rounds_between_parts, split

# Importing a family of layers registers its forms.
from nnplug.services.onnx_export import axes, elementwise, weighted  # noqa: F401
from nnplug.services.onnx_export.dispatch import to_onnx, to_onnx_in_float32, write
from nnplug.services.onnx_export.writer import (
    OPSET,
    ExportError,
    Operand,
    Value,
    Writer,
    attribute_type,
)
from nnplug_spec import Fused, Layer, Node, StandIn, SubgraphView


def translate(subgraph: SubgraphView) -> Writer:
    """Return the subgraph as ONNX operators, or raise `ExportError`. No weight is copied yet."""
    op = Writer(subgraph)
    for node in subgraph.nodes:
        op.layer_name = node.name
        try:
            if node.is_dynamic:
                raise ExportError("its shapes depend on data")
            write(node, op)
        except ExportError as error:
            raise ExportError(f"{node} cannot be written as ONNX: {error}") from None
    op.finish()
    return op


@to_onnx.register
def _fused(layer: Fused, node: Node, op: Writer) -> Sequence[Value]:
    op.define_all(layer.subgraph.inputs, [op.stored(tensor) for tensor in node.inputs])
    for part in layer.subgraph.nodes:
        write(part, op)
    return [op.stored(tensor) for tensor in layer.subgraph.outputs]


def _in_parts(layer: Layer, node: Node, op: Writer) -> Value | Sequence[Value]:
    """Write a layer for which opset 21 has no operator as the layers that define it."""
    if rounds_between_parts(node) and node.output.dtype in NARROW_FLOATS:
        return to_onnx_in_float32(node, op)
    if (parts := split(node, op.producers.get)) is None:
        raise ExportError("it has an empty input")
    for part in parts:
        write(part, op)
    return op.stored(node.output)


for _kind in SPLITTABLE:
    to_onnx.register(_kind, _in_parts)


@to_onnx.register
def _stand_in(layer: StandIn, node: Node, op: Writer) -> Sequence[Value]:
    if layer.domain != "ai.onnx":
        raise ExportError(f"it belongs to the domain {layer.domain}")
    try:
        meant, written = (onnx.defs.get_schema(layer.name, v) for v in (layer.version, OPSET))
    except onnx.defs.SchemaError:
        raise ExportError(f"opsets {layer.version} and {OPSET} do not both have it") from None
    if written.deprecated or _meaning(meant) != _meaning(written):
        raise ExportError(f"its definition differs between opsets {layer.version} and {OPSET}")
    for name in layer.attributes:
        if attribute_type(layer.name, name) in (None, onnx.AttributeProto.GRAPH):
            raise ExportError(f'its attribute "{name}" cannot be written')
    operands: list[Operand] = [op.stored(tensor) for tensor in node.inputs]
    for position in sorted(layer.omitted):
        operands.insert(position, None)
    return op.many(layer.name, operands, [t.dtype.numpy for t in node.outputs], layer.attributes)


def _meaning(schema: onnx.defs.OpSchema) -> object:
    """A definition without its types, since most new versions only add types."""
    ports = [port.name for port in (*schema.inputs, *schema.outputs)]
    attributes = {n: (a.description, a.default_value) for n, a in schema.attributes.items()}
    return schema.doc or schema.since_version, ports, attributes
