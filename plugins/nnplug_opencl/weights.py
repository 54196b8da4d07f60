"""Narrower types that hold a float32 constant exactly. A constant is looked through only once."""

import functools
import weakref
from collections.abc import Callable

import numpy as np

from nnplug_spec import Array, DataType, Tensor

_CHUNK = 1 << 16
"""Most weights fail in their first chunk, and no array of flags is as long as they are."""


def _of_every_element(holds: Callable[[Array], bool]) -> Callable[[Tensor], bool]:
    known: weakref.WeakKeyDictionary[Tensor, bool] = weakref.WeakKeyDictionary()

    @functools.wraps(holds)
    def check(tensor: Tensor) -> bool:
        if tensor.value is None or tensor.dtype is not DataType.FLOAT32:
            return False
        if tensor not in known:
            flat = tensor.value.reshape(-1)
            known[tensor] = all(holds(flat[i : i + _CHUNK]) for i in range(0, flat.size, _CHUNK))
        return known[tensor]

    return check


@_of_every_element
def fits_bfloat16(values: Array) -> bool:
    """Whether the low half of each float is 0, as in a model that was trained in bfloat16."""
    return not np.bitwise_or.reduce(values.view(np.uint32)) & 0xFFFF


@_of_every_element
def is_byte_differences(values: Array) -> bool:
    """Whether each float is a whole number that one byte less another could give."""
    return np.array_equal(values, np.rint(values).clip(-255, 255))
