"""Offering a partition to its backend, and checking the answer before anything is changed."""

from collections import Counter
from collections.abc import Mapping

from attrs import evolve, field, frozen

from nnplug.planning.partition import in_running_order
from nnplug.plugins.backend import Backend
from nnplug.plugins.guard import expect
from nnplug_spec import (
    Error,
    Graph,
    Node,
    OptimizationViews,
    PreCompiled,
    Reshape,
    SubgraphView,
    Substitution,
    Tensor,
)


@frozen
class Answer:
    """A partition as its backend left it."""

    nodes: list[Node]
    """All that now stands in its place, in running order."""
    kept: list[Node]
    """Those of `nodes` that stay on the backend."""
    failed: list[tuple[tuple[Node, ...], str]]
    views: OptimizationViews
    sources: Mapping[Node, tuple[Node, ...]] = field(factory=dict)
    """For each node that the backend wrote, the part that it replaces."""


def offer(backend: Backend, partition: SubgraphView, names: set[str], owner: object) -> Answer:
    """Call `optimize_subgraph_view`. `names` holds the layer names in use, and gains new ones.

    The answer's payloads are held for `owner`, even if it is then refused.
    """
    with backend.guard("optimize_subgraph_view"):
        views = expect(backend.instance.optimize_subgraph_view(partition), OptimizationViews)
        for change in views.substitutions:
            for node in expect(change.replacement, Graph).nodes:
                if isinstance(node.layer, PreCompiled):
                    backend.resources.hold(owner, node.layer.payload)
        _check_cover(partition, views)
        failed = [(failure.part.nodes, str(failure.reason)) for failure in views.failed]
        kept = [node for part in views.untouched for node in part.nodes]
        if not views.substitutions:
            return Answer(list(partition.nodes), kept, failed, views)

        replaced = {node for change in views.substitutions for node in change.part.nodes}
        groups = [[node] for node in partition.nodes if node not in replaced]
        sources: dict[Node, tuple[Node, ...]] = {}
        for change in views.substitutions:
            _check_boundary(partition, change)
            names.difference_update(node.name for node in change.part.nodes)
            nodes, links = _splice(change, names)
            names.update(node.name for node in change.part.nodes)
            kept += nodes
            sources |= dict.fromkeys(nodes, change.part.nodes)
            groups.append(nodes + links)
        ordered = in_running_order(groups)
        if ordered is None:
            raise Error(
                "a path leaves a substituted part and comes back into it, making a cycle. "
                "subgraph.without(nodes) gives parts that have none"
            )
        return Answer([node for group in ordered for node in group], kept, failed, views, sources)


def _check_cover(partition: SubgraphView, views: OptimizationViews) -> None:
    parts = [change.part for change in views.substitutions] + views.untouched
    parts += [failure.part for failure in views.failed]
    counts = Counter(node for part in parts for node in expect(part, SubgraphView).nodes)
    for node in partition.nodes:
        if (count := counts.pop(node, 0)) != 1:
            raise Error(f"its answer has {node} in {count} parts, not in exactly one")
    if counts:
        raise Error(f"its answer has {next(iter(counts))}, which is not in the partition")


def _check_boundary(partition: SubgraphView, change: Substitution) -> None:
    part, replacement = change.part, change.replacement
    if not part.nodes:
        raise Error("it substitutes a part with no layers")
    true = partition.part(part.nodes)
    where = f"the part that starts at {part.nodes[0]}"
    for side, claimed, real, new in [
        ("input", part.inputs, true.inputs, replacement.inputs),
        ("output", part.outputs, true.outputs, tuple(replacement.outputs.values())),
    ]:
        if Counter(claimed) != Counter(real):
            raise Error(f"{where} has the wrong {side}s: make parts with subgraph.part(nodes)")
        if len(new) != len(claimed):
            raise Error(f"{where} has {len(claimed)} {side}s, but its replacement has {len(new)}")
        for position, (old, tensor) in enumerate(zip(claimed, new, strict=True)):
            if old.info != tensor.info:
                raise Error(
                    f"{side} {position} of {where} is {old.info}, but its replacement's is "
                    f"{tensor.info}"
                )


def _splice(change: Substitution, names: set[str]) -> tuple[list[Node], list[Node]]:
    """Return the replacement wired to the part's own boundary tensors.

    An output that is really an input, a constant or another output needs a layer to write it.
    Those layers come second, and go through placement like any other.
    """

    def unique(name: str) -> str:
        while name in names:
            name += "'"
        names.add(name)
        return name

    part, replacement = change.part, change.replacement
    wired: dict[Tensor, Tensor] = dict(zip(replacement.inputs, part.inputs, strict=True))
    unwritten = []
    for new, old in zip(replacement.outputs.values(), part.outputs, strict=True):
        if new in wired or new.is_constant:
            unwritten.append((new, old))
        else:
            wired[new] = old
    nodes = []
    for node in replacement.nodes:
        # Fresh inner tensors, since a backend may hand back one replacement for several parts.
        outputs = [wired.setdefault(tensor, evolve(tensor)) for tensor in node.outputs]
        inputs = [wired.get(tensor, tensor) for tensor in node.inputs]
        nodes.append(Node(unique(node.name), node.layer, inputs, outputs, part.nodes[0].origin))
    links = [
        Node(unique(old.name), Reshape(old.shape), [wired.get(new, new)], [old])
        for new, old in unwritten
    ]
    return nodes, links
