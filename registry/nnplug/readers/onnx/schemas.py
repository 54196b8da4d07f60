"""What ONNX itself says of its operators: their signatures, defaults and function bodies."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from attrs import frozen
from onnx import defs, helper, numpy_helper

from nnplug.graphs.stand_ins import STANDARD
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.structure import (
    Attribute,
    OnnxFunction,
    OnnxGraph,
    OnnxNode,
    parse_attribute,
    parse_function,
)
from nnplug.readers.onnx.tensors import ELEMENT_TYPES, TensorReader
from nnplug_spec import DYNAMIC, TensorInfo


@frozen(eq=False)
class Schema:
    """One version of a standard operator."""

    definition: Any
    """ONNX's `OpSchema`, whose type stubs lack the methods for function bodies."""

    version: int
    defaults: Mapping[str, Attribute]
    attribute_types: Mapping[str, int]
    required_attributes: frozenset[str]
    required_inputs: tuple[int, ...]

    @property
    def has_body(self) -> bool:
        """Whether ONNX defines the operator by other operators."""
        return bool(self.definition.all_function_opset_versions)

    def check(self, node: OnnxNode, attributes: Mapping[str, Attribute]) -> None:
        """Refuse a node that does not have the operator's signature."""
        definition, inputs = self.definition, node.inputs
        require(
            definition.min_input <= len(inputs) <= definition.max_input,
            f"it cannot have {len(inputs)} inputs",
        )
        require(
            definition.min_output <= len(node.outputs) <= definition.max_output,
            f"it cannot have {len(node.outputs)} outputs",
        )
        for index in self.required_inputs:
            require(inputs[index], f"it lacks its input number {index}")
        for name in self.required_attributes:
            require(name in attributes, f'it lacks the attribute "{name}"')
        for name, attribute in attributes.items():
            require(
                self.attribute_types.get(name, attribute.type) == attribute.type,
                f'its attribute "{name}" has the wrong type',
            )

    def body(
        self,
        opset: int,
        node: OnnxNode,
        attributes: Mapping[str, Attribute],
        inputs: Sequence[TensorInfo | None],
    ) -> OnnxFunction:
        """Return the operator's definition, which may depend on the node and its inputs."""
        definition = self.definition
        # A body is written for an opset, which may be later than the model's. The operator that
        # it defines is the same.
        versions = definition.all_function_opset_versions
        version = max((v for v in versions if v <= opset), default=min(versions))
        if version in definition.function_opset_versions:
            return _parse_body(definition.get_function_with_opset_version(version))
        # Inside a function, an input is also left out if the caller left it out.
        names = [name if info else "" for name, info in zip(node.inputs, inputs, strict=True)]
        proto = helper.make_node(node.type, names, node.outputs, domain=definition.domain)
        proto.attribute.extend(
            _attribute_proto(name, attribute)
            for name, attribute in attributes.items()
            if name in self.attribute_types
        )
        try:
            body = definition.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), [_type_proto(info) for info in inputs]
            )
        except Exception as error:  # ONNX's C++ raises types that share no other base.
            raise ValueError(error) from error
        require(body, "ONNX has no definition of it for these inputs and attributes")
        return _parse_body(body)


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> Schema | None:
    """Return the version of the operator that holds at this opset, if ONNX defines one."""
    domain = "" if domain == STANDARD else domain
    if not (0 < opset < 2**31 and defs.has(name, opset, domain)):
        return None
    definition: Any = defs.get_schema(name, opset, domain)
    attributes = definition.attributes
    return Schema(
        definition,
        definition.since_version,
        {
            key: parse_attribute(attribute.default_value, TensorReader())
            for key, attribute in attributes.items()
            if attribute.default_value.type
        },
        {key: int(attribute.type) for key, attribute in attributes.items()},
        frozenset(key for key, attribute in attributes.items() if attribute.required),
        tuple(
            index
            for index, parameter in enumerate(definition.inputs)
            if parameter.option == defs.OpSchema.FormalParameterOption.Single
        ),
    )


@functools.lru_cache(maxsize=64)
def _parse_body(serialized: bytes) -> OnnxFunction:
    return parse_function(onnx.FunctionProto.FromString(serialized), TensorReader())


def _attribute_proto(name: str, attribute: Attribute) -> onnx.AttributeProto:
    value = attribute.value
    if isinstance(value, OnnxGraph):
        value = onnx.GraphProto.FromString(value.source)
    elif attribute.type == onnx.AttributeProto.TENSOR:
        value = numpy_helper.from_array(value)
    return helper.make_attribute(
        name, value, attr_type=onnx.AttributeProto.AttributeType.ValueType(attribute.type)
    )


def _type_proto(info: TensorInfo | None) -> bytes:
    if info is None:
        return b""
    shape = [None if length == DYNAMIC else length for length in info.shape]
    return bytes(
        helper.make_tensor_type_proto(ELEMENT_TYPES[info.dtype], shape).SerializeToString()
    )
