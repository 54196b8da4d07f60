"""Files that are damaged, hostile, or newer than the reader's schema."""

import contextlib

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnplug
from nnplug.errors import ModelError
from nnplug.readers import tflite
from support.litert import (
    SAME,
    Fused,
    Graph,
    LiteRt,
    Op,
    Tensor,
    assert_matches_litert,
    const,
    feed,
    noise,
    options,
    pack,
    variable,
)
from support.models import assert_agrees

X = noise(1, 4)
HUGE = 2**31 - 1


def dense(table=None, **fields):
    weights = const(noise(3, 4, dtype=np.int8), 0.1, name="w", fields=fields)
    return Graph(Op("FULLY_CONNECTED", [feed(X), weights, None], Tensor(name="y"), table))


def refusal(data):
    with pytest.raises(ModelError) as caught:
        nnplug.load(data, backends=["CpuRef"])
    return str(caught.value)


MULTI_AXIS = schema.QuantizationParametersT(
    detailsType=schema.QuantizationDetails.MultiAxisQuantization,
    details=schema.MultiAxisQuantizationT(blockSize=2),
)


@pytest.mark.parametrize(
    ("graph", "culprit"),
    [
        (Graph(Op(999, [feed(X)], Tensor())), "operator code 999"),
        (dense(type=schema.TensorType.INT2), 'the type 19 of the tensor "w"'),
        (dense(quantization=MULTI_AXIS), 'quantization of the tensor "w"'),
        (dense(buffer=0, externalBuffer=1), 'the constant "w" has no data'),
        (dense(options("FullyConnected", quantSpec=[1])), 'an option of "y" (FULLY_CONNECTED)'),
    ],
    ids=["operator", "type", "quantization", "external buffer", "option"],
)
def test_what_is_newer_than_the_schema_is_refused(graph, culprit):
    message = refusal(graph.file())
    assert culprit in message
    assert "newer than this reader" in message


def damaged(change):
    model = dense().model()
    change(model, model.subgraphs[0])
    return pack(model)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (dense(buffer=7).file(), "refers to buffer 7"),
        (dense(shape=[3, -4]).file(), '"w" has a negative length'),
        (dense(shape=[3, 4] + [1] * 70).file(), '"w" has 72 axes'),
        (Graph(Op("FILL", [[1] * 20, 1.0], Tensor())).file(), "its result has 20 axes"),
        (dense(shape=[3, 5]).file(), "takes 15 bytes, but the file holds 12"),
        (dense(shape=[HUGE] * 4).file(), "but the file holds 12"),
        (dense(type=schema.TensorType.STRING).file(), "of type STRING"),
        (dense(quantization=schema.QuantizationParametersT(scale=[-1.0])).file(), "positive"),
        (dense(quantization=schema.QuantizationParametersT(scale=[1, 2])).file(), "do not fit"),
        (damaged(lambda m, g: setattr(m, "version", 4)), "format version 4"),
        (damaged(lambda m, g: m.subgraphs.clear()), "refers to subgraph 0"),
        (damaged(lambda m, g: m.operatorCodes.clear()), "refers to operator code 0"),
        (damaged(lambda m, g: g.outputs.append(-1)), "refers to tensor -1"),
        (damaged(lambda m, g: g.operators[0].inputs.append(9)), "refers to tensor 9"),
        (damaged(lambda m, g: setattr(g.operators[0], "inputs", [0])), "lacks input 1"),
        (damaged(lambda m, g: setattr(g.operators[0], "inputs", [2, 1])), "cycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_fault(data, problem):
    assert problem in refusal(data)


IMAGE = feed(noise(1, 4, 4, 1))
DILATED = options("Conv2D", padding=SAME, strideH=1, strideW=1, dilationHFactor=HUGE)


@pytest.mark.parametrize(
    "op",
    [
        Op("FILL", [[HUGE, HUGE], 1.0], Tensor()),
        Op("RANGE", [np.int64(0), np.int64(2**40), np.int64(1)], Tensor(np.int64)),
        Op("TILE", [feed(X), [HUGE, 2]], Tensor()),
        Op("PAD", [feed(X), [[HUGE, 0], [0, 0]]], Tensor()),
        Op("ONE_HOT", [feed([0]), HUGE, 1.0, 0.0], Tensor()),
        Op("RFFT2D", [feed(X), [1, 2**30]], Tensor()),
        Op("RESIZE_NEAREST_NEIGHBOR", [IMAGE, [HUGE, 1]], Tensor()),
        Op("CONV_2D", [IMAGE, noise(1, 3, 3, 1), [0.0]], Tensor(), DILATED),
        Op("TANH", [variable((HUGE, 1024))], Tensor()),
    ],
    ids=lambda op: op.kind,
)
def test_a_small_file_cannot_ask_for_a_huge_allocation(op):
    assert "over the limit" in refusal(Graph(op).file())


def test_a_file_cannot_unfold_by_pointing_many_times_at_one_subgraph():
    builder = flatbuffers.Builder()
    subgraph = Graph(*[Op("TANH", [feed(X)], Tensor()) for _ in range(50)]).model().subgraphs[0]
    subgraph.operators = []
    offset = subgraph.Pack(builder)
    schema.ModelStartSubgraphsVector(builder, 5000)
    for _ in range(5000):
        builder.PrependUOffsetTRelative(offset)
    subgraphs = builder.EndVector()
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, 3)
    schema.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    assert "more than its size can hold" in refusal(bytes(builder.Output()))


