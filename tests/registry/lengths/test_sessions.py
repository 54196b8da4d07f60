"""A session carries a cache, or other outputs, and agrees with the peer at every step."""

import collections
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug import pipeline
from support import decoders
from support.freeze import FROZEN
from support.litert import LiteRt, noise
from support.models import model_path
from support.open_graphs import graph
from support.ort import OnnxRuntime, as_source
from support.padding import assert_same, poisoned

MODELS = {
    "spelled-out": decoders.spelled_out(1),
    "runtime-operators": decoders.with_runtime_operators(1),
    "4-bit": decoders.with_runtime_operators(1, packed=True),
}
on_each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture
def runtime():
    with nnplug.Runtime(plugin_folders=[FROZEN / "1.0" / "plugins"]) as runtime:
        yield runtime


def load(runtime, model, backend="CpuRef", **options):
    return runtime.load(as_source(model), backends=[backend], **options)


def steps(model, counts, padding=(0,), seed=0):
    """Return the peer's whole feed and results, for each count of new tokens."""
    rng = np.random.default_rng(seed)
    chunks = [rng.integers(3, decoders.VOCABULARY, (len(padding), count)) for count in counts]
    names, cache = [x.name for x in model.graph.input], decoders.empty_cache(model, len(padding))
    return list(decoders.decode(OnnxRuntime(model).run, names, cache, chunks, padding))


def assert_logits(results, expected, feed):
    """Those of masked tokens mean nothing."""
    real = feed["attention_mask"][:, -feed["input_ids"].shape[1] :].astype(bool)
    assert_same({"logits": results["logits"][real]}, {"logits": expected["logits"][real]}, 3e-4)


def follow(session, some_steps):
    for feed, expected in some_steps:
        given = ["input_ids"] if session.length else ["input_ids", "attention_mask"]
        results = session.run({name: feed[name] for name in given})
        assert list(results) == ["logits"]
        assert_logits(results, expected, feed)
        assert session.length == feed["attention_mask"].shape[1]


def stays_inside(network):
    ends = network.plan._blueprint.outputs
    return all(end.is_resident for end in ends if end.name.startswith("present."))


@on_each_model
def test_prompts_and_tokens_agree_across_a_growth_of_the_cache(runtime, model):
    network, expected = load(runtime, model), steps(model, [121, 1, 1, 3, 1, 1, 1, 1, 5, 1])
    with poisoned(inside=False), network.session() as session:
        follow(session, expected)
        assert stays_inside(network)
        for feed, results in expected:
            assert_same(network.run(feed), results, 3e-4)


@pytest.mark.parametrize(
    ("name", "counts", "padding"),
    [("spelled-out", [6, 1, 1, 3, 1], (0, 2, 4)), ("runtime-operators", [6, 1, 1, 1], (0, 0, 0))],
)
def test_a_batch_agrees_and_keeps_its_cache_in_place(runtime, name, counts, padding):
    network = load(runtime, MODELS[name])
    with poisoned(inside=False), network.session() as session:
        follow(session, steps(MODELS[name], counts, padding))
    assert stays_inside(network)


@on_each_model
def test_reset_starts_again_from_a_single_token(runtime, model):
    with load(runtime, model).session() as session:
        follow(session, steps(model, [5, 1, 1]))
        session.reset()
        assert session.length == 0
        follow(session, steps(model, [1, 1, 1, 1], seed=1))


def test_a_cache_in_the_feed_replaces_the_sessions(runtime):
    model = MODELS["spelled-out"]
    (feed, expected), *rest = steps(model, [7, 1, 1, 1], seed=1)[1:]
    with load(runtime, model).session() as session:
        follow(session, steps(model, [5, 1, 1]))
        assert_logits(session.run(feed), expected, feed)
        follow(session, rest)


def test_more_sessions_than_contexts_and_plans_run_at_once(runtime):
    model = MODELS["runtime-operators"]
    network = load(runtime, model, max_contexts=1, max_plans=1)

    def converse(seed):
        with network.session() as session:
            follow(session, steps(model, [2 + 3 * seed, 1, 1, 2, 1, 1], seed=seed))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(4)))


