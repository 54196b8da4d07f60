"""The steps of a run, with every wait, map and unmap spelt out.

Backends take turns. A turn starts with the copies that it needs, and ends with one wait. So no two
backends are ever at work together, and bytes can be shared or reused with no further care.
"""

import itertools
from collections.abc import Mapping, Set

from nnplug.plan.routes import Route, Slot
from nnplug.plan.steps import Copy, Execute, Map, Step, Unmap, Wait
from nnplug.plan.storage import Import, Storage
from nnplug.planning.placement import Placement
from nnplug.plugins.factory_registry import BackendFactories, needs_mapping
from nnplug_spec import EdgeStrategy, MemorySource, Node, Tensor


def schedule(
    placement: Placement,
    routes: Mapping[Tensor, Route],
    storage: Storage,
    views: Set[Node],
    registry: BackendFactories,
) -> tuple[Step, ...]:
    """Return the steps for a graph whose nodes are in running order."""

    def must_map(slot: Slot) -> bool:
        return needs_mapping(registry.resolve(slot.factory))

    # An importer of plain host memory is mapped whenever someone writes that memory.
    importers_of: dict[Slot, list[Slot]] = {}
    for slot, link in storage.links.items():
        on_host = isinstance(link, Import) and link.is_on_host
        if on_host and must_map(slot) and not must_map(link.parent):
            importers_of.setdefault(storage.root(slot), []).append(slot)

    steps: list[Step] = []
    copied: set[Slot] = set()
    for backend, turn in itertools.groupby(placement.graph.nodes, placement.backends.__getitem__):
        nodes = list(turn)
        copies: list[Step] = []
        mapped: list[Slot] = []
        refreshed: list[Slot] = []
        for tensor in dict.fromkeys(t for node in nodes for t in node.inputs if not t.is_constant):
            home, read = routes[tensor].home, routes[tensor].reads[backend.id]
            if read.source is MemorySource.MALLOC and must_map(home):
                mapped.append(home)
                # Mapping the exporter is what writes the bytes, so its importer is mapped for that.
                refreshed += [read.slot] if must_map(read.slot) else []
            elif read.strategy is EdgeStrategy.COPY_TO_TARGET and read.slot not in copied:
                copied.add(read.slot)
                copies.append(Copy(home, read.slot))
        work = [Execute(node, backend.id) for node in nodes if node not in views]
        written = (routes[tensor].home for step in work for tensor in step.node.outputs)
        for root in dict.fromkeys(map(storage.root, written)) if importers_of else ():
            mapped += importers_of.get(root, ())
        if copies or work:
            steps += [*copies, *map(Map, refreshed + mapped), *map(Unmap, refreshed)]
            steps += [*work, Wait(backend.id), *map(Unmap, mapped)]
    return tuple(steps)
