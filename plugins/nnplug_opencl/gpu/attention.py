"""Attention on tensor cores, in one pass that never stores the scores."""

import math
from collections.abc import Sequence

from attrs import evolve, frozen

from nnplug_opencl.codegen.attention import attention_arguments, attention_defines
from nnplug_opencl.codegen.kernel import Argument, Kernel, Scratch, ceil_div, read_source, round_up
from nnplug_opencl.codegen.loops import for_each
from nnplug_opencl.codegen.scalars import c_type, float_literal
from nnplug_opencl.gpu.quads import Defines, has_tensor_cores, instructions, load_quad
from nnplug_opencl.gpu.tiling import CHAIN_LOCAL_BYTES
from nnplug_opencl.gpu.views import Strides, result_view, source_view
from nnplug_opencl.target import VECTOR_ALIGNMENT, Target
from nnplug_spec import Attention, DataType, Node

_VIEWED = {"QUERY": "queries", "KEY": "keys", "VALUE": "values", "Y": "y"}
_AXES = "batch", "head", "i", "j"
_WARP_ROWS = 16
_MOST_SPLITS = 32


@frozen
class Tiling:
    """The parameters of `attention.cl`, which explains them."""

    warps_down: int
    slices: int
    warp_keys: int
    splits: int = 1


def suits(node: Node, target: Target) -> bool:
    """Whether the layer is an attention that this kernel should run."""
    is_attention = isinstance(node.layer, Attention)
    return is_attention and is_quick(target) and choose_tiling(node, target) is not None


def is_quick(target: Target) -> bool:
    """Whether warps have their instructions. The portable forms are for testing the kernel."""
    return has_tensor_cores(target)


def choose_tiling(node: Node, target: Target) -> Tiling | None:
    """Return the largest tile that fits, if any does. Split the keys where rows are too few."""
    warps = target.group_size // 32
    shapes = [Tiling(warps, 1, warp_keys) for warp_keys in (64, 32, 16)]
    if _rows(node) <= _WARP_ROWS:
        shapes.insert(0, Tiling(1, warps, 16))
    room = target.local_memory_bytes - CHAIN_LOCAL_BYTES * target.is_chained
    tiling = next((shape for shape in shapes if _local_bytes(shape, node, target) <= room), None)
    if tiling is None:
        return None
    tiles = ceil_div(node.inputs[1].shape[2], tiling.slices * tiling.warp_keys)
    # Merging costs as much as a few tiles, unless slices make it necessary anyway.
    most = min(tiles if tiling.slices > 1 else tiles // 4, _MOST_SPLITS)
    return evolve(
        tiling, splits=max(min(target.compute_units // _row_tiles(tiling, node), most), 1)
    )


def attend(nodes: Sequence[Node], strides: Strides, target: Target) -> list[Kernel]:
    """Run an attention, reading and writing through the rearranging layers before and after it."""
    at = next(n for n, node in enumerate(nodes) if isinstance(node.layer, Attention))
    node, tiling = nodes[at], choose_tiling(nodes[at], target)
    assert tiling is not None
    (batch, heads, queries, width), (_, groups, keys, _) = node.output.shape, node.inputs[2].shape
    found = [source_view(x, nodes[:at], strides) for x in node.inputs[:3]]
    views = [view for view in (*found, result_view(node.output, nodes[at + 1 :], strides)) if view]

    arguments, defines = attention_arguments(node), attention_defines(node, strides)
    for (macro, name), view in zip(_VIEWED.items(), views, strict=True):
        arguments[name] = view.tensor
        defines[f"{macro}(head, i, j)"] = f"{name}[{view.offset(_AXES)}]"
    parts, (key_quads, value_quads) = tiling.splits * tiling.slices, _line_quads(node)
    defines |= {**_powers(node), "PARTS": parts}
    ends: dict[str, Argument] = {"y": arguments.pop("y")}
    if parts > 1:
        ends["parts"] = Scratch("float", 4 * batch * heads * queries * parts * (width + 2))

    dtype, items = node.output.dtype, tiling.warps_down * tiling.slices * 32
    per_quad = VECTOR_ALIGNMENT // dtype.numpy.itemsize
    first = Kernel(
        kind="attention",
        body=read_source(__package__, "attention.cl"),
        functions=instructions(target),
        arguments=arguments | ends,
        defines={
            **defines,
            **load_quad("uint", target),
            "ELEMENT": c_type(dtype),
            "HALVES": dtype is DataType.FLOAT16,
            "WHOLE_QUADS": target.aligned and all(view.has_runs_of(per_quad) for view in views),
            "BATCH": batch,
            "GROUPS": groups,
            "KEYS": keys,
            "KEY_QUADS": key_quads,
            "VALUE_QUADS": value_quads,
            "WARPS_DOWN": tiling.warps_down,
            "SLICES": tiling.slices,
            "WARP_KEYS": tiling.warp_keys,
            "SPLITS": tiling.splits,
        },
        global_size=(_row_tiles(tiling, node) * tiling.splits * items,),
        local_size=(items,),
        local_bytes=_local_bytes(tiling, node, target),
    )
    if parts == 1:
        return [first]
    body = read_source(__package__, "attention_merge.cl")
    second = for_each(target, "attention_merge", node.output.shape, body, ends, defines=defines)
    return [first, evolve(second, functions=instructions(target))]


def _rows(node: Node) -> int:
    """Return the queries of all the heads that share their keys."""
    query, key, *_ = node.inputs
    return query.shape[1] // key.shape[1] * query.shape[2]


def _row_tiles(tiling: Tiling, node: Node) -> int:
    batch, groups, *_ = node.inputs[1].shape
    return batch * groups * ceil_div(_rows(node), tiling.warps_down * _WARP_ROWS)


def _line_quads(node: Node) -> tuple[int, int]:
    """Return the quads that a key and a value take, with the padding that warp products need."""
    key, value = (ceil_div(x.shape[3] * x.dtype.numpy.itemsize, 16) for x in node.inputs[1:3])
    return round_up(key, 2), round_up(value, 2 if node.output.dtype is DataType.FLOAT16 else 8)


def _local_bytes(tiling: Tiling, node: Node, target: Target) -> int:
    stage = tiling.slices * tiling.warp_keys * (sum(_line_quads(node)) + 2)
    exchange = 0 if has_tensor_cores(target) else 2 * tiling.warps_down * tiling.slices * 32
    return 16 * (2 * stage + exchange)


def _powers(node: Node) -> Defines:
    """Keep scores in powers of two, unless they are capped or masked. `UNIT` is their factor."""
    layer, mask = node.layer, node.inputs[3].value
    assert isinstance(layer, Attention)
    is_plain = not layer.softcap and mask is not None and not mask.any()
    factors = [float_literal(math.log2(math.e)), "1.0f"]
    early, late = factors if is_plain else factors[::-1]
    return {
        "UNIT": early,
        "POWER(score, peak)": f"power_of_two(((score) - fmax(peak, -FLT_MAX)) * {late})",
    }
