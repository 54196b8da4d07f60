"""Small tools for making nodes, which all passes share."""

from collections.abc import Iterable, Sequence

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from nnplug_spec import DYNAMIC, Node, Shape, Tensor, TensorInfo


def constant_like(model: Tensor, value: ArrayLike, name: str | None = None) -> Tensor:
    """Return a constant with the type and quantization of `model`, holding these stored values."""
    array = np.asarray(value, model.dtype.numpy)
    return Tensor(name or model.name, model.info.with_shape(array.shape), array)


def reading(node: Node, inputs: Iterable[Tensor]) -> Node:
    """Return the node with these inputs, which is the node itself if it has them already."""
    tensors = tuple(inputs)
    return node if tensors == node.inputs else evolve(node, inputs=tensors)


def permuted(values: Sequence[int], permutation: Sequence[int]) -> Shape:
    """Reorder a shape as a transpose would. On a permutation, this appends the second to it."""
    return tuple(values[axis] for axis in permutation)


def inverse(permutation: Sequence[int]) -> Shape:
    """Return the permutation that undoes this one."""
    return tuple(map(permutation.index, range(len(permutation))))


def only_reshapes(shape: Shape, permutation: Sequence[int]) -> bool:
    """Whether transposing leaves every element where it is, as it moves only axes of length 1."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return DYNAMIC not in shape and moved == sorted(moved)


def is_empty(info: TensorInfo) -> bool:
    """Whether the tensor is known, before it runs, to have no elements."""
    return 0 in info.shape and not info.is_dynamic
