"""Operators that move elements. Where a length is only known at run time, they are stand-ins."""

import math
from collections.abc import Sequence

from nnplug.graphs import compositions
from nnplug.graphs.shapes import may_equal, normalize_axis, product, sliced, with_length
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug_spec import DYNAMIC, PaddingMode, ReduceOperation, Tensor
from nnplug_spec.layers.base import broadcast


@translates("Reshape", takes=Takes.MOVED)
def reshape(op: Operator, x: Tensor, shape: Tensor) -> Tensor:
    stated = op.read_shape(shape)
    copied = [i for i, n in enumerate(stated) if n == 0 and not op.get("allowzero")]
    require(all(axis < x.info.rank for axis in copied), "it copies a length that the input lacks")
    require(stated.count(-1) <= 1, "it leaves more than one length open")
    lengths = [
        x.shape[i] if i in copied else DYNAMIC if n is None else n for i, n in enumerate(stated)
    ]
    if -1 in stated and None not in stated:
        # Copied axes cancel out, even dynamic ones.
        whole = product(n for i, n in enumerate(x.shape) if i not in copied)
        rest = -math.prod(n for i, n in enumerate(stated) if n and i not in copied)
        if whole != DYNAMIC and all(lengths):
            lengths[stated.index(-1)] = whole // rest
    open_lengths = lengths.count(DYNAMIC)
    if open_lengths == 0 or (open_lengths == 1 and all(lengths)):
        return op.reshape(x, lengths)
    require(x.info.is_dynamic or None in stated, f"cannot reshape {list(x.shape)} to {stated}")
    return op.stand_in([x, shape], x.info.with_shape(lengths))[0]


@translates("Flatten", takes=Takes.MOVED)
def flatten(op: Operator, x: Tensor) -> Tensor:
    axis = op["axis"]
    require(abs(axis) <= x.info.rank, f"there is no axis {axis} in a tensor of rank {x.info.rank}")
    return as_matrix(op, x, axis)


def as_matrix(op: Operator, x: Tensor, axis: int) -> Tensor:
    """Merge the axes before `axis` into rows, and the others into columns."""
    lengths = product(x.shape[:axis]), product(x.shape[axis:])
    if lengths != (DYNAMIC, DYNAMIC):
        return op.reshape(x, lengths)
    parts = [op.take(op.shape_of(x), 0, part) for part in (slice(axis), slice(axis, None))]
    shape = op.concat([op.reduce(ReduceOperation.PROD, part, [0], True) for part in parts], 0)
    return op.at_run_time("Reshape", [x, shape], x.info.with_shape(lengths), allowzero=1)


