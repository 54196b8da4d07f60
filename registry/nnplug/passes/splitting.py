"""The parts of the layers that arrived after API 1.0.

Each of them took the place of several simpler layers, which older plugins may run. So unlike other
compound layers, these may be split between backends.
"""

from collections.abc import Set
from typing import Final

import numpy as np

from nnplug.graphs import attention, blocks
from nnplug.graphs.attention import Producer
from nnplug.graphs.composer import Composer
from nnplug.graphs.sharing import derived
from nnplug.passes.editing import is_empty
from nnplug.passes.parts import build_parts
from nnplug.passes.rewriting import Pass, Replacement, Sweep, rewrites, run_passes
from nnplug.passes.tidying import merge_reshapes, merge_transposes, reshape_for_trivial_transpose
from nnplug_spec import (
    Attention,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    BlockQuantizedLayer,
    CacheUpdate,
    DataType,
    FullyConnected,
    Graph,
    Layer,
    Node,
    ReduceOperation,
    RmsNormalization,
    RotaryEmbedding,
    Tensor,
    UnaryOperation,
)

SPLITTABLE: Final = (
    Attention,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    CacheUpdate,
    RmsNormalization,
    RotaryEmbedding,
)


def split(node: Node, producer: Producer = lambda _: None) -> tuple[Node, ...] | None:
    """Return the parts of such a layer, in its own type. None of them can be split in turn.

    `producer` shows how the inputs are computed, which may spare some parts.
    """
    layer, inputs = node.layer, node.inputs
    if not isinstance(layer, SPLITTABLE) or any(is_empty(x.info) for x in inputs):
        return None

    def build(op: Composer) -> Tensor:
        match layer:
            case Attention():
                is_finite = attention.is_finite(inputs[3], producer)
                return attention.attend(op, layer, *inputs, has_finite_mask=is_finite)
            case RotaryEmbedding():
                return attention.rotate(op, layer, *inputs)
            case CacheUpdate():
                return attention.update_cache(op, layer, *inputs)
            case RmsNormalization():
                return _normalize(op, layer, *inputs)
            case BlockQuantizedFullyConnected():
                matrix = _matrix(op, layer, *inputs[1:4])
                return op.emit(FullyConnected(), inputs[0], matrix, inputs[4])
            case BlockQuantizedGather():
                return op.gather(_matrix(op, layer, *inputs[:3]), inputs[3])

    return build_parts(node, build, node.name)


def merge_movements(graph: Graph, parts: Set[Node]) -> Graph:
    """Merge the transposes and reshapes among these parts with those that lead to them."""
    names = {part.name for part in parts}

    def limited(whole: Pass) -> Pass:
        @rewrites(*whole.layers)
        def merge_part(node: Node, layer: Layer, sweep: Sweep) -> Replacement:
            return whole.function(node, layer, sweep) if node.name in names else None

        return merge_part

    merges = merge_transposes, reshape_for_trivial_transpose, merge_reshapes
    return run_passes(graph, map(limited, merges))


def rounds_between_parts(node: Node) -> bool:
    """Whether the parts, in a 16-bit float, would round what the layer keeps in float32."""
    return isinstance(node.layer, Attention | RmsNormalization | RotaryEmbedding)


def _normalize(op: Composer, layer: RmsNormalization, x: Tensor, scale: Tensor) -> Tensor:
    mean_square = op.reduce(ReduceOperation.MEAN, op.mul(x, x), [-1], keep_dims=True)
    y = op.mul(x, op.unary(UnaryOperation.RSQRT, op.add(mean_square, layer.epsilon)))
    return y if scale.value is not None and (scale.value == 1).all() else op.mul(y, scale)


def _matrix(op: Composer, layer: BlockQuantizedLayer, *packed: Tensor) -> Tensor:
    """Return the real numbers of a packed matrix."""
    weights, scales, zero_points = packed
    rows, count = scales.shape
    if all(x.is_constant for x in packed):
        arrays = [x.require_value() for x in packed]
        return derived(
            ("dequantized", layer.bits),
            packed,
            lambda: op.builder.constant(blocks.dequantize(layer.bits, *arrays), name=weights.name),
        )
    # Each byte looks up its codes.
    table = blocks.unpack(np.arange(256, dtype=np.uint8)[:, None], layer.bits)
    codes = op.gather(op.constant(table, scales.dtype), op.cast(weights, DataType.SIGNED32))
    steps = op.sub(op.reshape(codes, (rows, count, -1)), op.unsqueeze(zero_points, 2))
    return op.reshape(op.mul(steps, op.unsqueeze(scales, 2)), (rows, -1))
