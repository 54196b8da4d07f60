"""Recipes for ONNX's elementwise operators and reductions."""

import math
import operator

import numpy as np

from differential import exact
from differential.accuracy import EXACT, FORMULA, FUNCTION, ROUNDED, SUMMED, computed_in
from differential.onnx_graph import OnnxGraph, code_of, types_of
from differential.values import (
    ANY,
    FINITE,
    FLOATS,
    HALVES,
    INTEGERS,
    MODERATE,
    ORDERED,
    POSITIVE,
    SMALL,
    Domain,
    dtype_of,
)

recipe = OnnxGraph.recipes
NONZERO = Domain(zero=False)


@recipe("Abs Neg Floor Ceil Round Not BitwiseNot IsNaN Identity Dropout")
@recipe("Relu Sign", domain=ORDERED)
@recipe("Sqrt Reciprocal Exp Log Sinh Cosh Asin Acos Atan Asinh Acosh Atanh", error=FUNCTION)
@recipe("Sin Cos Tan", error=FORMULA, certain=True)
@recipe("Tanh Sigmoid Softplus", error=FORMULA)
@recipe("Softsign Mish", error=FORMULA, domain=FINITE)
def unary(g, name, error=EXACT, domain=ANY, certain=False):
    types = types_of(name) if error is EXACT else [t for t in types_of(name) if t in FLOATS]
    g.add(name, g.operand(types, domain, certain=certain), error=error)


@recipe("Elu Celu Selu HardSigmoid", error=FORMULA)
@recipe("LeakyRelu", error=ROUNDED)
@recipe("ThresholdedRelu", error=EXACT)
def with_alpha(g, name, error):
    g.add(name, g.operand(types_of(name), ORDERED), error=error, alpha=g.pick(0.25, 1.0, 2.5))


@recipe("Gelu:tanh")
def gelu(g, name):
    g.add(name, g.operand(("float32", *HALVES), FINITE), error=FORMULA, approximate="tanh")


# On float64, the peers compute these with float32's precision.
_IN_FLOAT64 = {
    "Erf": lambda x: np.vectorize(math.erf, [x.dtype])(x),
    "Gelu": lambda x: x / 2 * (1 + _IN_FLOAT64["Erf"](x / math.sqrt(2))),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Shrink": lambda x: np.where(abs(x) > 1.5, x - np.sign(x), 0),
}


@recipe("Erf")
@recipe("Gelu HardSwish", domain=FINITE)
@recipe("Shrink", domain=ORDERED, error=ROUNDED, bias=1.0, lambd=1.5)
def defined_in_float64(g, name, domain=ANY, error=FORMULA, **attributes):
    x = g.operand(FLOATS, domain)
    spec = _IN_FLOAT64[name] if x.type == "float64" else None
    g.add(name, x, error=error, spec=spec, **attributes)


@recipe("IsInf")
def is_inf(g, name):
    g.add(name, g.operand(FLOATS), detect_negative=g.flag(), detect_positive=g.flag())


@recipe("Add Sub Mul", error=ROUNDED)
@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor")
@recipe("Equal Less LessOrEqual Greater GreaterOrEqual")
def binary(g, name, error=EXACT):
    x = g.operand(types_of(name))
    g.add(name, *[x, g.partner(x)][:: g.pick(1, -1)], error=error)


@recipe("Max Min", domain=ORDERED)
@recipe("Sum Mean", domain=MODERATE, error=SUMMED)
def variadic(g, name, domain, error=EXACT):
    x = g.operand(types_of(name), domain)
    g.add(name, x, *(g.partner(x, domain) for _ in range(g.pick(1, 2, 0))), error=error)


@recipe("Div")
def divide(g, name):
    """ONNX leaves an integer over 0 undefined. ONNX Runtime traps on the least one over -1."""
    x = g.operand(types_of(name))
    if x.type in FLOATS:
        g.add(name, x, g.partner(x), error=FUNCTION)
    else:
        g.add(name, x, g.partner(x, NONZERO), spec=exact.on_integers(exact.quotient))


@recipe("Mod")
def modulo(g, name):
    """ONNX Runtime takes `fmod` of integers in float64, which cannot hold them all."""
    x = g.operand(types_of(name), certain=True)
    if x.type in FLOATS:
        g.add(name, x, g.new(x.type, x.shape), fmod=1)
    else:
        fmod = g.flag()
        spec = exact.on_integers(exact.remainder if fmod else operator.mod)
        g.add(name, x, g.new(x.type, x.shape, NONZERO), spec=spec, fmod=fmod)


@recipe("Pow")
def power(g, name):
    """ONNX Runtime raises integers in float64, and so takes any exponent past 2**53 to be even."""
    x = g.operand(types_of(name), certain=True)
    if x.type in INTEGERS:
        y = g.partner(x, Domain(0, 70), g.pick(x.type, *INTEGERS))
        g.add(name, x, y, spec=exact.on_integers(exact.power))
    else:
        y = g.new(g.pick(x.type, "int32", "int64", "float32"), x.shape[g.integer(0, x.rank) :])
        g.add(name, x, y, error=FUNCTION, spec=exact.whole_power if y.type == "int64" else None)


@recipe("BitShift")
def shift(g, name):
    x = g.operand(types_of(name))
    by = g.partner(x, Domain(0, 8 * dtype_of(x.type).itemsize - 1))
    g.add(name, x, by, direction=g.pick("LEFT", "RIGHT"))


@recipe("PRelu")
def prelu(g, name):
    x = g.operand(types_of(name), ORDERED)
    g.add(name, x, g.partner(x, FINITE), error=ROUNDED)


