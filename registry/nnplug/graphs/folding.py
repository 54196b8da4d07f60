"""The builder that readers translate into. It folds constants as layers are added."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from attrs import evolve

from nnplug.errors import ModelError
from nnplug.graphs.demand import demand
from nnplug.graphs.probe import Probe, ProbeNeededError, unknown_value
from nnplug.graphs.sharing import SharedConstants
from nnplug.graphs.stand_ins import is_foldable
from nnplug.graphs.symbolic import Elements, holds_lengths, is_whole, length_values
from nnplug.graphs.symbols import PinnedError, hint
from nnplug.graphs.tracer import Tracer
from nnplug.limits import Limits, require_within
from nnplug_spec import Array, Graph, GraphBuilder, Layer, Node, Tensor
from nnplug_spec.graph import infer_outputs

_Tensors: TypeAlias = Sequence[Tensor]

Evaluate: TypeAlias = Callable[[Node], Sequence[Array] | None]
"""Computes a node whose inputs are all constants, or gives None if it cannot."""


class FoldingBuilder(GraphBuilder):
    """Turns a layer whose inputs are all constants into constants, so shapes are always known."""

    def __init__(
        self,
        evaluate: Evaluate,
        limits: Limits | None = None,
        shared: SharedConstants | None = None,
        probing: bool = False,
        is_claimed: Callable[..., bool] = lambda *_: False,
        tracer: Tracer | None = None,
    ) -> None:
        super().__init__()
        self.shared = shared or SharedConstants()
        self.tracer = tracer
        """There is one if lengths are symbolic."""
        self.elements = Elements()
        self.limits = limits or Limits()
        self._layers = 0
        self._folded_bytes = 0
        self._evaluate = evaluate
        self._origin: str | None = None
        self._sources: dict[Tensor, frozenset[Tensor]] = {}
        self._producers: dict[Tensor, Node] = {}
        self.probe = Probe(self.compute) if probing else None
        """With a probe, any value can be had and no length is dynamic."""
        self.has_dynamic_lengths = False
        self.is_claimed = is_claimed
        """Whether one of the plan's backends would take a node, before any takes its rival."""

    @contextlib.contextmanager
    def operator(self, name: str) -> Iterator[None]:
        """Mark the layers added inside as coming from the model's operator `name`.

        When these nest, as for a function's body, the outermost name holds.
        """
        outer = self._origin
        self._origin = outer or name
        try:
            yield
        except PinnedError as error:
            error.layer = error.layer or name
            raise
        finally:
            self._origin = outer

    def reserve(self, nbytes: int, what: str) -> None:
        """Call this before making an array whose size the file dictates."""
        require_within(self.limits, "tensor_bytes", hint(nbytes), what)

    def append(self, node: Node) -> tuple[Tensor, ...]:
        self._layers += 1
        require_within(self.limits, "layers", self._layers, "the model")
        self.reserve(max((hint(t.info.nbytes) for t in node.outputs), default=0), str(node))
        require_within(
            self.limits, "rank", max((t.info.rank for t in node.outputs), default=0), str(node)
        )
        if is_foldable(node.layer, node.inputs) and (results := self.compute(node)) is not None:
            return results
        if self.tracer and node.outputs and (known := self._followed(node)):
            if isinstance(known, Tensor):
                return (known,)
            node = known
        sources = frozenset().union(*map(self.sources, node.inputs))
        self._sources.update(dict.fromkeys(node.outputs, sources))
        if self.probe or self.tracer:
            self._producers.update(dict.fromkeys(node.outputs, node))
        if any(tensor.info.is_dynamic for tensor in node.outputs):
            if self.probe:
                return tuple(self._probed(self.probe, tensor) for tensor in node.outputs)
            self.has_dynamic_lengths = True
        if self._origin not in (None, node.origin):
            node = evolve(node, origin=self._origin)
        if (inputs := tuple(map(self.shared.share, node.inputs))) != node.inputs:
            node = evolve(node, inputs=inputs)
        return super().append(node)

    def compute(self, node: Node) -> tuple[Tensor, ...] | None:
        """Return the results of a node whose inputs are constants, if they can be computed."""
        size = sum(tensor.info.nbytes for tensor in node.outputs)
        needs = demand(node)
        require_within(self.limits, "operations", needs.operations, f"folding {node}")
        self.reserve(max((info.nbytes for info in needs.outputs), default=0), str(node))
        require_within(self.limits, "folded_bytes", self._folded_bytes + size, "folding")

        def evaluate() -> tuple[Tensor, ...] | None:
            if (values := self._evaluate(node)) is None:
                return None
            return tuple(
                Tensor(tensor.name, tensor.info.with_shape(value.shape), value)
                for tensor, value in zip(node.outputs, values, strict=True)
            )

        if (results := self.shared.computed(node, evaluate)) is not None:
            self._folded_bytes += size
        return results

    def prefers(self, old: Layer, old_inputs: _Tensors, new: Layer, new_inputs: _Tensors) -> bool:
        """Whether a backend takes what API 1.0 offered, before any takes its replacement."""
        nodes = (
            Node("", layer, inputs, [Tensor("", info) for info in infer_outputs("", layer, inputs)])
            for layer, inputs in ((old, old_inputs), (new, new_inputs))
        )
        return self.is_claimed(*nodes)

    def refusal(self, message: str) -> ModelError:
        """Return the error for an unreadable operator. After a dynamic length, it asks to probe."""
        return ProbeNeededError(message) if self.has_dynamic_lengths else ModelError(message)

    def producer(self, tensor: Tensor) -> Node | None:
        """The node that writes a tensor. Only a probe or a tracer has these kept."""
        return self._producers.get(tensor)

    def sources(self, tensor: Tensor) -> frozenset[Tensor]:
        """The network inputs from which the tensor is computed."""
        return frozenset() if tensor.is_constant else self._sources.get(tensor, frozenset([tensor]))

    def value(self, tensor: Tensor) -> Array:
        """Return the value of a tensor that decides a shape, a parameter or a branch.

        If it depends on network inputs, the host translates again with their values. That means a
        new plan for each new value, so for a large input prefer a layer that reads it.
        """
        if tensor.value is not None:
            return tensor.value
        if (elements := self.elements.whole(tensor)) is not None:
            return elements
        if self.probe is None:
            raise unknown_value(tensor, self.sources(tensor))
        return self._probed(self.probe, tensor).require_value()

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        graph = super().build(outputs)
        if self.probe is None:
            return graph
        chosen = self.probe.choices
        nodes = [evolve(n, inputs=[chosen.get(t, t) for t in n.inputs]) for n in graph.nodes]
        return Graph(nodes, graph.inputs, {name: chosen.get(t, t) for name, t in outputs.items()})

    def _followed(self, node: Node) -> Node | Tensor | None:
        """Return a constant or a `LengthValues` for a node that computes with lengths alone."""
        y = node.output
        if (elements := self.elements.follow(node.layer, node.inputs, y.info)) is None:
            return None
        self.elements[y] = elements
        if not is_whole(elements):
            return None
        if holds_lengths(elements):
            return evolve(node, layer=length_values(elements, y.dtype), inputs=())
        return Tensor(y.name, y.info, elements.astype(y.dtype.numpy))

    def _probed(self, probe: Probe, tensor: Tensor) -> Tensor:
        return probe.constant(tensor, self.sources(tensor), self._producers.__getitem__)
