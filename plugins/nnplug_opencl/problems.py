"""The work that each kernel family does in its own way, and what a family must offer."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from attrs import frozen

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import Argument, Kernel
from nnplug_opencl.codegen.scalars import to_real, zero_point
from nnplug_opencl.target import Target
from nnplug_spec import Array, BlockQuantizedLayer, Shape, Tensor

Pair = tuple[int, int]


@frozen(kw_only=True, eq=False)
class Convolution:
    """A convolution of a dense NHWC tensor with constant weights.

    A product with a constant matrix comes as one too, with a 1 x 1 window over an image that is
    one row high. Elements are floats, quantized, or plain integers of at most 32 bits. An integer
    sum may be kept in 32 bits: either it fits, or it is meant to wrap around.
    """

    x: Tensor
    batch: int
    input_size: Pair
    channels: int
    output_size: Pair
    filters: int
    window: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)
    """The rows above the image and the columns to its left, which read as `x`'s zero point."""
    groups: int = 1

    weights: Array
    """As stored, `[filters, height, width, channels / groups]`. It may be a strided view."""
    weight_zero_points: Array
    """One for each filter."""
    fits_bfloat16: Callable[[], bool] = lambda: False
    """Says whether that type holds every weight exactly."""

    epilogue: Epilogue
    """Its rows are the output's pixels, and its columns the filters."""

    @property
    def is_float(self) -> bool:
        """Whether sums are floats."""
        return self.x.dtype.is_float

    @property
    def pixels(self) -> int:
        """The rows of the implicit matrix product."""
        return self.batch * self.output_size[0] * self.output_size[1]

    @property
    def depth(self) -> int:
        """The terms in each sum."""
        return self.window[0] * self.window[1] * self.channels // self.groups

    @property
    def is_pointwise(self) -> bool:
        """Whether the input, as it lies, is the left matrix of the product."""
        return self.window == self.stride == (1, 1) and self.input_size == self.output_size

    def centred_weights(self) -> Array:
        """Return the weights less their zero points: floats, int16 if quantized, else int32."""
        if self.is_float:
            return self.weights
        kind = "int16" if self.x.dtype.is_quantized else "int32"
        zeros = self.weight_zero_points.reshape(-1, 1, 1, 1)
        return np.asarray(self.weights.astype(kind) - zeros.astype(kind))

    @property
    def defines(self) -> dict[str, int | str]:
        """The geometry and the epilogue as macros."""
        pairs = {
            "IN": self.input_size,
            "OUT": self.output_size,
            "WINDOW": self.window,
            "STRIDE": self.stride,
            "DILATION": self.dilation,
            "PAD": self.padding,
        }
        return {
            "BATCH": self.batch,
            "CHANNELS": self.channels,
            "FILTERS": self.filters,
            "GROUPS": self.groups,
            "PIXELS": self.pixels,
            "DEPTH": self.depth,
            "X_ZERO": zero_point(self.x.info),
            **{f"{name}_H": pair[0] for name, pair in pairs.items()},
            **{f"{name}_W": pair[1] for name, pair in pairs.items()},
            **self.epilogue.defines,
        }


@frozen(kw_only=True, eq=False)
class MatrixProduct:
    """`batches` products of float matrices, `[rows, depth]` by `[depth, columns]`."""

    a: Tensor
    b: Tensor
    batches: int
    rows: int
    depth: int
    columns: int

    a_start: str
    """Where the matrix of `a` for the C variable `batch` starts, in elements."""
    b_start: str
    a_strides: Shape
    """The elements from one row of `a` to the next, then from one column to the next."""
    b_strides: Shape

    epilogue: Epilogue
    """Its row is `batch * rows + row`."""

    @property
    def defines(self) -> dict[str, int | str]:
        """The sizes, the elements `A(batch, row, k)` and `B(batch, k, column)`, the epilogue."""
        (a_row, a_column), (b_row, b_column) = self.a_strides, self.b_strides
        return {
            "BATCHES": self.batches,
            "ROWS": self.rows,
            "DEPTH": self.depth,
            "COLUMNS": self.columns,
            "A(batch, row, k)": f"a[{self.a_start} + (row) * {a_row} + (k) * {a_column}]",
            "B(batch, k, column)": f"b[{self.b_start} + (k) * {b_row} + (column) * {b_column}]",
            **self.epilogue.defines,
        }


@frozen(eq=False)
class BlockMatrix:
    """A layer's block-quantized weights, as the model packed them."""

    layer: BlockQuantizedLayer
    codes: Tensor
    scales: Tensor
    zeros: Tensor

    @property
    def rows(self) -> int:
        """The rows, each of which makes a column of a product."""
        return self.scales.shape[0]

    @property
    def depth(self) -> int:
        """The weights in a row."""
        return self.scales.shape[1] * self.layer.block_size

    @property
    def arguments(self) -> dict[str, Argument]:
        """The tensors under the names that the macros use."""
        return {"codes": self.codes, "scales": self.scales, "zeros": self.zeros}

    @property
    def defines(self) -> dict[str, int | str]:
        """The sizes, `SCALE(row, block)`, `ZERO(row, block)` and the float `WEIGHT(row, k)`."""
        bits, info, block = self.layer.bits, self.scales.info, f"(k) / {self.layer.block_size}"
        at = f"(row) * {self.scales.shape[1]} + (block)"
        byte = f"codes[(row) * {self.depth * bits // 8} + (k) / {8 // bits}]"
        code = f"({byte} >> (k) % {8 // bits} * BITS & CODE_MASK)"
        return {
            "DEPTH": self.depth,
            "BITS": bits,
            "CODE_MASK": 2**bits - 1,
            "SCALE(row, block)": to_real(info, f"scales[{at}]"),
            "ZERO(row, block)": to_real(info, f"zeros[{at if self.zeros.info.size > 1 else 0}]"),
            "WEIGHT(row, k)": f"(({code} - ZERO(row, {block})) * SCALE(row, {block}))",
        }


class Family(Protocol):
    """The packages `cpu` and `gpu`. Each function gives kernels to launch in order.

    One that returns None leaves the problem to the direct kernels, which take anything.
    """

    def convolution(self, problem: Convolution, target: Target) -> Sequence[Kernel] | None:
        """Convolve, in any number of groups."""

    def depthwise(self, problem: Convolution, target: Target) -> Sequence[Kernel] | None:
        """Convolve with as many groups as there are channels and filters."""

    def matrix_product(self, problem: MatrixProduct, target: Target) -> Sequence[Kernel] | None:
        """Multiply two tensors that are known only at run time."""