@recipe("Clip")
def clip(g, name):
    """ONNX's text has an absent bound clip infinity to a finite number. Its definition does not."""
    x = g.operand(types_of(name), FINITE)
    g.add(name, x, *(g.pick(g.new(x.type, [], ORDERED), None) for _ in range(2)))


@recipe("Where")
def where(g, name):
    x = g.operand(types_of(name, 1))
    g.add(name, g.partner(x, type_name="bool"), x, g.partner(x))


@recipe("Cast")
def cast(g, name):
    """A float that is outside an integer type's range has no defined result."""
    target = g.pick(*types_of(name))
    if target in INTEGERS and g.flag():
        limits = np.iinfo(target)
        x = g.operand(FLOATS, Domain(limits.min, np.nextafter(float(limits.max), 0)))
    else:
        x = g.operand([t for t in types_of(name) if t not in FLOATS or target not in INTEGERS])
    rounds_twice = target == "bfloat16" and x.type != "float32"
    g.add(
        name,
        x,
        error=ROUNDED if rounds_twice else EXACT,
        to=[(target, None)],
        spec=lambda x: x.astype(dtype_of(target)).astype(computed_in(target)),
        to_=code_of(target),
    )


@recipe("Cast:twice")
def cast_twice(g, name):
    cast(g, name)
    cast(g, name)


_ON_INTEGERS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, **where: np.sum(abs(x), **where),
    "ReduceSumSquare": lambda x, **where: np.sum(x * x, **where),
}


@recipe("ReduceSum ReduceL1 ReduceSumSquare ReduceL2", domain=MODERATE)
@recipe("ReduceMean", domain=MODERATE, empty=False)
@recipe("ReduceProd", domain=Domain(0.5, 2))
@recipe("ReduceLogSum", domain=POSITIVE, error=FORMULA)
@recipe("ReduceLogSumExp", domain=MODERATE, error=FORMULA)
def float_reduction(g, name, domain, error=SUMMED, empty=True):
    x = g.operand(FLOATS, domain, (1, 4), empty)
    g.add(name, x, g.axes(x), error=error, keepdims=g.flag())


@recipe(" ".join(f"{name}:integers" for name in _ON_INTEGERS))
def integer_reduction(g, name):
    """ONNX Runtime accumulates integers in float64."""
    x = g.operand([t for t in types_of(name) if t in INTEGERS], ranks=(1, 4))
    axes, keep = g.axes(x), g.flag()

    def spec(x):
        total = _ON_INTEGERS[name](x.astype(object), axis=tuple(axes), keepdims=bool(keep))
        return exact.wrapped(total, x.dtype)

    g.add(name, x, axes, spec=spec, keepdims=keep)


@recipe("ReduceMean:integers")
def integer_mean(g, name):
    """ONNX does not say what a sum that overflows does to the mean."""
    x = g.operand(("int32", "int64"), Domain(-1e6, 1e6), (1, 4), empty=False)
    g.add(name, x, g.axes(x), keepdims=g.flag())


@recipe("ReduceMax ReduceMin")
def extreme(g, name):
    x = g.operand(types_of(name), ORDERED, (1, 4))
    g.add(name, x, g.axes(x), keepdims=g.flag())


@recipe("ArgMax ArgMin")
def position_of_extreme(g, name):
    x = g.operand(types_of(name), ORDERED, (1, 4), empty=False, certain=True)
    g.add(name, x, axis=g.axis(x), keepdims=g.flag(), select_last_index=g.flag())


@recipe("Hardmax", domain=ORDERED, error=EXACT)
@recipe("Softmax LogSoftmax", domain=MODERATE, error=FORMULA)
def along_axis(g, name, domain, error):
    x = g.operand(FLOATS, domain, (1, 4), certain=error is EXACT)
    g.add(name, x, error=error, axis=g.axis(x))


@recipe("CumSum")
def running_sum(g, name):
    x = g.operand(types_of(name), MODERATE, (1, 4))
    g.add(name, x, g.axis(x), error=SUMMED, exclusive=g.flag(), reverse=g.flag())


@recipe("Max:clamp Min:clamp")
def clamp(g, name):
    x = g.operand(types_of(name), ORDERED)
    for each in (name, g.pick("Min", "Max")):
        x = g.add(each, x, g.new(x.type, [], ORDERED, "constant"))


@recipe("Erf:gelu")
def spelled_gelu(g, name):
    x = g.operand(FLOATS, SMALL)
    scaled = g.add("Div", x, g.given(2**0.5, x.type), error=FUNCTION)
    curve = g.add(name, scaled, error=FORMULA, spec=_IN_FLOAT64[name])
    gate = g.add("Add", curve, g.given(1, x.type), error=ROUNDED)
    g.add("Mul", g.add("Mul", x, gate, error=ROUNDED), g.given(0.5, x.type), error=ROUNDED)


@recipe("Sqrt:normalization")
def spelled_normalization(g, name):
    x = g.operand(FLOATS, MODERATE, (1, 4), empty=False)
    centred = g.add("Sub", x, g.add("ReduceMean", x, [-1], error=SUMMED), error=ROUNDED)
    squares = g.add("Pow", centred, g.given(2, x.type), error=FUNCTION)
    variance = g.add("ReduceMean", squares, [-1], error=SUMMED)
    padded = g.add("Add", variance, g.given(1e-3, x.type), error=ROUNDED)
    g.add("Div", centred, g.add(name, padded, error=FUNCTION), error=FUNCTION)
