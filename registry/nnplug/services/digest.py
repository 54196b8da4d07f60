"""Digests that are equal in any process for subgraphs that compute the same thing."""

import enum
import hashlib
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import attrs
import numpy as np

from nnplug_spec import Error, SubgraphView, Tensor

_Chunk: TypeAlias = bytes | memoryview


def digest(*values: object) -> str:
    """Return the SHA-256, in hexadecimal, of plain data, descriptors, arrays and subgraphs."""
    state = hashlib.sha256()
    for chunk in _chunks(values):
        # The length keeps ("ab", "c") apart from ("a", "bc").
        state.update(len(chunk).to_bytes(8, "little"))
        state.update(chunk)
    return state.hexdigest()


def _chunks(value: object) -> Iterator[_Chunk]:
    if isinstance(value, SubgraphView):
        yield b"subgraph"
        yield from _subgraph_chunks(value)
    elif isinstance(value, enum.Enum):
        yield f"{type(value).__name__}.{value.name}".encode()
    elif isinstance(value, np.ndarray | np.generic):
        yield f"array {value.dtype} {value.shape}".encode()
        if value.dtype.hasobject:
            yield from _chunks(value.tolist())
        else:
            yield np.ravel(value).view(np.uint8).data
    elif isinstance(value, bytes):
        yield b"bytes"
        yield value
    elif value is None or isinstance(value, int | float | str):
        yield ascii(value).encode()
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _chunks([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, tuple | list):
        yield f"sequence {len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    elif attrs.has(kind := type(value)):
        yield f"object {kind.__name__}".encode()
        yield from _chunks(dict(_stated_fields(value, kind)))
    else:
        raise Error(f"a {type(value).__name__} cannot be part of a cache key. Use text or bytes.")


def _stated_fields(value: object, kind: type) -> Iterator[tuple[str, object]]:
    """Leave out defaults, so that a layer keeps its digest when its class gains a field."""
    for field in attrs.fields(kind):
        own, default = getattr(value, field.name), field.default
        is_plain = default is None or isinstance(default, int | float | str | tuple | enum.Enum)
        # Unlike ==, this tells 0 from False and from -0.0.
        if not (is_plain and type(own) is type(default) and repr(own) == repr(default)):
            yield field.name, own


def _subgraph_chunks(subgraph: SubgraphView) -> Iterator[_Chunk]:
    """Describe each tensor once, and by its number from then on, so that names play no part."""
    numbers: dict[Tensor, int] = {}

    def describe(tensor: Tensor) -> object:
        if tensor in numbers:
            return numbers[tensor]
        numbers[tensor] = len(numbers)
        return tensor.info, tensor.value

    yield from _chunks([describe(tensor) for tensor in subgraph.inputs])
    for node in subgraph.nodes:
        yield from _chunks((node.layer, [describe(t) for t in node.inputs + node.outputs]))
    yield from _chunks([describe(tensor) for tensor in subgraph.outputs])
