"""Weights that stay in their file until a translation asks for them."""

import os
import weakref
from pathlib import Path
from typing import Any, Final

import numpy as np
from attrs import frozen

from nnplug.errors import ModelError
from nnplug_spec import Array, Shape

LARGE_FILE_BYTES: Final = 32 << 20
"""A smaller file is read whole, and may then be changed or removed at will."""
LARGE_ARRAY_BYTES: Final = 64 << 10


class WeightFile:
    """An open file, which may be renamed, replaced or removed, but not rewritten."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stream = path.open("rb")
        weakref.finalize(self, self.stream.close)
        self._state = self._current_state()
        self.size = self._state[0]

    def require_unchanged(self) -> None:
        """Raise if someone has written to the file since it was opened."""
        if self._current_state() != self._state:
            raise ModelError(f"{self._path} has changed since it was loaded. Load the model again.")

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns


@frozen
class FileArray:
    """Where an array lies in a file."""

    file: WeightFile
    offset: int
    dtype: np.dtype[Any]
    shape: Shape

    def read(self) -> Array:
        """Return a copy, which is aligned and which nothing that happens to the file can reach."""
        self.file.require_unchanged()
        return np.array(np.memmap(self.file.stream, self.dtype, "r", self.offset, self.shape))
