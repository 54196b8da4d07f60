"""What a bundle says of itself. Every later release must read what this one writes."""

import importlib.metadata
import json
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Any, Final, Self

import attrs
from attrs import field, frozen

from nnplug.errors import ModelError
from nnplug.graphs.stored import validating
from nnplug.plugins.importing import Code

FORMAT: Final = "nnplug bundle"
VERSION: Final = 1

_MOST_BACKENDS: Final = 256


@frozen(kw_only=True)
class SavedSettings:
    """The arguments of `load` that a bundle may supply. None of them names anything to run."""

    backends: list[str]
    pins: dict[str, str]
    strict: bool
    signature: str | None
    disabled: list[str]
    """The optimizations that are off."""
    measured: bool
    shapes: list[dict[str, list[int]]]
    """Each set of the inputs' shapes that was compiled exactly."""
    capacities: dict[str, list[int]]
    capacities_asked: dict[str, list[int]] = field(factory=dict)
    """By the caller's patterns. The lengths that one of those matches vary together."""


@frozen(kw_only=True)
class Build:
    """What one backend was when it compiled its parts."""

    id: str
    code: Code | None
    """None for a plugin that was registered in the process."""
    device: str
    options: dict[str, bool | int | float | str]
    text_options: dict[str, str]
    """The digest of each option that takes any text, since that may be a path or a secret."""
    isolated: bool = False


@frozen(kw_only=True)
class ModelFile:
    """A member that holds the model, or some of its weights."""

    bytes: int
    crc32: int


@frozen(kw_only=True)
class Manifest:
    """It follows from the inputs alone, and so leaves out times and what compilers wrote."""

    nnplug: str = field(factory=lambda: importlib.metadata.version("nnplug"))
    model: str
    """The member to read."""
    external_data: dict[str, str]
    """For each name by which the model refers to another file, that file's member."""
    files: dict[str, ModelFile]
    settings: SavedSettings
    backends: list[Build]

    def to_bytes(self) -> bytes:
        """Return the JSON document."""
        document = {"format": FORMAT, "version": VERSION, **attrs.asdict(self)}
        return json.dumps(document, indent=1, sort_keys=True).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read and check the document. Keys that a later release has added are passed over."""
        with validating():
            document = json.loads(data)
            if document["format"] != FORMAT:
                raise ValueError("its manifest is not a bundle's")
            version = _typed(int, document["version"], "version")
        if version > VERSION:
            raise ModelError(
                f"the bundle has format version {version}, and this nnplug reads up to {VERSION}. "
                "Upgrade nnplug, or compile the model with this release."
            )
        with validating():
            manifest: Self = _typed(cls, document, "manifest")
            numbers = manifest.settings.capacities.values()
            if version < 1 or any(capacity < 1 for each in numbers for capacity in each):
                raise ValueError("its version or one of its capacities is less than 1")
            ids = [build.id.lower() for build in manifest.backends]
            if len(ids) > min(len(set(ids)), _MOST_BACKENDS):
                raise ValueError("it lists a backend twice, or implausibly many")
        return manifest


def _typed(kind: Any, value: Any, path: str) -> Any:
    """Return a JSON value as the annotation `kind` describes it, or raise."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType:
        return value if type(value) in arguments else _typed(arguments[0], value, path)
    if origin is list and isinstance(value, list):
        return [_typed(arguments[0], item, path) for item in value]
    if origin is dict and isinstance(value, Mapping):
        return {key: _typed(arguments[1], item, path) for key, item in value.items()}
    if attrs.has(kind) and isinstance(value, Mapping):
        fields = [f for f in attrs.fields(kind) if f.name in value or f.default is attrs.NOTHING]
        return kind(**{f.name: _typed(f.type, value[f.name], f"{path}.{f.name}") for f in fields})
    if type(value) is not kind:
        raise TypeError(f"{path} cannot be {value!r:.40}")
    return value
