"""Short ONNX graphs with the open lengths `b`, `n` and `m`: at least one for each padding rule."""

import ast
import re

import numpy as np
from attrs import frozen

from support.litert import noise
from support.ort import make_model

_END = 2**63 - 1
SEQUENCE, IMAGE = "float[b, n, 4] x", "float[b, 2, n, m] x"
_TWO = f"{SEQUENCE}, float[b, m, 4] z"
_TIME_FIRST = "float[n, b, 3] x"
_LENGTH = "s = Shape(x) n = Gather(s, $1)"


@frozen
class Case:
    model: object
    least: int
    """The shortest `n` and `m` that the graph takes."""
    tolerance: float


CASES = {}


def graph(inputs, body, outputs="float[] y", opset=21, **constants):
    """Parse a graph in which `$1` and `$[1, 2.0]` are constants. Outputs have any shape."""

    def constant(match):
        value = np.array(ast.literal_eval(match[1].replace("END", str(_END))))
        name = f"c{len(constants)}"
        constants[name] = np.float32(value) if value.dtype.kind == "f" else value
        return name

    body = re.sub(r"\$(\[\[.*?\]\]|\[.*?\]|-?[\d.]+)", constant, body)
    return make_model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)


def case(name, body, inputs=SEQUENCE, outputs="float[] y", least=1, tolerance=1e-4, **more):
    CASES[name] = Case(graph(inputs, body, outputs, **more), least, tolerance)


# Moving elements

case("merge", "y = Reshape(x, $[-1, 4])")
case("flatten", "t = Transpose<perm=[2, 0, 1]>(x) y = Reshape(t, $[-1])")
case("merge-and-split", "s = Shape(x) t = Reshape(x, $[-1, 2]) u = Tanh(t) y = Reshape(u, s)")
case(
    "swap-by-reshape",
    "s = Shape(x) r = Gather(s, $[1, 2, 0]) t = Reshape(x, r) y = Softmax<axis=0>(t)",
)
case("slice-from-the-end", "y = Slice(x, $[-2], $[END], $[1])", least=2)
case("slice-both-ends", "y = Slice(x, $[1], $[-1], $[1])")
case("slice-strided", "y = Slice(x, $[1, 0], $[END, END], $[1, 0], $[3, 2])")
case("slice-reversed", "y = Slice(x, $[-1, -1], $[-END, -END], $[0, 1], $[-1, -2])")
case("slice-clamped", "t = Slice(x, $[0], $[7], $[1]) y = ReduceSum(t, $[1])")
case("concat", "y = Concat<axis=1>(x, z, x)", _TWO)
case(
    "concat-constants",
    "t = Concat<axis=0>(k, x, k) y = Softmax<axis=0>(t)",
    "float[n, 4] x",
    k=noise(2, 4),
)
case("concat-an-empty-part", "t = Slice(x, $[0], $[0], $[2]) y = Concat<axis=2>(t, x)")
case("concat-across", "y = Concat<axis=2>(x, x)")
case("split", "y, w = Split<axis=1, num_outputs=2>(x)", outputs="float[] y, float[] w", least=2)
case(
    "split-whose-part-is-as-roomy-as-the-whole",
    "s = Shape<start=1, end=2>(x) e = Div(s, $8) f = Sub(s, e) l = Concat<axis=0>(f, e) "
    "p, q = Split<axis=1>(x, l) u = ReduceSum(x, $[1]) v = ReduceSum(p, $[1]) y = Sub(u, v)",
)
for _mode in ("constant", "edge", "reflect", "wrap"):
    _pad = f'y = Pad<mode="{_mode}">(x, $[0, %d, 0, 0, %d, 1], $2.5)'
    case(f"pad-{_mode}", _pad % (2, 1), least=3)
    case(f"pad-{_mode}-before", _pad % (2, 0), least=3)
