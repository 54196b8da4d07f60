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
    its tensors. Only plain arrays are therefore shared between plans: without a second call where
    the node is the same in every respect, and otherwise if the bytes turn out equal.
    """

    def __init__(self, earlier: dict[Hashable, list[tuple[object, Any]]], form: object) -> None:
        self._earlier = earlier
        self._form = form

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key):
            for form, value in self._earlier.get(key, ()):
                if form == self._form:
                    super().__setitem__(key, value)
        return super().__contains__(key)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if _is_plain(value):
            others = self._earlier.setdefault(key, [])
            value = next((other for _, other in others if _are_alike(other, value)), value)
            others.append((self._form, value))
        super().__setitem__(key, value)

    def withdraw(self) -> None:
        """Offer this plan's values to no further plan."""
        for others in self._earlier.values():
            others[:] = [pair for pair in others if pair[0] is not self._form]
        self.clear()


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) is bytes or (type(value) is np.ndarray and not value.dtype.hasobject)


def _are_alike(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_are_alike, a, b))
    if type(a) is bytes:
        return bool(a == b)
    return (a.shape, a.dtype, a.strides) == (b.shape, b.dtype, b.strides) and same_bytes(a, b)
