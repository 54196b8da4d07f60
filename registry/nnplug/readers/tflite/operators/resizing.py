"""Resizing. `Resize` computes exact positions. Where TFLite rounds them, gathers are used."""

import numpy as np

from nnplug.graphs.symbols import is_symbolic, surely_equal
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.spatial import as_real
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    Array,
    DataType,
    Gather,
    Resize,
    ResizeCoordinates,
    ResizeMethod,
    Tensor,
    TensorInfo,
)

_FRACTION_BITS = 10
_ONE = 1 << _FRACTION_BITS
"""TFLite interpolates signed integers at positions with ten fractional bits."""


def _layer(op: Operation, method: ResizeMethod) -> Resize:
    corners, centres = op.option("align_corners"), op.option("half_pixel_centers")
    op.require(not (corners and centres), "align_corners and half_pixel_centers are both set")
    coordinates = ResizeCoordinates.HALF_PIXEL if centres else ResizeCoordinates.ASYMMETRIC
    layer = Resize(
        size=op.integers(1),
        method=method,
        coordinates=ResizeCoordinates.ALIGN_CORNERS if corners else coordinates,
    )
    (output,) = layer.infer(TensorInfo(op.input().shape))
    op.builder.reserve(max(output.nbytes, 64 * max(layer.size)), f'"{op.name}"')
    return layer


def _ratios(layer: Resize, x: Tensor) -> list[tuple[int, int, int]]:
    """For height and width: the output's length, and its spacing in the input as a fraction."""
    corners = layer.coordinates is ResizeCoordinates.ALIGN_CORNERS
    return [
        (m, n - 1, m - 1) if corners and m > 1 else (m, n, m)
        for n, m in zip(x.shape[1:3], layer.size, strict=True)
    ]


@reads("RESIZE_NEAREST_NEIGHBOR", note="as gathers where TFLite's float32 picks another pixel")
@reads(
    "RESIZE_BILINEAR", note="on int8 and int16, as gathers where TFLite's fixed point is inexact"
)
def resize(op: Operation) -> Tensor:
    x = op.input()
    if x.shape[-1] == 0:  # `Resize` takes no image without channels.
        return op.full((x.shape[0], *op.integers(1), 0), x)
    return _bilinear(op) if op.kind == "RESIZE_BILINEAR" else _nearest(op)


def _is_exact_for_all_lengths(layer: Resize, x: Tensor) -> bool:
    """Whether symbolic lengths grow by small powers of two, at which TFLite rounds no position."""
    return is_symbolic(x.shape[1:3]) and all(
        any(surely_equal([m], [n * 2**power]) for power in range(_FRACTION_BITS))
        for _, n, m in _ratios(layer, x)
    )


def _nearest(op: Operation) -> Tensor:
    x, layer = op.input(), _layer(op, ResizeMethod.NEAREST)
    if _is_exact_for_all_lengths(layer, x) and not x.dtype.is_integer:
        return op.main(layer, x)
    centres = int(layer.coordinates is ResizeCoordinates.HALF_PIXEL)
    corners = int(layer.coordinates is ResizeCoordinates.ALIGN_CORNERS)
    picked, is_exact = [], not x.dtype.is_integer
    for length, n, m in _ratios(layer, x):
        halves = 2 * np.arange(length) + centres
        position = (halves / 2).astype(np.float32) * (np.float32(n) / np.float32(m))
        picked.append(np.floor(position.astype(np.float64) + corners / 2).astype(np.int32))
        is_exact &= np.array_equal(picked[-1], (halves * n + corners * m) // (2 * m))
    if is_exact:
        return op.main(layer, x)
    rows, columns = map(op.constant, picked)
    return op.main(Gather(2), op.gather(x, rows, 1), columns)


def _bilinear(op: Operation) -> Tensor:
    x, layer = as_real(op, op.input()), _layer(op, ResizeMethod.BILINEAR)
    centres = int(layer.coordinates is ResizeCoordinates.HALF_PIXEL)
    ratios = _ratios(layer, x)
    if (
        x.dtype not in (DataType.QASYMM_S8, DataType.QSYMM_S16)
        or _is_exact_for_all_lengths(layer, x)
        or all(_ONE * int(n) % (int(m) << centres) == 0 for _, n, m in ratios)
    ):
        return op.main(layer, x)
    y = op.dequantize(x)
    for axis, (length, n, m) in enumerate(ratios, start=1):
        step = (_ONE * n + m // 2) // m
        y = _interpolate(op, y, axis, np.arange(length) * step + centres * (step // 2 - _ONE // 2))
    return y


def _interpolate(op: Operation, x: Tensor, axis: int, positions: Array) -> Tensor:
    below, remainder = np.divmod(np.maximum(positions, 0), _ONE)
    first, second = (op.gather(x, op.constant(below + i, DataType.SIGNED32), axis) for i in (0, 1))
    weights = (remainder / _ONE).reshape(-1, *[1] * (3 - axis))
    rise = op.mul(op.sub(second, first), weights)
    return op.add(first, rise)
