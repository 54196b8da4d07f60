"""What the host itself costs, on a backend whose workloads do nothing."""

import time

import numpy as np
from engines import time_calls
from scaling import growth

import nnplug
import nnplug_spec as spec


class _EmptyWorkload(spec.IWorkload):
    def execute(self):
        pass

    def rebind(self, info):
        pass


class _EmptyWorkloadFactory(spec.IWorkloadFactory):
    def create_workload(self, layer, info):
        return _EmptyWorkload()


class _EmptyBackend(spec.IBackendInternal):
    def create_workload_factory(self, registry):
        return _EmptyWorkloadFactory()


_EMPTY = spec.BackendDeclaration(
    id="Empty",
    api_version=spec.BackendVersion(1, 0),
    layer_support=[spec.Supports(spec.Activation)],
    tensor_handle_factories=[spec.HOST_FACTORY_ID],
    create=_EmptyBackend,
)


def _chain(layers):
    builder = spec.GraphBuilder()
    x = builder.input("x", (1, 16))
    for _ in range(layers):
        x = builder.add(spec.Activation(function=spec.ActivationFunction.SIGMOID), x)
    return builder.build({"y": x})


def _load(graph, **arguments):
    return nnplug.load(graph, ["Empty"], plugins=[_EMPTY], strict=True, **arguments)


def _figure(name, value, unit, goal):
    return {"name": name, "value": float(value), "unit": unit, "goal": goal}


def overhead(rounds, seconds):
    """Time chains of 1 and 1,001 layers. The first is a run's cost, and the gap the layers'."""
    inputs, durations = {"x": np.zeros((1, 16), np.float32)}, {1: [], 1001: []}
    with _load(_chain(1)) as short, _load(_chain(1001)) as long:
        assert len(long.plan.graph.nodes) == 1001, "a pass has shortened the chain"
        for _ in range(rounds):
            durations[1] += time_calls(short.run, inputs, seconds)
            durations[1001] += time_calls(long.run, inputs, seconds)
    one, many = (1e6 * np.median(times) for times in durations.values())
    return [
        _figure("Each run", one, "us", 20),
        _figure("Each layer", (many - one) / 1000, "us", 1),
    ]


def planning(rounds, seconds):
    """Time the planning of 1,000 and of 10,000 layers, which should grow in proportion."""
    graphs = {layers: _chain(layers) for layers in (1000, 10000)}
    durations = {layers: [] for layers in graphs}
    for _ in range(min(rounds, 3)):
        for layers, graph in graphs.items():
            with _load(graph, lazy=True) as network:
                start = time.perf_counter()
                assert len(network.plan.graph.nodes) == layers, "a pass has shortened the chain"
                durations[layers].append(time.perf_counter() - start)
    small, large = map(np.median, durations.values())
    return [
        _figure("Planning 1,000 layers", small, "s", None),
        _figure("Planning 10,000 layers", large, "s", None),
        _figure("Planning, 10,000 over 1,000 layers", large / small, "x", 15),
    ]


def scaling(rounds, seconds):
    """Compare the cost of some work with that of ten times as much."""
    return [_figure(name, ratio, "x", 15) for name, ratio in growth(min(rounds, 3))]


def bandwidth(rounds, seconds):
    """What bounds decoding: numpy's product of a vector with a matrix far beyond the caches."""
    matrix, vector = np.ones((1 << 17, 2048), np.float32), np.ones(2048, np.float32)
    durations = time_calls(matrix.__matmul__, vector, rounds * seconds)
    return [_figure("Reading memory", matrix.nbytes / 1e9 / np.median(durations), "GB/s", None)]


MEASUREMENTS = {
    "host/bandwidth": bandwidth,
    "host/overhead": overhead,
    "host/planning": planning,
    "host/scaling": scaling,
}
