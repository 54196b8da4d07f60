"""The traits of a layer: whatever may select another path through a kernel."""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import Any, Final, TypeAlias

import attrs
import numpy as np

import nnplug_spec as spec
from nnplug.conformance.generation.data import Pattern
from nnplug.conformance.pairs import Traits
from nnplug.graphs.work import count_operations
from nnplug_spec import DataType, Node, Shape, Tensor

_Found: TypeAlias = Iterator[tuple[str, object]]

_LARGE_BYTES: Final = 256 << 10


def kind_of(dtype: DataType) -> str:
    """The kind of number that a type holds."""
    if dtype.is_quantized or dtype.is_float:
        return "quantized" if dtype.is_quantized else "float"
    return "integer" if dtype.is_integer else "boolean"


def is_cube(shape: Shape) -> bool:
    """Whether a layer that takes one axis for another would still have the right shapes."""
    return len(shape) > 2 and min(shape) == max(shape) > 1


def traits_of(node: Node, pattern: Pattern = Pattern.ORDINARY) -> Traits:
    """Describe a layer whose constants follow `pattern`."""
    data = node.inputs[node.layer.data_input]
    found = [("type", data.dtype.name), ("constants", pattern.name), *_fields(node), *_sizes(node)]
    found += (*_operands(node), *_scales(node))
    return kind_of(data.dtype), *(f"{name}: {value}" for name, value in found)


def _fields(node: Node) -> _Found:
    layer, rank = node.layer, node.inputs[0].info.rank
    if isinstance(layer, spec.WindowLayer):
        yield from _window(node, layer)
    for field in attrs.fields(type(layer)):
        name, value = field.name, getattr(layer, field.name)
        if isinstance(value, enum.Enum | bool | str) or name in ("bits", "block_size"):
            yield name, getattr(value, "name", value)
        elif isinstance(value, float):
            yield name, value if value in (0, 1) else np.searchsorted((0, 0.01, 1), value)
        elif name in ("axis", "axes"):
            axes = np.ravel(value).tolist()
            yield name, (0 in axes, rank - 1 in axes, len(axes) > 1)
        elif name in ("groups", "multiplier", "window"):
            yield name, _count(value)
        elif name == "permutation":
            yield name, (value[-1] == rank - 1, tuple(np.argsort(value)) == value)
        elif name == "padding":
            yield name, (bool(np.any(value)), any(before != after for before, after in value))
        elif name == "output_padding":
            yield name, any(value)
    if isinstance(layer, spec.StridedSlice):
        yield "steps", (min(layer.stride) < 0, max(map(abs, layer.stride)) > 1, layer.stride[-1])
    if isinstance(layer, spec.Resize):
        ratios = np.divide(layer.size, layer.data_layout.split(node.inputs[0].shape)[1:3])
        yield "ratios", [2 if ratio == 2 else "up" if ratio > 1 else "down" for ratio in ratios]


def _window(node: Node, layer: spec.WindowLayer) -> _Found:
    """A stride shows only with a second window, and a dilation only with a second tap."""
    images = [layer.data_layout.split(t.shape) for t in (node.inputs[0], node.output)]
    sides = np.min(images, axis=0)[1:3]
    stride = np.where(sides > 1, layer.stride, 1).tolist()
    dilation = np.where(np.array(layer.kernel) > 1, layer.dilation, 1).tolist()
    for name, (height, width) in (
        ("kernel", layer.kernel),
        ("stride", stride),
        ("dilation", dilation),
    ):
        yield name, (_count(max(height, width)), height == width)
    is_common = layer.kernel in ((1, 1), (3, 3)) and stride in ([1, 1], [2, 2])
    yield "common window", (layer.kernel[0], stride[0]) if is_common else None


