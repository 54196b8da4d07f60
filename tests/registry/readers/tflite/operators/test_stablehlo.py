"""The StableHLO operators that LiteRT runs, and their TFLite twins, against LiteRT."""

import functools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnplug
from nnplug.errors import ModelError
from nnplug.readers import tflite
from support import litert
from support.litert import Graph, LiteRt, Op, Tensor, const, feed, noise, options

# LiteRT's reference resolver lacks most of these.
assert_matches_litert = functools.partial(litert.assert_matches_litert, kernels="optimized")
X = noise(4, 5, 3)


def run(op):
    graph = Graph(op)
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        (result,) = network.run(graph.feeds).values()
    return result


def test_every_stablehlo_operator_that_litert_registers_can_be_read():
    kinds = {kind for kind in vars(schema.BuiltinOperator) if kind.startswith("STABLEHLO")}
    for kind in kinds - set(tflite.supported_operators()):
        with pytest.raises(ValueError, match="Didn't find op"):
            LiteRt(Graph(Op(kind, [feed(X)], Tensor())).file(), "optimized")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *(
            (kind, dtype)
            for kind in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
            for dtype in (np.float32, np.float16, np.int32, np.int64)
        ),
        ("AND", np.int8),
        ("AND", np.int32),
    ],
)
def test_elementwise(kind, dtype):
    a, b = (feed(noise(2, 3, dtype=dtype, seed=seed)) for seed in (0, 1))
    assert_matches_litert(Op(f"STABLEHLO_{kind}", [a, b], Tensor(dtype)))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_shift_left(dtype):
    counts = np.arange(np.iinfo(dtype).bits, dtype=dtype)
    values = feed(noise(counts.size, dtype=dtype))
    assert_matches_litert(Op("STABLEHLO_SHIFT_LEFT", [values, feed(counts)], Tensor(dtype)))


def test_a_shift_beyond_the_width_gives_zero():
    # As StableHLO's interpreter does. LiteRT uses C's shift, for which this is undefined.
    op = Op("STABLEHLO_SHIFT_LEFT", [feed([1, 1, 1]), [32, 99, -2]], Tensor(np.int32))
    assert run(op).tolist() == [0, 0, 0]


@pytest.mark.parametrize("filler", [const, feed])
@pytest.mark.parametrize(
    ("low", "high", "interior"),
    [([1, 0, 2], [0, 2, 1], [0, 0, 0]), ([-1, 2, 0], [1, -3, 0], [2, 1, 0])],
)
def test_pad(low, high, interior, filler):
    table = options(
        "StablehloPad", edgePaddingLow=low, edgePaddingHigh=high, interiorPadding=interior
    )
    assert_matches_litert(Op("STABLEHLO_PAD", [feed(X), filler(7.0)], Tensor(), table))


def test_dilate():
    assert_matches_litert(Op("DILATE", [feed(X), [2, 1, 3], 7.0], Tensor()))


def body(kind, dtype=np.float32):
    a, b = Tensor(dtype), Tensor(dtype)
    if kind is None:
        return Graph(inputs=[a, b], outputs=[b])
    return Graph(Op(f"STABLEHLO_{kind}", [a, b], Tensor(dtype)), inputs=[a, b])


def reduce_window(kind, **fields):
    table = options(
        "StablehloReduceWindow", windowDimensions=[2, 3, 1], bodySubgraphIndex=body(kind), **fields
    )
    return Op("STABLEHLO_REDUCE_WINDOW", [feed(X), 0.5], Tensor(), table)


@pytest.mark.parametrize("kind", ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"windowStrides": [2, 1, 2], "windowDilations": [1, 2, 1], "padding": [1, 0, 2, 1, 0, 0]},
        {"baseDilations": [2, 1, 2], "padding": [-1, 1, 0, -1, 0, 0]},
    ],
    ids=["plain", "strided", "dilated"],
)
def test_stablehlo_reduce_window(kind, fields):
    assert_matches_litert(reduce_window(kind, **fields))


def test_a_body_that_is_no_reduction_is_refused():
    with pytest.raises(ModelError, match="its body must be one sum"):
        run(reduce_window("AND"))


@pytest.mark.parametrize("function", ["ADD", "MUL", "MINIMUM", "MAXIMUM"])
def test_reduce_window(function):
    table = options("ReduceWindow", reduceFunction=getattr(schema.ReduceWindowFunction, function))
    geometry = np.int64([[2, 2, 1], [1, 2, 1], [2, 1, 1]])
    assert_matches_litert(Op("REDUCE_WINDOW", [feed(X), 0.5, *geometry], Tensor(), table))


@pytest.mark.parametrize(
    ("indices", "vector_axis", "axes", "sizes", "collapsed", "offsets"),
    [
        ([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [9, 3]]], 2, [1, 0], [1, 2, 2], [0], [2, 3]),
        ([[3], [0]], 1, [0], [1, 5, 3], [0], [1, 2]),
        ([[4], [1]], 1, [1], [4, 1, 3], [1], [0, 2]),
        ([[0, 1, 2], [1, 0, 1]], 0, [0, 2], [2, 3, 1], [2], [1, 2]),
    ],
)
def test_gather(indices, vector_axis, axes, sizes, collapsed, offsets):
    table = options(
        "StablehloGather",
        offsetDims=offsets,
        collapsedSliceDims=collapsed,
        startIndexMap=axes,
        indexVectorDim=vector_axis,
        sliceSizes=sizes,
    )
    result = Tensor(shape=[1] * (np.ndim(indices) - 1 + len(offsets)))  # LiteRT needs its rank.
    assert_matches_litert(Op("STABLEHLO_GATHER", [feed(X), feed(indices)], result, table))


@pytest.mark.parametrize("kind", [None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_scatter_combines_updates_and_drops_those_outside(kind):
    indices = feed([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]])
    table = options(
        "StablehloScatter",
        updateWindowDims=[2, 3],
        insertedWindowDims=[0],
        scatterDimsToOperandDims=[1, 0],
        indexVectorDim=2,
        updateComputationSubgraphIndex=body(kind),
    )
    inputs = [feed(X), indices, feed(noise(2, 3, 2, 2))]
    assert_matches_litert(Op("STABLEHLO_SCATTER", inputs, Tensor(), table))


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint64])
@pytest.mark.parametrize(("algorithm", "length"), [("THREEFRY", 2), ("PHILOX", 2), ("DEFAULT", 3)])
def test_random_bits_are_litert_s(algorithm, length, dtype):
    state = noise(length, dtype=np.uint64) | np.uint64(2**32 - 2)  # The counter's low word wraps.
    table = options("StablehloRngBitGenerator", algorithm=getattr(schema.RngAlgorithm, algorithm))
    outputs = [Tensor(np.uint64, shape=[length]), Tensor(dtype, shape=[3, 5])]
    assert_matches_litert(Op("STABLEHLO_RNG_BIT_GENERATOR", [feed(state)], outputs, table))


@pytest.mark.parametrize("index", [0, 1, 2, -2, 7])
def test_case_takes_its_last_branch_for_an_index_out_of_range(index):
    ends = [(Tensor(shape=X.shape), Tensor(shape=X.shape)) for _ in range(3)]
    branches = [
        Graph(Op(kind, [x], y), inputs=[x])
        for kind, (x, y) in zip(["TANH", "NEG", "ABS"], ends, strict=True)
    ]
    table = options("StablehloCase", branchSubgraphIndices=branches)
    assert_matches_litert(
        Op("STABLEHLO_CASE", [feed(index), feed(X)], Tensor(shape=X.shape), table)
    )
