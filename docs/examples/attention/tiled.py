"""Attention over one tile of keys at a time, with a running softmax."""

import numpy as np

from nnplug_spec import ArrayBackend, Attention

TILE = 64
backend = ArrayBackend()


@backend.implements(Attention, window=0, softcap=0.0)
def attention(layer, query, key, value, mask, length, start):
    (batch, heads, queries, _), (_, groups, keys, width) = query.shape, value.shape
    mask = np.broadcast_to(mask, (batch, heads, queries, keys))
    length, start = np.broadcast_to(length.clip(0, keys), batch), np.broadcast_to(start, batch)
    output = np.zeros((batch, heads, queries, width), np.float32)
    for item, head in np.ndindex(batch, heads):
        group, mixed = head // (heads // groups), output[item, head]
        positions = start[item] + np.arange(queries)[:, None]
        best, total = np.full((queries, 1), np.finfo(np.float32).min), 0
        for first in range(0, length[item], TILE):  # The keys from `length` on are padding.
            tile = np.arange(first, min(first + TILE, length[item]))
            scores = layer.scale * (query[item, head] @ key[item, group, tile].T)
            scores += mask[item, head][:, tile]
            if layer.causal:
                scores[tile > positions] = -np.inf
            before, best = best, np.maximum(best, scores.max(1, keepdims=True))
            shares, rescale = np.exp(scores - best), np.exp(before - best)
            total = total * rescale + shares.sum(1, keepdims=True)
            mixed[...] = mixed * rescale + shares @ value[item, group, tile]
        mixed /= np.where(total == 0, 1, total)
    return output
