"""What attention, rotary embedding and a cache update mean, in simpler layers.

Positions are computed in int64, so that no `start` can overflow.
"""

import functools
import math
from collections.abc import Callable
from typing import Final, TypeAlias

import numpy as np

from nnplug.graphs.composer import Composer, Operand
from nnplug.graphs.precision import commutes_with_rounding
from nnplug_spec import (
    ActivationFunction,
    Attention,
    BatchMatMul,
    BinaryOperation,
    CacheUpdate,
    Cast,
    ComparisonOperation,
    DataType,
    ElementwiseBinary,
    Node,
    RotaryEmbedding,
    Softmax,
    StandIn,
    Tensor,
)

Producer: TypeAlias = Callable[[Tensor], Node | None]
"""Gives the node that writes a tensor, if that is known."""

_AT_MOST: Final = ComparisonOperation.LESS_OR_EQUAL
_BELOW: Final = ComparisonOperation.LESS
_MASK_ARITHMETIC: Final = [
    ElementwiseBinary(operation)
    for operation in (BinaryOperation.ADD, BinaryOperation.SUB, BinaryOperation.MUL)
]
_MOST_MASK_LAYERS: Final = 64


def no_mask(op: Composer, dtype: DataType) -> Tensor:
    """Make the mask that leaves every score as it is."""
    return op.constant(np.zeros((1, 1, 1, 1)), dtype)


def as_mask(op: Composer, x: Tensor) -> Tensor:
    """Give a tensor that broadcasts to the scores their four axes."""
    return op.unsqueeze(x, *range(4 - x.info.rank))


def keep_where(op: Composer, condition: Tensor, x: Tensor, other: Operand) -> Tensor:
    """Select, unless a constant condition chooses the same tensor throughout."""
    if condition.value is not None and condition.value.all():
        return x
    if condition.value is not None and not condition.value.any() and isinstance(other, Tensor):
        return other
    return op.select(condition, x, other)


def is_finite(mask: Tensor, producer: Producer) -> bool:
    """Whether a mask is made of finite constants, integers and flags alone.

    Exporters hide a key with the lowest float or with minus infinity. Only the second can leave a
    query with no key at all.
    """
    pending = [mask]
    for _ in range(_MOST_MASK_LAYERS):
        if not pending:
            return True
        tensor = pending.pop()
        if not tensor.dtype.is_float:
            continue
        if tensor.value is not None:
            if not np.isfinite(tensor.value).all():
                return False
        elif (node := producer(tensor)) and _keeps_finite(node):
            pending += node.inputs
        else:
            return False
    return False


def _keeps_finite(node: Node) -> bool:
    layer, source = node.layer, node.inputs[0].dtype if node.inputs else None
    if isinstance(layer, Cast) and source:
        return not source.is_float or bool(np.can_cast(source.numpy, layer.to.numpy))
    if isinstance(layer, StandIn) and layer.name == "ScatterND":  # Assignment to a slice.
        return layer.attributes.get("reduction") == "none"
    parameters = (getattr(layer, name, 0) for name in ("value", "alpha", "beta"))
    is_plain = layer in _MASK_ARITHMETIC or commutes_with_rounding(layer)
    return is_plain and -math.inf not in parameters


