"""What the ways of running kernels have in common: preparing a layer, and finding its memory."""

import abc
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import pyopencl as cl
from attrs import define, evolve, field, frozen

from nnplug_opencl.codegen.kernel import Kernel, Packed, Part, Scratch
from nnplug_opencl.codegen.program import KernelSource, render
from nnplug_opencl.devices import require_unforked
from nnplug_opencl.layers import generate
from nnplug_opencl.memory import ClAllocator, ClMemory, Stream
from nnplug_opencl.programs import Programs
from nnplug_opencl.target import VECTOR_ALIGNMENT, Target
from nnplug_spec import (
    Array,
    IBackendProfilingContext,
    IWorkload,
    IWorkloadFactory,
    Layer,
    Tensor,
    WorkloadInfo,
)

_LARGE_CONSTANT_BYTES = 16 << 10


@frozen
class Place:
    """`start` bytes into a tensor, or with none into the layer's scratch."""

    tensor: Tensor | None
    start: int


@frozen(eq=False)
class Launch:
    """One kernel of a layer, with its packed constants on the device. Contexts share it."""

    source: KernelSource
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    arguments: tuple[ClMemory | Place, ...]


@define
class _Use:
    """Where a workload last found a tensor, or its scratch, and the arguments that point there."""

    tensor: Tensor | None
    place: tuple[ClMemory, int] | None = None
    arguments: list[tuple[int, int, int]] = field(factory=list)
    """The launch, the argument's position, and the bytes into the tensor."""


class ClWorkload(IWorkload):
    """A layer's launches. They get their arguments once their kernels are built."""

    def __init__(self, launches: Sequence[Launch], info: WorkloadInfo) -> None:
        self.launches = launches
        self.events: Sequence[cl.Event] = ()
        """Those of the last `execute`, if it was profiled."""
        self._info = info
        self._movable: list[_Use] = []
        # Asking for a constant's handle uploads it, so do that while loading.
        for _, _, argument in self._arguments():
            if isinstance(argument, Place) and argument.tensor is not None:
                info.handle(argument.tensor)

    def rebind(self, info: WorkloadInfo) -> None:
        self._info = info
        for use in self._movable:
            self._follow(use)

    def bind(self) -> None:
        """Set every argument."""
        uses: dict[Tensor | None, _Use] = {}
        for launch, index, argument in self._arguments():
            if isinstance(argument, ClMemory):
                self._set_argument(launch, index, argument, None)
            else:
                use = uses.setdefault(argument.tensor, _Use(argument.tensor))
                use.arguments.append((launch, index, argument.start))
        for use in uses.values():
            self._follow(use)
        self._movable = [use for use in uses.values() if use.tensor and not use.tensor.is_constant]

    def device_seconds(self) -> float | None:
        """Return how long the last `execute` took, if it was profiled."""
        if not self.events:
            return None
        return 1e-9 * sum(int(e.profile.end - e.profile.start) for e in self.events)

    @abc.abstractmethod
    def _set_argument(self, launch: int, index: int, memory: ClMemory, offset: int | None) -> None:
        """Point an argument at some memory. Packed data has no offset."""

    def _arguments(self) -> Iterator[tuple[int, int, ClMemory | Place]]:
        for number, launch in enumerate(self.launches):
            for index, argument in enumerate(launch.arguments):
                yield number, index, argument

    def _follow(self, use: _Use) -> None:
        """Point a tensor's arguments at its memory, if that has moved."""
        handle = self._info.scratch if use.tensor is None else self._info.handle(use.tensor)
        assert handle is not None
        # A handle at the network's ends may get its memory only with the first run.
        if handle.has_memory and (place := (handle.memory, handle.offset)) != use.place:
            memory, offset = use.place = place
            for launch, index, start in use.arguments:
                self._set_argument(launch, index, memory, offset + start)


_W = TypeVar("_W", bound=ClWorkload)


class ClWorkloadFactory(IWorkloadFactory, Generic[_W]):
    """Makes one execution context's workloads, and builds their kernels together."""

    def __init__(
        self, stream: Stream, allocator: ClAllocator, target: Target, programs: Programs
    ) -> None:
        self.stream = stream
        self.is_profiled = False
        self._allocator = allocator
        self._target = target
        self._programs = programs
        self._unbuilt: list[_W] = []
        self._built: list[_W] = []
        """Kept until the end, since kernels in flight read their packed constants."""

    def create_workload(self, layer: Layer, info: WorkloadInfo) -> _W:
        require_unforked()
        node, target = info.node, self._target
        handles = {t: info.handle(t) for t in node.inputs + node.outputs if not t.is_constant}
        views = {
            tensor: tuple(stride // tensor.dtype.numpy.itemsize for stride in handle.strides)
            for tensor, handle in handles.items()
            if not handle.is_dense
        }
        if target.compute_capability:
            offsets = [handle.offset for handle in (*handles.values(), info.scratch) if handle]
            target = evolve(target, aligned=not any(n % VECTOR_ALIGNMENT for n in offsets))

        def prepare() -> list[Launch]:
            return [self._prepare(kernel, info) for kernel in generate(node, target, views)]

        workload = self._workload(info.shared((target, *views.items()), prepare), info)
        self._unbuilt.append(workload)
        return workload

    def after_workloads_created(self) -> None:
        """Build all their kernels as one program, and set the arguments."""
        workloads, self._unbuilt = self._unbuilt, []
        if workloads:
            self._build(workloads)
            for workload in workloads:
                workload.bind()
            self._built += workloads

    def synchronize(self) -> None:
        self.stream.finish()

    def create_profiling_context(self) -> IBackendProfilingContext:
        """Time the workloads that are made from now on."""
        self.stream.enable_profiling()
        self.is_profiled = True
        return _ProfilingContext()

    def close(self) -> None:
        self._unbuilt, self._built = [], []

    @abc.abstractmethod
    def _workload(self, launches: Sequence[Launch], info: WorkloadInfo) -> _W:
        """Make a workload that has no kernels yet."""

    @abc.abstractmethod
    def _build(self, workloads: Sequence[_W]) -> None:
        """Give these workloads their kernels."""

    def _prepare(self, kernel: Kernel, info: WorkloadInfo) -> Launch:
        arguments: list[ClMemory | Place] = []
        for argument in kernel.arguments.values():
            match argument:
                case Packed():
                    arguments.append(self._store(argument, info))
                case Scratch():
                    arguments.append(Place(None, argument.offset))
                case Part(tensor, start):
                    arguments.append(Place(tensor, start * tensor.dtype.numpy.itemsize))
                case Tensor(value=np.ndarray() as value) if self._reads_in_place(value):
                    arguments.append(ClMemory(self.stream.context, value))
                case Tensor():
                    arguments.append(Place(argument, 0))
        source = render(kernel, self._target)
        return Launch(source, kernel.global_size, kernel.local_size, tuple(arguments))

    def _store(self, packed: Packed, info: WorkloadInfo) -> ClMemory:
        def store() -> ClMemory:
            return self._allocator.store(packed.make())

        if packed.weights is None:
            return store()
        return info.packed([packed.weights], packed.layout, store)

    def _reads_in_place(self, constant: Array) -> bool:
        """Whether to spare a copy of, say, an embedding table. Small ones gain from alignment."""
        return self._target.is_batched and constant.nbytes >= _LARGE_CONSTANT_BYTES


class _ProfilingContext(IBackendProfilingContext):
    def device_seconds(self, workload: IWorkload) -> float | None:
        return workload.device_seconds() if isinstance(workload, ClWorkload) else None
