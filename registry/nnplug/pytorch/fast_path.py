"""The fused operator that `nn.TransformerEncoderLayer` calls in inference, in plain operators.

PyTorch's exporter has no translation for it.
"""

import torch
from torch import Tensor
from torch.nn import functional


def unfuse(graph: torch.fx.Graph) -> None:
    """Replace each call of the fused operator."""
    for node in graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd):
        node.target = _encoder_layer


def _encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    if mask is not None:
        # The operator hides a key wherever its mask is not zero. Type 1 is `[batch, keys]`.
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (num_heads, -1)).transpose(1, 2)
            for part in functional.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, mask)
        return functional.linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias)

    def feed_forward(x: Tensor) -> Tensor:
        x = functional.linear(x, ffn_weight_1, ffn_bias_1)
        x = functional.gelu(x) if use_gelu else x.relu()
        return functional.linear(x, ffn_weight_2, ffn_bias_2)

    x = src
    for block, *norm in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], *norm, eps)
    return x
