"""A bundle's members: opening checks every one of them, and writing seals them."""

import contextlib
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, Self

from attrs import evolve, field, frozen

from nnplug.bundles import archive
from nnplug.bundles.manifest import Build, Manifest, ModelFile, SavedSettings
from nnplug.errors import ModelError
from nnplug.graphs import stored
from nnplug.graphs.file_arrays import LARGE_FILE_BYTES, MappedFile, WeightFile
from nnplug.graphs.model import GraphModel, Model
from nnplug.graphs.stored import StoredFormError
from nnplug.limits import Limits, require_within
from nnplug.output.wording import printable
from nnplug.readers import read_mapped
from nnplug_spec import Graph

SUFFIX: Final = ".nnplug"
TIMINGS: Final = "timings"
TEXT: Final = "text"
"""The folders of measured times, and of a language model's tokenizer and configuration."""

_MANIFEST: Final = "manifest.json"
_CHECKSUMS: Final = "SHA256SUMS"
_GRAPH: Final = "model/graph.json"
_HEAD_BYTES: Final = 64
_MAX_LISTING_BYTES: Final = 16 << 20
_MAX_BYTES: Final = {
    _MANIFEST: _MAX_LISTING_BYTES,
    _CHECKSUMS: _MAX_LISTING_BYTES,
    TIMINGS: stored.MAX_DOCUMENT_BYTES,
    TEXT: 256 << 20,
    "compiled": stored.MAX_ARRAY_BYTES,
}
"""By a member's folder. These are read whole, unlike the model."""


def compiled_folder(backend_id: str) -> str:
    """Return the folder of a backend's parts, each of which is named by its key."""
    return f"compiled/{backend_id}"


@frozen
class ModelFiles:
    """A model as a bundle holds it."""

    main: str
    members: Mapping[str, memoryview]
    external_data: Mapping[str, str] = field(factory=dict)

    @classmethod
    def of(cls, source: object, model: Model) -> Self:
        """Gather what `model` was read from."""
        if isinstance(source, Graph):
            encoder = stored.Encoder()
            document = json.dumps(encoder.graph(source)).encode()
            arrays = {f"model/{name}": data for name, data in encoder.arrays.items()}
            return cls(_GRAPH, {_GRAPH: memoryview(document), **arrays})
        if isinstance(source, bytes | bytearray | memoryview):
            data = memoryview(bytes(source))
        else:
            assert isinstance(source, str | os.PathLike), "nothing else has a stored form"
            if not Path(source).is_file():
                raise ModelError(f"{source} cannot be read twice. Save the model in a file first.")
            data = archive.contents(WeightFile(Path(source)))
        main = "model/model.tflite" if bytes(data[4:8]) == b"TFL3" else "model/model.onnx"
        members, external = {main: data}, {}
        for index, (location, path) in enumerate(sorted(model.external_files.items())):
            # Where it can, the file keeps its name, so that unzipping gives the model back.
            name = posixpath.normpath(f"model/{location}")
            if name in members or not re.fullmatch(r"model/[\w./+ -]+", name):
                name = f"model/data#{index}"
            members[name], external[location] = archive.contents(WeightFile(path)), name
        return cls(main, members, external)

    def read(self, signature: str | None, limits: Limits) -> Model:
        """Read the model, and leave its weights where they lie."""
        main = self.members[self.main]
        if self.main == _GRAPH:
            decoder = stored.Decoder(lambda name, _: self.members[f"model/{name}"])
            with stored.validating():
                _require_at_most(_GRAPH, main, stored.MAX_DOCUMENT_BYTES)
                return GraphModel(decoder.graph(json.loads(main.tobytes())))
        files = {name: MappedFile(data) for name, data in self.members.items()}
        external = {location: files[name] for location, name in self.external_data.items()}
        return read_mapped(files[self.main], external, signature, limits)


@frozen(eq=False)
class Bundle:
    """An open bundle, all of whose members have matched their checksums."""

    name: str
    """For messages: its path, or `the bundle`."""
    manifest: Manifest
    members: Mapping[str, memoryview]
    mapped: WeightFile | None
    """The file, if the members are views of it rather than of a copy."""

    @property
    def model_files(self) -> ModelFiles:
        """The members that hold the model."""
        manifest = self.manifest
        members = {name: self.members[name] for name in manifest.files}
        return ModelFiles(manifest.model, members, manifest.external_data)

    def folder(self, name: str) -> dict[str, memoryview]:
        """Return the members that lie directly in a folder, by their own names."""
        split = ((posixpath.split(member), data) for member, data in self.members.items())
        return {own: data for (folder, own), data in split if folder == name}

    def read_model(self, signature: str | None, limits: Limits) -> Model:
        """Read the model. Its inputs default to the first shapes that were compiled."""
        with _naming(self.name):
            model = self.model_files.read(signature, limits)
        if signature == self.manifest.settings.signature:
            first = next(iter(self.manifest.settings.shapes), {})
            model.inputs = tuple(
                evolve(spec, default_shape=tuple(first[spec.name]))
                if spec.name in first and spec.static_shape is None
                else spec
                for spec in model.inputs
            )
        return model


