"""What a check was asked to do, validated once and sent to the worker."""

import enum
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from attrs import field, frozen

from nnplug.conformance.tolerances import require_float_tolerance
from nnplug_spec import Error

DEFAULT_TIMEOUT: Final = 20.0
DEFAULT_FOLDER: Final = "nnplug-failures"


class Effort(enum.StrEnum):
    """How many cases a check draws. Every level tries each type and each function."""

    QUICK = "quick"
    NORMAL = "normal"
    THOROUGH = "thorough"

    def scale(self, count: float) -> int:
        """Return how many to draw at this level, where `count` is the normal number."""
        return max(1, round(count * {"quick": 0.25, "normal": 1, "thorough": 6}[self.value]))


def _effort(name: str) -> Effort:
    if name not in list(Effort):
        raise Error(f'the effort is one of {", ".join(Effort)}, not "{name}".')
    return Effort(name)


def _one_or_many(items: Any) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str | os.PathLike) else tuple(items)


def _paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    return tuple(map(Path, _one_or_many(paths)))


@frozen
class Request:
    """The arguments that `check` documents."""

    backend: str
    options: Mapping[str, Mapping[str, object]] | None = None
    plugins: tuple[object, ...] = field(default=(), converter=_one_or_many)
    plugin_folders: tuple[Path, ...] = field(default=(), converter=_paths)
    only: tuple[str, ...] = field(default=(), converter=_one_or_many)
    seed: int = 0
    effort: Effort = field(default=Effort.NORMAL, converter=_effort)
    timeout: float = DEFAULT_TIMEOUT
    float_tolerance: float | None = None
    reproducers: str | os.PathLike[str] | None = None
    models: tuple[Path, ...] = field(default=(), converter=_paths)
    saved_options: Mapping[str, str] = field(factory=dict)
    """A reproducer's, which `options` override."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.backend, str):
            raise Error("name the backend by its id, and give a plugin object in `plugins`.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise Error(f"the seed is a whole number from 0 up, not {self.seed!r}.")
        if not 0 < self.timeout < math.inf:
            raise Error(f"the timeout is a positive number of seconds, not {self.timeout}.")
        require_float_tolerance(self.float_tolerance)
        for key, values in (self.options or {}).items():
            if not isinstance(values, Mapping):
                raise Error(f'options go by backend: {{"ID": {{"KEY": VALUE}}}}, not "{key}".')
            if key.lower() != self.backend.lower():
                raise Error(f"only {self.backend} is run, so an option of {key} has no effect.")

    @property
    def own_options(self) -> dict[str, str]:
        """The backend's options by name, as the text that an `Option` parses."""
        return {k: str(v) for values in (self.options or {}).values() for k, v in values.items()}
