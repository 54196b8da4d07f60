"""Finding the wrong layer inside a subgraph that a backend runs as a whole.

Each prefix of the subgraph is compiled and run. Its last layer is compared with the reference
on the inputs that the prefix before it gave, so error never builds up, however deep the subgraph.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import CaseFailedError, Kind, Probe, Trial
from nnplug.conformance.oracle import Expectation
from nnplug.conformance.running.comparison import compare, compare_all, relative_error
from nnplug.conformance.running.guarded import POISONS, GuardedContext
from nnplug.errors import PlanningError
from nnplug_spec import Array, Graph, Node, SubgraphView, Tensor

_CLOBBERED: Final = 0.25
"""How far an earlier result must move between prefixes to have been overwritten, not rounded."""


def run_prefixes(tested: BackendUnderTest, trial: Trial) -> None:
    """Fail at the first layer that is wrong."""
    for feed in trial.feeds:
        _scan(tested, trial.graph, trial.values(feed))


def _scan(tested: BackendUnderTest, graph: Graph, inputs: Mapping[Tensor, Array]) -> None:
    known = dict(inputs)
    settled: dict[Tensor, Expectation] = {}
    new: list[Node] = []
    for count, node in enumerate(graph.nodes, start=1):
        new.append(node)
        results = _submit(tested, graph, graph.nodes[:count], inputs)
        if results is None:
            continue  # This layer is checked with the next prefix that the backend takes.
        expected = tested.oracle.expect(new, known)
        try:
            compare_all(results, expected)
        except CaseFailedError:
            if count == len(new):
                raise
            compare_all(_submit(tested, graph, new, known) or {}, expected)
            # It is right alone. Fused with earlier layers, it may see their unrounded results.
            loose = tested.oracle.expect(new, known, settled)
            for t in (tensor for tensor in results if tensor in loose):
                compare(results[t], loose[t], " after the layers before it, but not alone")
        for tensor in (tensor for tensor in results if tensor in known):
            if relative_error(results[tensor], known[tensor], tensor.info) > _CLOBBERED:
                message = f'the result "{tensor.name}" was right until {node} joined the subgraph'
                raise CaseFailedError(Kind.WRONG, message, tensor=node.output.name)
        known |= results
        settled |= expected
        new = []


def _submit(
    tested: BackendUnderTest, graph: Graph, nodes: Sequence[Node], values: Mapping[Tensor, Array]
) -> dict[Tensor, Array] | None:
    """Run some layers as a network of their own. None if the backend does not take them so."""
    view = SubgraphView.of(graph, nodes)
    feed = {tensor.name: values[tensor] for tensor in view.inputs}
    trial = Trial(Graph(nodes, view.inputs, {t.name: t for t in view.outputs}), (feed,))
    if not view.outputs or not tested.takes(trial):
        return None
    try:
        guarded = GuardedContext.of(tested, trial, Probe.DENSE)
    except PlanningError:
        return None
    with guarded:
        guarded.execute(feed, POISONS[0])
        return {t: guarded.read(guarded.plan.graph.outputs[t.name]) for t in view.outputs}
