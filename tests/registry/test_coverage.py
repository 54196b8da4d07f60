"""Coverage counts what a backend takes, and its suggestions gain what they promise."""

import numpy as np
import pytest

import nnplug
import nnplug_spec
from nnplug.coverage import measure
from nnplug.graphs.work import count_operations
from nnplug_spec import (
    Activation,
    ActivationFunction,
    ArrayBackend,
    BackendCapabilities,
    BatchMatMul,
    Convolution2d,
    DataLayout,
    DepthwiseConvolution2d,
    FullyConnected,
    GraphBuilder,
    Lstm,
    Pooling2d,
    PoolingAlgorithm,
    Reshape,
    Softmax,
    TransposeConvolution2d,
)
from support.cli import nnplug as cli
from support.litert import noise
from support.models import model_path
from support.pages import DOCS, code_blocks

RELU = "Supports(Activation, function=ActivationFunction.RELU)"
POINTWISE = ["Pointwise", "--plugin-folder", DOCS / "examples"]


def report(rules, *models, least=1, **arguments):
    """Paste the rules, as an author would, into a backend that is never run."""
    backend = ArrayBackend("Acme", capabilities=BackendCapabilities(min_partition_layers=least))
    for rule in rules:
        decorate = eval(rule, vars(nnplug_spec) | {"Supports": backend.implements})
        decorate(lambda *_: None)
    with nnplug.Runtime(plugins=[backend]) as runtime:
        networks = [runtime.load(model, ["Acme"], lazy=True, **arguments) for model in models]
        return measure("acme", {str(i): network for i, network in enumerate(networks)})


def classifier(layout=DataLayout.NHWC):
    """4 x 4 x 2 outputs of 27 products each, 32 ReLUs, and 5 outputs of 32 products."""
    builder = GraphBuilder()
    x = builder.input("x", layout.join(1, 6, 6, 3))
    x = builder.add(Convolution2d(kernel=3, data_layout=layout), x, noise(2, 3, 3, 3), noise(2))
    x = builder.add(Reshape((1, 32)), builder.add(Activation(ActivationFunction.RELU), x))
    return builder.build({"y": builder.add(FullyConnected(), x, noise(5, 32), noise(5))})


@pytest.mark.parametrize(
    ("layer", "shapes", "expected"),
    [
        (Convolution2d(kernel=3, groups=2), [(1, 4, 4, 6), (8, 3, 3, 3), (8,)], 4 * 8 * 27),
        (DepthwiseConvolution2d(kernel=3, multiplier=2), [(1, 4, 4, 3), (1, 3, 3, 6), (6,)], 216),
        (TransposeConvolution2d(kernel=2, stride=2), [(1, 3, 3, 4), (5, 2, 2, 4), (5,)], 36 * 20),
        (FullyConnected(), [(2, 7), (3, 7), (3,)], 42),
        (BatchMatMul(), [(5, 2, 3), (3, 4)], 120),
        (Lstm(), [(2, 5, 3), (16, 3), (16, 4), (16,), (2, 4), (2, 4)], 10 * 16 * 7),
        (Pooling2d(PoolingAlgorithm.MAX, kernel=2), [(1, 3, 3, 2)], 32),
        (Softmax(), [(2, 5)], 10),
        (Reshape((10,)), [(2, 5)], 0),
    ],
)
def test_operations_are_products_or_else_elements(layer, shapes, expected):
    builder = GraphBuilder()
    output, *_ = builder.add_many(layer, *(np.zeros(shape, np.float32) for shape in shapes))
    assert count_operations(builder.build({"y": output}).nodes[0]) == expected


def test_shares_are_of_layers_and_of_arithmetic():
    coverage = report([RELU], classifier())
    assert (coverage.layer_share, coverage.arithmetic_share) == (1 / 4, 32 / (864 + 32 + 160))
    assert [gap.type for gap in coverage.gaps] == ["Convolution2d", "FullyConnected", "Reshape"]
    assert coverage.gaps[0].reasons == ("no rule for Convolution2d",)
    assert coverage.best_rule.startswith("Supports(Convolution2d, kernel=(3, 3), stride=(1, 1)")


