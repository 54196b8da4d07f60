"""The models of the client and of the stored bundles, and what numpy makes of them."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import nnplug
import nnplug_spec as spec

LETTERS = "abcdefghijklmnopqrstuvwxyz .,?!-"
WIDTH, HEADS, DEPTH, CONTEXT, BLOCK, EPSILON = 32, 2, 16, 160, 16, 2**-10

RNG = np.random.RandomState(0)  # Its numbers are the same in every release of numpy.
SCALE, BIAS = np.float32(RNG.uniform(0.5, 1.5, (2, WIDTH)))
X = np.float32(RNG.standard_normal((2, WIDTH)))
ROWS = {"table": len(LETTERS), "query": WIDTH, "key": DEPTH, "value": DEPTH, "head": len(LETTERS)}
CODES = {name: np.uint8(RNG.randint(16, size=(rows, WIDTH))) for name, rows in ROWS.items()}
SCALES = {
    name: np.float32(RNG.uniform(0.02, 0.1, (rows, WIDTH // BLOCK))) for name, rows in ROWS.items()
}
ANGLES = np.outer(np.arange(CONTEXT), 100 ** -np.linspace(0, 1, DEPTH // 2))


def onnx_model(text, **constants):
    imports = '["": 23, "com.microsoft": 1, "acme": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 11, opset_import: {imports}> {text}")
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model.SerializeToString()


def plain():
    text = f"""g (float[rows, {WIDTH}] x) => (float[rows, {WIDTH}] y) {{
        normal = RMSNormalization<epsilon = {EPSILON}>(x, scale)
        gated = Mul(normal, x)
        y = Add(gated, bias)
    }}"""
    return onnx_model(text, scale=SCALE, bias=BIAS)


def plain_graph():
    """The same as `plain`, for the shape of `X`."""
    builder = spec.GraphBuilder()
    x = builder.input("x", X.shape)
    normal = builder.add(spec.RmsNormalization(epsilon=EPSILON), x, SCALE)
    gated = builder.add(spec.ElementwiseBinary(spec.BinaryOperation.MUL), normal, x)
    y = builder.add(spec.ElementwiseBinary(spec.BinaryOperation.ADD), gated, BIAS)
    return builder.build({"y": y})


def normalized(x):
    return x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + EPSILON) * SCALE


def plain_result(x):
    return normalized(x) * x + BIAS


def packed(name):
    """A matrix's 4-bit codes, two in a byte, as `[rows, blocks, bytes]`."""
    codes = CODES[name]
    return (codes[:, ::2] | codes[:, 1::2] << 4).reshape(len(codes), -1, BLOCK // 2)


def matrix(name):
    return (CODES[name] - 8.0) * SCALES[name].repeat(BLOCK, 1)


def decoder():
    """One block in 4 bits, in the operators that onnxruntime-genai writes."""
    nodes = []
    constants = {"scale": SCALE, "one": np.int64(1), "last_axis": np.int64([1])}
    constants |= {"cos": np.float32(np.cos(ANGLES)), "sin": np.float32(np.sin(ANGLES))}

    def add(operator, inputs, outputs, **attributes):
        names = outputs.split()
        nodes.append(helper.make_node(operator, inputs.split(), names, names[0], **attributes))

    def project(x, name, y):
        constants.update({f"{name}_codes": packed(name), f"{name}_scales": SCALES[name]})
        form = {"K": WIDTH, "N": ROWS[name], "bits": 4, "block_size": BLOCK}
        add("MatMulNBits", f"{x} {name}_codes {name}_scales", y, domain="com.microsoft", **form)

    add("ReduceSum", "attention_mask last_axis", "counts", keepdims=0)
    add("Sub", "counts one", "last")
    add("Cast", "last", "last32", to=TensorProto.INT32)
    add("Shape", "attention_mask", "mask_shape")
    add("Gather", "mask_shape one", "total")
    add("Cast", "total", "total32", to=TensorProto.INT32)
    constants |= {"table": packed("table").reshape(len(LETTERS), -1), "steps": SCALES["table"]}
    form = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
    add("GatherBlockQuantized", "table input_ids steps", "x", domain="com.microsoft", **form)
    add("RMSNormalization", "x scale", "normal", epsilon=EPSILON)
    for name in ("query", "key", "value"):
        project("normal", name, name)
    add(
        "GroupQueryAttention",
        "query key value past_key_values.0.key past_key_values.0.value last32 total32 cos sin",
        "mixed present.0.key present.0.value",
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=1,
        do_rotary=1,
    )
    add("Add", "x mixed", "sum")
    project("sum", "head", "logits")

    def port(name, *shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    def cache(prefix, length):
        return [port(f"{prefix}.0.{half}", 1, length, DEPTH) for half in ("key", "value")]

    inputs = [
        port("input_ids", "sequence", kind=TensorProto.INT64),
        port("attention_mask", "total", kind=TensorProto.INT64),
        *cache("past_key_values", "past"),
    ]
    outputs = [port("logits", "sequence", len(LETTERS)), *cache("present", "total")]
    arrays = [numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, arrays)
    imports = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=11).SerializeToString()


def logits(tokens):
    """The decoder's scores after each of these tokens, `[tokens, letters]`, with no cache."""
    count, x = len(tokens), matrix("table")[list(tokens)]
    query, key, value = (
        (normalized(x) @ matrix(name).T).reshape(count, -1, DEPTH).swapaxes(0, 1)
        for name in ("query", "key", "value")
    )
    query, key = (
        (each[..., : DEPTH // 2] + 1j * each[..., DEPTH // 2 :]) * np.exp(1j * ANGLES[:count])
        for each in (query, key)
    )
    powers = np.tril(np.exp((query @ key.conj().swapaxes(1, 2)).real / DEPTH**0.5))
    mixed = powers / powers.sum(-1, keepdims=True) @ value
    return (x + mixed.swapaxes(0, 1).reshape(count, WIDTH)) @ matrix("head").T


def export(folder):
    """Write the decoder as an exporter would, with a token for each letter. Return its path."""
    (folder := Path(folder)).mkdir()
    (folder / "model.onnx").write_bytes(decoder())
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    model = {"type": "BPE", "vocab": {x: id for id, x in enumerate(LETTERS)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder / "model.onnx"


def bundles(folder):
    """By name, each bundle to store: its model as ONNX, `nnplug.compile`'s arguments, and feeds.

    A decoder's feeds are the steps of one session, and the first spells "hello".
    """
    whole = {"backends": ["FrozenCompiler"], "strict": True}
    whole["options"] = {"FrozenCompiler": {"axes": 2}}
    # As written, the three layers are one partition, which no release can divide differently.
    whole["optimizations"] = nnplug.Optimizations(simplify=False)
    language = {
        "model": export(folder / "exported"),
        "backends": ["FrozenDevice", "FrozenCompiler", "FrozenArrays"],
        "pins": {"normal": "FrozenArrays"},
        "capacities": {"sequence": [1, 8], "past": 16},
    }
    steps = [{"input_ids": np.int64([ids])} for ids in ([7, 4, 11, 11, 14], [26], [22], [14, 17])]
    return {
        "plain": (plain(), {"model": plain(), "shapes": {"x": X.shape}, **whole}, [{"x": X}]),
        "graph": (plain(), {"model": plain_graph(), **whole}, [{"x": X}]),
        "decoder": (decoder(), language, steps),
    }
