"""Recipes for the TFLite operators that compute."""

import functools
import operator

import numpy as np

from differential import exact
from differential.accuracy import EXACT, FORMULA, FUNCTION, ROUNDED, SUMMED, computed_in
from differential.tflite_graph import QUANTIZED_8, REAL, TfliteGraph
from differential.values import (
    ANY,
    FINITE,
    FLOATS,
    INTEGERS,
    MODERATE,
    ORDERED,
    POSITIVE,
    QUANTIZED,
    SIGNED,
    Domain,
    dtype_of,
)
from support.litert import SAME, VALID, Fused

recipe = TfliteGraph.recipes
BOOL = [("bool", None)]
WIDE = ("int32", "int64")
NONZERO = Domain(zero=False)


def fused(g):
    choices = Fused.NONE, Fused.NONE, Fused.RELU, Fused.RELU6, Fused.RELU_N1_TO_1
    return {"fusedActivationFunction": g.pick(*choices)}


@recipe("FLOOR CEIL ROUND ZEROS_LIKE", error=EXACT)
@recipe("NEG", types=(*REAL, *WIDE), error=EXACT)
@recipe("SIGN", types=(*FLOATS, "int32"), error=EXACT, domain=ORDERED)
@recipe("LOGICAL_NOT", types=["bool"], error=EXACT)
@recipe("ABS", types=(*REAL, "qint8", "qint16", "int32"))
@recipe("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", types=(*REAL, *QUANTIZED), domain=ORDERED)
@recipe("SQUARE SQRT RSQRT LOG", error=FUNCTION)
@recipe("EXP", types=(*REAL, "qint8", "qint16"), error=FUNCTION)
@recipe("SIN COS", error=FORMULA, certain=True)
@recipe("ELU", types=(*REAL, "qint8"), error=FORMULA, domain=ORDERED)
@recipe("HARD_SWISH", types=(*REAL, *QUANTIZED_8), error=FORMULA, domain=MODERATE)
def unary(g, name, types=REAL, error=ROUNDED, domain=ANY, certain=False):
    x = g.operand(types, domain, certain=certain)
    g.add(name, x, error=error, to=g.rescaled(x))


def unit_range(x, low):
    """The one quantization that TFLite allows for results from `low` to 1."""
    if x.type == "qint16":
        return 2**-15, 0
    return (1 - low) / 256, -128 * (low + 1) + 128 * (x.type == "quint8")


@recipe("LOGISTIC", low=0)
@recipe("TANH", low=-1)
def curve(g, name, low):
    x = g.operand((*REAL, *QUANTIZED), ORDERED)
    g.add(name, x, error=FORMULA, to=g.rescaled(x, unit_range(x, low)))


@recipe("GELU")
def gelu(g, name):
    x = g.operand((*REAL, *QUANTIZED_8), FINITE)
    g.add(name, x, error=FORMULA, to=g.rescaled(x), table="Gelu", approximate=g.flag())


@recipe("LEAKY_RELU")
def leaky_relu(g, name):
    x = g.operand((*REAL, *QUANTIZED), ORDERED)
    g.add(name, x, error=ROUNDED, to=g.rescaled(x), table="LeakyRelu", alpha=g.pick(0.2, 1.5))


@recipe("SOFTMAX")
def softmax(g, name):
    x = g.operand((*REAL, *QUANTIZED), MODERATE, (1, 4), empty=False)
    to = g.rescaled(x, unit_range(x, 0))
    g.add(name, x, error=FORMULA, to=to, table="Softmax", beta=g.pick(1.0, 0.3))


@recipe("LOG_SOFTMAX", domain=MODERATE)
@recipe("L2_NORMALIZATION", domain=MODERATE, table="L2Norm")
def along_last_axis(g, name, domain, **options):
    g.add(name, g.operand(REAL, domain, (1, 4), empty=False), error=FORMULA, **options)


@recipe("ADD SUB MUL")
def arithmetic(g, name):
    x = g.operand((*REAL, *QUANTIZED), FINITE)
    options = {"table": name.title(), **fused(g)}
    if name != "MUL":
        options["potScaleInt16"] = False
    g.add(name, x, g.partner(x, FINITE), error=ROUNDED, to=g.rescaled(x), **options)


