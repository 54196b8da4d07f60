"""How processor time and peak memory grow at ten times the layers, the batch and the plugins."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import nnplug
import nnplug_spec as spec

_PLUGIN = """
from nnplug_spec import ArrayBackend, Softmax
backend = ArrayBackend()
backend.implements(Softmax)(lambda layer, x: x)
"""


def _residual_network(layers, batch, side):
    """NCHW blocks with a skip connection from the first to all, which is hard on partitioning."""
    builder, first = spec.GraphBuilder(), None
    x = builder.input("x", (batch, 8, side, side))
    convolution = spec.Convolution2d(kernel=1, data_layout=spec.DataLayout.NCHW)
    weights, bias = np.full((8, 1, 1, 8), 0.1, np.float32), np.zeros(8, np.float32)
    for _ in range(layers // 5):
        y = builder.add(convolution, x, weights, bias)
        y = builder.add(spec.Activation(spec.ActivationFunction.RELU), y)
        y = builder.add(spec.ElementwiseBinary(spec.BinaryOperation.ADD), y, x)
        first = first or y
        y = builder.add(spec.Softmax(axis=1), y)
        x = builder.add(spec.ElementwiseBinary(spec.BinaryOperation.MUL), y, first)
    return builder.build({"y": x})


def _layers(count):
    """Plan, bind and run once, on a backend that wants NHWC and leaves much to CpuRef."""
    graph, backend = _residual_network(count, 1, 4), spec.ArrayBackend("Nhwc")
    backend.implements(spec.Convolution2d)(lambda layer, x, w, b: x @ w[:, 0, 0].T + b)

    def work():
        with nnplug.load(graph, ["Nhwc"], plugins=[backend]) as network:
            network.run({"x": np.ones(graph.inputs[0].shape, np.float32)})

    return work


def _batch(count):
    graph = _residual_network(20, count, 64)

    def work():
        with nnplug.load(graph, ["CpuRef"]) as network:
            for _ in range(5):
                network.run({"x": np.ones(graph.inputs[0].shape, np.float32)})

    return work


def _plugins(count):
    """Discover and create every plugin. Their modules are imported by the first round."""
    folder = tempfile.TemporaryDirectory()
    for name in (f"scaling_{count}_{index}" for index in range(count)):
        (project := Path(folder.name, name)).mkdir()
        (project / f"{name}.py").write_text(_PLUGIN)
        (project / "pyproject.toml").write_text(
            f'[project]\nname = "{name}"\n'
            f'[project.entry-points."nnplug.api.1.0"]\n{name} = "{name}"'
        )

    def work():
        with nnplug.Runtime(plugin_folders=[folder.name]) as runtime:
            ours = [entry for entry in runtime._registry.entries if entry.id.startswith("scaling")]
            assert [runtime._registry.status(entry).status for entry in ours] == ["ready"] * count

    return work


def _cost(work, rounds):
    durations = []
    for _ in range(rounds):
        start = time.process_time()
        work()
        durations.append(time.process_time() - start)
    tracemalloc.start()
    try:
        work()
        return min(durations), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(rounds):
    """Yield a name and a ratio for each kind of growth."""
    for what, make, small in [
        ("layers", _layers, 1000),
        ("batch", _batch, 4),
        ("plugins", _plugins, 50),
    ]:
        before, after = (_cost(make(count), rounds) for count in (small, 10 * small))
        for measure, less, more in zip(("Time", "Peak memory"), before, after, strict=True):
            yield f"{measure}, {what} {10 * small:,} over {small:,}", more / less
