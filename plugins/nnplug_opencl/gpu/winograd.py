"""3 x 3 convolutions with a quarter of the multiplications: Lavin and Gray's F(4 x 4, 3 x 3)."""

from collections.abc import Mapping

import numpy as np

from nnplug_opencl.codegen.kernel import Argument, Kernel, Scratch, read_source, round_up
from nnplug_opencl.gpu.operands import dense_rows
from nnplug_opencl.gpu.product import Product, multiply, unfinished
from nnplug_opencl.gpu.quads import uses_tf32
from nnplug_opencl.gpu.tiling import Sizes
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target
from nnplug_spec import Array, DataType

_POINTS = 36
_WEIGHT_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)


def pays(problem: Convolution, target: Target) -> bool:
    """Whether it applies, and saves more than two more launches and their traffic cost."""
    if (problem.window, problem.stride) != ((3, 3), (1, 1)):
        return False
    # The transforms magnify rounding errors, which halves and TF32 have no room for.
    if problem.x.dtype is not DataType.FLOAT32 or problem.groups > 1 or uses_tf32(target):
        return False
    sizes = _sizes(problem)
    saved = (9 * problem.pixels - _POINTS * sizes.rows) * sizes.depth * sizes.columns
    return (
        min(sizes.depth, sizes.columns) >= 48
        and sizes.rows >= 32
        and saved >= 1_000_000 * target.compute_units
        and _POINTS * sizes.rows * (sizes.depth + sizes.columns) < 2**29
    )


def convolve(problem: Convolution, target: Target) -> list[Kernel]:
    """Transform the image's blocks, multiply at each point, and transform back."""
    sizes = _sizes(problem)
    spread = Scratch("float", round_up(4 * _POINTS * sizes.rows * sizes.depth, 128))
    sums = Scratch("float", 4 * _POINTS * sizes.rows * sizes.columns, spread.size)

    def weights() -> Array:
        both_ways = np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM).astype(np.float32)
        by_tap = problem.weights.transpose(1, 2, 3, 0).reshape(9, -1)
        return np.reshape(both_ways @ by_tap, (_POINTS, sizes.depth, sizes.columns))

    def end(is_input: bool, width: int, arguments: Mapping[str, Argument]) -> Kernel:
        down, across = _blocks(problem)
        own = {"IS_INPUT": is_input, "WIDTH": width, "BLOCKS_H": down, "BLOCKS_W": across}
        group = target.group_size
        return Kernel(
            kind="winograd",
            body=read_source(__package__, "winograd.cl"),
            arguments=arguments,
            defines=problem.defines | own,
            global_size=(round_up(sizes.rows * width, group),),
            local_size=(group,),
        )

    product = Product(
        sizes=sizes,
        arguments={"points": spread},
        defines=dense_rows("points", sizes, target),
        weights=weights,
        epilogue=unfinished(sums),
    )
    return [
        end(True, sizes.depth, {"x": problem.x, "points": spread}),
        *multiply(product, target, may_split=False),
        end(False, sizes.columns, {"points": sums, **problem.epilogue.arguments}),
    ]


def _blocks(problem: Convolution) -> list[int]:
    """Return the blocks along each axis. Those of a dilated convolution interleave."""
    axes = zip(problem.output_size, problem.dilation, strict=True)
    return [length // (4 * gap) * gap + min(length % (4 * gap), gap) for length, gap in axes]


def _sizes(problem: Convolution) -> Sizes:
    down, across = _blocks(problem)
    return Sizes(_POINTS, problem.batch * down * across, problem.channels, problem.filters)
