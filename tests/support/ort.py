"""ONNX Runtime as an oracle, and ONNX models written as text."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import nnplug
from support.models import assert_agrees
from support.unsigned_products import has_products, with_unsigned_products

MOVEMENT = {"Cast", "Reshape", "Transpose"}


def make_model(text, opset=18, **constants):
    """Parse a graph, and any functions after it, in ONNX's syntax. Keywords are initializers."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1, "acme" : 3'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def one_node(
    operator, inputs, constants=(), *, outputs=1, opset=18, domain="", ml_opset=3, **attributes
):
    """Return a model of one node, and its inputs by name. A constant of None is left out."""
    feed = {f"x{index}": value for index, value in enumerate(inputs)}
    stored = {f"c{i}": np.asarray(value) for i, value in enumerate(constants) if value is not None}
    names = [*feed, *(f"c{i}" if f"c{i}" in stored else "" for i in range(len(constants)))]
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, "node", domain=domain, **attributes)],
        operator,
        [typed(name, value) for name, value in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(value, name) for name, value in stored.items()],
    )
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": ml_opset}
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    for output, value in zip(
        model.graph.output, OnnxRuntime(model).run(feed).values(), strict=True
    ):
        output.type.CopyFrom(typed(output.name, value).type)
    return model, feed


def typed(name, array):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def as_source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def load(model, backend="CpuRef", **options):
    """Load a message or a path."""
    return nnplug.load(as_source(model), backends=[backend], **options)


def _exact(model):
    """Return a message, its bytes or a path as a source whose 8-bit products cannot saturate."""
    if isinstance(model, bytes):
        model = onnx.load_from_string(model)
    if not isinstance(model, onnx.ModelProto):
        if not has_products(onnx.load(model, load_external_data=False)):
            return model
        model = onnx.load(model)
    return as_source(with_unsigned_products(model) if has_products(model) else model)


class OnnxRuntime:
    """Runs each operator as it is written, so that the answers depend on neither optimiser nor CPU.

    With the optimiser off, a QDQ model's products are computed in floats.
    """

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(_exact(model), options)
        self.inputs = [port.name for port in self._session.get_inputs()]

    def run(self, inputs):
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


def assert_matches(model, *feeds, backend="CpuRef", tolerance=1e-5):
    """Compare with ONNX Runtime on each set of inputs, and return the plan of each."""
    peer, plans = OnnxRuntime(model), []
    with load(model, backend) as network:
        for feed in feeds:
            assert_agrees(network.run(feed), peer.run(feed), tolerance)
            plans.append(network.plan)
    return plans


def computing(plan):
    """The layers that do more than move or relabel bytes."""
    return [layer for layer in plan.layers if layer.type not in MOVEMENT]


def assert_runs_on(backend, plan):
    assert [layer.name for layer in computing(plan) if layer.backend != backend] == []


def assert_layers_within_one_step(model, inputs, backend="CpuRef"):
    """Cut a quantized model at its 8-bit tensors, and give each piece the peer's own inputs.

    Returns the pieces' plans.
    """
    graph, exposed = model.graph, onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    written = [name for node in graph.node for name in node.output]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, written))
    values = {**inputs, **OnnxRuntime(exposed).run(inputs)}
    cuts = {name for name in written if values[name].dtype in (np.int8, np.uint8)}
    plans = []
    for target in filter(cuts.__contains__, written):
        nodes, needed = [], {target}
        for node in reversed(graph.node):
            if any(name == target or name in needed - cuts for name in node.output):
                nodes.insert(0, node)
                needed.update(node.input)
        feed = {name: values[name] for name in sorted(needed & (cuts | set(inputs)) - {target})}
        piece = helper.make_graph(
            nodes,
            target,
            [typed(name, value) for name, value in feed.items()],
            [typed(target, values[target])],
            [tensor for tensor in graph.initializer if tensor.name in needed],
        )
        with load(helper.make_model(piece, opset_imports=model.opset_import), backend) as network:
            distance = network.run(feed)[target].astype(int) - values[target]
            assert abs(distance).max() <= 1, target
            plans.append(network.plan)
    return plans
