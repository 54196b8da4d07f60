"""Recipes for the layers of transformers: attention, its cache, and block-quantized weights."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias

import nnplug_spec as spec
from nnplug.conformance.generation.sampler import LayerSampler
from nnplug.graphs.shapes import with_length
from nnplug_spec import DataType, Layer, TensorInfo
from nnplug_spec.layers.base import require

_Sample: TypeAlias = tuple[Layer, list[TensorInfo]]


def _positions(sampler: LayerSampler, name: str, batch: int) -> TensorInfo:
    return TensorInfo([sampler.vary(name, (1, batch))], DataType.SIGNED32)


def _attention(sampler: LayerSampler) -> _Sample:
    heads = sampler.field("heads", (4, 1, 2, 6, 9))
    batch = sampler.field("batch", (1, 1, 2, 3))
    is_decoding = sampler.choose("one query", (False, False, True))
    query = sampler.input(
        lambda: (batch, heads, 1 if is_decoding else sampler.length(), sampler.channels())
    )
    require(query.rank == 4, "the input is not a set of heads")
    batch, heads, queries, depth = query.shape
    groups = sampler.field("groups", [n for n in range(heads, 0, -1) if heads % n == 0])
    keys = sampler.length() + sampler.vary("cached keys", (queries, queries - 1, 0))
    keys = sampler.field("keys", [keys])
    width = sampler.vary("width", (depth, depth, sampler.channels()))
    masks = [(1, 1, 1, 1), (1, 1, queries, keys), (batch, 1, 1, keys), (1, heads, 1, keys)]
    masks += [(batch, 1, queries, keys), (batch, heads, queries, keys), (1, 1, queries, 1)]
    layer = spec.Attention(
        scale=sampler.field("scale", (depth**-0.5, 1.0, 0.3 * depth**-0.5)),
        causal=sampler.field("causal", (True, False)),
        window=sampler.field("window", (0, 0, 1, 3, max(keys // 2, 2))),
        softcap=sampler.field("softcap", (0.0, 0.0, 2.5, 30.0)),
    )
    shapes = (batch, groups, keys, depth), (batch, groups, keys, width), sampler.vary("mask", masks)
    positions = [_positions(sampler, name, batch) for name in ("length", "start")]
    return layer, [query, *map(query.with_shape, shapes), *positions]


def _rotary_embedding(sampler: LayerSampler) -> _Sample:
    x = sampler.input(least_rank=1)
    *rows, depth = x.shape
    pairs = sampler.vary("pairs", (depth // 2, depth // 2, depth // 4 or 1))
    by_position = [n if axis == len(rows) - 1 else 1 for axis, n in enumerate(rows)]
    some = [sampler.rng.choice((1, n)) for n in rows]
    table = x.with_shape((*sampler.vary("angles", (by_position, rows, some)), pairs))
    layer = spec.RotaryEmbedding(interleaved=sampler.field("interleaved", (False, True)))
    return layer, [x, table, table]


def _cache_update(sampler: LayerSampler) -> _Sample:
    cache = sampler.input(least_rank=1)
    axis = sampler.axis(cache.rank)
    capacity = cache.shape[axis]
    count = sampler.vary("count", (1, sampler.rng.randint(1, capacity), capacity, capacity + 2))
    update = cache.with_shape(with_length(cache.shape, axis, count))
    start = _positions(sampler, "start", cache.shape[0] if axis else 1)
    return spec.CacheUpdate(axis), [cache, update, start]


def _rms_normalization(sampler: LayerSampler) -> _Sample:
    x = sampler.input(least_rank=1)
    layer = spec.RmsNormalization(epsilon=sampler.field("epsilon", (1e-5, 1e-6, 1e-3, 0.1)))
    return layer, [x, x.with_shape(x.shape[-1:])]


def _blocks(sampler: LayerSampler, depth: int) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Return the fields and the tensors of a packed matrix with about `depth` columns."""
    bits = sampler.field("bits", (4, 2, 8))
    size = sampler.field("block_size", (32, 16, 64, 128, 4, 8, 12))
    rows, blocks = sampler.channels("filters"), -(-depth // size)
    if not (sampler.given or sampler.pinned):
        blocks = max(blocks, sampler.vary("blocks", (2, 1, 3, 5)))
    scales = sampler.tensor((rows, blocks))
    zero_points = scales.with_shape(sampler.vary("zero points", ((1, 1), scales.shape)))
    weights = TensorInfo((rows, blocks, size * bits // 8), DataType.UNSIGNED8)
    return {"bits": bits, "block_size": size}, [weights, scales, zero_points]


def _block_product(sampler: LayerSampler) -> _Sample:
    x = sampler.input(least_rank=1)
    fields, matrix = _blocks(sampler, x.shape[-1])
    rows, blocks = matrix[1].shape
    x = sampler.given or x.with_shape((*x.shape[:-1], blocks * fields["block_size"]))
    return spec.BlockQuantizedFullyConnected(**fields), [x, *matrix, x.with_shape([rows])]


def _block_gather(sampler: LayerSampler) -> _Sample:
    fields, matrix = _blocks(sampler, sampler.channels("depth"))
    return spec.BlockQuantizedGather(**fields), [*matrix, sampler.indices()]


TRANSFORMER_RECIPES: Final[dict[type[Layer], Callable[[LayerSampler], _Sample]]] = {
    spec.Attention: _attention,
    spec.RotaryEmbedding: _rotary_embedding,
    spec.CacheUpdate: _cache_update,
    spec.RmsNormalization: _rms_normalization,
    spec.BlockQuantizedFullyConnected: _block_product,
    spec.BlockQuantizedGather: _block_gather,
}
