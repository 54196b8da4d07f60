"""What a backend claims about layers: its rules, or else what it is found to accept."""

import enum
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

import nnplug_spec as spec
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.generation.builder import TrialBuilder, refusal
from nnplug.conformance.generation.recipes import RECIPES
from nnplug.conformance.generation.sampler import LayerSampler, constraints_of
from nnplug.conformance.generation.stand_ins import operators_in
from nnplug.plugins.version_gate import gate_for
from nnplug_spec import DataType, Layer, Node, OneOf, StandIn, Supports

_SIZES = ("kernel", "stride", "dilation", "padding", "groups", "multiplier")
_USUAL_TYPES = (DataType.FLOAT32, DataType.QASYMM_S8, DataType.QASYMM_U8)


class Claims:
    """The rules to test, by name."""

    def __init__(self, tested: BackendUnderTest) -> None:
        self.tested = tested
        backend = tested.backend
        self.sampled: list[Supports] = []
        """Rules inferred from the sample layers that a custom `ILayerSupport` accepted."""
        unknown = gate_for(backend.declaration.api_version).arrivals
        offered = [layer for layer in RECIPES if layer.__name__ not in unknown]
        if type(backend.layer_support) not in (spec.RuleSupport, Supports):
            stated = {rule.layer for rule in backend.rules}
            found = (self._sample(layer) for layer in offered if layer not in stated)
            self.sampled = [rule for rule in found if rule]
        self.rules: dict[str, Supports] = {}
        """Users' scripts hold these names, so they depend only on the order of declaration."""
        counts: Counter[str] = Counter()
        for rule in (rule for rule in (*backend.rules, *self.sampled) if rule.layer in offered):
            counts[kind := rule.layer.__name__] += 1
            self.rules[kind if counts[kind] == 1 else f"{kind} #{counts[kind]}"] = rule

    def name_for(self, node: Node) -> str | None:
        """The name of the rule that decides about a node: the first to accept it."""
        judge = self.tested.backend.judge
        for name, rule in self.rules.items():
            if isinstance(node.layer, rule.layer) and isinstance(judge(node, rule), spec.Accepted):
                return name
        return None

    def rejection(self, rule: Supports, node: Node) -> str | None:
        """Say why a node does not test this rule, or return None if it does."""
        backend = self.tested.backend
        if reason := refusal(backend.judge(node, rule)) or refusal(backend.judge(node)):
            return reason
        if self.rules.get(self.name_for(node) or "") is not rule:
            return "an earlier rule takes it"
        reference = self.tested.oracle.reference.backend
        return (reason := refusal(reference.judge(node))) and f"{reference.id} lacks it: {reason}"

    def why_unreachable(self, rule: Supports) -> str | None:
        """Say why no model can hold a layer of this rule, whatever its sizes and its predicate."""
        if rule.layer is StandIn:
            return None
        rng, members = random.Random(0), list(family_members(rule))
        sampler = LayerSampler(Supports(rule.layer, dtypes=DataType), rng)

        def exists(dtype: DataType, member: Mapping[str, object]) -> bool:
            builder = TrialBuilder(self.tested, rng)
            return bool(builder.add(sampler, lambda _: None, dtype=dtype, pinned=member))

        valid = [dtype for dtype in DataType if any(exists(dtype, each) for each in members)]
        if not valid or set(valid).intersection(rule.dtypes):
            return None
        alike = [d for d in valid if d.numpy in [dtype.numpy for dtype in rule.dtypes]]
        hint = f"Did you mean {OneOf(*alike)}?" if alike else f"It takes {OneOf(*valid)}."
        return f"no such {rule.layer.__name__} takes {OneOf(*rule.dtypes)}. {hint}"

    def _sample(self, layer: type[Layer]) -> Supports | None:
        is_spatial = issubclass(layer, spec.SpatialLayer)
        fields: dict[str, Any] = {"data_layout": spec.DataLayout} if is_spatial else {}
        rng, judge, accepted = random.Random(0), self.tested.backend.judge, []
        sampler = LayerSampler(Supports(layer, dtypes=DataType, **fields), rng)
        for dtype in DataType:
            builder, attempts = TrialBuilder(self.tested, rng), 80 if dtype in _USUAL_TYPES else 10
            if builder.add(sampler, lambda n: refusal(judge(n)), dtype=dtype, attempts=attempts):
                accepted.append(dtype)
        return Supports(layer, dtypes=accepted, **fields) if accepted else None


def edges(rule: Supports) -> Iterator[tuple[str, int]]:
    """Yield the lowest and highest whole number that the rule allows of each size in a layer."""
    sizes = _SIZES if issubclass(rule.layer, spec.SpatialLayer) else ("rank",)
    for name, constraint in constraints_of(rule).items():
        if name.partition("[")[0] not in sizes or name.startswith("padding["):
            continue
        numbers: list[Any] = list(constraint.values) if isinstance(constraint, OneOf) else []
        if isinstance(constraint, spec.Between):
            numbers = [constraint.low, constraint.high]
        whole = [int(n) for n in numbers if isinstance(n, int | float) and math.isfinite(n)]
        if len(numbers) > 1 and whole:
            yield from ((name, n) for n in dict.fromkeys((min(whole), max(whole))) if n > 0)


def family_members(rule: Supports) -> Iterator[Mapping[str, object]]:
    """Yield each value that the rule allows of the field that says which function a layer is."""
    if rule.layer is StandIn:
        yield from ({"name": name} for name in operators_in(rule))
        return
    for field in attrs.fields(rule.layer):
        if isinstance(field.type, enum.EnumType) and field.name != "data_layout":
            if field.name == "to":
                break
            constraint = rule.fields.get(field.name)
            members: list[enum.Enum] = list(field.type)
            yield from ({field.name: m} for m in members if not constraint or constraint.allows(m))
            return
    yield {}
