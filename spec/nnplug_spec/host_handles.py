"""Handles on plain host memory, and their factory."""

from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nnplug_spec.errors import TensorHandleError
from nnplug_spec.factories import HOST_FACTORY_ID, ITensorHandleFactory
from nnplug_spec.handles import ITensorHandle
from nnplug_spec.memory import ICustomAllocator, MemorySource
from nnplug_spec.tensors import DYNAMIC, Array, DataLayout, TensorInfo, dense_strides


class HostAllocator(ICustomAllocator):
    """Gives aligned numpy arrays of bytes."""

    def allocate(self, size: int, alignment: int) -> Array:
        block = np.empty(size + alignment, np.uint8)
        start = -block.ctypes.data % alignment
        return block[start : start + size]


def _fits(array: object, info: TensorInfo) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.dtype == info.dtype.numpy
        and array.size == info.size
        and array.flags.c_contiguous
        and array.flags.aligned
    )


class ConstTensorHandle(ITensorHandle):
    """Read-only access to host memory. Here `memory` is a dense numpy array."""

    def get_const_tensor(self, dtype: DTypeLike | None = None) -> Array:
        """Return the tensor as a read-only array, checking that it is stored as `dtype`."""
        array = self._array(dtype)
        array.flags.writeable = False
        return array

    def map(self, blocking: bool = True) -> Array:
        return self.get_const_tensor()

    def copy_in_from(self, source: Array) -> None:
        raise TensorHandleError(f"{type(self).__name__} is read-only")

    def export_memory(self, source: MemorySource) -> Any:
        return self.map() if source is MemorySource.MALLOC else super().export_memory(source)

    def _array(self, dtype: DTypeLike | None = None) -> Array:
        info = self.info
        if dtype is not None and np.dtype(dtype) != info.dtype.numpy:
            raise TensorHandleError(f"a tensor of {info} cannot be accessed as {np.dtype(dtype)}")
        return np.ndarray(info.shape, info.dtype.numpy, self.memory, self.offset, self.strides)


class TensorHandle(ConstTensorHandle):
    """Read and write access to host memory, whether managed, allocated or imported."""

    def get_tensor(self, dtype: DTypeLike | None = None) -> Array:
        """Return the tensor as an array, checking that it is stored as `dtype`."""
        return self._array(dtype)

    def map(self, blocking: bool = True) -> Array:
        return self._array()

    def copy_in_from(self, source: Array) -> None:
        np.copyto(self._array(), source, casting="equiv")

    def allocate(self) -> None:
        if self.factory is None:
            self.allocate_from(HostAllocator(), ITensorHandleFactory.alignment)
        else:
            super().allocate()

    def can_be_imported(self, memory: Any, source: MemorySource) -> bool:
        if not (
            self.can_take_memory and source is MemorySource.MALLOC and _fits(memory, self.info)
        ):
            return False
        factory = self.factory
        if factory is None or factory.id == HOST_FACTORY_ID:
            return True
        return bool(memory.ctypes.data % factory.alignment == 0)

    def import_memory(self, memory: Any, source: MemorySource) -> None:
        if not self.can_be_imported(memory, source):
            raise TensorHandleError(f"only a dense, aligned array of {self.info} can be imported")
        self.manage(memory, 0)


class ScopedTensorHandle(TensorHandle):
    """Owns its memory. It starts empty, or as a deep copy of an array or of another handle."""

    def __init__(
        self, info: TensorInfo, *, source: Array | ConstTensorHandle | None = None
    ) -> None:
        super().__init__(info)
        if source is not None:
            self.assign(source)

    def assign(self, source: Array | ConstTensorHandle) -> None:
        """Replace the bytes with a copy of others of the same size, keeping `info`."""
        if isinstance(source, ConstTensorHandle):
            if not source.has_memory:
                return
            source = source.get_const_tensor()
        if source.dtype != self.info.dtype.numpy or source.size != self.info.size:
            raise TensorHandleError(
                f"cannot assign {source.dtype}{list(source.shape)} to a tensor of {self.info}"
            )
        if not self.has_memory:
            self.allocate()
        self.copy_in_from(source.reshape(self.shape))

    def can_be_imported(self, memory: Any, source: MemorySource) -> bool:
        return False

    def clone(self) -> "ScopedTensorHandle":
        """Return a deep copy."""
        return ScopedTensorHandle(self.info, source=self)


class ConstPassthroughTensorHandle(ConstTensorHandle):
    """Borrows the caller's array for reading. It never allocates."""

    def __init__(self, info: TensorInfo, array: Array) -> None:
        super().__init__(info)
        if not _fits(array, info):
            raise TensorHandleError(f"only a dense, aligned array of {info} can be borrowed")
        self.manage(array, 0)

    def allocate(self) -> None:
        raise TensorHandleError(f"{type(self).__name__} borrows its memory and never allocates")


class PassthroughTensorHandle(ConstPassthroughTensorHandle, TensorHandle):
    """Borrows the caller's array for reading and writing. It never allocates."""


class DynamicTensorHandle(TensorHandle):
    """Holds a tensor whose shape depends on data. `copy_in_from` sets the shape too."""

    def __init__(self, info: TensorInfo) -> None:
        super().__init__(info)
        self._declared = info

    def copy_in_from(self, source: Array) -> None:
        declared = self._declared
        if source.ndim != declared.rank or any(
            n not in (DYNAMIC, actual)
            for n, actual in zip(declared.shape, source.shape, strict=True)
        ):
            raise TensorHandleError(f"an array of {list(source.shape)} does not fit {declared}")
        self.manage(source.astype(declared.dtype.numpy, order="C", casting="equiv"), 0)
        self.info = declared.with_shape(source.shape)
        self.strides = dense_strides(source.shape, source.itemsize)


class ManagedConstTensorHandle:
    """Maps any handle for reading inside a `with` block, and always unmaps it."""

    def __init__(self, handle: ITensorHandle) -> None:
        self._handle = handle
        self._array: Array | None = None

    @property
    def info(self) -> TensorInfo:
        """The guarded handle's info."""
        return self._handle.info

    def map(self, blocking: bool = True) -> Array:
        """Return the tensor as a read-only array. The handle is mapped at most once."""
        if self._array is None:
            self._array = self._handle.map(blocking).view()
            self._array.flags.writeable = False
        return self._array

    def unmap(self) -> None:
        """Unmap the handle, if it is mapped."""
        if self._array is not None:
            self._array = None
            self._handle.unmap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unmap()


class HostTensorHandleFactory(ITensorHandleFactory):
    """Host memory, with views, imports and exports.

    To share the host's instance, name `HOST_FACTORY_ID` among a backend's factories. It imports any
    dense array, so its tensors are sure to be aligned only to their elements.

    For more, subclass this with another `id`. A subclass imports only what has its `alignment`, but
    a view may start at any element unless `supports_sub_tensors` is off. One whose class sets an
    `allocator` imports nothing, unless it sets `import_flags`, so that all its tensors and
    constants lie in that allocator's memory.
    """

    id = HOST_FACTORY_ID
    allocator: ICustomAllocator | None = HostAllocator()
    alignment = 16  # As malloc's. More would waste much of a microcontroller model's arena.
    coherent = True
    supports_sub_tensors = True
    supports_in_place_computation = True
    import_flags = MemorySource.MALLOC
    export_flags = MemorySource.MALLOC

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if vars(cls).get("allocator") is not None and "import_flags" not in vars(cls):
            cls.import_flags = MemorySource.UNDEFINED

    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> TensorHandle:
        return TensorHandle(info, self, layout=layout)
