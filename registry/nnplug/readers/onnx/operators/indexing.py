"""Operators that read or write at computed positions, and those that choose positions."""

import numpy as np

from nnplug.graphs import compositions
from nnplug.graphs.shapes import may_equal, normalize_axis, strides, with_length
from nnplug.graphs.stand_ins import standard
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug_spec import (
    DYNAMIC,
    Array,
    BinaryOperation,
    CacheUpdate,
    ComparisonOperation,
    DataType,
    Shape,
    Tensor,
    TensorInfo,
)


@translates("Gather", takes=Takes.MOVED)
def gather(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.info.rank)
    if indices.value is not None and x.shape[axis] != DYNAMIC:
        low, high = int(indices.value.min(initial=0)), int(indices.value.max(initial=-1))
        is_inside = -x.shape[axis] <= low and high < x.shape[axis]
        require(is_inside, f"an index lies outside an axis of length {x.shape[axis]}")
    return op.gather(x, indices, axis)


@translates("GatherElements")
def gather_elements(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.info.rank)
    _require_element_indices(x, indices, axis)
    if x.info.is_dynamic or indices.info.is_dynamic:
        return op.stand_in([x, indices], x.info.with_shape(indices.shape))[0]
    return take_along(op, x, indices, axis)


def take_along(op: Operator, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather as `numpy.take_along_axis` does, by positions in the flattened input."""
    op.reserve_table(indices.shape)
    steps = strides(x.shape)
    starts = op.indices(0)
    for other, length in enumerate(indices.shape):
        if other != axis:
            starts = op.add(starts, op.mul(op.positions(length, other, len(steps)), steps[other]))
    offsets = op.mul(_from_start(op, indices, x.shape[axis]), steps[axis])
    return op.gather(op.reshape(x, [x.info.size]), op.add(offsets, starts))


@translates("GatherND")
def gather_nd(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    batch, end = op.get("batch_dims", 0), op.get("batch_dims", 0) + indices.shape[-1]
    require(
        0 <= batch < indices.info.rank and batch < end <= x.info.rank,
        f"indices {list(indices.shape)} do not fit an input {list(x.shape)}",
    )
    if x.info.is_dynamic or indices.info.is_dynamic:
        return op.stand_in([x, indices], x.info.with_shape(indices.shape[:-1] + x.shape[end:]))[0]
    indices = _from_start(op, indices, np.array(x.shape[batch:end]))
    return compositions.gather_nd(op, x, indices, batch)


@translates("ScatterElements", "Scatter", stand_in=True)
def scatter_elements(op: Operator, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.info.rank)
    _require_element_indices(x, indices, axis)
    _require_updates(op, x, updates, indices.shape)
    if op.node.type == "Scatter":
        return op.at_run_time("ScatterElements", [x, indices, updates], x.info, axis=axis)
    return op.stand_in([x, indices, updates], x.info)[0]


@translates("ScatterND", stand_in=True)
def scatter_nd(op: Operator, x: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, ...]:
    depth = indices.shape[-1]
    require(0 <= depth <= x.info.rank, f"indices of {depth} numbers do not fit {list(x.shape)}")
    _require_updates(op, x, updates, indices.shape[:-1] + x.shape[depth:])
    return op.stand_in([x, indices, updates], x.info)


@translates("TensorScatter")
def tensor_scatter(op: Operator, cache: Tensor, update: Tensor, at: Tensor | None = None) -> Tensor:
    rank = cache.info.rank
    axis = normalize_axis(op["axis"], rank)
    require(axis > 0, "it cannot write along the batch axis")
    positions = op.positions(update.shape[axis], axis, rank)
    if at is not None:
        positions = op.add(positions, op.unsqueeze(at, *range(1, rank)))
    if is_circular := op.choice("mode", "linear", "circular") == "circular":
        positions = op.binary(BinaryOperation.FLOOR_MOD, positions, cache.shape[axis])
    inputs = [cache, op.broadcast_to(positions, update.shape), update]
    scatter = standard("ScatterElements", [x.info for x in inputs], [cache.info], {"axis": axis})
    if not is_circular and not cache.info.is_dynamic:
        start = op.cast(at, DataType.SIGNED32) if at else op.lengths([0])
        if not op.builder.prefers(scatter, inputs, CacheUpdate(axis), [cache, update, start]):
            return op.emit(CacheUpdate(axis), cache, update, start)
    return op.emit(scatter, *inputs)


@translates("ReverseSequence")
def reverse_sequence(op: Operator, x: Tensor, lengths: Tensor) -> Tensor:
    time = op.choice("time_axis", 0, 1)
    require(op["batch_axis"] == 1 - time, "time and batch must be the first two axes")
    return compositions.reverse_sequence(op, x, lengths, 1 - time, time)


@translates("Trilu")
def triangle(op: Operator, x: Tensor, k: Tensor | None = None) -> Tensor:
    rows, columns = x.shape[-2:]
    require(DYNAMIC not in (rows, columns), "the matrices' size depends on data")
    above = op.sub(op.positions(columns), op.positions(rows, 0, 2))
    side = (
        ComparisonOperation.GREATER_OR_EQUAL if op["upper"] else ComparisonOperation.LESS_OR_EQUAL
    )
    return op.select(op.compare(side, above, op.reshape(k, ()) if k else 0), x, 0)


@translates("TopK", stand_in=True)
def top_k(op: Operator, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = normalize_axis(op["axis"], x.info.rank)
    k = op.reshape(k, [1]) if k else op.indices([op["k"]])
    (count,) = op.read_shape(k)
    require(
        count is None or (count >= 0 and (x.shape[axis] == DYNAMIC or count <= x.shape[axis])),
        f"cannot take {count} of {x.shape[axis]} elements",
    )
    shape = with_length(x.shape, axis, DYNAMIC if count is None else count)
    return op.stand_in([x, k], x.info.with_shape(shape), _indices(*shape))


@translates("NonZero", stand_in=True)
def non_zero(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    return op.stand_in([x], _indices(x.info.rank, DYNAMIC))


@translates("Compress", stand_in=True)
def compress(op: Operator, x: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
    require(condition.info.rank == 1, "the condition must have one axis")
    return op.stand_in([x, condition], x.info.with_shape(_some_along_axis(op, x)))


@translates("Unique", stand_in=True)
def unique(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    whole = DYNAMIC if x.info.is_dynamic else x.info.size
    values = x.info.with_shape(_some_along_axis(op, x))
    inverse = _indices(whole if op.get("axis") is None else x.shape[op["axis"]])
    return op.stand_in([x], values, _indices(DYNAMIC), inverse, _indices(DYNAMIC))


@translates("NonMaxSuppression", stand_in=True)
def non_max_suppression(
    op: Operator, boxes: Tensor, scores: Tensor, *limits: Tensor | None
) -> tuple[Tensor, ...]:
    require(
        boxes.info.rank == scores.info.rank == 3
        and may_equal(boxes.shape, (scores.shape[0], scores.shape[2], 4)),
        f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}",
    )
    return op.stand_in([boxes, scores, *limits], _indices(DYNAMIC, 3))


def _indices(*shape: int) -> TensorInfo:
    return TensorInfo(shape, DataType.SIGNED64)


def _some_along_axis(op: Operator, x: Tensor) -> Shape:
    if op.get("axis") is None:
        return (DYNAMIC,)
    return with_length(x.shape, normalize_axis(op["axis"], x.info.rank), DYNAMIC)


def _from_start(op: Operator, indices: Tensor, lengths: Array | int) -> Tensor:
    return op.binary(BinaryOperation.FLOOR_MOD, op.cast(indices, DataType.SIGNED64), lengths)


def _require_element_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    require(
        indices.dtype.is_integer
        and indices.info.rank == x.info.rank
        and all(i == axis or whole == DYNAMIC or n <= whole for i, (n, whole) in pairs),
        f"indices {indices.info} do not fit an input {list(x.shape)}",
    )


def _require_updates(op: Operator, x: Tensor, updates: Tensor, shape: Shape) -> None:
    op.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    require(
        updates.dtype is x.dtype and may_equal(updates.shape, shape),
        f"the updates are {updates.info}, not {x.info.with_shape(shape)}",
    )
