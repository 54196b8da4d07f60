"""A program written against nnplug 1.0. Run it in an empty folder; it asserts as it goes."""

import json
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from numpy.testing import assert_allclose

import nnplug
import nnplug_spec as spec
from nnplug import blame, conformance, coverage, demo, onnx_backend, profiling

HERE = Path(__file__).parent
PLUGINS = HERE / "plugins"
OURS = ["FrozenDevice", "FrozenCompiler", "FrozenArrays"]

# A later release may simplify more, so placements are asserted of the layers as they are written.
AS_WRITTEN = nnplug.Optimizations(simplify=False)

RNG = np.random.default_rng(0)
WEIGHTS, BIAS = RNG.standard_normal((4, 8), np.float32), RNG.standard_normal(4, np.float32)
X = RNG.standard_normal((2, 8), np.float32)


def write_model(path, text, **constants):
    header = '<ir_version: 9, opset_import: ["": 18, "acme": 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    onnx.save(model, path)
    return Path(path)


MODEL = write_model(
    "model.onnx",
    """g (float[batch, 8] x) => (float[batch, 4] y) {
        dense = Gemm<transB = 1>(x, w, b)
        relu = Relu(dense)
        negated = Neg(relu)
        squared = Mul(negated, negated)
        squashed = Tanh(squared)
        y = Softmax(squashed)
    }""",
    w=WEIGHTS,
    b=BIAS,
)


def expected(x):
    powers = np.exp(np.tanh(np.maximum(x @ WEIGHTS.T + BIAS, 0) ** 2))
    return powers / powers.sum(-1, keepdims=True)


def load(backends=OURS, model=MODEL, **arguments):
    arguments.setdefault("shapes", {"x": X.shape})
    arguments.setdefault("optimizations", AS_WRITTEN)
    return nnplug.load(model, backends=backends, plugin_folders=[PLUGINS], **arguments)


def assert_right(network, x=X):
    assert_allclose(network.run({"x": x})["y"], expected(x), atol=1e-5)


def raises(kind, call):
    try:
        call()
    except kind as error:
        assert isinstance(error, nnplug.Error)
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def placed(plan):
    return {layer.node.origin: layer.backend for layer in plan.layers}


def a_model_is_shared_out_among_the_plugins():
    with load() as network:
        [x], [y] = network.inputs, network.outputs
        assert (x.name, x.shape, x.static_shape) == ("x", ("batch", 8), None)
        assert (y.name, y.dtype, y.quantization) == ("y", spec.DataType.FLOAT32, None)
        plan = network.plan
        assert placed(plan) == {
            "dense": "FrozenDevice",
            "relu": "FrozenDevice",
            "negated": "FrozenCompiler",
            "squared": "FrozenCompiler",
            "squashed": "CpuRef",
            "y": "FrozenArrays",
        }
        first, *_, last = plan.layers
        assert (first.type, first.runs_as.layer.pattern) == ("FullyConnected", "dense_relu")
        assert set(last.declined) == {"FrozenDevice", "FrozenCompiler"}
        assert not (last.is_view or last.is_conversion)
        copies = [e for e in plan.edges if e.strategy is spec.EdgeStrategy.COPY_TO_TARGET]
        assert plan.copied_bytes == sum(edge.bytes for edge in copies) > 0
        assert plan.memory.arena_bytes >= plan.memory.lower_bound_bytes > 0
        assert json.loads(json.dumps(plan.to_dict()))["converted_bytes"] == plan.converted_bytes
        assert_right(network)
        assert network.plan_for({"x": X[:1]}).graph.inputs[0].shape == (1, 8)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda rows: assert_right(network, X[:rows]), [1, 2] * 6))
        tally = network.backend("FrozenDevice").tally
        assert all(tally[kind] for kind in ("devices", "networks", "queues", "managers", "blocks"))
    assert not any(tally.values())
    with load(optimizations=nnplug.Optimizations()) as network:
        assert_right(network)


