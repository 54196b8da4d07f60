"""Integers at the ends of their ranges, and the corners of floats.

Where ONNX Runtime lacks the type or itself goes through a double, the oracle is Python's integers.
"""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

from support.ort import OnnxRuntime, computing, load, make_model

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]


def run(node, feed, dtype, opset=21, **constants):
    """Run one node, written in ONNX's syntax, whose result has this type."""

    def spelt(dtype):
        names = {"float32": "float", "float64": "double"}
        return names.get(np.dtype(dtype).name, np.dtype(dtype).name)

    inputs = ", ".join(f"{spelt(x.dtype)}{list(x.shape)} {name}" for name, x in feed.items())
    model = make_model(f"({inputs}) => ({spelt(dtype)}[] y) {{ y = {node} }}", opset, **constants)
    with load(model) as network:
        return network.run(feed)["y"]


def edges(dtype):
    limits = np.iinfo(dtype)
    return [
        n
        for n in (limits.min, limits.min + 1, -3, 0, 7, limits.max - 1, limits.max)
        if n >= limits.min
    ]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_padding_holds_any_integer(dtype):
    x = np.array(edges(dtype), dtype)
    for value in x:
        y = run("Pad(x, pads, value)", {"x": x}, dtype, pads=np.int64([1, 2]), value=value)
        assert y.tolist() == [value, *x.tolist(), value, value]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_fmod_takes_the_dividends_sign_at_every_edge(dtype):
    pairs = [(a, b) for a, b in itertools.product(edges(dtype), repeat=2) if b]
    a, b = np.array(pairs, dtype).T
    y = run("Mod<fmod = 1>(a, b)", {"a": a, "b": b}, dtype)
    assert y.tolist() == [abs(a) % abs(b) * (-1 if a < 0 else 1) for a, b in pairs]


@pytest.mark.parametrize(("fmod", "oracle"), [(0, np.mod), (1, np.fmod)])
def test_a_float_remainder_has_the_signs_that_onnx_prescribes(fmod, oracle):
    corners = [-np.inf, -4, -3, -0.0, 0, 2, 3, np.inf]
    a, b = np.float32(list(itertools.product(corners, repeat=2))).T
    y = run(f"Mod<fmod = {fmod}>(a, b)", {"a": a, "b": b}, np.float32, opset=28)
    with np.errstate(all="ignore"):
        assert list(map(str, y)) == list(map(str, oracle(a, b)))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_an_integer_exponent_keeps_its_parity(dtype, is_constant):
    n = np.int64([2, 2049, 2**24 + 1, 2**32, -(2**32) - 1, 2**53 + 1, 2**63 - 1, -(2**63)])
    feed, constants = {"x": np.array([[-1], [0]], dtype)}, {}
    (constants if is_constant else feed)["n"] = n
    y = run("Pow(x, n)", feed, dtype, **constants)
    assert y[0].tolist() == [-1 if k % 2 else 1 for k in n.tolist()]
    assert not y[1, n > 0].any()


def test_a_large_odd_power_keeps_the_sign_of_zero():
    y = run("Pow(x, n)", {"x": np.float32([-0.0, 0.0])}, np.float32, n=np.int32(1 - 2**31))
    assert y.tolist() == [-np.inf, np.inf]


def test_an_empty_part_adds_to_the_axis_of_a_concat_whose_other_length_data_decides():
    model = make_model("""(bool[2, 2] x, int64[3, 0] more) => (int64[m, n] y) {
        found = NonZero(x)
        y = Concat <axis = 0> (found, more)
    }""")
    feed = {"x": np.zeros((2, 2), bool), "more": np.zeros((3, 0), np.int64)}
    with load(model) as network:
        assert network.run(feed)["y"].shape == (5, 0)


def test_celu_of_a_scalar_is_a_scalar():
    y = run("Celu <alpha = 2.0> (x)", {"x": np.array(-1, np.float32)}, np.float32)
    assert y.tolist() == pytest.approx(2 * np.expm1(-0.5))


def test_a_whole_float_exponent_leaves_an_integer_exact():
    y = run("Pow(x, n)", {"x": np.int64([2**20 + 1])}, np.int64, n=np.float32(3))
    assert y.tolist() == [(2**20 + 1) ** 3]


def test_a_double_exponent_is_not_rounded_to_the_bases_type():
    y = run("Pow(x, n)", {"x": np.float32([-1]), "n": np.float64([2**24 + 1])}, np.float32)
    assert y.tolist() == [-1]


BIG = 2**62 + 1


@pytest.mark.parametrize(
    ("node", "constants", "expected"),
    [
        ("Clip(x, a, b)", {"a": 2, "b": BIG - 2}, [2, BIG - 2]),
        ("Max(x, a)", {"a": BIG - 2}, [BIG - 2, BIG]),
        ("CumSum(x, a)", {"a": 0}, [1, BIG + 1]),
        ("Range(a, b, c)", {"a": BIG, "b": BIG + 4, "c": 2}, [BIG, BIG + 2]),
        ("OneHot(a, b, x)", {"a": 0, "b": 2}, [BIG, 1]),
        ("ReduceMean(x)", {}, [2**61 + 1]),
        ("MatMul(x, a)", {"a": [[2], [1]]}, [BIG + 2]),
        (f"ConstantOfShape<value = int64[1] {{{BIG}}}>(a)", {"a": [1]}, [BIG]),
    ],
)
def test_no_digit_of_an_int64_is_lost(node, constants, expected):
    assert run(node, {"x": np.int64([1, BIG])}, np.int64, **constants).tolist() == expected


@pytest.mark.parametrize("scale", [1, 2])
def test_linear_resizing_keeps_a_flat_int32_image(scale):
    x = np.full((1, 1, 2, 2), 2**31 - 1, np.int32)
    scales = np.float32([1, 1, scale, scale])
    y = run('Resize<mode = "linear">(x, , scales)', {"x": x}, np.int32, scales=scales)
    assert y.tolist() == np.full((1, 1, 2 * scale, 2 * scale), 2**31 - 1).tolist()


@pytest.mark.parametrize(("bias", "is_quantized"), [(2.147, False), (2.1, True)])
def test_a_bias_that_could_overflow_int32_is_added_in_floats(bias, is_quantized):
    model = make_model(
        f"""(int8[2, 64] x) => (int8[2, 2] y) {{
            real = DequantizeLinear(x, x_scale)
            weights = DequantizeLinear(w, w_scale)
            t = Gemm(real, weights, bias)
            y = QuantizeLinear<output_dtype = {TensorProto.INT8}>(t, y_scale)
        }}""",
        21,
        w=np.tile(np.int8([100, -100]), (64, 1)),
        bias=np.float32([bias, -bias]),
        **dict(zip(["x_scale", "w_scale", "y_scale"], np.float32([0.05, 2e-8, 0.03]), strict=True)),
    )
    feed = {"x": np.full((2, 64), 127, np.int8)}
    with load(model) as network:
        np.testing.assert_array_equal(network.run(feed)["y"], OnnxRuntime(model).run(feed)["y"])
        assert (len(computing(network.plan)) == 1) == is_quantized


def test_a_stored_bias_keeps_the_digits_that_float32_lacks():
    channels = 1200
    y = run(
        "QLinearConv(x, one, zero, w, one, zero, one, zero, bias)",
        {"x": np.full((1, channels, 1, 1), 127, np.int8)},
        np.int8,
        one=np.float32(1),
        zero=np.int8(0),
        w=np.full((1, channels, 1, 1), -127, np.int8),
        bias=np.int32([channels * 127 * 127 + 5]),
    )
    assert y.item() == 5
