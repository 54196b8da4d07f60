"""How much work a layer is."""

import math

import nnplug_spec as spec
from nnplug_spec import Node

MOVEMENTS = (
    spec.BroadcastTo,
    spec.Concat,
    spec.Gather,
    spec.Pad,
    spec.Reshape,
    spec.Splitter,
    spec.StridedSlice,
    spec.Transpose,
)


def count_operations(node: Node) -> int:
    """Count a layer's multiply-accumulates, or else the elements that it computes on."""
    layer, sizes = node.layer, [tensor.info.size for tensor in node.inputs]
    output = node.output.info.size if node.outputs else 0
    match layer:
        case spec.Convolution2d() | spec.FullyConnected():
            return output * math.prod(node.inputs[1].shape[1:])
        case spec.DepthwiseConvolution2d() | spec.Pooling2d():
            return output * math.prod(layer.kernel)
        case spec.TransposeConvolution2d():
            return sizes[0] * math.prod(node.inputs[1].shape[:3]) // layer.groups
        case spec.BatchMatMul():
            return output * max(node.inputs[0].shape[-1], 0)
        case spec.BlockQuantizedFullyConnected():
            return output * node.inputs[0].shape[-1]
        case spec.Attention():
            query, key = node.inputs[:2]
            return (query.info.size + output) * key.shape[2]
        case spec.BlockQuantizedGather():
            return output
        case spec.CacheUpdate() | spec.Select():  # They only choose between elements.
            return 0
        case spec.Lstm():
            return max(math.prod(node.inputs[0].shape[:2]), 0) * (sizes[1] + sizes[2])
    return 0 if isinstance(layer, MOVEMENTS) else max([output, *sizes])
