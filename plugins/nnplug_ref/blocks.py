"""Products and lookups with block-quantized weights."""

import numpy as np

from nnplug_ref.arithmetic import load, store
from nnplug_ref.backend import FLOATS, implements
from nnplug_spec import (
    Array,
    BlockQuantizedFullyConnected,
    BlockQuantizedGather,
    BlockQuantizedLayer,
    WorkloadInfo,
)

_ELEMENTS_AT_ONCE = 1 << 20  # A vocabulary's matrix is never unpacked whole.


def unpack(layer: BlockQuantizedLayer, weights: Array, scales: Array, zero_points: Array) -> Array:
    """Return the rows that packed ones, `[..., blocks, bytes]`, stand for."""
    *rows, blocks, size = weights.shape
    per_byte = 8 // layer.bits
    codes = np.empty((*rows, blocks, size * per_byte), scales.dtype)
    for index in range(per_byte):
        codes[..., index::per_byte] = (weights >> index * layer.bits) & (2**layer.bits - 1)
    real = (codes - zero_points[..., None]) * scales[..., None]
    return np.asarray(real.reshape(*rows, blocks * layer.block_size))


@implements(BlockQuantizedFullyConnected, FLOATS)
def fully_connected(
    layer: BlockQuantizedFullyConnected,
    x: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    bias: Array,
    *,
    info: WorkloadInfo,
) -> Array:
    output = info.node.output
    x, scales, zero_points, bias = (load(a, output) for a in (x, scales, zero_points, bias))
    zero_points = np.broadcast_to(zero_points, scales.shape)
    step = max(_ELEMENTS_AT_ONCE // x.shape[-1], 1)
    pieces = [slice(row, row + step) for row in range(0, len(weights), step)]
    matrices = (unpack(layer, weights[p], scales[p], zero_points[p]) for p in pieces)
    products = [np.tensordot(x, matrix.T, 1) for matrix in matrices]
    return store(np.concatenate(products, -1) + bias, output)


@implements(BlockQuantizedGather, FLOATS)
def gather(
    layer: BlockQuantizedGather,
    weights: Array,
    scales: Array,
    zero_points: Array,
    indices: Array,
    *,
    info: WorkloadInfo,
) -> Array:
    output = info.node.output
    rows = np.where(indices < 0, indices + len(weights), indices).clip(0, len(weights) - 1)
    zero_points = np.broadcast_to(zero_points, scales.shape)
    picked = unpack(layer, weights[rows], *(load(a[rows], output) for a in (scales, zero_points)))
    return store(picked, output)