@pytest.mark.parametrize(
    ("name", "options", "max_length"),
    [
        ("spelled-out", {}, 256),
        ("runtime-operators", {}, None),
        ("runtime-operators", {"optimizations": nnplug.Optimizations(padding=False)}, None),
    ],
)
def test_a_step_past_the_context_is_refused_and_changes_nothing(runtime, name, options, max_length):
    expected = steps(MODELS[name], [250, 4, 2])
    with load(runtime, MODELS[name], **options).session(max_length=max_length) as session:
        follow(session, expected[:2])
        with pytest.raises(nnplug.InputError, match=r"past the (model's )?context"):
            session.run({"input_ids": np.int64([[5, 6, 7]])})
        follow(session, expected[2:])


@pytest.mark.filterwarnings("ignore::nnplug.ReplanningWarning")
def test_a_step_past_the_context_is_refused_when_no_padded_plan_can_be_made(runtime, monkeypatch):
    def plan_stage(model, stage, capacities, *rest):
        if capacities:
            raise nnplug.ModelError("it is over a limit")
        return real(model, stage, capacities, *rest)

    real, model = pipeline.plan_stage, MODELS["runtime-operators"]
    monkeypatch.setattr(pipeline, "plan_stage", plan_stage)
    expected = steps(model, [250, 4, 2])
    with (network := load(runtime, model)).session() as session:
        follow(session, expected[:2])
        assert "over a limit" in network.plan.exact_reason
        with pytest.raises(nnplug.InputError, match="past the model's context"):
            session.run({"input_ids": np.int64([[5, 6, 7]])})
        follow(session, expected[2:])


def test_max_length_is_refused_where_there_are_no_tokens_to_count(runtime):
    with pytest.raises(nnplug.InputError, match="max_length counts"):
        load(runtime, graph("float[n] x", "y = Relu(x)")).session(max_length=8)


@on_each_model
def test_a_bad_step_is_refused_and_changes_nothing(runtime, model):
    expected, token = steps(model, [4, 1, 1, 1]), np.int64([[5]])
    bad = [
        ({"input_ids": token + decoders.VOCABULARY}, "not in the vocabulary"),
        ({"input_ids": token, "attention_mask": token}, "must cover 5 earlier tokens"),
        ({"input_ids": np.int64([[5], [6]])}, "batch of 2"),
        ({"input_ids": token[0]}, "has the shape"),
        ({}, "input_ids"),
    ]
    with (network := load(runtime, model)).session() as session:
        follow(session, expected[:2])
        for feed, message in bad:
            with pytest.raises(nnplug.InputError, match=message):
                session.run(feed)
        follow(session, expected[2:])
    assert stays_inside(network)


def products_plugin(before_each=lambda: None):
    """A plugin of API 1.0 with FullyConnected and BatchMatMul alone."""
    backend = spec.ArrayBackend("Products", api_version=spec.BackendVersion(1, 0))

    @backend.implements(spec.FullyConnected, dtypes=[spec.DataType.FLOAT32])
    def fully_connected(layer, x, weights, bias):
        before_each()
        return x @ weights.T + bias

    backend.implements(spec.BatchMatMul, dtypes=[spec.DataType.FLOAT32])(lambda _, a, b: a @ b)
    return backend


