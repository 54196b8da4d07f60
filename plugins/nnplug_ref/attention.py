"""Attention, rotary embedding and the cache update."""

import numpy as np

from nnplug_ref.arithmetic import load, store
from nnplug_ref.backend import FLOATS, implements
from nnplug_spec import Array, Attention, CacheUpdate, RotaryEmbedding, WorkloadInfo


@implements(Attention, FLOATS)
def attention(
    layer: Attention,
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    length: Array,
    start: Array,
    *,
    info: WorkloadInfo,
) -> Array:
    (batch, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
    tensor = info.node.output
    mask = np.broadcast_to(mask, (batch, heads, queries, keys))
    lengths, starts = np.broadcast_to(length.clip(0, keys), batch), np.broadcast_to(start, batch)
    output = np.empty(tensor.shape, tensor.dtype.numpy)
    for item, valid in enumerate(lengths):
        # The heads of a group read the same keys, so their queries make one matrix.
        rows = heads // groups * queries
        grouped = load(query[item], tensor).reshape(groups, rows, depth)
        scores = layer.scale * (grouped @ load(key[item, :, :valid], tensor).mT)
        scores = scores.reshape(heads, queries, valid)
        if layer.softcap:
            scores = layer.softcap * np.tanh(scores / layer.softcap)
        scores = scores + load(mask[item, ..., :valid], tensor)
        seen = _visible(layer, int(starts[item]), queries, valid)
        shares = _softmax(np.where(seen, scores, -np.inf)).reshape(groups, rows, valid)
        mixed = shares @ load(value[item, :, :valid], tensor)
        output[item] = store(mixed.reshape(heads, queries, width), tensor)
    return output


def _visible(layer: Attention, start: int, queries: int, keys: int) -> Array:
    """Whether each query may see each key."""
    behind = start + np.arange(queries)[:, None] - np.arange(keys)
    in_order = (behind >= 0) | (not layer.causal)
    return np.asarray(in_order & ((behind < layer.window) | (layer.window == 0)))


def _softmax(scores: Array) -> Array:
    """The softmax of each row, or zeros where every score is minus infinity."""
    best = scores.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(best == -np.inf, 0, best))
    total = powers.sum(-1, np.float64, keepdims=True)
    return np.asarray(powers / np.where(total == 0, 1, total), scores.dtype)


@implements(RotaryEmbedding, FLOATS)
def rotary_embedding(
    layer: RotaryEmbedding, x: Array, cos: Array, sin: Array, *, info: WorkloadInfo
) -> Array:
    x, cos, sin = map(load, (x, cos, sin), info.node.inputs)
    pairs = cos.shape[-1]
    if layer.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    a, b, y = x[..., first], x[..., second], x.copy()
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return store(y, info.node.output)


@implements(CacheUpdate, in_place=True)
def cache_update(
    layer: CacheUpdate, cache: Array, update: Array, start: Array, *, out: Array
) -> None:
    if out.ctypes.data != cache.ctypes.data:
        out[...] = cache
    capacity, count = cache.shape[layer.axis], update.shape[layer.axis]
    for item, offset in enumerate(start.tolist()):
        items = slice(item, item + 1) if len(start) > 1 else slice(None)
        target, source = (np.moveaxis(array[items], layer.axis, 0) for array in (out, update))
        begin, end = max(offset, 0), min(offset + count, capacity)
        if begin < end:
            target[begin:end] = source[begin - offset : end - offset]
