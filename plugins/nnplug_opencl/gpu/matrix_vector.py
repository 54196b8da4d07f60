"""Products with so few rows that reading the weights is all their time, as in decoding a token.

Such a kernel is brief beside the wait for the one before. So it also takes the normalization before
it, and the gate or the rotation that follows.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import frozen

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.indexing import broadcast_strides, dense, flat_offset
from nnplug_opencl.codegen.kernel import Argument, Kernel, ceil_div, read_source
from nnplug_opencl.codegen.scalars import c_type, float_literal, from_real, to_real
from nnplug_opencl.gpu.quads import Defines, instructions
from nnplug_opencl.gpu.tiling import GROUPS_IN_A_CHAIN
from nnplug_opencl.target import Target
from nnplug_spec import (
    BlockQuantizedFullyConnected,
    DataType,
    FullyConnected,
    Node,
    Reshape,
    RmsNormalization,
    RotaryEmbedding,
)

_MOST_ROWS = 4
_MOST_CODES = 16
"""In a chunk. With more, neighbouring work items would read terms that lie too far apart."""
_READS_IN_FLIGHT = 16
_TERMS_IN_FLIGHT = 64


@frozen
class Sharing:
    """The parameters of `matrix_vector.cl`, which explains them."""

    team: int
    item_slots: int
    burst: int


def suits(node: Node) -> bool:
    """Whether the layer is a product of floats with few rows, whose depth is whole chunks."""
    if not isinstance(node.layer, FullyConnected | BlockQuantizedFullyConnected):
        return False
    x, (chunk, words) = node.inputs[0], _chunk(node)
    return (
        x.dtype.is_float
        and x.info.size <= _MOST_ROWS * x.shape[-1]
        and x.shape[-1] % chunk == 0
        and words in (2, 4)
    )


def takes(nodes: Sequence[Node]) -> bool:
    """Whether these are a product and a rotation, or one or two alike and arithmetic on them."""
    _, products, tail = _parts(nodes)
    kinds = {(node.layer, node.inputs[1].shape) for node in products}
    made = {node.output for node in nodes}
    if len(kinds) != 1 or any(x in made for node in products for x in node.inputs[1:]):
        return False
    if tail and isinstance(tail[-1].layer, RotaryEmbedding):
        return len(products) == 1 and all(isinstance(node.layer, Reshape) for node in tail[:-1])
    shape = products[0].output.shape
    return len(products) <= 2 and all(n.layer.elementwise and n.output.shape == shape for n in tail)


def _parts(nodes: Sequence[Node]) -> tuple[Node | None, list[Node], list[Node]]:
    """Return the normalization, the products, and the layers after them."""
    norm = nodes[0] if isinstance(nodes[0].layer, RmsNormalization) else None
    products = [node for node in nodes if suits(node)]
    return norm, products, [node for node in nodes if node is not norm and node not in products]


def multiply(nodes: Sequence[Node], all_slots: int, target: Target) -> Kernel:
    """Run layers that the kernel `takes`, after an RMS normalization if they start with one.

    `all_slots` counts the columns of these products and of those that run beside them.
    """
    norm, products, tail = _parts(nodes)
    head, x = products[0], nodes[0].inputs[0]
    depth, columns = x.shape[-1], head.output.shape[-1]
    rows, (chunk, words) = x.info.size // depth, _chunk(head)

    arguments, defines = _matrices(products)
    is_rotated = any(isinstance(node.layer, RotaryEmbedding) for node in tail)
    finish = (_rotated if is_rotated else _finished)(products, tail)
    if norm and isinstance(norm.layer, RmsNormalization):
        arguments["gain"] = norm.inputs[1]
        defines["EPSILON"] = float_literal(norm.layer.epsilon)
    if target.aligned:
        read = f"STREAM_WORDS_{words}(to, (global const uint{words} *)(from) + (chunk))"
        read_quad = "*(global const uint4 *)(from)"
    else:
        count = 4 * words // head.inputs[1].dtype.numpy.itemsize
        read = f"vstore{words}(as_uint{words}(vload{count}(chunk, from)), 0, to)"
        read_quad = f"as_uint4(vload{16 // x.dtype.numpy.itemsize}(0, from))"

    slots, together = columns * len(products), 2 if is_rotated else len(products)
    sharing = choose_sharing(rows, depth, chunk, all_slots, together, target)
    items, lines = target.group_size, rows * (sharing.item_slots + bool(norm))
    teams = items // sharing.team
    return Kernel(
        kind="matrix_vector",
        body=read_source(__package__, "matrix_vector.cl"),
        functions=instructions(target),
        arguments={"x": x, **arguments, **finish.arguments},
        defines={
            **defines,
            **finish.defines,
            "READ_QUAD(from)": read_quad,
            "READ_CHUNK(to, from, chunk)": read,
            "ELEMENT": c_type(x.dtype),
            "REAL(stored)": to_real(x.info, "(stored)"),
            "HALVES": x.dtype is DataType.FLOAT16,
            "NORMALIZED": bool(norm),
            "ROWS": rows,
            "DEPTH": depth,
            "SLOTS": slots,
            "TOGETHER": together,
            "CHUNK": chunk,
            "CHUNK_WORDS": words,
            "ITEMS": items,
            "TEAM": sharing.team,
            "ITEM_SLOTS": sharing.item_slots,
            "BURST": sharing.burst,
        },
        global_size=(ceil_div(slots, teams * sharing.item_slots) * items,),
        local_size=(items,),
        local_bytes=lines * teams * (sharing.team + 4) * 4,
        streamed=tuple(arguments),
    )


def choose_sharing(
    rows: int, depth: int, chunk: int, slots: int, together: int, target: Target
) -> Sharing:
    """Give each work item a few turns, and so many slots that all groups can run at once."""
    chunks, team = depth // chunk, 8
    while team < target.group_size and chunks > 4 * team:
        team *= 2
    item_slots, teams = (
        together,
        GROUPS_IN_A_CHAIN * target.compute_units * target.group_size // team,
    )
    while item_slots < (8 if rows <= 2 else 4) and slots > teams * item_slots:
        item_slots *= 2
    turns = ceil_div(chunks, team)
    most = max(min(_READS_IN_FLIGHT // item_slots, _TERMS_IN_FLIGHT // (rows * chunk)), 1)
    return Sharing(team, item_slots, ceil_div(turns, ceil_div(turns, most)))


def _chunk(node: Node) -> tuple[int, int]:
    """Return the terms that a work item takes at a time, and the words of their weights."""
    layer = node.layer
    if not isinstance(layer, BlockQuantizedFullyConnected):
        return 16 // node.output.dtype.numpy.itemsize, 4
    codes = math.gcd(layer.block_size, max(_MOST_CODES, 64 // layer.bits))
    return codes, codes * layer.bits // 32


def _matrices(products: Sequence[Node]) -> tuple[dict[str, Argument], Defines]:
    """Describe the weights and the biases. Slots alternate between a pair of products."""
    arguments: dict[str, Argument] = {}
    choices: dict[str, list[str]] = {}
    layer, count = products[0].layer, len(products)
    for number, node in enumerate(products):
        _, weights, *_, bias = node.inputs
        column = f"COLUMN((slot) / {count})"
        arguments |= {f"weights{number}": weights, f"bias{number}": bias}
        own = {"WEIGHTS(slot)": f"weights{number} + {column} * {dense(weights.shape)[0]}"}
        if isinstance(layer, BlockQuantizedFullyConnected):
            scales, zeros = node.inputs[2:4]
            arguments |= {f"scales{number}": scales, f"zeros{number}": zeros}
            at = f"{column} * {scales.shape[1]} + (block)"
            own["SCALE(slot, block)"] = f"scales{number}[{at}]"
            own["ZERO(slot, block)"] = f"zeros{number}[{at if zeros.info.size > 1 else 0}]"
        for name, value in own.items():
            choices.setdefault(name, []).append(value)
    defines: Defines = {
        name: f"((slot) % {count} ? {values[-1]} : {values[0]})" for name, values in choices.items()
    }
    if not isinstance(layer, BlockQuantizedFullyConnected):
        return arguments, defines | {"BITS": 0}
    whole = all(map(_has_whole_zeros, products))
    return arguments, defines | {
        "BITS": layer.bits,
        "CODE_MASK": 2**layer.bits - 1,
        "BLOCK": layer.block_size,
        "WHOLE_ZEROS": whole,
    }


def _has_whole_zeros(node: Node) -> bool:
    """Whether each of a product's zero points is known to be one of the codes."""
    zeros = node.inputs[3].value
    return zeros is not None and bool(np.all(zeros == np.rint(zeros).clip(0, 255)))


