"""Faults in the layers of transformers. The sound forms follow the definitions, a row at a time."""

import numpy as np

import nnplug_spec as spec
from support.faulty.parts import ID, faults


def _scores(layer, flaw, query, keys, mask):
    scores = layer.scale * (keys @ query)
    if flaw == "mask_added_before_the_softcap":
        scores, mask = scores + mask, 0
    if layer.softcap:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    return scores + mask


def _visible(layer, flaw, position, length):
    first = max(position - layer.window + (flaw != "window_one_too_wide"), 0) if layer.window else 0
    return slice(first, max(min(length, position + 1) if layer.causal else length, 0))


def attention(flaw):
    backend = spec.ArrayBackend(ID, api_version=spec.BackendVersion(1, 1))

    @backend.implements(spec.Attention)
    def attend(layer, query, key, value, mask, length, start, *, info):
        (batch, heads, queries, _), groups = query.shape, key.shape[1]
        mask = np.broadcast_to(mask, (batch, heads, queries, key.shape[2]))
        if flaw == "length_read_once":
            length = info.shared("length", length.copy)
        if flaw == "decoding_starts_at_the_last_key" and queries == 1:
            start = length - 1
        length, start = np.broadcast_to(length, batch), np.broadcast_to(start, batch)
        y = np.zeros(info.node.output.shape, np.float32)
        for b, h, i in np.ndindex(batch, heads, queries):
            group = h % groups if flaw == "heads_dealt_in_turn" else h // (heads // groups)
            seen = _visible(layer, flaw, start[b] + i, length[b])
            scores = _scores(layer, flaw, query[b, h, i], key[b, group, seen], mask[b, h, i, seen])
            if scores.size and (scores.max() > -np.inf or flaw == "hidden_row_gives_nan"):
                with np.errstate(invalid="ignore"):
                    powers = np.exp(scores - scores.max())
                y[b, h, i] = powers @ value[b, group, seen] / powers.sum()
            if flaw == "unseen_values_times_zero":
                y[b, h, i] += 0 * value[b, group].sum(0)
        return y

    return backend


def cache(flaw):
    backend = spec.ArrayBackend(ID, api_version=spec.BackendVersion(1, 1))

    @backend.implements(spec.CacheUpdate, in_place=True)
    def write(layer, cache, update, start, *, out):
        if flaw == "cache_cleared_before_the_copy":
            out[...] = 0
        if flaw != "always_in_place":
            out[...] = cache
        capacity, count = cache.shape[layer.axis], update.shape[layer.axis]
        if flaw == "start_clamped":
            start = start.clip(0, max(capacity - count, 0))
        for item, first in enumerate(start):
            items = slice(item, item + 1) if len(start) > 1 else slice(None)
            target, source = (np.moveaxis(x[items], layer.axis, 0) for x in (out, update))
            inside = (first + np.arange(count) >= 0) & (first + np.arange(count) < capacity)
            target[first + np.flatnonzero(inside)] = source[inside]

    return backend


def blocks(flaw):
    backend = spec.ArrayBackend(ID, api_version=spec.BackendVersion(1, 1))

    @backend.implements(spec.BlockQuantizedFullyConnected)
    def product(layer, x, weights, scales, zero_points, bias):
        shifts = np.arange(0, 8, layer.bits, dtype=np.uint8)
        if flaw == "two_bit_codes_reversed" and layer.bits == 2:
            shifts = shifts[::-1]
        codes = ((weights[..., None] >> shifts) & (2**layer.bits - 1)).reshape(*scales.shape, -1)
        if flaw == "zero_points_rounded":
            zero_points = np.rint(zero_points)
        # The codes are summed as they are, and the zero points are taken away afterwards.
        parts = x.reshape(*x.shape[:-1], -1, layer.block_size)
        sums = np.einsum("...bk,nbk->...nb", parts, codes.astype(np.float32))
        return ((sums - parts.sum(-1)[..., None, :] * zero_points) * scales).sum(-1) + bias

    return backend


def rows(flaw):
    backend = spec.ArrayBackend(ID, api_version=spec.BackendVersion(1, 1))

    @backend.implements(spec.RmsNormalization)
    def normalize(layer, x, scale):
        square = np.mean(x * x, -1, keepdims=True)
        if flaw == "epsilon_outside_the_root":
            return x / (np.sqrt(square) + layer.epsilon) * scale
        return x / np.sqrt(square + layer.epsilon) * scale

    @backend.implements(spec.RotaryEmbedding)
    def rotate(layer, x, cos, sin):
        pairs = np.arange(cos.shape[-1])
        apart = x.shape[-1] // 2 if flaw == "pairs_half_a_row_apart" else len(pairs)
        a, b = (2 * pairs, 2 * pairs + 1) if layer.interleaved else (pairs, pairs + apart)
        y, turned = x.copy(), (x[..., a] + 1j * x[..., b]) * (cos + 1j * sin)
        y[..., a], y[..., b] = turned.real, turned.imag
        return y

    return backend


FAULTS = [
    *faults(
        attention,
        "rule Attention",
        heads_dealt_in_turn="wrong",
        window_one_too_wide="wrong",
        mask_added_before_the_softcap="wrong",
        hidden_row_gives_nan="wrong",
        unseen_values_times_zero="wrong",
        length_read_once="wrong",
        decoding_starts_at_the_last_key="wrong",
    ),
    *faults(
        cache,
        "rule CacheUpdate",
        start_clamped="wrong",
        always_in_place="unwritten",
        cache_cleared_before_the_copy="wrong",
    ),
    *faults(
        blocks,
        "rule BlockQuantizedFullyConnected",
        two_bit_codes_reversed="wrong",
        zero_points_rounded="wrong",
    ),
    *faults(rows, "rule RmsNormalization", epsilon_outside_the_root="wrong"),
    *faults(rows, "rule RotaryEmbedding", pairs_half_a_row_apart="wrong"),
]
