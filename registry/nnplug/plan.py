"""A plan as users see it. What the planner needs besides stays behind, in the blueprint."""

from typing import Any

from attrs import frozen

from nnplug.output.documents import tensor_document
from nnplug.planning.blueprint import Blueprint, Edge, PlannedLayer
from nnplug.planning.ends import End
from nnplug.planning.memory import MemoryPlan
from nnplug.planning.storage import Alias, Import, SubTensor
from nnplug_spec import DEFERRED_FACTORY_ID, Fused, Graph, Tensor


@frozen(kw_only=True)
class MemoryUse:
    """The working memory of one execution context. Constants are not part of it."""

    arena_bytes: int
    """The arenas' total size."""
    lower_bound_bytes: int
    """The most bytes live at once in each arena, added up."""
    unpooled_bytes: int
    """The bytes outside the arenas, as far as they are known before a run."""


@frozen(eq=False, repr=False)
class Plan:
    """How one specialisation of a model runs. `nnplug explain` prints it."""

    _blueprint: Blueprint

    @property
    def layers(self) -> tuple[PlannedLayer, ...]:
        """The model's layers in running order, each with its backend."""
        return self._blueprint.layers

    @property
    def edges(self) -> tuple[Edge, ...]:
        """How each tensor reaches each of its readers."""
        return self._blueprint.edges

    @property
    def graph(self) -> Graph:
        """What runs, in order, after fusion and substitution."""
        return self._blueprint.graph

    @property
    def backends(self) -> list[str]:
        """The ids of the backends that have layers, in order of first use."""
        return self._blueprint.backends

    @property
    def copied_bytes(self) -> int:
        """The bytes copied between backends in one run."""
        return self._blueprint.copied_bytes

    @property
    def converted_bytes(self) -> int:
        """The bytes written in one run by the transposes and casts that the host added."""
        return self._blueprint.converted_bytes

    @property
    def memory(self) -> MemoryUse:
        """What one run needs."""
        memory = self._blueprint.memory
        return MemoryUse(
            arena_bytes=memory.arena_bytes,
            lower_bound_bytes=memory.lower_bound_bytes,
            unpooled_bytes=memory.unpooled_bytes,
        )

    def to_dict(self) -> dict[str, Any]:
        """The plan as `nnplug explain --json` gives it."""
        blueprint = self._blueprint
        return {
            "inputs": [_end(end) for end in blueprint.inputs],
            "outputs": [_end(end) for end in blueprint.outputs],
            "layers": [_layer(layer) for layer in self.layers],
            "edges": [_edge(edge) for edge in self.edges],
            "slots": _slots(blueprint),
            "copied_bytes": self.copied_bytes,
            "converted_bytes": self.converted_bytes,
            "memory": _memory(blueprint.memory),
        }

    def __repr__(self) -> str:
        return f"<plan of {len(self.layers)} layers on {', '.join(self.backends) or 'no backend'}>"


def blueprint_of(plan: Plan) -> Blueprint:
    """All of a plan, for the host's own tools."""
    return plan._blueprint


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
