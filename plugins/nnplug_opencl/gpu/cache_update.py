"""The cache update, which has little to do when the output is the cache's own bytes."""

from nnplug_opencl.codegen.attention import cache_sizes
from nnplug_opencl.codegen.kernel import Kernel, ceil_div
from nnplug_opencl.target import Target
from nnplug_spec import Node

_COPIES_PER_ITEM = 32

_BODY = """
#define EACH(index, count) for (uint index = id0; index < count; index += ITEMS)
#define START(outer) (long)starts[(outer) / OUTER_PER_START]
EACH(from, OUTER * COUNT * INNER) {
    const uint outer = from / (COUNT * INNER);
    const long place = from / INNER % COUNT + START(outer);
    if (place >= 0 && place < CAPACITY)
        y[(outer * CAPACITY + (uint)place) * INNER + from % INNER] = update[from];
}
if (y != cache) EACH(at, OUTER * CAPACITY * INNER) {
    const long place = at / INNER % CAPACITY - START(at / (CAPACITY * INNER));
    if (place < 0 || place >= COUNT) y[at] = cache[at];
}"""


def update_cache(node: Node, target: Target) -> Kernel:
    """Launch few enough work items for the update alone, which loop if they must also copy."""
    (cache, update, starts), group = node.inputs, target.group_size
    copying = min(cache.info.size // _COPIES_PER_ITEM, target.items_to_fill // 2)
    items = ceil_div(max(update.info.size, copying), group) * group
    return Kernel(
        kind="cache_update",
        body=_BODY,
        arguments={"cache": cache, "update": update, "starts": starts, "y": node.output},
        defines={**cache_sizes(node), "ITEMS": items},
        global_size=(items,),
        local_size=(group,),
    )
