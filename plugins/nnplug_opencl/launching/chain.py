"""Many kernels as the steps of one launch, which `chain.cl` walks."""

import struct
from collections.abc import Hashable, Sequence

import numpy as np
import pyopencl as cl
from attrs import evolve

from nnplug_opencl.codegen.kernel import ceil_div, read_source, round_up
from nnplug_opencl.codegen.program import STEP_GROUP, KernelSource, program_text
from nnplug_opencl.gpu.quads import instructions, ptx_level
from nnplug_opencl.gpu.tiling import GROUPS_IN_A_CHAIN
from nnplug_opencl.launching.phases import Access, phases
from nnplug_opencl.launching.workloads import Launch, Place
from nnplug_opencl.memory import ClMemory, Stream
from nnplug_opencl.programs import Programs
from nnplug_opencl.target import Target

OWN_PARAMETERS = 4
"""The kernel's parameters before the buffers, in pointers' worth."""

_LINE_WORDS = 32
_UNIT_SLOTS = 256
_ARGUMENT = np.dtype([("offset", "u8"), ("buffer", "u4"), ("early_bytes", "u4")])
_HEADER = [("function", "u2"), ("groups", "u2"), ("before", "u4")]
_MOST_EARLY_BYTES = 16 << 10
"""What a worker asks for of a constant. More would arrive after the wait, or push out the rest."""
_MOST_POOLED_BYTES = 1 << 20
"""Each buffer adds to the cost of a launch, so constants up to this size are copied into one."""

_HEAD_STEPS = 32
"""The device works on these while the host hands the driver all the buffers of the rest."""
_ALL_REGISTERS = " -cl-nv-maxrregcount=255"
"""Otherwise the compiler puts off reads, to leave registers for more workers than there are."""

_pack_range = struct.Struct("4I").pack


def owners(launch: Launch) -> set[Hashable]:
    """Return what the arguments belong to. Each of these may lie in a buffer of its own."""

    def owner(argument: ClMemory | Place) -> Hashable:
        if _pooled_bytes(argument):
            return "pool"
        return (argument.tensor or launch) if isinstance(argument, Place) else argument

    return set(map(owner, launch.arguments))


