"""How a matrix product is cut up: into tiles for the registers, and blocks for caches and cores."""

from collections.abc import Sequence

from attrs import frozen

from nnplug_opencl.codegen.kernel import ceil_div, round_up
from nnplug_opencl.codegen.loops import vector_width
from nnplug_opencl.target import Target

MOST_TILE_ROWS = 14
_MOST_TILE_VECTORS = 8

_MOST_BLOCK_BYTES = 768 << 10
"""A block of left rows should stay in the second-level cache, and may lie on the stack."""

CACHED_WEIGHTS_BYTES = 256 << 10
_SHORT_BLOCK_BYTES = 16 << 10
"""Weights that stay in that cache are cheap to read again, so rows can stay in the first."""

_FEW_ROWS = 256

_ROWS_PER_PACKING = 144
"""Enough rows that packing a panel for them is a small part of the work."""

_PARALLEL_STEPS = 16384
"""Below this many vector multiply-adds, a second core costs more than it saves."""


@frozen(kw_only=True)
class Tiling:
    """The cuts of a `rows` x `columns` output whose sums take `steps` multiply-adds each."""

    rows: int
    columns: int
    steps: int
    lanes: int
    tile_rows: int
    tile_vectors: int
    blocks: int
    """The parts into which the tiles down the output are shared, as evenly as they go."""
    ranges: int
    """Likewise for the panels. There is a work item for each block and range."""
    prefetches: bool
    """Whether panels come from far away, and are used too briefly to hide that."""
    store_width: int

    @property
    def panel_columns(self) -> int:
        """The columns in a tile."""
        return self.tile_vectors * self.lanes

    @property
    def vectors(self) -> int:
        """The vectors across the output."""
        return ceil_div(self.columns, self.lanes)

    @property
    def panels(self) -> int:
        """The tiles across the output."""
        return ceil_div(self.columns, self.panel_columns)

    @property
    def tiles(self) -> int:
        """The tiles down the output."""
        return ceil_div(self.rows, self.tile_rows)

    @property
    def block_tiles(self) -> int:
        """The tiles in the largest block."""
        return ceil_div(self.tiles, self.blocks)

    @property
    def packed_bytes(self) -> int:
        """The size of the right matrix as whole vectors of 32-bit words."""
        return 4 * self.vectors * self.lanes * self.steps

    @property
    def defines(self) -> dict[str, int | str]:
        """The cuts as macros."""
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "STEPS": self.steps,
            "LANES": self.lanes,
            "TILE_ROWS": self.tile_rows,
            "TILE_VECTORS": self.tile_vectors,
            "BLOCK_TILES": self.block_tiles,
            "VECTORS": self.vectors,
            "PANELS": self.panels,
            "FIRST_TILE(block)": f"((int)((long)(block) * {self.tiles} / {self.blocks}))",
            "FIRST_PANEL(range)": f"((range) * PANELS / {self.ranges})",
            "PREFETCHES": self.prefetches,
            "STORE_WIDTH": self.store_width,
        }


def choose_tiling(
    target: Target,
    rows: int,
    columns: int,
    steps: int,
    batches: int,
    *,
    repacks: bool = False,
    most_rows: int = MOST_TILE_ROWS,
) -> Tiling:
    """Pick the cuts from the shape and the device. With `repacks`, each block packs its panels."""
    lanes = 8 if columns <= 8 else target.lanes
    vectors = ceil_div(columns, lanes)
    is_small = batches * rows * vectors * steps < _PARALLEL_STEPS
    cores = 1 if is_small else ceil_div(target.compute_units, batches)
    if rows <= most_rows:
        # One tile may be all the rows, so cores share out the columns alone.
        across, widest = ceil_div(vectors, cores), _MOST_TILE_VECTORS
    else:
        # The cache also holds a panel, and the next as it arrives.
        across, widest = vectors, max(target.cache_bytes // 4 // (4 * lanes * steps), 2)
    widths = range(1, min(across, widest, _MOST_TILE_VECTORS) + 1)
    tile_rows, tile_vectors = register_tile(target.registers, rows, across, widths, most_rows)
    tiles, panels = ceil_div(rows, tile_rows), ceil_div(vectors, tile_vectors)

    is_cached = not repacks and 4 * batches * steps * columns <= CACHED_WEIGHTS_BYTES
    block_rows = _SHORT_BLOCK_BYTES // (4 * (steps + columns))
    if not is_cached or block_rows < 2 * tile_rows:
        block_rows = min(target.cache_bytes * 3 // 8, _MOST_BLOCK_BYTES) // (4 * steps)
    if repacks:
        block_rows = max(block_rows, _ROWS_PER_PACKING)
    blocks = ceil_div(tiles, max(block_rows // tile_rows, 1))
    # Cores share out the larger operand, so that each reads only its part of that one.
    ranges = min(cores, panels) if columns > rows else 1
    if tiles >= cores > 1 and panels % ranges and panels < 4 * ranges:
        ranges = 1
    return Tiling(
        rows=rows,
        columns=columns,
        steps=steps,
        lanes=lanes,
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        blocks=min(round_up(blocks, ceil_div(cores, ranges)), tiles),
        ranges=ranges,
        prefetches=not (is_cached or repacks) and tile_rows < rows <= _FEW_ROWS,
        store_width=vector_width(target, columns),
    )


def register_tile(
    registers: int, rows: int, vectors: int, widths: Sequence[int], most_rows: int = MOST_TILE_ROWS
) -> tuple[int, int]:
    """Return the rows and vectors of the tile that covers the output in the fewest cycles."""

    def cost(tile: tuple[int, int]) -> float:
        height, width = tile
        # A step lasts as long as its multiply-adds, or their latency; its loads add a little.
        step = max(height * width, 8) + 0.4 * (height + 2 * width)
        return ceil_div(rows, height) * ceil_div(vectors, width) * step

    fitting = [
        (height, width)
        for height in range(1, min(rows, most_rows) + 1)
        for width in widths
        if height * width + width + 1 <= registers
    ]
    return min(fitting, key=cost)
