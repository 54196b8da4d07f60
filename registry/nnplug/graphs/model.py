"""A model as read from a file, before its shapes are fixed."""

import abc
import functools
from collections.abc import Mapping
from pathlib import Path

from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.sharing import SharedConstants
from nnplug.graphs.signature import State, TensorSpec
from nnplug_spec import Graph, Node, Tensor


class Model(abc.ABC):
    """A reader's result. It is translated to a graph once for each specialisation."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[State, ...] = ()
    external_files: Mapping[str, Path] = {}
    """The other files that it was read from, by the names that the model gives them."""
    needs_probe = False
    """Whether a translation has shown that its data decides lengths which layers must know."""

    @functools.cached_property
    def shared_constants(self) -> SharedConstants:
        """What its specialisations have in common."""
        return SharedConstants()

    @abc.abstractmethod
    def translate(
        self, builder: FoldingBuilder, inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """Add the model's layers, and return a tensor for each output and each state's output.

        `inputs` has a tensor of static shape for each input and each state's input. It is a
        constant where the host has specialised on its value, unless the builder has a probe.
        """


class GraphModel(Model):
    """A graph made by hand."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs = tuple(_spec(tensor.name, tensor) for tensor in graph.inputs)
        self.outputs = tuple(_spec(name, tensor) for name, tensor in graph.outputs.items())

    def translate(
        self, builder: FoldingBuilder, inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        now = {tensor: inputs[tensor.name] for tensor in self._graph.inputs}
        for node in self._graph.nodes:
            read = [now.get(tensor, tensor) for tensor in node.inputs]
            written = builder.append(Node(node.name, node.layer, read, node.outputs, node.origin))
            now.update(zip(node.outputs, written, strict=True))
        return {name: now.get(tensor, tensor) for name, tensor in self._graph.outputs.items()}


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    shape = tuple(length if length >= 0 else "?" for length in tensor.shape)
    return TensorSpec(name, shape, tensor.dtype, tensor.info.quantization)
