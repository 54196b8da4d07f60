"""What a plugin says about a backend before the backend exists."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import field, frozen

from nnplug_spec.backend import BackendCapabilities, BackendSetup, IBackendInternal
from nnplug_spec.errors import DeclarationError, Error
from nnplug_spec.factories import FactoryId, ITensorHandleFactory
from nnplug_spec.subgraphs import Fusion
from nnplug_spec.support import ILayerSupport, RuleSupport, Supports
from nnplug_spec.version import API_VERSION, BackendVersion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}

_WORD_RULE = 'Start with a letter, and go on with letters, digits, "_" and "-".'


def _is_word(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z][\w-]*", text, re.ASCII) is not None


def _as_list(name: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise DeclarationError(f"{name} takes a list, not {value!r}.")
    return tuple(value)


def validate_backend_id(backend_id: object) -> None:
    """Raise unless the id can be typed in `--backends A,B` and `--option ID.KEY=VALUE`."""
    if not isinstance(backend_id, str) or not _is_word(backend_id):
        raise DeclarationError(f"{backend_id!r} is not a backend id. {_WORD_RULE}")
    if backend_id.lower() == "unknown":
        raise DeclarationError(f'the backend id "{backend_id}" is reserved. Choose another.')


@frozen
class Option:
    """A setting that users give as `--option ID.NAME=VALUE`. Its type is that of its default."""

    name: str
    default: bool | int | float | str
    help: str
    choices: Sequence[Any] = field(default=(), kw_only=True)
    loads_code: bool = field(default=False, kw_only=True)
    """Its value may name a library or a program, so the host never takes it from a file."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not _is_word(self.name):
            raise DeclarationError(f"{self.name!r} is not an option's name. {_WORD_RULE}")
        if type(self.default) not in (bool, int, float, str):
            raise DeclarationError(
                f"the default of the option {self.name} must be a bool, int, float or str, "
                f"not {self.default!r}."
            )
        choices = _as_list(f"choices, of the option {self.name},", self.choices)
        object.__setattr__(self, "choices", choices)
        if choices and self.default not in choices:
            raise DeclarationError(f"the default of the option {self.name} is not a choice.")

    def parse(self, value: object) -> Any:
        """Convert a user's value, which may be text, and check it."""
        kind = type(self.default)
        try:
            parsed = _TRUTH[str(value).lower()] if kind is bool else kind(str(value))
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
            raise Error(f"the option {self.name} takes {wanted}, not {value!r}") from None
        if self.choices and parsed not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise Error(f"the option {self.name} takes one of {choices}, not {value!r}")
        return parsed


def _as_support(value: ILayerSupport | Iterable[Supports]) -> ILayerSupport:
    if isinstance(value, ILayerSupport):
        return value
    if not isinstance(value, Iterable):
        raise DeclarationError(f"layer_support is {value!r}, not rules or an ILayerSupport.")
    return RuleSupport(value)


@frozen(kw_only=True, eq=False)
class BackendDeclaration:
    """What the hook `nnplug_backends` returns. Making one must not touch the device."""

    id: str

    api_version: BackendVersion
    """Written out, as in the entry point. Not `API_VERSION`, which changes with the host."""

    layer_support: ILayerSupport = field(converter=_as_support)

    create: Callable[[BackendSetup], IBackendInternal]
    """Usually the `IBackendInternal` subclass."""

    tensor_handle_factories: Sequence[type[ITensorHandleFactory] | FactoryId] = ()
    """Best first: the backend's own classes, and the ids of factories that others register.

    For numpy arrays, list `HOST_FACTORY_ID`. With none the backend is Legacy, and every tensor that
    it exchanges with another backend is copied.
    """

    fusions: Sequence[Fusion] = ()
    options: Sequence[Option] = ()
    capabilities: BackendCapabilities = field(factory=BackendCapabilities)
    description: str = ""

    def __attrs_post_init__(self) -> None:
        validate_backend_id(self.id)
        for name in ("tensor_handle_factories", "fusions", "options"):
            object.__setattr__(self, name, _as_list(name, getattr(self, name)))
        typed: list[tuple[str, Sequence[object], type]] = [
            ("api_version", [self.api_version], BackendVersion),
            ("capabilities", [self.capabilities], BackendCapabilities),
            ("fusions", self.fusions, Fusion),
            ("options", self.options, Option),
        ]
        for name, values, kind in typed:
            for value in values:
                if not isinstance(value, kind):
                    raise DeclarationError(f"{name} holds {value!r}, not a {kind.__name__}.")
        for name, named in (("fusions", self.fusions), ("options", self.options)):
            for twice, count in Counter(item.name for item in named).items():
                if count > 1:
                    raise DeclarationError(f'{name} holds {count} that are called "{twice}".')
        if self.api_version is API_VERSION:
            raise DeclarationError(
                "it declares API_VERSION, which is the host's and will change. Write "
                "BackendVersion(1, 0), or whichever version its entry point names."
            )
        if not callable(self.create):
            raise DeclarationError("create must be the backend's class, not an instance of it.")
        for factory in self.tensor_handle_factories:
            is_class = isinstance(factory, type) and issubclass(factory, ITensorHandleFactory)
            if not isinstance(getattr(factory, "id", None) if is_class else factory, str):
                raise DeclarationError(
                    f"tensor_handle_factories holds {factory!r}, which is neither a factory id "
                    "nor a subclass of ITensorHandleFactory that sets id."
                )
