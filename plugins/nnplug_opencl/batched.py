"""Running many layers in one launch, where the device is the host's own processor.

Between two launches PoCL's threads go to sleep, and waking them takes longer than a small layer.
So here each kernel is a function, and consecutive workloads are rows of a table that one kernel,
`codegen/run_steps.cl`, walks with a work group on each core.

A workload's `execute` only joins that launch, which starts at the next wait. The launch reaches
memory by address, so the factories are `coherent` and plans need no map or unmap steps.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from nnplug_opencl.codegen.program import STEP_HEADER
from nnplug_opencl.memory import ClMemory, Stream
from nnplug_opencl.programs import Programs
from nnplug_opencl.workloads import ClWorkload, ClWorkloadFactory, Launch
from nnplug_spec import WorkloadInfo

_pack_arguments = struct.Struct("4Q").pack

_COUNTERS = 16
"""The claims on work items start one cache line after the count of finished ones."""


class _Batch:
    """The table of some launches, and the range of it that has been asked for but not run."""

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
        self._table = np.array(words, np.uint64)
        self._memories: dict[int, tuple[ClMemory, int]] = {}
        self._progress = np.zeros(_COUNTERS + most_items, np.uint32)
        self._addresses = self._table.ctypes.data, self._progress.ctypes.data
        self._workers = (min(cores, most_items),)
        self._kernel = programs.batch_kernel(sources)
        self.run()  # PoCL opens the library at the first launch, so do that while loading.

    def point(self, word: int, memory: ClMemory, offset: int) -> None:
        """Write an address into the table, and keep what it points to alive."""
        known = self._memories.get(word)
        if known is None or known[0] is not memory:
            known = self._memories[word] = memory, memory.address(self.stream.queue)
        self._table[word] = known[1] + offset

    def run(self) -> cl.Event:
        """Run the range, and wait for it: the table and the counters are in use until then."""
        self._progress.fill(0)
        self._kernel.set_arg(0, _pack_arguments(*self._addresses, self.start, self.end))
        self.start = self.end = 0
        queue = self.stream.queue
        event = cl.enqueue_nd_range_kernel(queue, self._kernel, self._workers, (1,))
        queue.finish()
        return event


class BatchedWorkload(ClWorkload):
    """Adds a layer to the work that the next wait will run."""

    _batch: _Batch
    _rows: Sequence[int]

    def attach(self, batch: _Batch, first: int) -> None:
        """Take the batch's rows from number `first` on."""
        self._batch = batch
        self._rows = batch.rows[first : first + len(self.launches) + 1]

    def execute(self) -> None:
        batch, rows = self._batch, self._rows
        if not 0 < batch.end == rows[0]:
            batch.stream.flush()
            batch.start, batch.stream.pending = rows[0], batch.run
        batch.end = rows[-1]

    def rebind(self, info: WorkloadInfo) -> None:
        if self._batch.end:
            self._batch.stream.flush()
        super().rebind(info)

    def _set_argument(self, launch: int, index: int, memory: ClMemory, offset: int | None) -> None:
        self._batch.point(self._rows[launch] + STEP_HEADER + index, memory, offset or 0)


class _TimedWorkload(BatchedWorkload):
    def execute(self) -> None:
        super().execute()
        self._batch.stream.pending = None
        self.events = [self._batch.run()]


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
