"""What the contract says and no TFLite file can: layouts, half floats, ties, and odd tensors.

The TFLite reader's tests hold the same functions to LiteRT, and ONNX's node suite to ONNX.
"""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from nnplug_ref import backend, convolution
from nnplug_spec import (
    DYNAMIC,
    LAYER_TYPES,
    Activation,
    ActivationFunction,
    BackendVersion,
    BatchMatMul,
    BinaryOperation,
    Cast,
    Convolution2d,
    DataLayout,
    DataType,
    ElementwiseBinary,
    ElementwiseUnary,
    FullyConnected,
    Gather,
    GraphBuilder,
    LayerNormalization,
    LogSoftmax,
    Pad,
    Pooling2d,
    PoolingAlgorithm,
    Quantization,
    Quantize,
    Reduce,
    ReduceOperation,
    Reshape,
    Resize,
    Rounding,
    Softmax,
    TransposeConvolution2d,
    UnaryOperation,
)
from support import litert
from support.graphs import reference_backend
from support.litert import noise

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def run():
    """Run one layer. With `dynamic`, the first axis of its first input depends on data."""
    reference = reference_backend()

    def run(layer, *arrays, dynamic=False):
        builder = GraphBuilder()
        first = arrays[0]
        shape = (DYNAMIC, *first.shape[1:]) if dynamic else first.shape
        x = builder.input("x", shape, DataType.from_numpy(first.dtype))
        (node,) = builder.build({"y": builder.add(layer, x, *arrays[1:])}).nodes
        return reference.run(node, arrays)[0]

    return run


