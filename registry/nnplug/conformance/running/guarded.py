"""A network bound to memory that is laid out for inspection.

The host's own planner and execution context do the work, so it suits any kind of backend.
Only the memory differs, in a copy of the plan: no bytes are reused, and each tensor lies between
guard bytes.
"""

import contextlib
from collections.abc import Iterator
from typing import Final, Self

import numpy as np
from attrs import evolve, frozen

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import CaseFailedError, Feed, InapplicableError, Kind, Probe, Trial
from nnplug.execution.constants import Constants
from nnplug.execution.context import ExecutionContext
from nnplug.isolation.serving import heartbeat
from nnplug.pipeline import make_plan
from nnplug.plan.arenas import Arena, MemoryPlan
from nnplug.plan.routes import Slot
from nnplug.plan.storage import Alias, SubTensor
from nnplug.planning.settings import Optimizations, Settings
from nnplug.plugins.backend import release_resources
from nnplug.plugins.factory_registry import BackendFactories, is_copyable
from nnplug_spec import Array, DataType, Graph, Quantization, Tensor, TensorInfo

GUARD_BYTES: Final = 256

POISONS: Final = (0xFF, 0x5B, 0xA6)
"""What memory holds before a run, in turn. The first is NaN in every float type."""

_NO_SHARING: Final = Optimizations(
    imports=False, exports=False, views=False, in_place=False, reuse=False
)


@frozen
class _Frame:
    """A larger tensor that a slot is a view of."""

    link: SubTensor
    box: tuple[slice, ...]


