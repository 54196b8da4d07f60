"""The GPU family's products at shapes that leave partial tiles, on whichever device there is.

On an NVIDIA GPU these run the inline PTX, and elsewhere its portable form.
"""

import numpy as np
import pytest
from attrs import evolve

import nnplug_spec as spec
from nnplug_opencl.gpu import channel_padding, channelwise, product, winograd
from nnplug_opencl.gpu.tiling import Core, Tiling
from support.models import relative_error
from support.opencl import Bench
from support.opencl_cases import ADD, F32, RELU6, S8, U8, Draft, single, weighted
from support.opencl_gpu import assert_right, in_half, results

Conv, Depthwise = spec.Convolution2d, spec.DepthwiseConvolution2d

TILINGS = {
    "wide": Tiling(8, 2, 2, 2),
    "sliced": Tiling(4, 1, 2, 1, slices=2, slabs=4),
    "split": Tiling(4, 1, 1, 2, slabs=2, stages=4, splits=3),
}


def residual(draft, y):
    return draft.then(RELU6, draft.then(ADD, draft.data(y.shape, y.dtype), y))


def use(monkeypatch, tiling):
    monkeypatch.setattr(product, "choose_tiling", lambda *sizes, **limits: tiling)


def float_cases():
    return [
        weighted(Conv(kernel=3, padding=1), F32, (2, 7, 5, 20), 68, tail=residual),
        weighted(Conv(kernel=(3, 2), stride=2, padding=1, groups=2), F32, (1, 7, 6, 6), 10),
    ]


@pytest.mark.parametrize("tiling", TILINGS)
def test_the_tiling_does_not_change_a_convolution(monkeypatch, tiling):
    use(monkeypatch, TILINGS[tiling])
    assert_right(float_cases())


@pytest.mark.long
@pytest.mark.parametrize("tiling", ["wide", "split"])
def test_the_tiling_does_not_change_integer_products_or_those_of_tensors(monkeypatch, tiling):
    use(monkeypatch, TILINGS[tiling])
    cases = [
        weighted(Conv(kernel=3, padding=1, groups=2), S8, (1, 5, 4, 72), 24, tail=residual),
        weighted(Conv(kernel=3, padding=1), U8, (1, 5, 4, 9), 35),
        single(spec.BatchMatMul(), F32, (2, 35, 140), (2, 140, 37)),
    ]
    assert_right(cases)


def test_tensors_need_only_the_alignment_of_their_elements(monkeypatch):
    use(monkeypatch, TILINGS["split"])
    bytewise = weighted(Conv(kernel=3, padding=1), S8, (1, 5, 4, 8), 12)
    assert_right([float_cases()[0], bytewise], bench=Bench)


@pytest.mark.parametrize("tiling", [pytest.param("wide", marks=pytest.mark.long), "sliced"])
def test_tensor_cores_agree_within_the_precision_of_tf32(monkeypatch, tiling):
    use(monkeypatch, evolve(TILINGS[tiling], core=Core.TF32))
    for case, actual, expected in results(float_cases()):
        assert 1e-5 < relative_error(actual, expected) < 1e-3, str(case)


def test_tensor_cores_round_both_operands_to_the_nearest(monkeypatch):
    use(monkeypatch, Tiling(4, 1, 1, 1, core=Core.TF32))
    values = np.float32([[1 + 0.75 * 2**-10], [1 + 0.25 * 2**-10], [np.inf], [np.nan]])
    rounded = np.float32([[1 + 2**-10], [1], [np.inf], [np.nan]])
    draft = Draft()
    y = draft.add(spec.FullyConnected(), draft.given(values), values, np.zeros(4, np.float32))
    ((_, actual, _),) = results([draft.case(y)])
    np.testing.assert_array_equal(actual, rounded * rounded.T)


@pytest.mark.long
def test_compensated_tensor_cores_keep_six_digits_of_a_long_sum(monkeypatch):
    use(monkeypatch, evolve(TILINGS["sliced"], core=Core.COMPENSATED))
    draft = Draft()
    x, weights = (np.abs(draft.draw(shape, F32)) for shape in ((9, 2000), (33, 2000)))
    y = draft.add(spec.FullyConnected(), draft.given(x), weights, np.zeros(33, np.float32))
    ((_, actual, _),) = results([draft.case(y)])
    np.testing.assert_allclose(actual, x.astype(float) @ weights.T, rtol=1e-6)


def test_compensated_tensor_cores_keep_infinities_and_the_largest_floats(monkeypatch):
    use(monkeypatch, Tiling(4, 1, 1, 1, core=Core.COMPENSATED))
    values = np.float32([[1], [-0.3], [0], [np.inf], [-np.inf], [np.nan], [np.finfo("f").max]])
    draft, weights = Draft(), values[:-1]
    y = draft.add(spec.FullyConnected(), draft.given(values), weights, np.zeros(6, np.float32))
    ((_, actual, expected),) = results([draft.case(y)])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("core", [Core.HALF, pytest.param(Core.SCALAR, marks=pytest.mark.long)])
@pytest.mark.parametrize("tiling", [pytest.param("wide", marks=pytest.mark.long), "split"])
def test_halves_are_multiplied_in_pairs_whatever_their_number(monkeypatch, tiling, core):
    use(monkeypatch, evolve(TILINGS[tiling], core=core))
    cases = [
        *float_cases(),
        weighted(spec.FullyConnected(), F32, (5, 136), 12),
        single(spec.BatchMatMul(), F32, (2, 35, 141), (2, 141, 37)),
        single(spec.BatchMatMul(), F32, (2, 5, 6), (6, 3)),
    ]
    assert_right([in_half(case) for case in cases])


@pytest.mark.long
@pytest.mark.parametrize("core", [Core.HALF, Core.COMPENSATED])
def test_weights_may_go_directly_to_registers(monkeypatch, core):
    slices = 1 if core is Core.HALF else 2
    use(monkeypatch, Tiling(12, 1, 1, 2, slices=slices, slabs=2, splits=2, direct=True, core=core))
    case = weighted(Conv(kernel=3, padding=1), F32, (1, 7, 8, 24), 68, tail=residual)
    assert_right([in_half(case) if core is Core.HALF else case])


def test_an_image_of_three_channels_may_be_given_a_fourth(monkeypatch):
    monkeypatch.setattr(channel_padding, "pays", lambda problem, target: problem.channels == 3)
    assert_right([in_half(weighted(Conv(kernel=5, stride=2, padding=2), F32, (2, 9, 8, 3), 12))])


def test_winograd_agrees_where_blocks_overhang_the_image(monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda problem, target: True)
    cases = [
        weighted(Conv(kernel=3, padding=1), F32, (2, 7, 9, 8), 12, tail=residual),
        weighted(Conv(kernel=3, padding=((0, 0), (2, 1))), F32, (1, 6, 4, 3), 5),
        weighted(Conv(kernel=3, dilation=(2, 3), padding=2), F32, (2, 9, 7, 4), 4, tail=residual),
    ]
    assert_right(cases, tolerance=2e-5)


def test_depthwise_blocks_may_overhang_the_image(monkeypatch):
    monkeypatch.setattr(channelwise, "choose_block", lambda problem, target: (4, 2))
    cases = [
        weighted(Depthwise(kernel=3, padding=1), F32, (2, 5, 7, 12), 12, tail=residual),
        weighted(
            Depthwise(kernel=(2, 3), stride=2, dilation=(2, 1), padding=1), U8, (1, 9, 6, 8), 8
        ),
    ]
    assert_right(cases)
