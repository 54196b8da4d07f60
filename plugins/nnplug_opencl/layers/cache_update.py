"""The cache update, a run of elements at a time. A GPU has a kernel of its own."""

from nnplug_opencl.codegen.attention import cache_sizes
from nnplug_opencl.codegen.kernel import Kernel, ceil_div
from nnplug_opencl.codegen.loops import share, vector_width
from nnplug_opencl.layers.job import Job
from nnplug_spec import CacheUpdate

_BODY = """
#define COPY(source, first, end) \\
    VECTORIZE(WIDTH) for (long i = (first) * INNER; i < (end) * INNER; i++) y[origin + i] = source
NO_UNROLL for (int outer = id0 * EACH; outer < MIN((id0 + 1) * EACH, OUTER); outer++) {
    const long start = starts[outer / OUTER_PER_START], origin = outer * CAPACITY * INNER;
    const long first = MIN(MAX(start, 0), CAPACITY), end = MIN(MAX(start + COUNT, 0), CAPACITY);
    COPY(update[(outer * COUNT - start) * INNER + i], first, end);
    if (y != cache) {
        COPY(cache[origin + i], 0, first);
        COPY(cache[origin + i], end, CAPACITY);
    }
}"""


def cache_update(layer: CacheUpdate, job: Job) -> list[Kernel]:
    """Write the update, and the rest of the cache only if the output lies elsewhere."""
    (cache, update, starts), target = job.node.inputs, job.target
    sizes = cache_sizes(job.node)
    outer = sizes["OUTER"]
    each = share(target, outer, cache.info.size // outer)
    kernel = Kernel(
        kind="cache_update",
        body=_BODY,
        arguments={"cache": cache, "update": update, "starts": starts, "y": job.node.output},
        defines={**sizes, "EACH": each, "WIDTH": vector_width(target, update.info.size // outer)},
        global_size=(ceil_div(outer, each),),
        local_size=(1,),
    )
    return [kernel]
