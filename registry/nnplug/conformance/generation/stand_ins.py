"""Recipes for those ONNX operators behind a `StandIn` whose inputs are easy to make up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from nnplug.conformance.generation.sampler import LayerSampler, info_of
from nnplug.graphs.shapes import with_length
from nnplug.graphs.stand_ins import STANDARD, standard
from nnplug_spec import Array, DataType, OneOf, StandIn, Supports, TensorInfo
from nnplug_spec.layers.base import require

_WIDE_TYPES: Final = (DataType.FLOAT32, DataType.SIGNED32, DataType.SIGNED64)
_Parts: TypeAlias = tuple[dict[str, Any], Sequence[TensorInfo | Array], Sequence[TensorInfo]]
"""The attributes, the inputs (an array is a constant), and the outputs."""


def _function(sampler: LayerSampler) -> _Parts:
    require(sampler.dtype.is_float, "it takes floats")
    x = sampler.input()
    return {}, [x], [x]


def _cumulative_sum(sampler: LayerSampler) -> _Parts:
    require(sampler.dtype in _WIDE_TYPES, "it takes 32-bit and 64-bit numbers")
    x = sampler.input(least_rank=1)
    attributes = {name: sampler.vary(name, (0, 1)) for name in ("exclusive", "reverse")}
    return attributes, [x, np.array(sampler.axis(x.rank), np.int64)], [x]


def _top_k(sampler: LayerSampler) -> _Parts:
    require(sampler.dtype in _WIDE_TYPES, "it takes 32-bit and 64-bit numbers")
    x = sampler.input(least_rank=1)
    axis = sampler.axis(x.rank)
    k = sampler.rng.randint(1, x.shape[axis])
    values = x.with_shape(with_length(x.shape, axis, k))
    attributes = {"axis": axis, "largest": sampler.vary("largest", (1, 0))}
    indices = TensorInfo(values.shape, DataType.SIGNED64)
    return attributes, [x, np.array([k], np.int64)], [values, indices]


def _gather_elements(sampler: LayerSampler) -> _Parts:
    x = sampler.input(least_rank=1)
    axis = sampler.axis(x.rank)
    y = x.with_shape(with_length(x.shape, axis, sampler.length()))
    indices = [sampler.rng.randrange(-x.shape[axis], x.shape[axis]) for _ in range(y.size)]
    return {"axis": axis}, [x, np.array(indices, np.int64).reshape(y.shape)], [y]


def _gather_nd(sampler: LayerSampler) -> _Parts:
    x = sampler.input(least_rank=1)
    depth, count = sampler.rng.randint(1, x.rank), sampler.length()
    indices = [[sampler.rng.randrange(-n, n) for n in x.shape[:depth]] for _ in range(count)]
    return {}, [x, np.array(indices, np.int64)], [x.with_shape((count, *x.shape[depth:]))]


_OPERATORS: Final[Mapping[str, Callable[[LayerSampler], _Parts]]] = {
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"), _function),
    "CumSum": _cumulative_sum,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "TopK": _top_k,
}


def operators_in(rule: Supports) -> list[str]:
    """The names that the rule allows, and that there is a recipe for."""
    domain, name = rule.fields.get("domain"), rule.fields.get("name")
    if domain is not None and not domain.allows(STANDARD):
        return []
    return [known for known in _OPERATORS if name is None or name.allows(known)]


def operators_beyond(rule: Supports) -> str | None:
    """Say which of the rule's operators there is no recipe for."""
    name = rule.fields.get("name")
    if not isinstance(name, OneOf):
        return f"operators other than {', '.join(operators_in(rule)) or 'ONNX ones'}"
    return ", ".join(str(n) for n in name.values if n not in operators_in(rule)) or None


def draw_stand_in(sampler: LayerSampler) -> tuple[StandIn, Sequence[TensorInfo | Array]]:
    """Draw one of the operators that the rule allows."""
    require(not sampler.dtype.is_quantized, "ONNX has no quantized types")
    name = sampler.field("name", operators_in(sampler.rule))
    require(name in _OPERATORS, "there is no recipe")
    attributes, inputs, outputs = _OPERATORS[name](sampler)
    return standard(name, list(map(info_of, inputs)), outputs, attributes), inputs
