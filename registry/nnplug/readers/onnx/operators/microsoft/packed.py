"""Weights of a few bits each, with a scale for each block. They become floats at load."""

import numpy as np

from nnplug.graphs.shapes import normalize_axis
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, UnsupportedConstant, Value, as_tensor, filled
from nnplug.readers.onnx.operators.linear import dense
from nnplug.readers.onnx.operators.microsoft.registration import (
    require_only,
    translates,
    translates_values,
)
from nnplug_spec import Array, DataType, Tensor


def _stored(value: Value) -> Array:
    array = value.value if isinstance(value, UnsupportedConstant | Tensor) else None
    require(array is not None, "its weights, scales and zero points must be constants")
    return np.asarray(array)


def _unpacked(packed: Array, bits: int) -> Array:
    """Spread the bytes of the last axis out into their fields, lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _real(op: Operator, steps: Array, scales: Array, zeros: Array, axis: int) -> Tensor:
    """Dequantize. `scales` and `zeros` have an element for each block along `axis`."""
    op.builder.reserve(4 * steps.size, f'the weights of "{op.name}"')
    block = op.get("block_size", 128)
    require(block > 0, "its blocks are empty")
    blocks = np.arange(steps.shape[axis]) // block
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
    steps = _unpacked(_stored(packed).reshape(rows, -1), bits)[:, : op["K"]]
    zeros = np.array(2 ** (bits - 1))
    if zero_points is not None:
        zeros = _stored(zero_points).reshape(rows, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    return dense(op, x, _real(op, steps, _stored(scales).reshape(rows, -1), zeros, 1), bias)


@translates_values("GatherBlockQuantized")
def packed_gather(
    op: Operator, table: Value, indices: Value, scales: Value, zero_points: Value = None
) -> Tensor:
    require_only(op, "bits", "block_size", "gather_axis", "quantize_axis")
    steps = _stored(table)
    zeros = np.array(0) if zero_points is None else _stored(zero_points)
    if steps.dtype == np.uint8:
        bits = op.choice("bits", 4, 2, 8)
        steps = _unpacked(steps, bits)
        zeros = np.array(2 ** (bits - 1)) if zero_points is None else _unpacked(zeros, bits)
    axis = normalize_axis(op.get("quantize_axis", 1), steps.ndim)
    real = _real(op, steps, _stored(scales), zeros, axis)
    return op.gather(real, as_tensor(indices), op.get("gather_axis", 0))
