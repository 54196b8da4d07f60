"""Random graphs on random backends: the plan is optimal, and the answers are right."""

import itertools

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nnplug
import nnplug_spec as spec
from nnplug.execution.handles import aligned_array
from nnplug.planning.partition import in_running_order, partitions
from support.graphs import (
    ADD,
    AS_WRITTEN,
    NEG,
    RELU,
    assert_computes,
    evaluate,
    graphs,
    quick_runtime,
    random_inputs,
)
from support.mocks import MALLOC, Memory, mock_backend

SEEDED = settings(
    max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
FLAGS = st.sampled_from([spec.MemorySource.UNDEFINED, MALLOC, MALLOC, spec.MemorySource.DMA_BUF])
IDS = ["A", "B", "C"]
HOST = Memory(spec.HOST_FACTORY_ID, imports=MALLOC, exports=MALLOC, alignment=16)


def memories(id):
    yes = st.booleans()
    return st.builds(
        Memory,
        id=st.just(id),
        mappable=yes,
        copyable=yes,
        coherent=yes,
        imports=FLAGS,
        exports=FLAGS,
        views=yes,
        in_place=yes,
        pooled=yes,
        alignment=st.sampled_from([4, 64]),
    )


def is_reachable(memory):
    lent = not memory.pooled and MALLOC in memory.imports
    return memory.mappable or memory.copyable or lent


def can_export(home, target):
    placed_by_host = home.pooled or MALLOC in home.imports
    return home.exports & target.imports and (placed_by_host or home.alignment >= target.alignment)


def fewest_copies(writers, readers, preferences, at_end, may_import):
    """Try each home and each set of copies. None if nothing serves every reader."""

    def options(backend):
        return preferences[backend] or [Memory(f"Legacy of {backend}")]

    def served(backend, home, copies):
        return any(
            memory == home or memory in copies or (may_import and can_export(home, memory))
            for memory in options(backend)
        )

    targets = list({m: None for backend in readers for m in options(backend) if is_reachable(m)})
    return min(
        (
            count
            for writer in writers
            for home in options(writer)
            for count in range(len(targets) + 1)
            if is_reachable(home) or not (at_end or count)
            for copies in itertools.combinations(targets, count)
            if all(served(backend, home, copies) for backend in readers)
        ),
        default=None,
    )


def optimum(graph, pins, preferences, may_import):
    total = 0
    for tensor in [*graph.inputs, *(t for node in graph.nodes for t in node.outputs)]:
        readers = {pins[node.name] for node in graph.consumers(tensor)}
        producer = graph.producer(tensor)
        if writers := [pins[producer.name]] if producer else readers:
            at_end = producer is None or graph.is_output(tensor)
            count = fewest_copies(writers, readers, preferences, at_end, may_import)
            if count is None:
                return None
            total += count * tensor.info.nbytes
    return total


def paired(memories):
    return [(a.id, b.id) for a, b in itertools.pairwise(memories) if a is not HOST]


def assert_computes_on_buffers(network, graph):
    """Run on the same buffers twice, pre-imported wherever the network lets them be."""

    def pass_as(name, array):
        try:
            return network.import_buffer(name, array)
        except nnplug.InputError:
            return array

    ends = {tensor.name: tensor for tensor in graph.inputs} | dict(graph.outputs)
    arrays = {name: aligned_array(tensor.info, 64) for name, tensor in ends.items()}
    inputs = {tensor.name: pass_as(tensor.name, arrays[tensor.name]) for tensor in graph.inputs}
    outputs = {name: pass_as(name, arrays[name]) for name in graph.outputs}
    for seed in (3, 4):
        for name, values in random_inputs(graph, seed).items():
            arrays[name][...] = values
        network.run(inputs, outputs)
        for name, expected in evaluate(graph, random_inputs(graph, seed)).items():
            np.testing.assert_array_equal(arrays[name], expected, name)


@SEEDED
@given(graphs(), st.data())
def test_copies_are_fewest_and_results_right_whatever_the_factories(graph, data):
    pool = [HOST, *(data.draw(memories(f"m{i}")) for i in range(3))]
    preferences = {
        id: data.draw(st.lists(st.sampled_from(pool), max_size=3, unique=True)) for id in IDS
    }
    pins = {node.name: data.draw(st.sampled_from(IDS)) for node in graph.nodes}
    traits = st.fixed_dictionaries(dict.fromkeys(["strided", "late", "rebinds"], st.booleans()))
    names = ["imports", "exports", "views", "in_place", "reuse"]
    mostly_on = st.sampled_from([True, True, False])
    switches = nnplug.Optimizations(
        simplify=False, **data.draw(st.fixed_dictionaries(dict.fromkeys(names, mostly_on)))
    )
    live = set()
    plugins = [
        mock_backend(id, listed, live=live, pairs=paired(listed), **data.draw(traits))
        for id, listed in preferences.items()
    ]
    best = optimum(graph, pins, preferences, switches.imports)
    with quick_runtime(*plugins) as runtime:
        try:
            network = runtime.load(graph, IDS, pins=pins, optimizations=switches)
        except nnplug.Error as error:
            no_constants = "put constants in" in str(error)
            assert no_constants or (best is None and "is Undefined" in str(error))
            return
        assert network.plan.copied_bytes == best
        assert_computes(network, graph)
        assert_computes_on_buffers(network, graph)
        assert_computes(network, graph, seeds=[2])
    assert not live


@SEEDED
@given(graphs(max_layers=20), st.booleans(), st.booleans(), st.booleans())
def test_views_in_place_layers_and_reuse_never_change_cpurefs_results(
    graph, views, in_place, reuse
):
    switches = nnplug.Optimizations(simplify=False, views=views, in_place=in_place, reuse=reuse)
    with quick_runtime() as runtime:
        assert_computes(runtime.load(graph, ["CpuRef"], optimizations=switches), graph)


@SEEDED
@given(graphs(max_layers=20), st.data())
def test_partitions_are_acyclic_connected_and_maximal(graph, data):
    labels = {node: data.draw(st.sampled_from(IDS[:2])) for node in graph.nodes}
    groups = partitions(graph, labels)
    assert sorted(node.name for group in groups for node in group) == sorted(
        node.name for node in graph.nodes
    )
    spec.Graph([node for group in groups for node in group], graph.inputs, graph.outputs)
    assert all(len({labels[node] for node in group}) == 1 for group in groups)
    for first, second in itertools.combinations(groups, 2):
        touch = any(graph.producer(t) in first for node in second for t in node.inputs)
        if touch and labels[first[0]] == labels[second[0]]:
            rest = [group for group in groups if group is not first and group is not second]
            assert in_running_order([*rest, first + second]) is None


@SEEDED
@given(graphs(max_layers=16), st.data())
def test_random_support_fusions_and_compile_failures_leave_results_right(graph, data):
    names = [node.name for node in graph.nodes]
    subsets = st.sets(st.sampled_from(names))
    offered = {id: [] for id in IDS}

    def backend(id):
        refused, failing, compiled = (data.draw(subsets) for _ in range(3))

        def optimize(subgraph):
            views = spec.OptimizationViews()

            def fate(node):
                return "failed" if node.name in failing else node.name in compiled

            # Consecutive nodes of a running order never have a path that leaves and returns.
            for kind, nodes in itertools.groupby(subgraph.nodes, fate):
                part = subgraph.part(nodes)
                if kind == "failed":
                    views.add_failed(part, "no room")
                elif kind:
                    views.add_precompiled(part, payload=None)
                else:
                    views.add_untouched(part)
            offered[id] += [node.name for node in subgraph.nodes]
            return views

        def rule(layer):
            fields = (
                {"function": RELU.function} if layer is RELU else {"operation": layer.operation}
            )
            return spec.Supports(type(layer), **fields)

        fusion = spec.Fusion("f", rule(NEG), spec.Maybe(rule(ADD)), spec.Maybe(rule(RELU)))
        least = data.draw(st.integers(1, 3))
        return mock_backend(
            id,
            [Memory(id, views=True)],
            when=lambda node: node.name not in refused,
            optimize=optimize,
            late=True,
            fusions=[fusion] if data.draw(st.booleans()) else [],
            capabilities=spec.BackendCapabilities(min_partition_layers=least),
        )

    with quick_runtime(*map(backend, IDS)) as runtime:
        network = runtime.load(graph, IDS, optimizations=AS_WRITTEN)
        assert sorted(layer.name for layer in network.plan.layers) == sorted(names)
        for layer in network.plan.layers:
            assert layer.backend == "CpuRef" or layer.runs_as.name in offered[layer.backend]
        assert_computes(network, graph)
        reference = runtime.load(graph, ["CpuRef"]).run(random_inputs(graph))
        for name, array in network.run(random_inputs(graph)).items():
            np.testing.assert_array_equal(array, reference[name])
