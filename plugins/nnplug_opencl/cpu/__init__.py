"""The kernel family for CPUs: each work item is a thread's task, with its sums in registers.

A kernel keeps a tile of sums in vector registers, and streams packed weights past it.
"""

from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.cpu.depthwise import depthwise
from nnplug_opencl.cpu.gemm import implicit_product, matrix_product
from nnplug_opencl.cpu.winograd import winograd
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target

__all__ = ["convolution", "depthwise", "matrix_product"]


def convolution(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Convolve by the quickest method that takes the problem."""
    return winograd(problem, target) or implicit_product(problem, target)
