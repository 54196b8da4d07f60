"""Running a network with a clock around each step.

The clocks go into a temporary execution context, so ordinary runs pay nothing for them.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nnplug.execution.buffers import Buffer
from nnplug.execution.context import Call, ExecutionContext
from nnplug.network import Network
from nnplug.plan.steps import Execute, Step, Wait
from nnplug.plugins.guard import Guard
from nnplug.profiling.contexts import borrow_context
from nnplug.profiling.results import Profile, summarize
from nnplug.profiling.samples import Run, Sample, TimedStep
from nnplug_spec import Error

Counters = dict[str, dict[str, float]]


def profile(
    network: Network, inputs: Mapping[str, Any], *, runs: int = 10, step: int | None = None
) -> Profile:
    """Time each step of some runs, after one to warm up. The model's state does not advance.

    `step` picks a step of a decoding, as for `time_runs`.
    """
    if runs < 1:
        raise Error("runs must be at least 1.")
    with borrow_context(network, inputs, step, profiled=True) as (context, buffers):
        context.run(buffers, {})
        recorder = _Recorder(context)
        timed = tuple(recorder.run(buffers) for _ in range(runs))
        return summarize(recorder.steps, timed)


class _Stopwatch:
    """Times some of a context's calls, and takes their place in its list."""

    def __init__(self, *calls: Call) -> None:
        self._calls = calls
        self.start = self.end = 0.0

    def __call__(self) -> None:
        self.start = time.perf_counter()
        for call in self._calls:
            call()
        self.end = time.perf_counter()


class _Recorder:
    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self.steps = [TimedStep(step, []) for step in context.steps]
        bound = list(zip(context.steps, context.calls, strict=True))
        waits = {step.backend: call for step, call in bound if isinstance(step, Wait)}
        self._watches = [
            # With no time from the device, only waiting shows how long a queued workload takes.
            _Stopwatch(call, waits[step.backend])
            if isinstance(step, Execute) and step.backend in waits and self._device_ms(step) is None
            else _Stopwatch(call)
            for step, call in bound
        ]
        context.calls[:] = self._watches
        self._origin = time.perf_counter()

    def run(self, buffers: Sequence[Buffer]) -> Run:
        before = self._counters()
        whole = _Stopwatch(lambda: self._context.run(buffers, {}))
        whole()
        for timed, watch in zip(self.steps, self._watches, strict=True):
            timed.samples.append(Sample(*self._span(watch), self._device_ms(timed.step)))
        growth = {
            id: {name: total - before[id].get(name, 0) for name, total in totals.items()}
            for id, totals in self._counters().items()
        }
        return Run(*self._span(whole), growth)

    def _span(self, watch: _Stopwatch) -> tuple[float, float]:
        return 1e3 * (watch.start - self._origin), 1e3 * (watch.end - watch.start)

    def _device_ms(self, step: Step) -> float | None:
        context = self._context
        if not isinstance(step, Execute) or step.backend not in context.profilers:
            return None
        with Guard(step.backend, None, "device_seconds", step.node):
            seconds = context.profilers[step.backend].device_seconds(context.workloads[step.node])
            if seconds is not None and _finite(seconds) < 0:
                raise Error(f"it gave {seconds}, a negative time")
            return None if seconds is None else 1e3 * float(seconds)

    def _counters(self) -> Counters:
        counters = {}
        for id, profiler in self._context.profilers.items():
            with Guard(id, None, "counters"):
                counters[id] = {str(name): _finite(n) for name, n in profiler.counters().items()}
        return counters


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise Error(f"it gave {number}, not a finite number")
    return float(number)
