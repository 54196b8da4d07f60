"""StableHLO's operators on windows and indices, and TFLite's DILATE and REDUCE_WINDOW.

StableHLO's elementwise operators are in `elementwise`, and its control flow is in `control`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Final

from nnplug.readers.tflite.operation import Operation, UnreadableError
from nnplug.readers.tflite.operators.elementwise import clamp
from nnplug.readers.tflite.operators.indexing import scatter
from nnplug.readers.tflite.operators.movement import pad_with
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    BinaryOperation,
    ComparisonOperation,
    DataType,
    Gather,
    Reduce,
    ReduceOperation,
    Shape,
    Tensor,
)

_COMBINERS: Final = {
    **dict.fromkeys(["ADD", "STABLEHLO_ADD"], "add"),
    **dict.fromkeys(["MUL", "STABLEHLO_MULTIPLY"], "mul"),
    **dict.fromkeys(["MINIMUM", "STABLEHLO_MINIMUM", "LOGICAL_AND", "STABLEHLO_AND"], "min"),
    **dict.fromkeys(["MAXIMUM", "STABLEHLO_MAXIMUM", "LOGICAL_OR", "STABLEHLO_OR"], "max"),
}
"""ONNX's name for the reduction, by the one operator in a body."""

_REDUCE_FUNCTIONS: Final = {1: "add", 2: "mul", 3: "min", 4: "max", 5: "min", 6: "max"}
"""The same, by the schema's `ReduceWindowFunction`. The last two are ALL and ANY."""

_REDUCTIONS: Final = {
    "add": ReduceOperation.SUM,
    "mul": ReduceOperation.PROD,
    "min": ReduceOperation.MIN,
    "max": ReduceOperation.MAX,
}


def _combiner(op: Operation) -> str:
    """Name the reduction that the operator's body computes. An empty body replaces the value."""
    kinds = [
        inner.kind for inner in op.translation.file.subgraphs[op.operator.subgraphs[0]].operators
    ]
    if not kinds:
        return "none"
    is_bitwise = kinds[0].endswith(("AND", "OR")) and op.input().dtype is not DataType.BOOLEAN
    if len(kinds) > 1 or kinds[0] not in _COMBINERS or is_bitwise:
        raise UnreadableError("its body must be one sum, product, minimum, maximum, AND or OR")
    return _COMBINERS[kinds[0]]


def _dilate(op: Operation, x: Tensor, dilations: Shape, filler: Tensor) -> Tensor:
    """Put `dilation - 1` fillers between neighbours on each axis."""
    for axis, (length, dilation) in enumerate(zip(op.static_shape(x), dilations, strict=True)):
        op.require(dilation >= 1, "dilations must be at least 1")
        if dilation > 1 and length > 1:
            outer, inner = x.shape[:axis], x.shape[axis + 1 :]
            rows = op.reshape(x, (math.prod(outer) * length, 1, math.prod(inner)))
            gaps = op.broadcast_to(filler, (rows.shape[0], dilation - 1, rows.shape[2]))
            x = op.reshape(op.concat([rows, gaps], 1), (*outer, length * dilation, *inner))
            x = op.take(x, axis, slice((length - 1) * dilation + 1))
    return x


def _pad_or_crop(op: Operation, x: Tensor, low: Shape, high: Shape, filler: Tensor) -> Tensor:
    """Pad each edge, or crop it where the amount is negative."""
    sides = list(zip(low, high, strict=True))
    x = pad_with(op, x, [(max(before, 0), max(after, 0)) for before, after in sides], filler)
    return op.pad(x, [(min(before, 0), min(after, 0)) for before, after in sides])


@reads("DILATE", note="as concatenations")
def dilate(op: Operation) -> Tensor:
    return _dilate(op, op.input(0), op.integers(1), op.reshape(op.input(2), ()))


@reads("STABLEHLO_PAD")
def pad(op: Operation) -> Tensor:
    filler = op.reshape(op.input(1), ())
    x = _dilate(op, op.input(0), tuple(n + 1 for n in op.option("interior_padding")), filler)
    return _pad_or_crop(
        op, x, op.option("edge_padding_low"), op.option("edge_padding_high"), filler
    )


