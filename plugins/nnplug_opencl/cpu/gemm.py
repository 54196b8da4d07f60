"""Convolutions and matrix products as one register-tiled kernel."""

from collections.abc import Mapping

import numpy as np

from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed, ceil_div, read_source, round_up
from nnplug_opencl.codegen.scalars import c_type, zero_point
from nnplug_opencl.cpu.arithmetic import FLOATS, Arithmetic, choose_arithmetic
from nnplug_opencl.cpu.tiling import CACHED_WEIGHTS_BYTES, MOST_TILE_ROWS, Tiling, choose_tiling
from nnplug_opencl.problems import Convolution, MatrixProduct
from nnplug_opencl.target import Target
from nnplug_spec import Array

STACK_BYTES = 1 << 20
"""The most that a work item keeps in private memory, which is its thread's stack."""

_LONG_TAP = 16
"""With this many channels, finding each tap's pixels costs less than copying them into patches."""
_TAP_POINTERS = 10
"""Each row of a tile then needs one of the processor's general registers."""

_BLOCK = """\
const int first_row = FIRST_TILE(id0) * TILE_ROWS, tiles = FIRST_TILE(id0 + 1) - FIRST_TILE(id0);
"""

# Each vector of packed columns lies whole before the next, so one packing serves tiles of any
# width. Vectors beyond the last repeat it.
_EACH_PANEL = """\
#define VECTOR_NUMBER(j) \\
    (id2 * VECTORS + (VECTORS % TILE_VECTORS ? MIN(panel * TILE_VECTORS + (j), VECTORS - 1) \\
                                             : panel * TILE_VECTORS + (j)))
#define PANEL_COLUMNS (TILE_VECTORS * LANES)
NO_UNROLL for (int panel = FIRST_PANEL(id1); panel < FIRST_PANEL(id1 + 1); panel++) {
const int first_column = panel * PANEL_COLUMNS;
const int columns = PANELS == 1                   ? COLUMNS
                    : COLUMNS % PANEL_COLUMNS == 0 ? PANEL_COLUMNS
                                                  : MIN(PANEL_COLUMNS, COLUMNS - first_column);
"""

# Rows that are read where they lie cannot be padded, so the last tile overlaps its neighbour.
IN_PLACE = {"TILE_START(tile)": "MIN(first_row + (tile) * TILE_ROWS, ROWS - TILE_ROWS)"}
DENSE_LEFT = IN_PLACE | {
    "LEFT(tile, i, step)": "(x + TILE_START(tile) * DEPTH)[(i) * DEPTH + (step)]"
}