@pytest.mark.parametrize("backends", [["Products", "CpuRef"], ["CpuRef"]], ids=["parts", "whole"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(RuntimeError, nnplug.BackendError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_step_that_fails_after_writing_the_cache_can_be_repeated(
    runtime, backends, fault, raised
):
    model, countdown = MODELS["runtime-operators"], []

    def fail_when_due():
        if countdown and countdown.pop():
            raise fault

    runtime.register(products_plugin(fail_when_due))
    pins = {"FullyConnected": "Products"}
    network, expected = (
        runtime.load(as_source(model), backends, pins=pins),
        steps(model, [4] + [1] * 4),
    )
    with network.session() as session:
        for index, step in enumerate(expected):
            if index != 2:
                countdown += [True, False, False, False, False]
                with pytest.raises(raised):
                    session.run({"input_ids": step[0]["input_ids"] // 2})
            follow(session, [step])


def test_a_session_says_when_it_or_its_network_is_closed(runtime):
    model = MODELS["runtime-operators"]
    network, expected = load(runtime, model), steps(model, [3, 1, 1])
    first, second = network.session(), network.session()
    follow(first, expected), follow(second, expected)
    first.close()
    with pytest.raises(spec.Error, match="the session is closed"):
        follow(first, expected)
    network.close()
    for use in (lambda: follow(second, expected), network.session):
        with pytest.raises(spec.Error, match="the network is closed"):
            use()
    second.close()


def test_a_session_that_is_dropped_gives_its_context_back(runtime):
    model = MODELS["runtime-operators"]
    network = load(runtime, model)
    follow(network.session(), steps(model, [3, 1, 1]))
    gc.collect()
    assert network._loaded.plans.latest.retire()


@pytest.mark.slow
@pytest.mark.parametrize("through", ["run", "session"])
@pytest.mark.parametrize("plugin", ["Products", "FrozenArrays", "FrozenDevice", "FrozenCompiler"])
@on_each_model
def test_a_plugin_of_api_1_0_decodes_200_steps_on_few_shapes(runtime, model, plugin, through):
    runtime.register(products_plugin())
    network, plans = load(runtime, model, plugin), set()
    with network.session() as session:
        for feed, expected in steps(model, [5] + [1] * 200):
            if through == "run":
                assert_logits(network.run(feed), expected, feed)
            else:
                follow(session, [(feed, expected)])
            plans.add(network.plan)
    shapes = collections.defaultdict(set)
    for layer in (layer for plan in plans for layer in plan.layers if layer.backend == plugin):
        shapes[layer.name].add(tuple(tensor.shape for tensor in layer.node.inputs))
    assert len(plans) <= 12 and 0 < max(map(len, shapes.values())) <= 12


def test_positions_are_not_guessed_once_a_sliding_window_has_dropped_tokens(runtime):
    body = "t = Concat<axis=1>(past, position_ids) kept = Slice(t, $[-3], $[END], $[1]) y = Neg(t)"
    inputs = "int64[1, n] input_ids, int64[1, n] position_ids, int64[1, m] past"
    model, feed = (
        graph(inputs, body, "int64[] y, int64[1, k] kept"),
        {"input_ids": np.int64([[7, 7]])},
    )
    with load(runtime, model).session(carry={"kept": "past"}) as session:
        session.run(feed)
        assert session.run(feed)["y"].tolist() == [[0, -1, -2, -3]]
        with pytest.raises(nnplug.InputError, match="position_ids"):
            session.run(feed)
        results = session.run(feed | {"position_ids": np.int64([[4, 5]])})
    assert results["y"].tolist() == [[-1, -2, -3, -4, -5]]


def test_an_output_that_comes_out_empty_is_carried_as_empty(runtime):
    body = (
        "t = Concat<axis=1>(left, x) s = Shape<start=1>(t) r = Mod(s, $4) e = Sub(s, r) "
        "y = Slice(t, $[0], e, $[1]) rest = Slice(t, e, s, $[1])"
    )
    model = graph("float[1, n] x, float[1, m] left", body, "float[1, k] y, float[1, r] rest")
    signal = noise(1, 24)
    with load(runtime, model).session(carry={"rest": "left"}) as session:
        blocks = [session.run({"x": x})["y"] for x in np.split(signal, [6, 12, 19], 1)]
    np.testing.assert_array_equal(np.concatenate(blocks, 1), signal)


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"nothing": "input_ids"}, 'no output "nothing"'),
        ({"logits": "nothing"}, 'no input "nothing"'),
        ({"logits": "input_ids"}, "cannot be carried"),
    ],
)
def test_a_pair_that_cannot_be_carried_is_refused(runtime, carry, message):
    with pytest.raises(nnplug.InputError, match=message):
        load(runtime, MODELS["spelled-out"]).session(carry=carry)


@pytest.mark.parametrize("batch", [1, 3])
def test_silero_carries_its_state(runtime, batch):
    path = model_path("silero_vad.onnx")
    peer, state = OnnxRuntime(path), np.zeros((2, batch, 128), np.float32)
    with load(runtime, path).session(carry={"stateN": "state"}) as session:
        for seed in range(3):
            feed = {"input": noise(batch, 576, seed=seed) / 4, "sr": np.array(16000)}
            expected = peer.run(feed | {"state": state})
            state = expected.pop("stateN")
            assert_same(session.run(feed), expected)


def test_each_session_has_its_own_tflite_variables(runtime):
    data = (FROZEN / "1.0" / "running_sum.tflite").read_bytes()
    network = load(runtime, data)
    (x,) = network.inputs
    users = [(user, LiteRt(data)) for user in (network.session(), network, network.session())]
    for seed in range(7):
        (user, peer), feed = users[seed % 3], {x.name: noise(*x.shape, seed=seed)}
        assert_same(user.run(feed), peer.run(feed))
    users[0][0].reset()
    assert_same(users[0][0].run(feed), LiteRt(data).run(feed))
