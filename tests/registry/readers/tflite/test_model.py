"""What a TFLite file looks like from outside: names, shapes, signatures and custom operators."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BuiltinOperator

import nnplug
from nnplug.errors import ModelError
from nnplug.readers import tflite
from nnplug_spec import ArrayBackend, StandIn
from support.litert import Fused, Graph, Op, Tensor, feed, noise, options
from support.models import assert_agrees

X = noise(2, 3)


def load(data, **more):
    return nnplug.load(data, **{"backends": ["CpuRef"]} | more)


def two_signatures():
    first = Graph(Op("TANH", [feed(X, name="x")], Tensor(name="y")))
    second = Graph(Op("SUB", [feed(X), feed(-X)], Tensor()))
    return first.file(encode=first, decode=second)


def test_with_no_signature_the_first_subgraph_has_its_tensors_names():
    with load(two_signatures()) as network:
        assert_agrees(network.run({"x": X}), {"y": np.tanh(X)})


def test_a_signature_gives_its_own_subgraph_and_names():
    inputs = {"in0": X, "in1": X * 3}
    expected = Interpreter(model_content=two_signatures()).get_signature_runner("decode")(**inputs)
    with load(two_signatures(), signature="decode") as network:
        assert_agrees(network.run(inputs), expected)


def test_an_unknown_signature_is_refused_with_the_known_ones():
    with pytest.raises(ModelError, match=r'"encode", "decode"\. Did you mean "decode"'):
        tflite.read(two_signatures(), "decoder")


def test_inputs_that_share_a_name_stay_apart():
    graph = Graph(Op("SUB", [feed(X, name="x"), feed(X, name="x")], Tensor(name="y")))
    with load(graph.file()) as network:
        assert_agrees(network.run({"x": X, "x#1": 3 * X}), {"y": X - 3 * X})


def test_open_lengths_are_symbolic_with_the_files_shape_as_default():
    x = feed(X, fields={"shapeSignature": [-1, 3]})
    (spec,) = tflite.read(Graph(Op("TANH", [x], Tensor())).file()).inputs
    assert (spec.shape, spec.default_shape) == (("?", 3), (2, 3))


def test_an_open_length_of_1_is_no_default_beyond_the_batch():
    x = feed(noise(1, 1), name="x", fields={"shapeSignature": [-1, -1]})
    with load(Graph(Op("RESHAPE", [x, [-1, 2]], Tensor(name="y"))).file()) as network:
        assert_agrees(network.run({"x": X}), {"y": X.reshape(3, 2)})


def test_a_batch_frozen_into_a_reshape_follows_the_input():
    x = feed(noise(1, 2, 3), name="x", fields={"shapeSignature": [-1, 2, 3]})
    y = Tensor(shape=(1, 6), name="y", fields={"shapeSignature": [-1, 6]})
    batch = noise(4, 2, 3)
    with load(Graph(Op("RESHAPE", [x, [1, 6]], y)).file()) as network:
        assert_agrees(network.run({"x": batch}), {"y": batch.reshape(4, 6)})


def test_a_fused_activation_is_a_layer_named_after_its_operator():
    table = options("Add", fusedActivationFunction=Fused.RELU)
    with load(Graph(Op("ADD", [feed(X), feed(X)], Tensor(name="sum"), table)).file()) as network:
        layers = [(layer.name, layer.type) for layer in network.plan.layers]
    assert layers == [("sum", "ElementwiseBinary"), ("sum/relu", "Activation")]


@pytest.mark.parametrize(
    ("kind", "inputs", "table", "expected"),
    [
        (
            "ONE_HOT",
            [feed([0, 1]), 2, 1.0, 0.0],
            options("OneHot", axis=-1),
            {"y/comparison": "Comparison", "y": "Select"},
        ),
        ("GATHER_ND", [feed(X), feed([[0, 1]])], None, {"y/reduce": "Reduce", "y": "Gather"}),
        (
            "REVERSE_SEQUENCE",
            [feed(X), feed([1] * len(X))],
            options("ReverseSequence", seqDim=1),
            {"y/comparison": "Comparison", "y/sub": "ElementwiseBinary", "y": "Gather"},
        ),
    ],
)
def test_the_layers_of_a_composition_keep_the_names_of_release_1_0(kind, inputs, table, expected):
    with load(Graph(Op(kind, inputs, Tensor(name="y"), table)).file()) as network:
        layers = {layer.name: layer.type for layer in network.plan.layers}
    assert expected.items() <= layers.items()


def scale_by_option():
    return Op("AcmeScale", [feed(X, name="x"), None], Tensor(shape=X.shape, name="y"), b"\x05")


def test_a_plugin_can_claim_a_custom_operator():
    plugin = ArrayBackend("Acme")

    @plugin.implements(StandIn, domain="tflite.custom", name="AcmeScale")
    def scale(layer, x):
        return x * layer.attributes["options"][0]

    with load(Graph(scale_by_option()).file(), backends=["Acme"], plugins=[plugin]) as network:
        assert_agrees(network.run({"x": X}), {"y": 5 * X})


def test_a_custom_operator_that_nothing_claims_is_named():
    with pytest.raises(nnplug.Error, match="AcmeScale"):
        load(Graph(scale_by_option()).file())


def test_one_error_lists_every_unsupported_operator_with_a_node():
    called = Graph(Op("MULTINOMIAL", [feed(X)], Tensor(name="draw")))
    graph = Graph(
        Op("SKIP_GRAM", [feed(X)], Tensor(name="grams")),
        Op("SKIP_GRAM", [feed(X)], Tensor()),
        Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=called)),
        scale_by_option(),
    )
    with pytest.raises(ModelError) as caught:
        tflite.read(graph.file())
    for line in ['MULTINOMIAL, at "draw"', 'SKIP_GRAM, at "grams" and 1 more', 'AcmeScale, at "y"']:
        assert line in str(caught.value)


def test_another_signatures_operators_do_not_matter():
    good = Graph(Op("TANH", [feed(X)], Tensor()))
    bad = Graph(Op("MULTINOMIAL", [feed(X)], Tensor()))
    assert [spec.name for spec in tflite.read(bad.file(good=good), "good").inputs] == ["in0"]


def test_every_supported_builtin_is_in_the_schema():
    builtins = [name for name in tflite.supported_operators() if name.isupper()]
    assert len(builtins) > 100
    assert [name for name in builtins if not hasattr(BuiltinOperator, name)] == []
