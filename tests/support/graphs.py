"""Small graphs for testing the host, by hand and at random."""

import functools

import numpy as np
from hypothesis import strategies as st

import nnplug
import nnplug.plugins.discovery
import nnplug.runtime
import nnplug_spec as spec
from nnplug.graphs.model import GraphModel
from nnplug.graphs.signature import TensorSpec
from support.mocks import compute

RELU = spec.Activation(spec.ActivationFunction.RELU)
NEG = spec.ElementwiseUnary(spec.UnaryOperation.NEG)
ADD = spec.ElementwiseBinary(spec.BinaryOperation.ADD)
SUB = spec.ElementwiseBinary(spec.BinaryOperation.SUB)

AS_WRITTEN = nnplug.Optimizations(simplify=False)


@functools.cache
def _runtime():
    return nnplug.Runtime()


def reference_backend():
    """CpuRef, ready to compute single layers."""
    return _runtime()._registry.reference()


def chain(*layers, shape=(2, 8)):
    """x -> l0 -> l1 -> ... -> y"""
    builder = spec.GraphBuilder()
    tensor = builder.input("x", shape)
    for index, layer in enumerate(layers):
        tensor = builder.add(layer, tensor, name=f"l{index}")
    return builder.build({"y": tensor})


def split(builder, tensor, axis, lengths, name="split"):
    views = spec.ViewsDescriptor.along(tensor.shape, axis, lengths)
    return builder.add_many(spec.Splitter(views), tensor, name=name)


def random_inputs(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {t.name: rng.standard_normal(t.shape).astype(t.dtype.numpy) for t in graph.inputs}


def evaluate(graph, inputs):
    """The graph's meaning, by plain numpy with no planner in the way."""
    values = {tensor: inputs[tensor.name] for tensor in graph.inputs}
    for node in graph.nodes:
        results = compute(node, [values.get(tensor, tensor.value) for tensor in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return {name: values.get(tensor, tensor.value) for name, tensor in graph.outputs.items()}


def assert_computes(network, graph, seeds=(0, 1)):
    for seed in seeds:
        inputs = random_inputs(graph, seed)
        results, expected = network.run(inputs), evaluate(graph, random_inputs(graph, seed))
        assert list(results) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(results[name], array, rtol=1e-5, atol=1e-7, err_msg=name)
        for name, array in random_inputs(graph, seed).items():
            np.testing.assert_array_equal(inputs[name], array, "an input was written")


def placement(network):
    return {layer.name: layer.backend for layer in network.plan.layers}


@functools.cache
def _discovered():
    return nnplug.plugins.discovery.discover()


def quick_runtime(*plugins):
    """A runtime that skips scanning the installed distributions, for tests that make thousands."""
    original, nnplug.runtime.discover = nnplug.runtime.discover, lambda folders: _discovered()
    try:
        return nnplug.Runtime(plugins=plugins)
    finally:
        nnplug.runtime.discover = original


@st.composite
def graphs(draw, max_layers=12):
    """Graphs rich in fan-out, views, shared constants and outputs that are read again."""
    builder = spec.GraphBuilder()
    tensors = [builder.input(f"x{i}", (4, 2, 4)) for i in range(draw(st.integers(1, 2)))]
    constant = builder.constant(np.arange(32, dtype=np.float32).reshape(4, 2, 4))

    def pick(among):
        recent = among[-3:] if draw(st.booleans()) else among
        return draw(st.sampled_from(recent))

    for index in range(draw(st.integers(1, max_layers))):
        x, name = pick(tensors), f"n{index}"
        axis = draw(st.integers(0, 2))
        kind = draw(st.sampled_from(["relu", "neg", "add", "sub", "reshape", "split", "concat"]))
        if kind in ("add", "sub"):
            other = pick([t for t in [constant, *tensors] if t.shape == x.shape])
            tensors.append(builder.add(ADD if kind == "add" else SUB, x, other, name=name))
        elif kind == "reshape":
            shape = draw(st.permutations(x.shape))
            tensors.append(builder.add(spec.Reshape(shape), x, name=name))
        elif kind == "split" and x.shape[axis] > 1:
            first = draw(st.integers(1, x.shape[axis] - 1))
            tensors += split(builder, x, axis, [first, x.shape[axis] - first], name)
        elif kind == "concat":
            rest = np.delete(x.shape, axis).tolist()
            fitting = [t for t in [constant, *tensors] if np.delete(t.shape, axis).tolist() == rest]
            tensors.append(builder.add(spec.Concat(axis), x, pick(fitting), name=name))
        else:
            tensors.append(builder.add(RELU if kind == "relu" else NEG, x, name=name))
    outputs = [tensors[-1], *draw(st.lists(st.sampled_from(tensors), max_size=3))]
    # The host drops dead layers, and tests pin every layer by name.
    nodes = builder.build({}).nodes
    read = {*outputs, *(tensor for node in nodes for tensor in node.inputs)}
    outputs += [node.output for node in nodes if read.isdisjoint(node.outputs)]
    return builder.build({f"y{i}": tensor for i, tensor in enumerate(outputs)})


class AnyBatch(GraphModel):
    """A model that negates a batch of any size."""

    def __init__(self):
        super().__init__(chain(NEG))
        self.inputs = (TensorSpec("x", ("batch", 8), spec.DataType.FLOAT32),)

    def translate(self, builder, inputs):
        return {"y": builder.add(NEG, inputs["x"])}
