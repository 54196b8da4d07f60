"""Convolutions and products of tensors, stated as batches of matrix products."""

import math

import numpy as np

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Packed, ceil_div
from nnplug_opencl.codegen.scalars import zero_point
from nnplug_opencl.gpu.product import Product
from nnplug_opencl.gpu.quads import Defines
from nnplug_opencl.gpu.tiling import Sizes
from nnplug_opencl.problems import Convolution, MatrixProduct
from nnplug_opencl.target import Target
from nnplug_spec import Array, DataType

_FINISH = "FINISH(sum, row, column)"


def dense_rows(name: str, sizes: Sizes, target: Target) -> Defines:
    """Define the left matrices as an argument of floats, a dense `[batches, rows, depth]`."""
    return {
        "ORIGIN(row)": "(int4)((batch * ROWS + (row)) * DEPTH)",
        "LEFT(origin, k)": f"{name}[(origin).x + (int)(k)]",
        "HAS_LEFT(origin, k)": "1",
        "LEFT_FETCH": _fetch(sizes.depth, target),
    }


def of_tensors(problem: MatrixProduct, target: Target) -> Product:
    """State a product whose right matrices are known only at run time."""
    if problem.a.dtype is DataType.FLOAT16:
        return _of_half_tensors(problem, target)
    is_dense = problem.a_strides == (problem.depth, 1)
    return Product(
        sizes=Sizes(problem.batches, problem.rows, problem.depth, problem.columns),
        arguments={"a": problem.a, "b": problem.b},
        defines={
            **problem.defines,
            "ORIGIN(row)": "(int4)(row)",
            "LEFT(origin, k)": "A(batch, (origin).x, k)",
            "HAS_LEFT(origin, k)": "1",
            "LEFT_FETCH": _fetch(problem.depth, target) if is_dense else 1,
            "RIGHT(k, column)": "B(batch, k, column)",
        },
        epilogue=problem.epilogue,
    )


def _of_half_tensors(problem: MatrixProduct, target: Target) -> Product:
    depth = problem.depth
    run = depth if problem.a_strides == (depth, 1) else 1
    return Product(
        sizes=Sizes(problem.batches, problem.rows, ceil_div(depth, 2), problem.columns),
        word="uint",
        halves=True,
        arguments={"a": problem.a, "b": problem.b},
        defines={
            **problem.defines,
            **half_words("A(batch, (origin).x, k)", "1", depth, run, target),
            "RIGHT_IS_COMPUTED": 1,
            "ORIGIN(row)": "(int4)(row)",
            "RIGHT_HALF(k, column)": f"(ushort)((k) < {depth} ? B(batch, k, column) : 0)",
            "RIGHT(k, column)": (
                "as_uint((ushort2)(RIGHT_HALF((k) * 2, column), RIGHT_HALF((k) * 2 + 1, column)))"
            ),
        },
        epilogue=problem.epilogue,
    )


def of_convolution(problem: Convolution, target: Target) -> Product:
    """State a convolution as the image's patches by the weights, with a batch for each group."""
    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups

    def weights() -> Array:
        return problem.centred_weights().reshape(problem.groups, filters, -1).transpose(0, 2, 1)

    defines, epilogue = problem.defines | _patches(problem), problem.epilogue
    word, depth, make = "int", problem.depth, weights
    if problem.x.dtype is DataType.FLOAT16:
        word, depth = "uint", ceil_div(depth, 2)
        defines |= half_words(
            "x[AT(origin, k)]", "HAS_TERM(origin, k)", problem.depth, channels, target
        )

        def make() -> Array:
            by_filter = problem.weights.reshape(problem.groups, filters, -1)
            return _in_pairs(by_filter).transpose(0, 2, 1)
    elif problem.is_float:
        word = "float"
        defines |= {"LEFT(origin, k)": "x[AT(origin, k)]", "LEFT_FETCH": _fetch(channels, target)}
    elif _has_signed_bytes(problem) and channels % 4 == 0:
        depth //= 4
        defines |= _byte_words(zero_point(problem.x.info))
        epilogue = _less_zero_point(problem)

        def make() -> Array:
            by_filter = np.ascontiguousarray(problem.weights).reshape(problem.groups, filters, -1)
            return by_filter.view(np.int32).transpose(0, 2, 1)
    else:
        # Sums of plain integers may overflow, which C defines only for unsigned types.
        word = "int" if problem.x.dtype.is_quantized else "uint"
        centred = f"(({word})x[AT(origin, k)] - X_ZERO)"
        defines |= {"LEFT(origin, k)": centred, "LEFT_FETCH": 0, "PADDING": 0}

        def make() -> Array:
            return weights().astype(np.int32)

    return Product(
        sizes=Sizes(problem.groups, problem.pixels, depth, filters),
        word=word,
        halves=problem.x.dtype is DataType.FLOAT16,
        arguments={"x": problem.x},
        defines=defines,
        weights=make,
        epilogue=epilogue,
        side_by_side=True,
    )


