"""Matching the chains that backends declare."""

from collections.abc import Sequence, Set

from nnplug.planning.choice import Chooser
from nnplug.plugins.backend import Backend
from nnplug_spec import Accepted, Fused, Fusion, Graph, Maybe, Node, SubgraphView, Supports


class Fuser:
    """Replaces each match in a graph by one `Fused` node, and notes why others were not fused."""

    def __init__(self, graph: Graph, chooser: Chooser, taken: Set[Node]) -> None:
        self._graph = graph
        self._chooser = chooser
        self._taken = set(taken)
        self.backends: dict[Node, Backend] = {}
        """The backend of each `Fused` node."""
        self.notes: dict[str, str] = {}
        """Why a layer, by name, was not fused with the next."""

    def fuse(self, backends: Sequence[Backend]) -> Graph:
        """Return the graph with every match replaced. Earlier backends match first."""
        fusing = [backend for backend in backends if backend.fusions]
        fused_at: dict[Node, Node] = {}
        absorbed: set[Node] = set()
        for node in self._graph.nodes if fusing else ():
            for backend, fusion in ((b, fusion) for b in fusing for fusion in b.fusions):
                chain = self._match(backend, fusion, fusion.steps, [], [node])
                if chain and len(chain) > 1:
                    view = SubgraphView.of(self._graph, chain)
                    layer = Fused(subgraph=view, pattern=fusion.name)
                    fused = Node(node.name, layer, view.inputs, view.outputs, node.origin)
                    # Only at the last layer's place are all the chain's other inputs ready.
                    fused_at[chain[-1]] = fused
                    absorbed.update(chain[:-1])
                    self._taken.update(chain)
                    self.backends[fused] = backend
                    for inner in chain[:-1]:
                        self.notes.pop(inner.name, None)
                    break
        if not fused_at:
            return self._graph
        nodes = [fused_at.get(node, node) for node in self._graph.nodes if node not in absorbed]
        return Graph(nodes, self._graph.inputs, self._graph.outputs)

    def _match(
        self,
        backend: Backend,
        fusion: Fusion,
        steps: Sequence[Supports | Maybe],
        chain: list[Node],
        candidates: Sequence[Node],
    ) -> list[Node] | None:
        """Extend the chain through the remaining steps, as far as it will go."""
        if not steps:
            return chain
        step = steps[0]
        rule = step.rule if isinstance(step, Maybe) else step
        node = next((node for node in candidates if self._fits(backend, rule, node)), None)
        if node and chain and (other_use := self._other_use(chain[-1], node)):
            self.notes[chain[-1].name] = (
                f'not fused with {node.name} as {backend.id}\'s "{fusion.name}": {other_use}'
            )
        elif node:
            readers = self._graph.consumers(node.output)
            if longer := self._match(backend, fusion, steps[1:], [*chain, node], readers):
                return longer
        if isinstance(step, Maybe):
            return self._match(backend, fusion, steps[1:], chain, candidates)
        return None

    def _fits(self, backend: Backend, rule: Supports, node: Node) -> bool:
        return (
            isinstance(node.layer, rule.layer)
            and node not in self._taken
            and self._chooser.is_open_to(node, backend)
            and isinstance(backend.judge(node, rule), Accepted)
        )

    def _other_use(self, node: Node, reader: Node) -> str | None:
        """Say who besides `reader` needs the node's results."""
        for tensor in node.outputs:
            if self._graph.is_output(tensor):
                return "its result is also an output of the network"
            for other in self._graph.consumers(tensor):
                if other is not reader:
                    return f"its result is also read by {other.name}"
        return None
