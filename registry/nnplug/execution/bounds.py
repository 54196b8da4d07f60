"""Holding a run to its limits where data decides the shapes, before each such layer runs."""

from collections.abc import Callable

from nnplug.graphs.demand import demand
from nnplug.limits import Limits, require_within
from nnplug.plan.blueprint import Blueprint
from nnplug_spec import Array, ConstTensorHandle, Node, Tensor, WorkloadInfo


class RunBudget:
    """The work and memory of one context's run, from what its plan could count beforehand."""

    def __init__(self, plan: Blueprint, limits: Limits) -> None:
        self._limits = limits
        self._bytes = plan.memory.total_bytes
        self._operations = sum(demand(layer.node).operations for layer in plan.layers)
        self._planned = self._bytes, self._operations
        self._first: Node | None = None

    def charge(self, info: WorkloadInfo, wait: Callable[[], None]) -> None:
        """Raise if a layer would take the run over a limit. `wait` completes its inputs."""
        node = info.node
        self._first = self._first or node
        if node is self._first:
            self._bytes, self._operations = self._planned
        wait()

        def value_of(tensor: Tensor) -> Array | None:
            handle = None if tensor.is_constant else info.handle(tensor)
            return handle.map() if isinstance(handle, ConstTensorHandle) else tensor.value

        inputs = [info.handle(t).info if t.info.is_dynamic else t.info for t in node.inputs]
        needs = demand(node, inputs, value_of)
        outputs = zip(node.outputs, needs.outputs, strict=True)
        sizes = [now.nbytes for tensor, now in outputs if tensor.info.is_dynamic]
        self._bytes += sum(sizes)
        self._operations += needs.operations - demand(node).operations
        require_within(self._limits, "tensor_bytes", max(sizes, default=0), str(node))
        require_within(self._limits, "memory_bytes", self._bytes, f"the run up to {node}")
        require_within(self._limits, "operations", self._operations, f"the run up to {node}")