def _fetch(run: int, target: Target) -> int:
    """Return the words to copy at once, from runs of this length."""
    needs_alignment = target.compute_capability is not None
    return 4 if run % 4 == 0 and (target.aligned or not needs_alignment) else 1


def _in_pairs(halves: Array) -> Array:
    """Return the last axis as words, padded with a zero if its length is odd."""
    if halves.shape[-1] % 2:
        halves = np.concatenate([halves, np.zeros_like(halves[..., :1])], -1)
    return np.ascontiguousarray(halves).view(np.uint32)


def half_words(element: str, is_present: str, depth: int, run: int, target: Target) -> Defines:
    """Define a word as two halves, of which `run` at a time are neighbours in memory.

    The expressions are of `origin`, and of a half's number `k`.
    """
    fetch = math.gcd(run, 8) // 2 if target.aligned else 0
    parts = ", ".join(f"add_half_products(a, (b).s{n}, (sum).s{n})" for n in range(4))
    defines: Defines = {
        "ELEMENT(origin, k)": element,
        "HAS_ELEMENT(origin, k)": is_present,
        "LEFT_FETCH": fetch,
        "MULTIPLY_ADD(a, b, sum)": f"(float4)({parts})",
    }
    if fetch:
        return defines | {
            "LEFT(origin, k)": "(*(global const uint *)&ELEMENT(origin, (k) * 2))",
            "HAS_LEFT(origin, k)": "HAS_ELEMENT(origin, (k) * 2)",
        }
    return defines | {
        "HALF(origin, k)": f"(ushort)((k) < {depth} && {is_present} ? {element} : 0)",
        "LEFT(origin, k)": "as_uint((ushort2)(HALF(origin, (k) * 2), HALF(origin, (k) * 2 + 1)))",
        "HAS_LEFT(origin, k)": "1",
        "PADDING": 0,
    }


def _patches(problem: Convolution) -> Defines:
    """Define where term `k` of a patch is. An origin is its corner's offset, row and column."""
    group = "batch * (CHANNELS / GROUPS)"
    if problem.is_pointwise and problem.padding == (0, 0):
        return {
            "ORIGIN(row)": f"(int4)((row) * CHANNELS + {group})",
            "AT(origin, k)": "((origin).x + (int)(k))",
            "HAS_TERM(origin, k)": "1",
            "HAS_LEFT(origin, k)": "1",
        }
    return {
        "TOP(row)": "((int)((row) / OUT_W % OUT_H) * STRIDE_H - PAD_H)",
        "EDGE(row)": "((int)((row) % OUT_W) * STRIDE_W - PAD_W)",
        "CORNER(row)": "(((int)((row) / (OUT_H * OUT_W)) * IN_H + TOP(row)) * IN_W + EDGE(row))",
        "ORIGIN(row)": f"(int4)(CORNER(row) * CHANNELS + {group}, TOP(row), EDGE(row), 0)",
        "DOWN(k)": "((k) / (CHANNELS / GROUPS * WINDOW_W) * DILATION_H)",
        "ACROSS(k)": "((k) / (CHANNELS / GROUPS) % WINDOW_W * DILATION_W)",
        "TAP(k)": "((DOWN(k) * IN_W + ACROSS(k)) * CHANNELS)",
        "AT(origin, k)": "((origin).x + (int)(TAP(k) + (k) % (CHANNELS / GROUPS)))",
        "HAS_TERM(origin, k)": "(((origin).y + DOWN(k) < IN_H) & ((origin).z + ACROSS(k) < IN_W))",
        "HAS_LEFT(origin, k)": "HAS_TERM(origin, k)",
    }


def _has_signed_bytes(problem: Convolution) -> bool:
    return (
        problem.x.dtype is DataType.QASYMM_S8
        and problem.weights.dtype == np.int8
        and not problem.weight_zero_points.any()
        and problem.depth < 2**16  # The sums are not centred, so they reach further.
    )


def _byte_words(zero: int) -> Defines:
    """Define a word as four stored bytes, so that one instruction takes four terms."""
    parts = ", ".join(f"add_byte_products(a, (b).s{n}, (sum).s{n})" for n in range(4))
    return {
        "LEFT(origin, k)": "as_int(vload4(0, x + AT(origin, (k) * 4)))",
        "HAS_LEFT(origin, k)": "HAS_TERM(origin, (k) * 4)",
        "LEFT_FETCH": 0,
        "PADDING": f"as_int((char4)({zero}))",
        "MULTIPLY_ADD(a, b, sum)": f"(int4)({parts})",
    }


def _less_zero_point(problem: Convolution) -> Epilogue:
    """Return the epilogue for sums of stored inputs, which still include the zero point."""
    epilogue, zero = problem.epilogue, zero_point(problem.x.info)
    excess = Packed("int", lambda: problem.weights.sum((1, 2, 3), dtype=np.int32) * np.int32(zero))
    return Epilogue(
        {**epilogue.arguments, "excess": excess},
        {
            **epilogue.defines,
            "FINISH_CENTRED(sum, row, column)": epilogue.defines[_FINISH],
            _FINISH: "FINISH_CENTRED((sum) - excess[column], row, column)",
        },
    )
