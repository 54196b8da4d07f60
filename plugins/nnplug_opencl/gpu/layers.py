"""The layers, alone or merged, for which a GPU has better kernels than the portable ones."""

from collections.abc import Sequence

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.gpu import attention, matrix_vector
from nnplug_opencl.gpu.blocks import of_blocks
from nnplug_opencl.gpu.cache_update import update_cache
from nnplug_opencl.gpu.normalization import normalize
from nnplug_opencl.gpu.product import multiply
from nnplug_opencl.gpu.views import Strides
from nnplug_opencl.target import Target
from nnplug_spec import (
    BlockQuantizedFullyConnected,
    CacheUpdate,
    LayerNormalization,
    Node,
    RmsNormalization,
    Tensor,
)


def gpu_kernels(
    nodes: Sequence[Node], outputs: Sequence[Tensor], strides: Strides, target: Target
) -> list[Kernel] | None:
    """Return the kernels that fill the outputs of these layers, or None to leave them to others."""
    if target.family != "gpu":
        return None
    if any(attention.suits(node, target) for node in nodes):
        return attention.attend(nodes, strides, target)
    if slots := sum(node.output.shape[-1] for node in nodes if matrix_vector.suits(node)):
        return [matrix_vector.multiply(ancestors(y, nodes), slots, target) for y in outputs]
    head = nodes[0]
    match head.layer:
        case BlockQuantizedFullyConnected():
            return multiply(of_blocks(head, Epilogue.of(nodes), target), target)
        case LayerNormalization() | RmsNormalization() if head.output.shape[-1] % 4 == 0:
            return [normalize(head, target)]
        case CacheUpdate():
            return [update_cache(head, target)]
    return None


def ancestors(tensor: Tensor, nodes: Sequence[Node]) -> list[Node]:
    """Return those of the layers, which are in running order, that the tensor depends on."""
    needed, found = {tensor}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]