def onnx_runtime(kind, *arrays, output=TensorProto.FLOAT, **attributes):
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(kind, list(feeds), ["y"], **attributes)
    graph = helper.make_graph(
        [node], kind, inputs, [helper.make_tensor_value_info("y", output, None)]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def test_every_layer_has_a_rule():
    (declaration,) = backend.nnplug_backends("CpuRef", BackendVersion(1, 0))
    assert {rule.layer for rule in declaration.layer_support.rules} == set(LAYER_TYPES)


IMAGE = noise(2, 4, 7, 8)
WINDOW = {"kernel": (3, 2), "stride": (2, 1), "dilation": (1, 2), "padding": ((1, 0), (1, 1))}
ONNX_WINDOW = {"kernel_shape": (3, 2), "strides": (2, 1), "dilations": (1, 2), "pads": (1, 1, 0, 1)}


@pytest.mark.parametrize("band", [1 << 22, 500])
def test_grouped_nchw_convolution_agrees_with_onnx_runtime(run, band, monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_ELEMENTS", band)
    weights, bias = noise(6, 2, 3, 2), noise(6)
    layer = Convolution2d(groups=2, data_layout=DataLayout.NCHW, **WINDOW)
    expected = onnx_runtime("Conv", IMAGE, weights, bias, group=2, **ONNX_WINDOW)
    actual = run(layer, IMAGE, weights.transpose(0, 2, 3, 1), bias)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_grouped_nchw_transpose_convolution_agrees_with_onnx_runtime(run):
    weights, bias, extra = noise(4, 3, 3, 2), noise(6), {"output_padding": (1, 0)}
    layer = TransposeConvolution2d(groups=2, data_layout=DataLayout.NCHW, **WINDOW, **extra)
    expected = onnx_runtime("ConvTranspose", IMAGE, weights, bias, group=2, **ONNX_WINDOW, **extra)
    ours = weights.reshape(2, 2, 3, 3, 2).transpose(0, 2, 3, 4, 1).reshape(6, 3, 2, 2)
    np.testing.assert_allclose(run(layer, IMAGE, ours, bias), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("Max", {}), ("Average", {"count_include_pad": 0}), ("Average", {"count_include_pad": 1})],
)
def test_dilated_nchw_pooling_agrees_with_onnx_runtime(run, kind, attributes):
    layer = Pooling2d(
        PoolingAlgorithm[kind.upper()],
        count_padding=any(attributes.values()),
        data_layout=DataLayout.NCHW,
        **WINDOW,
    )
    expected = onnx_runtime(f"{kind}Pool", IMAGE, **ONNX_WINDOW, **attributes)
    np.testing.assert_allclose(run(layer, IMAGE), expected, atol=1e-6)


NEAR_TIES = ((np.arange(-130, 130) + 0.5) * np.float32(0.1)).astype(np.float32)


def test_quantize_breaks_ties_as_onnx_runtime_does(run):
    layer = Quantize(DataType.QASYMM_S8, Quantization(0.1, 3), Rounding.HALF_TO_EVEN)
    code = np.array(0.1, np.float32), np.array(3, np.int8)
    expected = onnx_runtime("QuantizeLinear", NEAR_TIES, *code, output=TensorProto.INT8)
    np.testing.assert_array_equal(run(layer, NEAR_TIES), expected)


def test_quantize_breaks_ties_as_litert_does(run):
    graph = litert.Graph(
        litert.Op("QUANTIZE", [litert.feed(NEAR_TIES)], litert.Tensor(np.int8, 0.1, 3))
    )
    (expected,) = litert.LiteRt(graph.file()).run(graph.feeds).values()
    layer = Quantize(DataType.QASYMM_S8, Quantization(0.1, 3))
    np.testing.assert_array_equal(run(layer, NEAR_TIES), expected)


def test_quantize_saturates_infinities(run):
    layer = Quantize(DataType.QASYMM_U8, Quantization(1e-3, 7))
    assert run(layer, np.float32([np.inf, -np.inf, 3e38, np.nan])).tolist() == [255, 0, 255, 7]


@pytest.mark.parametrize(("dtype", "count"), [(np.float16, 4096), (ml_dtypes.bfloat16, 512)])
def test_half_floats_accumulate_in_more_bits(run, dtype, count):
    """In the type itself, a sum of ones would stop growing half way."""
    ones = np.ones((1, count), dtype)
    assert run(FullyConnected(), ones, ones, np.zeros(1, dtype)).item() == count
    assert run(Reduce(ReduceOperation.SUM, [0]), ones.T).item() == count


def test_a_float16_softmax_takes_a_row_whose_sum_is_beyond_float16(run):
    assert set(run(Softmax(), np.zeros(2**17, np.float16)).tolist()) == {2**-17}


def test_log_softmax_keeps_a_log_probability_near_zero(run):
    np.testing.assert_allclose(run(LogSoftmax(), np.float32([40, 0, 0]))[0], -2 * np.exp(-40), 1e-6)
    np.testing.assert_allclose(run(LogSoftmax(), np.float32([3, 3])), np.log([0.5, 0.5]), 1e-6)


@pytest.mark.parametrize("coarse", [1.0, 1e3])
@pytest.mark.parametrize("dtype", [DataType.QASYMM_S8, DataType.QSYMM_S16])
def test_adding_zeros_of_a_far_coarser_scale_changes_nothing(dtype, coarse):
    x, builder = noise(500, dtype=dtype.numpy), GraphBuilder()
    fine = builder.input("x", x.shape, dtype, Quantization(1.5548e-5))
    zeros = builder.constant(np.zeros_like(x), Quantization(coarse))
    total = builder.add(ElementwiseBinary(BinaryOperation.ADD), fine, zeros)
    (node,) = builder.build({"y": total}).nodes
    np.testing.assert_array_equal(reference_backend().run(node, [x, zeros.value])[0], x)


LOWEST = -(2**31)


@pytest.mark.parametrize(
    ("operation", "a", "b", "expected"),
    [
        ("DIV", [7, -7, 7, LOWEST], [2, 2, 0, -1], [3, -3, 0, LOWEST]),
        ("FLOOR_DIV", [7, -7, 7], [2, 2, 0], [3, -4, 0]),
        ("FLOOR_MOD", [-7, 7, 7], [2, -2, 0], [1, -1, 0]),
        ("POWER", [2, 2, 1, -1, -1, 0], [3, -1, -5, -3, -2, 0], [8, 0, 1, -1, 1, 1]),
        ("ADD", [2**31 - 1], [1], [LOWEST]),
    ],
)
def test_integer_arithmetic_wraps_and_never_raises(run, operation, a, b, expected):
    layer = ElementwiseBinary(BinaryOperation[operation])
    assert run(layer, np.int32(a), np.int32(b)).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_integer_matrix_products_wrap_as_numpys_do(run, dtype):
    a, b = noise(2, 3, 40, dtype=dtype), noise(40, 5, dtype=dtype)
    np.testing.assert_array_equal(run(BatchMatMul(), a, b), a @ b, strict=True)


EXTREMES = np.float32([-np.inf, -3e38, -1, 0, 3e38, np.inf, np.nan])


@pytest.mark.parametrize(
    "layer",
    [
        *(Activation(function, 0.5, 1) for function in ActivationFunction),
        *(ElementwiseUnary(op) for op in UnaryOperation if op is not UnaryOperation.NOT),
        Cast(DataType.FLOAT16),
        Softmax(),
    ],
    ids=str,
)
def test_extreme_values_raise_no_warning_and_nan_stays_nan(run, layer):
    assert np.isnan(run(layer, EXTREMES)[-1])


def test_gather_counts_from_the_end_and_then_clamps(run):
    indices = np.int64([-1, -3, -4, 3, 2**62, -(2**63)])
    assert run(Gather(), np.float32([10, 11, 12]), indices).tolist() == [12, 10, 10, 12, 12, 10]


def test_pad_keeps_every_bit_of_a_large_integer(run):
    assert run(Pad([(1, 0)], value=2**62 + 1), np.int64([5])).tolist() == [2**62 + 1, 5]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("layer", "parameters", "shape"),
    [
        (Convolution2d(kernel=2, padding=1), [noise(5, 2, 2, 3), noise(5)], (0, 5, 5, 5)),
        (TransposeConvolution2d(kernel=2), [noise(5, 2, 2, 3), noise(5)], (0, 5, 5, 5)),
        (Pooling2d(PoolingAlgorithm.AVERAGE, kernel=2), [], (0, 3, 3, 3)),
        (Resize(size=2), [], (0, 2, 2, 3)),
        (FullyConnected(), [noise(5, 3), noise(5)], (0, 4, 4, 5)),
        (LayerNormalization(), [noise(3), noise(3)], (0, 4, 4, 3)),
        (Softmax(axis=0), [], (0, 4, 4, 3)),
        (Reshape((-1, 6)), [], (0, 6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_empty_batch_gives_an_empty_result(run, layer, parameters, shape, dynamic):
    assert (
        run(layer, np.zeros((0, 4, 4, 3), np.float32), *parameters, dynamic=dynamic).shape == shape
    )


@pytest.mark.parametrize(
    ("operation", "dtype", "expected"),
    [
        ("SUM", np.float32, 0),
        ("PROD", np.float32, 1),
        ("MAX", np.float32, -np.inf),
        ("MIN", np.int8, 127),
        ("MIN", bool, True),
        ("MEAN", np.int32, 0),
    ],
)
def test_an_empty_axis_reduces_to_the_identity(run, operation, dtype, expected):
    layer = Reduce(ReduceOperation[operation], [0])
    assert run(layer, np.zeros((0, 2), dtype), dynamic=True).tolist() == [expected] * 2


@pytest.mark.parametrize(
    ("operation", "a", "b", "expected"),
    [
        ("FLOOR_DIV", [1, 6, -0.0, -1], [0.1, 0.2, 2, np.inf], [9, 29, -0.0, -0.0]),
        ("FLOOR_MOD", [-4, 4, -1, 1], [2, -2, np.inf, np.inf], [-0.0, 0, np.inf, 1]),
    ],
)
def test_floored_floats_have_the_values_and_signs_of_litert(run, operation, a, b, expected):
    y = run(ElementwiseBinary(BinaryOperation[operation]), np.float32(a), np.float32(b))
    assert y.tobytes() == np.float32(expected).tobytes()
