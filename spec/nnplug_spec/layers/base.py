"""What all layers have in common, and the checks that their definitions share."""

import abc
import enum
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from attrs import evolve, fields, frozen

from nnplug_spec.errors import LayerValidationError
from nnplug_spec.tensors import DYNAMIC, Shape, TensorInfo

Infos = tuple[TensorInfo, ...]


@frozen(kw_only=True)
class Layer(abc.ABC):
    """A descriptor: one operation with its parameters, apart from any graph.

    Weights are inputs, and no input is optional. Inside a graph, axes count from 0.

    On quantized tensors a layer means: dequantize, compute exactly, then round to the output's
    quantization and saturate. A backend may be one step away from that, favouring no side.

    A quantized convolution, `FullyConnected` or `Lstm` has weights of the input's type, or
    `QASYMM_S8` for `QSYMM_S16`, whose scales may follow the output channels. Its bias is
    `SIGNED32`, or `SIGNED64` for `QSYMM_S16`, and carries no quantization: channel `c` stands for
    `bias[c] * input scale * weight scale[c]`, so it adds straight to the integer sum.
    """

    input_names: ClassVar[tuple[str, ...] | None] = ("input",)
    """What each input is, or None where any number will do."""

    data_input: ClassVar[int] = 0
    """The input whose type and rank a support rule means by `dtypes` and `rank`."""

    elementwise: ClassVar[bool] = False
    """Whether an output element depends only on the input elements at its own position."""

    requantizes: ClassVar[bool] = True
    """Whether an output's quantization may differ from the one that `infer` gives."""

    def __attrs_post_init__(self) -> None:
        for name, kind in _typed_fields(type(self)):
            value = getattr(self, name)
            if kind is int and isinstance(value, np.integer):
                object.__setattr__(self, name, int(value))
            elif not isinstance(value, kind):
                wanted = "a whole number" if kind is int else f"a member of {kind.__name__}"
                raise LayerValidationError(
                    f"{type(self).__name__}.{name} takes {wanted}, not {value!r}"
                )

    @abc.abstractmethod
    def infer(self, *inputs: Any) -> Infos:
        """Validate the inputs' `TensorInfo`s and return the outputs'."""

    def normalized(self, inputs: Sequence[TensorInfo]) -> Self:
        """Return this layer with shorthand resolved, such as axes that count from the end."""
        rank = inputs[0].rank if inputs else 0
        changes: dict[str, Any] = {}
        if -rank <= (axis := getattr(self, "axis", 0)) < 0:
            changes["axis"] = axis + rank
        if axes := getattr(self, "axes", ()):
            changes["axes"] = sorted(axis + rank if -rank <= axis < 0 else axis for axis in axes)
        return evolve(self, **changes) if changes else self


@functools.cache
def _typed_fields(layer: type[Layer]) -> list[tuple[str, type]]:
    """The fields in which a value of another type would go unnoticed until a backend met it."""
    kinds = [(field.name, field.type) for field in fields(layer)]
    return [(name, kind) for name, kind in kinds if kind is int or isinstance(kind, enum.EnumType)]


def require(condition: object, problem: str) -> None:
    """Raise `problem` unless the condition holds."""
    if not condition:
        raise LayerValidationError(problem)


def require_axis(axis: int, info: TensorInfo) -> None:
    """Check that the tensor has this axis."""
    require(0 <= axis < info.rank, f"there is no axis {axis} in a tensor of rank {info.rank}")


def require_rank(name: str, info: TensorInfo, rank: int) -> None:
    """Check the rank of the input called `name`."""
    require(info.rank == rank, f"{name} has rank {info.rank}, not {rank}")


def require_shape(name: str, info: TensorInfo, shape: Shape) -> None:
    """Check the shape of the input called `name`."""
    require(info.shape == shape, f"{name} has shape {list(info.shape)}, not {list(shape)}")


def require_same_type(*infos: TensorInfo) -> None:
    """Check that the tensors share one element type."""
    names = sorted({info.dtype.name for info in infos})
    require(len(names) == 1, f"the inputs mix {' and '.join(names)}")


def require_real(info: TensorInfo) -> None:
    """Check that the tensor holds real numbers."""
    require(
        info.dtype.is_float or info.dtype.is_quantized,
        f"the input is {info.dtype.name}, not a float or quantized type",
    )


def require_float(info: TensorInfo) -> None:
    """Check that the tensor holds floats."""
    require(info.dtype.is_float, f"the input is {info.dtype.name}, not a float type")


def require_static(*infos: TensorInfo) -> None:
    """Check that no length of these tensors depends on data."""
    require(not any(info.is_dynamic for info in infos), "its shapes cannot depend on data")


def require_per_tensor(*infos: TensorInfo) -> None:
    """Check that none of the tensors has per-channel scales."""
    for info in infos:
        if info.quantization is not None and info.quantization.per_channel:
            raise LayerValidationError("only weights may have per-channel scales")


def common_length(lengths: Sequence[int]) -> int | None:
    """Return the one length that these must all have at run time, or None if they clash."""
    known = set(lengths) - {DYNAMIC}
    return None if len(known) > 1 else next(iter(known), DYNAMIC)


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast as numpy does, allowing for dynamic lengths."""
    rank = max(map(len, shapes))
    result = []
    for lengths in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        length = common_length([length for length in lengths if length != 1] or [1])
        if length is None:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise LayerValidationError(f"the shapes {listed} do not broadcast")
        result.append(length)
    return tuple(result)
