"""The makers of tensor handles, one for each kind of memory that a backend has."""

import abc
import enum
import operator
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from attrs import frozen

from nnplug_spec.graph import IConnectableLayer
from nnplug_spec.handles import ITensorHandle
from nnplug_spec.layers.movement import view_fits
from nnplug_spec.memory import (
    ICustomAllocator,
    IMemoryManager,
    IMemoryOptimizerStrategy,
    MemorySource,
)
from nnplug_spec.tensors import DataLayout, Shape, TensorInfo, dense_strides

FactoryId: TypeAlias = str

LEGACY_FACTORY_ID: Final[FactoryId] = "nnplug/Legacy"
"""Reserved: the backend's workload factory makes the handle."""

DEFERRED_FACTORY_ID: Final[FactoryId] = "nnplug/Deferred"
"""Reserved: the handle is chosen at each run, from the buffer that the caller passes."""

HOST_FACTORY_ID: Final[FactoryId] = "nnplug/Host"
"""Plain host memory. The host registers it, and backends that prefer it share tensors freely."""


class EdgeStrategy(enum.Enum):
    """How a tensor gets from the layer that writes it to a layer that reads it."""

    UNDEFINED = "Undefined"
    DIRECT_COMPATIBILITY = "DirectCompatibility"
    EXPORT_TO_TARGET = "ExportToTarget"
    COPY_TO_TARGET = "CopyToTarget"


class CapabilityClass(enum.Enum):
    """What the planner asks a factory about a layer."""

    PADDING_REQUIRED = 1
    """The layer needs room around its tensors: no imports, no exports, no inner-axis views."""

    FALLBACK_IMPORT_DISABLED = 2
    """Use this factory at the network's ends only, not to share tensors between backends."""


@frozen
class Capability:
    """A factory's answer about one `CapabilityClass`."""

    capability_class: CapabilityClass
    value: bool


class ITensorHandleFactory(abc.ABC):
    """Makes handles in one kind of memory, and tells the planner what they can do.

    Set `id` and implement `create_tensor_handle`. A fresh factory is made for each plan, for that
    plan's constants, and for each execution context, so keep the constructor cheap. Constants
    outlive the contexts, and so their memory managers.
    """

    id: FactoryId
    """Unique among all backends: by custom `Vendor/Name`."""

    allocator: ICustomAllocator | None = None
    """Where arenas come from. With none, a factory that imports `MALLOC` gets an arena in host
    memory, and otherwise each handle allocates for itself."""

    memory_strategy: IMemoryOptimizerStrategy | None = None
    """How to pack the arena, instead of the host's way."""

    alignment: int = 64
    """The bytes to which blocks, arena offsets and imports from other backends are aligned."""

    capacity_bytes: int | None = None
    """How much of this memory there is. The host plans within it, and has further runs wait."""

    largest_block_bytes: int | None = None
    """The most that one allocation may ask for. The host then splits the arena."""

    supports_map_unmap: bool = True
    """Whether handles implement `map` and `unmap`."""

    supports_copy: bool = False
    """Whether handles that cannot be mapped implement `copy_in_from` and `copy_out_to`."""

    coherent: bool = False
    """Whether `map` and `unmap` move nothing and wait for nothing, so plans may leave them out."""

    supports_sub_tensors: bool = False
    """Whether Splitter, Concat and Reshape may become views, made with `ITensorHandle.view`."""

    supports_in_place_computation: bool = False
    """Whether a layer that is `Accepted` as `in_place` may overwrite an input not read later."""

    import_flags: MemorySource = MemorySource.UNDEFINED
    """What unmanaged handles can import."""

    export_flags: MemorySource = MemorySource.UNDEFINED
    """What handles can export."""

    def __init__(self, backend: Any = None) -> None:
        self.backend = backend

    @abc.abstractmethod
    def create_tensor_handle(
        self, info: TensorInfo, *, layout: DataLayout | None = None, managed: bool = True
    ) -> ITensorHandle:
        """Return a handle with no memory yet. One that is not `managed` will import its memory."""

    def accepts_sub_tensor(self, parent: Shape, shape: Shape, origin: Shape) -> bool:
        """Whether `create_sub_tensor_handle` gives this view. By default, any that fits."""
        return self.supports_sub_tensors and view_fits(parent, shape, origin)

    def create_sub_tensor_handle(
        self, parent: ITensorHandle, shape: Shape, origin: Shape
    ) -> ITensorHandle | None:
        """Return a handle on a box inside `parent`, or None where `accepts_sub_tensor` says no.

        Plans are made before any handle exists, so refuse a view there, not here alone.
        """
        if not self.accepts_sub_tensor(parent.shape, shape, origin):
            return None
        offset = sum(map(operator.mul, origin, parent.strides))
        return parent.view(parent.info.with_shape(shape), offset, parent.strides)

    def create_alias_handle(self, parent: ITensorHandle, info: TensorInfo) -> ITensorHandle:
        """Return a handle that reads all of a dense `parent` as another tensor."""
        return parent.view(info, 0, dense_strides(info.shape, info.dtype.numpy.itemsize))

    def get_capabilities(
        self,
        layer: IConnectableLayer,
        connected_layer: IConnectableLayer | None,
        capability_class: CapabilityClass,
    ) -> Sequence[Capability]:
        """Answer for the tensor between `layer` and `connected_layer`. By default, with nothing.

        There is no connected layer at the network's ends. Either may be another backend's, and of
        a class that a later version brought. Report nothing for a `capability_class` that you do
        not know.
        """
        return ()


class ITensorHandleFactoryRegistry(abc.ABC):
    """The factories of one plan or one execution context. The host implements it."""

    @abc.abstractmethod
    def register_factory(self, factory: ITensorHandleFactory) -> None:
        """Add a factory. A duplicate or reserved id is an error."""

    @abc.abstractmethod
    def register_copy_and_import_pair(self, copy_id: FactoryId, import_id: FactoryId) -> None:
        """Let `import_id` stand in for `copy_id` when a caller's buffer can be imported."""

    @abc.abstractmethod
    def register_memory_manager(self, manager: IMemoryManager) -> None:
        """Have the manager acquired and released with the execution context."""

    @abc.abstractmethod
    def get(
        self, factory_id: FactoryId, source: MemorySource | None = None
    ) -> ITensorHandleFactory | None:
        """Return the factory, or None if it is unknown or cannot import from `source`."""

    @abc.abstractmethod
    def resolve(self, factory_id: FactoryId) -> ITensorHandleFactory:
        """Return the factory, or raise `TensorHandleError`."""

    @abc.abstractmethod
    def get_matching_import_factory_id(self, copy_id: FactoryId) -> FactoryId | None:
        """Return the import factory last paired with this one."""

    @abc.abstractmethod
    def get_memory_manager(self, backend_id: str) -> IMemoryManager | None:
        """Return the backend's first memory manager. Only an execution context has any."""
