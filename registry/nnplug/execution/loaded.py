"""A loaded model: it finds the plan for each run's inputs, and carries the model's state."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnplug import pipeline
from nnplug.errors import BackendError, InputError
from nnplug.execution.activity import Activity
from nnplug.execution.buffers import Buffer, gather_inputs, on_host
from nnplug.execution.context import ExecutionContext, Outputs
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.graphs.model import Model
from nnplug.graphs.probe import ValueNeededError
from nnplug.graphs.signature import check_shapes
from nnplug.planning.preferences import warn_of_fallback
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
        self.settings = settings
        self.activity = activity
        self.plans = PlanCache(settings.max_plans)
        self.deciding: tuple[str, ...] = ()
        """The inputs whose values have been found to decide the structure."""
        self.is_fixed = False
        """Whether `plans.latest` serves every input of the right shape."""
        self._model: Model | None = model
        self._shapes = shapes
        self._reference = reference
        self._state = [state.initial for state in model.states]
        self._state_lock = threading.Lock()

    def prepare(self) -> None:
        """Plan and bind now if the shapes are known, so that faults and compiling come at load."""
        if None not in self._shapes:
            with self.activity, contextlib.suppress(ValueNeededError):
                self._pool([shape for shape in self._shapes if shape is not None], None, bind=True)

    def current_pool(self, *, bind: bool) -> ContextPool:
        """The pool of the last run, or else the one for the shapes known at load."""
        if pool := self.plans.latest:
            return pool
        for spec, shape in zip(self.inputs, self._shapes, strict=True):
            if shape is None:
                raise InputError(
                    f'there is no plan yet: the input "{spec.name}" is {spec}. Give its shape '
                    "at load, or run the network first."
                )
        try:
            return self._pool([s for s in self._shapes if s is not None], None, bind=bind)
        except ValueNeededError as error:
            raise InputError(f"there is no plan yet: {error}. Run the network first.") from None

    def pool_for(self, buffers: Sequence[Buffer], *, bind: bool = True) -> ContextPool:
        """The pool that runs these inputs."""
        by_name = {spec.name: buffer for spec, buffer in zip(self.inputs, buffers, strict=True)}
        return self._pool([tuple(buffer.shape) for buffer in buffers], by_name, bind=bind)

    def run(
        self, pool: ContextPool, buffers: Sequence[Buffer], given: Mapping[str, Buffer]
    ) -> Outputs:
        """Run once, and advance the state."""
        if not self.states:
            return pool.run(buffers, given)
        with self._state_lock:
            results = pool.run([*buffers, *self._state], given)
            self._state = [results.pop(state.output) for state in self.states]
            return results

    @contextlib.contextmanager
    def borrow_context(
        self, inputs: Mapping[str, Any], *, profiled: bool
    ) -> Iterator[tuple[ExecutionContext, list[Buffer]]]:
        """Lend a context and the buffers to run it on, for tools. The state does not advance."""
        buffers = gather_inputs(self.inputs, inputs)
        with self.activity, self.pool_for(buffers).borrow(profiled=profiled) as context:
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
            self._model = None

    def _pool(
        self, shapes: Sequence[Shape], buffers: Mapping[str, Buffer] | None, *, bind: bool
    ) -> ContextPool:
        """Without `buffers`, raise `ValueNeededError` if an input's value decides the structure."""
        while True:
            if self.deciding and buffers is None:
                raise ValueNeededError(self.deciding)
            values = {name: on_host(buffers[name]) for name in self.deciding if buffers}
            key = *shapes, *((value.dtype.str, value.tobytes()) for value in values.values())
            try:
                pool = self.plans.get(key, functools.partial(self._plan, shapes, values), bind=bind)
            except ValueNeededError as needed:
                if not (more := [name for name in needed.inputs if name not in values]):
                    raise
                if state := set(more).difference(spec.name for spec in self.inputs):
                    raise InputError(f"the state {min(state)} decides the structure") from None
                self.deciding = tuple(dict.fromkeys([*self.deciding, *more]))
            except BackendError as error:
                self._fall_back(error)
            else:
                if bind and not values and all(s.static_shape is not None for s in self.inputs):
                    # No other plan can come, and the model's weights may be a second copy.
                    self._model, self.is_fixed = None, True
                return pool

    def _plan(self, shapes: Sequence[Shape], values: Mapping[str, Array]) -> ContextPool:
        check_shapes(self.inputs, {s.name: n for s, n in zip(self.inputs, shapes, strict=True)})
        assert self._model is not None, "a fixed network has a plan for the only valid shapes"
        settings = self.settings
        arguments = self._model, shapes, values, settings, self._reference.fold
        prepare = functools.partial(pipeline.prepare_graph, *arguments)
        return ContextPool(*pipeline.plan_model(prepare, settings), settings)

    def _fall_back(self, error: BackendError) -> None:
        """Go on without a backend that the caller never asked for, or else raise its error."""
        backend = self.settings.dispensable
        if backend is None or backend.id != error.backend:
            raise error
        self.settings = self.settings.without(backend, f"it failed: {error.problem}")
        self.plans.drop(backend)
        warn_of_fallback(error, self._reference.backend)
