"""Operators that read between pixels."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from nnplug.graphs.shapes import may_equal, normalize_axis
from nnplug.graphs.symbols import hint, is_symbolic
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, filled, translates
from nnplug_spec import (
    DYNAMIC,
    ActivationFunction,
    Array,
    DataLayout,
    DataType,
    ReduceOperation,
    Resize,
    ResizeCoordinates,
    ResizeMethod,
    Tensor,
    UnaryOperation,
)

_SAMPLE = 64


@frozen
class _Axis:
    """One axis of a resize, from `length` to `size` elements."""

    length: int
    size: int
    scale: float
    region: tuple[float, float] = (0.0, 1.0)

    def positions(self, mode: str) -> Array:
        """Return where each element of the result lies in the input."""
        index, last, scale = np.arange(self.size, dtype=np.float64), self.length - 1, self.scale
        along = index / (self.size - 1) if self.size > 1 else None
        centres = (index + 0.5) / scale - 0.5
        match mode:
            case "half_pixel":
                return centres
            case "half_pixel_symmetric":
                return centres + self.length / 2 * (1 - self.size / (scale * self.length))
            case "pytorch_half_pixel":
                return centres if self.size > 1 else index
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index if along is None else along * last
            case "tf_crop_and_resize":
                start, end = self.region
                return (start + (index + 0.5 if along is None else along) * (end - start)) * last
        raise ValueError(f"the coordinate transformation {mode!r} is unknown")


@translates("Resize", "Upsample", takes=Takes.SAMPLED)
def resize(op: Operator, x: Tensor, *parameters: Tensor | None) -> Tensor:
    is_old = op.node.type == "Upsample" or op.opset < 11
    given = [None] * is_old + [p if p and p.info.size else None for p in parameters]
    region, scales, sizes = filled(given, 3)
    coordinates = "asymmetric" if is_old else op["coordinate_transformation_mode"]
    cropping = coordinates == "tf_crop_and_resize"
    if is_symbolic(x.shape) and (y := _enlarged(op, x, scales, sizes, coordinates, is_old)):
        return y
    axes = _resized_axes(op, x, region if cropping else None, scales, sizes)
    mode = op.choice("mode", "nearest", "linear", "bilinear", "cubic")
    shape = tuple(axes[i].size if i in axes else length for i, length in enumerate(x.shape))
    if 0 in shape and DYNAMIC not in shape:
        return op.zeros(shape, x.dtype)
    require(
        all(axis.length > 0 and axis.size > 0 for axis in axes.values()),
        "the lengths that it changes must be known and positive",
    )
    for axis in axes.values():
        op.reserve_table([axis.size])
    if mode == "nearest":
        rounding = {
            index: ("floor" if axis.scale >= 1 else "ceil") if is_old else op["nearest_mode"]
            for index, axis in axes.items()
        }
        reads = {i: _nearest(axis, coordinates, rounding[i]) for i, axis in axes.items()}
    else:
        reads = {index: axis.positions(coordinates) for index, axis in axes.items()}
    filtered = op.get("antialias") and any(axis.scale < 1 for axis in axes.values())
    plain = mode != "cubic" and not filtered and not cropping
    if plain and axes and (layer := _as_layer(x, reads, mode == "nearest")):
        image = op.unsqueeze(x, 2) if x.info.rank == 3 else x
        return op.squeeze(op.emit(layer, image), *[2] * (x.info.rank == 3))
    y = x
    if axes and mode != "nearest" and not x.dtype.is_float:
        y = op.cast(x, DataType.FLOAT32 if x.dtype.numpy.itemsize <= 2 else DataType.FLOAT64)
    for index, axis in axes.items():
        if mode == "nearest":
            y = op.gather(y, reads[index], index)
        else:
            y = _interpolate(op, y, index, axis, reads[index])
    for index, axis in axes.items() if cropping else ():
        positions = axis.positions(coordinates).reshape([-1] + [1] * (x.info.rank - index - 1))
        inside = op.constant((positions >= 0) & (positions <= axis.length - 1))
        y = op.select(inside, y, op["extrapolation_value"])
    if y.dtype is not x.dtype and x.dtype.is_integer:
        limits = np.iinfo(x.dtype.numpy)
        # The largest 64-bit integer rounds up as a float, to one that the cast would wrap.
        highest = min(limits.max, math.nextafter(limits.max + 1, 0))
        y = op.activate(
            ActivationFunction.CLIP, op.unary(UnaryOperation.ROUND, y), limits.min, highest
        )
    return op.cast(y, x.dtype)


def _enlarged(
    op: Operator, x: Tensor, scales: Tensor | None, sizes: Tensor | None, mode: str, is_old: bool
) -> Tensor | None:
    """Scale an image of symbolic size by whole numbers. Return None for any other resizing.

    The positions then repeat along each axis, so a sample image shows which layer reads them.
    """
    if op.get("axes") or op.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if op["mode"] == "cubic" or mode not in ("asymmetric", "half_pixel", "pytorch_half_pixel"):
        return None
    if (counts := op.integers(sizes)) is None:
        factors = op["scales"] if scales is None else op.draft.value(scales).ravel().tolist()
    else:
        factors = [hint(m) / max(hint(n), 1) for m, n in zip(counts, x.shape, strict=True)]
    if not all(factor >= 1 and float(factor).is_integer() for factor in factors):
        return None
    shape = [int(factor) * length for factor, length in zip(factors, x.shape, strict=True)]
    axes = {i: _Axis(_SAMPLE, _SAMPLE * int(f), f) for i, f in enumerate(factors) if f != 1}
    if not axes or counts not in (None, shape):
        return None
    is_nearest, rounding = op["mode"] == "nearest", "floor" if is_old else op.get("nearest_mode")
    reads = {
        index: _nearest(axis, mode, rounding) if is_nearest else axis.positions(mode)
        for index, axis in axes.items()
    }
    sample = Tensor(x.name, x.info.with_shape([_SAMPLE] * x.info.rank))
    layer = _as_layer(sample, reads, is_nearest)
    if layer is None or layer.coordinates is ResizeCoordinates.ALIGN_CORNERS:
        return None
    image = op.unsqueeze(x, 2) if x.info.rank == 3 else x
    y = op.emit(evolve(layer, size=[1, *shape[2:]][-2:]), image)
    return op.squeeze(y, *[2] * (x.info.rank == 3))


def _resized_axes(
    op: Operator, x: Tensor, region: Tensor | None, scales: Tensor | None, sizes: Tensor | None
) -> dict[int, _Axis]:
    """Return the axes that change."""
    along = [normalize_axis(axis, x.info.rank) for axis in op.get("axes") or range(x.info.rank)]
    lengths = [x.shape[axis] for axis in along]
    counts: Sequence[int]
    if sizes is not None:
        # A size that is known only at run time must be a dynamic length that stays unchanged.
        stated = op.read_shape(sizes) if x.info.is_dynamic else op.integers(sizes) or []
        require(len(stated) == len(along), f"it has {len(stated)} sizes for {len(along)} axes")
        counts = [DYNAMIC if count is None else count for count in stated]
        factors = [
            count / length if length and count is not length else 1
            for count, length in zip(counts, lengths, strict=True)
        ]
        policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(along)
            counts = [math.floor(factors[0] * length + 0.5) for length in lengths]
    else:
        factors = op["scales"] if scales is None else op.draft.value(scales).ravel().tolist()
        require(len(factors) == len(along), f"it has {len(factors)} scales for {len(along)} axes")
        counts = [
            n if f == 1 else int(np.float32(f * n)) for f, n in zip(factors, lengths, strict=True)
        ]
    bounds = [0, 1] if region is None else op.draft.value(region).astype(np.float64)
    regions = np.broadcast_to(np.reshape(bounds, (2, -1)).T, (len(along), 2)).tolist()
    return {
        index: _Axis(length, count, factor, (start, end))
        for index, length, count, factor, (start, end) in zip(
            along, lengths, counts, factors, regions, strict=True
        )
        if (factor, start, end) != (1, 0, 1) or (length == 0 and count != 0)
    }


def _nearest(axis: _Axis, coordinates: str, rounding: str) -> Array:
    # At float32 precision, a position that is meant to be a tie or a whole number is one.
    positions = axis.positions(coordinates).astype(np.float32)
    ways = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }
    require(rounding in ways, f"the nearest mode {rounding!r} is unknown")
    return np.asarray(np.clip(ways[rounding], 0, axis.length - 1), np.int64)


def _as_layer(x: Tensor, reads: dict[int, Array], nearest: bool) -> Resize | None:
    """Find the layer that reads the same positions, if there is one."""
    if (
        x.info.rank not in (3, 4)
        or min(reads) < 2
        or x.dtype.is_integer
        or x.dtype is DataType.BOOLEAN
    ):
        return None
    size = [len(reads[i]) if i in reads else x.shape[i] for i in range(2, x.info.rank)]
    for coordinates in ResizeCoordinates:
        agrees = functools.partial(_reads_the_same, coordinates=coordinates, nearest=nearest)
        if all(agrees(positions, x.shape[index]) for index, positions in reads.items()):
            return Resize(
                size=[1, *size][-2:],
                method=ResizeMethod.NEAREST if nearest else ResizeMethod.BILINEAR,
                coordinates=coordinates,
                data_layout=DataLayout.NCHW,
            )
    return None


def _reads_the_same(
    positions: Array, length: int, coordinates: ResizeCoordinates, nearest: bool
) -> bool:
    axis, mode = _Axis(length, len(positions), len(positions) / length), coordinates.name.lower()
    if nearest:
        rounding = "floor" if mode == "asymmetric" else "round_prefer_ceil"
        return np.array_equal(positions, _nearest(axis, mode, rounding))
    ours, theirs = np.clip([axis.positions(mode), positions], 0, length - 1)
    return bool(np.allclose(ours, theirs, rtol=0, atol=1e-6))


def _interpolate(op: Operator, x: Tensor, index: int, axis: _Axis, positions: Array) -> Tensor:
    """Resample one axis, as a weighted sum of the elements around each position."""
    cubic = op["mode"] == "cubic"
    squeeze = min(axis.scale, 1) if op.get("antialias") else 1
    radius = math.ceil((2 if cubic else 1) / squeeze)
    op.reserve_table([axis.size, 2 * radius])
    taps = np.floor(positions)[:, None] + np.arange(1 - radius, 1 + radius)
    d = abs(taps - positions[:, None]) * squeeze
    if cubic:
        a = op["cubic_coeff_a"]
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        weights = np.select([d <= 1, d < 2], [near, far])
    else:
        weights = np.maximum(1 - d, 0)
    if op.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < axis.length)
    weights /= weights.sum(1, keepdims=True)
    around = op.gather(x, np.clip(taps, 0, axis.length - 1), index)
    weights = weights.reshape(weights.shape + (1,) * (x.info.rank - index - 1))
    return op.reduce(ReduceOperation.SUM, op.mul(around, weights), [index + 1])


@translates("GridSample", stand_in=True)
def grid_sample(op: Operator, x: Tensor, grid: Tensor) -> tuple[Tensor, ...]:
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    op.choice("padding_mode", "zeros", "border", "reflection")
    require(
        grid.info.rank == x.info.rank == grid.shape[-1] + 2
        and may_equal(x.shape[:1], grid.shape[:1]),
        f"a grid {list(grid.shape)} does not fit an input {list(x.shape)}",
    )
    output = x.info.with_shape(x.shape[:2] + grid.shape[1:-1])
    return op.stand_in([x, grid], output, mode=mode.removeprefix("bi"))


@translates("RoiAlign", stand_in=True)
def roi_align(op: Operator, x: Tensor, boxes: Tensor, images: Tensor) -> tuple[Tensor, ...]:
    op.choice("mode", "avg", "max")
    size = op["output_height"], op["output_width"]
    require(
        x.info.rank == 4
        and may_equal(boxes.shape, (*images.shape, 4))
        and images.info.rank == 1
        and min(size) > 0,
        f"cannot take boxes {list(boxes.shape)} from {list(x.shape)} at the size {size}",
    )
    output = x.info.with_shape((boxes.shape[0], x.shape[1], *size))
    # Opset 10 lacks the attribute, and does not do what later became its default.
    mode = op.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    return op.stand_in([x, boxes, images], output, coordinate_transformation_mode=mode)
