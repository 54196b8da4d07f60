"""Llamas in float16 with seeded weights, as ONNX files and on PyTorch."""

import itertools
import math
from pathlib import Path

import numpy as np
from attrs import frozen
from language import decoding

PROMPT, CONTEXT = 384, 512
"""Steps are timed with this many tokens in the cache, from the first number to the second."""
EPSILON = 1e-5


@frozen
class Shape:
    width: int
    heads: int
    groups: int
    hidden: int
    layers: int
    vocabulary: int

    @property
    def depth(self):
        return self.width // self.heads


SHAPES = {
    "smollm2_135m": Shape(576, 9, 3, 1536, 30, 49152),
    "llama3.2_1b": Shape(2048, 32, 8, 8192, 16, 128256),
}


def seeded_weights(shape):
    """Return the arrays by name. Matrices are `[outputs, inputs]`, and the head is the table."""
    random = np.random.default_rng(0)
    # A billion draws would take longer than the benchmark. A prime number of them repeats no row.
    normal = random.standard_normal(1_000_003, np.float32)

    def draw(*size, spread, mean=0):
        values = np.roll(normal, random.integers(normal.size))[: math.prod(size)]
        return np.resize((mean + spread * values).astype(np.float16), size)

    width, shared = shape.width, shape.groups * shape.depth
    sizes = {"query": (width, width), "key": (shared, width), "value": (shared, width)}
    sizes |= {"out": (width, width), "down": (width, shape.hidden)}
    sizes |= dict.fromkeys(["gate", "up"], (shape.hidden, width))
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.linspace(0, 1, shape.depth // 2, False))
    weights = {"cos": np.float16(np.cos(angles)), "sin": np.float16(np.sin(angles))}
    weights["table"] = draw(shape.vocabulary, width, spread=1)
    for layer, (name, size) in itertools.product(range(shape.layers), sizes.items()):
        weights[f"{name}{layer}"] = draw(*size, spread=0.7 * size[1] ** -0.5)
    for number in range(2 * shape.layers + 1):
        weights[f"norm{number}"] = draw(width, spread=0.1, mean=1)
    return weights


def export(name, folder):
    """Write the model in ONNX's opset 23 unless it is there, and return its path."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    path, shape, nodes = Path(folder) / f"{name}.onnx", SHAPES[name], []
    if path.exists():
        return path
    weights = seeded_weights(shape)

    def add(operator, *inputs, outputs=(), **attributes):
        outputs = list(outputs) or [f"{operator}{len(nodes)}"]
        nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def project(x, name, **output):
        return add("MatMul", x, add("Transpose", name), **output)

    def normalize(x, number):
        return add("RMSNormalization", x, f"norm{number}", epsilon=EPSILON)

    def rotate(x, heads):
        return add("RotaryEmbedding", x, "cos", "sin", "position_ids", num_heads=heads)

    def cache(prefix, layers):
        return [f"{prefix}.{layer}.{half}" for layer in layers for half in ("key", "value")]

    def ports(names, *size, kind=TensorProto.FLOAT16):
        return [helper.make_tensor_value_info(name, kind, ["batch", *size]) for name in names]

    x, layers = add("Gather", "table", "input_ids"), range(shape.layers)
    for n in layers:
        normal = normalize(x, 2 * n)
        query, key, value = (project(normal, f"{part}{n}") for part in ("query", "key", "value"))
        mixed = add(
            "Attention",
            *(rotate(query, shape.heads), rotate(key, shape.groups), value, ""),
            *cache("past_key_values", [n]),
            outputs=[f"mixed{n}", *cache("present", [n])],
            q_num_heads=shape.heads,
            kv_num_heads=shape.groups,
            is_causal=1,
        )
        x = add("Add", x, project(mixed, f"out{n}"))
        normal = normalize(x, 2 * n + 1)
        gate, up = project(normal, f"gate{n}"), project(normal, f"up{n}")
        hidden = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
        x = add("Add", x, project(hidden, f"down{n}"))
    project(normalize(x, 2 * shape.layers), "table", outputs=["logits"])

    inputs = ports(["input_ids", "position_ids"], "sequence", kind=TensorProto.INT64)
    inputs += ports(cache("past_key_values", layers), shape.groups, "past", shape.depth)
    outputs = ports(["logits"], "sequence", shape.vocabulary)
    outputs += ports(cache("present", layers), shape.groups, "total", shape.depth)
    imports = [helper.make_opsetid("", 23)]
    graph = helper.make_graph(nodes, name, inputs, outputs)
    model = helper.make_model(graph, opset_imports=imports, ir_version=11)
    for label, array in weights.items():  # One by one, since a whole graph may not pass 2 GB.
        model.graph.initializer.append(numpy_helper.from_array(array, label))
    onnx.save(model, path, save_as_external_data=True, location=f"{name}.data")
    return path


def pytorch(threads, model):
    """A token through `torch.compile`, replayed as a CUDA graph."""
    import torch
    from torch_llama import Llama

    @torch.no_grad()
    def load(path, inputs):
        module, graph = Llama(SHAPES[model]).cuda(), torch.cuda.CUDAGraph()
        compiled, both = torch.compile(module, fullgraph=True), torch.tensor([0, 0]).cuda()
        arguments = both[None, :1], both[1:]
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                compiled(*arguments)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            logits = compiled(*arguments)

        positions = itertools.cycle(range(PROMPT, CONTEXT))

        def step(tokens):
            both.copy_(torch.tensor([tokens.item(), next(positions)]))
            graph.replay()
            return logits.cpu().numpy()[0, -1]

        def start(tokens):
            module(torch.from_numpy(tokens).cuda(), torch.arange(PROMPT).cuda())

        return decoding(start, step, PROMPT, CONTEXT - PROMPT)

    return "torch", load
