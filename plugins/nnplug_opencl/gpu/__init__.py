"""The kernel family for GPUs: work groups that share tiles through local memory."""

from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.gpu import operands, widening, winograd
from nnplug_opencl.gpu.channelwise import depthwise
from nnplug_opencl.gpu.product import multiply
from nnplug_opencl.problems import Convolution, MatrixProduct
from nnplug_opencl.target import Target

__all__ = ["convolution", "depthwise", "matrix_product"]

_NARROWEST_GROUP = 4
"""With fewer filters in a group, a tile is nearly all padding."""


def convolution(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Multiply the image's patches, gathered as they are needed, by the weights."""
    if problem.groups > 1 and problem.filters // problem.groups < _NARROWEST_GROUP:
        return None
    if widening.pays(problem, target):
        return widening.convolve(problem, target)
    if winograd.pays(problem, target):
        return winograd.convolve(problem, target)
    return multiply(operands.of_convolution(problem, target), target)


def matrix_product(problem: MatrixProduct, target: Target) -> list[Kernel]:
    """Multiply two tensors."""
    return multiply(operands.of_tensors(problem, target), target)