def the_host_adapts_layouts_and_types_and_lowers_layers():
    weights = RNG.standard_normal((3, 2, 1, 1), np.float32)
    image = RNG.standard_normal((1, 2, 4, 5), np.float32)
    text = "g (float[1, 2, 4, 5] x) => (float[1, 3, 4, 5] y) { y = Conv(x, w) }"
    half = "g (float16[2, 8] x) => (float16[2, 8] y) { y = Relu(x) }"
    cases = [(write_model("nchw.onnx", text, w=weights), image)]
    cases.append((write_model("half.onnx", half), X.astype(np.float16)))
    results = [np.einsum("nchw,fc->nfhw", image, weights[..., 0, 0]), np.maximum(cases[1][1], 0)]
    for (model, x), y in zip(cases, results, strict=True):
        with load(["FrozenArrays"], model, shapes={}) as network:
            taken = [layer for layer in network.plan.layers if not layer.is_conversion]
            assert [layer.backend for layer in taken] == ["FrozenArrays"]
            assert_allclose(network.run({"x": x})["y"], y, atol=1e-5)
    # It has no rule for this layer, only for the two that it is made of.
    parts = spec.ArrayBackend("Parts")

    @parts.implements(
        spec.ElementwiseBinary, operation=[spec.BinaryOperation.SUB, spec.BinaryOperation.MUL]
    )
    def binary(layer, a, b):
        return a - b if layer.operation is spec.BinaryOperation.SUB else a * b

    builder = spec.GraphBuilder()
    layer = spec.ElementwiseBinary(spec.BinaryOperation.SQUARED_DIFFERENCE)
    graph = builder.build({"y": builder.add(layer, builder.input("x", X.shape), X[0])})
    with load(["Parts"], graph, plugins=[parts], strict=True) as network:
        assert_allclose(network.run({"x": X})["y"], (X - X[0]) ** 2, atol=1e-5)


def variables_are_carried_until_they_are_reset():
    with load(model=HERE / "running_sum.tflite", shapes={}) as network:  # It starts at 1, 2, 3.
        inputs = {network.inputs[0].name: [1, 1, 1]}
        for expected_sum in ([2, 3, 4], [3, 4, 5]):
            assert [list(y) for y in network.run(inputs).values()] == [expected_sum]
        network.reset_state()
        assert [list(y) for y in network.run(inputs).values()] == [[2, 3, 4]]


def buffers_are_imported_or_copied():
    with load(["CpuRef"], strict=True) as network:
        x, y = X.copy(), np.empty((2, 4), np.float32)
        imported = network.import_buffer("x", x)
        x *= 2
        results = network.run({"x": imported}, outputs={"y": y})
        assert_allclose(y, expected(2 * X), atol=1e-5)
        assert all(transfer.imported for transfer in results.transfers)
        results = network.run({"x": np.asfortranarray(X)})
        [copied] = [transfer for transfer in results.transfers if transfer.reason]
        assert (copied.name, copied.direction) == ("x", "input")


def pins_options_and_switches_are_heeded():
    with load(pins={"Softmax": "CpuRef", "dense": "cpuref"}) as network:
        assert {placed(network.plan)[name] for name in ("dense", "y")} == {"CpuRef"}
    for mode in ("rewrite", "interpret"):
        with load(options={"FrozenCompiler": {"mode": mode}}) as network:
            assert "FrozenCompiler" in network.plan.backends
            assert_right(network)
    with load(options={"FrozenCompiler": {"most_bytes": 8}}) as network:
        assert "FrozenCompiler" not in network.plan.backends
        assert_right(network)
    names = ("simplify", "fusion", "imports", "exports", "views", "in_place", "reuse")
    off = nnplug.Optimizations(**dict.fromkeys(names, False))
    with load(optimizations=off, lazy=True, max_plans=1, max_contexts=1) as network:
        assert_right(network)
        assert all(layer.runs_as.type != "Fused" for layer in network.plan.layers)


def a_plugin_takes_an_operator_of_its_own():
    text = "g (float[2, 8] x) => (float[2, 8] y) { y = acme.Scale<by = 3.0>(x) }"
    model = write_model("scale.onnx", text).read_bytes()
    with load(model=model, strict=True, options={"FrozenArrays": {"gain": "0.5"}}) as network:
        assert_allclose(network.run({"x": X})["y"], 1.5 * X)


def a_runtime_lists_registers_and_caches():
    tiny = spec.ArrayBackend()
    tiny.implements(spec.Activation, function=spec.ActivationFunction.TANH)(lambda _, x: np.tanh(x))
    options = {"FrozenCompiler": {"export": True}}
    for compilations in (1, 0):
        with nnplug.Runtime(plugin_folders=[PLUGINS], cache_folder="cache") as runtime:
            assert runtime.register(tiny, id="Tiny") == ["Tiny"]
            network = runtime.load(
                MODEL, ["Tiny", *OURS], options=options, optimizations=AS_WRITTEN
            )
            assert_right(network)
            assert placed(network.plan)["squashed"] == "Tiny"
            compiler = network.backend("FrozenCompiler")
            assert compiler.compiled == len(compiler.exported) == compilations
            for exported in compiler.exported:
                onnx.checker.check_model(exported)
    with nnplug.Runtime(plugin_folders=[PLUGINS]) as runtime:
        [device] = [found for found in runtime.backends() if found.id == "FrozenDevice"]
    assert (device.status, device.device) == (nnplug.BackendStatus.READY, "a device of 1.0")
    assert device.distribution == "frozen-device 1.0"
    assert device.api_version.is_compatible_with(nnplug.API_VERSION)


