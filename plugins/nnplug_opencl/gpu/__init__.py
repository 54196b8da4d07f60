"""The kernel family for GPUs: work groups that share tiles through local memory.

- `product.cl`: every dense or grouped convolution and matrix product. It gathers patches as it
  goes, and fetches several steps ahead into local memory (`cp.async`). Bias, requantization, a
  residual sum and an activation are part of its store.
- `scalar_core.cl`, `tensor_core.cl`: its inner loop, on ordinary arithmetic units (`dp4a` for
  signed bytes), or on tensor cores (`mma.sync`).
- `matrix_vector.cl`: products of a few rows, with the norm before and the gate or rotation after.
- `attention.cl`: attention in one pass, on tensor cores. `views.py` finds its heads.
- `winograd.cl`: the two transforms of F(4 x 4, 3 x 3).
- `depthwise.cl`: four channels of up to 4 x 2 pixels for each work item.
- `instructions.cl`, `warps.cl`: the PTX instructions, each beside its portable form.

Loads and stores are 128 bits wide where a layer's tensors start on 16 bytes, as those in the arena
do. Softmax, layer normalization and reductions along a row give each row 8 to 128 work items, by
its length and the number of rows. A long reduction with few outputs takes two stages.

`pytest tests/plugins/opencl/gpu` runs on the best device there is: the PTX on an NVIDIA GPU, and
the portable forms elsewhere. Its slow tests repeat the kernels under Oclgrind, with race detection.
PoCL cannot run a chain, and Oclgrind runs one with a single work group, so only an NVIDIA GPU tests
the waiting between groups.
"""

from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.gpu import channel_padding, operands, winograd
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
    if channel_padding.pays(problem, target):
        return channel_padding.convolve(problem, target)
    if winograd.pays(problem, target):
        return winograd.convolve(problem, target)
    return multiply(operands.of_convolution(problem, target), target)


def matrix_product(problem: MatrixProduct, target: Target) -> list[Kernel]:
    """Multiply two tensors."""
    return multiply(operands.of_tensors(problem, target), target)
