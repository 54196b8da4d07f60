"""Arithmetic on axes and shapes, in which a length may be `DYNAMIC`."""

import math
from collections.abc import Iterable, Sequence

from nnplug_spec import DYNAMIC, Shape, StridedSlice
from nnplug_spec.layers.base import require


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """Return the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def sliced(length: int, part: slice) -> tuple[int, int, int]:
    """Return the first index, the count and the step of `range(length)[part]`.

    Unlike `range`, this works on symbolic lengths.
    """
    step = 1 if part.step is None else part.step
    require(step != 0, "a stride is 0")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(index: int | None, default: int) -> int:
        if index is None:
            return default
        return max(index + length, low) if index < 0 else min(high, index)

    start, stop = (low, high) if step > 0 else (high, low)
    start, stop = bound(part.start, start), bound(part.stop, stop)
    count = max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
    if isinstance(count, int) and count <= 1:
        return start if count else 0, count, 1
    return start, count, step


def slice_layer(shape: Shape, slices: Sequence[slice]) -> StridedSlice:
    """Describe `x[slices]` for an `x` of this shape, which may be symbolic."""
    require(len(slices) <= len(shape), f"{len(slices)} slices for {len(shape)} axes")
    axes = []
    for length, part in zip(shape, [*slices, *[slice(None)] * len(shape)], strict=False):
        if length == DYNAMIC:
            require(part == slice(None), "cannot slice an axis of dynamic length")
        axes.append((0, DYNAMIC, 1) if length == DYNAMIC else sliced(length, part))
    begin, size, stride = zip(*axes, strict=True) if axes else ((), (), ())
    return StridedSlice(begin=begin, size=size, stride=stride)


def may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes can turn out the same at run time."""
    return len(a) == len(b) and all(m == n or DYNAMIC in (m, n) for m, n in zip(a, b, strict=True))


def product(lengths: Iterable[int]) -> int:
    """Multiply lengths, any of which may be dynamic."""
    lengths = list(lengths)
    return DYNAMIC if DYNAMIC in lengths else math.prod(lengths)


def strides(shape: Shape) -> list[int]:
    """Return how many elements apart the neighbours along each axis are, in row-major order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
