"""Noticing that parameters have changed since a network took them as constants."""

import operator
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Final

import torch

from nnplug.output.wording import size
from nnplug.pytorch.reporting import SlowParametersWarning
from nnplug_spec import Array

_SAMPLED_BYTES: Final = 32 << 10
"""How much of a graph's parameters each call reads, in all."""
_LEAST_SAMPLE: Final = 64
_CHEAP_TO_COMPARE: Final = 1 << 20

_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


class Snapshot:
    """Enough of some tensors to tell, in microseconds, whether they have been written to.

    PyTorch counts the writes to a tensor, except those through `.data` or numpy. So a sample of
    each tensor is compared too. A tensor made in inference mode has no count and is compared whole.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # Holding their memory keeps any other tensor from getting one of these addresses.
        self._held = [tensor.detach() for tensor in tensors]
        self._addresses = list(map(_address, tensors))
        self._is_counted = [not tensor.is_inference() for tensor in tensors]
        counted = list(compress(tensors, self._is_counted))
        self._versions = list(map(_version, counted))
        length = max(_SAMPLED_BYTES // max(len(tensors), 1), _LEAST_SAMPLE)
        self._windows = [_middle(tensor, length).data for tensor in counted if tensor.is_cpu]
        self._sample = b"".join(self._windows)
        self._copies = [(t, _bytes(t).clone()) for t in self._held if t.is_inference()]
        if (compared := sum(copy.nbytes for _, copy in self._copies)) > _CHEAP_TO_COMPARE:
            message = (
                f"each call compares {size(compared)} of parameters, because PyTorch does not "
                "count writes to tensors made in inference mode. Make the module outside that mode."
            )
            warnings.warn(message, SlowParametersWarning, stacklevel=2)

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the same tensors still hold the same values."""
        return (
            # The addresses come first, since the windows of a tensor that has moved are not valid.
            list(map(_address, tensors)) == self._addresses
            and list(map(_version, compress(tensors, self._is_counted))) == self._versions
            and b"".join(self._windows) == self._sample
            and all(torch.equal(_bytes(tensor), copy) for tensor, copy in self._copies)
        )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _middle(tensor: torch.Tensor, length: int) -> Array:
    """A view of at most `length` bytes from the middle of the tensor's memory."""
    memory: Array = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    memory = memory[tensor.storage_offset() * tensor.itemsize :][: tensor.nbytes]
    return memory[max(len(memory) - length, 0) // 2 :][:length]
