"""Reading and writing tensors through the layers that only rearrange them."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from nnplug_opencl.codegen.indexing import coalesce, dense
from nnplug_spec import Gather, Node, Reshape, Shape, Splitter, StridedSlice, Tensor, Transpose


@frozen
class View:
    """Elements of `tensor`, from number `start` on, with so many between neighbours on an axis."""

    tensor: Tensor
    start: int
    strides: Shape


def source_view(tensor: Tensor, nodes: Sequence[Node]) -> View | None:
    """Find a tensor in the one that these layers take it from, if strides can describe that."""
    node = next((node for node in nodes if tensor in node.outputs), None)
    if node is None:
        return View(tensor, 0, dense(tensor.shape))
    x = node.inputs[0]
    if (view := source_view(x, nodes)) is None:
        return None
    steps: Sequence[int] | None = view.strides
    origin: Sequence[int] = [0] * x.info.rank
    match node.layer:
        case Reshape():
            steps = _regrouped(x.shape, view.strides, tensor.shape)
        case Transpose(permutation=order):
            steps = [view.strides[axis] for axis in order]
        case StridedSlice(begin=origin, stride=stride):
            steps = [a * b for a, b in zip(stride, view.strides, strict=True)]
        case Splitter(views=views):
            origin = views.origins[node.outputs.index(tensor)]
        case Gather(axis=axis) if node.inputs[1].is_constant and node.inputs[1].info.size == 1:
            indices, length = node.inputs[1].require_value(), x.shape[axis]
            index = int(np.clip(indices.item(), -length, length - 1)) % length
            origin = [index * (own == axis) for own in range(x.info.rank)]
            steps = [*view.strides[:axis], *[0] * indices.ndim, *view.strides[axis + 1 :]]
        case _:
            return None
    start = view.start + sum(a * b for a, b in zip(origin, view.strides, strict=True))
    return None if steps is None else View(view.tensor, start, tuple(steps))


def result_view(tensor: Tensor, nodes: Sequence[Node]) -> View | None:
    """Find a tensor in the one that a run of layers makes of it, if strides can describe that."""
    if not nodes:
        return View(tensor, 0, dense(tensor.shape))
    layer, y = nodes[0].layer, nodes[0].outputs[0]
    if not isinstance(layer, Reshape | Transpose) or not (view := result_view(y, nodes[1:])):
        return None
    if isinstance(layer, Reshape):
        steps = _regrouped(y.shape, view.strides, tensor.shape)
    else:
        steps = tuple(view.strides[layer.permutation.index(axis)] for axis in range(y.info.rank))
    return None if steps is None else View(view.tensor, 0, steps)


def _regrouped(shape: Shape, strides: Shape, other: Shape) -> Shape | None:
    """Return the strides of the same elements in another shape, unless it joins axes with gaps."""
    runs, (steps,) = coalesce(shape, [strides])
    left, result = list(zip(runs, steps, strict=True)), []
    for length in reversed(other):
        run, step = left.pop() if left else (1, 0)
        if run % length:
            return None
        result.append(step)
        if run > length:
            left.append((run // length, step * length))
    return tuple(reversed(result))
