"""The two kinds of OpenCL handle: those in the backend's arena, and those in others' memory."""

import warnings

from nnplug_opencl.handles import ClImportTensorHandle, ClTensorHandle
from nnplug_opencl.ids import FACTORY_ID, IMPORT_FACTORY_ID
from nnplug_opencl.memory import ClAllocator, Stream
from nnplug_opencl.target import Target
from nnplug_spec import (
    DataLayout,
    ITensorHandleFactory,
    MemorySource,
    TensorInfo,
)


class _ClFactory(ITensorHandleFactory):
    allocator: ClAllocator
    supports_copy = True
    supports_sub_tensors = True

    def __init__(self, stream: Stream, target: Target, shares_host_memory: bool) -> None:
        super().__init__()
        self.stream = stream
        self.target = target
        self.allocator = ClAllocator(stream.context, target, shares_host_memory)
        # Mapping works on a discrete GPU too, but moves the bytes twice, and not pinned.
        self.supports_map_unmap = shares_host_memory
        self.coherent = target.is_batched
        if self.allocator.gives_host_arrays:
            self.export_flags = MemorySource.MALLOC


class ClTensorHandleFactory(_ClFactory):
    """Makes handles in the backend's own memory."""

    id = FACTORY_ID
    supports_in_place_computation = True

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> ClTensorHandle:
        if not managed:
            warnings.warn(
                f"{self.id} makes managed handles only. To import memory, use {IMPORT_FACTORY_ID}.",
                stacklevel=2,
            )
        return ClTensorHandle(info, self, self.stream, self.target, layout)


class ClImportTensorHandleFactory(_ClFactory):
    """Makes handles that borrow pyopencl arrays, and host arrays if kernels take addresses."""

    id = IMPORT_FACTORY_ID

    def __init__(self, stream: Stream, target: Target, shares_host_memory: bool) -> None:
        super().__init__(stream, target, shares_host_memory)
        self.import_flags = MemorySource.DEVICE
        if target.is_batched:
            self.import_flags |= MemorySource.MALLOC

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> ClImportTensorHandle:
        return ClImportTensorHandle(info, self, self.stream, self.target, layout)
