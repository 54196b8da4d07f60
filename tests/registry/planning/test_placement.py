import numpy as np
import pytest
from attrs import evolve

import nnplug
import nnplug_spec as spec
from support.graphs import (
    ADD,
    AS_WRITTEN,
    NEG,
    RELU,
    assert_computes,
    chain,
    placement,
    reference_backend,
)
from support.mocks import mock_backend

GRAPH = chain(NEG, RELU, spec.Softmax())
RELU_ONLY = mock_backend("R", layers=[spec.Activation])
EVERYTHING = mock_backend("E")


def load(graph, backends, *plugins, **arguments):
    return nnplug.load(graph, backends, plugins=plugins or [RELU_ONLY, EVERYTHING], **arguments)


def reference_backed(id, *rules):
    """A backend that claims these rules and computes with CpuRef."""
    backend, reference = spec.ArrayBackend(id), reference_backend()
    for layer, rule in rules:
        backend.implements(layer, **rule)(
            lambda layer, *inputs, info: reference.run(info.node, inputs)
        )
    return backend


def test_each_layer_goes_to_the_first_backend_that_takes_it_with_the_others_reasons():
    with load(GRAPH, ["R"]) as network:
        assert placement(network) == {"l0": "CpuRef", "l1": "R", "l2": "CpuRef"}
        assert [dict(layer.declined) for layer in network.plan.layers] == [
            {"R": "no rule for ElementwiseUnary"},
            {},
            {"R": "no rule for Softmax"},
        ]


def test_a_pin_by_name_beats_one_by_type_which_beats_the_preference():
    with load(GRAPH, ["R"], pins={"activation": "E", "Softmax": "CpuRef", "l2": "e"}) as network:
        assert placement(network) == {"l0": "CpuRef", "l1": "E", "l2": "E"}
        assert network.plan.layers[1].declined == {"R": "pinned to E"}
        assert network.backend("e").id == "E"
        with pytest.raises(nnplug.Error, match="only R, E, CpuRef"):
            network.backend("OpenCL")


@pytest.mark.parametrize("key", ["block/y/gone", "block/y/gone#1", "block/y#1"])
def test_a_pin_on_a_part_that_no_longer_exists_goes_to_its_operator(key):
    origins = {"l0": "block", "l1": "block/y", "l2": "block/y"}
    nodes = [evolve(node, origin=origins[node.name]) for node in GRAPH.nodes]
    graph = spec.Graph(nodes, GRAPH.inputs, GRAPH.outputs)
    with load(graph, ["R"], pins={key: "E"}) as network:
        assert placement(network) == {"l0": "CpuRef", "l1": "E", "l2": "E"}
    with load(graph, ["R"], pins={"l1": "R", key: "E"}) as network:
        assert placement(network) == {"l0": "CpuRef", "l1": "R", "l2": "E"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pins": {"l00/gone": "R"}}, "neither a layer's name nor a layer type"),
        ({"pins": {"l0": "R"}}, r"l0 \(ElementwiseUnary\)\s+R: no rule.*\sDrop the pin"),
        ({"pins": {"Softmx": "R"}}, 'Did you mean "Softmax"'),
        ({"pins": {"Conv": "R"}}, 'Did you mean "Convolution2d"'),
        ({"strict": True}, r"(?s)no backend takes 2 .*l0.*l2.*strict"),
    ],
)
def test_what_cannot_be_placed_is_one_error_with_every_reason(arguments, message):
    with pytest.raises(nnplug.PlanningError, match=message):
        load(GRAPH, ["R"], **arguments)


def test_a_plugin_can_claim_an_operator_that_the_host_does_not_know():
    graph = chain(spec.StandIn(domain="acme", name="Twice", outputs=[spec.TensorInfo((2, 8))]))
    with pytest.raises(nnplug.PlanningError, match=r"l0 \(Twice\)"):
        load(graph, ["R"])
    backend = spec.ArrayBackend("Acme")
    backend.implements(spec.StandIn, domain="acme", name="Twice")(lambda layer, x: 2 * x)
    with load(graph, ["Acme"], backend) as network:
        assert network.run({"x": np.ones((2, 8), np.float32)})["y"].sum() == 32


def test_float16_is_widened_for_a_backend_only_after_any_that_has_it_natively():
    builder = spec.GraphBuilder()
    x = builder.input("x", (4,), spec.DataType.FLOAT16)
    graph = builder.build({"y": builder.add(RELU, builder.add(NEG, x, name="a"), name="b")})
    half = reference_backed("Half", (spec.Activation, {"dtypes": spec.DataType.FLOAT16}))
    with load(graph, ["E", "Half"], EVERYTHING, half) as network:
        layers = [(layer.type, layer.backend) for layer in network.plan.layers]
        assert layers == [
            ("Cast", "CpuRef"),
            ("ElementwiseUnary", "E"),
            ("Cast", "CpuRef"),
            ("Activation", "Half"),
        ]
        assert network.plan.converted_bytes == 16 + 8
        assert network.run({"x": np.float16([1, -2, 3, -4])})["y"].tolist() == [0, 2, 0, 4]


