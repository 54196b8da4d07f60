"""Transposed convolutions: a matrix product gives every tap's terms, which are then added."""

import math
from collections.abc import Sequence

import numpy as np

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.indexing import dense, names, offset
from nnplug_opencl.codegen.kernel import Kernel, packed_from, through_scratch
from nnplug_opencl.codegen.loops import Fold, for_each
from nnplug_opencl.codegen.scalars import c_type
from nnplug_opencl.layers.direct import sum_type
from nnplug_opencl.layers.job import Job
from nnplug_opencl.layers.products import product, sums_of
from nnplug_opencl.layers.windows import window_loops
from nnplug_spec import Array, Quantization, Tensor, TensorInfo, TransposeConvolution2d

_MOST_TERMS = 1 << 26
"""The terms wait in scratch, four bytes each."""


def transposed_convolution(layer: TransposeConvolution2d, job: Job) -> Sequence[Kernel]:
    """Spread each pixel with the family's product, or else gather each output directly."""
    (x, weights, _), shape = job.node.inputs, job.node.output.shape
    taps, filters = math.prod(layer.kernel), shape[3]
    spread = (*x.shape[:3], *layer.kernel, filters)
    if (
        layer.groups > 1
        or weights.value is None
        or math.prod(spread) > _MOST_TERMS
        or not job.target.fits_buffer(4 * math.prod(spread))
        or sum_type(x, taps * x.shape[3]) == "long"
    ):
        return product(layer, job)

    first, terms = sums_of(x, _by_tap(weights, weights.value), None, job.target)
    source = offset(["i0", "at1", "at2", "k1", "k2", "i3"], dense(spread))
    fold = Fold(
        c_type=c_type(terms.dtype),
        start="0",
        loops=window_loops(layer, x.shape),
        step=f"total += terms[{source}];",
        terms=taps,
    )
    epilogue = Epilogue.of(job.nodes)
    store = f"STORE(total, {offset(names(3), dense(shape[:3]))}, i3);"
    arguments = {"terms": terms, **epilogue.arguments}
    second = for_each(
        job.target, "overlap", shape, store, arguments, fold=fold, defines=epilogue.defines
    )
    return through_scratch([*packed_from(first, weights, "by tap"), second], terms)


def _by_tap(weights: Tensor, value: Array) -> Tensor:
    """Return the weights as a matrix with a row for each tap and filter."""
    matrix = np.moveaxis(value, 0, 2).reshape(-1, value.shape[3])
    code = weights.info.quantization
    if code is not None and code.per_channel:
        rows = len(matrix)
        code = Quantization(np.resize(code.scales, rows), np.resize(code.zero_points, rows), 0)
    return Tensor("weights by tap", TensorInfo(matrix.shape, weights.dtype, code), matrix)
