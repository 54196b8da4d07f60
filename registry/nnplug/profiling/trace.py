"""A profile in Chrome's trace event format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from nnplug.plan.steps import Copy, Execute, Map, Step, Unmap, Wait
from nnplug.planning.placement import members
from nnplug.profiling.samples import Run, TimedStep
from nnplug_spec import PreCompiled

Event = dict[str, Any]

_PROCESS = 1
_HOST_TRACK = 1


def chrome_trace(steps: Sequence[TimedStep], runs: Sequence[Run]) -> dict[str, Any]:
    """Return a JSON document with a track for the host, each timed device and each counter."""
    events = [
        {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": "nnplug"}},
        *_host_track(steps, runs),
        *_counter_tracks(runs),
    ]
    devices: dict[str, list[TimedStep]] = {}
    for timed in steps:
        if isinstance(timed.step, Execute) and timed.device_ms is not None:
            devices.setdefault(timed.step.backend, []).append(timed)
    for track, (backend_id, workloads) in enumerate(devices.items(), _HOST_TRACK + 1):
        events += _device_track(workloads, backend_id, track)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _host_track(steps: Sequence[TimedStep], runs: Sequence[Run]) -> Iterator[Event]:
    yield _track_name(_HOST_TRACK, "host")
    labels = [_label(timed.step) for timed in steps]
    for index, run in enumerate(runs):
        yield _slice(_HOST_TRACK, run.start_ms, run.ms) | {"name": f"run {index + 1}", "cat": "run"}
        for timed, label in zip(steps, labels, strict=True):
            sample = timed.samples[index]
            yield _slice(_HOST_TRACK, sample.start_ms, sample.host_ms) | label


def _device_track(steps: Sequence[TimedStep], backend_id: str, track: int) -> Iterator[Event]:
    """Backends report durations only, so each starts once it is queued and the device is free."""
    yield _track_name(track, f"{backend_id} device (starts are estimated)")
    labels = [_label(timed.step) for timed in steps]
    free_at = 0.0
    for run in zip(*(timed.samples for timed in steps), strict=True):
        for sample, label in zip(run, labels, strict=True):
            if sample.device_ms is not None:
                start = max(sample.start_ms, free_at)
                free_at = start + sample.device_ms
                yield _slice(track, start, sample.device_ms) | label


def _counter_tracks(runs: Sequence[Run]) -> Iterator[Event]:
    samples = [(run.start_ms, run.counters) for run in runs]
    # A viewer draws each value up to the next, so the last run's needs one after it.
    last = runs[-1]
    zeros = {id: dict.fromkeys(counters, 0.0) for id, counters in last.counters.items()}
    for ms, backends in [*samples, (last.start_ms + last.ms, zeros)]:
        at = {"ph": "C", "pid": _PROCESS, "ts": _microseconds(ms)}
        for backend_id, counters in backends.items():
            for name, growth in counters.items():
                yield at | {"name": f"{backend_id} {name}", "args": {"per run": growth}}


def _track_name(track: int, name: str) -> Event:
    return {"ph": "M", "pid": _PROCESS, "tid": track, "name": "thread_name", "args": {"name": name}}


def _slice(track: int, start_ms: float, ms: float) -> Event:
    # Rounding both ends, not the length, keeps neighbours from overlapping, which viewers reject.
    start, end = _microseconds(start_ms), _microseconds(start_ms + ms)
    return {"ph": "X", "pid": _PROCESS, "tid": track, "ts": start, "dur": end - start}


def _microseconds(ms: float) -> float:
    """Round to an eighth, which is exact both as a float and in nanoseconds.

    Chromium's DevTools adds `ts` and `dur` as floats, and drops a slice that starts before that
    sum by even the last bit. Perfetto multiplies each by 1,000, and may truncate.
    """
    return round(8e3 * ms) / 8


def _label(step: Step) -> Event:
    facts: dict[str, object]
    match step:
        case Execute(node, backend):
            layers = list(members(node))
            facts = {"backend": backend, "types": " + ".join(layer.type for layer in layers)}
            name = layers[0].name
            if isinstance(node.layer, PreCompiled) and len(layers) > 1:
                name = f"{len(layers)} layers from {name}"
            return {"name": name, "cat": "execute", "args": facts}
        case Copy(source, target):
            verb, name = "copy", source.tensor.name
            facts = {"from": source.factory, "to": target.factory}
            facts["bytes"] = source.tensor.info.nbytes
        case Wait(backend):
            verb, name, facts = "wait", backend, {"backend": backend}
        case Map(slot) | Unmap(slot):
            verb = "map" if isinstance(step, Map) else "unmap"
            name, facts = slot.tensor.name, {"backend": slot.backend}
    return {"name": f"{verb} {name}", "cat": verb, "args": facts}
