"""ONNX's element types, and the constants that a file holds or points to."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Final, TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from nnplug.errors import ModelError
from nnplug.graphs.file_arrays import (
    LARGE_ARRAY_BYTES,
    LARGE_FILE_BYTES,
    FileArray,
    MappedFile,
    StoredFile,
    WeightFile,
)
from nnplug.limits import Limits, require_within
from nnplug.readers.onnx.limits import MAX_RANK
from nnplug_spec import Array, DataType, LayerValidationError

Place: TypeAlias = tuple[StoredFile, range]
"""Where a tensor's bytes lie."""
Origin: TypeAlias = Path | Mapping[str, MappedFile] | None
"""The model's own file, beside which its external data is sought, or else that data by name."""

DATA_TYPES: Final[dict[int, DataType]] = {
    helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype
    for dtype in DataType
    if not dtype.is_quantized
}
ELEMENT_TYPES: Final = {dtype: code for code, dtype in DATA_TYPES.items()}
# These are packed several to a byte.
_NARROW_BITS: Final = {
    **dict.fromkeys(["INT2", "UINT2"], 2),
    **dict.fromkeys(["INT4", "UINT4", "FLOAT4E2M1"], 4),
    **dict.fromkeys(["FLOAT6E2M3", "FLOAT6E3M2"], 6),
}


def type_name(code: int) -> str:
    """Return ONNX's name for an element type."""
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code) if known else f"number {code}"


def data_type(code: int) -> DataType:
    """Return the contract's type for one of ONNX's."""
    if code not in DATA_TYPES:
        raise LayerValidationError(f"tensors of type {type_name(code)} are not supported")
    return DATA_TYPES[code]


class TensorReader:
    """Decodes a model's constants. External data is read from its `origin` only."""

    def __init__(self, origin: Origin = None, limits: Limits | None = None) -> None:
        self.opened: dict[str, Path] = {}
        """The files of external data that have been read, by the model's names for them."""
        self._limits = limits or Limits()
        self._origin = origin
        self._large_files: dict[Path, WeightFile] = {}
        self._unread: dict[Path | MappedFile, int] = {}

    def initializer(self, proto: TensorProto, place: Place | None) -> Array | FileArray:
        """Return a tensor's elements, or for a large one in a large file, where they lie."""
        _check_shape(proto.name, tuple(proto.dims))
        place = self._external(proto) or place
        dtype = DATA_TYPES.get(proto.data_type)
        if place and dtype and dtype is not DataType.BOOLEAN and place[0].size >= LARGE_FILE_BYTES:
            file, span = place
            if len(span) == _stored_bytes(proto) >= LARGE_ARRAY_BYTES:
                return FileArray(file, span.start, dtype.numpy, tuple(proto.dims))
        return self._decoded(proto, place)

    def dense(self, proto: TensorProto) -> Array:
        """Return a tensor's elements."""
        _check_shape(proto.name, tuple(proto.dims))
        return self._decoded(proto, self._external(proto))

    def _decoded(self, proto: TensorProto, place: Place | None) -> Array:
        data = place[0].read(place[1]) if place else None
        try:
            if data is None:
                array = numpy_helper.to_array(proto)
            elif proto.data_type in DATA_TYPES:
                array = np.frombuffer(data, DATA_TYPES[proto.data_type].numpy).reshape(proto.dims)
            else:
                packed = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
                array = numpy_helper.to_array(packed)
        except (KeyError, TypeError, ValueError, IndexError, OverflowError, RuntimeError):
            raise ModelError(
                f'the constant "{proto.name}" is damaged: its data is not that of a tensor of '
                f"type {type_name(proto.data_type)} and shape {list(proto.dims)}"
            ) from None
        # Backends may rely on a boolean's byte being 0 or 1.
        return np.asarray(array.view(np.uint8) != 0) if array.dtype == bool else array

    def sparse(self, proto: SparseTensorProto) -> Array:
        """Return a sparse tensor's elements, with zeros where it gives none."""
        name, shape = proto.values.name, tuple(proto.dims)
        _check_shape(name, shape)
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        nbytes = math.prod(max(length, 1) for length in shape) * values.itemsize
        require_within(self._limits, "tensor_bytes", nbytes, f'the sparse constant "{name}"')
        array = np.zeros(shape, values.dtype)
        try:
            if indices.ndim == 1:
                array.reshape(-1)[indices] = values
            else:
                array[tuple(indices.T)] = values
        except (IndexError, TypeError, ValueError):
            raise ModelError(f'the sparse constant "{name}" has indices that do not fit') from None
        return array

    def _external(self, proto: TensorProto) -> Place | None:
        if proto.data_location != TensorProto.EXTERNAL:
            return None
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        subject = f'the constant "{proto.name}" is stored in {location!r}'
        try:
            file = self._file(location, subject)
            offset = int(entries.get("offset", 0))
            length = int(entries["length"]) if "length" in entries else _stored_bytes(proto)
            if not 0 <= offset <= offset + length <= file.size:
                raise ModelError(
                    f"{subject} at {offset} + {length}, but that has {file.size} bytes."
                )
            # Tied weights share bytes, but endless sharing would turn a small file into any amount
            # of memory.
            same = file.path if isinstance(file, WeightFile) else file
            self._unread[same] = self._unread.get(same, 4 * file.size) - length
            if self._unread[same] < 0:
                raise ModelError(f"{subject}, whose bytes too many constants share.")
            require_within(self._limits, "tensor_bytes", length, f'the constant "{proto.name}"')
            return file, range(offset, offset + length)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{subject}, which cannot be read: {error}") from None

    def _file(self, location: str, subject: str) -> StoredFile:
        if (origin := self._origin) is None:
            raise ModelError(f"{subject}. Load the model by its path, so that this can be found.")
        if not isinstance(origin, Path):
            if location not in origin:
                raise ModelError(f"{subject}, which the bundle does not hold.")
            return origin[location]
        folder = origin.parent.resolve()
        path = (folder / location).resolve()
        if not path.is_relative_to(folder) and not _is_stored_with(origin, location, path):
            raise ModelError(
                f"{subject}, which lies outside the model's folder or links out of it. "
                "Put the model and its data in one folder."
            )
        if not path.is_file():
            raise ModelError(f"{subject}, but {folder} has no such file.")
        file = self._large_files.get(path) or WeightFile(path)
        if file.size >= LARGE_FILE_BYTES:
            self._large_files[path] = file
        self.opened[location] = path
        return file


def _stored_bytes(proto: TensorProto) -> int:
    width = helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
    bits = _NARROW_BITS.get(type_name(proto.data_type), 8 * width)
    return (math.prod(proto.dims) * bits + 7) // 8


def _is_stored_with(model: Path, location: str, target: Path) -> bool:
    """Whether a link in the model's folder leads to the very folder that the model's link does.

    A hub's cache is laid out so. Whoever made the links could put a model in that folder, and so
    gains nothing by them.
    """
    named = Path(location)
    is_local = not named.is_absolute() and ".." not in named.parts
    return is_local and target.parent == model.resolve().parent


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise ModelError(f'the constant "{name}" has the impossible shape {list(shape[:MAX_RANK])}')
