"""ONNX Runtime's own fused and packed operators give what its kernels give."""

import ml_dtypes
import numpy as np
import pytest

import nnplug
from support.litert import noise
from support.ort import assert_matches, load, one_node

X = noise(2, 3, 32)
FLAGS = np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]])
TURNS = np.cos(noise(16, 8)), np.sin(noise(16, 8))


def check(operator, inputs, constants=(), tolerance=1e-5, domain="com.microsoft", **settings):
    model, feed = one_node(operator, inputs, constants, domain=domain, **settings)
    assert_matches(model, feed, tolerance=tolerance)


def octets(*shape):
    return noise(*shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Relu", None), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])],
)
def test_a_fused_convolution_adds_and_then_activates(name, parameters):
    constants = [noise(4, 3, 3, 3), noise(4), noise(1, 4, 3, 3)]
    check(
        "FusedConv", [noise(1, 3, 5, 5)], constants, activation=name, activation_params=parameters
    )


def test_a_fused_gemm_activates():
    check(
        "FusedGemm", [X[0]], [noise(32, 4), noise(4)], activation="LeakyRelu", activation_alpha=0.3
    )


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_its_normalizations_in_the_standard_domain_are_read_at_any_opset(operator):
    check(operator, [X], [noise(32)], domain="", opset=12)


def test_a_simplified_skip_normalization_adds_its_bias_first():
    constants = [noise(32), noise(32, seed=1)]
    check("SkipSimplifiedLayerNormalization", [X, noise(2, 3, 32, seed=1)], constants)


@pytest.mark.parametrize("positions", [None, np.int32([[4, 3, 2, 1, 0]])])
def test_embeddings_are_summed_and_normalized(positions):
    tables = [noise(9, 8), noise(7, 8), noise(2, 8), noise(8), noise(8, seed=1)]
    mask = np.int32([[1] * 5, [1, 1, 1, 0, 0]])
    check("EmbedLayerNormalization", [3 * FLAGS, FLAGS], [*tables, mask, positions], outputs=3)


def test_quantized_embeddings_are_dequantized():
    tables = [octets(9, 8), octets(7, 8), octets(2, 8), octets(8), octets(8)[::-1]]
    codes = [*np.float32([0.1, 0.2, 0.3, 0.01, 0.02]), *np.uint8([100, 110, 120, 130, 140])]
    mask = np.int32([[1] * 5, [1, 1, 1, 0, 0]])
    check("QEmbedLayerNormalization", [3 * FLAGS, FLAGS], [*tables, mask, *codes], outputs=2)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    "mask", [None, np.int32([5, 2]), np.int32([5, 4, 0, 1]), FLAGS, np.stack([FLAGS] * 3, 1)]
)
def test_attention_takes_each_kind_of_mask_and_a_past(mask, unidirectional):
    constants = [noise(32, 48) / 4, noise(48), mask, noise(2, 2, 2, 2, 8)]
    check("Attention", [X], constants, outputs=2, num_heads=2, unidirectional=unidirectional)


def test_attention_may_have_wider_values_and_a_bias_on_its_scores():
    constants = [noise(32, 32) / 4, noise(32), None, None, noise(1, 2, 3, 3)]
    check("Attention", [X], constants, num_heads=2, qkv_hidden_sizes=[8, 8, 16], scale=0.2)


def test_quantized_attention_projects_in_integers():
    weights, scales = noise(32, 48, dtype=np.int8) // 2, np.float32([0.01, 0.005])
    constants = [weights, noise(48), *scales, np.int32([3, 2]), np.uint8(120), np.int8(0)]
    check("QAttention", [octets(2, 3, 32)], constants, num_heads=2)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_extends_its_past(unidirectional):
    inputs = [noise(2, 3, 32, seed=seed) for seed in range(3)]
    pasts = [noise(2, 4, 2, 8, seed=seed) for seed in range(2)]
    constants = [noise(96), FLAGS, noise(2, 1, 3, 5), *pasts]
    settings = {"outputs": 3, "num_heads": 4, "unidirectional": unidirectional}
    check("MultiHeadAttention", inputs, constants, **settings)


@pytest.mark.parametrize(("tokens", "keys", "held"), [(3, 5, 0), (3, 2, 0), (2, 4, 2), (1, 3, 2)])
def test_causal_attention_may_have_more_or_fewer_keys_than_queries(tokens, keys, held):
    inputs = [noise(1, length, 16, seed=i) for i, length in enumerate([tokens, keys, keys])]
    pasts = [noise(1, 2, held, 8, seed=seed) for seed in range(2) if held]
    settings = {"outputs": 3, "num_heads": 2, "unidirectional": 1}
    check("MultiHeadAttention", inputs, [None, None, None, *pasts], **settings)


