"""QDQ and QLinear models become quantized layers that stay within a step of ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from nnplug_spec import DataType
from support.ort import (
    OnnxRuntime,
    assert_layers_within_one_step,
    assert_matches,
    computing,
    load,
    make_model,
    one_node,
)

RNG = np.random.default_rng(0)
X = {"x": RNG.normal(size=(1, 4, 6, 6)).astype(np.float32)}
OVERHANGING = "kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1"
on_both_types = pytest.mark.parametrize("dtype", [np.int8, np.uint8])


def stored(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(count):
    return RNG.uniform(0.001, 0.003, count).astype(np.float32)


def codes(dtype):
    middle = 128 if dtype is np.uint8 else 0
    return {
        "s": np.float32(0.03),
        "z": dtype(middle + 5),
        "t": np.float32(0.02),
        "u": dtype(middle - 9),
    }


def quantized_layers(body, dtype, **constants):
    """Check a body from the stored `q` to the stored `r`, and return what computes it."""
    text = f"""(float[1, 4, 6, 6] x) => (float[] y) {{
        q = QuantizeLinear(x, s, z)
        {body}
        y = DequantizeLinear(r, t, u)
    }}"""
    model = make_model(text, **codes(dtype), **constants)
    assert_layers_within_one_step(model, X)
    with load(model) as network:
        return computing(network.plan)[1:-1]


def qdq(body):
    return f"a = DequantizeLinear(q, s, z) \n {body} \n r = QuantizeLinear(b, t, u)"


def assert_int8(layers, *types):
    assert [layer.type for layer in layers] == list(types)
    assert {layer.node.inputs[0].dtype for layer in layers} == {DataType.QASYMM_S8}


@on_both_types
@pytest.mark.parametrize(
    ("operator", "shape", "axis", "layer"),
    [
        ("Conv <pads = [1, 1, 1, 1]>", (3, 4, 3, 3), 0, "Convolution2d"),
        ("Conv <group = 4>", (8, 1, 3, 3), 0, "DepthwiseConvolution2d"),
        ("ConvTranspose <strides = [2, 2]>", (4, 3, 2, 2), 1, "TransposeConvolution2d"),
    ],
)
def test_a_convolution_keeps_its_per_channel_weights_and_int32_bias(
    dtype, operator, shape, axis, layer
):
    count, step = shape[axis], scales(shape[axis])
    body = f"""w = DequantizeLinear <axis = {axis}> (weights, step, zeros)
        c = DequantizeLinear <axis = 0> (bias, bias_step)
        b = {operator} (a, w, c)"""
    bias = RNG.integers(-9000, 9000, count, np.int32)
    layers = quantized_layers(
        qdq(body),
        dtype,
        weights=stored(np.int8, *shape),
        step=step,
        zeros=np.zeros(count, np.int8),
        bias=bias,
        bias_step=step * np.float32(0.03),
    )
    assert_int8(layers, layer)
    _, weights, offsets = layers[0].node.inputs
    assert weights.info.quantization.scales == tuple(step)
    np.testing.assert_array_equal(offsets.value, bias, strict=True)


@on_both_types
@pytest.mark.parametrize(
    ("body", "types"),
    [
        ("b = Add(a, a)", ["ElementwiseBinary"]),
        ("c = Mul(a, a) \n b = Relu(c)", ["ElementwiseBinary", "Activation"]),
        ("b = Sigmoid(a)", ["Activation"]),
        ("b = Softmax(a)", ["Softmax"]),
        ("b = Concat <axis = 1> (a, a)", ["Concat"]),
        ("b = GlobalAveragePool(a)", ["Reduce"]),
        ("b = MaxPool <kernel_shape = [2, 2]> (a)", ["Pooling2d", "Quantize"]),
        ("b = AveragePool <kernel_shape = [3, 3]> (a)", ["Pooling2d"]),
    ],
)
def test_operators_between_codes_are_int8_layers(dtype, body, types):
    assert_int8(quantized_layers(qdq(body), dtype), *types)


@on_both_types
def test_a_product_and_its_bias_are_one_layer_where_nothing_rounds_between_them(dtype):
    body = "w = DequantizeLinear(weights, step) \n p = MatMul(a, w) \n b = Add(p, bias)"
    constants = {"weights": stored(np.int8, 6, 5), "step": scales(5), "bias": scales(5) * 300}
    assert_int8(quantized_layers(qdq(body), dtype, **constants), "FullyConnected")


@pytest.mark.parametrize("body", ["b = Sum(a, a, a)", "b = Add(a, s)", "b = Sin(a)"])
def test_what_no_one_quantized_layer_computes_is_done_in_floats(body):
    layers = quantized_layers(qdq(body), np.uint8)
    assert layers[0].type == "Dequantize"


@on_both_types
@pytest.mark.parametrize(
    ("call", "layer"),
    [
        ("QLinearAdd(q, s, z, q, t, u, t, u)", "ElementwiseBinary"),
        ("QLinearMul(q, s, z, q, s, z, t, u)", "ElementwiseBinary"),
        ("QLinearSigmoid(q, s, z, t, u)", "Activation"),
        ("QLinearLeakyRelu <alpha = 0.2> (q, s, z, t, u)", "Activation"),
        ("QLinearGlobalAveragePool(q, s, z, t, u)", "Reduce"),
        (f"QLinearAveragePool <{OVERHANGING}> (q, s, z, t, u)", "Pooling2d"),
        ("QLinearConcat <axis = 1> (t, u, q, s, z, q, t, u)", "Concat"),
    ],
)
def test_onnx_runtimes_qlinear_operators_are_int8_layers(dtype, call, layer):
    assert_int8(quantized_layers(f"r = com.microsoft.{call}", dtype), layer)


@on_both_types
def test_qgemm_is_fully_connected(dtype):
    body = """f = Flatten(q)
        r = com.microsoft.QGemm <transB = 1> (f, s, z, weights, step, zeros, bias, t, u)"""
    layers = quantized_layers(
        body,
        dtype,
        weights=stored(np.int8, 5, 144),
        step=scales(5) / 2,
        zeros=np.zeros(5, np.int8),
        bias=RNG.integers(-9000, 9000, 5, np.int32),
    )
    assert_int8(layers, "FullyConnected")


@on_both_types
def test_nearest_resizing_of_stored_numbers_is_the_int8_layer(dtype):
    layers = quantized_layers('r = Resize(q, "", by)', dtype, by=np.float32([1, 1, 2, 2]))
    assert_int8(layers[:1], "Resize")


def test_adding_a_term_of_a_far_coarser_scale_keeps_the_finer_one():
    fine, zero = np.float32(1.5548e-5), np.int8(0)
    constants = [fine, zero, np.zeros(256, np.int8), np.float32(1), zero, fine, zero]
    x = np.arange(-128, 128, dtype=np.int8)
    model, feed = one_node("QLinearAdd", [x], constants, domain="com.microsoft")
    with load(model) as network:
        assert abs(network.run(feed)["y0"].astype(int) - x).max() <= 1


def test_weights_that_training_left_as_floats_are_quantized_per_channel():
    body = """k = QuantizeLinear <axis = 0> (weights, step, zeros)
        w = DequantizeLinear <axis = 0> (k, step, zeros)
        b = Conv(a, w)"""
    weights = RNG.normal(0, 0.1, (3, 4, 1, 1)).astype(np.float32)
    constants = {"weights": weights, "step": scales(3), "zeros": np.zeros(3, np.int8)}
    assert_int8(quantized_layers(qdq(body), np.int8, **constants), "Convolution2d")


def test_blocked_four_bit_weights_are_dequantized_at_load():
    text = """(float[1, 4, 6, 6] x) => (float[] y) {
        w = DequantizeLinear <axis = 0, block_size = 4> (weights, step)
        y = MatMul(x, w)
    }"""
    weights = RNG.integers(-8, 8, (6, 3)).astype(ml_dtypes.int4)
    (plan,) = assert_matches(make_model(text, 21, weights=weights, step=scales((2, 3))), X)
    assert [layer.type for layer in plan.layers] == ["FullyConnected"]


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [("MatMulInteger", [(2, 3001), (3001, 3)]), ("ConvInteger", [(1, 333, 3, 3), (2, 333, 3, 3)])],
)
def test_integer_sums_are_exact_beyond_the_precision_of_float32(operator, shapes):
    x, weights = (stored(np.uint8, *shape) | 0xC1 for shape in shapes)
    model, feed = one_node(operator, [x], [weights])
    expected = x.astype(int) @ weights if x.ndim == 2 else (x.astype(int) * weights).sum((1, 2, 3))
    assert expected.min() > 2**26
    with load(model) as network:
        assert network.run(feed)["y0"].ravel().tolist() == expected.ravel().tolist()


@on_both_types
@pytest.mark.parametrize(
    "call",
    [
        "MatMulInteger(x, w, z)",
        "ConvInteger(x, w, z)",
        "QLinearMatMul(x, one, z, w, one, zero, step, z)",
        "QLinearConv(x, one, z, w, one, zero, step, z)",
        "com.microsoft.QGemm(x, one, z, w, one, zero, bias, step, z)",
        "com.microsoft.MatMulIntegerToFloat(x, w, one, one, z)",
        "com.microsoft.DynamicQuantizeMatMul(real, w, one)",
    ],
)
def test_the_oracle_multiplies_the_largest_8_bit_numbers_exactly(dtype, call):
    """Two such products overflow 16 bits. To see that, hide VNNI: `valgrind --tool=none`."""
    limits, is_convolution = np.iinfo(dtype), "Conv" in call
    x = np.full((1, 64, 1, 1) if is_convolution else (1, 64), limits.max, dtype)
    w = np.full((8, 64, 1, 1) if is_convolution else (64, 8), 127, np.int8)
    scalars = {"z": dtype(limits.min), "zero": np.int8(0), "one": np.float32(1)}
    constants = {"x": x, "w": w, "real": np.full(x.shape, 255, np.float32), **scalars}
    constants |= {"step": np.float32(64 * 127), "bias": np.zeros(8, np.int32)}
    (y,) = OnnxRuntime(make_model(f"() => (y) {{ y = {call} }}", **constants)).run({}).values()
    assert y.ravel().tolist() == [limits.max if "step" in call else 64 * 255 * 127] * 8
