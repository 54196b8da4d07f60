"""How much of some models a backend takes, and which rule it would gain most from."""

import enum
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
from attrs import frozen

from nnplug.graphs.work import count_operations
from nnplug.network import Network
from nnplug.output.documents import document
from nnplug.passes.layout import with_layout
from nnplug.plan import Plan
from nnplug.plan.blueprint import PlannedLayer
from nnplug.plugins.backend import Backend
from nnplug_spec import Accepted, DataLayout, DataType, Error, ILayerSupport, Node, Supports

__all__ = ["CoverageReport", "Gap", "ModelCoverage", "measure"]

_LIMITED_FIELDS = ("kernel", "stride", "dilation", "groups", "multiplier")
"""What hardware commonly limits. A suggested rule asks for only the values that the models use."""
_MOST_VALUES = 4
_MOST_REASONS = 3


@frozen(kw_only=True)
class ModelCoverage:
    """The backend's part in one model. The host's own transposes and casts do not count."""

    name: str
    """Its key in the mapping that `measure` was given."""
    layers: int
    """How many it has, after simplification."""
    layers_taken: int
    operations: int
    """Multiply-accumulates, or for other layers elements."""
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
    """The commonest reasons why the backend did not get them, for people."""
    layers: int
    """How many there are, in all the models."""
    layer_share: float
    arithmetic_share: float
    """What taking them would add to the report's share."""


@frozen(kw_only=True)
class CoverageReport:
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
        return document(
            self,
            **_shares(self),
            best_rule=self.best_rule,
            models=[document(model, **_shares(model)) for model in self.models],
            gaps=list(map(document, self.gaps)),
        )


def measure(backend: str, networks: Mapping[str, Network]) -> CoverageReport:
    """Report on what a backend takes of some networks. Nothing is run.

    Args:
        backend: Its id.
        networks: By a name for the report. Load each with that backend first, and with `lazy` to
            spare the compiling. Each is counted by its `plan`.
    """
    if not isinstance(networks, Mapping) or not networks:
        raise Error("coverage needs at least one network, by name: {NAME: network}.")
    return measure_plans(
        {name: (_backend_of(net, backend, name), net.plan) for name, net in networks.items()}
    )


def measure_plans(plans: Mapping[str, tuple[Backend, Plan]]) -> CoverageReport:
    """Report on plans by name, each with the backend as it was opened for that plan."""
    models = []
    missed: dict[tuple[bool, Hashable], list[tuple[PlannedLayer, ModelCoverage]]] = {}
    for name, (backend, plan) in plans.items():
        layers = [layer for layer in plan.layers if not layer.is_conversion]
        taken = [layer for layer in layers if layer.backend == backend.id]
        model = ModelCoverage(
            name=name,
            layers=len(layers),
            layers_taken=len(taken),
            operations=_total(layers),
            operations_taken=_total(taken),
        )
        models.append(model)
        for layer in layers:
            if layer.backend != backend.id:
                key = _lacks_rule(backend, layer.node), _kind(layer.node)
                missed.setdefault(key, []).append((layer, model))
    gaps = [_gap(backend.id, found, lacks, len(models)) for (lacks, _), found in missed.items()]
    gaps.sort(key=lambda gap: (-gap.arithmetic_share, -gap.layer_share))
    return CoverageReport(backend=backend.id, models=tuple(models), gaps=tuple(gaps))


def _backend_of(network: Network, backend_id: str, name: str) -> Backend:
    for backend in network._loaded.settings.backends:
        if backend.id.lower() == backend_id.lower():
            return backend
    raise Error(f'"{name}" was not loaded with {backend_id}, or {backend_id} is unavailable.')


def _total(layers: Sequence[PlannedLayer]) -> int:
    return sum(count_operations(layer.node) for layer in layers)


def _shares(report: CoverageReport | ModelCoverage) -> dict[str, float]:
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
    """Write a narrow rule that takes these layers, which are of one kind."""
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
