"""One copy of each constant, and of what backends make of it, for all the plans of a network."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from attrs import define, field

from nnplug.graphs.sharing import same_bytes

_T = TypeVar("_T")


@define(eq=False)
class _Entry:
    value: Any
    cleanup: contextlib.ExitStack
    users: set[object] = field(factory=set)


class SharedWeights:
    """Keeps each value until the last plan that has asked for it lets go."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Workloads may ask as they run, and so from several threads."""
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, user: object, key: Hashable, make: Callable[[contextlib.ExitStack], _T]) -> _T:
        """Return the value under this key. `make` is given a stack for what must undo it."""
        with self.lock:
            if key not in self._entries:
                with contextlib.ExitStack() as cleanup:
                    value = make(cleanup)
                    self._entries[key] = _Entry(value, cleanup.pop_all())
            self._entries[key].users.add(user)
            found: _T = self._entries[key].value
            return found

    def release(self, user: object) -> None:
        """Let go of all that one user has asked for."""
        with self.lock, contextlib.ExitStack() as stack:
            for key, entry in list(self._entries.items()):
                entry.users.discard(user)
                if not entry.users:
                    stack.push(self._entries.pop(key).cleanup)


class Prepared(dict[Hashable, Any]):
    """What `WorkloadInfo.shared` has made for one node of one plan.

    The contract ties such a value to its node, so it may depend on the node's shapes or refer to
    its plan's memory. Each plan therefore makes its own, and then keeps an earlier plan's in its
    place only if both are plain arrays of the same bytes.
    """

    def __init__(self, by_plan: list["Prepared"]) -> None:
        self._by_plan = by_plan
        by_plan.append(self)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if _is_plain(value):
            earlier = (other[key] for other in self._by_plan if key in other)
            value = next((v for v in earlier if _is_plain(v) and _are_alike(v, value)), value)
        super().__setitem__(key, value)

    def withdraw(self) -> None:
        """Offer this plan's values to no further plan."""
        self._by_plan[:] = [other for other in self._by_plan if other is not self]
        self.clear()


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is not np.ndarray:
        return type(value) is bytes
    # A view into more memory than its own may be one of a plan's arena.
    owner = value.base if isinstance(value.base, np.ndarray) else value
    return owner.flags.owndata and owner.nbytes == value.nbytes and not value.dtype.hasobject


def _are_alike(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_are_alike, a, b))
    if type(a) is bytes:
        return bool(a == b)
    return (a.shape, a.dtype, a.strides) == (b.shape, b.dtype, b.strides) and same_bytes(a, b)
