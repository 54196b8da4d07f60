"""Sparing Python's garbage collector while a model is planned."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 1 << 30
_lock = threading.Lock()
_saved: list[int] = []


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Put off the collections that walk every object of the process. Young ones go on.

    Planning makes many objects that all live on. They would set off such a walk again and again,
    and its cost is that of the whole program's heap.
    """
    with _lock:
        young, middle, old = gc.get_threshold()
        _saved.append(old)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*gc.get_threshold()[:2], _saved.pop())
