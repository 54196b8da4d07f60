"""Passes that drop no-op layers, and merge consecutive layers of one type."""

import numpy as np
from attrs import evolve

from nnplug.graphs.symbols import is_symbolic
from nnplug.passes.editing import constant_like, is_empty, only_reshapes, permuted, reading
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug_spec import (
    LAYER_TYPES,
    Activation,
    ActivationFunction,
    BroadcastTo,
    Cast,
    Concat,
    DataType,
    Layer,
    Node,
    Pad,
    PaddingMode,
    Quantize,
    Reshape,
    Splitter,
    StridedSlice,
    Transpose,
)


@rewrites(*LAYER_TYPES)
def fold_empty_results(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """A layer that writes no element is a constant."""
    if all(is_empty(y.info) and not is_symbolic(y.shape) for y in node.outputs):
        return tuple(constant_like(tensor, np.empty(tensor.shape)) for tensor in node.outputs)
    return None


@rewrites(Concat)
def drop_empty_concat_inputs(node: Node, layer: Concat, sweep: Sweep) -> Replacement:
    """Leave out the parts that add nothing."""
    parts = [tensor for tensor in node.inputs if tensor.shape[layer.axis] != 0]
    if node.is_dynamic or len(parts) in (0, len(node.inputs)):
        return None
    return reading(node, parts)


@rewrites(BroadcastTo, Cast, Concat, Pad, Quantize, Reshape, Splitter, StridedSlice, Transpose)
def drop_idle_layers(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """Bypass a layer whose output is its input."""
    if len(node.inputs + node.outputs) != 2 or node.inputs[0].info != node.output.info:
        return None
    match layer:
        case Transpose(permutation=order) if list(order) != sorted(order):
            return None
        case StridedSlice(size=size, stride=stride):
            if any(step < 0 and length > 1 for length, step in zip(size, stride, strict=True)):
                return None
        # On a dynamic axis the shapes look equal even though padding is added.
        case Pad(padding=padding) if any(map(any, padding)):
            return None
    return node.inputs[0]


@rewrites(Transpose)
def reshape_for_trivial_transpose(node: Node, layer: Transpose, sweep: Sweep) -> Replacement:
    """A transpose that moves only axes of length 1 moves no element."""
    if only_reshapes(node.inputs[0].shape, layer.permutation):
        return evolve(node, layer=Reshape(node.output.shape))
    return None


@rewrites(Reshape)
def merge_reshapes(node: Node, layer: Reshape, sweep: Sweep) -> Replacement:
    """Two reshapes are one."""
    found = sweep.producer(node.inputs[0], Reshape)
    if found is None or node.is_dynamic or found[0].is_dynamic:
        return None
    return reading(node, found[0].inputs)


@rewrites(Transpose)
def merge_transposes(node: Node, layer: Transpose, sweep: Sweep) -> Replacement:
    """Two transposes are one."""
    if (found := sweep.producer(node.inputs[0], Transpose)) is None:
        return None
    source, first = found
    both = Transpose(permuted(first.permutation, layer.permutation))
    return evolve(node, layer=both, inputs=source.inputs)


@rewrites(StridedSlice)
def merge_slices(node: Node, layer: StridedSlice, sweep: Sweep) -> Replacement:
    """A slice of a slice is a slice."""
    if node.is_dynamic or (found := sweep.producer(node.inputs[0], StridedSlice)) is None:
        return None
    source, first = found
    axes = list(zip(first.begin, first.stride, layer.begin, layer.stride, layer.size, strict=True))
    both = StridedSlice(
        begin=[start + begin * step for start, step, begin, _, _ in axes],
        size=layer.size,
        stride=[step * stride if size > 1 else 1 for _, step, _, stride, size in axes],
    )
    return evolve(node, layer=both, inputs=source.inputs)


@rewrites(Pad)
def merge_pads(node: Node, layer: Pad, sweep: Sweep) -> Replacement:
    """Padding twice with one value, or with the edge, is padding once. Reflections differ."""
    if (found := sweep.producer(node.inputs[0], Pad)) is None:
        return None
    source, first = found
    alike = (first.mode, first.value) == (layer.mode, layer.value)
    if not alike or layer.mode not in (PaddingMode.CONSTANT, PaddingMode.EDGE):
        return None
    both = evolve(layer, padding=np.add(first.padding, layer.padding).tolist())
    return evolve(node, layer=both, inputs=source.inputs)


@rewrites(Cast)
def merge_casts(node: Node, layer: Cast, sweep: Sweep) -> Replacement:
    """Skip a first cast that loses nothing."""
    if (found := sweep.producer(node.inputs[0], Cast)) is None:
        return None
    original, middle = found[0].inputs[0], node.inputs[0]
    quantization = original.info.quantization
    if (quantization and quantization.per_channel) or not _keeps_values(
        original.dtype, middle.dtype
    ):
        return None
    # An integer too large for another integer type wraps around, but as a float it would not.
    if middle.dtype.is_float and not (original.dtype.is_float or layer.to.is_float):
        return None
    return reading(node, [original])


def _keeps_values(source: DataType, target: DataType) -> bool:
    if target.is_float and source.numpy.kind in "iu":
        # numpy calls int64 to float64 safe, though it rounds.
        return source.numpy.itemsize < target.numpy.itemsize
    return bool(np.can_cast(source.numpy, target.numpy, "safe"))


@rewrites(Activation)
def drop_saturated_clips(node: Node, layer: Activation, sweep: Sweep) -> Replacement:
    """Bypass a RELU or CLIP whose bounds lie beyond all that the quantization can hold."""
    info = node.output.info
    if not info.dtype.is_quantized or node.inputs[0].info != info:
        return None
    if (bounds := clip_bounds(layer)) is None:
        return None
    limits = np.iinfo(info.dtype.numpy)
    # Infinite bounds are brought in first, as rounding them would overflow.
    stored = info.quantize(np.clip(bounds, -1e30, 1e30)).tolist()
    return node.inputs[0] if stored == [limits.min, limits.max] else None


def clip_bounds(layer: Activation) -> tuple[float, float] | None:
    """Return the range to which an activation clips, if clipping is all that it does."""
    if layer.function is ActivationFunction.RELU:
        return 0.0, np.inf
    return (layer.alpha, layer.beta) if layer.function is ActivationFunction.CLIP else None


TIDYING = (
    fold_empty_results,
    drop_empty_concat_inputs,
    drop_idle_layers,
    merge_transposes,
    reshape_for_trivial_transpose,
    merge_reshapes,
    merge_slices,
    merge_pads,
    merge_casts,
    drop_saturated_clips,
)