def _biased(node: Node, number: int, total: str, column: str) -> str:
    """Express a product's stored element."""
    info = node.output.info
    return from_real(info, f"{total} + {to_real(info, f'bias{number}[{column}]')}")


def _finished(products: Sequence[Node], tail: Sequence[Node]) -> Epilogue:
    known = {p.output: _biased(p, n, f"(sum)[{n}]", "column") for n, p in enumerate(products)}
    epilogue = Epilogue.after(known, tail, {})
    own: Mapping[str, str] = {
        "COLUMN(slot)": "(slot)",
        "FINISH_SLOTS(total, row, slot)": f"STORE(total, row, slot / {len(products)});",
    }
    return Epilogue(epilogue.arguments, {**epilogue.defines, **own})


def _rotated(products: Sequence[Node], tail: Sequence[Node]) -> Epilogue:
    """Order the slots so that the two elements of each pair are neighbours."""
    (product,), rotation = products, tail[-1]
    (_, cos, sin), y = rotation.inputs, rotation.output
    assert isinstance(rotation.layer, RotaryEmbedding)
    size, pairs = y.shape[-1], cos.shape[-1]
    apart = f"(slot) / {size} * {size} + (slot) % {size} / 2 + (slot) % 2 * {pairs}"
    column = f"((slot) % {size} < {2 * pairs} ? {apart} : (slot))"
    strides = broadcast_strides(cos.shape, dense(cos.shape), y.info.rank)
    angles = flat_offset(f"(start + slot) / {size}", y.shape[:-1], strides[:-1])
    a, b = (
        to_real(y.info, _biased(product, 0, f"total[{n}]", f"COLUMN(slot + {n})")) for n in (0, 1)
    )
    finish = f"""{{
        const uint start = row * SLOTS, pair = slot % {size} / 2;
        const uint angle = {angles} + min(pair, {pairs - 1}u);
        const float a = {a}, b = {b};
        const float c = {to_real(y.info, "cosines[angle]")}, s = {to_real(y.info, "sines[angle]")};
        y[start + COLUMN(slot)] = {from_real(y.info, f"pair < {pairs} ? a * c - b * s : a")};
        y[start + COLUMN(slot + 1)] = {from_real(y.info, f"pair < {pairs} ? b * c + a * s : b")};
    }}"""
    return Epilogue(
        {"y": y, "cosines": cos, "sines": sin},
        {
            "COLUMN(slot)": "(slot)" if rotation.layer.interleaved else column,
            "FINISH_SLOTS(total, row, slot)": finish,
        },
    )
