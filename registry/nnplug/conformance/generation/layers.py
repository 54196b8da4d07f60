"""The cases of one support rule."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.editing import variants
from nnplug.conformance.generation.builder import TrialBuilder, make_trial
from nnplug.conformance.generation.claims import Claims, edges, family_members
from nnplug.conformance.generation.corners import Corner, corners
from nnplug.conformance.generation.features import features
from nnplug.conformance.generation.sampler import FURTHEST_EDGE, LayerSampler, LongAxis
from nnplug.conformance.generation.stand_ins import operators_beyond
from nnplug_spec import Accepted, DataType, Supports
from nnplug_spec.constraints import show

_Target = tuple[DataType, Mapping[str, object]]

_COMPLEX_LAYERS: Final = (
    *(spec.SpatialLayer, spec.FullyConnected, spec.BatchMatMul, spec.Reduce),
    *(spec.Attention, spec.BlockQuantizedFullyConnected),
)
"""Layers with many paths through a kernel, which get a larger share of the cases."""
_USUAL_TYPES: Final = (DataType.FLOAT32, DataType.QASYMM_S8, DataType.SIGNED32)
_LONG_AXES: Final = (
    LongAxis("channels", 1, 1031),
    LongAxis("length", 1, 1031),
    LongAxis("channels", 2, 1031),
    LongAxis("length", 2, 1031),
    LongAxis("channels", 1, 4099),
)
"""Past the size of most tiles and work-groups."""
_HUGE_AXIS: Final = LongAxis("channels", 1, 66_001)
"""Past what a 16-bit index or a launch grid's side can hold."""
_EXTRA_DRAWS: Final = 3
"""For each case of the quota, how many more layers are drawn in search of untried features."""


def weight(rule: Supports) -> int:
    """A rule's share of the cases."""
    return 2 if issubclass(rule.layer, _COMPLEX_LAYERS) else 1


