"""The plans that one network keeps, and what its backends are told about them."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

from nnplug.execution.collector import without_full_collections
from nnplug.execution.pool import ContextPool
from nnplug.execution.room import SessionsHoldMemoryError
from nnplug.execution.weights import SharedWeights
from nnplug.plugins.backend import Backend
from nnplug_spec import Error

_network_ids = itertools.count(1)


class PlanCache:
    """Keeps the most recently used plans, each with its pool of execution contexts."""

    def __init__(self, max_plans: int) -> None:
        self._max_plans = max_plans
        self._pools: OrderedDict[Hashable, ContextPool] = OrderedDict()
        # Two locks, so that a slow compile holds up no run whose plan is ready.
        self._lock = threading.Lock()
        self._building = threading.RLock()
        self._id = next(_network_ids)
        self._told: list[Backend] = []
        self._loaded: list[Backend] = []
        self._closed = False
        self.weights = SharedWeights()
        self.latest: ContextPool | None = None
        """The pool last bound or run. Another thread may close it at any time."""

    def get(self, key: Hashable, make: Callable[[], ContextPool], *, bind: bool) -> ContextPool:
        """Return the pool under this key, making it if need be. `bind` gives it a context."""
        pool = self._find(key)
        if pool is None or (bind and not pool.is_loaded):
            with self._building, without_full_collections():
                pool = self._find(key) or self._add(key, make())
                if bind and not pool.is_loaded:
                    self._load(pool)
        if bind:
            self.latest = pool
        return pool

    def drop(self, backend: Backend) -> None:
        """Close the plans that use this backend."""
        with self._building:
            for key in [key for key, pool in list(self._pools.items()) if backend in pool.backends]:
                self.discard(key)

    def discard(self, key: Hashable) -> None:
        """Close the plan under this key, if there is one and no session's cache lies in it."""
        with self._building:
            with self._lock:
                if key not in self._pools or not self._pools[key].retire():
                    return
                pool = self._pools.pop(key)
                if pool is self.latest:
                    self.latest = None
            pool.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._pools

    def __iter__(self) -> Iterator[Hashable]:
        with self._lock:
            return iter(list(self._pools))

    @property
    def is_full(self) -> bool:
        """Whether a new plan would push an old one out."""
        return len(self._pools) >= self._max_plans

    def require_open(self) -> None:
        """Raise if the network is closed."""
        if self._closed:
            raise Error("the network is closed. Load the model again.")

    def close(self) -> None:
        """Release every plan, between the backends' two unload calls."""
        with self._building, contextlib.ExitStack() as stack:
            with self._lock:
                self._closed, self.latest = True, None
            for backend in self._told:
                stack.callback(self._tell, backend, "after_unload_network")
            for pool in self._pools.values():
                stack.callback(pool.close)
            for backend in self._told:
                stack.callback(self._tell, backend, "before_unload_network")
            self._told = []
            self._pools.clear()

    def _find(self, key: Hashable) -> ContextPool | None:
        with self._lock:
            self.require_open()
            if key not in self._pools:
                return None
            self._pools.move_to_end(key)
            return self._pools[key]

    def _add(self, key: Hashable, pool: ContextPool) -> ContextPool:
        with self._lock:
            older = list(self._pools)
            self._pools[key] = pool
        for other in older:
            if len(self._pools) > self._max_plans:
                self.discard(other)
        return pool

    def _load(self, pool: ContextPool) -> None:
        for backend in pool.backends:
            if backend not in self._told:
                self._tell(backend, "before_load_network")
                self._told.append(backend)
        # A session that has outgrown its plan gives up its old context only once it has this pool.
        with contextlib.suppress(SessionsHoldMemoryError), pool.borrow():
            pass
        for backend in pool.backends:
            if backend not in self._loaded:
                self._tell(backend, "after_load_network")
                self._loaded.append(backend)
        pool.is_loaded = True

    def _tell(self, backend: Backend, event: str) -> None:
        with backend.guard(event):
            getattr(backend.context, event)(self._id)
