"""Random graphs as ONNX files, with ONNX Runtime as the peer."""

import functools

import numpy as np
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from differential.graphs import NoAnswerError, RandomGraph, Recipes, Value
from differential.values import FLOATS, INTEGERS, dtype_of
from support.ort import OnnxRuntime, typed

OPSET = 23


@functools.cache
def types_of(operator, index=0):
    """Return every type that ONNX allows for one of an operator's inputs, and that layers have."""
    allowed = defs.get_schema(operator, OPSET).inputs[index].types
    spelled = {"float32": "float", "float64": "double"}
    return [t for t in (*FLOATS, *INTEGERS, "bool") if f"tensor({spelled.get(t, t)})" in allowed]


def code_of(type_name):
    return helper.np_dtype_to_tensor_dtype(dtype_of(type_name))


class OnnxGraph(RandomGraph):
    recipes = Recipes()

    def file(self):
        nodes = [
            node
            for step in self.steps
            for node in _nodes(step, [y.name for y in step.outputs], lambda _, x: x.name)
        ]
        constants = [x for x in self.sources if x.role == "constant"]
        return _model(
            nodes,
            [typed(name, array) for name, array in self.feed.items()],
            [helper.make_tensor_value_info(y.name, code_of(y.type), None) for y in self.outputs],
            [numpy_helper.from_array(x.array, x.name) for x in constants],
        ).SerializeToString()

    def peer(self, step, results):
        """ONNX's own evaluator answers for the types for which ONNX Runtime has no kernel."""
        names = [f"x{index}" for index, x in enumerate(step.inputs) if isinstance(x, Value)]
        outputs = [f"y{index}" for index in range(len(results))]
        model = _model(
            _nodes(step, outputs, lambda index, _: f"x{index}"),
            [typed(name, x.versions[0]) for name, x in zip(names, step.operands, strict=True)],
            map(helper.make_empty_tensor_value_info, outputs),
        )
        try:
            session = OnnxRuntime(model)
        except errors.NotImplemented:
            session = None

        def run(*arrays):
            feed = dict(zip(names, arrays, strict=True))
            try:
                if session is None:
                    return ReferenceEvaluator(model).run(None, feed)
                return list(session.run(feed).values())
            except Exception as error:  # Both fail, in many ways, on scalars and empty tensors.
                if all(array.size and array.ndim for array in arrays):
                    raise
                raise NoAnswerError from error

        return run


def _nodes(step, outputs, name_of):
    """Return the step's node, after a Constant for each of its parameters."""
    nodes, inputs = [], []
    for index, x in enumerate(step.inputs):
        if isinstance(x, np.ndarray):
            inputs.append(f"{outputs[0]}_{index}")
            value = numpy_helper.from_array(x)
            nodes.append(helper.make_node("Constant", [], inputs[-1:], value=value))
        else:
            inputs.append("" if x is None else name_of(index, x))
    # `to` means something else to `RandomGraph.add`.
    attributes = {key.removesuffix("_"): value for key, value in step.attributes.items()}
    return [*nodes, helper.make_node(step.operator, inputs, outputs, **attributes)]


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "random", inputs, list(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)
