"""Passes that find rotary embedding where an exporter has spelled it out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np
from attrs import frozen

from nnplug.graphs.composer import Composer
from nnplug.passes.formula import ADD, MUL, SUB, Formula
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug_spec import (
    Activation,
    Array,
    BroadcastTo,
    Cast,
    Concat,
    ElementwiseBinary,
    ElementwiseUnary,
    Gather,
    Layer,
    Node,
    Reshape,
    RotaryEmbedding,
    Select,
    Shape,
    Splitter,
    StridedSlice,
    Tensor,
    Transpose,
    UnaryOperation,
)

_MOST_STEPS: Final = 32
_POINTWISE: Final = (Activation, BroadcastTo, Cast, ElementwiseBinary, ElementwiseUnary, Select)


@frozen
class _Rows:
    """The rows that slices take from a tensor: `StridedSlice`'s fields, less the last axis."""

    source: Tensor
    begin: Shape
    size: Shape
    stride: Shape

    def cut(self, op: Composer, columns: range) -> Tensor:
        """Return these columns of the rows."""
        begin, size = (*self.begin, columns.start), (*self.size, len(columns))
        layer = StridedSlice(begin=begin, size=size, stride=(*self.stride, columns.step))
        return op.emit(layer, self.source)


def _locate(sweep: Sweep, x: Tensor) -> tuple[_Rows, range]:
    """Say which rows and columns of which tensor `x` is, through any slices and splits."""
    size, ones = x.shape, (1,) * x.info.rank
    begin, stride = (0,) * x.info.rank, ones
    for _ in range(_MOST_STEPS):
        node = sweep.writer(x)
        if node and isinstance(node.layer, StridedSlice):
            origin, steps = node.layer.begin, node.layer.stride
        elif node and isinstance(node.layer, Splitter):
            origin, steps = node.layer.views.origins[node.outputs.index(x)], ones
        else:
            break
        begin = tuple(o + b * step for o, b, step in zip(origin, begin, steps, strict=True))
        stride = tuple(s * step for s, step in zip(stride, steps, strict=True))
        x = node.inputs[0]
    columns = range(begin[-1], begin[-1] + size[-1] * stride[-1], stride[-1])
    return _Rows(x, begin[:-1], size[:-1], stride[:-1]), columns


