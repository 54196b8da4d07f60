"""Convolutions and matrix products, in every kind of quantization, against LiteRT."""

import numpy as np
import pytest

from support.litert import (
    SAME,
    VALID,
    Fused,
    Op,
    Tensor,
    assert_matches_litert,
    const,
    feed,
    noise,
    options,
)

KINDS = ["float", "uint8", "int8", "int8 per channel", "int16", "int16 with int32 bias"]
GEOMETRIES = [
    {"padding": SAME, "strideH": 1, "strideW": 1},
    {"padding": SAME, "strideH": 2, "strideW": 3, "fusedActivationFunction": Fused.RELU6},
    {"padding": VALID, "strideH": 2, "strideW": 1},
    {"padding": SAME, "strideH": 1, "strideW": 2, "dilationHFactor": 2, "dilationWFactor": 3},
]


def operands(kind, input_shape, weights_shape, axis=0):
    """An input, weights, a bias and an output whose range the results about fill."""
    channels = weights_shape[axis]
    if kind == "float":
        return (
            feed(noise(*input_shape)),
            const(noise(*weights_shape)),
            const(noise(channels)),
            Tensor(),
        )
    dtype = np.dtype(kind.split()[0])
    zero = {"uint8": 120, "int8": -9, "int16": 0}[dtype.name]
    step = 1 / np.iinfo(dtype).max
    scales = np.linspace(0.004, 0.01, channels) if "channel" in kind or kind == "int16" else 0.01
    if kind == "uint8":
        weights = const(noise(*weights_shape, dtype=dtype), scales, 133)
    else:
        weights = const(np.maximum(noise(*weights_shape, dtype=np.int8), -127), scales, axis=axis)
    bias = noise(channels) / step * 50
    return (
        feed(noise(*input_shape, dtype=dtype), step, zero),
        weights,
        const(bias.astype(np.int64 if kind == "int16" else np.int32), step * scales),
        Tensor(dtype, 6 * step, zero),
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("kind", KINDS)
def test_conv_2d(kind, geometry):
    *inputs, y = operands(kind, (2, 8, 9, 3), (5, 3, 2, 3))
    assert_matches_litert(Op("CONV_2D", inputs, y, options("Conv2D", **geometry)))


@pytest.mark.parametrize("kind", ["float", "int8 per channel"])
def test_grouped_conv_2d(kind):
    *inputs, y = operands(kind, (1, 5, 5, 6), (4, 3, 3, 3))
    assert_matches_litert(Op("CONV_2D", inputs, y, options("Conv2D", **GEOMETRIES[0])))


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("kind", KINDS[:5])
def test_depthwise_conv_2d(kind, geometry):
    *inputs, y = operands(kind, (2, 8, 9, 3), (1, 3, 2, 6), axis=3)
    table = options("DepthwiseConv2D", depthMultiplier=2, **geometry)
    assert_matches_litert(Op("DEPTHWISE_CONV_2D", inputs, y, table))


@pytest.mark.parametrize(
    ("padding", "stride", "size"),
    [
        (SAME, 2, (8, 10)),
        (SAME, 2, (7, 9)),
        (VALID, 2, (9, 10)),
        (VALID, 4, (16, 19)),
        (SAME, 1, (4, 5)),
    ],
)
@pytest.mark.parametrize("kind", ["float", "uint8", "int8 per channel", "int16"])
def test_transpose_conv(kind, padding, stride, size):
    x, weights, bias, y = operands(kind, (2, 4, 5, 3), (4, 3, 2, 3))
    table = options("TransposeConv", padding=padding, strideH=stride, strideW=stride)
    assert_matches_litert(Op("TRANSPOSE_CONV", [[2, *size, 4], weights, x, bias], y, table))


@pytest.mark.parametrize(("padding", "stride", "dilation"), [(SAME, 2, 1), (VALID, 1, 2)])
def test_conv_3d(padding, stride, dilation):
    table = options(
        "Conv3D", padding=padding, strideD=stride, strideH=1, strideW=2, dilationDFactor=dilation
    )
    inputs = [feed(noise(2, 6, 5, 7, 3)), noise(3, 2, 3, 3, 4), noise(4)]
    assert_matches_litert(Op("CONV_3D", inputs, Tensor(), table))


@pytest.mark.parametrize(("padding", "size"), [(SAME, (6, 4, 10)), (VALID, (7, 5, 11))])
def test_conv_3d_transpose(padding, size):
    table = options("Conv3D", padding=padding, strideD=2, strideH=1, strideW=2)
    inputs = [[2, *size, 4], noise(3, 2, 3, 4, 3), feed(noise(2, 3, 4, 5, 3)), noise(4)]
    assert_matches_litert(Op("CONV_3D_TRANSPOSE", inputs, Tensor(), table))


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_fully_connected(kind, keep):
    *inputs, y = operands(kind, (2, 3, 20), (7, 20))
    table = options("FullyConnected", keepNumDims=keep, fusedActivationFunction=Fused.RELU)
    assert_matches_litert(Op("FULLY_CONNECTED", inputs, y, table))


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_fully_connected_without_bias_flattens_to_the_depth_of_its_weights(kind):
    x, weights, _, y = operands(kind, (2, 3, 2, 2), (5, 12))
    assert_matches_litert(Op("FULLY_CONNECTED", [x, weights, None], y, options("FullyConnected")))


@pytest.mark.parametrize("label", [np.int8, np.uint8])
def test_dynamic_range_weights_are_int8_whatever_their_label(label):
    weights = const(np.maximum(noise(7, 64, dtype=np.int8), -127).view(label), 0.01)
    inputs = [feed(noise(2, 64)), weights, noise(7)]
    # LiteRT quantizes the input as well.
    assert_matches_litert(
        Op("FULLY_CONNECTED", inputs, Tensor(), options("FullyConnected")), tolerance=5e-2
    )


def test_int4_weights():
    x, _, bias, y = operands("int8 per channel", (1, 4, 4, 3), (5, 3, 3, 3))
    packed = noise(68, dtype=np.uint8)  # 135 weights leave the last half byte spare.
    weights = Tensor("int4", np.linspace(0.004, 0.01, 5), 0, (5, 3, 3, 3), value=packed)
    y.scale /= 4
    assert_matches_litert(Op("CONV_2D", [x, weights, bias], y, options("Conv2D", **GEOMETRIES[0])))


@pytest.mark.parametrize(("adj_x", "adj_y"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int16])
def test_batch_matmul(dtype, adj_x, adj_y):
    step = None if dtype is np.float32 else 1 / np.iinfo(dtype).max
    zero = 5 * (dtype is np.int8)
    a = feed(noise(2, 1, *((6, 4) if adj_x else (4, 6)), dtype=dtype), step, zero)
    b = feed(noise(3, *((5, 6) if adj_y else (6, 5)), dtype=dtype), step, -zero)
    table = options("BatchMatMul", adjX=adj_x, adjY=adj_y)
    assert_matches_litert(Op("BATCH_MATMUL", [a, b], Tensor(dtype, step and 2 * step, zero), table))


def test_batch_matmul_with_dynamic_range_weights():
    inputs = [feed(noise(2, 3, 32)), const(noise(32, 5, dtype=np.int8), 0.01)]
    assert_matches_litert(
        Op("BATCH_MATMUL", inputs, Tensor(), options("BatchMatMul")), tolerance=5e-2
    )
