"""A plugin sees one form of each operator, whatever the model's format and opset."""

import numpy as np
import pytest
from onnx import TensorProto, defs, helper

import nnplug
from nnplug.graphs.stand_ins import ATTRIBUTES, standard
from nnplug_spec import ArrayBackend, StandIn, TensorInfo
from support import litert
from support.ort import assert_matches, load, make_model, one_node

X = litert.noise(1, 2, 5, 6)
BOXES, IMAGES = np.float32([[0.5, 1, 4, 3]]), np.int64([0])


def seen(source):
    """The stand-in that a plugin is offered for a model."""
    plugin, nodes = ArrayBackend("Spy"), []
    plugin.implements(StandIn, when=lambda node: bool(nodes.append(node)))(
        lambda layer, *arrays: None
    )
    load(source, "Spy", plugins=[plugin]).close()
    layer, inputs = nodes[0].layer, nodes[0].inputs
    return layer.domain, layer.name, layer.version, dict(layer.attributes), len(inputs)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes_and_defaults_are_those_of_the_stated_opset(name):
    info = TensorInfo([2, 2])
    schema = defs.get_schema(name, standard(name, [info], [info], {}).version)
    expected = {}
    for key, attribute in schema.attributes.items():
        default = attribute.default_value
        value = helper.get_attribute_value(default) if default.type else None
        expected[key] = value.decode() if isinstance(value, bytes) else value
    if name == "Shape":
        del expected["end"]  # The readers always take the whole shape.
    assert ATTRIBUTES[name] == expected


def test_top_k_has_one_form_from_every_opset_and_from_tflite():
    outputs = [litert.Tensor(), litert.Tensor(np.int32)]
    sources = [
        one_node("TopK", [X], outputs=2, opset=9, k=2)[0],
        one_node("TopK", [X], [[2]], outputs=2, opset=10)[0],
        one_node("TopK", [X], [[2]], outputs=2, opset=24, axis=3)[0],
        litert.Graph(litert.Op("TOPK_V2", [litert.feed(X), 2], outputs)).file(),
    ]
    for source in sources:
        assert seen(source) == ("ai.onnx", "TopK", 21, {"axis": 3, "largest": 1, "sorted": 1}, 2)


@pytest.mark.parametrize(
    ("node", "attribute", "value"),
    [
        (("GridSample", [X, litert.noise(1, 3, 3, 2)], 16), "mode", "linear"),
        (
            ("RoiAlign", [X, BOXES, IMAGES], 10),
            "coordinate_transformation_mode",
            "output_half_pixel",
        ),
        (("RoiAlign", [X, BOXES, IMAGES], 16), "coordinate_transformation_mode", "half_pixel"),
        (
            ("Scatter", [X, np.zeros((1, 1, 1, 1), np.int64), X[:, :1, :1, :1]], 9),
            "reduction",
            "none",
        ),
    ],
)
def test_an_old_opset_keeps_its_meaning_in_the_newer_spelling(node, attribute, value):
    name, inputs, opset = node
    model, feed = one_node(name, inputs, opset=opset)
    assert_matches(model, feed)
    assert seen(model)[3][attribute] == value


def test_only_gaps_before_the_last_input_count_as_omitted():
    model = make_model("(float[2] x) => (float[2] y) { y = acme.Op(x) }")
    model.graph.node[0].input[:] = ["", "x", ""]
    x = litert.feed(np.float32([1, 2]), name="x")
    custom = litert.Op("Op", [None, x, None], litert.Tensor(shape=[2], name="y"), b"")
    plugin = ArrayBackend("Acme")
    plugin.implements(StandIn)(lambda layer, x: x * (layer.omitted == (0,)))
    for source in (model, litert.Graph(custom).file()):
        with load(source, "Acme", plugins=[plugin]) as network:
            assert network.run({"x": x.fed})["y"].tolist() == [1, 2]


def test_a_node_that_a_stand_in_cannot_describe_is_refused():
    model = make_model("(float[2] x) => (float[2] y) { y = acme.Op(x) }")
    node = model.graph.node[0]
    node.attribute.append(
        helper.make_attribute("kind", helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    )
    with pytest.raises(nnplug.ModelError, match='an attribute such as its "kind"'):
        load(model)
    node.output[:] = ["", "y"]
    with pytest.raises(nnplug.ModelError, match="leaves out an output before its last"):
        load(model)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal <shape = [10000], mean = 3.0, scale = 2.0> ()", 3, 2),
        ("RandomNormalLike(like)", 0, 1),
        ("RandomUniform <shape = [10000], low = 2.0, high = 8.0> ()", 5, 3**0.5),
        ("RandomUniformLike(like)", 0.5, 12**-0.5),
    ],
)
def test_random_numbers_are_drawn_anew_in_each_run(node, mean, deviation):
    text = f"(float[1] x) => (float[10000] y) {{ noise = {node} \n y = Add(noise, x) }}"
    with load(make_model(text, like=np.zeros(10000, np.float32))) as network:
        first, second = (network.run({"x": np.float32([0])})["y"] for _ in range(2))
    assert not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=deviation / 10)


@pytest.mark.parametrize("kind", ["RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"])
def test_tflites_random_numbers_have_the_peers_distribution(kind):
    table = litert.options("Random", seed=1, seed2=2)
    data = litert.Graph(litert.Op(kind, [[100, 100]], litert.Tensor(), table)).file()
    with load(data) as network:
        (ours,), (theirs,) = network.run({}).values(), litert.LiteRt(data).run({}).values()
    assert ours.shape == theirs.shape
    assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=0.1)
