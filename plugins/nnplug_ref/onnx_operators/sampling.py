"""Operators that read an image at positions which are themselves data."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from nnplug_ref.onnx_operators.registration import onnx_operator, require_affordable
from nnplug_spec import Array, StandIn

_CUBIC: Final = -0.75


def _taps(positions: Array, mode: str) -> list[tuple[Array, Array]]:
    """Return the whole positions around each one, with their weights."""
    if mode == "nearest":
        return [(np.rint(positions), np.ones_like(positions))]
    below = np.floor(positions)
    if mode == "linear":
        return [(below, 1 - (positions - below)), (below + 1, positions - below)]
    taps = []
    for offset in (-1, 0, 1, 2):
        d = abs(below + offset - positions)
        near = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1
        taps.append(
            (below + offset, near if offset in (0, 1) else (((d - 5) * d + 8) * d - 4) * _CUBIC)
        )
    return taps


def _terms(image: Array, taps: Sequence[list[tuple[Array, Array]]]) -> Iterator[Array]:
    """Give each weighted neighbour in an image `[channels, ...]`, which is 0 all around."""
    planes = image.reshape(len(image), -1)
    for neighbour in itertools.product(*taps):
        index, weight = [], np.ones(())
        for (position, share), length in zip(neighbour, image.shape[1:], strict=True):
            inside = (position >= 0) & (position < length)
            index.append(np.where(inside, position, 0).astype(np.int64))
            weight = weight * np.where(inside, share, 0)
        yield planes[:, np.ravel_multi_index(tuple(index), image.shape[1:])] * weight


def _sample(image: Array, taps: Sequence[list[tuple[Array, Array]]]) -> Array:
    return np.asarray(sum(_terms(image, taps)))


def _folded(positions: Array, length: int, padding: str, aligned: bool) -> Array:
    """Bring positions beyond the edge inside, unless they are to read 0."""
    if padding == "zeros":
        return positions
    if padding == "reflection" and length > 1:
        start, span = (0, length - 1) if aligned else (-0.5, length)
        positions = start + span - abs((positions - start) % (2 * span) - span)
    return np.asarray(np.clip(positions, 0, length - 1))


@onnx_operator("GridSample")
def grid_sample(layer: StandIn, x: Array, grid: Array) -> Array:
    mode = layer.attributes["mode"]
    padding, aligned = layer.attributes["padding_mode"], bool(layer.attributes["align_corners"])
    y = np.empty(x.shape[:2] + grid.shape[1:-1])
    for item, (image, points) in enumerate(zip(x.astype(np.float64), grid, strict=True)):
        taps = []
        # The grid gives the last axis first.
        for axis, length in enumerate(image.shape[1:]):
            unit = (points[..., ~axis].astype(np.promote_types(points.dtype, np.float32)) + 1) / 2
            positions = unit * (length - 1) if aligned else unit * length - 0.5
            if mode != "cubic":
                positions = _folded(positions, length, padding, aligned)
            taps.append(
                [(_folded(p, length, padding, aligned), w) for p, w in _taps(positions, mode)]
            )
        y[item] = _sample(image, taps)
    return y.astype(x.dtype)


@onnx_operator("RoiAlign")
def roi_align(layer: StandIn, x: Array, boxes: Array, images: Array) -> Array:
    settings, size = layer.attributes, layer.outputs[0].shape[2:]
    centred = settings.get("coordinate_transformation_mode") == "half_pixel"
    corners = boxes.astype(np.float32) * np.float32(settings["spatial_scale"]) - 0.5 * centred
    y = np.zeros((len(boxes), x.shape[1], *size))
    for item, ((left, top, right, bottom), image) in enumerate(zip(corners, images, strict=True)):
        spans = [span if centred else max(span, 1) for span in (bottom - top, right - left)]
        counts = [
            settings["sampling_ratio"] or math.ceil(span / bins)
            for span, bins in zip(spans, size, strict=True)
        ]
        if min(counts) <= 0:
            continue
        require_affordable(x.shape[1], *size, *counts)
        taps = []
        for axis, start in enumerate((top, left)):
            samples, length = size[axis] * counts[axis], x.shape[2 + axis]
            positions = start + (np.arange(samples) + 0.5) * spans[axis] / samples
            # Up to one pixel beyond the edge reads the edge, and further out reads 0.
            near = (positions >= -1) & (positions <= length)
            positions = np.where(near, np.clip(positions, 0, length - 1), -2)
            shape = (size[0], counts[0], 1, 1) if axis == 0 else (size[1], counts[1])
            taps.append(_taps(positions.reshape(shape), "linear"))
        if settings["mode"] == "avg":
            y[item] = _sample(x[image], taps).mean((2, 4))
        else:
            y[item] = np.max(list(_terms(x[image], taps)), (0, 3, 5))
    return y.astype(x.dtype)


@onnx_operator("DeformConv")
def deformable_convolution(
    layer: StandIn,
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
) -> Array:
    settings, kernel, size = layer.attributes, weights.shape[2:], offsets.shape[2:]
    rank, taps, places = len(kernel), math.prod(kernel), math.prod(size)
    strides, dilations, pads = (
        np.reshape((settings.get(name) or [default] * rank)[:rank], (rank, 1))
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    starts = np.indices(size).reshape(rank, places) * strides - pads
    reach = np.indices(kernel).reshape(rank, taps) * dilations
    sets, groups = settings["offset_group"], settings["group"]
    moves = offsets.astype(np.float64).reshape(len(x), sets, taps, rank, places)
    positions = moves + reach.T[:, :, None] + starts
    images = x.astype(np.float64).reshape(len(x), sets, x.shape[1] // sets, *x.shape[2:])
    columns = np.empty((*images.shape[:3], taps, places))
    for index in np.ndindex(len(x), sets):
        around = [_taps(positions[index][:, axis], "linear") for axis in range(rank)]
        columns[index] = _sample(images[index], around)
    if mask is not None:
        columns *= mask.astype(np.float64).reshape(len(x), sets, 1, taps, places)
    filters = weights.astype(np.float64).reshape(groups, len(weights) // groups, -1)
    y = filters @ columns.reshape(len(x), groups, filters.shape[-1], places)
    y = y.reshape(len(x), len(weights), places)
    y = y if bias is None else y + bias.astype(np.float64)[:, None]
    return np.asarray(y.reshape(len(x), len(weights), *size), x.dtype)
