"""A failing case as a file: a zip of one JSON manifest and raw arrays. See `docs/checking.md`.

Users keep these files, so every later release must read what this one writes.
"""

import functools
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
from attrs import field, frozen

from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.tolerances import require_float_tolerance
from nnplug.graphs import stored
from nnplug.output.files import writing
from nnplug.plugins.version_gate import member_of
from nnplug_spec import API_VERSION, BackendDeclaration, Error, Tensor

FORMAT: Final = "nnplug-reproducer"
VERSION: Final = 1

_MANIFEST: Final = "manifest.json"


class ReproducerError(Error):
    """A reproducer is missing, damaged or newer than this nnplug, or cannot be written."""


def code_options(declaration: BackendDeclaration, values: Mapping[str, object]) -> tuple[str, ...]:
    """Return, as `--option` takes them, the values that a replay must get from its user."""
    return tuple(
        f"{declaration.id}.{option.name}={values[option.name]}"
        for option in declaration.options
        if member_of(option, "loads_code", declaration.api_version)
        and str(values.get(option.name, option.default)) != str(option.default)
    )


@frozen(kw_only=True)
class Reproducer:
    """A case, with the backend that failed it and what was found."""

    backend: str
    options: Mapping[str, object] = field(factory=dict)
    float_tolerance: float | None = None
    subject: str
    message: str
    case: Case

    def save(self, folder: Path) -> Path:
        """Write it into a folder, under a name that follows from its case, and return its path."""
        encoder = stored.Encoder()
        try:
            networks = [_write_trial(trial, encoder) for trial in self.case.trials]
        except stored.StoredFormError as error:
            raise ReproducerError(f"the case cannot be saved: {error}.") from None
        case = {"probe": self.case.probe.value, "factory": self.case.factory, "networks": networks}
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "api_version": API_VERSION.dotted,
            "backend": self.backend,
            "options": {key: str(value) for key, value in self.options.items()},
            "float_tolerance": self.float_tolerance,
            "subject": self.subject,
            "message": self.message,
            **case,
        }
        text = json.dumps(manifest, indent=1, allow_nan=False).encode()
        if len(text) > stored.MAX_DOCUMENT_BYTES:
            raise ReproducerError("the case cannot be saved: it has too many layers.")
        what = self.case.nodes[0].type if self.case.trials else self.case.probe.value
        stem = re.sub(r"[^\w-]", "_", f"{self.backend}-{what}", flags=re.ASCII)[:80]
        path = folder / f"{stem}-{hashlib.sha256(json.dumps(case).encode()).hexdigest()[:8]}.zip"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ReproducerError(
                f"cannot make {folder}: {error.strerror}. Choose another folder."
            ) from error
        with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in {_MANIFEST: memoryview(text), **encoder.arrays}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Reproducer":
        """Read a file that `save` wrote, in this version or an earlier one."""
        try:
            with Path(path).open("rb") as file, stored.validating():
                return _read(zipfile.ZipFile(file))
        except OSError as error:
            raise ReproducerError(f"cannot read {path}: {error.strerror or error}.") from None
        except stored.UnknownNameError as error:
            raise ReproducerError(
                f"{path}: {error}. Unless it is damaged, a later nnplug wrote it. Upgrade nnplug."
            ) from None
        except stored.StoredFormError as error:
            raise ReproducerError(
                f"{path} is damaged, or is not a reproducer: {error}. `nnplug check` and "
                "`nnplug diff` write them."
            ) from error


def _read(archive: zipfile.ZipFile) -> Reproducer:
    if _MANIFEST not in archive.namelist():
        raise KeyError(_MANIFEST)
    if archive.getinfo(_MANIFEST).file_size > stored.MAX_DOCUMENT_BYTES:
        raise ValueError("its manifest is implausibly large")
    manifest = json.loads(archive.read(_MANIFEST))
    version, probe = manifest["version"], manifest.get("probe")
    if manifest["format"] != FORMAT or type(version) is not int or version < 1:
        raise ValueError("its manifest is of another format")
    if version > VERSION:
        raise stored.UnknownNameError(
            f"it has format version {version}, and this nnplug reads up to {VERSION}"
        )
    if probe not in list(Probe):
        raise stored.UnknownNameError(f'it holds a probe "{probe}" that this nnplug does not have')
    decoder = stored.Decoder(functools.partial(_read_array, archive))
    trials = tuple(_read_trial(entry, decoder) for entry in manifest["networks"])
    case = Case(Probe(probe), trials, manifest["factory"])
    is_for_factories = case.probe.is_for_factories
    if is_for_factories != isinstance(case.factory, str) or is_for_factories == bool(case.nodes):
        raise ValueError(f"its contents do not suit the probe {probe}")
    require_float_tolerance(manifest["float_tolerance"])
    return Reproducer(
        backend=str(manifest["backend"]),
        options=dict(manifest["options"]),
        float_tolerance=manifest["float_tolerance"],
        subject=str(manifest["subject"]),
        message=str(manifest["message"]),
        case=case,
    )


def _read_array(archive: zipfile.ZipFile, name: str, size: int) -> memoryview:
    if archive.getinfo(name).file_size != size:
        raise ValueError(f"{name} is not the size of its tensor")
    return memoryview(bytearray(archive.read(name)))


def _write_trial(trial: Trial, encoder: stored.Encoder) -> dict[str, Any]:
    document = encoder.graph(trial.graph)
    for layer in document["layers"]:
        layer["on_reference"] = layer["name"] in trial.on_reference
    runs = [[feed[tensor.name] for tensor in trial.graph.inputs] for feed in trial.feeds]
    return document | {"runs": encoder.value(runs)}


def _read_trial(document: Any, decoder: stored.Decoder) -> Trial:
    graph, feeds = decoder.graph(document), []
    for run in decoder.value(document["runs"]):
        feeds.append({tensor.name: array for tensor, array in zip(graph.inputs, run, strict=True)})
        for tensor, array in zip(graph.inputs, run, strict=True):
            Tensor(tensor.name, tensor.info, np.asarray(array))  # Checks its shape and type.
    if not feeds or not graph.outputs or not all(map(graph.producer, graph.outputs.values())):
        raise ValueError("a network has no runs, or outputs that no layer writes")
    names = tuple(layer["name"] for layer in document["layers"] if layer["on_reference"])
    return Trial(graph, tuple(feeds), names)
