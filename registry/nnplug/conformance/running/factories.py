"""Testing whether a tensor handle factory does what it declares."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.cases import Probe
from nnplug.conformance.running.allocations import require_blocks_are_reclaimed
from nnplug.conformance.running.factory_under_test import FactoryUnderTest, require
from nnplug.execution.handles import aligned_array, host_array
from nnplug.planning.packing import validate
from nnplug.plugins.backend import Backend
from nnplug.plugins.factory_registry import is_copyable, is_import_only, is_reachable
from nnplug.plugins.guard import expect
from nnplug_spec import Array, ITensorHandle, ITensorHandleFactory, Shape, Supports, TensorInfo

_Test = Callable[[FactoryUnderTest], None]

_MALLOC: Final = spec.MemorySource.MALLOC
_PARENT: Final = (4, 3, 6, 16)
_BOXES: Final[tuple[tuple[Shape, Shape], ...]] = (
    ((2, 3, 6, 16), (1, 0, 0, 0)),
    ((1, 1, 2, 16), (3, 1, 3, 0)),
    ((1, 1, 1, 5), (1, 2, 1, 3)),
    ((4, 2, 6, 16), (0, 1, 0, 0)),
    ((4, 3, 6, 7), (0, 0, 0, 9)),
    ((2, 2, 3, 4), (1, 1, 2, 5)),
)
"""Shapes and origins within `_PARENT`: three that are dense, and three with gaps."""


def probes_for(factory: ITensorHandleFactory) -> list[Probe]:
    """The probes that a factory's declaration calls for."""
    return [probe for probe, (_, applies) in _PROBES.items() if applies(factory)]


def untried(factory: ITensorHandleFactory) -> Iterator[str]:
    """What a factory declares that no probe can try."""
    for verb, flags in (("import", factory.import_flags), ("export", factory.export_flags)):
        for source in flags & ~_MALLOC:
            yield f"{verb} of {source.name} memory: only host memory can be made here"
    if factory.allocator is None and not is_import_only(factory):
        yield "guard bytes around its tensors: with no allocator, each handle owns its memory"
    if not is_reachable(factory):
        yield "its handles' contents: the host can neither map, copy nor lend them"


def try_factory(
    backend: Backend, rules: Sequence[Supports], factory_id: spec.FactoryId, probe: Probe
) -> None:
    """Run one probe on a fresh instance of the factory, with the types that the rules claim."""
    with contextlib.ExitStack() as cleanup:
        _PROBES[probe][0](FactoryUnderTest(backend, rules, factory_id, cleanup))


def _copy(tested: FactoryUnderTest) -> None:
    for info in tested.infos():
        (first, held), (second, _) = tested.filled(info), tested.filled(info)
        for _ in range(2):
            values = tested.values(info)
            source = values.copy()
            second.copy_in_from(source)
            source[...] = tested.values(info)
            on_return = _visible_bytes(second)
            tested.synchronize()
            require(
                on_return == _visible_bytes(second),
                "copy_in_from returned before its bytes arrived. Another queue may read them next",
            )
            tested.require_holds(
                second,
                values,
                "copy_out_to does not give what copy_in_from got. Each must move every byte, and "
                "be done with the caller's array when it returns",
            )
        tested.require_holds(first, held, "filling one handle changed another")


def _visible_bytes(handle: ITensorHandle) -> bytes | None:
    """Read the memory directly, because the handle's methods may wait for a queued copy."""
    block = handle.memory if handle.has_memory else None
    return block.tobytes() if isinstance(block, np.ndarray) else None


def _map(tested: FactoryUnderTest) -> None:
    for info in tested.infos():
        handle, held = tested.filled(info)
        for blocking in (True, False, True):
            mapped = expect(handle.map() if blocking else handle.map(blocking=False), np.ndarray)
            if not blocking:
                tested.synchronize()
            require(
                (mapped.shape, mapped.dtype) == (info.shape, info.dtype.numpy),
                f"map gives {mapped.dtype}{list(mapped.shape)} for a tensor of {info}",
            )
            require(np.array_equal(mapped, held), f"map does not show what {info} holds")
            mapped[...] = held = tested.values(info)
            if tested.factory.coherent:
                problem = "it is declared coherent, yet a write to a mapped array needs an unmap"
                tested.require_holds(handle, held, problem)
            handle.unmap()
            tested.require_holds(handle, held, "a write to a mapped array is lost by unmap")
            held = tested.fill(handle)
            require(
                not tested.factory.coherent or np.array_equal(mapped, held),
                "it is declared coherent, yet a mapped array does not follow the tensor",
            )