def test_a_file_cut_anywhere_is_refused():
    data = dense().file()
    for length in range(len(data) - 4):  # The very end is padding.
        with pytest.raises(ModelError):
            tflite.read(data[:length])


def test_any_one_byte_changed_gives_a_result_or_a_clear_error():
    table = options("Conv2D", padding=SAME, strideH=1, strideW=1)
    graph = Graph(Op("CONV_2D", [IMAGE, noise(2, 3, 3, 1), [0.0, 1.0]], Tensor(), table))
    data, results = graph.file(), 0
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 0x83
        with (
            contextlib.suppress(ModelError, nnplug.InputError),
            nnplug.load(bytes(changed), backends=["CpuRef"]) as network,
        ):
            results += bool(network.run(graph.feeds))
    assert 0 < results < len(data)


def assert_read_as_litert_reads_it(data, feeds):
    with nnplug.load(data, backends=["CpuRef"]) as network:
        assert_agrees(network.run(feeds), LiteRt(data).run(feeds))


@pytest.mark.parametrize(("old", "new"), [("MUL", "ADD"), ("ADD", "MUL"), ("MUL", "SUB")])
def test_an_operators_code_is_the_larger_of_its_two_fields(old, new):
    graph = Graph(Op("ADD", [feed(X), X + 1], Tensor()))
    model, codes = graph.model(), vars(schema.BuiltinOperator)
    vars(model.operatorCodes[0]).update(deprecatedBuiltinCode=codes[old], builtinCode=codes[new])
    assert_read_as_litert_reads_it(pack(model), graph.feeds)


@pytest.mark.parametrize("kind", ["MUL", "MAXIMUM"])
def test_options_of_another_operators_type_are_ignored(kind):
    table = options("Add", fusedActivationFunction=Fused.RELU)
    assert_matches_litert(Op(kind, [feed([-1.0, -2.0]), [3.0, -1.0]], Tensor(), table))


def test_data_inside_the_flatbuffer_comes_before_data_at_an_offset():
    graph = Graph(Op("MUL", [feed(X), X + 1], Tensor()))
    model = graph.model()
    vars(model.buffers[1]).update(offset=4096, size=X.nbytes)
    assert_read_as_litert_reads_it(pack(model).ljust(8192, b"\0"), graph.feeds)


def test_a_softmax_without_options_has_a_beta_of_zero():
    assert_matches_litert(Op("SOFTMAX", [feed(X)], Tensor()))
