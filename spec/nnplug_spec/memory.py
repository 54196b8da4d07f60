"""Where a backend can put its own hand to memory."""

import abc
import enum
from collections.abc import Sequence
from typing import Any

from attrs import frozen


class MemorySource(enum.Flag):
    """The kinds of memory that a factory's handles can import or export."""

    UNDEFINED = 0
    MALLOC = 1
    """Host memory, passed as a dense numpy array."""
    DMA_BUF = 2
    """A buffer known by a file descriptor. A caller's is passed as a `DmaBuf`."""
    DMA_BUF_PROTECTED = 4
    GRALLOC = 8
    DEVICE = 16
    """A caller's array of some device API, such as pyopencl's. A handle imports only its own kind.

    Tensors do not pass between backends in this form: those on one device share a factory.
    """


@frozen(eq=False)
class DmaBuf:
    """A dense tensor that lies `offset` bytes into the buffer behind a file descriptor.

    The descriptor that a handle imports is the host's, and stays open while the handle keeps this.
    """

    fd: int
    offset: int = 0


class ICustomAllocator(abc.ABC):
    """Gives out blocks of one memory. The host never looks inside a block."""

    @abc.abstractmethod
    def allocate(self, size: int, alignment: int) -> Any:
        """Return a block of `size` bytes, which is never 0."""

    def free(self, memory: Any) -> None:  # noqa: B027
        """Take a block back. By default, it is left to the garbage collector."""


class IMemoryManager(abc.ABC):
    """Holds whatever a backend needs for as long as one execution context lives.

    Constants are shared between contexts, so their memory cannot come from here.
    """

    @abc.abstractmethod
    def acquire(self) -> None:
        """Called once, before the context's handles get their memory."""

    @abc.abstractmethod
    def release(self) -> None:
        """Called once for each `acquire` that returned, after the handles are released."""


class IDeviceResource(abc.ABC):
    """A payload, or a result of `WorkloadInfo.shared` or `packed`, that must be freed."""

    @abc.abstractmethod
    def release(self) -> None:
        """Called once, when no plan uses it: after its workloads go, before the backend closes."""


@frozen
class MemBlock:
    """`size` bytes, needed from step `start` to step `end`, both included."""

    size: int
    start: int
    end: int


class IMemoryOptimizerStrategy(abc.ABC):
    """Packs blocks into one arena. The host validates the answer."""

    @abc.abstractmethod
    def optimize(self, blocks: Sequence[MemBlock], alignment: int) -> Sequence[int]:
        """Return each block's offset: a multiple of `alignment`, clear of all live with it."""
