"""`diff` names the layer that is wrong, and no other."""

import json

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.blame import diff
from nnplug.conformance import replay
from nnplug.conformance.reproducer import Reproducer
from nnplug.graphs.stand_ins import standard
from support.faulty import FAULTS, ID
from support.faulty.parts import declare
from support.models import model_path

RNG = np.random.default_rng(0)


def mimic(tamper=lambda node, y: y, *, compiles=False):
    """A backend that computes as the reference does, and then tampers with each result."""
    reference = (runtime := nnplug.Runtime())._registry.reference()

    class Workload(spec.IWorkload):
        def __init__(self, info):
            self.info, self.runtime = info, runtime

        def execute(self):
            node = self.info.node
            part = (
                node.layer.subgraph
                if compiles
                else spec.SubgraphView([node], node.inputs, node.outputs)
            )
            values = {t: h.map() for t, h in zip(part.inputs, self.info.inputs, strict=True)}
            for inner in part.nodes:
                results = reference.run(inner, [values.get(t, t.value) for t in inner.inputs])
                values.update(zip(inner.outputs, (tamper(inner, y) for y in results), strict=True))
            for tensor, handle in zip(part.outputs, self.info.outputs, strict=True):
                handle.map()[...] = values[tensor]

    class Backend(spec.IBackendInternal, spec.IWorkloadFactory):
        def optimize_subgraph_view(self, subgraph):
            views = spec.OptimizationViews()
            return (
                views.add_precompiled(subgraph, None) if compiles else views.add_untouched(subgraph)
            )

        def create_workload_factory(self, registry):
            return self

        def create_workload(self, layer, info):
            return Workload(info)

    rules = [spec.Supports(layer, dtypes=spec.DataType) for layer in spec.LAYER_TYPES]
    return declare(
        layer_support=rules, tensor_handle_factories=[spec.HOST_FACTORY_ID], create=Backend
    )


def diff_on(plugin, model, **arguments):
    return diff(model, [ID], plugins=[plugin], **arguments)


def layer_of(model, kind, index):
    with nnplug.load(model, ["CpuRef"], lazy=True) as network:
        return [layer.name for layer in network.plan.layers if layer.type == kind][index]


def shifted(name, steps, every=1):
    def tamper(node, y):
        if node.name != name:
            return y
        moved = y.astype(np.int64) + steps * (np.arange(y.size) % every == 0).reshape(y.shape)
        return moved.clip(-128, 127).astype(y.dtype)

    return tamper


def noisy(node, y):
    """One step up or down here and there, as another order of rounding would give."""
    if "Conv" not in node.type:
        return y
    noise = np.random.default_rng(0).choice([-1, 0, 0, 0, 0, 0, 0, 1], y.shape)
    return (y + noise).clip(-128, 127).astype(y.dtype)


def test_a_fault_in_one_layer_of_mobilenet_is_named_and_saved(tmp_path):
    model = model_path("mobilenet_v2_int8.tflite")
    name = layer_of(model, "DepthwiseConvolution2d", 9)
    plugin = mimic(shifted(name, 3, every=1000))
    report = diff_on(plugin, model, reproducers=tmp_path)
    found = report.first_divergence
    assert (found.layer, found.backend, found.parameters["kernel"]) == (name, ID, (3, 3))
    assert found.worst.actual - found.worst.expected == 3
    assert [unit.layers for unit in report.units if unit.verdict == "wrong"] == [(name,)]
    assert replay(found.reproducer, plugins=[plugin], in_process=True).kind == "wrong"
    assert replay(found.reproducer, plugins=[mimic()], in_process=True) is None


@pytest.mark.slow
def test_rounding_that_builds_up_through_mobilenet_is_drift_and_names_no_layer():
    report = diff_on(mimic(noisy), model_path("mobilenet_v2_int8.tflite"))
    assert report.first_divergence is None
    assert (
        max(u.relative_drift for u in report.units)
        > 2 * max(u.relative_error for u in report.units)
        > 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["OpenCL", "OnnxRuntime"])
