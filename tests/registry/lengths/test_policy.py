"""Which runs get a padded plan and which an exact one, and what the plans share."""

import gc
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.litert import noise
from support.mocks import Memory, mock_backend
from support.open_graphs import CASES, EITHER, graph
from support.padding import Pair, assert_same, feed_for

SOFTMAX = graph("float[n, 4] x", "t = Relu(x) y = Softmax<axis=0>(t)")
RELU = graph("float[n, 4] x", "y = Relu(x)")
STRETCH = graph("float[b, 1, n] x", 'y = Resize<mode="linear">(x, , $[1.0, 1, 1.5])')
WEIGHTS = noise(256, 256)
DENSE = graph("float[n, 256] x", "y = Gemm(x, w)", w=WEIGHTS)


@pytest.fixture
def runtime():
    with nnplug.Runtime() as runtime:
        yield runtime


def test_the_first_shape_is_exact_and_stays_so(runtime):
    pair = Pair(runtime, SOFTMAX)
    assert [pair.check(n=n).capacities for n in (5, 6, 5, 9)] == [{}, {"n": 8}, {}, {"n": 16}]


def test_a_shape_given_at_load_keeps_its_exact_plan(runtime):
    pair = Pair(runtime, SOFTMAX, shapes={"x": (7, 4)}, max_plans=2)
    for n in (5, 6, 9, 20):
        pair.check(n=n)
    assert pair.check(n=7).capacities == {}


def test_lengths_from_5_to_128_take_few_plans(runtime):
    pair = Pair(runtime, SOFTMAX, max_plans=64)
    assert len({pair.check(n=n) for n in range(5, 129)}) <= 9


def test_padding_can_be_switched_off(runtime):
    pair = Pair(runtime, SOFTMAX, optimizations=nnplug.Optimizations(padding=False))
    assert not any(pair.check(n=n).capacities for n in range(3, 9))


def test_an_output_buffer_has_the_true_shape(runtime):
    pair = Pair(runtime, SOFTMAX)
    pair.check(n=3)
    feed, buffer = {"x": noise(6, 4)}, np.zeros((6, 4), np.float32)
    results = pair.network.run(feed, {"y": buffer})
    assert results["y"] is buffer and pair.network.plan.capacities
    assert_same(results, pair.peer.run(feed))
    assert not any(transfer.imported for transfer in results.transfers)
    with pytest.raises(nnplug.InputError, match=r"\[8, 4\]"):
        pair.network.run(feed, {"y": np.zeros((8, 4), np.float32)})


def test_a_later_run_changes_neither_results_nor_inputs(runtime):
    pair = Pair(
        runtime, graph("float[n, 4] x", "y = Identity(x) z = Neg(x)", "float[] y, float[] z")
    )
    feeds = [{"x": noise(n, 4)} for n in (3, 8, 6, 7)]
    for feed, results in [(feed, pair.network.run(feed)) for feed in feeds]:
        assert_same(results, pair.peer.run({"x": noise(*feed["x"].shape)}))
        assert not np.shares_memory(results["y"], feed["x"])


def test_a_buffer_is_imported_at_the_true_shape_of_the_last_run(runtime):
    pair = Pair(runtime, SOFTMAX)
    pair.check(n=3), pair.check(n=6)
    x = noise(6, 4)
    results = pair.network.run({"x": pair.network.import_buffer("x", x)})
    assert results.transfers and all(transfer.imported for transfer in results.transfers)
    assert_same(results, pair.peer.run({"x": x}))


def test_plan_for_gives_true_shapes_though_runs_are_padded(runtime):
    pair = Pair(runtime, SOFTMAX)
    for n in (3, 6, 7, 12):
        pair.check(n=n)
        assert pair.network.plan_for({"x": noise(n, 4)}).graph.inputs[0].shape == (n, 4)
    assert pair.network.plan.capacities


@pytest.mark.parametrize("options", [{"strict": True}, {"pins": {"y": "Npu"}}])
def test_a_backend_that_must_take_the_masks_and_cannot_gets_exact_plans(runtime, options):
    runtime.register(mock_backend("Npu"))
    model = graph("float[n, 4] x", "y, z = Split<num_outputs=2>(x)", "float[] y, float[] z")
    pair = Pair(runtime, model, backends=["Npu"], **options)
    for n in (3, 5, 6):
        plan = pair.check(n=n)
        assert {layer.backend for layer in plan.layers} == {"Npu"}
    assert not plan.capacities and "(Gather)" in plan.exact_reason


