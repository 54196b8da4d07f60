"""Timing and profiling, against a clock that only the backend moves."""

import itertools
import json
import math
import time

import numpy as np
import pytest

import nnplug
from nnplug.profiling import profile, time_runs
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BackendDeclaration,
    BackendVersion,
    GraphBuilder,
    IBackendInternal,
    IBackendProfilingContext,
    IWorkload,
    IWorkloadFactory,
    OptimizationViews,
    Softmax,
    Supports,
)
from support.cli import nnplug as cli
from support.litert import noise
from support.mocks import mock_backend
from support.models import model_path

COST_MS = {"first": 2, "second": 5}
INPUTS = {"x": np.ones((1, 4), np.float32)}


class Machine:
    """A clock, and a backend whose queued work moves it."""

    def __init__(self):
        self.now = 0.0
        self.executed = 0
        self.profiler = None
        self.profilers_made = 0

    def load(self):
        builder, relu = GraphBuilder(), Activation(ActivationFunction.RELU)
        x = builder.add(relu, builder.input("x", (1, 4)), name="first")
        x = builder.add(Activation(ActivationFunction.TANH), x, name="second")
        graph = builder.build({"y": builder.add(Softmax(), x, name="last")})
        declaration = BackendDeclaration(
            id="Queued",
            api_version=BackendVersion(1, 0),
            layer_support=[Supports(Activation)],
            create=lambda setup: Backend(setup, self),
        )
        return nnplug.load(graph, ["Queued"], plugins=[declaration])


class Backend(IBackendInternal):
    def __init__(self, setup, machine):
        super().__init__(setup)
        self.machine = machine

    def create_workload_factory(self, registry):
        return Queue(self.machine)


class Queue(IWorkloadFactory):
    def __init__(self, machine):
        self.machine, self.pending = machine, []

    def create_workload(self, layer, info):
        info.outputs[0].map().fill(0)
        return Workload(self, COST_MS[info.node.name] / 1e3)

    def create_profiling_context(self):
        self.machine.profilers_made += 1
        return self.machine.profiler

    def synchronize(self):
        self.machine.now += sum(self.pending)
        self.machine.executed += len(self.pending)
        self.pending.clear()


class Workload(IWorkload):
    def __init__(self, queue, seconds):
        self.queue, self.seconds = queue, seconds

    def execute(self):
        self.queue.pending.append(self.seconds)


class Profiler(IBackendProfilingContext):
    def __init__(self, machine):
        self.machine = machine

    def device_seconds(self, workload):
        return workload.seconds

    def counters(self):
        return {"launches": self.machine.executed}


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(time, "perf_counter", lambda: machine.now)
    return machine


@pytest.fixture
def network(machine):
    with machine.load() as network:
        yield network


def test_whole_runs_are_timed_with_profiling_off_after_a_warmup(machine, network):
    timing = time_runs(network, INPUTS, runs=4, warmup=2)
    assert timing.samples_ms == pytest.approx([7] * 4)
    assert (machine.executed, machine.profilers_made) == (2 * (4 + 2), 0)


@pytest.mark.parametrize(("seconds", "runs"), [(0.1, 15), (0, 5)])
def test_with_no_count_runs_fill_the_time_and_are_at_least_five(network, seconds, runs):
    assert len(time_runs(network, INPUTS, seconds=seconds).samples_ms) == runs


def test_the_spread_is_given_as_percentiles():
    figures = nnplug.profiling.Timing(samples_ms=(*range(10, 0, -1), 100)).to_dict()
    assert figures == {
        "median_ms": 6,
        "min_ms": 1,
        "p10_ms": 2,
        "p90_ms": 10,
        "max_ms": 100,
        "runs": 11,
    }


@pytest.mark.parametrize("arguments", [{"runs": 0}, {"warmup": -1}, {"seconds": math.inf}])
def test_a_timing_that_could_not_end_well_is_refused(network, arguments):
    with pytest.raises(nnplug.Error, match="runs must be at least 1"):
        time_runs(network, INPUTS, **arguments)


def test_a_count_and_a_duration_together_are_refused(network):
    with pytest.raises(nnplug.Error, match="not both"):
        time_runs(network, INPUTS, runs=3, seconds=2)


def test_queued_work_is_charged_to_its_layer_even_with_no_device_times(network):
    result = profile(network, INPUTS, runs=3)
    times = {step.layers[0]: step.host_ms for step in result.workloads}
    assert times == pytest.approx(COST_MS | {"last": 0})
    totals = [(b.id, b.layers, round(b.host_ms, 6), b.device_ms) for b in result.backends]
    assert totals == [("Queued", 2, 7, None), ("CpuRef", 1, 0, None)]
    assert [(copy.tensor, copy.bytes) for copy in result.copies] == [("second", 16)]


def test_device_times_leave_the_queue_undisturbed_and_counters_are_per_run(machine, network):
    machine.profiler = Profiler(machine)
    result = profile(network, INPUTS, runs=3)
    assert [(step.host_ms, step.device_ms) for step in result.workloads[:2]] == [(0, 2), (0, 5)]
    queued = result.backends[0]
    assert (queued.host_ms, queued.device_ms) == pytest.approx((7, 7))
    assert queued.counters == {"launches": 2}


