"""Attention on tensor cores, in one pass that never stores the scores."""

import math
from collections.abc import Sequence

from attrs import evolve, frozen

from nnplug_opencl.codegen.kernel import Argument, Kernel, Scratch, ceil_div, read_source, round_up
from nnplug_opencl.codegen.loops import for_each
from nnplug_opencl.codegen.scalars import c_type, float_literal, from_real, to_real
from nnplug_opencl.gpu.quads import Defines, has_tensor_cores, instructions, load_quad
from nnplug_opencl.gpu.tiling import CHAIN_LOCAL_BYTES
from nnplug_opencl.gpu.views import View, result_view, source_view
from nnplug_opencl.target import VECTOR_ALIGNMENT, Target
from nnplug_spec import Attention, DataType, Node, Tensor

_WARP_ROWS = 16
_MOST_SPLITS = 32
_LONG_TERMS = 2**23
"""The multiply-adds for each compute unit from which the kernel is better launched alone."""


@frozen
class Tiling:
    """The parameters of `attention.cl`, which explains them."""

    warps_down: int
    slices: int
    warp_keys: int
    splits: int = 1


def suits(node: Node, target: Target) -> bool:
    """Whether the layer is an attention whose tiles fit the device."""
    return isinstance(node.layer, Attention) and bool(choose_tiling(node, target))


def choose_tiling(node: Node, target: Target) -> Tiling | None:
    """Return the largest tile that fits, if any does. Split the keys where rows are too few."""
    (batch, heads, queries, _), (_, groups, keys, _) = (x.shape for x in node.inputs[:2])
    rows, warps = heads // groups * queries, target.group_size // 32
    shapes = [Tiling(warps, 1, warp_keys) for warp_keys in (64, 32, 16)]
    if rows <= _WARP_ROWS:
        shapes.insert(0, Tiling(1, warps, 16))
    room = target.local_memory_bytes - CHAIN_LOCAL_BYTES * target.is_chained
    tiling = next((shape for shape in shapes if _local_bytes(shape, node, target) <= room), None)
    if tiling is None or not warps:
        return None
    wanted = target.compute_units // (
        batch * groups * ceil_div(rows, tiling.warps_down * _WARP_ROWS)
    )
    # Merging costs as much as a few tiles, unless slices make it necessary anyway.
    tiles = ceil_div(keys, tiling.slices * tiling.warp_keys) // (1 if tiling.slices > 1 else 4)
    return evolve(tiling, splits=max(min(wanted, tiles, _MOST_SPLITS), 1))


