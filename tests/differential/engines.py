"""The ways in which nnplug runs a model, and the comparison of each with the peer."""

import attrs
import numpy as np

import nnplug
import nnplug_spec as spec
from differential.accuracy import disagreement
from nnplug_spec import ActivationFunction, BinaryOperation, DataType, UnaryOperation

_NONE = nnplug.Optimizations(**dict.fromkeys(attrs.fields_dict(nnplug.Optimizations), False))

ON_THE_HOST = {
    "CpuRef, unoptimised": {"backends": ["CpuRef"], "optimizations": _NONE},
    "CpuRef": {"backends": ["CpuRef"]},
    "parts in any float type": {"backends": ["Parts"]},
    "parts in float32": {"backends": ["WideParts"]},
}
ON_OPENCL = {"OpenCL": {"backends": ["OpenCL"]}}


def _all_but(kinds, *names):
    return [kind for kind in kinds if kind.name not in names]


def _parts_backend(name, reference, dtypes, more):
    """A plugin that takes no compound layer, and computes the simple ones as CpuRef does."""
    curves = [ActivationFunction.RELU, ActivationFunction.SIGMOID, ActivationFunction.TANH]
    rules = [
        (spec.Activation, {"function": curves}),
        (spec.ElementwiseUnary, {"operation": _all_but(UnaryOperation, "RSQRT")}),
        (
            spec.ElementwiseBinary,
            {"operation": _all_but(BinaryOperation, "PRELU", "SQUARED_DIFFERENCE")},
        ),
        *((layer, {}) for layer in (spec.Reduce, spec.BatchMatMul, spec.Convolution2d)),
        *((layer, {}) for layer in (spec.Reshape, spec.Transpose, spec.Splitter, spec.Concat)),
    ]

    def compute(layer, *arrays, info):
        results = reference.run(info.node, arrays)
        return results if len(results) > 1 else results[0]

    backend = spec.ArrayBackend(name)
    for layer, fields in rules + more:
        backend.implements(layer, dtypes=dtypes, **fields)(compute)
    return backend


def register_parts(runtime):
    """Some layers are parts of others and have parts too, so one plugin takes them and one not."""
    reference = runtime._registry.reference()
    floats = [dtype for dtype in DataType if dtype.is_float]
    middling = [(spec.FullyConnected, {}), (spec.Activation, {"function": ActivationFunction.CLIP})]
    runtime.register(_parts_backend("Parts", reference, floats, []))
    runtime.register(_parts_backend("WideParts", reference, [DataType.FLOAT32], middling))


def assert_engines_agree(runtime, graph, engines):
    data = graph.file()
    for engine, options in engines.items():
        with runtime.load(data, **options) as network:
            results = network.run(graph.feed)
        assert_within_versions(results, graph, engine)


def assert_within_versions(results, graph, engine):
    for output in graph.outputs:
        actual, expected = results[output.name], output.array
        subject = f"{engine}: {output.name}"
        is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert is_alike, f"{subject} is {actual.dtype}{list(actual.shape)}"
        wrong = disagreement(actual, [v.astype(expected.dtype) for v in output.versions])
        assert not wrong.any(), (
            f"{subject} has {actual[wrong][:4].tolist()}, not {expected[wrong][:4].tolist()}, "
            f"at {np.flatnonzero(wrong)[:4].tolist()}"
        )
