"""Products of many rows with block-quantized weights."""

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import ceil_div
from nnplug_opencl.gpu.operands import dense_rows, half_words
from nnplug_opencl.gpu.product import Product
from nnplug_opencl.gpu.tiling import Sizes
from nnplug_opencl.problems import BlockMatrix
from nnplug_opencl.target import Target
from nnplug_spec import BlockQuantizedFullyConnected, DataType, Node


def of_blocks(node: Node, epilogue: Epilogue, target: Target) -> Product:
    """State a product that unpacks the weights on their way to local memory."""
    layer, x = node.layer, node.inputs[0]
    assert isinstance(layer, BlockQuantizedFullyConnected)
    matrix, is_half = BlockMatrix(layer, *node.inputs[1:4]), x.dtype is DataType.FLOAT16
    depth = matrix.depth
    sizes = Sizes(1, x.info.size // depth, ceil_div(depth, 1 + is_half), matrix.rows)
    if is_half:
        defines = half_words("x[(origin).x + (k)]", "1", depth, depth, target)
        defines["ORIGIN(row)"] = f"(int4)((row) * {depth})"
        second = f"(k) * 2 + 1 < {depth} ? WEIGHT(column, (k) * 2 + 1) : 0"
        right = f"pair_bits(WEIGHT(column, (k) * 2), {second})"
    else:
        defines, right = dense_rows("x", sizes, target), "WEIGHT(column, k)"
    return Product(
        sizes=sizes,
        word="uint" if is_half else "float",
        halves=is_half,
        arguments={"x": x, **matrix.arguments},
        defines={**matrix.defines, **defines, "RIGHT(k, column)": right, "RIGHT_IS_COMPUTED": 1},
        epilogue=epilogue,
    )