def test_a_layer_that_cannot_be_padded_is_named_and_warned_of_once(runtime):
    pair = Pair(runtime, STRETCH)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plans = [pair.check(b=1, n=n) for n in range(4, 24, 2)]
    assert plans[0].exact_reason is None
    assert all("y (Resize) cannot be padded" in plan.exact_reason for plan in plans[1:])
    assert [warning.category for warning in caught] == [nnplug.ReplanningWarning]
    assert "y (Resize)" in str(caught[0].message)


def test_the_other_lengths_are_still_padded(runtime):
    pair = Pair(runtime, STRETCH)
    pair.check(b=2, n=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plans = [pair.check(b=b, n=6) for b in (3, 5, 9, 17)]
    assert [plan.capacities for plan in plans] == [{"b": b} for b in (4, 8, 16, 24)]


def test_a_length_that_the_model_singles_out_does_not_stop_the_padding_of_others(runtime):
    body = f"s = Shape<start=1>(x) c = Equal(s, $6) y = {EITHER}(c)"
    pair = Pair(runtime, graph("float[b, n] x", body))
    runs = [(2, 5), (3, 6), (5, 6), (9, 6), (3, 7)]
    capacities = [pair.check(b=b, n=n).capacities for b, n in runs]
    assert capacities == [{}, {"b": 4}, {"b": 8}, {"b": 16}, {"b": 4, "n": 8}]


def test_bad_inputs_are_refused_and_leave_no_mark(runtime):
    pair = Pair(runtime, graph("float[n, 4] x, float[m, 4] z", "y = Add(x, z)"))

    def refuse(*shapes):
        with pytest.raises((nnplug.InputError, nnplug.ModelError)):
            pair.network.run({name: noise(*s) for name, s in zip("xz", shapes, strict=True)})

    refuse((3, 5), (3, 5))
    assert pair.check(n=3, m=3).capacities == {}
    for n in range(4, 10):
        refuse((n, 4), (n + 7, 4))
    assert pair.check(n=1, m=1).exact_reason is None
    assert pair.check(n=6, m=6).capacities
    refuse((6, 5), (6, 5))
    refuse((6, 4), (7, 4))


def test_a_length_past_a_table_is_refused_as_it_is_without_padding(runtime):
    pair = Pair(runtime, CASES["slice-of-a-table"].model)
    assert [pair.check(b=1, n=n).capacities for n in (5, 18, 19)] == [{}, {"n": 24}, {"n": 24}]
    with pytest.raises(nnplug.ModelError, match="do not broadcast"):
        pair.network.run(feed_for(pair.network, b=1, n=22))
    pair.check(b=1, n=21)
    assert pair.check(b=1, n=20).capacities


def test_an_empty_input_is_right_between_padded_ones(runtime):
    pair = Pair(runtime, CASES["concat"].model)
    for n, m in [(3, 5), (6, 9), (0, 9), (6, 0), (1, 1), (7, 10)]:
        pair.check(b=2, n=n, m=m)


def test_a_small_integer_input_that_decides_a_shape_is_padded_too(runtime):
    body = "t = Range($0, k, $1) f = Cast<to=1>(t) u = Mul(f, x) y = Softmax(u)"
    pair = Pair(runtime, graph("float[1] x, int64 k", body))
    plans = [pair.check({"k": np.array(k)}) for k in (3, 9, 12, 16, 1, 0, -2, 11)]
    assert plans[1].capacities and plans[1] is plans[2] is plans[3] is plans[-1]


def test_a_padded_plan_beyond_the_limits_gives_way_to_the_exact_one(runtime, monkeypatch):
    pair = Pair(runtime, RELU, limits=nnplug.Limits(tensor_bytes=14 * 16))
    pair.check(n=3)
    assert "the padded plan failed" in pair.check(n=12).exact_reason
    assert pair.check(n=7).capacities
    monkeypatch.setattr("nnplug.pipeline.trace_model", None)  # Another trace would fail alike.
    assert not pair.check(n=13).capacities


def relu_plugin(when=lambda node: True):
    backend = spec.ArrayBackend("Relu")
    backend.implements(spec.Activation, when=when)(lambda _, x: np.maximum(x, 0))
    return backend


def test_a_capacity_that_no_backend_takes_leaves_the_smaller_ones_padded(runtime):
    runtime.register(relu_plugin(lambda node: node.output.shape[0] <= 14))
    pair = Pair(runtime, RELU, backends=["Relu"], strict=True)
    assert [pair.check(n=n).capacities for n in (3, 13, 7)] == [{}, {}, {"n": 8}]


@pytest.mark.filterwarnings("ignore::nnplug.ReplanningWarning")
@pytest.mark.parametrize(("failures", "capacities"), [(2, {"n": 16}), (3, {})])
def test_a_capacity_that_a_backend_fails_on_is_tried_three_times(runtime, failures, capacities):
    due = [RuntimeError("the driver is busy")] * failures

    def takes(node):
        if node.output.shape[0] == 16 and due:
            raise due.pop()
        return True

    runtime.register(relu_plugin(takes))
    pair = Pair(runtime, RELU, backends=["Relu"])
    assert [pair.check(n=n).capacities for n in (3, 9, 10, 11, 12)][-1] == capacities


def test_threads_get_right_answers_while_their_plans_are_evicted(runtime):
    pair = Pair(runtime, SOFTMAX, max_plans=2, max_contexts=2)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: pair.check(n=n), [2 + 37 * i % 90 for i in range(90)]))


