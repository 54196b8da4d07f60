"""The inputs of transformers' layers that are not plain numbers: masks, positions and codes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.cases import Feed
from nnplug_spec import Array, Layer, Node, TensorInfo


def special_input(
    layer: Layer, role: str, inputs: Sequence[TensorInfo], rng: np.random.Generator, *, wild: bool
) -> Array | None:
    """Return values for the input with this role, or None if any numbers will do.

    If `wild`, positions may lie outside the tensors that they refer to.
    """
    shape = inputs[(layer.input_names or (role,)).index(role)].shape
    match layer, role:
        case spec.Attention(), "mask":
            return _mask(inputs[3], rng)
        case spec.Attention(), "length":
            keys = inputs[1].shape[2]
            some = rng.integers(1, keys, endpoint=True, size=2)
            return rng.choice([0, 1, keys + 3, -1, *some] if wild else [keys, *some], shape)
        case spec.Attention(), "start":
            queries, keys = inputs[0].shape[2], inputs[1].shape[2]
            cached = max(keys - queries, 0)
            usual = [0, cached, *rng.integers(0, cached, endpoint=True, size=2)]
            return rng.choice([-1, -queries, keys - 1, keys + 2] if wild else usual, shape)
        case spec.CacheUpdate(axis=axis), "start":
            capacity, count = inputs[0].shape[axis], inputs[1].shape[axis]
            outside = [-count - 1, -(count // 2) - 1, -1, capacity - count // 2, capacity + 1]
            room = max(capacity - count, 0)
            return rng.choice(outside if wild else [0, room, *rng.integers(0, room + 1, 2)], shape)
        case spec.BlockQuantizedLayer(), "weights":
            return rng.integers(0, 256, shape)
        case spec.BlockQuantizedLayer(), "scales":
            # Sums then have about the size of the input. Exporters give scales of either sign.
            step = 4 / 2**layer.bits / np.sqrt(shape[1] * layer.block_size)
            return np.asarray(step * rng.uniform(0.4, 1.6, shape) * rng.choice((1, 1, -1), shape))
        case spec.BlockQuantizedLayer(), "zero_points":
            forms = (
                np.full(shape, 2 ** (layer.bits - 1)),
                rng.integers(0, 2**layer.bits, shape),
                rng.uniform(0, 2**layer.bits - 1, shape),
            )
            return forms[rng.integers(len(forms))]
    return None


def _mask(info: TensorInfo, rng: np.random.Generator) -> Array:
    """Biases, or hidden scores as exporters spell them. Some rows may be hidden whole."""
    if info.size == 1:
        return np.zeros(info.shape)
    bias = rng.standard_normal(info.shape) * rng.integers(2)
    hidden = rng.random(info.shape) < rng.choice((0.2, 0.6))
    hidden |= rng.random((*info.shape[:3], 1)) < 0.1
    hidden[..., : info.shape[3] * rng.integers(2) // 2] = True  # A prompt padded on the left.
    return np.where(hidden, rng.choice((-np.inf, -np.inf, -1e4)), bias)


def with_unseen_keys_poisoned(nodes: Sequence[Node], feed: Feed) -> Feed:
    """Put NaN in each `Attention`'s keys, values and mask from its `length` on."""
    arrays, readers = dict(feed), Counter(t.name for node in nodes for t in node.inputs)
    for node in (node for node in nodes if isinstance(node.layer, spec.Attention)):
        _, key, value, mask, length, _ = node.inputs
        if (lengths := feed.get(length.name, length.value)) is None:
            continue
        for tensor, axis in ((key, 2), (value, 2), (mask, 3)):
            if tensor.name in feed and readers[tensor.name] == 1:
                ends = lengths if tensor.shape[0] > 1 else lengths.max(keepdims=True)
                index = np.indices(tensor.shape, sparse=True)[axis]
                arrays[tensor.name] = array = feed[tensor.name].copy()
                array[np.broadcast_to(index >= ends.reshape(-1, 1, 1, 1), array.shape)] = np.nan
    return arrays
