"""The one vocabulary in which readers and passes add layers, so that code reads like a formula."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
from attrs import define, evolve, field
from numpy.typing import ArrayLike

from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.precision import NARROW_FLOATS, RoundingTracker, holds_exactly
from nnplug.graphs.shapes import normalize_axis, slice_layer
from nnplug.graphs.stand_ins import standard
from nnplug.graphs.symbolic import Positions, holds_lengths, length_values
from nnplug.graphs.symbols import hint, is_symbolic, surely_equal
from nnplug_spec import (
    DYNAMIC,
    Activation,
    ActivationFunction,
    Array,
    BinaryOperation,
    BroadcastTo,
    Cast,
    Comparison,
    ComparisonOperation,
    Concat,
    DataType,
    ElementwiseBinary,
    ElementwiseUnary,
    Gather,
    GraphBuilder,
    Layer,
    Pad,
    Quantization,
    Reduce,
    ReduceOperation,
    Reshape,
    Select,
    Shape,
    Splitter,
    Tensor,
    TensorInfo,
    Transpose,
    UnaryOperation,
    ViewsDescriptor,
)
from nnplug_spec.layers.base import require

Operand: TypeAlias = Tensor | Array | float
"""A tensor, or numbers that take the type of the tensor that they are combined with."""


_TABLE_ENTRY_BYTES: Final = 128
"""Computing a table takes many temporary arrays of 8-byte numbers."""


@define(eq=False)
class Composer:
    """Adds the layers of the operator called `name`. One that would change nothing is left out.

    Every layer passes through `add_layer`, which a reader overrides to name or quantize its own
    way. Bad operands raise `LayerValidationError`.
    """

    builder: GraphBuilder
    name: str
    tracker: RoundingTracker = field(factory=RoundingTracker, kw_only=True)

    def add_layer(self, layer: Layer, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Hand a layer to the builder."""
        kind = getattr(layer, "operation", None) or getattr(layer, "function", None)
        name = f"{self.name}/{(kind.name if kind else type(layer).__name__).lower()}"
        return self.builder.add_many(layer, *inputs, name=name)

    def emit(self, layer: Layer, *inputs: Tensor) -> Tensor:
        """Add a layer that has one output."""
        return self.emit_many(layer, *inputs)[0]

    def emit_many(self, layer: Layer, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add a layer and return all its outputs."""
        outputs = self.add_layer(layer, inputs)
        self.tracker.record(layer, inputs, outputs)
        return outputs

    def without_narrowing(
        self, build: Callable[[Sequence[Any]], Sequence[Any]], inputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Return `build(inputs)`, built in float32 between casts if `precision`'s rule needs that.

        `build` is then called a second time, and the first call's layers are left unused. Inputs
        and results that are not tensors pass unchanged.
        """
        earlier, self.tracker.narrows = self.tracker.narrows, False
        results = tuple(build(inputs))
        if not self.tracker.narrows:
            self.tracker.narrows = earlier
            return results
        wide = build([self.widen(x) if isinstance(x, Tensor) else x for x in inputs])
        return tuple(
            self.cast(y, narrow.dtype) if isinstance(y, Tensor) and y.dtype.is_float else y
            for y, narrow in zip(wide, results, strict=True)
        )

    def allow_rounding(self, x: Tensor) -> Tensor:
        """Exempt a tensor from `precision`'s rule, where the caller knows rounding is harmless."""
        self.tracker.rounded.discard(x)
        return x

    def reserve(self, info: TensorInfo, what: str) -> None:
        """Check a size that a file dictates against the limits. Empty axes count as 1."""
        if isinstance(self.builder, FoldingBuilder):
            elements = math.prod(max(hint(length), 1) for length in info.shape)
            self.builder.reserve(elements * info.dtype.numpy.itemsize, f'{what} of "{self.name}"')

    def reserve_table(self, shape: Iterable[int]) -> None:
        """Check the size of a table of indices or coefficients before it is computed."""
        lengths = [max(hint(length), 1) for length in shape]
        self.reserve(TensorInfo([*lengths, _TABLE_ENTRY_BYTES], DataType.UNSIGNED8), "a table")

    def at_run_time(
        self, name: str, inputs: Sequence[Tensor], output: TensorInfo, **attributes: Any
    ) -> Tensor:
        """Add a stand-in for the standard operator `name`."""
        return self.emit(standard(name, [x.info for x in inputs], [output], attributes), *inputs)

    def constant(
        self,
        value: ArrayLike,
        dtype: DataType | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Make a constant, of the array's own type unless one is given."""
        array = np.asarray(value)
        if holds_lengths(array):
            return self._length_values(array, dtype or DataType.SIGNED64)
        if dtype is None:
            return self.builder.constant(array, quantization, name=f"{self.name}/constant")
        require(not dtype.is_quantized, "it has no quantized form")
        tensor = self.constant(array.astype(dtype.numpy, copy=False))
        if dtype in NARROW_FLOATS and not holds_exactly(dtype, array):
            self.tracker.rounded.add(tensor)
        return tensor

    def like(self, x: Tensor, real: ArrayLike) -> Tensor:
        """Make a constant in the type and quantization of `x`."""
        if x.dtype.is_quantized:
            return self.constant(x.info.quantize(real), quantization=x.info.quantization)
        return self.constant(real, x.dtype)

    def positions(
        self, length: int, axis: int = 0, rank: int = 1, dtype: DataType = DataType.SIGNED64
    ) -> Tensor:
        """Make the numbers from 0 up to `length`, lying along one of `rank` axes."""
        require(length >= 0, "a length is negative or depends on data")
        self.reserve(TensorInfo([length], DataType.SIGNED64), "a table")
        shape = [length if index == axis else 1 for index in range(rank)]
        if is_symbolic(length):
            return self.reshape(self.emit(Positions(TensorInfo([length], dtype))), shape)
        return self.constant(np.arange(length).reshape(shape), dtype)

    def lengths(self, values: Sequence[int]) -> Tensor:
        """Make the `SIGNED32` vector by which a layer learns these lengths as it runs."""
        return self.constant(values, DataType.SIGNED32)

    def indices(self, value: ArrayLike) -> Tensor:
        """Make an int64 constant, as indices and lengths are."""
        return self.constant(value, DataType.SIGNED64)

    def zeros(self, shape: Shape, dtype: DataType) -> Tensor:
        """Make a constant full of zeros."""
        return self.broadcast_to(self.constant(0, dtype), shape)

    def cast(self, x: Tensor, dtype: DataType, quantization: Quantization | None = None) -> Tensor:
        """Convert the stored values to another type."""
        same = (x.dtype, x.info.quantization) == (dtype, quantization)
        return x if same else self.emit(Cast(dtype, quantization), x)

    def widen(self, x: Tensor) -> Tensor:
        """Return narrow floats as float32, and any other tensor as it is."""
        return self.cast(x, DataType.FLOAT32) if x.dtype in NARROW_FLOATS else x

    def activate(self, function: ActivationFunction, x: Tensor, *parameters: float) -> Tensor:
        """Apply an activation function."""
        return self.emit(Activation(function, *parameters), x)

    def unary(self, operation: UnaryOperation, x: Tensor) -> Tensor:
        """Apply a function of one number."""
        return self.emit(ElementwiseUnary(operation), x)

    def binary(self, operation: BinaryOperation, a: Operand, b: Operand) -> Tensor:
        """Apply a function of two numbers."""
        return self.emit(ElementwiseBinary(operation), *self._tensors(a, b))

    add = functools.partialmethod(binary, BinaryOperation.ADD)
    sub = functools.partialmethod(binary, BinaryOperation.SUB)
    mul = functools.partialmethod(binary, BinaryOperation.MUL)
    div = functools.partialmethod(binary, BinaryOperation.DIV)
    maximum = functools.partialmethod(binary, BinaryOperation.MAXIMUM)
    minimum = functools.partialmethod(binary, BinaryOperation.MINIMUM)

    def compare(self, operation: ComparisonOperation, a: Operand, b: Operand) -> Tensor:
        """Compare two numbers."""
        return self.emit(Comparison(operation), *self._tensors(a, b))

    def select(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        """Take `a` where the condition holds and `b` elsewhere."""
        return self.emit(Select(), condition, *self._tensors(a, b))

    def reduce(
        self, operation: ReduceOperation, x: Tensor, axes: Iterable[int], keep_dims: bool = False
    ) -> Tensor:
        """Collapse any number of axes."""
        axes = sorted({normalize_axis(axis, x.info.rank) for axis in axes})
        return self.emit(Reduce(operation, axes, keep_dims), x) if axes else x

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """Give the elements another shape, in which one length may be left open."""
        shape = tuple(shape)
        if surely_equal(shape, x.shape):
            return x
        if x.value is None:
            return self.emit(Reshape(shape), x)
        # A view, where folding would copy the weights.
        (info,) = Reshape(shape).normalized([x.info]).infer(x.info)
        view = Tensor(x.name, info, x.value.reshape(info.shape))
        self.tracker.record(Reshape(info.shape), [x], [view])
        return view

    def unsqueeze(self, x: Tensor, *axes: int) -> Tensor:
        """Insert axes of length 1, at these positions in the result."""
        rank = x.info.rank + len(axes)
        new = sorted({normalize_axis(axis, rank) for axis in axes})
        require(len(new) == len(axes), "an axis is named twice")
        lengths = iter(x.shape)
        shape = [1 if axis in new else next(lengths) for axis in range(rank)]
        if shape.count(DYNAMIC) > 1:
            return self.at_run_time("Unsqueeze", [x, self.indices(new)], x.info.with_shape(shape))
        return self.reshape(x, shape)

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        """Drop axes of length 1."""
        old = sorted({normalize_axis(axis, x.info.rank) for axis in axes})
        require(
            all(x.shape[axis] in (1, DYNAMIC) for axis in old),
            f"the axes {old} of {list(x.shape)} do not all have length 1",
        )
        shape = [length for axis, length in enumerate(x.shape) if axis not in old]
        if shape.count(DYNAMIC) > 1:
            return self.at_run_time("Squeeze", [x, self.indices(old)], x.info.with_shape(shape))
        return self.reshape(x, shape)

    def transpose(self, x: Tensor, permutation: Iterable[int]) -> Tensor:
        """Reorder the axes. The scales of per-channel weights move with theirs."""
        order = list(permutation)
        if order == list(range(x.info.rank)):
            return x
        if x.value is None:
            return self.emit(Transpose(order), x)
        quantization = x.info.quantization
        if quantization is not None and quantization.axis is not None:
            quantization = evolve(quantization, axis=order.index(quantization.axis))
        elif isinstance(self.builder, FoldingBuilder):
            return self.emit(Transpose(order), x)  # It counts the copy against its limits.
        return self.builder.constant(x.value.transpose(order), quantization, name=x.name)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        """Put one axis in another place."""
        order = list(range(x.info.rank))
        order.insert(normalize_axis(target, len(order)), order.pop(source))
        return self.transpose(x, order)

    def broadcast_to(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """Repeat the elements to fill a static shape."""
        shape = tuple(shape)
        if surely_equal(shape, (1,) * (len(shape) - x.info.rank) + x.shape):
            return self.reshape(x, shape)
        return self.emit(BroadcastTo(shape), x)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Join tensors along an axis."""
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Join tensors along a new axis."""
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    def split(self, x: Tensor, axis: int, lengths: Sequence[int]) -> Sequence[Tensor]:
        """Cut an axis of static length into consecutive pieces."""
        views = ViewsDescriptor.along(x.shape, axis, lengths)
        if x.info.is_dynamic or len(views) == 1:
            return [self.take(x, axis, view[axis]) for view in views.slices]
        return self.emit_many(Splitter(views), x)

    def take(self, x: Tensor, axis: int, part: slice | int) -> Tensor:
        """Index one axis of static length, as Python does."""
        axis = normalize_axis(axis, x.info.rank)
        if isinstance(part, int):
            return self.squeeze(self.take(x, axis, slice(part, part + 1 or None)), axis)
        return self.crop(x, [slice(None)] * axis + [part])

    def crop(self, x: Tensor, slices: Sequence[slice]) -> Tensor:
        """Return `x[slices]`."""
        layer = slice_layer(x.shape, slices)
        unchanged = surely_equal(layer.size, x.shape) and all(step == 1 for step in layer.stride)
        return x if unchanged else self.emit(layer, x)

    def pad(self, x: Tensor, padding: Sequence[Sequence[int]], **parameters: Any) -> Tensor:
        """Add `(before, after)` elements on the last axes. A negative amount removes some."""
        value = parameters.get("value", 0)
        if x.dtype.is_integer and not holds_exactly(DataType.FLOAT32, value):
            # A backend may keep `Pad.value` as a float. Integers wrap around, so this is exact.
            return self.add(self.pad(self.sub(x, value), padding), value)
        padding = [(0, 0)] * (x.info.rank - len(padding)) + list(padding)
        # What is cut off one end can run on into what is added at the other.
        beyond = [
            0 if length == DYNAMIC else min(length + min(before, 0) + min(after, 0), 0)
            for length, (before, after) in zip(x.shape, padding, strict=True)
        ]
        x = self.crop(x, [slice(-a if a < 0 else None, b if b < 0 else None) for a, b in padding])
        added = [
            [max(amount + lost, 0) for amount in sides]
            for sides, lost in zip(padding, beyond, strict=True)
        ]
        is_idle = all(surely_equal(sides, (0, 0)) for sides in added)
        return x if is_idle else self.emit(Pad(added, **parameters), x)

    def gather(self, x: Tensor, indices: Tensor | Array, axis: int = 0) -> Tensor:
        """Pick elements along an axis."""
        indices = indices if isinstance(indices, Tensor) else self.indices(indices)
        return self.emit(Gather(axis), x, indices)

    def _length_values(self, elements: Array, dtype: DataType) -> Tensor:
        require(not dtype.is_quantized, "it has no quantized form")
        y = self.emit(length_values(elements, dtype))
        if dtype in NARROW_FLOATS:
            self.tracker.rounded.add(y)
        return y

    def _tensors(self, *operands: Operand) -> list[Tensor]:
        model = next(x for x in operands if isinstance(x, Tensor))
        return [x if isinstance(x, Tensor) else self.like(model, x) for x in operands]
