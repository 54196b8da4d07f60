"""The driver: private memory, and a queue of jobs that run while the host goes on."""

import mmap
import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from attrs import frozen

from nnplug_spec import BackendUnavailableError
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


def is_installed(component: str) -> bool:
    """`SAMPLE_NPU_WITHOUT=simulator` stands for a build machine, and `=compiler` for a board."""
    return component not in os.environ.get("SAMPLE_NPU_WITHOUT", "").split(",")


class Device:
    """One NPU. Any thread may call it; jobs and transfers run in the order of their arrival.

    With no simulator it is only the sizes of an NPU's memories, which is enough to compile for.
    """

    def __init__(self, sram_bytes: int, private_bytes: int) -> None:
        self.sram_bytes = sram_bytes
        self.private_bytes = private_bytes
        self._simulator = (
            _Simulator(sram_bytes, private_bytes) if is_installed("simulator") else None
        )
        self._heap = Heap(private_bytes)
        # Reentrant, since the garbage collector may close a network in the middle of `allocate`.
        self._lock = threading.RLock()

    def require_attached(self) -> "_Simulator":
        """Return the hardware, or raise if there is none."""
        if self._simulator is None:
            raise BackendUnavailableError("no simulator is running")
        return self._simulator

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
        npu = self.require_attached()
        npu.queue.submit(np.copyto, npu.on_bus(target), source).result()

    def download(self, source: Span, target: Bytes) -> None:
        """Copy out of private memory, and wait."""
        npu = self.require_attached()
        npu.queue.submit(np.copyto, target, npu.on_bus(source)).result()

    def submit(self, program: Program, ports: Sequence[Span | Bytes]) -> Job:
        """Start a program whose inputs and outputs lie in private memory or in the host's."""
        npu = self.require_attached()
        return npu.queue.submit(npu.core.run, program, list(map(npu.on_bus, ports)))

    def close(self) -> None:
        """Take no more work. What is queued still runs."""
        if self._simulator:
            self._simulator.queue.shutdown(wait=False)


class _Simulator:
    def __init__(self, sram_bytes: int, private_bytes: int) -> None:
        self.core = Core(sram_bytes)
        self.queue = ThreadPoolExecutor(1, "SampleNpu")
        self._memory = np.zeros(private_bytes, np.uint8)

    def on_bus(self, port: Span | Bytes) -> Bytes:
        if isinstance(port, Span):
            return self._memory[port.address : port.address + port.size]
        return port