def implicit_product(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Multiply blocks of input patches by weights that were packed into panels."""
    arithmetic = choose_arithmetic(problem, target)
    steps, columns = ceil_div(problem.depth, arithmetic.per_word), problem.filters // problem.groups
    channels = problem.channels // problem.groups
    is_dense = problem.is_float and problem.is_pointwise and problem.groups == 1
    by_taps = problem.is_float and not is_dense and channels >= _LONG_TAP
    most_rows = _TAP_POINTERS if by_taps else MOST_TILE_ROWS
    tiling = choose_tiling(
        target, problem.pixels, columns, steps, problem.groups, most_rows=most_rows
    )
    weights = packed_weights(problem, arithmetic, tiling.lanes)
    arguments: dict[str, Argument] = {"x": problem.x, "weights": weights}
    arguments |= problem.epilogue.arguments
    defines = problem.defines | {"OUTPUT_COLUMN(column)": "(id2 * COLUMNS + (column))"}
    if arithmetic.input_shift is not None and (
        zero := zero_point(problem.x.info) + arithmetic.input_shift
    ):
        arguments["first_sums"] = Packed(
            "int",
            lambda: _zero_point_sums(problem, tiling.lanes, zero),
            layout=("sums", tiling.lanes, zero),
        )
        defines["FIRST_SUM(j)"] = "((global const VECTOR *)first_sums)[VECTOR_NUMBER(j)]"

    if is_dense and _gains_from_halves(problem, tiling):
        arguments["weights"] = packed_weights(problem, arithmetic, tiling.lanes, halves=True)
        defines |= DENSE_LEFT | {"HALVES": f"ushort{tiling.lanes}", "WHOLES": f"uint{tiling.lanes}"}
        defines |= {"PANEL_STEP_BYTES": 2 * tiling.panel_columns}
        panel = read_source(__package__, "halves_panel.cl")
        return [gemm_kernel(tiling, arithmetic, 1, arguments, defines, panel=panel)]
    if is_dense:
        return [gemm_kernel(tiling, arithmetic, 1, arguments, defines | DENSE_LEFT)]
    if by_taps:
        arguments["zeros"] = Packed("float", lambda: np.zeros(channels, np.float32))
        taps = read_source(__package__, "taps.cl")
        return [gemm_kernel(tiling, arithmetic, problem.groups, arguments, defines, taps)]
    if 4 * steps * tiling.tile_rows * tiling.block_tiles > STACK_BYTES:
        return None
    widest = target.lanes * arithmetic.per_word
    defines |= {
        "X_TYPE": c_type(problem.x.dtype),
        "RUN_WIDTH": min(widest, 1 << (problem.window[1] * channels - 1).bit_length()),
        "TAP_WIDTH": _copy_width(widest, channels),
    }
    gather = read_source(__package__, "gather.cl")
    return [gemm_kernel(tiling, arithmetic, problem.groups, arguments, defines, gather)]


def matrix_product(problem: MatrixProduct, target: Target) -> list[Kernel] | None:
    """Multiply two tensors, packing each panel of the right one as it is needed."""
    tiling = choose_tiling(
        target, problem.rows, problem.columns, problem.depth, problem.batches, repacks=True
    )
    if 4 * problem.depth * tiling.panel_columns > STACK_BYTES:
        return None
    arguments = {"a": problem.a, "b": problem.b, **problem.epilogue.arguments}
    defines = problem.defines | IN_PLACE
    defines |= {
        "LEFT(tile, i, step)": "A(id2, (long)TILE_START(tile) + (i), step)",
        "OUTPUT_ROW(row)": "(id2 * ROWS + (row))",
    }
    panel = read_source(__package__, "tensor_panel.cl")
    return [gemm_kernel(tiling, FLOATS, problem.batches, arguments, defines, panel=panel)]


def gemm_kernel(
    tiling: Tiling,
    arithmetic: Arithmetic,
    batches: int,
    arguments: Mapping[str, Argument],
    defines: Mapping[str, int | str],
    gather: str = "",
    panel: str = "",
) -> Kernel:
    """Return `gemm.cl`, for defines that give at least `LEFT`, `TILE_START` and `STORE`.

    `gather` runs once for a block of rows. `panel` runs for each panel, and defines `RIGHT`. By
    default it finds the panel in the argument `weights`.
    """
    panel = panel or read_source(__package__, "weights_panel.cl")
    defaults: dict[str, int | str] = {
        "VECTOR": f"{arithmetic.word}{tiling.lanes}",
        "FIRST_SUM(j)": "(VECTOR)(0)",
        "PANEL_STEP_BYTES": 4 * tiling.panel_columns,
        "OUTPUT_ROW(row)": "(row)",
        "OUTPUT_COLUMN(column)": "(column)",
    }
    return Kernel(
        kind="gemm",
        body=_BLOCK + gather + _EACH_PANEL + panel + read_source(__package__, "gemm.cl") + "}",
        arguments=arguments,
        defines={**defaults, **defines, **arithmetic.defines, **tiling.defines},
        global_size=(tiling.blocks, tiling.ranges, batches),
        local_size=(1, 1, 1),
    )


def _copy_width(widest: int, length: int) -> int:
    """Return the lanes that copy a run in the fewest steps, counting its scalar tail."""
    widths = [widest >> shift for shift in range(widest.bit_length())]
    return min(widths, key=lambda width: sum(divmod(length, width)))


def _gains_from_halves(problem: Convolution, tiling: Tiling) -> bool:
    """Whether the weights come from far away, and half their bytes say exactly the same."""
    fits_stack = 4 * tiling.steps * tiling.panel_columns <= STACK_BYTES
    return fits_stack and problem.weights.nbytes > CACHED_WEIGHTS_BYTES and problem.fits_bfloat16()


def by_vector(by_filter: Array, groups: int, lanes: int, depth: int) -> Array:
    """Pad `[filters, ...]` with zeros into `[groups, vectors, lanes, depth]`."""
    matrix = by_filter.reshape(groups, len(by_filter) // groups, -1)
    missing = -matrix.shape[1] % lanes, depth - matrix.shape[2]
    if any(missing):
        matrix = np.pad(matrix, [(0, 0), (0, missing[0]), (0, missing[1])])
    return matrix.reshape(groups, -1, lanes, depth)


def packed_weights(
    problem: Convolution, arithmetic: Arithmetic, lanes: int, *, halves: bool = False
) -> Packed:
    """Return the weights as `[groups, vectors, steps, lanes, elements of a word]`.

    With `halves` a word is only the high half of a float.
    """
    groups, per_word = problem.groups, arithmetic.per_word
    steps, word = ceil_div(problem.depth, per_word), "ushort" if halves else arithmetic.word

    def pack() -> Array:
        weights = problem.centred_weights().astype(arithmetic.weight_dtype, copy=False)
        vectors = by_vector(weights, groups, lanes, steps * per_word)
        words = vectors.reshape(*vectors.shape[:3], steps, per_word).swapaxes(2, 3)
        return words.view(np.uint16)[..., int(np.little_endian)] if halves else words

    size = (2 if halves else 4) * groups * round_up(problem.filters // groups, lanes) * steps
    return Packed(word, pack, size, layout=("by vector", lanes, word, per_word))


def _zero_point_sums(problem: Convolution, lanes: int, zero: int) -> Array:
    """Return what cancels the input's zero point in each filter's sum."""
    sums = -zero * problem.centred_weights().sum((1, 2, 3), np.int64)
    return by_vector(sums.astype(np.int32), problem.groups, lanes, 1)
