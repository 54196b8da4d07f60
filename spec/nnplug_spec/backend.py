"""The backend itself. One method is required; every other has a default that works."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

from attrs import field, frozen

from nnplug_spec.errors import DeclarationError
from nnplug_spec.factories import FactoryId, ITensorHandleFactoryRegistry
from nnplug_spec.graph import Node
from nnplug_spec.memory import IMemoryManager
from nnplug_spec.services import ICompileCache, IOnnxExporter
from nnplug_spec.subgraphs import Fusion, OptimizationViews, SubgraphView
from nnplug_spec.support import ILayerSupport
from nnplug_spec.version import BackendVersion
from nnplug_spec.workloads import IWorkloadFactory

if TYPE_CHECKING:
    from nnplug_spec.declaration import BackendDeclaration


@frozen(kw_only=True)
class BackendCapabilities:
    """Facts about a backend that affect placement."""

    dynamic_shapes: bool = False
    """It takes `DynamicTensorHandle`s, whose shapes depend on data.

    Those may turn out empty, so only such a backend is offered any tensor with no elements.
    """

    min_partition_layers: int = 1
    """The smallest partition that is worth its transfers. Smaller ones go to the next backend."""

    may_decline: bool = False
    """Its rules say only what is worth offering to an engine, which has the last word.

    `nnplug check` then counts a layer that it gives back as declined, and not as a failure.
    """

    def __attrs_post_init__(self) -> None:
        if not isinstance(least := self.min_partition_layers, int) or least < 1:
            raise DeclarationError(f"min_partition_layers must be 1 or more, not {least!r}.")


@frozen(kw_only=True)
class BackendSetup:
    """What the host hands a backend as it creates it."""

    declaration: "BackendDeclaration"
    options: Mapping[str, Any] = field(factory=dict)
    """A value for each declared `Option`: the user's, or else the default."""
    cache: ICompileCache
    onnx: IOnnxExporter
    offline: bool = False
    """True while a bundle is compiled. The backend may then go on without its device.

    It describes the device from its options, makes workloads as usual, and raises
    `BackendUnavailableError` when one is executed or a run's tensor is copied.
    """


class IBackendContext:
    """Callbacks for each network that runs layers on the backend. Every method is optional.

    Once `before_load_network` has returned, both unload calls follow, even if loading fails.
    """

    def before_load_network(self, network_id: int) -> None:
        """The network's first workloads are about to be made."""

    def after_load_network(self, network_id: int) -> None:
        """The network is ready to run."""

    def before_unload_network(self, network_id: int) -> None:
        """The network's workloads and handles are about to go."""

    def after_unload_network(self, network_id: int) -> None:
        """The network's workloads, handles and shared values are gone."""


class IBackendInternal(abc.ABC):
    """A backend. A runtime makes one for each set of options, and shares it among its networks.

    Open the device in the constructor, and raise `BackendUnavailableError` if there is none.
    Networks may load at the same time, so any method may be in several threads at once.
    """

    def __init__(self, setup: BackendSetup) -> None:
        self.setup = setup

    @abc.abstractmethod
    def create_workload_factory(self, registry: ITensorHandleFactoryRegistry) -> IWorkloadFactory:
        """Start an execution context, whose factories and memory manager are in `registry`."""

    @property
    @final
    def id(self) -> str:
        """The declared id."""
        return self.setup.declaration.id

    @property
    @final
    def api_version(self) -> BackendVersion:
        """The declared version."""
        return self.setup.declaration.api_version

    @property
    def device_identity(self) -> str:
        """The device and its driver, shown to users and part of each cache key. By default, ""."""
        return ""

    @property
    def layer_support(self) -> ILayerSupport:
        """By default, as declared. Override it where the answer depends on the device."""
        return self.setup.declaration.layer_support

    @property
    def fusions(self) -> Sequence[Fusion]:
        """By default, as declared."""
        return self.setup.declaration.fusions

    @property
    def capabilities(self) -> BackendCapabilities:
        """By default, as declared."""
        return self.setup.declaration.capabilities

    @property
    def handle_factory_preferences(self) -> Sequence[FactoryId]:
        """The factories whose handles the workloads take, best first. By default, as declared."""
        declared = self.setup.declaration.tensor_handle_factories
        return [factory if isinstance(factory, str) else factory.id for factory in declared]

    @property
    @final
    def supports_tensor_allocator_api(self) -> bool:
        """False for a backend with no factories, whose handles are Legacy."""
        return bool(self.handle_factory_preferences)

    def register_tensor_handle_factories(self, registry: ITensorHandleFactoryRegistry) -> None:
        """Fill a new plan's or context's registry. By default, with each declared class."""
        for factory in self.setup.declaration.tensor_handle_factories:
            if not isinstance(factory, str):
                registry.register_factory(factory(self))

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        """Compile, rewrite or give back parts of a partition. By default, all is untouched."""
        return OptimizationViews().add_untouched(subgraph)

    def scratch_bytes(self, node: Node) -> int:
        """The working memory that the node's workload wants from the arena. By default, none."""
        return 0

    def weight_bytes(self, node: Node) -> int | None:
        """What the node keeps in the first factory's memory, for all contexts, such as a program.

        It is asked only if that factory states a limit. By default None, which counts each of the
        constants that its layers read.
        """
        return None

    def create_memory_manager(self) -> IMemoryManager | None:
        """Called for each execution context. By default, there is none."""
        return None

    def create_backend_context(self) -> IBackendContext | None:
        """Called once. By default, there is none."""
        return None

    def close(self) -> None:  # noqa: B027
        """Close the device. All the backend's networks are gone by now. By default, nothing."""