def _sizes(node: Node) -> _Found:
    layer, x, y = node.layer, node.inputs[node.layer.data_input].info, node.output.info
    if isinstance(layer, spec.SpatialLayer):
        batch, height, width, channels = layer.data_layout.split(y.shape)
        yield "input channels", _length(layer.data_layout.split(x.shape)[3])
        yield from (("channels", _length(channels)), ("width", _length(width)))
        yield from (("height", _tier(height, (1, 7, 32))), ("batch", _tier(batch, (1, 4))))
    else:
        yield "rank", min(x.rank, 6)
        yield "cube", is_cube(x.shape)
        yield "row", _length(math.prod(x.shape[-1:]))
        yield "rows", _length(math.prod(x.shape[:-1]))
        if not layer.elementwise:
            yield "output row", _length(math.prod(y.shape[-1:]))
    if hasattr(layer, "axis"):
        yield "axis length", _length(x.shape[layer.axis])
    if isinstance(layer, spec.Lstm):
        yield "steps", _tier(x.shape[1], (1, 16))
    if isinstance(layer, spec.Attention):
        (batch, heads, queries, _), (_, groups, keys, _) = x.shape, node.inputs[1].shape
        yield from (("queries", _length(queries)), ("keys", _length(keys)), ("batch", batch > 1))
        yield "groups", (groups == 1, groups == heads)
    yield "terms", _tier(count_operations(node) // y.size, (1, 32, 256, 1000, 4000))
    yield "parts", _tier(max(len(node.inputs), len(node.outputs)), (2, 16))
    yield "large", max(t.info.nbytes for t in node.inputs + node.outputs) > _LARGE_BYTES


def _operands(node: Node) -> _Found:
    names = node.layer.input_names or ("first", "second")
    for name, tensor in zip(names, node.inputs, strict=False):
        yield name, _origin(tensor)
        if name in ("a", "b", "condition", "mask", "cos", "update", "zero_points"):
            yield f"shape of {name}", _spread(tensor.shape, _whole(node, name))
        elif name in ("indices", "length", "start"):
            yield f"form of {name}", (tensor.dtype.name, tensor.info.rank, tensor.info.size > 1)
    yield "read twice", len(set(node.inputs)) < len(node.inputs)


def _origin(tensor: Tensor) -> str:
    if tensor.value is None:
        return "variable"
    low, high = tensor.value.min(), tensor.value.max()
    if tensor.info.size == 1 or low != high:
        return "constant"
    return f"all {np.clip(np.rint(tensor.info.dequantize(tensor.value).flat[0]), 0, 2):g}"


def _whole(node: Node, name: str) -> Shape:
    """The shape that an operand is spread over."""
    if name == "mask":
        return (*node.output.shape[:3], node.inputs[1].shape[2])
    return node.inputs[-3].shape if name == "zero_points" else node.output.shape


def _spread(shape: Shape, whole: Shape) -> object:
    """Which of the last runs of axes are broadcast, and whether axes are left out."""
    axes = itertools.zip_longest(shape[::-1], whole[::-1], fillvalue=1)
    runs = [key for key, _ in itertools.groupby(n == 1 for n, m in axes if m != 1)]
    return runs[:3] or [False], len(shape) < len(whole)


def _scales(node: Node) -> _Found:
    quantized = [t for t in (*node.inputs[:2], node.output) if t.dtype.is_quantized]
    if not quantized:
        return
    codes, limits = (
        [t.require_quantization() for t in quantized],
        np.iinfo(quantized[0].dtype.numpy),
    )
    x, middle = codes[0], (limits.min + limits.max + 1) // 2
    yield "zero point", (x.zero_points[0] == limits.min, x.zero_points[0] == middle)
    if "weights" not in (node.layer.input_names or ()):
        yield (
            "scales",
            (len({code.scales for code in codes}) > 1, len(set(codes)) > 1, x.per_channel),
        )
        return
    _, weights, y = codes
    yield "weight scales", _tier(max(weights.scales) / min(weights.scales), (1, 100))
    yield (
        "weight zero points",
        (weights.zero_points[0] in (0, 128), len(set(weights.zero_points)) > 1),
    )
    yield "multiplier over 1", x.scale * max(weights.scales) > y.scale


def _length(length: int) -> str:
    if length > 1000:
        return "over 65,536" if length > 65_536 else "over 1,000"
    if length % 4 == 0:
        return "round" if length % 32 == 0 else "whole vectors"
    return ("one", "short", "with a remainder", "long, with a remainder")[_tier(length, (1, 8, 64))]


def _count(number: int) -> object:
    return number if number < 4 else "several" if number < 8 else "many"


def _tier(number: Any, bounds: tuple[int, ...]) -> int:
    """How many of the bounds a number exceeds."""
    return sum(number > bound for bound in bounds)
