"""One version of the contract, and its file format."""

import enum
import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Final, Self, get_args, get_origin

import attrs
from attrs import evolve, field, frozen

from nnplug_spec import BackendVersion, Error
from nnplug_spec.deprecation import Deprecation

FORMAT: Final = 1
"""Raise it with any new key, kind or role, and go on reading every earlier format."""

HOOK_PREFIX: Final = "hook:"


class Kind(enum.StrEnum):
    """What a symbol is."""

    CLASS = "class"
    CONSTANT = "constant"
    ALIAS = "alias"
    FUNCTION = "function"
    HOOK = "hook"
    METHOD = "method"
    CLASS_METHOD = "classmethod"
    PROPERTY = "property"
    ATTRIBUTE = "attribute"
    FIELD = "field"
    MEMBER = "member"


class Role(enum.StrEnum):
    """What plugins do with a class."""

    INTERFACE = "interface"
    """They subclass it, and the host calls what they override."""
    HOST = "host"
    """They are handed one. Only the host makes or implements it."""
    LAYER = "layer"
    """Their rules name it, and its fields."""
    VALUE = "value"
    ENUM = "enum"
    ERROR = "error"


class Passing(enum.StrEnum):
    """How an argument is passed."""

    EITHER = "either"
    POSITION = "position"
    KEYWORD = "keyword"
    MORE_POSITIONS = "*"
    MORE_KEYWORDS = "**"


@frozen
class Parameter:
    """A parameter other than `self`. Types and values are spelt as Python source."""

    name: str
    passing: Passing = Passing.EITHER
    type: str = "Any"
    default: str | None = None
    since: BackendVersion = field(factory=BackendVersion)

    @property
    def takes_position(self) -> bool:
        """Whether one argument can reach it by position."""
        return self.passing in (Passing.EITHER, Passing.POSITION)

    @property
    def takes_keyword(self) -> bool:
        """Whether an argument can reach it by name."""
        return self.passing in (Passing.EITHER, Passing.KEYWORD)

    @property
    def is_required(self) -> bool:
        """Whether every call must give it."""
        return self.default is None and (self.takes_position or self.takes_keyword)


@frozen
class Symbol:
    """A public name, a member of a public class, or a hook."""

    kind: Kind
    since: BackendVersion = field(factory=BackendVersion)
    role: Role | None = None
    bases: tuple[str, ...] = ()
    protocols: tuple[str, ...] = ()
    """The special methods that a class supports, such as `__hash__`."""
    type: str | None = None
    """Of the value, or of what a call returns."""
    value: str | None = None
    overridable: bool = False
    """Plugins may supply it, and the host then uses theirs."""
    required: bool = False
    """Whoever implements the class must supply it."""
    writable: bool = False
    """An object's attribute, field or property that may be assigned to."""
    parameters: tuple[Parameter, ...] | None = None
    deprecated: Deprecation | None = None


