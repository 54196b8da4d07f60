"""Choosing how a product is cut up, from its sizes and the device's limits.

It picks the tile, and whether to split the depth among work groups, with the fewest estimated
cycles. The estimate uses the device's compute units, local memory and largest work group.
"""

import enum
import functools

from attrs import evolve, frozen

from nnplug_opencl.codegen.kernel import ceil_div
from nnplug_opencl.target import Target

SLAB = 16
"""The terms that a warp takes at a time."""
PANEL = 32
"""The columns that a warp covers with one quad for each work item."""

GROUPS_IN_A_CHAIN = 2
"""A chain's workers on each compute unit. So many have room whatever their steps need."""
CHAIN_LOCAL_BYTES = 5632
"""The local memory that a chain may need for itself."""


class Core(enum.Enum):
    """What multiplies: ordinary arithmetic units, or tensor cores in one of three ways."""

    SCALAR = enum.auto()
    HALF = enum.auto()
    TF32 = enum.auto()
    COMPENSATED = enum.auto()
    """Three products in TF32, which together are nearly as accurate as one in float32."""


@frozen
class Sizes:
    """`batches` products of `[rows, depth]` by `[depth, columns]`. The depth is in words."""

    batches: int
    rows: int
    depth: int
    columns: int


@frozen
class Tiling:
    """The parameters of `product.cl`, which explains them."""

    item_rows: int
    item_quads: int
    warps_down: int
    warps_across: int
    slices: int = 1
    slabs: int = 1
    stages: int = 2
    splits: int = 1
    direct: bool = False
    core: Core = Core.SCALAR

    @property
    def rows(self) -> int:
        """The height of a work group's tile."""
        return self.warps_down * 4 * self.item_rows

    @property
    def columns(self) -> int:
        """The width of a work group's tile."""
        return self.warps_across * self.item_quads * PANEL

    @property
    def items(self) -> int:
        """The work items in a group."""
        return self.warps_down * self.warps_across * self.slices * 32

    def steps(self, sizes: Sizes) -> int:
        """Return the steps that one work group takes along the depth."""
        return ceil_div(sizes.depth, self.splits * self.slabs * SLAB)

    def groups(self, sizes: Sizes) -> int:
        """Return the work groups in the launch."""
        tiles = ceil_div(sizes.rows, self.rows) * ceil_div(sizes.columns, self.columns)
        return tiles * self.splits * sizes.batches

    def local_bytes(self, sizes: Sizes) -> int:
        """Return the local memory that one work group needs."""
        stage = (self.rows + (0 if self.direct else self.columns)) * self.slabs * SLAB
        traded = self.slices * self.rows * self.columns if self.slices > 1 else 0
        return 4 * max(min(self.stages, self.steps(sizes)) * stage, traded)


@frozen(kw_only=True)
class _Costs:
    """A compute unit's cycles for each kind of work: least-squares fits to timings on Hopper."""

    term: float
    """One multiply-add."""
    operand: float
    """One word that a work item reads from local memory."""
    fetch: float
    """One word brought to local memory."""
    result: float
    """One sum finished, or traded between slices."""
    wave: float
    """Starting and ending a set of work groups that run side by side."""
    step: float
    """The wait in one of their steps."""
    alone: float
    """One multiply-add of a work item, where no other warp fills the gaps."""
    split: float
    """Adding up the splits, however small."""
    partial: float
    """One word of a split, stored and read back."""


_SCALAR_COSTS = _Costs(
    term=0.0071,
    operand=0,
    fetch=0.11,
    result=0.1,
    wave=320,
    step=58,
    alone=0.34,
    split=2300,
    partial=0.87,
)
_TENSOR_COSTS = _Costs(
    term=0,
    operand=0.0025,
    fetch=0.02,
    result=0.1,
    wave=410,
    step=230,
    alone=0.088,
    split=2300,
    partial=0.26,
)
_COMPENSATED_COSTS = _Costs(
    term=0.00072,
    operand=2.3e-05,
    fetch=0.054,
    result=0,
    wave=250,
    step=52,
    alone=0.63,
    split=2000,
    partial=0.35,
)
_COSTS = {
    Core.SCALAR: _SCALAR_COSTS,
    Core.HALF: _TENSOR_COSTS,
    Core.TF32: _TENSOR_COSTS,
    Core.COMPENSATED: _COMPENSATED_COSTS,
}

