"""A factory set up as an execution context would, with handles that are easy to fill and read."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.cases import CaseFailedError, InapplicableError, Kind
from nnplug.execution.handles import aligned_array
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories, is_copyable, is_import_only
from nnplug.plugins.guard import expect
from nnplug_spec import Array, DataType, ITensorHandle, Quantization, Shape, Supports, TensorInfo

_SHAPES: Final = ((2, 3, 5, 7), (1,), (), (67, 33), (1, 4, 4, 16))


class _Legacy(spec.ITensorHandleFactory):
    """Adapts a Legacy backend's workload factory to a handle factory that can only copy."""

    id = spec.LEGACY_FACTORY_ID
    supports_map_unmap = False
    supports_copy = True

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: spec.DataLayout | None = None, managed: bool = True
    ) -> ITensorHandle:
        return expect(self.backend.create_tensor_handle(info), ITensorHandle)


class FactoryUnderTest:
    """One factory under test."""

    def __init__(
        self,
        backend: Backend,
        rules: Sequence[Supports],
        factory_id: spec.FactoryId,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.cleanup = cleanup
        registry = BackendFactories([backend], memory_managers=True)
        registry.acquire_memory()
        cleanup.callback(registry.release_memory)
        workloads = expect(
            backend.instance.create_workload_factory(registry), spec.IWorkloadFactory
        )
        cleanup.callback(workloads.close)
        workloads.after_workloads_created()
        self.synchronize = workloads.synchronize
        is_legacy = factory_id == spec.LEGACY_FACTORY_ID
        factory = _Legacy(workloads) if is_legacy else registry.get(factory_id)
        if factory is None:
            raise InapplicableError(f"it has no factory {factory_id}")
        self.factory = factory
        claimed = {dtype.numpy.itemsize: dtype for rule in rules[::-1] for dtype in rule.dtypes}
        self._dtypes = list(claimed.values()) or [DataType.FLOAT32]
        self._rng = np.random.default_rng(0)

    def infos(self, *shapes: Shape) -> Iterator[TensorInfo]:
        """Tensors of these shapes, or of assorted ones, in each width that the backend claims."""
        for dtype, shape in itertools.product(self._dtypes, shapes or _SHAPES):
            yield TensorInfo(shape, dtype, Quantization(1) if dtype.is_quantized else None)

    def values(self, info: TensorInfo) -> Array:
        """Return a new array, aligned as the factory asks, of fresh random numbers."""
        array = aligned_array(info, self.factory.alignment)
        array[...] = self._rng.integers(0, 2 if info.dtype is DataType.BOOLEAN else 120, info.shape)
        return array

    def handle(self, info: TensorInfo, *, managed: bool = True) -> ITensorHandle:
        """Return a handle with no memory, to be released when the case ends."""
        handle = expect(self.factory.create_tensor_handle(info, managed=managed), ITensorHandle)
        self.cleanup.callback(self._release, handle)
        require(handle.info == info, f"a handle made for {info} is one for {handle.info}")
        return handle

    def fill(self, handle: ITensorHandle) -> Array:
        """Copy new values into a handle, and return them."""
        handle.copy_in_from((values := self.values(handle.info)).copy())
        return values

    def filled(self, info: TensorInfo) -> tuple[ITensorHandle, Array]:
        """Return a handle with memory, got as the host would get it, and what it holds."""
        handle = self.handle(info, managed=not is_import_only(self.factory))
        if is_import_only(self.factory):
            handle.import_memory(values := self.values(info), spec.MemorySource.MALLOC)
            return handle, values.copy()
        handle.allocate()
        return handle, self.fill(handle)

    def read(self, handle: ITensorHandle) -> Array:
        """Return what a handle holds, also if it has gaps."""
        if handle.is_dense:
            values = self.values(handle.info)
            handle.copy_out_to(values)
            return values
        values = handle.map().copy()
        handle.unmap()
        return values

    def require_holds(self, handle: ITensorHandle, values: Array, problem: str) -> None:
        """Fail with `problem` unless the handle holds these values, where the host can tell."""
        if is_copyable(self.factory):
            require(np.array_equal(self.read(handle), values), f"{problem} ({handle.info})")

    @contextlib.contextmanager
    def on_host(self, handle: ITensorHandle) -> Iterator[None]:
        """Keep the backend off a handle's bytes while the host touches them, as a plan does."""
        self.synchronize()
        maps = self.factory.supports_map_unmap and not self.factory.coherent
        if maps:
            handle.map()
        yield
        if maps:
            handle.unmap()

    def _release(self, handle: ITensorHandle) -> None:
        self.synchronize()
        if handle.has_memory:
            handle.release()


def require(condition: object, problem: str) -> None:
    """Fail the case unless a factory does what it declares."""
    if not condition:
        raise CaseFailedError(Kind.BROKEN_PROMISE, problem)