@recipe("ADD:integers SUB:integers MUL:integers")
def integer_arithmetic(g, name):
    x = g.operand(WIDE)
    g.add(name, x, g.partner(x), table=name.title(), **fused(g))


@recipe("DIV", spec=exact.quotient, table="Div")
@recipe("FLOOR_DIV", spec=operator.floordiv)
@recipe("FLOOR_MOD", spec=operator.mod)
def division(g, name, spec, **options):
    """LiteRT traps on the least integer over -1."""
    x = g.operand((*REAL, *SIGNED[: 1 if name == "DIV" else 4]), FINITE, certain=True)
    y = g.new(x.type, x.shape[g.integer(0, x.rank) :], Domain(-1e38, 1e38, zero=False))
    if x.type in INTEGERS:
        g.add(name, x, y, spec=exact.on_integers(spec), **options)
    else:
        g.add(name, x, y, error=FUNCTION, **options)


@recipe("MAXIMUM MINIMUM", types=(*REAL, *SIGNED, "uint8"), domain=ORDERED)
@recipe("STABLEHLO_ADD STABLEHLO_MULTIPLY", types=(*REAL, *SIGNED), error=ROUNDED, broadcast=False)
@recipe(
    "STABLEHLO_MAXIMUM STABLEHLO_MINIMUM", types=(*REAL, *SIGNED), domain=ORDERED, broadcast=False
)
@recipe("LOGICAL_AND LOGICAL_OR", types=["bool"])
@recipe("BITWISE_XOR", types=INTEGERS[:-1])
@recipe("ATAN2", types=FLOATS, error=FUNCTION, broadcast=False)
@recipe("POW", types=REAL, error=FUNCTION)
@recipe("SQUARED_DIFFERENCE", types=(*REAL, "int32", "qint8"), error=FUNCTION)
@recipe("PRELU", types=(*REAL, *QUANTIZED_8), error=ROUNDED, domain=FINITE)
@recipe("ADD_N", types=(*REAL, "int32"), error=ROUNDED, broadcast=False)
def binary(g, name, types, domain=ANY, error=EXACT, broadcast=True):
    x = g.operand(types, domain)
    g.add(name, x, g.partner(x, domain, broadcast=broadcast), error=error, to=g.rescaled(x))


# LiteRT raises integers in float64, so that they saturate where all its other operators wrap.
@recipe("POW:integers", types=["int32"], most=70, spec=exact.on_integers(exact.power))
@recipe("RIGHT_SHIFT", types=INTEGERS[:-1], most=7)
def with_small_count(g, name, types, most, spec=None):
    x = g.operand(types)
    g.add(name, x, g.new(x.type, x.shape[g.integer(0, x.rank) :], Domain(1, most)), spec=spec)


