"""Making a snapshot of the contract that is installed: `nnplug_spec.__all__`, and the hooks."""

import enum
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from attrs import evolve

import nnplug_spec
from nnplug.versioning.annotations import Annotations
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.signatures import PASSING
from nnplug.versioning.snapshot import HOOK_PREFIX, Kind, Parameter, Role, Snapshot, Symbol
from nnplug_spec import API_VERSION, LAYER_TYPES, Error, hooks
from nnplug_spec.deprecation import DEPRECATIONS, defined_in

# Who makes and who implements a class cannot be read from its definition.
_MADE_BY_HOST = {
    "BackendSetup",
    "ICompileCache",
    "IOnnxExporter",
    "ITensorHandleFactoryRegistry",
    "WorkloadInfo",
}
_CONSTRUCTED_BY_HOST = {"IBackendInternal", "ITensorHandleFactory"}
_GROWING_CONSTANTS = {"API_VERSION", "LAYER_TYPES"}
# Listed, since the other special methods that a class has depend on Python's and attrs' releases.
_PROTOCOLS = (
    *("add", "and", "array", "bool", "call", "contains", "enter", "eq", "exit", "float", "getattr"),
    *("getitem", "hash", "index", "init", "int", "iter", "len", "lt", "mul", "next", "or"),
    "setitem",
)


def dump(catalogue: Catalogue | None = None) -> Snapshot:
    """Describe the contract. Symbols that the previous snapshot lacks get the current version."""
    symbols = dict(_Reader().symbols())
    if unknown := sorted(DEPRECATIONS.keys() - symbols.keys()):
        raise Error(f"{unknown[0]} is marked as deprecated, but is not in the contract.")
    if early := sorted(path for path, mark in DEPRECATIONS.items() if mark.since > API_VERSION):
        raise Error(f"{early[0]} is marked as deprecated since a version later than API_VERSION.")
    earlier = (catalogue or Catalogue.shipped()).before(API_VERSION)
    before = earlier.symbols if earlier else {}
    dated = {}
    for path, symbol in symbols.items():
        owner, _, name = path.rpartition(".")
        marks = [path, *(f"{base}.{name}" for base in (symbols[owner].bases if owner else ()))]
        mark = next((DEPRECATIONS[each] for each in marks if each in DEPRECATIONS), None)
        dated[path] = _with_since(evolve(symbol, deprecated=mark), before.get(path))
    return Snapshot(API_VERSION, dated)


def _with_since(symbol: Symbol, before: Symbol | None) -> Symbol:
    known = {p.name: p.since for p in (before and before.parameters) or ()}
    return evolve(
        symbol,
        since=before.since if before else API_VERSION,
        parameters=symbol.parameters
        and tuple(evolve(p, since=known.get(p.name, API_VERSION)) for p in symbol.parameters),
    )


