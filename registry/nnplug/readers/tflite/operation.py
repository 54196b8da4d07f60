"""The object that each handler translates one operator with."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from attrs import define

from nnplug.errors import ModelError
from nnplug.graphs.composer import Composer
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.stand_ins import standard
from nnplug.readers.tflite.records import MAX_RANK, ModelFile, Operator, Subgraph, TensorRecord
from nnplug.readers.tflite.state import Variable
from nnplug.readers.tflite.values import Complex, Value
from nnplug_spec import (
    Array,
    DataType,
    Dequantize,
    ElementwiseBinary,
    Layer,
    Quantize,
    Shape,
    Tensor,
    TensorInfo,
)


class UnreadableError(ModelError):
    """Why an operator cannot be read. The translation adds the operator's name."""


class Context(Protocol):
    """What a handler may use of the translation that runs it."""

    file: ModelFile
    variables: dict[Variable, Tensor]
    """The latest value of each variable."""
    state_inputs: frozenset[Tensor]
    """The values of the states at the start of a run."""
    from_plugins: set[Tensor]
    """What is computed from a plugin's custom operator, and so cannot be known at load."""

    def call(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline a subgraph, and return its outputs."""

    def speculate(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline a branch that will run whether or not it is taken."""

    def reserve(self, nbytes: int, name: str) -> None:
        """Check a computed constant against the limits, before allocating it."""


@define(eq=False)
class Operation(Composer):
    """One operator as it is translated: its operands and options, and a composer for its layers.

    A handler may return floats for a quantized output, or integers of another width: the
    translation converts each result to the type that the file declares.
    """

    builder: FoldingBuilder
    name: str
    translation: Context
    subgraph: Subgraph
    operator: Operator
    values: Sequence[Value | None]
    """The inputs, with None for an optional one that is left out."""
    main_type: type[Layer] | None = None
    """Which layer of a shared composition takes the operator's name."""

    @property
    def kind(self) -> str:
        """The operator's name in the schema, or its custom code."""
        return self.operator.kind

    @property
    def outputs(self) -> list[TensorRecord]:
        """What the file declares for each output."""
        return [self.subgraph.tensors[index] for index in self.operator.outputs]

    def require(self, condition: object, problem: str) -> None:
        """Refuse the operator unless the condition holds."""
        if not condition:
            raise UnreadableError(problem)

    # Operands

    def option(self, name: str, default: Any = 0) -> Any:
        """Return a builtin option. As in TFLite, those of an operator that has none are 0."""
        return self.operator.options.get(name, default)

    def has(self, index: int) -> bool:
        """Whether an optional input is present."""
        return index < len(self.values) and self.values[index] is not None

    def value(self, index: int) -> Value:
        """Return an input of any kind."""
        if index >= len(self.values) or (value := self.values[index]) is None:
            raise UnreadableError(f"it lacks input {index}")
        return value

    def input(self, index: int = 0) -> Tensor:
        """Return an input that is an ordinary tensor."""
        return self.tensor(self.value(index))

    def inputs(self) -> list[Tensor]:
        """Return all the inputs."""
        return [self.input(index) for index in range(len(self.values))]

    def tensor(self, value: Value) -> Tensor:
        """Check that a value is an ordinary tensor."""
        if not isinstance(value, Tensor):
            raise UnreadableError(f"it cannot take a {type(value).__name__.lower()} tensor")
        return value

    def real_part(self) -> Tensor:
        """Return the first input, or its real part if it is complex."""
        return x.real if isinstance(x := self.value(0), Complex) else self.tensor(x)

    def declared(self, index: int) -> TensorRecord:
        """Return what the file says of an input."""
        self.value(index)
        return self.subgraph.tensors[self.operator.inputs[index]]

    def real(self, index: int = 0) -> Tensor:
        """Return an input as floats if it stands for real numbers, else as it is."""
        x, code = self.input(index), self.declared(index).quantization
        if x.dtype.is_integer and code is not None:
            scales, _ = code.broadcast(x.info.rank)
            return self.mul(self.cast(x, DataType.FLOAT32), scales)
        return self.dequantize(x)

    def array(self, index: int) -> Array:
        """Return the value of an input that decides a shape or a parameter."""
        x = self.input(index)
        # A parameter is at most a pair for each axis, or the lengths of a split.
        longest = max(2 * MAX_RANK, len(self.operator.outputs))
        self.require(x.info.size <= longest, f"input {index} is too long for a parameter")
        return self.builder.value(x)

    def integers(self, index: int) -> Shape:
        """Return such an input as a flat tuple."""
        self.require(self.input(index).dtype.is_integer, f"input {index} does not hold integers")
        return tuple(self.array(index).ravel().tolist())

    def scalar(self, index: int) -> Any:
        """Return such an input as one Python number."""
        values = self.array(index)
        self.require(values.size == 1, f"input {index} has {values.size} elements, not 1")
        return values.item()

    def static_shape(self, x: Tensor) -> Shape:
        """Return a shape that the translation needs in full."""
        self.require(not x.info.is_dynamic, f'the shape of "{x.name}" depends on data')
        return x.shape

    # Layers

    def add_layer(self, layer: Layer, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # Users pin layers by these names, so they must not change.
        role = (
            layer.operation.name if isinstance(layer, ElementwiseBinary) else type(layer).__name__
        )
        name = self.name if type(layer) is self.main_type else f"{self.name}/{role.lower()}"
        return self._traced(inputs, self.builder.add_many(layer, *inputs, name=name))

    def main(self, layer: Layer, *inputs: Tensor, role: str | None = None) -> Tensor:
        """Add the layer that does the operator's work. It is named `name`, or `name/role`."""
        return self.main_many(layer, *inputs, role=role)[0]

    def main_many(
        self, layer: Layer, *inputs: Tensor, role: str | None = None
    ) -> tuple[Tensor, ...]:
        """The same, for several outputs. A layer that requantizes takes the file's scales."""
        quantized = inputs and inputs[layer.data_input].dtype.is_quantized
        adopts = quantized and layer.requantizes and not isinstance(layer, Dequantize)
        codes = [record.code for record in self.outputs] if adopts and not role else []
        name = f"{self.name}/{role}" if role else self.name
        outputs = self.builder.add_many(layer, *inputs, name=name, quantizations=codes)
        self.tracker.record(layer, inputs, outputs)
        return self._traced(inputs, outputs)

    def _traced(self, inputs: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not self.translation.from_plugins.isdisjoint(inputs):
            self.translation.from_plugins.update(outputs)
        return outputs

    def onnx(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[TensorInfo], **attributes: Any
    ) -> tuple[Tensor, ...]:
        """Add a standard ONNX operator as a `StandIn`, for what no layers can express."""
        layer = standard(name, [x.info for x in inputs], outputs, attributes)
        return self.main_many(layer, *inputs)

    def full(self, shape: Iterable[int], x: Tensor, real: float = 0) -> Tensor:
        """Make a constant of any shape, in the type and quantization of `x`."""
        return self.broadcast_to(self.like(x, real), shape)

    def positions(
        self, length: int, axis: int = 0, rank: int = 1, dtype: DataType = DataType.SIGNED32
    ) -> Tensor:
        # TFLite's indices are 32-bit, so a model should not need a backend with 64-bit ones.
        self.translation.reserve(dtype.numpy.itemsize * max(length, 0), self.name)
        return super().positions(length, axis, rank, dtype)

    def stored(self, x: Tensor) -> Tensor:
        """Return a quantized tensor's elements as plain integers, and any other as it is."""
        return self.cast(x, DataType.from_numpy(x.dtype.numpy))

    def dequantize(self, x: Tensor) -> Tensor:
        """Return a quantized tensor as floats, and any other as it is."""
        return self.emit(Dequantize(), x) if x.dtype.is_quantized else x

    def as_declared(self, value: Value, record: TensorRecord) -> Value:
        """Convert a result to the type and quantization that the file gives it."""
        if not isinstance(value, Tensor):
            return value
        self.require(value.info.rank <= MAX_RANK, f"its result has {value.info.rank} axes")
        dtype, code = record.dtype, record.code
        if value.dtype.is_float and code is not None:
            return self.emit(Quantize(dtype, code), value)
        if dtype.is_float:
            value = self.dequantize(value)
        self.require(
            value.dtype.is_float == dtype.is_float,
            f'it gives {value.dtype.name}, but the file says "{record.name}" is {record.type}',
        )
        # Kernels that only move elements copy bytes, whatever the scales on either side.
        return self.cast(value, dtype, code)
