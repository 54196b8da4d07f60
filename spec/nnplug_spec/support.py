"""Which layers a backend takes, as data."""

import abc
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, get_origin

import attrs
import numpy as np
from attrs import field, frozen

from nnplug_spec.constraints import Between, Constraint, OneOf, PerAxis, as_constraint, show
from nnplug_spec.errors import DeclarationError, did_you_mean
from nnplug_spec.graph import Node
from nnplug_spec.layers import LAYER_TYPES
from nnplug_spec.layers.attention import CacheUpdate
from nnplug_spec.layers.base import Layer
from nnplug_spec.layers.elementwise import Dequantize
from nnplug_spec.layers.spatial import Pair, SpatialLayer
from nnplug_spec.tensors import DataLayout, DataType


@frozen(kw_only=True)
class Accepted:
    """A backend takes the layer. The fields say which handles its workload can use."""

    in_place: bool = False
    """The output of an elementwise layer may share its bytes with an input of the same shape.

    That of a `CacheUpdate` may share them with the cache.
    """

    strided: bool = False
    """Inputs and outputs may be views with gaps: the workload honours `handle.strides`."""


@frozen
class Declined:
    """A backend does not take the layer. It is falsy, and `Accepted` is truthy."""

    reason: str = field(converter=str)

    def __bool__(self) -> bool:
        return False


class ILayerSupport(abc.ABC):
    """Answers whether a backend takes a layer. Implement it only where rules cannot say it."""

    @abc.abstractmethod
    def is_layer_supported(self, node: Node) -> Accepted | Declined:
        """Accept or decline one node, given its tensors' shapes, types and constant values."""

    @property
    def rules(self) -> tuple["Supports", ...]:
        """The claims, for the support table and the conformance tests. By default, none."""
        return ()


