"""Fourier transforms, and the mel filters that follow them."""

from typing import Final

import numpy as np

from nnplug.graphs.shapes import normalize_axis, with_length
from nnplug.readers.onnx.limits import require
from nnplug.readers.onnx.operator import Operator, translates
from nnplug.readers.onnx.operators.linear import dense
from nnplug.readers.onnx.operators.windows import Window
from nnplug.readers.onnx.tensors import data_type
from nnplug_spec import DYNAMIC, Tensor

_LONGEST_PRODUCT: Final = 2048
"""Up to this length, frames are transformed by a matrix product, which every backend can run."""


@translates("DFT", stand_in=True)
def dft(
    op: Operator, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    along = normalize_axis(op.get("axis", -2) if axis is None else op.scalar(axis), x.info.rank)
    require(along < x.info.rank - 1, "the last axis is for the real and imaginary parts")
    inverse, onesided, given = bool(op["inverse"]), bool(op["onesided"]), x.shape[along]
    count = op.scalar(length) if length else 2 * (given - 1) if inverse and onesided else given
    return _transform(op, x, along, count, inverse, onesided)


@translates("STFT")
def stft(
    op: Operator,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
) -> Tensor:
    x = op.unsqueeze(x, 2) if x.info.rank == 2 else x
    size = op.scalar(length) if length else window.shape[0] if window else x.shape[1]
    require(0 < size <= x.shape[1] and op.scalar(step) > 0, "the frames do not fit the signal")
    frames = op.gather(x, Window(x.shape[1], size, op.scalar(step)).positions(op), 1)
    frames = op.mul(frames, op.unsqueeze(window, 1)) if window else frames
    if size > _LONGEST_PRODUCT:
        return _transform(op, frames, 2, size, inverse=False, onesided=bool(op["onesided"]))
    # The transform is linear, so its matrix is the transform of each real and imaginary unit.
    units = np.kron(np.eye(size), np.array([[1], [1j]])[: x.shape[2]])
    bins = size // 2 + 1 if op["onesided"] else size
    spectra = np.fft.fft(units)[:, :bins]
    matrix = np.stack([spectra.real, spectra.imag], -1).reshape(len(units), 2 * bins)
    rows = op.reshape(frames, (*frames.shape[:2], len(units)))
    return op.reshape(dense(op, rows, op.constant(matrix.T, x.dtype)), (*rows.shape[:2], bins, 2))


def _transform(
    op: Operator, x: Tensor, axis: int, count: int, inverse: bool, onesided: bool
) -> Tensor:
    require(x.shape[-1] in (1, 2), f"the last axis has length {x.shape[-1]}, not 1 or 2")
    require(count > 0 and x.shape[axis] != DYNAMIC, "the length must be known and positive")
    bins = count // 2 + 1 if onesided and not inverse else count
    shape = (*with_length(x.shape, axis, bins)[:-1], 1 if inverse and onesided else 2)
    inputs, output = [x, op.indices(count), op.indices(axis)], x.info.with_shape(shape)
    return op.at_run_time("DFT", inputs, output, inverse=int(inverse), onesided=int(onesided))


@translates("MelWeightMatrix")
def mel_weight_matrix(op: Operator, *parameters: Tensor) -> Tensor:
    bands, length, rate, lowest, highest = map(op.scalar, parameters)
    op.reserve_table([length // 2 + 1, bands + 2])
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    edges = (length + 1) * hertz // rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak))
    triangles = np.where(bins == peak, 1, np.fmax(slopes, 0))
    return op.constant(triangles, data_type(op["output_datatype"]))
