"""What goes into a bundle, and the commands that take one."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnplug
from support import cli, decoders, language_models
from support.bundles import WEIGHTS, assert_right, manifest_of, members_of, small_model
from support.graphs import NEG, RELU, chain
from support.models import model_path
from support.ort import make_model

pytestmark = pytest.mark.filterwarnings("error::nnplug.BundleWarning")

SAMPLE_NPU = Path(__file__).parents[3] / "plugins" / "sample_npu"


@pytest.fixture
def load(acme):
    def load(bundle, **arguments):
        return nnplug.load(
            bundle, trust=True, allow_compile=False, plugin_folders=[acme], **arguments
        )

    return load


def test_each_set_of_shapes_runs_exactly_and_in_any_order(make, load):
    with load(make(shapes=[{"x": (3, 8)}, {"*": (5, 8)}, {"x": (9, 8)}])) as network:
        assert network.plan.graph.inputs[0].shape == (3, 8)
        for rows in (9, 3, 5):
            assert_right(network, rows)
            assert not network.plan.capacities


def test_a_length_is_padded_to_the_least_capacity_that_was_compiled(make, load):
    with load(make(capacities={"rows": [1, 10, 40]})) as network:
        for rows, capacity in [(17, 40), (2, 10), (1, None), (40, 40), (10, 10), (11, 40)]:
            assert_right(network, rows)
            assert network.plan.capacities.get("rows") == capacity
        for _ in range(2):  # The plugin gives its layer back, and that plan must not be kept.
            with pytest.raises(nnplug.PlanningError, match=r"forbidden.*rows=40.*--capacity"):
                assert_right(network, 41)
        assert_right(network, 12)
        assert network.plan.capacities == {"rows": 40} and "Acme" in network.plan.backends


def test_lengths_that_vary_together_still_do_when_a_bundle_is_compiled_again(make, tmp_path):
    text = "(float[n] a, float[m] b) => (float[k] y) { z = Add(a, b) y = Neg(z) }"
    onnx.save(make_model(text), source := tmp_path / "add.onnx")
    first = make(source, capacities={"*": [4, 16]})
    assert members_of(make(first, name="again.nnplug")) == members_of(first)


def test_a_capacity_for_a_length_that_cannot_be_padded_brings_a_warning(make, tmp_path):
    text = """(float[1, 1, n] x) => (float[1, 1, k] y) {
        s = Constant<value=float[3] {1, 1, 1.5}>() y = Resize<mode="linear">(x, , s) }"""
    onnx.save(make_model(text), source := tmp_path / "stretch.onnx")
    with pytest.warns(nnplug.BundleWarning, match=r"y \(Resize\) cannot be padded"):
        make(source, capacities={"n": 16})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacities": {"row": 8}}, 'no length "row".*Did you mean "rows"'),
        ({"capacities": {"rows": [0]}}, "must be 1 or more"),
        ({"capacities": {"rows": "8"}}, "must be 1 or more"),
        ({"capacities": [8]}, "capacities takes the form"),
        ({"shapes": [(1, 8)]}, "shapes takes the form"),
        ({"shapes": {"x": (1, 9)}}, "the model takes"),
        ({"inputs": {"z": 1}}, 'no input "z"'),
        ({"name": "small.onnx"}, "must end in .nnplug"),
        ({"name": "absent/small.nnplug"}, "its folder does not exist"),
        ({"source": 3}, "not int"),
    ],
)
def test_a_slip_is_named_and_nothing_is_written(make, tmp_path, arguments, message):
    with pytest.raises(nnplug.Error, match=message):
        make(**arguments)
    assert not list(tmp_path.glob("*.nnplug"))


def test_a_backend_that_cannot_compile_here_is_an_error(make, monkeypatch):
    monkeypatch.setenv("ACME_DEVICE", "none")
    with pytest.raises(nnplug.BackendUnavailableError, match="no card"):
        make(backends=["Acme", "CpuRef"])


def test_a_value_that_decides_the_structure_must_be_given(make, load, acme, tmp_path):
    text = "(float[8] x, int64[2] shape) => (float[a, b] y) { z = Reshape(x, shape) y = Neg(z) }"
    onnx.save(make_model(text), source := tmp_path / "reshape.onnx")
    with pytest.raises(nnplug.InputError, match='"shape" decides'):
        make(source)
    flags = ["--backends", "Acme", "--plugin-folder", acme, "--input", "shape=2,4"]
    assert cli.nnplug("compile", source, "--output", tmp_path / "r.nnplug", *flags).status == 0
    result = load(tmp_path / "r.nnplug").run({"x": WEIGHTS, "shape": np.array([2, 4])})
    np.testing.assert_array_equal(result["y"], -WEIGHTS.reshape(2, 4))


def test_the_same_inputs_give_the_same_file_cold_or_warm(make, model, acme, tmp_path):
    cold = make(shapes={"x": (2, 8)}).read_bytes()
    for source in (model, model.read_bytes()):
        arguments = {"output": tmp_path / "b.nnplug", "plugin_folders": [acme]}
        assert (
            nnplug.compile(source, "acme", shapes={"x": [2, 8]}, **arguments).read_bytes() == cold
        )
    assert acme.compiled() == 1 and str(tmp_path).encode() not in cold


def test_a_failed_write_leaves_the_earlier_bundle(make, tmp_path, monkeypatch):
    before = (bundle := make()).read_bytes()

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("zipfile._ZipWriteFile.write", fill_disk)
    with pytest.raises(nnplug.Error, match="No space left"):
        make(shapes={"x": (2, 8)})
    assert bundle.read_bytes() == before and not list(tmp_path.glob(".nnplug-*"))


def test_a_graph_and_the_settings_travel(make, load):
    settings = {"optimizations": nnplug.Optimizations(fusion=False), "strict": True}
    bundle = make(chain(NEG, RELU), ["Acme", "CpuRef"], **settings)
    with load(bundle.read_bytes()) as network:
        x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)
        np.testing.assert_array_equal(network.run({"x": x})["y"], np.maximum(-x, 0))
        assert network._loaded.settings.optimizations == settings["optimizations"]
        assert network._loaded.settings.last_resort is None


def test_external_data_travels_and_nothing_beside_the_bundle_is_read(make, load, tmp_path):
    (folder := tmp_path / "source").mkdir()
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(small_model(), folder / "m.onnx", **external)
    bundle = make(folder / "m.onnx")
    assert members_of(bundle)["model/w.bin"] == (folder / "w.bin").read_bytes()
    (tmp_path / "w.bin").write_bytes(bytes(64))
    (folder / "w.bin").unlink()
    assert_right(load(bundle.rename(tmp_path / "no suffix")))


def test_a_portable_network_takes_a_bundle(make):
    assert_right(nnplug.PortableNetwork(make(backends=["CpuRef"])))


@pytest.mark.parametrize("command", ["run", "explain", "bench --runs 1", "diff", "coverage Acme"])
def test_every_command_takes_a_bundle(make, acme, command):
    bundle = make(shapes={"x": (3, 8)})
    flags = ["--trust", "--no-compile", "--plugin-folder", acme, "--json"]
    result = cli.nnplug(*command.split(), bundle, *flags)
    assert (result.status, result.json["warnings"]) == (0, []), result
    assert acme.compiled() == 0


def test_a_command_assumes_a_length_that_the_capacities_hold(make, acme):
    flags = ["--trust", "--no-compile", "--plugin-folder", acme, "--json"]
    result = cli.nnplug("run", make(capacities={"rows": [4, 6]}), *flags)
    assert result.json["outputs"][0]["shape"] == [6, 8]


def test_the_command_reports_what_it_wrote_and_a_run_says_why_it_compiles(model, acme, tmp_path):
    path, common = tmp_path / "out.nnplug", ["--plugin-folder", acme]
    flags = ["--shape", "x=2,8", "--shape", "x=3,8", "--capacity", "rows=16", "--backends", "Acme"]
    report = cli.nnplug("compile", model, "--output", path, *flags, *common, "--json").json
    assert (report["path"], report["bytes"]) == (str(path), path.stat().st_size)
    assert [(each["id"], each["parts"]) for each in report["backends"]] == [("Acme", 3)]
    assert report["shapes"] == [{"x": [2, 8]}, {"x": [3, 8]}]
    padded = cli.nnplug("run", path, "--shape", "x=5,8", "--trust", "--no-compile", *common)
    assert padded.status == 0, padded
    assert cli.nnplug("run", path, *common).stderr.count("--trust") == 1
    assert "Give a bundle alone" in cli.refusal("compat", path, "CpuRef")
    assert "no such file" in cli.refusal("compat", tmp_path / "absent.nnplug")
    assert "holds no tokenizer.json" in cli.refusal("generate", path, "--prompt", "a")


@pytest.mark.slow
def test_a_language_model_generates_from_its_bundle_alone(tmp_path):
    folder = language_models.export(tmp_path / "exported", genai=True)
    [decoder] = folder.glob("*.onnx")
    new, held = (
        spec.shape[axis]
        for spec in nnplug.load(decoder, ["CpuRef"]).inputs
        for name, axis in [("input_ids", 1), ("past_key_values.0.key", 2)]
        if spec.name == name
    )
    flags = ["--capacity", f"{new}=20", "--capacity", f"{held}=100", "--backends", "OpenCL"]
    bundle = tmp_path / "decoder.nnplug"
    assert cli.nnplug("compile", folder, "--output", bundle, *flags).status == 0
    for prompt in ("Hi", "Hello there"):
        flags = ["--prompt", prompt, "--max-tokens", 8, "--trust", "--no-compile", "--json"]
        result = cli.nnplug("generate", bundle, *flags).json
        assert result["tokens"] == language_models.greedy_tokens(
            decoder, result["prompt_tokens"], 8
        )
    with (
        nnplug.load(bundle, trust=True, allow_compile=False) as network,
        network.session() as session,
    ):
        for count in (1, 4, 1, 7, 1, 20):
            session.run({"input_ids": np.ones((1, count), np.int64)})


def test_a_decoder_gets_capacities_by_default(make):
    bundle = make(decoders.spelled_out(layers=1).SerializeToString(), ["CpuRef"])
    assert sorted(manifest_of(bundle)["settings"]["capacities"].values()) == [[64, 128], [512]]


def test_opencls_parts_do_not_depend_on_the_order_of_the_plans(make, load, monkeypatch):
    text = (
        "(float[n, 8] x, float[4] u) => (float[n, 8] y, float[4] v) { y = Neg(x) v = Softmax(u) }"
    )
    shapes = [{"x": (2, 8)}, {"x": (3, 8)}]
    options = {"OpenCL": {"kernels": "gpu"}}
    bundle = make(make_model(text).SerializeToString(), ["OpenCL"], shapes=shapes, options=options)
    monkeypatch.setattr("nnplug_opencl.programs.from_source", pytest.fail)
    with load(bundle, lazy=True) as network:
        for rows in (3, 2):
            x = np.ones((rows, 8), np.float32)
            assert (network.run({"x": x, "u": x[0, :4]})["y"] == -1).all()


@pytest.mark.parametrize("isolate", [[], pytest.param(["SampleNpu"], marks=pytest.mark.slow)])
def test_the_sample_npu_compiles_without_its_device_and_runs_without_its_compiler(
    make, monkeypatch, isolate
):
    source, folders = model_path("kws_int8.tflite"), {"plugin_folders": [SAMPLE_NPU]}
    x = np.random.default_rng(0).integers(-128, 128, (1, 49, 10, 1), np.int8)
    options = {"SampleNpu": {"sram_kib": 128}}
    expected = nnplug.load(source, ["SampleNpu"], options=options, **folders).run({"input_1": x})

    monkeypatch.setenv("SAMPLE_NPU_WITHOUT", "simulator")
    bundle = make(source, ["SampleNpu", "CpuRef"], options=options, isolate=isolate, **folders)
    with pytest.warns(nnplug.BundleWarning, match="no simulator is running"):
        assert list(nnplug.load(bundle, trust=True, **folders).plan.backends) == ["CpuRef"]

    monkeypatch.setenv("SAMPLE_NPU_WITHOUT", "compiler")
    with pytest.raises(nnplug.BackendError, match=re.escape("its compiler is not installed")):
        nnplug.load(source, ["SampleNpu"], options=options, **folders)
    with nnplug.load(bundle, trust=True, **folders) as network:
        assert "SampleNpu" in network.plan.backends
        np.testing.assert_array_equal(network.run({"input_1": x})["Identity"], expected["Identity"])
