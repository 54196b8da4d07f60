"""The features of a layer that may select another code path in a kernel.

Layers are drawn until they add no feature: uneven strides and padding, dilation, groups,
broadcasting, per-channel scales, constant and variable inputs, lengths with a remainder, and a few
lengths over 1,000 and over 65,536.
"""

import enum
import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from nnplug_spec import Node, Shape, Tensor


def features(node: Node) -> set[object]:
    """Return a layer's features. Each counts apart for float and for quantized data."""
    data = node.inputs[node.layer.data_input]
    found = list(_of_layer(node))
    for position, tensor in enumerate(node.inputs):
        found += _of_input(node, position, tensor)
    paired = {(data.dtype.is_quantized, each) for each in found}
    return paired | {data.dtype, node.output.dtype, ("rank", data.info.rank)}


def _of_layer(node: Node) -> Iterator[object]:
    fields = attrs.asdict(node.layer, recurse=False)
    members = tuple(value for value in fields.values() if isinstance(value, enum.Enum))
    yield members
    for name, value in fields.items():
        if isinstance(value, enum.Enum | bool | float):
            yield members[-1:], name, value
        elif name in ("axis", "axes"):
            axes = np.ravel(value).tolist()
            yield name, 0 in axes, node.inputs[0].info.rank - 1 in axes, len(axes) > 1
        elif name == "padding":
            yield members[-1:], name, bool(np.any(value))
            yield name, any(before != after for before, after in value)
        elif name in ("kernel", "stride", "dilation", "groups", "multiplier", "output_padding"):
            numbers = np.ravel(value).tolist()
            yield from ((name, number) for number in numbers if number < 8)
            yield name, "uneven", len(set(numbers)) > 1
    output = node.output.info
    yield "requantizes", not output.is_type_space_match(node.inputs[0].info)
    yield "batch", output.rank > 1 and output.shape[0] > 1
    yield "output", _length(output.shape[-1]) if output.rank else None
    yield "long", max(output.shape[:-1], default=0) > 32


def _of_input(node: Node, position: int, tensor: Tensor) -> Iterator[object]:
    info = tensor.info
    yield position, "constant", tensor.is_constant
    if position == 0:
        yield "input", _length(info.shape[-1]) if info.rank else None
    if node.layer.elementwise:
        yield position, "broadcast", _spread(info.shape, node.output.shape)
    if (code := info.quantization) and position == 1:
        yield "per channel", code.per_channel
        yield "zero points", any(code.zero_points)


def _spread(shape: Shape, whole: Shape) -> tuple[bool, ...]:
    """Which of the last runs of axes are broadcast: none, all, a row's, a column's, and so on."""
    pairs = itertools.zip_longest(shape[::-1], whole[::-1], fillvalue=1)
    return tuple(key for key, _ in itertools.groupby(n == 1 for n, m in pairs if m != 1))[:3]


def _length(length: int) -> str:
    if length == 1:
        return "one"
    return ("long " if length > 64 else "") + ("even" if length % 8 == 0 else "with a remainder")
