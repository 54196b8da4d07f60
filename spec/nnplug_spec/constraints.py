"""What a support rule can demand of one value."""

import abc
import enum
from collections.abc import Set
from numbers import Real
from typing import Any, TypeGuard

import numpy as np
from attrs import frozen

from nnplug_spec.errors import DeclarationError


def show(value: object) -> str:
    """Spell a field's value as a rule or a refusal does."""
    return value.name if isinstance(value, enum.Enum) else repr(value)


def _single(value: Any) -> Any:
    with np.errstate(over="ignore"):
        return float(np.float32(value)) if isinstance(value, int | float) else value


class Constraint(abc.ABC):
    """A set of allowed values. On a tuple, such as a stride, it applies to each number."""

    @abc.abstractmethod
    def allows(self, value: object) -> bool:
        """Whether the value is in the set."""


@frozen(init=False)
class OneOf(Constraint):
    """Any of these values. In a rule, a list, a set or a bare value means the same."""

    values: tuple[object, ...]

    def __init__(self, *values: object) -> None:
        object.__setattr__(self, "values", values)

    def allows(self, value: object) -> bool:
        if isinstance(value, float):
            # Files store float32, so their 0.1 is not Python's.
            return _single(value) in map(_single, self.values)
        return value in self.values or (isinstance(value, tuple) and all(map(self.allows, value)))

    def __str__(self) -> str:
        *others, last = map(show, self.values)
        return f"{', '.join(others)} or {last}" if others else last


@frozen
class Between(Constraint):
    """Any number from `low` to `high`, both included."""

    low: float
    high: float

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.low, Real) and isinstance(self.high, Real)):
            raise DeclarationError(f"Between takes numbers, not {self.low!r} and {self.high!r}.")

    def allows(self, value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(self.allows, value))
        if isinstance(value, float):
            return bool(_single(self.low) <= _single(value) <= _single(self.high))
        return isinstance(value, int) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low} to {self.high}"


@frozen
class PerAxis(Constraint):
    """What a tuple of constraints means in a rule: one for each of a field's axes."""

    axes: tuple[Constraint, ...]

    def allows(self, value: object) -> bool:
        return (
            isinstance(value, tuple)
            and len(value) == len(self.axes)
            and all(axis.allows(part) for axis, part in zip(self.axes, value, strict=True))
        )

    def __str__(self) -> str:
        return f"({' by '.join(map(str, self.axes))})"


def as_constraint(value: object) -> Constraint:
    """Read a rule's shorthand. A tuple is one value, since fields such as `stride` are tuples."""
    if isinstance(value, Constraint):
        return value
    if isinstance(value, Set):
        return OneOf(*sorted(value, key=show))
    if isinstance(value, list | range | enum.EnumType):
        return OneOf(*value)
    return PerAxis(tuple(map(as_constraint, value))) if _has_choices(value) else OneOf(value)


def _has_choices(value: object) -> TypeGuard[tuple[object, ...]]:
    """Whether this is a tuple that holds more than plain values, at any depth."""
    return isinstance(value, tuple) and any(
        isinstance(part, Constraint | Set | list | range) or _has_choices(part) for part in value
    )
