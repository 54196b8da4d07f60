"""Convolutions of images with a few channels, which are first copied with four to a pixel.

A product can then fetch a pixel with one instruction, where it would take each element apart.
"""

import numpy as np
from attrs import evolve

from nnplug_opencl.codegen.kernel import Kernel, round_up, through_scratch
from nnplug_opencl.codegen.loops import assign_each
from nnplug_opencl.gpu import operands
from nnplug_opencl.gpu.product import multiply
from nnplug_opencl.gpu.quads import has_tensor_cores
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target
from nnplug_spec import DataType, Tensor

_MOST_CHANNELS = 8
_FEWEST_TAPS = 9


def pays(problem: Convolution, target: Target) -> bool:
    """Whether each pixel is fetched often enough to be worth a copy."""
    return (
        problem.x.dtype is DataType.FLOAT16
        and has_tensor_cores(target)
        and problem.groups == 1
        and problem.channels % 2 == 1
        and problem.channels < _MOST_CHANNELS
        and problem.depth >= _FEWEST_TAPS * problem.channels
        and problem.x.info.size < 2**28
    )


def convolve(problem: Convolution, target: Target) -> list[Kernel]:
    """Add channels of zeros to the image and to the weights, and convolve those."""
    x, channels = problem.x, problem.channels
    shape = x.info.size // channels, round_up(channels, 4)
    wide = Tensor("widened", x.info.with_shape(shape))
    value = f"i1 < {channels} ? x[i0 * {channels} + i1] : 0"
    place = f"i0 * {shape[1]} + i1"
    copy = assign_each(target, "widen", shape, [], place, value, {"x": x, "y": wide})
    weights = np.pad(problem.weights, [(0, 0)] * 3 + [(0, shape[1] - channels)])
    problem = evolve(problem, x=wide, channels=shape[1], weights=weights)
    return through_scratch(
        [copy, *multiply(operands.of_convolution(problem, target), target)], wide
    )
