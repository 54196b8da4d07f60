"""What a host and its worker send each other. Nothing is pickled.

The worker starts with a line that gives its protocol version. After that, each message is an
8-byte length, a JSON document of that length, and the raw bytes of the arrays that it lists. A
*trigger* is 8 bytes alone, a number with the top bit set, for a call that cannot afford JSON.
"""

import functools
import io
import json
import os
import select
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from nnplug.graphs import stored
from nnplug_spec import Graph, Tensor

VERSION: Final = 3

TRIGGER: Final = 1 << 63
DONE: Final = TRIGGER.to_bytes(8)
"""The answer to a trigger that succeeded. It is received as 0."""

_GREETING: Final = b"nnplug worker, protocol "
_SPIN_SECONDS: Final = 2e-4
_MAX_LINES_BEFORE_GREETING: Final = 1000
_MAX_LINE_BYTES: Final = 1 << 16
_MAX_ARRAYS_BYTES: Final = 4 * stored.MAX_ARRAY_BYTES


class Channel:
    """One end of the connection. Receiving raises `EOFError` or `StoredFormError`."""

    def __init__(self, reader: Any, writer: Any, types: Sequence[type] = ()) -> None:
        self.reader: io.BufferedReader = reader
        self.writer: io.BufferedWriter = writer
        self.types = types

    def greet(self) -> None:
        """Tell the host which protocol this worker speaks."""
        self.write([b"\n%b%d\n" % (_GREETING, VERSION)])

    def await_greeting(self) -> None:
        """Skip what a shell or an import printed first, and check the worker's protocol."""
        for _ in range(_MAX_LINES_BEFORE_GREETING):
            if not (line := self.reader.readline(_MAX_LINE_BYTES)):
                raise EOFError
            if line.startswith(_GREETING):
                if (theirs := line.removeprefix(_GREETING).strip()) == b"%d" % VERSION:
                    return
                raise stored.StoredFormError(
                    f"it speaks version {theirs.decode(errors='replace'):.20}, and this host "
                    f"speaks {VERSION}. Install the same nnplug for both"
                )
        raise stored.StoredFormError("the command does not start an nnplug worker")

    def encode(self, *message: object) -> list[bytes | memoryview]:
        """Return the pieces of a message, for `write`."""
        encoder = _Encoder(*self.types)
        body = encoder.value(message)
        sizes = {name: len(data) for name, data in encoder.arrays.items()}
        text = json.dumps({"arrays": sizes, "body": body}).encode()
        return [len(text).to_bytes(8), text, *encoder.arrays.values()]

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Send some bytes at once."""
        self.writer.writelines(pieces)
        self.writer.flush()

    def awaits(self, seconds: float) -> bool:
        """Wait for bytes from the other end, and return whether any came in time.

        At first it keeps asking, since waking from sleep takes longer than a small partition.
        """
        poll, deadline = self._poll.poll, time.perf_counter() + _SPIN_SECONDS
        while time.perf_counter() < deadline:
            if poll(0):
                return True
            os.sched_yield()
        return bool(poll(1000 * seconds))

    @functools.cached_property
    def _poll(self) -> "select.poll":
        poll = select.poll()
        poll.register(self.reader, select.POLLIN)
        return poll

    def receive(self) -> Any:
        """Return the next message or trigger. A size is checked before memory is taken for it."""
        length = int.from_bytes(self._read(8))
        if length >= TRIGGER:
            return length - TRIGGER
        if length > stored.MAX_DOCUMENT_BYTES:
            raise stored.StoredFormError(f"a message of {length} bytes is too long")
        text = self._read(length).tobytes()
        with stored.validating():
            document = json.loads(text)
            sizes = document["arrays"]
            are_sizes = all(type(size) is int and size >= 0 for size in sizes.values())
            if not are_sizes or sum(sizes.values()) > _MAX_ARRAYS_BYTES:
                raise ValueError("the sizes of a message's arrays are invalid or too large")
        arrays = {name: self._read(size) for name, size in sizes.items()}
        with stored.validating():
            return _Decoder(lambda name, _: arrays[name], *self.types).value(document["body"])

    def _read(self, size: int) -> memoryview:
        data = np.empty(size, np.uint8).data
        if self.reader.readinto(data) < size:
            raise EOFError
        return data


class _Encoder(stored.Encoder):
    """Also takes paths and graphs. A graph or a tensor that occurs twice arrives as one object.

    Plugins may key a cache by a tensor, so networks that share one must still share it.
    """

    def __init__(self, *types: type) -> None:
        super().__init__(*types)
        self._ids: dict[Graph | Tensor, int] = {}

    def tensor(self, t: Tensor) -> dict[str, Any]:
        return self._once(t, super().tensor)

    def _once(self, item: Any, encode: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        fields = {} if item in self._ids else encode(item)
        return {"id": self._ids.setdefault(item, len(self._ids)), **fields}

    def value(self, value: Any) -> Any:
        if not isinstance(value, Graph):
            return super().value(os.fspath(value) if isinstance(value, os.PathLike) else value)
        return {"is": "Graph", **self._once(value, self.graph)}


class _Decoder(stored.Decoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seen: dict[int, Graph | Tensor] = {}

    def tensor(self, document: Any) -> Any:
        return self._once(document, super().tensor)

    def _once(self, document: Any, decode: Callable[[Any], Graph | Tensor]) -> Graph | Tensor:
        if document["id"] not in self._seen:
            self._seen[document["id"]] = decode(document)
        return self._seen[document["id"]]

    def value(self, document: Any) -> Any:
        if not isinstance(document, dict) or document["is"] != "Graph":
            return _checked(super().value(document))
        return self._once(document, self.graph)


def _checked(value: object) -> object:
    """Refuse a record whose field is not of the class that it is annotated with."""
    for field in getattr(value, "__attrs_attrs__", ()):
        kind = int | float if field.type is float else field.type
        if isinstance(field.type, type) and not isinstance(getattr(value, field.name), kind):
            raise TypeError(f"the {field.name} of a {type(value).__name__} is of another type")
    return value
