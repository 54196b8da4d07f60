"""Layers whose weights are a few bits each, with a scale for every block of them."""

from attrs import frozen

from nnplug_spec.layers.base import (
    Infos,
    Layer,
    require,
    require_float,
    require_rank,
    require_same_type,
    require_shape,
)
from nnplug_spec.layers.movement import Gather
from nnplug_spec.tensors import DataType, TensorInfo


@frozen(kw_only=True)
class BlockQuantizedLayer(Layer):
    """The base of the layers that read a matrix `[rows, blocks * block_size]` in packed form.

    The weights are `UNSIGNED8`, `[rows, blocks, block_size * bits / 8]`. Each byte holds `8 / bits`
    unsigned codes, the first in its lowest bits. A code stands for `(code - zero point) * scale`.
    The scales are floats, `[rows, blocks]`. The zero points have the scales' type, and either
    their shape or `[1, 1]`.
    """

    bits: int = 4
    block_size: int = 32

    def _matrix(
        self, weights: TensorInfo, scales: TensorInfo, zero_points: TensorInfo
    ) -> TensorInfo:
        require(self.bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {self.bits}")
        require(
            self.block_size > 0 and self.block_size * self.bits % 8 == 0,
            f"a block of {self.block_size} codes of {self.bits} bits is not whole bytes",
        )
        require(weights.dtype is DataType.UNSIGNED8, f"the weights are {weights.dtype.name}")
        require(scales.dtype.is_float, f"the scales are {scales.dtype.name}, not a float type")
        require_same_type(scales, zero_points)
        require_rank("scales", scales, 2)
        rows, blocks = scales.shape
        require(min(rows, blocks) > 0, "the matrix must have rows and blocks")
        require_shape("weights", weights, (rows, blocks, self.block_size * self.bits // 8))
        if zero_points.shape != (1, 1):
            require_shape("zero_points", zero_points, scales.shape)
        return scales.with_shape((rows, blocks * self.block_size))


@frozen(kw_only=True)
class BlockQuantizedFullyConnected(BlockQuantizedLayer):
    """`input @ matrix.T + bias`, for floats `[..., K]`, a packed `[N, K]` and a bias `[N]`."""

    input_names = ("input", "weights", "scales", "zero_points", "bias")

    def infer(
        self,
        x: TensorInfo,
        weights: TensorInfo,
        scales: TensorInfo,
        zero_points: TensorInfo,
        bias: TensorInfo,
    ) -> Infos:
        rows, depth = self._matrix(weights, scales, zero_points).shape
        require_float(x)
        require_same_type(x, scales, bias)
        require_shape("bias", bias, (rows,))
        require(
            x.shape[-1:] == (depth,),
            f"an input {list(x.shape)} does not fit a matrix {[rows, depth]}",
        )
        return (x.with_shape((*x.shape[:-1], rows)),)


@frozen(kw_only=True)
class BlockQuantizedGather(BlockQuantizedLayer):
    """Look up rows of a packed matrix, giving floats. Indices are read as `Gather` reads them."""

    input_names = ("weights", "scales", "zero_points", "indices")
    data_input = 1

    def infer(
        self, weights: TensorInfo, scales: TensorInfo, zero_points: TensorInfo, indices: TensorInfo
    ) -> Infos:
        return Gather().infer(self._matrix(weights, scales, zero_points), indices)
