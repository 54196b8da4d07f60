"""The form of the export. tests/plugins/onnxruntime/test_layers.py runs each layer's."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from nnplug.services.onnx_export import OnnxExporter
from nnplug_spec import (
    DYNAMIC,
    Activation,
    ActivationFunction,
    BinaryOperation,
    Cast,
    Convolution2d,
    DataLayout,
    DataType,
    ElementwiseBinary,
    Error,
    FullyConnected,
    Fused,
    GraphBuilder,
    Lstm,
    Quantization,
    Reduce,
    ReduceOperation,
    Softmax,
    StandIn,
    SubgraphView,
    TensorInfo,
)
from support.ort import OnnxRuntime

RELU, SUB = Activation(ActivationFunction.RELU), ElementwiseBinary(BinaryOperation.SUB)


def whole(builder, *outputs):
    graph = builder.build({str(i): tensor for i, tensor in enumerate(outputs)})
    return SubgraphView.of(graph, graph.nodes)


def exported(subgraph):
    assert OnnxExporter().refusal(subgraph) is None
    model = onnx.load_from_string(OnnxExporter().export(subgraph))
    onnx.checker.check_model(model, full_check=True)
    return model


def run(model, *arrays):
    feeds = {f"input_{i}": np.asarray(array, np.float32) for i, array in enumerate(arrays)}
    return [result.tolist() for result in ReferenceEvaluator(model).run(None, feeds)]


def operators(model):
    return [node.op_type for node in model.graph.node]


def test_inputs_and_outputs_come_in_the_subgraphs_order_whatever_their_names():
    builder = GraphBuilder()
    a, b = builder.input("output_0", (2,)), builder.input("\ud800", (2,))
    difference = builder.add(SUB, b, a, name="\udfff")
    subgraph = whole(builder, builder.add(RELU, difference), difference)
    assert subgraph.inputs == (b, a)
    assert run(exported(subgraph), [1, 5], [3, 3]) == [[-2, 2], [0, 2]]


def test_outputs_that_are_an_input_or_each_other_get_names_of_their_own():
    builder = GraphBuilder()
    same = builder.add(Cast(DataType.FLOAT32), builder.input("x", (1,)))
    y = builder.add(RELU, same)
    model = exported(whole(builder, same, y, builder.add(Cast(DataType.FLOAT32), y)))
    assert run(model, [-1]) == [[-1], [0], [0]]


def test_an_nchw_network_gains_no_operator():
    builder = GraphBuilder()
    layer = Convolution2d(kernel=3, data_layout=DataLayout.NCHW)
    parameters = np.ones((4, 3, 3, 2), np.float32), np.ones(4, np.float32)
    y = builder.add(RELU, builder.add(layer, builder.input("x", (1, 2, 5, 5)), *parameters))
    assert operators(exported(whole(builder, y))) == ["Conv", "Relu"]


def test_a_quantized_layer_is_a_qdq_group_with_integer_weights():
    builder = GraphBuilder()
    x = builder.input("x", (1, 3), DataType.QASYMM_S8, Quantization(0.5, 1))
    weights = builder.constant(np.ones((2, 3), np.int8), Quantization([1, 2], axis=0))
    model = exported(whole(builder, builder.add(FullyConnected(), x, weights, np.ones(2, "i4"))))
    assert operators(model) == ["DequantizeLinear"] * 3 + ["Gemm", "QuantizeLinear"]
    [matrix] = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]
    assert matrix.data_type == onnx.TensorProto.INT8


def test_a_stand_in_keeps_its_attributes_and_omitted_inputs():
    builder = GraphBuilder()
    x = builder.input("x", (3,))
    onnx_operator = {"domain": "ai.onnx", "version": 18, "outputs": [x.info]}
    y = builder.add(StandIn(name="Clip", omitted=(1,), **onnx_operator), x, np.float32(2))
    y = builder.add(StandIn(name="Shrink", attributes={"bias": 1}, **onnx_operator), y)
    assert run(exported(whole(builder, y)), [-5, 0, 5]) == [[-4, 0, 1]]


def test_a_later_version_that_only_takes_more_types_is_written():
    builder = GraphBuilder()
    y = builder.add(stand_in(version=22), builder.input("x", (2,)))
    assert operators(exported(whole(builder, y))) == ["Atan"]


def test_a_fusion_is_written_as_the_layers_that_it_matched():
    inner, builder = GraphBuilder(), GraphBuilder()
    match = whole(inner, inner.add(RELU, inner.add(SUB, inner.input("x", (2,)), np.float32(1))))
    y = builder.add(Fused(subgraph=match, pattern="shift"), builder.input("x", (2,)))
    assert run(exported(whole(builder, y)), [0, 3]) == [[0, 2]]


def stand_in(domain="ai.onnx", name="Atan", **fields):
    return StandIn(domain=domain, name=name, outputs=[TensorInfo((2,))], **fields)


@pytest.mark.parametrize(
    ("layer", "info", "reason"),
    [
        (stand_in("tflite.custom"), TensorInfo((2,)), "domain tflite.custom"),
        (stand_in(name="Nothing"), TensorInfo((2,)), "do not both have it"),
        (
            stand_in(name="Hardmax", version=11),
            TensorInfo((2,)),
            "differs between opsets 11 and 21",
        ),
        (stand_in(version=18, attributes={"a": 1}), TensorInfo((2,)), 'attribute "a"'),
        (RELU, TensorInfo((DYNAMIC,)), "depend on data"),
        (Reduce(ReduceOperation.SUM, [0]), TensorInfo((2,), DataType.SIGNED8), "not take int8"),
    ],
)
def test_what_cannot_be_written_is_refused_with_the_layer_and_the_reason(layer, info, reason):
    builder = GraphBuilder()
    x = builder.input("x", info.shape, info.dtype)
    subgraph = whole(builder, builder.add(layer, x, name="culprit"))
    refusal = OnnxExporter().refusal(subgraph)
    assert refusal.startswith("culprit (") and reason in refusal
    with pytest.raises(Error, match=reason):
        OnnxExporter().export(subgraph)


def test_weights_too_large_for_one_message_are_refused_without_being_read():
    builder = GraphBuilder()
    untouched = np.empty(2**29, np.float32)
    y = builder.add(SUB, builder.input("x", (1,)), untouched)
    assert "2 GiB" in OnnxExporter().refusal(whole(builder, y))


def test_making_an_exporter_does_not_import_onnx():
    program = (
        "import sys; from nnplug.services.onnx_export import OnnxExporter; OnnxExporter();"
        "sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("layer", "arrays", "expected"),
    [
        (Softmax(beta=4), [[30000, 20000]], [1, 0]),
        (FullyConnected(), [[[[300, 300]]], [[200, 100]], [-60000]], [[[30000]]]),
        (ElementwiseBinary(BinaryOperation.FLOOR_DIV), [[3074], [3]], [1024]),
    ],
)
def test_a_float16_layer_rounds_once_however_many_operators_it_becomes(layer, arrays, expected):
    builder = GraphBuilder()
    feeds = {f"input_{i}": np.float16(array) for i, array in enumerate(arrays)}
    inputs = [builder.input(name, x.shape, DataType.FLOAT16) for name, x in feeds.items()]
    (y,) = OnnxRuntime(exported(whole(builder, builder.add(layer, *inputs)))).run(feeds).values()
    assert (y.dtype, y.tolist()) == (np.float16, expected)


def test_a_float16_lstm_that_clips_its_cell_is_unrolled_in_float32():
    builder = GraphBuilder()
    shapes = [(1, 1, 1), (4, 1), (4, 1), (4,), (1, 1), (1, 1)]
    inputs = [builder.input(f"input_{i}", s, DataType.FLOAT16) for i, s in enumerate(shapes)]
    _, _, cell = builder.add_many(Lstm(cell_clip=0.5), *inputs)
    feeds = {x.name: np.ones(x.shape, np.float16) for x in inputs}
    (y,) = OnnxRuntime(exported(whole(builder, cell))).run(feeds).values()
    assert (y.dtype, y.item()) == (np.float16, 0.5)


def test_floor_division_is_not_misled_by_a_quotient_that_rounds_up():
    builder = GraphBuilder()
    a, b = (builder.input(name, [4]) for name in "ab")
    model = exported(
        whole(builder, builder.add(ElementwiseBinary(BinaryOperation.FLOOR_DIV), a, b))
    )
    assert run(model, [1, -1, 6, -7], [0.1, 0.1, 2, 0.7]) == [[9, -10, 3, -11]]
