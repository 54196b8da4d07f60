"""An arena for each factory, or several if its blocks are small, planned from lifetimes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from nnplug.plan.arenas import Arena, MemoryPlan
from nnplug.plan.routes import Slot
from nnplug.plan.storage import Storage
from nnplug.planning.packing import LowestFit, NoReuse, extent, lower_bound, validate
from nnplug.plugins.factory_registry import BackendFactories, is_pooled
from nnplug_spec import FactoryId, MemBlock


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
    arenas: list[Arena] = []
    for factory_id, blocks in pooled.items():
        pack = functools.partial(_pack, factory_id, storage=storage, registry=registry, reuse=reuse)
        arenas += _split(blocks, pack, registry.limits(factory_id)[1])
    return MemoryPlan(tuple(arenas), tuple(unpooled))


def _split(
    blocks: Mapping[Slot, MemBlock], pack: Callable[[Mapping[Slot, MemBlock]], Arena], most: float
) -> Iterator[Arena]:
    """Pack the blocks, keep those that end within `most` bytes, and go on with the rest.

    A block that is too large by itself gets an arena all the same, which `capacity` then finds.
    """
    while blocks:
        whole = pack(blocks)
        if whole.size <= most:
            yield whole
            return
        offsets = {s: at for s, at in whole.offsets.items() if at + blocks[s].size <= most}
        offsets = offsets or {max(blocks, key=lambda slot: whole.blocks[slot].size): 0}
        kept = {slot: blocks[slot] for slot in offsets}
        size, least = extent([*kept.values()], [*offsets.values()]), lower_bound([*kept.values()])
        yield Arena(whole.factory, size, least, whole.alignment, kept, offsets)
        blocks = {slot: block for slot, block in blocks.items() if slot not in kept}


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
