"""One plan's use of the network's weights: constants, and whatever workloads prepare once."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nnplug.errors import PlanningError
from nnplug.execution.handles import aligned_array, release, unimport
from nnplug.execution.room import reserve_weights
from nnplug.execution.weights import Prepared, SharedWeights
from nnplug.graphs.sharing import identity
from nnplug.plan.arenas import Budget
from nnplug.plugins.backend import Backend, release_resources
from nnplug.plugins.factory_registry import BackendFactories, is_import_only
from nnplug.plugins.guard import expect
from nnplug_spec import (
    Array,
    ITensorHandle,
    ITensorHandleFactory,
    MemorySource,
    Node,
    Tensor,
)


class _Holding(dict[Hashable, Any]):
    """Passes each value that is stored to `hold`, so that a resource is released later."""

    hold: Callable[[object], None]

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.hold(value)
        super().__setitem__(key, value)


class _HoldingPrepared(_Holding, Prepared):
    pass


class Constants:
    """Puts each constant in a factory's memory once, and only if a workload asks for it."""

    def __init__(self, backends: Sequence[Backend], weights: SharedWeights | None = None) -> None:
        self._backends = backends
        self._registry = BackendFactories(backends)
        self._weights = weights or SharedWeights()
        self._prepared: dict[Node, Prepared] = {}
        self.lock = self._weights.lock

    def reserve(self, budgets: Sequence[Budget]) -> None:
        """Count the plan's weights against their factories, until `close`."""
        reserve_weights(budgets, self._backends, self._weights, self)

    def handle(self, tensor: Tensor, value: Array, backend: Backend) -> ITensorHandle:
        """Return the constant in the backend's favourite memory that the host can write."""
        factory = self._registry.for_constants(backend)
        if factory is None:
            raise PlanningError(f"{backend.id} has no factory that the host can put constants in")
        with self._registry.guard(factory.id, f"storing a constant in {value.nbytes} bytes"):
            store = functools.partial(self._store, tensor, value, factory)
            return self._weights.get(self, (tensor, factory.id), store)

    def prepared(self, node: Node, backend: Backend) -> dict[Hashable, Any]:
        """Return where `WorkloadInfo.shared` keeps what it makes for this node."""
        with self.lock:
            if node not in self._prepared:
                by_plan: list[Prepared] = self._weights.get(
                    self, (backend, node.name), lambda _: []
                )
                values = self._prepared[node] = _HoldingPrepared(by_plan)
                values.hold = functools.partial(backend.resources.hold, self)
            return self._prepared[node]

    def packed(self, backend: Backend, constants: Sequence[Tensor]) -> dict[Hashable, Any]:
        """Return where `WorkloadInfo.packed` keeps what it makes of these constants."""

        def start(cleanup: contextlib.ExitStack) -> dict[Hashable, Any]:
            values, owner = _Holding(), object()
            values.hold = functools.partial(backend.resources.hold, owner)
            cleanup.callback(backend.resources.release, owner)
            cleanup.callback(values.clear)
            return values

        return self._weights.get(self, (backend, *map(identity, constants)), start)

    def close(self) -> None:
        """Release all that no other plan uses. What is asked for later is made anew."""
        with self.lock:
            for values in self._prepared.values():
                values.withdraw()  # Workloads refer to these, and may wait long for the collector.
            self._prepared.clear()
        try:
            release_resources(self, self._backends)
        finally:
            self._weights.release(self)

    def _store(
        self,
        tensor: Tensor,
        value: Array,
        factory: ITensorHandleFactory,
        cleanup: contextlib.ExitStack,
    ) -> ITensorHandle:
        borrows = is_import_only(factory) or (
            factory.coherent and MemorySource.MALLOC in factory.import_flags
        )
        handle = expect(
            factory.create_tensor_handle(tensor.info, managed=not borrows), ITensorHandle
        )
        cleanup.callback(release, handle, self._registry.guard(factory.id, "release"))
        if not borrows:
            handle.allocate()
            handle.copy_in_from(value)
            return handle
        if not handle.can_be_imported(value, MemorySource.MALLOC):
            aligned = aligned_array(tensor.info, factory.alignment)
            np.copyto(aligned, value)
            value = aligned
        handle.import_memory(value, MemorySource.MALLOC)
        cleanup.callback(unimport, handle, self._registry.guard(factory.id, "unimport"))
        return handle
