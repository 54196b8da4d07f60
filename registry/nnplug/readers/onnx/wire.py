"""Finding the large initializers in an ONNX file, so that protobuf need not copy them twice.

A message on the wire is a series of fields. Each is a tag, which holds its number and its kind,
and then a varint, a fixed number of bytes, or a length and that many bytes.
"""

from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from nnplug.graphs.file_arrays import LARGE_ARRAY_BYTES

_VARINT: Final = 0
_DELIMITED: Final = 2
_FIXED_BYTES: Final = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int
    payload: range | None
    """Where the bytes of a length-delimited field lie."""
    end: int


def without_large_initializers(data: memoryview) -> tuple[bytes, list[range | None]]:
    """Return the model less those bytes, and for each initializer where its own lie, if cut out.

    A damaged file raises `LookupError`.
    """
    places: list[range | None] = []

    def rewrite(span: range, number: int, inner: Callable[[range], bytes | None]) -> bytes:
        """Copy a message. `inner` gives a new payload for each such field, or None to drop it."""
        parts = []
        for field in _fields(data, span):
            if field.number != number or field.payload is None:
                parts.append(data[field.start : field.end].tobytes())
            elif (payload := inner(field.payload)) is not None:
                parts += [_varint(number << 3 | _DELIMITED), _varint(len(payload)), payload]
        return b"".join(parts)

    def raw_data(span: range) -> bytes | None:
        places[-1] = span if len(span) >= LARGE_ARRAY_BYTES else None
        return None if places[-1] else data[span.start : span.stop].tobytes()

    def initializer(span: range) -> bytes:
        places.append(None)
        return rewrite(span, TensorProto.RAW_DATA_FIELD_NUMBER, raw_data)

    def graph(span: range) -> bytes:
        return rewrite(span, GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    return rewrite(range(len(data)), ModelProto.GRAPH_FIELD_NUMBER, graph), places


def _fields(data: memoryview, span: range) -> Iterator[_Field]:
    start = span.start
    while start < span.stop:
        tag, end = _read_varint(data, start)
        payload = None
        if tag & 7 == _VARINT:
            end = _read_varint(data, end)[1]
        elif tag & 7 == _DELIMITED:
            length, first = _read_varint(data, end)
            payload = range(first, end := first + length)
        else:
            end += _FIXED_BYTES[tag & 7]
        if end > span.stop:
            raise IndexError("a field runs past the end of its message")
        yield _Field(tag >> 3, start, payload, end)
        start = end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            return value, start + index + 1
    raise IndexError("a varint has more than ten bytes")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
