"""Operators that read or write at positions that are themselves data."""

import math
from typing import Final

import numpy as np

from nnplug.readers.tflite.operation import Operation, merged
from nnplug.readers.tflite.operators.elementwise import clamp
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    DYNAMIC,
    BinaryOperation,
    BroadcastTo,
    ComparisonOperation,
    DataType,
    Gather,
    Reduce,
    ReduceOperation,
    Select,
    Tensor,
    TensorInfo,
)

_SEGMENT_REDUCTIONS: Final = {
    "SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def _indices(op: Operation, index: int) -> Tensor:
    x = op.input(index)
    return x if x.dtype is DataType.SIGNED64 else op.cast(x, DataType.SIGNED32)


def _offset(op: Operation, indices: Tensor, rows: Tensor, row_length: int) -> Tensor:
    """Turn indices within rows into indices of the rows laid end to end."""
    starts = op.binary(BinaryOperation.MUL, op.cast(rows, indices.dtype), row_length)
    return op.binary(BinaryOperation.ADD, indices, starts)


@reads("GATHER", by_parts=True)
def gather(op: Operation) -> Tensor:
    x, indices = op.input(), _indices(op, 1)
    axis, leading = op.axis(op.option("axis"), x.info.rank), op.option("batch_dims")
    leading += indices.info.rank if leading < 0 else 0
    if leading == 0:
        return op.main(Gather(axis), x, indices)
    shape = op.static_shape(x)
    op.require(
        0 < leading <= axis and shape[:leading] == indices.shape[:leading],
        f"the input and the indices do not share {leading} axes before axis {axis}",
    )
    result = shape[:axis] + indices.shape[leading:] + shape[axis + 1 :]
    batches, rows = math.prod(shape[:leading]), math.prod(shape[leading:axis])
    indices = op.reshape(indices, (batches, 1, merged(indices.shape[leading:])))
    row = op.reshape(op.positions(batches * rows), (batches, rows, 1))
    table = op.reshape(x, (batches * rows * shape[axis], math.prod(shape[axis + 1 :])))
    return op.reshape(op.main(Gather(), table, _offset(op, indices, row, shape[axis])), result)


@reads("GATHER_ND", note="as a gather from merged axes")
def gather_nd(op: Operation) -> Tensor:
    x, indices = op.input(), _indices(op, 1)
    depth = indices.shape[-1]
    op.require(
        0 < depth <= x.info.rank and DYNAMIC not in x.shape[1:depth],
        f"indices of {depth} numbers do not fit {list(x.shape)}",
    )
    strides = [math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)]
    terms = op.binary(BinaryOperation.MUL, indices, strides)
    flat = op.add(Reduce(ReduceOperation.SUM, [-1]), terms)
    return op.main(Gather(), op.reshape(x, (merged(x.shape[:depth]), *x.shape[depth:])), flat)


@reads("EMBEDDING_LOOKUP", note="a quantized table stays so; only the rows read become floats")
def embedding_lookup(op: Operation) -> Tensor:
    indices, table = _indices(op, 0), op.input(1)
    code = table.info.quantization
    if code is None or not op.outputs[0].dtype.is_float:
        return op.main(Gather(), table, indices)
    op.require(code.axis in (None, 0), "the table's scales do not follow its rows")
    # The kernel reads every table as symmetric int8, even one that is labelled uint8.
    rows = op.cast(op.main(Gather(), op.cast(table, DataType.SIGNED8), indices), DataType.FLOAT32)
    scales = op.constant(code.broadcast(table.info.rank)[0].astype(np.float32))
    scales = op.add(Gather(), scales, indices) if code.per_channel else scales
    return op.binary(BinaryOperation.MUL, rows, scales)


@reads("REVERSE_SEQUENCE", note="as a gather")
def reverse_sequence(op: Operation) -> Tensor:
    x = op.input()
    shape, rank = op.static_shape(x), x.info.rank
    axes = [op.axis(op.option(name), rank) for name in ("batch_dim", "seq_dim")]
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    batch, steps = (shape[axis] for axis in axes)
    lengths = op.reshape(op.cast(op.input(1), DataType.SIGNED32), (batch, 1))
    time = op.positions(steps)
    mirrored = op.binary(BinaryOperation.SUB, op.binary(BinaryOperation.SUB, lengths, 1), time)
    source = op.add(Select(), op.compare(ComparisonOperation.LESS, time, lengths), mirrored, time)
    x = op.transpose(x, order)
    table = op.reshape(x, (batch * steps, *x.shape[2:]))
    y = op.main(Gather(), table, _offset(op, source, op.positions(batch, 0, 2), steps))
    return op.transpose(y, map(order.index, range(rank)))


