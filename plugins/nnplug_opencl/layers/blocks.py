"""Layers with block-quantized weights, which kernels read as the model packed them."""

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.codegen.loops import Fold, for_each, loop
from nnplug_opencl.codegen.scalars import from_real, to_real
from nnplug_opencl.cpu.blocks import multiply_blocks
from nnplug_opencl.layers.job import Job
from nnplug_opencl.problems import BlockMatrix
from nnplug_spec import BlockQuantizedFullyConnected, BlockQuantizedGather


def block_product(layer: BlockQuantizedFullyConnected, job: Job) -> list[Kernel]:
    """Use the CPU's kernels if they take these blocks, or else sum each output's terms directly."""
    x, target = job.node.inputs[0], job.target
    matrix, epilogue = BlockMatrix(layer, *job.node.inputs[1:4]), Epilogue.of(job.nodes)
    if target.family == "cpu" and (kernels := multiply_blocks(x, matrix, epilogue, target)):
        return kernels
    depth = matrix.depth
    step = f"total += {to_real(x.info, 'x[i0 * DEPTH + k]')} * WEIGHT(i1, k);"
    fold = Fold(c_type="float", start="0", loops=[loop("k", depth)], step=step, terms=depth)
    arguments = {"x": x, **matrix.arguments, **epilogue.arguments}
    shape, defines = (x.info.size // depth, matrix.rows), {**matrix.defines, **epilogue.defines}
    store = "STORE(total, i0, i1);"
    return [for_each(target, "block_product", shape, store, arguments, fold=fold, defines=defines)]


def block_gather(layer: BlockQuantizedGather, job: Job) -> list[Kernel]:
    """Unpack the rows that the indices pick, which are clamped."""
    matrix, indices, y = (
        BlockMatrix(layer, *job.node.inputs[:3]),
        job.node.inputs[3],
        job.node.output,
    )
    statement = f"""
        const long index = indices[i0];
        const int row = index < 0 ? MAX(index + {matrix.rows}, 0) : MIN(index, {matrix.rows - 1});
        y[i0 * DEPTH + i1] = {from_real(y.info, "WEIGHT(row, i1)")};"""
    shape, arguments = (
        (indices.info.size, matrix.depth),
        {**matrix.arguments, "indices": indices, "y": y},
    )
    return [
        for_each(job.target, "block_gather", shape, statement, arguments, defines=matrix.defines)
    ]
