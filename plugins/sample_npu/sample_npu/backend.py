"""The backend: it opens the device, compiles partitions and submits them."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from nnplug_spec import (
    BackendSetup,
    Error,
    IBackendInternal,
    IBackendProfilingContext,
    IDeviceResource,
    ITensorHandleFactoryRegistry,
    IWorkload,
    IWorkloadFactory,
    Layer,
    Node,
    OptimizationViews,
    PreCompiled,
    SubgraphView,
    WorkloadInfo,
)
from sample_npu.compiler import compile_part
from sample_npu.memory import ImportFactory, ImportHandle, PrivateFactory, PrivateHandle
from sample_npu.simulator.commands import FORMAT, Program
from sample_npu.simulator.core import CLOCK_HZ, Bytes
from sample_npu.simulator.device import Device, Job, Span
from sample_npu.simulator.heap import ALIGNMENT
from sample_npu.sram import cut


class NpuBackend(IBackendInternal):
    """Owns the device, which all of a runtime's networks share."""

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._sram_kib: int = setup.options["sram_kib"]
        if not 1 <= self._sram_kib <= 8192:
            raise Error(f"the option sram_kib takes 1 to 8192, not {self._sram_kib}")
        if not 1 <= (memory_kib := setup.options["memory_kib"]) <= 1 << 20:
            raise Error(f"the option memory_kib takes 1 to {1 << 20}, not {memory_kib}")
        self.device = Device(self._sram_kib * 1024, memory_kib * 1024)
        if not setup.offline:  # To compile a bundle, the options say enough about the NPU.
            self.device.require_attached()

    @property
    def device_identity(self) -> str:
        return f"simulated NPU, {self._sram_kib} KiB of SRAM, stream format {FORMAT}"

    def close(self) -> None:
        self.device.close()

    def register_tensor_handle_factories(self, registry: ITensorHandleFactoryRegistry) -> None:
        super().register_tensor_handle_factories(registry)
        registry.register_copy_and_import_pair(PrivateFactory.id, ImportFactory.id)

    def optimize_subgraph_view(self, subgraph: SubgraphView) -> OptimizationViews:
        views, sram = OptimizationViews(), self.device.sram_bytes
        for part, fits in cut(subgraph, sram):
            if fits:
                stream = self.setup.cache.get_or_build(part, partial(compile_part, part, sram))
                views.add_precompiled(part, Program.from_bytes(stream))
            else:
                views.add_failed(part, f"it does not fit in {self._sram_kib} KiB of SRAM")
        return views

    def weight_bytes(self, node: Node) -> int:
        assert isinstance(node.layer, PreCompiled), "every part that the backend keeps is compiled"
        return max(len(node.layer.payload.constants), 1)

    def create_workload_factory(self, registry: ITensorHandleFactoryRegistry) -> IWorkloadFactory:
        return NpuQueue(self.device)


class LoadedProgram(IDeviceResource):
    """A program whose weights take room in private memory, for as long as its plan is loaded."""

    def __init__(self, device: Device, program: Program) -> None:
        self.program = program
        self._device = device
        self._span = device.allocate(max(len(program.constants), 1), ALIGNMENT)

    def release(self) -> None:
        self._device.free(self._span)


class NpuQueue(IWorkloadFactory):
    """The jobs that one execution context has in flight."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.jobs: dict[IWorkload, Job] = {}
        self._profiler: NpuProfiler | None = None

    def create_workload(self, layer: Layer, info: WorkloadInfo) -> IWorkload:
        assert isinstance(layer, PreCompiled), "every part that the backend keeps is compiled"
        loaded = info.shared("program", lambda: LoadedProgram(self.device, layer.payload))
        return NpuWorkload(self, loaded.program, info)

    def create_profiling_context(self) -> IBackendProfilingContext:
        self._profiler = NpuProfiler()
        return self._profiler

    def synchronize(self) -> None:
        jobs, self.jobs = self.jobs, {}
        for workload, job in jobs.items():
            counters = job.result()
            if self._profiler:
                self._profiler.record(workload, counters)


class NpuWorkload(IWorkload):
    """One command stream, with the addresses of its inputs and outputs."""

    def __init__(self, queue: NpuQueue, program: Program, info: WorkloadInfo) -> None:
        self._queue = queue
        self._program = program
        self.rebind(info)

    def rebind(self, info: WorkloadInfo) -> None:
        self._ports: list[Span | Bytes] = []
        for handle in info.inputs + info.outputs:
            assert isinstance(handle, PrivateHandle | ImportHandle)
            self._ports.append(handle.port)

    def execute(self) -> None:
        self._queue.jobs[self] = self._queue.device.submit(self._program, self._ports)


class NpuProfiler(IBackendProfilingContext):
    """Adds up the counters of finished jobs."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._cycles: dict[IWorkload, int] = {}

    def record(self, workload: IWorkload, counters: Counter[str]) -> None:
        self._totals += counters
        self._cycles[workload] = counters["cycles"]

    def device_seconds(self, workload: IWorkload) -> float:
        return self._cycles[workload] / CLOCK_HZ

    def counters(self) -> Mapping[str, float]:
        return self._totals
