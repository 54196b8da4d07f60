"""Registering a translator for this domain, and what its operators mean for a model's ends."""

from collections.abc import Callable
from typing import Final, TypeAlias

from nnplug.errors import ModelError
from nnplug.readers.onnx import operator
from nnplug.readers.onnx.structure import OnnxGraph
from nnplug_spec import Node, StandIn, Tensor

_DOMAIN: Final = "ai.onnx.ml"

_Compose: TypeAlias = Callable[..., Tensor | tuple[Tensor, ...]]


def translates(name: str) -> Callable[[_Compose], _Compose]:
    """Register a translator, which gives way to a backend that takes the operator whole.

    API 1.0 offered these operators as stand-ins, and a plugin that claims one must still get it.
    """

    def register(compose: _Compose) -> _Compose:
        @operator.translates(name, domain=_DOMAIN)
        def translate(op: operator.Operator, *inputs: Tensor) -> tuple[Tensor, ...]:
            results = compose(op, *inputs)
            results = results if isinstance(results, tuple) else (results,)
            layer = StandIn(
                domain=_DOMAIN,
                name=name,
                version=op.opset,
                attributes=op.attributes,
                outputs=tuple(result.info for result in results),
            )
            whole = Node(op.name, layer, inputs, [Tensor(op.name, info) for info in layer.outputs])
            return op.emit_many(layer, *inputs) if op.builder.is_claimed(whole) else results

        return compose

    return register


@operator.translates("ZipMap", domain=_DOMAIN)
def _zip_map(op: operator.Operator, x: Tensor) -> Tensor:
    """Maps cannot be outputs, so give the tensor that they would be made from."""
    return op.reshape(x, (-1, x.shape[-1]))


def refuse_strings(graph: OnnxGraph) -> None:
    """Refuse labels and categories that are strings. A ZipMap's keys are never computed with."""
    for _, node in graph.walk():
        if node.domain != _DOMAIN or node.type == "ZipMap":
            continue
        for name, attribute in node.attributes.items():
            if name.endswith("_strings") and attribute.value:
                raise ModelError(
                    f'the node "{node.name}" ({node.operator}) has strings as its {name}, and '
                    "tensors cannot hold strings. Number the labels or categories before training, "
                    "as sklearn.preprocessing.LabelEncoder and OrdinalEncoder do, and export again."
                )


def zipped_classes(graph: OnnxGraph, name: str) -> int | None:
    """Return the number of classes, if this value is what a ZipMap gives."""
    for node in reversed(graph.nodes):
        if node.outputs != (name,):
            continue
        if (node.domain, node.type) == (_DOMAIN, "ZipMap"):
            labels = (a.value for a in node.attributes.values() if isinstance(a.value, tuple))
            return max(map(len, labels), default=0)
        if node.type == "Identity" and node.inputs:
            name = node.inputs[0]
    return None
