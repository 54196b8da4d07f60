"""3 x 3 float convolutions with fewer multiplications: Lavin and Gray's F(2, 3) and F(4, 3).

Three steps go through scratch: transform the input's patches, multiply by the transformed weights
at each position of a patch, and transform the products back.
"""

import math

import numpy as np

from nnplug_opencl.codegen.kernel import Argument, Kernel, Packed, Scratch, ceil_div, read_source
from nnplug_opencl.codegen.loops import share
from nnplug_opencl.codegen.scalars import float_literal
from nnplug_opencl.cpu.arithmetic import FLOATS
from nnplug_opencl.cpu.gemm import IN_PLACE, by_vector, gemm_kernel
from nnplug_opencl.cpu.tiling import Tiling, choose_tiling
from nnplug_opencl.problems import Convolution
from nnplug_opencl.target import Target
from nnplug_spec import Array

_A, _B = 0.625, 1.5
"""F(4, 3) interpolates at 0, these, their negatives and infinity. The usual 1 and 2 round worse."""


def _weight_transform(*points: float) -> Array:
    """Evaluate a filter at each point, over Lagrange's denominator, and then at infinity."""
    rows = [np.power(p, [0, 1, 2]) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, [0, 0, 1]])


_WEIGHT_TRANSFORMS = {2: _weight_transform(0, 1, -1), 4: _weight_transform(0, _A, -_A, _B, -_B)}

# Costs in multiply-adds: of fetching a weight from main memory, and of transforming an element.
_FETCH_COST = 12
_TRANSFORM_COST = 10

_SKEW = 16
"""Added to each run of channels, so that the positions of a patch fall in different cache sets."""

_MOST_SCRATCH = 1 << 30


def winograd(problem: Convolution, target: Target) -> list[Kernel] | None:
    """Return the three steps, where they are quicker than the plain product."""
    if not problem.is_float or problem.groups > 1 or problem.window != (3, 3):
        return None
    if (problem.stride, problem.dilation) != ((1, 1), (1, 1)):
        return None
    if problem.channels % target.lanes or problem.filters % target.lanes:
        return None
    tile = min(_WEIGHT_TRANSFORMS, key=lambda tile: _cost(problem, tile))
    if _cost(problem, tile) > 0.85 * problem.depth * problem.filters * (
        problem.pixels + _FETCH_COST
    ):
        return None

    down, across = (ceil_div(length, tile) for length in problem.output_size)
    tiles, positions = problem.batch * down * across, (tile + 2) ** 2
    input_pitch, product_pitch = problem.channels + _SKEW, problem.filters + _SKEW
    inputs = Scratch("float", 4 * tiles * positions * input_pitch)
    products = Scratch("float", 4 * tiles * positions * product_pitch, inputs.size)
    if inputs.size + products.size > _MOST_SCRATCH:
        return None
    geometry: dict[str, int | str] = {
        "TILE": tile,
        "SIDE": tile + 2,
        "POINT_A": float_literal(_A),
        "POINT_B": float_literal(_B),
        "A2": float_literal(_A**2),
        "B2": float_literal(_B**2),
        "TILES": tiles,
        "TILES_H": down,
        "TILES_W": across,
        "INPUT_PITCH": input_pitch,
        "PRODUCT_PITCH": product_pitch,
    }

    def transform(name: str, channels: int, arguments: dict[str, Argument]) -> Kernel:
        each = share(target, tiles, positions * channels)
        chunk = max(n for n in range(target.lanes, 129, target.lanes) if channels % n == 0)
        return Kernel(
            kind=name,
            body=read_source(__package__, f"{name}.cl"),
            arguments=arguments,
            defines=problem.defines
            | geometry
            | {"EACH": each, "CHUNK": chunk, "WIDTH": target.lanes},
            global_size=(ceil_div(tiles, each),),
            local_size=(1,),
        )

    tiling = choose_tiling(target, tiles, problem.filters, problem.channels, positions)
    weights = Packed(
        "float",
        lambda: _pack_weights(problem, tile, tiling),
        positions * tiling.packed_bytes,
        layout=("winograd", tile, tiling.lanes),
    )
    defines = (
        geometry
        | IN_PLACE
        | {
            "LEFT(tile, i, step)": "(inputs + (TILE_START(tile) * SIDE * SIDE + id2) * INPUT_PITCH)"
            "[(i) * SIDE * SIDE * INPUT_PITCH + (step)]",
            "STORE(sum, row, column)": "products[((row) * SIDE * SIDE + id2) * PRODUCT_PITCH"
            " + (column)] = sum",
        }
    )
    operands: dict[str, Argument] = {"inputs": inputs, "weights": weights, "products": products}
    return [
        transform("winograd_input", problem.channels, {"x": problem.x, "inputs": inputs}),
        gemm_kernel(tiling, FLOATS, positions, operands, defines),
        transform(
            "winograd_output", problem.filters, {"products": products, **problem.epilogue.arguments}
        ),
    ]


def _cost(problem: Convolution, tile: int) -> int:
    height, width = problem.output_size
    tiles = problem.batch * ceil_div(height, tile) * ceil_div(width, tile)
    products = problem.channels * problem.filters * (tiles + _FETCH_COST)
    transforms = _TRANSFORM_COST * tiles * (problem.channels + problem.filters)
    return (tile + 2) ** 2 * (products + transforms)


def _pack_weights(problem: Convolution, tile: int, tiling: Tiling) -> Array:
    """Return the transformed weights as `[positions, vectors, channels, lanes]`."""
    both_ways = np.kron(_WEIGHT_TRANSFORMS[tile], _WEIGHT_TRANSFORMS[tile]).astype(np.float32)
    by_tap = problem.weights.reshape(problem.filters, 9, problem.channels).swapaxes(0, 1)
    vectors = by_vector(
        by_tap.reshape(-1, problem.channels), 9, tiling.lanes, problem.channels
    ).swapaxes(2, 3)
    return np.asarray(both_ways @ vectors.reshape(9, -1))
