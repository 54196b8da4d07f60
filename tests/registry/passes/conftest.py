"""Runs a graph on CpuRef exactly as it stands: loading it would apply the passes under test."""

import numpy as np
import pytest

import nnplug
from nnplug.passes.simplify import simplify


class Interpreter:
    def __init__(self, reference):
        self._reference = reference
        self.evaluate = reference.fold

    def run(self, graph, feeds):
        values = {tensor: feeds[tensor.name] for tensor in graph.inputs}
        for node in graph.nodes:
            results = self._reference.run(node, [values.get(t, t.value) for t in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return {name: values.get(tensor, tensor.value) for name, tensor in graph.outputs.items()}

    def feeds(self, graph):
        rng = np.random.default_rng(0)
        return {tensor.name: _sample(tensor.info, rng) for tensor in graph.inputs}

    def assert_equivalent(self, before, after, tolerance=2e-5):
        """The graphs have the same inputs, and the same outputs on seeded data."""
        assert after.inputs == before.inputs
        assert [(name, tensor.info) for name, tensor in after.outputs.items()] == [
            (name, tensor.info) for name, tensor in before.outputs.items()
        ]
        feeds = self.feeds(before)
        actual = self.run(after, feeds)
        for name, expected in self.run(before, feeds).items():
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
            allowed = tolerance * scale if before.outputs[name].dtype.is_float else 0
            pair = (values.astype(float) for values in (actual[name], expected))
            np.testing.assert_allclose(*pair, rtol=0, atol=allowed, err_msg=name)


def _sample(info, rng):
    dtype = info.dtype.numpy
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, info.shape, dtype, True)
    return np.asarray(rng.normal(0, 2, info.shape)).astype(dtype)


@pytest.fixture(scope="session")
def reference():
    with nnplug.Runtime() as runtime:
        yield Interpreter(runtime._registry.reference())


@pytest.fixture(scope="session")
def weights():
    return lambda *shape: np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


@pytest.fixture(scope="session")
def simplified(reference):
    """Simplify a builder's graph, check that it means the same, and return the result."""

    def run(builder, *outputs):
        before = builder.build({f"output {i}": tensor for i, tensor in enumerate(outputs)})
        after = simplify(before, reference.evaluate)
        reference.assert_equivalent(before, after)
        assert simplify(after, reference.evaluate) is after
        return after

    return run
