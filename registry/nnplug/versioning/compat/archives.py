"""Unpacking an untrusted wheel or sdist."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from nnplug.output.wording import size
from nnplug_spec import Error

MAX_FILES = 50_000
MAX_BYTES = 4 << 30
MAX_TEXT_BYTES = 64 << 20

_TEXT = re.compile(
    r".*\.py|pyproject\.toml|setup\.cfg|(entry_points|requires)\.txt|METADATA|PKG-INFO"
)
_CHUNK = 1 << 20
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError)


def unpack(archive: Path, folder: Path, *, whole: bool) -> None:
    """Write the archive's regular files into the folder. Links and devices are left out.

    Without `whole`, files other than source and metadata are created empty.
    """
    allowed = room = MAX_BYTES if whole else MAX_TEXT_BYTES
    claimed = 0
    try:
        for count, (name, length, content) in enumerate(_members(archive), 1):
            claimed += length
            if count > MAX_FILES or claimed > MAX_BYTES:
                raise Error(f"it holds over {MAX_FILES:,} files or {size(MAX_BYTES)}")
            if content is None:
                continue
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or re.search(r"[\\:]", name):
                raise Error(f"its member {name!r} is not a plain path inside it")
            target = folder.joinpath(*path.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                while (whole or _TEXT.fullmatch(path.name)) and (chunk := content.read(_CHUNK)):
                    if (room := room - len(chunk)) < 0:
                        raise Error(f"it unpacks to over {size(allowed)}")
                    file.write(chunk)
    except (Error, zipfile.BadZipFile, tarfile.TarError, *_DAMAGE) as error:
        raise Error(f"cannot read {archive} as a wheel or an sdist: {error}.") from None


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if archive.suffix in (".whl", ".zip"):
        with zipfile.ZipFile(archive) as zipped:
            for item in zipped.infolist():
                with zipped.open(item) as content:
                    yield item.filename, item.file_size, None if item.is_dir() else content
    else:
        with tarfile.open(archive, "r|*") as tar:
            for member in tar:
                yield member.name, member.size, tar.extractfile(member) if member.isreg() else None
