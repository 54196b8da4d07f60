"""Measuring one row: load each engine, check the answers, then time them in turns."""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
from worker import Worker, WorkerError

from support.models import assert_agrees

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POCL_MAX_PTHREAD_COUNT",
    "POCL_CPU_MAX_CU_COUNT",
)
_CACHE_VARIABLES = ("NNPLUG_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")

_SETTLING_SECONDS = 0.1
"""Thread pools spin for a while after their last job, on the cores that the next engine needs."""


def compare(row, models, *, threads, rounds, seconds, cold):
    """Return the row's figures. Ours, the first peer and the oracle must work."""
    threads = row.threads or threads
    model, inputs = row.prepare(models)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        np.savez(folder / "inputs.npz", **inputs)
        shared = dict.fromkeys(_THREAD_VARIABLES, str(threads))
        caches = {name: str(folder / name) for name in _CACHE_VARIABLES} if cold else {}

        def start(engine):
            worker = Worker(engine, threads, shared | (caches if engine is row.ours else {}))
            return stack.enter_context(contextlib.closing(worker))

        def load(worker):
            files = {name: str(folder / f"{name}.npz") for name in ("inputs", "outputs")}
            return worker.ask("load", model=str(model), **files), dict(np.load(files["outputs"]))

        # They import side by side, and all have finished before the first load is timed.
        first = start(row.ours) if cold else None
        workers = {engine.name: start(engine) for engine in (row.ours, *row.peers)}
        figures, answers, absent = {}, {}, {}

        @contextlib.contextmanager
        def unless_optional(name):
            try:
                yield
            except (WorkerError, AssertionError) as error:
                if name in (row.ours.name, row.peers[0].name, row.oracle.name):
                    raise type(error)(f"{name}: {error}") from None
                absent[name] = str(error)
                del workers[name]

        for name, worker in list(workers.items()):
            with unless_optional(name):
                figures[name] = {"name": name, "version": worker.ask("version")}
        if first:
            figures[row.ours.name]["cold_load_s"], _ = load(first)
            figures[row.ours.name]["cold_peak_bytes"] = first.ask("peak_bytes")
            first.close()  # A warm load is a later process's, and has the machine to itself.
        for name, worker in list(workers.items()):
            with unless_optional(name):
                figures[name]["load_s"], answers[name] = load(worker)
        for engine in (each for each in (row.ours, *row.peers) if each.name in workers):
            with unless_optional(engine.name):
                tolerance = max(row.tolerance, engine.tolerance)
                _check(answers[engine.name], answers[row.oracle.name], tolerance)

        turns = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(_SETTLING_SECONDS)
                turns[name].append(worker.ask("time", seconds=seconds))
        for name, worker in workers.items():
            figures[name] |= spread(np.concatenate(turns[name]))
            figures[name]["peak_bytes"] = worker.ask("peak_bytes")

    ours, peer, *_ = engines = [figures[name] for name in workers]
    by_round = [
        float(np.median(mine) / np.median(theirs))
        for mine, theirs in zip(turns[ours["name"]], turns[peer["name"]], strict=True)
    ]
    return {
        "name": row.name,
        "threads": threads,
        "goal": row.goal,
        "ratio": ours["median_ms"] / peer["median_ms"],
        "ratio_by_round": by_round,
        "engines": engines,
        "absent": absent,
    }


def spread(seconds):
    """Return the median and the quartiles, in milliseconds."""
    low, median, high = (1e3 * np.percentile(seconds, [25, 50, 75])).tolist()
    return {"median_ms": median, "quartiles_ms": [low, high], "runs": len(seconds)}


def _check(actual, expected, tolerance):
    for name, wanted in expected.items():
        assert name in actual, f"it gives no output {name}"
        if wanted.dtype.kind == "f":
            assert_agrees({name: actual[name]}, {name: wanted}, tolerance)
        else:
            assert actual[name].argmax() == wanted.argmax(), f"{name}: another class"