def errors_have_their_classes():
    raises(nnplug.ModelError, lambda: nnplug.load(b"not a model"))
    raises(nnplug.ModelError, lambda: load(limits=nnplug.Limits(rank=1)))
    raises(nnplug.PlanningError, lambda: load(strict=True))
    with load() as network:
        raises(nnplug.InputError, lambda: network.run({"z": X}))
    unplugged = {"FrozenDevice": {"plugged": False}}
    raises(nnplug.BackendUnavailableError, lambda: load(options=unplugged, strict=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with load(options=unplugged) as network:
            assert_right(network)
    assert nnplug.BackendUnavailableWarning in [warning.category for warning in caught]
    broken = spec.ArrayBackend("Broken")
    broken.implements(spec.Softmax)(lambda layer, x: 1 / 0)
    with load(["Broken"], plugins=[broken]) as network:
        error = raises(nnplug.BackendError, lambda: network.run({"x": X}))
    assert (error.backend, error.call) == ("Broken", "execute")


def the_tools_find_a_fault_and_time_a_network():
    wrong = spec.ArrayBackend("Wrong")
    wrong.implements(spec.Softmax)(lambda layer, x: x)
    found = blame.diff(MODEL, ["Wrong"], inputs={"x": X}, plugins=[wrong]).first_divergence
    assert (found.origin, found.type, found.backend) == ("y", "Softmax", "Wrong")
    report = blame.diff(MODEL, OURS, inputs={"x": X}, plugin_folders=[PLUGINS])
    assert report.first_divergence is None and report.to_dict()["units"]
    with load() as network:
        assert profiling.time_runs(network, {"x": X}, runs=3).median_ms > 0
        profile = profiling.profile(network, {"x": X}, runs=2)
        [device] = [spent for spent in profile.backends if spent.id == "FrozenDevice"]
        assert (device.device_ms, device.counters) == (1, {"jobs": 1})
        assert profile.to_trace()["traceEvents"]
    with load(["FrozenArrays"]) as network:
        measured = coverage.measure("FrozenArrays", {"model": network})
    assert 0 < measured.layer_share < 1 and "FullyConnected" in [gap.type for gap in measured.gaps]
    checked = conformance.check(
        "FrozenArrays", plugin_folders=[PLUGINS], only="Softmax", effort="quick"
    )
    assert checked.conforms and checked.passed and not checked.failures


def networks_travel_and_speak_onnx():
    portable = nnplug.PortableNetwork(MODEL, ["CpuRef"])
    assert_right(pickle.loads(pickle.dumps(portable)))
    [y] = onnx_backend.prepare(onnx.load(MODEL), backends=["CpuRef"]).run([X])
    assert_allclose(y, expected(X), atol=1e-5)
    with nnplug.load(demo.model(), "CpuRef") as network:
        [scores] = network.run({network.inputs[0].name: demo.sample(7)[None, None]}).values()
    assert scores.argmax() == 7


def the_command_line_runs_and_explains():
    np.save("x.npy", X)
    flags = ["--backends", ",".join(OURS), "--plugin-folder", PLUGINS, "--json"]

    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "nnplug", *arguments], capture_output=True)

    ran = command("run", MODEL, "--input", "x=x.npy", "--output", "y.npz", *flags)
    assert ran.returncode == 0
    assert_allclose(np.load("y.npz")["y"], expected(X), atol=1e-5)
    plan = json.loads(command("explain", MODEL, "--shape", "x=2,8", *flags).stdout)
    assert plan["layers"][0]["backend"] == "FrozenDevice"
    assert "CopyToTarget" in [edge["strategy"] for edge in plan["edges"]]
    assert command("compat", PLUGINS / "arrays", "--api", "2.0").returncode == 1
    assert command("run", "missing.onnx").returncode == 2


if __name__ == "__main__":
    a_model_is_shared_out_among_the_plugins()
    the_host_adapts_layouts_and_types_and_lowers_layers()
    variables_are_carried_until_they_are_reset()
    buffers_are_imported_or_copied()
    pins_options_and_switches_are_heeded()
    a_plugin_takes_an_operator_of_its_own()
    a_runtime_lists_registers_and_caches()
    errors_have_their_classes()
    the_tools_find_a_fault_and_time_a_network()
    networks_travel_and_speak_onnx()
    the_command_line_runs_and_explains()
    print("done")
