"""A pointwise convolution and the depthwise one after it, with no tensor between them."""

from attrs import evolve

from nnplug_opencl.codegen.kernel import Kernel, read_source
from nnplug_opencl.cpu.arithmetic import FLOATS
from nnplug_opencl.cpu.depthwise import copied_width, depthwise_kernel
from nnplug_opencl.cpu.gemm import packed_weights
from nnplug_opencl.cpu.tiling import register_tile
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target
from nnplug_spec import Tensor


def expand(
    first: Convolution, bias: Tensor, activation: str, second: Convolution, target: Target
) -> Kernel | None:
    """Make each line of the second's input as it is needed. `activation` is a formula of `real`."""
    vectors, width = second.channels // target.lanes, copied_width(second)
    if second.channels % target.lanes or not width:
        return None
    slab = next(n for n in (3, 2, 1) if vectors % n == 0)
    tile, _ = register_tile(target.registers, width, slab, widths=[slab])
    # Bands would each make the lines at their edges again, so cores share out slabs if they can.
    bands = 1 if vectors // slab % target.compute_units == 0 else target.compute_units
    kernel = depthwise_kernel(second, target.lanes, slab, bands)
    if kernel is None:
        return None
    weights = packed_weights(first, FLOATS, target.lanes)
    return evolve(
        kernel,
        kind="expansion",
        body=read_source(__package__, "expand.cl") + kernel.body,
        arguments={**kernel.arguments, "x": first.x, "first_weights": weights, "first_bias": bias},
        defines={
            **kernel.defines,
            "VECTOR": f"float{target.lanes}",
            "FIRST_DEPTH": first.depth,
            "TILE": tile,
            "ACTIVATE(real)": activation,
        },
    )
