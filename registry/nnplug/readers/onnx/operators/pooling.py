"""Pooling along any number of axes, brought to the two that layers have."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from attrs import evolve

from nnplug.graphs.shapes import product
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, Takes, translates
from nnplug.readers.onnx.operators.indexing import take_along
from nnplug.readers.onnx.operators.windows import (
    Window,
    layer_fields,
    sliding_windows,
    stated_windows,
)
from nnplug_spec import (
    ArgMinMax,
    ArgMinMaxFunction,
    BinaryOperation,
    DataType,
    Pooling2d,
    PoolingAlgorithm,
    ReduceOperation,
    Tensor,
    UnaryOperation,
)


@translates("MaxPool", takes=Takes.MOVED)
def max_pool(op: Operator, x: Tensor) -> tuple[Tensor, ...]:
    windows = [_rounded_up(op, window) for window in _windows(op, x)]
    real = op.cast(x, DataType.FLOAT32) if x.dtype.is_integer else x
    y = op.cast(_pool(op, real, windows, PoolingAlgorithm.MAX), x.dtype)
    return (y, _max_positions(op, x, windows)) if op.wants(1) else (y,)


@translates("AveragePool", takes=Takes.QUANTIZED)
def average_pool(op: Operator, x: Tensor) -> Tensor:
    windows = _windows(op, x)
    # Frameworks do not count what `ceil_mode` adds as padding, but ONNX's reference does. Only the
    # reference has dilated average pooling, so it is followed for dilated windows.
    all_counts = op.get("count_overhang") or any(window.dilation > 1 for window in windows)
    is_padded = any(window.before or window.after for window in windows)
    counted = bool(op.get("count_include_pad")) and (is_padded or all_counts)
    if counted and not all_counts and windows != [_rounded_up(op, window) for window in windows]:
        x = op.pad(x, [(window.before, window.after) for window in windows])
        windows = [
            evolve(w, length=n, before=0, after=_rounded_up(op, w).after - w.after)
            for w, n in zip(windows, x.shape[2:], strict=True)
        ]
        return _pool(op, x, windows, PoolingAlgorithm.AVERAGE)
    windows = [_rounded_up(op, window) for window in windows]
    return _pool(op, x, windows, PoolingAlgorithm.AVERAGE, counted)


@translates("LpPool")
def lp_pool(op: Operator, x: Tensor) -> Tensor:
    windows = [_rounded_up(op, window) for window in _windows(op, x)]

    def add_up(powers: Tensor) -> Tensor:
        mean = _pool(op, powers, windows, PoolingAlgorithm.AVERAGE, count_padding=True)
        return op.mul(mean, math.prod(window.kernel for window in windows))

    return _norm(op, x, add_up)


@translates("GlobalAveragePool", "GlobalMaxPool", takes=Takes.QUANTIZED)
def global_pool(op: Operator, x: Tensor) -> Tensor:
    operation = ReduceOperation.MAX if op.node.type == "GlobalMaxPool" else ReduceOperation.MEAN
    return op.reduce(operation, x, range(2, x.info.rank), keep_dims=True)


@translates("GlobalLpPool")
def global_lp_pool(op: Operator, x: Tensor) -> Tensor:
    axes = range(2, x.info.rank)
    return _norm(op, x, lambda powers: op.reduce(ReduceOperation.SUM, powers, axes, True))


@translates("MaxUnpool", stand_in=True)
def max_unpool(op: Operator, x: Tensor, positions: Tensor, shape: Tensor | None = None) -> Tensor:
    windows = stated_windows(op, x.shape[2:], op["kernel_shape"])
    spread = [(w.length - 1) * w.stride + w.kernel - w.before - w.after for w in windows]
    lengths = op.integers(shape) or [*x.shape[:2], *spread]
    require(positions.shape == x.shape, "the indices and the input differ in shape")
    zeros = op.zeros((math.prod(lengths),), x.dtype)
    inputs = [zeros, op.reshape(positions, [-1]), op.reshape(x, [-1])]
    return op.reshape(op.at_run_time("ScatterElements", inputs, zeros.info, axis=0), lengths)


def _windows(op: Operator, x: Tensor) -> list[Window]:
    return sliding_windows(op, x, op["kernel_shape"])


def _rounded_up(op: Operator, window: Window) -> Window:
    """Under `ceil_mode`, pad for one more place, unless that would start beyond the input."""
    start = window.count * window.stride - window.before
    missing = start + window.extent - window.length - window.after
    if op.get("ceil_mode") and missing < window.stride and start < window.length:
        return evolve(window, after=window.after + missing)
    return window


def _pool(
    op: Operator,
    x: Tensor,
    windows: Sequence[Window],
    algorithm: PoolingAlgorithm,
    count_padding: bool = False,
) -> Tensor:
    def pool(image: Tensor, *axes: Window) -> Tensor:
        return _pool(op, image, axes, algorithm, count_padding)

    if x.shape[1] == 0:
        return op.zeros((*x.shape[:2], *(window.count for window in windows)), x.dtype)
    if len(windows) == 1:
        return op.squeeze(pool(op.unsqueeze(x, 2), Window(), *windows), 2)
    if len(windows) == 2:
        return op.emit(
            Pooling2d(algorithm, count_padding=count_padding, **layer_fields(*windows)), x
        )
    # A box's mean or maximum can be taken one axis after another.
    batch, channels, depth, *rest = x.shape
    planes = pool(op.reshape(x, (batch, channels * depth, *rest)), *windows[1:])
    size = planes.shape[2:]
    y = pool(op.reshape(planes, (batch, channels, depth, math.prod(size))), windows[0], Window())
    return op.reshape(y, (*y.shape[:3], *size))


def _norm(op: Operator, x: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    sizes = op.unary(UnaryOperation.ABS, x)
    total = add_up(op.binary(BinaryOperation.POWER, sizes, op["p"]))
    return op.binary(BinaryOperation.POWER, total, 1 / op["p"])


def _max_positions(op: Operator, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Return where each window's first largest element lies in the flattened input."""
    (batch, channels, *lengths), rank = x.shape, len(windows)
    counts, kernel = [w.count for w in windows], [w.kernel for w in windows]
    require(not x.info.is_dynamic, "it cannot give indices for a shape that depends on data")
    op.reserve_table([batch, channels, *counts, *kernel])
    grid = []
    for axis, window in enumerate(windows):
        positions = window.positions(op)
        # In place of padding, read the window's nearest real element once more.
        real = np.ma.masked_outside(positions, 0, window.length - 1)
        nearest = np.clip(positions, real.min(1).filled(0)[:, None], real.max(1).filled(0)[:, None])
        grid.append(np.expand_dims(nearest, [i for i in range(2 * rank) if i % rank != axis]))
    shape = (product(counts), product(kernel))
    read = np.ravel_multi_index(tuple(grid), lengths).reshape(shape)
    order = "F" if op.get("storage_order") else "C"
    reported = np.ravel_multi_index(tuple(grid), lengths, order=order).reshape(shape)  # type: ignore[call-overload]
    planes = op.reshape(x, (batch * channels, product(lengths)))
    best = op.emit(ArgMinMax(ArgMinMaxFunction.MAX), op.gather(planes, read, 1))
    within = take_along(op, op.indices(reported.T), best, 0)
    starts = np.arange(batch * channels)[:, None] * product(lengths)
    return op.reshape(op.add(within, starts), (batch, channels, *counts))
