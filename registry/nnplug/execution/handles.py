"""Making a handle for each slot of a plan, and moving bytes between handles."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from attrs import define, field

from nnplug.plan.arenas import Arena
from nnplug.plan.blueprint import Blueprint
from nnplug.plan.routes import Slot
from nnplug.plan.storage import Alias, Import, SubTensor
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import (
    BackendFactories,
    is_copyable,
    is_import_only,
    needs_mapping,
)
from nnplug.plugins.guard import Guard, expect
from nnplug_spec import (
    LEGACY_FACTORY_ID,
    Array,
    DynamicTensorHandle,
    HostAllocator,
    ITensorHandle,
    ITensorHandleFactory,
    IWorkloadFactory,
    MemorySource,
    TensorHandleError,
    TensorInfo,
)


def host_array(block: Array, offset: int, info: TensorInfo) -> Array:
    """Read part of a block of host bytes as a tensor."""
    return np.ndarray(info.shape, info.dtype.numpy, block, offset)


def aligned_array(info: TensorInfo, alignment: int) -> Array:
    """Return a new array whose first byte has this alignment."""
    return host_array(HostAllocator().allocate(max(info.nbytes, 1), alignment), 0, info)


def release(handle: ITensorHandle, guard: Guard) -> None:
    """Release a handle, blaming its owner for any failure."""
    with guard:
        handle.release()


def unimport(handle: ITensorHandle, guard: Guard) -> None:
    """Undo a handle's import, if it has one, blaming its owner for any failure."""
    with guard:
        if handle.has_memory:
            handle.unimport()


@define(eq=False)
class Tree:
    """The handles of a root slot and of all that shares its bytes."""

    root: ITensorHandle
    handles: dict[Slot, ITensorHandle]
    guard: Callable[[Slot, str], Guard]
    imports: dict[Slot, Import] = field(factory=dict)
    guarded: list[Slot] = field(factory=list)
    """The importers that must be mapped while the host writes these bytes."""
    _mapped: list[Slot] = field(factory=list, init=False)

    def connect(self) -> Slot | None:
        """Point each importer at the root's present memory. Return one that cannot take it."""
        for slot, link in self.imports.items():
            with self.guard(link.parent, "export_memory"):
                exported = self.handles[link.parent].export_memory(link.source)
                memory = expect(exported, np.ndarray if link.is_on_host else object)
            with self.guard(slot, "import_memory"):
                if not self.handles[slot].can_be_imported(memory, link.source):
                    return slot
                self.handles[slot].import_memory(memory, link.source)
        return None

    def map(self, slots: Iterable[Slot]) -> None:
        """Hand these slots' bytes to the host, until `unmap`."""
        for slot in slots:
            if slot not in self._mapped:
                with self.guard(slot, "map"):
                    self.handles[slot].map()
                self._mapped.append(slot)

    def unmap(self) -> None:
        """Take back whatever `map` handed over."""
        while self._mapped:
            with self.guard(slot := self._mapped.pop(), "unmap"):
                self.handles[slot].unmap()

    def release_with(self, cleanup: contextlib.ExitStack, slots: Iterable[Slot]) -> None:
        """Have the stack release these slots' handles. A root among them is an imported one."""
        for slot in slots:
            cleanup.callback(release, self.handles[slot], self.guard(slot, "release"))
            if slot in self.imports or self.handles[slot] is self.root:
                cleanup.callback(unimport, self.handles[slot], self.guard(slot, "unimport"))


