"""What PoCL, the usual driver for CPUs, needs from its surroundings.

PoCL compiles into a folder and loads shared libraries from there. It checks neither what it reads
nor what it writes, so a damaged file or a full disk ends the process. It therefore works in a new
folder for each process, and finished binaries go to the host's cache, which has checksums.
"""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import pyopencl as cl

from nnplug_opencl.environment import default_variables
from nnplug_spec import Error

_REMEDY = "Set POCL_CACHE_DIR to a folder that has room, can be written and is not mounted noexec."


def is_pocl_cpu(device: cl.Device) -> bool:
    """Whether this is the host's processor, driven by PoCL."""
    is_cpu = bool(device.type & cl.device_type.CPU)
    return is_cpu and device.platform.name == "Portable Computing Language"


def startup_settings() -> contextlib.AbstractContextManager[None]:
    """Set the variables that PoCL reads as it starts. The user's own values are left alone."""
    # A binary holds each kernel's general form. By default PoCL would compile it again at the first
    # launch, for that launch's sizes. It reads this variable at every launch, so it has to stay.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    return default_variables(POCL_CACHE_DIR=_folder())


def missing_linker() -> str | None:
    """Say so if there is no linker. PoCL runs it for each kernel, and ends the process without."""
    if shutil.which("ld"):
        return None
    return (
        "PoCL needs the linker ld, which is not on the PATH. Install binutils, for example with: "
        "apt install binutils"
    )


def folder_problem(room: int = 1) -> str | None:
    """Say why PoCL could not write a library of `room` bytes and load it, if it could not."""
    folder = _folder()
    if folder is None:
        return f"PoCL needs a folder to compile in, and no temporary one will do. {_REMEDY}"
    try:
        _try_folder(folder, room)
    except OSError as error:
        return f"PoCL cannot compile in {folder}: {error.strerror}. {_REMEDY}"
    return None


def require_room(size: int) -> None:
    """Raise unless PoCL can write this many bytes to its folder."""
    if problem := folder_problem(size):
        raise Error(problem)


@functools.cache
def _folder() -> str | None:
    """Return the user's choice, or else a new folder that is deleted when the process ends."""
    if chosen := os.environ.get("POCL_CACHE_DIR"):
        with contextlib.suppress(OSError):
            Path(chosen).mkdir(parents=True, exist_ok=True)
        return chosen
    for parent in _parents():
        with contextlib.suppress(OSError):
            _try_folder(parent, 1)
            folder = tempfile.mkdtemp(prefix="nnplug-pocl-", dir=parent)
            atexit.register(_remove, folder, os.getpid())
            return folder
    return None


def _parents() -> Iterator[str]:
    """Yield places for the folder. Containers often have no /tmp, or mount it noexec."""
    with contextlib.suppress(OSError):
        yield tempfile.gettempdir()
    with contextlib.suppress(OSError, RuntimeError):
        cache = os.environ.get("NNPLUG_CACHE_DIR") or platformdirs.user_cache_dir("nnplug", False)
        if not cache.startswith("~"):
            Path(cache).mkdir(0o700, parents=True, exist_ok=True)
            yield str(Path(cache).absolute())


def _try_folder(folder: str, room: int) -> None:
    if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise PermissionError(0, "it is mounted noexec")
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(room))


def _remove(folder: str, owner: int) -> None:
    # A forked child runs its parent's exit handlers too, while the parent still needs the folder.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
