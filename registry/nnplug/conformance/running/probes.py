"""The ways of running networks that show whether a backend keeps the contract."""

import contextlib
import gc
import itertools
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, Final

import numpy as np

from nnplug.conformance.backend_under_test import BackendUnderTest, Scorer
from nnplug.conformance.cases import Case, CaseFailedError, Feed, Kind, Probe, Trial
from nnplug.conformance.running.guarded import GUARD_BYTES, POISONS
from nnplug.conformance.running.prefixes import run_prefixes
from nnplug.errors import InputError
from nnplug.network import Network
from nnplug_spec import Array, HostAllocator, TensorInfo

_THREADS: Final = 3
_PAUSES_IN_A_RUN: Final = 150
_LONG_LIFE_RUNS: Final = 300
_RELOADS: Final = 24
_PAGE: Final = 4096


def run_guarded(tested: BackendUnderTest, case: Case) -> None:
    """Run each feed on poisoned memory, then the first again."""
    for trial in case.trials:
        scorer, outputs = Scorer(tested, trial), trial.graph.outputs
        constants = {
            t: t.value.copy() for n in trial.nodes for t in n.inputs if t.value is not None
        }
        hint = ", whose weights are not those of run 1" if _feeds_weights(trial) else ""
        with tested.guarded(trial, case.probe) as guarded:
            for turn, run in enumerate([*range(len(trial.feeds)), 0]):
                feed, poison = trial.feeds[run], POISONS[turn % len(POISONS)]
                guarded.execute(feed, poison)
                results = {name: guarded.read(guarded.plan.graph.outputs[name]) for name in outputs}
                guarded.inspect(feed, poison)
                for tensor, value in constants.items():
                    _require_unchanged(tensor.value, value, f'the constant "{tensor.name}"')
                scorer.score(
                    run, results, f" in run {turn + 1}{hint if run else ''}" if turn else "", poison
                )
        for name, tensor in outputs.items():
            # Floats may differ: a device is free to add in any order.
            if not tensor.dtype.is_float and (results[name] != scorer.first(0, tensor)).any():
                message = f'the same inputs gave another "{name}" on a later run'
                raise CaseFailedError(Kind.UNREPEATABLE, message)
        scorer.score_bias()


def _feeds_weights(trial: Trial) -> bool:
    """Whether weights change from run to run, as they may unless a rule asks for constants."""
    return len(trial.feeds) > 1 and any(
        "weights" in name and not tensor.is_constant
        for node in trial.nodes
        for name, tensor in zip(node.layer.input_names or (), node.inputs, strict=False)
    )


class _CallerBuffer:
    """A caller's array, between guard bytes."""

    def __init__(self, info: TensorInfo, poison: int, *, aligned: bool) -> None:
        start = _PAGE + (0 if aligned else info.dtype.numpy.itemsize)
        self._block = HostAllocator().allocate(start + info.nbytes + GUARD_BYTES, _PAGE)
        self._block[:] = self._poison = poison
        self._span = slice(start, start + info.nbytes)
        self.array = self._block[self._span].view(info.dtype.numpy).reshape(info.shape)

    def inspect(self, name: str) -> None:
        if stray := np.count_nonzero(np.delete(self._block, self._span) != self._poison):
            message = (
                f'{stray} guard bytes around the caller\'s buffer for "{name}" were overwritten'
            )
            raise CaseFailedError(Kind.OVERRUN, message)


def run_on_caller_buffers(tested: BackendUnderTest, case: Case) -> None:
    """Run as users do: on new buffers, on misaligned ones, on the same ones refilled."""
    for trial in case.trials:
        scorer = Scorer(tested, trial)
        runs = itertools.cycle(range(len(trial.feeds)))
        kept: list[tuple[int, Mapping[str, Array]]] = []
        with tested.load(trial) as network:
            for aligned, imports in ((True, False), (False, False), (True, True)):
                _run_twice(network, trial, scorer, (next(runs), next(runs)), aligned, imports)
                run = next(runs)
                kept.append((run, network.run(_copied(trial.feeds[run], "C"))))
                scorer.score(*kept[-1], " once the caller's buffers have changed")
            run = next(runs)
            results = network.run(_copied(trial.feeds[run], "F"))
            scorer.score(run, results, " for inputs in column-major order")
        for run, earlier in kept:
            scorer.score(run, earlier, " after later runs, though it was right when returned")
        scorer.score_bias()


def _run_twice(
    network: Network,
    trial: Trial,
    scorer: Scorer,
    runs: tuple[int, int],
    aligned: bool,
    imports: bool,
) -> None:
    graph, poison = trial.graph, POISONS[0]
    inputs = {t.name: _CallerBuffer(t.info, poison, aligned=aligned) for t in graph.inputs}
    outputs = {n: _CallerBuffer(t.info, poison, aligned=aligned) for n, t in graph.outputs.items()}
    passed: dict[str, Any] = {name: buffer.array for name, buffer in (inputs | outputs).items()}
    for name in passed if imports else ():
        with contextlib.suppress(InputError):  # Not every backend imports.
            passed[name] = network.import_buffer(name, passed[name])
    kind = "imported" if imports else "own" if aligned else "misaligned"
    for run, again in zip(runs, ("", ", filled again"), strict=True):
        for name, buffer in inputs.items():
            buffer.array[...] = trial.feeds[run][name]
        network.run({name: passed[name] for name in inputs}, {n: passed[n] for n in outputs})
        for name, buffer in (inputs | outputs).items():
            buffer.inspect(name)
        for name, buffer in inputs.items():
            _require_unchanged(buffer.array, trial.feeds[run][name], f'its input "{name}"')
        results = {name: buffer.array for name, buffer in outputs.items()}
        scorer.score(run, results, f" on the caller's {kind} buffers{again}", poison)


