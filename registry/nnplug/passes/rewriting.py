"""The runner of peephole passes.

A pass is a function that looks at one node, and back at the nodes before it, and says what should
take that node's place. The runner does the rewiring, drops what nothing reads any more, checks
each answer and names the pass at fault. One sweep applies all the passes, so the time taken does
not grow with their number.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeAlias, TypeVar

from attrs import evolve, frozen

from nnplug.graphs.names import Names
from nnplug.passes.editing import reading
from nnplug.passes.parts import Build, build_parts
from nnplug_spec import Error, Graph, Layer, LayerValidationError, Node, Reshape, Tensor

_Checked: TypeAlias = list[Node] | tuple[Tensor, ...]

Replacement: TypeAlias = Node | Tensor | _Checked | None
"""Nodes whose last writes the same outputs, or tensors that equal those, or None for no change."""

_Function: TypeAlias = Callable[[Node, Any, "Sweep"], Replacement]
_L = TypeVar("_L", bound=Layer)

# These limits are reached only if passes undo each other.
_MAX_SWEEPS: Final = 8
_MAX_REWRITES_OF_A_NODE: Final = 100


class PassError(Error):
    """A pass broke the graph. This is a fault in nnplug, not in the model."""

    def __init__(self, name: str, node: str, problem: str) -> None:
        super().__init__(name, node, problem)
        self.name, self.node, self.problem = name, node, problem

    def __str__(self) -> str:
        return (
            f"the pass {self.name} failed on {self.node}: {self.problem}. "
            "This is a fault in nnplug: please report it, with the model."
        )


@frozen
class Pass:
    """A function of a node, its layer and the sweep, for the layers of some types."""

    layers: tuple[type[Layer], ...]
    function: _Function


def rewrites(*layers: type[Layer]) -> Callable[[_Function], Pass]:
    """Make the decorated function a pass over these types of layer."""
    return lambda function: Pass(layers, function)


class Sweep:
    """One walk through a graph. Passes ask it about the part that is already rewritten."""

    def __init__(self, graph: Graph, passes: Sequence[Pass]) -> None:
        self._graph = graph
        self._inputs = set(graph.inputs)
        self._passes: dict[type[Layer], list[Pass]] = {}
        for each in passes:
            for kind in each.layers:
                self._passes.setdefault(kind, []).append(each)
        self._nodes: dict[Node, None] = {}
        self._producers: dict[Tensor, Node] = {}
        self._replaced: dict[Tensor, Tensor] = {}
        self._reads = Counter(tensor for node in graph.nodes for tensor in node.inputs)
        self._reads.update(graph.outputs.values())

    def producer(self, tensor: Tensor, kind: type[_L]) -> tuple[Node, _L] | None:
        """Return the node that writes the tensor, with its layer, if that is of this kind."""
        node = self._producers.get(tensor)
        return (node, node.layer) if node and isinstance(node.layer, kind) else None

    def writer(self, tensor: Tensor) -> Node | None:
        """Return the node that writes the tensor, whatever its layer."""
        return self._producers.get(tensor)

    def before_reshape(self, tensor: Tensor) -> Tensor:
        """Return the tensor that this one is a reshape of, or else itself."""
        found = self.producer(tensor, Reshape)
        return found[0].inputs[0] if found else tensor

    def sole_producer(self, tensor: Tensor, reads: int = 1) -> Node | None:
        """Return the node that writes the tensor, if that has so many reads and is no output."""
        return self._producers.get(tensor) if self._reads[tensor] == reads else None

    def compose(self, node: Node, build: Build) -> list[Node] | None:
        """Return the layers that `build` adds in the node's place, unless it gives None.

        The last that is no reshape takes the node's name.
        """
        if (parts := build_parts(node, build, f"{node.name}/input")) is None:
            return None
        main = next((p for p in reversed(parts) if not isinstance(p.layer, Reshape)), parts[-1])
        return [
            evolve(part, name=node.name if part is main else self._names.fresh(part.name))
            for part in parts
        ]

    @functools.cached_property
    def _names(self) -> Names:
        return Names(self._graph.nodes)

    def run(self) -> Graph:
        """Return the rewritten graph, which is the same object if nothing changed."""
        for node in self._graph.nodes:
            self._visit(node)
        outputs = {name: self._current(tensor) for name, tensor in self._graph.outputs.items()}
        if tuple(self._nodes) == self._graph.nodes:
            return self._graph
        return Graph(self._nodes, self._graph.inputs, outputs)

    def _current(self, tensor: Tensor) -> Tensor:
        return self._replaced.get(tensor, tensor)

    def _visit(self, first: Node) -> None:
        pending, rewrites_left = [first], _MAX_REWRITES_OF_A_NODE
        while pending:
            node = pending.pop()
            node = reading(node, map(self._current, node.inputs))
            if not self._is_read(node):
                self._release(node)
                continue
            name, replacement = self._first_replacement(node)
            if replacement is None:
                self._nodes[node] = None
                self._producers.update(dict.fromkeys(node.outputs, node))
                continue
            if isinstance(replacement, list):
                self._reads.update(tensor for new in replacement for tensor in new.inputs)
                pending += reversed(replacement)
            else:
                for old, new in zip(node.outputs, replacement, strict=True):
                    self._replaced[old] = new
                    self._reads[new] += self._reads.pop(old, 0)
            self._release(node)
            if not (rewrites_left := rewrites_left - 1):
                raise PassError(name, str(first), "it never stops rewriting")

    def _first_replacement(self, node: Node) -> tuple[str, _Checked | None]:
        """Return the name of the first pass that rewrites the node, and its checked replacement."""
        for each in self._passes.get(type(node.layer), ()):
            name = each.function.__name__
            try:
                answer = each.function(node, node.layer, self)
            except (Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
                # A backend that fails while it folds a constant has been named already.
                if isinstance(error, Error) and not isinstance(error, LayerValidationError):
                    raise
                raise PassError(name, str(node), str(error)) from error
            if answer is not None:
                answer = [answer] if isinstance(answer, Node) else answer
                replacement = (answer,) if isinstance(answer, Tensor) else answer
                if problem := self._validate(node, replacement):
                    raise PassError(name, str(node), problem)
                return name, replacement
        return "", None

    def _validate(self, node: Node, replacement: _Checked) -> str | None:
        if isinstance(replacement, list):
            needed = {tensor for new in replacement for tensor in new.inputs}
            needed -= {tensor for new in replacement[:-1] for tensor in new.outputs}
            if replacement[-1].outputs != node.outputs:
                return "its replacement writes other tensors"
        else:
            needed = set(replacement)
            if [t.info for t in replacement] != [t.info for t in node.outputs]:
                return "its replacement differs in shape or type"
        for tensor in needed:
            if not (tensor.is_constant or tensor in self._producers or tensor in self._inputs):
                return f'its replacement reads "{tensor.name}" before it is written'
        return None

    def _is_read(self, node: Node) -> bool:
        return any(self._reads[tensor] for tensor in node.outputs)

    def _release(self, node: Node) -> None:
        """Drop the node's reads, and remove every node that then has no reader."""
        unread = list(node.inputs)
        while unread:
            tensor = unread.pop()
            self._reads[tensor] -= 1
            if self._reads[tensor]:
                continue
            # The key would keep a replaced weight in memory.
            del self._reads[tensor]
            if (source := self._producers.get(tensor)) and not self._is_read(source):
                del self._nodes[source]
                for output in source.outputs:
                    del self._producers[output]
                unread += source.inputs


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    """Apply the passes, earlier ones first, until none has more to do. Dead layers go too."""
    listed = tuple(passes)
    for _ in range(_MAX_SWEEPS):
        before, graph = graph, Sweep(graph, listed).run()
        if graph is before:
            break
    return graph
