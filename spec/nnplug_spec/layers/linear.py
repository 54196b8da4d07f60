"""Matrix products, and the recurrent layer made of them."""

import math

from attrs import field, frozen

from nnplug_spec.layers.base import (
    Infos,
    Layer,
    broadcast,
    common_length,
    require,
    require_per_tensor,
    require_rank,
    require_real,
    require_same_type,
    require_shape,
)
from nnplug_spec.tensors import DataType, TensorInfo

_WEIGHTS_AND_BIAS = {
    DataType.QASYMM_U8: (DataType.QASYMM_U8, DataType.SIGNED32),
    DataType.QASYMM_S8: (DataType.QASYMM_S8, DataType.SIGNED32),
    DataType.QSYMM_S16: (DataType.QASYMM_S8, DataType.SIGNED64),
}


def parameter_types(dtype: DataType) -> tuple[DataType, DataType]:
    """Return the types of the weights and of the bias that go with an input of type `dtype`.

    A quantized layer's bias holds plain integers, in steps of input scale times weight scale.
    """
    return _WEIGHTS_AND_BIAS.get(dtype, (dtype, dtype))


def require_parameters(x: TensorInfo, weights: TensorInfo, bias: TensorInfo, axis: int) -> None:
    """Check weights, whose output channels lie along `axis`, and their bias."""
    require_real(x)
    require_per_tensor(x)
    expected = parameter_types(x.dtype)
    require(
        (weights.dtype, bias.dtype) == expected,
        f"an input of {x.dtype.name} takes weights of {expected[0].name} and a bias of "
        f"{expected[1].name}, not {weights.dtype.name} and {bias.dtype.name}",
    )
    require_shape("bias", bias, (weights.shape[axis],))
    if weights.quantization is not None:
        require(
            weights.quantization.axis in (None, axis),
            f"per-channel scales must follow the output channels, on axis {axis} of the weights",
        )


@frozen
class FullyConnected(Layer):
    """`input @ weights.T + bias`, for an input `[..., K]`, weights `[N, K]` and a bias `[N]`."""

    input_names = ("input", "weights", "bias")

    def infer(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo) -> Infos:
        require_rank("weights", weights, 2)
        require_parameters(x, weights, bias, axis=0)
        require(
            x.shape[-1:] == weights.shape[1:],
            f"an input {list(x.shape)} does not fit weights {list(weights.shape)}",
        )
        return (x.with_shape((*x.shape[:-1], weights.shape[0])),)


@frozen
class BatchMatMul(Layer):
    """`a @ b`, for `[..., M, K]` and `[..., K, N]`. The leading axes broadcast."""

    input_names = ("a", "b")

    def infer(self, a: TensorInfo, b: TensorInfo) -> Infos:
        require_same_type(a, b)
        require_per_tensor(a, b)
        require(a.dtype is not DataType.BOOLEAN, "arithmetic is not defined on BOOLEAN")
        require(
            min(a.rank, b.rank) >= 2 and common_length([a.shape[-1], b.shape[-2]]) is not None,
            f"cannot multiply {list(a.shape)} by {list(b.shape)}",
        )
        return (a.with_shape((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])),)


@frozen(kw_only=True)
class Lstm(Layer):
    """Run a long short-term memory forwards over `[batch, time, features]`.

    With H units, weights are `[4H, features]`, recurrent weights `[4H, H]` and the bias `[4H]`,
    each in the order input, forget, cell and output gate. The states are `[batch, H]`. The outputs
    are every step's hidden state, `[batch, time, H]`, then the last hidden and cell states. A
    positive `cell_clip` bounds the cell state.

    The quantized form is TFLite's: `QASYMM_S8` input and hidden state, and a `QSYMM_S16` cell
    state whose scale is a power of two and whose zero point is 0.
    """

    input_names = ("input", "weights", "recurrent_weights", "bias", "hidden", "cell")
    requantizes = False

    cell_clip: float = field(default=0.0, converter=float)

    def infer(
        self,
        x: TensorInfo,
        weights: TensorInfo,
        recurrent_weights: TensorInfo,
        bias: TensorInfo,
        hidden: TensorInfo,
        cell: TensorInfo,
    ) -> Infos:
        require_rank("input", x, 3)
        require_rank("hidden", hidden, 2)
        (batch, time, features), units = x.shape, hidden.shape[1]
        require_shape("weights", weights, (4 * units, features))
        require_shape("recurrent_weights", recurrent_weights, (4 * units, units))
        require_shape("hidden", hidden, (batch, units))
        require_shape("cell", cell, (batch, units))
        require_parameters(x, weights, bias, axis=0)
        require_parameters(hidden, recurrent_weights, bias, axis=0)
        require_same_type(x, hidden)
        require(
            x.dtype is cell.dtype
            if x.dtype.is_float
            else (x.dtype, cell.dtype) == (DataType.QASYMM_S8, DataType.QSYMM_S16),
            f"an input of {x.dtype.name} does not go with a cell state of {cell.dtype.name}",
        )
        if (code := cell.quantization) is not None:
            require_per_tensor(cell)
            # As loosely as TFLite, whose converter does not write the power exactly.
            is_power = abs(math.log2(code.scale) - round(math.log2(code.scale))) < 1e-3
            require(
                is_power and code.zero_point == 0,
                f"the cell state has {code}, not a power of two and 0",
            )
        return hidden.with_shape((batch, time, units)), hidden, cell
