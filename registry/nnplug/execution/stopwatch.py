"""Timing plans and transfers, for placement by measured time."""

import contextlib
import functools
import json
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from nnplug.errors import BackendError
from nnplug.execution.context import Call, ExecutionContext
from nnplug.execution.handles import release
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.execution.room import SessionsHoldMemoryError, is_out_of_memory
from nnplug.plan.blueprint import Blueprint
from nnplug.plan.steps import Execute, Wait
from nnplug.planning.assignment import Link
from nnplug.planning.settings import IStopwatch, NoRoomError, Settings
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories
from nnplug.services.cache import CompileCache
from nnplug.services.digest import digest
from nnplug_spec import Array, Node, TensorInfo

_SECONDS: Final = 0.2
_FEWEST_CALLS: Final = 3
FORMAT: Final = 3


class Stopwatch(IStopwatch):
    """Takes medians. The least time would flatter a plan whose backends compete for cores."""

    def __init__(self, cache: CompileCache) -> None:
        self._cache = cache
        self._known: dict[object, bytes] = {}

    def cached(self, key: object, backends: Sequence[Backend], measure: Callable[[], Any]) -> Any:
        def build() -> bytes:
            return json.dumps(measure()).encode()

        name = digest(FORMAT, platform.node(), key, [backend.identity for backend in backends])
        if all(backend.identity for backend in backends):
            return json.loads(self._cache.fetch("timings", name, build))
        if (local := (name, *backends)) not in self._known:
            self._known[local] = build()
        return json.loads(self._known[local])

    def time(
        self, plan: Blueprint, backends: Sequence[Backend], settings: Settings
    ) -> tuple[float, dict[Node, float]]:
        try:
            return self._time_plan(plan, backends, settings)
        except BackendError as error:
            if not is_out_of_memory(error):
                raise
            is_held = isinstance(error, SessionsHoldMemoryError)
            raise NoRoomError(str(error), is_held_by_sessions=is_held) from error

    def _time_plan(
        self, plan: Blueprint, backends: Sequence[Backend], settings: Settings
    ) -> tuple[float, dict[Node, float]]:
        inputs = [_sample(end.tensor.info) for end in plan.inputs]
        with contextlib.closing(PlanCache(1)) as plans:
            make = functools.partial(ContextPool, plan, backends, settings, plans.weights)
            with plans.get(None, make, bind=True).borrow() as context:
                context.run(inputs, {})
                later: list[Any] = [
                    None if e.is_resident else x for e, x in zip(plan.inputs, inputs, strict=True)
                ]
                run = functools.partial(context.run, later, {})
                total, steps = _median(run, _SECONDS), _clock_steps(context)
                _median(run, _SECONDS)
        return total, {node: statistics.median(times) for node, times in steps.items()}

    def link(self, backend: Backend, infos: Sequence[TensorInfo]) -> Link:
        try:
            return self._time_copies(backend, infos)
        except BackendError as error:
            if not is_out_of_memory(error):
                raise
            return Link()  # Other plans fill the device. Timing whole plans still counts copies.

    def _time_copies(self, backend: Backend, infos: Sequence[TensorInfo]) -> Link:
        registry = BackendFactories([backend])
        factory = registry.for_constants(backend)
        static = sorted(
            (info for info in infos if info.size and not info.is_dynamic), key=lambda i: i.nbytes
        )
        if not static or factory is None or factory.coherent or factory.allocator is None:
            return Link()
        seconds = []
        for info in (static[0], static[-1]):
            guard, array = registry.guard(factory.id, "timing a copy"), _sample(info)
            with guard, contextlib.ExitStack() as cleanup:
                handle = factory.create_tensor_handle(info)
                cleanup.callback(release, handle, guard)
                with registry.guard(factory.id, f"allocating {info.nbytes} bytes"):
                    handle.allocate()
                copies = (
                    functools.partial(copy, array)
                    for copy in (handle.copy_in_from, handle.copy_out_to)
                )
                seconds.append(sum(_median(copy, _SECONDS / 20) for copy in copies) / 2)
        growth = static[-1].nbytes - static[0].nbytes
        return Link(seconds[0], max(seconds[1] - seconds[0], 0) / growth if growth else 0)


def _clock_steps(context: ExecutionContext) -> dict[Node, list[float]]:
    """Have each later run wait for each workload, and add its time to the result."""
    times: dict[Node, list[float]] = {}
    bound = list(zip(context.steps, context.calls, strict=True))
    waits = {step.backend: call for step, call in bound if isinstance(step, Wait)}

    def clocked(step: Execute, execute: Call) -> None:
        start = time.perf_counter()
        execute()
        if step.backend in waits:
            waits[step.backend]()
        times.setdefault(step.node, []).append(time.perf_counter() - start)

    context.calls[:] = [
        functools.partial(clocked, s, call) if isinstance(s, Execute) else call for s, call in bound
    ]
    return times


def _median(call: Call, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < _FEWEST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _sample(info: TensorInfo) -> Array:
    """Floats from 0 to 1. Integers may be indices or lengths, for which 0 is always valid."""
    if not info.dtype.is_float:
        return np.zeros(info.shape, info.dtype.numpy)
    return np.asarray(np.random.default_rng(0).random(info.shape), info.dtype.numpy)