@frozen(slots=False)
class Snapshot:
    """Symbols by `Name`, `Class.member` or `hook:name`. A class lists what it inherits too."""

    version: BackendVersion
    symbols: Mapping[str, Symbol]

    def members(self, owner: str) -> Mapping[str, Symbol]:
        """A class's members by name. The owner "" has the top-level names and the hooks."""
        return self._by_owner.get(owner, {})

    def subclasses(self, name: str) -> list[str]:
        """The public classes that derive from this one."""
        return [other for other, symbol in self.members("").items() if name in symbol.bases]

    def role(self, name: str) -> Role | None:
        """The role of the class with this name, if there is one."""
        return self.symbols[name].role if name in self.symbols else None

    def is_open(self, name: str) -> bool:
        """Whether plugins may derive from this class, and so have members of their own on it."""
        return self.role(name) in (Role.INTERFACE, Role.ERROR)

    @functools.cached_property
    def hooks(self) -> Mapping[str, Symbol]:
        """The hooks by name."""
        return {
            path.removeprefix(HOOK_PREFIX): symbol
            for path, symbol in self.members("").items()
            if symbol.kind is Kind.HOOK
        }

    def as_of(self, version: BackendVersion) -> "Snapshot":
        """Return what an earlier minor version had of this one."""
        symbols = {
            path: evolve(
                symbol,
                parameters=symbol.parameters
                and tuple(p for p in symbol.parameters if p.since <= version),
                deprecated=symbol.deprecated
                if symbol.deprecated and symbol.deprecated.since <= version
                else None,
            )
            for path, symbol in self.symbols.items()
            if symbol.since <= version
        }
        return Snapshot(version, symbols)

    def to_text(self) -> str:
        """Return the file's text: JSON with one symbol on each line, so that it diffs well."""
        lines = ",\n".join(
            f"    {json.dumps(path)}: {json.dumps(_encoded(self.symbols[path]))}"
            for path in sorted(self.symbols)
        )
        return (
            f'{{\n  "format": {FORMAT},\n  "version": "{self.version.dotted}",\n'
            f'  "symbols": {{\n{lines}\n  }}\n}}\n'
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a snapshot file."""
        try:
            document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
            if (found := _entry(document, "format", int)) <= FORMAT:
                if found < 1:
                    raise ValueError(f"there is no format {found}")
                version = _version(_entry(document, "version", str))
                return cls(version, dict(_symbols(_entry(document, "symbols", dict))))
        except OSError as error:
            raise Error(f"cannot read the snapshot {path}: {error.strerror}.") from None
        except (Error, ValueError, RecursionError) as error:
            raise Error(
                f"{path} is damaged, or not an API snapshot: {str(error).rstrip('.')}. Make one "
                "with `nnplug api dump`."
            ) from None
        raise Error(
            f"the snapshot {path} has format {found}, and this nnplug reads up to {FORMAT}. "
            "Upgrade nnplug."
        )

    @functools.cached_property
    def _by_owner(self) -> dict[str, dict[str, Symbol]]:
        owners: dict[str, dict[str, Symbol]] = {}
        for path, symbol in self.symbols.items():
            owner, _, name = path.rpartition(".")
            owners.setdefault(owner, {})[name] = symbol
        return owners


def _encoded(value: Any) -> Any:
    """Return JSON's own types, without the fields that have their default."""
    if isinstance(value, BackendVersion):
        return value.dotted
    if attrs.has(type(value)):
        given = [f.name for f in attrs.fields(type(value)) if getattr(value, f.name) != f.default]
        return {name: _encoded(getattr(value, name)) for name in given}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


_version = functools.cache(BackendVersion.parse)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bad merge leaves a key twice, and JSON would take the last in silence."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f'it has "{Counter(key for key, _ in pairs).most_common()[0][0]}" twice')
    return record


def _entry(record: object, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f'"{key}" is missing')
    return _checked(key, record[key], kind)


def _checked(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f'"{key}" cannot be {json.dumps(value):.40}')
    return value


def _symbols(records: dict[str, Any]) -> Iterator[tuple[str, Symbol]]:
    if not records:
        raise ValueError("it has no symbols")
    for path, record in records.items():
        try:
            symbol = _decoded(Symbol, path, record)
            if (symbol.role is None) == (symbol.kind is Kind.CLASS):
                raise ValueError('a "role" goes with each class, and with nothing else')
        except (Error, ValueError) as error:
            raise ValueError(f"in {path}, {error}") from None
        yield path, symbol


def _decoded(kind: Any, key: str, value: Any) -> Any:
    """Undo `_encoded`, with the fields' annotations as the schema."""
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind  # None is never stored.
    if kind is BackendVersion:
        return _version(_checked(key, value, str))
    if get_origin(kind) is tuple:
        return tuple(_decoded(get_args(kind)[0], key, item) for item in _checked(key, value, list))
    if not attrs.has(kind):
        return kind(_checked(key, value, bool if kind is bool else str))
    fields = attrs.fields_dict(kind)
    for name in (n for n in fields if n == "since" or fields[n].default is attrs.NOTHING):
        _entry(value, name, str)
    if unknown := value.keys() - fields.keys():
        raise ValueError(f'"{min(unknown)}" is not a key of format {FORMAT}')
    return kind(**{name: _decoded(fields[name].type, name, item) for name, item in value.items()})
