"""Block-quantized matrices: from the forms that files hold, to layers, and to real numbers."""

import math
from collections.abc import Callable
from typing import Final, Self, TypeAlias

import numpy as np
from attrs import frozen

from nnplug.graphs.composer import Composer
from nnplug_spec import (
    Array,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    DataType,
    Tensor,
)
from nnplug_spec.layers.base import require

_Emit: TypeAlias = Callable[..., Tensor]
"""Adds a layer in place of `Composer.emit`, for a reader that names its main layer."""

_SMALLEST_BLOCK: Final = 8
"""Below this a block's scale and zero point would take more bytes than its floats."""


def unpack(packed: Array, bits: int) -> Array:
    """Spread the bytes of the last axis out into their codes, lowest first."""
    per_byte = 8 // bits
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for index in range(per_byte):
        codes[..., index::per_byte] = (packed >> index * bits) & (2**bits - 1)
    return codes


def pack(codes: Array, bits: int) -> Array:
    """Undo `unpack`, for a last axis that fills whole bytes."""
    per_byte = 8 // bits
    packed = np.array(codes[..., ::per_byte], np.uint8, order="C")
    for index in range(1, per_byte):
        packed |= codes[..., index::per_byte] << index * bits
    return packed


def dequantize(bits: int, weights: Array, scales: Array, zero_points: Array) -> Array:
    """Return the matrix that a block-quantized layer's inputs stand for, in the scales' type."""
    real = unpack(weights, bits).astype(np.promote_types(scales.dtype, np.float32))
    real -= zero_points[..., None].astype(real.dtype)
    real *= scales[..., None].astype(real.dtype)
    return real.reshape(len(real), -1).astype(scales.dtype, copy=False)


@frozen(eq=False, kw_only=True)
class PackedMatrix:
    """A constant matrix, in the arrays that `BlockQuantizedLayer` describes."""

    name: str
    bits: int
    weights: Array
    scales: Array
    zero_points: Array

    @classmethod
    def of(
        cls,
        name: str,
        packed: Array,
        scales: Array,
        zero_points: Array,
        *,
        bits: int,
        block_size: int,
        columns: int,
    ) -> Self | None:
        """Describe rows of packed codes, or give None if the layers cannot read such blocks.

        A row's last block may be short. Each block is then cut into smaller ones that divide it.
        """
        size = math.gcd(block_size, columns)
        if not scales.size or size * bits % 8 or size < min(block_size, _SMALLEST_BLOCK):
            return None
        rows, blocks = len(scales), columns // size
        require(
            scales.shape == (rows, -(-columns // block_size)),
            f"{list(scales.shape)} scales do not fit {columns} columns in blocks of {block_size}",
        )
        zeros = zero_points.astype(scales.dtype, copy=False)
        zeros = zeros.reshape(1, 1) if zeros.size == 1 else zeros[:, : scales.shape[1]]
        if size != block_size:
            owners = np.arange(blocks) * size // block_size
            scales, zeros = scales[:, owners], zeros if zeros.size == 1 else zeros[:, owners]
        weights = packed[:, : columns * bits // 8].reshape(rows, blocks, size * bits // 8)
        return cls(name=name, bits=bits, weights=weights, scales=scales, zero_points=zeros)

    @property
    def block_size(self) -> int:
        """How many codes share a scale."""
        return int(self.weights.shape[2]) * 8 // self.bits

    def multiply(
        self, op: Composer, x: Tensor, bias: Tensor | None = None, emit: _Emit | None = None
    ) -> Tensor:
        """Return `x @ matrix.T + bias`."""
        layer = BlockQuantizedFullyConnected(bits=self.bits, block_size=self.block_size)
        bias = op.zeros((len(self.scales),), x.dtype) if bias is None else bias
        return (emit or op.emit)(layer, x, *self._tensors(op, x.dtype), bias)

    def gather(self, op: Composer, indices: Tensor, emit: _Emit | None = None) -> Tensor:
        """Return rows of the matrix."""
        layer = BlockQuantizedGather(bits=self.bits, block_size=self.block_size)
        dtype = DataType.from_numpy(self.scales.dtype)
        return (emit or op.emit)(layer, *self._tensors(op, dtype), indices)

    def _tensors(self, op: Composer, dtype: DataType) -> list[Tensor]:
        arrays = {
            "": self.weights,
            "/scales": self.scales.astype(dtype.numpy, copy=False),
            "/zero_points": self.zero_points.astype(dtype.numpy, copy=False),
        }
        return [op.builder.constant(array, name=self.name + role) for role, array in arrays.items()]
