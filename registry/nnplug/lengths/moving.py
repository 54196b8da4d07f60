"""Padded forms of the layers that move elements. Run-time offsets become indices of a Gather."""

import itertools
import math
from collections.abc import Iterator

from attrs import evolve

from nnplug.graphs.shapes import strides, with_length
from nnplug.graphs.symbolic import LengthValues, Positions
from nnplug.graphs.symbols import Length, is_symbolic, surely_equal
from nnplug.lengths.padder import Padder, Results, padded_axes, rule
from nnplug_spec import (
    BinaryOperation,
    BroadcastTo,
    CacheUpdate,
    ComparisonOperation,
    Concat,
    Gather,
    Layer,
    Node,
    Pad,
    PaddingMode,
    Reshape,
    Shape,
    Splitter,
    StridedSlice,
    Tensor,
    Transpose,
)


@rule.register(LengthValues)
@rule.register(Positions)
def _from_lengths(layer: Layer, op: Padder, node: Node) -> Results:
    return op.emit(layer)


@rule.register(BroadcastTo)
@rule.register(Transpose)
def _axis_by_axis(layer: Layer, op: Padder, node: Node, x: Tensor) -> Results:
    return op.apply(node, op.static(layer), x)


@rule.register
def _reshape(layer: Reshape, op: Padder, node: Node, x: Tensor) -> Results:
    """Padding stays at the end where each run of merged or split axes has it only on its first."""
    groups = list(_groups(node.inputs[0].shape, node.output.shape))
    sizes = [math.prod(op.static(source)) for source, _ in groups]
    for index, (source, target) in enumerate(groups):
        wanted = math.prod(op.static(target))
        if _has_gaps(source) or _has_gaps(target) or sizes[index] != wanted:
            before, after = math.prod(sizes[:index]), math.prod(sizes[index + 1 :])
            rows = op.reshape(x, (before, sizes[index], after))
            x = op.gather(rows, _places(op, source, target), 1)
            sizes[index] = wanted
    return op.apply(node, Reshape(op.static(node.output.shape)), x)


