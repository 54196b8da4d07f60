"""A plugin written for API 1.1, in the short form. It takes the layers of a decoder."""

import runpy

import numpy as np

from nnplug_spec import (
    ArrayBackend,
    Attention,
    BackendVersion,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    BlockQuantizedLayer,
    Option,
    RmsNormalization,
    RotaryEmbedding,
    Softmax,
)

backend = ArrayBackend(
    api_version=BackendVersion(1, 1),
    description="A decoder's layers on arrays",
    options=[Option("library", "", "a Python file whose sqrt replaces numpy's", loads_code=True)],
)


def shares(scores):
    """The softmax of the last axis, or zeros where no score is above minus infinity."""
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1)


@backend.implements(Softmax, axis=-1)
def softmax(layer, x):
    return shares(layer.beta * x.astype(np.float64))


@backend.implements(Attention)
def attention(layer, query, key, value, mask, length, start):
    (batch, heads, queries, _), (_, groups, keys, width) = query.shape, value.shape
    mask = np.broadcast_to(mask, (batch, heads, queries, keys))
    length, start = np.broadcast_to(length.clip(0, keys), batch), np.broadcast_to(start, batch)
    output = np.empty((batch, heads, queries, width))
    for item, head in np.ndindex(batch, heads):
        group, real = head // (heads // groups), slice(length[item])  # The rest may be NaN.
        scores = layer.scale * (query[item, head].astype(np.float64) @ key[item, group, real].T)
        if layer.softcap:
            scores = layer.softcap * np.tanh(scores / layer.softcap)
        scores += mask[item, head, :, real]
        behind = int(start[item]) + np.arange(queries)[:, None] - np.arange(length[item])
        if layer.causal:
            scores[behind < 0] = -np.inf
        if layer.window:
            scores[behind >= layer.window] = -np.inf
        output[item, head] = shares(scores) @ value[item, group, real]
    return output


@backend.implements(RotaryEmbedding)
def rotate(layer, x, cos, sin, *, out):
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if layer.interleaved else (pairs, pairs + len(pairs))
    a, b = x[..., first].astype(np.float64), x[..., second].astype(np.float64)
    out[...] = x
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin


@backend.implements(RmsNormalization)
def normalize(layer, x, scale, *, info, setup):
    library = setup.options["library"]
    sqrt = info.shared("sqrt", lambda: runpy.run_path(library)["sqrt"] if library else np.sqrt)
    return x / sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + layer.epsilon) * scale


def unpack(layer: BlockQuantizedLayer, weights, scales, zero_points):
    shifts = np.arange(0, 8, layer.bits, dtype=np.uint8)
    codes = (weights[..., None] >> shifts & (1 << layer.bits) - 1).reshape(*scales.shape, -1)
    matrix = (codes.astype(np.float64) - zero_points[..., None]) * scales[..., None]
    return matrix.reshape(len(scales), -1)


@backend.implements(BlockQuantizedFullyConnected)
def fully_connected(layer, x, weights, scales, zero_points, bias):
    return x @ unpack(layer, weights, scales, zero_points).T + bias


@backend.implements(BlockQuantizedGather, constant_inputs=["weights", "scales", "zero_points"])
def look_up(layer, weights, scales, zero_points, indices, *, info):
    constants = info.node.inputs[:3]
    table = info.packed(constants, layer.bits, lambda: unpack(layer, weights, scales, zero_points))
    return table[np.where(indices < 0, indices + len(table), indices).clip(0, len(table) - 1)]
