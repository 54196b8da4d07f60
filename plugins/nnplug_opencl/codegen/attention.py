"""An attention's and a cache update's operands and rules as macros, for all their kernels."""

import math
from collections.abc import Callable

from nnplug_opencl.codegen.indexing import broadcast_strides, offset
from nnplug_opencl.codegen.kernel import Argument
from nnplug_opencl.codegen.scalars import float_literal, from_real, to_real
from nnplug_spec import Attention, CacheUpdate, Node, Shape, Tensor

_AXES = "(batch)", "(head)", "(i)", "(j)"


def attention_arguments(node: Node) -> dict[str, Argument]:
    """Return the tensors under the names that the macros use."""
    names = "queries", "keys", "values", "mask", "lengths", "starts"
    return {**dict(zip(names, node.inputs, strict=True)), "y": node.output}


def cache_sizes(node: Node) -> dict[str, int]:
    """Return a cache update's sizes, with the cache seen as `[OUTER, CAPACITY, INNER]`."""
    layer, (cache, update, starts) = node.layer, node.inputs
    assert isinstance(layer, CacheUpdate)
    outer = math.prod(cache.shape[: layer.axis])
    return {
        "OUTER": outer,
        "OUTER_PER_START": outer // starts.info.size,
        "CAPACITY": cache.shape[layer.axis],
        "COUNT": update.shape[layer.axis],
        "INNER": math.prod(cache.shape[layer.axis + 1 :]),
    }


def attention_defines(node: Node, strides: Callable[[Tensor], Shape]) -> dict[str, int | str]:
    """Return the sizes, and macros that need the variable `batch`.

    - `QUERY`, `KEY`, `VALUE` and `Y` are elements as stored, by `(head, i, j)`. The head of a key
      or a value is its group, which `SHARE` heads read.
    - Query `i` sees the keys from `FIRST_KEY(i)` to before `END_KEY(i)`. Neither falls as `i`
      grows, and both lie within the tensor whatever the length and the start hold.
    - `MASKED(score, head, i, j)` caps a scaled score and adds the mask.
    """
    layer, (query, key, value, mask, length, start) = node.layer, node.inputs
    assert isinstance(layer, Attention)
    (_, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape

    def element(name: str, tensor: Tensor) -> str:
        return f"{name}[{offset(_AXES, broadcast_strides(tensor.shape, strides(tensor), 4))}]"

    def of_batch(name: str, tensor: Tensor) -> str:
        return f"{name}[batch * {strides(tensor)[0] if tensor.info.size > 1 else 0}]"

    score = "(score)"
    if layer.softcap:
        cap = float_literal(layer.softcap)
        score = f"({cap} * hyperbolic_tangent({score} / {cap}))"
    if mask.value is None or mask.value.any():
        score = f"({score} + {to_real(mask.info, element('mask', mask))})"
    after = f"(long){of_batch('starts', start)} + (i) + 1"
    return {
        "HEADS": heads,
        "SHARE": heads // groups,
        "QUERIES": queries,
        "DEPTH": depth,
        "WIDTH": width,
        "SCALE": float_literal(layer.scale),
        "QUERY(head, i, j)": element("queries", query),
        "KEY(head, i, j)": element("keys", key),
        "VALUE(head, i, j)": element("values", value),
        "Y(head, i, j)": element("y", node.output),
        "REAL(stored)": to_real(query.info, "(stored)"),
        "STORED(real)": from_real(query.info, "real"),
        "VALID": f"MIN(MAX({of_batch('lengths', length)}, 0), {keys})",
        "WITHIN(j)": "((int)MIN(MAX(j, 0), VALID))",
        "FIRST_KEY(i)": f"WITHIN({after} - {layer.window}L)" if layer.window else "0",
        "END_KEY(i)": f"WITHIN({after})" if layer.causal else "VALID",
        "HIDES_KEYS": layer.causal or layer.window > 0,
        "MASKED(score, head, i, j)": score,
        # While every score so far is minus infinity, their powers are 0 and not NaN.
        "POWER(score, peak)": "exponential((score) - MAX(peak, -FLT_MAX))",
    }