@frozen(init=False, eq=False)
class Supports(ILayerSupport):
    """A rule: the backend takes this layer wherever all that the rule states holds.

    Args:
        layer: The layer's class.
        dtypes: The types of the layer's data input. By default `FLOAT32`, except
            that `Dequantize` takes every quantized type.
        rank: A constraint on the data input's rank.
        constant_inputs: The names of inputs that must be constants, such as `"weights"`.
        per_tensor: True to refuse tensors with a scale for each channel.
        symmetric_weights: True to refuse quantized weights whose zero point is not 0.
        equal_shapes: True to refuse elementwise inputs whose shapes differ.
        when: A predicate on the node, for all else. It returns True, False or a reason to refuse,
            or another rule's verdict.
        in_place: See `Accepted`.
        strided: See `Accepted`.
        **fields: Constraints on the descriptor's fields. `data_layout` is `NHWC` unless stated,
            and the host transposes to suit. Negative `axis` and `axes` count from the end. A tuple
            of constraints has one for each axis: `kernel=(Between(1, 8), [1, 3])`.
    """

    layer: type[Layer]
    dtypes: tuple[DataType, ...]
    rank: Constraint | None
    constant_inputs: tuple[str, ...]
    per_tensor: bool
    symmetric_weights: bool
    equal_shapes: bool
    when: Callable[[Node], bool | str | Accepted | Declined] | None
    accepted: Accepted
    fields: Mapping[str, Constraint]

    def __init__(
        self,
        layer: type[Layer],
        *,
        dtypes: Iterable[DataType] | DataType | None = None,
        rank: object = None,
        constant_inputs: Iterable[str] | str = (),
        per_tensor: bool = False,
        symmetric_weights: bool = False,
        equal_shapes: bool = False,
        when: Callable[[Node], bool | str | Accepted | Declined] | None = None,
        in_place: bool = False,
        strided: bool = False,
        **fields: object,
    ) -> None:
        if layer not in LAYER_TYPES:
            hint = did_you_mean(str(layer), [known.__name__ for known in LAYER_TYPES])
            raise DeclarationError(f"a rule takes a layer's class, not {layer!r}.{hint}")
        if dtypes is None:
            quantized = [dtype for dtype in DataType if dtype.is_quantized]
            dtypes = quantized if layer is Dequantize else DataType.FLOAT32
        if issubclass(layer, SpatialLayer):
            fields.setdefault("data_layout", DataLayout.NHWC)
        self.__attrs_init__(
            layer,
            _as_tuple(dtypes),
            None if rank is None else as_constraint(rank),
            _as_tuple(constant_inputs),
            per_tensor,
            symmetric_weights,
            equal_shapes,
            when,
            Accepted(in_place=in_place, strided=strided),
            {name: as_constraint(value) for name, value in fields.items()},
        )
        if problem := next(self._mistakes(), None):
            raise DeclarationError(f"the rule for {layer.__name__} {problem}")

    @property
    def rules(self) -> tuple["Supports", ...]:
        return (self,)

    def is_layer_supported(self, node: Node) -> Accepted | Declined:
        reason = next(self._refusals(node), None)
        return self.accepted if reason is None else Declined(reason)

    @property
    def conditions(self) -> tuple[str, ...]:
        """What the rule demands besides the layer and its types, as short phrases."""
        stated = {
            f"rank {self.rank}": self.rank is not None,
            f"constant {' and '.join(self.constant_inputs)}": bool(self.constant_inputs),
            "per-tensor scales": self.per_tensor,
            "symmetric weights": self.symmetric_weights,
            "no broadcasting": self.equal_shapes,
            f"when {self._predicate_name}": self.when is not None,
        }
        fields = [f"{name} {constraint}" for name, constraint in self.fields.items()]
        return (*fields, *(phrase for phrase, holds in stated.items() if holds))

    def __str__(self) -> str:
        types = "any type" if set(self.dtypes) == set(DataType) else str(OneOf(*self.dtypes))
        return f"{self.layer.__name__}({'; '.join([types, *self.conditions])})"

    @property
    def _predicate_name(self) -> str:
        name = getattr(self.when, "__name__", "")
        return name if name.isidentifier() else "a predicate"

    def _refusals(self, node: Node) -> Iterator[str]:
        layer = node.layer
        if not isinstance(layer, self.layer):
            yield f"it is not a {self.layer.__name__}"
        data = (node.inputs or node.outputs)[layer.data_input].info
        if data.dtype not in self.dtypes:
            yield f"input is {data.dtype.name}, not {OneOf(*self.dtypes)}"
        if self.rank is not None and not self.rank.allows(data.rank):
            yield f"input has rank {data.rank}, not {self.rank}"
        for name, constraint in self.fields.items():
            value = getattr(layer, name)
            if not any(map(constraint.allows, _spellings(name, value, data.rank))):
                yield f"{name} is {show(value)}, not {constraint}"
        for name, tensor in zip(layer.input_names or (), node.inputs, strict=False):
            if name in self.constant_inputs and not tensor.is_constant:
                yield f'the input "{name}" is not a constant'
            code = tensor.info.quantization
            if self.symmetric_weights and "weights" in name and code and any(code.zero_points):
                yield f"the {name} have a zero point other than 0"
        for tensor in node.inputs + node.outputs if self.per_tensor else ():
            if tensor.info.quantization and tensor.info.quantization.per_channel:
                yield "it has per-channel scales"
        if self.equal_shapes and len({tensor.shape for tensor in node.inputs}) > 1:
            yield f"it broadcasts {' with '.join(str(list(t.shape)) for t in node.inputs)}"
        if self.when is not None:
            answer: object = self.when(node)
            if isinstance(answer, Declined):
                yield answer.reason
            elif not isinstance(answer, bool | np.bool_ | str | Accepted):
                raise DeclarationError(f"when must give True, False or a reason, not {answer!r}")
            elif isinstance(answer, str) or not answer:
                yield answer or f"{self._predicate_name} does not hold"

    def _mistakes(self) -> Iterator[str]:
        layer = self.layer
        if not self.dtypes or not all(isinstance(dtype, DataType) for dtype in self.dtypes):
            yield f"needs members of DataType as dtypes, not {list(self.dtypes)}."
        if self.when is not None and not callable(self.when):
            yield f"needs a function as when, not {self.when!r}."
        in_place = self.accepted.in_place and layer is not CacheUpdate
        if not layer.elementwise and (in_place or self.equal_shapes):
            yield "sets in_place or equal_shapes, which are for elementwise layers."
        for name in self.constant_inputs:
            if name not in (names := layer.input_names or ()):
                hint = did_you_mean(name, names)
                yield f'names the input "{name}", which it does not have.{hint}'
        if self.rank is not None and (problem := _misfit(int, self.rank)):
            yield f"constrains the rank {problem}"
        if isinstance(domain := self.fields.get("domain"), OneOf) and "" in domain.values:
            yield 'names the domain "". ONNX\'s own is "ai.onnx" here.'
        known = attrs.fields_dict(layer)
        for name, constraint in self.fields.items():
            if name not in known:
                hint = did_you_mean(name, [*known, *_KEYWORDS])
                yield f'constrains "{name}", which {layer.__name__} does not have.{hint}'
            elif problem := _misfit(known[name].type, constraint):
                yield f'constrains "{name}" {problem}'