@translates("Squeeze", takes=Takes.MOVED)
def squeeze(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dropped = op.integers(axes, "axes")
    if dropped is None:
        require(not x.info.is_dynamic, "its result's rank would depend on data. Give it axes.")
        dropped = [axis for axis, length in enumerate(x.shape) if length == 1]
    return op.squeeze(x, *dropped)


@translates("Unsqueeze", takes=Takes.MOVED)
def unsqueeze(op: Operator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return op.unsqueeze(x, *op.integers(axes, "axes") or ())


@translates("Transpose", takes=Takes.MOVED)
def transpose(op: Operator, x: Tensor) -> Tensor:
    return op.transpose(x, op.get("perm", reversed(range(x.info.rank))))


@translates("Concat", takes=Takes.QUANTIZED)
def concat(op: Operator, *parts: Tensor) -> Tensor:
    model = next((part for part in parts if 0 not in part.shape), None)
    if model is None:
        return op.concat(parts, op["axis"])
    axis = normalize_axis(op["axis"], model.info.rank)

    def counts(part: Tensor) -> bool:
        """Exporters start from an empty tensor whose other lengths are arbitrary.

        But where data decides a length, all parts may be empty, and each still adds to the axis.
        """
        fits = may_equal(part.shape, with_length(model.shape, axis, DYNAMIC))
        return 0 not in part.shape or (fits and part.shape[axis] != 0)

    return op.concat(list(filter(counts, parts)), axis)


@translates("Split", takes=Takes.MOVED)
def split(op: Operator, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = normalize_axis(op["axis"], x.info.rank), len(op.node.outputs)
    whole = x.shape[axis]
    lengths = (
        op.read_shape(sizes) if sizes and not sizes.is_constant else op.integers(sizes, "split")
    )
    if not lengths and whole != DYNAMIC:
        piece = -(-whole // count)
        lengths = [min(piece, max(whole - piece * index, 0)) for index in range(count)]
    known = [DYNAMIC if n is None else n for n in lengths or [DYNAMIC] * count]
    require(len(known) == count, f"it has {len(known)} lengths for {count} outputs")
    if DYNAMIC in (whole, *known):
        infos = [x.info.with_shape(with_length(x.shape, axis, length)) for length in known]
        if lengths:
            return op.stand_in([x, sizes or op.indices(known)], *infos, num_outputs=None)
        return op.stand_in([x], *infos, num_outputs=count)
    return tuple(op.split(x, axis, known))


@translates("Slice", takes=Takes.MOVED)
def strided_slice(
    op: Operator,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    starts, ends = starts or op.indices(op["starts"]), ends or op.indices(op["ends"])
    firsts, lasts = op.read_shape(starts), op.read_shape(ends)
    along = [
        normalize_axis(a, x.info.rank) for a in op.integers(axes, "axes") or range(len(firsts))
    ]
    strides = op.integers(steps) or [1] * len(firsts)
    require(len(firsts) == len(lasts) == len(along) == len(strides), "its lists differ in length")
    require(len(set(along)) == len(along), "an axis is named twice")
    require(all(strides), "a step is 0")
    slices, late = [slice(None)] * x.info.rank, []
    for axis, first, last, step in zip(along, firsts, lasts, strides, strict=True):
        if first is not None and last is not None and x.shape[axis] != DYNAMIC:
            # Going backwards from before the start, ONNX takes one element and Python none.
            slices[axis] = slice(max(first, -x.shape[axis]), last, step)
        elif (first, step) != (0, 1) or last is None or last < 2**31 - 1:
            late.append(axis)
    if not late:
        return op.crop(x, slices)
    shape = [
        DYNAMIC if axis in late or length == DYNAMIC else sliced(length, part)[1]
        for axis, (length, part) in enumerate(zip(x.shape, slices, strict=True))
    ]
    inputs = [x, starts, ends, op.constant(along, starts.dtype), op.constant(strides, starts.dtype)]
    return op.at_run_time("Slice", inputs, x.info.with_shape(shape))


@translates("Expand", takes=Takes.MOVED)
def expand(op: Operator, x: Tensor, shape: Tensor) -> Tensor:
    stated = op.read_shape(shape)
    require(all(n is None or n >= 0 for n in stated), f"the shape {stated} has a negative length")
    lengths = broadcast(x.shape, tuple(DYNAMIC if n is None else n for n in stated))
    if DYNAMIC in lengths or x.info.is_dynamic:
        return op.at_run_time("Expand", [x, shape], x.info.with_shape(lengths))
    return op.broadcast_to(x, lengths)


@translates("Tile", takes=Takes.MOVED)
def tile(op: Operator, x: Tensor, repeats: Tensor) -> Tensor:
    stated = op.read_shape(repeats)
    require(
        len(stated) == x.info.rank and all(n is None or n >= 0 for n in stated),
        f"cannot repeat {list(x.shape)} by {stated}",
    )
    counts = [DYNAMIC if n is None else n for n in stated]
    shape = list(map(product, zip(counts, x.shape, strict=True)))
    if DYNAMIC in shape:
        return op.stand_in([x, repeats], x.info.with_shape(shape))[0]
    return compositions.tile(op, x, counts)


@translates("Pad", takes=Takes.QUANTIZED)
def pad(
    op: Operator,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = op.integers(pads, "pads") or []
    along = op.integers(axes) or range(x.info.rank)
    require(len(amounts) == 2 * len(along), f"it has {len(amounts)} pads for {len(along)} axes")
    padding: list[Sequence[int]] = [(0, 0)] * x.info.rank
    for index, axis in enumerate(along):
        padding[normalize_axis(axis, x.info.rank)] = amounts[index :: len(along)]
    mode = PaddingMode(op.choice("mode", "constant", "reflect", "edge", "wrap"))
    if mode is not PaddingMode.CONSTANT:
        return op.pad(x, padding, mode=mode)
    if value is None or value.info.size == 0:
        return op.pad(x, padding, value=op.get("value", 0.0))
    if value.value is not None:
        number = value.value if value.dtype.is_integer else value.info.dequantize(value.value)
        return op.pad(x, padding, value=number.item())
    inside = op.pad(op.broadcast_to(op.constant(True), x.shape), padding)
    return op.select(inside, op.pad(x, padding), op.reshape(value, ()))


@translates("DepthToSpace", takes=Takes.MOVED)
def depth_to_space(op: Operator, x: Tensor) -> Tensor:
    (n, c, h, w), block = x.shape, op["blocksize"]
    require(block > 0 and c % block**2 == 0, f"{c} channels do not make blocks of {block}")
    c //= block**2
    if op.choice("mode", "DCR", "CRD") == "DCR":
        x = op.transpose(op.reshape(x, (n, block, block, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = op.transpose(op.reshape(x, (n, c, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return op.reshape(x, (n, c, h * block, w * block))


@translates("SpaceToDepth", takes=Takes.MOVED)
def space_to_depth(op: Operator, x: Tensor) -> Tensor:
    (n, c, h, w), block = x.shape, op["blocksize"]
    require(block > 0 and h % block == w % block == 0, f"{h} by {w} is not in blocks of {block}")
    order = (0, 3, 5, 1, 2, 4) if op.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    x = op.transpose(op.reshape(x, (n, c, h // block, block, w // block, block)), order)
    return op.reshape(x, (n, c * block**2, h // block, w // block))
