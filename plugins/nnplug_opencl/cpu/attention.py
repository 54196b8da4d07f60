"""Attention with an online softmax: tiles of many queries, or few queries over splits of keys."""

import math
from collections.abc import Callable

from nnplug_opencl.codegen.attention import attention_arguments, attention_defines
from nnplug_opencl.codegen.kernel import Argument, Kernel, Scratch, ceil_div, read_source, round_up
from nnplug_opencl.codegen.loops import vector_width
from nnplug_opencl.codegen.teams import for_each_row
from nnplug_opencl.target import Target
from nnplug_spec import Node, Shape, Tensor

_BLOCK = 32
"""The keys between two corrections of the softmax. Their scores stay in the first-level cache."""

_LARGEST_HEAD = 1024
"""A tile's queries and results lie on its thread's stack."""

_SPLIT_KEYS = 32
"""The fewest keys that are worth a work item."""


def attend(node: Node, strides: Callable[[Tensor], Shape], target: Target) -> list[Kernel] | None:
    """Choose by how much of a vector the rows that share a group's keys would fill."""
    query, key, value = node.inputs[:3]
    sizes = key.shape[3], value.shape[3]
    if max(sizes) > _LARGEST_HEAD or any(strides(x)[3] != 1 for x in (query, key, value)):
        return None
    if strides(node.output)[3] != 1:
        return None
    rows = query.shape[1] // key.shape[1] * query.shape[2]
    defines = attention_defines(node, strides) | {"BLOCK": _BLOCK}
    lanes = math.gcd(target.lanes, *sizes)
    if 2 * rows <= lanes:
        return _by_splits(node, lanes, defines, target)
    return [_by_tiles(node, rows, defines, target)]


def _by_tiles(node: Node, rows: int, defines: dict[str, int | str], target: Target) -> Kernel:
    batch, groups, _, width = node.inputs[2].shape
    vectors = ceil_div(rows, target.lanes)
    widest = 4 if target.registers > 16 else 3
    tile_vectors = min(range(widest, 1, -1), key=lambda n: round_up(vectors, n))
    tile_vectors = min(tile_vectors, vectors)
    return Kernel(
        kind="attention",
        body=read_source(__package__, "attention.cl"),
        arguments=attention_arguments(node),
        defines={
            **defines,
            "LANES": target.lanes,
            "VECTOR": f"float{target.lanes}",
            "TILE_VECTORS": tile_vectors,
            "STRIP": 8 if 9 * tile_vectors < target.registers else 4,
            "STORE_WIDTH": vector_width(target, width),
        },
        global_size=(ceil_div(vectors, tile_vectors), groups, batch),
        local_size=(1, 1, 1),
    )


def _by_splits(
    node: Node, lanes: int, defines: dict[str, int | str], target: Target
) -> list[Kernel]:
    """Split the keys so that every core has as many work items as the others."""
    (batch, groups, keys, width), y = node.inputs[2].shape, node.output
    cores, rows = target.compute_units, y.info.size // width
    splits = min(cores // math.gcd(cores, batch * groups), ceil_div(keys, _SPLIT_KEYS))
    pitch = round_up(width + 2, 16)
    parts = Scratch("float", 4 * rows * splits * pitch)
    defines = defines | {
        "SPLITS": splits,
        "PART(head, i, split, j)": "parts[(((batch * HEADS + (head)) * QUERIES + (i)) * SPLITS"
        f" + (split)) * {pitch} + (j)]",
    }
    split = Kernel(
        kind="attention_split",
        body=read_source(__package__, "attention_split.cl"),
        arguments=attention_arguments(node) | {"parts": parts},
        defines=defines | {"LANES": lanes, "VECTOR": f"float{lanes}"},
        global_size=(splits, groups, batch),
        local_size=(1, 1, 1),
    )
    body = read_source(__package__, "attention_merge.cl")
    ends: dict[str, Argument] = {"parts": parts, "y": y}
    return [split, for_each_row(target, "attention_merge", (rows, width), body, ends, defines)]
