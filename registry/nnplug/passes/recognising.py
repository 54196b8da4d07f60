"""Passes that find the layers which exporters spell out in arithmetic.

A product is first flattened to a number and a list of factors, so that one pass covers every order
and bracketing in which exporters multiply. An inner tensor that something else reads keeps its
layers, since the runner drops only what is unread.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from attrs import evolve

from nnplug.graphs.symbols import is_symbolic
from nnplug.passes.editing import constant_like
from nnplug.passes.formula import ADD, DIV, MUL, SUB, Formula, as_number, with_number
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug.passes.tidying import clip_bounds
from nnplug_spec import (
    Activation,
    ActivationFunction,
    BinaryOperation,
    ElementwiseBinary,
    ElementwiseUnary,
    Layer,
    LayerNormalization,
    Node,
    Tensor,
    UnaryOperation,
)


def _gated(
    node: Node,
    sweep: Sweep,
    function: ActivationFunction,
    scale: Callable[[Formula, Tensor, Tensor], float | None],
) -> Replacement:
    """Recognise `x * gate * number`, where `scale` says which number suits the gate, if any."""
    if not node.output.dtype.is_float:
        return None
    formula = Formula(sweep, node.output.dtype)
    a, b = node.inputs
    if node.layer == MUL:
        start, terms = 1.0, [a, b]
    elif node.layer == DIV and (divisor := as_number(b)):
        start, terms = 1 / divisor, [a]
    else:
        return None
    # The input may itself be a product, so each factor on the way is tried as the place to stop.
    inner = [t for term in terms for t in formula.operands(term, MUL)]
    for x in dict.fromkeys([*terms, *inner, *formula.product(*terms)[1]]):
        number, factors = formula.product(*terms, leaf=x)
        if len(factors) == 2 and x in factors and x.info == node.output.info:
            wanted = scale(formula, x, factors[factors[0] is x])
            if wanted is not None and formula.near(start * number, wanted):
                return evolve(node, layer=Activation(function), inputs=[x])
    return None


def _one_plus(formula: Formula, gate: Tensor, layer: Layer) -> Iterator[Tensor]:
    """Yield `y` where the gate is `1 + layer(y)`."""
    for curve, number in formula.plus(gate):
        if number == 1:
            yield from formula.operands(curve, layer)


@rewrites(ElementwiseBinary)
def recognise_gelu(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""

    def scale(formula: Formula, x: Tensor, gate: Tensor) -> float | None:
        arguments = _one_plus(formula, gate, ElementwiseUnary(UnaryOperation.ERF))
        return 0.5 if any(formula.is_multiple(y, math.sqrt(0.5), x) for y in arguments) else None

    return _gated(node, sweep, ActivationFunction.GELU, scale)


@rewrites(ElementwiseBinary)
def recognise_gelu_tanh(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, or with `x` factored out."""

    def is_cubic(formula: Formula, x: Tensor, factors: list[Tensor]) -> bool:
        if len(factors) == 1:
            terms = formula.operands(factors[0], ADD)
            return x in terms and formula.is_multiple(terms[terms[0] is x], 0.044715, x, 3)
        if len(factors) != 2 or x not in factors:
            return False
        sums = formula.plus(factors[factors[0] is x])
        return any(one == 1 and formula.is_multiple(y, 0.044715, x, 2) for y, one in sums)

    def scale(formula: Formula, x: Tensor, gate: Tensor) -> float | None:
        for argument in _one_plus(formula, gate, Activation(ActivationFunction.TANH)):
            number, factors = formula.product(argument, leaf=x)
            if formula.near(number, math.sqrt(2 / math.pi)) and is_cubic(formula, x, factors):
                return 0.5
        return None

    return _gated(node, sweep, ActivationFunction.GELU_TANH, scale)


