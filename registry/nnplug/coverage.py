"""How much of some models a backend takes, and which rule it would gain most from."""

import enum
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
from attrs import frozen

from nnplug.arithmetic import count_operations
from nnplug.backends import Backend
from nnplug.passes.layout import with_layout
from nnplug.plan import Plan
from nnplug.planning.blueprint import PlannedLayer
from nnplug.runtime import Runtime, registry_of
from nnplug_spec import Accepted, DataLayout, DataType, Error, ILayerSupport, Node, Supports

__all__ = ["Coverage", "Gap", "ModelCoverage", "measure"]

_LIMITED_FIELDS = ("kernel", "stride", "dilation", "groups", "multiplier")
"""What hardware commonly limits. A suggested rule asks for only the values that the models use."""
_MOST_VALUES = 4
_MOST_REASONS = 3


@frozen
class ModelCoverage:
    """The backend's part in one model. The host's own transposes and casts do not count."""

    name: str
    layers: int
    layers_taken: int
    operations: int
    operations_taken: int

    @property
    def layer_share(self) -> float:
        """From 0 to 1."""
        return self.layers_taken / max(self.layers, 1)

    @property
    def arithmetic_share(self) -> float:
        """From 0 to 1. In a model that only moves data, it is the share of layers."""
        return self.operations_taken / self.operations if self.operations else self.layer_share


@frozen(kw_only=True)
class Gap:
    """Layers of one kind that the backend does not take."""

    type: str
    rule: str | None
    """Python for a `Supports` that takes them. None where a rule is not what they lack."""
    reasons: tuple[str, ...]
    """The commonest reasons why the backend did not get them."""
    layers: int
    layer_share: float
    arithmetic_share: float
    """What taking them would add to the `Coverage`'s share."""


@frozen
class Coverage:
    """The result of `measure`. Shares are means over the models, so a large one cannot dominate."""

    backend: str
    models: tuple[ModelCoverage, ...]
    gaps: tuple[Gap, ...]
    """The most arithmetic first."""

    @property
    def layer_share(self) -> float:
        """From 0 to 1."""
        return sum(model.layer_share for model in self.models) / len(self.models)

    @property
    def arithmetic_share(self) -> float:
        """From 0 to 1."""
        return sum(model.arithmetic_share for model in self.models) / len(self.models)

    @property
    def best_rule(self) -> str | None:
        """The missing rule that would gain most."""
        return next((gap.rule for gap in self.gaps if gap.rule), None)

    def to_dict(self) -> dict[str, Any]:
        """The report as `nnplug coverage --json` gives it."""
        return {
            "backend": self.backend,
            **_shares(self),
            "best_rule": self.best_rule,
            "models": [attrs.asdict(model) | _shares(model) for model in self.models],
            "gaps": [attrs.asdict(gap) for gap in self.gaps],
        }


def measure(
    runtime: Runtime,
    backend_id: str,
    plans: Mapping[str, Plan],
    options: Mapping[str, object] | None = None,
) -> Coverage:
    """Report on plans, by model name, that were made with this backend first and these options."""
    if not plans:
        raise Error("coverage needs at least one model.")
    backend = registry_of(runtime).backend(registry_of(runtime).entry(backend_id), options)
    models = []
    missed: dict[tuple[bool, Hashable], list[tuple[PlannedLayer, ModelCoverage]]] = {}
    for name, plan in plans.items():
        layers = [layer for layer in plan.layers if not layer.is_conversion]
        taken = [layer for layer in layers if layer.backend == backend.id]
        model = ModelCoverage(name, len(layers), len(taken), _total(layers), _total(taken))
        models.append(model)
        for layer in layers:
            if layer.backend != backend.id:
                key = _lacks_rule(backend, layer.node), _kind(layer.node)
                missed.setdefault(key, []).append((layer, model))
    gaps = [_gap(backend.id, found, lacks, len(models)) for (lacks, _), found in missed.items()]
    gaps.sort(key=lambda gap: (-gap.arithmetic_share, -gap.layer_share))
    return Coverage(backend.id, tuple(models), tuple(gaps))


def _total(layers: Sequence[PlannedLayer]) -> int:
    return sum(count_operations(layer.node) for layer in layers)


def _shares(report: Coverage | ModelCoverage) -> dict[str, float]:
    return {"layer_share": report.layer_share, "arithmetic_share": report.arithmetic_share}


def _lacks_rule(backend: Backend, node: Node) -> bool:
    """False for a layer that was given back, pinned away, in an island, or of a dynamic shape."""
    rule = Supports(type(node.layer), dtypes=_dtype(node))
    forms = [with_layout(node, layout) for layout in DataLayout]

    def takes(support: ILayerSupport) -> bool:
        return any(isinstance(backend.judge(form, support), Accepted) for form in forms)

    return not takes(backend.layer_support) and takes(rule)


def _dtype(node: Node) -> DataType:
    return (node.inputs or node.outputs)[node.layer.data_input].dtype


def _kind(node: Node) -> tuple[tuple[str, object], ...]:
    """What layers must share for one kernel to serve them, as the arguments of a rule."""
    fields = attrs.asdict(node.layer, recurse=False)
    choices = {
        name: value
        for name, value in fields.items()
        if isinstance(value, enum.Enum | str) and name != "data_layout"
    }
    return ("layer", type(node.layer)), ("dtypes", _dtype(node)), *choices.items()


def _gap(
    backend_id: str,
    found: Sequence[tuple[PlannedLayer, ModelCoverage]],
    lacks_rule: bool,
    model_count: int,
) -> Gap:
    nodes = [layer.node for layer, _ in found]
    reasons = Counter(layer.declined.get(backend_id, "it was not asked") for layer, _ in found)
    arithmetic = sum(
        count_operations(layer.node) / model.operations if model.operations else 1 / model.layers
        for layer, model in found
    )
    return Gap(
        type=nodes[0].type,
        rule=_rule(nodes) if lacks_rule else None,
        reasons=tuple(reason for reason, _ in reasons.most_common(_MOST_REASONS)),
        layers=len(found),
        layer_share=sum(1 / model.layers for _, model in found) / model_count,
        arithmetic_share=arithmetic / model_count,
    )


def _rule(nodes: Sequence[Node]) -> str:
    """Spell a narrow rule that takes these layers, which are of one kind."""
    layer = nodes[0].layer
    arguments: dict[str, Any] = dict(_kind(nodes[0])[1:])
    if arguments["dtypes"] is DataType.FLOAT32:
        del arguments["dtypes"]
    for name in (name for name in _LIMITED_FIELDS if hasattr(layer, name)):
        values = sorted({getattr(node.layer, name) for node in nodes})
        if len(values) <= _MOST_VALUES:
            arguments[name] = values if len(values) > 1 else values[0]
    constants = [
        name
        for index, name in enumerate(layer.input_names or ())
        if name.endswith(("weights", "bias")) and all(n.inputs[index].is_constant for n in nodes)
    ]
    if constants:
        arguments["constant_inputs"] = constants
    spelt = [f"{name}={_source(value)}" for name, value in arguments.items()]
    return f"Supports({', '.join([type(layer).__name__, *spelt])})"


def _source(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return repr(value)