def _reduce_windows(
    op: Operation, x: Tensor, how: str | None, window: Shape, strides: Shape, dilations: Shape
) -> Tensor:
    """Reduce one axis at a time, and then combine each result with the initial value."""
    if how not in _REDUCTIONS:
        raise UnreadableError("it names no function to reduce with")
    reduction = _REDUCTIONS[how]
    axes = zip(op.static_shape(x), window, strides, dilations, strict=True)
    for axis, (length, size, stride, dilation) in enumerate(axes):
        op.require(min(size, stride, dilation) >= 1, "windows and strides must be at least 1")
        if size > 1 or stride > 1:
            count = max((length - (size - 1) * dilation - 1) // stride + 1, 0)
            starts = op.mul(op.positions(count, 0, 2), stride)
            taps = op.mul(op.positions(size), dilation)
            windows = op.gather(x, op.add(starts, taps), axis)
            x = op.reduce(reduction, windows, [axis + 1])
    initial = op.broadcast_to(op.reshape(op.input(1), ()), x.shape)
    return op.main(Reduce(reduction, [0]), op.stack([initial, x], 0))


@reads("REDUCE_WINDOW", note="as gathers and reductions")
def reduce_window(op: Operation) -> Tensor:
    how = _REDUCE_FUNCTIONS.get(op.option("reduce_function"))
    return _reduce_windows(op, op.input(), how, *map(op.integers, (2, 3, 4)))


@reads("STABLEHLO_REDUCE_WINDOW", note="of one input, as gathers and reductions")
def stablehlo_reduce_window(op: Operation) -> Tensor:
    x, initial = op.input(0), op.reshape(op.input(1), ())
    window, strides, dilations, base_dilations = (
        op.option(name) or (1,) * x.info.rank
        for name in ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    )
    x = _dilate(op, x, base_dilations, initial)
    if any(padding := op.option("padding", ())):
        x = _pad_or_crop(op, x, padding[::2], padding[1::2], initial)
    return _reduce_windows(op, x, _combiner(op), window, strides, dilations)


def _window_starts(
    op: Operation, axes: Shape, window_axes: Shape
) -> tuple[dict[int, Tensor], list[int]]:
    """Split the index vectors of a gather or scatter into a start for each of the input's `axes`.

    Also return their shape: that of the windows' tensor, with a length of 1 on its `window_axes`.
    """
    indices, vector_axis = op.cast(op.input(1), DataType.SIGNED64), op.option("index_vector_dim")
    if vector_axis == indices.info.rank:
        indices = op.reshape(indices, (*indices.shape, 1))
    shape = list(op.static_shape(indices))
    op.require(shape.pop(vector_axis) == len(axes), f"its indices do not have {len(axes)} numbers")
    for axis in window_axes:
        shape.insert(axis, 1)
    starts = {
        axis: op.reshape(op.take(indices, vector_axis, slice(i, i + 1)), shape)
        for i, axis in enumerate(axes)
    }
    return starts, shape


def _coordinates(
    op: Operation,
    starts: dict[int, Tensor],
    shape: Sequence[int],
    dropped: Shape,
    window_axes: Shape,
) -> list[Tensor]:
    """For each axis of the input, give the position on it of each element of the windows."""
    rank, zero = op.input().info.rank, op.indices(0)
    coordinates = [starts.get(axis, zero) for axis in range(rank)]
    kept = [axis for axis in range(rank) if axis not in dropped]
    for axis, window_axis in zip(kept, window_axes, strict=True):
        offsets = op.positions(shape[window_axis], window_axis, len(shape), zero.dtype)
        coordinates[axis] = op.add(coordinates[axis], offsets)
    return coordinates


def _flat_index(op: Operation, coordinates: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    index = op.indices(0)
    for coordinate, length in zip(coordinates, op.static_shape(op.input()), strict=True):
        index = op.add(op.mul(index, length), coordinate)
    return op.broadcast_to(index, shape)


@reads("STABLEHLO_GATHER", note="as a gather from the flattened input")
def gather(op: Operation) -> Tensor:
    x, sizes = op.input(), op.option("slice_sizes")
    window_axes, dropped = op.option("offset_dims"), op.option("collapsed_slice_dims")
    room = [whole - size for whole, size in zip(op.static_shape(x), sizes, strict=True)]
    op.require(min(room, default=0) >= 0, f"slices of {list(sizes)} do not fit in {list(x.shape)}")
    starts, shape = _window_starts(op, op.option("start_index_map"), window_axes)
    starts = {axis: clamp(op, start, 0, room[axis]) for axis, start in starts.items()}
    window = [size for axis, size in enumerate(sizes) if axis not in dropped]
    for axis, size in zip(window_axes, window, strict=True):
        shape[axis] = size
    index = _flat_index(op, _coordinates(op, starts, shape, dropped, window_axes), shape)
    return op.main(Gather(), op.reshape(x, [x.info.size]), index)


@reads("STABLEHLO_SCATTER", note="of one input, as ONNX's ScatterND")
def stablehlo_scatter(op: Operation) -> Tensor:
    x, updates, window_axes = op.input(0), op.input(2), op.option("update_window_dims")
    shape, size = op.static_shape(updates), x.info.size
    starts, _ = _window_starts(op, op.option("scatter_dims_to_operand_dims"), window_axes)
    coordinates = _coordinates(op, starts, shape, op.option("inserted_window_dims"), window_axes)
    in_range = [
        op.compare(ComparisonOperation.EQUAL, position, clamp(op, position, 0, length - 1))
        for position, length in zip(coordinates, x.shape, strict=True)
    ]
    inside = functools.reduce(functools.partial(op.binary, BinaryOperation.AND), in_range)
    # An update that falls outside is dropped, by sending it to a spare element at the end.
    index = _flat_index(op, coordinates, shape)
    index = op.select(inside, index, size)
    base = op.concat([op.reshape(x, [size]), op.like(x, [0])], 0)
    count = updates.info.size
    result = scatter(
        op, base, op.reshape(index, (count, 1)), op.reshape(updates, [count]), _combiner(op)
    )
    return op.reshape(op.take(result, 0, slice(size)), x.shape)