case("pad-negative", "y = Pad(x, $[0, 2, 0, 0, -1, 0])", least=2)
case(
    "pad-to-a-multiple",
    "s = Shape<start=1, end=2>(x) t = Neg(s) e = Mod(t, $4) "
    "p = Concat<axis=0>($[0, 0, 0, 0], e, $[0]) u = Pad(x, p, $1.0) "
    "v = Reshape(u, $[0, -1, 16]) y = ReduceMean(v, $[1])",
)
case(
    "pad-by-a-length",
    "s = Shape<start=1, end=2>(z) p = Concat<axis=0>($[0], s, $[0, 0, 1, 0]) y = Pad(x, p, $1.0)",
    _TWO,
)
case("gather-negative", "y = Gather<axis=1>(x, $[-1, 0, -2])", least=2)
case(
    "gather-by-input",
    f"{_LENGTH} j = Mod<fmod=0>(i, n) k = Sub(j, n) y = Gather<axis=1>(x, k)",
    f"{SEQUENCE}, int64[m] i",
)
case("embedding", "j = Mod(i, $9) y = Gather(k, j)", "int64[b, n] i", k=noise(9, 4))
case(
    "gather-elements",
    f"{_LENGTH} j = Mod(i, n) y = GatherElements<axis=1>(x, j)",
    f"{SEQUENCE}, int64[b, m, 4] i",
)
case(
    "gather-nd",
    f"{_LENGTH} j = Mod(i, n) y = GatherND<batch_dims=1>(x, j)",
    f"{SEQUENCE}, int64[b, m, 1] i",
)
case("gather-nd-pairs", "y = GatherND(x, $[[0, -1], [-1, 0]])")
case("tile", "y = Tile(x, $[2, 3, 1])")
case("expand", "s = Shape(x) t = ReduceMax(z, $[1]) y = Expand(t, s)", _TWO)
case("triangle", "t = Transpose<perm=[0, 2, 1]>(z) u = MatMul(x, t) y = Trilu(u, $1)", _TWO)
case(
    "depth-to-space",
    "t = Concat<axis=1>(x, x) u = DepthToSpace<blocksize=2>(t) y = SpaceToDepth<blocksize=2>(u)",
    IMAGE,
)
case(
    "reverse-sequence",
    f"{_LENGTH} j = Mod(i, n) k = Add(j, $1) y = ReverseSequence<batch_axis=0, time_axis=1>(x, k)",
    f"{SEQUENCE}, int64[b] i",
)
case("one-hot", f"{_LENGTH} j = Mod(i, n) y = OneHot(j, n, $[0.0, 1.0])", f"{SEQUENCE}, int64[m] i")
case("identity-matrix", "y = EyeLike<k=1>(x)", "float[n, m] x")
case(
    "cache-update",
    "t = Concat<axis=1>(x, z, x) j = Mod(i, $2) y = TensorScatter<axis=1>(t, z, j)",
    f"{_TWO}, int64[b] i",
    opset=24,
)

# Mixing along an axis

for _name in ("Sum", "Mean", "Max", "Min", "Prod", "L2", "LogSumExp"):
    case(f"reduce-{_name}", f"y = Reduce{_name}(x, $[0, 1])")
for _name in ("Sum", "Mean", "Max", "Min"):
    case(f"reduce-{_name}-int32", f"y = Reduce{_name}(x, $[1])", "int32[b, n] x", "int32[] y")
for _name in ("Max", "Min"):
    case(f"reduce-{_name}-bool", f"y = Reduce{_name}(x, $[1])", "bool[b, n] x", "bool[] y")
    case(f"arg-{_name}", f"y = Arg{_name}<axis=1>(x)", outputs="int64[] y")
    case(
        f"arg-{_name}-last",
        f"t = Sign(x) y = Arg{_name}<axis=1, select_last_index=1>(t)",
        outputs="int64[] y",
    )
for _name in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"):
    case(_name, f"y = {_name}<axis=1>(x)")
