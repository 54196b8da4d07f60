"""Running brief layers many to a launch, on NVIDIA's devices.

Their driver takes longer over a launch than the device takes over a small layer, and offers no
command buffers. So consecutive brief workloads become a range of one `Chain`. Long ones keep their
own launches, in which they may fill the device with as many work groups as it has room for.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from nnplug_opencl.gpu.tiling import CHAIN_LOCAL_BYTES
from nnplug_opencl.launching.chain import OWN_PARAMETERS, Chain, owners
from nnplug_opencl.launching.queued import QueuedWorkload, QueuedWorkloadFactory
from nnplug_opencl.launching.workloads import Launch, Place
from nnplug_opencl.memory import ClMemory
from nnplug_spec import WorkloadInfo

_FEWEST_WORKLOADS = 3
"""Starting a chain costs about as much as two launches."""
_KERNELS_WORTH_A_PROGRAM = 10
"""The assembler's time grows faster than a chain's kernels, and it takes chains side by side."""
_MOST_CUTS_IN_RUNS = 2
"""Each cut within a run of brief workloads costs a launch in every run."""
_MOST_GROUPS_PER_UNIT = 16
_MOST_LAUNCHES = 16
_MOST_ARGUMENTS = 32
_MOST_PARAMETER_BYTES = 4096


class _Workload(QueuedWorkload):
    _chain: Chain | None = None
    _start = _end = 0

    def join(self, chain: Chain, start: int) -> None:
        """Take the chain's steps from number `start` on, instead of kernels of its own."""
        self._chain, self._start, self._end = chain, start, start + len(self.launches)
        for launch, index, place in self._arguments():
            if isinstance(place, Place) and not (place.tensor and place.tensor.is_constant):
                handle = self._info.handle(place.tensor) if place.tensor else self._info.scratch
                assert handle is not None
                last = sum(map(operator.mul, handle.shape, handle.strides)) - sum(handle.strides)
                size = last + handle.info.dtype.numpy.itemsize - place.start
                writes = place.tensor not in self._info.node.inputs
                chain.declare(start + launch, index, size, writes=writes)

    def execute(self) -> None:
        chain = self._chain
        if chain is None:
            if self._factory.stream.pending:
                self._factory.stream.flush()
            super().execute()
            return
        if not chain.end or chain.end != self._start or self._start <= chain.head < self._end:
            chain.stream.flush()
            chain.start, chain.stream.pending = self._start, chain.enqueue
        chain.end = self._end

    def rebind(self, info: WorkloadInfo) -> None:
        self._factory.stream.flush()
        super().rebind(info)

    def _set_argument(self, launch: int, index: int, memory: ClMemory, offset: int | None) -> None:
        if self._chain is None:
            super()._set_argument(launch, index, memory, offset)
        else:
            self._chain.point(self._start + launch, index, memory, offset or 0)


class ChainedWorkloadFactory(QueuedWorkloadFactory):
    """Makes workloads that share launches where they are brief, unless they are to be timed."""

    def _workload(self, launches: Sequence[Launch], info: WorkloadInfo) -> QueuedWorkload:
        if self.is_profiled:
            return super()._workload(launches, info)
        return _Workload(self, launches, info)

    def _build(self, workloads: Sequence[QueuedWorkload]) -> None:
        self.stream.transfers.awaits_uploads = False  # Constants come by another stream.
        runs: list[list[_Workload]] = []
        alone: list[QueuedWorkload] = []
        for is_brief, neighbours in itertools.groupby(workloads, self._is_brief):
            run = list(neighbours)
            if is_brief and len(run) >= _FEWEST_WORKLOADS:
                runs.append([workload for workload in run if isinstance(workload, _Workload)])
            else:
                alone += run
        shares = list(self._shares(runs))
        with ThreadPoolExecutor(thread_name_prefix="nnplug-build") as threads:
            # The context tells the host which network's bundle is asked for each program.
            joins = [
                threads.submit(copy_context().run, self._join, share, share is shares[0])
                for share in shares
            ]
            super()._build(alone)
        for join in joins:
            join.result()

    def _join(self, workloads: Sequence[_Workload], is_first: bool) -> None:
        launches = [launch for workload in workloads for launch in workload.launches]
        chain, start = Chain(self.stream, launches, self._programs, self._target, is_first), 0
        for workload in workloads:
            workload.join(chain, start)
            start += len(workload.launches)

    def _is_brief(self, workload: QueuedWorkload) -> bool:
        launches, target = workload.launches, self._target
        most_groups = _MOST_GROUPS_PER_UNIT * target.compute_units
        return (
            isinstance(workload, _Workload)
            and 0 < len(launches) <= _MOST_LAUNCHES
            and all(
                launch.source.step is not None
                and launch.global_size[0] <= most_groups * launch.local_size[0]
                and len(launch.arguments) <= _MOST_ARGUMENTS
                and launch.source.local_bytes + CHAIN_LOCAL_BYTES <= target.local_memory_bytes
                for launch in launches
            )
        )

    def _shares(self, runs: Sequence[Sequence[_Workload]]) -> Iterator[list[_Workload]]:
        """Share the workloads out among chains, each of which takes so many buffers and kernels."""
        device = self.stream.context.devices[0]
        most_buffers = min(device.max_parameter_size, _MOST_PARAMETER_BYTES) // 8 - OWN_PARAMETERS
        workloads, starts = [each for run in runs for each in run], {run[0] for run in runs}
        count = len({launch.source.name for each in workloads for launch in each.launches})
        programs = min(max(count // _KERNELS_WORTH_A_PROGRAM, 1), _MOST_CUTS_IN_RUNS + 1)
        share: list[_Workload] = []
        known: set[Hashable] = set()
        seen: set[str] = set()
        earlier = 0
        for workload in workloads:
            own = set().union(*map(owners, workload.launches))
            names = {launch.source.name for launch in workload.launches}
            # A cut between two runs costs no launch.
            enough = _KERNELS_WORTH_A_PROGRAM / 2 if workload in starts else count / programs
            has_enough = not names <= seen and len(seen) - earlier >= enough
            if share and (has_enough or len(known | own) > most_buffers):
                yield share
                share, known, earlier = [], set(), len(seen)
            share.append(workload)
            known |= own
            seen |= names
        if share:
            yield share