def run_in_threads(tested: BackendUnderTest, case: Case) -> None:
    """Run one network from several threads, which are made to take turns inside the plugin."""
    for trial in case.trials:
        scorer, barrier = Scorer(tested, trial), threading.Barrier(_THREADS)
        with tested.load(trial, _THREADS) as network, ThreadPoolExecutor(_THREADS) as pool:
            work = [
                pool.submit(_run_among_others, network, trial, first, barrier)
                for first in range(_THREADS)
            ]
            for run, results in [result for future in work for result in future.result()]:
                scorer.score(run, results, f" while {_THREADS} threads run the network")


def _run_among_others(
    network: Network, trial: Trial, first: int, barrier: threading.Barrier
) -> list[tuple[int, Mapping[str, Array]]]:
    results: list[tuple[int, Mapping[str, Array]]] = []
    tracer = sys.gettrace()
    barrier.wait()
    for turn in range(8):
        run = (first + turn) % len(trial.feeds)
        feed = _copied(trial.feeds[run], "C")
        sys.settrace(_pausing() if turn % 4 else tracer)
        try:
            results.append((run, network.run(feed)))
        finally:
            sys.settrace(tracer)
    return results


def _pausing() -> Callable[[FrameType, str, object], Any]:
    """Return a trace function that lets other threads in between the lines of a plugin's code.

    Left alone, Python would finish a small run within one thread's time slice, and hide any race.
    """
    pauses = iter(range(_PAUSES_IN_A_RUN))

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("nnplug", "nnplug_spec", "numpy") or package in sys.stdlib_module_names:
            return None
        if next(pauses, None) is None:
            return None
        time.sleep(1e-5)
        return trace

    return trace


def run_side_by_side(tested: BackendUnderTest, case: Case) -> None:
    """Load all the networks, run them in turn, then close them one at a time."""
    scorers = [Scorer(tested, trial) for trial in case.trials]
    with contextlib.ExitStack() as stack:
        networks = [stack.enter_context(tested.load(trial)) for trial in case.trials]
        loaded = list(zip(networks, case.trials, scorers, strict=True))
        for turn in range(len(loaded) + 1):
            when = " beside a similar network" if len(networks) > 1 else ""
            when = " once another network has closed" if turn > 1 else when
            for network, trial, scorer in loaded:
                run = turn % len(trial.feeds)
                scorer.score(run, network.run(_copied(trial.feeds[run], "C")), when)
            if turn:
                loaded.pop(0)[0].close()


def run_a_lifetime(tested: BackendUnderTest, case: Case) -> None:
    """Run many times, load many times, and close in every way that a program may."""
    for trial in case.trials:
        scorer, feed = Scorer(tested, trial), trial.feeds[0]
        with tested.load(trial) as network:
            first = network.run(_copied(feed, "C"))
            for turn in range(1, _LONG_LIFE_RUNS):
                run = turn % len(trial.feeds)
                scorer.score(
                    run, network.run(_copied(trial.feeds[run], "C")), f" in run {turn + 1}"
                )
        for turn in range(_RELOADS):
            network = tested.load(trial)
            if turn % 4:
                scorer.score(0, network.run(_copied(feed, "C")), f" after {turn + 2} loads")
            if turn % 2:
                network.close()
        gc.collect()
        tested.reopen()
        with tested.load(trial) as network:
            results = network.run(_copied(feed, "C"))
        scorer.score(0, results, " in a second runtime, which finds the compile cache filled")
        scorer.score(0, first, " once its runtime has closed")


def _copied(feed: Feed, order: Any) -> dict[str, Array]:
    """A faulty backend may write to its inputs, and the case must stay as it was."""
    return {name: array.copy(order) for name, array in feed.items()}


def _require_unchanged(now: Array | None, before: Array, what: str) -> None:
    if now is not None and now.tobytes() != before.tobytes():
        raise CaseFailedError(Kind.INPUT_CHANGED, f"the run changed {what}")


NETWORK_PROBES: Final[Mapping[Probe, Callable[[BackendUnderTest, Case], None]]] = {
    Probe.DENSE: run_guarded,
    Probe.OFFSET: run_guarded,
    Probe.STRIDED: run_guarded,
    Probe.IN_PLACE: run_guarded,
    Probe.CALLER_BUFFERS: run_on_caller_buffers,
    Probe.THREADS: run_in_threads,
    Probe.NETWORKS: run_side_by_side,
    Probe.LIFETIME: run_a_lifetime,
    Probe.PREFIXES: run_prefixes,
}
