"""What a translator is given, and the table in which translators are registered."""

import abc
import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np
from attrs import define, frozen
from numpy.typing import ArrayLike

from nnplug.graphs.composer import Composer
from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.stand_ins import STANDARD, standard
from nnplug.graphs.symbols import PinnedError, is_symbolic
from nnplug.limits import require_within
from nnplug.readers.onnx.draft import Draft
from nnplug.readers.onnx.limits import MAX_RANK, require
from nnplug.readers.onnx.structure import OnnxGraph, OnnxNode, StatedType
from nnplug_spec import (
    DYNAMIC,
    Array,
    DataType,
    Layer,
    LayerValidationError,
    Quantization,
    StandIn,
    Tensor,
    TensorInfo,
)

_Input = TypeVar("_Input")

_LAYERS_PER_STEP: Final = 20
"""The assumed size of a loop's step, so that an endless loop hits the layer limit early."""


class Lazy(abc.ABC):
    """A value whose layers are added only when it is read, as they depend on the reader."""

    @abc.abstractmethod
    def plain(self) -> Tensor:
        """Return the tensor as ONNX describes it."""

    def read_by(self, op: "Operator", inputs: Sequence["Value"]) -> "Value":
        """Return the result of an operator that has a better way to read this, or else None."""
        return None


@frozen(eq=False)
class UnsupportedConstant(Lazy):
    """A constant of a type that layers do not have, such as int4. It can still be dequantized."""

    value: Array

    def plain(self) -> Tensor:
        name = "string" if self.value.dtype == object else self.value.dtype.name
        raise LayerValidationError(f"tensors of type {name} are not supported")


Value: TypeAlias = Tensor | Lazy | list[Tensor] | None
"""What a name in a graph stands for: a tensor, a sequence of them, or nothing."""


def as_tensor(value: Value) -> Tensor:
    """Return the tensor that a value must be."""
    if isinstance(value, Lazy):
        return value.plain()
    if not isinstance(value, Tensor):
        raise LayerValidationError(
            f"it needs a tensor, not {'nothing' if value is None else 'a sequence'}"
        )
    return value


def as_tensors(values: Sequence[Value]) -> list[Tensor | None]:
    """Return the tensors among optional inputs."""
    return [None if value is None else as_tensor(value) for value in values]


def filled(inputs: Sequence[_Input], count: int) -> list[_Input | None]:
    """Return `count` inputs, with None for the last ones if the node leaves them out."""
    require(len(inputs) <= count, "it has too many inputs")
    return [*inputs, *[None] * (count - len(inputs))]


