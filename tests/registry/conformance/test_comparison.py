"""What counts as agreeing with the reference."""

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.conformance.cases import CaseFailedError, Kind
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.running.comparison import BIAS_LIMIT, compare, compare_bias
from nnplug_spec import DataType, Quantization

X = np.random.default_rng(0).uniform(-100, 100, 4000).astype(np.float32)


@pytest.fixture(scope="module")
def oracle():
    with nnplug.Runtime() as runtime:
        yield Oracle(runtime._registry.reference())


def expectation(oracle, x, *layers):
    builder = spec.GraphBuilder()
    tensor = builder.input("x", x.shape, DataType.from_numpy(x.dtype))
    for layer in layers:
        tensor = builder.add(layer, tensor)
    graph = builder.build({"y": tensor})
    return oracle.expect(graph.nodes, {graph.inputs[0]: x})[tensor]


def verdict(actual, expected):
    try:
        compare(actual, expected)
        compare_bias([(actual, expected)])
    except CaseFailedError as failed:
        return failed.finding.kind
    return None


def test_no_tolerance_is_tighter_than_the_manual_promises(oracle):
    promised = {"FLOAT64": 1e-11, "FLOAT32": 2e-5, "FLOAT16": 4e-3, "BFLOAT16": 3e-2}
    assert all(oracle.relative[DataType[name]] >= share for name, share in promised.items())
    assert BIAS_LIMIT >= 0.25


def half_away(x):
    return np.trunc(x + np.copysign(0.5, x))


@pytest.mark.parametrize(
    ("rounding", "kind"),
    [
        (np.rint, None),
        (lambda x: np.floor(x + 0.5), None),
        (lambda x: half_away(np.floor(2 * x + 0.5) / 2), None),  # Twice, as gemmlowp does.
        (lambda x: np.rint(x) + np.resize([1, 0, -1], x.shape), None),
        (np.floor, Kind.BIASED),
        (np.ceil, Kind.BIASED),
        (np.trunc, Kind.BIASED),  # Its errors cancel unless the signs are kept apart.
        (lambda x: np.where(x < 0, np.floor(x), np.rint(x)), Kind.BIASED),
        (lambda x: np.rint(x) + 1, Kind.BIASED),
        (lambda x: np.rint(x) + 2 * (np.arange(x.size) == 7), Kind.WRONG),
    ],
)
def test_quantized_results_must_be_within_a_step_and_unbiased_for_each_sign(oracle, rounding, kind):
    expected = expectation(oracle, X, spec.Quantize(DataType.QASYMM_S8, Quantization(1)))
    assert verdict(rounding(X).astype(np.int8), expected) == kind


def test_the_last_bit_of_a_64_bit_integer_counts(oracle):
    x = np.array([2**62, -(2**63)], np.int64)
    expected = expectation(oracle, x, spec.Reshape([2]))
    assert verdict(x, expected) is None
    assert verdict(x + 1, expected) is Kind.WRONG


def test_nan_is_wrong_unless_the_result_is_undefined(oracle):
    x = np.array([-1, 4], np.float32)
    expected = expectation(oracle, x, spec.ElementwiseUnary(spec.UnaryOperation.SQRT))
    assert verdict(np.array([123, 2], np.float32), expected) is None
    assert verdict(np.array([np.nan, np.nan], np.float32), expected) is Kind.WRONG


def test_a_sum_that_cancels_is_judged_by_the_size_of_its_terms(oracle):
    x = np.array([1000, -1000], np.float32)
    expected = expectation(oracle, x, spec.Reduce(spec.ReduceOperation.SUM, [0]))
    assert verdict(np.array(1e-3, np.float32), expected) is None
    assert verdict(np.array(1, np.float32), expected) is Kind.WRONG


def test_a_chain_is_allowed_what_its_later_layers_make_of_one_step(oracle):
    quantize = spec.Quantize(DataType.QASYMM_S8, Quantization(2))
    expected = expectation(oracle, X, quantize, spec.Dequantize())
    assert verdict(expected.stored + np.float32(2), expected) is None
    assert verdict(expected.stored + np.float32(2.1), expected) is Kind.WRONG
