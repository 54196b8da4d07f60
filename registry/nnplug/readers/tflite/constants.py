"""The values of constants. Plain ones are borrowed; packed and sparse ones are expanded."""

import math
from collections.abc import Callable

import numpy as np

from nnplug.errors import ModelError
from nnplug.graphs.blocks import PackedMatrix
from nnplug.readers.tflite.records import BlockwiseWeights, Sparsity, TensorRecord
from nnplug_spec import Array, DataType, Shape, Tensor


def constant(record: TensorRecord, reserve: Callable[[int, str], None]) -> Tensor:
    """Make the constant that a record holds. `reserve` may refuse bytes that must be allocated."""
    info, data = record.info, np.empty(0, np.uint8) if record.data is None else record.data
    dtype = info.dtype.numpy
    if record.blockwise is not None:
        values = _dequantize_blocks(record.blockwise, reserve)
    elif record.type == "INT4":
        reserve(info.nbytes, record.name)
        _require_bytes(record, data, (info.size + 1) // 2)
        values = _unpack_nibbles(data)[: info.size]
    elif record.sparsity is not None:
        reserve(info.nbytes, record.name)
        values = data[: data.size - data.size % dtype.itemsize].view(dtype)
        values = _densify(values, info.shape, record.sparsity, record.name)
    else:
        _require_bytes(record, data, info.nbytes)
        values = data != 0 if info.dtype is DataType.BOOLEAN else data.view(dtype)
        if not values.flags.aligned:
            reserve(info.nbytes, record.name)
    return Tensor(record.name, info, values.reshape(info.shape))


def packed_matrix(record: TensorRecord, reserve: Callable[[int, str], None]) -> PackedMatrix | None:
    """Return blockwise weights still packed, if the block-quantized layers can read them."""
    if (weights := record.blockwise) is None or len(record.shape) != 2 or 0 in record.shape:
        return None
    packed, (rows, columns) = weights.packed, record.shape
    bits = {"INT4": 4, "INT8": 8}.get(packed.type)
    if bits is None or packed.data is None or packed.sparsity or columns * bits % 8:
        return None
    scales, zero_points = _block_parameters(weights, reserve)
    _require_bytes(packed, packed.data, rows * columns * bits // 8)
    reserve(packed.data.size, packed.name)
    # Flipping a signed code's highest bit adds half its range, which makes it unsigned.
    codes = packed.data.reshape(rows, -1) ^ (0x88 if bits == 4 else 0x80)
    zero_points = zero_points.reshape(rows if weights.zero_points else 1, -1) + 2 ** (bits - 1)
    sizes = {"bits": bits, "block_size": weights.block_size, "columns": columns}
    return PackedMatrix.of(record.name, codes, scales.reshape(rows, -1), zero_points, **sizes)


def _block_parameters(
    weights: BlockwiseWeights, reserve: Callable[[int, str], None]
) -> tuple[Array, Array]:
    """Check the blocks, and return a column of their scales and one of their zero points."""
    packed, size = weights.packed, weights.block_size

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise ModelError(
                f'the blockwise weights "{packed.name}" {problem}. Convert them again.'
            )

    require(packed.dtype.is_integer, f"are {packed.type}, not integers")
    require(
        packed.shape and size > 0 and packed.shape[-1] % size == 0,
        f"have the shape {list(packed.shape)}, which blocks of {size} do not divide",
    )

    def per_block(record: TensorRecord) -> Array:
        blocks, count = packed.info.size // size, record.info.size
        require(count == blocks, f'have {blocks} blocks, but "{record.name}" has {count}')
        return constant(record, reserve).require_value().astype(np.float32).reshape(-1, 1)

    zeros = per_block(weights.zero_points) if weights.zero_points else np.zeros((1, 1), np.float32)
    return per_block(weights.scales), zeros


def _dequantize_blocks(weights: BlockwiseWeights, reserve: Callable[[int, str], None]) -> Array:
    scales, zero_points = _block_parameters(weights, reserve)
    stored = constant(weights.packed, reserve).require_value().reshape(-1, weights.block_size)
    reserve(4 * stored.size, weights.packed.name)
    values = stored.astype(np.float32)
    values -= zero_points
    values *= scales
    return values


def _require_bytes(record: TensorRecord, data: Array, expected: int) -> None:
    if data.size != expected:
        raise ModelError(
            f'the constant "{record.name}" is {record.type}{list(record.shape)}, which takes '
            f"{expected} bytes, but the file holds {data.size} for it"
        )


def _unpack_nibbles(packed: Array) -> Array:
    """Widen signed four-bit integers. The low half of a byte comes first."""
    signed = packed.view(np.int8)
    return np.stack([(signed << 4) >> 4, signed >> 4], axis=1).ravel()


def _densify(values: Array, shape: Shape, sparsity: Sparsity, name: str) -> Array:
    """Scatter the values of a tensor stored level by level, each dense or in compressed rows."""

    def require(condition: object) -> None:
        if not condition:
            raise ModelError(f'the indices of the sparse constant "{name}" do not fit its shape')

    order, blocked_axes, rank = sparsity.traversal_order, sparsity.block_map, len(shape)
    require(sorted(order) == list(range(rank + len(blocked_axes))))
    require(len(sparsity.levels) == len(order) and set(blocked_axes) <= set(range(rank)))

    # The traversal's axes are the tensor's, counted in blocks, then those inside a block.
    lengths = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked_axes):
        block = sparsity.levels[order.index(rank + number)].length
        require(block > 0 and lengths[axis] % block == 0)
        lengths.append(block)
        strides.append(strides[axis])
        lengths[axis] //= block
        strides[axis] *= block

    offsets = np.zeros(1, np.int64)
    for axis, level in zip(order, sparsity.levels, strict=True):
        if level.segments is None or level.indices is None:
            require(offsets.size * lengths[axis] <= math.prod(shape))
            offsets = np.add.outer(offsets, np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        counts: Array = np.diff(level.segments.astype(np.int64))
        indices = level.indices.astype(np.int64)
        require(counts.size == offsets.size and (counts >= 0).all())
        require(counts.sum() == indices.size and ((indices >= 0) & (indices < lengths[axis])).all())
        offsets = offsets.repeat(counts) + indices * strides[axis]

    require(offsets.size == values.size)
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values
    return dense
