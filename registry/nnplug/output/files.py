"""Output files, written whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nnplug_spec import Error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, or is deleted if the block raises."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must be written to, never replaced. A folder fails here.
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".nnplug-{secrets.token_hex(8)}.tmp")
        try:
            with partial.open("xb") as file:
                yield file
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
    except FileNotFoundError:
        raise Error(f"cannot write {path}: its folder does not exist. Make it first.") from None
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}. Choose another path.") from error