@pytest.mark.parametrize("name", ["mobilenet_v2_int8.tflite", "mnist_lstm_f32.tflite"])
def test_no_layer_departs_on_a_bundled_backend(backend, name):
    report = diff(model_path(name), [backend])
    assert report.units
    assert report.first_divergence is None


def test_a_layer_that_is_one_step_off_throughout_is_biased():
    model = model_path("resnet8_int8.tflite")
    name = layer_of(model, "Convolution2d", 2)
    found = diff_on(mimic(shifted(name, -1)), model).first_divergence
    assert (found.layer, found.kind) == (name, "biased")


def test_a_wrong_subgraph_is_narrowed_to_its_layer_through_the_drift(tmp_path):
    model = model_path("resnet8_int8.tflite")
    name = layer_of(model, "Convolution2d", 4)
    plugin = mimic(lambda node, y: shifted(name, 9)(node, noisy(node, y)), compiles=True)
    found = diff_on(plugin, model, reproducers=tmp_path).first_divergence
    assert found.layer == name and len(found.within) > 10
    assert [node.name for node in Reproducer.load(found.reproducer).case.nodes] == [name]


def test_a_subgraph_that_only_drifts_is_not_wrong():
    report = diff_on(
        mimic(noisy, compiles=True), model_path("kws_int8.tflite"), pins={"Softmax": "CpuRef"}
    )
    assert report.first_divergence is None
    assert [unit.verdict for unit in report.units] == ["drifts"]


def test_a_wrong_layer_is_found_though_the_subgraph_saturates_to_the_right_answer():
    builder, code = spec.GraphBuilder(), spec.Quantization(0.1)
    tensor = builder.input("x", [40], spec.DataType.QASYMM_S8, code)
    for index in range(5):
        clip = spec.Activation(spec.ActivationFunction.CLIP, -9, 9 if index < 4 else -9)
        tensor = builder.add(clip, tensor, name=f"step{index}")
    as_written = nnplug.Optimizations(simplify=False)
    plugin = mimic(shifted("step1", 5), compiles=True)
    report = diff_on(plugin, builder.build({"y": tensor}), optimizations=as_written)
    assert (report.first_divergence.layer, report.outputs[0].largest_drift) == ("step1", 0)


def chain(*layers):
    builder = spec.GraphBuilder()
    tensor = builder.input("x", [3, 7])
    for index, layer in enumerate(layers):
        is_dense = isinstance(layer, spec.FullyConnected)
        constants = [RNG.standard_normal(s, np.float32) for s in ((7, 7), (7,)) if is_dense]
        tensor = builder.add(layer, tensor, *constants, name=f"step{index}")
    return builder.build({"y": tensor})


CLIP = spec.Activation(spec.ActivationFunction.CLIP, -0.5, 0.5)
LEAKY = spec.Activation(spec.ActivationFunction.LEAKY_RELU, 0.1)
RELU = spec.Activation(spec.ActivationFunction.RELU)


@pytest.mark.parametrize(
    ("flaw", "layers", "culprit", "kind"),
    [
        ("fused_clip_taken_for_relu", [spec.FullyConnected(), CLIP], "step1", "wrong"),
        ("rewrite_drops_a_needed_layer", [CLIP, RELU], "step1", "wrong"),
        ("reads_an_input_it_wrote_over", [CLIP, LEAKY, CLIP], "step1", "wrong"),
        ("writes_past_the_end", [CLIP, LEAKY, CLIP], "step1", "overrun"),
    ],
)
def test_a_fault_in_a_fusion_a_rewrite_or_shared_memory_is_named(flaw, layers, culprit, kind):
    arguments = {
        "optimizations": nnplug.Optimizations(simplify=False),
        "inputs": {"x": np.linspace(-2, 2, 21, dtype=np.float32).reshape(3, 7)},
    }
    found = diff_on(FAULTS[flaw].plugin, chain(*layers), **arguments).first_divergence
    assert (found.layer, found.kind) == (culprit, kind)
    sound = FAULTS[flaw].make(None)
    assert diff_on(sound, chain(*layers), **arguments).first_divergence is None