def test_the_host_s_own_transposes_do_not_count():
    (model,) = report(["Supports(Convolution2d)"], classifier(DataLayout.NCHW)).models
    assert (model.layers, model.layers_taken, model.operations_taken) == (4, 1, 864)


def test_a_large_model_counts_no_more_than_a_small_one():
    builder = GraphBuilder()
    relu = builder.add(Activation(ActivationFunction.RELU), builder.input("x", (2,)))
    coverage = report([RELU], classifier(), builder.build({"y": relu}))
    assert coverage.layer_share == (1 / 4 + 1) / 2


@pytest.mark.parametrize("obstacle", [{"least": 2}, {"pins": {"Convolution2d": "CpuRef"}}])
def test_no_rule_is_suggested_for_a_layer_that_a_rule_already_takes(obstacle):
    coverage = report(["Supports(Convolution2d)"], classifier(DataLayout.NCHW), **obstacle)
    assert (coverage.gaps[0].type, coverage.gaps[0].rule) == ("Convolution2d", None)
    assert coverage.best_rule.startswith("Supports(FullyConnected")


@pytest.mark.parametrize(
    "names", [["vww_f32.tflite", "kws_int8.tflite"], ["mnist.onnx", "dtln_f32.tflite"]]
)
def test_pasted_rules_gain_what_they_promise_and_together_take_everything(names):
    models = [model_path(name) for name in names]
    before = report([RELU], *models)
    after = report([RELU, before.best_rule], *models)
    promised = before.arithmetic_share + before.gaps[0].arithmetic_share
    assert after.arithmetic_share == pytest.approx(promised)
    assert report([RELU, *(gap.rule for gap in before.gaps)], *models).layer_share == 1


def test_the_command_counts_the_example_s_share_of_mobilenet():
    """MobileNetV1 has 13 pointwise convolutions and 27 ReLUs, and this one a dense layer."""
    document = cli("coverage", *POINTWISE, model_path("vww_f32.tflite"), "--json").json
    assert document["models"][0]["layers_taken"] == 13 + 27 + 1
    assert document["best_rule"].startswith("Supports(DepthwiseConvolution2d, kernel=(3, 3)")


def test_a_shape_goes_to_the_models_that_have_the_input():
    models = [model_path("yunet_dynamic.onnx"), model_path("vww_f32.tflite")]

    def operations(shape):
        document = cli("coverage", *POINTWISE, *models, "--shape", shape, "--json").json
        return [model["operations"] for model in document["models"]]

    yunet, vww = operations("input=1,3,64,64")
    assert operations("input=1,3,64,128") == [2 * yunet, vww]
    assert cli("coverage", *POINTWISE, *models, "--shape", "nonesuch=1").status == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["Nonesuch", "x.onnx"], 'no backend "Nonesuch"'), (["CpuRef", "x.onnx"], "x.onnx")],
)
def test_bad_input_is_named(arguments, complaint):
    result = cli("coverage", *arguments)
    assert result.status == 2 and complaint in result.stderr


def test_the_manual_shows_what_the_command_prints(monkeypatch):
    monkeypatch.chdir(model_path(""))
    printed = cli("coverage", *POINTWISE, "vww_f32.tflite", "resnet8_f32.tflite").stdout
    assert printed.startswith(code_blocks("coverage.md", "text")[0])


def test_a_network_that_never_had_the_backend_is_refused():
    with nnplug.load(classifier(), ["CpuRef"], lazy=True) as network:
        with pytest.raises(nnplug.Error, match='"net" was not loaded with Acme'):
            measure("Acme", {"net": network})
        with pytest.raises(nnplug.Error, match="by name"):
            measure("CpuRef", [network])
