"""How a rule's cases are chosen, and what a report says of them."""

import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.conformance import check, replay
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.generation import sizes
from nnplug.conformance.generation.builder import TrialBuilder
from nnplug.conformance.generation.catalogue import CATALOGUE
from nnplug.conformance.generation.sampler import LayerSampler
from nnplug.conformance.pairs import covering, pairs_of
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.running.runner import run_case
from support.cli import onnx_file
from support.faulty import FAULTS, ID, unusual
from support.faulty.parts import declare
from support.reproducers import stand_in

RELU = {"function": spec.ActivationFunction.RELU}


def test_a_few_layers_cover_all_the_pairs_of_many():
    values = [[f"{name}: {n}" for n in range(3)] for name in "abcde"]
    pool = [("float", *traits) for traits in itertools.product(*values)]
    assert pairs_of(pool[i] for i in covering(pool, 15)) == pairs_of(pool)


def test_a_report_gives_each_type_its_counts_and_worst_error_and_more_effort_covers_more():
    backend = spec.ArrayBackend(ID)
    types = [spec.DataType.FLOAT32, spec.DataType.FLOAT64]
    backend.implements(spec.Activation, dtypes=types, **RELU)(
        lambda layer, x: x.clip(0) * (1 + 1e-5 * (x.dtype == np.float32))
    )
    quick, normal = (
        check(ID, plugins=[backend], only="rule", effort=e) for e in ("quick", "normal")
    )
    (result,) = normal.subjects
    single, double = result.dtypes
    assert single.passed + double.passed == result.passed
    assert 0.4 < single.worst_tolerance_share < 0.6 and double.worst_tolerance_share == 0
    assert quick.subjects[0].pairs_covered < result.pairs_covered <= result.pairs_drawn


@pytest.mark.slow
@pytest.mark.parametrize("layer", CATALOGUE, ids=lambda layer: layer.__name__)
def test_every_form_of_the_catalogue_gives_a_layer_of_its_size(layer):
    dtype = spec.DataType.QASYMM_S8 if layer is spec.Dequantize else spec.DataType.FLOAT32
    sampler = LayerSampler(spec.Supports(layer, dtypes=dtype), rng := random.Random(0))
    sampler.sizing = sizes.REAL
    with nnplug.Runtime() as runtime:
        builder = TrialBuilder(BackendUnderTest(lambda: runtime, "CpuRef", {}), rng)
        for form in CATALOGUE[layer]:
            node = builder.add(sampler, lambda _: None, pinned=form)
            assert node, form
            assert max(t.info.size for t in node.inputs + node.outputs) >= 1000, form


def test_a_backend_that_is_only_slow_is_spared_large_layers():
    with nnplug.Runtime() as runtime:
        tested = BackendUnderTest(lambda: runtime, "CpuRef", {})
        sampler = LayerSampler(spec.Supports(spec.FullyConnected), rng := random.Random(0))
        sampler.sizing, outcomes = sizes.REAL, []
        for depth in (2, 100_000):
            tested.pace["FullyConnected", False] = 1.0
            builder = TrialBuilder(tested, rng)
            builder.add(sampler, lambda _: None, pinned={"input": (1, depth), "filters": 8})
            outcomes.append(run_case(tested, Case(Probe.DENSE, (builder.finish(),))))
    assert outcomes[0] is None and outcomes[1].is_too_large


def test_winograd_s_error_may_spread_from_a_lone_pixel_over_its_tile():
    builder, rng = spec.GraphBuilder(), np.random.default_rng(0)
    weights, bias = rng.standard_normal((64, 3, 3, 1), "f"), np.zeros(64, "f")
    layer = spec.Convolution2d(kernel=3, padding=((3, 2), (3, 2)))
    graph = builder.build(
        {"y": builder.add(layer, builder.input("x", (9, 1, 1, 1)), weights, bias)}
    )
    trial = Trial(graph, ({"x": rng.standard_normal((9, 1, 1, 1), "f")},))
    with nnplug.Runtime(plugins=[unusual.winograd()]) as runtime:
        assert (
            run_case(BackendUnderTest(lambda: runtime, ID, {}), Case(Probe.DENSE, (trial,))) is None
        )


def test_a_model_s_own_layers_show_what_no_drawn_one_does(tmp_path):
    backend = spec.ArrayBackend(ID)
    backend.implements(spec.Activation, **RELU)(lambda layer, x: x.clip(x.shape == (3, 777)))
    text = "g (float[3, 777] x) => (float[3, 777] y) { e = Sin(x) \n r = Relu(e) \n y = Relu(r) }"
    model = onnx_file(tmp_path / "m.onnx", text)
    report = check(ID, plugins=[backend], only=["rule", "model"], models=model, effort="quick")
    assert [(f.subject, f.count) for f in report.failures] == [(f"model {model}", 1)]


def test_a_failure_is_also_saved_as_onnx_that_runs_without_nnplug(tmp_path):
    plugin = FAULTS["dilation_ignored"].plugin
    report = check(ID, plugins=[plugin], only="rule", effort="quick", reproducers=tmp_path)
    (failure,) = report.failures
    data = {
        path.stem: onnx.numpy_helper.to_array(onnx.load_tensor(path))
        for path in failure.onnx_model.parent.glob("test_data_set_0/*.pb")
    }
    inputs = {name: array for name, array in data.items() if name.startswith("input")}
    (y,) = onnxruntime.InferenceSession(failure.onnx_model).run(None, inputs)
    assert (np.abs(y - data["output_0"]) <= data["tolerance_0"]).all()
    assert data["output_0"][failure.worst.index] == failure.worst.expected


def engine(may_decline):
    """Claims a softmax, and then declines each."""

    class Engine(spec.IBackendInternal):
        def optimize_subgraph_view(self, subgraph):
            return spec.precompile(subgraph, lambda part: spec.Declined("<b>not today</b>"))

        def create_workload_factory(self, registry):
            raise NotImplementedError

    capabilities = spec.BackendCapabilities(may_decline=may_decline)
    rules = [spec.Supports(spec.Softmax)]
    return declare(layer_support=rules, capabilities=capabilities, create=Engine)


def test_what_an_engine_declines_is_neither_passed_nor_failed_if_it_says_that_it_may():
    report = check(ID, plugins=[engine(True)], only=["rule", "chains"], effort="quick")
    assert report.declined and not (report.passed or report.failed or report.conforms)
    assert {d.reason for r in report.subjects for d in r.declines} == {"<b>not today</b>"}
    (failure,) = check(ID, plugins=[engine(False)], only="rule", effort="quick").failures
    assert failure.kind == "refused"


@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("library", "./a b.so"), ("library", "a b"), ("provider_options", "a=b c")]
)
def test_a_reproducer_cannot_load_code_by_itself(tmp_path, name, value, in_process):
    case, options = Case(Probe.DENSE, (stand_in({}),)), {name: value}
    saved = Reproducer(backend="OnnxRuntime", options=options, subject="", message="", case=case)
    with pytest.raises(nnplug.Error, match=f"add: --option 'OnnxRuntime.{name}={value}'"):
        replay(saved.save(tmp_path), in_process=in_process)
