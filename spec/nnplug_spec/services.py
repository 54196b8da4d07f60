"""What the host does for a backend."""

import abc
from collections.abc import Callable

from nnplug_spec.subgraphs import SubgraphView


class ICompileCache(abc.ABC):
    """Keeps compiled artefacts between processes."""

    @abc.abstractmethod
    def get_or_build(
        self, key: SubgraphView | str | bytes | tuple[object, ...], build: Callable[[], bytes]
    ) -> bytes:
        """Return the bytes stored under `key`, calling `build` if there are none.

        A subgraph stands for its layers, shapes and weights. A tuple may also hold numbers, arrays,
        layers and `TensorInfo`s. The host adds the backend's id, the plugin's version, the options
        and the `device_identity` to every key.
        """


class IOnnxExporter(abc.ABC):
    """Writes subgraphs as ONNX, for compilers that read it."""

    @abc.abstractmethod
    def export(self, subgraph: SubgraphView) -> bytes:
        """Return a serialised model whose inputs and outputs are the subgraph's, in order."""

    @abc.abstractmethod
    def refusal(self, subgraph: SubgraphView) -> str | None:
        """Say why `export` cannot write these layers, or return None if it can."""
