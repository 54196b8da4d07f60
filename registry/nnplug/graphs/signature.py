"""A model's inputs, outputs and states as it declares them, and the shapes that fit those."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsIndex, TypeVar

from attrs import field, frozen

from nnplug.errors import InputError
from nnplug_spec import Array, DataType, Quantization, Shape, TensorInfo
from nnplug_spec.errors import did_you_mean

_MOST_LISTED = 8
UNNAMED = "?"
_T = TypeVar("_T")


@frozen
class TensorSpec:
    """An input or output as the model states it. A length that is text is symbolic.

    Axes with the same symbol have the same length, except that `"?"` is always free. The shape is
    None where even the rank is not stated.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: DataType
    quantization: Quantization | None = None

    default_shape: Shape | None = field(default=None, kw_only=True)
    """The lengths to assume for symbols until the caller gives others, if the file has any."""

    @property
    def static_shape(self) -> Shape | None:
        """The shape, if nothing about it is left open."""
        lengths = tuple(n for n in self.shape or () if isinstance(n, int))
        return lengths if self.shape is not None and lengths == self.shape else None

    def __str__(self) -> str:
        lengths = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype.numpy}[{lengths}]"


@frozen(eq=False)
class State:
    """A tensor that the host carries from one run's output `output` to the next run's input."""

    input: str
    output: str
    info: TensorInfo
    initial: Array


def require_known(specs: Sequence[TensorSpec], given: Mapping[str, object], role: str) -> None:
    """Raise for a name that the model does not have."""
    names = {spec.name for spec in specs}
    for name in given:
        if name not in names:
            listed = [f"{spec.name} {spec}" for spec in specs[:_MOST_LISTED]]
            listed += [f"and {more} more"] if (more := len(specs) - len(listed)) else []
            raise InputError(
                f'the model has no {role} "{name}".{did_you_mean(str(name), names)} '
                f"Its {role}s: {', '.join(listed) or 'none'}."
            )


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the name itself, or else those that it matches with any text for each `*`."""
    if pattern in (names := list(names)):
        return [pattern]
    expression = re.compile(".*".join(map(re.escape, str(pattern).split("*"))), re.DOTALL)
    return list(filter(expression.fullmatch, names))


def expand_wildcards(specs: Sequence[TensorSpec], given: Mapping[str, _T]) -> dict[str, _T]:
    """Return the values by input. A whole name beats a pattern, and a pattern an earlier one."""
    names = [spec.name for spec in specs]
    found = {pattern: matching(pattern, names) for pattern in given}
    require_known(specs, {pattern: None for pattern in given if not found[pattern]}, "input")
    expanded = {name: value for pattern, value in given.items() for name in found[pattern]}
    return expanded | {name: value for name, value in given.items() if name in expanded}


def check_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Check shapes against what the model states, and return the length of each named symbol."""
    symbols: dict[str, int] = {}
    for spec in specs:
        shape, stated = shapes.get(spec.name), spec.shape
        if shape is None or stated is None:
            continue
        if len(shape) != len(stated) or any(
            isinstance(wanted, int) and wanted != length
            for wanted, length in zip(stated, shape, strict=True)
        ):
            raise InputError(
                f'the input "{spec.name}" has the shape {list(shape)}, but the model takes {spec}. '
                + _shape_remedy(shape, stated)
            )
        for wanted, length in zip(stated, shape, strict=True):
            if isinstance(wanted, str) and wanted != UNNAMED:
                # Exporters reuse a name for axes that need not agree, so the layers judge that.
                symbols.setdefault(wanted, length)
    return symbols


def known_shapes(
    specs: Sequence[TensorSpec], given: Mapping[str, Iterable[SupportsIndex]]
) -> list[Shape | None]:
    """Return each input's shape as far as the caller and the model settle it."""
    shapes = expand_wildcards(specs, {name: _as_shape(name, each) for name, each in given.items()})
    symbols = check_shapes(specs, shapes)
    result: list[Shape | None] = []
    for spec in specs:
        lengths = [symbols.get(n) if isinstance(n, str) else n for n in spec.shape or ()]
        settled = tuple(length for length in lengths if length is not None)
        is_settled = spec.shape is not None and len(settled) == len(lengths)
        result.append(shapes.get(spec.name, settled if is_settled else spec.default_shape))
    return result


def _as_shape(name: str, lengths: Iterable[SupportsIndex]) -> Shape:
    try:
        shape = tuple(map(operator.index, lengths))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise InputError(f'the shape of "{name}" must be whole numbers, not {lengths!r}.')
    return shape


def _shape_remedy(shape: Shape, stated: tuple[int | str, ...]) -> str:
    if len(shape) == len(stated) - 1 and shape == stated[1:]:
        return "Add the batch axis with x[None]."
    if len(shape) == len(stated) == 4 and sorted(map(str, shape[1:])) == sorted(
        map(str, stated[1:])
    ):
        return "Transpose it: the axes are in another order."
    return "Resize or reshape it."
