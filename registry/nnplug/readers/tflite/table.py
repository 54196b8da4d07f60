"""Which function translates each operator."""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from attrs import frozen

from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.records import Operator
from nnplug.readers.tflite.values import Value

Handler: TypeAlias = Callable[[Operation], Value | Sequence[Value]]


@frozen
class Entry:
    """How one operator is read."""

    handler: Handler
    note: str
    by_parts: bool
    """Whether it takes complex tensors, by running once on each part."""

    may_fail: bool
    """Whether some values of its inputs make it fail as it runs."""

    version: int | None
    """The only version that it reads, where versions of a custom operator differ in meaning."""

    packed_input: int | None
    """The input that it takes as a `PackedMatrix`, if that is blockwise."""


TABLE: Final[dict[tuple[bool, str], Entry]] = {}
"""Entries by whether the operator is a custom one, and by its name."""


def reads(
    *names: str,
    note: str = "",
    custom: bool = False,
    by_parts: bool = False,
    may_fail: bool = False,
    version: int | None = None,
    packed_input: int | None = None,
) -> Callable[[Handler], Handler]:
    """Register a function as the translation of these operators. The note goes in the manual."""

    def register(handler: Handler) -> Handler:
        entry = Entry(handler, note, by_parts, may_fail, version, packed_input)
        TABLE.update({(custom, name): entry for name in names})
        return handler

    return register


def entry_for(operator: Operator) -> Entry | None:
    """Return how an operator is read, if it can be."""
    entry = TABLE.get((operator.is_custom, operator.kind))
    return entry if entry and entry.version in (None, operator.version) else None
