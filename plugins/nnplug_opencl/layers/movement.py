"""Layers that move elements. All of them honour the strides of views."""

import operator

from nnplug_opencl.codegen.indexing import (
    broadcast_strides,
    coalesce,
    flat_offset,
    names,
    offset,
)
from nnplug_opencl.codegen.kernel import Kernel, Part
from nnplug_opencl.codegen.loops import assign_each, for_each
from nnplug_opencl.codegen.scalars import literal, requantize
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.rearranging import MOST_READS, rearrange
from nnplug_spec import (
    BroadcastTo,
    Concat,
    Gather,
    Pad,
    PaddingMode,
    Reshape,
    Shape,
    Splitter,
    StridedSlice,
    Transpose,
)


def reshape(layer: Reshape, job: Job) -> list[Kernel]:
    """Copy in row-major order, where the host could not make a view."""
    x, y = job.node.inputs[0], job.node.output
    source, target = (flat_offset("i0", t.shape, job.strides(t)) for t in (x, y))
    statement = f"y[{target}] = x[{source}];"
    return [for_each(job.target, "reshape", (y.info.size,), statement, {"x": x, "y": y})]


def transpose(layer: Transpose, job: Job) -> list[Kernel]:
    """Read the axes in another order."""
    strides = job.strides(job.node.inputs[0])
    return [_read_through(job, 0, tuple(strides[axis] for axis in layer.permutation))]


def broadcast_to(layer: BroadcastTo, job: Job) -> list[Kernel]:
    """Read repeated axes with a stride of 0."""
    x = job.node.inputs[0]
    return [_read_through(job, 0, broadcast_strides(x.shape, job.strides(x), len(layer.shape)))]


def strided_slice(layer: StridedSlice, job: Job) -> list[Kernel]:
    """Read from the slice's first element, in its steps."""
    strides = job.strides(job.node.inputs[0])
    steps = tuple(map(operator.mul, layer.stride, strides))
    return [_read_through(job, _start(layer.begin, strides), steps)]


def split(layer: Splitter, job: Job) -> list[Kernel]:
    """Copy each view out."""
    x = job.node.inputs[0]
    strides = job.strides(x)
    return [
        _copy(job, y.shape, Part(x, _start(origin, strides)), strides, Part(y, 0), job.strides(y))
        for origin, y in zip(layer.views.origins, job.node.outputs, strict=True)
    ]


def concat(layer: Concat, job: Job) -> list[Kernel]:
    """Copy each part in: on a GPU, where launches are slow, all in one."""
    y = job.node.output
    if job.target.family == "gpu" and len(job.node.inputs) <= MOST_READS:
        return [rearrange(job, y)]
    strides, kernels, start = job.strides(y), [], 0
    for x in job.node.inputs:
        kernels.append(_copy(job, x.shape, Part(x, 0), job.strides(x), Part(y, start), strides))
        start += x.shape[layer.axis] * strides[layer.axis]
    return kernels


def pad(layer: Pad, job: Job) -> list[Kernel]:
    """Fold each output index back into the input."""
    x, y = job.node.inputs[0], job.node.output
    indices, sources, inside = names(y.info.rank), [], []
    for index, length, (before, after) in zip(indices, x.shape, layer.padding, strict=True):
        if before == after == 0:
            sources.append(index)
        elif layer.mode is PaddingMode.CONSTANT:
            sources.append(f"({index} - {before})")
            inside.append(f"((uint){sources[-1]} < {length})")
        else:
            sources.append(_folded(layer.mode, index, before, length))
    value = f"x[{offset(sources, job.strides(x))}]"
    if inside:
        fill = literal(y.info.quantize(layer.value).item(), y.dtype)
        value = f"({' & '.join(inside)}) ? {value} : {fill}"
    statement = f"y[{offset(indices, job.strides(y))}] = {value};"
    return [for_each(job.target, "pad", y.shape, statement, {"x": x, "y": y})]


def gather(layer: Gather, job: Job) -> list[Kernel]:
    """Pick by indices, which are clamped."""
    (x, indices), y = job.node.inputs, job.node.output
    at, axis, length = names(y.info.rank), layer.axis, x.shape[layer.axis]
    end = axis + indices.info.rank
    source = offset([*at[:axis], "picked", *at[end:]], job.strides(x))
    place = offset(at, job.strides(y))
    pick = (
        f"const long index = indices[{offset(at[axis:end], job.strides(indices))}];\n"
        f"const int picked = index < 0 ? MAX(index + {length}, 0) : MIN(index, {length - 1});"
    )
    arguments = {"x": x, "indices": indices, "y": y}
    return [assign_each(job.target, "gather", y.shape, [pick], place, f"x[{source}]", arguments)]


def _folded(mode: PaddingMode, index: str, before: int, length: int) -> str:
    """Express the input index for an output index, however wide the padding."""
    if mode is PaddingMode.EDGE or length == 1:
        return f"MIN(MAX({index} - {before}, 0), {length - 1})"
    period = {PaddingMode.WRAP: length, PaddingMode.SYMMETRIC: 2 * length}.get(mode, 2 * length - 2)
    phase = f"(({index} + {-before % period}) % {period})"
    if mode is PaddingMode.WRAP:
        return phase
    return f"MIN({phase}, {period - (mode is PaddingMode.SYMMETRIC)} - {phase})"


def _start(origin: Shape, strides: Shape) -> int:
    return sum(map(operator.mul, origin, strides))


def _read_through(job: Job, start: int, strides: Shape) -> Kernel:
    x, y = job.node.inputs[0], job.node.output
    return _copy(job, y.shape, Part(x, start), strides, Part(y, 0), job.strides(y))


def _copy(job: Job, shape: Shape, x: Part, x_strides: Shape, y: Part, y_strides: Shape) -> Kernel:
    shape, (x_strides, y_strides) = coalesce(shape, [x_strides, y_strides])
    at = names(len(shape))
    value = requantize(x.tensor.info, y.tensor.info, f"x[{offset(at, x_strides)}]")
    place = offset(at, y_strides)
    return assign_each(job.target, "copy", shape, [], place, value, {"x": x, "y": y})
