"""Convolutions and products by their definitions, for all that a family's own kernels leave.

That is weights known only at run time, sums that need 64 bits, grouped transposed
convolutions, and tiles that the device has no room for.
"""

import math

import numpy as np

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.formulas import wrapping_type
from nnplug_opencl.codegen.indexing import broadcast_strides, dense, names, offset
from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed
from nnplug_opencl.codegen.loops import Fold, for_each, loop
from nnplug_opencl.codegen.scalars import c_type, centred
from nnplug_opencl.layers.windows import window_loops
from nnplug_opencl.target import Target
from nnplug_spec import DataType, DepthwiseConvolution2d, FullyConnected, Node, Tensor, WindowLayer


def direct(node: Node, epilogue: Epilogue, target: Target) -> Kernel:
    """Give each output element a loop over its own terms."""
    layer, (x, weights, *_), shape = node.layer, node.inputs, node.output.shape
    at = names(len(shape))
    arguments: dict[str, Argument] = {"x": x, "weights": weights, **epilogue.arguments}
    if isinstance(layer, WindowLayer):
        is_depthwise = isinstance(layer, DepthwiseConvolution2d)
        depth = 1 if is_depthwise else weights.shape[3]
        filters_in_group = shape[3] * depth // x.shape[3]
        loops = [*window_loops(layer, x.shape), loop("k", depth)]
        terms = depth * math.prod(layer.kernel)
        x_at = ["i0", "at1", "at2", f"(i3 / {filters_in_group} * {depth} + k)"]
        weights_at = ["0", "k1", "k2", "i3"] if is_depthwise else ["i3", "k1", "k2", "k"]
    else:
        terms = x.shape[-1]
        loops, x_at = [loop("k", terms)], [*at[:-1], "k"]
        weights_at = [at[-1], "k"] if isinstance(layer, FullyConnected) else [*at[:-2], "k", at[-1]]

    total = sum_type(x, terms)
    left = centred(x.info, f"x[{_broadcast_offset(x, x_at)}]")
    right = _weight(weights, weights_at, at[-1], arguments)
    fold = Fold(
        c_type=total,
        start="0",
        loops=loops,
        step=f"total += ({total}){left} * {right};",
        terms=terms,
    )
    store = f"STORE(total, {offset(at[:-1], dense(shape[:-1]))}, {at[-1]});"
    return for_each(target, "direct", shape, store, arguments, fold=fold, defines=epilogue.defines)


def sum_type(x: Tensor, terms: int) -> str:
    """Return the type that holds any sum of this many of the input's products."""
    if not x.dtype.is_quantized:
        return "float" if x.dtype.is_float else wrapping_type(x.dtype)
    return "long" if x.dtype is DataType.QSYMM_S16 or terms * 255 * 255 >= 2**30 else "int"


def _broadcast_offset(tensor: Tensor, at: list[str]) -> str:
    return offset(at, broadcast_strides(tensor.shape, dense(tensor.shape), len(at)))


def _weight(weights: Tensor, at: list[str], column: str, arguments: dict[str, Argument]) -> str:
    """Express a weight less its zero point, and set the arguments for that."""
    value, code = weights.value, weights.info.quantization
    stored = f"weights[{_broadcast_offset(weights, at)}]"
    if value is not None and at[0] == column:
        # With filters last, neighbouring outputs read neighbouring weights.
        moved = np.moveaxis(value, 0, -1)
        arguments["weights"] = Packed(c_type(weights.dtype), lambda: moved, layout="filters last")
        stored = f"weights[{offset([*at[1:], column], dense(moved.shape))}]"
    if code is None or len(code.zero_points) == 1:
        return centred(weights.info, stored)
    arguments["zeros"] = Packed("int", lambda: np.array(code.zero_points, np.int32))
    return f"({stored} - zeros[{column}])"
