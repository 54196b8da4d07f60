"""Kernels at the edges of their types, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import nnplug_spec as spec
from nnplug_opencl import compiler
from nnplug_opencl.codegen.kernel import read_source
from nnplug_spec import BinaryOperation, DataType, Quantization
from support.opencl import Bench, make_backend
from support.opencl_cases import Draft

FAMILIES = pytest.mark.parametrize("kernels", ["cpu", "gpu"])


def outputs(cases, **options):
    return [y for (y,) in Bench(make_backend(**options)).run(cases)]


def applied(layer, *values):
    draft = Draft()
    return draft.case(draft.add(layer, *map(draft.given, values)))


@FAMILIES
def test_a_bias_at_the_end_of_its_type_does_not_wrap_the_sum(kernels):
    def case(layer, shape, weights_shape, x_type, bias_type, *, constant):
        draft, ends = Draft(), np.iinfo(bias_type)
        signs = np.array([1, -1, 1, -1])
        make = draft.constant if constant else draft.given
        x = draft.given(np.full(shape, 100, x_type), Quantization(1.0, 0))
        by_filter = signs if isinstance(layer, spec.DepthwiseConvolution2d) else signs[:, None]
        weights = np.broadcast_to(100 * by_filter, weights_shape).astype(np.int8)
        bias = make(np.where(signs > 0, ends.max, ends.min).astype(bias_type))
        code = Quantization(ends.max / 50, 0)
        y = draft.add(layer, x, make(weights, Quantization(1.0, 0)), bias, quantization=code)
        return draft.case(y)

    dense = spec.FullyConnected(), (2, 8), (4, 8)
    depthwise = spec.DepthwiseConvolution2d(kernel=2), (1, 2, 2, 4), (1, 2, 2, 4)
    cases = [
        case(*dense, np.int8, np.int32, constant=True),
        case(*dense, np.int8, np.int32, constant=False),
        case(*dense, np.int16, np.int64, constant=True),
        case(*depthwise, np.int8, np.int32, constant=True),
    ]
    for y in outputs(cases, kernels=kernels):
        assert (y == [50, -50, 50, -50]).all()


@FAMILIES
def test_products_of_plain_integers_wrap_around(kernels):
    draft = Draft()
    a, b = draft.draw((5, 9), DataType.SIGNED32), draft.draw((9, 7), DataType.SIGNED32)
    case = draft.case(draft.add(spec.BatchMatMul(), draft.given(a), draft.constant(b)))
    np.testing.assert_array_equal(outputs([case], kernels=kernels)[0], a @ b)


@FAMILIES
def test_floor_division_is_the_floor_of_the_exact_quotient(kernels):
    """So is LiteRT's, which divides doubles: 1 / 0.1f gives 9, though in floats it rounds to 10."""
    random = np.random.default_rng(0)
    b = np.float32([0.1, 0.2, -0.1, 1e30, 3, *random.normal(size=200)])
    a = np.float32([1, 6, 2, -1e-30, 6, *(b[5:] * random.integers(-999, 999, 200))])
    exact = [math.floor(Fraction(float(p)) / Fraction(float(q))) for p, q in zip(a, b, strict=True)]
    case = applied(spec.ElementwiseBinary(BinaryOperation.FLOOR_DIV), a, b)
    np.testing.assert_array_equal(outputs([case], kernels=kernels)[0], exact)


@pytest.mark.parametrize("ulps", [-3, 3])
def test_a_device_whose_division_is_inexact_still_gives_the_nearest_quotient(ulps):
    prelude = read_source("nnplug_opencl.codegen", "prelude.cl")
    assert prelude.count("= top / bottom;") == 1
    source = prelude.replace("= top / bottom;", f"= float_of(bits_of(top / bottom) + {ulps});")
    source += """kernel void divide(global float *a, global float *b) {
        a[get_global_id(0)] = quotient(a[get_global_id(0)], b[get_global_id(0)]);
    }"""
    queue, random = cl.CommandQueue(make_backend().context), np.random.default_rng(0)
    a, b = np.float32(random.normal(size=(2, 4096)) * 10.0 ** random.integers(-15, 15, (2, 4096)))
    a[:4], b[:4] = [0, np.inf, 6, 1], [2, -2, 3, np.inf]
    kernel = cl.Kernel(compiler.from_source(queue.context, source, "-DINEXACT_DIVISION"), "divide")
    left, right = (pyopencl.array.to_device(queue, values) for values in (a, b))
    kernel(queue, a.shape, None, left.data, right.data)
    np.testing.assert_array_equal(left.get(), a / b)


@FAMILIES
def test_a_float_that_no_integer_holds_casts_to_a_defined_value(kernels):
    x = np.float32([np.nan, np.inf, -1e30, 2**63, -3.9, 300.5])
    expected = {
        DataType.UNSIGNED8: [0, 0, 0, 0, 253, 44],
        DataType.SIGNED32: [-(2**31)] * 4 + [-3, 300],
        DataType.SIGNED64: [-(2**63)] * 4 + [-3, 300],
        DataType.UNSIGNED64: [2**63, 0, 2**63, 2**63, 2**64 - 3, 300],
    }
    found = outputs([applied(spec.Cast(to), x) for to in expected], kernels=kernels)
    assert [y.tolist() for y in found] == list(expected.values())


@FAMILIES
def test_integers_beyond_a_floats_precision_stay_exact(kernels):
    large = 2**60 + 1
    x = np.int64([large, large + 2])
    cases = [
        applied(spec.Pad(padding=[(1, 0)], value=large + 4), x),
        applied(spec.Reduce(spec.ReduceOperation.MEAN, axes=[0]), x),
        applied(spec.Comparison(spec.ComparisonOperation.LESS), x, x[::-1].copy()),
        applied(
            spec.ElementwiseBinary(BinaryOperation.POWER), np.int64([3, -1]), np.int64([39, large])
        ),
    ]
    found = [y.ravel().tolist() for y in outputs(cases, kernels=kernels)]
    assert found == [[large + 4, large, large + 2], [large + 1], [True, False], [3**39, -1]]
