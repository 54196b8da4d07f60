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
    reach = [(n - 1) * d + 1 for n, d in zip(problem.window, problem.dilation, strict=True)]
    lanes = min(target.lanes, 1 << channels.bit_length() - 1)
    vectors = ceil_div(channels, lanes)
    ring_bytes = 4 * lanes * reach[0] * ((width - 1) * problem.stride[1] + reach[1])
    # Two vectors that overlap must be in one slab, or two work items would write the same elements.
    slabs = [n for n in range(2 if channels % lanes else 1, vectors + 1) if vectors % n == 0]
    slab = max((n for n in slabs if n * ring_bytes <= _RING_BYTES), default=slabs[0])
    if problem.depth > _MOST_TAPS or ring_bytes * slab > _STACK_BYTES:
        return None
    band = share(target, height, width * channels * problem.depth // 4)
    band = max(band, ceil_div(height, target.compute_units))

    in_floats = problem.x.dtype.numpy.itemsize != 2
    kind, dtype = ("float", np.float32) if in_floats else ("int", np.int32)
    weights = Packed(
        kind,
        lambda: problem.centred_weights().reshape(channels, -1).T.astype(dtype),
        4 * problem.weights.size,
        layout=("by tap", kind),
    )
    kernel = Kernel(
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
        },
        global_size=(vectors // slab, ceil_div(height, band), problem.batch),
        local_size=(1, 1, 1),
    )
    return [kernel]
