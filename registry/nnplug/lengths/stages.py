"""Cutting a trace where data decides a length, so that the host can read it and then go on."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from nnplug.errors import ModelError
from nnplug.graphs.symbolic import Measured
from nnplug.graphs.symbols import LengthSpace
from nnplug.lengths.capacities import Ladder
from nnplug.lengths.evaluation import Rows
from nnplug_spec import Graph, Node, Tensor


@frozen(eq=False)
class Stage:
    """A part of a trace that is planned on its own. Tensors pass between stages by name."""

    graph: Graph
    ladder: Ladder
    measures: tuple[str, tuple[Any, ...]] | None
    """The output that gives the next symbols, and what its elements stand for."""

    @functools.cached_property
    def output_shapes(self) -> Rows[str]:
        """The true shape of each output."""
        return Rows({name: tensor.shape for name, tensor in self.graph.outputs.items()})


def split_stages(
    graph: Graph, measured: Mapping[str, tuple[Any, ...]], space: LengthSpace
) -> list[Stage]:
    """Give each of the `measured` outputs a stage that ends with it. The last has all the rest."""
    if not measured:
        return [Stage(graph, Ladder.of(graph, space), None)]
    stage_of: dict[Node, int] = {}
    for index, output in enumerate(measured):
        pending = [graph.outputs[output]]
        while pending:
            if (node := graph.producer(pending.pop())) and node not in stage_of:
                stage_of[node] = index
                pending += node.inputs
    groups: list[list[Node]] = [[] for _ in range(len(measured) + 1)]
    for node in graph.nodes:
        groups[stage_of.get(node, len(measured))].append(node)

    names = {tensor: tensor.name for tensor in graph.inputs}
    results = {name: tensor for name, tensor in graph.outputs.items() if name not in measured}
    stages = []
    for nodes, name in reversed(list(zip(groups, [*measured, None], strict=True))):
        outputs = {names[t]: t for node in nodes for t in node.outputs if t in names}
        outputs |= results if name is None else {name: graph.outputs[name]}
        part = _standing_alone(nodes, outputs, names)
        measures = None if name is None else (name, measured[name])
        stages.append(Stage(part, Ladder.of(part, space), measures))
    return stages[::-1]


def _standing_alone(
    nodes: Sequence[Node], outputs: Mapping[str, Tensor], names: dict[Tensor, str]
) -> Graph:
    """Make a graph of the nodes. `names` gains each tensor that an earlier stage must give."""
    written = {tensor for node in nodes for tensor in node.outputs}
    inputs: dict[Tensor, Tensor] = {}

    def receive(tensor: Tensor, source: Tensor) -> None:
        if tensor.info.is_dynamic:
            raise ModelError(f'the shape of "{tensor.name}" depends on data, and outlives a stage')
        name = names.setdefault(source, f"nnplug/passed#{len(names)}")
        inputs[tensor] = Tensor(name, tensor.info)

    def local(tensor: Tensor) -> Tensor:
        if not (tensor.is_constant or tensor in written or tensor in inputs):
            receive(tensor, tensor)
        return inputs.get(tensor, tensor)

    kept = []
    for node in nodes:
        if isinstance(node.layer, Measured) and node.inputs[0] not in written:
            receive(node.output, node.inputs[0])
        else:
            kept.append(evolve(node, inputs=list(map(local, node.inputs))))
    ends = {name: local(tensor) for name, tensor in outputs.items()}
    return Graph(kept, inputs.values(), ends)
