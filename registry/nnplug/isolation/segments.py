"""Memory that a host and its worker both map. It is in no folder, so none is left behind."""

import mmap
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnplug.planning.packing import round_up
from nnplug_spec import Array, TensorInfo

_ALIGNMENT = 4096  # Enough for any factory to import the tensors.


@contextmanager
def offered(infos: Sequence[TensorInfo]) -> Iterator[tuple[tuple[str, str] | None, list[Array]]]:
    """Yield the address that `attach` takes inside the block, and an array for each tensor.

    There is no address for tensors whose shapes depend on data, nor on systems other than Linux.
    """
    if sys.platform != "linux" or any(info.is_dynamic for info in infos):
        yield None, []
        return
    import fcntl

    name = f"nnplug-{secrets.token_hex(16)}"
    with os.fdopen(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(sum(map(_size, infos)))
        # If the worker could shrink it, the host's next access would crash.
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        yield (f"/proc/{os.getpid()}/fd/{file.fileno()}", name), _arrays(file.fileno(), infos)


def attach(path: str, name: str, infos: Sequence[TensorInfo]) -> list[Array] | None:
    """Map what the host offers. Return None if it is out of reach, as from another machine."""
    try:
        # Elsewhere the path may be another program's file, so it is opened only if it has the name.
        if name not in str(Path(path).readlink()):
            return None
        with Path(path).open("r+b") as file:
            return _arrays(file.fileno(), infos)
    except OSError:
        return None


def _arrays(descriptor: int, infos: Sequence[TensorInfo]) -> list[Array]:
    memory, arrays, offset = mmap.mmap(descriptor, 0), [], 0
    for info in infos:
        arrays.append(np.ndarray(info.shape, info.dtype.numpy, memory, offset))
        offset += _size(info)
    return arrays


def _size(info: TensorInfo) -> int:
    return round_up(max(info.nbytes, 1), _ALIGNMENT)
