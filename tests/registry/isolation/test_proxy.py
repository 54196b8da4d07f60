"""An isolated backend gives what it gives in the process, and its failures are only errors."""

import gc
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

import nnplug
import nnplug_spec as spec
from nnplug.isolation.messages import Channel
from nnplug.readers.seeded import seeded_inputs
from support import cli, isolated, mocks
from support.isolated import FAULTS, FOLDER, assert_runs, assert_survives, model
from support.models import assert_agrees, model_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

FROZEN = Path(__file__).parents[2] / "frozen" / "1.0" / "plugins"
RELU = spec.Activation(spec.ActivationFunction.RELU)


def forked(graph, **arguments):
    """An object's worker is a fork, which starts at once."""
    backend = runpy.run_path(FOLDER / "unreliable_driver.py")["backend"]
    runtime = nnplug.Runtime()
    runtime.register(backend, "Unreliable")
    return runtime, runtime.load(graph, ["Unreliable"], isolate=["Unreliable"], **arguments)


@pytest.fixture
def sent(monkeypatch):
    """The size of each message that this process encodes."""
    sizes, encode = [], Channel.encode

    def counting(self, *message):
        pieces = encode(self, *message)
        sizes.append(sum(map(len, pieces)))
        return pieces

    monkeypatch.setattr(Channel, "encode", counting)
    return sizes


def test_the_host_never_imports_the_plugin_and_outlives_its_crash():
    arguments = {"plugin_folders": [FOLDER], "isolate": ["unreliable"], "strict": True}
    with nnplug.load(model(), ["Unreliable"], **arguments) as network:
        assert_survives(network, 101)
        last = isolated.pid_of(network)
    assert "unreliable_driver" not in sys.modules
    assert isolated.eventually(lambda: not isolated.members_of({last}))


def test_crashes_and_hangs_name_the_layer_and_leak_nothing():
    """NNPLUG_INJECTED_FAULTS asks for more than the usual number."""
    count = int(os.environ.get("NNPLUG_INJECTED_FAULTS", "24"))
    runtime, network = forked(model(), timeout=1)
    with runtime:
        assert_runs(network)
        gc.collect()
        before, workers = isolated.holdings(), set()
        for index in range(count):
            workers.add(isolated.pid_of(network))
            # A hang costs the timeout, so there is one in every twelve.
            crashes = [fault for fault in FAULTS if fault != isolated.HANG]
            assert_survives(network, crashes[index % len(crashes)] if index % 12 else isolated.HANG)
        gc.collect()
        assert len(workers) == count
        assert isolated.eventually(lambda: not isolated.members_of(workers))
        assert isolated.eventually(lambda: isolated.holdings() == before)


def test_weights_cross_once_and_a_run_encodes_nothing(sent):
    runtime, network = forked(model(256))
    with runtime:
        assert 256 * 256 * 4 < sum(sent) < 1.2 * 256 * 256 * 4
        assert len(network.plan.graph.nodes) == 1
        sent.clear()
        assert_runs(network, width=256)
        assert sent == []


def test_threads_share_one_worker():
    runtime, network = forked(model(), max_contexts=4)
    with runtime, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: assert_runs(network, first), range(100)))


def test_closing_a_network_frees_its_memory_in_the_host_and_keeps_the_worker():
    gc.collect()
    before = isolated.holdings()[2]
    runtime, network = forked(model())
    with runtime:
        pid, remote = isolated.pid_of(network), network.backend("Unreliable")._remote
        assert isolated.holdings()[2] == before + 1
        network.close()
        assert isolated.holdings()[2] == before and not remote._stored
        again = runtime.load(model(), ["Unreliable"], isolate="Unreliable")
        assert_runs(again)
        assert isolated.pid_of(again) == pid


def test_layers_that_are_given_back_go_to_the_next_backend_with_the_reason():
    def refuse_middle(subgraph):
        middle = [node for node in subgraph.nodes if node.name == "middle"]
        views = spec.OptimizationViews().add_failed(subgraph.part(middle), "it is too wide")
        for part in subgraph.without(middle):
            views.add_untouched(part)
        return views

    builder = spec.GraphBuilder()
    x = builder.add(spec.ElementwiseUnary(spec.UnaryOperation.NEG), builder.input("x", [3]))
    graph = builder.build({"y": builder.add(spec.Softmax(), builder.add(RELU, x, name="middle"))})
    plugin = mocks.mock_backend("Picky", optimize=refuse_middle)
    with nnplug.load(graph, ["Picky"], plugins=[plugin], isolate=["Picky"]) as network:
        layers = network.plan.layers
        result = network.run({"x": np.array([0, 1, -np.log(2)], np.float32)})["y"]
    assert [layer.backend for layer in layers] == ["Picky", "CpuRef", "Picky"]
    assert layers[1].declined == {"Picky": "it gave the layer back: it is too wide"}
    np.testing.assert_allclose(result, [0.25, 0.25, 0.5], 1e-6)


