"""Builds an ONNX graph. Weights stay views of the originals until it is serialised."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import onnx
from attrs import frozen
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from nnplug.graphs.precision import NARROW_FLOATS
from nnplug_spec import Array, Error, Quantization, Shape, SubgraphView, Tensor

OPSET: Final = 21
"""The first with 16-bit quantization. A later one would shut out older compilers for no gain."""

_IR_VERSION: Final = 10
_MAX_WEIGHT_BYTES: Final = (2 << 30) - (16 << 20)

_NARROW_NAMES: Final = {dtype.value for dtype in NARROW_FLOATS}
_EXACT_OPERATORS: Final = {
    *("Clip", "Concat", "Gather", "Max", "Min", "Pad", "Reshape", "Slice", "Transpose", "Where")
}
"""The operators that commute with rounding, among those that the export writes."""


class ExportError(Error):
    """A layer has no form in ONNX."""


@frozen(eq=False)
class Value:
    """A tensor of the ONNX graph. A constant has its `array`."""

    dtype: np.dtype[Any]
    array: Array | None = None


Operand: TypeAlias = Value | Array | float | None
"""An array is a constant, a number is one of the first operand's type, and None is left out."""


@frozen
class _Operator:
    kind: str
    name: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: Mapping[str, Any]


def int64(values: object) -> Array:
    """Return shapes, axes or indices as ONNX takes them."""
    return np.asarray(values, np.int64)


def element_type(dtype: DTypeLike) -> int:
    """Return ONNX's number for a type."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Writer:
    """Collects operators, checking each one's types against ONNX's definition of it."""

    def __init__(self, subgraph: SubgraphView) -> None:
        self.layer_name = ""
        self.producers = {tensor: node for node in subgraph.nodes for tensor in node.outputs}
        self._subgraph = subgraph
        self._operators: list[_Operator] = []
        self._values = {tensor: Value(tensor.dtype.numpy) for tensor in subgraph.inputs}

    def __call__(
        self, kind: str, /, *operands: Operand, gives: DTypeLike | None = None, **attributes: Any
    ) -> Value:
        """Add an operator with one output, of its first operand's type unless `gives` says."""
        if gives is None:
            gives = next(x.dtype for x in operands if isinstance(x, Value | np.ndarray))
        return self.many(kind, operands, [gives], attributes)[0]

    def many(
        self,
        kind: str,
        operands: Sequence[Operand],
        gives: Sequence[DTypeLike],
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        """Add an operator with an output of each of these types."""
        inputs: list[Value | None] = []
        for position, operand in enumerate(operands):
            if isinstance(operand, int | float):
                assert inputs[0] is not None
                with np.errstate(over="ignore"):
                    operand = np.asarray(operand).astype(inputs[0].dtype)
            value = Value(operand.dtype, operand) if isinstance(operand, np.ndarray) else operand
            if value is not None and not _takes(kind, position, value.dtype):
                raise ExportError(f"ONNX's {kind} does not take {value.dtype}")
            inputs.append(value)
        outputs = [Value(np.dtype(dtype)) for dtype in gives]
        name = f"{self.layer_name}/{kind}_{len(self._operators)}"
        self._operators.append(_Operator(kind, name, inputs, outputs, attributes))
        return outputs

    def mark(self) -> int:
        """Return the position of the next operator."""
        return len(self._operators)

    def count_narrow_roundings(self, start: int) -> int:
        """Count the operators from `start` on that round to float16 or bfloat16."""
        return sum(
            operator.kind not in _EXACT_OPERATORS
            and operator.outputs[0].dtype.name in _NARROW_NAMES
            for operator in self._operators[start:]
        )

    def truncate(self, start: int) -> None:
        """Drop the operators from `start` on."""
        del self._operators[start:]

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        """Convert, unless the type is right already."""
        if value.dtype == dtype:
            return value
        return self("Cast", value, gives=dtype, to=element_type(dtype))

    def transpose(self, value: Value, permutation: Shape) -> Value:
        """Reorder the axes, on the spot if the value is a constant."""
        if value.array is not None:
            return Value(value.dtype, value.array.transpose(permutation))
        return self("Transpose", value, perm=permutation) if permutation else value

    def reshape(self, value: Value, shape: Shape) -> Value:
        """Change the shape, on the spot if the value is a constant."""
        if value.array is not None:
            return Value(value.dtype, value.array.reshape(shape))
        return self("Reshape", value, int64(shape), allowzero=0 in shape)

    def stored(self, tensor: Tensor) -> Value:
        """The tensor's elements as they are stored."""
        if tensor.value is not None and tensor not in self._values:
            self._values[tensor] = Value(tensor.dtype.numpy, tensor.value)
        return self._values[tensor]

    def real(self, tensor: Tensor, permutation: Shape | None = None) -> Value:
        """The numbers that the tensor stands for, with its axes in this order."""
        value, quantization = self.stored(tensor), tensor.info.quantization
        if permutation is not None:
            value = self.transpose(value, permutation)
            if quantization is not None and quantization.axis is not None:
                quantization = Quantization(
                    quantization.scales,
                    quantization.zero_points,
                    permutation.index(quantization.axis),
                )
        return value if quantization is None else self.dequantize(value, quantization)

    def dequantize(self, value: Value, quantization: Quantization) -> Value:
        """Turn stored integers into float32."""
        operands, axis = _quantization_operands(quantization, value.dtype)
        # Engines rewrite a QDQ group's constants in place, so no two groups share one.
        value = value if value.array is None else Value(value.dtype, value.array)
        return self("DequantizeLinear", value, *operands, gives=np.float32, **axis)

    def define(self, tensor: Tensor, value: Value) -> None:
        """Say what a layer's output holds. Real numbers are quantized if the tensor is."""
        dtype, quantization = tensor.dtype.numpy, tensor.info.quantization
        if quantization is not None and value.dtype != dtype:
            operands, axis = _quantization_operands(quantization, dtype)
            real = self.cast(value, np.float32)
            value = self("QuantizeLinear", real, *operands, gives=dtype, **axis)
        self._values[tensor] = self.cast(value, dtype)

    def define_all(self, tensors: Sequence[Tensor], values: Value | Sequence[Value]) -> None:
        """Say what each of a layer's outputs holds."""
        for pair in zip(tensors, [values] if isinstance(values, Value) else values, strict=True):
            self.define(*pair)

    def finish(self) -> None:
        """Give each output an operator of its own to write it, and check the size."""
        seen = set(map(self.stored, self._subgraph.inputs))
        for tensor in self._subgraph.outputs:
            value = self.stored(tensor)
            if value in seen or value.array is not None:
                self._values[tensor] = self("Identity", value)
            seen.add(value)
        if sum(array.nbytes for array in self._constants().values()) > _MAX_WEIGHT_BYTES:
            raise ExportError("the weights exceed the 2 GiB that one ONNX message can hold")

    def serialize(self) -> bytes:
        """Return the model. Equal subgraphs give equal bytes, apart from the operators' names."""
        opsets = [helper.make_opsetid("", OPSET)]
        model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="nnplug", opset_import=opsets)
        graph = model.graph
        graph.name = "subgraph"
        names: dict[Value | None, str] = {None: ""}
        for role, tensors, ports in [
            ("input", self._subgraph.inputs, graph.input),
            ("output", self._subgraph.outputs, graph.output),
        ]:
            for index, tensor in enumerate(tensors):
                names[self.stored(tensor)] = name = f"{role}_{index}"
                kind = element_type(tensor.dtype.numpy)
                ports.append(helper.make_tensor_value_info(name, kind, tensor.shape))
        for value, array in self._constants().items():
            names[value] = f"constant_{len(names)}"
            graph.initializer.append(numpy_helper.from_array(array, names[value]))
        for operator in self._operators:
            inputs = [names[value] for value in operator.inputs]
            outputs = [
                names.setdefault(value, f"tensor_{len(names)}") for value in operator.outputs
            ]
            name = operator.name.encode(errors="replace").decode()
            node = helper.make_node(operator.kind, inputs, outputs, name)
            for key, value in sorted(operator.attributes.items()):
                node.attribute.append(_attribute(operator.kind, key, value))
            graph.node.append(node)
        return bytes(model.SerializeToString())

    def _constants(self) -> dict[Value, Array]:
        read = (value for operator in self._operators for value in operator.inputs)
        return {value: value.array for value in read if value and value.array is not None}


