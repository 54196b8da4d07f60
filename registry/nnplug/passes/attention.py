"""Passes that find attention where an exporter has spelled it out.

The search starts at the product with the values, and walks back through the softmax to the product
of queries and keys. It follows only tensors that nothing else reads, since the layer does not give
them. Later passes take in what surrounds the new layer.
"""

import math
from typing import Final, Self

import numpy as np
from attrs import evolve, frozen

from nnplug.graphs.attention import as_mask, is_finite, no_mask
from nnplug.graphs.composer import Composer
from nnplug.passes.formula import Formula, as_number
from nnplug.passes.rewriting import Replacement, Sweep, rewrites
from nnplug_spec import (
    Activation,
    ActivationFunction,
    Attention,
    BatchMatMul,
    BinaryOperation,
    BroadcastTo,
    Cast,
    Comparison,
    ComparisonOperation,
    DataType,
    ElementwiseBinary,
    Layer,
    Node,
    ReduceOperation,
    Reshape,
    Select,
    Shape,
    Softmax,
    Tensor,
    TensorInfo,
)

_MOST_STEPS: Final = 12
_DROWNS_ANY_SCORE: Final = -1e30
"""A score added to this is rounded away, so adding it is the same as selecting it."""


@frozen
class _Masking:
    """One change to scores of the shape `shape`: `factor * tensor` is added to them.

    If the tensor is a condition, they become `factor` wherever it differs from `keeps`.
    """

    shape: Shape
    tensor: Tensor
    factor: float
    keeps: bool = True

    def applied(self, op: Composer, tensor: Tensor, mask: Tensor | None, dtype: DataType) -> Tensor:
        """Return the additive mask after this change, given its tensor with four axes."""
        if tensor.dtype.is_float:
            term = tensor if self.factor == 1 else op.mul(tensor, self.factor)
            return term if mask is None else op.add(mask, term)
        with np.errstate(over="ignore"):
            choices = mask or op.constant(0, dtype), op.constant(self.factor, dtype)
        return op.select(tensor, *(choices if self.keeps else choices[::-1]))


@frozen
class _Scores:
    """All that is done to the product of queries and keys."""

    product: Node
    forms: tuple[TensorInfo, ...]
    """Each shape and type that the scores have on their way."""
    scale: float = 1.0
    softcap: float = 0.0
    maskings: tuple[_Masking, ...] = ()

    def times(self, factor: float) -> Self:
        """Return these scores multiplied by a positive number."""
        maskings = tuple(evolve(each, factor=each.factor * factor) for each in self.maskings)
        scale, softcap = self.scale * factor, self.softcap * factor
        return evolve(self, scale=scale, softcap=softcap, maskings=maskings)

    def masked(self, masking: _Masking) -> Self:
        """Return these scores after one more change."""
        return evolve(self, maskings=(*self.maskings, masking))


def _is_view(node: Node) -> bool:
    """Whether the layer keeps each matrix, and changes only their grouping or their float type."""
    if isinstance(node.layer, Cast):
        return node.inputs[0].dtype.is_float
    return isinstance(node.layer, Reshape) and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _scores(sweep: Sweep, tensor: Tensor, steps: int = _MOST_STEPS) -> _Scores | None:
    node = sweep.sole_producer(tensor)
    if node is None or not steps or node.is_dynamic:
        return None

    def before(source: Tensor) -> _Scores | None:
        return _scores(sweep, source, steps - 1) if source.info == tensor.info else None

    if isinstance(node.layer, BatchMatMul):
        return _Scores(node, (tensor.info,))
    if _is_view(node):
        found = _scores(sweep, node.inputs[0], steps - 1)
        return found and evolve(found, forms=(*found.forms, tensor.info))
    if scaled := Formula(sweep, tensor.dtype).scaling(tensor):
        found = before(scaled[0])
        return found and found.times(scaled[1])
    if node.layer == Activation(ActivationFunction.TANH) and (found := before(node.inputs[0])):
        return None if found.softcap or found.maskings else evolve(found, softcap=1.0)
    if node.layer == ElementwiseBinary(BinaryOperation.ADD):
        for source, mask in (node.inputs, node.inputs[::-1]):
            if found := before(source):
                return found.masked(_Masking(tensor.shape, mask, 1.0))
    if isinstance(node.layer, Select):
        condition, a, b = node.inputs
        for source, fill, keeps in ((a, as_number(b), True), (b, as_number(a), False)):
            if fill is not None and fill <= _DROWNS_ANY_SCORE and (found := before(source)):
                return found.masked(_Masking(tensor.shape, condition, fill, keeps))
    return None


