"""Operators that choose elements by their values."""

import numpy as np

from nnplug_ref.onnx_operators.registration import onnx_operator
from nnplug_spec import Array, DataType, Error, StandIn


def _sortable(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == DataType.BFLOAT16.numpy else x


@onnx_operator("TopK")
def top_k(layer: StandIn, x: Array, k: Array) -> tuple[Array, Array]:
    axis, count = layer.attributes.get("axis", -1), k.item()
    keys = np.moveaxis(_sortable(x), axis, -1)
    length = keys.shape[-1]
    if not 0 <= count <= length:
        raise Error(f"cannot take {count} of {length} elements")
    # Of equal elements the first wins. Negating would not do for unsigned integers.
    if layer.attributes.get("largest", 1):
        order = length - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(keys, kind="stable")
    indices = np.moveaxis(order[..., :count], -1, axis)
    return np.take_along_axis(x, indices, axis), indices


@onnx_operator("NonZero")
def non_zero(layer: StandIn, x: Array) -> Array:
    return np.argwhere(x != 0).T


@onnx_operator("Compress")
def compress(layer: StandIn, x: Array, condition: Array) -> Array:
    axis = layer.attributes.get("axis")
    return np.asarray(np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis))


@onnx_operator("Unique")
def unique(layer: StandIn, x: Array) -> tuple[Array, ...]:
    axis = layer.attributes.get("axis")
    _, first, inverse, counts = np.unique(_sortable(x), True, True, True, axis)
    if not layer.attributes.get("sorted", 1):
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first, inverse.ravel(), counts


@onnx_operator("NonMaxSuppression")
def non_max_suppression(
    layer: StandIn, boxes: Array, scores: Array, *settings: Array | None
) -> Array:
    given = {
        i: value.item() for i, value in enumerate(settings) if value is not None and value.size
    }
    most, max_overlap, min_score = given.get(0, 0), given.get(1, 0.0), given.get(2)
    if layer.attributes.get("center_point_box"):
        low, high = boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2
    else:
        corners = boxes[..., :2], boxes[..., 2:]
        low, high = np.minimum(*corners), np.maximum(*corners)
    selected = []
    for image, label in np.ndindex(scores.shape[:2]):
        score = scores[image, label]
        order = np.argsort(-score, kind="stable")
        order = order if min_score is None else order[score[order] > min_score]
        kept = _suppress(low[image], high[image], order, most, max_overlap)
        selected += [(image, label, box) for box in kept]
    return np.array(selected, np.int64).reshape(-1, 3)


def _suppress(low: Array, high: Array, order: Array, most: int, max_overlap: float) -> list[int]:
    """Keep each box in turn, dropping the later ones that overlap it too much."""
    areas = (high - low).prod(-1)
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(-1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > max_overlap)]
    return kept
