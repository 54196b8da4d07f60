"""The ways of running networks that show whether a backend keeps the contract."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, Final

import numpy as np

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import (
    Case,
    CaseFailedError,
    Feed,
    InapplicableError,
    Kind,
    Probe,
    Trial,
)
from nnplug.conformance.generation.sizes import SMALL_OPERATIONS
from nnplug.conformance.oracle import Expectation
from nnplug.conformance.running.allocations import counting_blocks
from nnplug.conformance.running.comparison import compare, compare_bias
from nnplug.conformance.running.guarded import GUARD_BYTES, POISONS, GuardedContext
from nnplug.conformance.running.prefixes import run_prefixes
from nnplug.errors import InputError
from nnplug.graphs.work import count_operations
from nnplug.isolation.serving import heartbeat
from nnplug.network import Network
from nnplug_spec import Array, HostAllocator, Node, Tensor, TensorInfo

_THREADS: Final = 3
_PAUSES_IN_A_RUN: Final = 150
_LONG_LIFE_RUNS: Final = 300
_RELOADS: Final = 24
_PAGE: Final = 4096
_MOST_SECONDS: Final = 2
_FEWEST_TIMED: Final = 4000
"""A run of fewer operations than this shows only the cost of a launch."""

_Run = tuple[int, Mapping[str, Array]]
"""The index of a feed, and its results."""


def run_networks(tested: BackendUnderTest, case: Case) -> None:
    """Run a case's networks in the way that its probe names."""
    _require_time_for(tested, case)
    if case.probe is Probe.NETWORKS:
        _run_side_by_side(tested, case.trials)
        return
    run = {
        Probe.CALLER_BUFFERS: _run_on_caller_buffers,
        Probe.THREADS: _run_in_threads,
        Probe.LIFETIME: _run_a_lifetime,
        Probe.PREFIXES: run_prefixes,
    }.get(case.probe, functools.partial(_run_guarded, probe=case.probe))
    for trial in case.trials:
        run(tested, trial)


def _require_time_for(tested: BackendUnderTest, case: Case) -> None:
    """A kernel that is only slow must not count as hung on a layer of a real model's size."""
    for node in case.nodes:
        operations = _operations(node)
        seconds = tested.pace.get((node.type, node.output.dtype.is_quantized), 0) * operations
        if seconds > _MOST_SECONDS and operations > SMALL_OPERATIONS:
            reason = f"at its pace on small ones, a run would take over {_MOST_SECONDS} s"
            raise InapplicableError(reason, is_too_large=True)


def _note_pace(tested: BackendUnderTest, trial: Trial, seconds: float) -> None:
    for node in trial.nodes:
        if (operations := _operations(node)) >= _FEWEST_TIMED:
            key, pace = (node.type, node.output.dtype.is_quantized), seconds / operations
            tested.pace[key] = min(tested.pace.get(key, pace), pace)


def _operations(node: Node) -> int:
    return max(count_operations(node), node.output.info.size)


class _Scorer:
    """Compares a trial's runs with the expected results: each alone, then all for bias."""

    def __init__(self, tested: BackendUnderTest, trial: Trial) -> None:
        self.trial = trial
        self._tested = tested
        self._expected = [tested.expect(trial, feed) for feed in trial.feeds]
        self._seen: dict[Tensor, dict[int, tuple[Array, Expectation]]] = {}

    def run(self, network: Network, turn: int, when: str, order: str = "C") -> _Run:
        """Run the feed whose turn it is, and score it."""
        run = turn % len(self.trial.feeds)
        results = network.run(_copied(self.trial.feeds[run], order))
        self.score(run, results, when)
        return run, results

    def score(self, run: int, results: Feed, when: str, poison: int | None = None) -> None:
        """Fail unless these are the results of the feed with this index."""
        heartbeat()
        names = {tensor: name for name, tensor in self.trial.graph.outputs.items()}
        for tensor, expected in self._expected[run].items():
            if tensor in names:
                actual = results[names[tensor]]
                error = compare(actual, expected, when, poison)
                self._tested.largest_error = max(self._tested.largest_error, error)
                self._seen.setdefault(tensor, {}).setdefault(run, (actual.copy(), expected))

    def score_bias(self) -> None:
        """Fail if the results so far are biased."""
        for runs in self._seen.values():
            compare_bias(list(runs.values()))


def _run_guarded(tested: BackendUnderTest, trial: Trial, probe: Probe) -> None:
    """Run each feed on poisoned memory, then the first again."""
    scorer, outputs, history = _Scorer(tested, trial), trial.graph.outputs, []
    constants = {t: t.value.copy() for n in trial.nodes for t in n.inputs if t.value is not None}
    hint = ", whose weights are not those of run 1" if _feeds_weights(trial) else ""
    with GuardedContext.of(tested, trial, probe) as guarded:
        for turn, run in enumerate([*range(len(trial.feeds)), 0]):
            feed, poison = trial.feeds[run], POISONS[turn % len(POISONS)]
            started = time.perf_counter()
            guarded.execute(feed, poison)
            _note_pace(tested, trial, time.perf_counter() - started)
            history.append({n: guarded.read(guarded.plan.graph.outputs[n]) for n in outputs})
            guarded.inspect(feed, poison)
            for tensor, value in constants.items():
                _require_unchanged(tensor.value, value, f'the constant "{tensor.name}"')
            when = f" in run {turn + 1}{hint if run else ''}" if turn else ""
            scorer.score(run, history[-1], when, poison)
    for name, tensor in outputs.items():
        # Floats may differ: a device is free to add in any order.
        if not tensor.dtype.is_float and (history[-1][name] != history[0][name]).any():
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


