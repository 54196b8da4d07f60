"""What a translation with symbolic lengths keeps besides its layers: the lengths that data decides.

A speech synthesiser predicts how long its sound is. The tracer gives such a number a symbol, whose
hint comes from running the layers so far on the reference backend. In a real run the host reads
the number between two stages.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnplug.errors import ModelError
from nnplug.graphs.symbolic import LengthValues, Measured, Positions, sized
from nnplug.graphs.symbols import LengthSpace, hint
from nnplug_spec import Array, Node, Tensor

Run: TypeAlias = Callable[[Node, Sequence[Array]], Sequence[Array]]


class Tracer:
    """`deciders` names the tensors to measure. A translation that fails for want of one adds it."""

    def __init__(
        self, space: LengthSpace, deciders: set[str], inputs: Mapping[str, Array], run: Run
    ) -> None:
        self.space = space
        self.deciders = deciders
        self.measured: dict[str, tuple[Any, ...]] = {}
        """For each output that the host must read: the lengths and numbers that it holds."""
        self.outputs: dict[str, Tensor] = {}
        self._inputs = inputs
        self._run = run
        self._values: dict[Tensor, Array] = {}

    def measure(
        self, tensor: Tensor, known: Array, producer: Callable[[Tensor], Node | None]
    ) -> Array:
        """Return a short tensor's elements, with a new symbol for each that `known` lacks."""
        found = self._compute(tensor, producer).ravel().tolist()
        elements = [
            self._stand_for(value, tensor) if element is None else element
            for element, value in zip(known.flat, found, strict=True)
        ]
        name = f"nnplug/measured#{len(self.measured)}"
        self.measured[name], self.outputs[name] = tuple(elements), tensor
        return np.array(elements, object).reshape(tensor.shape)

    def _stand_for(self, value: Any, tensor: Tensor) -> Any:
        """What cannot be a length stays as it is, and the trace holds for that value alone."""
        is_length = not isinstance(value, bool) and value > 1 and float(value).is_integer()
        return self.space.symbol(f'"{tensor.name}"', int(value)) if is_length else value

    def _compute(self, wanted: Tensor, producer: Callable[[Tensor], Node | None]) -> Array:
        values, pending = self._values, [wanted]
        while pending:
            tensor = pending[-1]
            if tensor in values:
                pending.pop()
            elif tensor.value is not None:
                values[tensor] = tensor.value
            elif (node := producer(tensor)) is None:
                values[tensor] = self._input(tensor)
            elif missing := [t for t in node.inputs if t not in values]:
                pending += missing
            else:
                results = self._results(node, [values[t] for t in node.inputs])
                values.update(zip(node.outputs, results, strict=True))
        return values[wanted]

    def _input(self, tensor: Tensor) -> Array:
        array = self._inputs.get(tensor.name)
        if array is None or array.shape != tuple(map(hint, tensor.shape)):
            raise ModelError(f'the input "{tensor.name}" decides a length, and is not at hand')
        return array

    def _results(self, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        match node.layer:
            case LengthValues() as layer:
                return [layer.array(hint)]
            case Positions(info=info):
                return [np.arange(hint(info.size), dtype=info.dtype.numpy)]
            case Measured():
                return inputs
        return self._run(sized(node, hint), inputs)
