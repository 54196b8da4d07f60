"""Signed zeros, infinities, the ends of the integer types, and empty tensors, against LiteRT."""

import numpy as np
import pytest

import nnplug
from support.litert import (
    SAME,
    Fused,
    Graph,
    LiteRt,
    Op,
    Tensor,
    assert_matches_litert,
    feed,
    noise,
    options,
)

SPECIAL = np.float32([0, -0.0, 1, -2, 6, 0.1, 0.2, 1e-30, -1e30, np.inf, -np.inf, np.nan])


def run(graph):
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        (result,) = network.run(graph.feeds).values()
    return result


@pytest.mark.parametrize("kind", ["ATAN2", "FLOOR_DIV"])
def test_every_pair_of_special_floats_gives_litert_s_value_and_sign(kind):
    divisors = SPECIAL[2:] if kind == "FLOOR_DIV" else SPECIAL  # LiteRT refuses to divide by 0.
    graph = Graph(Op(kind, map(feed, np.meshgrid(SPECIAL, divisors)), Tensor()))
    actual, (expected,) = run(graph), LiteRt(graph.file()).run(graph.feeds).values()
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


def on_large_integers(dtype):
    top = np.iinfo(dtype).max
    x, y = feed(np.array([top, -top, top - 2, 3], dtype)), Tensor(dtype)
    small = np.array([0, 1, -1, -top], dtype)
    ops = [
        Op("PADV2", [x, [[1, 2]], dtype(top - 1)], y),
        Op("RANGE", [dtype(top - 7), dtype(top), dtype(2)], y),
        Op("FILL", [[2], feed(dtype(top - 1))], y),
        Op("ONE_HOT", [feed([1, -1, 5]), 3, dtype(top), dtype(1 - top)], y, options("OneHot")),
        Op("MEAN", [feed(np.array([[top - 2], [1 - top]], dtype)), [1]], y),
        Op("SUM", [x, [0]], y) if dtype is np.int64 else Op("ADD_N", [x, small], y),
        Op("ADD", [x, small], y, options("Add", fusedActivationFunction=Fused.RELU)),
        Op("MAXIMUM", [x, dtype(top - 1)], y),
        Op("GREATER", [x, dtype(top - 1)], Tensor(bool)),
        Op("REDUCE_MIN", [x, [0]], y),
        Op("CUMSUM", [x, 0], y, options("Cumsum")),
        Op("FLOOR_MOD", [x, dtype(-7)], y),
        Op("SPARSE_TO_DENSE", [feed([1]), [3], dtype(top), dtype(top - 1)], y),
    ]
    return [pytest.param(op, id=f"{op.kind}-{dtype.__name__}") for op in ops]


@pytest.mark.parametrize(
    "op",
    [
        *on_large_integers(np.int32),
        *on_large_integers(np.int64),
        Op("POW", [feed([3, -7, 46339]), [19, 11, 2]], Tensor(np.int32)),
        Op("FLOOR_DIV", [feed([2**31 - 1, 1 - 2**31]), [1, 3]], Tensor(np.int32)),
    ],
)
def test_integers_that_no_float_holds_stay_exact(op):
    assert_matches_litert(op)


def test_bucketize_tells_apart_integers_that_round_to_one_float():
    # By the definition: LiteRT converts each input to float32 first.
    table = options("Bucketize", boundaries=[-np.inf, 0.5, 2.0**60, 1e30])
    op = Op("BUCKETIZE", [feed(np.int64([0, 1, 2**60 - 1, 2**60]))], Tensor(np.int32), table)
    assert run(Graph(op)).tolist() == [1, 2, 2, 3]


def test_an_update_starts_at_a_clamped_64_bit_index():
    op = Op(
        "DYNAMIC_UPDATE_SLICE", [feed([0, 0, 0]), [1], feed(np.int64([2**32]))], Tensor(np.int32)
    )
    assert run(Graph(op)).tolist() == [0, 0, 1]


def on_empty(shape, *undefined):
    """Operators on an empty image, except those that LiteRT refuses or crashes on."""
    x, y, channels = feed(noise(*shape)), Tensor(), shape[-1]
    window = {"padding": SAME, "strideH": 1, "strideW": 1}
    pool = options("Pool2D", filterHeight=2, filterWidth=2, **window)
    ops = [
        Op("RESIZE_BILINEAR", [x, [3, 5]], y, options("ResizeBilinear")),
        Op("RESIZE_NEAREST_NEIGHBOR", [x, [3, 5]], y, options("ResizeNearestNeighbor")),
        Op("MAX_POOL_2D", [x], y, pool),
        Op("L2_POOL_2D", [x], y, pool),
        Op("CONV_2D", [x, noise(2, 1, 1, channels), noise(2)], y, options("Conv2D", **window)),
        Op("FULLY_CONNECTED", [x, noise(2, channels), None], y, options("FullyConnected")),
        Op("BATCH_MATMUL", [x, x], y, options("BatchMatMul", adjY=True)),
        Op("SOFTMAX", [x], y, options("Softmax", beta=1)),
        Op("L2_NORMALIZATION", [x], y),
        Op("LOCAL_RESPONSE_NORMALIZATION", [x], y, options("LocalResponseNormalization", radius=1)),
        Op("SUM", [x, [0, 1]], y),
        Op("CUMSUM", [x, 1], y, options("Cumsum")),
        Op("RESHAPE", [x, [-1, 2]], y),
        Op("TILE", [x, [2, 2, 1, 2]], y),
        Op("PAD", [x, [[1, 0]] * 4], y),
        Op("CONCATENATION", [x, x], y, options("Concatenation", axis=1)),
        Op("SPLIT", [2, x], [y, Tensor()], options("Split", numSplits=2)),
        Op("SLICE", [x, [0] * 4, [-1] * 4], y),
        Op("REVERSE_V2", [x, [1]], y),
        Op("GATHER", [x, [1]], y, options("Gather", axis=2)),
        Op("SPACE_TO_DEPTH", [x], y, options("SpaceToDepth", blockSize=2)),
        Op("DEPTH_TO_SPACE", [x], y, options("DepthToSpace", blockSize=2)),
        Op("DYNAMIC_UPDATE_SLICE", [feed(noise(2, 2, 2, 4)), x, [0] * 4], y),
        Op("TOPK_V2", [x, 0], [y, Tensor(np.int32)]),
    ]
    return [pytest.param(op, id=f"{op.kind}-{shape}") for op in ops if op.kind not in undefined]


@pytest.mark.parametrize(
    "op",
    [
        *on_empty((0, 2, 2, 4)),
        *on_empty((1, 0, 2, 4), "CONV_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        *on_empty((1, 2, 2, 0), "CONV_2D", "FULLY_CONNECTED", "REVERSE_V2"),
    ],
)
def test_an_empty_tensor_goes_through(op):
    assert_matches_litert(op)


@pytest.mark.parametrize(
    ("kind", "inputs", "expected"),
    [
        ("L2_NORMALIZATION", [[[300, 400]]], [[0.6, 0.8]]),
        ("ADD_N", [[60000], [60000], [-60000]], [60000]),
    ],
)
def test_float16_does_not_overflow_inside_an_operator(kind, inputs, expected):
    op = Op(kind, [feed(np.float16(x)) for x in inputs], Tensor(np.float16))
    np.testing.assert_array_equal(run(Graph(op)), np.float16(expected), strict=True)
