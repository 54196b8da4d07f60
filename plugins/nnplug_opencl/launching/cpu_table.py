"""Running many layers in one launch, where the device is the host's own processor.

Between two launches PoCL's threads go to sleep, and waking them takes longer than a small layer.
So here each kernel is a function, and consecutive workloads are rows of a table that
`codegen/run_steps.cl` walks. The calling thread starts on it at once, and PoCL's join as they wake.
Those then stay for a run that follows closely, as `codegen/crew.cl` explains.

A workload's `execute` only joins that launch, which starts at the next wait. The launch reaches
memory by address, so the factories are `coherent` and plans need no map or unmap steps.
"""

import itertools
import math
import struct
import time
import weakref
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyopencl as cl

from nnplug_opencl.codegen.program import STEP_HEADER
from nnplug_opencl.devices import is_forked
from nnplug_opencl.launching.calling_thread import NativeWorker
from nnplug_opencl.launching.workloads import ClWorkload, ClWorkloadFactory, Launch
from nnplug_opencl.memory import ClMemory, Stream
from nnplug_opencl.programs import Programs
from nnplug_spec import Array, HostAllocator, WorkloadInfo

_pack_range = struct.Struct("8Q").pack

_FINISHED, _ENTRY, _DOOR, _IS_DISMISSED, _CLAIMS = 0, 1, 8, 9, 16
"""The words of `Progress`."""


class _Batch:
    """The table of some launches, and the range of it that has been asked for but not run."""

    _latest: ClassVar[memoryview] = np.zeros(_CLAIMS, np.uint64).data
    """The `Progress` of the batch that ran last, whose crew may be holding the driver's threads."""

    def __init__(
        self, stream: Stream, launches: Sequence[Launch], programs: Programs, cores: int
    ) -> None:
        sources = list({launch.source.name: launch.source for launch in launches}.values())
        numbers = {source.name: number for number, source in enumerate(sources)}
        words: list[int] = []
        self.rows = [0]
        for launch in launches:
            sizes = (*launch.global_size, 1, 1)[:3]
            length = STEP_HEADER + len(launch.arguments)
            words += [length, numbers[launch.source.name], *sizes, *[0] * len(launch.arguments)]
            self.rows.append(len(words))
        most_items = max(math.prod(launch.global_size) for launch in launches)

        self.stream = stream
        self.start = self.end = 0
        table = np.array(words, np.uint64)
        progress = HostAllocator().allocate(8 * (_CLAIMS + most_items), 64).view(np.uint64)
        progress.fill(0)
        progress[_DOOR] = 1  # Closed, so that the first run launches a crew.
        self._table, self._progress = table.data, progress.data
        self._addresses = table.ctypes.data, progress.ctypes.data
        self._memories: dict[int, ClMemory] = {}
        self._serials = itertools.count(1)
        self._crew = 0
        self._helpers = min(cores, most_items) - 1
        self._kernel = programs.batch_kernel(sources)
        # No run waits for a helper that is late, so they have a queue of their own.
        self._queue = cl.CommandQueue(stream.context)
        weakref.finalize(self, _outlast, self._queue, table, progress)

        self._launch(self._range(0, 0, 0, 0), 1)  # For serial 0 the kernel only gives its entry.
        self._queue.finish()
        self._work = NativeWorker(self._progress[_ENTRY])

    def point(self, word: int, memory: ClMemory, offset: int) -> None:
        """Write an address into the table, and keep what it points to alive."""
        self._memories[word] = memory
        self._table[word] = memory.address(self.stream.queue) + offset

    def run(self) -> None:
        """Run the range to its end."""
        rows, serial = (self.start, self.end), next(self._serials)
        self.start = self.end = 0
        self.stream.queue.finish()
        if self._helpers and _Batch._latest is not self._progress:
            _Batch._latest[_IS_DISMISSED], self._progress[_IS_DISMISSED] = 1, 0
            _Batch._latest = self._progress
        if not self._work(self._range(serial, self._crew, *rows)):
            self._launch(steps := self._range(serial, serial, *rows), self._helpers)
            self._crew = serial
            self._work(steps)

    def _range(self, serial: int, crew: int, start: int, end: int) -> bytes:
        run = serial, crew, start, end, self._progress[_FINISHED]
        return _pack_range(*self._addresses, self._helpers + 1, *run)

    def _launch(self, steps: bytes, helpers: int) -> None:
        self._kernel.set_arg(0, steps)
        cl.enqueue_nd_range_kernel(self._queue, self._kernel, (helpers,), (1,))
        self._queue.flush()


def _outlast(queue: cl.CommandQueue, table: Array, progress: Array) -> None:
    """Hold the arrays that late helpers read until the last of them has gone."""
    progress[_IS_DISMISSED] = 1  # At exit, a daemon thread's runs could keep them for good.
    if not is_forked():
        queue.finish()


class BatchedWorkload(ClWorkload):
    """Adds a layer to the work that the next wait will run."""

    _batch: _Batch
    _rows: Sequence[int]
    _start = _end = 0

    def attach(self, batch: _Batch, first: int) -> None:
        """Take the batch's rows from number `first` on."""
        self._batch = batch
        self._rows = batch.rows[first : first + len(self.launches) + 1]
        self._start, self._end = self._rows[0], self._rows[-1]

    def execute(self) -> None:
        batch = self._batch
        if not 0 < batch.end == self._start:
            batch.stream.flush()
            batch.start, batch.stream.pending = self._start, batch.run
        batch.end = self._end

    def rebind(self, info: WorkloadInfo) -> None:
        if self._batch.end:
            self._batch.stream.flush()
        super().rebind(info)

    def _set_argument(self, launch: int, index: int, memory: ClMemory, offset: int | None) -> None:
        self._batch.point(self._rows[launch] + STEP_HEADER + index, memory, offset or 0)


class _TimedWorkload(BatchedWorkload):
    _seconds: float | None = None

    def execute(self) -> None:
        super().execute()
        start = time.perf_counter()
        self._batch.stream.flush()
        self._seconds = time.perf_counter() - start

    def device_seconds(self) -> float | None:
        return self._seconds


class BatchedWorkloadFactory(ClWorkloadFactory[BatchedWorkload]):
    """Makes workloads that share launches."""

    def _workload(self, launches: Sequence[Launch], info: WorkloadInfo) -> BatchedWorkload:
        return (_TimedWorkload if self.is_profiled else BatchedWorkload)(launches, info)

    def _build(self, workloads: Sequence[BatchedWorkload]) -> None:
        launches = [launch for workload in workloads for launch in workload.launches]
        batch = _Batch(self.stream, launches, self._programs, self._target.compute_units)
        first = 0
        for workload in workloads:
            workload.attach(batch, first)
            first += len(workload.launches)
