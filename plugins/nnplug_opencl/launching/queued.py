"""Running kernels in the ordinary way: one command in the queue for each."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence

import pyopencl as cl

from nnplug_opencl.devices import require_unforked
from nnplug_opencl.launching.workloads import ClWorkload, ClWorkloadFactory, Launch
from nnplug_opencl.memory import ClMemory
from nnplug_opencl.programs import Programs
from nnplug_spec import WorkloadInfo

_pack_offset = struct.Struct("Q").pack


class QueuedWorkload(ClWorkload):
    """Enqueues a layer's kernels, and returns without waiting for them."""

    def __init__(
        self, factory: "QueuedWorkloadFactory", launches: Sequence[Launch], info: WorkloadInfo
    ) -> None:
        super().__init__(launches, info)
        self._factory = factory
        self._kernels: list[tuple[cl.Kernel, list[int]]] = []
        self._enqueues: list[Callable[[], cl.Event]] = []

    def attach(self, programs: Programs) -> None:
        """Take kernel objects from the built programs."""
        queue = self._factory.stream.queue
        for launch in self.launches:
            kernel = programs.kernel(launch.source.name)
            widths = [1 if isinstance(argument, ClMemory) else 2 for argument in launch.arguments]
            self._kernels.append((kernel, [0, *itertools.accumulate(widths)]))
            sizes = launch.global_size, launch.local_size
            self._enqueues.append(
                functools.partial(cl.enqueue_nd_range_kernel, queue, kernel, *sizes)
            )

    def execute(self) -> None:
        if self._factory.is_idle:
            self._factory.wake()
        for enqueue in self._enqueues:
            enqueue()

    def _set_argument(self, launch: int, index: int, memory: ClMemory, offset: int | None) -> None:
        kernel, slots = self._kernels[launch]
        kernel.set_arg(slots[index], memory.buffer)
        if offset is not None:
            kernel.set_arg(slots[index] + 1, _pack_offset(offset))


class _TimedWorkload(QueuedWorkload):
    def execute(self) -> None:
        self._factory.wake()
        self.events = [enqueue() for enqueue in self._enqueues]


class QueuedWorkloadFactory(ClWorkloadFactory[QueuedWorkload]):
    """Makes workloads that enqueue their own kernels."""

    is_idle = True

    def wake(self) -> None:
        """Make the check that only the first launch after a wait needs."""
        require_unforked()
        self.is_idle = False

    def synchronize(self) -> None:
        self.is_idle = True
        super().synchronize()

    def _workload(self, launches: Sequence[Launch], info: WorkloadInfo) -> QueuedWorkload:
        return (_TimedWorkload if self.is_profiled else QueuedWorkload)(self, launches, info)

    def _build(self, workloads: Sequence[QueuedWorkload]) -> None:
        self._programs.build(launch.source for each in workloads for launch in each.launches)
        for workload in workloads:
            workload.attach(self._programs)
