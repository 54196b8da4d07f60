"""The layers of a transformer that a GPU's kernels take together."""

from collections.abc import Iterator, Sequence

from nnplug_opencl.gpu import attention, matrix_vector
from nnplug_opencl.gpu.layers import ancestors
from nnplug_opencl.gpu.views import result_view, source_view
from nnplug_opencl.layers.rearranging import is_traceable
from nnplug_opencl.merging.groups import count_reads, is_arithmetic, layers_of, sole_reader
from nnplug_opencl.target import Target
from nnplug_spec import (
    Fused,
    Graph,
    Node,
    Reshape,
    RmsNormalization,
    RotaryEmbedding,
    SubgraphView,
    Tensor,
)

_MOST_NODES = 16


class Grouper:
    """Finds groups that can each run at one place in the graph's order, so they make no cycle."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self.taken: set[Node] = set()
        """The nodes in groups, and those that must run ahead of one, which no other may take."""

    def attentions(self, target: Target) -> Iterator[list[Node]]:
        """Yield each attention with the layers that take its heads apart and join them again."""
        for node in self._graph.nodes:
            if attention.suits(node, target):
                group = [*self._moves_before(node), node, *self._moves_after(node)]
                if len(group) > 1:
                    self.taken.update(group)
                    yield group

    def projections(self) -> Iterator[list[Node]]:
        """Yield the products of few rows that read one tensor, with the layers around them."""
        graph = self._graph
        sources = dict.fromkeys(_source(node) for node in graph.nodes)
        for x in (x for x in sources if x is not None):
            readers = [node for node in dict.fromkeys(graph.consumers(x)) if _source(node) is x]
            norm = graph.producer(x)
            is_folded = (
                norm is not None
                and isinstance(norm.layer, RmsNormalization)
                and self._ends_in(norm, readers)
                and all(_reads(node).count(x) == 1 for node in readers)
            )
            core = [*([norm] if norm and is_folded else []), *readers]
            rotated = [*core, *(node for each in readers for node in self._rotation(each))]
            for members in self._with_arithmetic(rotated, readers), rotated, core:
                group = self._in_order(members)
                if len(group) > 1 and self._is_runnable(group) and self._take(group):
                    yield group
                    break

    def _in_order(self, nodes: Sequence[Node]) -> list[Node]:
        return sorted(set(nodes), key=self._places.__getitem__)

    def _ends_in(self, node: Node, readers: Sequence[Node]) -> bool:
        """Whether nobody else needs the node's results."""
        graph = self._graph
        return not any(
            graph.is_output(y) or any(reader not in readers for reader in graph.consumers(y))
            for y in node.outputs
        )

    def _moves_before(self, node: Node) -> list[Node]:
        """Take the rearranging layers that serve only this attention, while strides can follow."""
        moves: list[Node] = []
        operands, others = node.inputs[:3], node.inputs[3:]
        while len(moves) < 3 * _MOST_NODES:
            wanted = [*operands, *(move.inputs[0] for move in moves)]
            for move in (self._graph.producer(x) for x in wanted):
                if (
                    move is not None
                    and move not in moves
                    and move not in self.taken
                    and is_traceable(move)
                    and self._ends_in(move, [node, *moves])
                    and not any(y in others for y in move.outputs)
                    and all(source_view(x, [*moves, move]) for x in operands)
                ):
                    moves.append(move)
                    break
            else:
                break
        return self._in_order(moves)

    def _moves_after(self, node: Node) -> list[Node]:
        moves: list[Node] = []
        while len(moves) < _MOST_NODES and (move := sole_reader(self._graph, [node, *moves][-1])):
            if not result_view(node.output, [*moves, move]):
                break
            moves.append(move)
        return moves

    def _rotation(self, product: Node) -> list[Node]:
        """Return the reshapes and the rotary embedding that a plain product leads to, if any."""
        path = [product]
        while (node := sole_reader(self._graph, path[-1])) and not isinstance(product.layer, Fused):
            if isinstance(node.layer, RotaryEmbedding) and node.inputs[0] is path[-1].output:
                size = node.output.shape[-1]
                is_whole = size % 2 == product.output.shape[-1] % size == 0
                return [*path[1:], node] if is_whole else []
            if not isinstance(node.layer, Reshape):
                break
            path.append(node)
        return []

    def _with_arithmetic(self, group: Sequence[Node], products: Sequence[Node]) -> list[Node]:
        reached, reads = list(products), dict[Tensor, int]()
        for node in reached:
            for reader in dict.fromkeys(self._graph.consumers(node.output)):
                is_new = reader not in reached and len(reached) < _MOST_NODES
                suits = (
                    is_new and is_arithmetic(reader) and reader.output.shape == node.output.shape
                )
                if suits and count_reads(reader, reads):
                    reached.append(reader)
        return [*group, *reached]

    def _is_runnable(self, group: Sequence[Node]) -> bool:
        """Whether one kernel can make each result, and no two of them repeat a product."""
        layers = [layer for node in group for layer in layers_of(node)]
        kernels = [ancestors(y, layers) for y in SubgraphView.of(self._graph, group).outputs]
        products = [node for nodes in kernels for node in nodes if matrix_vector.suits(node)]
        return len(products) == len(set(products)) and all(map(matrix_vector.takes, kernels))

    def _take(self, group: Sequence[Node]) -> bool:
        """Take the group if its other inputs can be made before its first node."""
        first, ahead = self._places[group[0]], list[Node]()
        needed = list(SubgraphView.of(self._graph, group).inputs)
        for tensor in needed:
            node = self._graph.producer(tensor)
            if node is None or self._places[node] < first or node in ahead:
                continue
            if node in group or len(ahead) == _MOST_NODES:
                return False
            ahead.append(node)
            needed += node.inputs
        if not self.taken.isdisjoint([*group, *ahead]):
            return False
        self.taken.update(group, ahead)
        return True


def _source(node: Node) -> Tensor | None:
    """Return the rows that a product of few multiplies."""
    head = layers_of(node)[0]
    return head.inputs[0] if matrix_vector.suits(head) and not head.inputs[0].is_constant else None


def _reads(node: Node) -> list[Tensor]:
    return [x for layer in layers_of(node) for x in layer.inputs]
