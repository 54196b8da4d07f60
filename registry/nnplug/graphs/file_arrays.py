"""Weights that stay in their file until a translation asks for them."""

import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from attrs import frozen

from nnplug.errors import ModelError
from nnplug_spec import Array, Shape

LARGE_FILE_BYTES: Final = 32 << 20
"""A smaller file is read whole, and may then be changed or removed at will."""
LARGE_ARRAY_BYTES: Final = 64 << 10
_PIECE_BYTES: Final = 4 << 20
"""So much is mapped at a time, lest a large array be in memory twice."""


class WeightFile:
    """An open file, which may be renamed, replaced or removed, but not rewritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream = path.open("rb")
        weakref.finalize(self, self.stream.close)
        self._state = self._current_state()
        self.size = self._state[0]

    def require_unchanged(self) -> None:
        """Raise if someone has written to the file since it was opened."""
        if self._current_state() != self._state:
            raise ModelError(f"{self.path} has changed since it was loaded. Load the model again.")

    def read(self, span: range) -> bytes:
        """Return some of the file's bytes."""
        self.stream.seek(span.start)
        return self.stream.read(len(span))

    def map(self) -> mmap.mmap:
        """Map the whole file, for reading."""
        return mmap.mmap(self.stream.fileno(), 0, access=mmap.ACCESS_READ)

    def array(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array:
        """Return a copy, which is aligned and which nothing that happens to the file can reach."""
        self.require_unchanged()
        array = np.empty(shape, dtype)
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, data.size, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            piece[:] = np.memmap(self.stream, np.uint8, "r", offset + start, piece.shape)
        return array

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns


@frozen(eq=False)
class MappedFile:
    """A file that lies in memory already, as a member of a bundle does."""

    data: memoryview

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.data)

    def read(self, span: range) -> bytes:
        """Return some of the file's bytes."""
        return self.data[span.start : span.stop].tobytes()

    def array(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array:
        """Return a view. A tensor copies it only if it is not aligned to its elements."""
        return np.frombuffer(self.data, dtype, math.prod(shape), offset).reshape(shape)


StoredFile: TypeAlias = WeightFile | MappedFile


@frozen
class FileArray:
    """Where an array lies in a file."""

    file: StoredFile
    offset: int
    dtype: np.dtype[Any]
    shape: Shape

    def read(self) -> Array:
        """Return its elements."""
        return self.file.array(self.offset, self.dtype, self.shape)
