"""The layers: each one a frozen descriptor with its validation and shape inference."""

from typing import Final

from nnplug_spec.layers.attention import Attention, CacheUpdate, RotaryEmbedding
from nnplug_spec.layers.base import Layer
from nnplug_spec.layers.blocks import BlockQuantizedFullyConnected, BlockQuantizedGather
from nnplug_spec.layers.elementwise import (
    Activation,
    Cast,
    Comparison,
    Dequantize,
    ElementwiseBinary,
    ElementwiseUnary,
    Quantize,
    Select,
)
from nnplug_spec.layers.linear import BatchMatMul, FullyConnected, Lstm
from nnplug_spec.layers.movement import (
    BroadcastTo,
    Concat,
    Gather,
    Pad,
    Reshape,
    Splitter,
    StridedSlice,
    Transpose,
)
from nnplug_spec.layers.reductions import (
    ArgMinMax,
    LayerNormalization,
    LogSoftmax,
    Reduce,
    RmsNormalization,
    Softmax,
)
from nnplug_spec.layers.spatial import (
    Convolution2d,
    DepthwiseConvolution2d,
    Pooling2d,
    Resize,
    TransposeConvolution2d,
)
from nnplug_spec.layers.standin import StandIn

LAYER_TYPES: Final[tuple[type[Layer], ...]] = (
    Activation,
    ArgMinMax,
    Attention,
    BatchMatMul,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    BroadcastTo,
    CacheUpdate,
    Cast,
    Comparison,
    Concat,
    Convolution2d,
    DepthwiseConvolution2d,
    Dequantize,
    ElementwiseBinary,
    ElementwiseUnary,
    FullyConnected,
    Gather,
    LayerNormalization,
    LogSoftmax,
    Lstm,
    Pad,
    Pooling2d,
    Quantize,
    Reduce,
    Reshape,
    Resize,
    RmsNormalization,
    RotaryEmbedding,
    Select,
    Softmax,
    Splitter,
    StandIn,
    StridedSlice,
    Transpose,
    TransposeConvolution2d,
)
"""Every layer that a model can hold and a support rule can name."""