def is_bundle(source: object) -> bool:
    """Whether these are a bundle's bytes, or the path of a file that is or is named like one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return archive.starts_with(bytes(source[:_HEAD_BYTES]), _MANIFEST)
    # A pipe is left alone, since what is read from it is gone.
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):  # noqa: PTH113
        return False
    with contextlib.suppress(OSError), Path(source).open("rb") as file:
        return Path(source).suffix.lower() == SUFFIX or is_bundle(file.read(_HEAD_BYTES))
    return False


def open_bundle(source: object, limits: Limits) -> Bundle | None:
    """Open and check a bundle. Return None for any other kind of model."""
    if not is_bundle(source):
        return None
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the bundle"
    with _naming(name):
        if isinstance(source, bytes | bytearray | memoryview):
            file, data = None, memoryview(bytes(source))
        else:
            file = WeightFile(Path(name))
            require_within(limits, "file_bytes", file.size, "the file")
            data = archive.contents(file)
        members = archive.read_archive(data, file)
        is_mapped = file is not None and file.size >= LARGE_FILE_BYTES
        return Bundle(name, _checked_manifest(members), members, file if is_mapped else None)


def write_bundle(
    path: Path,
    model: ModelFiles,
    settings: SavedSettings,
    backends: Sequence[Build],
    others: Mapping[str, bytes],
) -> None:
    """Write a bundle. `others` are the compiled parts, the timings and the text files."""
    weights = dict(sorted(model.members.items()))
    manifest = Manifest(
        model=model.main,
        external_data=dict(model.external_data),
        files={n: ModelFile(bytes=len(x), crc32=archive.crc32(x)) for n, x in weights.items()},
        settings=settings,
        backends=list(backends),
    )
    sealed = {_MANIFEST: manifest.to_bytes(), **dict(sorted(others.items()))}
    members = {name: memoryview(data) for name, data in sealed.items()}
    members[_CHECKSUMS] = memoryview(b"".join(_checksum_line(*each) for each in members.items()))
    with _naming(str(path)):
        _require_sizes(members)
    archive.write_archive(path, members | weights)


def _checked_manifest(members: Mapping[str, memoryview]) -> Manifest:
    """The cheap checks come first, and the version before all, since it decides the others."""
    _require_at_most(_MANIFEST, _member(members, _MANIFEST), _MAX_LISTING_BYTES)
    manifest = Manifest.from_bytes(members[_MANIFEST].tobytes())
    _require_sizes(members)
    lines = _member(members, _CHECKSUMS).tobytes().splitlines(keepends=True)
    listed = {line[66:-1].decode(errors="replace"): line for line in lines}
    for name in [_MANIFEST, *listed]:
        if listed.get(name) != _checksum_line(name, _member(members, name)):
            raise StoredFormError(f"{name} does not match its checksum")
    for name in members.keys() - {_CHECKSUMS, *listed, *manifest.files}:
        raise StoredFormError(f"{name} has been added to it")
    for name in {manifest.model, *manifest.external_data.values()} - manifest.files.keys():
        raise StoredFormError(f"its manifest does not list {name}")
    for name, file in manifest.files.items():
        if len(data := _member(members, name)) != file.bytes or archive.crc32(data) != file.crc32:
            raise StoredFormError(f"{name} does not match its checksum")
    return manifest


def _member(members: Mapping[str, memoryview], name: str) -> memoryview:
    if name not in members:
        raise StoredFormError(f"it lacks {name}")
    return members[name]


def _require_sizes(members: Mapping[str, memoryview]) -> None:
    for name, data in members.items():
        _require_at_most(name, data, _MAX_BYTES.get(name.partition("/")[0], len(data)))


def _require_at_most(name: str, data: memoryview, most: int) -> None:
    if len(data) > most:
        raise ModelError(f"{name} has {len(data):,} bytes, and a bundle allows it {most:,}.")


def _checksum_line(name: str, data: memoryview) -> bytes:
    """As `sha256sum` writes it."""
    state = hashlib.sha256()
    for chunk in archive.chunks(data):
        state.update(chunk)
    return f"{state.hexdigest()}  {name}\n".encode()


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except stored.UnknownNameError as error:
        raise ModelError(f"{name}: {printable(str(error)):.300}. Upgrade nnplug.") from None
    except StoredFormError as error:
        raise ModelError(
            f"{name} is a damaged or altered bundle: {printable(str(error)):.300}. "
            "Copy or compile it again."
        ) from None
    except OSError as error:
        raise ModelError(f"{name}: cannot read it: {error.strerror}.") from None
    except ModelError as error:
        error.args = (f"{name}: {error}",)
        raise