def _pairing(length: int, interleaved: bool) -> tuple[slice, slice]:
    """Where the first and the second elements of the pairs are."""
    if interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(length // 2), slice(length // 2, None)


def _joined(sweep: Sweep, node: Node | None) -> tuple[Sequence[Tensor], bool] | None:
    """Return the two halves that a node joins along the last axis, and if it interleaves them."""
    if node is None or node.is_dynamic or not node.output.info.rank:
        return None
    *rows, length = node.output.shape
    half = (*rows, length // 2)
    interleaved = isinstance(node.layer, Reshape)
    join = sweep.writer(node.inputs[0]) if interleaved else node
    if join is None or join.layer != Concat(len(rows) + interleaved) or len(join.inputs) != 2:
        return None
    parts: Sequence[Tensor] = join.inputs
    if interleaved:
        columns = [sweep.producer(part, Reshape) for part in parts if part.shape == (*half, 1)]
        parts = tuple(found[0].inputs[0] for found in columns if found)
    return (parts, interleaved) if [part.shape for part in parts] == [half] * 2 else None


def _is_doubled(sweep: Sweep, table: Tensor, interleaved: bool) -> bool:
    """Whether a table, constant or computed, has one number for both elements of each pair."""
    pending = [table]
    for _ in range(_MOST_STEPS):
        if not pending:
            return True
        x = pending.pop()
        if x.shape[-1:] in ((), (1,)):
            continue
        if x.value is not None:
            if not _holds_pairs(x.value, interleaved):
                return False
            continue
        node = sweep.writer(x)
        sources = None if node is None else _doubled_if(sweep, node, interleaved)
        if sources is None:
            return False
        pending += sources
    return False


def _holds_pairs(values: Array, interleaved: bool) -> bool:
    first, second = _pairing(values.shape[-1], interleaved)
    return np.array_equal(values[..., first], values[..., second])


def _doubled_if(sweep: Sweep, node: Node, interleaved: bool) -> Sequence[Tensor] | None:
    """Return the tensors that must be doubled for the node's output to be, if that follows."""
    if not node.inputs:
        return None
    x, last, length = node.inputs[0], node.output.info.rank - 1, node.output.shape[-1]
    before = x.shape[-1] if x.shape else 1
    match node.layer:
        case Concat(axis) if axis == last:
            sources = [sweep.before_reshape(part) for part in node.inputs]
            is_twice = sources == sources[:1] * 2
            return () if is_twice and (length == 2 or not interleaved) else None
        case Gather(axis) if axis == x.info.rank - 1:
            return node.inputs[1:] if node.inputs[1].info.rank else None
        case Concat():
            return node.inputs
        case Gather():
            keeps_pairs = True
        case Reshape():
            keeps_pairs = before % 2 == 0 if interleaved else before == length
        case Transpose(permutation):
            keeps_pairs = permutation[-1] == last
        case StridedSlice(stride=stride):
            keeps_pairs = before == length and stride[-1] == 1
        case _:
            return node.inputs if isinstance(node.layer, _POINTWISE) else None
    return (x,) if keeps_pairs else None


def _factors(formula: Formula, product: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the two factors of a product in both orders."""
    if factors := formula.operands(product, MUL):
        yield from (factors, factors[::-1])


def _rotation(
    op: Composer, x: Tensor, tables: Sequence[Tensor], pairs: int, interleaved: bool
) -> Tensor:
    """Emit the layer, given tables that have `pairs` columns or are doubled."""
    halves = []
    for table in tables:
        table = op.unsqueeze(table, *range(x.info.rank - table.info.rank))
        if table.shape[-1] != pairs:
            zeros = [0] * x.info.rank
            stride = [1] * (x.info.rank - 1) + [1 + interleaved]
            size = (*table.shape[:-1], pairs)
            table = op.emit(StridedSlice(begin=zeros, size=size, stride=stride), table)
        halves.append(table)
    return op.emit(RotaryEmbedding(interleaved=interleaved), x, *halves)


@rewrites(ElementwiseBinary)
def recognise_rotation_of_halves(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """`x * cos + join(-b, a) * sin`, where `x` joins `a` and `b`, and the tables are doubled."""
    if layer != ADD or not node.output.dtype.is_float or node.is_dynamic:
        return None
    formula = Formula(sweep, node.output.dtype)
    options = (
        option
        for straight, crossed in (node.inputs, node.inputs[::-1])
        for option in itertools.product(_factors(formula, straight), _factors(formula, crossed))
    )
    for (x, cos), (turned, sin) in options:
        found = _joined(sweep, sweep.writer(turned))
        if not found or x.info != node.output.info:
            continue
        (negated, a), interleaved = found
        rows, columns = _locate(sweep, x)
        b = formula.operands(negated, ElementwiseUnary(UnaryOperation.NEG))
        if (
            [_locate(sweep, half) for half in (a, *b)]
            == [(rows, columns[part]) for part in _pairing(len(columns), interleaved)]
            and cos.shape == sin.shape
            and cos.shape[-1:] == x.shape[-1:]
            and all(_is_doubled(sweep, table, interleaved) for table in (cos, sin))
        ):
            break
    else:
        return None
    return sweep.compose(node, lambda op: _rotation(op, x, (cos, sin), a.shape[-1], interleaved))


@rewrites(Concat, Reshape)
def recognise_rotation_of_pairs(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """`join(a * cos - b * sin, b * cos + a * sin)`, where one tensor joins `a` and `b` alike."""
    if not node.output.dtype.is_float or (found := _joined(sweep, node)) is None:
        return None
    (first, second), interleaved = found
    formula = Formula(sweep, node.output.dtype)
    differences, sums = formula.operands(first, SUB), formula.operands(second, ADD)
    if not differences or not sums:
        return None
    terms = {frozenset(formula.operands(term, MUL)) for term in sums}
    for (a, cos), (b, sin) in itertools.product(*(_factors(formula, x) for x in differences)):
        if a.info != first.info or cos.shape != sin.shape or cos.shape[-1:] != a.shape[-1:]:
            continue
        rows, firsts = _locate(sweep, a)
        columns = range(firsts.start, firsts.start + 2 * len(firsts))
        halves = [(rows, columns[part]) for part in _pairing(len(columns), interleaved)]
        is_rotation = terms == {frozenset((b, cos)), frozenset((a, sin))}
        if is_rotation and b.info == a.info and [(rows, firsts), _locate(sweep, b)] == halves:
            break
    else:
        return None
    return sweep.compose(
        node, lambda op: _rotation(op, rows.cut(op, columns), (cos, sin), len(firsts), interleaved)
    )


@rewrites(Concat)
def extend_partial_rotation(node: Node, layer: Concat, sweep: Sweep) -> Replacement:
    """Let the layer pass the columns that were cut off before it and are joined on after it."""
    if len(node.inputs) != 2 or layer.axis != node.output.info.rank - 1:
        return None
    rotation = sweep.sole_producer(node.inputs[0])
    if rotation is None or not isinstance(rotation.layer, RotaryEmbedding):
        return None
    x, *tables = rotation.inputs
    rows, turned = _locate(sweep, x)
    columns = range(turned.start, turned.start + node.output.shape[-1])
    parts = [(rows, columns[: len(turned)]), (rows, columns[len(turned) :])]
    if [(rows, turned), _locate(sweep, node.inputs[1])] != parts:
        return None
    return sweep.compose(node, lambda op: op.emit(rotation.layer, rows.cut(op, columns), *tables))


ROTARY = (recognise_rotation_of_halves, recognise_rotation_of_pairs, extend_partial_rotation)
