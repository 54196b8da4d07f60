"""A failing case as a file: a zip of one JSON manifest and raw arrays. See `docs/checking.md`.

Reading one runs nothing and imports nothing: names in it are looked up among the contract's own.
Users keep these files, so every later release must read what this one writes. The format rests on
the contract's frozen names alone: those of layers, of their fields, and of enumerations' members.
"""

import enum
import hashlib
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import attrs
import numpy as np
from attrs import field, frozen

import nnplug_spec as spec
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.tolerances import require_float_tolerance
from nnplug.output.files import writing
from nnplug_spec import API_VERSION, Array, DataType, Error, Graph, Node, Tensor, TensorInfo

FORMAT: Final = "nnplug-reproducer"
VERSION: Final = 1

_MANIFEST: Final = "manifest.json"
_MOST_MANIFEST_BYTES: Final = 64 << 20
_MOST_ARRAY_BYTES: Final = 4 << 30
"""Against a small file that unpacks to a huge one. Neither bound may ever be lowered."""
_RECORDS: Final[Mapping[str, type]] = {
    kind.__name__: kind
    for kind in (*spec.LAYER_TYPES, spec.Quantization, spec.TensorInfo, spec.ViewsDescriptor)
}
_ENUMS: Final[Mapping[str, Any]] = {
    each.type.__name__: each.type
    for record in _RECORDS.values()
    for each in attrs.fields(record)
    if isinstance(each.type, enum.EnumType)
}
_DAMAGE: Final = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    Error,
)


class ReproducerError(Error):
    """A reproducer is missing, damaged or newer than this nnplug, or cannot be written."""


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
        arrays: dict[str, bytes] = {}
        case = {
            "probe": self.case.probe.value,
            "factory": self.case.factory,
            "networks": [_write_trial(trial, arrays) for trial in self.case.trials],
        }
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
        if len(text) > _MOST_MANIFEST_BYTES:
            raise _unsavable("so many layers")
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, data in {_MANIFEST: text, **arrays}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        what = self.case.nodes[0].type if self.case.trials else self.case.probe.value
        stem = re.sub(r"[^\w-]", "_", f"{self.backend}-{what}", flags=re.ASCII)[:80]
        path = folder / f"{stem}-{_digest(json.dumps(case).encode())[:8]}.zip"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ReproducerError(
                f"cannot make {folder}: {error.strerror}. Choose another folder."
            ) from error
        with writing(path) as file:
            file.write(packed.getvalue())
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Reproducer":
        """Read a file that `save` wrote, in this version or an earlier one."""
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = _read_manifest(archive)
                trials = tuple(_read_trial(entry, archive) for entry in manifest["networks"])
                if manifest["probe"] not in list(Probe):
                    raise _unknown(f'the probe "{manifest["probe"]}"')
                case = Case(Probe(manifest["probe"]), trials, manifest["factory"])
                if case.probe.is_for_factories != isinstance(case.factory, str) or (
                    case.probe.is_for_factories == bool(case.nodes)
                ):
                    raise ValueError(f"its contents do not suit the probe {case.probe}")
                require_float_tolerance(manifest["float_tolerance"])
                return cls(
                    backend=str(manifest["backend"]),
                    options=dict(manifest["options"]),
                    float_tolerance=manifest["float_tolerance"],
                    subject=str(manifest["subject"]),
                    message=str(manifest["message"]),
                    case=case,
                )
        except ReproducerError as error:
            raise ReproducerError(f"{path}: {error}") from None
        except OSError as error:
            raise ReproducerError(f"cannot read {path}: {error.strerror or error}.") from None
        except _DAMAGE as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ReproducerError(
                f"{path} is damaged, or is not a reproducer: {problem}. `nnplug check` and "
                "`nnplug diff` write them."
            ) from error


def _read_manifest(archive: zipfile.ZipFile) -> Any:
    if _MANIFEST not in archive.namelist():
        raise KeyError(_MANIFEST)
    if archive.getinfo(_MANIFEST).file_size > _MOST_MANIFEST_BYTES:
        raise ValueError("its manifest is implausibly large")
    manifest = json.loads(archive.read(_MANIFEST))
    version = manifest["version"]
    if manifest["format"] != FORMAT or type(version) is not int or version < 1:
        raise ValueError("its manifest is of another format")
    if version > VERSION:
        raise ReproducerError(
            f"it has format version {version}, and this nnplug reads up to {VERSION}. "
            "Upgrade nnplug."
        )
    return manifest


def _write_trial(trial: Trial, arrays: dict[str, bytes]) -> dict[str, Any]:
    graph = trial.graph
    used = (t for node in graph.nodes for t in node.inputs + node.outputs)
    index = {tensor: i for i, tensor in enumerate(dict.fromkeys([*graph.inputs, *used]))}
    return {
        "tensors": [
            {"name": t.name, "info": _encode(t.info, arrays), "value": _encode(t.value, arrays)}
            for t in index
        ],
        "layers": [
            {
                "name": node.name,
                "layer": _encode(node.layer, arrays),
                "inputs": [index[tensor] for tensor in node.inputs],
                "outputs": [index[tensor] for tensor in node.outputs],
                "on_reference": node.name in trial.on_reference,
            }
            for node in graph.nodes
        ],
        "inputs": [index[tensor] for tensor in graph.inputs],
        "outputs": [{"name": name, "tensor": index[t]} for name, t in graph.outputs.items()],
        "runs": [[_encode(feed[t.name], arrays) for t in graph.inputs] for feed in trial.feeds],
    }


