"""What changed between two snapshots, and what each change does to a plugin.

A plugin implements some of the contract and calls the rest. A change that is harmless to a caller
can break an implementer, and the reverse, so each change gets a verdict for both.
"""

import enum
from collections.abc import Iterable, Iterator

from attrs import evolve, frozen

from nnplug.versioning.annotations import is_within
from nnplug.versioning.snapshot import Kind, Parameter, Passing, Role, Snapshot, Symbol
from nnplug_spec import BackendVersion

_VALUE_KINDS = (Kind.PROPERTY, Kind.ATTRIBUTE, Kind.FIELD)
# Adding one changes how existing code compares, tests or constructs the object.
_BEHAVIOUR_CHANGING = ("__eq__", "__bool__", "__len__", "__init__")


class Bump(enum.IntEnum):
    """How far the version must move."""

    NONE = 0
    MINOR = 1
    MAJOR = 2

    @classmethod
    def between(cls, old: BackendVersion, new: BackendVersion) -> "Bump":
        """How far it did move. Across majors, in either direction, nothing is promised."""
        return cls.MAJOR if new.major != old.major else cls.MINOR if new > old else cls.NONE

    def __str__(self) -> str:
        return self.name.lower()


@frozen
class Change:
    """One difference. `kind` names its rule, such as `parameter-added`."""

    symbol: str
    kind: str
    detail: str
    implementer: Bump
    caller: Bump

    @property
    def bump(self) -> Bump:
        """The bump that this change needs."""
        return max(self.implementer, self.caller)


def required_bump(changes: Iterable[Change]) -> Bump:
    """The bump that these changes need together."""
    return max((change.bump for change in changes), default=Bump.NONE)


def diff(old: Snapshot, new: Snapshot) -> list[Change]:
    """Return the changes, worst first. One that a class inherits is listed for its base alone."""
    changes: list[Change] = []
    for path in old.symbols.keys() | new.symbols.keys():
        owner = path.rpartition(".")[0]
        # A class that was added or removed is reported once, without its members.
        if not owner or (old.role(owner) and new.role(owner)):
            changes += _Comparison(path, old, new).changes()
    found = set(changes)

    def is_inherited(change: Change) -> bool:
        owner, _, name = change.symbol.rpartition(".")
        bases = new.symbols[owner].bases if owner else ()
        return any(evolve(change, symbol=f"{base}.{name}") in found for base in bases)

    own = [change for change in found if not is_inherited(change)]
    return sorted(own, key=lambda change: (-change.bump, change.symbol, change.kind, change.detail))


def _major_if(condition: object) -> Bump:
    return Bump.MAJOR if condition else Bump.MINOR