def _quantization_operands(
    quantization: Quantization, dtype: DTypeLike
) -> tuple[list[Array], dict[str, Any]]:
    shape = (len(quantization.scales),) if quantization.per_channel else ()
    scales = np.asarray(quantization.scales, np.float32).reshape(shape)
    zero_points = np.resize(np.asarray(quantization.zero_points, dtype), scales.size).reshape(shape)
    return [scales, zero_points], {"axis": quantization.axis} if quantization.per_channel else {}


@functools.cache
def _takes(kind: str, position: int, dtype: np.dtype[Any]) -> bool:
    formal = onnx.defs.get_schema(kind, OPSET).inputs
    name = onnx.TensorProto.DataType.Name(element_type(dtype)).lower()
    return bool(formal) and f"tensor({name})" in formal[min(position, len(formal) - 1)].types


def attribute_type(kind: str, key: str) -> Any:
    """Return the `AttributeProto` type of an operator's attribute, or None if there is none."""
    attribute: Any = onnx.defs.get_schema(kind, OPSET).attributes.get(key)
    return None if attribute is None else int(attribute.type)


def _attribute(kind: str, key: str, value: Any) -> onnx.AttributeProto:
    """Give an attribute the type that the operator's definition asks for."""
    types = onnx.AttributeProto
    wanted = attribute_type(kind, key)
    if wanted == types.TENSOR:
        value = numpy_helper.from_array(np.asarray(value))
    elif wanted in (types.FLOAT, types.FLOATS):
        value = np.asarray(value, float).tolist()
    elif wanted in (types.INT, types.INTS):
        value = int64(value).tolist()
    return helper.make_attribute(key, value, attr_type=wanted)
