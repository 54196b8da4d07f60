"""An operator on float16 or bfloat16 rounds once, however many layers it becomes.

The oracle is ONNX Runtime on the same numbers in float32.
"""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import nnplug
from nnplug_spec import (
    ArrayBackend,
    BinaryOperation,
    DataType,
    ElementwiseBinary,
    ElementwiseUnary,
    Reduce,
    ReduceOperation,
    UnaryOperation,
)
from support.ort import OnnxRuntime, as_source, computing, load, make_model, one_node


def normal(mean, deviation, *shape):
    return np.random.default_rng(shape).normal(mean, deviation, shape)


def narrowed(operator, inputs, constants, dtype, **settings):
    """Return a narrow model of one node, its inputs, and what they give in float32."""
    inputs, constants = (
        [np.asarray(x).astype(dtype).astype(np.float32) for x in arrays]
        for arrays in (inputs, constants)
    )
    model, feed = one_node(operator, inputs, constants, **settings)
    expected = OnnxRuntime(model).run(feed)["y0"]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name)
        )
    return model, {name: x.astype(dtype) for name, x in feed.items()}, expected


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    step = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=step, atol=1e-4)


ONES, LARGE = np.ones(4), normal(40, 5, 4, 64)
COMPOSED = [
    ("BatchNormalization", [normal(1013, 9, 8, 4)], [ONES, 0 * ONES, 1013 * ONES, 25 * ONES], {}),
    ("Gemm", [LARGE, LARGE.T], [], {"alpha": 1 / 64}),
    ("Gemm", [LARGE / 2, LARGE.T], [np.full((4, 4), -51000)], {}),
    ("FusedMatMul", [LARGE, LARGE.T], [], {"alpha": 1 / 64, "domain": "com.microsoft"}),
    ("Mean", [normal(50000, 999, 4)] * 3, [], {}),
    ("Sum", [60000 * ONES, 30000 * ONES, -50000 * ONES], [], {}),
    ("ReduceL2", [10 * LARGE], [], {}),
    ("Einsum", [LARGE, LARGE.T, np.eye(4) / 64], [], {"equation": "ij,jk,kl->il"}),
    ("MeanVarianceNormalization", [normal(0, 300, 2, 2, 4, 4)], [], {}),
    ("LpNormalization", [10 * LARGE], [], {}),
    ("Attention", [normal(0, 300, 1, 2, 3, 8)] * 3, [], {"opset": 23}),
    (
        "SkipLayerNormalization",
        [normal(50000, 3000, 1, 2, 4)] * 2,
        [ONES],
        {"domain": "com.microsoft"},
    ),
]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("operator", "inputs", "constants", "settings"), COMPOSED)
def test_a_composed_operator_computes_in_float32(operator, inputs, constants, settings, dtype):
    model, feed, expected = narrowed(operator, inputs, constants, dtype, **settings)
    with load(model) as network:
        assert_rounded_once(network.run(feed)["y0"], expected, dtype)


@pytest.mark.parametrize(
    ("operator", "shapes", "settings", "layer"),
    [
        ("Conv", [(1, 2, 5), (3, 2, 3), (3,)], {}, "Convolution2d"),
        ("Gemm", [(2, 4), (4, 3), (3,)], {}, "FullyConnected"),
        ("Gemm", [(2, 4), (4, 3), ()], {}, "FullyConnected"),
        ("LayerNormalization", [(2, 3, 4), (3, 4), (3, 4)], {"axis": 1}, "LayerNormalization"),
        ("LSTM", [(3, 1, 2), (1, 8, 2), (1, 8, 2), (1, 16)], {"hidden_size": 2}, "Lstm"),
        ("Softmax", [(2, 3)], {}, "Softmax"),
    ],
)
def test_an_operator_of_one_layer_stays_narrow(operator, shapes, settings, layer):
    x, *constants = (normal(0, 1, *shape) for shape in shapes)
    model, _, _ = narrowed(operator, [x], constants, np.float16, **settings)
    with load(model) as network:
        assert [each.type for each in computing(network.plan)] == [layer]
        assert "Cast" not in [each.type for each in network.plan.layers]


@pytest.mark.parametrize(
    ("operator", "constant", "layers"), [("Div", 32768, 2), ("Mul", 4, 1), ("Add", 0.1, 1)]
)
def test_only_what_is_exact_is_folded_into_narrow_weights(operator, constant, layers):
    model = make_model(
        f"(float16[4, 16] x) => (float16[4, 4] y) {{ t = MatMul(x, w) y = {operator}(t, c) }}",
        w=normal(6e-4, 1e-4, 16, 4).astype(np.float16),
        c=np.full(4, constant, np.float16),
    )
    feed = {"x": normal(9000, 999, 4, 16).astype(np.float16)}
    with load(model) as network:
        np.testing.assert_allclose(network.run(feed)["y"], OnnxRuntime(model).run(feed)["y"], 2e-3)
        assert len(computing(network.plan)) == layers


def parts_of_layer_normalization(dtype):
    backend = ArrayBackend("Parts")
    functions = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}
    backend.implements(
        ElementwiseBinary, operation=[BinaryOperation[name] for name in functions], dtypes=dtype
    )(lambda layer, a, b: functions[layer.operation.name](a, b))
    backend.implements(ElementwiseUnary, operation=UnaryOperation.SQRT, dtypes=dtype)(
        lambda layer, x: np.sqrt(x)
    )
    backend.implements(Reduce, operation=ReduceOperation.MEAN, dtypes=dtype)(
        lambda layer, x: x.mean(layer.axes, keepdims=layer.keep_dims)
    )
    return backend


@pytest.mark.parametrize(
    ("takes", "runs_on"),
    [
        (DataType.FLOAT16, "CpuRef"),
        (DataType.FLOAT32, "Parts"),
        ([DataType.FLOAT16, DataType.FLOAT32], "Parts"),
    ],
)
def test_a_narrow_layer_is_lowered_in_float32_or_not_at_all(takes, runs_on):
    model, feed, expected = narrowed(
        "LayerNormalization", [normal(0, 400, 2, 4)], [ONES], np.float16
    )
    plugins = [parts_of_layer_normalization(takes)]
    with nnplug.load(as_source(model), ["Parts"], plugins=plugins) as network:
        assert_rounded_once(network.run(feed)["y0"], expected, np.float16)
        assert {layer.backend for layer in computing(network.plan)} == {runs_on}
