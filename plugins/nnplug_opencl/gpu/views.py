"""Reading and writing tensors through the layers that only rearrange them."""

import math
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import numpy as np
from attrs import evolve, frozen

from nnplug_opencl.codegen.indexing import coalesce, dense, flat_offset
from nnplug_spec import Gather, Node, Reshape, Shape, Splitter, StridedSlice, Tensor, Transpose

Strides: TypeAlias = Callable[[Tensor], Shape]
Axis: TypeAlias = tuple[tuple[int, int], ...]
"""Lengths and strides, outermost first. A reshape may join several that have gaps between them."""


def _dense(tensor: Tensor) -> Shape:
    return dense(tensor.shape)


@frozen
class View:
    """Elements of `tensor`, from number `start` on."""

    tensor: Tensor
    start: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, tensor: Tensor, strides: Shape) -> Self:
        """View a tensor as it lies."""
        axes = zip(tensor.shape, strides, strict=True)
        return cls(tensor, 0, tuple(((n, stride),) if n > 1 else () for n, stride in axes))

    def offset(self, indices: Sequence[str]) -> str:
        """Express where the element at these indices lies."""
        pairs = zip(indices, self.axes, strict=True)
        terms = (flat_offset(index, *_unzipped(axis)) for index, axis in pairs if axis)
        return " + ".join([str(self.start), *(f"(int)({term})" for term in terms)])

    def has_runs_of(self, count: int) -> bool:
        """Whether the last axis is dense, and each of its lines is aligned runs of so many."""
        *outer, last = self.axes
        strides = [stride for axis in outer for _, stride in axis]
        is_dense = len(last) == 1 and last[0][1] == 1
        return is_dense and math.gcd(self.start, last[0][0], *strides) % count == 0

    def reshaped(self, shape: Shape) -> Self | None:
        """Give the same elements another shape, unless one of its axes would end within a run."""
        lengths, strides = _unzipped(sum(self.axes, ()))
        lengths, (strides,) = coalesce(lengths, [strides])
        left, axes = list(zip(lengths, strides, strict=True)), list[Axis]()
        for wanted in reversed(shape):
            axis: Axis = ()
            while wanted > 1:
                length, stride = left.pop()
                taken = min(length, wanted)
                if max(length, wanted) % taken:
                    return None
                left += [(length // taken, stride * taken)] * (length > taken)
                axis, wanted = ((taken, stride), *axis), wanted // taken
            axes.insert(0, axis)
        return evolve(self, axes=tuple(axes))

    def sliced(self, begin: Sequence[int], size: Shape, step: Sequence[int]) -> Self | None:
        """Take some of the elements, unless that cuts an axis that has gaps."""
        start, axes = self.start, []
        for axis, first, count, gap in zip(self.axes, begin, size, step, strict=True):
            lengths, strides = _unzipped(axis)
            start += int(np.dot(np.unravel_index(first, lengths), strides))
            if count == 1:
                axis = ()
            elif len(axis) == 1:
                axis = ((count, strides[0] * gap),)
            elif (count, gap) != (math.prod(lengths), 1):
                return None
            axes.append(axis)
        return evolve(self, start=start, axes=tuple(axes))


def source_view(tensor: Tensor, nodes: Sequence[Node], strides: Strides = _dense) -> View | None:
    """Find a tensor in the one that these layers take it from, if a view can describe that."""
    node = next((node for node in nodes if tensor in node.outputs), None)
    if node is None:
        return View.of(tensor, strides(tensor))
    x = node.inputs[0]
    if (view := source_view(x, nodes, strides)) is None:
        return None
    ones = [1] * x.info.rank
    match node.layer:
        case Reshape():
            return view.reshaped(tensor.shape)
        case Transpose(permutation=order):
            return evolve(view, axes=tuple(view.axes[axis] for axis in order))
        case StridedSlice(begin=begin, stride=stride):
            return view.sliced(begin, tensor.shape, stride)
        case Splitter(views=views):
            return view.sliced(views.origins[node.outputs.index(tensor)], tensor.shape, ones)
        case Gather(axis=axis) if node.inputs[1].is_constant and node.inputs[1].info.size == 1:
            first, size, length = [0] * x.info.rank, list(x.shape), x.shape[axis]
            index = np.clip(node.inputs[1].require_value().item(), -length, length - 1)
            first[axis], size[axis] = int(index) % length, 1
            picked = view.sliced(first, tuple(size), ones)
            return picked and picked.reshaped(tensor.shape)
    return None


def result_view(tensor: Tensor, nodes: Sequence[Node], strides: Strides = _dense) -> View | None:
    """Find a tensor in the one that a run of layers makes of it, if a view can describe that."""
    if not nodes:
        return View.of(tensor, strides(tensor))
    layer, y = nodes[0].layer, nodes[0].outputs[0]
    if not isinstance(layer, Reshape | Transpose) or not (
        view := result_view(y, nodes[1:], strides)
    ):
        return None
    if isinstance(layer, Reshape):
        return view.reshaped(tensor.shape)
    order = layer.permutation
    return evolve(view, axes=tuple(view.axes[order.index(axis)] for axis in range(len(order))))


def _unzipped(axis: Axis) -> tuple[Shape, Shape]:
    return tuple(length for length, _ in axis), tuple(stride for _, stride in axis)
