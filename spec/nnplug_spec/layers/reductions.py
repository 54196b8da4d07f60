"""Layers that look along whole axes."""

import enum

from attrs import field, frozen

from nnplug_spec.layers.base import (
    Infos,
    Layer,
    require,
    require_axis,
    require_float,
    require_per_tensor,
    require_real,
    require_same_type,
    require_shape,
)
from nnplug_spec.tensors import DataType, Shape, TensorInfo, as_shape


@frozen(kw_only=True)
class Softmax(Layer):
    """Turn scores along one axis into probabilities: `exp(beta * x) / sum(exp(beta * x))`."""

    axis: int = -1
    beta: float = field(default=1.0, converter=float)

    def infer(self, x: TensorInfo) -> Infos:
        require(self.beta > 0, "beta must be positive")
        return _along(self.axis, x)


@frozen(kw_only=True)
class LogSoftmax(Layer):
    """The logarithm of `Softmax`, computed without underflow."""

    axis: int = -1

    def infer(self, x: TensorInfo) -> Infos:
        return _along(self.axis, x)


@frozen(kw_only=True)
class LayerNormalization(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the last axis of floats."""

    input_names = ("input", "scale", "bias")

    epsilon: float = field(default=1e-5, converter=float)

    def infer(self, x: TensorInfo, scale: TensorInfo, bias: TensorInfo) -> Infos:
        require_float(x)
        require(x.rank >= 1, "the input is a scalar")
        require_same_type(x, scale, bias)
        require_shape("scale", scale, x.shape[-1:])
        require_shape("bias", bias, x.shape[-1:])
        return (x,)


@frozen(kw_only=True)
class RmsNormalization(Layer):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis of floats."""

    input_names = ("input", "scale")

    epsilon: float = field(default=1e-5, converter=float)

    def infer(self, x: TensorInfo, scale: TensorInfo) -> Infos:
        require(self.epsilon >= 0, "epsilon must be 0 or more")
        return LayerNormalization().infer(x, scale, scale)


class ReduceOperation(enum.Enum):
    """The operations of `Reduce`."""

    SUM = "the sum"
    MEAN = "the mean, rounded towards zero on integers"
    PROD = "the product"
    MAX = "the largest element; on booleans, any"
    MIN = "the smallest element; on booleans, all"


@frozen
class Reduce(Layer):
    """Collapse `axes`, leaving them at length 1 if `keep_dims`."""

    operation: ReduceOperation
    axes: Shape = field(converter=as_shape)
    keep_dims: bool = False

    def infer(self, x: TensorInfo) -> Infos:
        require(self.axes and list(self.axes) == sorted(set(self.axes)), "axes must ascend")
        require_per_tensor(x)
        for axis in self.axes:
            require_axis(axis, x)
        if self.operation not in (ReduceOperation.MAX, ReduceOperation.MIN):
            require(x.dtype is not DataType.BOOLEAN, "arithmetic is not defined on BOOLEAN")
        if self.keep_dims:
            return (x.with_shape(1 if i in self.axes else n for i, n in enumerate(x.shape)),)
        return (x.with_shape(n for i, n in enumerate(x.shape) if i not in self.axes),)


class ArgMinMaxFunction(enum.Enum):
    """The element that `ArgMinMax` looks for."""

    MIN = "the smallest"
    MAX = "the largest"


@frozen
class ArgMinMax(Layer):
    """Give the first index of the extreme along `axis`, as `SIGNED64`, dropping that axis."""

    function: ArgMinMaxFunction
    axis: int = -1

    def infer(self, x: TensorInfo) -> Infos:
        require_axis(self.axis, x)
        require_per_tensor(x)
        require(x.shape[self.axis] != 0, "the axis is empty")
        return (TensorInfo(x.shape[: self.axis] + x.shape[self.axis + 1 :], DataType.SIGNED64),)


def _along(axis: int, x: TensorInfo) -> Infos:
    require_axis(axis, x)
    require_real(x)
    require_per_tensor(x)
    return (x,)
