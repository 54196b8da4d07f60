"""The rule for float16 and bfloat16: a rewrite does not narrow what an operator computes inside.

An operator on narrow floats rounds once, at its result. When it is rewritten as several layers,
a value that one of them has rounded may be moved, picked or clamped by the others, because those
steps commute with rounding. It may not be computed with: that can overflow or cancel where the
operator would not. A rewrite that would do so is built in float32, or is not made.
"""

from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from attrs import define, field
from numpy.typing import ArrayLike

from nnplug_spec import (
    ActivationFunction,
    BinaryOperation,
    BroadcastTo,
    Cast,
    Concat,
    DataType,
    Gather,
    Layer,
    Pad,
    PoolingAlgorithm,
    ReduceOperation,
    Reshape,
    Select,
    Splitter,
    StandIn,
    StridedSlice,
    Tensor,
    Transpose,
    UnaryOperation,
)

NARROW_FLOATS: Final = (DataType.FLOAT16, DataType.BFLOAT16)

_MOVES: Final = (
    BroadcastTo,
    Concat,
    Gather,
    Pad,
    Reshape,
    Select,
    Splitter,
    StridedSlice,
    Transpose,
)
_MOVING_STAND_INS: Final = {"Expand", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"}
_EXACT_OPERATIONS: Final = {
    ActivationFunction.CLIP,
    ActivationFunction.RELU,
    BinaryOperation.MAXIMUM,
    BinaryOperation.MINIMUM,
    PoolingAlgorithm.MAX,
    ReduceOperation.MAX,
    ReduceOperation.MIN,
    UnaryOperation.ABS,
    UnaryOperation.NEG,
}


def holds_exactly(dtype: DataType, values: ArrayLike) -> bool:
    """Whether storing these numbers in a float type leaves them unchanged."""
    given = np.asarray(values)
    with np.errstate(all="ignore"):
        stored = given.astype(dtype.numpy).astype(np.float64)
    if given.dtype.kind in "iu":
        # Python compares an integer with a float exactly, where numpy rounds the integer first.
        return bool(stored.tolist() == given.tolist())
    return np.array_equal(stored, given.astype(np.float64), equal_nan=True)


def commutes_with_rounding(layer: Layer) -> bool:
    """Whether the layer gives the same result if its inputs are rounded as if its output is."""
    if isinstance(layer, StandIn):
        return layer.name in _MOVING_STAND_INS
    kinds = {getattr(layer, name, None) for name in ("operation", "function", "algorithm")}
    return isinstance(layer, _MOVES) or not kinds.isdisjoint(_EXACT_OPERATIONS)


@define
class RoundingTracker:
    """Follows the layers that replace one operator, to tell whether they break the rule."""

    rounded: set[Tensor] = field(factory=set)
    """The narrow tensors so far that may have lost digits."""
    narrows: bool = False

    def record(self, layer: Layer, inputs: Sequence[Tensor], outputs: Iterable[Tensor]) -> None:
        """Take note of the next layer."""
        reads_rounded = not self.rounded.isdisjoint(inputs)
        if commutes_with_rounding(layer):
            rounds = reads_rounded
        else:
            self.narrows |= reads_rounded
            rounds = not _is_exact_cast(layer, inputs)
        if rounds:
            self.rounded.update(tensor for tensor in outputs if tensor.dtype in NARROW_FLOATS)


def _is_exact_cast(layer: Layer, inputs: Sequence[Tensor]) -> bool:
    if not isinstance(layer, Cast) or layer.to not in NARROW_FLOATS:
        return False
    x = inputs[0]
    return x.dtype.numpy.itemsize == 1 if x.value is None else holds_exactly(layer.to, x.value)
