"""A plan as `nnplug explain --json` gives it."""

import math
from typing import Any

from nnplug.output.documents import tensor_document
from nnplug.plan.arenas import Budget, MemoryPlan
from nnplug.plan.blueprint import Blueprint, Edge, PlannedLayer
from nnplug.plan.routes import End
from nnplug.plan.storage import Alias, Import, SubTensor
from nnplug_spec import DEFERRED_FACTORY_ID, Fused, Tensor


def plan_document(blueprint: Blueprint) -> dict[str, Any]:
    """Describe the plan in plain values."""
    return {
        "inputs": [_end(end) for end in blueprint.inputs],
        "outputs": [_end(end) for end in blueprint.outputs],
        "layers": [_layer(layer) for layer in blueprint.layers],
        "edges": [_edge(edge) for edge in blueprint.edges],
        "slots": _slots(blueprint),
        "copied_bytes": blueprint.copied_bytes,
        "converted_bytes": blueprint.converted_bytes,
        "memory": _memory(blueprint.memory) | {"budgets": list(map(_budget, blueprint.budgets))},
        "capacities": dict(blueprint.capacities),
        "exact_reason": blueprint.exact_reason,
    }


def _edge(edge: Edge) -> dict[str, Any]:
    return {
        "source": edge.source,
        "target": edge.target,
        "tensor": edge.tensor.name,
        "strategy": edge.strategy.value,
        "bytes": _bytes(edge.tensor),
    }


def _slots(blueprint: Blueprint) -> list[dict[str, Any]]:
    ends = {end.slot for end in blueprint.inputs + blueprint.outputs}
    kinds = {Alias: "alias", SubTensor: "sub-tensor", Import: "import"}
    described = []
    for route in blueprint.routes.values():
        for slot in route.slots:
            link = blueprint.storage.links.get(slot)
            shares = link and {"kind": kinds[type(link)], "tensor": link.parent.tensor.name}
            described.append(
                {
                    "tensor": slot.tensor.name,
                    "backend": slot.backend,
                    "factory": DEFERRED_FACTORY_ID if slot in ends else slot.factory,
                    "fallback_factory": slot.factory if slot in ends else None,
                    "bytes": _bytes(slot.tensor),
                    "shares": shares,
                }
            )
    return described


def _bytes(tensor: Tensor) -> int | None:
    return None if tensor.info.is_dynamic else tensor.info.nbytes


def _end(end: End) -> dict[str, Any]:
    return tensor_document(end.tensor) | {
        "name": end.name,
        "factory": DEFERRED_FACTORY_ID,
        "fallback_factory": end.slot and end.slot.factory,
        "import_factories": list(end.importers),
        "reason": end.obstacle or None,
    }


def _layer(layer: PlannedLayer) -> dict[str, Any]:
    whole = layer.runs_as
    fusion = whole.layer.pattern if isinstance(whole.layer, Fused) else None
    return {
        "name": layer.name,
        "type": layer.type,
        "origin": layer.node.origin,
        "backend": layer.backend,
        "declined": dict(layer.declined),
        "outputs": [tensor_document(tensor) for tensor in layer.node.outputs],
        "part_of": None if whole is layer.node else {"name": whole.name, "fusion": fusion},
        "view": layer.is_view,
        "conversion": layer.is_conversion,
        "note": layer.note,
    }


def _budget(budget: Budget) -> dict[str, Any]:
    limits = {"capacity_bytes": budget.total, "largest_block_bytes": budget.largest_block}
    return {
        "factory": budget.factory,
        "working_bytes": budget.working,
        "weight_bytes": budget.needed - budget.working,
        **{name: None if size == math.inf else size for name, size in limits.items()},
    }


def _memory(memory: MemoryPlan) -> dict[str, Any]:
    return {
        "arena_bytes": memory.arena_bytes,
        "lower_bound_bytes": memory.lower_bound_bytes,
        "unpooled_bytes": memory.unpooled_bytes,
        "arenas": [
            {
                "factory": arena.factory,
                "bytes": arena.size,
                "lower_bound_bytes": arena.lower_bound,
            }
            for arena in memory.arenas
        ],
    }
