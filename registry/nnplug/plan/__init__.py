"""What planning hands to execution and to `explain`. `Plan` is the part that users see."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from nnplug.plan.blueprint import Blueprint, Edge, PlannedLayer
from nnplug.plan.document import plan_document
from nnplug_spec import Graph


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
    """How a model runs for one set of input shapes. `nnplug explain` prints it."""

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
    def capacities(self) -> Mapping[str, int]:
        """The lengths that this plan pads, by name, and to what. Empty if its shapes are exact."""
        return self._blueprint.capacities

    @property
    def exact_reason(self) -> str | None:
        """Why a length that varies is not padded in this plan, naming the layer if there is one."""
        return self._blueprint.exact_reason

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
        return plan_document(self._blueprint)

    def __repr__(self) -> str:
        return f"<plan of {len(self.layers)} layers on {', '.join(self.backends) or 'no backend'}>"
