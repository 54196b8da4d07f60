"""Finding the trace and the padded plan for each run, and making those that are missing."""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from attrs import evolve

from nnplug import pipeline
from nnplug.errors import BackendError, ModelError, PlanningError
from nnplug.execution.exact import ExactPlans
from nnplug.execution.padded import PaddedRun
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.execution.variation import CHANCES, Variation
from nnplug.graphs.model import Model
from nnplug.graphs.probe import ValueNeededError
from nnplug.graphs.symbols import PinnedError
from nnplug.graphs.tracer import Tracer
from nnplug.lengths.evaluation import Evaluator
from nnplug.lengths.stages import Stage
from nnplug.lengths.tracing import Numbers, Slot, Source, Symbols, Trace, label_of
from nnplug_spec import Array, Error, LayerValidationError, Shape

Carry: TypeAlias = frozenset[tuple[str, str]]
"""Pairs of an output and the input that a session carries it to."""


class _Key(NamedTuple):
    stage: Stage
    most: tuple[int, ...]
    carry: Carry


class VaryingLengths:
    """One network's traces. A method that gives nothing means that the run is planned exactly."""

    def __init__(
        self, model: Model, exact: ExactPlans, plans: PlanCache, *, for_sessions: bool
    ) -> None:
        self._for_sessions = for_sessions
        self._exact = exact
        self._plans = plans
        self._variation = Variation(model.inputs)
        self._deciding: set[str] = set()
        """The inputs whose values decide the structure."""
        self._deciders: set[str] = set()
        """The computed tensors that do."""
        self._traces: list[Trace] = []
        self._unplannable: weakref.WeakKeyDictionary[Trace, dict[_Key, tuple[str, int]]]
        self._unplannable = weakref.WeakKeyDictionary()
        """Why each of these plans failed, and how many more times it will be tried."""
        self._refusal: str | None = None
        """Why the padded plan of the latest run failed."""
        self._lock = threading.RLock()

    @property
    def open_lengths(self) -> dict[Slot, str]:
        """The axes that the model leaves open, each with its label."""
        return {slot: label_of(slot, name) for slot, name in self._variation.names.items()}

    def numbers(
        self, arrays: Mapping[str, Array], held: Mapping[str, Shape] | None = None
    ) -> Numbers:
        """Return what `traces` goes by. `held` has the shapes of a session's carried inputs."""
        return self._variation.numbers(arrays, held or {})

    def declare(self, varying: set[Slot], growing: set[Slot]) -> None:
        """Count these lengths as varying from now on. A growing one may start at 1."""
        with self._lock:
            self._variation.declare(varying, growing)

    def note(self, numbers: Numbers) -> None:
        """Remember a run's numbers, to tell later which of them vary."""
        with self._lock:
            self._variation.note(numbers)

    def note_exact_plan(self) -> str | None:
        """Note a plan made for lengths that should have varied, and say why. Warn if it recurs."""
        refusal, self._refusal = self._refusal, None
        return self._variation.confirm(refusal)

    def forget(self) -> None:
        """Drop the traces, and with them their weights."""
        self._traces = []

    def survey(self, arrays: Mapping[str, Array]) -> dict[str, str | None]:
        """Name each open length, with why it would not be padded if it varied, or else None."""
        model, arrays = self._exact.model, dict(arrays)
        names = {
            slot: name for slot, name in self.open_lengths.items() if arrays[slot[0].name].size
        }
        if model is None or not names:
            return {}
        settings = self._exact.settings
        if not settings.optimizations.padding:
            return dict.fromkeys(names.values(), "padding is switched off")
        if settings.exact_shapes or settings.capacities:  # A trial would compile beyond the bundle.
            return dict.fromkeys(name for name in names.values() if name in settings.capacities)
        for source, axis in names:
            if arrays[source.name].shape[axis] == 1:  # A length of 1 is never padded.
                arrays[source.name] = arrays[source.name].repeat(2, axis)
        trial = VaryingLengths(model, self._exact, PlanCache(1), for_sessions=False)
        trial.declare(set(names), set())
        try:
            while (trace := trial._trace(trial.numbers(arrays), arrays)) and trial._fails(trace):
                pass  # Each turn rules out a length.
        except (BackendError, LayerValidationError, ModelError) as error:
            return dict.fromkeys(names.values(), f"the padded plan failed: {error}")
        obstacle, reasons = trial._variation.obstacle, dict[str, str | None]()
        for slot, name in names.items():
            reasons[name] = reasons.get(name) or obstacle(slot) or obstacle(None)
        return reasons

    def traces(
        self, numbers: Numbers, arrays: Mapping[str, Array]
    ) -> Iterator[tuple[Trace, list[int]]]:
        """Yield traces that these numbers fit, with their symbols' values, while more may help.

        A run in which nothing varies gets none, unless it is a session's.
        """
        tried: list[Trace] = []
        for trace in self._traces:
            if (symbols := trace.symbols.match(numbers)) is not None:
                tried.append(trace)
                yield trace, symbols
        if any(trace in self._unplannable for trace in tried):
            return
        self.note(numbers)
        while made := self._new_trace(numbers, arrays, tried):
            if (symbols := made.symbols.match(numbers)) is None:
                return
            yield made, symbols
            if made in self._traces:  # Else planning has found a length that cannot vary.
                return

    def plan(
        self,
        trace: Trace,
        stage: Stage,
        symbols: list[int],
        carry: Carry = frozenset(),
        *,
        bind: bool = True,
    ) -> PaddedRun | None:
        """Return the stage's plan for these values of the symbols."""
        key = _Key(stage, self._capacities(stage, symbols, carry), carry)
        refusal, chances = self._unplannable.get(trace, {}).get(key, (None, CHANCES))
        if not chances:
            self._refusal = refusal
            return None
        try:
            pool = self._plans.get(key, functools.partial(self._pool, trace, key), bind=bind)
        except PinnedError as error:
            with self._lock:
                self._variation.blame(trace.symbols, error)
                self._traces = [other for other in self._traces if other is not trace]
            return None
        except (BackendError, LayerValidationError, ModelError, PlanningError) as error:
            # The exact plan is smaller, and may fit the limits or the device. If not, it says why.
            self._plans.discard(key)
            self._refusal = f"the padded plan failed: {error}"
            # A worker that crashed starts again, and memory may be given back.
            chances = chances - 1 if isinstance(error, BackendError) else 0
            self._unplannable.setdefault(trace, {})[key] = self._refusal, chances
            return None
        # Padding may have added guards.
        values = trace.symbols.space.resolve(symbols)
        return None if values is None else PaddedRun(stage, pool, Evaluator(values))

    def step(
        self, numbers: Numbers, arrays: Mapping[str, Array], carry: Carry, *, bind: bool = True
    ) -> tuple[Trace, PaddedRun] | None:
        """Return the plan for a session's step, which must be of one stage, and its trace."""
        traces = itertools.chain(self.traces(numbers, arrays), self._unpadded(numbers, arrays))
        for trace, symbols in traces:
            if len(trace.stages) > 1:
                break
            if run := self.plan(trace, trace.stages[0], symbols, carry, bind=bind):
                return trace, run
        return None

    def _unpadded(
        self, numbers: Numbers, arrays: Mapping[str, Array]
    ) -> Iterator[tuple[Trace, list[int]]]:
        """Yield a trace for just this step of a session, if its padded plan has failed."""
        if not (self._for_sessions and self._refusal):
            return
        with self._lock:
            if (trace := self._trace(numbers, arrays, may_pad=False)) is None:
                return
            trace = evolve(trace, exact_reason=self.note_exact_plan())
            # It goes last, so that it pushes out no more than one trace that pads.
            self._traces = [*self._traces[: max(self._exact.settings.max_plans - 1, 1)], trace]
        if (symbols := trace.symbols.match(numbers)) is not None:
            yield trace, symbols

    def _capacities(self, stage: Stage, symbols: list[int], carry: Carry) -> tuple[int, ...]:
        """Once the network holds all the plans that it may, prefer a roomier one to a new one."""
        most = stage.ladder.capacities(symbols, self._exact.settings.capacities)
        if not self._plans.is_full or _Key(stage, most, carry) in self._plans:
            return most
        held = (key for key in self._plans if isinstance(key, _Key))
        roomier = [
            key.most
            for key in held
            if (key.stage, key.carry) == (stage, carry) and all(map(int.__ge__, key.most, most))
        ]
        return min(roomier, key=lambda each: math.prod(filter(None, each)), default=most)

    def _pool(self, trace: Trace, key: _Key) -> ContextPool:
        model, settings = self._exact.model, self._exact.settings
        assert model is not None, "only an open network plans"
        plan, backends = pipeline.plan_stage(model, *key, settings, self._exact.reference.fold)
        plan = evolve(plan, exact_reason=trace.exact_reason)
        return ContextPool(plan, backends, settings, self._plans.weights)

    def _fails(self, trace: Trace) -> bool:
        hints = [symbol.hint for symbol in trace.symbols.space.symbols]
        try:
            for stage in trace.stages:
                self._pool(trace, _Key(stage, stage.ladder.capacities(hints), frozenset()))
        except (PinnedError, PlanningError) as error:
            self._variation.blame(trace.symbols, error)
            return True
        return False

    def _new_trace(
        self, numbers: Numbers, arrays: Mapping[str, Array], tried: list[Trace]
    ) -> Trace | None:
        with self._lock:
            for other in self._traces:  # Another thread may have made one meanwhile.
                if other not in tried and other.symbols.match(numbers) is not None:
                    return other
            self._refusal = None
            if (trace := self._trace(numbers, arrays)) is None:
                return None
            self._variation.acquit(trace.symbols)
            trace = evolve(trace, exact_reason=self._variation.confirm())
            self._traces = [trace, *self._traces][: self._exact.settings.max_plans]
            return trace

    def _trace(
        self, numbers: Numbers, arrays: Mapping[str, Array], *, may_pad: bool = True
    ) -> Trace | None:
        """Trace with a symbol for each length that varies, less those that turn out to fail.

        A session's step is traced even with none, since only a trace shows a table running out.
        """
        model, settings, reference = self._exact.model, self._exact.settings, self._exact.reference
        pads = may_pad and settings.optimizations.padding
        varying = {source for source, _ in self._variation.symbolic(numbers)}
        if all(source.is_value for source in varying):
            # With no shape to trace for, only the exact plans have shown which values matter.
            self._deciding |= {s.name for s in varying if s.name in self._exact.deciding}
        while model and not self._variation.obstacle(None):
            used = {s: n for s, n in numbers.items() if not s.is_value or s.name in self._deciding}
            named = self._variation.symbolic(used) if pads else {}
            # A chance sum, as of 7 new tokens after 6, would lead to a plan that no bundle has.
            symbols = Symbols.assign(used, named, independent=settings.capacities)
            if not (symbols.slots or self._for_sessions or (pads and model.needs_probe)):
                break
            tracer = functools.partial(Tracer, symbols.space, self._deciders, arrays, reference.run)
            try:
                return pipeline.trace_model(
                    model,
                    symbols,
                    tracer,
                    settings,
                    reference.fold,
                    checks_indices=self._for_sessions,
                )
            except ValueNeededError as needed:
                more = set(needed.inputs) - self._deciding
                if more and all(Source(name, True) in numbers for name in more):
                    self._deciding |= more
                else:
                    self._variation.blame(symbols, needed)
            except BackendError:
                raise
            except (Error, PinnedError) as error:
                self._variation.blame(symbols, error)
        return None