def _read_trial(entry: Any, archive: zipfile.ZipFile) -> Trial:
    tensors = {
        index: Tensor(str(t["name"]), _decode(t["info"], archive), _decode(t["value"], archive))
        for index, t in enumerate(entry["tensors"])
    }
    nodes = [
        Node(
            str(layer["name"]),
            _decode(layer["layer"], archive),
            [tensors[i] for i in layer["inputs"]],
            [tensors[i] for i in layer["outputs"]],
        )
        for layer in entry["layers"]
    ]
    inputs = [tensors[i] for i in entry["inputs"]]
    graph = Graph(nodes, inputs, {str(o["name"]): tensors[o["tensor"]] for o in entry["outputs"]})
    for tensor in tensors.values():
        _require_bounded(tensor.info)
    feeds = []
    for run in entry["runs"]:
        feeds.append({t.name: _decode(x, archive) for t, x in zip(inputs, run, strict=True)})
        for tensor in inputs:
            Tensor(tensor.name, tensor.info, np.asarray(feeds[-1][tensor.name]))
    if not feeds or not graph.outputs or not all(map(graph.producer, graph.outputs.values())):
        raise ValueError("a network has no runs, or outputs that no layer writes")
    on_reference = frozenset(layer["name"] for layer in entry["layers"] if layer["on_reference"])
    return Trial(graph, tuple(feeds), on_reference)


def _encode(value: Any, arrays: dict[str, bytes]) -> Any:
    """Spell a value in JSON. What JSON lacks becomes an object whose `is` says what it is."""
    if type(value) in _ENUMS.values():
        return {"is": type(value).__name__, "member": value.name}
    if isinstance(value, TensorInfo) and value.nbytes > _MOST_ARRAY_BYTES:
        raise _unsavable(f"a tensor of {value}")
    if type(value) in _RECORDS.values():
        fields = attrs.asdict(value, recurse=False)
        return {"is": type(value).__name__, **{k: _encode(v, arrays) for k, v in fields.items()}}
    if isinstance(value, np.ndarray | bytes):
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        try:
            dtype = DataType.from_numpy(array.dtype)
        except spec.LayerValidationError:
            raise _unsavable(f"an array of {array.dtype}") from None
        words = array.astype(dtype.numpy, copy=False).view(f"u{array.itemsize}")
        data = words.astype(f"<u{array.itemsize}").tobytes()
        arrays[name := f"arrays/{_digest(data)[:24]}"] = data
        kind = "bytes" if isinstance(value, bytes) else "array"
        return {"is": kind, "dtype": dtype.name, "shape": list(array.shape), "file": name}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"is": "mapping", "items": {k: _encode(v, arrays) for k, v in value.items()}}
    if isinstance(value, list | tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, np.generic):
        return _encode(value.item(), arrays)
    if isinstance(value, float) and not math.isfinite(value):
        return {"is": "float", "value": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise _unsavable(f"a value of the type {type(value).__name__}")


def _unsavable(what: str) -> ReproducerError:
    """What could not be read back is never written."""
    return ReproducerError(f"the case cannot be saved: a reproducer cannot hold {what}.")


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, archive) for item in value)
    if not isinstance(value, dict):
        return value
    match kind := value["is"]:
        case "array":
            return _read_array(value, archive)
        case "bytes":
            return _read_array(value, archive).tobytes()
        case "mapping":
            return {key: _decode(item, archive) for key, item in value["items"].items()}
        case "float":
            return float(value["value"])
    fields = {key: _decode(item, archive) for key, item in value.items() if key != "is"}
    if kind in _ENUMS and fields["member"] in _ENUMS[kind].__members__:
        return _ENUMS[kind][fields["member"]]
    if kind in _RECORDS and set(fields) <= set(attrs.fields_dict(_RECORDS[kind])):
        return _RECORDS[kind](**fields)
    raise _unknown(f"a form of {kind}")


def _unknown(what: str) -> ReproducerError:
    return ReproducerError(
        f"it holds {what} that this nnplug does not have. It is damaged, or a later nnplug wrote "
        "it: try upgrading."
    )


def _read_array(entry: Any, archive: zipfile.ZipFile) -> Array:
    info = TensorInfo(entry["shape"], DataType[entry["dtype"]])
    _require_bounded(info)
    if archive.getinfo(entry["file"]).file_size != info.nbytes:
        raise ValueError(f"{entry['file']} is not the size of {info}")
    width = info.dtype.numpy.itemsize
    words = np.frombuffer(archive.read(entry["file"]), f"<u{width}").astype(f"u{width}")
    return words.view(info.dtype.numpy).reshape(info.shape)


def _require_bounded(info: TensorInfo) -> None:
    if info.nbytes > _MOST_ARRAY_BYTES:
        raise ValueError(f"a tensor of {info} is implausibly large")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
