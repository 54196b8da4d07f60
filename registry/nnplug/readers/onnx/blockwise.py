"""Constants with a scale for each block, which stay packed if a product or lookup reads them."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from attrs import define, field

from nnplug.graphs.blocks import PackedMatrix, pack
from nnplug.graphs.shapes import normalize_axis
from nnplug.graphs.stand_ins import STANDARD
from nnplug.readers.onnx.operator import Lazy, Operator, UnsupportedConstant, Value, as_tensor
from nnplug_spec import DYNAMIC, Array, Tensor

_CODES: Final = {
    **{f"uint{bits}": (bits, 0) for bits in (2, 4, 8)},
    **{f"int{bits}": (bits, 2 ** (bits - 1)) for bits in (2, 4, 8)},
}
"""The bits of each integer type, and what must be added to its numbers to make them unsigned."""


def stored_array(value: Value) -> Array | None:
    """Return a constant's array, whether or not layers have its type."""
    return value.value if isinstance(value, UnsupportedConstant | Tensor) else None


def packed_rows(
    name: str, codes: Array, scales: Array, zero_points: Array, *, block_size: int
) -> PackedMatrix | None:
    """Pack a matrix of integers whose blocks lie along its rows, if the layers can read it."""
    if codes.dtype.name not in _CODES or codes.ndim != 2 or block_size <= 0:
        return None
    bits, offset = _CODES[codes.dtype.name]
    if codes.shape[1] * bits % 8:
        return None
    unsigned = codes.astype(np.int8 if offset else np.uint8).view(np.uint8) + np.uint8(offset)
    return PackedMatrix.of(
        name,
        pack(unsigned, bits),
        scales,
        zero_points.astype(np.float32) + offset,
        bits=bits,
        block_size=block_size,
        columns=codes.shape[1],
    )


def in_blocks(
    op: Operator, x: Value, scale: Value, zero_point: Value
) -> tuple[PackedMatrix, bool] | None:
    """Pack the inputs of a `DequantizeLinear`, and say whether its matrix is the transpose."""
    codes, scales, zeros = stored_array(x), stored_array(scale), stored_array(zero_point)
    if codes is None or scales is None or (zero_point and zeros is None):
        return None
    if codes.ndim != 2 or not as_tensor(scale).dtype.is_float:
        return None
    zeros = np.zeros((1, 1)) if zeros is None else zeros
    axis, block = normalize_axis(op.get("axis", 1), 2), op.get("block_size", 0)
    if not block and isinstance(x, UnsupportedConstant) and scales.shape == (codes.shape[axis],):
        # No tensor can carry such narrow codes, so each channel becomes one block.
        axis, block = 1 - axis, codes.shape[1 - axis]
        scales, zeros = (np.expand_dims(each.ravel(), axis) for each in (scales, zeros))
    arrays = (each if axis else each.T for each in (codes, scales, zeros))
    rows = packed_rows(op.node.inputs[0], *arrays, block_size=block) if scales.ndim == 2 else None
    return (rows, not axis) if rows else None


@define(eq=False)
class Blockwise(Lazy):
    """A dequantized matrix: `rows`, whose blocks lie along its rows, or the transpose of that."""

    rows: PackedMatrix
    is_transposed: bool
    expand: Callable[[], Tensor]
    """Computes the floats, for any other reader."""
    _plain: Tensor | None = field(default=None, init=False)

    def plain(self) -> Tensor:
        self._plain = self._plain or self.expand()
        return self._plain

    def read_by(self, op: Operator, inputs: Sequence[Value]) -> Value:
        first, second = (*inputs, None)[:2]
        match op.node.type if op.node.domain == STANDARD else None:
            case "Transpose" if list(op.get("perm", (1, 0))) == [1, 0]:
                return Blockwise(
                    self.rows, not self.is_transposed, lambda: op.transpose(self.plain(), (1, 0))
                )
            case "Gather" if first is self and not self.is_transposed and op["axis"] in (0, -2):
                return self.rows.gather(op, as_tensor(second))
            case "MatMul" if second is self and self.is_transposed:
                return self._product(op, first)
            case "Gemm" if second is self and self.is_transposed != bool(op["transB"]):
                is_plain = (op["alpha"], op.get("beta"), op["transA"]) == (1, 1, 0)
                return self._product(op, first, *inputs[2:]) if is_plain else None
        return None

    def _product(self, op: Operator, a: Value, c: Value = None) -> Tensor | None:
        x, bias = as_tensor(a), as_tensor(c) if c else None
        if x.shape[-1] == DYNAMIC or (bias and bias.shape != self.rows.scales.shape[:1]):
            return None
        return self.rows.multiply(op, x, bias)
