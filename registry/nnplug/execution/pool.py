"""A plan's execution contexts, one for each run in progress."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from nnplug.errors import BackendError
from nnplug.execution.buffers import Buffer
from nnplug.execution.constants import Constants
from nnplug.execution.context import ExecutionContext, Outputs
from nnplug.execution.room import SessionsHoldMemoryError, is_out_of_memory
from nnplug.execution.weights import SharedWeights
from nnplug.plan import Plan
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.settings import Settings
from nnplug.plugins.backend import Backend, release_resources
from nnplug_spec import Error, Shape

_IDLE_BYTES: Final = 16 << 20

_Ticket: TypeAlias = tuple[object, int]
"""One use of a context, and the thread that it belongs to."""


class PoolClosedError(Error):
    """The pool was closed, with its network or to make room for another plan."""


class ContextPool:
    """Binds contexts as concurrent runs need them, up to a bound. Further runs wait their turn.

    Where a device has no room for another context, a run waits for one of this pool's. If there
    is none, the runtime's other pools give their memory back, and bind again when they next run.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        backends: Sequence[Backend],
        settings: Settings,
        weights: SharedWeights,
    ) -> None:
        self.blueprint = blueprint
        self.plan = Plan(blueprint)
        self.backends = backends
        self.is_loaded = False
        self.expected: Sequence[tuple[str, Shape, np.dtype[Any]]] | None = None
        """Each input's name, shape and type, once a run has shown that they alone lead here."""
        self._limit = settings.max_contexts
        self._settings = settings
        self._constants = Constants(backends, weights)
        self._idle: list[ExecutionContext] = []
        self._busy: dict[_Ticket, ExecutionContext | None] = {}
        self._leased: set[ExecutionContext] = set()
        self._using: set[object] = set()
        self._waiting = 0
        self._closed = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        # One at a time, so that shared constants are prepared once.
        self._binding = threading.Lock()
        self._is_paused = False
        settings.neighbours.add(self)

    def run(self, inputs: Sequence[Buffer], outputs: Mapping[str, Buffer]) -> Outputs:
        """Run on a free context. One whose run fails is thrown away, as its state is unknown."""
        # Ctrl-C can come between any two lines, so the ticket exists before anything is taken.
        ticket = object(), threading.get_ident()
        try:
            results = self._take(ticket).run(inputs, outputs)
            self._give_back(ticket)
        except BaseException:
            self._discard(ticket)
            raise
        return results

    @contextlib.contextmanager
    def borrow(self, *, profiled: bool = False) -> Iterator[ExecutionContext]:
        """Hold a context for a while. A profiled one is made for the occasion."""
        ticket = object(), threading.get_ident()
        try:
            yield self._take(ticket, profiled)
            if not profiled:
                self._give_back(ticket)
        finally:
            self._discard(ticket)

    def lease(self) -> ExecutionContext:
        """Hand a session a context to keep between runs. It does not count against the bound."""
        ticket = object(), threading.get_ident()
        try:
            context = self._take(ticket)
            with self._lock:
                self._require_open()  # It may have made way for another plan meanwhile.
                self._leased.add(context)
                self._busy[ticket] = None
        finally:
            self._discard(ticket)
        return context

    @contextlib.contextmanager
    def using_lease(self) -> Iterator[None]:
        """Keep the pool from closing while a session works on its context."""
        ticket = object()
        try:
            with self._lock:
                self._require_open()
                self._using.add(ticket)
            yield
        finally:
            with self._lock:
                self._using.discard(ticket)
                self._changed.notify_all()

    def end_lease(self, context: ExecutionContext, *, is_sound: bool) -> None:
        """Take a session's context back. One whose caches are large is closed, to free them."""
        ends = self.blueprint.inputs
        is_small = sum(end.tensor.info.nbytes for end in ends if end.is_resident) <= _IDLE_BYTES
        with self._lock:
            if context not in self._leased:
                return
            self._leased.remove(context)
            if is_sound and not self._idle and is_small:
                self._idle.append(context)
                return
        with contextlib.suppress(*(() if is_sound else (Error,))):
            context.close()

    def retire(self) -> bool:
        """Accept no more runs, unless a session holds a context. Return whether it does so."""
        with self._lock:
            self._closed = self._closed or not self._leased
            return self._closed

    def close(self) -> None:
        """Wait for the runs in progress, then release everything."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            self._wait_until(lambda: not (self._busy or self._using or self._is_paused))
            idle, self._idle, self._leased = [*self._idle, *self._leased], [], set()
        with contextlib.ExitStack() as stack:
            stack.callback(release_resources, self.blueprint.owner, self.backends)
            stack.callback(self._constants.close)
            for context in idle:
                stack.callback(context.close)

    @contextlib.contextmanager
    def _making_way(self, *, keep_weights: bool) -> Iterator[None]:
        """Wait for other threads' runs, free what lies idle, and start no run inside the block."""
        thread = threading.get_ident()
        try:
            with self._lock:
                self._is_paused = True
                self._wait_until(lambda: all(owner == thread for _, owner in self._busy))
                idle, self._idle = self._idle, []
                is_used = keep_weights or self._busy or self._leased
            with contextlib.ExitStack() as stack:
                if not is_used:
                    stack.callback(self._constants.close)
                for context in idle:
                    stack.callback(context.close)
            yield
        finally:
            with self._lock:
                self._is_paused = False
                self._changed.notify_all()

    def _take(self, ticket: _Ticket, profiled: bool = False) -> ExecutionContext:
        while True:
            try:
                return self._find_or_bind(ticket, profiled)
            except BackendError as error:
                self._discard(ticket)
                if not is_out_of_memory(error):
                    raise
                if (profiled or not self._settle_for_existing(ticket)) and (
                    context := self._take_from_others(ticket, profiled, error)
                ):
                    return context

    def _settle_for_existing(self, ticket: _Ticket) -> bool:
        """Allow only as many runs as this pool has contexts. Return whether it has any."""
        with self._lock:
            running = [
                other for other, held in self._busy.items() if held and other[1] != ticket[1]
            ]
            count = len(running) + len(self._idle)
            self._limit = count or self._limit
        return count > 0

    def _take_from_others(
        self, ticket: _Ticket, profiled: bool, error: BackendError
    ) -> ExecutionContext | None:
        """Have the pools that share a backend make way, one more at a time, until a bind works.

        Return None if another thread has meanwhile bound a context here, which can be waited for.
        """
        neighbours = self._settings.neighbours
        with neighbours.turn, contextlib.ExitStack() as paused:
            others = [p for p in neighbours if p is not self and {*p.backends} & {*self.backends}]
            for pool in [self] * profiled + others:
                paused.enter_context(pool._making_way(keep_weights=pool is self))
                try:
                    return self._find_or_bind(ticket, profiled, has_turn=True)
                except BackendError as again:
                    self._discard(ticket)
                    if not is_out_of_memory(error := again):
                        raise
                if not profiled and self._settle_for_existing(ticket):
                    return None
        if any(pool._leased for pool in [self, *others]):
            raise SessionsHoldMemoryError.of(error) from error
        raise error

    def _find_or_bind(
        self, ticket: _Ticket, profiled: bool, *, has_turn: bool = False
    ) -> ExecutionContext:
        with self._lock:
            if not self._busy:
                self._limit = self._settings.max_contexts  # There may be more room by now.
            if not has_turn and (len(self._busy) >= self._limit or self._is_paused):
                self._wait_until(
                    lambda: (len(self._busy) < self._limit and not self._is_paused) or self._closed
                )
            self._require_open()
            context = self._busy[ticket] = self._idle.pop() if self._idle and not profiled else None
        if context is None:
            with self._binding:
                context = self._busy[ticket] = ExecutionContext(
                    self.blueprint,
                    self.backends,
                    self._constants,
                    self._settings.limits,
                    profiled=profiled,
                    progress=self._settings.progress,
                    announcer=self._settings.announcer,
                )
        return context

    def _give_back(self, ticket: _Ticket) -> None:
        with self._lock:
            if context := self._busy.pop(ticket):
                self._idle.append(context)
            if self._waiting:
                self._changed.notify_all()

    def _discard(self, ticket: _Ticket) -> None:
        """Close the ticket's context, unless it has been given back."""
        try:
            if context := self._busy.get(ticket):
                # A backend that just failed may fail again. The first error is the one to show.
                with contextlib.suppress(Error):
                    context.close()
        finally:
            with self._lock:
                self._busy.pop(ticket, None)
                self._changed.notify_all()

    def _require_open(self) -> None:
        if self._closed:
            raise PoolClosedError("the network was closed, or this plan made way for another.")

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._waiting += 1
        try:
            self._changed.wait_for(condition)
        finally:
            self._waiting -= 1
