"""What a tensor is, apart from where its bytes live."""

import enum
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, Final, SupportsIndex, TypeAlias, cast

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nnplug_spec.errors import LayerValidationError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

DYNAMIC: Final = -1
"""The length of an axis that depends on data. Only `dynamic_shapes` backends meet it."""


class DataType(enum.Enum):
    """The type of a tensor's elements. The `Q` types carry a `Quantization`.

    A quantized model's int8 is `QASYMM_S8`. `SIGNED8` is for plain integers. Despite its
    name, `QSYMM_S16` may have a zero point: TFLite gives a Softmax's 16-bit output -32768.
    """

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BOOLEAN = "bool"
    SIGNED8 = "int8"
    SIGNED16 = "int16"
    SIGNED32 = "int32"
    SIGNED64 = "int64"
    UNSIGNED8 = "uint8"
    UNSIGNED16 = "uint16"
    UNSIGNED32 = "uint32"
    UNSIGNED64 = "uint64"
    QASYMM_U8 = "quantized uint8"
    QASYMM_S8 = "quantized int8"
    QSYMM_S16 = "quantized int16"

    @classmethod
    def from_numpy(cls, dtype: DTypeLike, *, quantized: bool = False) -> "DataType":
        """Return the type stored as `dtype`."""
        name = ("quantized " if quantized else "") + np.dtype(dtype).name
        try:
            return cls(name)
        except ValueError:
            raise LayerValidationError(f"tensors of type {name} are not supported") from None

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """How elements are stored."""
        if self is DataType.BFLOAT16:
            import ml_dtypes

            return np.dtype(cast("type[np.generic]", ml_dtypes.bfloat16))
        return np.dtype(str(self.value).removeprefix("quantized "))

    @property
    def is_quantized(self) -> bool:
        """Whether elements are integers that stand for real numbers."""
        return self.value.startswith("quantized")

    @property
    def is_float(self) -> bool:
        """Whether elements are floating-point numbers."""
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        """Whether elements are plain integers, with no scale."""
        return self.value.startswith(("int", "uint"))


class DataLayout(enum.Enum):
    """The order of an image tensor's axes: batch, height, width and channels."""

    NHWC = "NHWC"
    NCHW = "NCHW"

    def split(self, shape: Shape) -> tuple[int, int, int, int]:
        """Return batch, height, width and channels, whichever order `shape` has."""
        n, a, b, c = shape
        return (n, a, b, c) if self is DataLayout.NHWC else (n, b, c, a)

    def join(self, batch: int, height: int, width: int, channels: int) -> Shape:
        """Return the shape with these lengths in this layout."""
        if self is DataLayout.NHWC:
            return batch, height, width, channels
        return batch, channels, height, width


class SymbolicLength:
    """Marks what the host puts in a shape while it traces a model. No backend ever meets one."""


