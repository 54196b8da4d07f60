"""The kernels of the groups that `merging.cpu` makes."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from nnplug_opencl import cpu
from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.formulas import formula
from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed, packed_from, through_scratch
from nnplug_opencl.cpu.expansion import expand
from nnplug_opencl.layers.elementwise import chain
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.products import as_convolution
from nnplug_spec import (
    Array,
    Cast,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    FullyConnected,
    Node,
    Quantization,
    Tensor,
    TensorInfo,
)


def merged_kernels(job: Job) -> Sequence[Kernel] | None:
    """Return a group's kernels, or None if it is too large for them."""
    return _expansion(job) if isinstance(job.node.layer, Convolution2d) else _byte_product(job)


def _expansion(job: Job) -> Sequence[Kernel] | None:
    """Run a pointwise convolution, perhaps an activation, a depthwise one and its epilogue."""
    nodes = job.nodes
    cut = next(i for i, n in enumerate(nodes) if isinstance(n.layer, DepthwiseConvolution2d))
    first = as_convolution(nodes[0], Epilogue.of(nodes[:cut]))
    second = as_convolution(nodes[cut], Epilogue.of(nodes[cut:]))
    assert first is not None
    assert second is not None
    activation = formula(nodes[1], ["(real)"]) if cut > 1 else "(real)"
    kernel = expand(first, nodes[0].inputs[2], activation, second, job.target)
    if kernel is None:
        return None
    kernels = packed_from([kernel], nodes[0].inputs[1], "pointwise", only="first_weights")
    return packed_from(kernels, nodes[cut].inputs[1], "depthwise", only="weights")


def _byte_product(job: Job) -> Sequence[Kernel] | None:
    """Multiply `(bytes - zero) @ weights.T` in integers, and take the zero's share off afterwards.

    The layers before the subtraction make the bytes, and those after the product are its epilogue.
    """
    cut = next(i for i, n in enumerate(job.nodes) if isinstance(n.layer, FullyConnected))
    (*before, subtraction), (product, *after) = job.nodes[:cut], job.nodes[cut:]
    (real, zero), (_, weights, bias) = subtraction.inputs, product.inputs
    stored = Tensor("bytes", TensorInfo(real.shape, DataType.UNSIGNED8))
    narrowing = Node("bytes", Cast(DataType.UNSIGNED8), [real], [stored])

    def row_sums() -> Array:
        return np.asarray(weights.require_value().sum(1, np.float64), np.float32)

    totals = Packed("float", row_sums, layout="row sums")
    given: dict[str, Argument] = {"zero": zero, "totals": totals, "bias": bias}
    result = "((float)(sum) - zero[0] * totals[column] + bias[column])"
    problem = as_convolution(product, Epilogue.after({product.output: result}, after, given))
    assert problem is not None
    x = Tensor("codes", TensorInfo(real.shape, DataType.QASYMM_U8, Quantization(1.0, 0)))
    kernels = cpu.convolution(evolve(problem, x=x), job.target)
    if kernels is None:
        return None
    kernels = [kernel.replacing({x: stored}) for kernel in packed_from(kernels, weights, "bytes")]
    return through_scratch([*chain(evolve(job, nodes=(*before, narrowing))), *kernels], stored)
