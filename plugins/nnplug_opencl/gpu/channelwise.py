"""Depthwise convolutions, which wait on memory rather than on arithmetic."""

import math

from nnplug_opencl.codegen.kernel import Kernel, Packed, ceil_div, read_source, round_up
from nnplug_opencl.codegen.scalars import c_type
from nnplug_opencl.gpu.quads import finish_quads, instructions, load_quad
from nnplug_opencl.problems import Convolution, Pair
from nnplug_opencl.target import Target
from nnplug_spec import DataType

_MOST_UNROLLED_TAPS = 100


def depthwise(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Give each work item four channels of a few pixels."""
    if problem.channels % 4 or math.prod(problem.window) > _MOST_UNROLLED_TAPS:
        return None
    word, element = ("float", "float32") if problem.is_float else ("int", "int32")
    weights = Packed(
        word,
        lambda: problem.centred_weights().reshape(problem.filters, -1).T.astype(element),
        4 * problem.weights.size,
        layout=("by tap", word),
    )
    is_half = problem.x.dtype is DataType.FLOAT16
    block, group = choose_block(problem, target), target.group_size
    return [
        Kernel(
            kind="depthwise",
            body=read_source(__package__, "depthwise.cl"),
            functions=instructions(target),
            arguments={"x": problem.x, "weights": weights, **problem.epilogue.arguments},
            defines={
                **problem.defines,
                **load_quad(c_type(problem.x.dtype), target),
                **finish_quads(problem.epilogue, target, problem.filters, problem.filters),
                "QUAD": f"{word}4",
                "TO_QUAD": "quad_values" if is_half else f"convert_{word}4",
                "BLOCK_H": block[0],
                "BLOCK_W": block[1],
            },
            global_size=(round_up(_items(problem, block), group),),
            local_size=(group,),
        )
    ]


def choose_block(problem: Convolution, target: Target) -> Pair:
    """Return the largest block of pixels that leaves enough work items to hide memory's latency."""
    for block in (4, 2), (2, 2), (2, 1):
        is_short = math.prod(block + problem.window) <= _MOST_UNROLLED_TAPS
        if is_short and _items(problem, block) >= target.items_to_fill:
            return block
    return 1, 1


def _items(problem: Convolution, block: Pair) -> int:
    return (
        problem.batch * math.prod(map(ceil_div, problem.output_size, block)) * problem.channels // 4
    )
