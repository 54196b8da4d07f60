"""Symbolic lengths, which stand in shapes in place of numbers, as PyTorch's `SymInt` does.

Each has a hint: its value in the run that is being traced. Arithmetic gives another length. A
comparison answers as the hints do, and leaves a guard which later runs must meet too. Code that
needs the number itself gets a `PinnedError`. So whatever a reader or a pass does with a shape,
the graph that comes of it is right for all lengths that meet the guards.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NoReturn, TypeVar, cast

import attrs
from attrs import define, field

from nnplug.graphs import polynomials
from nnplug.graphs.polynomials import Polynomial, Quotient
from nnplug_spec.tensors import SymbolicLength

_T = TypeVar("_T")

LONGEST: Final = 2**31 - 1
"""No length of a tensor is greater, so lengths travel as `SIGNED32`."""


class PinnedError(Exception):
    """Something holds for only one value of a length, so that length cannot vary."""

    def __init__(self, length: "Length", problem: str, *, is_certain: bool = True) -> None:
        super().__init__(problem)
        self.length = length
        self.is_certain = is_certain
        """False if the length only equalled some number, which may have been chance."""
        self.layer: str | None = None


class Length(SymbolicLength):
    """A polynomial in the lengths that vary. A `LengthSpace` makes one object for each."""

    def __init__(self, space: "LengthSpace", terms: Polynomial) -> None:
        self.space = space
        self.terms = terms
        self._results: dict[object, Any] = {}
        self.hint = polynomials.evaluate(terms, space.hints)
        self.bounds = polynomials.bounds(terms, space.lows, space.highs)

    def __add__(self, other: Any) -> Any:
        return self._apply("+", other)

    def __sub__(self, other: Any) -> Any:
        return self._apply("-", other)

    def __rsub__(self, other: Any) -> Any:
        return self._apply("from", other)

    def __mul__(self, other: Any) -> Any:
        return self._apply("*", other)

    def __floordiv__(self, other: Any) -> Any:
        return self._apply("//", other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._apply("into", other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __ge__(self, other: Any) -> bool:
        if type(other) is int and other <= self.bounds[0]:
            return True
        if isinstance(other, float) and math.isinf(other):
            return other < 0
        return self.space.is_not_negative(self - _rounded(other, math.ceil))

    def __le__(self, other: Any) -> bool:
        return bool(-self >= -other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other < self.bounds[0]:
            return False  # As for every test against `DYNAMIC`, which must be quick.
        if not isinstance(other, Length | numbers.Real):
            return NotImplemented
        return self is other or self.space.are_equal(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.hint)  # Lengths that compare equal have equal hints.

    def __floor__(self) -> Any:
        return self

    def __index__(self, *unused: object) -> NoReturn:
        raise self.space.pin(self, f"it needs the value of {self}")

    __radd__, __rmul__, __ceil__ = __add__, __mul__, __floor__
    __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __index__

    def __repr__(self) -> str:
        return self.space.spell(self.terms)

    def __format__(self, specification: str) -> str:
        return repr(self)

    def _apply(self, name: str, other: Any) -> Any:
        if type(other) is int or isinstance(other, Length):
            # A model's blocks repeat the same few sums thousands of times.
            key = name, other if type(other) is int else (id(other),)
            if key not in self._results:
                terms = other.terms if isinstance(other, Length) else polynomials.constant(other)
                self._results[key] = self.space.length(
                    _OPERATIONS[name](self.space, self.terms, terms)
                )
            return self._results[key]
        if not isinstance(other, numbers.Real):
            return NotImplemented
        if not isinstance(other, numbers.Integral) and not float(other).is_integer():
            self.__index__()
        return self._apply(name, int(cast("int", other)))


_OPERATIONS: Final[dict[str, Callable[["LengthSpace", Polynomial, Polynomial], Polynomial]]] = {
    "+": lambda _, a, b: polynomials.add(a, b),
    "-": lambda _, a, b: polynomials.add(a, b, -1),
    "from": lambda _, a, b: polynomials.add(b, a, -1),
    "*": lambda _, a, b: polynomials.multiply(a, b),
    "//": lambda space, a, b: space.quotient(a, b),
    "into": lambda space, a, b: space.quotient(b, a),
}


@define
class _Guard:
    """What the comparisons so far demand of one polynomial."""

    terms: Polynomial
    low: int
    high: int
    excluded: set[int] = field(factory=set)


class LengthSpace:
    """The symbols of one trace, the lengths made of them, and the guards on those."""

    def __init__(self) -> None:
        self.hints: list[int] = []
        self.lows: list[int] = []
        self.highs: list[int] = []
        self.symbols: list[Length] = []
        self._pinned: PinnedError | None = None
        self._variables: list[str | Quotient] = []
        self._lengths: dict[frozenset[Any], Length] = {}
        self._guards: dict[frozenset[Any], _Guard] = {}
        self._equals: dict[int, list[Length]] = {}
        self._is_optimizing = False

    def symbol(self, name: str, hint: int) -> Length:
        """Add a length that may take any value from 1 up."""
        self.symbols.append(self.length(self._variable(name, hint, 1, LONGEST)))
        return self.symbols[-1]

    def length(self, terms: Polynomial) -> Any:
        """Return the one `Length` with these terms, or a plain number if they hold no variable."""
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._lengths:
            self._lengths[key] = Length(self, terms)
        return self._lengths[key]

    def quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """Divide, rounding down."""
        if not b:
            raise ZeroDivisionError("a length is divided by 0")
        if self.length(b) <= 0:
            if self.length(b) == 0:
                raise ZeroDivisionError("a length is divided by 0")
            a, b = (polynomials.add({}, side, -1) for side in (a, b))
        if (exact := polynomials.divide_exactly(a, b)) is not None:
            return exact
        whole: Polynomial = {}
        if not any(b):  # The multiples of a plain divisor come out, so equal quotients look alike.
            whole = {m: c // b[()] for m, c in a.items() if c % b[()] == 0 or not m}
            a = polynomials.add(a, whole, -b[()])
            if not any(a):
                return polynomials.add(whole, {})
        rest = Quotient(a, b)
        if rest in self._variables:
            return polynomials.add(whole, {(self._variables.index(rest),): 1})
        hint = polynomials.evaluate(a, self.hints) // polynomials.evaluate(b, self.hints)
        ends = rest.bounds(self.lows, self.highs)
        return polynomials.add(whole, self._variable(rest, hint, *ends))

    def is_not_negative(self, length: Any) -> bool:
        """Answer for the hints, and guard the answer unless it is certain."""
        if not isinstance(length, Length):
            return bool(length >= 0)
        if length.bounds[0] >= 0 or length.bounds[1] < 0:
            return length.hint >= 0
        guard, zero = self._guard(length)
        if length.hint >= 0:
            guard.low = max(guard.low, zero)
        else:
            guard.high = min(guard.high, zero - 1)
        return length.hint >= 0

    def are_equal(self, a: Length, b: Any) -> bool:
        """Answer for the hints, and guard the answer unless it is certain."""
        if not isinstance(b, Length) and not (math.isfinite(b) and b == math.floor(b)):
            return False
        difference = a - b
        if not isinstance(difference, Length):
            return bool(difference == 0)
        if not difference.bounds[0] <= 0 <= difference.bounds[1]:
            return False
        if self._is_optimizing and (difference.hint or not isinstance(b, Length)):
            return False
        guard, zero = self._guard(difference)
        if difference.hint:
            guard.excluded.add(zero)
            return False
        if isinstance(b, Length):
            group = list({id(n): n for n in (*self.equals(a), *self.equals(b))}.values())
            self._equals |= {id(n): group for n in group}
        elif all(isinstance(self._variables[v], str) for m in a.terms for v in m):
            raise self.pin(a, f"it needs {a} to be {b}", is_certain=False)
        guard.low = guard.high = zero
        return True

    def equals(self, length: Length) -> list[Length]:
        """The lengths that guards make equal to this one, itself among them."""
        return self._equals.get(id(length), [length])

    @contextlib.contextmanager
    def optimizing(self) -> Iterator[None]:
        """In this block, lengths that need not be equal count as unequal, with no guard.

        That is safe where equality only allows a shortcut, as in a pass.
        """
        self._is_optimizing = True
        try:
            yield
        finally:
            self._is_optimizing = False

    @contextlib.contextmanager
    def reporting_pins(self) -> Iterator[None]:
        """Raise the block's first `PinnedError`, even if numpy has swallowed or replaced it."""
        try:
            yield
        except Exception:
            if self._pinned is None:
                raise
        if self._pinned:
            raise self._pinned

    def pin(self, length: Length, problem: str, *, is_certain: bool = True) -> PinnedError:
        """Return the error to raise for a length that cannot vary."""
        error = PinnedError(length, problem, is_certain=is_certain)
        self._pinned = self._pinned or error
        return error

    def resolve(self, symbols: Sequence[int]) -> dict[int, int] | None:
        """Return each variable's value, as far as these first symbols tell. None if guards fail."""
        if min(symbols, default=1) < 1 or max(symbols, default=1) > LONGEST:
            return None
        values: dict[int, int] = {}
        given = iter(symbols)
        for index, variable in enumerate(self._variables):
            if isinstance(variable, str):
                if (value := next(given, None)) is not None:
                    values[index] = value
                continue
            try:
                if (divisor := polynomials.evaluate(variable.divisor, values)) <= 0:
                    return None
                values[index] = polynomials.evaluate(variable.dividend, values) // divisor
            except KeyError:
                continue  # It is made of a later symbol.
        for guard in list(self._guards.values()):
            try:
                value = polynomials.evaluate(guard.terms, values)
            except KeyError:
                continue
            if not guard.low <= value <= guard.high or value in guard.excluded:
                return None
        return values

    def upper_bound(self, length: Length, most: Sequence[int]) -> int:
        """Bound a length, given the greatest value of each symbol that it is made of."""
        guard = self._guards.get(_varying_key(length.terms))
        if guard and guard.low == guard.high:
            return length.hint  # Layers may have relied on that, as in broadcasting a 1.
        lows: list[int] = []
        highs: list[int] = []
        given = iter(most)
        for variable in self._variables:
            if isinstance(variable, Quotient):
                low, high = variable.bounds(lows, highs)
            else:
                low, high = 1, next(given, 0) or LONGEST
            lows.append(low)
            highs.append(high)
        return polynomials.bounds(length.terms, lows, highs)[1]

    def symbols_in(self, terms: Polynomial) -> set[int]:
        """The positions in `symbols` of those that these terms are made of."""
        found = set()
        for index in {variable for monomial in terms for variable in monomial}:
            if isinstance(variable := self._variables[index], Quotient):
                found |= self.symbols_in(variable.dividend) | self.symbols_in(variable.divisor)
            else:
                found.add(sum(isinstance(earlier, str) for earlier in self._variables[:index]))
        return found

    def spell(self, terms: Polynomial) -> str:
        """Write a polynomial as people do."""

        def name(index: int) -> str:
            if isinstance(variable := self._variables[index], str):
                return variable
            return f"(({self.spell(variable.dividend)}) // {self.spell(variable.divisor)})"

        products = [
            " * ".join([str(c)] * (c != 1 or not m) + list(map(name, m)))
            for m, c in sorted(terms.items(), key=lambda term: (-len(term[0]), term[0]))
        ]
        return " + ".join(products).replace("+ -", "- ")

    def _variable(self, meaning: str | Quotient, hint: int, low: int, high: int) -> Polynomial:
        self._variables.append(meaning)
        self.hints.append(hint)
        self.lows.append(low)
        self.highs.append(high)
        return {(len(self.hints) - 1,): 1}

    def _guard(self, length: Length) -> tuple[_Guard, int]:
        """Return the guard on a length's varying terms, and their value when the length is 0."""
        if (key := _varying_key(length.terms)) not in self._guards:
            terms = dict(key)
            self._guards[key] = _Guard(terms, *polynomials.bounds(terms, self.lows, self.highs))
        return self._guards[key], -length.terms.get((), 0)


