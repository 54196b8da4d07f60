"""Operators that API 1.0 offers as a `StandIn`. `stand_ins.json` holds the form of each.

A plugin that claims one must go on being offered it, also once the host can read it otherwise.
"""

from pathlib import Path

import onnx

import nnplug
import nnplug_spec as spec

PLAIN = "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh RandomNormalLike RandomUniformLike"
ROWS, IMAGE = "float[2,2] x", "float[1,1,4,4] x"
SCATTERED = f"{ROWS}, int64[2,2] i, float[2,2] u"


def on_found(inputs, outputs, node):
    """A node that reads `d`, which is float[2, n] for an n that the data decides."""
    return f"{ROWS}, bool[2] c{inputs}", outputs, f"d = Compress<axis = 1>(x, c) {node}"


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


BOTH = "e = Compress<axis = 0>(d, k)"  # Both of its lengths are dynamic.
ON_DYNAMIC_LENGTHS = {
    "Expand": on_found("", "int64[a,b] y", f"s = Shape(d) {ints('o', 1)} y = Expand(o, s)"),
    "GatherElements": on_found(", int64[2,1] i", "float[2,1] y", "y = GatherElements(d, i)"),
    "GatherND": on_found(", int64[1,2] i", "float[1] y", "y = GatherND(d, i)"),
    "Range": on_found(
        "", "int64[a] y", "n = Size(d) o = Constant<value_int = 1>() y = Range(o, n, o)"
    ),
    "Reshape": on_found(", bool[2] k", "float[a,b] y", f"{BOTH} s = Shape(e) y = Reshape(d, s)"),
    "Shape": on_found("", "int64[2] y", "y = Shape(d)"),
    "Slice": on_found("", "float[2,a] y", f"{ints('o', 1)} {ints('e', 9)} y = Slice(d, o, e, o)"),
    "Split": on_found(
        "", "float[2,a] y, float[2,b] z", "y, z = Split<axis = 1, num_outputs = 2>(d)"
    ),
    "Squeeze": on_found(
        ", bool[2] k",
        "float[a,b] y",
        f"{BOTH} {ints('o', 0)} u = Unsqueeze(e, o) t = Neg(u) y = Squeeze(t, o)",
    ),
    "Tile": on_found("", "float[2,a] y", f"{ints('r', 1, 2)} y = Tile(d, r)"),
    "Unsqueeze": on_found(
        ", bool[2] k",
        "float[1,a,b] y",
        f"{BOTH} {ints('o', 0)} y = Unsqueeze(e, o)",
    ),
}

# The domain and its opset, the inputs, the outputs, and the node.
MODELS = {
    **{name: ("", 21, ROWS, "float[2,2] y", f"y = {name}(x)") for name in PLAIN.split()},
    "BitCast": ("", 26, ROWS, "int32[2,2] y", "y = BitCast<to = 6>(x)"),
    "BitShift": ("", 11, "uint8[2] x", "uint8[2] y", 'y = BitShift<direction = "LEFT">(x, x)'),
    "Compress": ("", 11, f"{ROWS}, bool[2] c", "float[2,n] y", "y = Compress<axis = -1>(x, c)"),
    "CumProd": ("", 26, ROWS, "float[2,2] y", "a = Constant<value_int = 1>() y = CumProd(x, a)"),
    "CumSum": ("", 11, ROWS, "float[2,2] y", "a = Constant<value_int = 1>() y = CumSum(x, a)"),
    "DeformConv": (
        *("", 19, f"{IMAGE}, float[1,1,2,2] w, float[1,8,3,3] o"),
        *("float[1,1,3,3] y", "y = DeformConv(x, w, o)"),
    ),
    "Det": ("", 11, ROWS, "float y", "y = Det(x)"),
    "DFT": ("", 17, "float[1,4,1] x", "float[1,4,2] y", "y = DFT(x)"),
    "GridSample": (
        "",
        16,
        f"{IMAGE}, float[1,2,2,2] g",
        "float[1,1,2,2] y",
        "y = GridSample(x, g)",
    ),
    "NonMaxSuppression": (
        *("", 11, "float[1,3,4] b, float[1,1,3] s, int64[1] m"),
        *("int64[n,3] y", "y = NonMaxSuppression(b, s, m)"),
    ),
    "NonZero": ("", 9, ROWS, "int64[2,n] y", "y = NonZero(x)"),
    "RoiAlign": (
        *("", 16, f"{IMAGE}, float[1,4] r, int64[1] b"),
        *("float[1,1,1,1] y", "y = RoiAlign(x, r, b)"),
    ),
    "ScatterElements": ("", 11, SCATTERED, "float[2,2] y", "y = ScatterElements(x, i, u)"),
    "ScatterElements from Scatter": ("", 9, SCATTERED, "float[2,2] y", "y = Scatter(x, i, u)"),
    "ScatterND": (
        *("", 11, f"{ROWS}, int64[1,1] i, float[1,2] u"),
        *("float[2,2] y", "y = ScatterND(x, i, u)"),
    ),
    "TopK": ("", 9, ROWS, "float[2,1] y, int64[2,1] i", "y, i = TopK<k = 1>(x)"),
    "Unique": ("", 11, ROWS, "float[n] y", "y = Unique(x)"),
    "Expm1": ("", 29, ROWS, "float[2,2] y", "y = Expm1(x)"),
    "Log1p": ("", 29, ROWS, "float[2,2] y", "y = Log1p(x)"),
    **{name: ("", 21, *parts) for name, parts in ON_DYNAMIC_LENGTHS.items()},
    "Multinomial": ("", 21, ROWS, "int32[2,1] y", "y = Multinomial(x)"),
    "Normalizer": ("ai.onnx.ml", 1, ROWS, "float[2,2] y", "y = ai.onnx.ml.Normalizer(x)"),
    "Inverse": ("com.microsoft", 1, ROWS, "float[2,2] y", "y = com.microsoft.Inverse(x)"),
    "Custom": ("acme", 3, ROWS, "float[2,2] y", 'y = acme.Custom<n = [1, 2], s = "a">(x, "", x)'),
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


def models():
    for label, (domain, opset, inputs, outputs, node) in MODELS.items():
        opsets = ", ".join(f'"{key}": {n}' for key, n in ({"": 21} | {domain: opset}).items())
        text = f"<ir_version: 10, opset_import: [{opsets}]> g ({inputs}) => ({outputs}) {{{node}}}"
        yield label, onnx.parser.parse_model(text).SerializeToString()
    yield "AcmeScale from TFLite", Path(__file__).with_name("custom.tflite")


def record():
    """By name, the stand-ins that a plugin which claims the operator is given."""
    found = {}
    for label, model in models():
        rule = spec.Supports(spec.StandIn, name=label.split()[0], dtypes=spec.DataType)
        plugin = spec.BackendDeclaration(
            id="Claimant",
            api_version=spec.BackendVersion(1, 0),
            layer_support=[rule],
            tensor_handle_factories=[spec.HOST_FACTORY_ID],
            capabilities=spec.BackendCapabilities(dynamic_shapes=True),
            create=Claimant,
        )
        with nnplug.load(model, ["Claimant"], plugins=[plugin], lazy=True) as network:
            taken = [layer.node for layer in network.plan.layers if layer.backend == "Claimant"]
        found[label] = list(map(describe, taken))
    return found


class Claimant(spec.IBackendInternal):
    def create_workload_factory(self, registry):
        raise AssertionError("it is only planned for")