class LayerCases:
    """Draws about `quota` layers inside a rule, and more if that leaves a claim untried."""

    def __init__(self, claims: Claims, rule: Supports, quota: int, rng: random.Random) -> None:
        self._claims = claims
        self._rule = rule
        self._quota = quota
        self._rng = rng
        self._sampler = LayerSampler(rule, rng)
        self._seen: set[object] = set()
        self._trials: list[Trial] = []
        self._ambiguous: list[Trial] = []
        self._reached: list[_Target] = []
        self.untried: list[str] = []
        """What the rule allows, yet no case reaches."""
        if members := list(family_members(rule)):
            self._draw_all(members)
        self._draw_corners()
        self._usual = list(self._trials)
        self._draw_long_axes()
        if rule.layer is spec.StandIn and (others := operators_beyond(rule)):
            self.untried.append(f"{others}: no inputs can be made up. Try `nnplug diff` on a model")

    def cases(self) -> Iterator[Case]:
        """Each layer on dense tensors, then some of them in each other way."""
        yield from (Case(Probe.DENSE, (trial,)) for trial in self._trials)
        trials, backend = self._usual, self._claims.tested.backend
        verdicts = [(trial, backend.judge(trial.nodes[0])) for trial in trials]
        accepted = [(trial, yes) for trial, yes in verdicts if isinstance(yes, Accepted)]
        few = max(3, self._quota // 6)
        # A workload for strides may be compiled anew. The other probes reuse the dense one.
        chosen = {
            Probe.IN_PLACE: [t for t, yes in accepted if yes.in_place and _fits_over_input(t)],
            Probe.STRIDED: _most_diverse([trial for trial, yes in accepted if yes.strided], few),
            Probe.OFFSET: _most_diverse(trials, 2 * few),
            Probe.CALLER_BUFFERS: _most_diverse(trials, 2 * few),
            Probe.THREADS: _most_diverse(_medium_sized(trials), max(2, few // 2)),
        }
        for probe, some in chosen.items():
            yield from (Case(probe, (trial,)) for trial in some)
        numbers = np.random.default_rng(self._rng.getrandbits(64))
        heaviest = sorted(_medium_sized(trials), key=_constant_bytes)[-1:]
        varied = _most_diverse(_medium_sized(trials), self._quota // 12)
        for trial in dict.fromkeys([*heaviest, *self._ambiguous, *varied]):
            others = [
                make_trial([node], numbers)
                for node in variants(trial.nodes[0], numbers)
                if self._claims.rejection(self._rule, node) is None
            ]
            yield Case(Probe.NETWORKS, (trial, *(others or [trial])))

    def _draw_all(self, members: Sequence[Mapping[str, object]]) -> None:
        dtypes = sorted(self._rule.dtypes, key=lambda dtype: dtype not in _USUAL_TYPES)
        reached = self._reached
        missed: dict[str, str] = {}
        # Each function on each kind of number, then each type at least once.
        kinds = {_kind(dtype): dtype for dtype in reversed(dtypes)}
        for target in itertools.product(reversed(kinds.values()), members):
            self._reach(target, missed)
        for dtype in (dtype for dtype in dtypes if dtype not in kinds.values()):
            for member in self._rng.sample(members, len(members)):
                if self._reach((dtype, member), missed):
                    break
        hit = {
            word for dtype, member in reached for word in (dtype.name, *map(show, member.values()))
        }
        self.untried += [f"{word}: {why}" for word, why in missed.items() if word not in hit]
        if not reached:
            reason = next(iter(missed.values()), "no valid layer that fits it was found")
            self.untried = [f"all of it: {reason}"]
            return
        self._draw_edges()
        usable = [dtype for dtype in dtypes if dtype.name in hit]
        for spare in range(self._quota * (1 + _EXTRA_DRAWS)):
            dtype, member = self._sampler.choose("target", reached)
            dtype = self._rng.choice([other for other in usable if _kind(other) == _kind(dtype)])
            # New features come first. What is left of the quota is then filled with anything.
            needs_new = spare < self._quota * _EXTRA_DRAWS
            if len(self._trials) >= self._quota * (3 if needs_new else 2) // 2:
                break
            self._draw((dtype, member), attempts=12, only_if_new=needs_new)

    def _draw_edges(self) -> None:
        for name, edge in edges(self._rule):
            if any(_reaches(trial, name, edge) for trial in self._trials):
                continue
            dtype, member = self._sampler.choose("edge", self._reached)
            if edge <= FURTHEST_EDGE:
                self._draw((dtype, {**member, name: edge}), attempts=60)
            if not _reaches(self._trials[-1], name, edge):
                self.untried.append(f"{name} {edge}: no small layer was found at that edge")

    def _draw_corners(self) -> None:
        by_kind: dict[bool, list[_Target]] = {}
        for target in self._reached:
            by_kind.setdefault(target[0].is_quantized, []).append(target)
        wanted = [
            (corner, targets)
            for quantized, targets in by_kind.items()
            for corner in corners(self._rule, quantized=quantized)
        ]
        self._rng.shuffle(wanted)
        # Where the quota allows, each is drawn twice: a fault may need a second thing to show.
        for corner, targets in (2 * wanted)[: max(1, self._quota // 2)]:
            self._draw_corner(corner, self._sampler.choose("corner", targets))

    def _draw_corner(self, corner: Corner, target: _Target) -> None:
        numbers = np.random.default_rng(self._rng.getrandbits(64))

        def rejection(node: spec.Node) -> str | None:
            try:
                edited = corner.edit(node, numbers)
            except spec.LayerValidationError as error:
                return str(error)
            if (reason := self._claims.rejection(self._rule, edited)) is None:
                self._trials.append(make_trial([edited], numbers))
                self._ambiguous += self._trials[-1:] if corner.is_ambiguous else []
            return reason

        pinned = {**target[1], **corner.pinned}
        builder, self._sampler.sizing = TrialBuilder(self._claims.tested, self._rng), corner.sizes
        builder.add(self._sampler, rejection, dtype=target[0], pinned=pinned, attempts=20)
        self._sampler.sizing = None

    def _draw_long_axes(self) -> None:
        kinds = dict.fromkeys(_kind(dtype) for dtype, _ in self._reached)
        wanted = list(itertools.product(_LONG_AXES, kinds))[: max(1, self._quota // 3)]
        for long_axis, kind in [*wanted, *((_HUGE_AXIS, kind) for kind in list(kinds)[:1])]:
            self._sampler.sizing = long_axis
            targets = [target for target in self._reached if _kind(target[0]) == kind]
            self._draw(self._sampler.choose("stretched", targets), attempts=30)
        self._sampler.sizing = None

    def _reach(self, target: _Target, missed: dict[str, str]) -> bool:
        builder = self._draw(target, attempts=120)
        if builder.nodes:
            self._reached.append(target)
        elif builder.rejections:
            reason = f"each layer drawn was rejected ({builder.rejections.most_common(1)[0][0]})"
            words = [target[0].name, *map(show, target[1].values())]
            # An inferred rule declares no function, so none is reported as untried.
            missed |= dict.fromkeys([] if self._rule in self._claims.sampled else words, reason)
        return bool(builder.nodes)

    def _draw(self, target: _Target, *, attempts: int, only_if_new: bool = False) -> TrialBuilder:
        builder, (dtype, pinned) = TrialBuilder(self._claims.tested, self._rng), target
        rejection = functools.partial(self._claims.rejection, self._rule)
        node = builder.add(self._sampler, rejection, dtype=dtype, pinned=pinned, attempts=attempts)
        if node and not (only_if_new and features(node) <= self._seen):
            self._seen |= features(node)
            self._trials.append(builder.finish())
        return builder


def _reaches(trial: Trial, name: str, edge: int) -> bool:
    """Whether a trial's layer has this value in a field such as `rank`, `kernel` or `kernel[0]`."""
    node = trial.nodes[0]
    field, _, axis = name.removesuffix("]").partition("[")
    numbers = np.ravel(getattr(node.layer, field, node.inputs[node.layer.data_input].info.rank))
    return bool(numbers[int(axis)] == edge) if axis else edge in numbers


def _kind(dtype: DataType) -> str:
    if dtype.is_quantized or dtype.is_float:
        return "quantized" if dtype.is_quantized else "float"
    return "integer" if dtype.is_integer else "boolean"


def _constant_bytes(trial: Trial) -> int:
    return sum(tensor.info.nbytes for tensor in trial.nodes[0].inputs if tensor.is_constant)


def _fits_over_input(trial: Trial) -> bool:
    output = trial.nodes[0].output
    return any((t.shape, t.dtype) == (output.shape, output.dtype) for t in trial.graph.inputs)


def _medium_sized(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that are not tiny, and of which several copies fit in a small memory."""
    return [trial for trial in trials if 200 <= trial.size <= 16_000] or list(trials)


def _most_diverse(trials: Sequence[Trial], count: int) -> list[Trial]:
    """Choose trials that between them have as many features as possible."""
    left = {trial: features(trial.nodes[0]) for trial in trials}
    chosen: list[Trial] = []
    while left and len(chosen) < count:
        chosen.append(max(left, key=lambda trial: len(left[trial])))
        covered = left.pop(chosen[-1])
        left = {trial: rest - covered for trial, rest in left.items()}
    return chosen
