"""Reading an input file. The format is told from the content, and nothing is unpickled."""

import io
import math
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np
from attrs import field, frozen

from nnplug.cli.feeds.wav import Sound, read_wav
from nnplug.errors import InputError
from nnplug.limits import Limits, require_within
from nnplug_spec import Array, Error

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow reads more, but some of those run other programs, and some have no signature to go by.
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_RAW_SUFFIXES = (".raw", ".bin", ".dat")
_FORMAT_SUFFIX = re.compile(r"\.(np[yz]|wav|png|jpe?g|bmp|gif|tiff?|webp|p[gp]m)")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json")


@frozen
class Tensors:
    """Arrays by name. A format without names has one array, under the empty name."""

    arrays: Mapping[str, Array]
    unusable: Mapping[str, str] = field(factory=dict)
    """Why each other member of an archive cannot be an input."""


@frozen
class Picture:
    """A decoded image, as it lies in its file."""

    image: "Image"


Content: TypeAlias = Tensors | Picture | Sound | bytes
"""What a file holds. It is bytes if it is of no known format."""


def read_file(path: Path, limits: Limits) -> Content:
    """Decode a file as far as can be done without knowing which input it is for."""
    try:
        require_within(limits, "file_bytes", path.stat().st_size, "the file")
        data = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Give a file.") from None
    try:
        return _decode(data, path.suffix.lower(), limits)
    except Error as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Each decoder has its own ways to fail on a damaged file.
        raise InputError(f"{path}: it is damaged ({error}). Save or download it again.") from error


def _decode(data: bytes, suffix: str, limits: Limits) -> Content:
    if not data:
        raise InputError("it is empty. Save or download it again.")
    if data.startswith(b"\x93NUMPY"):
        return Tensors({"": _read_npy(io.BytesIO(data), limits)})
    if suffix in _RAW_SUFFIXES:
        return data  # Raw values can begin like any of the short signatures below.
    if suffix in _PICKLE_SUFFIXES:
        raise InputError("it is a pickle, which could run code. Save the array with numpy.save.")
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_npz(data, limits)
    if data.startswith(b"RIFF") and data[8:12] == b"WAVE":
        return read_wav(data)
    if suffix == ".pb":
        return _read_tensor_proto(data)
    if picture := _read_image(data, limits):
        return picture
    if _FORMAT_SUFFIX.fullmatch(suffix):
        raise InputError(f"it is not a valid {suffix} file. Save or download it again.")
    if suffix in _TEXT_SUFFIXES:
        raise InputError("text is not read as an input. Save the array with numpy.save.")
    if suffix:  # Any bytes, an MP3's too, would pass as raw values for an input of open length.
        raise InputError(
            f"{suffix} files are not read. Convert it to .npy, PNG or WAV, "
            "or name it .raw if it holds bare values."
        )
    return data


def _read_npy(file: IO[bytes], limits: Limits) -> Array:
    header = np.lib.format
    is_first_version = header.read_magic(file) == (1, 0)
    read = header.read_array_header_1_0 if is_first_version else header.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError("it holds pickled objects, which could run code. Save plain numbers.")
    if dtype.kind not in "biuf":
        raise InputError(f"it holds {dtype}, not real numbers. Save an array of numbers.")
    require_within(limits, "tensor_bytes", math.prod(shape) * dtype.itemsize, "its array")
    file.seek(0)
    return np.asarray(header.read_array(file, allow_pickle=False))


def _read_npz(data: bytes, limits: Limits) -> Tensors:
    """Class names, pickled settings and notes are often saved beside the arrays, and do no harm."""
    arrays, unusable = {}, {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [member for member in archive.infolist() if _is_array(member.filename)]
        if archive.infolist() and not members:
            raise InputError("it is a zip archive, but not of arrays. Save them with numpy.savez.")
        require_within(
            limits, "file_bytes", sum(member.file_size for member in members), "unpacking it"
        )
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                try:
                    arrays[name] = _read_npy(file, limits)
                except InputError as error:
                    unusable[name] = str(error)
    return Tensors(arrays, unusable)


def _is_array(member: str) -> bool:
    """macOS adds a file of attributes for each member, under the same suffix."""
    return member.endswith(".npy") and not member.startswith("__MACOSX/")


def _read_tensor_proto(data: bytes) -> Tensors:
    import onnx

    proto = onnx.load_tensor_from_string(data)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError("its data is in another file. Save the tensor whole.")
    if proto.data_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError("it is not an ONNX TensorProto of numbers. Save it with numpy.save.")
    return Tensors({proto.name: onnx.numpy_helper.to_array(proto)})


def _read_image(data: bytes, limits: Limits) -> Picture | None:
    from PIL import Image, UnidentifiedImageError

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        except UnidentifiedImageError:
            return None
        except Image.DecompressionBombError:
            raise InputError("it has too many pixels to decode. Shrink it first.") from None
    require_within(limits, "tensor_bytes", image.width * image.height * 4, "its image")
    image.load()
    return Picture(image)
