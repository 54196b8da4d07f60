"""Rewrites an ONNX model so that ONNX Runtime multiplies 8-bit numbers exactly on every CPU.

On x86 without VNNI it multiplies uint8 by int8 with an instruction that saturates at 16 bits,
whereas it widens uint8 by uint8 first. Adding 128 to an int8 operand and to its zero point makes
both uint8 and leaves the product as it was. `session.x64quantprecision` does this too, but only
for constant weights, and only while the optimiser is on.
"""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# For each operator: the positions of (operand, its zero point), and of the result's zero point.
_PRODUCTS = {
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "DynamicQuantizeLSTM": ([(1, 9), (2, 11)], None),
    "DynamicQuantizeMatMul": ([(1, 3)], None),
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "MatMulIntegerToFloat": ([(0, 4), (1, 5)], None),
    "QAttention": ([(0, 6), (1, 7)], None),
    "QGemm": ([(0, 2), (3, 5)], 8),
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
}


def has_products(model):
    return any(node.op_type in _PRODUCTS for graph in _graphs(model.graph) for node in graph.node)


def with_unsigned_products(model):
    """Return a copy in which every 8-bit product has uint8 operands."""
    model = onnx.shape_inference.infer_shapes(model)
    graphs, types = list(_graphs(model.graph)), {}
    for graph in graphs:
        types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    names = (f"unsigned/{number}" for number in itertools.count())
    for graph in reversed(graphs):  # Inner graphs first, since rewriting a graph copies them.
        nodes = [new for node in graph.node for new in _rewritten(node, types, names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _rewritten(node, types, names):
    if node.op_type not in _PRODUCTS:
        return [node]
    operands, result_zero = _PRODUCTS[node.op_type]
    nodes, inputs = [], dict(enumerate(node.input))

    def add(operator, *arguments, output=None, **attributes):
        nodes.append(helper.make_node(operator, arguments, [output or next(names)], **attributes))
        return nodes[-1].output[0]

    def constant(value):
        return add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def shifted(name, by=128, to=TensorProto.UINT8, output=None):
        wide = add("Cast", name, to=TensorProto.INT32)
        return add("Cast", add("Add", wide, constant(np.int32(by))), to=to, output=output)

    def is_signed(*positions):
        known = {types.get(inputs.get(position)) for position in positions} - {None, 0}
        assert known, f"the type of an operand of {node.op_type} is unknown: state it in the model"
        return TensorProto.INT8 in known

    result_is_signed = bool(inputs.get(result_zero)) and is_signed(result_zero)
    for operand, zero in operands:
        if is_signed(operand, zero):
            inputs[operand] = shifted(inputs[operand])
            inputs[zero] = shifted(inputs[zero]) if inputs.get(zero) else constant(np.uint8(128))
    if result_is_signed:
        inputs[result_zero] = shifted(inputs[result_zero])
    node.input[:] = [inputs.get(position, "") for position in range(max(inputs) + 1)]
    nodes.append(node)
    if result_is_signed:
        result, node.output[0] = node.output[0], next(names)
        shifted(node.output[0], -128, TensorProto.INT8, result)
    return nodes
