"""How far one layer's result may lie from the reference's. `docs/checking.md` has the limits.

- Quantized results may be one step out, because LiteRT's own kernel sets differ by that. An `Lstm`
  feeds that step back, and gets two.
- A bias of 0.25 step allows for rounding twice, as gemmlowp does, but not for flooring, which gives
  0.5. It is measured separately for positive and negative results, or truncation would cancel out,
  and for results that round, need no rounding or saturate. Ties count only in `Quantize`, which
  defines them.
- float32's limit is about 170 roundings, enough for any order of adding. Those of float16 and
  bfloat16 are four units in the last place. float64's fails a detour through float32.
- A sum is measured against the magnitude of its terms, to allow for cancellation.
- The error that a layer inherits is measured by running CpuRef on inputs moved by their tolerance.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

import nnplug_spec as spec
from nnplug.graphs import work
from nnplug_spec import Array, BinaryOperation, DataType, Error, Layer, Node, Tensor, UnaryOperation

RELATIVE: Final[Mapping[DataType, float]] = {
    DataType.FLOAT64: 1e-11,
    DataType.FLOAT32: 2e-5,
    DataType.FLOAT16: 4e-3,
    DataType.BFLOAT16: 3e-2,
}
"""The error allowed in a float, as a share of the size of the numbers that made it."""

DISCONTINUOUS: Final = (
    UnaryOperation.FLOOR,
    UnaryOperation.CEIL,
    UnaryOperation.ROUND,
    UnaryOperation.SIGN,
    BinaryOperation.FLOOR_DIV,
    BinaryOperation.FLOOR_MOD,
)
"""Operations whose result can jump when an input moves by a rounding error."""

ILL_CONDITIONED: Final = (
    *DISCONTINUOUS,
    BinaryOperation.DIV,
    BinaryOperation.POWER,
    spec.ReduceOperation.PROD,
    UnaryOperation.COS,
    UnaryOperation.EXP,
    UnaryOperation.LOG,
    UnaryOperation.RSQRT,
    UnaryOperation.SIN,
    UnaryOperation.SQRT,
)
"""Operations that can turn a permitted error in their input into any error."""

MOVEMENTS: Final = (*work.MOVEMENTS, spec.Select, spec.CacheUpdate)

_SUMS: Final = (spec.WindowLayer, spec.FullyConnected, spec.BatchMatMul, spec.Reduce, spec.Resize)
_FUNCTION_FLOOR: Final = 0.05
"""A function's tail, such as a sigmoid's, has absolute accuracy only: 1e-6 in float32."""
_INPUT_SHARE: Final = 1 / 16
"""The part of the tolerance, some ten roundings, that a layer may magnify by its conditioning."""
_TILE: Final = 4
_SHORT_SUM: Final = 1000
_ERROR_PER_TERM: Final = 2e-8
"""A plain loop in float32 loses up to this much of a long sum for each term, where signs agree."""
_CELL_ERROR: Final = 2.0**-6
"""What one step of error in an LSTM's 8-bit hidden state can do to its cell state."""


def require_float_tolerance(value: float | None) -> None:
    """Refuse a tolerance that no result could meet, or that any would."""
    if value is not None and not 0 < value < 1:
        raise Error(f"the float tolerance is a relative error between 0 and 1, not {value}.")


def operation_of(layer: Layer) -> object:
    """The member of its family that a layer is, if it has an `operation`."""
    return getattr(layer, "operation", None)


