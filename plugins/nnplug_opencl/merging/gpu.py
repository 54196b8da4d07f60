"""Finding the layers that a GPU runs together."""

from collections.abc import Iterator, Sequence

from nnplug_opencl.layers.rearranging import is_traceable
from nnplug_opencl.merging.groups import (
    count_reads,
    graph_of,
    is_arithmetic,
    layers_of,
    sole_reader,
    substitute,
)
from nnplug_opencl.merging.transformers import Grouper
from nnplug_opencl.target import Target
from nnplug_spec import (
    BatchMatMul,
    BlockQuantizedFullyConnected,
    Convolution2d,
    DepthwiseConvolution2d,
    FullyConnected,
    Graph,
    Node,
    OptimizationViews,
    Reshape,
    SubgraphView,
    Tensor,
)

_PRODUCTS = (
    BatchMatMul
    | BlockQuantizedFullyConnected
    | Convolution2d
    | DepthwiseConvolution2d
    | FullyConnected
)
_LONGEST_RUN = 48
_LONGEST_EPILOGUE = 4


def merge(partition: SubgraphView, target: Target) -> OptimizationViews:
    """Substitute each group by one layer, whose payload is the group with no `Fused` in it."""
    graph = graph_of(partition)
    grouper = Grouper(graph)
    groups = [*grouper.attentions(target), *grouper.projections()]
    groups += [group for group in _epilogues(graph) if grouper.taken.isdisjoint(group)]
    taken = grouper.taken.union(*groups)
    for run in _runs(partition.nodes, taken):
        groups += [group for group in _connected(_trimmed(run)) if _saves_a_pass(graph, group)]
    return substitute(graph, groups)


def _epilogues(graph: Graph) -> Iterator[list[Node]]:
    """Pair a product with arithmetic that follows a reshape, or that reads its result twice."""
    taken = set()
    for node in graph.nodes:
        if not isinstance(layers_of(node)[0].layer, _PRODUCTS):
            continue
        group, reader = [node], sole_reader(graph, node)
        if reader and isinstance(reader.layer, Reshape):
            group, reader = [node, reader], sole_reader(graph, reader)
        if reader is None or reader in taken or not is_arithmetic(reader):
            continue
        early, late = ({n.output.shape for n in layers_of(each)} for each in (node, reader))
        keeps_shape = late == {group[-1].output.shape} and len(early) == 1
        keeps_rows = node.output.shape[-1:] == reader.output.shape[-1:]
        if keeps_shape and keeps_rows and len(layers_of(reader)) <= _LONGEST_EPILOGUE:
            taken.add(reader)
            yield [*group, reader]


def _runs(nodes: Sequence[Node], taken: set[Node]) -> Iterator[list[Node]]:
    """Yield neighbours in running order: no path can leave those and come back to them."""
    run: list[Node] = []
    reads: dict[Tensor, int] = {}
    for node in nodes:
        suits = node not in taken and (is_traceable(node) or is_arithmetic(node))
        if not suits or len(run) == _LONGEST_RUN or not count_reads(node, reads):
            yield run
            run, reads = [], {}
            suits = suits and count_reads(node, reads)
        if suits:
            run.append(node)
    yield run


def _trimmed(run: Sequence[Node]) -> list[Node]:
    """Leave out the reshapes at either end, which the host makes into views."""
    late: list[Node] = []
    written: set[Tensor] = set()
    for node in run:
        if not isinstance(node.layer, Reshape) or node.inputs[0] in written:
            late.append(node)
            written.update(node.outputs)
    kept: list[Node] = []
    read: set[Tensor] = set()
    for node in reversed(late):
        if not isinstance(node.layer, Reshape) or node.output in read:
            kept.append(node)
            read.update(node.inputs)
    return kept[::-1]


def _connected(run: Sequence[Node]) -> list[list[Node]]:
    """Split a run into the groups within which results are passed on."""
    groups: list[set[Node]] = []
    for node in run:
        feeding = [g for g in groups if any(y in node.inputs for n in g for y in n.outputs)]
        groups = [*(group for group in groups if group not in feeding), {node}.union(*feeding)]
    return [[node for node in run if node in group] for group in groups]


def _saves_a_pass(graph: Graph, group: Sequence[Node]) -> bool:
    passes = sum(not isinstance(node.layer, Reshape) for node in group)
    return any(map(is_traceable, group)) and len(SubgraphView.of(graph, group).outputs) < passes
