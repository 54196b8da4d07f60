"""The kernels of a batch of matrix products, however its operands are found."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from attrs import evolve, frozen

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import (
    Argument,
    Kernel,
    Packed,
    Scratch,
    ceil_div,
    read_source,
    round_up,
)
from nnplug_opencl.codegen.loops import for_each
from nnplug_opencl.gpu.quads import Defines, finish_quads, has_tensor_cores, instructions, load_quad
from nnplug_opencl.gpu.tiling import PANEL, SLAB, Core, Sizes, Tiling, choose_tiling, is_long
from nnplug_opencl.target import Target
from nnplug_spec import Array

_FEWEST_COMPENSATED_TERMS = 64
"""A shallower product waits on memory, whatever multiplies."""
_MOST_TURNS = 4
"""The rows whose splits one work item adds up."""


@frozen(kw_only=True, eq=False)
class Product:
    """What `product.cl` multiplies. Operands and sums are 32-bit words."""

    sizes: Sizes
    word: str = "float"
    halves: bool = False
    """Whether each word, a `uint`, is a pair of halves."""
    arguments: Mapping[str, Argument]
    defines: Mapping[str, int | str]
    """The operands' macros. `LEFT_FETCH` is the words to copy at once, or 0 to compute them."""
    weights: Callable[[], Array] | None = None
    """Makes the right matrices, `[batches, depth, columns]`, if they are constant."""
    epilogue: Epilogue
    side_by_side: bool = False
    """Whether the batches' results lie beside each other, as groups do, or one below another."""

    @property
    def sum_type(self) -> str:
        """The C type of a sum."""
        return "float" if self.halves else self.word


def unfinished(sums: Scratch) -> Epilogue:
    """Return an epilogue that stores sums as they are."""
    return Epilogue({"y": sums}, {"Y_TYPE": sums.c_type, "FINISH(sum, row, column)": "(sum)"})


def multiply(product: Product, target: Target, *, may_split: bool = True) -> list[Kernel]:
    """Return one kernel, or two if the depth is split. A split takes the layer's scratch memory."""
    tiling = choose_tiling(
        product.sizes,
        target,
        _core(product, target),
        is_packed=product.weights is not None,
        may_split=may_split,
    )
    sizes, finish = product.sizes, _finish(product, target)
    if tiling.splits == 1:
        return [_tiles(product, tiling, target, product.epilogue, finish)]

    quads = ceil_div(sizes.columns, 4)
    sums = Scratch(product.sum_type, tiling.splits * sizes.batches * sizes.rows * quads * 16)
    keep = finish_quads(unfinished(sums), target, quads * 4, quads * 4)
    keep["OUT_ROW(row)"] = "((batch * SPLITS + split) * ROWS + (row))"
    turns = min(ceil_div(sizes.batches * sizes.rows * quads, target.items_to_fill), _MOST_TURNS)
    rows = ceil_div(sizes.rows, turns)
    gather = for_each(
        target,
        "sum_splits",
        (sizes.batches, rows, quads),
        read_source(__package__, "sum_splits.cl"),
        {"sums": sums, **product.epilogue.arguments},
        defines={
            **finish,
            **load_quad(product.sum_type, target),
            "SUM": f"{product.sum_type}4",
            "TURNS": turns,
            "SPLITS": tiling.splits,
            "ROWS": sizes.rows,
            "WIDTH": quads * 4,
        },
    )
    first = _tiles(product, tiling, target, unfinished(sums), keep)
    return [first, evolve(gather, functions=instructions(target))]


def _core(product: Product, target: Target) -> Core:
    if product.sum_type != "float" or not has_tensor_cores(target):
        return Core.SCALAR
    if product.halves:
        return Core.HALF
    if product.weights is None:
        return Core.SCALAR
    if target.tf32:
        return Core.TF32
    is_large = product.sizes.depth >= _FEWEST_COMPENSATED_TERMS and product.sizes.columns >= PANEL
    return Core.COMPENSATED if is_large else Core.SCALAR


