"""Operators that rearrange elements in a pattern that is known at load."""

import itertools
import math
from collections.abc import Sequence

from nnplug.graphs import compositions
from nnplug.graphs.precision import holds_exactly
from nnplug.graphs.shapes import normalize_axis, product, slice_layer, sliced
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    DYNAMIC,
    BinaryOperation,
    Concat,
    DataType,
    Pad,
    PaddingMode,
    Select,
    Shape,
    Splitter,
    StridedSlice,
    Tensor,
    Transpose,
    ViewsDescriptor,
)

_BEYOND = 2**62
"""An index beyond the end of any axis."""


@reads("TRANSPOSE", by_parts=True)
def transpose(op: Operation) -> Tensor:
    x = op.input()
    return op.main(Transpose(normalize_axis(axis, x.info.rank) for axis in op.integers(1)), x)


@reads("CONCATENATION", by_parts=True)
def concatenation(op: Operation) -> Tensor:
    return fused_activation(op, op.main(Concat(op.option("axis")), *op.inputs()))


@reads("PACK", by_parts=True)
def pack(op: Operation) -> Tensor:
    axis = op.option("axis")
    return op.main(Concat(axis), *(op.unsqueeze(x, axis) for x in op.inputs()))


def _split(op: Operation, x: Tensor, axis: int, lengths: Shape) -> tuple[Tensor, ...]:
    op.require(len(lengths) == len(op.outputs), f"it has {len(lengths)} parts for its outputs")
    views = ViewsDescriptor.along(x.shape, axis, lengths)
    if not x.info.is_dynamic:
        return op.main_many(Splitter(views), x)
    return tuple(op.take(x, axis, view[axis]) for view in views.slices)


