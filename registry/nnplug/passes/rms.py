"""Passes that find RMS normalization where an exporter has spelled it out.

Converters drop the reduced axis and put it back at any later step, so reshapes are passed over.
"""

import numpy as np
from attrs import evolve

from nnplug.graphs.precision import NARROW_FLOATS, holds_exactly
from nnplug.graphs.symbols import is_symbolic
from nnplug.passes.editing import constant_like
from nnplug.passes.formula import DIV, MUL, POWER, Formula, as_number
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug_spec import (
    Cast,
    ElementwiseBinary,
    ElementwiseUnary,
    Layer,
    Node,
    Reduce,
    ReduceOperation,
    RmsNormalization,
    Tensor,
    UnaryOperation,
)


def _radicand(formula: Formula, x: Tensor, *, is_inverse: bool) -> Tensor | None:
    """Return `y` where `x` is `sqrt(y)`, or if it `is_inverse`, one over that."""
    x = formula.sweep.before_reshape(x)
    root = UnaryOperation.RSQRT if is_inverse else UnaryOperation.SQRT
    if operands := formula.operands(x, ElementwiseUnary(root)):
        return operands[0]
    if (operands := formula.operands(x, POWER)) and as_number(operands[1]) == 0.5 - is_inverse:
        return operands[0]
    if is_inverse and (operands := formula.operands(x, DIV)) and as_number(operands[0]) == 1:
        return _radicand(formula, operands[1], is_inverse=False)
    return None


def _is_mean_square(formula: Formula, mean: Tensor, x: Tensor) -> bool:
    sweep = formula.sweep
    factor, terms = formula.product(sweep.before_reshape(mean))
    found = sweep.producer(sweep.before_reshape(terms[0]), Reduce) if len(terms) == 1 else None
    if found is None or found[1].axes != (x.info.rank - 1,):
        return False
    (squares,) = found[0].inputs
    count = {ReduceOperation.MEAN: 1, ReduceOperation.SUM: x.shape[-1]}.get(found[1].operation, 0)
    is_mean = squares.info == x.info and formula.near(factor * count, 1)
    return is_mean and formula.is_multiple(squares, 1, x, 2)


@rewrites(ElementwiseBinary)
def recognise_rms_normalization(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """`x / sqrt(mean(x ** 2) + epsilon)`. A scale that follows is folded in later."""
    if layer not in (DIV, MUL) or not node.output.dtype.is_float or node.is_dynamic:
        return None
    if is_symbolic(node.output.shape[-1:]):  # Only the parts can mask that axis.
        return None
    formula = Formula(sweep, node.output.dtype)
    for x, spread in [node.inputs] if layer == DIV else [node.inputs, node.inputs[::-1]]:
        if x.info != node.output.info or spread.shape != (*x.shape[:-1], 1):
            continue
        if padded := _radicand(formula, spread, is_inverse=layer == MUL):
            for mean, epsilon in formula.plus(sweep.before_reshape(padded)):
                if epsilon >= 0 and _is_mean_square(formula, mean, x):
                    scale = constant_like(x, np.ones(x.shape[-1]), f"{node.name}/scale")
                    return evolve(node, layer=RmsNormalization(epsilon=epsilon), inputs=(x, scale))
    return None


def _sole_normalization(sweep: Sweep, x: Tensor) -> tuple[Node, Tensor, Tensor] | None:
    """Return the normalization that writes `x` for one reader, with its input and its scale."""
    node = sweep.sole_producer(x)
    if node is None or not isinstance(node.layer, RmsNormalization):
        return None
    return node, node.inputs[0], node.inputs[1]


@rewrites(Cast)
def narrow_rms_normalization(node: Node, layer: Cast, sweep: Sweep) -> Replacement:
    """Drop the casts to float32 and back, since the layer computes in float32 by itself."""
    found = _sole_normalization(sweep, node.inputs[0])
    if found is None or layer.to not in NARROW_FLOATS:
        return None
    source, wide, scale = found
    cast = sweep.producer(wide, Cast)
    if cast is None or (x := cast[0].inputs[0]).dtype is not layer.to or scale.value is None:
        return None
    if wide.dtype in NARROW_FLOATS or not holds_exactly(layer.to, scale.value):
        return None
    inputs = x, constant_like(x, scale.value, scale.name)
    return evolve(source, inputs=inputs, outputs=node.outputs)


@rewrites(ElementwiseBinary)
def fold_rms_scale(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
    """Make a factor for each channel the scale of a normalization that has none yet."""
    for result, factors in (node.inputs, node.inputs[::-1]) if layer == MUL else ():
        if (found := _sole_normalization(sweep, result)) and result.info == node.output.info:
            source, x, scale = found
            is_row = factors.shape[-1:] == scale.shape and factors.info.size == scale.info.size
            if is_row and scale.value is not None and (scale.value == 1).all():
                break
    else:
        return None
    whole = evolve(node, name=source.name, origin=source.origin)
    return sweep.compose(
        whole, lambda op: op.emit(source.layer, x, op.reshape(factors, scale.shape))
    )


RMS = (recognise_rms_normalization, narrow_rms_normalization, fold_rms_scale)
