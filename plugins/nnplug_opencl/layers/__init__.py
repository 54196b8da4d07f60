"""The kernels of each layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve

import nnplug_spec as spec
from nnplug_opencl.codegen.kernel import Kernel, fit_device, through_scratch
from nnplug_opencl.gpu.layers import gpu_kernels
from nnplug_opencl.layers import elementwise, movement, products, recurrent, reductions, resampling
from nnplug_opencl.layers.attention import attention
from nnplug_opencl.layers.blocks import block_gather, block_product
from nnplug_opencl.layers.cache_update import cache_update
from nnplug_opencl.layers.cpu_groups import merged_kernels
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.rearranging import is_traceable, rearrange
from nnplug_opencl.layers.rotary import rotary_embedding
from nnplug_opencl.layers.transposed import transposed_convolution
from nnplug_opencl.target import Target

_GENERATORS: Mapping[type[spec.Layer], Callable[[Any, Job], Sequence[Kernel]]] = {
    spec.ArgMinMax: reductions.arg_min_max,
    spec.Attention: attention,
    spec.BatchMatMul: products.product,
    spec.BlockQuantizedFullyConnected: block_product,
    spec.BlockQuantizedGather: block_gather,
    spec.BroadcastTo: movement.broadcast_to,
    spec.CacheUpdate: cache_update,
    spec.Concat: movement.concat,
    spec.Convolution2d: products.product,
    spec.DepthwiseConvolution2d: products.product,
    spec.FullyConnected: products.product,
    spec.Gather: movement.gather,
    spec.LayerNormalization: reductions.layer_normalization,
    spec.LogSoftmax: reductions.softmax,
    spec.Lstm: recurrent.lstm,
    spec.Pad: movement.pad,
    spec.Pooling2d: resampling.pooling,
    spec.Reduce: reductions.reduce,
    spec.Reshape: movement.reshape,
    spec.Resize: resampling.resize,
    spec.RmsNormalization: reductions.layer_normalization,
    spec.RotaryEmbedding: rotary_embedding,
    spec.Softmax: reductions.softmax,
    spec.Splitter: movement.split,
    spec.StridedSlice: movement.strided_slice,
    spec.Transpose: movement.transpose,
    spec.TransposeConvolution2d: transposed_convolution,
}


def generate(
    node: spec.Node, target: Target, views: Mapping[spec.Tensor, spec.Shape] | None = None
) -> Sequence[Kernel]:
    """Return the launches that compute a layer, which may stand for several."""
    views = views or {}
    if not isinstance(node.layer, spec.Fused | spec.PreCompiled):
        return _generate(Job((node,), target, views))
    # The host may have rewired the node since it matched, so its tensors pair by position.
    inside = node.layer.subgraph if isinstance(node.layer, spec.Fused) else node.layer.payload
    outer = dict(zip(inside.inputs + inside.outputs, node.inputs + node.outputs, strict=True))
    inner_views = {inner: views[tensor] for inner, tensor in outer.items() if tensor in views}
    job = Job(inside.nodes, target, inner_views)
    kernels: Sequence[Kernel] | None = None
    if isinstance(node.layer, spec.PreCompiled) and target.family == "cpu":
        kernels = merged_kernels(job)
    elif isinstance(node.layer, spec.PreCompiled):
        kernels = gpu_kernels(job.nodes, inside.outputs, job.strides, target)
    if not kernels:
        kernels = _merged(job, inside.outputs) if any(map(is_traceable, job.nodes)) else _chain(job)
    return [kernel.replacing(outer) for kernel in kernels]


def _merged(job: Job, outputs: Sequence[spec.Tensor]) -> Sequence[Kernel]:
    """Trace each result through layers that move elements, unless they follow a product."""
    if job.node.layer.elementwise or is_traceable(job.node):
        return [rearrange(job, y) for y in outputs]
    return _generate(job)


def _chain(job: Job) -> Sequence[Kernel]:
    """Give a chain one pass, or more if it broadcasts a result: that is then computed only once."""
    nodes = job.nodes
    cut = next((i for i, n in enumerate(nodes) if n.output.shape != nodes[0].output.shape), None)
    if cut is None:
        return _generate(job)
    kernels = [*_generate(evolve(job, nodes=nodes[:cut])), *_chain(evolve(job, nodes=nodes[cut:]))]
    return through_scratch(kernels, nodes[cut - 1].output)


def _generate(job: Job) -> Sequence[Kernel]:
    layer = job.node.layer
    if job.target.holds_warp:
        kernels = gpu_kernels(job.nodes, job.nodes[-1].outputs, job.strides, job.target)
        if kernels and fit_device(kernels, job.target):
            return kernels
    return elementwise.chain(job) if layer.elementwise else _GENERATORS[type(layer)](layer, job)
