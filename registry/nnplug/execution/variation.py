"""What a network's runs have shown: which lengths vary, and which of those cannot be padded."""

import collections
import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final, TypeAlias

from nnplug.errors import PlanningError, ReplanningWarning
from nnplug.graphs.probe import SMALL_INPUT
from nnplug.graphs.signature import UNNAMED, TensorSpec, check_shapes
from nnplug.graphs.symbols import PinnedError
from nnplug.lengths.tracing import Numbers, Slot, Source, Symbols
from nnplug_spec import Array, Shape

Culprit: TypeAlias = Slot | None
"""None stands for all the lengths that data decides."""

CHANCES: Final = 3
"""A length is given up after this many failures in a row that could each have been chance."""
_REPLANS_BEFORE_WARNING: Final = 3


class Variation:
    """A length that fails to be padded is at first only a suspect, since the input may be bad.

    `confirm` counts the failure once the same input has been planned without it.
    """

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self.names = {
            (Source(spec.name), axis): length
            for spec in inputs
            for axis, length in enumerate(spec.shape or ())
            if isinstance(length, str)
        }
        """The axes that the model leaves open."""
        self._specs = {spec.name: spec for spec in inputs}
        self._sources = list(map(Source, self._specs))
        self._small = [
            spec.name
            for spec in inputs
            if spec.static_shape is not None and 0 < math.prod(spec.static_shape) <= SMALL_INPUT
        ]
        self._first: dict[Slot, object] = {}
        self._varying: frozenset[Slot] = frozenset()
        self._growing: frozenset[Slot] = frozenset()
        self._suspects: dict[Culprit, str] = {}
        self._failures: collections.Counter[Culprit] = collections.Counter()
        self._obstacles: dict[Culprit, str] = {}
        self._replanned = 0

    def numbers(self, arrays: Mapping[str, Array], held: Mapping[str, Shape]) -> Numbers:
        """Return all of a run that can decide the structure: its shapes and its small inputs.

        `held` has the shapes of the inputs that a session carries.
        """
        shapes = {**held, **{name: array.shape for name, array in arrays.items()}}
        numbers: dict[Source, tuple[object, ...]]
        numbers = dict(zip(self._sources, map(shapes.__getitem__, self._specs), strict=True))
        for name in self._small:
            if name in arrays:
                numbers[Source(name, True)] = tuple(arrays[name].ravel().tolist())
        return numbers

    def declare(self, varying: Iterable[Slot], growing: Collection[Slot] = ()) -> None:
        """Count these lengths as varying from now on. A growing one may start at 1."""
        self._varying = self._varying.union(varying, growing)
        self._growing = self._growing.union(growing)

    def note(self, numbers: Numbers) -> None:
        """Start on a new run: check its shapes, and see which of its numbers have changed."""
        self._suspects = {}
        check_shapes(list(self._specs.values()), {n: numbers[Source(n)] for n in self._specs})
        for source, row in numbers.items():
            if source.is_value and not self._specs[source.name].dtype.is_integer:
                continue
            # Of a tensor that is empty along two axes, the other lengths are only placeholders.
            for index, number in enumerate(row) if source.is_value or row.count(0) < 2 else ():
                if self._first.setdefault((source, index), number) != number:
                    self.declare(self._namesakes((source, index)))

    def symbolic(self, numbers: Numbers) -> dict[Slot, str]:
        """Name the numbers that get a symbol. 0 and 1 are special to too many layers for that."""
        named = {}
        for source, index in sorted(self._varying):
            row = numbers.get(source, ())
            if index >= len(row) or self.obstacle((source, index)):
                continue
            if not source.is_value and 0 in row:
                continue
            if row[index] > 1 or (row[index] == 1 and (source, index) in self._growing):
                named[source, index] = self.names.get((source, index), UNNAMED)
        return named

    def obstacle(self, culprit: Culprit) -> str | None:
        """Why a length is planned exactly in this run, if it has failed to be padded."""
        return self._obstacles.get(culprit) or self._suspects.get(culprit)

    def blame(self, symbols: Symbols, error: Exception) -> None:
        """Rule out the lengths at fault: for good if the error is certain, else for this run."""
        length, is_certain, reason = None, isinstance(error, PlanningError), str(error)
        if isinstance(error, PinnedError):
            length, is_certain = error.length, error.is_certain
            reason = f"{error.layer or 'a pass'} cannot be padded: {error}"
        culprits: Sequence[Culprit] = symbols.slots_of(length) or [None]
        (self._obstacles if is_certain else self._suspects).update(dict.fromkeys(culprits, reason))

    def acquit(self, symbols: Symbols) -> None:
        """Forget the earlier failures of lengths that have now been traced."""
        for slot in symbols.slots_of(None):
            del self._failures[slot]

    def confirm(self, reason: str | None = None) -> str | None:
        """Note that the run has been planned, and say why some length is exact, if one is.

        A warning follows if that recurs.
        """
        suspects, self._suspects = self._suspects, {}
        for culprit, why in suspects.items():
            self._failures[culprit] += 1
            if self._failures[culprit] >= CHANCES:
                self._obstacles[culprit] = why
        reason = reason or next(iter([*suspects.values(), *self._obstacles.values()]), None)
        self._replanned += reason is not None
        if reason and self._replanned == _REPLANS_BEFORE_WARNING:
            message = f"each new length is planned afresh, which is slow: {reason}"
            warnings.warn(message, ReplanningWarning, stacklevel=2)
        return reason

    def _namesakes(self, slot: Slot) -> set[Slot]:
        """The slot, and the other axes to which the model gives its name."""
        name = self.names.get(slot, UNNAMED)
        return {slot} | {s for s, other in self.names.items() if other == name != UNNAMED}
