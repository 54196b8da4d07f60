"""Reading WAV. The standard library's reader refuses float samples and extensible headers."""

import struct

import numpy as np
from attrs import frozen

from nnplug.errors import InputError
from nnplug_spec import Array

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_FORMAT = struct.Struct("<HHIIHH")
_CHUNK = struct.Struct("<4sI")


@frozen(eq=False)
class Sound:
    """Samples from -1 to 1, with a row for each instant and a column for each channel."""

    samples: Array
    rate: int
    is_cut_short: bool
    """Whether the header states more samples than there are."""


def read_wav(data: bytes) -> Sound:
    """Decode integer or float PCM."""
    chunks: dict[bytes, bytes] = {}
    stated: dict[bytes, int] = {}
    position = 12
    while position + _CHUNK.size <= len(data):
        name, length = _CHUNK.unpack_from(data, position)
        position += _CHUNK.size
        # A recorder that streams never learns the length, and states more than there is.
        chunks.setdefault(name, data[position : position + length])
        stated.setdefault(name, length)
        position += length + length % 2
    header = chunks.get(b"fmt ", b"")
    if len(header) < _FORMAT.size:
        raise InputError("it is a WAV file with no header. Save or download it again.")
    code, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(header)
    if code == _EXTENSIBLE:
        code = int.from_bytes(header[24:26], "little")
    if not channels or bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(code, ()):
        raise InputError(
            f"its samples are not plain PCM (format {code}). Convert it to 16-bit PCM."
        )
    width = bits // 8
    if frame_bytes != width * channels:  # Recorders differ on which end of a sample is padding.
        raise InputError(f"its {bits}-bit samples are padded. Convert it to 16-bit PCM.")
    if not (count := len(chunks.get(b"data", b"")) // frame_bytes * channels):
        raise InputError("it is a WAV file with no samples. Save or download it again.")
    if code == _FLOAT:
        samples = np.frombuffer(chunks[b"data"], f"<f{width}", count).astype(np.float64)
    else:
        # Put each sample in the high bytes of an int32, which serves every width alike.
        words = np.zeros((count, 4), np.uint8)
        stored = np.frombuffer(chunks[b"data"], np.uint8, count * width)
        words[:, -width:] = stored.reshape(-1, width)
        if bits == 8:
            words[:, -1] ^= 0x80  # Only this width is unsigned.
        samples = words.view("<i4") / 2.0**31
    return Sound(samples.reshape(-1, channels), rate, stated[b"data"] > len(chunks[b"data"]))