@reads("ONE_HOT", note="as a comparison and a select")
def one_hot(op: Operation) -> Tensor:
    indices = _indices(op, 0)
    rank = indices.info.rank + 1
    axis = op.axis(op.option("axis"), rank)
    classes = op.cast(op.positions(op.scalar(1), axis, rank), indices.dtype)
    indices = op.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = op.compare(ComparisonOperation.EQUAL, indices, classes)
    return op.main(Select(), hot, op.reshape(op.input(2), ()), op.reshape(op.input(3), ()))


@reads("MATRIX_DIAG", "MATRIX_SET_DIAG", note="as a select")
def matrix_diagonal(op: Operation) -> Tensor:
    if op.kind == "MATRIX_DIAG":
        diagonal, rest = op.input(), op.like(op.input(), 0)
        rows = columns = diagonal.shape[-1]
    else:
        rest, diagonal = op.input(0), op.input(1)
        rows, columns = rest.shape[-2:]
    on = op.compare(ComparisonOperation.EQUAL, op.positions(rows, 0, 2), op.positions(columns))
    length = diagonal.shape[-1]
    lying = (length, 1) if length == rows else (1, length)
    return op.main(Select(), on, op.reshape(diagonal, diagonal.shape[:-1] + lying), rest)


@reads("DYNAMIC_UPDATE_SLICE", note="as gathers and a select")
def dynamic_update_slice(op: Operation) -> Tensor:
    x, update, starts = op.input(0), op.input(1), _indices(op, 2)
    inside = op.constant(np.True_)
    for axis, (whole, part) in enumerate(zip(op.static_shape(x), update.shape, strict=True)):
        op.require(part <= whole, f"{list(update.shape)} does not fit in {list(x.shape)}")
        if part == 0:
            return x
        if part == whole:
            continue
        start = clamp(op, op.slice(starts, slice(axis, axis + 1)), 0, whole - part)
        offset = op.binary(
            BinaryOperation.SUB, op.positions(whole), op.cast(start, DataType.SIGNED32)
        )
        nearest = clamp(op, offset, 0, part - 1)
        update = op.add(Gather(axis), update, nearest) if part > 1 else update
        covered = op.compare(ComparisonOperation.EQUAL, offset, nearest)
        covered = op.reshape(covered, (whole, *[1] * (x.info.rank - axis - 1)))
        inside = op.binary(BinaryOperation.AND, inside, covered)
    return op.main(Select(), inside, op.cast(update, x.dtype, x.info.quantization), x)


@reads("WHERE", note="as ONNX's NonZero")
def where(op: Operation) -> Tensor:
    x = op.stored(op.input())
    (found,) = op.onnx("NonZero", [x], [TensorInfo((x.info.rank, DYNAMIC), DataType.SIGNED64)])
    return op.transpose(found, (1, 0))


def scatter(op: Operation, base: Tensor, indices: Tensor, updates: Tensor, how: str) -> Tensor:
    """Add ONNX's ScatterND, with `how` as its reduction."""
    depth = indices.shape[-1]
    expected = indices.shape[:-1] + base.shape[depth:]
    op.require(
        depth <= base.info.rank and updates.shape == expected and updates.dtype is base.dtype,
        f"the updates are {updates.info}, not {base.dtype.name}{list(expected)}",
    )
    inputs = [base, op.cast(indices, DataType.SIGNED64), updates]
    return op.onnx("ScatterND", inputs, [base.info], reduction=how)[0]


@reads("SCATTER_ND", may_fail=True, note="as ONNX's ScatterND")
def scatter_nd(op: Operation) -> Tensor:
    updates = op.dequantize(op.input(1))
    return scatter(op, op.full(op.integers(2), updates), op.input(0), updates, "add")


@reads("SPARSE_TO_DENSE", may_fail=True, note="as ONNX's ScatterND")
def sparse_to_dense(op: Operation) -> Tensor:
    indices, values = op.input(0), op.stored(op.input(2))
    if indices.info.rank < 2:
        indices = op.reshape(indices, (merged(indices.shape), 1))
    if values.info.rank == 0:
        values = op.add(BroadcastTo(op.static_shape(indices)[:1]), values)
    base = op.add(BroadcastTo(op.integers(1)), op.stored(op.input(3)))
    return scatter(op, base, indices, values, "none")


@reads(*_SEGMENT_REDUCTIONS, note="as ONNX's ScatterND")
def segment_reduce(op: Operation) -> Tensor:
    x, ids, how = op.input(0), _indices(op, 1), _SEGMENT_REDUCTIONS[op.kind]
    if op.kind == "SEGMENT_SUM":
        count = int(op.translation.builder.value(op.input(1)).max(initial=-1)) + 1
    else:
        count = op.scalar(2)
    limits = np.finfo(x.dtype.numpy) if x.dtype.is_float else np.iinfo(x.dtype.numpy)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[how]
    # Rows with a negative id are dropped, by way of a spare segment at the end.
    base = op.full((count + 1, *x.shape[ids.info.rank :]), x, neutral)
    ids = op.reshape(clamp(op, ids, -1, count), (*ids.shape, 1))
    return op.slice(scatter(op, base, ids, x, how), slice(count))
