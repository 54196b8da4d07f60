"""What ONNX Runtime runs as the contract defines it.

The types are those for which its CPU provider has kernels, since every other provider falls back
on that one. It has no kernels for 16-bit floats, but converts around the float32 ones.
"""

from typing import Final

import nnplug_spec as spec
from nnplug_spec import (
    BinaryOperation,
    DataLayout,
    DataType,
    Node,
    ReduceOperation,
    Supports,
    UnaryOperation,
)

_FLOATS: Final = (DataType.FLOAT32, DataType.FLOAT16)
_QUANTIZED: Final = (DataType.QASYMM_U8, DataType.QASYMM_S8, DataType.QSYMM_S16)
_REALS: Final = _FLOATS + _QUANTIZED
_INDICES: Final = (DataType.SIGNED32, DataType.SIGNED64)
_INTEGERS: Final = (*_INDICES, DataType.SIGNED8, DataType.UNSIGNED8)
_NUMBERS: Final = _REALS + _INTEGERS
_MOVABLE: Final = (*_NUMBERS, DataType.BOOLEAN, DataType.FLOAT64)

_MOVEMENTS: Final = (
    spec.BroadcastTo,
    spec.CacheUpdate,
    spec.Concat,
    spec.Gather,
    spec.Pad,
    spec.Reshape,
    spec.Splitter,
    spec.StridedSlice,
    spec.Transpose,
)
_ON_REALS: Final = (
    spec.Activation,
    spec.BatchMatMul,
    spec.FullyConnected,
    spec.LogSoftmax,
    spec.Reduce,
    spec.Softmax,
)
_ON_FLOATS: Final = (
    spec.Attention,
    spec.BlockQuantizedFullyConnected,
    spec.BlockQuantizedGather,
    spec.LayerNormalization,
    spec.Lstm,
    spec.RmsNormalization,
    spec.RotaryEmbedding,
)
_ON_IMAGES: Final = (
    spec.Convolution2d,
    spec.DepthwiseConvolution2d,
    spec.Resize,
    spec.TransposeConvolution2d,
)
_LOGIC: Final = [BinaryOperation.AND, BinaryOperation.OR, BinaryOperation.XOR]
# It takes integer powers, sums and products through floats, which do not wrap around.
_ON_INTEGERS: Final = [each for each in BinaryOperation if each is not BinaryOperation.POWER]
# Quantized layers go through float32, whose rounding could fall on the wrong side of a jump.
_JUMPS: Final = ("CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND")
_SMOOTH_UNARY: Final = [each for each in UnaryOperation if each.name not in (*_JUMPS, "NOT")]
_SMOOTH_BINARY: Final = [
    each for each in BinaryOperation if each.name not in _JUMPS and each not in _LOGIC
]
_EXTREMES: Final = [ReduceOperation.MAX, ReduceOperation.MIN]


def padding_is_below_the_kernel(node: Node) -> bool:
    """ONNX Runtime measures a pooling's padding against the kernel, not the dilated window."""
    layer = node.layer
    assert isinstance(layer, spec.Pooling2d)
    return all(max(sides) < size for sides, size in zip(layer.padding, layer.kernel, strict=True))


def numpy_has_its_types(node: Node) -> bool:
    """Memory is bound to a session through numpy's own types, which lack bfloat16."""
    return all(tensor.dtype is not DataType.BFLOAT16 for tensor in node.inputs + node.outputs)


RULES: Final = (
    *(Supports(layer, dtypes=_MOVABLE) for layer in _MOVEMENTS),
    *(Supports(layer, dtypes=_FLOATS) for layer in _ON_FLOATS),
    *(Supports(layer, dtypes=_REALS) for layer in _ON_REALS),
    *(Supports(layer, dtypes=_REALS, data_layout=DataLayout) for layer in _ON_IMAGES),
    Supports(
        spec.Pooling2d, dtypes=_FLOATS, data_layout=DataLayout, when=padding_is_below_the_kernel
    ),
    Supports(spec.Pooling2d, dtypes=_QUANTIZED, data_layout=DataLayout, dilation=1),
    Supports(spec.ArgMinMax, dtypes=_NUMBERS),
    Supports(spec.Cast, dtypes=_MOVABLE, when=numpy_has_its_types),
    Supports(spec.Comparison, dtypes=_MOVABLE),
    Supports(spec.Dequantize, dtypes=_QUANTIZED, to=list(_FLOATS)),
    Supports(spec.ElementwiseBinary, dtypes=_FLOATS),
    Supports(spec.ElementwiseBinary, dtypes=_QUANTIZED, operation=_SMOOTH_BINARY),
    Supports(spec.ElementwiseBinary, dtypes=_INDICES, operation=_ON_INTEGERS),
    Supports(spec.ElementwiseBinary, dtypes=DataType.BOOLEAN, operation=_LOGIC),
    Supports(spec.ElementwiseUnary, dtypes=(*_FLOATS, *_INTEGERS, DataType.BOOLEAN)),
    Supports(spec.ElementwiseUnary, dtypes=_QUANTIZED, operation=_SMOOTH_UNARY),
    Supports(spec.Quantize, dtypes=_REALS),
    Supports(spec.Reduce, dtypes=(*_INDICES, DataType.BOOLEAN), operation=_EXTREMES),
    Supports(spec.Select, dtypes=(*_REALS, *_INDICES, DataType.UNSIGNED8)),
    # Few of the rarer operators have float64 kernels.
    Supports(
        spec.StandIn,
        dtypes=(*_NUMBERS, DataType.BOOLEAN),
        domain="ai.onnx",
        when=numpy_has_its_types,
    ),
)