def _groups(source: Shape, target: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cut both shapes into the shortest runs of axes that hold the same elements."""
    left, right = ([n for n in s if not surely_equal([n], [1])] for s in (source, target))
    while left or right:
        counts = itertools.product(range(1, len(left) + 1), range(1, len(right) + 1))
        i, j = next(
            (
                (i, j)
                for i, j in counts
                if surely_equal([math.prod(left[:i])], [math.prod(right[:j])])
            ),
            (len(left), len(right)),
        )
        yield tuple(left[:i]), tuple(right[:j])
        left, right = left[i:], right[j:]


def _has_gaps(shape: Shape) -> bool:
    return is_symbolic(shape[1:])


def row_major(op: Padder, shape: Shape) -> Tensor:
    """Return each element's index among the true ones, in a tensor of the shape's extents."""

    def count() -> Tensor:
        total = op.steps(shape[-1], len(shape) - 1, len(shape))
        for axis, stride in enumerate(strides(shape)[:-1]):
            total = op.add(total, op.mul(op.steps(shape[axis], axis, len(shape)), stride))
        return total

    return op.once(("row major", *shape), count)


def _places(op: Padder, source: Shape, target: Shape) -> Tensor:
    """Return where each element of the padded target lies in the padded source, both flattened."""

    def locate() -> Tensor:
        index = places = op.reshape(row_major(op, target or (1,)), [-1])
        true, static = strides(source), strides(op.static(source))
        for axis in padded_axes(source, range(1, len(source))):
            # Each step along the axis before this one jumps over this one's padding.
            gap = static[axis - 1] - source[axis] * static[axis]
            places = op.add(places, op.mul(op.div(index, true[axis - 1]), gap))
        return places

    return op.once(("places", *source, "to", *target), locate)


@rule.register
def _slice(layer: StridedSlice, op: Padder, node: Node, x: Tensor) -> Results:
    x, rest = _gather_at_run_time(op, x, layer)
    return op.apply(node, rest, x)


def _gather_at_run_time(op: Padder, x: Tensor, layer: StridedSlice) -> tuple[Tensor, StridedSlice]:
    """Take the axes that start at a run-time index. Also return a slice that takes the others."""
    slices = []
    for axis, (begin, size, step) in enumerate(
        zip(layer.begin, layer.size, layer.stride, strict=True)
    ):
        if is_symbolic([begin, step]):
            x = op.gather(x, _every(op, begin, size, step), axis)
            slices.append(slice(None))
        else:
            end = begin + op.static(size) * step
            slices.append(slice(begin, end if end >= 0 else None, step))
    return x, StridedSlice.from_slices(x.shape, slices)


def _every(op: Padder, begin: int, size: int, step: int) -> Tensor:
    key = "every", begin, size, step
    return op.once(key, lambda: op.add(op.mul(op.steps(size), step), begin))


@rule.register
def _split(layer: Splitter, op: Padder, node: Node, x: Tensor) -> Results:
    views = layer.views
    ends = (
        (start + op.static(size), whole)
        for box in zip(views.origins, views.sizes, strict=True)
        for start, size, whole in zip(*box, x.shape, strict=True)
    )
    if not is_symbolic(views.origins) and all(end <= whole for end, whole in ends):
        return op.apply(node, op.static(layer), x)
    results = []
    for origin, size, y in zip(views.origins, views.sizes, node.outputs, strict=True):
        box = StridedSlice(begin=origin, size=size, stride=[1] * len(size))
        picked, rest = _gather_at_run_time(op, x, box)
        results.append(op.converted(op.crop(picked, rest.slices), y))
    return results


@rule.register
def _concat(layer: Concat, op: Padder, node: Node, *parts: Tensor) -> Results:
    """Each later part is written over the padding of those before it."""
    lengths = [tensor.shape[layer.axis] for tensor in node.inputs]
    if not is_symbolic(lengths[:-1]):
        return op.apply(node, layer, *parts)
    parts = tuple(op.converted(part, node.output) for part in parts)
    joined = op.fit(parts[0], node.output.shape)
    *starts, last = itertools.accumulate(lengths[:-1])
    for part, start in zip(parts[1:], starts, strict=False):
        joined = op.emit(CacheUpdate(layer.axis), joined, part, op.lengths([start]))
    return op.apply(node, CacheUpdate(layer.axis), joined, parts[-1], op.lengths([last]))


@rule.register
def _cache_update(
    layer: CacheUpdate, op: Padder, node: Node, cache: Tensor, update: Tensor, start: Tensor
) -> Results:
    (updated,) = op.apply(node, layer, cache, update, start)
    count, rank = node.inputs[1].shape[layer.axis], cache.info.rank
    if not isinstance(count, Length):
        return updated

    def is_before_end() -> Tensor:
        end = op.reshape(op.add(start, count), start.shape + (1,) * (rank - 1))
        positions = op.steps(cache.shape[layer.axis], layer.axis, rank)
        return op.compare(ComparisonOperation.LESS, positions, end)

    # The update's padding has landed on entries that must stay as they were.
    key = "before end", start, count, layer.axis, cache.shape
    return op.select(op.once(key, is_before_end), updated, cache)


@rule.register
def _pad(layer: Pad, op: Padder, node: Node, x: Tensor) -> Results:
    x, rest = pad_at_run_time(op, x, node.inputs[0].shape, layer)
    return op.apply(node, rest, x)


def pad_at_run_time(op: Padder, x: Tensor, shape: Shape, layer: Pad) -> tuple[Tensor, Pad]:
    """Pad where an edge moves with a length. Also return a layer that does the rest."""
    rest = []
    for axis, (length, (before, after)) in enumerate(zip(shape, layer.padding, strict=True)):
        size = before + length + after
        # Every mode but these two reads elements that a short axis has only in its padding.
        is_simple = layer.mode in (PaddingMode.CONSTANT, PaddingMode.EDGE)
        if not is_symbolic([before, after]) and not (
            isinstance(length, Length) and (after or (before and not is_simple))
        ):
            rest.append((before, after))
            continue
        if layer.mode is PaddingMode.CONSTANT and not isinstance(before, Length):
            x = op.masked(x, shape, [axis], layer.value)
            rest.append((before, max(op.static(size) - before - x.shape[axis], 0)))
            continue
        index = op.sub(op.steps(size), before)
        x = op.gather(x, _folded(op, index, length, layer.mode), axis)
        if layer.mode is PaddingMode.CONSTANT:
            inside = op.compare(ComparisonOperation.EQUAL, index, clamped(op, index, length))
            along = with_length((1,) * len(shape), axis, inside.shape[0])
            x = op.select(op.reshape(inside, along), x, layer.value)
        rest.append((0, 0))
    return x, evolve(layer, padding=rest)


def _folded(op: Padder, index: Tensor, length: int, mode: PaddingMode) -> Tensor:
    """Return the index inside the axis that each index beyond its ends reads."""
    if mode in (PaddingMode.CONSTANT, PaddingMode.EDGE):
        return clamped(op, index, length)
    if mode is PaddingMode.WRAP:
        return op.binary(BinaryOperation.FLOOR_MOD, index, length)
    repeats_edge = mode is PaddingMode.SYMMETRIC
    period = 2 * length - 2 * (not repeats_edge)
    index = op.binary(BinaryOperation.FLOOR_MOD, index, period)
    return op.minimum(index, op.sub(period - repeats_edge, index))


def clamped(op: Padder, index: Tensor, length: int) -> Tensor:
    """Bring indices inside an axis's true length."""
    return op.maximum(op.minimum(index, length - 1), 0)


@rule.register
def _gather(layer: Gather, op: Padder, node: Node, x: Tensor, indices: Tensor) -> Results:
    length = node.inputs[0].shape[layer.axis]
    if isinstance(length, Length):
        # Counting from the end, and clamping, must go by the true length.
        is_negative = op.compare(ComparisonOperation.LESS, indices, 0)
        indices = clamped(op, op.select(is_negative, op.add(indices, length), indices), length)
    return op.apply(node, layer, x, indices)
