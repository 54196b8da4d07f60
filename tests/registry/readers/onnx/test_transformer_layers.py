"""Operators become API 1.1's layers where those fit, and give ONNX Runtime's results."""

import ml_dtypes
import numpy as np
import pytest

from support import decoders
from support.litert import noise
from support.ort import OnnxRuntime, assert_matches, computing, load, make_model, one_node

HEADS = [noise(2, 4, 3, 8), noise(2, 2, 3, 8), noise(2, 2, 3, 8, seed=1)]
PASTS = [noise(2, 2, 4, 8, seed=seed) for seed in range(2)]


def types(model, *feeds):
    return [layer.type for layer in computing(assert_matches(model, *feeds)[-1])]


@pytest.mark.parametrize(
    ("operator", "inputs", "constants", "attributes", "expected"),
    [
        ("Attention", HEADS, [], {"is_causal": 1, "softcap": 2.0}, ["Attention"]),
        ("Attention", HEADS, [noise(3, 3) > -1], {}, ["Attention"]),
        ("Attention", HEADS, [None, *PASTS], {"outputs": 3}, ["Concat", "Concat", "Attention"]),
        ("RMSNormalization", HEADS[:1], [noise(3, 8)], {"axis": 2}, ["RmsNormalization"]),
        ("RotaryEmbedding", HEADS[:1], [noise(2, 3, 4)] * 2, {}, ["RotaryEmbedding"]),
        ("TensorScatter", [PASTS[0], HEADS[1], np.int64([1, 0])], [], {}, ["CacheUpdate"]),
    ],
)
def test_a_standard_operator_is_its_layer(operator, inputs, constants, attributes, expected):
    assert types(*one_node(operator, inputs, constants, opset=24, **attributes)) == expected


def test_attention_that_also_gives_its_scores_is_read_by_its_definition():
    found = types(*one_node("Attention", HEADS, [None, *PASTS], opset=23, outputs=4))
    assert "Softmax" in found


@pytest.mark.parametrize("style", ["spelled", "operators", "packed"])
def test_a_decoder_is_made_of_the_layers(style):
    is_packed = style == "packed"
    model = decoders.with_runtime_operators(packed=is_packed)
    model = decoders.spelled_out() if style == "spelled" else model
    names, cache = [port.name for port in model.graph.input], decoders.empty_cache(model)
    steps = decoders.decode(OnnxRuntime(model).run, names, cache, [[[3, 4, 5]], [[6]], [[7, 8]]])
    expected = {"Attention": 2, "RmsNormalization": 5, "RotaryEmbedding": 4, "BroadcastTo": 0}
    expected["BlockQuantizedFullyConnected" if is_packed else "FullyConnected"] = 15
    for plan in assert_matches(model, *(feed for feed, _ in steps)):
        counts = decoders.layer_counts(plan)
        assert {name: counts[name] for name in expected} == expected
        for side in ("RotaryEmbedding", 1), ("Attention", 4):
            shared = {each.node.inputs[side[1]] for each in plan.layers if each.type == side[0]}
            assert len(shared) == 1 or all(x.is_constant for x in shared)


def test_a_cache_of_fixed_size_has_one_plan_for_every_total_length():
    inputs = [noise(1, 1, 16, seed=seed) for seed in range(3)] + [noise(1, 1, 9, 16)] * 2
    settings = {"domain": "com.microsoft", "outputs": 3, "num_heads": 1, "kv_num_heads": 1}
    model, feed = one_node(
        "GroupQueryAttention", [*inputs, np.int32([0]), np.array(1, np.int32)], **settings
    )
    feeds = [feed | {"x5": np.int32([n - 1]), "x6": np.array(n, np.int32)} for n in (1, 4, 9)]
    first, *others = assert_matches(model, *feeds)
    assert all(plan is first for plan in others)


def test_packed_weights_are_the_files_own_bytes():
    model = decoders.with_runtime_operators(1, packed=True)
    feed = {"input_ids": np.int64([[3]]), "attention_mask": np.int64([[1]])}
    longer = {name: np.tile(value, 2) for name, value in feed.items()}
    weights = []
    with load(model) as network:
        for tokens in feed, longer:
            network.run(tokens | decoders.empty_cache(model))
            layers = [each for each in network.plan.layers if each.type.endswith("Connected")]
            weights.append([each.node.inputs[1].value for each in layers])
    assert len(weights[0]) == 8
    assert all(map(np.shares_memory, *weights))


@pytest.mark.parametrize(
    ("depth", "layer"), [(40, "BlockQuantizedFullyConnected"), (35, "FullyConnected")]
)
def test_a_short_last_block_stays_packed_if_smaller_blocks_divide_it(depth, layer):
    constants = [noise(5, 2, 16, dtype=np.uint8), noise(5, 2), noise(5, 1, dtype=np.uint8)]
    settings = {"domain": "com.microsoft", "K": depth, "N": 5, "block_size": 32}
    assert types(*one_node("MatMulNBits", [noise(2, depth)], constants, **settings)) == [layer]


READERS = {
    "MatMul": (0, "y = MatMul(x, w)", "BlockQuantizedFullyConnected"),
    "Gemm": (1, "y = Gemm<transB=1>(x, w, bias)", "BlockQuantizedFullyConnected"),
    "Transpose": (1, "t = Transpose(w)  y = MatMul(x, t)", "BlockQuantizedFullyConnected"),
    "scaled": (
        0,
        "a = MatMul(x, w)  b = Add(a, bias)  y = Mul(b, bias)",
        "BlockQuantizedFullyConnected",
    ),
    "Gather": (1, "y = Gather(w, rows)", "BlockQuantizedGather"),
    "across blocks": (1, "y = MatMul(x, w)", "FullyConnected"),
    "columns": (0, "y = Gather(w, rows)", "Gather"),
}


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("reader", READERS)
def test_dequantized_blocks_stay_packed_along_the_rows_that_are_read(reader, dtype, has_zeros):
    axis, body, expected = READERS[reader]
    shape = (32, 2) if axis else (2, 32)
    model = make_model(
        f"""(float[3,32] x, int64[3] rows) => (float[3,32] y) {{
            w = DequantizeLinear<axis={axis}, block_size=16>(codes, scales{", zeros" * has_zeros})
            {body}
        }}""",
        opset=21,
        codes=noise(32, 32, dtype=np.int8).astype(dtype),
        zeros=noise(*shape, dtype=np.int8).astype(dtype),
        scales=noise(*shape),
        bias=noise(32),
    )
    assert types(model, {"x": noise(3, 32), "rows": np.int64([31, 0, -2])}) == [expected]


def test_four_bit_weights_with_a_scale_for_each_column_stay_packed():
    model = make_model(
        "(float[3,16] x) => (float[3,5] y) { w = DequantizeLinear(c, s, z)  y = MatMul(x, w) }",
        opset=21,
        c=noise(16, 5, dtype=np.int8).astype(ml_dtypes.int4),
        z=noise(5, dtype=np.int8).astype(ml_dtypes.int4),
        s=noise(5),
    )
    assert types(model, {"x": noise(3, 16)}) == ["BlockQuantizedFullyConnected"]


def test_a_negative_epsilon_is_computed_without_the_layer():
    case = one_node("RMSNormalization", [HEADS[0] + 9], [noise(8)], opset=24, epsilon=-0.5)
    assert "RmsNormalization" not in types(*case)
