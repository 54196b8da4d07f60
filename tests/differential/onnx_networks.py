"""Recipes for ONNX's products, windows, normalisations, recurrences and quantization."""

import numpy as np

from differential.accuracy import EXACT, FORMULA, FUNCTION, REQUANTIZED, ROUNDED, SUMMED, Accuracy
from differential.onnx_graph import OnnxGraph, types_of
from differential.values import ANY, FLOATS, HALVES, MODERATE, POSITIVE, SMALL, Domain

recipe = OnnxGraph.recipes


def scale_and_shift(g, x, shape):
    """Follow a layer with the arithmetic that the passes fold into its weights."""
    for _ in range(g.pick(0, 1, 2)):
        name = g.pick("Mul", "Add", "Div", "Sub")
        by = g.new(x.type, g.pick(shape, []), POSITIVE if name == "Div" else MODERATE, "constant")
        x = g.add(name, x, by, error=FUNCTION)
    return x


def weights(g, x, *shape, domain=MODERATE):
    return g.new(x.type, shape, domain, g.pick("constant", "constant", "input"))


def window(g, x, dilates=True):
    """Return attributes for a window that fits the image."""
    lengths = x.shape[2:]
    kernel = [g.pick(*range(min(n, 3), 0, -1)) for n in lengths]
    attributes = {"kernel_shape": kernel, "strides": [g.pick(1, 2) for _ in lengths]}
    attributes["pads"] = [g.integer(0, k - 1) for k in kernel * 2]
    if dilates:
        fits = [2 * k - 1 <= n for k, n in zip(kernel, lengths, strict=True)]
        attributes["dilations"] = [g.pick(1, 2) if fit else 1 for fit in fits]
    return attributes


@recipe("MatMul")
def matmul(g, name):
    x = g.operand(types_of(name), MODERATE, (1, 4))
    depth, width = x.shape[-1], g.length(empty=True)
    shape = g.pick([depth, width], [depth], [*x.shape[:-2], depth, width])
    y = g.add(name, x, weights(g, x, *shape), error=SUMMED)
    if y.type in FLOATS:
        scale_and_shift(g, y, y.shape[-1:])


@recipe("Gemm")
def gemm(g, name):
    x, width, flips = g.operand(FLOATS, MODERATE, (2, 2)), g.length(), (g.flag(), g.flag())
    rows, depth = x.shape[:: -1 if flips[0] else 1]
    matrix = weights(g, x, *[depth, width][:: -1 if flips[1] else 1])
    bias = g.pick(weights(g, x, *g.pick([width], [rows, width], [])), None)
    factors = {"alpha": g.pick(1.0, 0.3, 1e-5), "beta": g.pick(1.0, -2.5)}
    g.add(name, x, matrix, bias, error=SUMMED, transA=flips[0], transB=flips[1], **factors)


@recipe("Einsum")
def einsum(g, name):
    x = g.operand(types_of(name), MODERATE, (2, 2), empty=False)
    equation = g.pick("ij,kj->ik", "ij,kj->", "ij,kj->kji", "ij,kj->j")
    y = weights(g, x, g.length(), x.shape[1])
    # ONNX Runtime sums integers in float64.
    spec = None if x.type in FLOATS else lambda a, b: np.einsum(equation, a, b, dtype=a.dtype)
    g.add(name, x, y, error=SUMMED, spec=spec, equation=equation)