def layer_tolerance(
    node: Node,
    output: Tensor,
    inputs: Sequence[Array],
    expected: Array,
    compute: Callable[[Sequence[Array]], Array],
    relative: Mapping[DataType, float],
) -> Array | float:
    """Return the error allowed in each element of an output, in the units it is stored in.

    `compute` gives this output for other inputs.
    """
    layer = node.layer
    moves = isinstance(layer, MOVEMENTS) and all(
        t.info.is_type_space_match(output.info) for t in node.inputs if t.dtype is output.dtype
    )
    if moves or isinstance(layer, spec.Cast):
        return 0.0
    if code := output.info.quantization:
        if not isinstance(layer, spec.Lstm):
            return 1.0
        return _CELL_ERROR / code.scale if output is node.outputs[2] else 2.0
    if not output.dtype.is_float:
        return 0.0
    size = np.abs(expected.astype(np.float64))
    rate, drift = relative[output.dtype], _drift(node)
    if isinstance(layer, _SUMS):
        terms = compute([np.asarray(np.abs(x)) for x in inputs]).astype(np.float64)
        terms = np.where(np.isfinite(terms), np.abs(terms), size)
        size = (_within_a_tile(layer, terms) + _mean(terms)) / 2
        size = size + _position_error(node, inputs[0]) / rate
    elif isinstance(layer, spec.LayerNormalization):
        x, scale, bias = (array.astype(np.float64) for array in inputs)
        # Taking the mean away loses the digits that the elements have in common.
        spread = np.sqrt(x.var(-1, keepdims=True) + layer.epsilon)
        share = max(_INPUT_SHARE, drift / (rate + drift))
        lost = np.abs(x).max(-1, keepdims=True, initial=0) / spread * share
        size = (size + np.abs(scale) + np.abs(bias)) * (1 + lost)
    elif isinstance(layer, spec.Softmax | spec.LogSoftmax):
        # An error in a score is a relative error in its probability.
        scores = getattr(layer, "beta", 1) * np.abs(inputs[0].astype(np.float64))
        lost = np.where(np.isfinite(scores), scores, 0) * _INPUT_SHARE
        is_log = isinstance(layer, spec.LogSoftmax)
        size = size + 1 + lost if is_log else size * (1 + np.minimum(lost, 50)) + _FUNCTION_FLOOR
    elif isinstance(layer, spec.Attention):
        query, key, value, *rest = inputs
        terms = compute([query, key, np.abs(value), *rest]).astype(np.float64)
        # Scores are kept in float32 at least, and an error in one is relative in its probability.
        lost = _largest_scores(layer, inputs) * _INPUT_SHARE
        lost = lost * min(relative[DataType.FLOAT32] / rate, 1)
        largest = np.abs(value[np.isfinite(value)].astype(np.float64)).max(initial=0)
        size = terms * (1 + lost) + _FUNCTION_FLOOR * largest
    elif isinstance(layer, spec.RotaryEmbedding):
        x, cos, sin = map(np.abs, inputs)
        halves = [x, cos, np.zeros_like(sin)], [x, np.zeros_like(cos), sin]
        size = np.add(*(np.abs(compute(half).astype(np.float64)) for half in halves))
    elif isinstance(layer, spec.BlockQuantizedLayer):
        # A kernel may sum the codes first, and take the zero points away afterwards.
        named = dict(zip(layer.input_names or (), inputs, strict=True))
        named |= {name: np.abs(x) for name, x in named.items() if name != "indices"}
        named["zero_points"] = -named["zero_points"]
        size = compute(list(named.values())).astype(np.float64)
    elif isinstance(layer, spec.Dequantize):
        # `code * scale - zero point * scale` rounds each product.
        scales, zero_points = node.inputs[0].require_quantization().broadcast(size.ndim)
        size = size + np.abs(scales * zero_points) * _INPUT_SHARE
    elif isinstance(layer, spec.Activation | spec.ElementwiseUnary):
        size = size + _FUNCTION_FLOOR
    elif operation_of(layer) is BinaryOperation.FLOOR_MOD:
        size = size + np.abs(inputs[0].astype(np.float64))
    elif not (layer.elementwise or isinstance(layer, spec.RmsNormalization)):
        size = size + max(1.0, _mean(size))
    is_narrow = output.dtype is DataType.FLOAT16
    smallest = np.finfo(np.float16 if is_narrow else np.float32).smallest_normal
    return np.asarray((rate + drift) * size + float(smallest))


def _within_a_tile(layer: Layer, terms: Array) -> Array:
    """Winograd's method computes a tile at once, so a pixel's error follows its largest."""
    if not isinstance(layer, spec.Convolution2d) or (layer.kernel, layer.stride) != (
        (3, 3),
        (1, 1),
    ):
        return terms
    for axis in layer.data_layout.split((0, 1, 2, 3))[1:3]:
        index, near = np.arange(terms.shape[axis]), range(1 - _TILE, _TILE)
        terms = functools.reduce(
            np.maximum, [terms.take(index + n, axis, mode="clip") for n in near]
        )
    return terms


def _position_error(node: Node, x: Array) -> float:
    """A bilinear Resize works out its positions in float32, and they grow with the image."""
    layer = node.layer
    if not isinstance(layer, spec.Resize) or layer.method is not spec.ResizeMethod.BILINEAR:
        return 0.0
    _, height, width, _ = layer.data_layout.split(x.shape)
    steepest = 2 * float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))
    return 0.0 if x.dtype == np.float64 else (height + width) * 2.0**-23 * steepest


def _largest_scores(layer: spec.Attention, inputs: Sequence[Array]) -> Array:
    """For each query, a bound on the terms of the scores that count in its softmax."""
    query, key, _, mask, length, start = (x.astype(np.float64) for x in inputs)
    keys = np.arange(key.shape[2])
    behind = start.reshape(-1, 1, 1, 1) + np.arange(query.shape[2])[:, None] - keys
    seen = (keys < length.reshape(-1, 1, 1, 1)) & ((behind >= 0) | (not layer.causal))
    seen &= behind < (layer.window or np.inf)
    key = np.repeat(np.abs(key), query.shape[1] // key.shape[1], axis=1)
    products = np.where(seen, np.abs(layer.scale * query) @ key.mT, 0)
    # A large finite mask costs digits only where it covers every key that the query sees.
    offset = np.where(seen, mask, -np.inf).max(-1, keepdims=True, initial=-np.inf)
    offset = np.where(np.isfinite(offset), np.abs(offset), 0)
    return np.asarray(products.max(-1, keepdims=True, initial=0) + offset + layer.softcap)


def _drift(node: Node) -> float:
    """The relative error that a long sum of like terms may gather, beyond the usual."""
    layer, x = node.layer, node.inputs[0].info if node.inputs else node.output.info
    if isinstance(layer, spec.Softmax | spec.LogSoftmax | spec.LayerNormalization):
        terms = x.shape[getattr(layer, "axis", -1)]
    elif isinstance(layer, spec.RmsNormalization | spec.Attention):
        terms = node.inputs[1].shape[-2 if isinstance(layer, spec.Attention) else -1]
    elif operation_of(layer) in (spec.ReduceOperation.SUM, spec.ReduceOperation.MEAN):
        terms = x.size // max(node.output.info.size, 1)
    elif getattr(layer, "algorithm", None) is spec.PoolingAlgorithm.AVERAGE:
        terms = math.prod(getattr(layer, "kernel", ()))
    else:
        return 0.0
    return 0.0 if x.dtype is DataType.FLOAT64 else max(terms - _SHORT_SUM, 0) * _ERROR_PER_TERM


def _mean(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else 0.0
