"""Movement whose lengths are only known at run time."""

import math

import numpy as np

from nnplug_ref.onnx_operators.registration import onnx_operator, require_affordable
from nnplug_spec import Array, Error, StandIn


@onnx_operator("Shape")
def shape_of(layer: StandIn, x: Array) -> Array:
    return np.array(x.shape[layer.attributes.get("start") : layer.attributes.get("end")], np.int64)


@onnx_operator("Reshape")
def reshape(layer: StandIn, x: Array, shape: Array) -> Array:
    copies = not layer.attributes.get("allowzero")
    return x.reshape([x.shape[i] if copies and n == 0 else n for i, n in enumerate(shape.flat)])


@onnx_operator("Squeeze")
def squeeze(layer: StandIn, x: Array, axes: Array) -> Array:
    return x.squeeze(tuple(axes))


@onnx_operator("Unsqueeze")
def unsqueeze(layer: StandIn, x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes))


@onnx_operator("Slice")
def strided_slice(
    layer: StandIn,
    x: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    slices = [slice(None)] * x.ndim
    for index, (start, end) in enumerate(zip(starts.flat, ends.flat, strict=True)):
        axis = index if axes is None else axes[index]
        slices[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else steps[index])
    return x[tuple(slices)]


@onnx_operator("Split")
def split(layer: StandIn, x: Array, lengths: Array | None = None) -> list[Array]:
    axis, count = layer.attributes.get("axis", 0), len(layer.outputs)
    stated = None if lengths is None else lengths.tolist()
    if stated and (sum(stated) != x.shape[axis] or min(stated) < 0):
        raise Error(f"{list(stated)} do not add up to {x.shape[axis]}")
    return np.split(x, np.cumsum(stated or [-(-x.shape[axis] // count)] * count)[:-1], axis)


@onnx_operator("Expand")
def expand(layer: StandIn, x: Array, shape: Array) -> Array:
    lengths = np.broadcast_shapes(x.shape, tuple(shape.flat))
    require_affordable(*lengths)
    return np.broadcast_to(x, lengths)


@onnx_operator("Tile")
def tile(layer: StandIn, x: Array, repeats: Array) -> Array:
    require_affordable(*x.shape, *repeats)
    return np.tile(x, repeats)


@onnx_operator("Range")
def number_range(layer: StandIn, start: Array, limit: Array, delta: Array) -> Array:
    first, end, step = start.item(), limit.item(), delta.item()
    if isinstance(first, int):
        count = len(range(first, end, step))
    else:
        real = np.float64 if start.dtype == np.float64 else np.float32
        count = max(math.ceil((real(end) - real(first)) / real(step)), 0)
    require_affordable(count)
    return np.asarray(first + step * np.arange(count)).astype(start.dtype)
