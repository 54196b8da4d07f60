"""Converting values to JSON's types, for `--json` and `to_dict`."""

import math
import os
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from nnplug_spec import DYNAMIC, Quantization, Shape, Tensor


def plain(value: Any) -> Any:
    """Return the value in JSON's own types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def document(record: attrs.AttrsInstance, **more: object) -> dict[str, Any]:
    """Return a record's fields in JSON's own types. `more` adds to them, or replaces some."""
    return dict(plain(attrs.asdict(record, recurse=False) | more))


def tensor_document(tensor: Tensor) -> dict[str, Any]:
    """Describe a tensor, without its value."""
    return array_document(tensor.name, tensor.shape, tensor.dtype.numpy, tensor.info.quantization)


def array_document(
    name: str, shape: Shape, dtype: np.dtype[Any], code: Quantization | None
) -> dict[str, Any]:
    """Describe an array in the same way."""
    return {
        "name": name,
        "shape": [None if length == DYNAMIC else length for length in shape],
        "dtype": dtype.name,
        "quantization": code and document(code),
    }
