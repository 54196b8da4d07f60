"""The backend: one device, one OpenCL context, and a queue for each execution context."""

from collections.abc import Sequence

from nnplug_opencl.codegen.kernel import scratch_bytes
from nnplug_opencl.devices import choose_device, describe, open_context, shares_host_memory
from nnplug_opencl.factories import ClImportTensorHandleFactory, ClTensorHandleFactory
from nnplug_opencl.ids import FACTORY_ID, IMPORT_FACTORY_ID
from nnplug_opencl.launching.cpu_table import BatchedWorkloadFactory
from nnplug_opencl.launching.gpu_chains import ChainedWorkloadFactory
from nnplug_opencl.launching.queued import QueuedWorkloadFactory
from nnplug_opencl.layers import generate
from nnplug_opencl.limits import DeviceSupport, decline_large_scratch
from nnplug_opencl.memory import Stream
from nnplug_opencl.merging.cpu import merge_for_cpu
from nnplug_opencl.merging.gpu import merge
from nnplug_opencl.programs import Programs
from nnplug_opencl.support import GPU_FUSIONS, GPU_LAYER_SUPPORT
from nnplug_spec import (
    BackendSetup,
    Fusion,
    IBackendInternal,
    ILayerSupport,
    ITensorHandleFactoryRegistry,
    IWorkloadFactory,
    Node,
    OptimizationViews,
    SubgraphView,
)


class ClBackend(IBackendInternal):
    """Runs layers as OpenCL kernels. Of its members, only `context` and `device` are public."""

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        options = setup.options
        self.device = choose_device(options["device"])
        self.context = open_context(self.device)
        shares = options["share_host_memory"] and shares_host_memory(self.device)
        self.target = describe(
            self.device, options["kernels"], tf32=options["tf32"], shares_memory=shares
        )
        self._shares_host_memory = shares
        self._programs = Programs(self.context, self.target, setup.cache)

    @property
    def device_identity(self) -> str:
        device = self.device
        # Mali's driver version stays the same across updates. Its device version has the release.
        versions = f"{device.version.strip()}, driver {device.driver_version}"
        # Kernels are shaped by the cores, their cache and their extensions, which a VM may limit.
        target = self.target
        shape = f"{target.compute_units} compute units"
        if target.is_batched:
            features = " ".join(sorted(target.x86_features))
            shape += f", {target.cache_bytes >> 10} KiB of L2, {features}"
        return f"{device.name.strip()} ({device.platform.name}, {versions}, {shape})"

    @property
    def layer_support(self) -> ILayerSupport:
        rules = GPU_LAYER_SUPPORT if self.target.family == "gpu" else super().layer_support
        return DeviceSupport(rules, self.target)

    @property
    def fusions(self) -> Sequence[Fusion]:
        return GPU_FUSIONS if self.target.family == "gpu" else super().fusions

    def register_tensor_handle_factories(self, registry: ITensorHandleFactoryRegistry) -> None:
        stream = Stream(self.context)
        registry.register_factory(
            ClTensorHandleFactory(stream, self.target, self._shares_host_memory)
        )
        registry.register_factory(
            ClImportTensorHandleFactory(stream, self.target, self._shares_host_memory)
        )
        registry.register_copy_and_import_pair(FACTORY_ID, IMPORT_FACTORY_ID)
        registry.register_copy_and_import_pair(IMPORT_FACTORY_ID, IMPORT_FACTORY_ID)

    def create_workload_factory(self, registry: ITensorHandleFactoryRegistry) -> IWorkloadFactory:
        handles = registry.resolve(FACTORY_ID)
        assert isinstance(handles, ClTensorHandleFactory)
        queued = ChainedWorkloadFactory if self.target.is_chained else QueuedWorkloadFactory
        kind = BatchedWorkloadFactory if self.target.is_batched else queued
        return kind(handles.stream, handles.allocator, self.target, self._programs)

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        if (views := decline_large_scratch(subgraph, self.target)) is not None:
            return views
        if self.target.family == "cpu":
            return merge_for_cpu(subgraph, self.target)
        if self.target.holds_warp:
            return merge(subgraph, self.target)
        return super().optimize_subgraph_view(subgraph)

    def scratch_bytes(self, node: Node) -> int:
        return scratch_bytes(generate(node, self.target))
