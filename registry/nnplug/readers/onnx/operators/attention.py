"""ONNX's attention and rotary embedding. Inside, a tensor is `[batch, heads, tokens, features]`.

Both have a function body, which serves the forms that the layers cannot express.
"""

import numpy as np

from nnplug.graphs.attention import as_mask, no_mask
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, filled, translates
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import Attention, DataType, RotaryEmbedding, Tensor


def by_head(op: Operator, x: Tensor, heads: int) -> Tensor:
    """Give the heads an axis of their own, unless they have one."""
    if x.info.rank == 4:
        return x
    batch, tokens, width = x.shape
    require(heads > 0 and width % heads == 0, f"{width} features are not {heads} heads")
    return op.transpose(op.reshape(x, (batch, tokens, heads, width // heads)), (0, 2, 1, 3))


def by_token(op: Operator, x: Tensor) -> Tensor:
    """Undo `by_head`."""
    batch, heads, tokens, size = x.shape
    return op.reshape(op.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))


def rotate(op: Operator, x: Tensor, cos: Tensor, sin: Tensor, interleaved: object) -> Tensor:
    """Rotate every head by angles that are `[batch or 1, tokens, pairs]`."""
    tables = (op.unsqueeze(table, 1) for table in (cos, sin))
    return op.emit(RotaryEmbedding(interleaved=bool(interleaved)), x, *tables)


def _are_static(op: Operator, *inputs: Tensor | None) -> bool:
    return not any(x and x.info.is_dynamic for x in inputs)


def _is_one_layer(op: Operator, query: Tensor, key: Tensor, *rest: Tensor | None) -> bool:
    value, mask, past, _, _ = filled(rest, 5)
    keys = key.shape[-2] + (past.shape[2] if past else 0)
    softmax = data_type(op["softmax_precision"]) if op.get("softmax_precision") else query.dtype
    return (
        _are_static(op, query, key, *rest)
        and not op.wants(3)
        and value is not None
        and value.dtype is query.dtype
        and (not mask or (mask.dtype in (query.dtype, DataType.BOOLEAN) and mask.shape[-1] == keys))
        and (op["is_causal"] or op.get("right_window_size", -1) <= 0)
        and bool(np.can_cast(query.dtype.numpy, softmax.numpy))
    )


@translates("Attention", only_if=_is_one_layer)
def attention(
    op: Operator, x: Tensor, key: Tensor, value: Tensor, *rest: Tensor | None
) -> tuple[Tensor, ...]:
    mask, past_key, past_value, counts = filled(rest, 4)
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    require(not (past_key and counts), "it cannot have both a past and nonpad_kv_seqlen")
    query = by_head(op, x, op.get("q_num_heads", 0))
    key, value = (by_head(op, each, op.get("kv_num_heads", 0)) for each in (key, value))
    if past_key and past_value:
        key, value = op.concat([past_key, key], 2), op.concat([past_value, value], 2)
    if counts:
        length = op.cast(counts, DataType.SIGNED32)
        start = op.sub(length, op.lengths([query.shape[2]]))
    else:
        length = op.lengths([key.shape[2]])
        start = op.lengths([past_key.shape[2] if past_key else 0])
    if mask and not mask.dtype.is_float:
        mask = op.select(mask, op.constant(0, x.dtype), -np.inf)
    layer = Attention(
        scale=op.get("scale", query.shape[3] ** -0.5),
        causal=bool(op["is_causal"]) or op.get("right_window_size") == 0,
        window=op.get("left_window_size", -1) + 1,
        softcap=max(op["softcap"], 0),
    )
    mask = as_mask(op, mask) if mask else no_mask(op, x.dtype)
    y = op.emit(layer, query, key, value, mask, length, start)
    return y if x.info.rank == 4 else by_token(op, y), key, value


@translates("RotaryEmbedding", only_if=_are_static)
def rotary_embedding(
    op: Operator, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    heads = by_head(op, x, op.get("num_heads", 0))
    turned = op["rotary_embedding_dim"] or heads.shape[3]
    require(2 * cos.shape[-1] == turned, f"{cos.shape[-1]} angles cannot turn {turned} features")
    if positions:
        cos, sin = op.gather(cos, positions), op.gather(sin, positions)
    y = rotate(op, heads, cos, sin, op["interleaved"])
    return y if x.info.rank == 4 else by_token(op, y)
