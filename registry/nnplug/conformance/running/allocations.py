"""Finding memory that is not given back: by an allocator, or by those who take from it."""

import contextlib
import functools
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Final
from unittest import mock

from nnplug.conformance.cases import CaseFailedError, Kind
from nnplug.isolation.serving import heartbeat
from nnplug.output.wording import size as spelled
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import BackendFactories
from nnplug_spec import ICustomAllocator

_BLOCK_SIZES: Final = (1 << 20, 1 << 16, 1 << 12)
_ROUNDS: Final = 128
"""More blocks than a pool or a queue of deferred frees holds."""
_STRETCHES: Final = 8


def require_blocks_are_reclaimed(allocator: ICustomAllocator, alignment: int) -> None:
    """Take and free one block after another. A memory must neither run out nor keep growing."""

    def cycle(size: int, rounds: int) -> None:
        heartbeat()
        for _ in range(rounds):
            allocator.free(allocator.allocate(size, alignment))

    for size in _BLOCK_SIZES:
        with contextlib.suppress(Exception):  # A small memory has no block of this size.
            cycle(size, 1)
            break
    blocks = f"blocks of {spelled(size)}, each freed before the next,"
    tracemalloc.start()
    try:
        for stretch in range(_STRETCHES):
            before, _ = tracemalloc.get_traced_memory()
            try:
                cycle(size, _ROUNDS)
            except Exception as error:
                raise CaseFailedError(Kind.LEAK, f"{blocks} exhaust it: {error}") from error
            kept = tracemalloc.get_traced_memory()[0] - before
            if stretch and kept > size * _ROUNDS // 2:
                raise CaseFailedError(Kind.LEAK, f"{_ROUNDS} {blocks} leave {spelled(kept)} in use")
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def counting_blocks(backend: Backend) -> Iterator[Callable[[], int]]:
    """Yield a function that gives how many blocks of the backend's allocators are not yet freed.

    Each context has factories of its own, so it is their allocators' classes that are watched. One
    with no `free` leaves its blocks to the garbage collector, and is not counted.
    """
    calls: Counter[str] = Counter()

    def counted(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            calls[name] += 1
            return result

        return call

    kinds = {type(f.allocator) for f in BackendFactories([backend]).factories if f.allocator}
    with contextlib.ExitStack() as patches:
        for kind in (kind for kind in kinds if kind.free is not ICustomAllocator.free):
            for name in ("allocate", "free"):
                method = counted(getattr(kind, name), name)
                patches.enter_context(mock.patch.object(kind, name, method))
        yield lambda: calls["allocate"] - calls["free"]
