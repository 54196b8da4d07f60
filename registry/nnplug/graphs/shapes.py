"""Arithmetic on axes and shapes, in which a length may be `DYNAMIC`."""

import math
from collections.abc import Iterable

from nnplug_spec import DYNAMIC, Shape
from nnplug_spec.layers.base import require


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


def strides(shape: Shape) -> list[int]:
    """Return how many elements apart the neighbours along each axis are, in row-major order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
