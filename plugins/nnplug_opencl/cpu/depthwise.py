"""Depthwise convolutions, vectorised along the channels."""

import numpy as np

from nnplug_opencl.codegen.kernel import Kernel, Packed, ceil_div, read_source
from nnplug_opencl.codegen.loops import share
from nnplug_opencl.codegen.scalars import c_type
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target

_RING_BYTES = 24 << 10
"""The ring of input lines should stay in the first-level cache."""

_STACK_BYTES = 1 << 20
_MOST_TAPS = 128
"""Taps are unrolled. And 128 products of bytes still add up exactly in a float."""


def depthwise(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Slide the window along rows that were padded in private memory."""
    channels, (height, width) = problem.channels, problem.output_size
    lanes = min(target.lanes, 1 << channels.bit_length() - 1)
    vectors = ceil_div(channels, lanes)
    # Two vectors that overlap must be in one slab, or two work items would write the same elements.
    slabs = [n for n in range(2 if channels % lanes else 1, vectors + 1) if vectors % n == 0]
    slab = max(
        (n for n in slabs if _ring_bytes(problem, n * lanes) <= _RING_BYTES), default=slabs[0]
    )
    bands = ceil_div(height, share(target, height, width * channels * problem.depth // 4))
    kernel = depthwise_kernel(problem, lanes, slab, min(bands, target.compute_units))
    return [kernel] if kernel else None


def copied_width(problem: Convolution) -> int:
    """Return the pixels of an input row up to the last that a window reads."""
    return max(min(problem.input_size[1], _line_width(problem) - problem.padding[1]), 0)


def _line_width(problem: Convolution) -> int:
    last_start = (problem.output_size[1] - 1) * problem.stride[1]
    return last_start + (problem.window[1] - 1) * problem.dilation[1] + 1


def _ring_bytes(problem: Convolution, channels: int) -> int:
    return 4 * channels * _line_width(problem) * ((problem.window[0] - 1) * problem.dilation[0] + 1)


def depthwise_kernel(problem: Convolution, lanes: int, slab: int, bands: int) -> Kernel | None:
    """Return `depthwise.cl`, with a work item for each slab of vectors and each band of rows."""
    if problem.depth > _MOST_TAPS or _ring_bytes(problem, slab * lanes) > _STACK_BYTES:
        return None
    channels, height = problem.channels, problem.output_size[0]
    band = ceil_div(height, bands)
    in_floats = problem.x.dtype.numpy.itemsize != 2
    kind, dtype = ("float", np.float32) if in_floats else ("int", np.int32)
    weights = Packed(
        kind,
        lambda: problem.centred_weights().reshape(channels, -1).T.astype(dtype),
        4 * problem.weights.size,
        layout=("by tap", kind),
    )
    return Kernel(
        kind="depthwise",
        body=read_source(__package__, "depthwise.cl"),
        arguments={"x": problem.x, "weights": weights, **problem.epilogue.arguments},
        defines={
            **problem.defines,
            "X_TYPE": c_type(problem.x.dtype),
            "SUM": kind,
            "TOTAL": "float" if problem.is_float else "int",
            "WIDTH": lanes,
            "SLAB": slab,
            "BAND": band,
            "LINE_W": _line_width(problem),
            "COPIED_W": copied_width(problem),
        },
        global_size=(ceil_div(channels, lanes) // slab, ceil_div(height, band), problem.batch),
        local_size=(1, 1, 1),
    )