def test_a_compound_layer_is_lowered_only_for_a_backend_that_takes_all_its_parts():
    graph = chain(spec.Softmax())
    parts = [(spec.ElementwiseUnary, {}), (spec.ElementwiseBinary, {}), (spec.Reduce, {})]
    plugins = reference_backed("Parts", *parts), reference_backed("Some", *parts[:2]), EVERYTHING
    with load(graph, ["Parts"], *plugins) as network:
        assert set(placement(network).values()) == {"Parts"}
        assert {layer.node.origin for layer in network.plan.layers} == {"l0"}
        assert_computes(network, graph)
    for backends, whole in [(["Some"], "CpuRef"), (["Parts", "E"], "E")]:
        with load(graph, backends, *plugins) as network:
            assert placement(network) == {"l0": whole}


def test_a_lowered_part_does_not_take_the_name_of_another_layer():
    simple = {"operation": {spec.BinaryOperation.SUB, spec.BinaryOperation.MUL}}
    plugin = reference_backed(
        "Parts", (spec.ElementwiseUnary, {}), (spec.ElementwiseBinary, simple)
    )
    square = spec.ElementwiseBinary(spec.BinaryOperation.SQUARED_DIFFERENCE)

    def graph_with(name):
        builder = spec.GraphBuilder()
        x = builder.input("x", (3, 4))
        return builder.build({"y": builder.add(square, x, builder.add(NEG, x, name=name))})

    with load(graph_with("negated"), ["Parts"], plugin) as network:
        part = network.plan.layers[1].name
    with load(graph_with(part), ["Parts"], plugin) as network:
        assert len(placement(network)) == 3
        assert (network.run({"x": np.ones((3, 4), np.float32)})["y"] == 4).all()


def test_an_nchw_model_on_an_nhwc_backend_pays_only_at_its_ends():
    builder, rng = spec.GraphBuilder(), np.random.default_rng(0)
    x = builder.input("x", (1, 3, 5, 6))
    for stride in (1, 1, 2):
        layer = spec.Convolution2d(kernel=1, stride=stride, data_layout=spec.DataLayout.NCHW)
        weights, bias = rng.random((3, 1, 1, 3), np.float32), np.ones(3, np.float32)
        y = builder.add(layer, x, weights, bias, name=f"conv{stride}")
        x = builder.add(ADD, x, y) if stride == 1 else y
    graph, inputs = builder.build({"y": x}), {"x": rng.random((1, 3, 5, 6), np.float32)}
    backend = reference_backed("Nhwc", (spec.Convolution2d, {"stride": 1}))
    with load(graph, ["Nhwc"], backend) as network, load(graph, ["CpuRef"]) as reference:
        assert sum(layer.is_conversion for layer in network.plan.layers) == 2
        assert network.plan.layers[-1].declined == {"Nhwc": "stride is (2, 2), not 1"}
        np.testing.assert_allclose(network.run(inputs)["y"], reference.run(inputs)["y"], rtol=1e-5)


def test_an_island_goes_to_the_next_backend_unless_it_is_pinned_or_has_nowhere_to_go():
    graph = chain(RELU, NEG, RELU, RELU)
    capabilities = spec.BackendCapabilities(min_partition_layers=2)
    plugins = [mock_backend("Npu", layers=[spec.Activation], capabilities=capabilities)]
    plugins.append(mock_backend("N", layers=[spec.ElementwiseUnary]))
    with load(graph, ["Npu"], *plugins, optimizations=AS_WRITTEN) as network:
        assert list(placement(network).values()) == ["CpuRef", "CpuRef", "Npu", "Npu"]
        assert "partition is too small: 1 of" in network.plan.layers[0].declined["Npu"]
    for arguments in ({"pins": {"l0": "Npu"}}, {"strict": True}):
        with load(graph, ["Npu", "N"], *plugins, optimizations=AS_WRITTEN, **arguments) as network:
            assert placement(network)["l0"] == "Npu"


def test_a_shape_that_depends_on_data_stays_off_backends_that_do_not_declare_it():
    builder = spec.GraphBuilder()
    found = spec.TensorInfo((1, spec.DYNAMIC), spec.DataType.SIGNED64)
    nonzero = spec.StandIn(domain="ai.onnx", name="NonZero", version=13, outputs=[found])
    indices = builder.add(nonzero, builder.input("x", (4,)))
    y = builder.add(NEG, builder.add(spec.Cast(spec.DataType.FLOAT32), indices), name="neg")
    with load(builder.build({"y": y}), ["E"]) as network:
        plan = network.plan
        assert "depend on data" in plan.layers[-1].declined["E"]
        for x, expected in [([0, 1, 0, 1], [[-1, -3]]), ([0, 0, 0, 0], [[]])]:
            assert network.run({"x": np.float32(x)})["y"].tolist() == expected
        assert network.plan is plan
