"""A model as read from a file, before its shapes are fixed."""

import abc
import functools
from collections.abc import Mapping

from attrs import field, frozen

from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.sharing import SharedConstants
from nnplug_spec import Array, DataType, Graph, Node, Quantization, Shape, Tensor, TensorInfo


@frozen
class TensorSpec:
    """An input or output as the model states it. A length that is text is symbolic.

    Axes with the same symbol have the same length, except that `"?"` is always free. The shape is
    None where even the rank is not stated.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: DataType
    quantization: Quantization | None = None

    default_shape: Shape | None = field(default=None, kw_only=True)
    """The lengths to assume for symbols until the caller gives others, if the file has any."""

    @property
    def static_shape(self) -> Shape | None:
        """The shape, if nothing about it is left open."""
        lengths = tuple(n for n in self.shape or () if isinstance(n, int))
        return lengths if self.shape is not None and lengths == self.shape else None

    def __str__(self) -> str:
        lengths = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype.numpy}[{lengths}]"


@frozen(eq=False)
class State:
    """A tensor that the host carries from one run's output `output` to the next run's input."""

    input: str
    output: str
    info: TensorInfo
    initial: Array


class Model(abc.ABC):
    """A reader's result. It is translated to a graph once for each specialisation."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[State, ...] = ()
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