def dense_backend(prepare):
    """A 1.0 plugin. `prepare(info)` returns a function from the input to the output."""

    class Workload(spec.IWorkload):
        def __init__(self, info):
            self.info, self.compute = info, prepare(info)

        def execute(self):
            self.info.outputs[0].map()[...] = self.compute(self.info.inputs[0].map())

    class Factory(spec.IWorkloadFactory):
        def create_workload(self, layer, info):
            return Workload(info)

    class Backend(spec.IBackendInternal):
        def create_workload_factory(self, registry):
            return Factory()

    return spec.BackendDeclaration(
        id="Dense",
        api_version=spec.BackendVersion(1, 0),
        layer_support=[spec.Supports(spec.FullyConnected)],
        tensor_handle_factories=[spec.HOST_FACTORY_ID],
        create=Backend,
    )


def weights_seen(runtime, get):
    seen = []

    def prepare(info):
        seen.append(weights := get(info))
        return lambda x: x @ weights

    runtime.register(dense_backend(prepare))
    pair = Pair(runtime, DENSE, backends=["Dense"])
    assert len({pair.check(n=n, tolerance=1e-3) for n in (3, 6, 12, 20)}) == len(seen) == 4
    return {weights.ctypes.data for weights in seen}


def _transposed(info):
    return info.node.inputs[1].value.T.copy()


@pytest.mark.parametrize(
    "get",
    [
        lambda info: info.inputs[1].map().T,
        lambda info: info.shared("weights", lambda: _transposed(info)),
        lambda info: info.packed(info.node.inputs[1:2], "weights", lambda: _transposed(info)),
    ],
    ids=["constant", "shared", "packed"],
)
def test_a_networks_plans_hold_one_copy_of_the_weights(runtime, get):
    assert len(weights_seen(runtime, get)) == 1


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array]])
def test_a_shared_value_that_depends_on_shapes_stays_with_its_shape(runtime, wrap):
    def prepare(info):
        rows = info.shared("rows", lambda: wrap(np.arange(info.node.inputs[0].shape[0])))
        return lambda x: x[np.ravel(rows)] @ WEIGHTS

    runtime.register(dense_backend(prepare))
    pair = Pair(runtime, DENSE, backends=["Dense"])
    for n in (3, 6, 12, 4, 7):
        pair.check(n=n, tolerance=1e-3)


def test_a_shared_view_of_one_plans_memory_is_given_to_no_other(runtime):
    def prepare(info):
        view = info.inputs[0].map()[:0]
        assert info.shared("view", lambda: view) is view
        return lambda x: x @ WEIGHTS

    runtime.register(dense_backend(prepare))
    pair = Pair(
        runtime,
        graph("float[n, 256] x", "t = Abs(x) y = Gemm(t, w)", w=WEIGHTS),
        backends=["Dense"],
    )
    for n in (3, 6, 12):
        pair.check(n=n, tolerance=1e-3)


@pytest.mark.filterwarnings("ignore::nnplug.ReplanningWarning")
@pytest.mark.parametrize(
    "model", [SOFTMAX, pytest.param(STRETCH, marks=pytest.mark.slow)], ids=["padded", "exact"]
)
def test_memory_stays_flat_over_many_lengths(runtime, model):
    network = Pair(runtime, model, max_plans=2).network

    def held_after(lengths):
        for n in lengths:
            network.run(feed_for(network, b=1, n=n))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(range(130, 140)) + held_after(range(140, 170)) < 50_000
    finally:
        tracemalloc.stop()


def test_closing_frees_all_that_the_padded_plans_allocated(runtime):
    live = set()
    runtime.register(mock_backend("Npu", [Memory("Npu/Memory")], live=live))
    model = graph("float[n, 4] x", "t = Add(x, k) y = Softmax<axis=0>(t)", k=noise(4))
    pair = Pair(runtime, model, backends=["Npu"], max_plans=2)
    with np.errstate(invalid="ignore"):
        assert [bool(pair.check(n=n).capacities) for n in (3, 6, 12, 20)] == [0, 1, 1, 1]
    assert live
    pair.network.close()
    assert not live
