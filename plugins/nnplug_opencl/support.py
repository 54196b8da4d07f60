"""The layers that the backend takes, and the chains of them that it runs as one kernel."""

from collections.abc import Collection
from typing import Any

from attrs import asdict, filters

import nnplug_spec as spec
from nnplug_spec import (
    Accepted,
    DataType,
    Declined,
    Fusion,
    Maybe,
    Node,
    OneOf,
    RuleSupport,
    Supports,
)

_QUANTIZED = tuple(dtype for dtype in DataType if dtype.is_quantized)
_REALS = (DataType.FLOAT32, *_QUANTIZED)
_NUMBERS = (*_REALS, *(dtype for dtype in DataType if dtype.is_integer))
_ALL = (*_NUMBERS, DataType.BOOLEAN)
_CASTABLE = (*_ALL, DataType.FLOAT16)

_MOST_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and launches are rounded up."""


def _elementwise(layer: type[spec.Layer], dtypes: tuple[DataType, ...], **fields: Any) -> Supports:
    return Supports(layer, dtypes=dtypes, in_place=True, strided=True, **fields)


_ACTIVATION = _elementwise(spec.Activation, _REALS)
_UNARY = _elementwise(spec.ElementwiseUnary, _ALL)
_BINARY = _elementwise(spec.ElementwiseBinary, _ALL)

_PRODUCTS = {
    "convolution": Supports(spec.Convolution2d, dtypes=_REALS),
    "depthwise": Supports(spec.DepthwiseConvolution2d, dtypes=_REALS),
    "transposed convolution": Supports(spec.TransposeConvolution2d, dtypes=_REALS),
    "fully connected": Supports(spec.FullyConnected, dtypes=_REALS),
    "matrix product": Supports(spec.BatchMatMul, dtypes=_NUMBERS),
    "block-quantized product": Supports(spec.BlockQuantizedFullyConnected),
}

_COPYING = (
    spec.BroadcastTo,
    spec.Concat,
    spec.Gather,
    spec.Pad,
    spec.Reshape,
    spec.Splitter,
    spec.StridedSlice,
    spec.Transpose,
)


class _Support(RuleSupport):
    def is_layer_supported(self, node: Node) -> Accepted | Declined:
        if any(tensor.info.size > _MOST_ELEMENTS for tensor in node.inputs + node.outputs):
            return Declined("a tensor has more elements than 32-bit indices reach")
        return super().is_layer_supported(node)


LAYER_SUPPORT = _Support(
    [
        *_PRODUCTS.values(),
        _ACTIVATION,
        _UNARY,
        _BINARY,
        _elementwise(spec.Comparison, _ALL),
        _elementwise(spec.Select, _ALL),
        _elementwise(spec.Cast, _CASTABLE, to=list(_CASTABLE)),
        _elementwise(spec.Quantize, _REALS),
        _elementwise(spec.Dequantize, _QUANTIZED, to=[DataType.FLOAT32]),
        *(Supports(layer, dtypes=_ALL, strided=True) for layer in _COPYING),
        Supports(spec.Pooling2d, dtypes=_REALS),
        Supports(spec.Resize, dtypes=_REALS),
        Supports(spec.Softmax, dtypes=_REALS),
        Supports(spec.LogSoftmax, dtypes=_REALS),
        Supports(spec.LayerNormalization),
        Supports(spec.RmsNormalization),
        Supports(spec.RotaryEmbedding, strided=True),
        Supports(spec.Attention, strided=True),
        Supports(spec.CacheUpdate, dtypes=_ALL, in_place=True),
        Supports(spec.BlockQuantizedGather),
        Supports(spec.Reduce, dtypes=_ALL),
        Supports(spec.ArgMinMax, dtypes=_ALL),
        Supports(spec.Lstm, dtypes=[DataType.FLOAT32, DataType.QASYMM_S8]),
    ]
)


_THEN_BINARY = Maybe(Supports(spec.ElementwiseBinary, dtypes=_REALS))
_THEN_ACTIVATION = Maybe(Supports(spec.Activation, dtypes=_REALS))
_EPILOGUE = _THEN_BINARY, _THEN_BINARY, _THEN_ACTIVATION, _THEN_BINARY

# No per-channel scales: inside a chain, nothing would look them up.
_ELEMENTWISE_RUN = (
    Maybe(Supports(spec.Dequantize, dtypes=_QUANTIZED, per_tensor=True, to=DataType.FLOAT32)),
    Maybe(Supports(spec.Cast, dtypes=_ALL, to=list(_ALL))),
    *map(Maybe, (_BINARY, _UNARY, _BINARY, _ACTIVATION) * 2),
    Maybe(Supports(spec.Select)),
    Maybe(Supports(spec.Quantize, dtypes=_REALS, per_tensor=True)),
)

FUSIONS = (
    *(Fusion(name, rule, *_EPILOGUE) for name, rule in _PRODUCTS.items()),
    Fusion("elementwise", *_ELEMENTWISE_RUN),
)


def _with_half(rule: Supports) -> Supports:
    """Allow float16 wherever the rule allows float32. A recurrence would compound its rounding."""

    def widen(dtypes: Collection[Any]) -> list[DataType]:
        allows = DataType.FLOAT32 in dtypes and rule.layer is not spec.Lstm
        return list(dict.fromkeys([*dtypes, *[DataType.FLOAT16] * allows]))

    stated = asdict(rule, recurse=False, filter=filters.exclude("accepted", "fields"))
    stated |= {**asdict(rule.accepted), **rule.fields, "dtypes": widen(rule.dtypes)}
    if isinstance(results := rule.fields.get("to"), OneOf):
        stated["to"] = widen(results.values)
    return Supports(**stated)


def _step_with_half(step: Supports | Maybe) -> Supports | Maybe:
    return Maybe(_with_half(step.rule)) if isinstance(step, Maybe) else _with_half(step)


# A CPU has no faster arithmetic for float16, so there the host widens it.
GPU_LAYER_SUPPORT = _Support(map(_with_half, LAYER_SUPPORT.rules))
GPU_FUSIONS = tuple(Fusion(old.name, *map(_step_with_half, old.steps)) for old in FUSIONS)
