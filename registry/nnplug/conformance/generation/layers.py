"""The cases of one support rule."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, TypeAlias

import numpy as np
from attrs import frozen

import nnplug_spec as spec
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.editing import variants, with_one_change_per_run
from nnplug.conformance.generation import sizes
from nnplug.conformance.generation.builder import TrialBuilder, make_trial
from nnplug.conformance.generation.catalogue import CATALOGUE
from nnplug.conformance.generation.claims import Claims, edges, family_members
from nnplug.conformance.generation.data import FEW_PATTERNS
from nnplug.conformance.generation.sampler import FURTHEST_EDGE, LayerSampler
from nnplug.conformance.generation.stand_ins import operators_beyond
from nnplug.conformance.generation.traits import is_cube, kind_of, traits_of
from nnplug.conformance.pairs import Traits, covering
from nnplug_spec import Accepted, DataType, Node, Supports
from nnplug_spec.constraints import show

_Target: TypeAlias = tuple[DataType, Mapping[str, object]]

_COMPLEX_LAYERS: Final = (
    *(spec.SpatialLayer, spec.FullyConnected, spec.BatchMatMul, spec.Reduce),
    *(spec.ElementwiseBinary, spec.Attention, spec.BlockQuantizedFullyConnected),
)
"""Layers with many paths through a kernel, which get a larger share of the cases."""
_USUAL_TYPES: Final = (DataType.FLOAT32, DataType.QASYMM_S8, DataType.SIGNED32)
_DRAWN_FOR_EACH: Final = 6
"""How many layers are drawn for each that is chosen."""


def weight(rule: Supports) -> int:
    """A rule's share of the cases."""
    return 2 if issubclass(rule.layer, _COMPLEX_LAYERS) else 1


@frozen(eq=False)
class _Drawn:
    builder: TrialBuilder
    node: Node
    traits: Traits