def attend(nodes: Sequence[Node], target: Target) -> list[Kernel]:
    """Run an attention, reading and writing through the rearranging layers before and after it."""
    at = next(n for n, node in enumerate(nodes) if isinstance(node.layer, Attention))
    node, tiling = nodes[at], choose_tiling(nodes[at], target)
    layer, (_, _, value, mask, length, start) = node.layer, node.inputs
    assert isinstance(layer, Attention) and tiling
    (batch, heads, queries, width), (_, groups, keys, _) = node.output.shape, value.shape
    depth, rows, info = node.inputs[0].shape[3], heads // groups * queries, node.output.info
    found = [
        *(source_view(x, nodes[:at]) for x in node.inputs[:3]),
        result_view(node.output, nodes[at + 1 :]),
    ]
    views = query, key, values, result = [view for view in found if view]

    per_quad = VECTOR_ALIGNMENT // info.dtype.numpy.itemsize
    parts, (key_quads, value_quads) = tiling.splits * tiling.slices, _line_quads(node)
    arguments: dict[str, Argument] = {
        "query_data": query.tensor,
        "key_data": key.tensor,
        "value_data": values.tensor,
    }
    shared: Defines = {
        **_scoring(layer, mask, arguments),
        "RESULT(head, query, column)": _element("y", result, "(head)", "(query)", "(column)"),
        "STORED(real)": from_real(info, "real"),
        "HEADS": heads,
        "QUERIES": queries,
        "WIDTH": width,
        "PARTS": parts,
    }
    partial = Scratch("float", 4 * batch * heads * queries * parts * (width + 2))
    defines = shared | {
        **load_quad("uint", target),
        "QUERY_TERM(head, query, term)": _element(
            "query_data", query, "(head)", "(query)", "(term)"
        ),
        "KEY(key, term)": _element("key_data", key, "group", "(key)", "(term)"),
        "VALUE(key, term)": _element("value_data", values, "group", "(key)", "(term)"),
        "LENGTH": _position("lengths", length, arguments),
        "START": _position("starts", start, arguments),
        "ELEMENT": c_type(info.dtype),
        "HALVES": info.dtype is DataType.FLOAT16,
        "WHOLE_QUADS": target.aligned and all(view.has_runs_of(per_quad) for view in views),
        "CAUSAL": layer.causal,
        "WINDOW": min(layer.window, 2**33),
        "BATCH": batch,
        "GROUPS": groups,
        "ROWS": rows,
        "KEYS": keys,
        "DEPTH": depth,
        "KEY_QUADS": key_quads,
        "VALUE_QUADS": value_quads,
        "WARPS_DOWN": tiling.warps_down,
        "SLICES": tiling.slices,
        "WARP_KEYS": tiling.warp_keys,
        "SPLITS": tiling.splits,
    }
    items = tiling.warps_down * tiling.slices * 32
    tiles = batch * groups * ceil_div(rows, tiling.warps_down * _WARP_ROWS) * tiling.splits
    terms = batch * heads * queries * keys * (key_quads + value_quads) * 8
    first = Kernel(
        kind="attention",
        body=read_source(__package__, "attention.cl"),
        functions=instructions(target),
        arguments=arguments | ({"parts": partial} if parts > 1 else {"y": result.tensor}),
        defines=defines,
        global_size=(tiles * items,),
        local_size=(items,),
        local_bytes=_local_bytes(tiling, node, target),
        is_long=terms > _LONG_TERMS * target.compute_units,
    )
    if parts == 1:
        return [first]
    body = read_source(__package__, "attention_merge.cl")
    ends: dict[str, Argument] = {"parts": partial, "y": result.tensor}
    second = for_each(target, "attention_merge", info.shape, body, ends, defines=shared)
    return [first, evolve(second, functions=instructions(target))]


def _line_quads(node: Node) -> tuple[int, int]:
    """Return the quads that a key and a value take, with the padding that warp products need."""
    key, value = (ceil_div(x.shape[3] * x.dtype.numpy.itemsize, 16) for x in node.inputs[1:3])
    return round_up(key, 2), round_up(value, 2 if node.output.dtype is DataType.FLOAT16 else 8)


def _local_bytes(tiling: Tiling, node: Node, target: Target) -> int:
    stage = tiling.slices * tiling.warp_keys * (sum(_line_quads(node)) + 2)
    exchange = 0 if has_tensor_cores(target) else 2 * tiling.warps_down * tiling.slices * 32
    return 16 * (2 * stage + exchange)


def _element(name: str, view: View, *indices: str) -> str:
    return f"{name}[{view.offset(['batch', *indices])}]"


def _position(name: str, tensor: Tensor, arguments: dict[str, Argument]) -> str:
    if tensor.value is not None and tensor.info.size == 1:
        return f"(int)({tensor.value.item()})"
    arguments[name] = tensor
    return f"{name}[{'batch' if tensor.info.size > 1 else 0}]"


def _scoring(layer: Attention, mask: Tensor, arguments: dict[str, Argument]) -> Defines:
    """Define a product's `SCALED` score, the `MASK` to add, and the `POWER` of a difference."""
    is_masked = mask.value is None or bool(mask.value.any())
    # Scores are kept in powers of two, unless a mask's lowest float could overflow in that unit.
    early, late = (1, math.log2(math.e)) if is_masked else (math.log2(math.e), 1)
    scaled = f"(score) * {float_literal(layer.scale * early)}"
    if layer.softcap:
        inner = f"(score) * {float_literal(layer.scale / layer.softcap)}"
        scaled = f"hyperbolic_tangent({inner}) * {float_literal(layer.softcap * early)}"
    added = "-0.0f"
    if is_masked:
        arguments["mask"] = mask
        added = to_real(mask.info, _element("mask", View.of(mask), "(head)", "(query)", "(key)"))
    return {
        "SCALED(score)": f"({scaled})",
        "MASK(head, query, key)": added,
        "POWER(difference)": f"power_of_two((difference) * {float_literal(late)})",
    }
