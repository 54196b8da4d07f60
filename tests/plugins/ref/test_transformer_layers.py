"""API 1.1's layers against ONNX's reference, and the inputs that they refuse."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import nnplug_spec as spec
from support.graphs import reference_backend
from support.litert import noise
from support.models import assert_agrees
from support.ort import OnnxRuntime, one_node

QUERY, KEY, VALUE = noise(2, 4, 3, 8), noise(2, 2, 7, 8), noise(2, 2, 7, 5)
MASK, NO_MASK = noise(2, 1, 3, 7), np.zeros((1, 1, 1, 1), np.float32)
ALL, FIRST = np.int32([7]), np.int32([0])
CODES, SCALES, CENTRE = noise(5, 2, 8, dtype=np.uint8), noise(5, 2), np.float32([[8]])


def run(layer, *arrays):
    builder = spec.GraphBuilder()
    (node,) = builder.build({"y": builder.add(layer, *arrays)}).nodes
    return reference_backend().run(node, arrays)[0]


def assert_is_onnx(actual, operator, *inputs, **attributes):
    feed = {f"x{index}": x for index, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    node = helper.make_node(operator, names, ["y"], **attributes)
    ports = ([helper.make_empty_tensor_value_info(name) for name in side] for side in (feed, "y"))
    evaluator = ReferenceEvaluator(helper.make_graph([node], operator, *ports), opsets={"": 25})
    assert_agrees({"y": actual}, {"y": evaluator.run(None, feed)[0]}, 1e-6)


@pytest.mark.parametrize("lengths", [[7, 7], [5, 2], [0, 3]])
@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (2, 0.0), (0, 0.5)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_sees_the_keys_that_onnx_sees(causal, window, softcap, lengths):
    layer = spec.Attention(scale=0.3, causal=causal, window=window, softcap=softcap)
    y = run(layer, QUERY, KEY, VALUE, MASK, np.int32(lengths), np.int32(lengths) - 3)
    inputs = QUERY, KEY, VALUE, MASK, None, None, np.int64(lengths)
    settings = {"is_causal": causal, "left_window_size": window - 1, "softcap": softcap}
    assert_is_onnx(y, "Attention", *inputs, scale=0.3, **settings)


def test_attention_ignores_nan_beyond_the_length():
    key, value, mask = KEY.copy(), VALUE.copy(), MASK.copy()
    key[:, :, 4:] = value[:, :, 4:] = mask[..., 4:] = np.nan
    y = run(spec.Attention(scale=1), QUERY, key, value, mask, np.int32([4]), FIRST)
    assert_is_onnx(y, "Attention", QUERY, KEY[:, :, :4], VALUE[:, :, :4], MASK[..., :4], scale=1.0)


def test_a_query_whose_mask_hides_every_key_gives_zeros():
    mask = MASK.copy()
    mask[1, 0, 2] = -np.inf
    y = run(spec.Attention(scale=1), QUERY, KEY, VALUE, mask, ALL, FIRST)
    assert not y[1, :, 2].any()
    assert_is_onnx(y, "Attention", QUERY, KEY, VALUE, mask, scale=1.0)


def test_half_floats_are_summed_in_float32():
    x = np.full((1, 1, 2, 8), 200, np.float16)
    y = run(spec.Attention(scale=1), x, x, x, NO_MASK.astype(x.dtype), np.int32([2]), FIRST)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(run(spec.RmsNormalization(), 2 * x, x[0, 0, 0]), x)


def test_rms_normalization_is_onnxs():
    y = run(spec.RmsNormalization(epsilon=0.5), QUERY, noise(8))
    assert_is_onnx(y, "RMSNormalization", QUERY, noise(8), epsilon=0.5)


@pytest.mark.parametrize("pairs", [4, 1])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_is_onnxs(interleaved, pairs):
    cos, sin = noise(2, 3, pairs), noise(2, 3, pairs, seed=1)
    y = run(spec.RotaryEmbedding(interleaved=interleaved), QUERY, cos[:, None], sin[:, None])
    settings = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs}
    assert_is_onnx(y, "RotaryEmbedding", QUERY, cos, sin, **settings)


@pytest.mark.parametrize("start", [[2], [0, 4]])
def test_a_cache_update_is_onnxs_tensor_scatter(start):
    y = run(spec.CacheUpdate(2), KEY, noise(2, 2, 3, 8), np.int32(start))
    assert_is_onnx(y, "TensorScatter", KEY, noise(2, 2, 3, 8), np.resize(start, 2))


@pytest.mark.parametrize(
    ("start", "expected"), [(-2, [9, 0, 0, 0]), (2, [0, 0, 7, 8]), (4, [0] * 4), (-3, [0] * 4)]
)
def test_a_cache_update_leaves_out_what_falls_outside(start, expected):
    y = run(spec.CacheUpdate(0), np.zeros(4, np.int8), np.int8([7, 8, 9]), np.int32([start]))
    assert y.tolist() == expected


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_mean_what_they_do_to_onnx_runtime(bits):
    codes, sizes = noise(5, 2, 2 * bits, dtype=np.uint8), {"bits": bits, "block_size": 16}
    packed, rows = (codes, SCALES, np.float32([[2 ** (bits - 1)]])), np.int64([[4, -5, 1]])
    product = [codes, SCALES, None, None, noise(5)]
    settings = {"domain": "com.microsoft", **sizes}
    model, feed = one_node("MatMulNBits", [noise(3, 32)], product, K=32, N=5, **settings)
    y = run(spec.BlockQuantizedFullyConnected(**sizes), noise(3, 32), *packed, noise(5))
    assert_agrees({"y0": y}, OnnxRuntime(model).run(feed), 1e-6)
    model, _ = one_node(
        "GatherBlockQuantized", [], [codes.reshape(5, -1), rows, SCALES], **settings
    )
    y = run(spec.BlockQuantizedGather(**sizes), *packed, rows)
    assert_agrees({"y0": y}, OnnxRuntime(model).run({}), 1e-6)


PRODUCT = spec.BlockQuantizedFullyConnected(block_size=16)


@pytest.mark.parametrize(
    ("layer", "inputs", "problem"),
    [
        (
            spec.Attention(scale=1),
            [QUERY[:, :3], KEY, VALUE, MASK, ALL, FIRST],
            "3 heads do not make 2",
        ),
        (spec.Attention(scale=1), [QUERY, KEY[..., :4], VALUE, MASK, ALL, FIRST], "key"),
        (spec.Attention(scale=1), [QUERY, KEY, VALUE, MASK[0], ALL, FIRST], "mask"),
        (
            spec.Attention(scale=1),
            [QUERY, KEY, VALUE, noise(1, 3, 1, 1), ALL, FIRST],
            "not broadcast",
        ),
        (
            spec.Attention(scale=1),
            [QUERY, KEY, VALUE, MASK, np.int64([7]), FIRST],
            "length is SIGNED64",
        ),
        (
            spec.Attention(scale=1),
            [QUERY, KEY, VALUE, MASK, ALL, FIRST.repeat(3)],
            r"not \[1\] or \[2\]",
        ),
        (spec.Attention(scale=1, window=-1), [QUERY, KEY, VALUE, MASK, ALL, FIRST], "negative"),
        (spec.RmsNormalization(), [QUERY, noise(3)], "scale"),
        (spec.RotaryEmbedding(), [noise(2, 7), noise(2, 4), noise(2, 4)], "4 pairs do not fit"),
        (spec.RotaryEmbedding(), [noise(2, 8), noise(2, 4), noise(1, 4)], "sin"),
        (spec.CacheUpdate(2), [KEY, VALUE, FIRST], "update"),
        (spec.CacheUpdate(0), [KEY, KEY, np.int32([0, 0])], "start"),
        (PRODUCT, [noise(16), CODES, SCALES, CENTRE, noise(5)], "does not fit a matrix"),
        (PRODUCT, [noise(32), CODES[..., :4], SCALES, CENTRE, noise(5)], "weights"),
        (PRODUCT, [noise(32), CODES, SCALES, SCALES[:, :1], noise(5)], "zero_points"),
        (spec.BlockQuantizedGather(bits=3), [CODES, SCALES, CENTRE, FIRST], "2, 4 or 8, not 3"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, inputs, problem):
    with pytest.raises(spec.LayerValidationError, match=problem):
        spec.GraphBuilder().add(layer, *inputs)