def _finish(product: Product, target: Target) -> Defines:
    sizes, epilogue = product.sizes, product.epilogue
    if product.side_by_side:
        width, start = sizes.batches * sizes.columns, f"batch * {sizes.columns}"
        return finish_quads(epilogue, target, sizes.columns, width, start) | {
            "OUT_ROW(row)": "(row)"
        }
    defines = finish_quads(epilogue, target, sizes.columns, sizes.columns)
    return defines | {"OUT_ROW(row)": f"(batch * {sizes.rows} + (row))"}


def _tiles(
    product: Product, tiling: Tiling, target: Target, epilogue: Epilogue, finish: Defines
) -> Kernel:
    sizes, weights = product.sizes, product.weights
    arguments = {**product.arguments, **epilogue.arguments}
    if weights is not None:
        size = 4 * math.prod(_padded_shape(tiling, sizes))
        matrix = product.word, sizes.depth, _padded_shape(tiling, sizes)
        layout = "panels", matrix, tiling.columns, tiling.core
        arguments["weights"] = Packed(
            product.word, lambda: _pack(weights(), tiling, sizes), size, layout
        )
    defines: Defines = {
        "MULTIPLY_ADD(a, b, sum)": "((a) * (b) + (sum))",
        **product.defines,
        **finish,
        **load_quad(product.word, target),
        "WORD": product.word,
        "QUAD": f"{product.word}4",
        "SUM": f"{product.sum_type}4",
        "HALVES": product.halves,
        "COMPENSATED": tiling.core is Core.COMPENSATED,
        "BATCHES": sizes.batches,
        "ROWS": sizes.rows,
        "DEPTH": sizes.depth,
        "COLUMNS": sizes.columns,
        "ITEM_ROWS": tiling.item_rows,
        "ITEM_QUADS": tiling.item_quads,
        "WARPS_DOWN": tiling.warps_down,
        "WARPS_ACROSS": tiling.warps_across,
        "SLICES": tiling.slices,
        "SLABS": tiling.slabs,
        "STAGES": tiling.stages,
        "DIRECT": tiling.direct,
        "SPLITS": tiling.splits,
        "STEPS": tiling.steps(sizes),
        "TILES_DOWN": ceil_div(sizes.rows, tiling.rows),
        "TILES_ACROSS": ceil_div(sizes.columns, tiling.columns),
    }
    core = "scalar_core.cl" if tiling.core is Core.SCALAR else "tensor_core.cl"
    return Kernel(
        kind="product",
        body=read_source(__package__, core) + read_source(__package__, "product.cl"),
        functions=instructions(target),
        arguments=arguments,
        defines=defines,
        global_size=(tiling.groups(sizes) * tiling.items,),
        local_size=(tiling.items,),
        local_bytes=tiling.local_bytes(sizes),
        is_long=is_long(sizes, target, tiling.core),
        streamed=("weights", "bias"),
    )


def _padded_shape(tiling: Tiling, sizes: Sizes) -> tuple[int, int, int]:
    """Return the batches, depth and columns of the weights, in whole steps and tiles."""
    depth = tiling.splits * tiling.steps(sizes) * tiling.slabs * SLAB
    return sizes.batches, depth, round_up(sizes.columns, tiling.columns)


def _pack(weights: Array, tiling: Tiling, sizes: Sizes) -> Array:
    """Order the weights as `[batches, tiles across, slabs, panels]`, and panels for the core."""
    padded = np.zeros(_padded_shape(tiling, sizes), weights.dtype)
    slabs, across = padded.shape[1] // SLAB, padded.shape[2] // tiling.columns
    padded[:, : sizes.depth, : sizes.columns] = (
        _round_to_tf32(weights) if tiling.core is Core.TF32 else weights
    )
    panels = padded.reshape(sizes.batches, slabs, SLAB, across, -1, PANEL).transpose(
        0, 3, 1, 4, 2, 5
    )
    if tiling.core is Core.SCALAR:
        return panels
    # A term is (t, pair, which of the pair), and a column (g, pair, which of the pair).
    return panels.reshape(-1, 4, 2, 2, 8, 2, 2).transpose(0, 2, 5, 4, 1, 3, 6)


def _round_to_tf32(values: Array) -> Array:
    rounded = ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)
