"""What one layer becomes when the axes of its images are put in another order."""

from typing import Final

from attrs import evolve, frozen

from nnplug.passes.editing import inverse, permuted
from nnplug_spec import (
    ArgMinMax,
    BroadcastTo,
    Concat,
    DataLayout,
    Gather,
    Layer,
    LogSoftmax,
    Node,
    Pad,
    Reduce,
    Shape,
    Softmax,
    SpatialLayer,
    Splitter,
    StridedSlice,
    Tensor,
    ViewsDescriptor,
)

RANK: Final = 4

TOWARDS: Final = {DataLayout.NHWC: (0, 2, 3, 1), DataLayout.NCHW: (0, 3, 1, 2)}
"""The permutation that leads to each layout from the other."""

_LABELS: Final[dict[Shape, str]] = {order: layout.name for layout, order in TOWARDS.items()}


def other(layout: DataLayout) -> DataLayout:
    """Return the layout that this is not."""
    return DataLayout.NHWC if layout is DataLayout.NCHW else DataLayout.NCHW


def full_shape(tensor: Tensor) -> Shape:
    """Return the shape with the leading axes that broadcasting against an image adds."""
    return (1,) * (RANK - tensor.info.rank) + tensor.shape


def reordered_tensor(tensor: Tensor, permutation: Shape) -> Tensor:
    """Return a new tensor with the axes in this order. A constant's value follows."""
    shape = full_shape(tensor)
    value = None if tensor.value is None else tensor.value.reshape(shape).transpose(permutation)
    label = _LABELS.get(permutation, "transposed")
    return Tensor(
        f"{tensor.name}/{label}", tensor.info.with_shape(permuted(shape, permutation)), value
    )


@frozen
class Reordered:
    """A layer for the other layout, with the positions of the inputs that must come in it."""

    layer: Layer
    inputs: tuple[int, ...] = (0,)
    outputs_follow: bool = True
    """False where the layer drops axes, and those that remain are in the same order either way."""


def reordered(node: Node, layout: DataLayout) -> Reordered | None:
    """Return how the node, now in the other layout, works in this one; None if it cannot."""
    layer, order = node.layer, TOWARDS[layout]
    if isinstance(layer, SpatialLayer):
        return Reordered(evolve(layer, data_layout=layout))
    tensors = node.inputs + node.outputs
    if node.is_dynamic or any(
        t.info.quantization and t.info.quantization.per_channel for t in tensors
    ):
        return None
    if layer.elementwise or isinstance(layer, BroadcastTo):
        if node.output.info.rank != RANK:
            return None
        if isinstance(layer, BroadcastTo):
            layer = BroadcastTo(permuted(layer.shape, order))
        # A lone number broadcasts alike in any order.
        moved = (i for i, t in enumerate(node.inputs) if t.info.rank == RANK or t.info.size != 1)
        return Reordered(layer, tuple(moved))
    return _along_axes(node, order) if node.inputs and node.inputs[0].info.rank == RANK else None


def _along_axes(node: Node, order: Shape) -> Reordered | None:
    place = inverse(order)
    match layer := node.layer:
        case Concat():
            return Reordered(Concat(place[layer.axis]), tuple(range(len(node.inputs))))
        case Softmax() | LogSoftmax():
            return Reordered(evolve(layer, axis=place[layer.axis]))
        case Gather() if node.inputs[1].info.rank == 1:
            return Reordered(Gather(place[layer.axis]))
        case Pad():
            return Reordered(evolve(layer, padding=[layer.padding[axis] for axis in order]))
        case StridedSlice():
            begin, size, stride = (
                permuted(v, order) for v in (layer.begin, layer.size, layer.stride)
            )
            return Reordered(StridedSlice(begin=begin, size=size, stride=stride))
        case Splitter(views=views):
            origins = [permuted(origin, order) for origin in views.origins]
            sizes = [permuted(size, order) for size in views.sizes]
            return Reordered(Splitter(ViewsDescriptor(origins, sizes)))
        case Reduce() if layer.keep_dims or _rest_stays(layer.axes, order):
            axes = sorted(place[axis] for axis in layer.axes)
            return Reordered(evolve(layer, axes=axes), outputs_follow=layer.keep_dims)
        case ArgMinMax() if _rest_stays((layer.axis,), order):
            return Reordered(evolve(layer, axis=place[layer.axis]), outputs_follow=False)
    return None


def _rest_stays(dropped: Shape, order: Shape) -> bool:
    rest = [axis for axis in order if axis not in dropped]
    return rest == sorted(rest)
