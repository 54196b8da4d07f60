"""Layers that real models have, and that drawing at random would seldom give.

Each is an ordinary layer, drawn with some fields pinned and then edited. An edit raises
`LayerValidationError` if it does not apply to the layer, and another is drawn.

For example:

- Sizes at which fast paths begin: 1x1 and 3x3 kernels on 16 or more channels and 8 or more pixels,
  with and without a remainder.
- Fields that the rule leaves open: a 25x23 kernel, a stride or a dilation of 9, 17 groups, 7 axes,
  a batch of 9, 19 steps of an `Lstm`.
- Constants: pruned weights with a filter of zeros, weights at the limits of their type, an operand
  of all 0 or all 1.
- Scales: dead channels, a multiplier over 1, equal scales with different zero points.
- Wiring: one tensor as both operands, 19 parts to join or split, a table of 100,003 rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
from attrs import evolve, field, frozen

import nnplug_spec as spec
from nnplug.conformance.editing import with_quantization
from nnplug.conformance.generation.sampler import AxisSizes
from nnplug_spec import Array, Layer, Node, Quantization, Supports, Tensor
from nnplug_spec.graph import infer_outputs
from nnplug_spec.layers.base import require

_WEIGHTED: Final = (
    spec.Convolution2d,
    spec.DepthwiseConvolution2d,
    spec.TransposeConvolution2d,
    spec.FullyConnected,
)
_JOINING: Final = (spec.ElementwiseBinary, spec.Comparison, spec.BatchMatMul, spec.Concat)
_MANY_PARTS: Final = 19
_LONG_TABLE: Final = 100_003
_LARGE_FIELDS: Final[Mapping[str, Sequence[object]]] = {
    "kernel": ((25, 23), (11, 9)),
    "stride": ((9, 5),),
    "dilation": ((6, 9),),
    "groups": (17,),
    "multiplier": (9,),
}
"""Values that overflow a narrow register or a 16-bit sum. Global pooling and DeepLab have such."""
_COMMON_WINDOWS: Final = ((3, 1), (1, 1), (3, 2))
"""The kernels and strides that most backends have code of their own for."""
CUBE: Final = AxisSizes((4,), (4,))
"""All lengths are equal, so that a layer which uses the wrong axis still has the right shapes."""
_FAST_PATH_SIZES: Final = (AxisSizes((9, 11, 13), (16, 17, 19)), AxisSizes((8, 12), (16, 32)))
"""Tiles leave a remainder in the first, and none in the second."""


@frozen
class Corner:
    """One way in which a layer is out of the ordinary."""

    edit: Callable[[Node, np.random.Generator], Node] = lambda node, _: node
    pinned: Mapping[str, object] = field(factory=dict)
    sizes: AxisSizes | None = None
    is_ambiguous: bool = False
    """Whether other values of its fields give the same shapes, which tests a cache's key."""


def corners(rule: Supports, *, quantized: bool) -> Iterator[Corner]:
    """Yield the corners that a rule may have, on quantized types or on the others."""
    layer = rule.layer
    if issubclass(layer, _WEIGHTED):
        yield Corner(_pruned)
        if quantized:
            yield from map(Corner, (_at_the_limits, _with_multiplier_over_one))
        if quantized and not rule.per_tensor:
            yield Corner(_with_dead_channels)
    elif quantized and layer.requantizes:
        yield Corner(_on_one_scale)
    if issubclass(layer, _JOINING):
        yield Corner(_reading_twice)
    if issubclass(layer, spec.Concat | spec.Splitter):
        yield Corner(_in_many_parts)
    if layer is spec.ElementwiseBinary:
        yield from (Corner(functools.partial(_with_a_constant, number)) for number in (0, 1))
    if any(hasattr(layer, name) for name in ("axis", "axes", "permutation")):
        yield Corner(_of_several_axes, sizes=CUBE, is_ambiguous=True)
    if issubclass(layer, spec.SpatialLayer | spec.Lstm):
        yield Corner(pinned={"batch": 9})
    elif rule.rank is None:
        yield Corner(pinned={"rank": 7}, sizes=AxisSizes((2, 3), (2, 3)))
    if layer is spec.Lstm and not quantized:  # A step of error would be fed back for too long.
        yield Corner(pinned={"time": 19})
    if layer is spec.Gather:
        yield Corner(_from_a_long_table)
    if issubclass(layer, spec.FullyConnected | spec.BatchMatMul):
        yield from (Corner(sizes=sizes) for sizes in _FAST_PATH_SIZES)
    if issubclass(layer, spec.WindowLayer):
        yield from _of_windows(rule)


