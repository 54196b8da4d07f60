"""The Deferred slots: a network's inputs and outputs, and whether they may be imported."""

from collections.abc import Mapping

from nnplug.plan.routes import End, Route, Slot
from nnplug.plan.storage import Import, Storage
from nnplug.planning.placement import Placement
from nnplug.planning.settings import Settings
from nnplug.plugins.factory_registry import BackendFactories, is_copyable, needs_mapping
from nnplug_spec import CapabilityClass, ITensorHandleFactory, Tensor


class EndPlanner:
    """Decides for each end all that can be decided before the caller's buffer is seen."""

    def __init__(
        self,
        placement: Placement,
        routes: Mapping[Tensor, Route],
        storage: Storage,
        registry: BackendFactories,
        settings: Settings,
    ) -> None:
        self._placement = placement
        self._routes = routes
        self._storage = storage
        self._registry = registry
        self._optimizations = settings.optimizations
        self._resident = settings.resident
        self._updated = {settings.resident.get(t.name): t for t in placement.graph.inputs}
        self._claims: dict[Slot, str] = {}

    def plan(self) -> tuple[tuple[End, ...], tuple[End, ...]]:
        """Return the inputs and the outputs."""
        graph, switches = self._placement.graph, self._optimizations
        inputs = [
            self._end(tensor.name, tensor, "" if switches.imports else "import is disabled")
            if tensor in self._routes
            else End(tensor.name, tensor, None, obstacle="no layer reads it")
            for tensor in graph.inputs
        ]
        outputs = [
            self._end(name, tensor, "" if switches.exports else "export is disabled")
            if graph.producer(tensor)
            else End(name, tensor, None, obstacle="it is an input or a constant")
            for name, tensor in graph.outputs.items()
        ]
        return tuple(inputs), tuple(outputs)

    def _is_resident(self, name: str, tensor: Tensor) -> bool:
        """Whether this is a resident input, or an output that is written over its own."""
        if self._placement.graph.producer(tensor) is None:
            return name in self._resident
        before = self._updated.get(name)
        if before is None or before not in self._routes:
            return False
        slots = [self._routes[each].home for each in (before, tensor)]
        is_whole = all(map(self._storage.is_whole, slots))
        return is_whole and self._storage.root(slots[0]) is self._storage.root(slots[1])

    def _end(self, name: str, tensor: Tensor, switched_off: str) -> End:
        slot = self._routes[tensor].home
        root = self._storage.root(slot)
        if self._is_resident(name, tensor):
            self._claims[root] = name
            return End(name, tensor, slot, obstacle="it stays in the plan", is_resident=True)
        if switched_off:
            obstacle = switched_off
        elif tensor.info.is_dynamic:
            obstacle = "its shape depends on data"
        elif not tensor.info.size:
            obstacle = "it is empty"
        elif not self._storage.is_whole(slot):
            obstacle = f'it is a view inside "{root.tensor.name}"'
        elif root in self._claims:
            obstacle = f'it shares its bytes with "{self._claims[root]}"'
        else:
            self._claims[root] = name
            verdicts = {
                f.id: self._objection(f, root) for f in self._registry.importers(slot.factory)
            }
            if importers := tuple(id for id, objection in verdicts.items() if not objection):
                return End(name, tensor, slot, importers)
            obstacle = "; ".join(verdicts.values()) or f"{slot.factory} imports nothing"
        return End(name, tensor, slot, obstacle=obstacle)

    def _objection(self, factory: ITensorHandleFactory, root: Slot) -> str:
        fallback = self._registry.resolve(root.factory)
        for slot in self._storage.family(root):
            link = self._storage.links.get(slot)
            if isinstance(link, Import):
                # The steps that map the exporter were planned for the fallback.
                maps_alike = needs_mapping(factory) == needs_mapping(fallback)
                if link.source not in factory.export_flags or not maps_alike:
                    return f"{factory.id} cannot export it to {slot.factory}"
                continue
            if link and not (
                is_copyable(factory) and (factory is fallback or factory.supports_sub_tensors)
            ):
                return f"{factory.id} cannot make the views of it"
            for node in self._routes[slot.tensor].users(slot):
                backend = self._placement.backends[node]
                if factory.id not in backend.preferences:
                    return f"{backend.id} does not take handles of {factory.id}"
                if any(
                    self._registry.reports(id, CapabilityClass.PADDING_REQUIRED, node, None)
                    for id in {factory.id, root.factory}
                ):
                    return f"{node} needs padding around it"
        return ""
