"""Grouping nodes by backend without making a cycle."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from nnplug_spec import Graph, Node


def runs(graph: Graph, labels: Mapping[Node, Hashable]) -> list[list[Node]]:
    """Split the running order into runs of one label (a backend), each as long as possible."""
    index = {node: i for i, node in enumerate(graph.nodes)}
    waiting = {node: len(set(_predecessors(graph, node))) for node in graph.nodes}
    ready: dict[Hashable, list[int]] = {}
    for node in graph.nodes:
        if not waiting[node]:
            ready.setdefault(labels[node], []).append(index[node])
    result = []
    while ready:
        label = min(ready, key=lambda label: ready[label][0])
        run = []
        while ready[label]:
            node = graph.nodes[heapq.heappop(ready[label])]
            run.append(node)
            for reader in {r for tensor in node.outputs for r in graph.consumers(tensor)}:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready.setdefault(labels[reader], []), index[reader])
        del ready[label]
        result.append(run)
    return result


def partitions(graph: Graph, labels: Mapping[Node, Hashable]) -> list[list[Node]]:
    """Return maximal connected groups of one label, in an order in which they can run."""
    groups = [piece for run in runs(graph, labels) for piece in _connected(graph, run)]
    merged = _merge(graph, groups, labels)
    index = {node: i for i, node in enumerate(graph.nodes)}
    ordered = in_running_order([sorted(group, key=index.__getitem__) for group in merged])
    assert ordered is not None, "merging made a cycle"
    return ordered


def in_running_order(groups: Sequence[Sequence[Node]]) -> list[list[Node]] | None:
    """Sort groups of nodes so that each follows all it reads from. None if they form a cycle."""
    writer = {t: i for i, group in enumerate(groups) for node in group for t in node.outputs}
    needs = [
        {writer[t] for node in group for t in node.inputs if t in writer} - {i}
        for i, group in enumerate(groups)
    ]
    readers: list[list[int]] = [[] for _ in groups]
    for i, sources in enumerate(needs):
        for source in sources:
            readers[source].append(i)
    ready = [i for i, sources in enumerate(needs) if not sources]
    order = []
    while ready:
        done = heapq.heappop(ready)
        order.append(list(groups[done]))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    return order if len(order) == len(groups) else None


def _predecessors(graph: Graph, node: Node) -> Iterator[Node]:
    return (producer for tensor in node.inputs if (producer := graph.producer(tensor)))


def _connected(graph: Graph, nodes: list[Node]) -> Iterator[list[Node]]:
    unseen = set(nodes)
    for start in nodes:
        if start not in unseen:
            continue
        unseen.remove(start)
        piece = [start]
        for node in piece:
            readers = (reader for tensor in node.outputs for reader in graph.consumers(tensor))
            for neighbour in itertools.chain(_predecessors(graph, node), readers):
                if neighbour in unseen:
                    unseen.remove(neighbour)
                    piece.append(neighbour)
        yield piece


def _merge(
    graph: Graph, groups: list[list[Node]], labels: Mapping[Node, Hashable]
) -> list[list[Node]]:
    """Join each group with those of its label that feed it, unless a path leaves and comes back.

    Sets of groups are bit masks, which keeps a long skip connection from costing a search.
    """
    group_of = {node: i for i, group in enumerate(groups) for node in group}
    ancestors: dict[int, int] = {}

    def feeders(i: int) -> set[int]:
        return {group_of[p] for node in groups[i] for p in _predecessors(graph, node)} - {i}

    for i, group in enumerate(groups):
        while True:
            direct = feeders(i)
            indirect = 0
            for feeder in direct:
                indirect |= ancestors[feeder]
            ancestors[i] = indirect | sum(1 << feeder for feeder in direct)
            alike = (f for f in direct if labels[groups[f][0]] == labels[group[0]])
            joined = max((f for f in alike if not indirect >> f & 1), default=None)
            if joined is None:
                break
            group_of |= dict.fromkeys(groups[joined], i)
            group += groups[joined]
            groups[joined] = []
            del ancestors[joined]
            gained = ancestors[i] | 1 << i
            for other, mask in ancestors.items():
                if other != i and mask >> joined & 1:
                    ancestors[other] = mask | gained
    return [group for group in groups if group]