def _shares(sweep: Sweep, tensor: Tensor) -> tuple[_Scores, bool] | None:
    """Read a softmax of scores, and say whether the NaN of a row with no key becomes 0."""
    forms, is_guarded = [tensor.info], False
    node = sweep.sole_producer(tensor)
    while node and len(forms) < _MOST_STEPS:
        if isinstance(node.layer, Softmax) and node.layer.axis == node.output.info.rank - 1:
            if (found := _scores(sweep, node.inputs[0])) is None:
                return None
            return evolve(found.times(node.layer.beta), forms=(*found.forms, *forms)), is_guarded
        if _is_view(node):
            source = node.inputs[0]
            node = sweep.sole_producer(source)
        elif _is_nan_guard(sweep, node):
            source, is_guarded = node.inputs[2], True
            node = sweep.sole_producer(source, reads=3)
        else:
            return None
        forms.append(source.info)
    return None


def _is_nan_guard(sweep: Sweep, node: Node) -> bool:
    """Whether the node is `0 if x != x else x`."""
    if not isinstance(node.layer, Select):
        return False
    condition, fill, x = node.inputs
    test = sweep.sole_producer(condition)
    is_nan = test and (test.layer, test.inputs) == (
        Comparison(ComparisonOperation.NOT_EQUAL),
        (x, x),
    )
    return bool(is_nan) and as_number(fill) == 0


def _regrouped(op: Composer, x: Tensor, scores: Shape, heads: Shape) -> Tensor | None:
    """Give `x`, which broadcasts to `scores`, the two leading axes that broadcast to `heads`."""
    if scores[:-2] == heads:
        return as_mask(op, x)
    shape = (1,) * (len(scores) - x.info.rank) + x.shape
    if shape[:-2] == scores[:-2]:
        return op.reshape(x, (*heads, *shape[-2:]))
    return op.reshape(x, (1, 1, *shape[-2:])) if set(shape[:-2]) <= {1} else None


def _keys(op: Composer, sweep: Sweep, transposed: Tensor) -> tuple[Tensor, float]:
    """Return the keys as rows, and the number that they were multiplied by."""
    x, factor = Formula(sweep, transposed.dtype).scaling(transposed) or (transposed, 1.0)
    # PyTorch merges the leading axes, transposes, and parts them again.
    if (found := sweep.producer(x, Reshape)) and _is_view(found[0]):
        x = found[0].inputs[0]
    rows = op.move_axis(x, -1, -2)
    return op.reshape(rows, (*transposed.shape[:-2], *rows.shape[-2:])), factor


def _mask(op: Composer, scores: _Scores, heads: Shape, dtype: DataType) -> Tensor | None:
    mask = None
    for masking in scores.maskings:
        tensor = _regrouped(op, masking.tensor, masking.shape, heads)
        if tensor is None or tensor.dtype not in (dtype, DataType.BOOLEAN):
            return None
        mask = masking.applied(op, tensor, mask, dtype)
    return mask or no_mask(op, dtype)


