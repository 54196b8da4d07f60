"""What the NPU can do, as data."""

from typing import Any

from nnplug_spec import (
    Activation,
    Between,
    BinaryOperation,
    Convolution2d,
    DataType,
    DepthwiseConvolution2d,
    ElementwiseBinary,
    FullyConnected,
    Node,
    Pooling2d,
    Reshape,
    Supports,
)
from sample_npu.compiler import ACTIVATIONS, rescaling

INT8 = DataType.QASYMM_S8
WINDOW: dict[str, Any] = {"kernel": Between(1, 8), "stride": Between(1, 3), "dilation": 1}
WEIGHTED: dict[str, Any] = {"constant_inputs": ["weights", "bias"], "symmetric_weights": True}


def scales_are_close(node: Node) -> bool | str:
    """The adder has one shift for both inputs, so very coarse ones would lose precision."""
    worst = max(rescaling(tensor, node.output) for tensor in node.inputs)
    return worst <= 1024 or f"an input's scale is {worst:.0f} times the output's, over 1024"


RULES = [
    Supports(Convolution2d, dtypes=INT8, groups=1, **WINDOW, **WEIGHTED),
    Supports(DepthwiseConvolution2d, dtypes=INT8, **WINDOW, **WEIGHTED),
    Supports(FullyConnected, dtypes=INT8, **WEIGHTED),
    Supports(Pooling2d, dtypes=INT8, kernel=Between(1, 8), dilation=1, count_padding=False),
    Supports(Activation, dtypes=INT8, function=list(ACTIVATIONS)),
    Supports(Reshape, dtypes=INT8),
    Supports(
        ElementwiseBinary,
        dtypes=INT8,
        operation=BinaryOperation.ADD,
        equal_shapes=True,
        when=scales_are_close,
    ),
]
