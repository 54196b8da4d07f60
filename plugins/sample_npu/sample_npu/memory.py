"""The two places where a job's inputs and outputs can lie. The host can map neither."""

from typing import Any

import numpy as np

from nnplug_spec import (
    Array,
    DataLayout,
    DmaBuf,
    ICustomAllocator,
    ITensorHandle,
    ITensorHandleFactory,
    MemorySource,
    TensorHandleError,
    TensorInfo,
)
from sample_npu.simulator.core import Bytes
from sample_npu.simulator.device import Device, Span, attach
from sample_npu.simulator.heap import ALIGNMENT


class PrivateAllocator(ICustomAllocator):
    """Gives the host the blocks that it packs tensors into."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, size: int, alignment: int) -> Span:
        return self._device.allocate(size, alignment)

    def free(self, memory: Span) -> None:
        self._device.free(memory)


class PrivateHandle(ITensorHandle):
    """A tensor in the NPU's own memory, which the host reaches only by copying."""

    factory: "PrivateFactory"

    @property
    def port(self) -> Span:
        """What the driver knows these bytes by."""
        return Span(self.memory.address + self.offset, self.info.nbytes)

    def copy_in_from(self, source: Array) -> None:
        self.factory.device.upload(as_bytes(np.ascontiguousarray(source)), self.port)

    def copy_out_to(self, target: Array) -> None:
        self.factory.device.download(self.port, as_bytes(target))


class PrivateFactory(ITensorHandleFactory):
    """The NPU's own memory."""

    id = "SampleNpu/Private"
    alignment = ALIGNMENT
    supports_map_unmap = False
    supports_copy = True

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.device: Device = backend.device
        self.allocator = PrivateAllocator(self.device)
        self.capacity_bytes = self.device.private_bytes

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> PrivateHandle:
        return PrivateHandle(info, self, layout=layout)


class ImportHandle(ITensorHandle):
    """Someone else's array, which the NPU's DMA reads or writes where it lies."""

    @property
    def port(self) -> Bytes:
        """What the driver knows these bytes by."""
        return as_bytes(self.memory)

    def can_be_imported(self, memory: Any, source: MemorySource) -> bool:
        if source is MemorySource.DMA_BUF:
            return isinstance(memory, DmaBuf) and memory.offset % ALIGNMENT == 0
        return (
            source is MemorySource.MALLOC
            and isinstance(memory, np.ndarray)
            and (memory.dtype, memory.size) == (self.info.dtype.numpy, self.info.size)
            and memory.flags.c_contiguous
            and memory.ctypes.data % ALIGNMENT == 0
        )

    def import_memory(self, memory: Any, source: MemorySource) -> None:
        if not self.can_be_imported(memory, source):
            raise TensorHandleError(f"DMA needs a dense {self.info}, aligned to {ALIGNMENT} bytes")
        if isinstance(memory, DmaBuf):
            memory = attach(memory.fd, memory.offset, self.info.nbytes)
        self.manage(memory, 0)


class ImportFactory(ITensorHandleFactory):
    """Host memory. It has no allocator, so all that its handles hold is borrowed."""

    id = "SampleNpu/Import"
    alignment = ALIGNMENT
    supports_map_unmap = False
    import_flags = MemorySource.MALLOC | MemorySource.DMA_BUF

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> ImportHandle:
        return ImportHandle(info, self, layout=layout)


def as_bytes(dense: Array) -> Bytes:
    """Return a flat view of an array's bytes."""
    return dense.reshape(-1).view(np.uint8)
