"""Blocks of OpenCL memory, and the queue whose commands use them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from nnplug_opencl.devices import is_forked, kind_of, require_unforked
from nnplug_opencl.target import Target
from nnplug_opencl.transfers import Transfers
from nnplug_spec import Array, Error, HostAllocator, ICustomAllocator, TensorHandleError

_PAGE = 4096
"""Some drivers work on host memory without a copy only if it starts on a page."""


class Stream:
    """The in-order queue of one execution context, opened when first used."""

    def __init__(self, context: cl.Context) -> None:
        self.context = context
        self.transfers = Transfers()
        self.pending: Callable[[], object] | None = None
        """Launches the workloads that have been gathered to share one launch."""

    @functools.cached_property
    def queue(self) -> cl.CommandQueue:
        """The queue, which `enable_profiling` replaces."""
        return cl.CommandQueue(self.context)

    def enable_profiling(self) -> None:
        """Have the device time each command from now on."""
        self.queue.finish()
        timed = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self.context, properties=timed)

    def flush(self) -> None:
        """Launch the pending workloads."""
        require_unforked()
        if (run := self.pending) is not None:
            self.pending = None
            run()

    def finish(self) -> None:
        """Wait for all the work given so far."""
        if is_forked():
            return  # No work can have been given since the fork. The child is only closing.
        try:
            self.flush()
            self.queue.finish()
        except cl.Error as error:
            raise Error(f"the OpenCL device failed while it ran the network: {error}") from error


class ClMemory:
    """A device's buffer, or a dense host array that the device works on where it lies.

    OpenCL leaves buffers on overlapping host memory undefined. So only an array that `ClAllocator`
    made may become a buffer. Others' arrays are for batches, which reach them by address.
    """

    def __init__(self, context: cl.Context, block: cl.Buffer | Array) -> None:
        self._context = context
        self.host: Array | None = None
        self._address = 0
        if isinstance(block, np.ndarray):
            self.host = block
        else:
            self.buffer = block

    @functools.cached_property
    def buffer(self) -> cl.Buffer:
        """What commands and kernel arguments refer to."""
        require_unforked()
        assert self.host is not None
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self._context, flags, hostbuf=self.host)

    def address(self, queue: cl.CommandQueue) -> int:
        """Return where the bytes lie, on a device that is the host's own processor."""
        if not self._address:
            span = self.host
            if span is None:
                span, mapping = self.map(queue, 0, 1)
                mapping.release(queue)
            self._address = span.ctypes.data
        return self._address

    def map(
        self, queue: cl.CommandQueue, offset: int, size: int, blocking: bool = True
    ) -> tuple[Array, cl.MemoryMap]:
        """Return some of the bytes on the host, and the mapping to release after their use."""
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        enqueue: Any = cl.enqueue_map_buffer  # pyopencl's stub has the wrong result type.
        span, _ = enqueue(queue, self.buffer, flags, offset, size, np.uint8, is_blocking=blocking)
        return span, span.base


class SplitArena:
    """An arena that is larger than any buffer, and so is cut into several.

    Cuts come at multiples of the largest buffer's size. A tensor that lies across one goes to an
    extra buffer. All those across one cut overlap, so they are never live together and can share.
    """

    def __init__(self, size: int, largest: int, allocate: Callable[[int], ClMemory]) -> None:
        self._size = size
        self._stride = largest - largest % _PAGE
        self._allocate = allocate
        self._pieces: dict[int, ClMemory] = {}
        self._extras: dict[int, tuple[int, ClMemory]] = {}

    def locate(self, offset: int, size: int) -> tuple[ClMemory, int]:
        """Return the buffer for these bytes of the arena, and their offset in it."""
        number, start = divmod(offset, self._stride)
        if start + size <= self._stride:
            if number not in self._pieces:
                rest = self._size - number * self._stride
                self._pieces[number] = self._allocate(min(self._stride, rest))
            return self._pieces[number], start
        if number not in self._extras or self._extras[number][0] < size:
            self._extras[number] = size, self._allocate(size)
        return self._extras[number][1], 0


class ClAllocator(ICustomAllocator):
    """Gives `ClMemory`. On a CPU that shares the host's memory, it is a host array."""

    def __init__(self, context: cl.Context, target: Target, shares_host_memory: bool) -> None:
        self._context = context
        self._target = target
        self.gives_host_arrays = shares_host_memory and kind_of(context.devices[0]) == "cpu"
        # An integrated GPU may copy memory that the host allocated, but maps its driver's own.
        self._placement = cl.mem_flags.ALLOC_HOST_PTR if shares_host_memory else 0

    def allocate(self, size: int, alignment: int) -> ClMemory | SplitArena:
        allocate = functools.partial(self._block, alignment=alignment)
        largest = self._target.max_buffer_bytes
        if largest is None or size <= largest:
            return allocate(size)
        return SplitArena(size, largest, allocate)

    def store(self, data: Array) -> ClMemory:
        """Return a block that holds the array in row-major order, for kernels to read."""
        self.require_fit(data.nbytes)
        if not self.gives_host_arrays:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            return self._buffer(flags, data.nbytes, np.ascontiguousarray(data))
        block = HostAllocator().allocate(data.nbytes, 128)
        np.copyto(block.view(data.dtype).reshape(data.shape), data)
        return ClMemory(self._context, block)

    def require_fit(self, size: int) -> None:
        """Raise unless one buffer can hold this many bytes."""
        if not self._target.fits_buffer(size):
            limit = self._target.max_buffer_bytes
            raise self._failure(size, f"its largest buffer holds {limit:,}")

    def _block(self, size: int, alignment: int) -> ClMemory:
        self.require_fit(size)
        if not self.gives_host_arrays:
            return self._buffer(cl.mem_flags.READ_WRITE, size)
        alignment = _PAGE if size >= _PAGE else alignment
        return ClMemory(self._context, HostAllocator().allocate(size, alignment))

    def _buffer(self, flags: int, size: int, data: Array | None = None) -> ClMemory:
        try:
            buffer = cl.Buffer(self._context, flags | self._placement, size, data)
        except cl.Error as error:
            raise self._failure(size, str(error)) from error
        return ClMemory(self._context, buffer)

    def _failure(self, size: int, reason: str) -> TensorHandleError:
        return TensorHandleError(
            f"{self._context.devices[0].name.strip()} cannot allocate {size:,} bytes: {reason}. "
            "Use a smaller batch, or another backend."
        )