class HandleTable:
    """The memory of one execution context. Deferred slots swap their entries between runs."""

    def __init__(
        self,
        plan: Blueprint,
        registry: BackendFactories,
        workload_factories: Mapping[Backend, IWorkloadFactory],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._plan = plan
        self._registry = registry
        self._legacy = {backend.id: (backend, f) for backend, f in workload_factories.items()}
        self._cleanup = cleanup
        self.handles: dict[Slot, ITensorHandle] = {}
        self.trees: dict[Slot, Tree] = {}
        """The tree that each root slot has at present."""
        self.lent: dict[Slot, Array] = {}
        """The host bytes behind each handle of an import-only factory."""
        # Trees refer back to this table. That cycle would keep the plan's payloads alive.
        cleanup.callback(self.trees.clear)
        for arena in plan.memory.arenas:
            self._fill(arena)
        for slot in plan.memory.unpooled:
            self._adopt(slot, self._unpooled(slot))

    def guard(self, slot: Slot, call: str) -> Guard:
        """Return the guard for a call on the slot's handle."""
        if slot.factory == LEGACY_FACTORY_ID:
            return self._legacy[slot.backend][0].guard(f"{call} of a Legacy handle")
        return self._registry.guard(slot.factory, call)

    def create(self, slot: Slot, factory: ITensorHandleFactory, *, managed: bool) -> ITensorHandle:
        """Return a handle with no memory yet."""
        route = self._plan.routes.get(slot.tensor)
        layouts = (
            [getattr(n.layer, "data_layout", None) for n in route.users(slot)] if route else []
        )
        with self._registry.guard(factory.id, "create_tensor_handle"):
            handle = factory.create_tensor_handle(
                slot.tensor.info, layout=next(filter(None, layouts), None), managed=managed
            )
            return expect(handle, ITensorHandle)

    def grow(self, slot: Slot, root: ITensorHandle, factory: ITensorHandleFactory) -> Tree:
        """Return the tree below a root handle of this factory. Its importers are not connected."""
        tree = Tree(root, {slot: root}, self.guard)
        for member in self._plan.storage.family(slot)[1:]:
            link = self._plan.storage.links[member]
            parent, info = tree.handles[link.parent], member.tensor.info
            with self._registry.guard(factory.id, "making a view"):
                match link:
                    case Alias():
                        handle = expect(factory.create_alias_handle(parent, info), ITensorHandle)
                    case SubTensor(origin=origin):
                        view = factory.create_sub_tensor_handle(parent, info.shape, origin)
                        if view is None:
                            raise TensorHandleError("it refuses what accepts_sub_tensor accepted")
                        handle = expect(view, ITensorHandle)
                    case Import():
                        importer = self._registry.resolve(member.factory)
                        handle = self.create(member, importer, managed=False)
                        tree.imports[member] = link
                        if link.is_on_host and needs_mapping(importer):
                            tree.guarded.append(member)
            tree.handles[member] = handle
        return tree

    def write(self, slot: Slot, values: Array) -> None:
        """Fill a slot from the host."""
        if slot in self.lent:
            np.copyto(self.lent[slot], values)
        else:
            self.handles[slot].copy_in_from(values)

    def read(self, slot: Slot, target: Array) -> None:
        """Fill a dense host array from a slot."""
        if slot in self.lent:
            np.copyto(target, self.lent[slot])
        else:
            self.handles[slot].copy_out_to(target)

    def copier(self, source: Slot, target: Slot) -> Callable[[], None]:
        """Return a call that copies one slot to another, in one move if either is on the host."""
        reading, writing = self.guard(source, "copy_out_to"), self.guard(target, "copy_in_from")

        def from_host() -> None:
            with writing:
                self.write(target, self.handles[source].map())

        def to_host() -> None:
            with reading:
                self.read(source, self.handles[target].map())

        if self._is_coherent(source):
            return from_host
        if self._is_coherent(target):
            return to_host
        staging = aligned_array(source.tensor.info, 1)

        def through_host() -> None:
            with reading:
                self.read(source, staging)
            with writing:
                self.write(target, staging)

        return through_host

    def _is_coherent(self, slot: Slot) -> bool:
        """Whether the slot's handle is as good as an array, whichever factory's it is in a run."""
        factories = [self._registry.get(slot.factory), *self._registry.importers(slot.factory)]
        return all(f is not None and f.coherent and f.supports_map_unmap for f in factories)

    def _fill(self, arena: Arena) -> None:
        factory = self._registry.resolve(arena.factory)
        allocator = HostAllocator() if factory.allocator is None else factory.allocator
        with self._registry.guard(factory.id, f"allocating {arena.size} bytes"):
            block = allocator.allocate(max(arena.size, 1), arena.alignment)
        self._cleanup.callback(self._free, factory.id, allocator.free, block)
        for slot, offset in arena.offsets.items():
            handle = self.create(slot, factory, managed=not is_import_only(factory))
            self._cleanup.callback(release, handle, self.guard(slot, "release"))
            with self.guard(slot, "manage"):
                if is_import_only(factory):
                    array = host_array(block, offset, slot.tensor.info)
                    handle.import_memory(array, MemorySource.MALLOC)
                    self._cleanup.callback(unimport, handle, self.guard(slot, "unimport"))
                    self.lent |= {} if is_copyable(factory) else {slot: array}
                else:
                    handle.manage(block, offset)
            self._adopt(slot, handle)

    def _free(self, factory_id: str, free: Callable[[Any], None], block: object) -> None:
        with self._registry.guard(factory_id, "free"):
            free(block)

    def _unpooled(self, slot: Slot) -> ITensorHandle:
        info = slot.tensor.info
        if info.is_dynamic:
            return DynamicTensorHandle(info)
        with self.guard(slot, f"allocating {info.nbytes} bytes"):
            if slot.factory == LEGACY_FACTORY_ID:
                made = self._legacy[slot.backend][1].create_tensor_handle(info)
                handle = expect(made, ITensorHandle)
            else:
                handle = self.create(slot, self._registry.resolve(slot.factory), managed=True)
            self._cleanup.callback(release, handle, self.guard(slot, "release"))
            handle.allocate()
        return handle

    def _adopt(self, slot: Slot, root: ITensorHandle) -> None:
        factory = self._registry.get(slot.factory)
        if factory is None:
            tree = Tree(root, {slot: root}, self.guard)
        else:
            tree = self.grow(slot, root, factory)
        tree.release_with(self._cleanup, list(tree.handles)[1:])
        if refuser := tree.connect():
            error = TensorHandleError(
                f"it refuses aligned memory of {slot.factory}, despite its flags"
            )
            raise self.guard(refuser, "can_be_imported").blame(error)
        self.trees[slot] = tree
        self.handles |= tree.handles
