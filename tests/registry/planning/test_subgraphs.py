"""Partitions, substitutions and fusions, with the faults that other hosts have had."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnplug
import nnplug_spec as spec
from nnplug_spec import OptimizationViews
from support.graphs import (
    ADD,
    AS_WRITTEN,
    NEG,
    RELU,
    SUB,
    assert_computes,
    chain,
    graphs,
    placement,
    quick_runtime,
)
from support.mocks import Memory, WorkloadFactory, mock_backend

NEG_ADD_RELU = spec.Fusion(
    "neg_add_relu",
    spec.Supports(spec.ElementwiseUnary),
    spec.Maybe(spec.Supports(spec.ElementwiseBinary, operation=ADD.operation)),
    spec.Maybe(spec.Supports(spec.Activation)),
)


def load(graph, *plugins, **arguments):
    ids = [plugin.id for plugin in plugins]
    return nnplug.load(graph, ids, plugins=plugins, optimizations=AS_WRITTEN, **arguments)


def engine(id="Engine", seen=None, **arguments):
    def compile_whole(subgraph):
        if seen is not None:
            seen.append(subgraph)
        return OptimizationViews().add_precompiled(subgraph, payload=None)

    return mock_backend(id, [Memory(id)], optimize=compile_whole, **arguments)


def names(items):
    return [item.name for item in items]


def diamond():
    """a feeds d directly, and also through b and c."""
    builder = spec.GraphBuilder()
    a = builder.add(NEG, builder.input("x", (2, 8)), name="a")
    c = builder.add(NEG, builder.add(RELU, a, name="b"), name="c")
    return builder.build({"y": builder.add(ADD, a, c, name="d")})


def test_only_the_part_that_failed_to_compile_moves_and_its_next_backend_optimises_it():
    def optimize(subgraph):
        first, second, third = ([node] for node in subgraph.nodes)
        views = OptimizationViews().add_precompiled(subgraph.part(first), None)
        return views.add_failed(subgraph.part(second), "no room").add_untouched(
            subgraph.part(third)
        )

    graph, seen = chain(NEG, RELU, NEG), []
    with load(graph, mock_backend("Picky", optimize=optimize), engine(seen=seen)) as network:
        assert placement(network) == {"l0": "Picky", "l1": "Engine", "l2": "Picky"}
        assert "no room" in network.plan.layers[1].declined["Picky"]
        assert [names(subgraph.nodes) for subgraph in seen] == [["l1"]]
        assert_computes(network, graph)


def test_a_pinned_layer_that_fails_to_compile_is_an_error_not_a_loop():
    failing = mock_backend(
        "F", optimize=lambda part: OptimizationViews().add_failed(part, "no room")
    )
    with pytest.raises(nnplug.PlanningError, match="no room"):
        load(chain(RELU), failing, pins={"l0": "F"})


def test_a_partitions_outputs_are_just_what_is_needed_outside_an_intermediate_included():
    builder, seen = spec.GraphBuilder(), []
    x = builder.input("x", (2, 8))
    both = builder.add(ADD, x, x, name="both")
    last = builder.add(RELU, builder.add(NEG, both, name="inner"), name="last")
    builder.add(NEG, last, name="unused")
    graph = builder.build({"last": last, "both": both, "again": both})
    with load(graph, engine(seen=seen)) as network:
        assert [names(subgraph.outputs) for subgraph in seen] == [["both", "last"]]
        assert_computes(network, graph)


def test_a_partitions_inputs_come_in_order_of_first_use_every_time():
    builder, seen = spec.GraphBuilder(), []
    *rest, total = [builder.input(name, (4,)) for name in "abcdefgh"]
    for tensor in reversed(rest):
        total = builder.add(SUB, total, tensor)
    graph = builder.build({"y": total})
    for _ in range(3):
        with load(graph, engine(seen=seen)) as network:
            assert_computes(network, graph)
    assert {"".join(names(subgraph.inputs)) for subgraph in seen} == {"hgfedcba"}


def test_a_constant_serves_several_partitions_and_backends():
    builder = spec.GraphBuilder()
    x, shared = builder.input("x", (1, 4)), builder.constant(np.float32([[1, -2, 3, -4]]))
    for index in range(3):
        x = builder.add(RELU, builder.add(spec.Concat(0), x, shared, name=f"join{index}"))
    graph, seen = builder.build({"y": x}), []
    with load(graph, engine(seen=seen, layers=[spec.Concat]), pins={"join1": "CpuRef"}) as network:
        assert [len(subgraph.inputs) for subgraph in seen] == [1, 1]
        assert_computes(network, graph)


def test_a_partition_is_cut_where_a_path_leaves_and_comes_back():
    graph, seen = diamond(), []
    with load(graph, engine(seen=seen), pins={"b": "CpuRef"}) as network:
        assert [names(subgraph.nodes) for subgraph in seen] == [["a"], ["c", "d"]]
        assert_computes(network, graph)


def test_interleaved_groups_that_feed_each_other_are_not_both_merged():
    builder, seen = spec.GraphBuilder(), []
    x = builder.input("x", (4,))
    a1, b1 = builder.add(NEG, x, name="a1"), builder.add(RELU, x, name="b1")
    a2, b2 = builder.add(ADD, a1, b1, name="a2"), builder.add(SUB, b1, a1, name="b2")
    graph, pins = builder.build({"a": a2, "b": b2}), {"b1": "B", "b2": "B"}
    with load(graph, engine("A", seen), engine("B", seen), pins=pins) as network:
        assert len(seen) == 3
        assert_computes(network, graph)


def replaced_by(layer, shape=(2, 8)):
    return lambda part: OptimizationViews().add_substitution(part, chain(layer, shape=shape))


def around_b(part):
    a, b, c, d = part.nodes
    views = OptimizationViews().add_precompiled(part.part([a, c, d]), None)
    return views.add_untouched(part.part([b]))


def forged(part):
    return OptimizationViews().add_precompiled(spec.SubgraphView(part.nodes, part.inputs, ()), None)


@pytest.mark.parametrize(
    ("optimize", "problem"),
    [
        (lambda part: None, "not an instance of OptimizationViews"),
        (lambda part: OptimizationViews(), r"a \(ElementwiseUnary\) in 0 parts"),
        (lambda part: OptimizationViews().add_untouched(part).add_failed(part, ""), "in 2 parts"),
        (
            lambda part: OptimizationViews(
                untouched=[part, spec.SubgraphView(chain(RELU).nodes, (), ())]
            ),
            "not in the partition",
        ),
        (replaced_by(RELU, (16,)), r"input 0 .* FLOAT32\[2, 8\], but .* FLOAT32\[16\]"),
        (replaced_by(spec.Cast(spec.DataType.SIGNED32)), "output 0 .* SIGNED32"),
        (forged, "wrong outputs"),
        (around_b, "making a cycle"),
    ],
)
def test_a_wrong_answer_names_its_backend(optimize, problem):
    with pytest.raises(
        nnplug.BackendError, match=f"Bad failed in optimize_subgraph_view.*{problem}"
    ):
        load(diamond(), mock_backend("Bad", optimize=optimize))


def test_a_replacement_may_be_other_layers_or_nothing_at_all():
    def cancel(part):
        builder = spec.GraphBuilder()
        identity = builder.build({"y": builder.input("x", (2, 8))})
        return OptimizationViews().add_substitution(part, identity)

    graph = chain(NEG, NEG)
    with load(graph, mock_backend("A", layers=[spec.ElementwiseUnary], optimize=cancel)) as network:
        assert [layer.type for layer in network.plan.layers] == ["Reshape"]
        assert_computes(network, graph)
    graph = chain(RELU, RELU, NEG, RELU, RELU)
    with load(
        graph, mock_backend("A", layers=[spec.Activation], optimize=replaced_by(RELU))
    ) as network:
        assert [layer.backend for layer in network.plan.layers] == ["A", "CpuRef", "A"]
        assert_computes(network, graph)


def test_a_declared_chain_is_one_workload_even_if_its_layers_are_not_taken_alone():
    builder, log = spec.GraphBuilder(), []
    x = builder.input("x", (2, 8))
    added = builder.add(ADD, builder.add(spec.Softmax(), x), builder.add(NEG, x, name="neg"))
    graph = builder.build({"y": builder.add(RELU, added)})
    with load(graph, mock_backend("F", layers=[], fusions=[NEG_ADD_RELU], log=log)) as network:
        assert_computes(network, graph, seeds=[0])
        assert [name for name, _, _ in log] == ["neg"]
        layers = network.plan.to_dict()["layers"]
        assert [layer["part_of"] for layer in layers[1:]] == [
            {"name": "neg", "fusion": "neg_add_relu"}
        ] * 3


def test_a_fusion_whose_inner_tensor_is_needed_elsewhere_is_refused_with_the_reason():
    fusing = mock_backend("F", fusions=[NEG_ADD_RELU])
    with load(graph := diamond(), fusing) as network:
        notes = {layer.name: layer.note for layer in network.plan.layers if layer.note}
        assert list(notes) == ["a"]
        assert "also read by" in notes["a"]
        assert [node.name for node in network.plan.graph.nodes] == ["a", "b", "c"]
        assert_computes(network, graph)
    graph = chain(NEG, RELU)
    graph = spec.Graph(graph.nodes, graph.inputs, {n.name: n.output for n in graph.nodes})
    with load(graph, fusing) as network:
        assert "also an output" in network.plan.layers[0].note
        assert_computes(network, graph)


def test_a_fusion_takes_no_layer_from_a_better_backend_or_a_pin():
    fusing = mock_backend("F", fusions=[NEG_ADD_RELU])
    with load(chain(NEG, RELU), mock_backend("R", layers=[spec.Activation]), fusing) as network:
        assert placement(network) == {"l0": "F", "l1": "R"}
    with load(chain(NEG, RELU), fusing, pins={"l1": "CpuRef"}) as network:
        assert placement(network) == {"l0": "F", "l1": "CpuRef"}


def test_one_backends_fusions_never_reach_the_next():
    failing = mock_backend(
        "F",
        fusions=[NEG_ADD_RELU],
        optimize=lambda part: OptimizationViews().add_failed(part, "no"),
    )
    seen = []
    with load(chain(NEG, RELU), failing, engine(seen=seen)):
        assert [node.layer for node in seen[0].nodes] == [NEG, RELU]


def test_a_layer_that_is_given_back_joins_its_next_backends_partition():
    failing = mock_backend(
        "F", layers=[spec.Activation], optimize=lambda p: OptimizationViews().add_failed(p, "no")
    )
    seen, capabilities = [], spec.BackendCapabilities(min_partition_layers=2)
    with load(
        chain(NEG, NEG, RELU, NEG, NEG), failing, engine(seen=seen, capabilities=capabilities)
    ):
        assert [len(subgraph.nodes) for subgraph in seen] == [5]


def test_the_host_turns_a_layer_that_only_a_fusion_takes():
    builder = spec.GraphBuilder()
    pool = spec.Pooling2d(spec.PoolingAlgorithm.MAX, kernel=2, data_layout=spec.DataLayout.NCHW)
    y = builder.add(
        RELU, builder.add(pool, builder.input("x", (1, 3, 4, 4)), name="pool"), name="relu"
    )
    fusion = spec.Fusion("f", spec.Supports(spec.Pooling2d), spec.Supports(spec.Activation))
    with load(
        builder.build({"y": y}), mock_backend("F", layers=[], fusions=[fusion]), lazy=True
    ) as network:
        assert (placement(network)["pool"], placement(network)["relu"]) == ("F", "F")


@given(graphs(), st.data())
@settings(max_examples=60, deadline=None)
def test_what_is_left_without_any_layers_can_be_compiled_part_by_part(graph, data):
    refused = data.draw(st.sets(st.sampled_from(names(graph.nodes))))

    def optimize(subgraph):
        views, bad = OptimizationViews(), [n for n in subgraph.nodes if n.name in refused]
        for part in subgraph.without(bad):
            views.add_precompiled(part, None)
        return views.add_failed(subgraph.part(bad), "no")

    with quick_runtime(mock_backend("Picky", optimize=optimize)) as runtime:
        network = runtime.load(graph, ["Picky"], optimizations=AS_WRITTEN)
        assert all((id == "CpuRef") == (name in refused) for name, id in placement(network).items())
        assert_computes(network, graph)


@pytest.mark.parametrize(
    ("left_out", "parts"),
    [("", ["abcd"]), ("a", ["bcd"]), ("ab", ["cd"]), ("b", ["a", "cd"]), ("d", ["abc"])],
)
def test_a_subgraph_is_cut_only_where_a_path_would_come_back(left_out, parts):
    whole = spec.SubgraphView.of(graph := diamond(), graph.nodes)
    found = whole.without(node for node in graph.nodes if node.name in left_out)
    assert ["".join(names(part.nodes)) for part in found] == parts


def test_no_backend_is_offered_layers_that_nobody_reads():
    builder, seen = spec.GraphBuilder(), []
    x = builder.input("x", (2, 8))
    builder.add(RELU, builder.add(NEG, x, name="dead"), name="unread")
    graph = builder.build({"y": builder.add(NEG, x, name="alive")})
    with load(graph, engine(seen=seen, fusions=[NEG_ADD_RELU])) as network:
        assert [names(subgraph.nodes) for subgraph in seen] == [["alive"]]
        assert_computes(network, graph)


def test_a_fused_layer_inside_a_substitution_finds_its_handles_by_its_subgraphs_tensors(
    monkeypatch,
):
    def optimize(subgraph):
        same = spec.Graph(subgraph.nodes, subgraph.inputs, {t.name: t for t in subgraph.outputs})
        return OptimizationViews().add_substitution(subgraph, same)

    class Workloads(WorkloadFactory):
        def create_workload(self, layer, info):
            if isinstance(layer, spec.Fused):
                inner = layer.subgraph.inputs + layer.subgraph.outputs
                found.append(tuple(map(info.handle, inner)) == info.inputs + info.outputs)
            return super().create_workload(layer, info)

    monkeypatch.setattr("support.mocks.WorkloadFactory", Workloads)
    graph, found = chain(RELU, NEG, RELU, spec.Softmax()), []
    with load(graph, mock_backend("A", optimize=optimize, fusions=[NEG_ADD_RELU])) as network:
        assert_computes(network, graph)
    assert found == [True]
