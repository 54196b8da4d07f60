"""One arena for each factory, planned from the lifetimes of its slots."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen

from nnplug.planning.edges import Slot
from nnplug.planning.packing import LowestFit, NoReuse, extent, lower_bound, validate
from nnplug.planning.storage import Storage
from nnplug.plugins.factory_registry import BackendFactories, is_pooled
from nnplug_spec import FactoryId, MemBlock


@frozen
class Arena:
    """One block of a factory's memory, and where each root slot lies in it."""

    factory: FactoryId
    size: int
    lower_bound: int
    alignment: int
    blocks: Mapping[Slot, MemBlock]
    offsets: Mapping[Slot, int]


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
    def lower_bound_bytes(self) -> int:
        """The most bytes live at once in each arena, added up."""
        return sum(arena.lower_bound for arena in self.arenas)

    @property
    def unpooled_bytes(self) -> int:
        """The bytes outside the arenas, as far as they are known before a run."""
        return sum(slot.tensor.info.nbytes for slot in self.unpooled)


def plan_memory(
    uses: Iterable[tuple[Slot, int]],
    storage: Storage,
    registry: BackendFactories,
    *,
    reuse: bool,
) -> MemoryPlan:
    """Plan from each slot that is touched, with the step that touches it."""
    steps: dict[Slot, list[int]] = {}
    for slot, step in uses:
        steps.setdefault(storage.root(slot), []).append(step)
    pooled: dict[FactoryId, dict[Slot, MemBlock]] = {}
    unpooled = []
    for root, used in steps.items():
        factory, info = registry.get(root.factory), root.tensor.info
        if factory is not None and is_pooled(factory) and not info.is_dynamic:
            pooled.setdefault(factory.id, {})[root] = MemBlock(info.nbytes, min(used), max(used))
        else:
            unpooled.append(root)
    arenas = [_pack(id, blocks, storage, registry, reuse) for id, blocks in pooled.items()]
    return MemoryPlan(tuple(arenas), tuple(unpooled))


def _pack(
    factory_id: FactoryId,
    roots: Mapping[Slot, MemBlock],
    storage: Storage,
    registry: BackendFactories,
    reuse: bool,
) -> Arena:
    sharers = {slot.factory for root in roots for slot in storage.family(root)}
    alignment = math.lcm(*(registry.resolve(id).alignment for id in sharers))
    blocks: Sequence[MemBlock] = tuple(roots.values())
    strategy = registry.resolve(factory_id).memory_strategy if reuse else NoReuse()
    if strategy is None:
        strategy = LowestFit()
    with registry.guard(factory_id, "memory_strategy"):
        offsets = list(map(operator.index, strategy.optimize(blocks, alignment)))
        validate(blocks, offsets, alignment)
    size, least = extent(blocks, offsets), lower_bound(blocks)
    return Arena(factory_id, size, least, alignment, roots, dict(zip(roots, offsets, strict=True)))
