"""Resolving a Deferred slot, at each run, from the buffer that the caller passed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from nnplug.execution.buffers import Buffer, ImportedBuffer, memory_of, on_host, store
from nnplug.execution.handles import HandleTable, Tree, aligned_array
from nnplug.plan.routes import End, Slot
from nnplug.plugins.factory_registry import is_copyable, needs_mapping
from nnplug_spec import HOST_FACTORY_ID, Array, ITensorHandleFactory, MemorySource


@frozen
class Transfer:
    """How one input or output of one run crossed between the caller and the network."""

    name: str
    direction: Literal["input", "output"]
    imported: bool
    """True if the network used the buffer where it lay, False if it was copied."""
    reason: str | None
    """Why it was copied."""


class Port:
    """One end of one execution context, in the context's own memory or in the caller's."""

    def __init__(
        self,
        end: End,
        direction: Literal["input", "output"],
        slots: tuple[Slot, Slot],
        table: HandleTable,
        importers: Sequence[ITensorHandleFactory],
        rebinds: Sequence[Callable[[], None]],
        obstacle: str,
    ) -> None:
        self.name = end.name
        self.is_importable = not obstacle
        self._info = end.tensor.info
        self._slot, self._root = slots
        self._table = table
        self._rebinds = dict.fromkeys(rebinds)
        self._obstacle = obstacle
        self._importers = {
            source: next((f for f in importers if source in f.import_flags), None)
            for source in (MemorySource.MALLOC, MemorySource.DEVICE)
        }
        self.descriptor_importer: ITensorHandleFactory | None = None
        """The factory that is offered a buffer's descriptor, before any is offered its mapping."""
        self._own = self._tree = table.trees[self._root]
        self.may_park = bool(self._own.guarded) or any(map(needs_mapping, importers))
        self._own_lent = table.lent.get(self._root)
        self._mapped_root: list[Slot] = []
        self._stays = False
        self._passing: dict[MemorySource, Tree] = {}
        self._kept: dict[tuple[weakref.ref[ImportedBuffer], MemorySource], Tree] = {}
        self._copied = functools.cache(functools.partial(Transfer, end.name, direction, False))
        self._imported = Transfer(end.name, direction, True, None)
        self.guard = table.guard(self._slot, f'passing the {direction} "{end.name}"')

    def new_output(self) -> Array:
        """Return an array that this output can be written into directly, if it can at all."""
        factory = self._importers[MemorySource.MALLOC]
        if factory is None or (factory.id == HOST_FACTORY_ID and not self._own.imports):
            return np.empty(self._info.shape, self._info.dtype.numpy)
        return aligned_array(self._info, factory.alignment)

    def resolve(
        self, buffer: Buffer | None, stale: dict[Callable[[], None], None], veto: str
    ) -> Transfer:
        """Import the buffer if possible, else fall back. Add to `stale` the workloads to rebind."""
        reason = self._obstacle or veto
        if not reason and buffer is not None:
            reason = self._import(buffer, stale)
        if not reason:
            return self._imported
        if self._tree is not self._own:
            self._switch(self._own, stale)
        return self._copied(reason)

    def fill(self, buffer: Buffer) -> None:
        """Copy an input in, unless it was imported."""
        if self._tree is self._own:
            # The slot may be a view inside an output, which has a tree of its own for this run.
            tree = self._table.trees[self._root]
            tree.map(tree.guarded)
            values = np.asarray(on_host(buffer), self._info.dtype.numpy, order="C")
            self._table.write(self._slot, values)
            tree.unmap()

    def park(self) -> None:
        """Hand a host buffer that stays imported to the caller: map it until its next run."""
        if self._stays:
            self._tree.map(self._mapped_root + self._tree.guarded)

    def drain(self, buffer: Buffer | None) -> Any:
        """Return an output's buffer, complete. With none given, make one of the output's shape."""
        if buffer is not None and self._tree is not self._own:
            memory = memory_of(buffer)
            if self._mapped_root and not self._stays:
                # Only a map guarantees that the backend's writes have reached host memory.
                self._tree.map(self._mapped_root)
                self._tree.unmap()
            return memory
        dtype = self._info.dtype.numpy
        target = None if buffer is None else memory_of(buffer)
        if isinstance(target, np.ndarray) and not _flaw(target):
            self._table.read(self._slot, target)
            return target
        values = np.empty(self._table.handles[self._slot].shape, dtype)
        self._table.read(self._slot, values)
        if target is None:
            return values
        store(values, target)
        return target

    def close(self) -> None:
        """Let go of the caller's buffers."""
        _release([*self._passing.values(), *self._kept.values()])

    def _import(self, buffer: Buffer, stale: dict[Callable[[], None], None]) -> str:
        """Switch to the buffer and return "", or return why not."""
        if self._import_descriptor(buffer, stale):
            return ""
        memory: Any = memory_of(buffer)
        is_host = isinstance(memory, np.ndarray)
        source = MemorySource.MALLOC if is_host else MemorySource.DEVICE
        factory = self._importers[source]
        if factory is None:
            return f"{self._slot.factory} cannot import {'host' if is_host else 'device'} memory"
        if is_host and (flaw := _flaw(memory)):
            return flaw
        if memory.shape != self._root.tensor.info.shape:
            if not memory.flags.c_contiguous:
                return "it is not dense"
            memory = memory.reshape(self._root.tensor.info.shape)

        if isinstance(buffer, ImportedBuffer):
            tree = self._kept_tree(buffer, memory, source, factory)
        else:
            tree = self._passing_tree(memory, source, factory)
            if isinstance(tree, Tree):
                stale |= self._rebinds
        if isinstance(tree, str):
            return tree
        if tree is not self._tree:
            self._switch(tree, stale)
            self._stays = is_host and isinstance(buffer, ImportedBuffer)
            self._mapped_root = [self._root] if is_host and needs_mapping(factory) else []
        if is_host and not is_copyable(factory):
            self._table.lent[self._root] = memory
        return ""

    def _import_descriptor(self, buffer: Buffer, stale: dict[Callable[[], None], None]) -> bool:
        factory = self.descriptor_importer
        if not (factory and isinstance(buffer, ImportedBuffer) and buffer._descriptor):
            return False
        tree = self._kept_tree(buffer, buffer._descriptor, MemorySource.DMA_BUF, factory)
        if isinstance(tree, Tree) and tree is not self._tree:
            self._switch(tree, stale)
            self._mapped_root = []
        return isinstance(tree, Tree)

    def _passing_tree(
        self, memory: Any, source: MemorySource, factory: ITensorHandleFactory
    ) -> Tree | str:
        """Return the handles for a buffer that is here for one run, or why there are none."""
        if source not in self._passing:
            self._passing[source] = self._new_tree(factory)
        tree = self._passing[source]
        return _attach(tree, memory, source, factory) or tree

    def _kept_tree(
        self,
        buffer: ImportedBuffer,
        memory: Any,
        source: MemorySource,
        factory: ITensorHandleFactory,
    ) -> Tree | str:
        """Return the handles that a pre-imported buffer keeps, or why there are none."""
        key = weakref.ref(buffer), source
        if key in self._kept:
            self._kept[key].unmap()
            return self._kept[key]
        # Buffers that the caller has dropped go as new ones come.
        dead = [k for k, kept in self._kept.items() if k[0]() is None and kept is not self._tree]
        _release([self._kept.pop(k) for k in dead])
        tree = self._kept[key] = self._new_tree(factory)
        if refusal := _attach(tree, memory, source, factory):
            _release([self._kept.pop(key)])
        return refusal or tree

    def _new_tree(self, factory: ITensorHandleFactory) -> Tree:
        root = self._table.create(self._root, factory, managed=False)
        return self._table.grow(self._root, root, factory)

    def _switch(self, tree: Tree, stale: dict[Callable[[], None], None]) -> None:
        self._tree = self._table.trees[self._root] = tree
        self._table.handles.update(tree.handles)
        self._table.lent.pop(self._root, None)
        if tree is self._own and self._own_lent is not None:
            self._table.lent[self._root] = self._own_lent
        self._stays = False
        stale |= self._rebinds


def _attach(tree: Tree, memory: Any, source: MemorySource, factory: ITensorHandleFactory) -> str:
    """Have the tree import the memory and return "", or return why it will not."""
    if not tree.root.can_be_imported(memory, source):
        if source is MemorySource.MALLOC and memory.ctypes.data % factory.alignment:
            return f"it is not aligned to the {factory.alignment} bytes of {factory.id}"
        return f"{factory.id} refuses it"
    tree.root.import_memory(memory, source)
    refuser = tree.connect()
    return f"{refuser.factory}, which shares it, refuses it" if refuser else ""


def _release(trees: list[Tree]) -> None:
    with contextlib.ExitStack() as cleanup:
        for tree in trees:
            tree.release_with(cleanup, tree.handles)
            cleanup.callback(tree.unmap)


def _flaw(array: Array) -> str:
    """Say what keeps any backend from using the array where it lies."""
    flags = array.flags
    if not flags.c_contiguous:
        return "it is not dense"
    if not flags.aligned:
        return "it is not aligned to its elements"
    return "" if array.dtype.isnative else "its byte order is not the machine's"