def hint(length: Any) -> int:
    """Return a length's value in the traced run, for a choice that cannot change a result."""
    return int(length.hint if isinstance(length, Length) else length)


def rounded_up(length: int) -> int:
    """Return the next power of two as a plain number, for all the lengths that round up to it."""
    power = 1
    while power < length:
        power *= 2
    return power


def surely_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are equal for all lengths. Unlike `==`, this leaves no guard."""
    return len(a) == len(b) and all(
        m is n if isinstance(m, Length) or isinstance(n, Length) else m == n
        for m, n in zip(a, b, strict=True)
    )


def by_identity(items: Iterable[object]) -> tuple[object, ...]:
    """Return a key in which lengths go by identity, since comparing two would leave a guard."""
    return tuple((id(item),) if isinstance(item, Length) else item for item in items)


def lengths_in(value: object) -> Iterator[Length]:
    """Yield the symbolic lengths in a shape, a `TensorInfo` or a layer."""
    if isinstance(value, Length):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if not isinstance(item, int | float):
                yield from lengths_in(item)
    elif attrs.has(type(value)):
        yield from lengths_in(attrs.astuple(value, recurse=False))  # type: ignore[arg-type]


def is_symbolic(value: object) -> bool:
    """Whether a shape, a `TensorInfo` or a layer holds a symbolic length."""
    return next(lengths_in(value), None) is not None


def substituted(value: _T, number: Callable[[Length], int]) -> _T:
    """Return a shape, a `TensorInfo` or a layer with a number for each symbolic length."""

    def visit(item: Any) -> Any:
        if isinstance(item, Length):
            return number(item)
        if not is_symbolic(item):
            return item
        if isinstance(item, tuple | list):
            return tuple(map(visit, item))
        fields = attrs.fields(type(item))
        return attrs.evolve(item, **{f.name: visit(getattr(item, f.name)) for f in fields})

    result: _T = visit(value)
    return result


def _varying_key(terms: Polynomial) -> frozenset[Any]:
    return frozenset(term for term in terms.items() if term[0])


def _rounded(number: Any, rounding: Callable[[float], int]) -> Any:
    return rounding(number) if isinstance(number, float) else number