def attend(
    op: Composer,
    layer: Attention,
    *inputs: Tensor,
    has_finite_mask: bool = False,
    sink: Tensor | None = None,
) -> Tensor:
    """Spell an `Attention`. A sink is one more score for each head, which has no value."""
    query, key, value, mask, length, start = inputs
    (batch, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
    # The heads of a group are multiplied as one long head, so that no key is copied.
    rows = heads // groups * queries
    query = query if layer.scale == 1 else op.mul(query, layer.scale)
    query = op.reshape(query, (batch, groups, rows, depth))
    scores = op.emit(BatchMatMul(), query, op.transpose(key, (0, 1, 3, 2)))
    scores = op.reshape(scores, (batch, heads, queries, keys))
    if cap := layer.softcap:
        scores = op.mul(op.activate(ActivationFunction.TANH, op.div(scores, cap)), cap)
    if mask.value is None or mask.value.any():
        scores = op.add(scores, mask)
    valid = op.compare(_BELOW, op.positions(keys, 3, 4), _by_item(op, length, 4))
    seen = _seen(op, layer, valid, start, queries)
    scores = keep_where(op, seen, scores, -np.inf)
    if sink is None:
        shares = op.emit(Softmax(axis=3), scores)
        conditions = [seen]
        if not has_finite_mask:
            conditions.append(op.compare(ComparisonOperation.NOT_EQUAL, mask, -np.inf))
        # The softmax of a row of minus infinities is NaN, where the layer gives zeros.
        for condition in () if _leave_each_row_a_key(conditions) else conditions:
            shares = keep_where(op, condition, shares, 0)
    else:
        column = op.broadcast_to(op.reshape(sink, (-1, 1, 1)), (batch, heads, queries, 1))
        shares = op.take(op.emit(Softmax(axis=3), op.concat([scores, column], 3)), 3, slice(keys))
    # A share of 0 would not silence a NaN beyond the length.
    value = keep_where(op, op.reshape(valid, (valid.shape[0], 1, keys, 1)), value, 0)
    mixed = op.emit(BatchMatMul(), op.reshape(shares, (batch, groups, rows, keys)), value)
    return op.reshape(mixed, (batch, heads, queries, width))


def _by_item(op: Composer, numbers: Tensor, rank: int) -> Tensor:
    return op.unsqueeze(op.cast(numbers, DataType.SIGNED64), *range(1, rank))


def _seen(op: Composer, layer: Attention, valid: Tensor, start: Tensor, queries: int) -> Tensor:
    """Whether each query sees each key."""
    if not layer.causal and not layer.window:
        return valid
    keys = op.positions(valid.shape[3], 3, 4)
    ages = op.sub(op.add(_by_item(op, start, 4), op.positions(queries, 2, 4)), keys)
    # A key is hidden by a negative mark, which is what its age is if it comes after the query.
    marks = keep_where(op, valid, ages if layer.causal else keys, -1)
    if layer.window:
        marks = keep_where(op, op.compare(_BELOW, ages, layer.window), marks, -1)
    return op.compare(_AT_MOST, 0, marks)


def _leave_each_row_a_key(conditions: list[Tensor]) -> bool:
    if not all(condition.is_constant for condition in conditions):
        return False
    both = functools.reduce(np.logical_and, map(Tensor.require_value, conditions))
    return bool(both.any(-1).all())


def rotate(op: Composer, layer: RotaryEmbedding, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Spell a `RotaryEmbedding`."""
    pairs, last = cos.shape[-1], x.info.rank - 1
    if layer.interleaved:
        a, b = (op.take(x, last, slice(first, 2 * pairs, 2)) for first in (0, 1))
    else:
        a, b = (op.take(x, last, slice(first, first + pairs)) for first in (0, pairs))
    parts = [op.sub(op.mul(a, cos), op.mul(b, sin)), op.add(op.mul(b, cos), op.mul(a, sin))]
    if layer.interleaved:
        parts = [op.reshape(op.stack(parts, last + 1), (*x.shape[:last], 2 * pairs))]
    if 2 * pairs < x.shape[last]:
        parts.append(op.take(x, last, slice(2 * pairs, None)))
    return op.concat(parts, last)


def update_cache(
    op: Composer, layer: CacheUpdate, cache: Tensor, update: Tensor, start: Tensor
) -> Tensor:
    """Spell a `CacheUpdate` as a choice, for each row, between the cache's and the update's."""
    axis, (items,) = layer.axis, start.shape
    capacity, count = cache.shape[axis], update.shape[axis]
    outer, inner = math.prod(cache.shape[:axis]), math.prod(cache.shape[axis + 1 :])
    slots = op.positions(capacity, 2, 3)
    fresh = op.sub(slots, _by_item(op, start, 3))
    sources = op.select(op.compare(_BELOW, fresh, count), op.add(fresh, capacity), slots)
    sources = op.select(op.compare(_BELOW, fresh, 0), slots, sources)
    firsts = op.reshape(op.mul(op.positions(outer), capacity + count), (items, -1, 1))
    rows = op.reshape(op.concat([cache, update], axis), (-1, inner))
    return op.reshape(op.gather(rows, op.add(firsts, sources)), cache.shape)