@reads("SPLIT", by_parts=True)
def split(op: Operation) -> tuple[Tensor, ...]:
    x, count = op.input(1), len(op.outputs)
    axis = normalize_axis(op.scalar(0), x.info.rank)
    return _split(op, x, axis, (x.shape[axis] // count,) * count)


@reads("SPLIT_V", by_parts=True)
def split_v(op: Operation) -> tuple[Tensor, ...]:
    x, lengths = op.input(), op.integers(1)
    axis = normalize_axis(op.scalar(2), x.info.rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return _split(op, x, axis, tuple(rest if length == -1 else length for length in lengths))


@reads("UNPACK", by_parts=True)
def unpack(op: Operation) -> list[Tensor]:
    x = op.input()
    axis = normalize_axis(op.option("axis"), x.info.rank)
    return [op.squeeze(part, axis) for part in _split(op, x, axis, (1,) * len(op.outputs))]


@reads("SLICE", by_parts=True, note="as a gather where the start is computed from inputs")
def slice_(op: Operation) -> Tensor:
    x, size = op.input(), op.integers(2)
    is_known = op.input(1).is_constant or op.builder.elements.whole(op.input(1)) is not None
    if not is_known and -1 not in size:
        starts = op.cast(op.input(1), DataType.SIGNED32)
        for axis, (whole, length) in enumerate(zip(x.shape, size, strict=True)):
            if length != whole:
                start = op.take(starts, 0, slice(axis, axis + 1))
                x = op.gather(x, op.add(op.positions(length), start), axis)
        return x
    begin = op.integers(1)
    size = tuple(
        whole - start if length == -1 else length
        for whole, start, length in zip(x.shape, begin, size, strict=True)
    )
    return op.main(StridedSlice(begin=begin, size=size, stride=[1] * len(size)), x)


@reads("STRIDED_SLICE", by_parts=True)
def strided_slice(op: Operation) -> Tensor:
    x = op.input()
    entries = list(zip(*map(op.integers, (1, 2, 3)), strict=True))

    def flag(mask: str, position: int) -> bool:
        return bool(op.option(f"{mask}_mask") >> position & 1)

    named = sum(not (flag("new_axis", i) or flag("ellipsis", i)) for i in range(len(entries)))
    slices: list[slice] = []
    kept: list[int | None] = []  # For each output axis, the input's, or None for a new one.
    for i, (begin, end, stride) in enumerate(entries):
        if flag("ellipsis", i):
            kept += range(len(slices), len(slices) + x.info.rank - named)
            slices += [slice(None)] * (x.info.rank - named)
        elif flag("new_axis", i):
            kept.append(None)
        elif flag("shrink_axis", i):
            index = 0 if flag("begin", i) else begin
            slices.append(slice(index, index + 1 or None))
        else:
            start = None if flag("begin", i) else begin
            stop = None if flag("end", i) else end + begin * op.option("offset")
            kept.append(len(slices))
            whole = not start and stop is None and stride == 1
            slices.append(slice(None) if whole else slice(start, stop, stride))
    kept += range(len(slices), x.info.rank)

    y = _take_slices(op, x, slices)
    return op.reshape(y, [1 if axis is None else y.shape[axis] for axis in kept])


def _take_slices(op: Operation, x: Tensor, slices: list[slice]) -> Tensor:
    for axis, part in enumerate(slices):
        if x.shape[axis] == DYNAMIC and part != slice(None):
            return _onnx_slice(op, x, slices)
    return op.main(slice_layer(x.shape, slices), x)


def _onnx_slice(op: Operation, x: Tensor, slices: list[slice]) -> Tensor:
    """Slice an axis whose length depends on data."""
    shape, bounds = list(x.shape), []
    for axis, part in enumerate(slices):
        step = 1 if part.step is None else part.step
        first, beyond = (0, _BEYOND) if step > 0 else (_BEYOND, -_BEYOND)
        start = first if part.start is None else part.start
        bounds.append((start, beyond if part.stop is None else part.stop, axis, step))
        if shape[axis] != DYNAMIC:
            shape[axis] = sliced(shape[axis], part)[1]
    bounds_by_kind = [op.constant(row) for row in zip(*bounds, strict=True)]
    return op.onnx("Slice", [x, *bounds_by_kind], [x.info.with_shape(shape)])[0]


@reads("REVERSE_V2", by_parts=True)
def reverse(op: Operation) -> Tensor:
    x = op.input()
    axes = {normalize_axis(axis, x.info.rank) for axis in op.integers(1)}
    backwards = slice(None, None, -1)
    return _take_slices(
        op, x, [backwards if i in axes else slice(None) for i in range(x.info.rank)]
    )


def _pairs(op: Operation, index: int) -> list[Shape]:
    flat = op.integers(index)
    return list(zip(flat[::2], flat[1::2], strict=True))


@reads("PAD", "PADV2")
def pad(op: Operation) -> Tensor:
    x = op.input()
    return pad_with(op, x, _pairs(op, 1), op.input(2) if op.has(2) else op.like(x, 0))


def pad_with(op: Operation, x: Tensor, sides: Sequence[Shape], filler: Tensor) -> Tensor:
    """Pad with the one element of `filler`. One that is computed is selected into the padding."""
    filler = op.cast(op.reshape(filler, ()), x.dtype, x.info.quantization)
    if filler.value is not None:
        value = (x.info.dequantize(filler.value) if x.dtype.is_quantized else filler.value).item()
        if x.dtype.is_integer and not holds_exactly(DataType.FLOAT32, value):
            return op.pad(x, sides, value=value)  # It keeps the integer out of `Pad.value`.
        return op.main(Pad(sides, value=value), x)
    flags = op.cast(x, DataType.BOOLEAN)  # Only its shape matters, which may depend on data.
    inside = op.emit(Pad(sides), op.binary(BinaryOperation.OR, flags, True))
    return op.main(Select(), inside, op.emit(Pad(sides), x), filler)


@reads("MIRROR_PAD")
def mirror_pad(op: Operation) -> Tensor:
    mode = PaddingMode.SYMMETRIC if op.option("mode") else PaddingMode.REFLECT
    return op.main(Pad(_pairs(op, 1), mode), op.input())


@reads("TILE", by_parts=True, note="as broadcasts")
def tile(op: Operation) -> Tensor:
    return compositions.tile(op, op.input(), op.integers(1))


@reads("SPACE_TO_DEPTH", note="as a transpose")
def space_to_depth(op: Operation) -> Tensor:
    x, block = op.input(), op.option("block_size")
    batch, height, width, channels = x.shape
    rows, columns = height // block, width // block
    blocks = op.reshape(x, (product([batch, rows]), block, columns, block * channels))
    y = op.main(Transpose((0, 2, 1, 3)), blocks)
    return op.reshape(y, (batch, rows, columns, block * block * channels))


@reads("DEPTH_TO_SPACE", note="as a transpose")
def depth_to_space(op: Operation) -> Tensor:
    x, block = op.input(), op.option("block_size")
    batch, rows, columns, depth = x.shape
    blocks = op.reshape(x, (product([batch, rows]), columns, block, depth // block))
    y = op.main(Transpose((0, 2, 1, 3)), blocks)
    return op.reshape(y, (batch, rows * block, columns * block, depth // block**2))


@reads("SPACE_TO_BATCH_ND", note="as a transpose")
def space_to_batch(op: Operation) -> Tensor:
    x, block, sides = op.input(), op.integers(1), _pairs(op, 2)
    count = len(block)
    x = op.pad(x, [*sides, *[(0, 0)] * (x.info.rank - count - 1)])
    batch, *lengths = op.static_shape(x)
    outer, rest = [n // b for n, b in zip(lengths[:count], block, strict=True)], lengths[count:]
    x = op.reshape(x, (batch, *itertools.chain(*zip(outer, block, strict=True)), math.prod(rest)))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)]
    return op.reshape(op.main(Transpose(order), x), (batch * math.prod(block), *outer, *rest))


@reads("BATCH_TO_SPACE_ND", note="as a transpose")
def batch_to_space(op: Operation) -> Tensor:
    x, block, crops = op.input(), op.integers(1), _pairs(op, 2)
    count = len(block)
    batch, *lengths = op.static_shape(x)
    batch, outer, rest = batch // math.prod(block), lengths[:count], lengths[count:]
    x = op.reshape(x, (*block, batch, *outer, math.prod(rest)))
    interleaved = [axis for i in range(count) for axis in (count + 1 + i, i)]
    x = op.main(Transpose([count, *interleaved, 2 * count + 1]), x)
    whole = [n * b for n, b in zip(outer, block, strict=True)]
    kept = [slice(first, n - last) for n, (first, last) in zip(whole, crops, strict=True)]
    op.require(all(0 <= part.start <= part.stop for part in kept), "it crops more than there is")
    return op.crop(op.reshape(x, (batch, *whole, *rest)), [slice(None), *kept])
