"""The payloads and shared values of one backend that must be released."""

import contextlib
import threading

from nnplug.plugins.guard import Guard
from nnplug_spec import IDeviceResource


class Resources:
    """Releases each `IDeviceResource` once, when the last of its owners lets go."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        # By `id`, since a plugin's class may compare by value.
        self._held: dict[int, tuple[IDeviceResource, set[object]]] = {}
        # Reentrant, since the garbage collector may close a network at any line.
        self._lock = threading.RLock()

    def hold(self, owner: object, value: object) -> None:
        """Record that `owner` uses the value. One that is no resource is ignored."""
        if isinstance(value, IDeviceResource):
            with self._lock:
                self._held.setdefault(id(value), (value, set()))[1].add(owner)

    def release(self, owner: object) -> None:
        """Release what only this owner holds, newest first, even if one release fails."""
        with contextlib.ExitStack() as stack, self._lock:
            for key, (resource, owners) in list(self._held.items()):
                owners.discard(owner)
                if not owners and key in self._held:
                    del self._held[key]
                    stack.callback(self._release, resource)

    def close(self) -> None:
        """Release all that is left."""
        with contextlib.ExitStack() as stack, self._lock:
            held, self._held = self._held, {}
            for resource, _ in held.values():
                stack.callback(self._release, resource)

    def _release(self, resource: IDeviceResource) -> None:
        with self._guard:
            resource.release()