case("layer-norm", "y = LayerNormalization(x, k, k)", k=noise(4))
case("layer-norm-along", "y = LayerNormalization(x, k)", "float[b, n] x, float[n] k", least=3)
case("rms-norm-along", "y = RMSNormalization(x, k)", "float[b, n] x, float[n] k", opset=23)
case(
    "layer-norm-spelled-out-along",
    "u = ReduceMean(x, $[-1]) d = Sub(x, u) q = Mul(d, d) v = ReduceMean(q, $[-1]) "
    "e = Add(v, $0.01) r = Sqrt(e) y = Div(d, r)",
    "float[b, n] x",
)
case(
    "rms-norm-spelled-out-along",
    "q = Mul(x, x) v = ReduceMean(q, $[-1]) e = Add(v, $0.01) r = Sqrt(e) y = Div(x, r)",
    "float[b, n] x",
)
case("instance-norm", "y = InstanceNormalization(x, k, k)", IMAGE, least=2, k=noise(2))
case("group-norm", "y = GroupNormalization<num_groups=1>(x, k, k)", IMAGE, least=2, k=noise(2))
case("local-response", "y = LRN<size=3>(x)", IMAGE)
case("contraction", "t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(t, x)")
case("gemm", "y = Gemm<transA=1>(x, z, k)", "float[n, m] x, float[n, 3] z", k=noise(3))
case("einsum", 'y = Einsum<equation="bnd,bmd->nm">(x, z)', _TWO)
case(
    "attention-spelled-out",
    "q = Unsqueeze(x, $[1]) v = Unsqueeze(z, $[1]) k = Transpose<perm=[0, 1, 3, 2]>(v) "
    "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
    _TWO,
)
for _causal in (0, 1):
    case(
        f"attention-causal-{_causal}",
        f"y = Attention<is_causal={_causal}, q_num_heads=2, kv_num_heads=2>(x, z, z)",
        _TWO,
        opset=23,
    )
case(
    "rotary",
    "c = Cos(z) s = Sin(z) y = RotaryEmbedding<num_heads=1>(x, c, s)",
    f"{SEQUENCE}, float[b, n, 2] z",
    opset=23,
)

_WINDOWS = {
    "valid": "",
    "padded": ", pads=[1, 0, 2, 1]",
    "strided": ", strides=[2, 3], pads=[1, 1, 1, 1]",
    "same": ', strides=[2, 3], auto_pad="SAME_UPPER"',
    "same-lower": ', strides=[2, 1], auto_pad="SAME_LOWER"',
}
for _name, _window in _WINDOWS.items():
    _window = f"kernel_shape=[3, 3]{_window}"
    case(f"conv-{_name}", f"y = Conv<{_window}>(x, k)", IMAGE, least=3, k=noise(3, 2, 3, 3))
    case(
        f"transposed-{_name}",
        f"y = ConvTranspose<{_window}>(x, k)",
        IMAGE,
        least=2,
        k=noise(2, 3, 3, 3),
    )
    for _pool in ("MaxPool", "AveragePool"):
        case(f"{_pool}-{_name}", f"y = {_pool}<{_window}>(x)", IMAGE, least=3)
for _pool in ("MaxPool", "AveragePool", "LpPool"):
    case(
        f"{_pool}-ceil",
        f"y = {_pool}<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)",
        IMAGE,
        least=3,
    )
case(
    "average-counting-padding",
    "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(x)",
    IMAGE,
)
case("global-pools", "t = GlobalAveragePool(x) u = GlobalMaxPool(x) y = Add(t, u)", IMAGE)
case(
    "depthwise",
    "y = Conv<group=2, dilations=[2, 1], pads=[2, 1, 2, 1]>(x, k)",
    IMAGE,
    k=noise(2, 1, 3, 3),
)
case(
    "conv-1d",
    "t = Conv<pads=[4, 0]>(x, k) y = ConvTranspose<strides=[2], output_padding=[1]>(t, k)",
    "float[b, 2, n] x",
    k=noise(2, 2, 5),
)
case(
    "conv-3d",
    "y = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, k)",
    "float[b, 2, 3, n, m] x",
    k=noise(2, 2, 3, 3, 3),
)
case(
    "conv-wide",
    "t = Conv<pads=[1, 1, 1, 1]>(x, k) y = Conv(t, k)",
    "float[1, 32, n, m] x",
    least=3,
    k=noise(32, 32, 3, 3) / 16,
)
case(
    "pooled-to-one-and-broadcast",
    "t = MaxPool<kernel_shape=[2], strides=[12]>(x) u = Slice(t, $[0], $[1], $[2]) y = Add(u, x)",
    "float[b, 2, n] x",
    least=2,
)
for _mode in ("nearest", "linear"):
    for _at in ("half_pixel", "asymmetric"):
        _how = f'mode="{_mode}", coordinate_transformation_mode="{_at}", nearest_mode="floor"'
        _how = _how.replace("floor", "round_prefer_floor") if _at == "half_pixel" else _how
        case(f"resize-{_mode}-{_at}", f"y = Resize<{_how}>(x, , $[1.0, 1, 2, 3])", IMAGE)