_BRIEF: tuple[Tiling, ...] = (
    Tiling(4, 1, 1, 1, slices=4, slabs=4, stages=3),
    Tiling(4, 1, 2, 1, slices=2, slabs=2, stages=5),
    Tiling(8, 1, 1, 2, slices=2, slabs=2, stages=3),
    Tiling(4, 1, 2, 2, slabs=2, stages=3),
    Tiling(4, 1, 4, 1, slabs=2, stages=3),
    Tiling(8, 1, 2, 2, slabs=2),
)
_LONG = (
    Tiling(4, 1, 2, 2, slabs=2, stages=3),
    Tiling(8, 1, 2, 2, slabs=2),
    Tiling(8, 1, 4, 1, stages=3),
    Tiling(8, 2, 4, 1, stages=3),
    Tiling(8, 2, 2, 2, stages=3),
)
_DIRECT = tuple(
    evolve(shape, direct=True)
    for shape in (
        Tiling(4, 1, 1, 1, slices=4, slabs=8, stages=4),
        Tiling(8, 1, 1, 1, slices=4, slabs=8),
        Tiling(8, 1, 1, 2, slices=2, slabs=4, stages=4),
        Tiling(8, 1, 1, 4, slabs=4, stages=4),
        Tiling(8, 1, 2, 2, slabs=2, stages=4),
        Tiling(8, 1, 4, 1, slabs=2),
        Tiling(12, 1, 1, 4, slabs=4, stages=3),
        Tiling(16, 1, 1, 4, slabs=2, stages=4),
        Tiling(16, 1, 2, 2, slabs=2),
        Tiling(24, 1, 1, 4, slabs=2, stages=3),
        Tiling(8, 2, 1, 4, slabs=2, stages=4),
        Tiling(12, 2, 1, 4, slabs=2, stages=4),
        Tiling(16, 2, 1, 4, slabs=2, stages=4),
    )
)
"""For tensor cores and packed weights. A warp has two slabs or more, to use one as it reads one."""
_MOST_COMPENSATED_QUADS = 16
"""The sums that leave a work item enough registers for its operands' remainders."""
_SMALLEST = Tiling(4, 1, 1, 1)
"""For a device that allows none of the others."""


def is_long(sizes: Sizes, target: Target, core: Core) -> bool:
    """Whether the product is better launched alone, with as many groups as there is room for.

    Tensor cores are kept busy by the few workers of a chain.
    """
    terms = sizes.batches * sizes.rows * sizes.depth * sizes.columns
    return core is Core.SCALAR and terms > 2**21 * target.compute_units


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    sizes: Sizes, target: Target, core: Core, *, is_packed: bool, may_split: bool
) -> Tiling:
    """Return the tiling that should be quickest, of those that fit the device."""
    is_brief = not is_long(sizes, target, core)
    shapes = _BRIEF if is_brief else _LONG
    if core is not Core.SCALAR:
        shapes = _DIRECT if is_packed else _BRIEF + _LONG
    if core is Core.COMPENSATED:
        shapes = tuple(s for s in shapes if s.item_rows * s.item_quads <= _MOST_COMPENSATED_QUADS)
    room = target.local_memory_bytes - CHAIN_LOCAL_BYTES * (is_brief and target.is_chained)
    fitting = [
        tiling
        for shape in shapes
        for splits in (_splits(shape, sizes, target) if may_split else [1])
        if (tiling := evolve(shape, splits=splits, core=core)).local_bytes(sizes) <= room
        and tiling.items <= target.max_work_group_size
    ]
    if not fitting:
        return evolve(_SMALLEST, core=core)
    return min(fitting, key=lambda tiling: _cycles(tiling, sizes, target))


def _splits(shape: Tiling, sizes: Sizes, target: Target) -> list[int]:
    """Return 1, and the splits that give each compute unit a few work groups, none of them idle."""
    steps, groups = shape.steps(sizes), shape.groups(sizes)
    wanted = [max(each * target.compute_units // groups, 1) for each in (0, 1, 2, 3, 4, 6)]
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in wanted})


def _cycles(tiling: Tiling, sizes: Sizes, target: Target) -> float:
    """Estimate the time of the busiest compute unit."""
    costs = _COSTS[tiling.core]
    steps, area = tiling.steps(sizes), tiling.rows * tiling.columns
    depth = steps * tiling.slabs * SLAB
    operands = 1 / tiling.item_rows + 1 / (4 * tiling.item_quads)
    shared = (
        depth * area * (costs.term + operands * costs.operand)
        + depth * (tiling.rows + tiling.columns) * costs.fetch
        + area * tiling.slices * costs.result
    )
    overlapped = costs.wave + steps * costs.step + depth * area / tiling.items * costs.alone
    groups = ceil_div(tiling.groups(sizes), target.compute_units)
    cycles = groups * shared + ceil_div(groups, _side_by_side(tiling, sizes, target)) * overlapped
    if tiling.splits > 1:
        words = tiling.splits * sizes.batches * sizes.rows * sizes.columns
        cycles += costs.split + words / target.compute_units * costs.partial
    return cycles


def _side_by_side(tiling: Tiling, sizes: Sizes, target: Target) -> int:
    """Estimate the work groups that a compute unit holds at once, which registers decide."""
    if target.is_chained and not is_long(sizes, target, tiling.core):
        return GROUPS_IN_A_CHAIN
    quads = tiling.item_rows * tiling.item_quads
    return 2 if quads * tiling.items > 2048 else 3 if quads > 8 else 4