def spell(value: Any) -> str:
    """Format a default or a constant without `repr`, which changes between library releases."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return spell(value.tolist())
    if isinstance(value, type) or inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, tuple):
        return f"({', '.join(map(spell, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, set | frozenset):
        return f"set([{', '.join(sorted(map(spell, value)))}])"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{spell(k)}: {spell(v)}' for k, v in value.items()))}}}"
    fields = attrs.fields(kind) if attrs.has(kind) else ()
    spelt = {field: spell(getattr(value, field.name)) for field in fields}
    stated = [f"{f.alias}={text}" for f, text in spelt.items() if text != default_of(f)]
    return f"{kind.__name__}({', '.join(stated)})"


def default_of(field: Any) -> str | None:
    """Format the value that an attrs field has when none is given."""
    default = field.default
    if default is attrs.NOTHING:
        return None
    if hasattr(default, "takes_self"):
        return "..." if default.takes_self else spell(default.factory())
    return spell(default)


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == nnplug_spec.__name__


def _is_frozen(cls: type) -> bool:
    return inspect.getattr_static(cls, "__setattr__") is vars(_Frozen)["__setattr__"]


@attrs.frozen
class _Frozen:
    """attrs gives every frozen class the same `__setattr__`."""


def _role(cls: type) -> Role:
    if cls.__name__ in _MADE_BY_HOST:
        return Role.HOST
    if issubclass(cls, enum.Enum):
        return Role.ENUM
    if issubclass(cls, BaseException):
        return Role.ERROR
    if cls in LAYER_TYPES:
        return Role.LAYER
    is_open = inspect.isabstract(cls) or any(re.match("I[A-Z]", c.__name__) for c in cls.__mro__)
    return Role.INTERFACE if is_open and not attrs.has(cls) else Role.VALUE


class _Reader:
    def __init__(self) -> None:
        self._annotations = Annotations(Path(nnplug_spec.__file__).parent)
        self._public = {name: getattr(nnplug_spec, name) for name in nnplug_spec.__all__}

    def symbols(self) -> Iterator[tuple[str, Symbol]]:
        for name, value in self._public.items():
            written, is_alias = self._annotations.of_global(name)
            if is_alias:
                yield name, Symbol(Kind.ALIAS, type=written)
            elif inspect.isclass(value) and value.__name__ != name:
                yield name, Symbol(Kind.ALIAS, type=value.__name__)
            elif inspect.isclass(value):
                yield name, self._class(value)
                yield from ((f"{name}.{key}", each) for key, each in self._members(value).items())
            elif inspect.isfunction(value):
                yield name, self._callable(Kind.FUNCTION, value, skip=0)
            else:
                spelt = None if name in _GROWING_CONSTANTS else spell(value)
                yield name, Symbol(Kind.CONSTANT, type=written or type(value).__name__, value=spelt)
        for name, value in vars(hooks).items():
            if inspect.isfunction(value) and hasattr(value, f"{hooks.PROJECT}_spec"):
                hook = self._callable(Kind.HOOK, value, skip=0)
                yield HOOK_PREFIX + name, evolve(hook, overridable=True)

    def _class(self, cls: type) -> Symbol:
        bases = [
            base.__name__
            for base in cls.__mro__[1:-1]
            if self._public.get(base.__name__) is base
            or base.__module__ == "builtins"
            or base is enum.Flag
        ]
        protocols = []
        for name in () if issubclass(cls, enum.Enum) else (f"__{p}__" for p in _PROTOCOLS):
            owner = next((base for base in cls.__mro__ if name in vars(base)), None)
            if name == "__init__" and _role(cls) is not Role.INTERFACE:
                continue  # It matters only whether a subclass has a constructor to call.
            if owner and vars(owner)[name] and (_is_ours(owner) or name == "__hash__"):
                protocols.append(name)
        return Symbol(
            Kind.CLASS, role=_role(cls), bases=tuple(sorted(bases)), protocols=tuple(protocols)
        )

    def _members(self, cls: type) -> dict[str, Symbol]:
        role = _role(cls)
        members: dict[str, Symbol] = {}
        # An implementer must supply these, however private their names.
        abstract = getattr(cls, "__abstractmethods__", ()) if role is Role.INTERFACE else ()
        for base in filter(_is_ours, reversed(cls.__mro__)):
            for name in inspect.get_annotations(base):
                written = self._annotations.of_attribute(cls, name)
                members.setdefault(name, Symbol(Kind.ATTRIBUTE, type=written, required=True))
            for name, written in self._annotations.set_by_constructor(base):
                if name not in members or members[name].required:
                    members[name] = Symbol(Kind.ATTRIBUTE, type=written)
            for name, value in defined_in(base).items():
                is_listed = name in abstract or not name.startswith("_")
                if is_listed and not inspect.ismemberdescriptor(value):
                    members[name] = self._member(cls, name, value)
        for field in attrs.fields(cls) if attrs.has(cls) else ():
            written = self._annotations.of_attribute(cls, field.name)
            members[field.name] = Symbol(Kind.FIELD, type=written)
        for name in getattr(cls, "__members__", ()):
            members[name] = Symbol(Kind.MEMBER)  # Its value is display text, which may change.
        is_final, is_mutable = self._annotations.is_final, not _is_frozen(cls)
        stored = (Kind.FIELD,) if attrs.has(cls) else (Kind.ATTRIBUTE,)
        members = {
            name: evolve(
                symbol,
                overridable=role is Role.INTERFACE and not is_final(cls, name),
                writable=symbol.writable or (is_mutable and symbol.kind in stored),
            )
            for name, symbol in members.items()
            if name in abstract or not name.startswith("_")
        }
        if role not in (Role.HOST, Role.ENUM) and (constructor := self._constructor(cls)):
            by_host = any(base.__name__ in _CONSTRUCTED_BY_HOST for base in cls.__mro__)
            members["__init__"] = evolve(constructor, overridable=by_host)
        return members

    def _member(self, cls: type, name: str, value: Any) -> Symbol:
        if isinstance(value, property | functools.cached_property):
            getter = value.fget if isinstance(value, property) else value.func
            writable = isinstance(value, property) and value.fset is not None
            return evolve(self._callable(Kind.PROPERTY, getter), parameters=None, writable=writable)
        if isinstance(value, classmethod | staticmethod):
            skip = int(isinstance(value, classmethod))
            return self._callable(Kind.CLASS_METHOD, value.__func__, skip)
        if inspect.isfunction(value):
            return self._callable(Kind.METHOD, value)
        written = self._annotations.of_attribute(cls, name) or type(value).__name__
        return Symbol(Kind.ATTRIBUTE, type=written, value=spell(value))

    def _callable(self, kind: Kind, function: Any, skip: int = 1) -> Symbol:
        types = self._annotations.of_function(function)
        parameters = tuple(
            Parameter(
                p.name,
                PASSING[p.kind],
                types.get(p.name, "Any"),
                None if p.default is p.empty else spell(p.default),
            )
            for p in list(inspect.signature(function).parameters.values())[skip:]
        )
        required = getattr(function, "__isabstractmethod__", False)
        return Symbol(kind, type=types.get("return"), required=required, parameters=parameters)

    def _constructor(self, cls: type) -> Symbol | None:
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if not _is_ours(owner):
            return Symbol(Kind.METHOD, type="None", parameters=()) if owner is object else None
        symbol = self._callable(Kind.METHOD, vars(owner)["__init__"])
        if symbol.type is not None or not attrs.has(owner):
            return symbol
        # attrs wrote this one, so its types and defaults are those of the fields.
        fields = {field.alias: field for field in attrs.fields(owner)}
        parameters = [
            evolve(p, type=self._accepted(owner, field), default=default_of(field))
            for p in symbol.parameters or ()
            if not (field := fields[p.name]).name.startswith("_")
        ]
        return evolve(symbol, type="None", parameters=tuple(parameters))

    def _accepted(self, owner: type, field: Any) -> str:
        if inspect.isfunction(field.converter) and _is_ours(field.converter):
            return next(iter(self._annotations.of_function(field.converter).values()), "Any")
        return self._annotations.of_attribute(owner, field.name) or "Any"
