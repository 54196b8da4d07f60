"""The function with which each family of layers registers its ONNX form."""

from collections.abc import Sequence
from functools import singledispatch

from nnplug.passes.widen import widened
from nnplug.services.onnx_export.writer import ExportError, Value, Writer
from nnplug_spec import Fused, Layer, Node


@singledispatch
def to_onnx(layer: Layer, node: Node, op: Writer) -> Value | Sequence[Value]:
    """Add a node's operators, and return its outputs.

    They work on real numbers, between `op.real` and the quantizing that follows. That is the QDQ
    form, from which engines recover integer kernels.
    """
    raise ExportError(f"{node.type} has no ONNX form")


def write(node: Node, op: Writer) -> None:
    """Add a node's operators, in float32 if several of them would round to a narrow float."""
    start = op.mark()
    values = to_onnx(node.layer, node, op)
    # A fusion's layers are operators in their own right, and each has been through here.
    if not isinstance(node.layer, Fused) and op.count_narrow_roundings(start) > 1:
        op.truncate(start)
        values = to_onnx_in_float32(node, op)
    op.define_all(node.outputs, values)


def to_onnx_in_float32(node: Node, op: Writer) -> Value | Sequence[Value]:
    """Add the operators of a node's widened form, and return its float32 outputs."""
    wide = widened(node) or node
    for narrow, tensor in zip(node.inputs, wide.inputs, strict=True):
        if not tensor.is_constant:
            op.define(tensor, op.stored(narrow))
    return to_onnx(wide.layer, wide, op)
