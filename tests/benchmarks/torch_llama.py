"""The Llamas of `llamas.py` for PyTorch, with a static cache."""

import torch
from llamas import CONTEXT, EPSILON, seeded_weights
from torch import nn
from torch.nn import functional


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        for name, value in seeded_weights(shape).items():
            self.register_buffer(name, torch.from_numpy(value))
        for name in (f"{half}{n}" for half in ("keys", "values") for n in range(shape.layers)):
            self.register_buffer(name, torch.zeros(1, shape.groups, CONTEXT, shape.depth).half())

    def forward(self, tokens, positions):
        x, cos, sin = self.table[tokens], self.cos[positions], self.sin[positions]
        seen = torch.arange(CONTEXT, device=x.device) <= positions[:, None]

        def project(x, name):
            return functional.linear(x, getattr(self, name))

        def normalize(x, number):
            return functional.rms_norm(x, x.shape[-1:], getattr(self, f"norm{number}"), EPSILON)

        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        for n in range(self.shape.layers):
            normal = normalize(x, 2 * n)
            query, key, value = (
                project(normal, f"{part}{n}").unflatten(-1, (-1, self.shape.depth)).transpose(1, 2)
                for part in ("query", "key", "value")
            )
            keys = getattr(self, f"keys{n}").index_copy_(2, positions, rotate(key))
            values = getattr(self, f"values{n}").index_copy_(2, positions, value)
            mixed = functional.scaled_dot_product_attention(
                rotate(query), keys, values, seen, enable_gqa=True
            )
            x = x + project(mixed.transpose(1, 2).flatten(2), f"out{n}")
            normal = normalize(x, 2 * n + 1)
            hidden = functional.silu(project(normal, f"gate{n}")) * project(normal, f"up{n}")
            x = x + project(hidden, f"down{n}")
        return project(normalize(x, 2 * self.shape.layers), "table")
