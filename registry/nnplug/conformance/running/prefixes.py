"""Finding the wrong layer inside a subgraph that a backend runs as a whole.

Each prefix of the subgraph is compiled and run. Its last layer is then held against the reference
on the inputs that the prefix before it gave, so error never builds up, however deep the subgraph.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Case, CaseFailedError, Feed, Kind, Probe, Trial
from nnplug.conformance.oracle import Expectation
from nnplug.conformance.running.comparison import compare, compare_bias, relative_error
from nnplug.conformance.running.guarded import POISONS
from nnplug.errors import PlanningError
from nnplug_spec import Array, Graph, Node, SubgraphView, Tensor

_CLOBBERED: Final = 0.25
"""How far an earlier result must move between prefixes to have been overwritten, not rounded."""


def run_prefixes(tested: BackendUnderTest, case: Case) -> None:
    """Fail at the first layer of each network that is wrong."""
    for trial in case.trials:
        for feed in trial.feeds:
            _scan(tested, trial.graph, feed)


def _scan(tested: BackendUnderTest, graph: Graph, feed: Feed) -> None:
    known = {tensor: feed[tensor.name] for tensor in graph.inputs}
    settled: dict[Tensor, Expectation] = {}
    new: list[Node] = []
    for count, node in enumerate(graph.nodes, start=1):
        new.append(node)
        results = _submit(
            tested, graph, graph.nodes[:count], {t: feed[t.name] for t in graph.inputs}
        )
        if results is None:
            continue  # The next prefix that it takes answers for this layer too.
        expected = _expect(tested, new, known, {})
        try:
            _require(results, expected)
        except CaseFailedError:
            if count == len(new):
                raise
            _require(_submit(tested, graph, new, known) or {}, expected)
            # It is right alone. Fused with earlier layers, it may see their unrounded results.
            loose = _expect(tested, new, known, settled)
            for tensor in (tensor for tensor in results if tensor in loose):
                compare(
                    results[tensor], loose[tensor], " after the layers before it, but not alone"
                )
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
        guarded = tested.guarded(trial, Probe.DENSE)
    except PlanningError:
        return None
    with guarded:
        guarded.execute(feed, POISONS[0])
        return {t: guarded.read(guarded.plan.graph.outputs[t.name]) for t in view.outputs}


def _expect(
    tested: BackendUnderTest,
    nodes: Sequence[Node],
    known: Mapping[Tensor, Array],
    earlier: Mapping[Tensor, Expectation],
) -> dict[Tensor, Expectation]:
    values, expected = dict(known), dict[Tensor, Expectation]()
    for node in nodes:
        for each in tested.oracle.expect_layer(node, values, {**earlier, **expected}):
            values[each.tensor], expected[each.tensor] = each.stored, each
    return expected


def _require(results: Mapping[Tensor, Array], expected: Mapping[Tensor, Expectation]) -> None:
    for tensor in (tensor for tensor in expected if tensor in results):
        compare(results[tensor], expected[tensor])
        compare_bias([(results[tensor], expected[tensor])])
