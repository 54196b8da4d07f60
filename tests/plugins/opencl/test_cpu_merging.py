"""The groups of layers that a CPU runs together, against CpuRef."""

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug_opencl import backend, devices
from support.opencl import make_backend
from support.opencl_cases import ADD, F32, MUL, RELU6, Draft
from support.opencl_gpu import assert_close

SUB = spec.ElementwiseBinary(spec.BinaryOperation.SUB)
ROUND = spec.ElementwiseUnary(spec.UnaryOperation.ROUND)
SATURATE = spec.Activation(spec.ActivationFunction.CLIP, 0, 255)


def merged_sizes(case, tolerance=1e-5):
    """Check a network against CpuRef, and return how many layers each of its merged ones holds."""
    options = {"OpenCL": {"kernels": "cpu"}}
    with (
        nnplug.load(case.graph, ["OpenCL"], options=options, strict=True) as network,
        nnplug.load(case.graph, ["CpuRef"]) as reference,
    ):
        actual = network.run(case.inputs)
        for name, expected in reference.run(case.inputs).items():
            assert_close(actual[name], expected, name, tolerance)
        layers = [node.layer for node in network.plan.graph.nodes]
    return [len(layer.payload.nodes) for layer in layers if isinstance(layer, spec.PreCompiled)]


@pytest.fixture
def small_cache(monkeypatch):
    def describe(*arguments, **options):
        target = devices.describe(*arguments, **options)
        return attrs.evolve(target, cache_bytes=1024, compute_units=3)

    monkeypatch.setattr(backend, "describe", describe)


@pytest.fixture
def integers():
    if not make_backend(kernels="cpu").target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")


def expansion(draft, channels, **window):
    x = draft.data((2, 5, 17, 3))
    wide = draft.add(spec.Convolution2d(kernel=1), x, *draft.parameters(x, (channels, 1, 1, 3)))
    wide = draft.add(RELU6, wide)
    layer = spec.DepthwiseConvolution2d(**window)
    y = draft.add(layer, wide, *draft.parameters(wide, (1, *layer.kernel, channels), 3))
    return wide, draft.add(RELU6, y)


@pytest.mark.usefixtures("small_cache")
def test_a_depthwise_convolution_makes_its_own_widened_input():
    draft = Draft()
    _, first = expansion(draft, 48, kernel=3, padding=1)
    _, second = expansion(draft, 64, kernel=(2, 3), stride=2, dilation=(2, 1), padding=(0, 2))
    assert merged_sizes(draft.case(first, second)) == [4, 4]


@pytest.mark.usefixtures("small_cache")
def test_a_widened_input_is_kept_if_it_is_needed_or_is_not_whole_vectors():
    draft = Draft()
    outputs = [*expansion(draft, 16, kernel=3), expansion(draft, 20, kernel=3)[1]]
    assert merged_sizes(draft.case(*outputs)) == []


def dynamic_product(
    *, reach=127, weight_step=1.0, rounds=True, gate=lambda draft: draft.data([21], F32)
):
    """A product as the readers spell one of dynamically quantized numbers."""
    draft = Draft()
    factor = gate(draft)
    zero = draft.add(SATURATE, draft.add(ROUND, draft.given(np.float32(101.3))))
    steps = draft.add(MUL, draft.data((2, 9, 70)), np.float32(60))
    codes = draft.add(SATURATE, draft.add(ADD, draft.add(ROUND, steps) if rounds else steps, zero))
    weights = draft.random.integers(-reach, reach + 1, (21, 70)).astype("f") * weight_step
    y = draft.add(spec.FullyConnected(), draft.add(SUB, codes, zero), weights, np.zeros(21, "f"))
    return draft.case(draft.add(MUL, y, factor))


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("reach", [127, 255])
def test_floats_that_hold_bytes_are_multiplied_exactly_as_integers(reach):
    assert len(merged_sizes(dynamic_product(reach=reach), tolerance=0)) == 1


@pytest.mark.usefixtures("integers")
def test_arithmetic_that_broadcasts_a_result_of_its_own_is_no_epilogue():
    def gate(draft):
        return draft.add(spec.Activation(spec.ActivationFunction.SIGMOID), draft.data((2, 1, 21)))

    assert len(merged_sizes(dynamic_product(gate=gate))) == 1


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("change", [{"weight_step": 0.5}, {"reach": 300}, {"rounds": False}])
def test_floats_that_may_not_be_bytes_stay_floats(change):
    assert merged_sizes(dynamic_product(**change)) == []
