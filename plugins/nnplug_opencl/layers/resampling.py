"""Pooling and resizing."""

import math

import numpy as np

from nnplug_opencl.codegen.indexing import dense, names, offset
from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed
from nnplug_opencl.codegen.loops import Fold, for_each
from nnplug_opencl.codegen.scalars import (
    centred,
    float_literal,
    from_real,
    from_steps,
    requantize,
    scale,
)
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.reductions import reduction
from nnplug_opencl.layers.windows import taps_inside, window_loops
from nnplug_spec import (
    Array,
    Pooling2d,
    PoolingAlgorithm,
    ReduceOperation,
    Resize,
    ResizeCoordinates,
    ResizeMethod,
)


def pooling(layer: Pooling2d, job: Job) -> list[Kernel]:
    """Reduce each window."""
    x, y = job.node.inputs[0], job.node.output
    taps = math.prod(layer.kernel)
    is_whole = layer.count_padding or not any(map(any, layer.padding))
    count = str(taps) if is_whole else f"MAX({taps_inside(layer, x.shape)}, 1)"
    is_max = layer.algorithm is PoolingAlgorithm.MAX
    how = reduction(
        ReduceOperation.MAX if is_max else ReduceOperation.MEAN, x.info, y.info, taps, count
    )
    source = offset(["i0", "at1", "at2", "i3"], dense(x.shape))
    fold = Fold(
        c_type=how.c_type,
        start=how.start,
        loops=window_loops(layer, x.shape),
        step=f"total = COMBINE(total, TERM(x[{source}]));",
        terms=taps,
    )
    store = f"y[{offset(names(4), dense(y.shape))}] = {how.result};"
    arguments = {"x": x, "y": y}
    return [for_each(job.target, "pool", y.shape, store, arguments, fold=fold, defines=how.defines)]


def resize(layer: Resize, job: Job) -> list[Kernel]:
    """Look each output row and column up in tables, which are worked out exactly on the host."""
    x, y = job.node.inputs[0], job.node.output
    arguments: dict[str, Argument] = {"x": x, "y": y}
    for axis, name in ((1, "rows"), (2, "columns")):
        neighbours, weights = _samples(layer, x.shape[axis], y.shape[axis])
        arguments[name] = Packed("int", neighbours.copy)
        if layer.method is ResizeMethod.BILINEAR:
            arguments[f"{name}_weight"] = Packed("float", weights.copy)

    def corner(down: int, across: int) -> str:
        at = ["i0", f"rows[2 * i1 + {down}]", f"columns[2 * i2 + {across}]", "i3"]
        return f"x[{offset(at, dense(x.shape))}]"

    if layer.method is ResizeMethod.NEAREST:
        value = requantize(x.info, y.info, corner(0, 0))
    else:
        top, bottom = (
            f"blend({centred(x.info, corner(down, 0))}, {centred(x.info, corner(down, 1))}, "
            "columns_weight[i2])"
            for down in (0, 1)
        )
        value = f"blend({top}, {bottom}, rows_weight[i1])"
        if y.dtype.is_quantized:
            value = from_steps(y.info, f"{value} * {float_literal(scale(x.info) / scale(y.info))}")
        else:
            value = from_real(y.info, value)
    store = f"y[{offset(names(4), dense(y.shape))}] = {value};"
    return [for_each(job.target, "resize", y.shape, store, arguments)]


def _samples(layer: Resize, length: int, count: int) -> tuple[Array, Array]:
    """Return the two input pixels around each output pixel, and the weight of the second."""
    index = np.arange(count)
    parts, whole = {
        ResizeCoordinates.ASYMMETRIC: (index * length, count),
        ResizeCoordinates.HALF_PIXEL: ((2 * index + 1) * length - count, 2 * count),
        ResizeCoordinates.ALIGN_CORNERS: (index * (length - 1), max(count - 1, 1)),
    }[layer.coordinates]
    if layer.method is ResizeMethod.NEAREST and layer.coordinates != ResizeCoordinates.ASYMMETRIC:
        parts = parts + whole // 2
    neighbours = np.clip(parts[:, None] // whole + [0, 1], 0, length - 1)
    return neighbours.astype(np.int32), (parts % whole / whole).astype(np.float32)
