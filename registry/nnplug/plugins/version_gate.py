"""Keeping from a plugin whatever arrived in the contract after the version it was written for."""

import enum
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import attrs

import nnplug_spec
from nnplug.versioning.catalogue import snapshot_path
from nnplug.versioning.dump import default_of, spell
from nnplug.versioning.snapshot import Snapshot
from nnplug_spec import API_VERSION, BackendVersion, Declined, Node


@functools.cache
def novelties_since(version: BackendVersion) -> "Novelties":
    """Return what this host has and that version had not."""
    return Novelties(Snapshot.read(snapshot_path(API_VERSION)), version)


def member_of(instance: object, name: str, version: BackendVersion) -> Any:
    """Read a member of an object that a plugin for this version made.

    If the member arrived later, whatever the plugin has under that name means something else, so
    the contract's default is read. `python -m nnplug.api check` refuses any other way to it.
    """
    if version < API_VERSION:
        for cls in type(instance).__mro__:
            is_contract = vars(nnplug_spec).get(cls.__name__) is cls
            if is_contract and f"{cls.__name__}.{name}" in novelties_since(version):
                default = inspect.getattr_static(cls, name)
                return default.__get__(instance, cls) if hasattr(default, "__get__") else default
    return getattr(instance, name)


class Novelties:
    """The classes and members that one older version has never heard of."""

    def __init__(self, snapshot: Snapshot, known: BackendVersion) -> None:
        self._known = known
        self._arrivals = {
            path: symbol.since for path, symbol in snapshot.symbols.items() if symbol.since > known
        }

    def __contains__(self, path: str) -> bool:
        return path in self._arrivals

    def refusal(self, node: Node) -> Declined | None:
        """Decline a node that holds any of them. A new field at its default changes nothing."""
        values = (node.layer, *(tensor.info for tensor in node.inputs + node.outputs))
        for path, shown in self._in(values):
            return Declined(
                f"{shown} arrived in API {self._arrivals[path].dotted}, and the plugin was "
                f"written for {self._known.dotted}"
            )
        return None

    def _in(self, value: object) -> Iterator[tuple[str, str]]:
        kind = type(value)
        if kind.__name__ in self._arrivals:
            yield kind.__name__, kind.__name__
        elif isinstance(value, enum.Enum):
            if (path := f"{kind.__name__}.{value.name}") in self._arrivals:
                yield path, path
        elif isinstance(value, tuple | list):
            for item in value:
                if not isinstance(item, int | float):
                    yield from self._in(item)
        elif attrs.has(kind):
            for field in attrs.fields(kind):
                path, held = f"{kind.__name__}.{field.name}", getattr(value, field.name)
                if path not in self._arrivals:
                    yield from self._in(held)
                elif spell(held) != default_of(field):
                    yield path, f"{path} (here {spell(held):.40})"
