"""Products with block-quantized weights, which are read where they lie and never copied."""

from attrs import evolve

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Argument, Kernel, ceil_div, read_source
from nnplug_opencl.codegen.loops import share, vector_width
from nnplug_opencl.cpu.arithmetic import FLOATS
from nnplug_opencl.cpu.gemm import DENSE_LEFT, STACK_BYTES, gemm_kernel
from nnplug_opencl.cpu.tiling import choose_tiling
from nnplug_opencl.problems import BlockMatrix
from nnplug_opencl.target import Target
from nnplug_spec import Tensor

_STRIP = 16
"""The columns that a product of few rows finishes together."""
_MOST_UNROLLED_WORDS = 16


def multiply_blocks(
    x: Tensor, matrix: BlockMatrix, epilogue: Epilogue, target: Target
) -> list[Kernel] | None:
    """Multiply by the matrix's transpose, if its blocks are whole 32-bit words."""
    per_word, depth = 32 // matrix.layer.bits, matrix.depth
    block_words, rest = divmod(matrix.layer.block_size, per_word)
    if rest:
        return None
    rows, words = x.info.size // depth, depth // per_word
    arguments: dict[str, Argument] = {"x": x, **matrix.arguments, **epilogue.arguments}
    defines = {
        **matrix.defines,
        **epilogue.defines,
        "WORDS": words,
        "BLOCK_WORDS": block_words,
        "WORD_CODES": per_word,
    }
    is_few = rows <= target.registers // 4 and 8 * x.info.size <= STACK_BYTES
    if is_few and words >= target.lanes and block_words.bit_count() == 1:
        return [_few_rows(rows, matrix, block_words, arguments, defines, target)]
    tiling = choose_tiling(target, rows, matrix.rows, depth, 1, repacks=True)
    # The stack holds a panel, and one vector's words with at most a scale and a zero for each.
    if 4 * (depth * tiling.panel_columns + 3 * words * tiling.lanes) > STACK_BYTES:
        return None
    tiling = evolve(tiling, prefetches=True)
    defines["PANEL_STEP_BYTES"] = tiling.panel_columns * matrix.layer.bits // 8
    defines["INTEGERS"] = f"int{tiling.lanes}"
    defines["FEW_AT_ONCE"] = "UNROLL" if block_words <= _MOST_UNROLLED_WORDS else "NO_UNROLL"
    panel = read_source(__package__, "block_panel.cl")
    return [gemm_kernel(tiling, FLOATS, 1, arguments, defines | DENSE_LEFT, panel=panel)]


def _few_rows(
    rows: int,
    matrix: BlockMatrix,
    block_words: int,
    arguments: dict[str, Argument],
    defines: dict[str, int | str],
    target: Target,
) -> Kernel:
    lanes, strips = target.lanes, ceil_div(matrix.rows, _STRIP)
    each = share(target, strips, _STRIP * matrix.depth // 4)
    by_lane = ", ".join(f"OF(column, (block) + {lane // block_words})" for lane in range(lanes))
    return Kernel(
        kind="block_rows",
        body=read_source(__package__, "block_rows.cl"),
        arguments=arguments,
        defines={
            **defines,
            "ROWS": rows,
            "COLUMNS": matrix.rows,
            "LANES": lanes,
            "VECTOR": f"float{lanes}",
            "INTEGERS": f"int{lanes}",
            "STRIP": _STRIP,
            "ABREAST": 2 if rows == 1 else 1,
            "EACH": each * _STRIP,
            "STORE_WIDTH": vector_width(target, matrix.rows),
            "BY_LANE(OF, column, block)": f"((VECTOR)({by_lane}))",
        },
        global_size=(ceil_div(strips, each),),
        local_size=(1,),
    )
