"""The plans of one network: one for each specialisation, within a bound."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

from nnplug.errors import InputError, within_memory
from nnplug.execution.pool import ContextPool
from nnplug.graphs.folding import Evaluate
from nnplug.graphs.probe import ValueNeededError
from nnplug.passes.rewriting import run_passes
from nnplug.passes.simplify import simplify
from nnplug.planning.planner import make_plan
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend
from nnplug.readers.model import Model
from nnplug.readers.specialize import check_shapes, specialize
from nnplug_spec import Array, Error, Shape

_network_ids = itertools.count(1)


class PlanCache:
    """Plans on demand and keeps the most recently used. It owns all that a network holds."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        evaluate: Evaluate,
        *,
        max_plans: int,
        max_contexts: int,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._model: Model | None = model
        self._inputs = model.inputs
        self.settings = settings
        self._evaluate = evaluate
        self._max_plans = max_plans
        self._max_contexts = max_contexts
        self._progress = progress
        self.deciding: list[str] = []
        """The inputs whose values have been found to decide the structure."""
        self._pools: OrderedDict[Hashable, ContextPool] = OrderedDict()
        # Two locks, so that a slow compile holds up no run whose plan is ready.
        self._lock = threading.Lock()
        self._building = threading.RLock()
        self._id = next(_network_ids)
        self._told: list[Backend] = []
        self._loaded: list[Backend] = []
        self._closed = False
        self.latest: ContextPool | None = None
        """The pool last bound or run. Another thread may close it at any time."""

    def pool(
        self, shapes: Sequence[Shape], value_of: Callable[[str], Array] | None, *, bind: bool
    ) -> ContextPool:
        """Return the pool for inputs of these shapes.

        `value_of` gives the value of an input that decides the structure. Without it, such a model
        raises `ValueNeededError`.
        """
        pool = self._find(shapes, self._values(value_of))
        if pool is None or (bind and not pool.is_loaded):
            with self._building:
                pool = self._find_or_add(shapes, value_of)
                if bind and not pool.is_loaded:
                    self._load(pool)
        if bind:
            self.latest = pool
        return pool

    @property
    def is_fixed(self) -> bool:
        """Whether `latest` serves every input of the right shape, and no other plan can come."""
        return self._model is None

    def require_open(self) -> None:
        """Raise if the network is closed."""
        if self._closed:
            raise Error("the network is closed. Load the model again.")

    def close(self) -> None:
        """Release every plan, between the backends' two unload calls."""
        with self._building, contextlib.ExitStack() as stack:
            with self._lock:
                self._closed, self.latest, self._model = True, None, None
            for backend in self._told:
                stack.callback(self._tell, backend, "after_unload_network")
            for pool in self._pools.values():
                stack.callback(pool.close)
            for backend in self._told:
                stack.callback(self._tell, backend, "before_unload_network")
            self._told = []
            self._pools.clear()

    def _values(self, value_of: Callable[[str], Array] | None) -> dict[str, Array]:
        deciding = tuple(self.deciding)
        if deciding and value_of is None:
            raise ValueNeededError(deciding)
        return {name: value_of(name) for name in deciding if value_of}

    def _find(self, shapes: Sequence[Shape], values: Mapping[str, Array]) -> ContextPool | None:
        key = _key(shapes, values)
        with self._lock:
            self.require_open()
            if key not in self._pools:
                return None
            self._pools.move_to_end(key)
            return self._pools[key]

    def _find_or_add(
        self, shapes: Sequence[Shape], value_of: Callable[[str], Array] | None
    ) -> ContextPool:
        while (pool := self._find(shapes, values := self._values(value_of))) is None:
            try:
                self._add(shapes, values)
            except ValueNeededError as needed:
                if not (more := [name for name in needed.inputs if name not in values]):
                    raise
                if state := set(more).difference(spec.name for spec in self._inputs):
                    raise InputError(f"the state {min(state)} decides the structure") from None
                self.deciding += more
        return pool

    @within_memory("planning the model")
    def _add(self, shapes: Sequence[Shape], values: Mapping[str, Array]) -> None:
        check_shapes(self._inputs, {s.name: n for s, n in zip(self._inputs, shapes, strict=True)})
        assert self._model is not None, "a fixed network has a plan for the only valid shapes"
        graph = specialize(
            self._model,
            shapes,
            values,
            self._evaluate,
            self.settings.limits,
            self.settings.is_claimed,
        )
        if self.settings.optimizations.simplify:
            graph = simplify(graph, self._evaluate)
        else:
            # Dead layers go even so, since a backend may count on each part having a result.
            graph = run_passes(graph, ())
        blueprint, backends = make_plan(graph, self.settings)
        pool = ContextPool(blueprint, backends, self._max_contexts, self._progress)
        with self._lock:
            self._pools[_key(shapes, values)] = pool
            is_full = len(self._pools) > self._max_plans
            evicted = self._pools.popitem(last=False)[1] if is_full else None
            if evicted is self.latest:
                self.latest = None
        if evicted:
            evicted.close()
        if not values and all(spec.static_shape is not None for spec in self._inputs):
            self._model = None  # Its weights may be a second copy of the plan's.

    def _load(self, pool: ContextPool) -> None:
        for backend in pool.backends:
            if backend not in self._told:
                self._tell(backend, "before_load_network")
                self._told.append(backend)
        with pool.borrow():
            pass
        for backend in pool.backends:
            if backend not in self._loaded:
                self._tell(backend, "after_load_network")
                self._loaded.append(backend)
        pool.is_loaded = True

    def _tell(self, backend: Backend, event: str) -> None:
        with backend.guard(event):
            getattr(backend.context, event)(self._id)


def _key(shapes: Sequence[Shape], values: Mapping[str, Array]) -> Hashable:
    return *shapes, *((value.dtype.str, value.tobytes()) for value in values.values())
