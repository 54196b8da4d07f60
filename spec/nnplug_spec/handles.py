"""A tensor's bytes in some backend's memory."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnplug_spec.errors import TensorHandleError
from nnplug_spec.memory import ICustomAllocator, MemorySource
from nnplug_spec.tensors import Array, DataLayout, Shape, TensorInfo, dense_strides

if TYPE_CHECKING:
    from nnplug_spec.factories import ITensorHandleFactory


class ITensorHandle:
    """A tensor that lies `offset` bytes into a block of `memory`, with byte `strides`.

    A handle starts with no memory, and gets it in one of three ways: `manage` (a place in the
    host's arena), `allocate` (a block of its own) or `import_memory` (someone else's bytes). This
    class keeps those books and makes views. A subclass adds a way to reach the bytes: `map` and
    `unmap`, or `copy_in_from` and `copy_out_to`, or the import methods.
    """

    def __init__(
        self,
        info: TensorInfo,
        factory: "ITensorHandleFactory | None" = None,
        *,
        layout: DataLayout | None = None,
    ) -> None:
        self.info = info
        self.factory = factory
        self.layout = layout
        self.strides = dense_strides(info.shape, info.dtype.numpy.itemsize)
        self.parent: ITensorHandle | None = None
        self._memory: Any = None
        self._offset = 0
        self._owner: ICustomAllocator | None = None
        self._released = False

    @property
    def shape(self) -> Shape:
        """The lengths of the axes, outermost first."""
        return self.info.shape

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        dense = dense_strides(self.shape, self.info.dtype.numpy.itemsize)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def has_memory(self) -> bool:
        """Whether there are bytes to use."""
        if self._released:
            return False
        return self._memory is not None if self.parent is None else self.parent.has_memory

    @property
    def can_take_memory(self) -> bool:
        """Whether it may be managed or import: it is no view, and has no block of its own."""
        return self.parent is None and self._owner is None

    @property
    def memory(self) -> Any:
        """The block that holds the tensor: what the allocator gave, or what was imported."""
        if self._memory is not None:
            return self._memory
        self._require_alive()
        if self.parent is None:
            raise TensorHandleError(f"the handle of {self.info} has no memory yet")
        return self.parent.memory

    @property
    def offset(self) -> int:
        """Where the first element lies in `memory`, in bytes."""
        return self._offset if self.parent is None else self.parent.offset + self._offset

    def manage(self, memory: Any, offset: int) -> None:
        """Live at `offset` in a block that someone else owns, usually the host's arena."""
        self._require_alive()
        if not self.can_take_memory:
            raise TensorHandleError(f"the handle of {self.info} already has memory")
        self._memory, self._offset = memory, offset

    def allocate(self) -> None:
        """Take a block of its own from the factory's allocator, and keep it until `release`."""
        if self.factory is None or self.factory.allocator is None:
            raise TensorHandleError(
                f"{type(self).__name__} must override allocate, as its factory has no allocator"
            )
        self.allocate_from(self.factory.allocator, self.factory.alignment)

    def allocate_from(self, allocator: ICustomAllocator, alignment: int) -> None:
        """Take a block of its own from this allocator, which gets it back at `release`.

        Call it from `allocate` where there is no factory, or the factory has no `allocator`.
        """
        self._require_alive()
        if self.has_memory or self.parent is not None:
            raise TensorHandleError(f"the handle of {self.info} already has memory")
        self._memory = allocator.allocate(max(self.info.nbytes, 1), alignment)
        self._owner = allocator

    def release(self) -> None:
        """Give up the memory for good. Any later use raises, also through a view."""
        owner, memory = self._owner, self._memory
        self._owner, self._memory, self._released = None, None, True
        if owner is not None:
            owner.free(memory)

    def view(self, info: TensorInfo, offset: int, strides: Shape) -> Self:
        """Return a handle on some of these bytes. It follows this one to any new memory."""
        self._require_alive()
        view = copy.copy(self)
        view.info, view.strides, view.parent = info, strides, self
        view._memory, view._offset, view._owner = None, offset, None
        return view

    def map(self, blocking: bool = True) -> Array:
        """Return the tensor as an array on the host, valid until `unmap`.

        An array of a `coherent` factory, such as the host's, may be kept until `rebind`.
        If not `blocking`, its contents are ready only once the backend has synchronized.
        """
        raise TensorHandleError(f"{type(self).__name__} cannot be mapped")

    def unmap(self) -> None:
        """Hand the bytes back to the backend, with whatever was written to the array."""

    def copy_in_from(self, source: Array) -> None:
        """Fill the tensor from an array, and finish before returning. By default, maps.

        Any queue or backend may read the tensor next, and the array is the caller's again.
        """
        target = self.map()
        try:
            np.copyto(target, source, casting="equiv")
        finally:
            self.unmap()

    def copy_out_to(self, target: Array) -> None:
        """Fill a dense array from the tensor, and finish before returning. By default, maps."""
        source = self.map()
        try:
            np.copyto(target, source, casting="equiv")
        finally:
            self.unmap()

    def can_be_imported(self, memory: Any, source: MemorySource) -> bool:
        """Whether `import_memory` would succeed. By default, never."""
        return False

    def import_memory(self, memory: Any, source: MemorySource) -> None:
        """Use someone else's bytes, with no copy, until `unimport`. Undo any earlier import."""
        raise TensorHandleError(f"{type(self).__name__} cannot import {source.name} memory")

    def unimport(self) -> None:
        """Let go of imported bytes, leaving the handle with no memory."""
        if self.can_take_memory:
            self._memory, self._offset = None, 0

    def export_memory(self, source: MemorySource) -> Any:
        """Return these very bytes, in the form that another factory's handle imports."""
        raise TensorHandleError(f"{type(self).__name__} cannot export {source.name} memory")

    def _require_alive(self) -> None:
        if self._released:
            raise TensorHandleError(f"the handle of {self.info} was released")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info}>"
