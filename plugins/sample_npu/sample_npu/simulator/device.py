"""The driver: private memory, and a queue of jobs that run while the host goes on."""

import mmap
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from attrs import frozen

from sample_npu.simulator.commands import Program
from sample_npu.simulator.core import Bytes, Core
from sample_npu.simulator.heap import Heap

Job: TypeAlias = Future[Counter[str]]
"""A submitted program. Its result is its counters."""


@frozen
class Span:
    """Some bytes of private memory. The host can name them but not address them."""

    address: int
    size: int


def attach(descriptor: int, offset: int, size: int) -> Bytes:
    """Let the DMA reach a buffer by its file descriptor, for as long as the result is kept."""
    try:
        memory = mmap.mmap(descriptor, offset + size)
    except PermissionError:
        memory = mmap.mmap(descriptor, offset + size, access=mmap.ACCESS_READ)
    return np.frombuffer(memory, np.uint8, size, offset)


class Device:
    """One NPU. Any thread may call it; jobs and transfers run in the order of their arrival."""

    def __init__(self, sram_bytes: int, private_bytes: int) -> None:
        self.sram_bytes = sram_bytes
        self.private_bytes = private_bytes
        self._core = Core(sram_bytes)
        self._memory = np.zeros(private_bytes, np.uint8)
        self._heap = Heap(private_bytes)
        # Reentrant, since the garbage collector may close a network in the middle of `allocate`.
        self._lock = threading.RLock()
        self._queue = ThreadPoolExecutor(1, "SampleNpu")

    def allocate(self, size: int, alignment: int) -> Span:
        """Reserve private memory, or raise `MemoryError`."""
        with self._lock:
            return Span(self._heap.allocate(size, alignment), size)

    def free(self, span: Span) -> None:
        """Take back what `allocate` gave."""
        with self._lock:
            self._heap.free(span.address)

    def upload(self, source: Bytes, target: Span) -> None:
        """Copy into private memory, and wait."""
        self._queue.submit(np.copyto, self._on_bus(target), source).result()

    def download(self, source: Span, target: Bytes) -> None:
        """Copy out of private memory, and wait."""
        self._queue.submit(np.copyto, target, self._on_bus(source)).result()

    def submit(self, program: Program, ports: Sequence[Span | Bytes]) -> Job:
        """Start a program whose inputs and outputs lie in private memory or in the host's."""
        return self._queue.submit(self._core.run, program, list(map(self._on_bus, ports)))

    def close(self) -> None:
        """Take no more work. What is queued still runs."""
        self._queue.shutdown(wait=False)

    def _on_bus(self, port: Span | Bytes) -> Bytes:
        if isinstance(port, Span):
            return self._memory[port.address : port.address + port.size]
        return port
