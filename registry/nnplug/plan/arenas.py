"""The working memory of a plan."""

from collections.abc import Mapping

from attrs import frozen

from nnplug.plan.routes import Slot
from nnplug_spec import FactoryId, MemBlock, Node, Tensor


@frozen
class Arena:
    """One block of a factory's memory, and where each root slot lies in it."""

    factory: FactoryId
    size: int
    lower_bound: int
    alignment: int
    blocks: Mapping[Slot, MemBlock]
    offsets: Mapping[Slot, int]


@frozen(kw_only=True)
class Budget:
    """What a plan needs of a factory that states a limit, in bytes."""

    factory: FactoryId
    backend: str
    total: float
    """The factory's capacity. Like the largest block, it is infinite if not stated."""
    largest_block: float
    working: int
    """For each execution context."""
    weights: Mapping[Tensor | Node, int]
    """For all contexts together: each constant, or each node whose backend gave its bytes."""

    @property
    def needed(self) -> int:
        """What one run needs."""
        return self.working + sum(self.weights.values())


@frozen
class MemoryPlan:
    """The working memory of one execution context. Constants are not part of it."""

    arenas: tuple[Arena, ...]
    unpooled: tuple[Slot, ...]
    """Roots that allocate for themselves: Legacy, dynamic, or of a factory with no allocator."""

    @property
    def arena_bytes(self) -> int:
        """The arenas' total size."""
        return sum(arena.size for arena in self.arenas)

    @property
    def total_bytes(self) -> int:
        """All that is known to be needed before a run."""
        return self.arena_bytes + self.unpooled_bytes

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes live at once in each arena, added up."""
        return sum(arena.lower_bound for arena in self.arenas)

    @property
    def unpooled_bytes(self) -> int:
        """The bytes outside the arenas, as far as they are known before a run."""
        return sum(slot.tensor.info.nbytes for slot in self.unpooled)
