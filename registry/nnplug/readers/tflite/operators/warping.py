"""MediaPipe's custom operators that crop features around landmarks, and map the results back.

A transform is a `[1, 4, 4]` matrix, of which only `[[a, b, _, x], [c, d, _, y]]` takes part.
"""

import math
from typing import Any, Final

import numpy as np

from nnplug.readers.tflite.custom_options import read_map
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    Array,
    BatchMatMul,
    BinaryOperation,
    ComparisonOperation,
    Concat,
    DataType,
    ReduceOperation,
    Select,
    Tensor,
    UnaryOperation,
)

_SIZE_OPTIONS: Final[dict[str, Any]] = {"output_height": 0, "output_width": 0}
_CROP_OPTIONS: Final = _SIZE_OPTIONS | {
    "subset_idxs": (),
    "left_rotation_idx": 0,
    "right_rotation_idx": 0,
    "target_rotation_radians": 0.0,
    "scale_x": 1.0,
    "scale_y": 1.0,
    "multiplier": 1.0,
}


def _size(op: Operation, options: dict[str, Any]) -> tuple[int, int]:
    """Return the crop's width and height."""
    size = options["output_width"], options["output_height"]
    op.require(min(size) >= 1, "output_width and output_height must be at least 1")
    return size


@reads("Landmarks2TransformMatrix", custom=True, version=2, note="version 2")
def landmarks_to_matrix(op: Operation) -> Tensor:
    """Give the transform from a crop's pixels to the rotated box around some landmarks."""
    options = read_map(op.operator.custom_options, _CROP_OPTIONS)
    size, points = _size(op, options), op.take(op.reshape(op.input(), (-1, 3)), 1, slice(2))
    ends = options["left_rotation_idx"], options["right_rotation_idx"]
    subset = options["subset_idxs"]
    op.require(
        subset and all(0 <= index < points.shape[0] for index in (*ends, *subset)),
        f"it names no landmark, or one that is not among the {points.shape[0]}",
    )
    op.require(options["multiplier"] == 1, "a multiplier other than 1 is not supported")
    left, right = (op.take(points, 0, slice(index, index + 1)) for index in ends)
    turn = _rotation(op, op.sub(right, left), -options["target_rotation_radians"])

    upright = op.emit(
        BatchMatMul(), op.gather(points, op.constant(subset, DataType.SIGNED32)), turn
    )
    low, high = (op.reduce(ReduceOperation[end], upright, [0]) for end in ("MIN", "MAX"))
    extent = op.mul(op.sub(high, low), [options["scale_x"], options["scale_y"]])
    corner = op.reshape(op.mul(op.sub(op.add(low, high), extent), 0.5), (2, 1))
    linear = op.mul(turn, op.div(extent, size))
    columns = linear, op.like(turn, np.zeros((2, 1))), op.emit(BatchMatMul(), turn, corner)
    matrix = op.main(Concat(0), op.concat(columns, 1), op.like(turn, np.eye(4)[2:]))
    return op.reshape(matrix, (1, 4, 4))


def _rotation(op: Operation, direction: Tensor, radians: float) -> Tensor:
    """Give the matrix that rotates by the angle of a `[1, 2]` direction, and by `radians` more."""
    total = op.reduce(ReduceOperation.SUM, op.mul(direction, direction), [1])
    length = op.unary(UnaryOperation.SQRT, total)
    unit = op.select(
        op.compare(ComparisonOperation.GREATER, length, 0),
        op.div(direction, length),
        op.like(direction, [1, 0]),
    )
    cos, sin = math.cos(radians), math.sin(radians)
    entries = op.like(unit, [[cos, -sin, sin, cos], [-sin, -cos, cos, -sin]])
    return op.reshape(op.emit(BatchMatMul(), unit, entries), (2, 2))


def _transform(op: Operation, points: Tensor) -> Tensor:
    """Apply the operator's second input to points whose last axis is x and y."""
    rows = op.take(op.reshape(op.input(1), (4, 4)), 0, slice(2))
    linear = op.transpose(op.take(rows, 1, slice(2)), (1, 0))
    shift = op.reshape(op.take(rows, 1, slice(3, 4)), [2])
    return op.add(op.emit(BatchMatMul(), points, linear), shift)


@reads("TransformLandmarks", custom=True, version=2, note="version 2")
def transform_landmarks(op: Operation) -> Tensor:
    points = op.input()
    op.require(points.shape[2:] in [(2,), (3,)], f"the landmarks are {points.info}")
    moved = _transform(op, op.take(points, 2, slice(2)))
    if points.shape[2] == 2:
        return moved
    return op.main(Concat(2), moved, op.take(points, 2, slice(2, 3)))


@reads("TransformTensorBilinear", custom=True, version=2, note="version 2")
def transform_tensor(op: Operation) -> Tensor:
    image = op.input()
    width, height = _size(op, read_map(op.operator.custom_options, _SIZE_OPTIONS))
    op.translation.reserve(40 * width * height, op.name)
    centres: Array = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
    points = op.sub(_transform(op, op.like(image, centres[None])), 0.5)
    within = op.binary(
        BinaryOperation.AND,
        op.compare(ComparisonOperation.GREATER_OR_EQUAL, points, 0),
        op.compare(ComparisonOperation.LESS_OR_EQUAL, points, np.array(image.shape[2:0:-1]) - 1),
    )
    inside = op.reduce(ReduceOperation.MIN, within, [3], keep_dims=True)
    return op.main(Select(), inside, _sample(op, image, points), op.like(image, 0))


@reads("Resampler", custom=True)
def resampler(op: Operation) -> Tensor:
    return _sample(op, op.input(0), op.input(1))


def _sample(op: Operation, image: Tensor, points: Tensor) -> Tensor:
    """Interpolate at `[batch, row, column, 2]` points, with zeros all round the image."""
    batch, height, width, channels = op.static_shape(image)
    op.require(
        points.info.rank == 4 and points.shape[::3] == (batch, 2) and image.dtype.is_float,
        f"points {points.info} do not go with an image {image.info}",
    )
    # A border of zeros gives every point, once it is clamped, four pixels to read.
    rows, columns = height + 3, width + 3
    padded = op.pad(image, [(1, 2), (1, 2), (0, 0)])
    pixels = op.reshape(padded, (batch * rows * columns, channels))
    points = op.maximum(points, -1)
    points = op.minimum(points, [width, height])
    whole = op.unary(UnaryOperation.FLOOR, points)
    fraction = op.sub(points, whole)
    across, down = (op.take(fraction, 3, slice(i, i + 1)) for i in (0, 1))
    steps = op.mul(op.add(op.cast(whole, DataType.SIGNED32), 1), [1, columns])
    starts = op.mul(op.positions(batch, 0, 3), rows * columns)
    first = op.add(op.reduce(ReduceOperation.SUM, steps, [3]), starts)

    def between(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        return op.add(a, op.mul(op.sub(b, a), weight))

    a, b, c, d = (op.gather(pixels, op.add(first, i)) for i in (0, 1, columns, columns + 1))
    return between(between(a, b, across), between(c, d, across), down)
