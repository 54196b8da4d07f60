"""Running part of a model while it is read, to learn the lengths that its data decides.

A speech synthesiser predicts how long its sound is and then convolves over that length, which no
layer can leave open. So the reference backend runs as much as is needed to find it out, on the
caller's inputs. The plan still computes all of that, and serves these inputs only.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Final

from nnplug.errors import ModelError
from nnplug.graphs.stand_ins import is_random
from nnplug.graphs.symbols import is_symbolic
from nnplug_spec import Array, ElementwiseUnary, Node, Tensor, UnaryOperation

_ROUNDINGS: Final = (UnaryOperation.CEIL, UnaryOperation.FLOOR, UnaryOperation.ROUND)

SMALL_INPUT: Final = 32
"""The most elements that an input may have for a plan to take its value as a constant."""


class ValueNeededError(ModelError):
    """Translation needs the values of these network inputs, as they decide a shape or a branch."""

    def __init__(self, inputs: Sequence[str]) -> None:
        super().__init__(inputs)
        self.inputs = tuple(inputs)

    def __str__(self) -> str:
        return f"the model's structure depends on the values of {', '.join(self.inputs)}"


class ProbeNeededError(ModelError):
    """The model could not be read, perhaps only because a length or a parameter depends on data."""


def is_small(tensor: Tensor) -> bool:
    """Whether a plan may take this input's value as a constant."""
    return not is_symbolic(tensor.shape) and tensor.info.size <= SMALL_INPUT


def unknown_value(tensor: Tensor, sources: Collection[Tensor]) -> ModelError:
    """Return the error that makes the host translate again, with input values or a probe."""
    if sources and all(map(is_small, sources)):
        return ValueNeededError(sorted(source.name for source in sources))
    # Were large inputs made constants, the whole model would fold and no backend would run any.
    return ProbeNeededError(f'"{tensor.name}" decides the structure, but depends on data')


class Probe:
    """Computes tensors on demand, each once, from the values of some of the network's inputs."""

    def __init__(self, compute: Callable[[Node], Sequence[Tensor] | None]) -> None:
        self._results_of = compute
        self._known: dict[Tensor, Tensor] = {}
        self.choices: dict[Tensor, Tensor] = {}
        """The probed results of comparisons, roundings and random draws. The plan reads these as
        constants, because a backend that got a different result would not match the lengths."""

    def give(self, tensor: Tensor, value: Array) -> None:
        """Tell it the value of one of the network's inputs."""
        self._known[tensor] = Tensor(tensor.name, tensor.info, value)

    def constant(
        self, wanted: Tensor, sources: Iterable[Tensor], producer: Callable[[Tensor], Node]
    ) -> Tensor:
        """Return a constant with the value of a tensor that comes from the inputs `sources`."""
        if names := sorted(tensor.name for tensor in sources if tensor not in self._known):
            raise ValueNeededError(names)
        pending = [wanted]
        while pending:
            if self._is_known(pending[-1]):
                pending.pop()
                continue
            node = producer(pending[-1])
            if missing := [tensor for tensor in node.inputs if not self._is_known(tensor)]:
                pending += missing
            else:
                self._compute(node)
        return self._known.get(wanted, wanted)

    def _is_known(self, tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in self._known

    def _compute(self, node: Node) -> None:
        inputs = [self._known.get(tensor, tensor) for tensor in node.inputs]
        results = self._results_of(Node(node.name, node.layer, inputs, node.outputs))
        if results is None:
            raise ModelError(f"{node} decides the structure, but cannot be computed at load")
        self._known.update(zip(node.outputs, results, strict=True))
        if _is_discontinuous(node):
            self.choices.update(zip(node.outputs, results, strict=True))


def _is_discontinuous(node: Node) -> bool:
    if isinstance(node.layer, ElementwiseUnary):
        return node.layer.operation in _ROUNDINGS
    from_real = any(map(_is_real, node.inputs)) and not all(map(_is_real, node.outputs))
    return from_real or is_random(node.layer)


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype.is_float or tensor.dtype.is_quantized
