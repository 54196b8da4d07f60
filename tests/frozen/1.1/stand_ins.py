"""Operators that 1.1 reads as layers, and still offers as a `StandIn` to a plugin of API 1.1.

`stand_ins.json` holds the form of each.
"""

import onnx

import nnplug
import nnplug_spec as spec

ROWS, CACHE = "float[2,2] x", "float[2,4,2] x, float[2,1,2] u, int64[2] i"

# The inputs, the outputs, and the node.
MODELS = {
    "Binarizer": (ROWS, "float[2,2] y", "y = ai.onnx.ml.Binarizer<threshold = 0.5>(x)"),
    "LinearClassifier": (
        *(ROWS, "int64[2] y, float[2,2] z"),
        "y, z = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, 3.0, 4.0], "
        "intercepts = [0.0, 1.0], classlabels_ints = [3, 5]>(x)",
    ),
    "Scaler": (ROWS, "float[2,2] y", "y = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)"),
    "ScatterElements from TensorScatter": (CACHE, "float[2,4,2] y", "y = TensorScatter(x, u, i)"),
    "ScatterElements from a circular TensorScatter": (
        *(CACHE, "float[2,4,2] y"),
        'y = TensorScatter<mode = "circular">(x, u, i)',
    ),
}


def describe(node):
    layer = node.layer
    return {
        "domain": layer.domain,
        "version": layer.version,
        "attributes": {key: repr(value) for key, value in sorted(layer.attributes.items())},
        "omitted": list(layer.omitted),
        "inputs": [[tensor.dtype.name, list(tensor.shape)] for tensor in node.inputs],
        "outputs": [[tensor.dtype.name, list(tensor.shape)] for tensor in node.outputs],
    }


def record():
    """By name, the stand-ins that a plugin which claims the operator is given."""
    found = {}
    for label, (inputs, outputs, node) in MODELS.items():
        header = '<ir_version: 11, opset_import: ["": 24, "ai.onnx.ml": 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{node}}}")
        plugin = spec.ArrayBackend("Claimant", api_version=spec.BackendVersion(1, 1))
        plugin.implements(spec.StandIn, name=label.split()[0])(lambda layer, *inputs: None)
        with nnplug.load(model.SerializeToString(), "Claimant", plugins=[plugin], lazy=True) as net:
            taken = [layer.node for layer in net.plan.layers if layer.backend == "Claimant"]
        found[label] = list(map(describe, taken))
    return found
