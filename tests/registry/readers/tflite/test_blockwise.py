"""Weights with a scale, and perhaps a zero point, for each block of a row."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnplug
from nnplug.errors import ModelError
from support.litert import Graph, LiteRt, Op, Tensor, const, feed, noise, options
from support.models import assert_agrees

ROWS, DEPTH, BLOCK = 8, 64, 32
STORED = noise(ROWS, DEPTH, dtype=np.int8) >> 4
SCALES = np.float16(0.01 + abs(noise(ROWS, DEPTH // BLOCK)) / 50)
ZERO_POINTS = noise(*SCALES.shape, dtype=np.int8) >> 5
X, IDS = noise(3, DEPTH), np.int32([7, 0, 3])


def blockwise(kind, type_="int4", zero_points=None, **fields):
    nibbles = STORED.view(np.uint8).ravel() & 15
    packed = nibbles[::2] | nibbles[1::2] << 4 if type_ == "int4" else STORED
    details = schema.BlockwiseQuantizationT(blockSize=BLOCK, zeroPoints=-1)
    code = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
    )
    weights = Tensor(type_, shape=STORED.shape, value=packed, fields={"quantization": code})
    if kind == "FULLY_CONNECTED":
        op = Op(kind, [feed(X), weights, None], Tensor(name="y"), options("FullyConnected"))
    else:
        op = Op(kind, [feed(IDS), weights], Tensor(name="y"))
    graph = Graph(op)
    details.scales = len(graph.tensors)
    graph.tensors.append(const(SCALES))
    if zero_points is not None:
        details.zeroPoints = len(graph.tensors)
        graph.tensors.append(const(zero_points))
    vars(details).update(fields)
    return graph


def run(graph):
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        return network.run(graph.feeds)


# LiteRT's product also rounds its input to eight bits.
@pytest.mark.parametrize(
    ("kind", "tolerance"), [("FULLY_CONNECTED", 2e-2), ("EMBEDDING_LOOKUP", 1e-6)]
)
def test_int4_blocks_agree_with_litert(kind, tolerance):
    graph = blockwise(kind)
    assert_agrees(run(graph), LiteRt(graph.file(), "optimized").run(graph.feeds), tolerance)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("type_", ["int4", "int8"])
@pytest.mark.parametrize("zero_points", [None, ZERO_POINTS], ids=["symmetric", "asymmetric"])
def test_blocks_mean_what_the_schema_says(kind, type_, zero_points):
    steps = STORED - (0 if zero_points is None else zero_points.repeat(BLOCK, axis=1))
    weights = steps * np.float32(SCALES).repeat(BLOCK, axis=1)
    expected = X @ weights.T if kind == "FULLY_CONNECTED" else weights[IDS]
    assert_agrees(run(blockwise(kind, type_, zero_points)), {"y": expected}, 1e-6)


@pytest.mark.parametrize("fields", [{"zeroPoints": 0}, {"blockSize": 0, "blockShape": [1, BLOCK]}])
def test_other_spellings_of_the_same_blocks_give_the_same_result(fields):
    assert_agrees(run(blockwise("FULLY_CONNECTED", **fields)), run(blockwise("FULLY_CONNECTED")))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"blockSize": 0}, "blocks of 0 do not divide"),
        ({"blockSize": 16}, "have 32 blocks, but .* has 16"),
        ({"blockShape": [2, 16]}, "several axes"),
        ({"scales": 9}, "refers to tensor 9"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(fields, problem):
    with pytest.raises(ModelError, match=problem):
        run(blockwise("FULLY_CONNECTED", **fields))


@pytest.mark.parametrize(("type_", "size"), [("int4", BLOCK // 2), ("int8", BLOCK)])
@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("FULLY_CONNECTED", "BlockQuantizedFullyConnected"),
        ("EMBEDDING_LOOKUP", "BlockQuantizedGather"),
    ],
)
def test_blocks_reach_a_backend_packed(kind, layer, type_, size):
    with nnplug.load(blockwise(kind, type_).file(), backends=["CpuRef"]) as network:
        [node] = [planned.node for planned in network.plan.layers]
    assert node.type == layer
    assert node.inputs[node.layer.input_names.index("weights")].shape == (ROWS, 2, size)
