"""A program written against nnplug 1.1. Run it in an empty folder; it asserts as it goes."""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import models
import nnplug
import nnplug_spec as spec
from models import X, logits, plain_result
from nnplug import blame, conformance, profiling, pytorch

PLUGINS = Path(__file__).parent / "plugins"
OURS = ["FrozenDevice", "FrozenCompiler", "FrozenArrays"]
VERSION = spec.BackendVersion(1, 1)

# A later release may simplify more, so placements are asserted of the layers as they are written.
AS_WRITTEN = nnplug.Optimizations(simplify=False)

PLAIN, DECODER = models.plain(), models.decoder()
TOKENS = models.RNG.randint(len(models.LETTERS), size=models.CONTEXT).tolist()


def load(model, backends=None, **arguments):
    return nnplug.load(model, backends, plugin_folders=[PLUGINS], **arguments)


def assert_right(network, x=X):
    assert_allclose(network.run({"x": x})["y"], plain_result(x), atol=1e-4)


def step(session, count, tokens=TOKENS):
    """Give a session its next tokens, and compare the scores with those of the whole text."""
    start = session.length
    results = session.run({"input_ids": np.int64([tokens[start : start + count]])})
    assert list(results) == ["logits"] and session.length == start + count
    assert_allclose(results["logits"][0], logits(tokens[: start + count])[start:], atol=1e-4)


