"""The sample NPU as the host sees it: limits, memory, compiling and counters."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from attrs import evolve

import nnplug
from nnplug.profiling import profile
from nnplug_spec import (
    BinaryOperation,
    DataType,
    EdgeStrategy,
    ElementwiseBinary,
    FullyConnected,
    GraphBuilder,
    HostAllocator,
    Quantization,
)
from support.cli import nnplug as cli
from support.models import model_path

UNIT = Quantization(1.0)


def selections(*widths, first=1, dtype=np.int8):
    """Dense layers that keep the leading elements, so the answer is plain to see."""
    builder = GraphBuilder()
    x = builder.input("x", (1, widths[0]), DataType.from_numpy(dtype, quantized=True), UNIT)
    for index, width in enumerate(widths[1:]):
        weights = np.eye(width, x.shape[1], dtype=dtype) * (1 if index else first)
        bias = np.zeros(width, np.int32)
        x = builder.add(FullyConnected(), x, builder.constant(weights, UNIT), bias, name=f"{index}")
    return builder.build({"y": x})


def ramp(length, start=0):
    return (np.arange(start, start + length) % 100).astype(np.int8).reshape(1, length)


def with_sram(runtime, graph, kib):
    return runtime.load(graph, ["SampleNpu"], options={"SampleNpu": {"sram_kib": kib}})


def placement(network):
    return [layer.backend for layer in network.plan.layers]


@pytest.fixture
def compiled(runtime, monkeypatch):
    """The parts that reach the compiler."""
    module, parts = importlib.import_module("sample_npu.backend"), []
    original = module.compile_part
    monkeypatch.setattr(module, "compile_part", lambda p, n: parts.append(p) or original(p, n))
    return parts


def test_it_says_that_it_is_a_simulator(runtime):
    status = runtime._registry.status(runtime._registry.entry("SampleNpu"))
    assert (status.status, str(status.api_version)) == ("ready", "[1.1]")
    assert "simulated" in status.device


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["quick", pytest.param("normal", marks=pytest.mark.long)])
def test_it_passes_check(project, tmp_path, monkeypatch, effort):
    monkeypatch.chdir(tmp_path)  # Where any failure is saved.
    result = cli("check", "SampleNpu", "--plugin-folder", project, "--effort", effort, "--json")
    assert (result.status, result.json["failures"]) == (0, [])
    assert result.json["passed"] > 0


def test_it_takes_only_int8(runtime):
    network = runtime.load(selections(8, 8, 8, 8, dtype=np.uint8), ["SampleNpu"])
    assert placement(network) == ["CpuRef"] * 3
    assert network.plan.layers[0].declined["SampleNpu"] == "input is QASYMM_U8, not QASYMM_S8"


def test_a_partition_becomes_one_job_with_counters(runtime):
    network = runtime.load(selections(32, 16, 8, 4), ["SampleNpu"], strict=True)
    np.testing.assert_array_equal(network.run({"x": ramp(32)})["y"], ramp(4))
    (npu,) = profile(network, {"x": ramp(32)}, runs=2).backends
    weights, channels = 32 * 16 + 16 * 8 + 8 * 4, 16 + 8 + 4
    assert (npu.counters["jobs"], npu.counters["macs"]) == (1, weights)
    assert npu.counters["dma_bytes"] == 32 + weights + 12 * channels + 4
    assert npu.device_ms == pytest.approx(npu.counters["cycles"] / 500_000)


def test_only_the_layer_that_does_not_fit_is_given_back(runtime):
    network = with_sram(runtime, selections(8, 8, 8, 64, 64, 8, 8, 8), 2)
    assert placement(network) == ["SampleNpu"] * 3 + ["CpuRef"] + ["SampleNpu"] * 3
    assert "does not fit in 2 KiB of SRAM" in network.plan.layers[3].declined["SampleNpu"]
    crossings = [e.strategy for e in network.plan.edges if "3" in (e.source, e.target)]
    assert crossings == [EdgeStrategy.COPY_TO_TARGET, EdgeStrategy.EXPORT_TO_TARGET]
    np.testing.assert_array_equal(network.run({"x": ramp(8)})["y"], ramp(8))


def test_layers_that_fit_only_apart_stay_as_several_jobs(runtime):
    """Each sum needs three tensors, but the ones kept for later make five."""
    builder, add = GraphBuilder(), ElementwiseBinary(BinaryOperation.ADD)
    multiples = [builder.input("x", (1, 320), DataType.QASYMM_S8, UNIT)]
    for _ in range(3):
        multiples.append(builder.add(add, multiples[-1], multiples[-1]))
    total = multiples[0]
    for multiple in multiples[1:]:
        total = builder.add(add, total, multiple)
    network = with_sram(runtime, builder.build({"y": total}), 1)
    assert set(placement(network)) == {"SampleNpu"} and len(network.plan.graph.nodes) > 1
    x = ramp(320) % 8
    np.testing.assert_array_equal(network.run({"x": x})["y"], 15 * x)


def test_a_small_island_is_not_worth_its_transfers(runtime):
    network = runtime.load(selections(8, 8, 8, 8, 8, 8, 8), ["SampleNpu"], pins={"2": "CpuRef"})
    assert placement(network) == ["CpuRef"] * 3 + ["SampleNpu"] * 3


def test_an_aligned_input_is_imported_and_another_is_copied(runtime):
    network = runtime.load(selections(8, 8, 8, 8), ["SampleNpu"])
    block = HostAllocator().allocate(32, 16).view(np.int8)
    block[:] = ramp(32)
    for start, is_imported in [(0, True), (3, False), (16, True)]:
        outputs = network.run({"x": block[start : start + 8].reshape(1, 8)})
        assert {t.name: t.imported for t in outputs.transfers}["x"] is is_imported
        np.testing.assert_array_equal(outputs["y"], ramp(8, start))


def test_an_imported_output_can_also_be_copied_to_another_backend(runtime):
    graph = selections(8, 8, 8, 8, 8)
    graph = evolve(graph, outputs={"inner": graph.nodes[2].output, **graph.outputs})
    outputs = runtime.load(graph, ["SampleNpu"], pins={"3": "CpuRef"}).run({"x": ramp(8)})
    assert {t.name: t.imported for t in outputs.transfers}["inner"]
    np.testing.assert_array_equal(list(outputs.values()), [ramp(8), ramp(8)])


def test_threads_share_the_one_core(runtime):
    network = runtime.load(selections(64, 64, 64, 64), ["SampleNpu"], max_contexts=4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: network.run({"x": ramp(64, i)})["y"], range(40)))
    np.testing.assert_array_equal(results, [ramp(64, i) for i in range(40)])


def test_closing_a_network_frees_its_private_memory(runtime):
    with runtime.load(selections(8, 8, 8, 8), ["SampleNpu"]) as network:
        device = network.backend("SampleNpu").device
        assert device._heap.used > 0
    assert device._heap.used == 0


def test_a_changed_weight_or_option_misses_the_cache_and_nothing_else_does(runtime, compiled):
    def compiles(first, kib):
        compiled.clear()
        network = with_sram(runtime, selections(8, 8, 8, 8, first=first), kib)
        np.testing.assert_array_equal(network.run({"x": ramp(8)})["y"], first * ramp(8))
        return len(compiled)

    assert [compiles(1, 4), compiles(1, 4), compiles(2, 4), compiles(2, 8)] == [1, 0, 1, 1]


def test_a_second_process_leaves_nothing_to_compile(runtime, project, compiled, tmp_path):
    model = model_path("kws_int8.tflite")
    script = "import nnplug, sys; nnplug.load(sys.argv[1], 'SampleNpu', plugin_folders=sys.argv[2])"
    environment = os.environ | {"NNPLUG_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script, model, project], env=environment, check=True)
    assert "SampleNpu" in runtime.load(model, ["SampleNpu"]).plan.backends
    assert compiled == []


@pytest.mark.parametrize("kib", [0, -1, 10**9])
def test_an_impossible_sram_is_refused(runtime, kib):
    with pytest.raises(nnplug.Error, match="sram_kib takes 1 to 8192"):
        with_sram(runtime, selections(8, 8), kib)
