"""Pooling, and the window geometry that convolutions share."""

from collections.abc import Sequence
from typing import Any

from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.operators.elementwise import fused_activation
from nnplug.readers.tflite.records import QUANTIZED_FORM
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    Pooling2d,
    PoolingAlgorithm,
    Quantization,
    Tensor,
    UnaryOperation,
)

_VALID = 1
"""The value of the option `padding` for none at all. The other is SAME."""


def pair(op: Operation, pattern: str, default: int = 0) -> tuple[int, int]:
    """Return an option's values for height and width."""
    return op.option(pattern.format("h"), default), op.option(pattern.format("w"), default)


def same_padding(length: int, extent: int, stride: int) -> tuple[int, int]:
    """Pad so that a window starts at every `stride`. An odd element goes after."""
    total = max(extent - 1 - (length - 1) % stride, 0)
    return total // 2, total - total // 2


def padding(op: Operation, length: int, extent: int, stride: int) -> tuple[int, int]:
    """Return the padding that the operator asks for on one axis."""
    op.require(stride >= 1, "strides must be at least 1")
    return (0, 0) if op.option("padding") == _VALID else same_padding(length, extent, stride)


def window(op: Operation, x: Tensor, kernel: Sequence[int]) -> dict[str, Any]:
    """Return the fields of a `WindowLayer`."""
    op.require(x.info.rank == 4, f"the input has rank {x.info.rank}, not 4")
    stride, dilation = pair(op, "stride_{}"), pair(op, "dilation_{}_factor", 1)
    sides = [
        padding(op, length, (k - 1) * d + 1, s)
        for length, k, d, s in zip(x.shape[1:3], kernel, dilation, stride, strict=True)
    ]
    # A backend may allocate the padded image, which is no tensor of the graph, so check it here.
    rows, columns = (n + sum(pad) for n, pad in zip(x.shape[1:3], sides, strict=True))
    padded = x.info.with_shape((x.shape[0], rows, columns, x.shape[3]))
    op.builder.reserve(padded.nbytes, f'the padded input of "{op.name}"')
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": sides}


def as_real(op: Operation, x: Tensor) -> Tensor:
    """Give plain integers a scale of 1, for a layer that takes only floats or quantized types."""
    if x.dtype in QUANTIZED_FORM:
        return op.cast(x, QUANTIZED_FORM[x.dtype], Quantization(1))
    return x


def _pool(op: Operation, algorithm: PoolingAlgorithm, x: Tensor) -> Tensor:
    asked = op.option("filter_height"), op.option("filter_width")
    if 0 in x.shape[1:]:  # `Pooling2d` takes no empty image.
        spans = asked if op.option("padding") == _VALID else (1, 1)
        axes = zip(x.shape[1:3], spans, pair(op, "stride_{}"), strict=True)
        return op.full((x.shape[0], *(max((n - k) // s + 1, 0) for n, k, s in axes), x.shape[3]), x)
    # A window twice the image's size always covers it, so a larger one gives the same result.
    kernel = [min(k, 2 * length) for k, length in zip(asked, x.shape[1:3], strict=False)]
    return op.main(Pooling2d(algorithm, **window(op, x, kernel)), x)


@reads("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool_2d(op: Operation) -> Tensor:
    algorithm = PoolingAlgorithm[op.kind.removesuffix("_POOL_2D")]
    return fused_activation(op, _pool(op, algorithm, as_real(op, op.input())))


@reads("L2_POOL_2D", note="as the root of an average of squares")
def l2_pool_2d(op: Operation) -> Tensor:
    x = op.real()
    mean = _pool(op, PoolingAlgorithm.AVERAGE, op.mul(x, x))
    return fused_activation(op, op.unary(UnaryOperation.SQRT, mean))
