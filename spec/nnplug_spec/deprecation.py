"""How the contract marks what the next major version drops. Plugins need nothing from here.

Mark a class, method or property with `@deprecated(since="1.1", use="Graph.leaves")`, and anything
else with `mark_deprecated("DataType.FLOAT64", since=..., use=...)` at the end of `__init__.py`.
The warning names the plugin, the member, both versions and the replacement.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, TypeVar, cast

from attrs import frozen

from nnplug_spec.version import BackendVersion

_Member = TypeVar("_Member", bound=Callable[..., Any])

_OURS: Final = ("nnplug", "nnplug_spec")
# These call the contract on behalf of whoever called them.
_GO_BETWEENS: Final = ("attr", "copy", "functools")
# These go through all of an object's members, whichever their caller wants.
_SWEEPERS: Final = ("abc", "attr", "copy", "copyreg", "enum", "importlib", "inspect")
_ABSENT: Final = object()


class DeprecatedApiWarning(FutureWarning):
    """A plugin uses something that the next major version of the API drops."""


@frozen
class Deprecation:
    """The version that deprecated a name, and what to use instead."""

    since: BackendVersion
    use: str

    def describe(self, path: str) -> str:
        """Say so, as a phrase."""
        return f"{path} is deprecated since API {self.since.dotted}"


DEPRECATIONS: Final[dict[str, Deprecation]] = {}
"""By `Name` or `Class.member`. Snapshots, and through them `nnplug compat`, are made from it."""

# Modules belong to the process and not to one runtime, so this knowledge does too.
_plugins: Final[dict[str, str]] = {}
_warned: Final[set[tuple[str, str]]] = set()


def mark_deprecated(path: str, *, since: str, use: str) -> None:
    """Deprecate what takes no decorator: a constant, an attribute, a field or an enum's member.

    Call it at the end of `nnplug_spec/__init__.py`, where all that it may name exists.
    """
    DEPRECATIONS[path] = Deprecation(BackendVersion.parse(since), use)
    package = sys.modules["nnplug_spec"]
    owner, _, name = path.rpartition(".")
    if not owner:
        package.__class__ = _Package  # A descriptor must sit on a class.
    cls = vars(package)[owner] if owner else _Package
    heirs = [c for c in vars(package).values() if isinstance(c, type) and cls in c.__mro__]
    for each in {cls, *(heir for heir in heirs if name in vars(heir))}:
        # An enum's own `__setattr__` protects its members.
        type.__setattr__(each, name, _Watched(path, each, name))


def deprecated(*, since: str, use: str) -> Callable[[_Member], _Member]:
    """Deprecate a class, a function or a method. Put it beneath `@property`, above `@frozen`."""

    def decorate(member: _Member) -> _Member:
        path = member.__qualname__
        DEPRECATIONS[path] = Deprecation(BackendVersion.parse(since), use)
        if inspect.isclass(member):
            cast("Any", member).__init__ = _warning_first(path, member.__init__)
            return cast("_Member", member)
        return cast("_Member", _warning_first(path, member))

    return decorate


def defined_in(cls: type) -> dict[str, Any]:
    """Return `vars(cls)` as it was before anything in it was marked."""
    found = {name: v.own if isinstance(v, _Watched) else v for name, v in vars(cls).items()}
    return {name: value for name, value in found.items() if value is not _ABSENT}


def attribute_to(module: str, plugin: str) -> None:
    """Have warnings about this module, and the rest of its package, name this plugin."""
    _plugins[module] = plugin
    _plugins.setdefault(module.partition(".")[0], plugin)


def warn_once(path: str, module: str, *, plugin: str | None = None) -> None:
    """Warn that the module uses a deprecated name, unless its plugin has been told already."""
    if plugin is None:
        if module.partition(".")[0] in _OURS:
            return
        owners = [name for name in _plugins if f"{module}.".startswith(f"{name}.")]
        plugin = _plugins[max(owners, key=len)] if owners else f"the module {module}"
    if (path, plugin) not in _warned:
        _warned.add((path, plugin))
        deprecation = DEPRECATIONS[path]
        warnings.warn(
            f"{plugin}: {deprecation.describe(path)}, and goes in API "
            f"{deprecation.since.major + 1}.0. Use {deprecation.use}.",
            DeprecatedApiWarning,
            stacklevel=3,
        )


def _warning_first(path: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        frame = inspect.currentframe()
        while frame and (frame := frame.f_back):
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] not in _GO_BETWEENS:
                warn_once(path, module)
                break
        return function(*arguments, **keywords)

    return wrapper


class _Package(ModuleType):
    """The class of `nnplug_spec`, once one of its constants is deprecated."""


class _Watched:
    """Takes the place of a value, a slot or an instance's attribute, and warns who reads it."""

    def __init__(self, path: str, cls: type, name: str) -> None:
        self._path, self._name = path, name
        self.own = vars(cls).get(name, _ABSENT)
        self._found: Any = next((vars(c)[name] for c in cls.__mro__ if name in vars(c)), _ABSENT)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        # Older releases of attrs generate their methods in no module.
        if reader and reader.partition(".")[0] not in _SWEEPERS:
            warn_once(self._path, reader)
        if self._name in getattr(instance, "__dict__", ()):
            return vars(instance)[self._name]
        if self._found is _ABSENT:
            raise AttributeError(self._name)
        is_descriptor = hasattr(type(self._found), "__get__")
        return self._found.__get__(instance, owner) if is_descriptor else self._found

    def __set__(self, instance: object, value: object) -> None:
        if hasattr(type(self._found), "__set__"):
            self._found.__set__(instance, value)
        else:
            vars(instance)[self._name] = value
