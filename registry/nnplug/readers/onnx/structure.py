"""A model's graphs and functions as plain objects.

Nothing here refers to a protobuf message, since the smallest part of one keeps all the file's
weights alive.
"""

import functools
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import onnx
from attrs import frozen
from onnx import AttributeProto, helper

from nnplug.errors import ModelError
from nnplug.graphs.file_arrays import FileArray
from nnplug.graphs.stand_ins import STANDARD
from nnplug.readers.onnx.tensors import Place, TensorReader
from nnplug_spec import Array

_FREE_SYMBOLS: Final = ("", "None", "-1")
"""What exporters call lengths that they know nothing about, so that equal names mean nothing."""


@frozen
class StatedType:
    """What the file says of a value: its `kind`, such as "tensor", element type and shape."""

    kind: str
    element_type: int
    shape: tuple[int | str, ...] | None


@frozen(eq=False)
class Attribute:
    """An attribute's value and ONNX type, or the function's attribute that it `refers` to."""

    type: int
    value: Any
    refers: str = ""


@frozen(eq=False)
class OnnxNode:
    """One use of an operator. An input or output that is left out has an empty name."""

    name: str
    domain: str
    type: str
    overload: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]

    @property
    def subgraphs(self) -> list["OnnxGraph"]:
        """The graphs among the attributes."""
        return [a.value for a in self.attributes.values() if isinstance(a.value, OnnxGraph)]

    @property
    def reads(self) -> list[str]:
        """The names of the inputs, and of whatever the subgraphs take from outside."""
        captured = [name for graph in self.subgraphs for name in graph.captured]
        return [name for name in (*self.inputs, *captured) if name]

    @property
    def operator(self) -> str:
        """The operator's name, with its domain unless that is the standard one."""
        return self.type if self.domain == STANDARD else f"{self.domain}.{self.type}"


@frozen(eq=False, slots=False)
class OnnxGraph:
    """Nodes in an order in which they can run. `inputs` leaves out those with an initializer."""

    nodes: tuple[OnnxNode, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array | FileArray]
    types: Mapping[str, StatedType]
    source: bytes = b""
    """The serialised graph, where ONNX needs it to build a function's body."""

    @functools.cached_property
    def captured(self) -> frozenset[str]:
        """The names that it reads from the graphs around it."""
        read = {*self.outputs, *(name for node in self.nodes for name in node.reads)}
        written = (name for node in self.nodes for name in node.outputs)
        return frozenset(read.difference(self.inputs, self.constants, written))

    def walk(self) -> Iterator[tuple["OnnxGraph", OnnxNode]]:
        """Give every node, those of subgraphs too, with the graph that it is in."""
        for node in self.nodes:
            yield self, node
            for graph in node.subgraphs:
                yield from graph.walk()


@frozen(eq=False)
class OnnxFunction:
    """An operator that is defined by other operators."""

    body: OnnxGraph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute]


def domain_name(domain: str | bytes) -> str:
    """Return a domain's canonical name."""
    return text(domain) or STANDARD


def text(value: str | bytes) -> str:
    """Return a name as text. Protobuf gives bytes for one that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def parse_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Return the version of each imported domain."""
    return {domain_name(entry.domain): entry.version for entry in imports}


def parse_function(proto: onnx.FunctionProto, tensors: TensorReader) -> OnnxFunction:
    """Copy a function out of its message."""
    body = OnnxGraph(
        _nodes(proto.node, tensors),
        tuple(map(text, proto.input)),
        tuple(map(text, proto.output)),
        {},
        _types(proto.value_info),
    )
    defaults = {text(a.name): parse_attribute(a, tensors) for a in proto.attribute_proto}
    return OnnxFunction(body, parse_opsets(proto.opset_import), defaults)


def parse_graph(
    proto: onnx.GraphProto,
    tensors: TensorReader,
    keep_source: bool = False,
    places: Sequence[Place | None] = (),
) -> OnnxGraph:
    """Copy a graph out of its message. Protobuf has already bounded how deep those nest."""
    located = itertools.zip_longest(proto.initializer, places)
    constants = {text(tensor.name): tensors.initializer(tensor, place) for tensor, place in located}
    constants |= {text(t.values.name): tensors.sparse(t) for t in proto.sparse_initializer}
    return OnnxGraph(
        _nodes(proto.node, tensors),
        tuple(name for value in proto.input if (name := text(value.name)) not in constants),
        tuple(text(value.name) for value in proto.output),
        constants,
        _types([*proto.value_info, *proto.output, *proto.input]),
        proto.SerializeToString() if keep_source else b"",
    )


def parse_attribute(
    proto: AttributeProto, tensors: TensorReader, keep_source: bool = False
) -> Attribute:
    """Copy an attribute out of its message. Kinds that no operator here reads have no value."""
    value: Any = None
    match None if proto.ref_attr_name else proto.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            value = helper.get_attribute_value(proto)
        case AttributeProto.INTS | AttributeProto.FLOATS:
            value = tuple(helper.get_attribute_value(proto))
        case AttributeProto.STRING:
            value = _string(proto.s)
        case AttributeProto.STRINGS:
            value = tuple(map(_string, proto.strings))
        case AttributeProto.TENSOR:
            value = tensors.dense(proto.t)
        case AttributeProto.TENSORS:
            value = tuple(map(tensors.dense, proto.tensors))
        case AttributeProto.SPARSE_TENSOR:
            value = tensors.sparse(proto.sparse_tensor)
        case AttributeProto.GRAPH:
            value = parse_graph(proto.g, tensors, keep_source)
    return Attribute(proto.type, value, text(proto.ref_attr_name))


def _string(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def _nodes(protos: Iterable[onnx.NodeProto], tensors: TensorReader) -> tuple[OnnxNode, ...]:
    nodes = []
    for proto in protos:
        outputs = tuple(map(text, proto.output))
        keep_source = proto.op_type not in ("If", "Loop", "Scan")
        nodes.append(
            OnnxNode(
                text(proto.name) or next(filter(None, outputs), text(proto.op_type)),
                domain_name(proto.domain),
                text(proto.op_type),
                text(proto.overload),
                tuple(map(text, proto.input)),
                outputs,
                {
                    text(attribute.name): parse_attribute(attribute, tensors, keep_source)
                    for attribute in proto.attribute
                },
            )
        )
    return _in_running_order(nodes)


def _in_running_order(nodes: Sequence[OnnxNode]) -> tuple[OnnxNode, ...]:
    """ONNX asks for sorted nodes, but tools that edit graphs often append theirs at the end."""
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in writers:
                raise ModelError(f'the model writes "{name}" twice')
            writers[name] = index
    needs = {
        index: sorted(writers[name] for name in node.reads if name in writers)
        for index, node in enumerate(nodes)
    }
    if all(writer < index for index, needed in needs.items() for writer in needed):
        return tuple(nodes)
    try:
        return tuple(nodes[index] for index in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].name
        raise ModelError(f'the model has a cycle through the node "{name}"') from None


def _types(values: Iterable[onnx.ValueInfoProto]) -> dict[str, StatedType]:
    types = {}
    for value in values:
        if kind := value.type.WhichOneof("value"):
            tensor = value.type.tensor_type
            shape = tuple(map(_length, tensor.shape.dim)) if tensor.HasField("shape") else None
            types[text(value.name)] = StatedType(
                kind.removesuffix("_type").replace("_", " "), tensor.elem_type, shape
            )
    return types


def _length(dimension: onnx.TensorShapeProto.Dimension) -> int | str:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return "?" if dimension.dim_param in _FREE_SYMBOLS else text(dimension.dim_param)
