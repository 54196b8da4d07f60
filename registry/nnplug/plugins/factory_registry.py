"""The tensor handle factories of one plan or one execution context."""

import contextlib
import math
import operator
from collections.abc import Iterable

from nnplug.plugins.backend import Backend
from nnplug.plugins.guard import Guard, expect
from nnplug.plugins.version_gate import gate_for, member_of
from nnplug_spec import (
    DEFERRED_FACTORY_ID,
    LEGACY_FACTORY_ID,
    CapabilityClass,
    DmaBuf,
    FactoryId,
    HostTensorHandleFactory,
    IMemoryManager,
    ITensorHandleFactory,
    ITensorHandleFactoryRegistry,
    MemorySource,
    Node,
    TensorHandleError,
)
from nnplug_spec.errors import did_you_mean

_RESERVED = {
    LEGACY_FACTORY_ID: "a backend's workload factory makes those handles",
    DEFERRED_FACTORY_ID: "those handles are chosen at each run, from the caller's buffers",
}


class TensorHandleFactoryRegistry(ITensorHandleFactoryRegistry):
    """Factories by id, copy and import pairs, and memory managers. Host memory is always there."""

    def __init__(self) -> None:
        self._factories: dict[FactoryId, ITensorHandleFactory] = {}
        self._owners: dict[FactoryId, Backend | None] = {}
        self._pairs: dict[FactoryId, FactoryId] = {}
        self._managers: list[tuple[IMemoryManager, Backend | None]] = []
        self._acquired = contextlib.ExitStack()
        self._registering: Backend | None = None
        self._is_complete = False
        self.register_factory(HostTensorHandleFactory())

    def register_factory(self, factory: ITensorHandleFactory) -> None:
        self._require_incomplete()
        factory_id = expect(getattr(expect(factory, ITensorHandleFactory), "id", None), str)
        newcomer = _name(self._registering)
        if factory_id in _RESERVED:
            raise TensorHandleError(f'{newcomer} cannot register "{factory_id}": it is reserved')
        if factory_id in self._factories:
            raise TensorHandleError(
                f'{newcomer} registers the factory "{factory_id}", which '
                f"{_name(self._owners[factory_id])} already did. Give it another id, or list the "
                "id alone among the backend's factories to share the first."
            )
        if expect(factory.alignment, int) < 1:
            raise TensorHandleError(f'the alignment of "{factory_id}" must be at least 1')
        expect(factory.import_flags, MemorySource)
        expect(factory.export_flags, MemorySource)
        self._factories[factory_id] = factory
        self._owners[factory_id] = self._registering

    def register_copy_and_import_pair(self, copy_id: FactoryId, import_id: FactoryId) -> None:
        self._require_incomplete()
        self._pairs[copy_id] = import_id

    def register_memory_manager(self, manager: IMemoryManager) -> None:
        self._require_incomplete()
        if all(manager is not known for known, _ in self._managers):
            self._managers.append((expect(manager, IMemoryManager), self._registering))

    def get(
        self, factory_id: FactoryId, source: MemorySource | None = None
    ) -> ITensorHandleFactory | None:
        factory = self._factories.get(factory_id)
        if factory is None or (source is not None and source not in factory.import_flags):
            return None
        return factory

    def resolve(self, factory_id: FactoryId) -> ITensorHandleFactory:
        if factory_id in self._factories:
            return self._factories[factory_id]
        if factory_id in _RESERVED:
            raise TensorHandleError(f'"{factory_id}" is no factory: {_RESERVED[factory_id]}')
        hint = did_you_mean(factory_id, self._factories)
        raise TensorHandleError(f'no factory "{factory_id}" is registered.{hint}')

    def get_matching_import_factory_id(self, copy_id: FactoryId) -> FactoryId | None:
        return self._pairs.get(copy_id)

    def get_memory_manager(self, backend_id: str) -> IMemoryManager | None:
        return next((m for m, owner in self._managers if owner and owner.id == backend_id), None)

    @property
    def factories(self) -> list[ITensorHandleFactory]:
        """Every factory, in order of registration."""
        return list(self._factories.values())

    def acquire_memory(self) -> None:
        """Acquire each memory manager in order. If one fails, the others are released."""
        with contextlib.ExitStack() as stack:
            for manager, owner in self._managers:
                with _guard(owner, "acquire"):
                    manager.acquire()
                stack.callback(_release, manager, owner)
            self._acquired.push(stack.pop_all())

    def release_memory(self) -> None:
        """Release what was acquired, last first."""
        self._acquired.close()

    def _require_incomplete(self) -> None:
        if self._is_complete:
            raise TensorHandleError(
                "it is too late to register anything. Do so in register_tensor_handle_factories."
            )


