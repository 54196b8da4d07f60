"""From a graph with symbolic lengths to a static one, for some capacities."""

from collections.abc import Callable, Iterable, Mapping

from attrs import evolve, frozen

from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.precision import NARROW_FLOATS
from nnplug.graphs.stand_ins import STANDARD
from nnplug.graphs.symbolic import LengthValues, sized
from nnplug.graphs.symbols import Length, PinnedError, is_symbolic
from nnplug.lengths.mixing import needs_lowering
from nnplug.lengths.padder import Padder, Results, rule
from nnplug.lengths.unpadded import ignores_padding, without_padding
from nnplug.passes.editing import reading
from nnplug.passes.lowering import lower
from nnplug.passes.splitting import split
from nnplug.passes.widen import widen
from nnplug_spec import Graph, Node, StandIn, Tensor


@frozen
class PaddedGraph:
    """A static graph. Its inputs are the symbolic graph's, then those named in `run_time`."""

    graph: Graph
    run_time: Mapping[str, LengthValues]


def pad_graph(
    graph: Graph,
    extent: Callable[[Length], int],
    builder: FoldingBuilder,
    needs_static: Callable[[Node], bool],
) -> PaddedGraph:
    """Raise `PinnedError` for a layer to which padding cannot be shown to be harmless.

    `needs_static` says whether a backend would lose a stand-in if its shapes became `DYNAMIC`.
    """
    op = Padder(builder, "", extent)
    static: dict[Tensor, Tensor] = {}
    for tensor in graph.inputs:
        info = op.static(tensor.info)
        builder.reserve(info.nbytes, f'the input "{tensor.name}"')
        static[tensor] = builder.input(tensor.name, info.shape, info.dtype, info.quantization)

    def build(node: Node, inputs: list[Tensor]) -> Results:
        if not is_symbolic([node.layer, *(t.info for t in node.inputs + node.outputs)]):
            return builder.append(reading(node, inputs))
        if ignores_padding(node):
            return op.apply(node, op.static(node.layer), *inputs)
        is_standard = isinstance(node.layer, StandIn) and node.layer.domain == STANDARD
        if node.is_dynamic or (is_standard and not needs_static(sized(node, extent))):
            return without_padding(op, node, *inputs)
        return rule(node.layer, op, node, *inputs)

    for node in _with_normalizations_lowered(graph):
        op.name = f"{node.name}/padding"
        try:
            with builder.operator(node.origin):
                results = build(node, [static.get(tensor, tensor) for tensor in node.inputs])
                written = [results] if isinstance(results, Tensor) else results
                for true, y in zip(node.outputs, written, strict=True):
                    static[true] = y if y.info.is_dynamic else op.fit(y, true.shape)
        except PinnedError as error:
            error.layer = str(node)
            raise
    outputs = {name: static.get(tensor, tensor) for name, tensor in graph.outputs.items()}
    return PaddedGraph(builder.build(outputs), op.run_time)


def _with_normalizations_lowered(graph: Graph) -> Iterable[Node]:
    # The parts of a narrow layer would round what it computes inside, so it is widened first.
    narrow = {n for n in graph.nodes if needs_lowering(n) and n.output.dtype in NARROW_FLOATS}
    for node in (widen(graph, narrow) if narrow else graph).nodes:
        if needs_lowering(node) and (parts := lower(node) or split(node)):
            yield from (*parts[:-1], evolve(parts[-1], name=node.name))
        else:
            yield node  # One with no parts is empty.
