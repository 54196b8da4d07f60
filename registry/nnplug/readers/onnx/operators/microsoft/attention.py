"""ONNX Runtime's attention operators. Inside, a tensor is `[batch, heads, tokens, features]`."""

from collections.abc import Iterable

import numpy as np

from nnplug.graphs.attention import as_mask, attend, keep_where, no_mask
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, as_tensor, filled
from nnplug.readers.onnx.operators.attention import by_head, by_token, rotate
from nnplug.readers.onnx.operators.linear import matmul
from nnplug.readers.onnx.operators.microsoft.registration import require_only, translates
from nnplug_spec import Attention, CacheUpdate, ComparisonOperation, DataType, Tensor

_AT_MOST = ComparisonOperation.LESS_OR_EQUAL
_BELOW = ComparisonOperation.LESS


def _scale(op: Operator, query: Tensor) -> float:
    return float(op.get("scale") or query.shape[3] ** -0.5)


def _kept_keys(op: Operator, mask: Tensor, batch: int, length: int) -> Iterable[Tensor]:
    """Read a mask of flags, or one of each item's end and perhaps start, as conditions."""
    if mask.info.rank in (2, 3):
        kept = op.compare(ComparisonOperation.GREATER, mask, 0)
        return [op.unsqueeze(kept, *range(1, 5 - mask.info.rank))]
    require(mask.shape in ((batch,), (2 * batch,)), f"a mask {list(mask.shape)} is not supported")
    bounds, keys = (
        op.reshape(op.cast(mask, DataType.SIGNED64), (-1, batch, 1, 1, 1)),
        op.positions(length),
    )
    kept = op.compare(_BELOW, keys, op.take(bounds, 0, 0))
    if bounds.shape[0] == 1:
        return [kept]
    return [kept, op.compare(_AT_MOST, op.take(bounds, 0, 1), keys)]


def _attend(
    op: Operator, heads: Iterable[Tensor], mask: Tensor | None, bias: Tensor | None, past: int
) -> Tensor:
    """Attend with a mask and a bias. Causally, the first query sees `past` keys and one more."""
    query, key, value = heads
    (batch, _, tokens, _), keys = query.shape, key.shape[2]
    penalty = op.constant(op.get("mask_filter_value", -10000.0), query.dtype)
    for kept in _kept_keys(op, mask, batch, keys) if mask else ():
        bias = op.add(bias, op.select(kept, 0, penalty)) if bias else op.select(kept, 0, penalty)
    bias = as_mask(op, bias) if bias else no_mask(op, query.dtype)
    causal = bool(op.get("unidirectional"))
    if causal and keys > past + tokens:
        # ONNX Runtime never masks the last query, even where keys outnumber the queries.
        causal, lasts = False, op.add(op.positions(tokens, 0, 2), past)
        lasts = op.select(op.compare(_BELOW, lasts, past + tokens - 1), lasts, keys)
        bias = op.select(op.compare(_AT_MOST, op.positions(keys), lasts), bias, -np.inf)
    layer = Attention(scale=_scale(op, query), causal=causal)
    positions = op.lengths([keys]), op.lengths([past])
    return by_token(op, op.emit(layer, query, key, value, bias, *positions))