def test_profiling_leaves_no_clock_in_later_runs(network, monkeypatch):
    profile(network, INPUTS, runs=1)
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", None)
        assert network.run(INPUTS)["y"].tolist() == [[0.25] * 4]


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("counters", lambda: {"heat": math.nan}),
        ("device_seconds", lambda workload: "fast"),
        ("device_seconds", lambda workload: -1),
    ],
)
def test_a_faulty_profiler_is_named(machine, network, method, fault):
    machine.profiler = Profiler(machine)
    setattr(machine.profiler, method, fault)
    with pytest.raises(nnplug.BackendError, match=f"Queued.* failed in {method}"):
        profile(network, INPUTS)


def test_the_trace_has_a_track_for_the_host_the_device_and_each_counter(machine, network):
    machine.profiler = Profiler(machine)
    events = json.loads(json.dumps(profile(network, INPUTS, runs=2).to_trace()))["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    host, device = (
        [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == track]
        for track in tracks
    )
    assert [name.split()[0] for name in tracks.values()] == ["host", "Queued"]
    assert {("run 2", 7000, 7000), ("wait Queued", 0, 7000), ("copy second", 7000, 0)} < set(host)
    assert device[:3] == [("first", 0, 2000), ("second", 2000, 5000), ("first", 7000, 2000)]
    counters = [(e["name"], e["ts"], e["args"]) for e in events if e["ph"] == "C"]
    # A viewer draws each value up to the next, so the last run's needs one after it.
    values = {0: 2, 7000: 2, 14000: 0}
    assert counters == [("Queued launches", ts, {"per run": n}) for ts, n in values.items()]


def test_a_compiled_partition_is_not_drawn_as_its_first_layer():
    def whole(subgraph):
        return OptimizationViews().add_precompiled(subgraph, None)

    builder, relu = GraphBuilder(), Activation(ActivationFunction.RELU)
    x = builder.add(relu, builder.input("x", (1, 4)), name="first")
    graph = builder.build({"y": builder.add(Softmax(), x, name="last")})
    with nnplug.load(graph, ["Acme"], plugins=[mock_backend("Acme", optimize=whole)]) as network:
        events = profile(network, INPUTS, runs=1).to_trace()["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "execute"] == ["2 layers from first"]


@pytest.mark.parametrize(
    "read",
    [float, lambda us: int(1e3 * us), lambda us: round(1e3 * us)],
    ids=["float microseconds", "truncated nanoseconds", "rounded nanoseconds"],
)
def test_slices_nest_however_a_viewer_reads_their_times(machine, network, read):
    machine.profiler = Profiler(machine)
    machine.profiler.device_seconds = lambda workload: workload.seconds * 1.0371771
    open_slices = {}
    for event in profile(network, INPUTS, runs=200).to_trace()["traceEvents"]:
        assert event["ph"] in "MXC" and {"name", "pid"} <= set(event)
        if event["ph"] == "X":
            start, length = (read(event[key]) for key in ("ts", "dur"))
            ends = [end for end in open_slices.get(event["tid"], []) if end > start]
            assert length >= 0 and all(start + length <= end for end in ends)
            open_slices[event["tid"]] = [*ends, start + length]
    assert len(open_slices) == 2


def test_neither_timing_nor_profiling_advances_state():
    with nnplug.load(model_path("mnist_lstm_f32.tflite"), ["CpuRef"]) as network:
        inputs = {spec.name: noise(1, *spec.shape[1:]) / 8 for spec in network.inputs}
        (first,), (second,) = network.run(inputs).values(), network.run(inputs).values()
        assert not np.array_equal(first, second)
        network.reset_state()
        network.run(inputs)
        time_runs(network, inputs, runs=1, warmup=1)
        profile(network, inputs, runs=1)
        np.testing.assert_array_equal(*network.run(inputs).values(), second)


def test_bench_times_opencl_by_its_events_and_writes_a_trace(tmp_path):
    trace, model = tmp_path / "trace.json", model_path("resnet8_f32.tflite")
    flags = ["--backends", "OpenCL", "--pin", "Softmax=CpuRef", "--runs", 3, "--trace", trace]
    document = cli("bench", model, *flags, "--json").json
    assert 0 < document["min_ms"] <= document["median_ms"] <= document["max_ms"]
    on_opencl = [
        layer for layer in document["profile"]["workloads"] if layer["backend"] == "OpenCL"
    ]
    assert sum(layer["types"][0] == "Convolution2d" for layer in on_opencl) == 9
    assert all(layer["device_ms"] > 0 for layer in on_opencl)
    events = json.loads(trace.read_text())["traceEvents"]
    on_device = [event for event in events if event["ph"] == "X" and event["tid"] == 2]
    assert len(on_device) == 3 * len(on_opencl)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(on_device))


def test_bench_shows_the_slowest_layers_and_says_that_there_are_more():
    model = model_path("resnet8_f32.tflite")
    result = cli("bench", model, "--backends", "CpuRef", "--runs", 2, "--top", 3)
    assert "the median of 2 runs" in result.stdout and "the slowest 3 of 22" in result.stdout