class _Comparison:
    """Judges one symbol."""

    def __init__(self, path: str, old: Snapshot, new: Snapshot) -> None:
        self._path, self._old, self._new = path, old, new
        self._symbol = old.symbols.get(path) or new.symbols[path]
        self._role = old.role(path.rpartition(".")[0])

    def changes(self) -> Iterator[Change]:
        old, new = self._old.symbols.get(self._path), self._new.symbols.get(self._path)
        symbol = self._symbol
        noun = f"{symbol.role} class" if symbol.role else symbol.kind
        if new is None:
            yield self._change("removed", f"the {noun} is gone", Bump.MAJOR, Bump.MAJOR)
        elif old is None and new.required and new.overridable:
            yield self._change("required-added", f"a new required {noun}", Bump.MAJOR, Bump.MINOR)
        elif old is None and (clash := self._clash(new)):
            yield Change(self._path, "clash-added", clash, Bump.MAJOR, Bump.MINOR)
        elif old is None:
            optional = "optional " * new.overridable
            yield self._change("added", f"a new {optional}{noun}", Bump.MINOR, Bump.MINOR)
        elif not self._is_used_alike(old, new):
            detail = f"the {old.kind} became a {new.kind}"
            yield self._change("kind-changed", detail, Bump.MAJOR, Bump.MAJOR)
        else:
            yield from self._flags(old, new)
            yield from self._class(old, new)
            yield from self._type_and_value(old, new)
            yield from self._parameters(old.parameters or (), new.parameters or ())

    def _change(self, kind: str, detail: str, implementer: Bump, caller: Bump) -> Change:
        """No plugin implements what is not overridable, and none calls a hook."""
        is_implemented = self._symbol.overridable or self._symbol.role is Role.INTERFACE
        return Change(
            self._path,
            kind,
            detail,
            implementer if is_implemented else Bump.NONE,
            Bump.NONE if self._symbol.kind is Kind.HOOK else caller,
        )

    def _clash(self, new: Symbol) -> str | None:
        """Say how a new member gets in the way of a subclass that was written without it."""
        owner, _, name = self._path.rpartition(".")
        if not self._old.is_open(owner):
            return None
        if name == "__init__":
            return "a constructor, where any arguments were taken"
        if new.kind is Kind.PROPERTY:
            return "a new property, which a plugin may assign to: make it a method"
        if new.kind is Kind.ATTRIBUTE and new.value is None:
            return "the constructor sets a name that a plugin may use: set it on the class"
        return None

    def _is_used_alike(self, old: Symbol, new: Symbol) -> bool:
        """A value reads the same however it is stored, unless plugins set it or rules name it."""
        is_only_read = not old.overridable and (self._role, old.kind) != (Role.LAYER, Kind.FIELD)
        return old.kind is new.kind or (is_only_read and {old.kind, new.kind} <= {*_VALUE_KINDS})

    def _flags(self, old: Symbol, new: Symbol) -> Iterator[Change]:
        if old.overridable and not new.overridable:
            yield self._change("closed", "the host no longer uses overrides", Bump.MAJOR, Bump.NONE)
        elif new.overridable and not old.overridable:
            yield self._change("opened", "plugins may override it", Bump.MINOR, Bump.MINOR)
        if old.overridable and new.required and not old.required:
            yield self._change("made-required", "it lost its default", Bump.MAJOR, Bump.NONE)
        elif old.overridable and old.required and not new.required:
            yield self._change("made-optional", "it gained a default", Bump.MINOR, Bump.NONE)
        if old.writable and not new.writable:
            yield self._change("made-read-only", "it cannot be assigned to", Bump.MAJOR, Bump.MAJOR)
        elif new.writable and not old.writable:
            yield self._change("made-writable", "it can be assigned to", Bump.MINOR, Bump.MINOR)
        if new.deprecated and not old.deprecated:
            yield self._change("deprecated", f"use {new.deprecated.use}", Bump.MINOR, Bump.MINOR)
        elif old.deprecated and not new.deprecated:
            yield self._change("reinstated", "it is no longer deprecated", Bump.MINOR, Bump.MINOR)

    def _class(self, old: Symbol, new: Symbol) -> Iterator[Change]:
        if old.role is not new.role:
            grows = old.role is Role.VALUE and new.role in (Role.INTERFACE, Role.LAYER)
            bump = _major_if(not grows and (old.role, new.role) != (Role.HOST, Role.VALUE))
            yield self._change("role-changed", f"from {old.role} to {new.role}", bump, bump)
        for noun, before, after in [
            ("base", old.bases, new.bases),
            ("protocol", old.protocols, new.protocols),
        ]:
            for name in set(before) - set(after):
                yield self._change(f"{noun}-removed", f"it lost {name}", Bump.MAJOR, Bump.MAJOR)
            for name in set(after) - set(before):
                bump = _major_if(name in _BEHAVIOUR_CHANGING)
                yield self._change(f"{noun}-added", f"it gained {name}", bump, bump)

    def _type_and_value(self, old: Symbol, new: Symbol) -> Iterator[Change]:
        if old.type and new.type and old.type != new.type:
            wider, narrower = self._relation(old.type, new.type)
            if old.kind is Kind.ALIAS:
                wider = narrower = False
            detail = f"from {old.type} to {new.type}"
            yield self._change(
                "type-changed", detail, _major_if(not wider), _major_if(not narrower)
            )
        if old.value is not None and old.value != new.value and not new.required:
            detail = f"from {old.value} to {new.value}"
            yield self._change("value-changed", detail, Bump.MAJOR, Bump.MAJOR)

    def _relation(self, old: str, new: str) -> tuple[bool, bool]:
        """Whether the new type is a supertype of the old, and whether it is a subtype."""
        if old.startswith("Awaitable[") != new.startswith("Awaitable["):
            return False, False  # Callers do not await the result, even if its type was `Any`.
        return is_within(old, new, self._new), is_within(new, old, self._new)

    def _parameters(
        self, old: tuple[Parameter, ...], new: tuple[Parameter, ...]
    ) -> Iterator[Change]:
        is_hook = self._symbol.kind is Kind.HOOK
        before, after = _by_key(old, is_hook), _by_key(new, is_hook)
        for key, parameter in before.items():
            if key in after:
                yield from self._parameter(parameter, after[key])
            else:
                detail = f'"{parameter.name}" is gone'
                yield self._change("parameter-removed", detail, Bump.MAJOR, Bump.MAJOR)
        was, now = (
            [key for key, p in side.items() if p.takes_position or key == Passing.MORE_POSITIONS]
            for side in (before, after)
        )
        for key in set(was) & set(now):
            if was.index(key) != now.index(key) and not is_hook:
                detail = f'"{after[key].name}" is at another position'
                yield self._change("parameter-moved", detail, Bump.MAJOR, Bump.MAJOR)
        for parameter in (after[key] for key in after.keys() - before.keys()):
            # pluggy passes a hook only the arguments that it names. An override gets them all.
            passed = ", which the host passes" * self._symbol.overridable
            optional = "" if parameter.is_required else "optional "
            detail = f'a new {optional}parameter "{parameter.name}"{passed}'
            verdicts = _major_if(not is_hook), _major_if(parameter.is_required)
            yield self._change("parameter-added", detail, *verdicts)

    def _parameter(self, old: Parameter, new: Parameter) -> Iterator[Change]:
        name = f'"{old.name}"'
        if old.passing is not new.passing:
            detail = f"{name} is passed by {new.passing}, not {old.passing}"
            verdicts = Bump.MAJOR, _major_if(new.passing is not Passing.EITHER)
            yield self._change("parameter-passing-changed", detail, *verdicts)
        if old.type != new.type:
            wider, narrower = self._relation(old.type, new.type)
            detail = f"{name} from {old.type} to {new.type}"
            verdicts = _major_if(not narrower), _major_if(not wider)
            yield self._change("parameter-type-changed", detail, *verdicts)
        if old.default == new.default:
            return
        if old.default is None:
            detail = f"{name} may be left out"
            yield self._change("parameter-made-optional", detail, Bump.MAJOR, Bump.MINOR)
        elif new.default is None:
            detail = f"{name} lost its default"
            yield self._change("parameter-made-required", detail, Bump.NONE, Bump.MAJOR)
        else:
            detail = f"{name} from {old.default} to {new.default}"
            yield self._change("default-changed", detail, Bump.MAJOR, Bump.MAJOR)


def _by_key(parameters: tuple[Parameter, ...], is_hook: bool) -> dict[str, Parameter]:
    """Key each parameter by its name, unless no caller can use that name."""
    return {
        p.name if p.takes_keyword or is_hook else str(i) if p.takes_position else p.passing: p
        for i, p in enumerate(parameters)
    }
