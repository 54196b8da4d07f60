"""Convolutions and matrix products: each is stated as a problem, and offered to the family."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnplug_opencl import cpu, gpu
from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.indexing import broadcast_strides, dense, flat_offset
from nnplug_opencl.codegen.kernel import Kernel, fit_device, packed_from
from nnplug_opencl.codegen.scalars import limits, zero_point
from nnplug_opencl.layers.direct import direct
from nnplug_opencl.layers.job import Job
from nnplug_opencl.problems import Convolution, Family, MatrixProduct
from nnplug_opencl.target import Target
from nnplug_opencl.weights import fits_bfloat16
from nnplug_spec import (
    BatchMatMul,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    FullyConnected,
    Layer,
    Node,
    Tensor,
    TensorInfo,
)

_FAMILIES: Mapping[str, Family] = {"cpu": cpu, "gpu": gpu}


def product(layer: Layer, job: Job) -> Sequence[Kernel]:
    """Compute the product that starts the job, with the other layers as its epilogue."""
    return _multiply(job.node, Epilogue.of(job.nodes), job.target)


def sums_of(
    x: Tensor, weights: Tensor, bias: Tensor | None, target: Target
) -> tuple[Sequence[Kernel], Tensor]:
    """Return kernels for `x @ weights.T + bias`, and the tensor of unscaled sums that they fill."""
    shape = (*x.shape[:-1], weights.shape[0])
    sums = Tensor(
        "sums", TensorInfo(shape, DataType.FLOAT32 if x.dtype.is_float else DataType.SIGNED32)
    )
    unread = Tensor("bias", (x if x.dtype.is_float else sums).info.with_shape(shape[-1:]))
    scaled = Tensor("scaled", x.info.with_shape(shape))
    node = Node("product", FullyConnected(), [x, weights, bias or unread], [scaled])
    return _multiply(node, Epilogue.unscaled(sums, bias), target), sums


def _multiply(node: Node, epilogue: Epilogue, target: Target) -> Sequence[Kernel]:
    """Return the family's kernels if it has any that fit the device, or else the direct one."""
    family, kernels = _FAMILIES[target.family], None
    problem = as_convolution(node, epilogue)
    if problem is not None and _fits_32_bits(problem):
        is_depthwise = 1 < problem.groups == problem.channels == problem.filters
        kernels = (family.depthwise if is_depthwise else family.convolution)(problem, target)
    elif isinstance(node.layer, BatchMatMul) and node.output.dtype.is_float:
        kernels = family.matrix_product(_as_matrix_product(node, epilogue), target)
    if not kernels or not fit_device(kernels, target):
        kernels = [direct(node, epilogue, target)]
    weights, groups = node.inputs[1], problem.groups if problem else None
    return packed_from(kernels, weights, (type(node.layer), weights.info, groups))


def as_convolution(node: Node, epilogue: Epilogue) -> Convolution | None:
    """State a product as a convolution, if its weights are one constant matrix or filter bank."""
    layer, (x, weights, *_), y = node.layer, node.inputs, node.output
    value, code = weights.value, weights.info.quantization
    if value is None or x.dtype.numpy.itemsize > 4:
        return None
    zeros = np.broadcast_to(code.zero_points if code else 0, y.shape[-1])
    if isinstance(layer, Convolution2d | DepthwiseConvolution2d):
        return Convolution(
            x=x,
            batch=x.shape[0],
            input_size=(x.shape[1], x.shape[2]),
            channels=x.shape[3],
            output_size=(y.shape[1], y.shape[2]),
            filters=y.shape[3],
            window=layer.kernel,
            stride=layer.stride,
            dilation=layer.dilation,
            padding=(layer.padding[0][0], layer.padding[1][0]),
            groups=layer.groups if isinstance(layer, Convolution2d) else x.shape[3],
            weights=value if isinstance(layer, Convolution2d) else value.transpose(3, 1, 2, 0),
            weight_zero_points=zeros,
            epilogue=epilogue,
        )
    if isinstance(layer, BatchMatMul) and math.prod(value.shape[:-2]) == 1:
        value = value.reshape(value.shape[-2:]).T
    elif not isinstance(layer, FullyConnected):
        return None
    image = 1, math.prod(x.shape[:-1])
    return Convolution(
        x=x,
        batch=1,
        input_size=image,
        channels=x.shape[-1],
        output_size=image,
        filters=y.shape[-1],
        weights=value[:, None, None, :],
        fits_bfloat16=lambda: fits_bfloat16(weights),
        weight_zero_points=zeros,
        epilogue=epilogue,
    )


def _fits_32_bits(problem: Convolution) -> bool:
    """Whether no input can overflow a quantized sum, with these weights and room for a bias."""
    x = problem.x
    if not x.dtype.is_quantized:
        return True
    if problem.weights.itemsize > 1:
        return False
    reach = max(abs(end - zero_point(x.info)) for end in limits(x.dtype))
    if reach * 255 * problem.depth < 2**30:
        return True
    return bool(reach * np.abs(problem.centred_weights()).sum((1, 2, 3)).max() < 2**30)


def _as_matrix_product(node: Node, epilogue: Epilogue) -> MatrixProduct:
    (a, b), shape = node.inputs, node.output.shape

    def start(tensor: Tensor) -> str:
        strides = broadcast_strides(tensor.shape, dense(tensor.shape), len(shape))
        return flat_offset("batch", shape[:-2], strides[:-2])

    return MatrixProduct(
        a=a,
        b=b,
        batches=math.prod(shape[:-2]),
        rows=shape[-2],
        depth=a.shape[-1],
        columns=shape[-1],
        a_start=start(a),
        b_start=start(b),
        a_strides=dense(a.shape)[-2:],
        b_strides=dense(b.shape)[-2:],
        epilogue=epilogue,
    )