def _of_windows(rule: Supports) -> Iterator[Corner]:
    layer = rule.layer
    for (kernel, stride), sizes in itertools.product(_COMMON_WINDOWS, _FAST_PATH_SIZES):
        pinned = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "dilation": (1, 1), "groups": 1}
        if all(rule.fields[name].allows(pinned[name]) for name in pinned if name in rule.fields):
            yield Corner(pinned=pinned, sizes=sizes)
    for name, values in _LARGE_FIELDS.items():
        # A rule that limits the field has its own edges tried instead.
        if hasattr(layer, name) and name not in rule.fields:
            yield from (Corner(_sliding, {name: value}) for value in values)


def _of_several_axes(node: Node, _: np.random.Generator) -> Node:
    require(node.inputs[0].info.rank > 2, "it has few axes")
    return node


def _with_a_constant(number: int, node: Node, _: np.random.Generator) -> Node:
    """A compiler may drop `x * 1` or `x + 0`, which is wrong if they broadcast or requantize."""
    a, b = node.inputs
    shape = node.output.shape
    require(shape and min(shape[-1], node.output.info.size // shape[-1]) > 1, "it is one row")
    info = b.info.with_shape(shape)
    x = Tensor(a.name, a.info.with_shape((*shape[:-1], 1) if a.shape != b.shape else shape))
    require(x.shape != shape or a.dtype.is_quantized, "dropping it would do no harm")
    return _remade(node, [x, Tensor(b.name, info, info.quantize(np.full(shape, number)))])


def _sliding(node: Node, _: np.random.Generator) -> Node:
    """A stride shows only with a second window, and a dilation only with a second tap."""
    layer = node.layer
    assert isinstance(layer, spec.WindowLayer)
    images = [layer.data_layout.split(t.shape) for t in (node.inputs[0], node.output)]
    for axis in (0, 1):
        lengths = [image[1 + axis] for image in images]
        require(layer.stride[axis] < 4 or min(lengths) > 1, "it has one window")
        require(layer.dilation[axis] < 4 or layer.kernel[axis] > 1, "it has one tap")
        require(layer.kernel[axis] < 8 or max(lengths) >= layer.kernel[axis], "it sees padding")
    return node


def _pruned(node: Node, rng: np.random.Generator) -> Node:
    """Half the weights are zero, and so is all of one filter."""
    weights = node.inputs[1]
    kept = rng.random(weights.shape) < 0.5
    filters = np.moveaxis(kept, 3 if isinstance(node.layer, spec.DepthwiseConvolution2d) else 0, 0)
    require(len(filters) > 1, "it has one filter")
    filters[rng.integers(len(filters))] = False
    zeros = weights.info.quantize(np.zeros(weights.shape))
    return _with_values(node, np.where(kept, weights.require_value(), zeros))


def _at_the_limits(node: Node, rng: np.random.Generator) -> Node:
    """The lowest weight cannot be negated, and two products of such overflow 16 bits."""
    weights = node.inputs[1].require_value()
    require(weights.size > 8, "it has few weights")
    limits = np.iinfo(weights.dtype)
    return _with_values(node, rng.choice([limits.min, limits.max], weights.shape))


def _with_multiplier_over_one(node: Node, rng: np.random.Generator) -> Node:
    """One step of the sum is several of the output, so requantizing shifts to the left."""
    x, weights, bias = node.inputs
    code = weights.require_quantization()
    small = code.broadcast(weights.info.rank)[1] + rng.integers(-2, 3, weights.shape)
    node = _with_values(node, small, rng.integers(-9, 9, bias.shape))
    scale = x.require_quantization().scale * max(code.scales) / rng.uniform(2.1, 3.9)
    return _remade(node, node.inputs, evolve(node.output.require_quantization(), scales=scale))


def _with_dead_channels(node: Node, rng: np.random.Generator) -> Node:
    """Folding a batch normalization leaves some channels with scales that are nearly zero."""
    x, weights, bias = node.inputs
    code = weights.require_quantization()
    require(len(code.scales) > 3, "it has few scales")
    shifts = np.zeros(len(code.scales))
    shifts[rng.choice(len(shifts), 3, replace=False)] = -10, -20, -28
    weights = with_quantization(weights, evolve(code, scales=code.scales * 2**shifts))
    return _remade(node, [x, weights, bias])


def _on_one_scale(node: Node, _: np.random.Generator) -> Node:
    """All tensors have the same scale, and only their zero points tell them apart."""
    first, *others = node.inputs
    code = first.require_quantization()
    middle = 128 if first.dtype is spec.DataType.QASYMM_U8 else 0
    inward = 1 if code.zero_point < middle else -1
    near, far = (Quantization(code.scale, code.zero_point + inward * steps) for steps in (7, 12))
    others = [with_quantization(t, near) if t.dtype is first.dtype else t for t in others]
    return _remade(node, [first, *others], far if node.output.dtype.is_quantized else None)


def _reading_twice(node: Node, _: np.random.Generator) -> Node:
    """As in `x * x`."""
    x = next((tensor for tensor in node.inputs if not tensor.is_constant), node.inputs[0])
    if isinstance(node.layer, spec.BatchMatMul):
        side = min(x.shape[-1], 33)
        x = Tensor(x.name, x.info.with_shape((*x.shape[:-2], side, side)))
    require(not x.is_constant and 1 < x.info.size < 5000, "it is constant, tiny or large")
    return _remade(node, [x, *node.inputs[1:-1], x])


def _in_many_parts(node: Node, _: np.random.Generator) -> Node:
    """More inputs or outputs than a descriptor of fixed size has room for."""
    x = node.inputs[0]
    require(x.info.size < 500 and not x.is_constant, "it is large or constant")
    if isinstance(node.layer, spec.Concat):
        return _remade(node, [evolve(x, name=f"{x.name}.{n}") for n in range(_MANY_PARTS)])
    whole = Tensor(x.name, x.info.with_shape((*x.shape[:-1], x.shape[-1] * _MANY_PARTS)))
    views = spec.ViewsDescriptor.along(whole.shape, x.info.rank - 1, x.shape[-1:] * _MANY_PARTS)
    return _remade(node, [whole], layer=spec.Splitter(views))


def _from_a_long_table(node: Node, _: np.random.Generator) -> Node:
    """A vocabulary has more rows than a 16-bit index reaches."""
    assert isinstance(node.layer, spec.Gather)
    table, indices = node.inputs
    require(indices.info.size > 4, "it has few indices")
    shape = [_LONG_TABLE if axis == node.layer.axis else 1 for axis in range(table.info.rank)]
    inputs = [Tensor(table.name, table.info.with_shape(shape)), Tensor(indices.name, indices.info)]
    return _remade(node, inputs)


def _with_values(node: Node, *values: Array) -> Node:
    """Replace the values of the weights, and perhaps of the bias."""
    x, *rest = node.inputs
    new = [evolve(t, value=v.astype(t.dtype.numpy)) for t, v in zip(rest, values, strict=False)]
    return _remade(node, [x, *new, *rest[len(new) :]])


def _remade(
    node: Node,
    inputs: Sequence[Tensor],
    code: Quantization | None = None,
    layer: Layer | None = None,
) -> Node:
    """The node on other inputs. Its outputs keep their quantization, unless `code` is given."""
    layer, code = layer or node.layer, code or node.output.info.quantization
    outputs = [
        Tensor(f"{node.name}:{index}", evolve(info, quantization=code))
        for index, info in enumerate(infer_outputs(node.name, layer, inputs))
    ]
    return Node(node.name, layer, inputs, outputs)