class LayerCases:
    """Chooses about `quota` layers inside a rule, and more if that leaves a claim untried."""

    def __init__(self, claims: Claims, rule: Supports, quota: int, rng: random.Random) -> None:
        self._claims = claims
        self._rule = rule
        self._quota = quota
        self._rng = rng
        self._sampler = LayerSampler(rule, rng, varies_constants=True)
        self._required: list[_Drawn] = []
        self._reached: dict[str, list[_Target]] = {}
        """The types and functions that layers were found for, by their kind of number."""
        self.drawn: list[Traits] = []
        """Every layer that the cases were chosen from."""
        self.traits: dict[Trial, Traits] = {}
        self.untried: list[str] = []
        """What the rule allows, yet no case reaches."""
        if members := list(family_members(rule)):
            self._reach_all(members)
        if rule.layer is spec.StandIn and (others := operators_beyond(rule)):
            self.untried.append(f"{others}: no inputs can be made up. Try `nnplug diff` on a model")

    def small_cases(self) -> Iterator[Case]:
        """Layers on dense tensors, then some of them in each other way."""
        if not self._reached:
            return
        self._reach_edges()
        chosen = list(self._required)
        self.drawn += [each.traits for each in chosen]
        # A fast path needs several usual values at once, which covering pairs alone would avoid.
        for sizing in sizes.FAST_PATHS:
            chosen += self._choose([sizing], -(-self._quota // 6))
        chosen += self._choose(sizes.SMALL, -(-self._quota * 2 // 3), chosen)
        self.traits |= {each.builder.finish(): each.traits for each in chosen}
        yield from (Case(Probe.DENSE, (trial,)) for trial in self.traits)
        yield from self._other_probes()

    def large_cases(self) -> Iterator[Case]:
        """Layers with an axis past 16 bits, with large tensors, and as public models have them."""
        if not self._reached:
            return
        count = -(-self._quota // 16)
        chosen = self._choose([sizes.HUGE_AXIS], -(-count // 3), spare=3)
        chosen += self._choose([sizes.LARGE], count, spare=2)
        forms = [form for form in CATALOGUE.get(self._rule.layer, ()) if self._allows(form)]
        for form in (self._rng.sample(forms, len(forms)) * count)[: 2 * count]:
            dtype, member = self._target()
            chosen += self._draw((dtype, {**form, **member}), 4, sizes.REAL)
        self.drawn += [each.traits for each in chosen]
        self.traits |= {each.builder.finish(patterns=FEW_PATTERNS): each.traits for each in chosen}
        for index, trial in enumerate(self.traits):
            yield Case(Probe.DENSE, (trial,))
            if index == 1:
                yield Case(Probe.CALLER_BUFFERS, (trial,))

    def _other_probes(self) -> Iterator[Case]:
        trials, backend = list(self.traits), self._claims.tested.backend
        verdicts = [(trial, backend.judge(trial.nodes[0])) for trial in trials]
        accepted = [(trial, yes) for trial, yes in verdicts if isinstance(yes, Accepted)]
        # Several copies of these fit in a small memory.
        medium = [trial for trial in trials if 200 <= trial.size <= 16_000] or trials
        few = max(3, self._quota // 12)
        strided = [trial for trial, yes in accepted if yes.strided]
        # A workload for strides may be compiled anew. The other probes reuse the dense one.
        chosen = {
            Probe.IN_PLACE: [t for t, yes in accepted if yes.in_place and _fits_over_input(t)],
            Probe.STRIDED: dict.fromkeys(self._most_diverse(strided, few) + _by_rank(strided)),
            Probe.OFFSET: self._most_diverse(trials, 2 * few),
            Probe.CALLER_BUFFERS: self._most_diverse(trials, 2 * few),
            Probe.THREADS: self._most_diverse(medium, max(2, few // 2)),
        }
        for probe, some in chosen.items():
            yield from (Case(probe, (trial,)) for trial in some)
        for trial in self._most_diverse(medium, few // 2):
            yield Case(Probe.DENSE, (with_one_change_per_run(trial),))
        numbers = np.random.default_rng(self._rng.getrandbits(64))
        # Where all lengths are equal, other fields give the same shapes, which tests a cache's key.
        cubes = self._most_diverse([t for t in medium if is_cube(t.nodes[0].inputs[0].shape)], 2)
        varied = self._most_diverse(medium, self._quota // 16)
        for trial in dict.fromkeys([max(medium, key=_constant_bytes), *cubes, *varied]):
            others = [
                make_trial([node], numbers)
                for node in variants(trial.nodes[0], numbers)
                if self._claims.rejection(self._rule, node) is None
            ]
            yield Case(Probe.NETWORKS, (trial, *(others or [trial])))

    def _most_diverse(self, trials: Sequence[Trial], count: int) -> list[Trial]:
        return [trials[i] for i in covering([self.traits[trial] for trial in trials], count)]

    def _choose(
        self,
        sizings: Sequence[sizes.Sizing],
        count: int,
        earlier: Sequence[_Drawn] = (),
        spare: int = _DRAWN_FOR_EACH,
    ) -> list[_Drawn]:
        """Draw more layers than are wanted, and keep those that cover the most pairs of traits."""
        turns = itertools.islice(itertools.cycle(sizings), count * spare)
        pool = [each for sizing in turns for each in self._draw(self._target(), 10, sizing)]
        self.drawn += (traits := [each.traits for each in pool])
        return [pool[i] for i in covering(traits, count, [each.traits for each in earlier])]

    def _target(self) -> _Target:
        kind = self._sampler.choose("kind of number", list(self._reached))
        _, member = self._sampler.choose(f"{kind} function", self._reached[kind])
        dtypes = list(dict.fromkeys(dtype for dtype, _ in self._reached[kind]))
        return self._sampler.choose(f"{kind} type", dtypes), member

    def _allows(self, form: Mapping[str, object]) -> bool:
        fields = self._rule.fields
        return all(
            fields[name].allows(form[name])
            for name in form
            if name in fields.keys() - {"axis", "axes", "size"}
        )

    def _reach_all(self, members: Sequence[Mapping[str, object]]) -> None:
        dtypes = sorted(self._rule.dtypes, key=lambda dtype: dtype not in _USUAL_TYPES)
        missed: dict[str, str] = {}
        # Each function on each kind of number, then each type at least once.
        kinds = {kind_of(dtype): dtype for dtype in reversed(dtypes)}
        for target in itertools.product(reversed(kinds.values()), members):
            self._reach(target, missed)
        for dtype in (dtype for dtype in dtypes if dtype not in kinds.values()):
            for member in self._rng.sample(members, len(members)):
                if self._reach((dtype, member), missed):
                    break
        hit = {word for targets in self._reached.values() for t in targets for word in _words(t)}
        self.untried += [f"{word}: {why}" for word, why in missed.items() if word not in hit]
        if not self._reached:
            reason = next(iter(missed.values()), "no valid layer that fits it was found")
            self.untried = [f"all of it: {reason}"]

    def _reach(self, target: _Target, missed: dict[str, str]) -> bool:
        builder = TrialBuilder(self._claims.tested, self._rng)
        self._required += (found := self._draw(target, 120, builder=builder))
        if found:
            self._reached.setdefault(kind_of(target[0]), []).append(target)
        # An inferred rule declares no function, so none is reported as untried.
        elif builder.rejections and self._rule not in self._claims.sampled:
            reason = f"each layer drawn was rejected ({builder.rejections.most_common(1)[0][0]})"
            missed |= dict.fromkeys(_words(target), reason)
        return bool(found)

    def _reach_edges(self) -> None:
        for name, edge in edges(self._rule):
            dtype, member = self._target()
            found = self._draw((dtype, {**member, name: edge}), 60) if edge <= FURTHEST_EDGE else []
            self._required += found
            if not any(_reaches(each.node, name, edge) for each in self._required):
                self.untried.append(f"{name} {edge}: no small layer was found at that edge")

    def _draw(
        self,
        target: _Target,
        attempts: int,
        sizing: sizes.Sizing = sizes.ORDINARY,
        builder: TrialBuilder | None = None,
    ) -> list[_Drawn]:
        """Return one layer, or none if every attempt was rejected."""
        builder, (dtype, pinned) = builder or TrialBuilder(self._claims.tested, self._rng), target
        rejection = functools.partial(self._claims.rejection, self._rule)
        self._sampler.sizing = sizing
        node = builder.add(self._sampler, rejection, dtype=dtype, pinned=pinned, attempts=attempts)
        return [_Drawn(builder, node, traits_of(node, builder.pattern))] if node else []


def _words(target: _Target) -> list[str]:
    return [target[0].name, *map(show, target[1].values())]


def _reaches(node: Node, name: str, edge: int) -> bool:
    """Whether a layer has this value in a field such as `rank`, `kernel` or `kernel[0]`."""
    field, _, axis = name.removesuffix("]").partition("[")
    numbers = np.ravel(getattr(node.layer, field, node.inputs[node.layer.data_input].info.rank))
    return bool(numbers[int(axis)] == edge) if axis else edge in numbers


def _by_rank(trials: Sequence[Trial]) -> list[Trial]:
    """One of each rank from 3 with no axis of length 1, which would hide a wrong stride."""
    shapes = ((trial.nodes[0].inputs[0].shape, trial) for trial in trials)
    return list({len(s): trial for s, trial in shapes if len(s) > 2 and min(s) > 1}.values())


def _constant_bytes(trial: Trial) -> int:
    return sum(tensor.info.nbytes for tensor in trial.nodes[0].inputs if tensor.is_constant)


def _fits_over_input(trial: Trial) -> bool:
    output = trial.nodes[0].output
    return any((t.shape, t.dtype) == (output.shape, output.dtype) for t in trial.graph.inputs)
