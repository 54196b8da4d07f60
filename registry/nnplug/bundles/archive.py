"""A zip archive whose members are uncompressed and aligned, so that they can be mapped."""

import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from nnplug.graphs.file_arrays import LARGE_FILE_BYTES, WeightFile
from nnplug.graphs.stored import StoredFormError
from nnplug.output.files import writing

ALIGNMENT: Final = 64

_LOCAL_HEADER: Final = struct.Struct("<4s22xHH")
"""The signature, and the lengths of the name and of the extra fields."""
_SIGNATURE: Final = b"PK\x03\x04"
_PADDING_FIELD: Final = struct.Struct("<HHH")
_PADDING_ID: Final = 0xD935
"""The extra field that Android's zipalign pads with."""
_ZIP64_FIELD_BYTES: Final = 20
_CHUNK_BYTES: Final = 8 << 20


def starts_with(head: bytes, member: str) -> bool:
    """Whether these are the first bytes of such an archive, whose first member has this name."""
    name = member.encode() + _PADDING_ID.to_bytes(2, "little")
    return head.startswith(_SIGNATURE) and head.startswith(name, _LOCAL_HEADER.size)


def write_archive(path: Path, members: Mapping[str, memoryview]) -> None:
    """Write the members in this order, with no times or owners, and whole or not at all."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            header = _LOCAL_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES
            padding = -(archive.start_dir + header + _PADDING_FIELD.size) % ALIGNMENT
            info = zipfile.ZipInfo(name)
            info.create_system, info.external_attr = 3, 0o100644 << 16
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, ALIGNMENT) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                for chunk in chunks(data):
                    member.write(chunk)


def contents(file: WeightFile) -> memoryview:
    """Map a large file. A small one is read, and may then be changed at will."""
    return memoryview(file.map() if file.size >= LARGE_FILE_BYTES else file.read(range(file.size)))


def read_archive(data: memoryview, file: WeightFile | None) -> dict[str, memoryview]:
    """Return a view of each member. `file` is where the data comes from, if it has a file."""
    try:
        infos = zipfile.ZipFile(file.stream if file else io.BytesIO(data.obj)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError):
        raise StoredFormError("it is truncated, or is no zip archive") from None
    members, end = {}, 0
    for info in sorted(infos, key=lambda each: each.header_offset):
        name, offset = info.filename, info.header_offset
        if info.compress_type != zipfile.ZIP_STORED:
            raise StoredFormError(f"{name} is compressed, so the archive has been repacked")
        if name in members or not end <= offset <= len(data) - _LOCAL_HEADER.size:
            raise StoredFormError(f"{name} occurs twice, or does not lie in a place of its own")
        signature, *lengths = _LOCAL_HEADER.unpack_from(data, offset)
        start = offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != _SIGNATURE:
            raise StoredFormError(f"{name} does not lie where the archive's directory says")
        if (end := start + info.file_size) > len(data):
            raise StoredFormError(f"{name} claims {info.file_size:,} bytes, more than there are")
        members[name] = data[start:end]
    return members


def crc32(data: memoryview) -> int:
    """Return the checksum that zip uses. It takes a quarter of the time of SHA-256."""
    checksum = 0
    for chunk in chunks(data):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def chunks(data: memoryview) -> Iterator[memoryview]:
    """Yield the data in pieces. A mapped file's pages leave the process after each."""
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]
        if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            data.obj.madvise(mmap.MADV_DONTNEED)