def _arena(tested: FactoryUnderTest) -> None:
    factory, infos = tested.factory, list(tested.infos())
    assert factory.allocator is not None
    alignment = factory.alignment
    sizes = [-(-info.nbytes // alignment) * alignment for info in infos]
    placed = []
    for block_number in range(4):
        block = factory.allocator.allocate(sum(sizes) + block_number, alignment)
        tested.cleanup.callback(factory.allocator.free, block)
        if isinstance(block, np.ndarray):
            _require_aligned(block, alignment, "a block from its allocator")
        # A small memory must hold all four blocks, so the later ones hold one tensor each.
        for index, info in enumerate(infos[: 1 if block_number else None]):
            handle = tested.handle(info)
            handle.manage(block, sum(sizes[:index]))
            placed.append((handle, tested.fill(handle)))
            if _MALLOC in factory.export_flags:
                _require_aligned(handle.export_memory(_MALLOC), alignment, "an exported tensor")
        sizes = sizes[:1]
    for handle, values in placed:
        problem = "tensors at different offsets, or in different blocks, overwrite each other"
        tested.require_holds(handle, values, problem)
    require_blocks_are_reclaimed(factory.allocator, alignment)
    if factory.memory_strategy is not None:
        rng = np.random.default_rng(0)
        for count in (1, 2, 5, 12, 40):
            rows = rng.integers((1, 0, 0), (900, count, 4), (count, 3)).tolist()
            blocks = [spec.MemBlock(size, start, start + span) for size, start, span in rows]
            offsets = factory.memory_strategy.optimize(blocks, alignment)
            validate(blocks, list(map(operator.index, offsets)), alignment)


def _require_aligned(array: Array, alignment: int, what: str) -> None:
    require(
        array.ctypes.data % alignment == 0,
        f"{what} is not aligned to the {alignment} bytes declared",
    )


def _import(tested: FactoryUnderTest) -> None:
    alignment = tested.factory.alignment
    for info in tested.infos():
        handle = tested.handle(info, managed=False)
        first, second = tested.values(info), tested.values(info)
        block = aligned_array(TensorInfo([info.nbytes + 64], spec.DataType.UNSIGNED8), alignment)
        shifted = host_array(block, info.dtype.numpy.itemsize, info)
        shifted[...] = tested.values(info)
        require(
            handle.can_be_imported(first, _MALLOC),
            f"import_flags has MALLOC, yet a dense array of {info} on {alignment} bytes is refused",
        )
        for array in (first, second, shifted, first):
            if handle.can_be_imported(array, _MALLOC):
                handle.import_memory(array, _MALLOC)
                kind = "a misaligned array" if array is shifted else "an array"
                _require_shared(tested, handle, array, f"{kind} that it imported")
        held = first.copy()
        handle.unimport()
        require(not handle.has_memory, "a handle still has memory after unimport")
        require(np.array_equal(first, held), "unimport changed the caller's array")


def _export(tested: FactoryUnderTest) -> None:
    factory = tested.factory
    for info in tested.infos():
        handle, held = tested.filled(info)
        subjects = [(handle, held, "what it exported")]
        if factory.allocator is not None:
            block = factory.allocator.allocate(factory.alignment + info.nbytes, factory.alignment)
            tested.cleanup.callback(factory.allocator.free, block)
            placed = tested.handle(info)
            placed.manage(block, factory.alignment)
            placed.copy_in_from(held.copy())
            subjects.append((placed, held, "what it exported from an offset in an arena"))
        for handle, held, what in subjects:
            with tested.on_host(handle):
                exported = expect(handle.export_memory(_MALLOC), np.ndarray)
                require(
                    exported.dtype == held.dtype
                    and exported.flags.c_contiguous
                    and np.array_equal(exported.ravel(), held.ravel()),
                    f"{what} is not a dense array of the tensor's elements ({info})",
                )
            _require_shared(tested, handle, exported.reshape(info.shape), what)


def _require_shared(
    tested: FactoryUnderTest, handle: ITensorHandle, array: Array, what: str
) -> None:
    """Fail unless the handle and the array are the same memory."""
    tested.require_holds(handle, array.copy(), f"a handle does not hold {what}")
    if not array.flags.writeable or not is_copyable(tested.factory):
        return
    with tested.on_host(handle):
        array[...] = values = tested.values(handle.info)
    tested.require_holds(handle, values, f"a handle misses a later write to {what}: it is a copy")
    values = tested.fill(handle)
    with tested.on_host(handle):
        require(np.array_equal(array, values), f"a write to a handle does not reach {what}")


def _sub_tensors(tested: FactoryUnderTest) -> None:
    factory = tested.factory
    for info in tested.infos(_PARENT):
        parent, held = tested.filled(info)
        for shape, origin in _BOXES:
            view, part = parent, held
            # The second turn takes a view of the view: its last row.
            for _ in range(2):
                if not factory.accepts_sub_tensor(view.shape, shape, origin):
                    break
                where = f"a sub-tensor of {list(shape)} at {list(origin)} in {list(view.shape)}"
                made = factory.create_sub_tensor_handle(view, shape, origin)
                require(made is not None, f"{where} is accepted, and then not made")
                view = expect(made, ITensorHandle)
                part = part[tuple(slice(at, at + n) for at, n in zip(origin, shape, strict=True))]
                _require_view(tested, view, part, parent, held, where)
                shape, origin = (1, *shape[1:]), (shape[0] - 1, 0, 0, 0)
        alias = factory.create_alias_handle(parent, info.with_shape((info.size // 8, 8)))
        _require_view(tested, alias, held.reshape(-1, 8), parent, held, "an alias")
        alias.release()
        tested.require_holds(parent, held, "releasing a view took its parent's memory")


def _require_view(
    tested: FactoryUnderTest,
    view: ITensorHandle,
    part: Array,
    parent: ITensorHandle,
    whole: Array,
    what: str,
) -> None:
    """Fail unless `view` is to `parent` what the array `part` is to `whole`."""
    require(view.shape == part.shape, f"{what} has the shape {list(view.shape)}")
    axes = zip(part.shape, view.strides, part.strides, strict=True)
    require(
        all(n == 1 or a == b for n, a, b in axes),
        f"{what} has the strides {list(view.strides)}, not {list(part.strides)}",
    )
    # The host copies dense tensors only, so gaps are tried only where they can be mapped.
    if view.is_dense or tested.factory.supports_map_unmap:
        tested.require_holds(view, part, f"{what} does not show that part of its parent")
        part[...] = tested.values(view.info)
        if view.is_dense:
            view.copy_in_from(part.copy())
        else:
            view.map()[...] = part
            view.unmap()
        tested.require_holds(parent, whole, f"a write to {what} lands elsewhere")


def _release(tested: FactoryUnderTest) -> None:
    info = next(tested.infos((64, 64)))
    (handle, _), (other, held) = tested.filled(info), tested.filled(info)
    tested.synchronize()
    handle.release()
    require(not handle.has_memory, "a handle still has memory after release")
    if is_copyable(tested.factory):
        with contextlib.suppress(Exception):
            tested.read(handle)
            handle = other
        require(handle is not other, "a released handle can still be read. Any use must raise")
    # Enough to exhaust a small memory if `release` frees nothing.
    for _ in range(1 if is_import_only(tested.factory) else 1500):
        passing = tested.factory.create_tensor_handle(info)
        if not is_import_only(tested.factory):
            passing.allocate()
        passing.release()
    tested.filled(info)
    tested.require_holds(other, held, "releasing one handle freed another's memory")
    if _MALLOC in tested.factory.import_flags:
        _release_import(tested, info)


def _release_import(tested: FactoryUnderTest, info: TensorInfo) -> None:
    handle, array = tested.handle(info, managed=False), tested.values(info)
    held = array.copy()
    if handle.can_be_imported(array, _MALLOC):
        handle.import_memory(array, _MALLOC)
        handle.release()
        tested.filled(info)
        require(np.array_equal(array, held), "release changed or reused an imported array")


_PROBES: Final[Mapping[Probe, tuple[_Test, Callable[[ITensorHandleFactory], bool]]]] = {
    Probe.COPY: (_copy, is_copyable),
    Probe.MAP: (_map, lambda f: f.supports_map_unmap),
    Probe.ARENA: (_arena, lambda f: f.allocator is not None and is_copyable(f)),
    Probe.IMPORT: (_import, lambda f: _MALLOC in f.import_flags),
    Probe.EXPORT: (_export, lambda f: _MALLOC in f.export_flags and is_reachable(f)),
    Probe.SUB_TENSORS: (_sub_tensors, lambda f: f.supports_sub_tensors and is_copyable(f)),
    Probe.RELEASE: (_release, lambda f: is_copyable(f) or is_import_only(f)),
}
"""Each probe's test, and whether it applies to a factory."""
