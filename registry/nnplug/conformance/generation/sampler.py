"""Seeded choices that stay inside a rule and reach its edges."""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeVar, cast

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.generation.sizes import ORDINARY
from nnplug_spec import Array, DataType, OneOf, Quantization, Shape, Supports, TensorInfo
from nnplug_spec.constraints import PerAxis
from nnplug_spec.layers.base import require

_T = TypeVar("_T")

FURTHEST_EDGE: Final = 64

_LONG_TURNS: Final = (
    ("channels", 1),
    ("channels", 1),
    ("channels", 2),
    ("length", 1),
    ("length", 2),
)
"""Which length is the long one, by its kind and its place in the order that a recipe draws them."""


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

    def __init__(
        self, rule: Supports, rng: random.Random, *, varies_constants: bool = False
    ) -> None:
        self.rule = rule
        self.rng = rng
        self.varies_constants = varies_constants
        """Whether constants and scales may be far from ordinary, which no chain could follow."""
        self.sizing = ORDINARY
        self._constraints = constraints_of(rule)
        self._remaining: dict[Hashable, list[int]] = {}
        self.start(rule.dtypes[0], {}, None, 0)

    def start(
        self, dtype: DataType, pinned: Mapping[str, object], given: TensorInfo | None, attempt: int
    ) -> None:
        """Begin a layer. Later attempts make more usual choices, which predicates accept."""
        self.dtype, self.given, self.pinned = dtype, given, pinned
        rates = (0.0, 0.0, 0.0, 0.5) if attempt < 4 else (0.0, 0.6, 0.95)
        self._default_rate = max(self.rng.choice(rates), self.sizing.usual_share or 0)
        self._turns: Counter[str] = Counter()
        self._long_turn = self.choose("long axis", _LONG_TURNS) if self.sizing.long else None
        self.dyadic = False
        """Whether scales are powers of two, so that dequantizing is exact in any precision."""
        self.one_scale = self.rarely("one scale", 5)
        """Whether all tensors have one scale, so that only their zero points tell them apart."""
        self._span = 0.0

    def choose(self, name: str, options: Sequence[_T]) -> _T:
        """Return an option that the choice of this name has not had since it last had them all."""
        if name in self.pinned:
            return cast("_T", self.pinned[name])
        require(options, f"the rule leaves no {name} that fits")
        remaining = self._remaining.setdefault((name, len(options)), [])
        if not remaining:
            remaining += self.rng.sample(range(len(options)), len(options))
        return options[remaining.pop()]

    def vary(self, name: str, options: Sequence[_T]) -> _T:
        """Like `choose`, but returns the first option, the usual one, whenever `is_usual`."""
        is_usual = options and name not in self.pinned and self.is_usual()
        return options[0] if is_usual else self.choose(name, options)

    def rarely(self, name: str, turns: int) -> bool:
        """Whether to do something odd to constants or scales, which is once in so many turns."""
        return self.varies_constants and self.vary(name, range(turns)) == 1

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

    def length(self, name: str = "") -> int:
        """Choose the length of an outer axis, unless one is pinned under this name."""
        return self._sized("length", self.sizing.lengths, name)

    def channels(self, name: str = "") -> int:
        """Like `length`, for an axis of the kind that kernels vectorise over."""
        return self._sized("channels", self.sizing.channels, name)

    def _sized(self, kind: str, usual: Sequence[int], name: str) -> int:
        self._turns[kind] += 1
        is_long = (kind, self._turns[kind]) == self._long_turn
        return cast(
            "int", self.pinned.get(name, self.rng.choice(self.sizing.long if is_long else usual))
        )

    def shape(self, least_rank: int = 0) -> Shape:
        """Choose a shape of a rank that the rule allows."""
        allowed = self.options("rank", (4, 2, 3, 1, 4, 2, 5, 3, 0, 7))
        rank = self.vary("rank", [n for n in allowed if least_rank <= n < 9])
        require(rank >= least_rank, "the layer needs more axes")
        lengths = [self.channels() if axis == 0 else self.length() for axis in range(rank)][::-1]
        if rank > 1 and self.is_usual() and lengths[0] not in self.sizing.long:
            lengths[0] = 1
        while math.prod(lengths) > self.sizing.most_elements // 3:
            longest = lengths.index(max(lengths))
            if not (
                others := [axis for axis, n in enumerate(lengths) if n > 1 and axis != longest]
            ):
                break
            lengths[self.rng.choice(others)] //= 2
        return tuple(lengths)

    def input(
        self, shape: Callable[[], Shape] | None = None, *, least_rank: int = 0, stretch: Shape = ()
    ) -> TensorInfo:
        """Return the layer's data input: the tensor that it must follow, or else a new one.

        To make it large, the axes in `stretch` grow, or by default one or two of any.
        """
        if self.given is not None:
            require(self.given.rank >= least_rank, "the tensor to follow has too few axes")
            return self.given
        if "input" in self.pinned:
            return self.tensor(cast("Shape", self.pinned["input"]))
        lengths = list(shape() if shape else self.shape(least_rank))
        factor = self.sizing.least_bytes / self.dtype.numpy.itemsize / math.prod(lengths)
        if factor > 1:
            require(lengths, "a scalar cannot be large")
            outer = range(max(len(lengths) - 1, 1))
            for axis in (axes := stretch or {self.rng.choice(outer), outer[-1]}):
                lengths[axis] = math.ceil(lengths[axis] * factor ** (1 / len(axes)))
        return self.tensor(lengths)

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
        if not (self.one_scale and self._span):
            jitter = 1 if self.dyadic else self.rng.uniform(0.6, 1.1)
            self._span = self.rng.choice((4, 8, 16)) * jitter
        middle = limits.min + levels // 2
        shifts = [sign * self.rng.randint(3, 70) * levels // 256 for sign in (1, -1, 1, -1)]
        zero_points = [middle, limits.min, *(middle + shift for shift in shifts)]
        return Quantization(self._span / levels, self.vary("zero point", zero_points))
