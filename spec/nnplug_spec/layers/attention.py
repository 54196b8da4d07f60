"""Attention, and the layers that prepare its queries, keys and values."""

import math

from attrs import field, frozen

from nnplug_spec.layers.base import (
    Infos,
    Layer,
    broadcast,
    require,
    require_axis,
    require_float,
    require_per_tensor,
    require_rank,
    require_same_type,
    require_shape,
    require_static,
)
from nnplug_spec.tensors import DataType, TensorInfo


@frozen(kw_only=True)
class Attention(Layer):
    """`softmax(scale * query @ key.T + mask) @ value`, over the keys that each query may see.

    The query is `[batch, heads, queries, depth]`, the key `[batch, groups, keys, depth]` and the
    value `[batch, groups, keys, width]`. The output is `[batch, heads, queries, width]`. Head `h`
    reads group `h // (heads / groups)`. The mask has the query's type and four axes, and
    broadcasts to `[batch, heads, queries, keys]`. For no mask, give a constant `[1, 1, 1, 1]` zero.

    `length` and `start` are `SIGNED32`, with one number for each of the batch, or one for all.
    Query `i` stands at position `start + i`. It sees key `j` if all of these hold:

    - `j < length`. The key, the value and the mask may hold anything from there on, NaN included,
      so never let them into a sum;
    - `j <= start + i`, if the layer is `causal`;
    - `j > start + i - window`, if `window` is not 0.

    A positive `softcap` turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the
    mask is added. A query that sees no key, or only scores of minus infinity, gives zeros. Scores
    and sums of 16-bit floats are kept in float32.
    """

    input_names = ("query", "key", "value", "mask", "length", "start")

    scale: float = field(converter=float)
    causal: bool = False
    window: int = 0
    softcap: float = field(default=0.0, converter=float)

    def infer(
        self,
        query: TensorInfo,
        key: TensorInfo,
        value: TensorInfo,
        mask: TensorInfo,
        length: TensorInfo,
        start: TensorInfo,
    ) -> Infos:
        require(math.isfinite(self.scale), "scale must be finite")
        require(self.window >= 0 and self.softcap >= 0, "window and softcap cannot be negative")
        require_float(query)
        require_same_type(query, key, value, mask)
        require_static(query, key, value, mask)
        for name, info in zip(self.input_names, (query, key, value, mask), strict=False):
            require_rank(name, info, 4)
        (batch, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
        require_shape("key", key, (batch, groups, keys, depth))
        require_shape("value", value, (batch, groups, keys, width))
        require(groups > 0 and heads % groups == 0, f"{heads} heads do not make {groups} groups")
        _require_broadcast("mask", mask, (batch, heads, queries, keys))
        _require_positions("length", length, batch)
        _require_positions("start", start, batch)
        return (query.with_shape((batch, heads, queries, width)),)


@frozen(kw_only=True)
class RotaryEmbedding(Layer):
    """Rotate pairs of the last axis, `(a, b)`, to `(a * cos - b * sin, b * cos + a * sin)`.

    `cos` and `sin` have the input's rank and type. Their last axis has one number for each of `P`
    pairs, and their other axes broadcast to the input's. Pair `i` is the elements `i` and `i + P`,
    or `2 * i` and `2 * i + 1` if `interleaved`. Elements from `2 * P` on pass unchanged.
    """

    input_names = ("input", "cos", "sin")

    interleaved: bool = False

    def infer(self, x: TensorInfo, cos: TensorInfo, sin: TensorInfo) -> Infos:
        require_float(x)
        require(x.rank >= 1, "the input is a scalar")
        require_same_type(x, cos, sin)
        require_static(x, cos)
        require_rank("cos", cos, x.rank)
        require_shape("sin", sin, cos.shape)
        pairs = cos.shape[-1]
        require(0 < 2 * pairs <= x.shape[-1], f"{pairs} pairs do not fit in {x.shape[-1]} elements")
        _require_broadcast("cos", cos, (*x.shape[:-1], pairs))
        return (x,)


@frozen
class CacheUpdate(Layer):
    """Give the cache with `update` written into it along `axis`, from the index `start`.

    The two have one type and differ in shape only along `axis`. `start` is `SIGNED32`: one number,
    or one for each index of axis 0 if `axis` is another. What would fall outside the cache, at
    either end, is left out.

    A rule may state `in_place`. The output can then be the very bytes of the cache, and the
    workload need write only the update. It must still copy the cache when they are apart.
    """

    input_names = ("cache", "update", "start")
    requantizes = False

    axis: int

    def infer(self, cache: TensorInfo, update: TensorInfo, start: TensorInfo) -> Infos:
        require_axis(self.axis, cache)
        require_per_tensor(cache)
        require_static(cache, update)
        require(cache.is_type_space_match(update), "the cache and the update differ in type")
        require_rank("update", update, cache.rank)
        before, after = cache.shape[: self.axis], cache.shape[self.axis + 1 :]
        require_shape("update", update, (*before, update.shape[self.axis], *after))
        _require_positions("start", start, cache.shape[0] if self.axis else 1)
        return (cache,)


def _require_broadcast(name: str, info: TensorInfo, shape: tuple[int, ...]) -> None:
    require(
        broadcast(info.shape, shape) == shape,
        f"{name} has shape {list(info.shape)}, which does not broadcast to {list(shape)}",
    )


def _require_positions(name: str, info: TensorInfo, batch: int) -> None:
    require(info.dtype is DataType.SIGNED32, f"{name} is {info.dtype.name}, not SIGNED32")
    require(
        info.shape in ((1,), (batch,)), f"{name} has shape {list(info.shape)}, not [1] or [{batch}]"
    )
