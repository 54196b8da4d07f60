"""Making a graph by hand."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from nnplug_spec.errors import LayerValidationError
from nnplug_spec.graph import Graph, Node, Tensor, infer_outputs
from nnplug_spec.layers.base import Layer
from nnplug_spec.tensors import Array, DataType, Quantization, TensorInfo


class GraphBuilder:
    """Collects layers in order, inferring each one's outputs.

    >>> from nnplug_spec import Softmax
    >>> builder = GraphBuilder()
    >>> scores = builder.input("scores", (1, 10))
    >>> builder.build({"probabilities": builder.add(Softmax(), scores)})
    <graph of 1 layers>
    """

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._names: dict[str, int] = {}

    def input(
        self,
        name: str,
        shape: Iterable[int],
        dtype: DataType = DataType.FLOAT32,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Add an input of the network."""
        self._names.setdefault(name, 0)
        self._inputs.append(Tensor(name, TensorInfo(shape, dtype, quantization)))
        return self._inputs[-1]

    def constant(
        self, value: ArrayLike, quantization: Quantization | None = None, *, name: str = "constant"
    ) -> Tensor:
        """Make a constant of the array's own type. The array is borrowed, not copied."""
        array = np.asarray(value)
        dtype = DataType.from_numpy(array.dtype, quantized=quantization is not None)
        info = TensorInfo(array.shape, dtype, quantization)
        return Tensor(name, info, array.astype(dtype.numpy, copy=False))

    def add(
        self,
        layer: Layer,
        *inputs: Tensor | Array,
        name: str | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Add a layer that has one output. An array among the inputs becomes a constant.

        The output keeps the input's quantization unless another is given.
        """
        outputs = self.add_many(layer, *inputs, name=name, quantizations=[quantization])
        if len(outputs) != 1:
            raise LayerValidationError(
                f"{type(layer).__name__} has {len(outputs)} outputs here: use add_many"
            )
        return outputs[0]

    def add_many(
        self,
        layer: Layer,
        *inputs: Tensor | Array,
        name: str | None = None,
        quantizations: Sequence[Quantization | None] = (),
    ) -> tuple[Tensor, ...]:
        """Add a layer and return all its outputs."""
        if not isinstance(layer, Layer):
            raise LayerValidationError(f"add takes a layer, such as Softmax(), not {layer!r}")
        name = self._unique(name or type(layer).__name__)
        tensors = [x if isinstance(x, Tensor) else self.constant(x) for x in inputs]
        if tensors:
            layer = layer.normalized([tensor.info for tensor in tensors])
        infos = infer_outputs(name, layer, tensors)
        codes = dict(enumerate(quantizations))
        outputs = [
            Tensor(
                name if len(infos) == 1 else f"{name}:{index}",
                evolve(info, quantization=codes[index]) if codes.get(index) else info,
            )
            for index, info in enumerate(infos)
        ]
        return self.append(Node(name, layer, tensors, outputs))

    def append(self, node: Node) -> tuple[Tensor, ...]:
        """Add a finished node and return the tensors that stand for its outputs."""
        self._names.setdefault(node.name, 0)
        self._nodes.append(node)
        return node.outputs

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        """Return the graph that gives these named outputs."""
        if not isinstance(outputs, Mapping):
            raise LayerValidationError('outputs go in a dict by name: build({"y": tensor})')
        return Graph(self._nodes, self._inputs, dict(outputs))

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}#{self._names[name]}"
        self._names[unique] = 0
        return unique
