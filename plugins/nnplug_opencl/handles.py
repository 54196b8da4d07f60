"""Tensors in OpenCL buffers.

A handle is a buffer, a byte offset and strides, never a sub-buffer. Any view that fits in its
parent is therefore accepted, and elementwise and copying layers work directly on those that cut
the last two axes.
"""

import functools
from typing import Any

import numpy as np
import pyopencl as cl

from nnplug_opencl.devices import require_unforked
from nnplug_opencl.memory import ClAllocator, ClMemory, SplitArena, Stream
from nnplug_opencl.target import VECTOR_ALIGNMENT, Target
from nnplug_spec import (
    Array,
    DataLayout,
    ITensorHandle,
    ITensorHandleFactory,
    MemorySource,
    TensorHandleError,
    TensorInfo,
)


class ClTensorHandle(ITensorHandle):
    """A tensor at any byte offset of a `ClMemory`, which kernels are given beside the buffer."""

    factory: ITensorHandleFactory

    def __init__(
        self,
        info: TensorInfo,
        factory: ITensorHandleFactory,
        stream: Stream,
        target: Target,
        layout: DataLayout | None = None,
    ) -> None:
        super().__init__(info, factory, layout=layout)
        self._stream = stream
        self._target = target
        self._mappings: tuple[cl.MemoryMap, ...] = ()

    def manage(self, memory: Any, offset: int) -> None:
        if isinstance(memory, SplitArena):
            memory, offset = memory.locate(offset, self.info.nbytes)
        super().manage(memory, offset)

    def allocate(self) -> None:
        assert isinstance(self.factory.allocator, ClAllocator)
        self.factory.allocator.require_fit(self.info.nbytes)
        super().allocate()

    def view(self, info: TensorInfo, offset: int, strides: tuple[int, ...]) -> "ClTensorHandle":
        view = super().view(info, offset, strides)
        view._mappings = ()
        return view

    def map(self, blocking: bool = True) -> Array:
        self._stream.flush()
        memory = self.memory
        if self._target.is_batched and memory.host is not None:
            # Batches reach memory by its address and have ended by now. The driver has no copy.
            return self._on_host(memory.host)
        span, mapping = memory.map(self._stream.queue, self.offset, self._span_bytes(), blocking)
        self._mappings += (mapping,)
        return np.ndarray(self.shape, self.info.dtype.numpy, span, 0, self.strides)

    def unmap(self) -> None:
        if self._mappings:
            last, self._mappings = self._mappings[-1], self._mappings[:-1]
            last.release(self._stream.queue)

    def copy_in_from(self, source: Array) -> None:
        self._check(source)
        stream = self._stream
        if self.is_dense and self.memory.host is None:
            stream.flush()
            data = _bytes_of(np.ascontiguousarray(source, self.info.dtype.numpy))
            stream.transfers.upload(stream.queue, self.memory.buffer, self.offset, data)
        else:
            super().copy_in_from(source)
            # A constant is read through other contexts' queues, which cannot wait for this one.
            stream.finish()

    def copy_out_to(self, target: Array) -> None:
        self._check(target)
        stream, is_plain = self._stream, target.flags.c_contiguous and target.dtype.isnative
        if is_plain and self.is_dense and self.memory.host is None:
            stream.flush()
            data = _bytes_of(target)
            stream.transfers.download(stream.queue, self.memory.buffer, self.offset, data)
        else:
            super().copy_out_to(target)

    def export_memory(self, source: MemorySource) -> Any:
        host = self.memory.host
        if source is not MemorySource.MALLOC or host is None:
            return super().export_memory(source)
        return self._on_host(host)

    def _on_host(self, host: Array) -> Array:
        return np.ndarray(self.shape, self.info.dtype.numpy, host, self.offset, self.strides)

    def _span_bytes(self) -> int:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return last + self.info.dtype.numpy.itemsize

    def _check(self, array: Array) -> None:
        if array.shape != self.shape or not np.can_cast(
            array.dtype, self.info.dtype.numpy, "equiv"
        ):
            raise TensorHandleError(
                f"an array of {array.dtype}{list(array.shape)} does not fit {self.info}"
            )


class ClImportTensorHandle(ClTensorHandle):
    """A tensor in someone else's memory: a numpy array or a pyopencl array."""

    @functools.cached_property
    def _imports_arrays(self) -> bool:
        return MemorySource.MALLOC in self.factory.import_flags

    @functools.cached_property
    def _elements(self) -> tuple[np.dtype[Any], int]:
        return self.info.dtype.numpy, self.info.size

    def can_be_imported(self, memory: Any, source: MemorySource) -> bool:
        if not self.can_take_memory:
            return False
        if source is MemorySource.MALLOC:
            usable = (
                self._imports_arrays and isinstance(memory, np.ndarray) and memory.flags.aligned
            )
        else:
            usable = source is MemorySource.DEVICE and self._is_our_device_array(memory)
        return bool(
            usable
            and (memory.dtype, memory.size) == self._elements
            and memory.size
            and memory.flags.c_contiguous
        )

    def import_memory(self, memory: Any, source: MemorySource) -> None:
        if not self.can_be_imported(memory, source):
            raise TensorHandleError(
                f"only a dense, aligned array of {self.info} that this device can reach can be "
                "imported. Make pyopencl arrays in the backend's context."
            )
        if source is MemorySource.MALLOC:
            self.manage(ClMemory(self._stream.context, memory), 0)
            return
        # Whatever fills the array runs on the caller's queue, which ours knows nothing of.
        require_unforked()
        memory.finish()
        if memory.queue is not None:
            memory.queue.finish()
        self.manage(ClMemory(self._stream.context, memory.base_data), memory.offset)

    def _is_our_device_array(self, memory: Any) -> bool:
        buffer = getattr(memory, "base_data", None)
        # Kernels for these devices may have been generated for aligned tensors.
        alignment = VECTOR_ALIGNMENT if self._target.compute_capability else 1
        return (
            isinstance(buffer, cl.MemoryObjectHolder)
            and memory.context == self._stream.context
            and memory.offset % max(alignment, memory.dtype.itemsize) == 0
        )


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
