"""Placement by time, on a clock that only the backends advance."""

import itertools
import random
import types

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.execution import stopwatch
from nnplug.planning.assignment import Costs, Flow, Link, quickest
from support import mocks

X = np.array([-1, 2], np.float32)


def random_costs(seed, backends):
    rng, names = random.Random(seed), "abcdef"
    operators = {
        name: {id: rng.random() for id in backends if id == backends[0] or rng.random() < 0.8}
        for name in names
    }
    pairs = [pair for pair in itertools.combinations([None, *names], 2) if rng.random() < 0.3]
    flows = [Flow(a, b, rng.randrange(100)) for a, b in pairs]
    return Costs(
        operators, flows, {id: Link(rng.random() / 9, rng.random() / 900) for id in backends}
    )


@pytest.mark.parametrize(("backends", "slack"), [("AB", 1 + 1e-6), ("ABC", 2)])
def test_the_assignment_is_the_optimum_for_two_backends_and_within_its_bound_for_more(
    backends, slack
):
    for seed in range(20):
        costs = random_costs(seed, backends)
        every = (
            dict(zip(costs.operators, ids, strict=True))
            for ids in itertools.product(*costs.operators.values())
        )
        found = quickest(costs, dict.fromkeys(costs.operators, "A"))
        assert costs.predict(found) <= slack * min(map(costs.predict, every))


class Clock:
    def __init__(self):
        self.now, self.executed, self.slowness = 0.0, 0, 1.0

    def perf_counter(self):
        self.now += 1e-7
        return self.now

    def backend(self, id, first_ms, second_ms, copy_ms=0, compiles=False):
        """A backend that takes so long over each layer of the first half, and of the second."""
        clock = self

        class Log:
            def append(self, entry):
                clock.executed += 1
                for name in parts.get(entry[0], [entry[0]]):
                    ms = first_ms if name.startswith("first") else second_ms
                    clock.now += 1e-3 * ms * clock.slowness

        def whole(subgraph):
            parts[subgraph.nodes[0].name] = [node.name for node in subgraph.nodes]
            return spec.OptimizationViews().add_precompiled(subgraph, None)

        parts = {}
        memory = mocks.Memory(f"{id}/Own", mappable=False, copyable=True)
        self.copy_ms = getattr(self, "copy_ms", {}) | {memory.id: copy_ms}
        return mocks.mock_backend(id, [memory], log=Log(), optimize=whole if compiles else None)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=clock.perf_counter))
    monkeypatch.setattr(stopwatch, "_SECONDS", 0)
    for copy in (mocks.Handle.copy_in_from, mocks.Handle.copy_out_to):

        def timed(handle, array, copy=copy):
            clock.now += 1e-3 * clock.copy_ms[handle.factory.id]
            copy(handle, array)

        monkeypatch.setattr(mocks.Handle, copy.__name__, timed)
    return clock


def load(runtime, backends=("Acme", "Other"), size=2, strict=True, **more):
    builder = spec.GraphBuilder()
    y = builder.input("x", [size])
    for name in ("first1", "first2", "second1", "second2"):
        y = builder.add(spec.ElementwiseUnary(spec.UnaryOperation.NEG), y, name=name)
    switches = nnplug.Optimizations(simplify=False)
    graph = builder.build({"y": y})
    return runtime.load(
        graph, backends, placement="measured", strict=strict, optimizations=switches, **more
    )


def homes(network):
    assert np.array_equal(network.run({"x": X})["y"], X)
    return "".join(layer.backend[0] for layer in network.plan.layers)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("acme", "expected"),
    [
        ((1, 9, 0), "AAOO"),  # Each backend gets the half that it is quicker at.
        ((1, 9, 20), "OOOO"),  # The copies outweigh the gain.
        ((4, 4, 0), "AAAA"),
        ((5.05, 5.05, 0), "AAAA"),  # The difference is within the noise.
    ],
)
def test_the_quickest_plan_wins(clock, acme, expected, compiles):
    plugins = [clock.backend("Acme", *acme, compiles), clock.backend("Other", 5, 5)]
    with nnplug.Runtime(plugins=plugins) as runtime:
        assert homes(load(runtime)) == expected