@rewrites(ElementwiseBinary)
def recognise_hard_swish(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """`x * clip(x + 3, 0, 6) / 6`, or `x` times the hard sigmoid that means the same."""

    def scale(formula: Formula, x: Tensor, gate: Tensor) -> float | None:
        for shifted in formula.operands(gate, Activation(ActivationFunction.CLIP, 0, 6)):
            return 1 / 6 if (x, 3) in formula.plus(shifted) else None
        match sweep.producer(gate, Activation):
            case source, Activation(ActivationFunction.HARD_SIGMOID, slope, 0.5):
                return 1 if source.inputs == (x,) and formula.near(slope, 1 / 6) else None
        return None

    return _gated(node, sweep, ActivationFunction.HARD_SWISH, scale)


@rewrites(ElementwiseBinary)
def recognise_clip(node: Node, layer: ElementwiseBinary, sweep: Sweep) -> Replacement:
    """A MAXIMUM and a MINIMUM with numbers, in either order. A lone MAXIMUM with 0 is a RELU."""
    if not node.output.dtype.is_float or (outer := _as_clip(node)) is None:
        return None
    x, low, high = outer
    if (source := sweep.sole_producer(x)) and (inner := _as_clip(source)):
        bounds = max(low, inner[1]), min(high, inner[2])
        if bounds[0] <= bounds[1]:
            return evolve(node, layer=_clip(*bounds), inputs=[inner[0]])
    if (low, high) == (0, np.inf):
        return evolve(node, layer=_clip(low, high), inputs=[x])
    return None


def _as_clip(node: Node) -> tuple[Tensor, float, float] | None:
    if isinstance(node.layer, Activation):
        bounds = clip_bounds(node.layer)
        return (node.inputs[0], *bounds) if bounds and bounds[0] <= bounds[1] else None
    for x, number in with_number(node.inputs):
        if x.info == node.output.info and not math.isnan(number):
            if node.layer == ElementwiseBinary(BinaryOperation.MAXIMUM):
                return x, number, np.inf
            if node.layer == ElementwiseBinary(BinaryOperation.MINIMUM):
                return x, -np.inf, number
    return None


def _clip(low: float, high: float) -> Activation:
    if (low, high) == (0, np.inf):
        return Activation(ActivationFunction.RELU)
    return Activation(ActivationFunction.CLIP, low, high)


@rewrites(ElementwiseBinary)
def recognise_layer_normalization(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """`(x - mean) / sqrt(variance + epsilon)`. A scale and bias that follow are absorbed later."""
    if not node.output.dtype.is_float or node.is_dynamic or layer not in (DIV, MUL):
        return None
    formula = Formula(sweep, node.output.dtype)
    root = ElementwiseUnary(UnaryOperation.SQRT if layer == DIV else UnaryOperation.RSQRT)
    for centred, spread in [node.inputs] if layer == DIV else [node.inputs, node.inputs[::-1]]:
        x = _before_centring(formula, centred)
        if x is None or x.info != node.output.info or is_symbolic(x.shape[-1:]):
            continue
        for padded in formula.operands(spread, root):
            for variance, epsilon in formula.plus(padded):
                if epsilon >= 0 and _is_variance(formula, variance, x):
                    scale = constant_like(x, np.ones(x.shape[-1]), f"{node.name}/scale")
                    bias = constant_like(x, np.zeros(x.shape[-1]), f"{node.name}/bias")
                    normalization = LayerNormalization(epsilon=epsilon)
                    return evolve(node, layer=normalization, inputs=(x, scale, bias))
    return None


def _before_centring(formula: Formula, tensor: Tensor) -> Tensor | None:
    """Return `x` where the tensor is `x - mean(x)`."""
    operands = formula.operands(tensor, SUB)
    return operands[0] if operands and formula.mean_of(operands[1]) is operands[0] else None


def _is_variance(formula: Formula, tensor: Tensor, x: Tensor) -> bool:
    if (squares := formula.mean_of(tensor)) is None:
        return False
    if pair := formula.operands(squares, ElementwiseBinary(BinaryOperation.SQUARED_DIFFERENCE)):
        return x in pair and formula.mean_of(pair[pair[0] is x]) is x
    number, factors = formula.product(squares)
    return number == 1 and [_before_centring(formula, factor) for factor in factors] == [x, x]


RECOGNISING = (
    recognise_gelu,
    recognise_gelu_tanh,
    recognise_hard_swish,
    recognise_clip,
    recognise_layer_normalization,
)