def test_multi_head_attention_takes_keys_that_are_already_by_head():
    check("MultiHeadAttention", [X, noise(2, 4, 6, 8), noise(2, 4, 6, 8, seed=1)], num_heads=4)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[5], [[0, 1, 2], [7, 9, 4]]])
@pytest.mark.parametrize(
    ("x", "settings"),
    [
        (X, {}),
        (noise(2, 2, 3, 16), {}),
        (X, {"num_heads": 1, "rotary_embedding_dim": 16}),
        (X, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding_turns_pairs(x, settings, positions, interleaved):
    check("RotaryEmbedding", [x, np.int64(positions)], TURNS, interleaved=interleaved, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 2, "scale": 0.1},
        {"softcap": 0.5, "smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize(
    ("tokens", "held", "lasts"),
    [(3, 0, [2, 2]), (1, 5, [5, 3]), (3, 4, [6]), (1, 9, [4, 2])],
)
def test_group_query_attention_keeps_each_items_cache(tokens, held, lasts, settings):
    batch = len(lasts)
    inputs = [noise(batch, tokens, width, seed=seed) for seed, width in enumerate([64, 32, 32])]
    inputs += [noise(batch, 2, held, 16, seed=seed) for seed in range(2)]
    constants = [np.int32(max(lasts) + 1), *TURNS]
    settings = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2, **settings}
    check("GroupQueryAttention", [*inputs, np.int32(lasts)], constants, **settings)


def test_group_query_attention_hides_a_short_prompts_padding():
    inputs = [noise(2, 3, 16, seed=seed) for seed in range(3)]
    constants = [None, None, np.int32([2, 1]), np.int32(3)]
    check("GroupQueryAttention", inputs, constants, outputs=3, num_heads=1, kv_num_heads=1)


@pytest.mark.parametrize(("tokens", "held"), [(3, 0), (1, 2)])
def test_group_query_attention_takes_packed_inputs_positions_a_bias_and_sinks(tokens, held):
    pasts = [noise(1, 2, held, 16, seed=seed) for seed in range(2)]
    extras = [4 + np.arange(tokens)[None], noise(1, 4, tokens, 3), noise(4)]
    constants = [None, None, *pasts, np.int32([2]), np.int32(3), *TURNS, *extras]
    settings = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    check("GroupQueryAttention", [noise(1, tokens, 128)], constants, **settings)


def test_a_feature_that_the_reader_does_not_know_is_refused_not_ignored():
    model, _ = one_node("MultiHeadAttention", [X, X, X], domain="com.microsoft", num_heads=4)
    model.graph.node[0].attribute.add(name="sparse", i=1, type="INT")
    with pytest.raises(nnplug.ModelError, match='"sparse" is not supported'):
        load(model)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_packed_weights_multiply_with_a_last_block_that_is_not_full(bits, has_zeros):
    zeros = octets(5, -(-3 * bits // 8)) if has_zeros else None
    constants = [octets(5, 3, 2 * bits), noise(5, 3), zeros, None, noise(5)]
    check("MatMulNBits", [noise(2, 40)], constants, K=40, N=5, bits=bits, block_size=16)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_packed_rows_are_gathered(dtype, has_zeros):
    per_element = 2 if dtype is np.uint8 else 1
    table, zeros = (octets(6, n // per_element).astype(dtype) for n in (32, 2))
    constants = [table, np.int64([[5, 0, -2]]), noise(6, 2), zeros if has_zeros else None]
    check("GatherBlockQuantized", [], constants, opset=21, block_size=16)


@pytest.mark.parametrize("columns", [(), (32,)])
def test_a_dynamically_quantized_lstm_computes_in_floats(columns):
    weights = [noise(2, rows, 32, dtype=np.int8) // 2 for rows in (6, 8)]
    code = [abs(noise(2, *columns)) / 200, np.zeros((2, *columns), np.int8)]
    constants = [*weights, noise(2, 64), None, None, None, None, *code, *code]
    settings = {"outputs": 3, "hidden_size": 8, "direction": "bidirectional"}
    check("DynamicQuantizeLSTM", [noise(4, 1, 6)], constants, tolerance=5e-2, **settings)