class GuardedContext(ExecutionContext):
    """Runs a graph on poisoned memory, and fails if anything but its results has changed."""

    def __init__(self, graph: Graph, settings: Settings, probe: Probe = Probe.DENSE) -> None:
        apart = evolve(_NO_SHARING, fusion=settings.optimizations.fusion)
        plan, backends = make_plan(graph, evolve(settings, optimizations=apart))
        self.plan = plan
        self._registry = BackendFactories(backends)
        self._given = {end.name: end.slot for end in plan.inputs if end.slot}
        self._frames: dict[Slot, _Frame] = {}
        self._aliases: dict[Slot, Alias] = {}
        self._wholes: dict[Slot, Arena] = {}
        if probe is Probe.IN_PLACE:
            self._overlay()
        elif probe is not Probe.DENSE:
            self._frame(gaps=probe is Probe.STRIDED)
        memory = MemoryPlan(
            tuple(map(self._guarded, plan.memory.arenas)), tuple(self._roots(plan.memory.unpooled))
        )
        arenas = [slot for arena in memory.arenas for slot in arena.offsets]
        self._tensors = [slot for slot in (*arenas, *memory.unpooled) if slot not in self._wholes]
        views = {slot: frame.link for slot, frame in self._frames.items()}
        storage = plan.storage.with_links({**views, **self._aliases})
        # With no inputs or outputs, a run only walks the steps. `execute` and `read` move data.
        self._own_constants = Constants(backends)
        bare = evolve(plan, inputs=(), outputs=(), memory=memory, storage=storage)
        super().__init__(bare, backends, self._own_constants, settings.limits)

    @classmethod
    def of(cls, tested: BackendUnderTest, trial: Trial, probe: Probe) -> Self:
        """Bind a trial to the backend under test."""
        heartbeat()
        # The last resort is for the layers that the host adds to a backend's rewrite.
        reference, pins = tested.oracle.reference.backend, tested.pins(trial)
        settings = Settings(
            preferred=(tested.backend,), last_resort=reference, pins=pins, on_answer=tested.hear
        )
        return cls(trial.graph, settings, probe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(release_resources, self.plan.owner, self._backends.values())
            stack.callback(self._own_constants.close)
            self.close()

    def execute(self, feed: Feed, poison: int) -> None:
        """Run once. Afterwards `read` gives any tensor of the plan."""
        for slot in (*self._wholes, *self._tensors):
            if slot.tensor.info.size:
                self._write(slot, poisoned(slot.tensor.info, poison))
        for name, slot in self._given.items():
            values = feed[name]
            if frame := self._frames.get(slot):
                slot, values = frame.link.parent, poisoned(frame.link.parent.tensor.info, poison)
                values[frame.box] = feed[name]
            self._write(slot, values)
        self.run([], {})

    def inspect(self, feed: Feed, poison: int) -> None:
        """Fail if the last run wrote outside its results."""
        for whole, arena in self._wholes.items():
            stray = self._read(whole).view(np.uint8) != poison
            spans = {s: (at, at + s.tensor.info.nbytes) for s, at in arena.offsets.items()}
            del spans[whole]
            for start, end in spans.values():
                stray[start:end] = False
            if stray.any():
                raise _overrun(np.flatnonzero(stray), spans)
        for slot, frame in self._frames.items():
            around = self._read(frame.link.parent)
            clean = poisoned(frame.link.parent.tensor.info, poison)
            around[frame.box] = clean[frame.box]
            if around.tobytes() != clean.tobytes():
                raise CaseFailedError(
                    Kind.OVERRUN,
                    f'"{slot.tensor.name}" is a view into a larger tensor, and elements outside '
                    "the view were written. Honour the handle's offset and strides",
                )
        overwritten = {alias.parent for alias in self._aliases.values()}
        for name, slot in self._given.items():
            if slot not in overwritten and self.read(slot.tensor).tobytes() != feed[name].tobytes():
                raise CaseFailedError(Kind.INPUT_CHANGED, f'the run changed its input "{name}"')

    def read(self, tensor: Tensor) -> Array:
        """Return what a tensor of the plan holds."""
        slot = self.plan.routes[tensor].home
        if frame := self._frames.get(slot):
            return self._read(frame.link.parent)[frame.box].copy()
        return self._read(slot)

    def _read(self, slot: Slot) -> Array:
        values = np.empty(self.table.handles[slot].shape, slot.tensor.dtype.numpy)
        with self.table.guard(slot, "copy_out_to"):
            self.table.read(slot, values)
        return values

    def _write(self, slot: Slot, values: Array) -> None:
        with self.table.guard(slot, "copy_in_from"):
            self.table.write(slot, values.copy())

    def _ends(self) -> list[Slot]:
        return [end.slot for end in self.plan.inputs + self.plan.outputs if end.slot]

    def _require_layers_as_given(self) -> None:
        if any(layer.runs_as is not layer.node for layer in self.plan.layers):
            raise InapplicableError("the backend compiles the layer, and so gets dense tensors")

    def _overlay(self) -> None:
        """Have the output share its bytes with an input: the last that the host might choose."""
        self._require_layers_as_given()
        output = self._ends()[-1]
        factory = self._registry.get(output.factory)
        if not (factory and factory.supports_in_place_computation):
            raise InapplicableError(f"{output.factory} does not support in-place computation")
        alike = [
            slot
            for slot in self._given.values()
            if (slot.tensor.shape, slot.tensor.dtype, slot.factory)
            == (output.tensor.shape, output.tensor.dtype, output.factory)
        ]
        if not (node := self.plan.layers[0].node).layer.elementwise:
            alike = [slot for slot in alike if slot.tensor is node.inputs[0]]  # The cache.
        if not alike or not (factory.allocator or is_copyable(factory)):
            raise InapplicableError("no input can share its bytes with the output")
        # Either operand may be overwritten. Choosing by size makes a replay choose the same.
        self._aliases[output] = Alias(alike[output.tensor.info.size % len(alike)])

    def _frame(self, *, gaps: bool) -> None:
        """Make each input and output a view, as a Splitter before or a Concat after would."""
        if gaps:
            self._require_layers_as_given()
        for index, slot in enumerate(self._ends()):
            factory, info = self._registry.get(slot.factory), slot.tensor.info
            if not (factory and info.rank and (factory.allocator or is_copyable(factory))):
                continue
            origin = tuple(int(axis == 0 or gaps) for axis in range(info.rank))
            # Each tensor gets strides of its own, in case a kernel applies one's to another.
            outer = tuple(
                n + at * (1 if 0 < axis < info.rank - 2 else 1 + index % 3)
                for axis, (n, at) in enumerate(zip(info.shape, origin, strict=True))
            )
            if info.quantization and info.quantization.per_channel:
                continue
            with self._registry.guard(factory.id, "accepts_sub_tensor"):
                accepts = factory.accepts_sub_tensor(outer, info.shape, origin)
            if accepts and factory.supports_sub_tensors:
                parent = evolve(slot, tensor=Tensor(slot.tensor.name, info.with_shape(outer)))
                box = tuple(slice(at, at + n) for at, n in zip(origin, info.shape, strict=True))
                self._frames[slot] = _Frame(SubTensor(parent, origin), box)
        if not self._frames:
            raise InapplicableError("its factory makes no such sub-tensors")

    def _roots(self, slots: tuple[Slot, ...]) -> Iterator[Slot]:
        for slot in slots:
            if slot not in self._aliases:
                yield self._frames[slot].link.parent if slot in self._frames else slot

    def _guarded(self, arena: Arena) -> Arena:
        """Spread the tensors out, and add a slot through which to see the whole arena."""
        offsets, end = {}, 0
        for slot in self._roots(tuple(arena.offsets)):
            offsets[slot] = -(-(end + GUARD_BYTES) // arena.alignment) * arena.alignment
            end = offsets[slot] + slot.tensor.info.nbytes
        size = end + GUARD_BYTES + -end % 8
        # The arena borrows a tensor's type, because a factory may support no other.
        like = min((slot.tensor for slot in offsets), key=lambda t: t.dtype is DataType.BOOLEAN)
        code = Quantization(1) if like.dtype.is_quantized else None
        tensor = Tensor("arena", TensorInfo([size // like.dtype.numpy.itemsize], like.dtype, code))
        whole = evolve(next(iter(offsets)), tensor=tensor)
        self._wholes[whole] = evolve(arena, size=size, offsets=offsets | {whole: 0})
        return self._wholes[whole]


def poisoned(info: TensorInfo, poison: int) -> Array:
    """Return a tensor whose every byte is `poison`."""
    return np.full(info.nbytes, poison, np.uint8).view(info.dtype.numpy).reshape(info.shape)


def _overrun(stray: Array, spans: dict[Slot, tuple[int, int]]) -> CaseFailedError:
    first = int(stray[0])
    slot = min(spans, key=lambda s: min(abs(first - spans[s][0]), abs(first - spans[s][1])))
    start, end = spans[slot]
    place = f"{first - end} past the end" if first >= end else f"{start - first} before the start"
    message = f'{len(stray)} guard bytes were overwritten, from {place} of "{slot.tensor.name}"'
    return CaseFailedError(Kind.OVERRUN, message, tensor=slot.tensor.name)