def test_a_layer_that_only_a_fusion_takes_is_still_taken():
    rule = spec.Supports(spec.Activation)
    fusion = spec.Fusion("pair", spec.Supports(spec.Softmax), rule)
    plugin = mocks.mock_backend("Fusing", layers=[spec.Softmax], fusions=[fusion])
    builder = spec.GraphBuilder()
    graph = builder.build(
        {"y": builder.add(RELU, builder.add(spec.Softmax(), builder.input("x", [2])))}
    )
    arguments = {"isolate": "Fusing", "optimizations": nnplug.Optimizations(simplify=False)}
    with nnplug.load(graph, ["Fusing"], plugins=[plugin], strict=True, **arguments) as network:
        assert network.run({"x": np.zeros(2, np.float32)})["y"].tolist() == [0.5, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["FrozenArrays", "FrozenCompiler", "FrozenDevice"])
def test_the_frozen_plugins_run_through_the_proxy_as_they_do_here(backend):
    path = model_path("resnet8_f32.tflite")
    with nnplug.Runtime(plugin_folders=[FROZEN]) as runtime:
        here, there = (runtime.load(path, [backend], isolate=ids) for ids in ([], [backend]))
        inputs = seeded_inputs(here.inputs, {}, nnplug.Limits())
        assert_agrees(there.run(inputs), here.run(inputs))
        placed = [{each.name: each.backend for each in n.plan.layers} for n in (here, there)]
    assert placed[0] == placed[1] and backend in placed[0].values()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "explain", "bench", "diff", "coverage"])
def test_the_commands_work_through_it(command):
    words = ["Unreliable"] if command == "coverage" else ["--backends", "Unreliable"]
    flags = ["--plugin-folder", FOLDER, "--isolate", "Unreliable", "--timeout", "30"]
    result = cli.nnplug(command, *words, model_path("dtln_f32.tflite"), *flags)
    assert result.status == 0, result.stderr
    assert "unreliable_driver" not in sys.modules


def test_the_reference_can_be_isolated_with_shapes_that_depend_on_data():
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[4] x, bool[4] keep) => (float[N] y) { kept = Compress(x, keep)  y = Neg(kept) }"""
    with nnplug.load(
        parser.parse_model(text).SerializeToString(), "CpuRef", isolate="CpuRef"
    ) as net:
        x = np.arange(4, dtype=np.float32)
        assert net.run({"x": x, "keep": x > 1})["y"].tolist() == [-2, -3]
        assert net.run({"x": x, "keep": x > 9})["y"].shape == (0,)
        assert isolated.worker_of(net, "CpuRef").is_running


def test_a_fork_of_the_host_gets_an_error_and_leaves_the_worker_alone():
    runtime, network = forked(model())
    with runtime:
        if (pid := os.fork()) == 0:
            try:
                with pytest.raises(nnplug.BackendError, match="forked"), runtime:
                    assert_runs(network)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert_runs(network)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"isolate": ["Nobody"]}, 'no backend "Nobody"'),
        ({"isolate": 5}, "isolate takes the form"),
        ({"isolate": {"CpuRef": " "}}, "a command is empty"),
        ({"isolate": {"CpuRef": "no-such-python"}}, "CpuRef failed in starting.*no-such-python"),
        ({"isolate": ["CpuRef"], "timeout": 0}, "positive number of seconds"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(arguments, words):
    with pytest.raises(nnplug.Error, match=words):
        nnplug.load(model(), ["CpuRef"], **arguments)


def test_a_misspelt_id_with_a_command_is_an_error():
    with pytest.raises(nnplug.Error, match=r'no backend "CpuRf"\. Did you mean "CpuRef"'):
        nnplug.load(model(), ["CpuRef"], isolate={"CpuRf": "python3"})
