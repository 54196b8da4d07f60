"""One operator being translated: its operands, and the means of adding its layers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from nnplug.errors import ModelError
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.stand_ins import standard
from nnplug.readers.tflite.records import MAX_RANK, ModelFile, Operator, Subgraph, TensorRecord
from nnplug.readers.tflite.state import Variable
from nnplug.readers.tflite.values import Complex, Value
from nnplug_spec import (
    DYNAMIC,
    Array,
    BinaryOperation,
    BroadcastTo,
    Cast,
    Comparison,
    ComparisonOperation,
    DataType,
    Dequantize,
    ElementwiseBinary,
    Layer,
    Quantization,
    Quantize,
    Reshape,
    Shape,
    StridedSlice,
    Tensor,
    TensorInfo,
    Transpose,
)


class UnreadableError(ModelError):
    """What is wrong with the operator in hand. The translation adds which one that is."""


class Context(Protocol):
    """What a handler may use of the translation that runs it."""

    file: ModelFile
    builder: FoldingBuilder
    variables: dict[Variable, Tensor]
    """The latest value of each variable."""

    def call(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline a subgraph, and return its outputs."""

    def speculate(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """Inline a branch that will run whether or not it is taken."""

    def reserve(self, nbytes: int, name: str) -> None:
        """Check a computed constant against the limits, before allocating it."""


class Operation:
    """What a handler works with.

    A handler may return floats for a quantized output, or integers of another width: the
    translation brings each result to the type that the file declares.
    """

    def __init__(
        self,
        translation: Context,
        subgraph: Subgraph,
        operator: Operator,
        values: Sequence[Value | None],
    ) -> None:
        self.translation = translation
        self.operator = operator
        self.name = operator.name
        self.kind = operator.kind
        self.values = values
        self.outputs = [subgraph.tensors[index] for index in operator.outputs]
        self._subgraph = subgraph
        self._builder = translation.builder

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

    def declared(self, index: int) -> TensorRecord:
        """Return what the file says of an input."""
        self.value(index)
        return self._subgraph.tensors[self.operator.inputs[index]]

    def real(self, index: int = 0) -> Tensor:
        """Return an input as floats if it stands for real numbers, else as it is."""
        x, code = self.input(index), self.declared(index).quantization
        if x.dtype.is_integer and code is not None:
            scales, _ = code.broadcast(x.info.rank)
            return self.binary(BinaryOperation.MUL, self.cast(x, DataType.FLOAT32), scales)
        return self.dequantize(x)

    def array(self, index: int) -> Array:
        """Return the value of an input that decides a shape or a parameter."""
        x = self.input(index)
        longest = max(2 * MAX_RANK, len(self.outputs))  # A pair for each axis, or split lengths.
        self.require(x.info.size <= longest, f"input {index} is too long for a parameter")
        return self._builder.value(x)

    def integers(self, index: int) -> Shape:
        """Return such an input as a flat tuple."""
        self.require(self.input(index).dtype.is_integer, f"input {index} does not hold integers")
        return tuple(self.array(index).ravel().tolist())

    def scalar(self, index: int) -> Any:
        """Return such an input as one Python number."""
        values = self.array(index)
        self.require(values.size == 1, f"input {index} has {values.size} elements, not 1")
        return values.item()

    def axis(self, axis: int, rank: int) -> int:
        """Count an axis from the front."""
        self.require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
        return axis % rank

    def static_shape(self, x: Tensor) -> Shape:
        """Return a shape that the translation needs in full."""
        self.require(not x.info.is_dynamic, f'the shape of "{x.name}" depends on data')
        return x.shape

    def parts(self) -> list["Operation"]:
        """Return this operation on the real parts of its inputs, and on the imaginary parts."""
        return [
            Operation(
                self.translation,
                self._subgraph,
                self.operator,
                [getattr(v, part) if isinstance(v, Complex) else v for v in self.values],
            )
            for part in ("real", "imaginary")
        ]

    # Layers

    def main(self, layer: Layer, *inputs: Tensor | Array) -> Tensor:
        """Add the layer that does the operator's work. It takes the operator's name."""
        return self.main_many(layer, *inputs)[0]

    def main_many(self, layer: Layer, *inputs: Tensor | Array) -> tuple[Tensor, ...]:
        """The same, for several outputs. A layer that requantizes gives the declared codes."""
        data = inputs[layer.data_input] if inputs else None
        quantized = isinstance(data, Tensor) and data.dtype.is_quantized
        adopts = quantized and layer.requantizes and not isinstance(layer, Dequantize)
        codes = [record.code for record in self.outputs] if adopts else []
        return self._builder.add_many(layer, *inputs, name=self.name, quantizations=codes)

    def add(self, layer: Layer, *inputs: Tensor | Array, role: str | None = None) -> Tensor:
        """Add a supporting layer."""
        return self.add_many(layer, *inputs, role=role)[0]

    def add_many(
        self, layer: Layer, *inputs: Tensor | Array, role: str | None = None
    ) -> tuple[Tensor, ...]:
        """Add a supporting layer that has several outputs."""
        name = f"{self.name}/{role or type(layer).__name__.lower()}"
        return self._builder.add_many(layer, *inputs, name=name)

    def onnx(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[TensorInfo], **attributes: Any
    ) -> tuple[Tensor, ...]:
        """Add ONNX's form of what the contract's layers cannot express."""
        layer = standard(name, [x.info for x in inputs], outputs, attributes)
        return self.main_many(layer, *inputs)

    def constant(self, value: ArrayLike, quantization: Quantization | None = None) -> Tensor:
        """Make a constant of the array's own type."""
        return self._builder.constant(value, quantization, name=f"{self.name}/constant")

    def like(self, x: Tensor, real: ArrayLike) -> Tensor:
        """Make a constant in the type and quantization of `x`."""
        return self.constant(x.info.quantize(real), x.info.quantization)

    def full(self, shape: Iterable[int], x: Tensor, real: float = 0) -> Tensor:
        """Make such a constant of any shape, within the host's limits on folding."""
        return self.add(BroadcastTo(shape), self.like(x, real))

    def positions(self, length: int, axis: int = 0, rank: int = 1) -> Tensor:
        """Make the numbers from 0 up to `length`, lying along one axis."""
        self.translation.reserve(4 * max(length, 0), self.name)
        shape = [length if index == axis else 1 for index in range(rank)]
        return self.constant(np.arange(length, dtype=np.int32).reshape(shape))

    def binary(self, operation: BinaryOperation, a: Tensor, b: Tensor | ArrayLike) -> Tensor:
        """Combine two tensors, or a tensor and numbers."""
        second = b if isinstance(b, Tensor) else self.like(a, b)
        return self.add(ElementwiseBinary(operation), a, second, role=operation.name.lower())

    def compare(self, operation: ComparisonOperation, a: Tensor, b: Tensor | ArrayLike) -> Tensor:
        """Compare two tensors, or a tensor and numbers."""
        return self.add(Comparison(operation), a, b if isinstance(b, Tensor) else self.like(a, b))

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """Reshape, unless that changes nothing."""
        lengths = tuple(shape)
        return x if lengths == x.shape else self.add(Reshape(lengths), x)

    def transpose(self, x: Tensor, permutation: Iterable[int]) -> Tensor:
        """Transpose, unless that changes nothing."""
        order = list(permutation)
        return x if order == list(range(x.info.rank)) else self.add(Transpose(order), x)

    def slice(self, x: Tensor, *slices: slice) -> Tensor:
        """Take `x[slices]`, unless that is all of it."""
        layer = StridedSlice.from_slices(x.shape, slices)
        whole = layer.size == x.shape and min(layer.stride, default=1) > 0
        return x if whole else self.add(layer, x)

    def cast(self, x: Tensor, dtype: DataType, quantization: Quantization | None = None) -> Tensor:
        """Convert stored values, unless they are of that type and quantization already."""
        same = (x.dtype, x.info.quantization) == (dtype, quantization)
        return x if same else self.add(Cast(dtype, quantization), x)

    def stored(self, x: Tensor) -> Tensor:
        """Return a quantized tensor's elements as plain integers, and any other as it is."""
        return self.cast(x, DataType.from_numpy(x.dtype.numpy))

    def dequantize(self, x: Tensor) -> Tensor:
        """Return a quantized tensor as floats, and any other as it is."""
        return self.add(Dequantize(), x) if x.dtype.is_quantized else x

    def as_declared(self, value: Value, record: TensorRecord) -> Value:
        """Bring a result to the type and quantization that the file gives it."""
        if not isinstance(value, Tensor):
            return value
        self.require(value.info.rank <= MAX_RANK, f"its result has {value.info.rank} axes")
        dtype, code = record.dtype, record.code
        if value.dtype.is_float and code is not None:
            return self.add(Quantize(dtype, code), value)
        if dtype.is_float:
            value = self.dequantize(value)
        self.require(
            value.dtype.is_float == dtype.is_float,
            f'it gives {value.dtype.name}, but the file says "{record.name}" is {record.type}',
        )
        # Kernels that only move elements copy bytes, whatever the scales on either side.
        return self.cast(value, dtype, code)


def merged(lengths: Iterable[int]) -> int:
    """Return the length of several axes made into one."""
    lengths = list(lengths)
    return DYNAMIC if DYNAMIC in lengths else math.prod(lengths)
