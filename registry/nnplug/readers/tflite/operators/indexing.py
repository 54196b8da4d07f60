"""Operators that read or write at positions that are themselves data."""

import math
from typing import Final

import numpy as np
from attrs import evolve

from nnplug.graphs import compositions
from nnplug.graphs.blocks import PackedMatrix
from nnplug.graphs.shapes import normalize_axis, product
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import clamp
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    DYNAMIC,
    BinaryOperation,
    CacheUpdate,
    ComparisonOperation,
    DataType,
    Gather,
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


@reads("GATHER", by_parts=True)
def gather(op: Operation) -> Tensor:
    x, indices = op.input(), _indices(op, 1)
    axis, leading = normalize_axis(op.option("axis"), x.info.rank), op.option("batch_dims")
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
    indices = op.reshape(indices, (batches, 1, product(indices.shape[leading:])))
    row = op.reshape(op.positions(batches * rows, dtype=indices.dtype), (batches, rows, 1))
    table = op.reshape(x, (batches * rows * shape[axis], math.prod(shape[axis + 1 :])))
    return op.reshape(op.main(Gather(), table, op.add(indices, op.mul(row, shape[axis]))), result)


@reads("GATHER_ND", note="as a gather from merged axes")
def gather_nd(op: Operation) -> Tensor:
    return compositions.gather_nd(evolve(op, main_type=Gather), op.input(), _indices(op, 1))


@reads(
    "EMBEDDING_LOOKUP",
    note="a quantized table stays so; only the rows read become floats",
    packed_input=1,
)
def embedding_lookup(op: Operation) -> Tensor:
    if isinstance(matrix := op.value(1), PackedMatrix):
        return matrix.gather(op, _indices(op, 0), op.main)
    indices, table = _indices(op, 0), op.input(1)
    code = table.info.quantization
    if code is None or not op.outputs[0].dtype.is_float:
        return op.main(Gather(), table, indices)
    op.require(code.axis in (None, 0), "the table's scales do not follow its rows")
    # The kernel reads every table as symmetric int8, even one that is labelled uint8.
    rows = op.cast(op.main(Gather(), op.cast(table, DataType.SIGNED8), indices), DataType.FLOAT32)
    scales = op.constant(code.broadcast(table.info.rank)[0].astype(np.float32))
    scales = op.gather(scales, indices) if code.per_channel else scales
    return op.mul(rows, scales)


@reads("REVERSE_SEQUENCE", note="as a gather")
def reverse_sequence(op: Operation) -> Tensor:
    axes = op.option("batch_dim"), op.option("seq_dim")
    return compositions.reverse_sequence(
        evolve(op, main_type=Gather), op.input(), _indices(op, 1), *axes
    )


@reads("ONE_HOT", note="as a comparison and a select")
def one_hot(op: Operation) -> Tensor:
    on, off = (op.reshape(op.input(index), ()) for index in (2, 3))
    indices, depth, axis = _indices(op, 0), op.scalar(1), op.option("axis")
    return compositions.one_hot(evolve(op, main_type=Select), indices, depth, axis, on, off)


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
    placed_shape = (length, 1) if length == rows else (1, length)
    return op.main(Select(), on, op.reshape(diagonal, diagonal.shape[:-1] + placed_shape), rest)


@reads("DYNAMIC_UPDATE_SLICE", note="along one axis a cache update, else gathers and a select")
def dynamic_update_slice(op: Operation) -> Tensor:
    x, update, starts = op.input(0), op.input(1), _indices(op, 2)
    update = op.cast(update, x.dtype, x.info.quantization)
    inside = op.constant(np.True_)
    axes = [axis for axis, (a, b) in enumerate(zip(x.shape, update.shape, strict=True)) if a != b]
    for axis, (whole, part) in enumerate(zip(op.static_shape(x), update.shape, strict=True)):
        op.require(part <= whole, f"{list(update.shape)} does not fit in {list(x.shape)}")
        if part == 0:
            return x
        if part == whole:
            continue
        start = clamp(op, op.take(starts, 0, slice(axis, axis + 1)), 0, whole - part)
        if axes == [axis]:
            flags = Tensor(op.name, TensorInfo(x.shape, DataType.BOOLEAN))
            inputs = x, update, Tensor(op.name, TensorInfo([1], DataType.SIGNED32))
            if not op.builder.prefers(Select(), (flags, x, x), CacheUpdate(axis), inputs):
                return op.main(CacheUpdate(axis), x, update, op.cast(start, DataType.SIGNED32))
        offset = op.sub(op.positions(whole, dtype=start.dtype), start)
        nearest = clamp(op, offset, 0, part - 1)
        update = op.gather(update, nearest, axis) if part > 1 else update
        covered = op.compare(ComparisonOperation.EQUAL, offset, nearest)
        covered = op.reshape(covered, (whole, *[1] * (x.info.rank - axis - 1)))
        inside = op.binary(BinaryOperation.AND, inside, covered)
    return op.main(Select(), inside, update, x)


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
        indices = op.reshape(indices, (product(indices.shape), 1))
    if values.info.rank == 0:
        values = op.broadcast_to(values, op.static_shape(indices)[:1])
    base = op.broadcast_to(op.stored(op.input(3)), op.integers(1))
    return scatter(op, base, indices, values, "none")


@reads(*_SEGMENT_REDUCTIONS, note="as ONNX's ScatterND")
def segment_reduce(op: Operation) -> Tensor:
    x, ids, how = op.input(0), _indices(op, 1), _SEGMENT_REDUCTIONS[op.kind]
    if op.kind == "SEGMENT_SUM":
        count = int(op.builder.value(op.input(1)).max(initial=-1)) + 1
    else:
        count = op.scalar(2)
    limits = np.finfo(x.dtype.numpy) if x.dtype.is_float else np.iinfo(x.dtype.numpy)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[how]
    # Rows with a negative id are dropped, by sending them to a spare segment at the end.
    base = op.full((count + 1, *x.shape[ids.info.rank :]), x, neutral)
    ids = op.reshape(clamp(op, ids, -1, count), (*ids.shape, 1))
    return op.take(scatter(op, base, ids, x, how), 0, slice(count))