@translates("Attention")
def attention(op: Operator, x: Tensor, weights: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
    bias, mask, past, score_bias, _ = filled(rest, 5)
    return self_attention(op, matmul(op, x, weights, bias), mask, past, score_bias)


def self_attention(
    op: Operator, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """Attend, given each token's query, key and value side by side."""
    require_only(
        op, "num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"
    )
    widths = op.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    query, key, value = (by_head(op, x, op["num_heads"]) for x in op.split(projected, 2, widths))
    if past is not None:
        key, value = (op.concat([op.take(past, 0, i), x], 2) for i, x in enumerate((key, value)))
    y = _attend(op, (query, key, value), mask, bias, past.shape[3] if past else 0)
    return (y, op.stack([key, value], 0)) if op.wants(1) else (y,)


@translates("MultiHeadAttention")
def multi_head_attention(op: Operator, query: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
    require_only(op, "num_heads", "scale", "mask_filter_value", "unidirectional")
    require(not any(rest[7:]), "a cache that past and present share is not supported")
    key, value, bias, mask, score_bias, *pasts = filled(rest[:7], 7)
    require(key and value, "packed queries, keys and values are not supported")
    parts = [query, as_tensor(key), as_tensor(value)]
    width = query.shape[2]
    biases = op.split(bias, 0, [width, width, bias.shape[0] - 2 * width]) if bias else [None] * 3
    # Keys and values that are already by head have had their bias.
    query, *cached = (
        x if x.info.rank == 4 else by_head(op, op.add(x, b) if b else x, op["num_heads"])
        for x, b in zip(parts, biases, strict=True)
    )
    keys, values = (
        op.concat([past, x], 2) if past else x for past, x in zip(pasts, cached, strict=True)
    )
    earlier = pasts[0].shape[2] if pasts[0] else 0
    return _attend(op, (query, keys, values), mask, score_bias, earlier), keys, values


def _counted_from(op: Operator, first: Tensor, tokens: int) -> Tensor:
    """Return the positions of tokens that follow each other, as `[batch or 1, tokens]`."""
    return op.add(op.reshape(first, (-1, 1)), op.positions(tokens, dtype=first.dtype))


@translates("RotaryEmbedding")
def rotary_embedding(
    op: Operator, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    require_only(op, "interleaved", "num_heads", "rotary_embedding_dim", "scale")
    op.choice("scale", 1.0)
    heads = by_head(op, x, op.get("num_heads") or x.shape[-1] // (2 * cos.shape[1]))
    if positions.info.size == 1:
        positions = _counted_from(op, positions, heads.shape[2])
    pairs = op.get("rotary_embedding_dim", 0) // 2 or cos.shape[1]
    # ONNX Runtime reads a table in rows of `pairs` numbers, even if the table is wider.
    cos, sin = (
        op.reshape(op.take(op.reshape(table, [-1]), 0, slice(table.shape[0] * pairs)), (-1, pairs))
        if table.shape[1] != pairs
        else table
        for table in (cos, sin)
    )
    angles = op.gather(cos, positions), op.gather(sin, positions)
    y = rotate(op, heads, *angles, op.get("interleaved"))
    return by_token(op, y) if x.info.rank == 3 else y


@translates("GroupQueryAttention")
def group_query_attention(op: Operator, query: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
    require_only(
        op,
        *("num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax"),
        *("causal", "local_window_size", "do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    )
    op.choice("causal", 1)
    require(not any(rest[11:]), "inputs after head_sink are not supported")
    key, value, *pasts, lasts, total, cos, sin, turns, bias, sink = filled(rest[:11], 11)
    heads, shared = op["num_heads"], op["kv_num_heads"]
    if key is None or value is None:
        packed = by_head(op, query, heads + 2 * shared)
        query, key, value = op.split(packed, 1, [heads, shared, shared])
    else:
        query = by_head(op, query, heads)
        key, value = (by_head(op, x, shared) for x in (key, value))
    (batch, _, tokens, _), total = query.shape, op.reshape(as_tensor(total), [1])

    # Each item of the batch has its own number of earlier tokens, unless this is the first prompt.
    count = op.lengths([tokens])
    length = op.add(op.reshape(op.cast(as_tensor(lasts), count.dtype), [batch]), 1)
    is_first = op.compare(ComparisonOperation.EQUAL, op.cast(total, count.dtype), count)
    start = keep_where(op, is_first, op.lengths([0]), op.sub(length, count))
    if op.get("do_rotary"):
        if turns:
            first = op.gather(op.reshape(turns, [-1]), np.array([0]))
            positions = keep_where(op, is_first, _counted_from(op, first, tokens), turns)
        else:
            positions = _counted_from(op, start, tokens)
        angles = op.gather(as_tensor(cos), positions), op.gather(as_tensor(sin), positions)
        # The cache holds rounded keys anyway.
        query, key = (
            op.allow_rounding(rotate(op, x, angles[0], angles[1], op.get("rotary_interleaved")))
            for x in (query, key)
        )
    pasts = [past if past and past.info.size else None for past in pasts]
    held = pasts[0].shape[2] if pasts[0] else 0
    slots = _present_length(op, total, held, tokens)
    keys, values = (
        _appended(op, past, x, start, slots) for past, x in zip(pasts, (key, value), strict=True)
    )
    # ONNX Runtime clears what follows an item's tokens. A lone item fills a cache that grows.
    # No query sees those slots, so clearing them first lets the cache be updated in place.
    if batch > 1 or slots != held + tokens:
        ends = op.reshape(op.add(start, count), (-1, 1, 1, 1))
        is_used = op.compare(_BELOW, op.positions(slots, 2, 4, ends.dtype), ends)
        keys, values = (keep_where(op, is_used, x, 0) for x in (keys, values))

    window = op.get("local_window_size", -1)
    require(window != 0, "its window is empty")
    layer = Attention(
        scale=_scale(op, query), causal=True, window=max(window, 0), softcap=op.get("softcap", 0)
    )
    mask = op.pad(bias, [(0, slots - bias.shape[-1])]) if bias else no_mask(op, query.dtype)
    inputs = query, keys, values, as_mask(op, mask), length, start
    if sink is None and op.get("smooth_softmax") == 1:
        sink = op.constant([0], query.dtype)
    y = attend(op, layer, *inputs, sink=sink) if sink else op.emit(layer, *inputs)
    return by_token(op, y), keys, values


def _present_length(op: Operator, total: Tensor, held: int, tokens: int) -> int:
    """Return the length of the cache that comes out, which is the past's if that has room.

    The value of `total` would cost a plan for each, so it is asked for only if nothing else tells.
    """
    if not op.wants(1) and not op.wants(2):
        return held + tokens
    names = (*op.node.inputs[3:4], *op.node.outputs[1:2])
    stated = [(op.types[name].shape or ())[2:3] for name in names if name in op.types]
    # Only a number is trusted, since exporters reuse a symbol for lengths that differ.
    if stated == [(held,)] * 2 and not total.is_constant:
        return held
    return max(held, op.scalar(total))


def _appended(op: Operator, past: Tensor | None, new: Tensor, start: Tensor, slots: int) -> Tensor:
    """Return a cache of `slots` tokens, in which the new ones follow each item's `start` first."""
    held, tokens = past.shape[2] if past else 0, new.shape[2]
    if past is None or slots == held + tokens:
        cache = op.concat([past, new], 2) if past else op.pad(new, [(0, slots - tokens), (0, 0)])
        if past is None or (start.value is not None and all(n == held for n in start.value.flat)):
            return cache
    else:
        cache = op.pad(past, [(0, slots - held), (0, 0)])
    return op.allow_rounding(op.emit(CacheUpdate(2), cache, new, start))
