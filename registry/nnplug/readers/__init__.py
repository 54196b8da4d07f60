"""Reading model files. A format's parser is imported only when a file of that format comes."""

import functools
import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

from nnplug.errors import ModelError, within_memory
from nnplug.graphs.file_arrays import LARGE_FILE_BYTES, MappedFile, WeightFile
from nnplug.graphs.model import GraphModel, Model
from nnplug.limits import Limits, require_within
from nnplug_spec import Graph


@runtime_checkable
class ExportedProgram(Protocol):
    """What tells a `torch.export.ExportedProgram`, without importing torch."""

    def run_decompositions(self) -> object: ...


ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | Graph | ExportedProgram
)

_NO_SIGNATURES = "an ONNX model has no signatures. Leave the signature out."
_UNPACK = "Unpack it, and give the .tflite or .onnx file inside."
_EXPORT = "Export it with torch.onnx.export."
_EXPORT_MODULE = "Export the module that it was made from with torch.onnx.export."
_FETCH = "Download the file itself, not the page about it."
_IMPOSTORS = [
    (b"version https://git-lfs", "a Git LFS pointer. Fetch the model with `git lfs pull`."),
    (b"<!doctype html", f"an HTML page. {_FETCH}"),
    (b"<html", f"an HTML page. {_FETCH}"),
    (b"pk\x03\x04", f"a zip archive. {_UNPACK}"),
    (b"\x1f\x8b\x08", f"a gzip archive. {_UNPACK}"),
    (b"\xfd7zxz", f"an xz archive. {_UNPACK}"),
    (b"bzh", f"a bzip2 archive. {_UNPACK}"),
    (b"\x80\x02", f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (b"\x80\x04\x95", f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (b"\x89hdf", "an HDF5 file, such as a Keras model. Convert it to TFLite or ONNX."),
    (b"\x93numpy", "a numpy array. Inputs go after the model, with --input."),
    (b"gguf", "a GGUF file. nnplug reads TFLite and ONNX."),
]
# By a FlatBuffer's identifier, which follows its first four bytes.
_FLATBUFFERS = {
    b"ORTM": "a file in ONNX Runtime's own .ort format. Give the .onnx file that it was made from.",
    b"ET12": f"an ExecuTorch program (.pte). {_EXPORT_MODULE}",
}
# By the end of a member's path. A .pt2 file holds pickles too, so it comes before the checkpoint.
_ARCHIVES = {
    ("/archive_format", "serialized_exported_program.json"): (
        "a program saved by torch.export (.pt2). Convert it with "
        "torch.onnx.export(torch.export.load(path), f='model.onnx')."
    ),
    ("/constants.pkl",): f"a TorchScript module. {_EXPORT_MODULE}",
    ("/data.pkl",): f"a PyTorch checkpoint. {_EXPORT}",
    ("/model.weights.h5",): "a Keras model. Convert it to TFLite or ONNX.",
}

# A ModelProto may begin with any of its fields. These are their protobuf tags.
_ONNX_FIRST_BYTES = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
_HEAD_BYTES = 512


@within_memory("reading the model")
def read_model(
    source: ModelSource | Model, signature: str | None = None, limits: Limits | None = None
) -> Model:
    """Read a path, a file's bytes, a graph or a program. The format is told from the content."""
    limits = limits or Limits()
    if isinstance(source, Model):
        return source
    if isinstance(source, Graph):
        return GraphModel(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _reader(bytes(source), None, signature, limits)()
    if isinstance(source, ExportedProgram):
        if signature is not None:
            raise ModelError("an exported program has no signatures. Leave the signature out.")
        from nnplug.readers import exported

        return exported.read(source, limits)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or a Graph, not {type(source).__name__}")
    path = Path(source)
    try:
        return _file_reader(path, signature, limits)()
    except ModelError as error:
        error.args = (f"{path}: {error}",)
        raise


@within_memory("reading the model")
def read_mapped(
    file: MappedFile, external: Mapping[str, MappedFile], signature: str | None, limits: Limits
) -> Model:
    """Read a file that is mapped, with its external data by name. Weights stay where they lie."""
    if file.read(range(4, 8)) == b"TFL3":
        from nnplug.readers import tflite

        return tflite.read(file.data, signature)
    if signature is not None:
        raise ModelError(_NO_SIGNATURES)
    from nnplug.readers.onnx.model import decode, read, read_large

    if file.size >= LARGE_FILE_BYTES:
        return read_large(file, external, limits)
    return read(decode(file.data.tobytes()), external, limits)


def _file_reader(path: Path, signature: str | None, limits: Limits) -> Callable[[], Model]:
    try:
        size = path.stat().st_size
        require_within(limits, "file_bytes", size, "the file")
        if size >= LARGE_FILE_BYTES and signature is None:
            file = WeightFile(path)
            head = file.stream.read(_HEAD_BYTES)
            if head[0] in _ONNX_FIRST_BYTES and head[4:8] != b"TFL3" and not _impostor(head):
                from nnplug.readers.onnx.model import read_large

                return functools.partial(read_large, file, path, limits)
        data = path.read_bytes()
    except FileNotFoundError:
        raise ModelError("there is no such file. Check the path.") from None
    except IsADirectoryError:
        example = "".join(f", such as {inside}" for inside in sorted(path.glob("*.onnx"))[:1])
        raise ModelError(f"it is a folder. Give a .tflite or .onnx file{example}.") from None
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}.") from None
    return _reader(data, path, signature, limits)


def _reader(
    data: bytes, path: Path | None, signature: str | None, limits: Limits
) -> Callable[[], Model]:
    """Return the rest of the work, so that an ONNX file's bytes are freed before it is done."""
    if data[4:8] == b"TFL3":
        from nnplug.readers import tflite

        return functools.partial(tflite.read, data, signature)
    if impostor := _impostor(data):
        raise ModelError(f"it is not a model but {impostor}")
    if data[0] not in _ONNX_FIRST_BYTES:
        raise ModelError("it is neither a TFLite nor an ONNX model. Export or download it again.")
    if signature is not None:
        raise ModelError(_NO_SIGNATURES)
    from nnplug.readers.onnx.model import decode, read

    return functools.partial(read, decode(data), path, limits)


def _impostor(data: bytes) -> str | None:
    if not data:
        return "an empty file. Export or download it again."
    if data[4:8] in _FLATBUFFERS:
        return _FLATBUFFERS[data[4:8]]
    if data.startswith(b"PK\x03\x04") and (archive := _known_archive(data)):
        return archive
    if data[257:262] == b"ustar":
        return f"a tar archive. {_UNPACK}"
    if data[8:10] == b'{"' and data[4:8] == bytes(4):
        return f"a safetensors file, which holds weights and no graph. {_EXPORT}"
    head = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((what for magic, what in _IMPOSTORS if head.startswith(magic)), None)


def _known_archive(data: bytes) -> str | None:
    import zipfile

    try:
        members = [f"/{name}" for name in zipfile.ZipFile(io.BytesIO(data)).namelist()]
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "a zip archive that is truncated or damaged. Download it again."
    return next(
        (what for ends, what in _ARCHIVES.items() if any(m.endswith(ends) for m in members)), None
    )
