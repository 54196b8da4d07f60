"""Operators that rescale a tensor by its statistics, or by stored ones."""

import math
from collections.abc import Iterable

from attrs import evolve

from nnplug.graphs import compositions
from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, translates
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import (
    DYNAMIC,
    ComparisonOperation,
    LayerNormalization,
    ReduceOperation,
    RmsNormalization,
    Tensor,
    UnaryOperation,
)


def _per_channel(op: Operator, parameter: Tensor, x: Tensor) -> Tensor:
    """Line a parameter up with the input's axes from the channels on."""
    return op.unsqueeze(op.cast(parameter, x.dtype), *range(parameter.info.rank, x.info.rank - 1))


def _moments(op: Operator, x: Tensor, axes: Iterable[int], keep: bool) -> tuple[Tensor, Tensor]:
    along = list(axes)
    mean = op.reduce(ReduceOperation.MEAN, x, along, keep_dims=True)
    deviation = op.sub(x, mean)
    variance = op.reduce(ReduceOperation.MEAN, op.mul(deviation, deviation), along, keep)
    return mean if keep else op.squeeze(mean, *along), variance


def _inverse_deviation(op: Operator, variance: Tensor) -> Tensor:
    return op.unary(UnaryOperation.RSQRT, op.add(variance, op["epsilon"]))


def standardize(
    op: Operator, x: Tensor, axis: int, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Give mean 0 and variance 1 over the axes from `axis` on, then scale and shift."""
    tail = x.shape[axis:]
    require(DYNAMIC not in tail, "it normalizes over a length that depends on data")
    size = math.prod(tail)
    parameters = [
        op.reshape(op.broadcast_to(given or op.constant(neutral, x.dtype), tail), [size])
        for given, neutral in ((scale, 1), (bias, 0))
    ]
    layer = LayerNormalization(epsilon=op["epsilon"])
    return op.reshape(op.emit(layer, op.reshape(x, (*x.shape[:axis], size)), *parameters), x.shape)


@translates("BatchNormalization")
def batch_normalization(op: Operator, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    scale, bias, mean, variance = (op.cast(parameter, x.dtype) for parameter in parameters)
    running = []
    if op.get("training_mode"):
        current = _moments(op, x, [0, *range(2, x.info.rank)], keep=False)
        for old, new in zip((mean, variance), current, strict=True):
            blend = op.add(op.mul(old, op["momentum"]), op.mul(new, 1 - op["momentum"]))
            running.append(op.cast(blend, parameters[2].dtype))
        mean, variance = current
    factor = op.mul(scale, _inverse_deviation(op, variance))
    offset = op.sub(bias, op.mul(mean, factor))
    y = op.add(op.mul(x, _per_channel(op, factor, x)), _per_channel(op, offset, x))
    return y, *running


@translates("InstanceNormalization")
def instance_normalization(op: Operator, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    y = op.mul(standardize(op, x, 2), _per_channel(op, scale, x))
    return op.add(y, _per_channel(op, bias, x))


@translates("GroupNormalization")
def group_normalization(op: Operator, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    (batch, channels, *rest), groups = x.shape, op["num_groups"]
    require(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    y = standardize(op, op.reshape(x, (batch, groups, channels // groups, *rest)), 2)
    # Opset 18 has a scale for each group, and later ones a scale for each channel.
    y = op.reshape(y, x.shape) if scale.shape == (channels,) else y
    y = op.add(op.mul(y, _per_channel(op, scale, y)), _per_channel(op, bias, y))
    return op.reshape(y, x.shape)


def root_mean_square(op: Operator, x: Tensor, axis: int, scale: Tensor) -> Tensor:
    """Give a mean square of 1 over the axes from `axis` on, then scale."""
    tail = x.shape[axis:]
    if DYNAMIC in tail or not op["epsilon"] >= 0:
        energy = op.reduce(ReduceOperation.MEAN, op.mul(x, x), range(axis, x.info.rank), True)
        return op.mul(op.cast(op.mul(x, _inverse_deviation(op, energy)), scale.dtype), scale)
    size, fits = math.prod(tail), scale.dtype is x.dtype and scale.info.rank <= len(tail)
    factors = op.reshape(op.broadcast_to(scale if fits else op.constant(1, x.dtype), tail), [size])
    rows = op.reshape(x, (*x.shape[:axis], size))
    y = op.reshape(op.emit(RmsNormalization(epsilon=op["epsilon"]), rows, factors), x.shape)
    return y if fits else op.mul(op.cast(y, scale.dtype), scale)


def _with_defaults(op: Operator) -> Operator:
    """ONNX Runtime's own forms of layer normalization have no schema to give them."""
    return evolve(op, attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1, **op.attributes})


@translates("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(op: Operator, x: Tensor, scale: Tensor) -> Tensor:
    op = _with_defaults(op)
    return root_mean_square(op, x, normalize_axis(op["axis"], x.info.rank), scale)


@translates("LayerNormalization")
def layer_normalization(
    op: Operator, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    op, rank = _with_defaults(op), x.info.rank
    axis = normalize_axis(op["axis"], rank)
    if all(given is None or given.info.rank <= rank - axis for given in (scale, bias)):
        y = standardize(op, x, axis, scale, bias)
    else:
        y = op.mul(standardize(op, x, axis), scale)
        y = op.add(y, bias) if bias else y
    if not op.wants(1) and not op.wants(2):
        return (y,)
    stashed = op.cast(x, data_type(op["stash_type"]))
    mean, variance = _moments(op, stashed, range(axis, rank), keep=True)
    return y, mean, _inverse_deviation(op, variance)


@translates("LpNormalization")
def lp_normalization(op: Operator, x: Tensor) -> Tensor:
    squared = op.choice("p", 2, 1) == 2
    terms = op.mul(x, x) if squared else op.unary(UnaryOperation.ABS, x)
    norm = op.reduce(ReduceOperation.SUM, terms, [op["axis"]], keep_dims=True)
    norm = op.unary(UnaryOperation.SQRT, norm) if squared else norm
    norm = op.select(op.compare(ComparisonOperation.EQUAL, norm, 0), 1, norm)
    return op.div(x, norm)


@translates("LRN")
def local_response_normalization(op: Operator, x: Tensor) -> Tensor:
    parameters = {name: op[name] for name in ("alpha", "beta", "bias")}
    return compositions.local_response_normalization(op, x, 1, op["size"], **parameters)


# ONNX's function body for this mixes in float32 constants, so it suits no other type.
@translates("MeanVarianceNormalization")
def mean_variance_normalization(op: Operator, x: Tensor) -> Tensor:
    mean, variance = _moments(op, x, op["axes"], keep=True)
    return op.div(
        op.sub(x, mean), op.add(op.unary(UnaryOperation.SQRT, variance), op.get("epsilon", 1e-9))
    )
