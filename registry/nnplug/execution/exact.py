"""Plans for just the shapes of one run, and for the values that decide the model's structure."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from attrs import evolve

from nnplug import pipeline
from nnplug.errors import BackendError, InputError
from nnplug.execution.buffers import Buffer, on_host
from nnplug.execution.plan_cache import PlanCache
from nnplug.execution.pool import ContextPool
from nnplug.graphs.model import Model
from nnplug.graphs.probe import ValueNeededError
from nnplug.graphs.signature import check_shapes
from nnplug.planning.preferences import warn_of_fallback
from nnplug.planning.settings import Settings
from nnplug.plugins.reference import Reference
from nnplug_spec import Array, Shape

Inputs = Mapping[str, Buffer]


class ExactPlans:
    """Makes such plans as they are asked for. It holds the model and the settings."""

    def __init__(
        self, model: Model, settings: Settings, reference: Reference, plans: PlanCache
    ) -> None:
        self.model: Model | None = model
        self.settings = settings
        self.reference = reference
        self.deciding: tuple[str, ...] = ()
        """The inputs whose values have been found to decide the structure."""
        self._specs = model.inputs
        self._plans = plans

    def holds(self, shapes: Sequence[Shape], inputs: Inputs) -> bool:
        """Whether the plan for these inputs has been made already."""
        return _key(shapes, self._values(inputs)) in self._plans

    def pool(
        self,
        shapes: Sequence[Shape],
        inputs: Inputs | None,
        *,
        bind: bool,
        explain: Callable[[], str | None] = lambda: None,
    ) -> ContextPool:
        """Return the pool. `explain` is asked, once a new plan is made, why it is not padded.

        Without `inputs`, this raises `ValueNeededError` if a value decides the structure.
        """
        while True:
            values = self._values(inputs)
            make = functools.partial(self._plan, shapes, values, explain)
            try:
                return self._plans.get(_key(shapes, values), make, bind=bind)
            except ValueNeededError as needed:
                if not (more := [name for name in needed.inputs if name not in values]):
                    raise
                if state := set(more).difference(spec.name for spec in self._specs):
                    raise InputError(f"the state {min(state)} decides the structure") from None
                self.deciding = tuple(dict.fromkeys([*self.deciding, *more]))
            except BackendError as error:
                self._fall_back(error)

    def _values(self, inputs: Inputs | None) -> dict[str, Array]:
        if self.deciding and inputs is None:
            raise ValueNeededError(self.deciding)
        return {name: on_host(inputs[name]) for name in self.deciding if inputs}

    def _plan(
        self,
        shapes: Sequence[Shape],
        values: Mapping[str, Array],
        explain: Callable[[], str | None],
    ) -> ContextPool:
        check_shapes(self._specs, {s.name: n for s, n in zip(self._specs, shapes, strict=True)})
        assert self.model is not None, "a fixed network has a plan for the only valid shapes"
        settings = self.settings
        arguments = self.model, shapes, values, settings, self.reference.fold
        prepare = functools.partial(pipeline.prepare_graph, *arguments)
        plan, backends = pipeline.plan_model(prepare, settings)
        plan = evolve(plan, exact_reason=explain())
        return ContextPool(plan, backends, settings, self._plans.weights)

    def _fall_back(self, error: BackendError) -> None:
        """Go on without a backend that the caller never asked for, or else raise its error."""
        backend = self.settings.dispensable
        if backend is None or backend.id != error.backend:
            raise error
        self.settings = self.settings.without(backend, f"it failed: {error.problem}")
        self._plans.drop(backend)
        warn_of_fallback(error, self.reference.backend)


def _key(shapes: Sequence[Shape], values: Mapping[str, Array]) -> Hashable:
    return *shapes, *((value.dtype.str, value.tobytes()) for value in values.values())
