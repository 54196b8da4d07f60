"""What ONNX's node suite leaves out agrees with ONNX Runtime: constant weights, older opsets, and
the ranks and attributes for which an operator is composed another way."""

import itertools

import numpy as np
import pytest

from nnplug.readers.onnx.survey import supported_operators
from support.ort import assert_matches, computing, one_node

RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def layers_of(operator, inputs, constants=(), **settings):
    (plan,) = assert_matches(*one_node(operator, inputs, constants, **settings))
    return [layer.type for layer in computing(plan)]


def window(rank):
    return {
        "strides": [2, 1, 3][:rank],
        "dilations": [2, 1, 1][:rank],
        "pads": [1, 0, 1][:rank] + [2, 1, 0][:rank],
    }


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_convolution_of_any_rank_is_one_2d_layer(rank, groups):
    parameters = real(8, 4 // groups, *[3, 2, 2][:rank]), real(8)
    found = layers_of(
        "Conv", [real(2, 4, *[7, 5, 6][:rank])], parameters, group=groups, **window(rank)
    )
    expected = "DepthwiseConvolution2d" if groups == 4 and rank < 3 else "Convolution2d"
    assert [name for name in found if "Convolution" in name] == [expected]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolutions_agree(rank, groups, mode):
    stated = {**window(rank), "output_padding": [1, 0, 2][:rank]}
    settings = stated if mode == "NOTSET" else {"auto_pad": mode, "strides": [2] * rank}
    parameters = real(4, 3, *[3, 2, 3][:rank]), real(3 * groups)
    found = layers_of(
        "ConvTranspose", [real(2, 4, *[4, 3, 2][:rank])], parameters, group=groups, **settings
    )
    assert "TransposeConvolution2d" in found


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("ceil_mode", "option"), list(itertools.product([0, 1], [0, 1])))
def test_pooling_agrees_at_its_edges(rank, ceil_mode, option):
    x = real(2, 3, *[8, 6, 5][:rank])
    settings = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    layers_of("AveragePool", [x], ceil_mode=ceil_mode, count_include_pad=option, **settings)
    layers_of("MaxPool", [x], outputs=2, ceil_mode=ceil_mode, storage_order=option, **settings)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "target", [[None, np.float32([1, 1, 2, 1.7])], [None, None, [1, 2, 3, 11]]]
)
def test_resizing_agrees(coordinates, mode, target):
    x = real(1, 2, 5, 6)
    layers_of("Resize", [x], target, mode=mode, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize(
    ("opset", "operator", "settings"),
    [
        (9, "Upsample", {}),
        (10, "Resize", {"mode": "linear"}),
        (13, "Resize", {}),
        (13, "Resize", {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}),
        (13, "Resize", {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
    ],
)
def test_the_usual_upsampling_is_the_resize_layer(opset, operator, settings):
    constants = [None] * (opset > 10) + [np.float32([1, 1, 2, 3])]
    assert layers_of(operator, [real(1, 2, 4, 5)], constants, opset=opset, **settings) == ["Resize"]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "settings", "lengths"),
    [
        ("LSTM", {}, None),
        ("LSTM", {}, [2, 4]),
        ("LSTM", {"clip": 0.5, "input_forget": 1}, None),
        ("GRU", {}, [4, 1]),
        ("GRU", {"linear_before_reset": 1}, None),
        ("RNN", {}, [3, 4]),
    ],
)
def test_recurrence_agrees_and_a_plain_lstm_is_the_layer(operator, settings, lengths, direction):
    count, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[operator]
    states = [real(count, 2, 3) for _ in range(1 + (operator == "LSTM"))]
    weights = real(count, gates * 3, 5), real(count, gates * 3, 3), real(count, gates * 6)
    found = layers_of(
        operator,
        [real(4, 2, 5)],
        [*weights, lengths and np.int32(lengths), *states],
        outputs=1 + len(states),
        hidden_size=3,
        direction=direction,
        **settings,
    )
    assert found.count("Lstm") == (count if operator == "LSTM" and not (settings or lengths) else 0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (2, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->jk", [(3, 3, 2), (4,)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum_agrees(equation, shapes):
    layers_of("Einsum", [real(*shape) for shape in shapes], equation=equation)


@pytest.mark.parametrize(
    ("opset", "operator", "constants", "settings"),
    [
        (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 2.0]}),
        (7, "BatchNormalization", [abs(real(3)) for _ in range(4)], {}),
        (7, "Selu", [], {}),
        (9, "Slice", [], {"starts": [1, -3], "ends": [9, -1], "axes": [1, 3]}),
        (9, "TopK", [], {"k": 2, "outputs": 2}),
        (10, "Pad", [], {"pads": [0, 0, 1, -1, 0, 0, 2, 1], "value": 3.0}),
        (10, "Clip", [], {"min": -0.5}),
        (11, "Softmax", [], {"axis": 2}),
        (11, "LogSoftmax", [], {}),
        (11, "Hardmax", [], {}),
        (11, "Split", [], {"axis": -1, "split": [2, 3], "outputs": 2}),
        (11, "Unsqueeze", [], {"axes": [-1, 0]}),
        (11, "ReduceSum", [], {"axes": [1, -1], "keepdims": 0}),
        (13, "ReduceL2", [], {"axes": [2]}),
        (13, "ReduceLogSumExp", [], {"axes": [0, 2], "keepdims": 0}),
        (13, "Slice", [[-99, 4], [-99, -99], [2, 3], [-1, -2]], {}),
        (13, "Tile", [[1, 2, 1, 3]], {}),
        (13, "LRN", [], {"size": 3, "alpha": 0.5}),
        (17, "LayerNormalization", [real(4, 5), real(5)], {"axis": 2}),
        (18, "GatherND", [[[[2, -1]], [[0, 1]]]], {"batch_dims": 1}),
        (18, "Mod", [np.float32(-0.7)], {"fmod": 1}),
        (21, "GroupNormalization", [real(3), real(3)], {"num_groups": 3}),
    ],
)
def test_each_opsets_form_of_an_operator_agrees(opset, operator, constants, settings):
    layers_of(operator, [real(2, 3, 4, 5)], constants, opset=opset, **settings)


@pytest.mark.parametrize(
    ("operator", "constants", "settings"),
    [
        ("BiasGelu", [real(4)], {}),
        ("FastGelu", [real(4)], {}),
        ("QuickGelu", [], {"alpha": 1.5}),
        ("FusedMatMul", [real(5, 4)], {"transB": 1, "alpha": 0.5}),
        ("SkipLayerNormalization", [real(2, 3, 4), real(4), real(4), real(4)], {}),
        ("DynamicQuantizeMatMul", [np.int8(real(4, 5) * 20), abs(real(5)), None, real(5)], {}),
    ],
)
def test_onnx_runtimes_fused_operators_agree(operator, constants, settings):
    layers_of(operator, [real(2, 3, 4)], constants, domain="com.microsoft", **settings)


@pytest.mark.parametrize("length", [16, 4096])
def test_short_and_long_frames_transform_alike(length):
    found = layers_of("STFT", [real(1, 2 * length, 1)], [np.int64(length // 2), real(length)])
    assert ("DFT" in found) == (length == 4096)


def test_a_product_with_constant_weights_is_fully_connected():
    assert layers_of("MatMul", [real(2, 3, 4)], [real(4, 5)]) == ["FullyConnected"]
    assert layers_of("Gemm", [real(3, 4)], [real(5, 4), real(1, 5)], transB=1) == ["FullyConnected"]


def test_the_table_says_how_each_operator_is_read():
    table = supported_operators()
    assert table["Conv"] == table["com.microsoft.QLinearAdd"] == "layers"
    assert (table["Selu"], table["TopK"]) == ("function body", "stand-in")
    assert not {"Multinomial", "StringConcat"} & set(table)


@pytest.mark.parametrize(
    ("operator", "shape", "constants", "settings"),
    [
        ("Resize", (0, 3, 4, 4), [None, None, [0, 3, 8, 8]], {"mode": "linear"}),
        ("Resize", (0, 3, 4, 4), [None, np.float32([1, 1, 2, 2])], {"mode": "cubic"}),
        ("Resize", (1, 3, 0, 4), [None, np.float32([1, 1, 2, 2])], {}),
        ("Hardmax", (2, 0), [], {}),
        ("LRN", (1, 0, 2, 2), [], {"size": 3}),
        ("LRN", (1, 3, 0, 2), [], {"size": 3}),
        ("Conv", (1, 0, 4, 4), [real(2, 0, 3, 3)], {}),
        ("Compress", (0, 2), [[False, True]], {"axis": 0}),
        ("RNN", (0, 1, 2), [real(1, 4, 2), real(1, 4, 4)], {"hidden_size": 4, "outputs": 2}),
    ],
)
def test_empty_tensors_pass_through(operator, shape, constants, settings):
    assert_matches(*one_node(operator, [real(*shape)], constants, **settings))