def first_step(count):
    empty = np.zeros((1, 1, 0, models.DEPTH), np.float32)
    cache = {f"past_key_values.0.{half}": empty for half in ("key", "value")}
    ids = np.int64([TOKENS[:count]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **cache}


def raises(kind, call):
    try:
        call()
    except kind as error:
        assert isinstance(error, nnplug.Error)
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def warns(kind, times=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(issubclass(warning.category, kind) for warning in caught) == times


def placed(plan):
    return {layer.node.origin: layer.backend for layer in plan.layers}


def a_session_carries_a_cache_on_the_plugins():
    with load(DECODER, OURS) as network:
        device = network.backend("FrozenDevice")
        with network.session(max_length=140) as session, network.session() as other:
            assert isinstance(session, nnplug.Session) and session.length == 0
            step(session, 5)
            step(other, 3, TOKENS[::-1])
            step(session, 1)
            assert {(layer.type, layer.backend) for layer in network.plan.layers} >= {
                ("Attention", "FrozenArrays"),
                ("BlockQuantizedGather", "FrozenArrays"),
                ("RotaryEmbedding", "FrozenArrays"),
                ("RmsNormalization", "FrozenCompiler"),
                ("BlockQuantizedFullyConnected", "FrozenDevice"),
                ("CacheUpdate", "FrozenDevice"),
            }
            assert network.plan.capacities and device.tally["updates in place"]
            step(other, 1, TOKENS[::-1])
            for count in (121, 1, 1, 1):  # The cache outgrows its first capacity.
                step(session, count)
            raises(nnplug.InputError, lambda: step(session, 11))
            step(session, 1)  # The failure has left it as it was.
            session.reset()
            step(session, 5)
            raises(nnplug.InputError, lambda: step(other, models.CONTEXT, TOKENS * 2))
            assert 0 < device.tally["matrices"] <= 4  # each packed once, for all the plans
    assert device.heap.used == 0


def a_plugin_of_1_0_is_offered_none_of_the_new_layers():
    older = spec.ArrayBackend("Older")
    older.implements(spec.RmsNormalization)(lambda layer, x, scale: 1 / 0)
    with load(PLAIN, ["Older"], plugins=[older]) as network:
        assert_right(network)


def a_session_carries_other_state():
    model = models.onnx_model(
        """g (float[2] x, float[2] old) => (float[2] y, float[2] new) {
            new = Add(x, old)
            y = Neg(new)
        }"""
    )
    with load(model, ["CpuRef"]) as network:
        session, x = network.session(carry={"new": "old"}), np.float32([1, 2])
        assert [session.run({"x": x})["y"].tolist() for _ in range(2)] == [[-1, -2], [-2, -4]]
        assert session.run({"x": x, "old": 10 * x})["y"].tolist() == [-11, -22]
        session.close()


def lengths_are_padded_or_planned_exactly():
    rows = np.tile(X, (4, 1))
    for padding in (True, False):
        switches = nnplug.Optimizations(padding=padding)
        with load(PLAIN, ["FrozenCompiler"], optimizations=switches) as network:
            for count in (3, 5, 7):
                assert_right(network, rows[:count])
            assert network.plan.capacities == ({"rows": 8} if padding else {})
            assert network.plan_for({"x": rows[:7]}).graph.inputs[0].shape[0] == 7
    own = spec.ArrayBackend("Own", api_version=VERSION)
    own.implements(spec.StandIn, domain="acme", name="Flip")(lambda layer, x: x[::-1])
    model = models.onnx_model("g (float[n] x) => (float[n] y) { y = acme.Flip(x) }")
    with warns(nnplug.ReplanningWarning), load(model, ["Own"], plugins=[own]) as network:
        for count in (3, 5, 6, 7, 9):
            assert_allclose(network.run({"x": X[0, :count]})["y"], X[0, :count][::-1])
        assert network.plan.exact_reason and not network.plan.capacities


def an_engine_gives_back_only_what_it_refuses():
    model = models.onnx_model(
        """g (float[2, 32] x, float[3, 2, 32] z) => (float[3, 2, 32] y) {
            squared = Mul(x, x)
            summed = Add(squared, x)
            y = Mul(summed, z)
        }"""
    )
    z, options = np.stack([X, -X, 2 * X]), {"FrozenCompiler": {"axes": 2}}
    with load(model, ["FrozenCompiler"], options=options, optimizations=AS_WRITTEN) as network:
        assert_allclose(network.run({"x": X, "z": z})["y"], (X * X + X) * z, atol=1e-4)
        backends = [placed(network.plan)[name] for name in ("squared", "summed", "y")]
        assert backends == ["FrozenCompiler", "FrozenCompiler", "CpuRef"]
        compiler = network.backend("FrozenCompiler")
    assert not compiler.programs


def a_payload_is_released_with_its_plan():
    with load(PLAIN, ["FrozenCompiler"]) as network:
        assert_right(network)
        compiler = network.backend("FrozenCompiler")
        assert compiler.programs
    assert not compiler.programs


def projection():
    """A layer whose codes take 1,024 bytes on the device, and 512 in the model."""
    builder = spec.GraphBuilder()
    layer = spec.BlockQuantizedFullyConnected(bits=4, block_size=models.BLOCK)
    constants = models.packed("head"), models.SCALES["head"], np.float32([[8]]), models.BIAS
    return builder.build({"y": builder.add(layer, builder.input("x", X.shape), *constants)})


def projected(x):
    return x @ models.matrix("head").T + models.BIAS


def a_plan_keeps_within_a_small_memory():
    for limits, backend in [
        ({"capacity": 4096}, "FrozenDevice"),
        ({"capacity": 1600}, "FrozenArrays"),  # It would fit but for `weight_bytes`.
        ({"largest_block": 128}, "FrozenArrays"),
    ]:
        options = {"FrozenDevice": limits}
        with load(projection(), ["FrozenDevice", "FrozenArrays"], options=options) as network:
            assert_allclose(network.run({"x": X})["y"], projected(X), atol=1e-4)
            assert set(placed(network.plan).values()) == {backend}


def a_descriptor_is_imported():
    for backend in ("FrozenDevice", "FrozenArrays"):
        # Any file can be mapped, where the system has no memfd.
        has_memfd = hasattr(os, "memfd_create")
        file = os.memfd_create("frame") if has_memfd else os.open("frame", os.O_CREAT | os.O_RDWR)
        os.ftruncate(file, 64 + X.nbytes)
        given = spec.DmaBuf(os.dup(file), offset=64)
        with load(projection(), [backend], strict=True) as network:
            frame = network.import_buffer("x", given)
            os.close(given.fd)
            for x in (X, -2 * X):
                os.pwrite(file, x.tobytes(), given.offset)
                results = network.run({"x": frame})
                assert_allclose(results["y"], projected(x), atol=1e-4)
                assert [each.imported for each in results.transfers if each.name == "x"] == [True]
        os.close(file)


def bundles_compile_once():
    compiling = {"plugin_folders": [PLUGINS], "options": {"FrozenCompiler": {"axes": 2}}}
    shapes, seen = [{"x": X.shape}, {"x": (1, models.WIDTH)}], []
    os.environ["FROZEN_COMPILER_UNPLUGGED"] = "1"
    raises(nnplug.BackendUnavailableError, lambda: load(PLAIN, ["FrozenCompiler"], strict=True))
    bundle = nnplug.compile(
        PLAIN,
        ["FrozenCompiler"],
        output="plain.nnplug",
        shapes=shapes,
        progress=lambda done, total: seen.append(done / total),
        **compiling,
    )
    del os.environ["FROZEN_COMPILER_UNPLUGGED"]
    assert bundle.samefile("plain.nnplug") and seen == sorted(seen) and seen[-1] == 1
    with (
        nnplug.Runtime(plugin_folders=[PLUGINS], cache_folder="empty") as runtime,
        warns(nnplug.BundleWarning, 0),
    ):
        network = runtime.load(bundle, trust=True, allow_compile=False)
        assert_right(network)
        assert_right(network, X[:1])
        compiler = network.backend("FrozenCompiler")
        assert compiler.programs and not compiler.compiled
        assert (compiler.setup.options["axes"], compiler.setup.offline) == (2, False)
        raises(nnplug.PlanningError, lambda: assert_right(network, np.tile(X, (3, 1))))
    raises(nnplug.PlanningError, lambda: load(bundle, allow_compile=False))
    for arguments in ({}, {"trust": True, "options": {"FrozenCompiler": {"axes": 3}}}):
        with warns(nnplug.BundleWarning), load(bundle.read_bytes(), **arguments) as network:
            assert_right(network)
    damaged = bundle.read_bytes().replace(models.BIAS.tobytes(), models.SCALE.tobytes())
    raises(nnplug.ModelError, lambda: load(damaged, trust=True))
    nnplug.compile(PLAIN, OURS, output="padded.nnplug", capacities={"rows": [4, 8]}, **compiling)
    with load("padded.nnplug", trust=True, allow_compile=False) as network:
        for count, capacity in ((3, 4), (5, 8)):
            assert_right(network, np.tile(X, (3, 1))[:count])
            assert network.plan.capacities == {"rows": capacity}


def a_decoder_is_compiled_for_its_sessions():
    arguments = {"capacities": {"sequence": 8, "past": 16}, "plugin_folders": [PLUGINS]}
    bundle = nnplug.compile(models.export("exported"), OURS, output="chat.nnplug", **arguments)
    with load(bundle, trust=True, allow_compile=False) as network, network.session() as session:
        for count in (5, 1, 1, 3):
            step(session, count)


def a_backend_runs_in_a_worker():
    isolated = {"FrozenCompiler": [sys.executable]}
    with nnplug.Runtime(plugin_folders=[PLUGINS], isolate=isolated, timeout=120) as runtime:
        assert_right(runtime.load(PLAIN, ["FrozenCompiler"], strict=True))
    fragile = spec.ArrayBackend("Fragile", api_version=VERSION)

    @fragile.implements(spec.RmsNormalization)
    def normalize(layer, x, scale):
        return models.normalized(x) if x.any() else os._exit(3)

    arguments = {"plugins": [fragile], "optimizations": AS_WRITTEN, "shapes": {"x": X.shape}}
    with load(PLAIN, ["Fragile"], isolate=["Fragile"], timeout=120, **arguments) as network:
        assert raises(nnplug.BackendError, lambda: network.run({"x": 0 * X})).backend == "Fragile"
        assert_right(network)


def placement_may_go_by_time():
    for pins in ({}, {"BlockQuantizedFullyConnected": "FrozenDevice"}):
        with load(projection(), ["FrozenDevice"], placement="measured", pins=pins) as network:
            assert_allclose(network.run({"x": X})["y"], projected(X), atol=1e-4)
            assert set(pins.values()) <= set(placed(network.plan).values())


def the_tools_follow_a_decoding():
    forgetful = spec.ArrayBackend("Forgetful", api_version=VERSION)

    @forgetful.implements(spec.CacheUpdate, axis=2)
    def update(layer, cache, new, start):
        result = cache.copy()
        target = result[:, :, start[0] : start[0] + new.shape[2]]
        target[...] = new[:, :, : target.shape[2]] if start[0] < 6 else 9
        return result

    report = blame.diff(DECODER, "Forgetful", plugins=[forgetful], inputs=first_step(4), steps=5)
    assert (report.first_divergence.type, report.step, report.past_tokens) == ("CacheUpdate", 3, 6)
    arguments = {"inputs": {"x": X}, "plugin_folders": [PLUGINS], "placement": "preference"}
    report = blame.diff("plain.nnplug", trust=True, allow_compile=True, **arguments)
    assert (report.first_divergence, report.step, report.past_tokens) == (None, None, None)
    with load(DECODER, OURS) as network:
        assert profiling.time_runs(network, first_step(4), runs=2, step=3).median_ms > 0
        profile = profiling.profile(network, first_step(4), runs=2, step=3)
    assert any("Attention" in workload.types for workload in profile.workloads)


def a_check_counts_what_is_declined():
    Path("plain.onnx").write_bytes(PLAIN)
    report = conformance.check(
        "FrozenCompiler",
        options={"FrozenCompiler": {"axes": 2}},
        plugin_folders=[PLUGINS],
        models=["plain.onnx"],
        only=["rule RmsNormalization", "plain.onnx"],
        isolate={"FrozenCompiler": [sys.executable]},
        effort="quick",
    )
    assert report.conforms and report.plugin and report.options == {"axes": "2"}
    assert 0 < report.pair_share <= 1
    assert any(each.subject.startswith("model ") and each.passed for each in report.subjects)
    [rule] = [each for each in report.subjects if each.subject == "rule RmsNormalization"]
    [declined], [floats] = rule.declines, rule.dtypes
    assert isinstance(declined, conformance.DeclinedCases) and declined.example
    assert "too many axes" in declined.reason and report.declined >= declined.count > 0
    assert isinstance(floats, conformance.DataTypeResult) and floats.dtype == "FLOAT32"
    assert floats.passed and not floats.failed and floats.declined == rule.declined
    assert floats.worst_tolerance_share <= 1 and 0 < rule.pairs_covered <= rule.pairs_drawn


def a_reproducer_does_not_name_code():
    Path("library.py").write_text("def sqrt(x): return x + 1")
    options, where = {"FrozenArrays": {"library": "library.py"}}, {"plugin_folders": [PLUGINS]}
    arguments = {"only": "rule RmsNormalization", "effort": "quick", "reproducers": "failures"}
    failure = conformance.check("FrozenArrays", options=options, **arguments, **where).failures[0]
    assert failure.replay_options == ("FrozenArrays.library=library.py",)
    assert failure.onnx_model.is_file()
    assert conformance.replay(failure.reproducer, options=options, in_process=True, **where)
    Path("library.py").write_text("open('loaded', 'w').close()")
    with contextlib.suppress(nnplug.Error), warnings.catch_warnings(action="ignore"):
        conformance.replay(failure.reproducer, in_process=True, **where)
    assert not Path("loaded").exists()


def the_names_for_pytorch_need_no_torch():
    assert issubclass(pytorch.FallbackWarning, Warning)
    assert issubclass(pytorch.SlowParametersWarning, Warning)
    assert not pytorch.record_networks(lambda x, y: x + y, 1, y=2)


def the_command_line_compiles_and_judges_a_bundle():
    def command(*arguments):
        words = [sys.executable, "-m", "nnplug", *arguments, "--plugin-folder", PLUGINS, "--json"]
        done = subprocess.run(words, capture_output=True)
        return done.returncode, json.loads(done.stdout)

    flags = ["--backends", "FrozenCompiler", "--capacity", "rows=4", "--output", "line.nnplug"]
    status, written = command("compile", "plain.onnx", *flags)
    assert (status, written["bytes"]) == (0, Path("line.nnplug").stat().st_size)
    status, judged = command("compat", "line.nnplug", "--option", "FrozenCompiler.axes=3")
    assert (status, judged["backends"][0]["verdict"]) == (1, "recompiles")
    np.save("x.npy", X)
    flags = ["--trust", "--no-compile", "--input", "x=x.npy", "--output", "y.npz"]
    assert command("run", "line.nnplug", *flags)[0] == 0
    assert_allclose(np.load("y.npz")["y"], plain_result(X), atol=1e-4)


if __name__ == "__main__":
    os.environ["NNPLUG_CACHE_DIR"] = str(Path("cache").absolute())
    a_session_carries_a_cache_on_the_plugins()
    a_plugin_of_1_0_is_offered_none_of_the_new_layers()
    a_session_carries_other_state()
    lengths_are_padded_or_planned_exactly()
    an_engine_gives_back_only_what_it_refuses()
    a_payload_is_released_with_its_plan()
    a_plan_keeps_within_a_small_memory()
    a_descriptor_is_imported()
    bundles_compile_once()
    a_decoder_is_compiled_for_its_sessions()
    a_backend_runs_in_a_worker()
    placement_may_go_by_time()
    the_tools_follow_a_decoding()
    a_check_counts_what_is_declined()
    a_reproducer_does_not_name_code()
    the_names_for_pytorch_need_no_torch()
    the_command_line_compiles_and_judges_a_bundle()
    print("done")