def _run_on_caller_buffers(tested: BackendUnderTest, trial: Trial) -> None:
    """Run as users do: on new buffers, on misaligned ones, on the same ones refilled."""
    scorer, runs, kept = _Scorer(tested, trial), itertools.cycle(range(len(trial.feeds))), []
    with tested.load(trial) as network:
        for kind in ("own", "misaligned", "imported"):
            _run_twice(network, scorer, (next(runs), next(runs)), kind)
            kept.append(scorer.run(network, next(runs), " once the caller's buffers have changed"))
        scorer.run(network, next(runs), " for inputs in column-major order", "F")
    for run, earlier in kept:
        scorer.score(run, earlier, " after later runs, though it was right when returned")
    scorer.score_bias()


def _run_twice(network: Network, scorer: _Scorer, runs: tuple[int, int], kind: str) -> None:
    trial, graph, poison = scorer.trial, scorer.trial.graph, POISONS[0]
    aligned = kind != "misaligned"
    inputs = {t.name: _CallerBuffer(t.info, poison, aligned=aligned) for t in graph.inputs}
    outputs = {n: _CallerBuffer(t.info, poison, aligned=aligned) for n, t in graph.outputs.items()}
    passed: dict[str, Any] = {name: buffer.array for name, buffer in (inputs | outputs).items()}
    for name in passed if kind == "imported" else ():
        with contextlib.suppress(InputError):  # Not every backend imports.
            passed[name] = network.import_buffer(name, passed[name])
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


def _run_in_threads(tested: BackendUnderTest, trial: Trial) -> None:
    """Run one network from several threads, which are made to take turns inside the plugin."""
    scorer, barrier = _Scorer(tested, trial), threading.Barrier(_THREADS)
    with tested.load(trial, _THREADS) as network, ThreadPoolExecutor(_THREADS) as pool:
        work = functools.partial(_run_thread, network, trial, barrier)
        for run, results in itertools.chain(*pool.map(work, range(_THREADS))):
            scorer.score(run, results, f" while {_THREADS} threads run the network")


def _run_thread(
    network: Network, trial: Trial, barrier: threading.Barrier, first: int
) -> list[_Run]:
    results: list[_Run] = []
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


def _run_side_by_side(tested: BackendUnderTest, trials: Sequence[Trial]) -> None:
    """Load all the networks, run them in turn, then close them one at a time."""
    scorers = [_Scorer(tested, trial) for trial in trials]
    with contextlib.ExitStack() as stack:
        loaded = [(stack.enter_context(tested.load(scorer.trial)), scorer) for scorer in scorers]
        for turn in range(len(loaded) + 1):
            when = " beside a similar network" if len(trials) > 1 else ""
            for network, scorer in loaded:
                scorer.run(network, turn, " once another network has closed" if turn > 1 else when)
            if turn:
                loaded.pop(0)[0].close()


def _run_a_lifetime(tested: BackendUnderTest, trial: Trial) -> None:
    """Run many times, load many times, and close in every way that a program may."""
    scorer = _Scorer(tested, trial)
    with counting_blocks(tested.backend) as blocks_in_use:
        with tested.load(trial) as network:
            first = scorer.run(network, 0, "")
            with _without_growth(blocks_in_use, _LONG_LIFE_RUNS, "runs"):
                for turn in range(1, _LONG_LIFE_RUNS):
                    scorer.run(network, turn, f" in run {turn + 1}")
        with _without_growth(blocks_in_use, _RELOADS, "loads of one network"):
            for turn in range(_RELOADS):
                network = tested.load(trial)
                if turn % 4:
                    scorer.run(network, 0, f" after {turn + 2} loads")
                if turn % 2:
                    network.close()
    tested.reopen()
    with tested.load(trial) as network:
        last = scorer.run(network, 0, " in a second runtime, which finds the compile cache filled")
    scorer.score(*last, " once its network has closed")
    scorer.score(*first, " once its runtime has closed")


@contextlib.contextmanager
def _without_growth(blocks_in_use: Callable[[], int], turns: int, what: str) -> Iterator[None]:
    """Fail if blocks pile up with the turns. A pool or a cache may keep a few."""
    before = blocks_in_use()
    yield
    gc.collect()
    if (kept := blocks_in_use() - before) >= turns // 2:
        message = f"{turns} {what} took {kept} blocks from its allocator that were never freed"
        raise CaseFailedError(Kind.LEAK, message)


def _copied(feed: Feed, order: Any) -> dict[str, Array]:
    """A faulty backend may write to its inputs, and the case must stay as it was."""
    return {name: array.copy(order) for name, array in feed.items()}


def _require_unchanged(now: Array | None, before: Array, what: str) -> None:
    if now is not None and now.tobytes() != before.tobytes():
        raise CaseFailedError(Kind.INPUT_CHANGED, f"the run changed {what}")
