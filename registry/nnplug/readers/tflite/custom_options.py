"""The options of custom operators that keep them as a FlexBuffers map."""

import struct
from collections.abc import Mapping
from typing import Any

from flatbuffers import flexbuffers

from nnplug.readers.tflite.operation import UnreadableError


def read_map(stored: bytes, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Read the named options, each as its default's type. A tuple stands for integers.

    Other entries are not decoded, so a deeply nested map cannot make this slow.
    """
    options = dict(defaults)
    try:
        entries = flexbuffers.GetRoot(stored).AsMap
        for name, default in defaults.items():
            try:
                value = entries[name]
            except KeyError:
                continue
            if isinstance(default, tuple):
                items = value.AsTypedVector if value.IsTypedVector else value.AsVector
                options[name] = tuple(items[i].AsInt for i in range(min(len(items), len(stored))))
            elif value.IsNumeric or value.IsBool:
                options[name] = type(default)(value.Value)
    except (struct.error, AssertionError, LookupError, TypeError, ValueError):
        raise UnreadableError("its options are not a FlexBuffers map") from None
    return options
