"""Small Llama-like decoders in the two styles that exporters write, and a loop that decodes."""

import collections
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH, HEADS, GROUPS, DEPTH, CONTEXT = 96, 64, 4, 2, 16, 256
_HIDDEN, _BLOCK, _EPSILON = 128, 32, 1e-5
_FREQUENCIES = (1e4 ** -np.linspace(0, 1, DEPTH // 2, endpoint=False)).astype(np.float32)
_HALVES = ("key", "value")


def spelled_out(layers=2):
    """A decoder in ONNX's plain operators, as Optimum writes it. It takes `position_ids`."""
    return _SpelledOut().model(layers, ["input_ids", "attention_mask", "position_ids"])


def with_runtime_operators(layers=2, packed=False):
    """A decoder in ONNX Runtime's operators, as its builder writes it, perhaps in 4 bits."""
    return _Runtime(packed).model(layers, ["input_ids", "attention_mask"])


def exported(name):
    """Return a folder that `exports.py` has written, or skip the test."""
    folder = Path(os.environ.get("NNPLUG_DECODERS", ""), name)
    if "NNPLUG_DECODERS" not in os.environ or not folder.is_dir():
        pytest.skip(f"needs {name}: run `make decoders`, and set NNPLUG_DECODERS to its folder")
    return folder


def load_exact(path):
    """Load a model without the setting that lets ONNX Runtime round activations to 8 bits."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model


def empty_cache(model, batch=1, depth=DEPTH):
    """The cache inputs of a first step. `depth` is for files that leave the last axis open."""
    if not isinstance(model, onnx.ModelProto):
        model = onnx.load(model, load_external_data=False)
    cache = {}
    for port in model.graph.input:
        if port.name.startswith("past_key_values."):
            kind = port.type.tensor_type
            _, groups, _, last = (axis.dim_value for axis in kind.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            cache[port.name] = np.zeros((batch, groups, 0, last or depth), dtype)
    return cache


def decode(run, names, cache, chunks, padding=0):
    """Yield the feed and the results of `run` for each chunk of tokens, `[batch, tokens]`.

    `names` are the model's inputs. The first `padding` tokens of each item are masked out.
    """
    total = 0
    for chunk in map(np.int64, chunks):
        batch, tokens = chunk.shape
        total += tokens
        mask = np.int64(np.arange(total) >= np.broadcast_to(padding, batch)[:, None])
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens:]
        given = {"input_ids": chunk, "attention_mask": mask, "position_ids": positions}
        feed = {name: value for name, value in given.items() if name in names} | cache
        results = run(feed)
        yield feed, results
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}


def decode_merged(peer, given, cache, tokens, count):
    """Yield the feed and the results of each greedy step of a decoder that follows an encoder."""
    for step in range(count):
        known = given | cache
        known["input_ids"], known["cache_position"] = np.int64(tokens), np.int64([step])
        known["use_cache_branch"] = np.bool_([step])
        feed = {name: known[name] for name in peer.inputs}
        results = peer.run(feed)
        yield feed, results
        tokens = results["logits"][:, -1:].argmax(-1)
        grown = [name for name in cache if not step or ".decoder." in name]
        cache = cache | {n: results[n.replace("past_key_values", "present")] for n in grown}


def layer_counts(plan):
    """How many layers of each type a plan has."""
    return collections.Counter(layer.type for layer in plan.layers)


class _Decoder:
    """Writes the blocks. `self.MatMul(a, b)` adds that operator, and arrays become constants."""

    def __init__(self):
        self.nodes, self.constants = [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=None, **attributes):
            name = f"{operator}_{len(self.nodes)}"
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(
                helper.make_node(operator, names, outputs or [f"{name}_out"], name, **attributes)
            )
            return self.nodes[-1].output[0]

        return add

    def constant(self, value):
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)

    def embed(self):
        return self.Gather(8 * self.weights(VOCABULARY, WIDTH), "input_ids")

    def project(self, x, before, after):
        return self.MatMul(x, self.weights(before, after))

    def model(self, layers, token_inputs):
        self.prepare()
        x, normal = self.normalize(self.embed(), None)
        for layer in range(layers):
            parts = [self.project(normal, WIDTH, n * DEPTH) for n in (HEADS, GROUPS, GROUPS)]
            pasts = [f"past_key_values.{layer}.{half}" for half in _HALVES]
            mixed = self.attend(*parts, pasts, [f"present.{layer}.{half}" for half in _HALVES])
            x, normal = self.normalize(x, self.project(mixed, HEADS * DEPTH, WIDTH))
            gate, up = (self.project(normal, WIDTH, _HIDDEN) for _ in range(2))
            hidden = self.Mul(self.Mul(gate, self.Sigmoid(gate)), up)
            x, normal = self.normalize(x, self.project(hidden, _HIDDEN, WIDTH))
        self.Identity(self.project(normal, WIDTH, VOCABULARY), outputs=["logits"])

        def cache(prefix, length):
            names = (f"{prefix}.{layer}.{half}" for layer in range(layers) for half in _HALVES)
            return [_port(name, ["batch", GROUPS, length, DEPTH]) for name in names]

        inputs = [
            _port(name, ["batch", "total" if "mask" in name else "sequence"], TensorProto.INT64)
            for name in token_inputs
        ]
        graph = helper.make_graph(
            self.nodes,
            "decoder",
            inputs + cache("past_key_values", "past"),
            [_port("logits", ["batch", "sequence", VOCABULARY]), *cache("present", "total")],
            self.constants,
        )
        imports = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


def _port(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


class _SpelledOut(_Decoder):
    def length(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def prepare(self):
        past = self.length("past_key_values.0.key", 2)
        total = self.Add(past, self.length("input_ids", 1))
        queries = self.Unsqueeze(self.Range(past, total, 1), [1])
        in_order = self.LessOrEqual(self.Range(0, total, 1), queries)
        real = self.Unsqueeze(self.Cast("attention_mask", to=TensorProto.BOOL), [1, 2])
        self.mask = self.Where(self.And(in_order, real), 0.0, np.finfo(np.float32).min)
        positions = self.Unsqueeze(self.Cast("position_ids", to=TensorProto.FLOAT), [2])
        angles = self.Mul(positions, _FREQUENCIES)
        angles = self.Concat(angles, angles, axis=-1)
        self.cos, self.sin = (self.Unsqueeze(f(angles), [1]) for f in (self.Cos, self.Sin))

    def normalize(self, x, skip):
        x = self.Add(x, skip) if skip else x
        spread = self.Sqrt(self.Add(self.ReduceMean(self.Pow(x, 2.0), [-1]), _EPSILON))
        return x, self.Mul(1 + self.weights(WIDTH), self.Mul(x, self.Div(1.0, spread)))

    def rotate(self, x):
        first, second = (self.Slice(x, [at], [at + DEPTH // 2], [3]) for at in (0, DEPTH // 2))
        turned = self.Concat(self.Neg(second), first, axis=-1)
        return self.Add(self.Mul(x, self.cos), self.Mul(turned, self.sin))

    def repeat(self, x):
        copies = self.Expand(self.Unsqueeze(x, [2]), [1, 1, HEADS // GROUPS, 1, 1])
        shape = self.Concat([0, HEADS], self.Shape(x, start=2), axis=0)
        return self.Reshape(copies, shape)

    def attend(self, query, key, value, pasts, presents):
        query, key, value = (
            self.Transpose(self.Reshape(x, [0, 0, -1, DEPTH]), perm=[0, 2, 1, 3])
            for x in (query, key, value)
        )
        keys, values = (
            self.repeat(self.Concat(past, new, axis=2, outputs=[present]))
            for past, new, present in zip(pasts, (self.rotate(key), value), presents, strict=True)
        )
        query, keys = self.rotate(query), self.Transpose(keys, perm=[0, 1, 3, 2])
        scores = self.MatMul(self.Mul(query, DEPTH**-0.25), self.Mul(keys, DEPTH**-0.25))
        shares = self.Softmax(self.Add(scores, self.mask), axis=-1)
        mixed = self.MatMul(self.Where(self.IsNaN(shares), 0.0, shares), values)
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


class _Runtime(_Decoder):
    def __init__(self, packed):
        super().__init__()
        self.packed = packed

    def prepare(self):
        lasts = self.Sub(self.ReduceSum("attention_mask", [1], keepdims=0), 1)
        total = self.Gather(self.Shape("attention_mask"), 1)
        angles = np.outer(np.arange(CONTEXT, dtype=np.float32), _FREQUENCIES)
        self.lengths = [self.Cast(x, to=TensorProto.INT32) for x in (lasts, total)]
        self.tables = [self.constant(f(angles)) for f in (np.cos, np.sin)]

    def blocks(self, rows, columns):
        codes = self.random.integers(0, 256, (rows, columns // _BLOCK, _BLOCK // 2), np.uint8)
        scales = self.random.uniform(0.1, 0.3, codes.shape[:2]) * columns**-0.5
        return codes, scales.astype(np.float32)

    def embed(self):
        if not self.packed:
            return super().embed()
        codes, scales = self.blocks(VOCABULARY, WIDTH)
        table, settings = codes.reshape(VOCABULARY, -1), {"bits": 4, "block_size": _BLOCK}
        return self.GatherBlockQuantized(
            table, "input_ids", 8 * scales, domain="com.microsoft", **settings
        )

    def project(self, x, before, after):
        if not self.packed:
            return super().project(x, before, after)
        settings = {"K": before, "N": after, "bits": 4, "block_size": _BLOCK}
        return self.MatMulNBits(x, *self.blocks(after, before), domain="com.microsoft", **settings)

    def normalize(self, x, skip):
        scale = 1 + self.weights(WIDTH)
        if skip is None:
            return x, self.SimplifiedLayerNormalization(x, scale, epsilon=_EPSILON)
        outputs = [f"normal_{len(self.nodes)}", "", "", f"sum_{len(self.nodes)}"]
        self.SkipSimplifiedLayerNormalization(
            x, skip, scale, epsilon=_EPSILON, domain="com.microsoft", outputs=outputs
        )
        return outputs[3], outputs[0]

    def attend(self, query, key, value, pasts, presents):
        return self.GroupQueryAttention(
            *(query, key, value, *pasts, *self.lengths, *self.tables),
            outputs=[f"mixed_{len(self.nodes)}", *presents],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=GROUPS,
            do_rotary=1,
        )
