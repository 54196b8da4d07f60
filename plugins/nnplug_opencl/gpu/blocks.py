"""Block-quantized weights, which kernels read as they are packed."""

import numpy as np

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Argument, ceil_div
from nnplug_opencl.codegen.scalars import to_real
from nnplug_opencl.gpu.operands import dense_rows, half_words
from nnplug_opencl.gpu.product import Product
from nnplug_opencl.gpu.tiling import Sizes
from nnplug_opencl.target import Target
from nnplug_spec import BlockQuantizedFullyConnected, DataType, Node


def block_arguments(
    node: Node, suffix: str, column: str, block: str, arguments: dict[str, Argument]
) -> tuple[str, str]:
    """Add a product's scales and zero points to the arguments, and express those of one block."""
    _, _, scales, zeros, _ = node.inputs
    arguments |= {f"scales{suffix}": scales, f"zeros{suffix}": zeros}
    at = f"{column} * {scales.shape[1]} + {block}"
    return f"scales{suffix}[{at}]", f"zeros{suffix}[{at if zeros.info.size > 1 else 0}]"


def has_whole_zeros(node: Node) -> bool:
    """Whether each of a product's zero points is known to be one of the codes."""
    zeros = node.inputs[3].value
    return zeros is not None and bool(np.all(zeros == np.rint(zeros).clip(0, 255)))


def of_blocks(node: Node, epilogue: Epilogue, target: Target) -> Product:
    """State a product of many rows, which unpacks the weights on their way to local memory."""
    layer, (x, weights, *_) = node.layer, node.inputs
    assert isinstance(layer, BlockQuantizedFullyConnected)
    depth, per_byte = x.shape[-1], 8 // layer.bits
    arguments: dict[str, Argument] = {"x": x, "codes": weights}
    scale, zero = block_arguments(node, "", "(column)", f"(k) / {layer.block_size}", arguments)
    byte = f"codes[(column) * {depth // per_byte} + (k) / {per_byte}]"
    code = f"({byte} >> (k) % {per_byte} * {layer.bits} & {2**layer.bits - 1})"
    is_half = x.dtype is DataType.FLOAT16
    sizes = Sizes(1, x.info.size // depth, ceil_div(depth, 1 + is_half), weights.shape[0])
    if is_half:
        defines = half_words("x[(origin).x + (k)]", "1", depth, depth, target)
        defines["ORIGIN(row)"] = f"(int4)((row) * {depth})"
        second = f"(k) * 2 + 1 < {depth} ? WEIGHT((k) * 2 + 1, column) : 0"
        right = f"pair_bits(WEIGHT((k) * 2, column), {second})"
    else:
        defines, right = dense_rows("x", sizes, target), "WEIGHT(k, column)"
    return Product(
        sizes=sizes,
        word="uint" if is_half else "float",
        halves=is_half,
        arguments=arguments,
        defines={
            **defines,
            "WEIGHT(k, column)": f"(({code} - {to_real(x.info, zero)}) * {to_real(x.info, scale)})",
            "RIGHT(k, column)": right,
            "RIGHT_IS_COMPUTED": 1,
        },
        epilogue=epilogue,
    )