@define(eq=False)
class Operator(Composer):
    """One node as it is translated. `op["axis"]` is an attribute, or ONNX's default for it."""

    builder: FoldingBuilder
    name: str
    draft: Draft
    quantization: Quantization | None
    """What the result is rounded to, when the inputs are quantized tensors."""
    node: OnnxNode
    opset: int
    attributes: Mapping[str, Any]
    call: Callable[[OnnxGraph, Sequence[Value]], list[Value]]
    """Translates a subgraph, which sees the names around this node."""
    types: Mapping[str, StatedType]
    """What the file says of the values around this node, which need not be true."""

    def add_layer(self, layer: Layer, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if isinstance(layer, StandIn):
            require(not any(t.dtype.is_quantized for t in inputs), "it has no quantized form")
        rounds = layer.requantizes and inputs[layer.data_input].dtype.is_quantized
        return self.draft.add(layer, inputs, self.name, self.quantization if rounds else None)

    def like(self, x: Tensor, real: ArrayLike) -> Tensor:
        # ONNX never rounds a parameter to a tensor's steps, so this refuses a quantized `x`.
        return self.constant(real, x.dtype)

    def cast(self, x: Tensor, dtype: DataType, quantization: Quantization | None = None) -> Tensor:
        if x.dtype is dtype:
            return x
        require(not x.dtype.is_quantized, "it has no quantized form")
        if dtype is DataType.FLOAT32 and x in self.draft.exact_floats:
            return self.draft.exact_floats[x]
        return super().cast(x, dtype, quantization)

    def transpose(self, x: Tensor, permutation: Iterable[int]) -> Tensor:
        # Each turn of a loop, and each call of a function, may ask for the same weights.
        order = tuple(permutation)
        if not x.is_constant or order == tuple(range(x.info.rank)):
            return super().transpose(x, order)
        known = self.draft.transposed.setdefault(x, {})
        if order not in known:
            known[order] = super().transpose(x, order)
        return known[order]

    def shape_of(self, x: Tensor) -> Tensor:
        """Return a tensor's shape as a tensor, which is a constant if the shape is static."""
        if not x.info.is_dynamic:
            return self.indices(x.shape)
        shape = self.at_run_time("Shape", [x], TensorInfo([x.info.rank], DataType.SIGNED64))
        self.draft.know_elements(shape, [None if n == DYNAMIC else n for n in x.shape])
        return shape

    def __getitem__(self, name: str) -> Any:
        require(name in self.attributes, f'it lacks the attribute "{name}"')
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute that may be absent."""
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """Return an attribute that has one of these values, or if it is absent the first."""
        value = self.get(name, choices[0])
        require(value in choices, f"its {name} is {value!r}, not one of {list(choices)}")
        return value

    def wants(self, output: int) -> bool:
        """Whether the node has this optional output."""
        return any(self.node.outputs[output : output + 1])

    def integers(self, tensor: Tensor | None, attribute: str = "") -> list[int] | None:
        """Return a list that must be known now. Older opsets give it as an attribute."""
        if tensor is None:
            values = self.get(attribute)
            return None if values is None else list(values)
        numbers: list[Any] = self.draft.value(tensor).ravel().tolist()
        return [n if is_symbolic(n) else int(n) for n in numbers]

    def scalar(self, tensor: Tensor) -> Any:
        """Return a number that must be known now."""
        require(tensor.info.size == 1, f"a parameter has the shape {list(tensor.shape)}, not []")
        return self.draft.value(tensor).item()

    def read_shape(self, shape: Tensor) -> list[int | None]:
        """Return the numbers in a shape, with None for each that is known only at run time."""
        require(
            shape.dtype.is_integer and not shape.info.is_dynamic and shape.info.size <= MAX_RANK,
            f"a shape must be a short list of integers, not {shape.info}",
        )
        known = self.draft.known(shape)
        return list((self.draft.elements(shape) if known is None else known.astype(object)).flat)

    def reserve_steps(self, count: int) -> None:
        """Check the length of a loop before it is unrolled."""
        what = f'"{self.name}", written out for {count:,} steps,'
        require_within(self.builder.limits, "layers", count * _LAYERS_PER_STEP, what)

    def stand_in(
        self, inputs: Sequence[Tensor | None], *outputs: TensorInfo, **changes: Any
    ) -> tuple[Tensor, ...]:
        """Leave this node to a backend. The inputs and `changes` bring it to its standard form."""
        infos = [tensor.info if tensor else None for tensor in inputs]
        layer = standard(self.node.type, infos, outputs, {**self.attributes, **changes})
        return self.emit_many(layer, *(tensor for tensor in inputs if tensor is not None))

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Report whatever goes wrong inside as a fault of this node.

        A damaged file can hold any attribute and any shape. The usual mistakes have messages of
        their own; the rest surface as Python's and numpy's errors.
        """
        try:
            with np.errstate(all="ignore"):
                yield
        except PinnedError as error:
            error.layer = error.layer or f"{self.name} ({self.node.operator})"
            raise
        except _READING_ERRORS as error:
            raise self.builder.refusal(
                f'cannot read the node "{self.name}" ({self.node.operator}): {error}'
            ) from error


_READING_ERRORS: Final = (
    LayerValidationError,
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


class Takes(enum.Enum):
    """What a translator can be given as inputs."""

    PLAIN = "tensors as ONNX describes them"
    MOVED = "also a quantized first input, whose elements it only moves or picks"
    CLAMPED = "also a quantized first input, which it only bounds"
    SAMPLED = "as MOVED when its mode is nearest, and else as QUANTIZED"
    QUANTIZED = "also quantized inputs, from which it computes one quantized output"
    VALUES = "values of any kind, as they are"


@frozen
class Translator:
    """A function from an `Operator` and its inputs to its output, or to a tuple of them."""

    function: Callable[..., Any]
    takes: Takes
    stand_in: bool
    only_if: Callable[..., bool] | None
    """Takes what the function does, and says False where ONNX's function body must serve."""

    def takes_for(self, op: Operator) -> Takes:
        """Say what it can be given for this node."""
        if self.takes is Takes.SAMPLED:
            return Takes.MOVED if op["mode"] == "nearest" else Takes.QUANTIZED
        return self.takes

    def __call__(self, op: Operator, inputs: Sequence[Value]) -> tuple[Value, ...]:
        def build(values: Sequence[Value]) -> tuple[Value, ...]:
            results = self.function(op, *values)
            return results if isinstance(results, tuple) else (results,)

        # These pass values on, or quantize in a precision that ONNX prescribes.
        return build(inputs) if self.takes is Takes.VALUES else op.without_narrowing(build, inputs)


TRANSLATORS: Final[dict[tuple[str, str], Translator]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def translates(
    *names: str,
    domain: str = STANDARD,
    takes: Takes = Takes.PLAIN,
    stand_in: bool = False,
    only_if: Callable[..., bool] | None = None,
) -> Callable[[_Function], _Function]:
    """Register a translator. `stand_in` says that even static shapes give a `StandIn`."""

    def register(function: _Function) -> _Function:
        for name in names:
            TRANSLATORS[domain, name] = Translator(function, takes, stand_in, only_if)
        return function

    return register
