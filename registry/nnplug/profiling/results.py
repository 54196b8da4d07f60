"""What profiled runs measured. Each time is a median over the runs, in milliseconds."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from attrs import field, frozen

from nnplug.output.documents import plain
from nnplug.plan.steps import Copy, Execute, Wait
from nnplug.planning.placement import members
from nnplug.profiling.samples import Run, TimedStep
from nnplug.profiling.trace import chrome_trace


@frozen(kw_only=True)
class WorkloadTime:
    """One layer, fusion or compiled subgraph."""

    layers: tuple[str, ...]
    """The names of the layers that it runs."""
    types: tuple[str, ...]
    """The type of each."""
    backend: str
    host_ms: float
    """The time inside `execute`, and in waiting for it if the backend reports no device time."""
    device_ms: float | None
    """The device's own time, if the backend says."""


@frozen(kw_only=True)
class CopyTime:
    """One copy of a tensor between backends."""

    tensor: str
    source_factory: str
    target_factory: str
    bytes: int
    host_ms: float


@frozen(kw_only=True)
class BackendTime:
    """One backend's part in a run. Copies count for no backend."""

    id: str
    layers: int
    """How many its workloads run."""
    host_ms: float
    """The host's time in the backend's workloads, in waiting for them, and in mapping."""
    device_ms: float | None
    counters: Mapping[str, float]
    """How much each of the backend's counters grows in a run, on average."""


@frozen(kw_only=True)
class Profile:
    """Where the time of a run goes. `profile` makes one."""

    runs: int
    """How many were profiled."""
    median_ms: float
    """The typical run with profiling on. Quote `time_runs` instead: it has no overhead."""
    backends: tuple[BackendTime, ...]
    """In order of first use."""
    workloads: tuple[WorkloadTime, ...]
    """In running order."""
    copies: tuple[CopyTime, ...]
    """In running order."""
    _trace: str = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The figures as `nnplug bench --json` gives them under `profile`."""
        return dict(plain(attrs.asdict(self, filter=attrs.filters.exclude("_trace"))))

    def to_trace(self) -> dict[str, Any]:
        """Every run as a JSON document in the Trace Event format, which Perfetto opens."""
        return dict(json.loads(self._trace))


def summarize(steps: Sequence[TimedStep], runs: Sequence[Run]) -> Profile:
    """Turn samples into medians. The result holds no part of the plan."""
    workloads, copies = [], []
    host_ms: dict[str, float] = {}
    for timed in steps:
        if isinstance(step := timed.step, Copy):
            copies.append(_copy(step, timed))
            continue
        backend = step.backend if isinstance(step, Execute | Wait) else step.slot.backend
        host_ms[backend] = host_ms.get(backend, 0) + timed.host_ms
        if isinstance(step, Execute):
            workloads.append(_workload(step, timed))
    return Profile(
        runs=len(runs),
        median_ms=statistics.median(run.ms for run in runs),
        backends=tuple(_backend(id, ms, workloads, runs) for id, ms in host_ms.items()),
        workloads=tuple(workloads),
        copies=tuple(copies),
        trace=json.dumps(chrome_trace(steps, runs)),
    )


def _workload(step: Execute, timed: TimedStep) -> WorkloadTime:
    return WorkloadTime(
        layers=tuple(layer.name for layer in members(step.node)),
        types=tuple(layer.type for layer in members(step.node)),
        backend=step.backend,
        host_ms=timed.host_ms,
        device_ms=timed.device_ms,
    )


def _copy(step: Copy, timed: TimedStep) -> CopyTime:
    return CopyTime(
        tensor=step.source.tensor.name,
        source_factory=step.source.factory,
        target_factory=step.target.factory,
        bytes=step.source.tensor.info.nbytes,
        host_ms=timed.host_ms,
    )


def _backend(
    id: str, host_ms: float, workloads: Sequence[WorkloadTime], runs: Sequence[Run]
) -> BackendTime:
    own = [workload for workload in workloads if workload.backend == id]
    on_device = [workload.device_ms for workload in own if workload.device_ms is not None]
    growths = [run.counters.get(id, {}) for run in runs]
    names = dict.fromkeys(name for growth in growths for name in growth)
    return BackendTime(
        id=id,
        layers=sum(len(workload.layers) for workload in own),
        host_ms=host_ms,
        device_ms=sum(on_device) if on_device else None,
        counters={name: statistics.fmean(g.get(name, 0) for g in growths) for name in names},
    )