class Chain:
    """The table of some launches, and the range of it that has been asked for but not enqueued."""

    def __init__(
        self,
        stream: Stream,
        launches: Sequence[Launch],
        programs: Programs,
        target: Target,
        is_first: bool,
    ) -> None:
        self.stream = stream
        self.start = self.end = 0
        self._memories: dict[tuple[int, int], ClMemory] = {}
        self._extents: dict[tuple[int, int], tuple[int, bool]] = {}
        self._sent = b""
        self._is_stale = True
        self._bank = 0
        self._pool = _Pool(stream, launches)
        self._capacity = len(set().union(*map(owners, launches)))

        sources = list({launch.source.name: launch.source for launch in launches}.values())
        numbers = {source.name: number for number, source in enumerate(sources)}
        width = max(len(launch.arguments) for launch in launches)
        self._table = np.zeros(len(launches), [*_HEADER, ("arguments", _ARGUMENT, (width,))])
        self._table["function"] = [numbers[launch.source.name] for launch in launches]
        self._table["groups"] = [launch.global_size[0] // STEP_GROUP for launch in launches]
        workers = min(GROUPS_IN_A_CHAIN * target.compute_units, int(self._table["groups"].max()))
        self._sizes = (workers * STEP_GROUP,), (STEP_GROUP,)
        for step, launch in enumerate(launches):
            for index in launch.source.streamed:
                size = min(_constant_bytes(launch.arguments[index]), _MOST_EARLY_BYTES * workers)
                self._table["arguments"]["early_bytes"][step, index] = size

        text = _text(sources, target, len(launches), width, self._capacity)
        options = _ALL_REGISTERS if ptx_level(target) else ""
        self._kernel, self._head_kernel = (
            programs.standalone_kernel(text, "run_chain", options) for _ in range(2)
        )
        is_dear = self._capacity > _HEAD_STEPS and len(launches) > 2 * _HEAD_STEPS
        self.head = _HEAD_STEPS if is_first and is_dear else 0
        """A range that ends within so many steps is launched apart, with only its own buffers."""
        banks = np.zeros((2, _UNIT_SLOTS + (2 + len(launches)) * _LINE_WORDS), np.uint32)
        self._banks = cl.Buffer(stream.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=banks)
        self._steps = cl.Buffer(stream.context, cl.mem_flags.READ_ONLY, self._table.nbytes)
        for kernel in self._kernel, self._head_kernel:
            kernel.set_arg(0, self._steps)
            kernel.set_arg(1, self._banks)

    def declare(self, step: int, argument: int, size: int, *, writes: bool) -> None:
        """Say how many bytes an argument spans. Each that is not a constant must be declared."""
        self._extents[step, argument] = size, writes

    def point(self, step: int, argument: int, memory: ClMemory, offset: int) -> None:
        """Set one argument of a step."""
        place = step, argument
        self._memories[place], offset = self._pool.take(place, memory, offset)
        self._table["arguments"]["offset"][place] = offset
        self._is_stale = True

    def enqueue(self) -> None:
        """Launch the range."""
        kernel = self._head_kernel if self.end <= self.head else self._kernel
        kernel.set_arg(2, _pack_range(self.start, self.end, self._bank, 0))
        self.start = self.end = 0
        if self._is_stale:
            self._send_table()
        cl.enqueue_nd_range_kernel(self.stream.queue, kernel, *self._sizes)
        self._bank ^= 1

    def _send_table(self) -> None:
        # Buffers are arguments, not addresses, so that the driver knows that they are in use.
        slots: dict[cl.Buffer, int] = {}
        numbers = self._table["arguments"]["buffer"]
        for place, memory in sorted(self._memories.items()):
            numbers[place] = slots.setdefault(memory.buffer, len(slots))
        early = int(numbers[: self.head].max(initial=0)) + 1
        for slot, buffer in enumerate([*slots, *[None] * (self._capacity - len(slots))]):
            self._kernel.set_arg(3 + slot, buffer)
            self._head_kernel.set_arg(3 + slot, buffer if slot < early else None)
        if self._table.tobytes() != self._sent:
            self._find_phases()
            cl.enqueue_copy(self.stream.queue, self._steps, self._table.view(np.uint8))
            self._sent = self._table.tobytes()
        self._is_stale = False

    def _find_phases(self) -> None:
        steps: list[list[Access]] = [[] for _ in self._table]
        for (step, argument), (size, writes) in self._extents.items():
            if (step, argument) in self._memories:
                offset, slot, _ = self._table["arguments"][step, argument].item()
                steps[step].append(Access(slot, offset, offset + size, writes))
        for phase in phases(steps):
            groups = self._table["groups"][phase]
            self._table["before"][phase] = groups.cumsum() - groups


class _Pool:
    """One buffer with room for a copy of each small constant of some launches."""

    def __init__(self, stream: Stream, launches: Sequence[Launch]) -> None:
        self._stream = stream
        self._spans: dict[tuple[int, int], tuple[int, int]] = {}
        starts: dict[ClMemory | Place, int] = {}
        end = 0
        for step, launch in enumerate(launches):
            for index, argument in enumerate(launch.arguments):
                if size := _pooled_bytes(argument):
                    if argument not in starts:
                        starts[argument], end = end, end + round_up(size, 4 * _LINE_WORDS)
                    self._spans[step, index] = starts[argument], size
        buffer = cl.Buffer(stream.context, cl.mem_flags.READ_ONLY, max(end, 1))
        self._memory = ClMemory(stream.context, buffer)

    def take(self, place: tuple[int, int], memory: ClMemory, offset: int) -> tuple[ClMemory, int]:
        """Copy an argument in if it has room here. Return where kernels will find it."""
        if place not in self._spans:
            return memory, offset
        start, size = self._spans[place]
        queue, pool = self._stream.queue, self._memory.buffer
        cl.enqueue_copy(
            queue, pool, memory.buffer, byte_count=size, src_offset=offset, dst_offset=start
        )
        return self._memory, start


def _constant_bytes(argument: ClMemory | Place) -> int:
    if isinstance(argument, ClMemory):
        return argument.buffer.size
    tensor = argument.tensor
    return tensor.info.nbytes - argument.start if tensor and tensor.is_constant else 0


def _pooled_bytes(argument: ClMemory | Place) -> int:
    size = _constant_bytes(argument)
    return size if size <= _MOST_POOLED_BYTES else 0


def _text(
    sources: Sequence[KernelSource], target: Target, steps: int, width: int, buffers: int
) -> str:
    calls = []
    for number, source in enumerate(sources):
        pointers = [f"({kind})pointers[{n}]" for n, kind in enumerate(source.pointer_types)]
        arguments = ", ".join([*pointers, "local_memory", "group"])
        calls.append(f"case {number}: {source.name}({arguments}); break;")
    defines = {
        "GROUP": STEP_GROUP,
        "STEP_COUNT": steps,
        "MOST_ARGUMENTS": width,
        "LINE_WORDS": _LINE_WORDS,
        "UNIT_SLOTS": _UNIT_SLOTS,
        "LOCAL_QUADS": max(ceil_div(max(source.local_bytes for source in sources), 16), 1),
        "BUFFERS": buffers,
        "PARAMETERS": ", ".join(f"global char *buffer{n}" for n in range(buffers)),
        "LIST_BUFFERS": " ".join(f"buffers[{n}] = buffer{n};" for n in range(buffers)),
        "CALLS": " \\\n".join(calls),
    }
    macros = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    walker = macros + read_source(__package__, "chain.cl")
    functions = [evolve(source, text=source.step or "") for source in sources]
    return program_text([*functions, KernelSource("run_chain", walker, instructions(target), ())])
