"""Seeded choices that stay inside a rule and reach its edges."""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal, TypeVar, cast

import numpy as np
from attrs import frozen

import nnplug_spec as spec
from nnplug_spec import Array, DataType, OneOf, Quantization, Shape, Supports, TensorInfo
from nnplug_spec.constraints import PerAxis
from nnplug_spec.layers.base import require

_T = TypeVar("_T")

MOST_ELEMENTS: Final = 12_000
"""Keeps a case within a small device's memory, and quick for kernels written as Python loops."""

_SHORT: Final = (1, 2, 3, 3, 4, 5, 6, 7, 9)
_CHANNELS: Final = (1, 2, 3, 4, 5, 8, 12, 17, 24, 33)
_ALIGNED: Final = (16, 16, 32, 64)
_LONG: Final = (67, 128, 131, 261, 1031)
"""Mostly just past a power of two, where tiles, vectors and work-groups leave a remainder."""
FURTHEST_EDGE: Final = 64


@frozen
class LongAxis:
    """Makes one of a layer's lengths very long, and the others very short."""

    kind: Literal["channels", "length"]
    turn: int
    """Which of the lengths of that kind, in the order that the recipe draws them."""
    length: int


@frozen
class AxisSizes:
    """Makes all of a layer's lengths fairly long at once, which is when kernels take fast paths."""

    lengths: tuple[int, ...]
    channels: tuple[int, ...]


def info_of(x: TensorInfo | Array) -> TensorInfo:
    """Describe an input that a recipe gave. An array is a constant."""
    return x if isinstance(x, TensorInfo) else TensorInfo(x.shape, DataType.from_numpy(x.dtype))


def constraints_of(rule: Supports) -> dict[str, spec.Constraint]:
    """A rule's constraints by name. One on a single axis of a field is also under `kernel[0]`."""
    found = {"rank": rule.rank} if rule.rank else {}
    for name, constraint in rule.fields.items():
        found[name] = constraint
        if isinstance(constraint, PerAxis):
            found |= {f"{name}[{axis}]": each for axis, each in enumerate(constraint.axes)}
    return found