case(
    "resize-by-sizes",
    's = Shape(x) t = Mul(s, $[1, 1, 2, 2]) y = Resize<mode="linear">(x, , , t)',
    IMAGE,
)
case("resize-a-batch", 'y = Resize<mode="linear">(x, , $[1.0, 1, 0.6, 1.5])', "float[n, 2, 5, 4] x")
case(
    "resize-a-batch-by-sizes",
    's = Shape<end=2>(x) t = Concat<axis=0>(s, $[3, 7]) y = Resize<mode="linear">(x, , , t)',
    "float[n, 2, 5, 4] x",
)

for _name, _gates in {"LSTM": 4, "GRU": 3, "RNN": 1}.items():
    _results = ["y", "h", "c"][: 2 + (_name == "LSTM")]
    for _lengths in ("", "l"):
        case(
            f"{_name}{'-with-lengths' * bool(_lengths)}",
            "s = Shape<end=1>(x) j = Mod(i, s) k = Add(j, $1) l = Cast<to=6>(k) "
            f'{", ".join(_results)} = {_name}<hidden_size=2, direction="bidirectional">'
            f"(x, w, r, bias{', l' * bool(_lengths)})",
            f"{_TIME_FIRST}, int64[b] i",
            ", ".join(f"float[] {name}" for name in _results),
            w=noise(2, 2 * _gates, 3),
            r=noise(2, 2 * _gates, 2),
            bias=noise(2, 4 * _gates),
        )

# Stand-ins

case("stand-in-elementwise", "y = Atan(x)")
case("running-sums", "t = CumSum(x, $1) y = CumSum<reverse=1, exclusive=1>(t, $1)")
case("top-k", "y, i = TopK<axis=1>(x, $[2])", outputs="float[] y, int64[] i", least=2)
case("sort", "s = Shape<start=1, end=2>(x) t, i = TopK<axis=1>(x, s) y = ReduceMean(t, $[0])")
case("scatter", "t = ReduceSum(x, $[0]) y = ScatterND(x, $[[-1]], t)")
case("grid-sample", "y = GridSample(x, g)", f"{IMAGE}, float[b, m, 2, 2] g")
case("non-zero", "t = Relu(x) y = NonZero(t)", outputs="int64[] y")
case("compress", "t = Compress<axis=1>(x, i) y = Relu(t)", f"{SEQUENCE}, bool[n] i")

# Arithmetic on lengths

