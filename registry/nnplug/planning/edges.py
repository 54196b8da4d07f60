"""Choosing a factory for each tensor, and a strategy for each of its readers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from nnplug.errors import PlanningError
from nnplug.plan.routes import Read, Route, Slot
from nnplug.planning.settings import Optimizations
from nnplug.plugins.factory_registry import BackendFactories, is_pooled, is_reachable
from nnplug_spec import (
    HOST_FACTORY_ID,
    LEGACY_FACTORY_ID,
    CapabilityClass,
    EdgeStrategy,
    FactoryId,
    Graph,
    MemorySource,
    Node,
    Tensor,
)

_OBSTACLES = (CapabilityClass.PADDING_REQUIRED, CapabilityClass.FALLBACK_IMPORT_DISABLED)


@frozen
class _Memory:
    """A factory. Legacy memory is a different one for each backend."""

    factory: FactoryId
    owner: str | None = None


class Router:
    """Routes each tensor so that the fewest bytes are copied. Preference order breaks ties."""

    def __init__(
        self,
        graph: Graph,
        backends: Mapping[Node, str],
        preferences: Mapping[str, Sequence[FactoryId]],
        registry: BackendFactories,
        optimizations: Optimizations,
    ) -> None:
        self._graph = graph
        self._backends = backends
        self._registry = registry
        self._optimizations = optimizations
        self._memories = {id: self._usable(id, wanted) for id, wanted in preferences.items()}

    def routes(self) -> dict[Tensor, Route]:
        """Route every tensor that a layer writes, and every input that a layer reads."""
        graph = self._graph
        tensors = [tensor for tensor in graph.inputs if graph.consumers(tensor)]
        tensors += [tensor for node in graph.nodes for tensor in node.outputs]
        return {tensor: self._route(tensor) for tensor in tensors}

    def working_slot(self, tensor: Tensor, backend: str) -> Slot:
        """Return a slot in the backend's first factory, for a tensor that only it uses."""
        return Slot(tensor, self._memories[backend][0].factory, backend)

    def _usable(self, backend: str, wanted: Sequence[FactoryId]) -> list[_Memory]:
        if not wanted:
            return [_Memory(LEGACY_FACTORY_ID, backend)]
        # A backend may list another's factory, to use it when that backend is in the plan too.
        if usable := [_Memory(id) for id in wanted if self._registry.get(id) is not None]:
            return usable
        raise PlanningError(
            f"{backend} prefers {', '.join(wanted)}, but none of them is registered. Another "
            "backend's factory is there only when that backend has layers, so list one more"
        )

    def _route(self, tensor: Tensor) -> Route:
        producer = self._graph.producer(tensor)
        readers: dict[str, list[Node]] = {}
        for node in self._graph.consumers(tensor):
            readers.setdefault(self._backends[node], []).append(node)
        writers = [self._backends[producer]] if producer else list(readers)
        if tensor.info.is_dynamic:
            home = Slot(tensor, HOST_FACTORY_ID, writers[0])
            direct = EdgeStrategy.DIRECT_COMPATIBILITY
            return Route(producer, home, {b: Read(n, home, direct) for b, n in readers.items()})

        candidates = {memory: id for id in reversed(writers) for memory in self._memories[id]}
        order = list(dict.fromkeys(memory for id in writers for memory in self._memories[id]))
        is_end = producer is None or self._graph.is_output(tensor)
        options = []
        for rank, memory in enumerate(order):
            if is_end and not self._is_reachable(memory):
                continue
            home = Slot(tensor, memory.factory, candidates[memory])
            route = self._route_from(home, memory, readers)
            if route is not None:
                cost = self._cost(route) if len(order) > 1 else ()
                options.append((cost, rank, route))
        if not options:
            raise PlanningError(self._explain(tensor, order, readers))
        return min(options, key=lambda option: option[:2])[2]

    def _route_from(
        self, home: Slot, memory: _Memory, readers: Mapping[str, list[Node]]
    ) -> Route | None:
        """Route a tensor written in `home` with the fewest copies. None if a reader is cut off."""
        producer, reads = self._graph.producer(home.tensor), {}
        imports: dict[FactoryId, Slot] = {}
        for backend, nodes in readers.items():
            if memory in self._memories[backend]:
                reads[backend] = Read(nodes, home, EdgeStrategy.DIRECT_COMPATIBILITY)
            elif export := next(self._exports(home, backend, nodes), None):
                factory, source = export
                slot = imports.setdefault(factory, Slot(home.tensor, factory, backend))
                reads[backend] = Read(nodes, slot, EdgeStrategy.EXPORT_TO_TARGET, source)
        if not (need_copy := [backend for backend in readers if backend not in reads]):
            return Route(producer, home, reads)
        targets = {b: list(filter(self._is_reachable, self._memories[b])) for b in need_copy}
        if not self._is_reachable(memory) or not all(targets.values()):
            return None
        # Backends that have a factory in common share one copy.
        picks = min(itertools.product(*targets.values()), key=lambda picks: len(set(picks)))
        copies: dict[_Memory, Slot] = {}
        for backend, target in zip(need_copy, picks, strict=True):
            slot = copies.setdefault(target, Slot(home.tensor, target.factory, backend))
            reads[backend] = Read(readers[backend], slot, EdgeStrategy.COPY_TO_TARGET)
        return Route(producer, home, reads)

    def _exports(
        self, home: Slot, backend: str, nodes: list[Node]
    ) -> Iterator[tuple[FactoryId, MemorySource]]:
        exporter = self._registry.get(home.factory)
        if exporter is None or not self._optimizations.imports:
            return
        # Two factories' DEVICE flags may mean different devices, so planning cannot rely on them.
        exported = exporter.export_flags & ~MemorySource.DEVICE
        producer = self._graph.producer(home.tensor)
        for memory in self._memories[backend]:
            importer = self._registry.get(memory.factory)
            if importer is None or not (common := exported & importer.import_flags):
                continue
            if not is_pooled(exporter) and exporter.alignment % importer.alignment:
                continue  # Only in an arena can the host align a tensor for its importer.
            asked: list[tuple[FactoryId, Node, Node | None]] = []
            for node in nodes:
                asked += [(importer.id, node, producer), (exporter.id, producer or node, node)]
            if not any(
                self._registry.reports(factory, kind, layer, connected)
                for factory, layer, connected in asked
                for kind in _OBSTACLES
            ):
                yield importer.id, next(iter(common))

    def _cost(self, route: Route) -> tuple[int, ...]:
        """Return what to minimise, most important first.

        That is whether the factory reports FALLBACK_IMPORT_DISABLED here, the number of copies,
        whether the caller's buffer must be copied, and how many readers of an input need another
        slot.
        """
        home, producer, graph = route.home, route.producer, self._graph
        consumers = graph.consumers(home.tensor)
        if producer is None:
            may_import, at_end = self._optimizations.imports, True
            import_disabled = False
            elsewhere = len(consumers) - len(route.users(home))
        else:
            may_import, at_end = self._optimizations.exports, graph.is_output(home.tensor)
            sources = filter(None, map(graph.producer, producer.inputs))
            ends_alone = at_end and all(self._backends[node] == home.backend for node in sources)
            import_disabled = not ends_alone and any(
                self._registry.reports(
                    home.factory, CapabilityClass.FALLBACK_IMPORT_DISABLED, producer, connected
                )
                for connected in consumers or (None,)
            )
            elsewhere = 0
        importers = self._registry.importers(home.factory) if may_import else []
        imported = any(MemorySource.MALLOC in factory.import_flags for factory in importers)
        return import_disabled, len(route.copies), at_end and not imported, elsewhere

    def _is_reachable(self, memory: _Memory) -> bool:
        factory = self._registry.get(memory.factory)
        return factory is None or is_reachable(factory)

    def _explain(
        self, tensor: Tensor, homes: list[_Memory], readers: Mapping[str, list[Node]]
    ) -> str:
        def names(memories: list[_Memory]) -> str:
            return " or ".join(memory.factory for memory in memories)

        producer = self._graph.producer(tensor)
        source = f"{producer.name} ({names(homes)})" if producer else "the caller"
        target = "the caller" if producer else names(homes)
        for backend, nodes in readers.items():
            slots = [(Slot(tensor, memory.factory, backend), memory) for memory in homes]
            if not any(self._route_from(slot, memory, {backend: nodes}) for slot, memory in slots):
                target = f"{nodes[0].name} ({names(self._memories[backend])})"
                break
        switch = "" if self._optimizations.imports else ", with import enabled"
        return (
            f'the edge for "{tensor.name}" from {source} to {target} is Undefined. It needs a '
            "factory that both sides list, or an export flag that the other side imports"
            f"{switch}, or supports_map_unmap or supports_copy on both sides."
        )
