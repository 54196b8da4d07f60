import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.graphs import ADD, NEG, RELU, assert_computes, chain, placement, random_inputs

GRAPH = chain(NEG, RELU)


def load(function, **rule):
    backend = spec.ArrayBackend("Tiny")
    backend.implements(spec.Activation, function=RELU.function, **rule)(function)
    return nnplug.load(GRAPH, ["tiny"], plugins=[backend])


def test_a_function_takes_its_layers_and_shares_memory_with_cpuref():
    with load(lambda layer, x: np.maximum(x, 0)) as network:
        assert placement(network) == {"l0": "CpuRef", "l1": "Tiny"}
        assert network.plan.copied_bytes == 0
        assert_computes(network, GRAPH)


def test_a_function_may_fill_out_and_prepare_once_through_info():
    prepared = []

    def relu(layer, x, *, info, out):
        floor = info.shared("floor", lambda: prepared.append(info.node.name) or 0)
        out[...] = floor  # Would destroy x if the two shared their bytes.
        np.maximum(x, out, out=out)

    with load(relu) as network:
        assert_computes(network, GRAPH)
    assert prepared == ["l1"]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda layer, x: None, "returned None"),
        (lambda layer, x: x[0], r"returned the shape \[8\], not \[2, 8\]"),
        (lambda layer, x: (x, x), "2 arrays for 1 outputs"),
        (lambda layer, x, *, out: np.maximum(x, 0), "must fill that"),
        (lambda layer, x: x.fill(0), "read-only"),
    ],
)
def test_a_wrong_function_is_named_with_its_layer(function, problem):
    with load(function) as network, pytest.raises(nnplug.BackendError, match=problem) as caught:
        network.run(random_inputs(GRAPH))
    assert (caught.value.backend, caught.value.layer) == ("Tiny", "l1 (Activation)")


def test_a_wrong_signature_is_refused_at_the_decorator():
    with pytest.raises(spec.DeclarationError, match=r"must take \(layer, input, weights, bias\)"):
        spec.ArrayBackend().implements(spec.Convolution2d)(lambda x, weights, bias: x)


def test_each_network_gives_a_function_its_own_options():
    backend = spec.ArrayBackend("Tiny", options=[spec.Option("floor", 0.0, "the least result")])

    @backend.implements(spec.Activation)
    def relu(layer, x, *, setup):
        return np.maximum(x, setup.options["floor"])

    with nnplug.Runtime(plugins=[backend]) as runtime:
        plain = runtime.load(chain(RELU, shape=(2,)), ["Tiny"])
        raised = runtime.load(chain(RELU, shape=(2,)), ["Tiny"], options={"Tiny": {"floor": 1}})
        results = [network.run({"x": [-1, 2]})["y"].tolist() for network in (raised, plain)]
    assert results == [[1, 2], [0, 2]]


def test_a_quantized_result_must_be_saturated_and_a_plain_integer_wraps():
    backend = spec.ArrayBackend("Tiny")
    backend.implements(spec.ElementwiseBinary, dtypes=spec.DataType)(
        lambda layer, a, b: a.astype(np.int32) + b
    )

    def double(values, *kind):
        builder = spec.GraphBuilder()
        x = builder.input("x", (2,), *kind)
        graph = builder.build({"y": builder.add(ADD, x, x)})
        with nnplug.load(graph, ["Tiny"], plugins=[backend], strict=True) as network:
            return network.run({"x": np.int8(values)})["y"].tolist()

    quantized = spec.DataType.QASYMM_S8, spec.Quantization(1.0)
    assert double([-3, 100], spec.DataType.SIGNED8) == [-6, -56]
    assert double([-3, 60], *quantized) == [-6, 120]
    with pytest.raises(nnplug.BackendError, match="it returned 200 for an output of int8"):
        double([-3, 100], *quantized)