@recipe("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
def comparison(g, name):
    x = g.operand((*REAL, *WIDE, *QUANTIZED_8))
    y = g.new(x.type, x.shape[g.integer(0, x.rank) :], quantization=x.quantization)
    g.add(name, x, y, to=BOOL)


@recipe("CAST")
def cast(g, name):
    """A float that is outside an integer type's range has no defined result."""
    types = (*FLOATS, *INTEGERS[:-1], "bool")
    target = g.pick(*types)
    if target in INTEGERS and g.flag():
        limits = np.iinfo(target)
        x = g.operand(FLOATS, Domain(limits.min, np.nextafter(float(limits.max), 0)))
    else:
        x = g.operand([t for t in types if t not in FLOATS or target not in INTEGERS])
    g.add(
        name,
        x,
        error=ROUNDED if target == "bfloat16" and x.type != "float32" else EXACT,
        to=[(target, None)],
        spec=lambda x: x.astype(dtype_of(target)).astype(computed_in(target)),
    )


@recipe("QUANTIZE")
def quantize(g, name):
    x, target = g.operand(("float32", *QUANTIZED), MODERATE), g.pick(*QUANTIZED)
    g.add(name, x, error=ROUNDED, to=[(target, g.quantization(target))])


@recipe("DEQUANTIZE")
def dequantize(g, name):
    g.add(name, g.operand(QUANTIZED), error=ROUNDED, to=[("float32", None)])


@recipe("SUM", types=(*REAL, *WIDE), domain=MODERATE, error=SUMMED)
# For an empty sum LiteRT stores 0, whatever the zero point.
@recipe("SUM:quantized", types=QUANTIZED, error=SUMMED, empty=False)
@recipe("MEAN", types=(*REAL, "int32", *QUANTIZED), domain=MODERATE, error=SUMMED, empty=False)
@recipe("REDUCE_PROD:integers", types=WIDE)
@recipe("REDUCE_PROD", types=REAL, domain=Domain(0.5, 2), error=SUMMED)
@recipe("REDUCE_MAX REDUCE_MIN", types=(*WIDE, *QUANTIZED))
@recipe("REDUCE_ALL REDUCE_ANY", types=["bool"])
def reduction(g, name, types, domain=ANY, error=EXACT, empty=True):
    x = g.operand(types, domain, (1, 4), empty=empty)
    to = g.like(x) if error is EXACT else g.rescaled(x)
    g.add(name, x, g.axes(x), error=error, to=to, table="Reducer", keepDims=g.flag())


@recipe("REDUCE_MAX:floats", pick=np.max, start=-np.inf)
@recipe("REDUCE_MIN:floats", pick=np.min, start=np.inf)
def float_extreme(g, name, pick, start):
    """LiteRT starts from the furthest finite number, where TensorFlow starts from infinity."""
    x = g.operand(REAL, ORDERED, (1, 4))
    axes, keep = g.axes(x), g.flag()
    spec = functools.partial(pick, axis=tuple(axes), keepdims=bool(keep), initial=start)
    g.add(name, x, axes, spec=spec, table="Reducer", keepDims=keep)


@recipe("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", error=EXACT)
@recipe("UNSORTED_SEGMENT_SUM", error=SUMMED)
def by_segment(g, name, error):
    x = g.operand(("float32", "int32"), MODERATE, (1, 3), empty=False)
    segments = g.given(g.rng.integers(-1, 3, x.shape[0]), "int32", "input")
    g.add(name, x, segments, 3, error=error)


@recipe("BUCKETIZE")
def bucketize(g, name):
    x = g.operand((*FLOATS, *WIDE), ORDERED)
    boundaries = [-1.5, 0.0, 0.1, 1.0, 2.0**24]
    g.add(name, x, to=[("int32", None)], table="Bucketize", boundaries=boundaries)


@recipe("ARG_MAX", table="ArgMax")
@recipe("ARG_MIN", table="ArgMin")
def position_of_extreme(g, name, table):
    x = g.operand((*REAL, "int32", "bool", *QUANTIZED_8), ORDERED, (1, 4), False, certain=True)
    type_name, code = g.pick(("int32", 2), ("int64", 4))
    g.add(name, x, g.axis(x), to=[(type_name, None)], table=table, outputType=code)


@recipe("CUMSUM")
def running_sum(g, name):
    x = g.operand((*REAL, *WIDE), MODERATE, (1, 4), empty=False)
    g.add(name, x, g.axis(x), error=SUMMED, table="Cumsum", exclusive=g.flag(), reverse=g.flag())


def weighted(g, x, shape, outputs):
    """Return weights and a bias for this input."""
    if not x.quantization:
        return [g.new(x.type, each, MODERATE, "constant") for each in (shape, [outputs])]
    kind, zero = ("quint8", 120) if x.type == "quint8" else ("qint8", 0)
    weights = g.new(kind, shape, role="constant", quantization=(0.004, zero))
    bias = g.rng.integers(-9000, 9000, outputs)
    code = x.quantization[0] * 0.004, 0
    return [weights, g.given(bias, "int64" if x.type == "qint16" else "int32", quantization=code)]


def scale_and_shift(g, x):
    """Follow a layer with the arithmetic that the passes fold into its weights."""
    for _ in range(0 if x.quantization else g.pick(0, 1, 2)):
        name = g.pick("MUL", "ADD", "SUB", "DIV")
        domain = POSITIVE if name == "DIV" else MODERATE
        by = g.new(x.type, g.pick(x.shape[-1:], []), domain, "constant")
        x = g.add(name, x, by, error=FUNCTION, table=name.title())


def image(g, types=(*REAL, *QUANTIZED)):
    return g.operand(types, MODERATE, (4, 4), empty=False)


def window(g, x):
    """Return a size of window that fits the image, and the options that place it."""
    size = [g.pick(*range(min(n, 3), 0, -1)) for n in x.shape[1:3]]
    return size, {"padding": g.pick(SAME, VALID), "strideH": g.pick(1, 2), "strideW": g.pick(1, 2)}


@recipe("FULLY_CONNECTED")
def fully_connected(g, name):
    x, width = g.operand((*REAL, *QUANTIZED), MODERATE, (1, 3), empty=False), g.length()
    options = {"table": "FullyConnected", "keepNumDims": g.flag(), **fused(g)}
    parameters = weighted(g, x, [width, x.shape[-1]], width)
    scale_and_shift(g, g.add(name, x, *parameters, error=SUMMED, to=g.rescaled(x), **options))


@recipe("BATCH_MATMUL")
def batch_matmul(g, name):
    x, flip = g.operand((*REAL, "qint8", "qint16"), MODERATE, (2, 4), empty=False), g.flag()
    shape = [*g.pick((), x.shape[:-2]), *[x.shape[-1], g.length()][:: -1 if flip else 1]]
    y = g.new(x.type, shape, MODERATE)
    g.add(name, x, y, error=SUMMED, to=g.rescaled(x), table="BatchMatMul", adjY=flip)


@recipe("CONV_2D DEPTHWISE_CONV_2D")
def convolution(g, name):
    x = image(g)
    if g.flag():
        x = g.add("PAD", x, [[0, 0], [1, 0], [1, 2], [0, 0]])
    (size, options), channels, count = window(g, x), x.shape[3], g.pick(2, 1, 3)
    if name == "CONV_2D":
        shape, options["table"] = [count, *size, channels], "Conv2D"
    else:
        options |= {"table": "DepthwiseConv2D", "depthMultiplier": count}
        shape = [1, *size, count := count * channels]
    parameters = weighted(g, x, shape, count)
    y = g.add(name, x, *parameters, error=SUMMED, to=g.rescaled(x), **options, **fused(g))
    scale_and_shift(g, y)


@recipe("TRANSPOSE_CONV")
def transposed_convolution(g, name):
    x, stride = image(g), g.pick(2, 1)
    weights, bias = weighted(g, x, [2, 3, 2, x.shape[3]], 2)
    shape = [x.shape[0], x.shape[1] * stride, x.shape[2] * stride, 2]
    options = {"table": "TransposeConv", "padding": SAME, "strideH": stride, "strideW": stride}
    g.add(name, shape, weights, x, bias, error=SUMMED, to=g.rescaled(x), **options)


@recipe("MAX_POOL_2D", error=EXACT)
@recipe("AVERAGE_POOL_2D")
@recipe("L2_POOL_2D", types=REAL)
def pool(g, name, types=(*REAL, *QUANTIZED), error=SUMMED):
    x = image(g, types)
    (height, width), options = window(g, x)
    options |= {"table": "Pool2D", "filterHeight": height, "filterWidth": width}
    g.add(name, x, error=error, **options, **fused(g))


@recipe("LOCAL_RESPONSE_NORMALIZATION")
def local_response(g, name):
    """LiteRT's reference kernel drops each window's last channel, and its other one cancels."""
    options = {"radius": g.pick(1, 2), "bias": 2.0, "alpha": 0.25, "beta": 0.75}

    def spec(x):
        channel = np.arange(x.shape[-1])
        is_near = abs(channel[:, None] - channel) <= options["radius"]
        return x / (2 + 0.25 * (x * x @ is_near)) ** 0.75

    x = image(g, REAL)
    g.add(name, x, error=SUMMED, spec=spec, table="LocalResponseNormalization", **options)


@recipe("RESIZE_BILINEAR", table="ResizeBilinear", error=SUMMED)
@recipe("RESIZE_NEAREST_NEIGHBOR", table="ResizeNearestNeighbor", error=EXACT)
def resize(g, name, table, error):
    """Blending doubles or quadruples a length, so that its weights are exact."""
    x = image(g)
    size = [g.length() if error is EXACT else n * g.pick(2, 1, 4) for n in x.shape[1:3]]
    g.add(name, x, size, error=error, table=table, halfPixelCenters=g.flag())
