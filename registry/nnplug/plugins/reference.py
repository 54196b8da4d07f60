"""Computing single layers on the reference backend, for folding and for comparison."""

import itertools
from collections.abc import Sequence

import numpy as np

from nnplug.errors import PlanningError
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories
from nnplug_spec import (
    HOST_FACTORY_ID,
    Array,
    ConstPassthroughTensorHandle,
    Declined,
    DynamicTensorHandle,
    ITensorHandle,
    Node,
    PassthroughTensorHandle,
    Tensor,
    Transpose,
    WorkloadInfo,
)

# A layer that makes a large tensor from small ones, such as a broadcast, is cheaper run than kept.
_FOLD_FREELY_BYTES = 16 << 20
_FOLD_GROWTH = 8
_TILE = 240
"""Not a power of two, or a tile's rows would compete for the same cache lines."""


class Reference:
    """Runs one node at a time, with no plan, on a backend that works in host memory."""

    def __init__(self, backend: Backend) -> None:
        if HOST_FACTORY_ID not in backend.preferences:
            raise PlanningError(f"{backend.id} cannot be the reference: it takes no host memory")
        self.backend = backend

    def run(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        """Return the node's outputs for an array for each of its inputs."""
        handles: dict[Tensor, ITensorHandle] = {
            tensor: ConstPassthroughTensorHandle(
                tensor.info.with_shape(array.shape), np.require(array, requirements=["C", "A"])
            )
            for tensor, array in zip(node.inputs, inputs, strict=True)
        }
        for tensor in node.outputs:
            handles[tensor] = (
                DynamicTensorHandle(tensor.info)
                if tensor.info.is_dynamic
                else PassthroughTensorHandle(
                    tensor.info, np.empty(tensor.shape, tensor.dtype.numpy)
                )
            )
        registry = BackendFactories([self.backend])
        with self.backend.guard("execute", node):
            factory = self.backend.instance.create_workload_factory(registry)
            try:
                info = WorkloadInfo(node, handles.__getitem__)
                workload = factory.create_workload(node.layer, info)
                factory.after_workloads_created()
                workload.execute()
                factory.synchronize()
            finally:
                factory.close()
        return [handles[tensor].map() for tensor in node.outputs]

    def fold(self, node: Node) -> list[Array] | None:
        """Return the outputs of a node whose inputs are all constants, if that is worth doing."""
        read = sum(tensor.info.nbytes for tensor in node.inputs)
        written = sum(tensor.info.nbytes for tensor in node.outputs)
        if written > max(_FOLD_FREELY_BYTES, _FOLD_GROWTH * read):
            return None
        if isinstance(self.backend.judge(node), Declined):
            return None
        values = [tensor.value for tensor in node.inputs if tensor.value is not None]
        if node.layer == Transpose((1, 0)):
            return [_transposed(*values)]
        return self.run(node, values)


def _transposed(matrix: Array) -> Array:
    """Copy tile by tile. On weights, numpy's own walk misses the cache at every element."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for top, left in itertools.product(*(range(0, length, _TILE) for length in matrix.shape)):
        rows, columns = slice(top, top + _TILE), slice(left, left + _TILE)
        result[columns, rows] = matrix[rows, columns].copy().T
    return result
