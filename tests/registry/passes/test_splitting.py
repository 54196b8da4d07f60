"""The parts of API 1.1's layers compute what CpuRef does for the whole."""

import gc
import weakref

import numpy as np
import pytest

import nnplug_spec as spec
from nnplug.passes.splitting import split
from support.litert import noise

QUERY, KEY, VALUE = noise(2, 4, 3, 8), noise(2, 2, 7, 8), noise(2, 2, 7, 5)
NO_MASK = np.zeros((1, 1, 1, 1), np.float32)
HIDING = np.where(noise(2, 1, 3, 7) > 0.5, noise(2, 1, 3, 7), -np.inf)
HIDING[0, 0, 1] = -np.inf


def alone(layer, arrays, computed):
    """A graph of one layer, whose first `computed` inputs are the network's."""
    builder, feeds = spec.GraphBuilder(), {f"x{i}": x for i, x in enumerate(arrays[:computed])}
    inputs = [
        builder.input(n, x.shape, spec.DataType.from_numpy(x.dtype)) for n, x in feeds.items()
    ]
    return builder.build({"y": builder.add(layer, *inputs, *arrays[computed:])}), feeds


@pytest.fixture(params=["constants", "computed"])
def assert_splits(request, reference):
    def check(layer, *arrays, data=1):
        whole, feeds = alone(layer, arrays, data if request.param == "constants" else len(arrays))
        parts = spec.Graph(split(whole.nodes[0]), whole.inputs, whole.outputs)
        actual, expected = (reference.run(graph, feeds)["y"] for graph in (parts, whole))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    return check


@pytest.mark.parametrize(
    ("length", "start"), [([7], [4]), ([5, 0], [2, 1]), ([9, -1], [-2]), ([6], [2**31 - 1, 0])]
)
@pytest.mark.parametrize("mask", [NO_MASK, HIDING], ids=["no mask", "hiding"])
@pytest.mark.parametrize(
    "fields", [{}, {"causal": True}, {"window": 2}, {"causal": True, "window": 2, "softcap": 1}]
)
def test_attention_keeps_nan_beyond_the_length_out(assert_splits, fields, mask, length, start):
    beyond = np.arange(7) >= np.resize(length, (2, 1, 1, 1))
    key, value = (np.where(beyond.mT, np.nan, x) for x in (KEY, VALUE))
    mask = mask if mask.size == 1 else np.where(beyond, np.nan, mask)
    inputs = QUERY, key, value, mask, np.int32(length), np.int32(start)
    assert_splits(spec.Attention(scale=0.4, **fields), *inputs, data=3)


@pytest.mark.parametrize(
    ("fields", "mask", "masking"),
    [
        ({}, NO_MASK, []),
        ({}, noise(1, 1, 3, 7), ["ElementwiseBinary"]),
        ({"causal": True}, NO_MASK, ["Select"]),
    ],
)
def test_constants_that_hide_nothing_cost_no_part(fields, mask, masking):
    inputs = QUERY[:, :2], KEY, VALUE, mask, np.int32([7]), np.int32([4])
    graph, _ = alone(spec.Attention(**{"scale": 1, **fields}), inputs, 3)
    types = [part.type for part in split(graph.nodes[0])]
    assert types == ["Transpose", "BatchMatMul", *masking, "Softmax", "BatchMatMul"]


@pytest.mark.parametrize(("fill", "guards"), [(np.finfo(np.float32).min, 0), (-np.inf, 1)])
def test_only_a_mask_that_may_hide_every_key_is_guarded(fill, guards):
    builder = spec.GraphBuilder()
    flags = builder.input("flags", (2, 1, 1, 7), spec.DataType.BOOLEAN)
    mask = builder.add(spec.Select(), flags, *np.float32([[0], [fill]]))
    query = builder.input("query", QUERY.shape)
    y = builder.add(spec.Attention(scale=1), query, KEY, VALUE, mask, np.int32([7]), np.int32([0]))
    graph = builder.build({"y": y})
    assert [part.type for part in split(graph.nodes[1], graph.producer)].count("Select") == guards


@pytest.mark.parametrize("pairs", [4, 3, 1])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(assert_splits, interleaved, pairs):
    tables = (noise(2, 1, 3, pairs, seed=seed) for seed in range(2))
    assert_splits(spec.RotaryEmbedding(interleaved=interleaved), QUERY, *tables)


@pytest.mark.parametrize("scale", [noise(8), np.ones(8, np.float32)])
def test_rms_normalization(assert_splits, scale):
    assert_splits(spec.RmsNormalization(epsilon=0.3), QUERY, scale)


@pytest.mark.parametrize(
    ("axis", "start"), [(2, [3]), (2, [-2, 5]), (2, [7, 2**31 - 1]), (0, [1]), (3, [0, 6])]
)
def test_cache_update(assert_splits, axis, start):
    update = noise(*KEY.shape[:axis], 3, *KEY.shape[axis + 1 :])
    assert_splits(spec.CacheUpdate(axis), KEY, update, np.int32(start), data=2)


@pytest.mark.parametrize("zero_points", [np.float32([[3]]), noise(5, 2, seed=1)])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights(assert_splits, bits, zero_points):
    packed = noise(5, 2, bits, dtype=np.uint8), noise(5, 2) / 2**bits, zero_points
    sizes = {"bits": bits, "block_size": 8}
    assert_splits(spec.BlockQuantizedFullyConnected(**sizes), noise(3, 16), *packed, noise(5))
    assert_splits(spec.BlockQuantizedGather(**sizes), *packed, np.int32([[4, -1, 9]]), data=0)


def test_unpacked_weights_are_shared_for_as_long_as_a_part_holds_them():
    codes = spec.GraphBuilder().constant(noise(256, 2, 16, dtype=np.uint8))

    def unpacked(rows, scale):
        constants = codes, scale * noise(256, 2), np.float32([[8]]), noise(256)
        graph, _ = alone(spec.BlockQuantizedFullyConnected(), [noise(rows, 64), *constants], 1)
        return split(graph.nodes[0])[0].inputs[1]

    first = unpacked(1, 1)
    assert unpacked(9, 1) is first
    np.testing.assert_array_equal(unpacked(1, 2).value, 2 * first.value)
    held = weakref.ref(first)
    del first
    gc.collect()
    assert held() is None
