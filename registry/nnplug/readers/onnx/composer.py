"""Short ways to add layers, so that a composed operator reads like its formula."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve, frozen
from numpy.typing import ArrayLike

from nnplug.graphs.stand_ins import standard
from nnplug.readers.onnx.draft import Draft
from nnplug.readers.onnx.limits import require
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
    Layer,
    Pad,
    Quantization,
    Reduce,
    ReduceOperation,
    Reshape,
    Select,
    Shape,
    Splitter,
    StandIn,
    StridedSlice,
    Tensor,
    TensorInfo,
    Transpose,
    UnaryOperation,
    ViewsDescriptor,
)

Operand: TypeAlias = Tensor | Array | float
"""A tensor, or numbers that take the type of the tensor that they are combined with."""


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """Return the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes can turn out the same at run time."""
    return len(a) == len(b) and all(m == n or DYNAMIC in (m, n) for m, n in zip(a, b, strict=True))


def product(lengths: Iterable[int]) -> int:
    """Multiply lengths, any of which may be dynamic."""
    lengths = list(lengths)
    return DYNAMIC if DYNAMIC in lengths else math.prod(lengths)


@frozen(eq=False)
class Composer:
    """Adds layers for the operator called `name`. One that would change nothing is left out."""

    draft: Draft
    name: str
    quantization: Quantization | None
    """What the result is rounded to, when the inputs are quantized tensors."""

    def emit(self, layer: Layer, *inputs: Tensor) -> Tensor:
        """Add a layer that has one output."""
        return self.emit_many(layer, *inputs)[0]

    def emit_many(self, layer: Layer, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add a layer and return all its outputs."""
        if isinstance(layer, StandIn):
            require(not any(t.dtype.is_quantized for t in inputs), "it has no quantized form")
        rounds = layer.requantizes and inputs[layer.data_input].dtype.is_quantized
        return self.draft.add(layer, inputs, self.name, self.quantization if rounds else None)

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
        if dtype is not None:
            require(not dtype.is_quantized, "it has no quantized form")
            array = array.astype(dtype.numpy, copy=False)
        return self.draft.builder.constant(array, quantization, name=f"{self.name}/constant")

    def indices(self, value: ArrayLike) -> Tensor:
        """Make a constant of ONNX's type for indices and lengths."""
        return self.constant(value, DataType.SIGNED64)

    def zeros(self, shape: Shape, dtype: DataType) -> Tensor:
        """Make a constant full of zeros."""
        return self.broadcast_to(self.constant(0, dtype), shape)

    def cast(self, x: Tensor, dtype: DataType) -> Tensor:
        """Convert to another type."""
        if x.dtype is dtype:
            return x
        require(not x.dtype.is_quantized, "it has no quantized form")
        if dtype is DataType.FLOAT32 and x in self.draft.exact_floats:
            return self.draft.exact_floats[x]
        return self.emit(Cast(dtype), x)

    def widen(self, x: Tensor) -> Tensor:
        """Bring half floats to float32, for a formula whose every step would otherwise round."""
        is_half = x.dtype in (DataType.FLOAT16, DataType.BFLOAT16)
        return self.cast(x, DataType.FLOAT32) if is_half else x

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

    def shape_of(self, x: Tensor) -> Tensor:
        """Return a tensor's shape as a tensor, which is a constant if the shape is static."""
        if not x.info.is_dynamic:
            return self.indices(x.shape)
        shape = self.at_run_time("Shape", [x], TensorInfo([x.info.rank], DataType.SIGNED64))
        self.draft.know_elements(shape, [None if n == DYNAMIC else n for n in x.shape])
        return shape

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """Give the elements another shape, in which one length may be left open."""
        shape = tuple(shape)
        if shape == x.shape:
            return x
        if x.value is None:
            return self.emit(Reshape(shape), x)
        # A view, where folding would copy the weights.
        (info,) = Reshape(shape).normalized([x.info]).infer(x.info)
        return Tensor(x.name, info, x.value.reshape(info.shape))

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
        if x.value is not None and (code := x.info.quantization) and code.axis is not None:
            moved = evolve(code, axis=order.index(code.axis))
            return self.constant(x.value.transpose(order), quantization=moved)
        if x.value is None:
            return self.emit(Transpose(order), x)
        # Each turn of a loop, and each call of a function, may ask for the same weights.
        key = x, tuple(order)
        if key not in self.draft.transposed:
            self.draft.transposed[key] = self.emit(Transpose(order), x)
        return self.draft.transposed[key]

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        """Put one axis in another place."""
        order = list(range(x.info.rank))
        order.insert(normalize_axis(target, len(order)), order.pop(source))
        return self.transpose(x, order)

    def broadcast_to(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """Repeat the elements to fill a static shape."""
        shape = tuple(shape)
        if x.info.size == math.prod(shape) and shape[len(shape) - x.info.rank :] == x.shape:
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
        layer = StridedSlice.from_slices(x.shape, slices)
        unchanged = layer.size == x.shape and all(step == 1 for step in layer.stride)
        return x if unchanged else self.emit(layer, x)

    def pad(self, x: Tensor, padding: Sequence[Sequence[int]], **parameters: Any) -> Tensor:
        """Add `(before, after)` elements on the last axes. A negative amount removes some."""
        padding = [(0, 0)] * (x.info.rank - len(padding)) + list(padding)
        # What is cut off one end can run on into what is added at the other.
        beyond = [
            0 if length == DYNAMIC else min(length + min(before, 0) + min(after, 0), 0)
            for length, (before, after) in zip(x.shape, padding, strict=True)
        ]
        x = self.crop(x, [slice(-a if a < 0 else None, b if b < 0 else None) for a, b in padding])
        added = [
            [amount + lost if amount > 0 else 0 for amount in sides]
            for sides, lost in zip(padding, beyond, strict=True)
        ]
        return self.emit(Pad(added, **parameters), x) if any(map(any, added)) else x

    def gather(self, x: Tensor, indices: Tensor | Array, axis: int = 0) -> Tensor:
        """Pick elements along an axis."""
        indices = indices if isinstance(indices, Tensor) else self.indices(indices)
        return self.emit(Gather(axis), x, indices)

    def _tensors(self, *operands: Operand) -> list[Tensor]:
        dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
        return [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
