"""The arguments of `load`, and the slips that callers make in them."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Final, Literal, Self, SupportsIndex, TypeAlias, TypedDict, get_args

from attrs import frozen

from nnplug.isolation.entries import Isolate
from nnplug.limits import Limits
from nnplug.planning.settings import Optimizations
from nnplug_spec import Error
from nnplug_spec.errors import did_you_mean

Folders: TypeAlias = Iterable[str | os.PathLike[str]]
Options: TypeAlias = Mapping[str, Mapping[str, object]]
PlacementPolicy: TypeAlias = Literal["preference", "measured"]

PLACEMENTS: Final = get_args(PlacementPolicy)


class LoadArguments(TypedDict, total=False):
    """The keywords of `Runtime.load`, for the functions that pass them on."""

    shapes: Mapping[str, Iterable[SupportsIndex]] | None
    pins: Mapping[str, str] | None
    strict: bool
    options: Options | None
    signature: str | None
    optimizations: Optimizations | None
    limits: Limits | None
    lazy: bool
    max_plans: int
    max_contexts: int | None
    progress: Callable[[int, int], None] | None
    isolate: Isolate | None
    timeout: float | None
    placement: PlacementPolicy | None
    trust: bool
    allow_compile: bool


@frozen
class Request:
    """The arguments of `load` for which a bundle has defaults. None stands for one left out."""

    backends: list[str] | None
    pins: Mapping[str, str]
    strict: bool
    options: Options
    signature: str | None
    optimizations: Optimizations
    placement: PlacementPolicy | None

    @classmethod
    def of(
        cls,
        backends: Iterable[str] | str | None = None,
        pins: Mapping[str, str] | None = None,
        strict: bool = False,
        options: Options | None = None,
        signature: str | None = None,
        optimizations: Optimizations | None = None,
        placement: PlacementPolicy | None = None,
    ) -> Self:
        """Check what a caller has given."""
        if placement is not None and placement not in PLACEMENTS:
            raise Error(f'placement is "preference" or "measured", not {placement!r:.60}.')
        require_names("pins", pins, '{"LAYER_OR_TYPE": "ID"}', str)
        require_names("options", options, '{"ID": {"KEY": VALUE}}', Mapping)
        require_kind("optimizations", optimizations, Optimizations)
        ids = None if backends is None else backend_ids(backends)
        switches = optimizations or Optimizations()
        return cls(ids, pins or {}, bool(strict), options or {}, signature, switches, placement)


def require_load_arguments(arguments: Mapping[str, object]) -> None:
    """Raise for a keyword that `load` does not take."""
    known = [*LoadArguments.__annotations__, "plugins", "plugin_folders"]
    for name in arguments:
        if name not in known:
            raise TypeError(f'load takes no argument "{name}".{did_you_mean(name, known)}')


def require_kind(name: str, value: object, kind: type) -> None:
    """Raise unless an argument is None or of this class."""
    if value is not None and not isinstance(value, kind):
        raise Error(f"{name} must be of the class {kind.__name__}, not {value!r:.60}.")


def require_names(name: str, value: object, form: str, values: type = object) -> None:
    """Raise unless an argument is None, or maps text to instances of `values`."""
    if value is not None and not (
        isinstance(value, Mapping)
        and all(isinstance(key, str) and isinstance(held, values) for key, held in value.items())
    ):
        raise Error(f"{name} takes the form {form}, not {value!r:.60}.")


def listed_plugins(
    plugins: Iterable[object], folders: Folders
) -> tuple[list[object], list[str | os.PathLike[str]]]:
    """Return both as lists. A caller may give one alone, or an iterator."""
    return (
        list(plugins) if isinstance(plugins, Iterable) else [plugins],
        [folders] if isinstance(folders, str | os.PathLike) else list(folders),
    )


def backend_ids(backends: Iterable[str] | str | None) -> list[str] | None:
    """Return the ids that the caller or `NNPLUG_BACKENDS` names, or None if neither does."""
    if backends is None:
        backends = os.environ.get("NNPLUG_BACKENDS", "").strip() or None
    if backends is None:
        return None
    if isinstance(backends, str):
        return [name.strip() for name in backends.split(",") if name.strip()]
    ids = list(backends) if isinstance(backends, Iterable) else [backends]
    for backend_id in ids:
        if not isinstance(backend_id, str):
            raise Error(
                f"backends takes ids, not {backend_id!r:.60}. Give a backend that is not "
                "installed in plugins=[...], and name it by its id."
            )
    return ids