class BackendFactories(TensorHandleFactoryRegistry):
    """A registry that some backends have filled, with the questions that the host asks of it."""

    def __init__(self, backends: Iterable[Backend], *, memory_managers: bool = False) -> None:
        super().__init__()
        for backend in backends:
            self._registering = backend
            if memory_managers:
                with backend.guard("create_memory_manager"):
                    if (manager := backend.instance.create_memory_manager()) is not None:
                        self.register_memory_manager(manager)
            with backend.guard("register_tensor_handle_factories"):
                backend.instance.register_tensor_handle_factories(self)
        self._registering, self._is_complete = None, True

    def importers(self, factory_id: FactoryId) -> list[ITensorHandleFactory]:
        """The factories that may import a caller's buffer in place of this one: it, or its pair."""
        candidates = [self.get(factory_id), self.get(self._pairs.get(factory_id, ""))]
        return [factory for factory in candidates if factory is not None and factory.import_flags]

    def owner(self, factory_id: FactoryId) -> Backend:
        """The backend that registered a factory. The host's own has none."""
        return expect(self._owners[factory_id], Backend)

    def takes_descriptors(self, factory: ITensorHandleFactory) -> bool:
        """Whether it imports a `DmaBuf`. To an older plugin, `DMA_BUF` meant a form of its own."""
        return MemorySource.DMA_BUF in factory.import_flags and (
            DmaBuf.__name__ not in gate_for(self.owner(factory.id).declaration.api_version).arrivals
        )

    def for_constants(self, backend: Backend) -> ITensorHandleFactory | None:
        """The backend's favourite memory that the host can write."""
        factories = map(self.get, backend.preferences)
        return next((f for f in factories if f is not None and is_reachable(f)), None)

    def limits(self, factory_id: FactoryId) -> tuple[float, float]:
        """The factory's capacity and its largest block. What it does not state is infinite."""

        def stated(name: str) -> float:
            if (owner := self._owners[factory_id]) is None:
                return math.inf
            with self.guard(factory_id, name):
                size = member_of(self.resolve(factory_id), name, owner.declaration.api_version)
                if size is not None and operator.index(size) < 0:
                    raise TensorHandleError(f"it is {size}, not a number of bytes")
            return math.inf if size is None else operator.index(size)

        return stated("capacity_bytes"), stated("largest_block_bytes")

    def reports(
        self, factory_id: FactoryId, kind: CapabilityClass, layer: Node, connected: Node | None
    ) -> bool:
        """Whether the factory says that this capability holds for the layer."""
        if (factory := self.get(factory_id)) is None:
            return False
        with self.guard(factory_id, "get_capabilities", layer):
            answers = factory.get_capabilities(layer, connected, kind)
            return any(answer.capability_class is kind and answer.value for answer in answers)

    def guard(self, factory_id: FactoryId, call: str, node: Node | None = None) -> Guard:
        """Return the guard for a call into a factory or its handles."""
        return _guard(self._owners.get(factory_id), f"{call} of {factory_id}", node)


def is_import_only(factory: ITensorHandleFactory) -> bool:
    """Whether the factory has no memory of its own, so that the host must lend it some."""
    return factory.allocator is None and MemorySource.MALLOC in factory.import_flags


def is_pooled(factory: ITensorHandleFactory) -> bool:
    """Whether the host places the factory's tensors, in an arena."""
    return factory.allocator is not None or is_import_only(factory)


def is_copyable(factory: ITensorHandleFactory) -> bool:
    """Whether the handles' own methods reach their bytes."""
    return factory.supports_map_unmap or factory.supports_copy


def is_reachable(factory: ITensorHandleFactory) -> bool:
    """Whether the host can read and write the factory's tensors in any way."""
    return is_copyable(factory) or is_import_only(factory)


def needs_mapping(factory: ITensorHandleFactory) -> bool:
    """Whether a handle must be mapped while anyone else touches its bytes."""
    return factory.supports_map_unmap and not factory.coherent


def _release(manager: IMemoryManager, owner: Backend | None) -> None:
    with _guard(owner, "release"):
        manager.release()


def _guard(owner: Backend | None, call: str, node: Node | None = None) -> Guard:
    return owner.guard(call, node) if owner else Guard(_name(None), None, call, node)


def _name(owner: Backend | None) -> str:
    return owner.id if owner else "the host"
