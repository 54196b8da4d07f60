"""ONNX Runtime's attention operators. Inside, a tensor is `[batch, heads, tokens, features]`."""

from collections.abc import Iterable

import numpy as np

from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, as_tensor, filled
from nnplug.readers.onnx.operators.linear import matmul
from nnplug.readers.onnx.operators.microsoft.registration import require_only, translates
from nnplug_spec import ActivationFunction, ComparisonOperation, DataType, Softmax, Tensor

_AT_MOST = ComparisonOperation.LESS_OR_EQUAL
_BELOW = ComparisonOperation.LESS


def _by_head(op: Operator, x: Tensor, heads: int) -> Tensor:
    batch, tokens, width = x.shape
    require(heads > 0 and width % heads == 0, f"{width} features are not {heads} heads")
    return op.transpose(op.reshape(x, (batch, tokens, heads, width // heads)), (0, 2, 1, 3))


def _by_token(op: Operator, x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return op.reshape(op.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))


def _scores(op: Operator, query: Tensor, key: Tensor) -> Tensor:
    """Heads that share their keys are multiplied as one long head, so that no key is copied."""
    (batch, heads, tokens, size), shared = query.shape, key.shape[1]
    require(heads % shared == 0, f"{heads} heads cannot share {shared} keys")
    query = op.mul(query, op.get("scale") or size**-0.5)
    query = op.reshape(query, (batch, shared, heads // shared * tokens, size))
    scores = matmul(op, query, op.move_axis(key, 2, 3))
    return op.reshape(scores, (batch, heads, tokens, key.shape[2]))


def _attend(op: Operator, scores: Tensor, value: Tensor, sink: Tensor | None = None) -> Tensor:
    """Weigh the values. A sink is one more score for each head, which has no value."""
    (batch, heads, tokens, length), (_, shared, _, size) = scores.shape, value.shape
    if sink is not None:
        column = op.broadcast_to(op.reshape(sink, (-1, 1, 1)), (batch, heads, tokens, 1))
        scores = op.concat([scores, column], 3)
    weights = op.take(op.emit(Softmax(axis=3), scores), 3, slice(length))
    y = matmul(op, op.reshape(weights, (batch, shared, heads // shared * tokens, length)), value)
    return _by_token(op, op.reshape(y, (batch, heads, tokens, size)))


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


def _masked(
    op: Operator, scores: Tensor, mask: Tensor | None, bias: Tensor | None, past: int
) -> Tensor:
    """Apply the bias and the masks. Causally, the first query sees the `past` keys and one more."""
    batch, _, tokens, length = scores.shape
    scores = op.add(scores, bias) if bias else scores
    penalty = op.constant(op.get("mask_filter_value", -10000.0), scores.dtype)
    for kept in _kept_keys(op, mask, batch, length) if mask else ():
        scores = op.add(scores, op.select(kept, 0, penalty))
    if op.get("unidirectional") and tokens > 1:
        # ONNX Runtime never masks the last query, even where keys outnumber the queries.
        op.reserve_table([tokens])
        positions = op.indices(np.append(past + np.arange(tokens - 1), length)[:, None])
        scores = op.select(op.compare(_AT_MOST, op.positions(length), positions), scores, -np.inf)
    return scores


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
    query, key, value = (_by_head(op, x, op["num_heads"]) for x in op.split(projected, 2, widths))
    if past is not None:
        key, value = (op.concat([op.take(past, 0, i), x], 2) for i, x in enumerate((key, value)))
    earlier = past.shape[3] if past else 0
    y = _attend(op, _masked(op, _scores(op, query, key), mask, bias, earlier), value)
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
        x if x.info.rank == 4 else _by_head(op, op.add(x, b) if b else x, op["num_heads"])
        for x, b in zip(parts, biases, strict=True)
    )
    keys, values = (
        op.concat([past, x], 2) if past else x for past, x in zip(pasts, cached, strict=True)
    )
    earlier = pasts[0].shape[2] if pasts[0] else 0
    scores = _masked(op, _scores(op, query, keys), mask, score_bias, earlier)
    return _attend(op, scores, values), keys, values


def _rotated(
    op: Operator, x: Tensor, positions: Tensor, tables: Iterable[Tensor], interleaved: bool
) -> Tensor:
    """Turn pairs of the first features by the angles for `positions`, `[batch or 1, tokens]`."""
    cos, sin = (op.unsqueeze(op.gather(table, positions), 1) for table in tables)
    pairs, size = cos.shape[3], x.shape[3]
    require(2 * pairs <= size, f"it turns {2 * pairs} of {size} features")
    if interleaved:
        a, b = (op.take(x, 3, slice(first, 2 * pairs, 2)) for first in (0, 1))
    else:
        a, b = (op.take(x, 3, slice(first, first + pairs)) for first in (0, pairs))
    parts = [op.sub(op.mul(a, cos), op.mul(b, sin)), op.add(op.mul(a, sin), op.mul(b, cos))]
    if interleaved:
        parts = [op.reshape(op.stack(parts, 4), (*x.shape[:3], 2 * pairs))]
    if 2 * pairs < size:
        parts.append(op.take(x, 3, slice(2 * pairs, None)))
    return op.concat(parts, 3)


@translates("RotaryEmbedding")
def rotary_embedding(
    op: Operator, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    require_only(op, "interleaved", "num_heads", "rotary_embedding_dim", "scale")
    op.choice("scale", 1.0)
    heads = x
    if x.info.rank == 3:
        heads = _by_head(op, x, op.get("num_heads") or x.shape[2] // (2 * cos.shape[1]))
    if positions.info.size == 1:
        positions = op.add(op.reshape(positions, (1, 1)), op.positions(heads.shape[2]))
    pairs = op.get("rotary_embedding_dim", 0) // 2 or cos.shape[1]
    # ONNX Runtime reads a table in rows of `pairs` numbers, even if the table is wider.
    tables = (
        op.reshape(op.take(op.reshape(table, [-1]), 0, slice(table.shape[0] * pairs)), (-1, pairs))
        for table in (cos, sin)
    )
    y = _rotated(op, heads, positions, tables, bool(op.get("interleaved")))
    return _by_token(op, y) if x.info.rank == 3 else y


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
        packed = _by_head(op, query, heads + 2 * shared)
        query, key, value = op.split(packed, 1, [heads, shared, shared])
    else:
        query = _by_head(op, query, heads)
        key, value = (_by_head(op, x, shared) for x in (key, value))
    (batch, _, tokens, _), length = query.shape, op.scalar(as_tensor(total))

    # Each item of the batch has its own number of earlier tokens, unless this is the first prompt.
    last = op.reshape(op.cast(as_tensor(lasts), DataType.SIGNED64), (batch, 1))
    earlier = op.zeros((batch, 1), last.dtype) if tokens == length else op.sub(last, tokens - 1)
    positions = op.add(earlier, op.positions(tokens))
    if op.get("do_rotary"):
        tables, interleaved = (as_tensor(cos), as_tensor(sin)), bool(op.get("rotary_interleaved"))
        angles = turns if turns and tokens < length else positions
        if turns and tokens == length:
            angles = op.add(op.crop(turns, [slice(1)] * 2), positions)
        query, key = (_rotated(op, x, angles, tables, interleaved) for x in (query, key))
    keys, values = (
        _appended(op, past, x, earlier, length) for past, x in zip(pasts, (key, value), strict=True)
    )

    scores = _scores(op, query, op.take(keys, 2, slice(length)))
    if cap := op.get("softcap"):
        scores = op.mul(op.activate(ActivationFunction.TANH, op.div(scores, cap)), cap)
    scores = op.add(scores, bias) if bias else scores
    # The padding at the end of a short prompt attends as its last real token does.
    ages = op.sub(
        op.reshape(op.minimum(positions, last), (batch, 1, tokens, 1)), op.positions(length)
    )
    scores = op.select(op.compare(_AT_MOST, 0, ages), scores, -np.inf)
    if (window := op.get("local_window_size", -1)) >= 0:
        scores = op.select(op.compare(_BELOW, ages, window), scores, -np.inf)
    if sink is None and op.get("smooth_softmax") == 1:
        sink = op.constant([0], scores.dtype)
    return _attend(op, scores, op.take(values, 2, slice(length)), sink), keys, values


def _appended(
    op: Operator, past: Tensor | None, new: Tensor, earlier: Tensor, length: int
) -> Tensor:
    """Return a cache with each item's `earlier` tokens, then the new ones, then zeros."""
    batch, heads, tokens, size = new.shape
    held = past.shape[2] if past else 0
    slots = op.positions(max(length, held))
    if past is None or tokens == length:
        return op.pad(new, [(0, slots.shape[0] - tokens), (0, 0)])
    rows = op.concat([past, new, op.zeros((batch, heads, 1, size), new.dtype)], 2)
    fresh = op.sub(slots, earlier)
    later = op.add(op.select(op.compare(_BELOW, fresh, tokens), fresh, tokens), held)
    sources = op.select(op.compare(_BELOW, fresh, 0), slots, later)
    starts = op.reshape(op.mul(op.positions(batch * heads), rows.shape[2]), (batch, heads, 1))
    return op.gather(op.reshape(rows, (-1, size)), op.add(starts, op.unsqueeze(sources, 1)))
