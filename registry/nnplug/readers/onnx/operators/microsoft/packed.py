"""Weights of a few bits, with a scale for each block. Forms that no layer reads become floats."""

import numpy as np

from nnplug.graphs.blocks import PackedMatrix, unpack
from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.onnx.blockwise import packed_rows, stored_array
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Value, as_tensor, filled
from nnplug.readers.onnx.operators.linear import dense
from nnplug.readers.onnx.operators.microsoft.registration import (
    require_only,
    translates,
    translates_values,
)
from nnplug_spec import DYNAMIC, Array, DataType, Tensor


def _stored(value: Value) -> Array:
    array = stored_array(value)
    require(array is not None, "its weights, scales and zero points must be constants")
    return np.asarray(array)


def _block_size(op: Operator) -> int:
    require((block := op.get("block_size", 128)) > 0, "its blocks are empty")
    return int(block)


def _real(op: Operator, steps: Array, scales: Array, zeros: Array, axis: int) -> Tensor:
    """Dequantize. `scales` and `zeros` have an element for each block along `axis`."""
    op.builder.reserve(4 * steps.size, f'the weights of "{op.name}"')
    blocks = np.arange(steps.shape[axis]) // _block_size(op)
    real = steps.astype(np.float32)
    real -= zeros.astype(np.float32).take(blocks, axis) if zeros.ndim else zeros
    real *= scales.astype(np.float32).take(blocks, axis)
    return op.constant(real, DataType.from_numpy(scales.dtype))


@translates("MatMulNBits")
def packed_matmul(
    op: Operator, x: Tensor, packed: Tensor, scales: Tensor, *rest: Tensor | None
) -> Tensor:
    require_only(op, "K", "N", "bits", "block_size", "accuracy_level")
    zero_points, groups, bias = filled(rest, 3)
    require(groups is None, "its deprecated input g_idx is not supported")
    bits, rows = op.choice("bits", 4, 2, 8), op["N"]
    codes, factors = (_stored(each).reshape(rows, -1) for each in (packed, scales))
    zeros = np.array(2 ** (bits - 1))
    if zero_points is not None:
        zeros = _stored(zero_points).reshape(rows, -1)
        zeros = unpack(zeros, bits) if zeros.dtype == np.uint8 else zeros
    sizes = {"bits": bits, "block_size": _block_size(op), "columns": op["K"]}
    matrix = PackedMatrix.of(packed.name, codes, factors, zeros, **sizes)
    if matrix and x.shape[-1] != DYNAMIC:
        return matrix.multiply(op, x, bias)
    return dense(op, x, _real(op, unpack(codes, bits)[:, : op["K"]], factors, zeros, 1), bias)


@translates_values("GatherBlockQuantized")
def packed_gather(
    op: Operator, table: Value, indices: Value, scales: Value, zero_points: Value = None
) -> Tensor:
    require_only(op, "bits", "block_size", "gather_axis", "quantize_axis")
    codes, factors, name = _stored(table), _stored(scales), op.node.inputs[0]
    zeros = np.array(0) if zero_points is None else _stored(zero_points)
    axes = op.get("gather_axis", 0), op.get("quantize_axis", 1)
    picked, blocked = (normalize_axis(axis, codes.ndim) for axis in axes)
    by_rows, block = (picked, blocked, codes.ndim) == (0, 1, 2), _block_size(op)
    if is_packed := codes.dtype == np.uint8:
        bits = op.choice("bits", 4, 2, 8)
        zeros = np.array(2 ** (bits - 1)) if zero_points is None else unpack(zeros, bits)
        sizes = {"bits": bits, "block_size": block, "columns": codes.shape[-1] * 8 // bits}
        matrix = PackedMatrix.of(name, codes, factors, zeros, **sizes) if by_rows else None
    else:
        matrix = packed_rows(name, codes, factors, zeros, block_size=block) if by_rows else None
    if matrix:
        return matrix.gather(op, as_tensor(indices))
    real = _real(op, unpack(codes, bits) if is_packed else codes, factors, zeros, blocked)
    return op.gather(real, as_tensor(indices), picked)
