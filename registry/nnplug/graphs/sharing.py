"""One copy of each large constant, however many plans of a model work it out."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Final

import numpy as np
from attrs import evolve

from nnplug.graphs.file_arrays import FileArray
from nnplug_spec import Array, DataType, Graph, Node, Tensor, TensorInfo, Transpose

_LARGE_BYTES: Final = 4096
_SAMPLES: Final = 256
_CHUNK_BYTES: Final = 2**20


class SharedConstants:
    """Remembers constants for as long as some plan holds them.

    Each specialisation transposes and dequantizes the weights anew, and each plan would
    otherwise hold a copy of them.
    """

    def __init__(self) -> None:
        self._held: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._origins: weakref.WeakKeyDictionary[Tensor, Hashable] = weakref.WeakKeyDictionary()

    def from_file(self, name: str, source: FileArray) -> Tensor:
        """Return the constant that lies there, reading it unless something still holds it."""
        if (tensor := self._held.get(source)) is None:
            info = TensorInfo(source.shape, DataType.from_numpy(source.dtype))
            tensor = self._held[source] = Tensor(name, info, source.read())
            self._origins[tensor] = source
        return tensor

    def computed(
        self, node: Node, compute: Callable[[], tuple[Tensor, ...] | None]
    ) -> tuple[Tensor, ...] | None:
        """Return a node's constant results. A file's weights are transposed once for all plans."""
        origin = self._origins.get(node.inputs[0]) if isinstance(node.layer, Transpose) else None
        if origin is None:
            results = compute()
            return results and tuple(map(self.share, results))
        match origin:
            case (Transpose((1, 0)) as first, FileArray() as source) if node.layer == first:
                return (self.from_file(node.output.name, source),)
        if earlier := self._held.get(key := (node.layer, origin)):
            return (earlier,)
        if results := compute():
            self._held[key], self._origins[results[0]] = results[0], key
        return results

    def share(self, tensor: Tensor) -> Tensor:
        """Return an earlier constant of the same name, type and bytes, or else this tensor."""
        if tensor.value is None or tensor.value.nbytes < _LARGE_BYTES or tensor in self._origins:
            return tensor
        data = _bytes(tensor.value)
        key = tensor.name, tensor.info, data[:: len(data) // _SAMPLES | 1].tobytes()
        earlier = self._held.setdefault(key, tensor)
        return earlier if same_bytes(earlier.require_value(), tensor.value) else tensor

    def share_all(self, graph: Graph) -> Graph:
        """Return the graph with each large constant shared."""
        share = functools.cache(self.share)
        nodes = [
            node
            if (inputs := tuple(map(share, node.inputs))) == node.inputs
            else evolve(node, inputs=inputs)
            for node in graph.nodes
        ]
        return graph if tuple(nodes) == graph.nodes else Graph(nodes, graph.inputs, graph.outputs)


_derived: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def derived(how: Hashable, sources: Iterable[Tensor], compute: Callable[[], Tensor]) -> Tensor:
    """Compute a constant from others, unless some plan still holds the result.

    The sources live as long as the result, so `SharedConstants` gives the next plan the same ones.
    """
    key = how, *map(identity, sources)
    return _derived.get(key) or _derived.setdefault(key, compute())


def identity(tensor: Tensor) -> Hashable:
    """Return what tells a tensor from others. Small constants are made anew, so go by value."""
    if tensor.value is None or tensor.value.nbytes >= _LARGE_BYTES:
        return tensor
    return tensor.info, tensor.value.tobytes()


def same_bytes(first: Array, second: Array) -> bool:
    """Compare a chunk at a time, so that no array of flags as long as the weights is made."""
    a, b = _bytes(first), _bytes(second)
    chunks = (slice(start, start + _CHUNK_BYTES) for start in range(0, len(a), _CHUNK_BYTES))
    return a.ctypes.data == b.ctypes.data or all(np.array_equal(a[c], b[c]) for c in chunks)


def _bytes(array: Array) -> Array:
    return array.ravel("K").view(np.uint8)
