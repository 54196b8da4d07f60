"""Keeping from a plugin whatever arrived in the contract after the version it was written for.

An older plugin may already use the name of a member that was added later. So the host reads such
members only through `member_of`, which `python -m nnplug.api check` enforces. Two more rules hold
for changing the contract:

- A new private member of an interface begins with two underscores, so no subclass can replace it.
- A new keyword for short-form functions goes only to plugins that declare its version.
"""

import enum
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import attrs

import nnplug_spec
from nnplug_spec import API_VERSION, BackendVersion, Declined, Node
from nnplug_spec.constraints import show


class VersionGate:
    """The classes and members that one version lacks, each with the version that brought it."""

    def __init__(self, version: BackendVersion, arrivals: Mapping[str, BackendVersion]) -> None:
        self._version = version
        self.arrivals = arrivals

    def refusal(self, node: Node) -> Declined | None:
        """Decline a node that holds any of them. A new field at its default changes nothing."""
        values = (node.layer, *(tensor.info for tensor in node.inputs + node.outputs))
        for path, shown in self._found_in(values) if self.arrivals else ():
            return Declined(
                f"{shown} arrived in API {self.arrivals[path].dotted}, and the plugin was "
                f"written for {self._version.dotted}"
            )
        return None

    def _found_in(self, value: object) -> Iterator[tuple[str, str]]:
        kind = type(value)
        if kind.__name__ in self.arrivals:
            yield kind.__name__, kind.__name__
        elif isinstance(value, enum.Enum):
            if (path := f"{kind.__name__}.{value.name}") in self.arrivals:
                yield path, path
        elif isinstance(value, tuple | list):
            for item in value:
                if not isinstance(item, int | float):
                    yield from self._found_in(item)
        elif attrs.has(kind):
            for field in attrs.fields(kind):
                path, held = f"{kind.__name__}.{field.name}", getattr(value, field.name)
                if path not in self.arrivals:
                    yield from self._found_in(held)
                elif held != _default(field):
                    yield path, f"{path} (here {show(held):.40})"


@functools.cache
def gate_for(version: BackendVersion) -> VersionGate:
    """Return the gate for plugins of this version, from the contract's own snapshot."""
    if version >= API_VERSION:
        return VersionGate(version, {})
    snapshot = resources.files(nnplug_spec) / "snapshots" / f"{API_VERSION.dotted}.json"
    symbols = json.loads(snapshot.read_bytes())["symbols"]
    since = {path: BackendVersion.parse(symbol["since"]) for path, symbol in symbols.items()}
    return VersionGate(version, {path: when for path, when in since.items() if when > version})


def member_of(instance: object, name: str, version: BackendVersion) -> Any:
    """Read a member of an object that a plugin for this version made.

    If the member arrived later, whatever the plugin has under that name means something else, so
    the contract's default is read. `python -m nnplug.api check` refuses any other way to it.
    """
    for cls in type(instance).__mro__:
        is_contract = vars(nnplug_spec).get(cls.__name__) is cls
        if is_contract and f"{cls.__name__}.{name}" in gate_for(version).arrivals:
            default = inspect.getattr_static(cls, name)
            return default.__get__(instance, cls) if hasattr(default, "__get__") else default
    return getattr(instance, name)


def _default(field: Any) -> object:
    default = field.default.factory() if hasattr(field.default, "factory") else field.default
    return field.converter(default) if field.converter and default is not attrs.NOTHING else default