@recipe("Conv")
def convolution(g, name):
    x = g.operand(FLOATS, MODERATE, (3, g.pick(4, 5)), empty=False)
    if g.flag():
        x = g.add("Pad", x, [0, 0, *[1] * (x.rank - 2)] * 2)
    attributes, group = window(g, x), g.pick(1, x.shape[1])
    count = group * g.pick(2, 1, 3)
    kernel = weights(g, x, count, x.shape[1] // group, *attributes["kernel_shape"])
    bias = g.pick(weights(g, x, count), None)
    y = g.add(name, x, kernel, bias, error=SUMMED, group=group, **attributes)
    scale_and_shift(g, y, [count, *[1] * (x.rank - 2)])


@recipe("ConvTranspose")
def transposed_convolution(g, name):
    x = g.operand(FLOATS, MODERATE, (3, 4), empty=False)
    # Only ONNX's evaluator takes float64, and it fails on groups.
    attributes, group = window(g, x), 1 if x.type == "float64" else g.pick(1, x.shape[1])
    kernel = weights(g, x, x.shape[1], 2, *attributes["kernel_shape"])
    bias = g.pick(weights(g, x, 2 * group), None)
    y = g.add(name, x, kernel, bias, error=SUMMED, group=group, **attributes)
    scale_and_shift(g, y, [2 * group, *[1] * (x.rank - 2)])


@recipe("MaxPool", error=EXACT)
@recipe("AveragePool LpPool", error=SUMMED)
def pool(g, name, error):
    x = g.operand(types_of(name), MODERATE, (3, 5), empty=False)
    more = {"count_include_pad": g.flag()} if name == "AveragePool" else {}
    # ONNX and ONNX Runtime differ on whether the count includes what `ceil_mode` adds.
    ceil_mode = 0 if more.get("count_include_pad") else g.flag()
    g.add(name, x, error=error, ceil_mode=ceil_mode, **window(g, x), **more)


@recipe("Conv:empty MaxPool:empty AveragePool:empty GlobalAveragePool:empty ConvTranspose:empty")
def empty_batch(g, name):
    x = g.new(g.pick("float32", *HALVES), [0, 2, *[3] * g.pick(2, 1, 3)], role="input")
    attributes = {} if "Global" in name else window(g, x)
    kernel = [weights(g, x, 2, 2, *attributes["kernel_shape"])] if "Conv" in name else []
    g.add(name, x, *kernel, **attributes)


@recipe("GlobalMaxPool", error=EXACT)
@recipe("GlobalAveragePool", error=SUMMED)
def global_pool(g, name, error):
    g.add(name, g.operand(FLOATS, MODERATE, (3, 5), empty=False), error=error)


@recipe("BatchNormalization")
def batch_normalization(g, name):
    x = g.operand(FLOATS, MODERATE, (2, 4))
    scale, bias, mean = (weights(g, x, x.shape[1]) for _ in range(3))
    variance = weights(g, x, x.shape[1], domain=Domain(0, 1e6))
    g.add(name, x, scale, bias, mean, variance, error=SUMMED)


@recipe("InstanceNormalization")
def instance_normalization(g, name):
    """ONNX Runtime scales before it subtracts the mean, and so loses the bias."""

    def spec(x, scale, bias):
        axes, channels = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        centred = x - x.mean(axes, float, keepdims=True)
        deviation = np.sqrt(np.square(centred).mean(axes, keepdims=True) + 2**-10)
        y = centred / deviation * scale.reshape(channels) + bias.reshape(channels)
        return y.astype(x.dtype)

    x = g.operand(FLOATS, MODERATE, (3, 4), empty=False)
    scale, bias = (weights(g, x, x.shape[1]) for _ in range(2))
    g.add(name, x, scale, bias, error=FORMULA, spec=spec, epsilon=2**-10)


@recipe("LayerNormalization", parameters=2)
@recipe("RMSNormalization", parameters=1)
def normalization(g, name, parameters):
    """ONNX computes these in float32, even on float64."""
    x = g.operand(("float32", *HALVES), MODERATE, (1, 4), empty=False)
    y = g.add(name, x, *(weights(g, x, x.shape[-1]) for _ in range(parameters)), error=FORMULA)
    scale_and_shift(g, y, y.shape[-1:])


@recipe("Attention")
def attention(g, name):
    q = g.operand(("float32", *HALVES), SMALL, (4, 4), empty=False)
    shape = [q.shape[0], g.pick(q.shape[1], 1), g.length(), q.shape[3]]
    keys, values = (g.new(q.type, shape, SMALL) for _ in range(2))
    g.add(name, q, keys, values, error=FORMULA, is_causal=g.flag())


@recipe("LpNormalization")
def lp_normalization(g, name):
    x = g.operand(FLOATS, POSITIVE, (1, 4), empty=False)
    g.add(name, x, error=SUMMED, axis=g.axis(x), p=g.pick(2, 1))


@recipe("LRN")
def local_response(g, name):
    g.add(name, g.operand(FLOATS, SMALL, (4, 4), empty=False), error=SUMMED, size=3, alpha=0.375)


@recipe("LSTM", gates=4, outputs=3)
@recipe("GRU", gates=3, outputs=2)
@recipe("RNN", gates=1, outputs=2)
def recurrence(g, name, gates, outputs):
    types = ("float32", *HALVES)  # Neither peer runs every form in float64.
    x, size = g.operand(types, SMALL, (3, 3), empty=False), g.pick(2, 3)
    direction = g.pick("forward", "reverse", "bidirectional")
    ways = 2 if direction == "bidirectional" else 1
    shapes = [(gates * size, x.shape[2]), (gates * size, size), (2 * gates * size,)]
    parameters = [weights(g, x, ways, *shape, domain=Domain(-1, 1)) for shape in shapes]
    if name == "LSTM" and x.type in HALVES:
        # The Lstm layer has one bias, and the reader rounds the sum of ONNX's two into it.
        parameters[2] = g.given(parameters[2].array * (np.arange(8 * size) < 4 * size), x.type)
    attributes = {"hidden_size": size, "direction": direction}
    g.add(name, x, *parameters, error=FORMULA, to=[None] * outputs, **attributes)


def coding(g, type_name, scale=None):
    """Return a scale and a zero point."""
    limits = np.iinfo(type_name)
    zero = g.pick((limits.min + limits.max + 1) // 2, limits.min, limits.max, limits.max - 100)
    return np.float32(scale or g.pick(0.05, 1 / 32, 0.5)), np.array(zero, type_name)


@recipe("QuantizeLinear")
def quantize(g, name):
    """Scales are powers of two, so that ties are ties however the quotient is computed."""
    code = coding(g, g.pick("int8", "uint8", "int16", "uint16"), g.pick(1 / 32, 1, 2))
    y = g.add(name, g.operand(["float32"], Domain()), *code)
    if g.flag():
        g.add("DequantizeLinear", y, *code, error=ROUNDED)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(g, name):
    """Zeros alone would have a scale of 0, which ONNX then divides by."""
    x = g.operand(["float32"], POSITIVE, empty=False, certain=True)
    g.add(name, x, error=Accuracy(relative=16, steps=True), to=[None] * 3)


@recipe("DequantizeLinear")
def dequantize(g, name):
    x = g.operand(["int8", "uint8", "int16", "uint16"])
    g.add(name, x, *coding(g, x.type), error=ROUNDED)


@recipe("DequantizeLinear:operator")
def between_dequantize_and_quantize(g, name):
    """The reader makes one quantized layer of these, which may be a step off."""
    x = g.operand(["int8", "uint8"], ANY, (4, 4), empty=False)
    real = g.add(name, x, *coding(g, x.type), error=ROUNDED)
    operator = g.pick("Add", "Mul", "Sub", "Sigmoid", "Tanh", "Relu", "Softmax", "MaxPool", "Conv")
    others, attributes = [], window(g, x) if operator in ("MaxPool", "Conv") else {}
    if operator in ("Add", "Mul", "Sub"):
        others = [g.add(name, g.partner(x), *coding(g, x.type), error=ROUNDED)]
    elif operator == "Conv":
        kernel = g.new("int8", [2, x.shape[1], *attributes["kernel_shape"]], role="constant")
        others = [g.add(name, kernel, np.float32(0.004), np.int8(0), error=ROUNDED)]
    real = g.add(operator, real, *others, error=FORMULA, **attributes)
    g.add("QuantizeLinear", real, *coding(g, x.type), error=REQUANTIZED)


@recipe("MatMulInteger QLinearMatMul")
def integer_matmul(g, name):
    x = g.operand(["int8", "uint8"], ranks=(2, 3), empty=False)
    integer_product(g, name, x, g.new(g.pick("int8", x.type), [x.shape[-1], g.length()]))


@recipe("ConvInteger QLinearConv")
def integer_convolution(g, name):
    x = g.operand(["int8", "uint8"], ranks=(4, 4), empty=False)
    attributes = window(g, x)
    kernel = g.new(g.pick("int8", x.type), [2, x.shape[1], *attributes["kernel_shape"]])
    integer_product(g, name, x, kernel, **attributes)


def integer_product(g, name, a, b, **attributes):
    (a_scale, a_zero), (b_scale, b_zero) = coding(g, a.type), coding(g, b.type, 0.004)
    if name.endswith("Integer"):
        g.add(name, a, b, a_zero, b_zero, **attributes)
    else:
        inputs = a, a_scale, a_zero, b, b_scale, b_zero, *coding(g, a.type)
        g.add(name, *inputs, error=REQUANTIZED, **attributes)
