"""Deciding which lengths vary, and finding the padded plan for each run."""

import collections
import functools
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple, TypeAlias

from attrs import evolve

from nnplug import pipeline
from nnplug.errors import BackendError, ModelError, PlanningError, ReplanningWarning
from nnplug.execution.exact import ExactPlans
from nnplug.execution.padded import PaddedRun
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.graphs.lengths import PinnedError
from nnplug.graphs.model import Model
from nnplug.graphs.probe import SMALL_INPUT, ValueNeededError
from nnplug.graphs.signature import check_shapes
from nnplug.graphs.tracer import Tracer
from nnplug.lengths.stages import Stage
from nnplug.lengths.tracing import UNNAMED, Evaluator, Numbers, Slot, Source, Symbols, Trace
from nnplug_spec import Array, Error, Shape

Carry: TypeAlias = frozenset[tuple[str, str]]
"""Pairs of an output and the input that a session carries it to."""

_CHANCES: Final = 2
"""How often a length may fail to vary for a reason that could be chance, before it counts."""
_REPLANS_BEFORE_WARNING: Final = 3


class _Key(NamedTuple):
    stage: Stage
    most: tuple[int, ...]
    carry: Carry


class VaryingLengths:
    """One network's traces. A method that gives nothing means that the run is planned exactly."""

    def __init__(
        self,
        model: Model,
        exact: ExactPlans,
        plans: PlanCache,
        *,
        for_sessions: bool,
    ) -> None:
        self._for_sessions = for_sessions
        self._exact = exact
        self._plans = plans
        self._specs = {spec.name: spec for spec in model.inputs}
        self._small = [
            spec.name
            for spec in model.inputs
            if spec.static_shape is not None and 0 < math.prod(spec.static_shape) <= SMALL_INPUT
        ]
        self._names = {
            (Source(spec.name), axis): length
            for spec in model.inputs
            for axis, length in enumerate(spec.shape or ())
            if isinstance(length, str)
        }
        self._first: dict[Slot, object] = {}
        self._varying: set[Slot] = set()
        self._growing: set[Slot] = set()
        self._failures: collections.Counter[Slot | None] = collections.Counter()
        self._suspects: list[Slot | None] = []
        self._obstacles: dict[Slot | None, str] = {}
        """The lengths that are planned exactly, and why. None stands for all that data decides."""
        self._deciding: set[str] = set()
        self._deciders: set[str] = set()
        self._traces: list[Trace] = []
        self._unplannable: set[object] = set()
        self._replanned = 0
        self._lock = threading.RLock()
        self.obstacle: str | None = None
        """Why some length was last planned exactly, though it varies."""

    def numbers(
        self, arrays: Mapping[str, Array], held: Mapping[str, Shape] | None = None
    ) -> Numbers:
        """Return all of a run that can decide the structure: its shapes and its small inputs.

        `held` has the shapes of the inputs that a session carries.
        """
        numbers: dict[Source, tuple[object, ...]] = {
            Source(name): arrays[name].shape if name in arrays else (held or {})[name]
            for name in self._specs
        }
        for name in self._small:
            if name in arrays:
                numbers[Source(name, True)] = tuple(arrays[name].ravel().tolist())
        return numbers

    def forget(self) -> None:
        """Drop the traces, and with them their weights."""
        self._traces = []
        self._unplannable.clear()

    def survey(self, arrays: Mapping[str, Array]) -> dict[str, str | None]:
        """Name each open length, with why it would not be padded if it varied, or else None."""
        model, arrays = self._exact.model, dict(arrays)
        names = {
            (source, axis): f"{source.name}[{axis}]" if name == UNNAMED else name
            for (source, axis), name in self._names.items()
            if arrays[source.name].size
        }
        if model is None or not names:
            return {}
        if not self._exact.settings.optimizations.padding:
            return dict.fromkeys(names.values(), "padding is switched off")
        for source, axis in names:
            if arrays[source.name].shape[axis] == 1:  # A length of 1 is never padded.
                arrays[source.name] = arrays[source.name].repeat(2, axis)
        trial = VaryingLengths(model, self._exact, PlanCache(1), for_sessions=False)
        trial._replanned = _REPLANS_BEFORE_WARNING  # It runs nothing, so it must not warn.
        trial.declare(set(names), set())
        numbers = trial.numbers(arrays)
        try:
            for _ in range(_CHANCES * len(names)):
                trace = trial._trace(numbers, arrays)
                if trace and all(trial._can_plan(trace, stage) for stage in trace.stages):
                    break
                trial._confirm_suspects()
        except (BackendError, ModelError) as error:
            trial._obstacles[None] = f"the padded plan failed: {error}"
        everywhere, reasons = trial._obstacles.get(None), dict[str, str | None]()
        for slot, name in names.items():
            reasons[name] = reasons.get(name) or trial._obstacles.get(slot, everywhere)
        return reasons

    def declare(self, varying: set[Slot], growing: set[Slot]) -> None:
        """Count these lengths as varying from now on. A growing one may start at 1."""
        with self._lock:
            self._varying |= varying | growing
            self._growing |= growing

    def note(self, numbers: Numbers) -> None:
        """Remember a run's numbers, to tell later which of them vary."""
        for source, row in numbers.items():
            if source.is_value and not self._specs[source.name].dtype.is_integer:
                continue
            # Of a tensor that is empty along two axes, the other lengths are only placeholders.
            for index, number in enumerate(row) if source.is_value or row.count(0) < 2 else ():
                if self._first.setdefault((source, index), number) != number:
                    self.declare(self._namesakes((source, index)), set())

    def _namesakes(self, slot: Slot) -> set[Slot]:
        """The slot, and the other axes to which the model gives its name."""
        name = self._names.get(slot, UNNAMED)
        return {slot} | {s for s, other in self._names.items() if other == name != UNNAMED}

    def traces(
        self, numbers: Numbers, arrays: Mapping[str, Array]
    ) -> Iterator[tuple[Trace, list[int]]]:
        """Yield each trace that these numbers fit, with its symbols' values. The last is new.

        A run in which nothing varies gets none, unless it is a session's.
        """
        tried = []
        for trace in self._traces:
            if (symbols := trace.symbols.match(numbers)) is not None:
                tried.append(trace)
                yield trace, symbols
        while True:
            with self._lock:
                # Another thread may have made one meanwhile.
                fresh = [t for t in self._traces if t not in tried]
                fitting = (t for t in fresh if t.symbols.match(numbers) is not None)
                made = next(fitting, None) or self._trace(numbers, arrays)
            if made is None or (symbols := made.symbols.match(numbers)) is None:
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
        most = self._capacities(stage, symbols, carry)
        if (key := _Key(stage, most, carry)) in self._unplannable:
            return None
        try:
            pool = self._plans.get(
                key, functools.partial(self._pool, stage, most, carry), bind=bind
            )
        except (PinnedError, PlanningError) as error:
            self._give_up(trace.symbols, error)
            self._traces = [other for other in self._traces if other is not trace]
            return None
        except (BackendError, ModelError) as error:
            # The exact plan is smaller, and may fit the limits or the device. If not, it says why.
            self._plans.discard(key)
            self._unplannable.add(key)
            self.obstacle = f"the padded plan failed: {error}"
            return None
        # Padding may have added guards.
        values = trace.symbols.space.resolve(symbols)
        return None if values is None else PaddedRun(stage, pool, Evaluator(values))

    def note_exact_plan(self) -> str | None:
        """Note a plan made for lengths that should have varied, and say why. Warn if it recurs."""
        self._confirm_suspects()
        self._replanned += self.obstacle is not None
        if self._replanned == _REPLANS_BEFORE_WARNING and self.obstacle:
            message = f"each new length is planned afresh, which is slow: {self.obstacle}"
            warnings.warn(message, ReplanningWarning, stacklevel=2)
        return self.obstacle

    def _can_plan(self, trace: Trace, stage: Stage) -> bool:
        try:
            hints = [symbol.hint for symbol in trace.symbols.space.symbols]
            self._pool(stage, stage.ladder.capacities(hints), frozenset())
        except (PinnedError, PlanningError) as error:
            self._give_up(trace.symbols, error)
            return False
        return True

    def _capacities(self, stage: Stage, symbols: list[int], carry: Carry) -> tuple[int, ...]:
        """Once the network holds all the plans that it may, prefer a roomier one to a new one."""
        most = stage.ladder.capacities(symbols)
        if not self._plans.is_full or _Key(stage, most, carry) in self._plans:
            return most
        held = (key for key in self._plans if isinstance(key, _Key))
        roomier = [
            key.most
            for key in held
            if (key.stage, key.carry) == (stage, carry) and all(map(int.__ge__, key.most, most))
        ]
        return min(roomier, key=lambda each: math.prod(filter(None, each)), default=most)

    def _pool(self, stage: Stage, most: tuple[int, ...], carry: Carry) -> ContextPool:
        model, settings = self._exact.model, self._exact.settings
        assert model is not None, "only an open network plans"
        plan, backends = pipeline.plan_stage(
            model, stage, most, carry, settings, self._exact.reference.fold
        )
        if self._obstacles:
            plan = evolve(plan, exact_because=self.note_exact_plan())
        return ContextPool(plan, backends, settings, self._plans.weights)

    def _trace(self, numbers: Numbers, arrays: Mapping[str, Array]) -> Trace | None:
        model = self._exact.model
        if model is None or not self._exact.settings.optimizations.padding:
            return None
        check_shapes(model.inputs, {name: numbers[Source(name)] for name in self._specs})
        self.note(numbers)
        self._suspects = []
        while None not in self._obstacles:
            used = {
                s: row for s, row in numbers.items() if not s.is_value or s.name in self._deciding
            }
            symbols = Symbols.assign(used, self._symbolic(used))
            if not (symbols.slots or self._for_sessions or model.needs_probe):
                return None
            try:
                trace = pipeline.trace_model(
                    model,
                    symbols,
                    functools.partial(
                        Tracer, symbols.space, self._deciders, arrays, self._exact.reference.run
                    ),
                    self._exact.settings,
                    self._exact.reference.fold,
                    checks_indices=self._for_sessions,
                )
            except ValueNeededError as needed:
                more = set(needed.inputs) - self._deciding
                if more and all(Source(name, True) in numbers for name in more):
                    self._deciding |= more
                    continue
                self._give_up(symbols, needed)
                return None
            except BackendError:
                raise
            except (Error, PinnedError) as error:
                if self._give_up(symbols, error):
                    continue
                return None
            self._traces = [trace, *self._traces][: self._exact.settings.max_plans]
            return trace
        return None

    def _symbolic(self, numbers: Numbers) -> dict[Slot, str]:
        """Name the numbers that get a symbol. 0 and 1 are special to too many layers for that."""
        named = {}
        for source, index in sorted(self._varying):
            row = numbers.get(source, ())
            if index >= len(row) or (source, index) in self._obstacles:
                continue
            if not source.is_value and 0 in row:
                continue
            if row[index] > 1 or (row[index] == 1 and (source, index) in self._growing):
                named[source, index] = self._names.get((source, index), UNNAMED)
        return named

    def _give_up(self, symbols: Symbols, error: Exception) -> bool:
        """Count a failure against the lengths at fault. Return whether that rules them out."""
        slots: list[Slot | None] = [*symbols.slots_of(None)] or [None]
        is_certain = isinstance(error, PlanningError)
        self.obstacle = str(error)
        if isinstance(error, PinnedError):
            slots, is_certain = [*symbols.slots_of(error.length)] or [None], error.is_certain
            self.obstacle = f"{error.layer or 'a pass'} cannot be padded: {error}"
        if is_certain:
            self._obstacles |= dict.fromkeys(slots, self.obstacle)
        else:
            self._suspects = slots
        return is_certain

    def _confirm_suspects(self) -> None:
        """Count the last failure, now that an exact plan has shown the inputs to be sound."""
        for slot in self._suspects:
            self._failures[slot] += 1
            if self._failures[slot] >= _CHANCES and self.obstacle:
                self._obstacles[slot] = self.obstacle
        self._suspects = []
