"""Putting off a `close` that interrupts the very call that it would have to wait for."""

import contextlib
import threading
from collections.abc import Callable


class Activity(threading.local):
    """A `with` block around each call into a runtime's networks. Each thread has its own count.

    A signal handler runs on the thread that it interrupts, which may be in the middle of a run.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._pending: list[Callable[[], object]] = []

    def when_idle(self, close: Callable[[], object]) -> None:
        """Call `close` now, or else as this thread leaves its outermost block."""
        if self._depth:
            self._pending.append(close)
        else:
            with self:
                close()

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._pending and not self._depth:
            pending, self._pending = self._pending, []
            with self, contextlib.ExitStack() as stack:
                for close in reversed(pending):
                    stack.callback(close)