def as_shape(lengths: Iterable[SupportsIndex]) -> Shape:
    """Return plain integers, whatever kind of sequence holds them."""
    return tuple(
        [
            cast("int", n) if type(n) is int or isinstance(n, SymbolicLength) else operator.index(n)
            for n in lengths
        ]
    )


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    """Return the byte strides of a row-major tensor with no gaps."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _as_scales(values: ArrayLike) -> tuple[float, ...]:
    return tuple(np.asarray(values, np.float32).ravel().tolist())


def _as_zero_points(values: ArrayLike) -> tuple[int, ...]:
    return tuple(np.asarray(values, np.int64).ravel().tolist())


@frozen
class Quantization:
    """An affine code: `real = scale * (stored - zero_point)`.

    There is one scale for the tensor, or one for each index of `axis`. A single zero point serves
    every scale. Scales are held at float32 precision, as both model formats store them.
    """

    scales: tuple[float, ...] = field(converter=_as_scales)
    zero_points: tuple[int, ...] = field(default=(0,), converter=_as_zero_points)
    axis: int | None = None

    def __attrs_post_init__(self) -> None:
        if not self.scales or not all(0 < scale < math.inf for scale in self.scales):
            raise LayerValidationError("quantization scales must be positive and finite")
        if len(self.zero_points) not in (1, len(self.scales)):
            raise LayerValidationError(
                f"{len(self.scales)} scales come with {len(self.zero_points)} zero points"
            )
        if len(self.scales) > 1 and self.axis is None:
            raise LayerValidationError("per-channel scales need an axis")
        # Equal codes must compare equal, however they were spelt.
        if len(self.scales) == 1:
            object.__setattr__(self, "axis", None)
        if len(set(self.zero_points)) == 1:
            object.__setattr__(self, "zero_points", self.zero_points[:1])

    @property
    def per_channel(self) -> bool:
        """Whether there is more than one scale."""
        return self.axis is not None

    @property
    def scale(self) -> float:
        """The scale of a per-tensor code."""
        if self.per_channel:
            raise LayerValidationError("a per-channel quantization has no single scale")
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        """The zero point, where all channels share one."""
        if len(self.zero_points) > 1:
            raise LayerValidationError("this quantization has no single zero point")
        return self.zero_points[0]

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Return scales and zero points shaped to broadcast against a tensor of this rank."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.reshape(self.scales, shape), np.reshape(self.zero_points, shape)

    def __str__(self) -> str:
        if self.per_channel:
            return f"{len(self.scales)} scales on axis {self.axis}"
        return f"scale {self.scale:.6g}, zero point {self.zero_point}"


@frozen
class TensorInfo:
    """A tensor's shape, element type and quantization."""

    shape: Shape = field(converter=as_shape)
    dtype: DataType = DataType.FLOAT32
    quantization: Quantization | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.dtype, DataType):
            raise LayerValidationError(f"dtype must be a DataType, not {self.dtype!r}")
        if any(length < DYNAMIC for length in self.shape):
            raise LayerValidationError(f"the shape {list(self.shape)} has a negative length")
        code = self.quantization
        if self.dtype.is_quantized != (code is not None):
            verb = "needs a" if code is None else "takes no"
            raise LayerValidationError(f"a tensor of type {self.dtype.name} {verb} quantization")
        if code is None:
            return
        limits = np.iinfo(self.dtype.numpy)
        if min(code.zero_points) < limits.min or max(code.zero_points) > limits.max:
            raise LayerValidationError(f"a zero point lies outside the range of {self.dtype.name}")
        if code.axis is not None and (
            not 0 <= code.axis < self.rank or self.shape[code.axis] != len(code.scales)
        ):
            raise LayerValidationError(f"{code} do not fit the shape {list(self.shape)}")

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_dynamic(self) -> bool:
        """Whether the length of some axis depends on data."""
        return DYNAMIC in self.shape

    @property
    def size(self) -> int:
        """The number of elements, or 0 while that is unknown."""
        return 0 if self.is_dynamic else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes when densely packed."""
        return self.size * self.dtype.numpy.itemsize

    def with_shape(self, shape: Iterable[SupportsIndex]) -> "TensorInfo":
        """Return the same elements in another shape."""
        return evolve(self, shape=shape)

    def is_type_space_match(self, other: "TensorInfo") -> bool:
        """Whether the same bytes mean the same numbers in both tensors."""
        return self.dtype is other.dtype and self.quantization == other.quantization

    def dequantize(self, stored: ArrayLike) -> Array:
        """Return the real numbers, as float64, that stored elements stand for."""
        values = np.asarray(stored).astype(np.float64)
        if self.quantization is None:
            return values
        scales, zero_points = self.quantization.broadcast(values.ndim)
        return np.asarray(scales * (values - zero_points))

    def quantize(self, real: ArrayLike) -> Array:
        """Return stored elements for real numbers, rounding half away from zero and saturating."""
        values = np.asarray(real)
        if self.quantization is None:
            return values.astype(self.dtype.numpy)
        scales, zero_points = self.quantization.broadcast(values.ndim)
        steps = np.nan_to_num(values / scales)
        rounded = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
        limits = np.iinfo(self.dtype.numpy)
        return np.asarray(np.clip(rounded, limits.min, limits.max), self.dtype.numpy)

    def __str__(self) -> str:
        lengths = ", ".join("?" if length == DYNAMIC else str(length) for length in self.shape)
        code = f" ({self.quantization})" if self.quantization else ""
        return f"{self.dtype.name}[{lengths}]{code}"