class LayerSampler:
    """Draws the parts of one layer after another for a rule.

    Each named choice is sampled without replacement, so every option comes before any repeats.
    """

    def __init__(self, rule: Supports, rng: random.Random) -> None:
        self.rule = rule
        self.rng = rng
        self._constraints = constraints_of(rule)
        self._remaining: dict[Hashable, list[int]] = {}
        self.sizing: LongAxis | AxisSizes | None = None
        self.start(rule.dtypes[0], {}, None, 0)

    def start(
        self, dtype: DataType, pinned: Mapping[str, object], given: TensorInfo | None, attempt: int
    ) -> None:
        """Begin a layer. Later attempts make more usual choices, which predicates accept."""
        self.dtype, self.given, self.pinned = dtype, given, pinned
        rates = (0.0, 0.0, 0.0, 0.5) if attempt < 4 else (0.0, 0.6, 0.95)
        self._default_rate = self.rng.choice(rates)
        self._size_class = self.choose("size class", ("short", "short", "short", "long", "aligned"))
        self._drawn: Counter[str] = Counter()
        self.dyadic = False
        """Whether scales are powers of two, so that dequantizing is exact in any precision."""

    def choose(self, name: str, options: Sequence[_T]) -> _T:
        """Return an option that the choice of this name has not had since it last had them all."""
        require(options, f"the rule leaves no {name} that fits")
        remaining = self._remaining.setdefault((name, len(options)), [])
        if not remaining:
            remaining += self.rng.sample(range(len(options)), len(options))
        return options[remaining.pop()]

    def vary(self, name: str, options: Sequence[_T]) -> _T:
        """Like `choose`, but returns the first option, the usual one, whenever `is_usual`."""
        return options[0] if options and self.is_usual() else self.choose(name, options)

    def is_usual(self) -> bool:
        """Whether to make the usual choice this time."""
        return self.rng.random() < self._default_rate

    def options(self, name: str, usual: Sequence[_T]) -> list[_T]:
        """Return the usual values that the rule allows for a field, and the rule's own edges."""
        constraint = self._constraints.get(name)
        if constraint is None:
            return list(usual)
        edges: Sequence[Any] = constraint.values if isinstance(constraint, OneOf) else ()
        if isinstance(constraint, spec.Between):
            edges = [n for n in (constraint.low, constraint.high) if abs(n) <= FURTHEST_EDGE]
            edges = [round(n) for n in edges] if type(usual[0]) is int else edges
        allowed = [value for value in usual if constraint.allows(value)]
        return allowed + [edge for edge in edges if edge not in allowed]

    def field(self, name: str, usual: Iterable[_T]) -> _T:
        """Choose a field's value. The first of `usual` is the commonest."""
        if name in self.pinned:
            return cast("_T", self.pinned[name])
        return self.vary(name, self.options(name, list(usual)))

    def pair(self, name: str, usual: Sequence[int]) -> Any:
        """Choose a height and a width, which mostly differ."""
        if isinstance(self._constraints.get(name), PerAxis) and name not in self.pinned:
            return tuple(self.field(f"{name}[{axis}]", usual) for axis in (0, 1))
        first: Any = self.field(name, usual)
        if isinstance(first, tuple):
            return first
        numbers = [n for n in self.options(name, usual) if not isinstance(n, tuple)]
        second = first if self.is_usual() or self.rng.random() < 0.3 else self.rng.choice(numbers)
        return tuple(self.rng.sample((first, second), 2))

    def axis(self, rank: int) -> int:
        """Choose one of a tensor's axes."""
        rule = self.rule.fields.get("axis")
        axes = [a for a in range(rank) if not rule or rule.allows(a) or rule.allows(a - rank)]
        return self.vary("axis", axes[::-1])

    def length(self) -> int:
        """Choose a short length."""
        return self._sized("length") or self.rng.choice(_SHORT)

    def channels(self) -> int:
        """Choose a length of the kind that kernels vectorise over."""
        if length := self._sized("channels"):
            return length
        if self._size_class == "long" and self.rng.random() < 0.4:
            return self.rng.choice(_LONG)
        return self.rng.choice(_ALIGNED if self._size_class == "aligned" else _CHANNELS)

    def extent(self) -> int:
        """Choose how far a window travels along a side of an image."""
        usual = (1, 2, 18, 35, 67) if self._size_class == "long" else _SHORT
        return self._sized("length") or self.rng.choice(usual)

    @property
    def least_elements(self) -> int:
        """The size that a layer's largest tensor must reach."""
        return self.sizing.length if isinstance(self.sizing, LongAxis) else 1

    @property
    def most_elements(self) -> int:
        """The bound on the size of each tensor."""
        return max(MOST_ELEMENTS, 4 * self.least_elements)

    def _sized(self, kind: str) -> int | None:
        if self.sizing is None:
            return None
        if isinstance(self.sizing, AxisSizes):
            sizes = self.sizing.lengths if kind == "length" else self.sizing.channels
            return self.rng.choice(sizes)
        self._drawn[kind] += 1
        is_due = (kind, self._drawn[kind]) == (self.sizing.kind, self.sizing.turn)
        return self.sizing.length if is_due else self.rng.choice((1, 1, 2, 3))

    def shape(self, least_rank: int = 0) -> Shape:
        """Choose a shape of a rank that the rule allows."""
        allowed = self.options("rank", (4, 2, 3, 1, 4, 2, 5, 3, 0))
        ranks = [n for n in allowed if least_rank <= n < 9]
        rank: Any = self.pinned["rank"] if "rank" in self.pinned else self.vary("rank", ranks)
        require(rank >= least_rank, "the layer needs more axes")
        lengths = [self.channels() if axis == 0 else self.length() for axis in range(rank)][::-1]
        if self.sizing:
            return tuple(lengths)
        if rank and self._size_class == "long" and max(lengths) < _LONG[0]:
            lengths[self.rng.randrange(rank)] = self.rng.choice(_LONG)
        if rank > 1 and self.is_usual():
            lengths[0] = 1
        while math.prod(lengths) > MOST_ELEMENTS // 3:
            longest = lengths.index(max(lengths))
            others = [axis for axis, n in enumerate(lengths) if n > 1 and axis != longest]
            lengths[self.rng.choice(others)] //= 2
        return tuple(lengths)

    def input(self, shape: Callable[[], Shape] | None = None, *, least_rank: int = 0) -> TensorInfo:
        """Return the layer's data input: the tensor that it must follow, or else a new one."""
        if self.given is None:
            return self.tensor(shape() if shape else self.shape(least_rank))
        require(self.given.rank >= least_rank, "the tensor to follow has too few axes")
        return self.given

    def tensor(self, shape: Sequence[int], dtype: DataType | None = None) -> TensorInfo:
        """Describe a tensor, by default of the data input's type."""
        dtype = dtype or self.dtype
        return TensorInfo(shape, dtype, self.quantization(dtype))

    def indices(self) -> TensorInfo:
        """Describe the indices of a lookup."""
        shape = self.vary("indices", ((5,), (), (2, 3), (11,)))
        return TensorInfo(shape, self.vary("index type", (DataType.SIGNED32, DataType.SIGNED64)))

    def quantization(self, dtype: DataType) -> Quantization | None:
        """Choose a per-tensor quantization whose range spans a few units."""
        if not dtype.is_quantized:
            return None
        limits = np.iinfo(dtype.numpy)
        levels = limits.max - limits.min + 1
        span = self.rng.choice((4, 8, 16)) * (1 if self.dyadic else self.rng.uniform(0.6, 1.1))
        middle = limits.min + levels // 2
        shifts = [sign * self.rng.randint(3, 70) * levels // 256 for sign in (1, -1, 1, -1)]
        zero_points = [middle, limits.min, *(middle + shift for shift in shifts)]
        return Quantization(span / levels, self.vary("zero point", zero_points))
