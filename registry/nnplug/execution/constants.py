"""What a plan's execution contexts share: constants, and whatever workloads prepare once."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nnplug.errors import PlanningError
from nnplug.execution.handles import aligned_array, release, unimport
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories, is_import_only, is_reachable
from nnplug.plugins.guard import expect
from nnplug_spec import (
    Array,
    FactoryId,
    ITensorHandle,
    ITensorHandleFactory,
    MemorySource,
    Node,
    Tensor,
)


class Constants:
    """Puts each constant in a factory's memory once, and only if a workload asks for it."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._registry = BackendFactories(backends)
        self._handles: dict[tuple[Tensor, FactoryId], ITensorHandle] = {}
        self._cleanup = contextlib.ExitStack()
        self.lock = threading.RLock()
        """Workloads may ask as they run, and so from several threads."""
        self.prepared: dict[Node, dict[Hashable, Any]] = defaultdict(dict)
        """What `WorkloadInfo.shared` has made, for each node."""

    def handle(self, tensor: Tensor, value: Array, backend: Backend) -> ITensorHandle:
        """Return the constant in the backend's favourite memory that the host can write."""
        factories = (self._registry.get(factory_id) for factory_id in backend.preferences)
        factory = next((f for f in factories if f is not None and is_reachable(f)), None)
        if factory is None:
            raise PlanningError(f"{backend.id} has no factory that the host can put constants in")
        key = tensor, factory.id
        if key not in self._handles:
            with self.lock, self._registry.guard(factory.id, "storing a constant"):
                if key not in self._handles:
                    self._handles[key] = self._store(tensor, value, factory)
        return self._handles[key]

    def close(self) -> None:
        """Release every constant."""
        for values in self.prepared.values():
            values.clear()  # Workloads refer to these, and may wait long for the collector.
        self.prepared.clear()
        self._handles.clear()
        self._cleanup.close()

    def _store(self, tensor: Tensor, value: Array, factory: ITensorHandleFactory) -> ITensorHandle:
        borrows = is_import_only(factory) or (
            factory.coherent and MemorySource.MALLOC in factory.import_flags
        )
        handle = expect(
            factory.create_tensor_handle(tensor.info, managed=not borrows), ITensorHandle
        )
        self._cleanup.callback(release, handle, self._registry.guard(factory.id, "release"))
        if not borrows:
            handle.allocate()
            handle.copy_in_from(value)
            return handle
        if not handle.can_be_imported(value, MemorySource.MALLOC):
            aligned = aligned_array(tensor.info, factory.alignment)
            np.copyto(aligned, value)
            value = aligned
        handle.import_memory(value, MemorySource.MALLOC)
        self._cleanup.callback(unimport, handle, self._registry.guard(factory.id, "unimport"))
        return handle