@pytest.mark.parametrize("order", [("Acme", "Other"), ("Other", "Acme")])
def test_a_quicker_backend_wins_though_it_needs_halves_widened(clock, order):
    def plugin(id, ms, dtype):
        def negate(layer, x):
            clock.now += 1e-3 * ms
            return -x

        backend = spec.ArrayBackend(id)
        backend.implements(spec.ElementwiseUnary, dtypes=[dtype])(negate)
        backend.implements(spec.Cast, dtypes=spec.DataType)(lambda cast, x: x.astype(cast.to.numpy))
        return backend

    builder = spec.GraphBuilder()
    x = builder.input("x", [2], spec.DataType.FLOAT16)
    graph = builder.build({"y": builder.add(spec.ElementwiseUnary(spec.UnaryOperation.NEG), x)})
    plugins = [plugin("Acme", 1, spec.DataType.FLOAT32), plugin("Other", 5, spec.DataType.FLOAT16)]
    with nnplug.load(graph, order, plugins=plugins, strict=True) as network:
        assert "Acme" not in network.plan.backends
    with nnplug.load(graph, order, plugins=plugins, placement="measured", strict=True) as network:
        assert "Acme" in network.plan.backends


def test_a_slow_spell_during_one_backends_timing_does_not_decide(clock):
    def slow_for_the_second(done, total):
        clock.slowness = 2.0 if (done, total) == (1, 3) else 1.0

    plugins = [clock.backend("Acme", 6, 6), clock.backend("Other", 5, 5)]
    with nnplug.Runtime(plugins=plugins) as runtime:
        assert homes(load(runtime, progress=slow_for_the_second)) == "OOOO"


def test_the_reason_is_in_time(clock):
    plugins = [clock.backend("Acme", 0.1, 0.1, 0.55), clock.backend("Other", 0.225, 0.225)]
    with nnplug.Runtime(plugins=plugins) as runtime:
        [reason] = {layer.declined["Acme"] for layer in load(runtime).plan.layers}
    assert reason == "Acme would take 0.4 ms, and its copies 1.1 ms; Other takes 0.9 ms"


def test_pins_hold_and_only_strict_keeps_out_the_reference(clock):
    plugins = [clock.backend("Acme", 9, 9), clock.backend("Other", 5, 5)]
    with nnplug.Runtime(plugins=plugins) as runtime:
        assert homes(load(runtime, pins={"second1": "Acme"})) == "OOAO"
        assert homes(load(runtime, strict=False)) == "CCCC"  # This clock stands still for CpuRef.
        with pytest.raises(nnplug.Error, match='"preference" or "measured"'):
            runtime.load(b"", placement="quickest")


def test_a_layer_that_the_quicker_backend_declines_stays_though_its_operator_moves(clock):
    quick = attrs.evolve(clock.backend("Other", 1, 1), layer_support=[spec.Supports(spec.Softmax)])
    builder = spec.GraphBuilder()
    y = builder.add(spec.ElementwiseUnary(spec.UnaryOperation.NEG), builder.input("x", [2]))
    graph = builder.build({"y": builder.add(spec.Softmax(), y)})
    nodes = [attrs.evolve(node, origin="operator") for node in graph.nodes]
    with nnplug.Runtime(plugins=[clock.backend("Acme", 9, 9), quick]) as runtime:
        model = spec.Graph(nodes, graph.inputs, graph.outputs)
        network = runtime.load(model, ["Acme", "Other"], placement="measured", strict=True)
        assert [layer.backend for layer in network.plan.layers] == ["Acme", "Other"]


def test_timings_are_kept_by_shape_and_progress_is_shown(clock):
    plugins = [clock.backend("Acme", 1, 9), clock.backend("Other", 5, 5)]
    with nnplug.Runtime(plugins=plugins) as runtime:
        shown = []
        load(runtime, progress=lambda *counts: shown.append(counts))
        assert shown[:4] == [(0, 3), (1, 3), (2, 3), (3, 3)]
        before = clock.executed
        again = load(runtime)
        assert clock.executed == before and homes(again) == "AAOO"
        before = clock.executed
        load(runtime, size=3)
        assert clock.executed > before


def test_installed_backends_are_not_timed_again_by_another_runtime(tmp_path, monkeypatch):
    plans = []
    for _ in range(2):
        with nnplug.Runtime(cache_folder=tmp_path) as runtime:
            plans.append(homes(load(runtime, ["OnnxRuntime", "CpuRef"])))
        monkeypatch.setattr(stopwatch.Stopwatch, "time", None)
    assert plans[0] == plans[1]
