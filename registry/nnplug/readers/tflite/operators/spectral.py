"""The Fourier transform of audio front ends, and the operators that read its complex result."""

import math

import numpy as np

from nnplug.readers.tflite.operation import Operation, UnreadableError
from nnplug.readers.tflite.table import reads
from nnplug.readers.tflite.values import Complex
from nnplug_spec import (
    BatchMatMul,
    ElementwiseUnary,
    FullyConnected,
    Tensor,
    UnaryOperation,
)


def _basis(op: Operation, frequencies: int, samples: int, period: int) -> Complex:
    """Return the first rows and columns of the matrix of a transform of length `period`."""
    op.translation.reserve(16 * frequencies * samples + 32 * period, op.name)
    turns = np.outer(np.arange(frequencies), np.arange(samples)) % period
    angles = -2 * math.pi / period * np.arange(period)
    return Complex(
        *(op.constant(wave(angles).astype(np.float32)[turns]) for wave in (np.cos, np.sin))
    )


@reads("RFFT2D", note="as matrix products")
def rfft_2d(op: Operation) -> Complex:
    x, (height, width) = op.input(), op.integers(1)
    op.require(min(height, width) >= 1, "the transform's lengths must be at least 1")
    # A longer input is cropped. A shorter one is padded with zeros, which add nothing to a sum.
    x = op.crop(x, [*[slice(None)] * (x.info.rank - 2), slice(height), slice(width)])
    rows, columns = x.shape[-2:]
    across, no_bias = _basis(op, width // 2 + 1, columns, width), op.full([width // 2 + 1], x)
    real, imaginary = (
        op.emit(FullyConnected(), x, waves, no_bias) for waves in (across.real, across.imaginary)
    )
    if height == rows == 1:
        return Complex(real, imaginary)
    down = _basis(op, height, rows, height)
    ac, ad, bc, bd = (
        op.emit(BatchMatMul(), waves, part)
        for waves in (down.real, down.imaginary)
        for part in (real, imaginary)
    )
    return Complex(op.sub(ac, bd), op.add(ad, bc))


def _complex(op: Operation) -> Complex:
    if not isinstance(value := op.value(0), Complex):
        raise UnreadableError("its input is not complex")
    return value


@reads("REAL", "IMAG")
def complex_part(op: Operation) -> Tensor:
    return _complex(op).real if op.kind == "REAL" else _complex(op).imaginary


@reads("COMPLEX_ABS")
def magnitude(op: Operation) -> Tensor:
    z = _complex(op)
    squares = [op.mul(part, part) for part in (z.real, z.imaginary)]
    return op.main(ElementwiseUnary(UnaryOperation.SQRT), op.add(*squares))
