"""Looking up rows of block-quantized weights."""

from nnplug_opencl.codegen.kernel import Kernel
from nnplug_opencl.codegen.loops import for_each
from nnplug_opencl.codegen.scalars import from_real, to_real
from nnplug_opencl.layers.job import Job
from nnplug_spec import BlockQuantizedGather


def block_gather(layer: BlockQuantizedGather, job: Job) -> list[Kernel]:
    """Unpack the rows that the indices pick, which are clamped."""
    (weights, scales, zeros, indices), y = job.node.inputs, job.node.output
    (rows, blocks), width, per_byte = scales.shape, y.shape[-1], 8 // layer.bits
    scale = to_real(scales.info, "scales[block]")
    zero = to_real(zeros.info, f"zeros[{'block' if zeros.info.size > 1 else 0}]")
    statement = f"""
        const long index = indices[i0];
        const int row = index < 0 ? MAX(index + {rows}, 0) : MIN(index, {rows - 1});
        const int block = row * {blocks} + i1 / {layer.block_size};
        const int codes = weights[row * {width // per_byte} + i1 / {per_byte}];
        const int code = codes >> i1 % {per_byte} * {layer.bits} & {2**layer.bits - 1};
        y[i0 * {width} + i1] = {from_real(y.info, f"(code - {zero}) * {scale}")};"""
    arguments = {"weights": weights, "scales": scales, "zeros": zeros, "indices": indices, "y": y}
    return [for_each(job.target, "block_gather", (indices.info.size, width), statement, arguments)]
