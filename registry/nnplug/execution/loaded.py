"""A loaded model: it chooses between an exact plan and a padded one, and carries the state."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnplug.errors import InputError
from nnplug.execution.activity import Activity
from nnplug.execution.buffers import Buffer, gather_inputs, gather_outputs
from nnplug.execution.context import ExecutionContext, Outputs
from nnplug.execution.exact import ExactPlans
from nnplug.execution.pairs import cache_pairs
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool, PoolClosedError
from nnplug.execution.staged import run_stages
from nnplug.execution.varying import VaryingLengths
from nnplug.graphs.model import Model
from nnplug.graphs.probe import ValueNeededError
from nnplug.plan import Plan
from nnplug.planning.settings import Settings
from nnplug.plugins.reference import Reference
from nnplug_spec import Array, Shape


class LoadedModel:
    """All that a `Network` holds. `shapes` are the inputs' shapes, as far as known at load."""

    def __init__(
        self,
        model: Model,
        shapes: Sequence[Shape | None],
        settings: Settings,
        reference: Reference,
        activity: Activity,
    ) -> None:
        self.inputs, self.outputs, self.states = model.inputs, model.outputs, model.states
        self.activity = activity
        self.plans = PlanCache(settings.max_plans)
        self._exact = ExactPlans(model, settings, reference, self.plans)
        self._varying = VaryingLengths(model, self._exact, self.plans, for_sessions=False)
        self.session_lengths = VaryingLengths(model, self._exact, self.plans, for_sessions=True)
        self._is_fixed = False
        """Whether the only pool that there can be has been bound."""
        self.on_close: Callable[[], None] = lambda: None
        self._names = [spec.name for spec in model.inputs]
        self._shapes = self._last_shapes = shapes
        self._has_run = False
        self._state = [state.initial for state in model.states]
        self._state_lock = threading.Lock()

    @property
    def settings(self) -> Settings:
        """The backends and switches that the model is planned with."""
        return self._exact.settings

    @property
    def deciding(self) -> tuple[str, ...]:
        """The inputs whose values have been found to decide the structure."""
        return self._exact.deciding

    def configure(self, settings: Settings) -> None:
        """Replace the settings, before any plan is made. Lengths with capacities vary at once."""
        self._exact.settings = settings
        if settings.capacities:
            lengths = self._varying.open_lengths
            self._varying.declare({s for s in lengths if lengths[s] in settings.capacities}, set())
            self._has_run = True

    def prepare(self) -> None:
        """Plan and bind now if the shapes are known, so that faults and compiling come at load."""
        if None not in self._shapes:
            with self.activity, contextlib.suppress(ValueNeededError):
                self._pool([shape for shape in self._shapes if shape is not None], None, bind=True)

    def current_plan(self) -> Plan:
        """The plan of the last run, or else the one for the shapes known at load."""
        return (self.plans.latest or self._known_pool(self._shapes, bind=False)).plan

    def pool_for_import(self) -> ContextPool:
        """The exact pool for the shapes of the last run, or else for those known at load."""
        pool = self.plans.latest
        if pool is None or pool.blueprint.capacities:
            return self._known_pool(self._last_shapes if pool else self._shapes, bind=True)
        return pool

    def plan_for(self, buffers: Sequence[Buffer]) -> Plan:
        """The exact plan for these inputs, unless a bundle has capacities for them."""
        if self.settings.capacities and (arrays := self._to_pad(buffers)) is not None:
            numbers = self._varying.numbers(arrays)
            if found := self._varying.step(numbers, arrays, frozenset(), bind=False):
                return found[1].pool.plan
        return self._exact_pool(buffers, bind=False).plan

    def survey_lengths(self, inputs: Mapping[str, Any]) -> dict[str, str | None]:
        """Name each length that the model leaves open, with why it cannot be padded, or None."""
        arrays = dict(
            zip(self._names, map(np.asarray, gather_inputs(self.inputs, inputs)), strict=True)
        )
        with self.activity:
            return self._varying.survey(arrays)

    def repeat(self, inputs: Mapping[str, Any]) -> Outputs | None:
        """The usual case, kept quick: run if these are plain arrays just like the last run's."""
        pool = self.plans.latest
        if pool is None or type(inputs) is not dict or len(inputs) != len(self._names):
            return None
        if (expected := pool.expected) is None:
            return None
        buffers: list[Buffer] = []
        for name, shape, dtype in expected:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            buffers.append(array)
        try:
            return pool.run(buffers, {})
        except PoolClosedError:
            return None

    def run(self, buffers: Sequence[Buffer], outputs: Mapping[str, Any] | None) -> Outputs:
        """Run once, and advance the state. `outputs` has the caller's buffers for some results."""
        if not self.states:
            return self._run(buffers, (), outputs)
        with self._state_lock:
            results = self._run(buffers, self._state, outputs)
            self._state = [results.pop(state.output) for state in self.states]
            return results

    def run_exactly(
        self,
        buffers: Sequence[Buffer],
        state: Sequence[Array],
        outputs: Mapping[str, Any] | None,
        varying: VaryingLengths | None = None,
    ) -> Outputs:
        """Run on the plan for just these shapes. `varying` is what has found no padded one."""
        while True:
            pool = self._exact_pool(buffers, varying=varying)
            if pool.expected is None and not (self.states or self.deciding):
                ends = zip(self.inputs, buffers, strict=True)
                pool.expected = [(s.name, tuple(x.shape), s.dtype.numpy) for s, x in ends]
            tensors = pool.blueprint.graph.outputs
            given = {} if outputs is None else gather_outputs(self.outputs, outputs, tensors)
            with contextlib.suppress(PoolClosedError):
                return pool.run([*buffers, *state], given)

    @contextlib.contextmanager
    def borrow_context(
        self, inputs: Mapping[str, Any], *, profiled: bool
    ) -> Iterator[tuple[ExecutionContext, list[Buffer]]]:
        """Lend an exact context and its buffers, for tools. The state does not advance."""
        buffers = gather_inputs(self.inputs, inputs)
        with self.activity, self._exact_pool(buffers).borrow(profiled=profiled) as context:
            yield context, [*buffers, *self._state]

    def reset_state(self) -> None:
        """Put the model's variables back to how they were at load."""
        with self._state_lock:
            self._state = [state.initial for state in self.states]

    def close(self) -> None:
        """Wait for the runs in progress, then release everything."""
        try:
            self.plans.close()
        finally:
            self._let_go_of_model()
            self.on_close()

    def _run(
        self, buffers: Sequence[Buffer], state: Sequence[Array], outputs: Mapping[str, Any] | None
    ) -> Outputs:
        if (arrays := self._to_pad(buffers)) is None:
            return self.run_exactly(buffers, state, outputs)
        self._last_shapes = [array.shape for array in arrays.values()]
        numbers = self._varying.numbers(arrays)
        arrays |= {each.input: value for each, value in zip(self.states, state, strict=True)}
        results = run_stages(self._varying, numbers, arrays, self.outputs, outputs)
        return results or self.run_exactly(buffers, state, outputs, self._varying)

    def _to_pad(self, buffers: Sequence[Buffer]) -> dict[str, Array] | None:
        """Return the inputs by name, unless their exact plan serves them."""
        arrays = {n: b for n, b in zip(self._names, buffers, strict=True) if type(b) is np.ndarray}
        # Memory that the caller has imported, or keeps on a device, is used where it lies.
        if len(arrays) < len(buffers) or self._is_fixed or not self.settings.optimizations.padding:
            return None
        shapes = [array.shape for array in arrays.values()]
        if not self._has_run:
            self._varying.note(self._varying.numbers(arrays))
            self._has_run = True
            return None
        is_declared = shapes == self._shapes and not self.deciding
        is_declared = is_declared or shapes in self.settings.exact_shapes
        return None if is_declared or self._exact.holds(shapes, arrays) else arrays

    def _exact_pool(
        self, buffers: Sequence[Buffer], *, bind: bool = True, varying: VaryingLengths | None = None
    ) -> ContextPool:
        inputs = dict(zip(self._names, buffers, strict=True))
        shapes = [tuple(buffer.shape) for buffer in buffers]
        if varying is None:
            return self._pool(shapes, inputs, bind=bind)
        return self._exact.pool(shapes, inputs, bind=bind, explain=varying.note_exact_plan)

    def _known_pool(self, shapes: Sequence[Shape | None], *, bind: bool) -> ContextPool:
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if shape is None:
                raise InputError(
                    f'there is no plan yet: the input "{spec.name}" is {spec}. Give its shape '
                    "at load, or run the network first."
                )
        try:
            return self._pool([shape for shape in shapes if shape is not None], None, bind=bind)
        except ValueNeededError as error:
            raise InputError(f"there is no plan yet: {error}. Run the network first.") from None

    def _pool(
        self, shapes: Sequence[Shape], inputs: Mapping[str, Buffer] | None, *, bind: bool
    ) -> ContextPool:
        pool = self._exact.pool(shapes, inputs, bind=bind)
        is_static = all(spec.static_shape is not None for spec in self.inputs)
        if (
            bind
            and is_static
            and not (self._is_fixed or self.deciding or cache_pairs(self.inputs, self.outputs))
        ):
            self._is_fixed = True
            self._let_go_of_model()  # No other plan can come, and its weights may be a second copy.
        return pool

    def _let_go_of_model(self) -> None:
        self._exact.model = None
        self._varying.forget()
        self.session_lengths.forget()