_KEYWORDS = [*attrs.fields_dict(Supports), *attrs.fields_dict(Accepted)]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(value) if is_many else (value,)


def _spellings(name: str, value: Any, rank: int) -> list[object]:
    """The ways in which a rule may have written a field's value."""
    if name == "axis":
        return [value, value - rank]
    if name == "axes":
        return [value, tuple(axis - rank for axis in value)]
    return [value]


def _misfit(kind: Any, constraint: Constraint) -> str | None:
    """Say why no value of a field of type `kind` could meet the constraint."""
    is_enum = isinstance(kind, enum.EnumType)
    if isinstance(constraint, Between):
        return (
            f"to {constraint}, which holds no value."
            if is_enum or (constraint.low > constraint.high)
            else None
        )
    if isinstance(constraint, PerAxis):
        if get_origin(kind) is not tuple or (kind == Pair and len(constraint.axes) != 2):
            return f"to {constraint}, which does not fit its axes."
        return None
    if not isinstance(constraint, OneOf):
        return None
    if not constraint.values:
        return "to no value at all."
    for value in constraint.values:
        if isinstance(value, Constraint) or isinstance(as_constraint(value), PerAxis):
            return "to a list that holds constraints. Write a rule for each."
        if is_enum and not isinstance(value, kind):
            members = [f"{kind.__name__}.{name}" for name in kind.__members__]
            hint = did_you_mean(f"{kind.__name__}.{value}", members)
            hint = " List several values in [square brackets]." if type(value) is tuple else hint
            return f"to {value!r}, which is no member of {kind.__name__}.{hint}"
        if kind in (int, float, bool) and not isinstance(value, int | float):
            return f"to {value!r}, which is not a number. List several values in [square brackets]."
        if kind == Pair and isinstance(value, tuple) and len(value) != 2:
            return f"to {value!r}, which is not a pair. List several values in [square brackets]."
        if not is_enum and isinstance(value, str) != (kind is str):
            return f"to {value!r}, which it can never be."
    return None


class RuleSupport(ILayerSupport):
    """Layer support from a list of rules. The first rule that accepts a layer decides."""

    def __init__(self, rules: Iterable[Supports]) -> None:
        self._rules = tuple(rules)
        self._by_layer: dict[type[Layer], list[Supports]] = {}
        for rule in self._rules:
            if not isinstance(rule, Supports):
                raise DeclarationError(f"layer_support holds {rule!r}, not a Supports rule.")
            self._by_layer.setdefault(rule.layer, []).append(rule)

    @property
    def rules(self) -> tuple[Supports, ...]:
        return self._rules

    def rule_for(self, node: Node) -> Supports | Declined:
        """Return the rule that takes the node, or why none does."""
        rules = self._by_layer.get(type(node.layer), [])
        if "name" in attrs.fields_dict(type(node.layer)):
            # Rules for other stand-in operators have nothing to say about this one.
            rules = [
                r for r in rules if "name" not in r.fields or r.fields["name"].allows(node.type)
            ]
        reasons = []
        for rule in rules:
            verdict = rule.is_layer_supported(node)
            if isinstance(verdict, Accepted):
                return rule
            reasons.append(verdict.reason)
        return Declined("; ".join(dict.fromkeys(reasons)) or f"no rule for {node.type}")

    def is_layer_supported(self, node: Node) -> Accepted | Declined:
        found = self.rule_for(node)
        return found if isinstance(found, Declined) else found.accepted
