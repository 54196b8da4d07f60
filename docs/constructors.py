"""A griffe extension that shows attrs classes as they are called, in the reference pages."""

import enum
import importlib
import inspect
from typing import Any

import attrs
import griffe

_KINDS = {kind.name.upper(): kind for kind in griffe.ParameterKind}
_HOST_MADE = {"BackendRep", "BackendSetup", "Network", "WorkloadInfo"}


class Constructors(griffe.Extension):
    """attrs writes `__init__` at run time, so a reader of the source sees only `field(...)`."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Give the class its real signature, and each field its real default."""
        if cls.parent is None or not cls.parent.is_module:
            return
        for name in [name for name in cls.members if name.startswith("__")]:
            if name != "__init__" or cls.name in _HOST_MADE:
                cls.del_member(name)
        kind = getattr(importlib.import_module(cls.module.path), cls.name)
        if not attrs.has(kind):
            return
        defaults = {field.alias: _default(field) for field in attrs.fields(kind)}
        for name, member in cls.attributes.items():
            if name in defaults:
                member.value = defaults[name]
        if "__init__" in cls.members or cls.name in _HOST_MADE or not _is_constructed(kind):
            return
        parameters = [
            griffe.Parameter(p.name, kind=_KINDS[p.kind.name], default=defaults.get(p.name))
            for p in inspect.signature(kind.__init__).parameters.values()
        ]
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )


def _is_constructed(kind: type) -> bool:
    """Whether users make it. Of the host's classes, they make only the settings."""
    return kind.__module__.startswith("nnplug_spec") or kind.__name__ in {"Limits", "Optimizations"}


def _default(field: "attrs.Attribute[Any]") -> str | None:
    default: Any = field.default
    if default is attrs.NOTHING:
        return None
    if isinstance(default, attrs.Factory):
        return "..." if default.takes_self else f"{default.factory.__name__}()"
    return str(default) if isinstance(default, enum.Enum) else repr(default)
