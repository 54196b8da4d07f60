"""Layers over images. `data_layout` orders the input and output; weights keep one order."""

import enum
from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

import numpy as np
from attrs import field, frozen

from nnplug_spec.layers.base import (
    Infos,
    Layer,
    require,
    require_per_tensor,
    require_rank,
    require_real,
    require_shape,
)
from nnplug_spec.layers.linear import require_parameters
from nnplug_spec.tensors import DataLayout, TensorInfo, as_shape

Pair: TypeAlias = tuple[int, int]
PairLike: TypeAlias = int | Iterable[SupportsIndex]


def _as_pair(value: PairLike) -> Pair:
    numbers = as_shape((value, value) if isinstance(value, int | np.integer) else value)
    require(len(numbers) == 2, f"expected one number or two, not {value!r}")
    return numbers[0], numbers[1]


def _as_padding(value: int | Iterable[PairLike]) -> tuple[Pair, Pair]:
    sides = [value, value] if isinstance(value, int | np.integer) else list(value)
    require(len(sides) == 2, f"padding is ((top, bottom), (left, right)), not {value!r}")
    return _as_pair(sides[0]), _as_pair(sides[1])


@frozen(kw_only=True)
class SpatialLayer(Layer):
    """The base of the layers that have a `data_layout`."""

    data_layout: DataLayout = DataLayout.NHWC

    def _split(self, x: TensorInfo) -> tuple[int, int, int, int]:
        require_rank("input", x, 4)
        require_per_tensor(x)
        lengths = self.data_layout.split(x.shape)
        require(min(lengths[1:]) > 0, "height, width and channels must be known and positive")
        return lengths


@frozen(kw_only=True)
class WindowLayer(SpatialLayer):
    """The base of the layers that slide a window. Pairs are (height, width).

    `padding` is `((top, bottom), (left, right))`. One number stands for all that a field holds.
    """

    kernel: Pair = field(converter=_as_pair)
    stride: Pair = field(default=(1, 1), converter=_as_pair)
    dilation: Pair = field(default=(1, 1), converter=_as_pair)
    padding: tuple[Pair, Pair] = field(default=((0, 0), (0, 0)), converter=_as_padding)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        for name in ("kernel", "stride", "dilation"):
            require(min(getattr(self, name)) >= 1, f"{name} must be at least 1")
        require(min(map(min, self.padding)) >= 0, "padding cannot be negative")

    @property
    def extent(self) -> Pair:
        """The height and width that the dilated kernel covers."""
        return _as_pair((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def _output_length(self, axis: int, length: int) -> int:
        return (length + sum(self.padding[axis]) - self.extent[axis]) // self.stride[axis] + 1

    def _output(self, x: TensorInfo, channels: int) -> Infos:
        batch, height, width, _ = self._split(x)
        size = self._output_length(0, height), self._output_length(1, width)
        require(min(size) > 0, f"a window of {self.extent} leaves nothing of {(height, width)}")
        return (x.with_shape(self.data_layout.join(batch, *size, channels)),)

    def _grouped(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo, groups: int) -> Infos:
        channels = self._split(x)[3]
        require_rank("weights", weights, 4)
        filters = weights.shape[0]
        require(
            groups >= 1 and channels % groups == 0 and filters % groups == 0,
            f"{channels} channels and {filters} filters do not divide into {groups} groups",
        )
        require_shape("weights", weights, (filters, *self.kernel, channels // groups))
        require_parameters(x, weights, bias, axis=0)
        return self._output(x, filters)


@frozen(kw_only=True)
class Convolution2d(WindowLayer):
    """Correlate with weights `[filters, height, width, channels / groups]`, and add a bias.

    Padding reads as the real number 0.
    """

    input_names = ("input", "weights", "bias")

    groups: int = 1

    def infer(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo) -> Infos:
        return self._grouped(x, weights, bias, self.groups)


@frozen(kw_only=True)
class DepthwiseConvolution2d(WindowLayer):
    """Correlate each channel apart, with weights `[1, height, width, channels * multiplier]`.

    Output channel `c * multiplier + m` reads input channel `c`.
    """

    input_names = ("input", "weights", "bias")

    multiplier: int = 1

    def infer(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo) -> Infos:
        require(self.multiplier >= 1, "multiplier must be at least 1")
        filters = self._split(x)[3] * self.multiplier
        require_shape("weights", weights, (1, *self.kernel, filters))
        require_parameters(x, weights, bias, axis=3)
        return self._output(x, filters)


@frozen(kw_only=True)
class TransposeConvolution2d(WindowLayer):
    """Spread each pixel through weights `[filters, height, width, channels / groups]`.

    Input row `y` and kernel row `k` add to output row `y * stride + k * dilation - top`, so
    padding crops the output. `output_padding` adds rows and columns at the bottom and right.
    """

    input_names = ("input", "weights", "bias")

    groups: int = 1
    output_padding: Pair = field(default=(0, 0), converter=_as_pair)

    def _output_length(self, axis: int, length: int) -> int:
        spread = (length - 1) * self.stride[axis] + self.extent[axis]
        return spread + self.output_padding[axis] - sum(self.padding[axis])

    def infer(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo) -> Infos:
        require(min(self.output_padding) >= 0, "output_padding cannot be negative")
        return self._grouped(x, weights, bias, self.groups)


class PoolingAlgorithm(enum.Enum):
    """What `Pooling2d` takes of each window."""

    MAX = "the largest element"
    AVERAGE = "the mean"


@frozen
class Pooling2d(WindowLayer):
    """Summarise each window. Padding is left out, unless `count_padding` averages it in as 0."""

    algorithm: PoolingAlgorithm
    count_padding: bool = field(default=False, kw_only=True)

    def infer(self, x: TensorInfo) -> Infos:
        require_real(x)
        require(
            all(max(pad) < extent for pad, extent in zip(self.padding, self.extent, strict=True)),
            "padding must be smaller than the window",
        )
        return self._output(x, self._split(x)[3])


class ResizeMethod(enum.Enum):
    """How `Resize` reads between pixels."""

    NEAREST = "nearest neighbour"
    BILINEAR = "bilinear"


class ResizeCoordinates(enum.Enum):
    """Where output index `i` lies in the input, for `n` input and `m` output pixels."""

    ASYMMETRIC = "i * n / m"
    HALF_PIXEL = "(i + 0.5) * n / m - 0.5"
    ALIGN_CORNERS = "i * (n - 1) / max(m - 1, 1)"


@frozen(kw_only=True)
class Resize(SpatialLayer):
    """Resample to `size`, clamping positions to the image.

    `NEAREST` rounds a position down under `ASYMMETRIC` and half up otherwise, as TFLite does.
    """

    size: Pair = field(converter=_as_pair)
    method: ResizeMethod = ResizeMethod.BILINEAR
    coordinates: ResizeCoordinates = ResizeCoordinates.HALF_PIXEL

    def infer(self, x: TensorInfo) -> Infos:
        require_real(x)
        require(min(self.size) >= 1, "size must be at least 1")
        batch, _, _, channels = self._split(x)
        return (x.with_shape(self.data_layout.join(batch, *self.size, channels)),)