case("divided-by-a-length", f"{_LENGTH} f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)")
case("shape-and-size", "s = Shape(x) t = Size(x) y = Mul(s, t)", outputs="int64[] y")
case("range", f"{_LENGTH} e = Neg(n) y = Range(n, e, $-3)", outputs="int64[] y")
case(
    "constant-of-shape", "s = Shape(x) t = ConstantOfShape<value=float[1] {2}>(s) y = ReduceSum(t)"
)
case(
    "slice-of-a-table",
    "s = Shape<start=1, end=2>(x) t = Slice(k, $[0], s) y = Add(x, t)",
    k=noise(21, 4),
)
case(
    "length-through-floats",
    "s = Shape<start=1, end=2>(x) f = Cast<to=1>(s) h = Mul(f, $0.7) c = Ceil(h) "
    "e = Cast<to=7>(c) t = Slice(x, $[0], e, $[1]) y = Softmax<axis=1>(t)",
)
EITHER = (
    "If<then_branch=a () => (float[] p) { p = Softmax<axis=1>(x) }, "
    "else_branch=b () => (float[] q) { q = Concat<axis=1>(x, x) }>"
)
case("if-long", f"{_LENGTH} c = Greater(n, $9) y = {EITHER}(c)")
case("if-even", f"{_LENGTH} r = Mod(n, $2) c = Equal(r, $0) y = {EITHER}(c)")
case(
    "if-longer",
    f"{_LENGTH} t = Shape(z) m = Gather(t, $1) c = Less(n, m) y = {EITHER}(c)",
    _TWO,
)

# Lengths that data decides

case(
    "durations",
    "e = Abs(d) f = Ceil(e) g = Add(f, $1.0) t = ReduceSum<keepdims=0>(g) l = Cast<to=7>(t) "
    "r = Range($0, l, $1) p = Cast<to=1>(r) c = CumSum(g, $0) u = Unsqueeze(c, $[1]) "
    "a = Less(p, u) w = Cast<to=1>(a) v = MatMul(x, w) h = Conv<pads=[1, 1]>(v, k) "
    "y = ConvTranspose<strides=[2]>(h, k)",
    "float[1, 2, n] x, float[n] d",
    k=noise(2, 2, 3),
)
case(
    "non-zero-then-conv",
    "t = Concat<axis=0>($[1.0, 1], d) e = Relu(t) i = NonZero(e) j = Squeeze(i, $[0]) "
    "p = Pad(x, $[0, 0, 2, 0, 0, 0]) v = Gather<axis=2>(p, j) y = Conv<pads=[1, 1]>(v, k)",
    "float[1, 2, n] x, float[n] d",
    k=noise(2, 2, 3),
)

# Other types

case("integer-contraction", "y = MatMulInteger(x, z)", "int8[b, n] x, int8[n, m] z", "int32[] y")

_HALF = {"inputs": "float16[b, n, 4] x", "outputs": "float16[] y", "tolerance": 1e-2}
case("half-mean", "y = ReduceMean(x, $[1])", **_HALF)
case(
    "half-softmax",
    "t = Softmax<axis=1>(x) u = Transpose<perm=[0, 2, 1]>(t) y = MatMul(u, x)",
    **_HALF,
)
case(
    "half-layer-norm",
    "y = LayerNormalization(x, k)",
    "float16[b, n] x, float16[n] k",
    "float16[] y",
    3,
    1e-2,
)
case(
    "half-lstm",
    "o, y, c = LSTM<hidden_size=2>(x, w, r)",
    **_HALF,
    w=np.float16(noise(1, 8, 4)),
    r=np.float16(noise(1, 8, 2)),
)
_QUANTIZED = {
    "conv": "Conv<pads=[1, 1, 1, 1]>(r, w)",
    "max-pool": "MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(r)",
    "average-pool": 'AveragePool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(r)',
    "mean": "GlobalAveragePool(r)",
    "softmax": "Softmax(r)",
    "concat": "Concat<axis=2>(r, r)",
}
for _name, _operator in _QUANTIZED.items():
    case(
        f"quantized-{_name}",
        "r = DequantizeLinear(x, $0.05, z) w = DequantizeLinear(k, $0.002) "
        f"t = {_operator} q = QuantizeLinear(t, $0.02, z) y = DequantizeLinear(q, $0.0001, z)",
        "int8[b, 2, n, m] x",
        least=2,
        tolerance=1.1e-4,  # One step.
        z=np.int8(-7),
        k=noise(2, 2, 3, 3, dtype=np.int8),
    )
case(
    "dynamic-quantization",
    "q, s, z = DynamicQuantizeLinear(x) t = MatMulInteger(q, k, z) f = Cast<to=1>(t) y = Mul(f, s)",
    k=noise(4, 3, dtype=np.int8) // 16,
)