def test_a_model_with_state_is_compared_from_its_initial_state():
    report = diff_on(mimic(), model_path("mnist_lstm_f32.tflite"))
    assert report.units and report.outputs[0].largest_drift == 0


def test_the_report_is_strict_json_though_it_holds_nan_a_path_and_infinity(tmp_path):
    clip = spec.Activation(spec.ActivationFunction.CLIP, 0.5, np.inf)
    report = diff_on(mimic(lambda node, y: y * np.nan), chain(clip), reproducers=tmp_path)
    document = report.to_dict()
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    found = document["first_divergence"]
    assert found["parameters"] == {"function": "CLIP", "alpha": 0.5, "beta": None}
    assert found["inputs"] == [
        {"name": "x", "shape": [3, 7], "dtype": "float32", "quantization": None}
    ]
    assert found["worst"]["actual"] is None


def test_a_folder_that_cannot_be_written_costs_the_file_and_not_the_verdict():
    report = diff_on(mimic(lambda node, y: y + 1), chain(CLIP), reproducers=f"{__file__}/x")
    assert report.first_divergence.reproducer is None and "cannot make" in report.notes[0]


@pytest.mark.parametrize("tolerance", [np.nan, np.inf, 0, 1])
def test_a_tolerance_that_would_decide_the_verdict_by_itself_is_refused(tolerance):
    with pytest.raises(nnplug.Error, match="between 0 and 1"):
        diff(chain(CLIP), ["CpuRef"], float_tolerance=tolerance)


def test_a_layer_that_draws_random_numbers_is_skipped_and_its_readers_are_compared():
    builder = spec.GraphBuilder()
    x = builder.input("x", [50])
    noise = builder.add(standard("RandomNormalLike", [x.info], [x.info], {}), x)
    report = diff_on(mimic(), builder.build({"y": builder.add(CLIP, noise)}))
    assert report.first_divergence is None
    assert [unit.verdict for unit in report.units] == ["skipped", "agrees"]


def test_with_every_layer_on_the_reference_it_says_that_nothing_was_compared():
    with pytest.raises(nnplug.Error, match=r"nothing was compared\. Every layer runs on CpuRef"):
        diff(chain(CLIP), ["CpuRef"])


def picky(id):
    backend = spec.ArrayBackend(id)
    backend.implements(spec.Reshape)(lambda layer, x: x.reshape(layer.shape))
    return backend


def test_a_backend_that_takes_no_layer_does_not_pass():
    with pytest.raises(nnplug.Error, match=f"{ID} takes no layer: no rule for Activation"):
        diff_on(picky(ID), chain(CLIP))


def test_a_backend_that_takes_no_layer_is_named_where_another_is_compared():
    report = diff(chain(CLIP), ["Picky", ID], plugins=[picky("Picky"), mimic()])
    assert report.units and "Picky takes no layer" in report.notes[0]


def test_a_backend_whose_layers_were_all_skipped_does_not_pass():
    builder = spec.GraphBuilder()
    x = builder.input("x", [50])
    noise = builder.add(standard("RandomNormalLike", [x.info], [x.info], {}), x)
    with pytest.raises(nnplug.Error, match=r"nothing was compared.*draws random numbers"):
        diff_on(mimic(), builder.build({"y": noise}))


@pytest.mark.filterwarnings("ignore::nnplug.BackendUnavailableWarning")
def test_an_unavailable_backend_does_not_pass():
    def create(setup):
        raise spec.BackendUnavailableError("plug it in")

    with pytest.raises(spec.BackendUnavailableError, match=f"{ID} is unavailable: plug it in"):
        diff_on(declare(layer_support=[], create=create), chain(CLIP))