@rewrites(BatchMatMul)
def recognise_attention(node: Node, _: Layer, sweep: Sweep) -> Replacement:
    """`softmax(scale * query @ key.T + mask) @ value`, with any capping and masking of scores."""
    shares, values = node.inputs
    dtype = values.dtype
    if not dtype.is_float or node.is_dynamic or (found := _shares(sweep, shares)) is None:
        return None
    scores, is_guarded = found
    queries, transposed = scores.product.inputs
    shapes = [form.shape for form in scores.forms]
    # A cast to a narrower type than the layer's would round, which the layer does not.
    rounds = not all(np.can_cast(dtype.numpy, form.dtype.numpy) for form in scores.forms)
    if rounds or queries.dtype is not dtype or node.output.shape[:-1] != shares.shape[:-1]:
        return None
    heads = next((s[:2] for s in shapes if len(s) == 4), (math.prod(shapes[0][:-2]), 1))
    is_always_finite = all(
        math.isfinite(each.factor) and is_finite(each.tensor, sweep.writer)
        for each in scores.maskings
    )

    def build(op: Composer) -> Tensor | None:
        keys, factor = _keys(op, sweep, transposed)
        query, key = (_regrouped(op, x, shapes[0], heads) for x in (queries, keys))
        value = _regrouped(op, values, shares.shape, heads)
        mask = _mask(op, scores, heads, dtype)
        if not (query and key and value and mask and math.isfinite(scores.scale * factor)):
            return None
        if (query.shape[:2], key.shape[0], key.shape[:2]) != (heads, heads[0], value.shape[:2]):
            return None
        if not is_guarded and not is_always_finite:
            # Here a query with no key gives NaN, and not the layer's zeros: 0 * -inf is NaN.
            best = op.reduce(ReduceOperation.MAX, mask, [3], keep_dims=True)
            mask = op.add(mask, op.mul(best, 0))
        layer = Attention(scale=scores.scale * factor, softcap=scores.softcap)
        length, start = op.lengths([key.shape[2]]), op.lengths([0])
        return op.reshape(op.emit(layer, query, key, value, mask, length, start), node.output.shape)

    return sweep.compose(node, build)


@rewrites(Attention)
def fold_attention_scales(node: Node, layer: Attention, sweep: Sweep) -> Replacement:
    """Take in a number that the queries or the keys are multiplied by."""
    for index, tensor in enumerate(node.inputs[:2]):
        scaled = Formula(sweep, tensor.dtype).scaling(tensor)
        if scaled and math.isfinite(scale := layer.scale * scaled[1]):
            inputs = (*node.inputs[:index], scaled[0], *node.inputs[index + 1 :])
            return evolve(node, layer=evolve(layer, scale=scale), inputs=inputs)
    return None


def _before_repeating(sweep: Sweep, x: Tensor) -> tuple[Tensor, int] | None:
    """Return the tensor of which `x` has each head several times in a row, and how many."""
    if (found := sweep.producer(sweep.before_reshape(x), BroadcastTo)) is None:
        return None
    (source,), shape = found[0].inputs, found[1].shape
    lengths = (1,) * (len(shape) - source.info.rank) + source.shape
    axes = [axis for axis, length in enumerate(lengths) if length != shape[axis]]
    if len(axes) != 1 or math.prod(shape[axes[0] + 1 :]) != math.prod(x.shape[2:]):
        return None
    copies = shape[axes[0]]
    return (source, copies) if copies and x.shape[1] % copies == 0 else None


@rewrites(Attention)
def share_repeated_heads(node: Node, layer: Attention, sweep: Sweep) -> Replacement:
    """Read the keys and values from before they are copied for each head of their group."""
    query, key, value, *rest = node.inputs
    keys, values = _before_repeating(sweep, key), _before_repeating(sweep, value)
    if not keys or not values or keys[1] != values[1]:
        return None
    groups = key.shape[0], key.shape[1] // keys[1]

    def build(op: Composer) -> Tensor:
        pairs = (keys[0], key), (values[0], value)
        shared = (op.reshape(source, (*groups, *x.shape[2:])) for source, x in pairs)
        return op.emit(layer, query, *shared, *rest)

    return sweep.compose(node, build)


ATTENTION = (recognise_attention, fold_attention_scales, share_repeated_heads)
