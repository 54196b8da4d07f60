"""The cases of one declared fusion."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from nnplug.conformance.backend_under_test import rules_of
from nnplug.conformance.cases import Case, Probe
from nnplug.conformance.editing import reweighted
from nnplug.conformance.generation import sizes
from nnplug.conformance.generation.builder import TrialBuilder, make_trial, refusal
from nnplug.conformance.generation.claims import Claims
from nnplug.conformance.generation.data import FEW_PATTERNS
from nnplug.conformance.generation.sampler import LayerSampler
from nnplug.conformance.tolerances import ILL_CONDITIONED, operation_of
from nnplug_spec import Fusion, Maybe, Node, Supports

_RESIDUAL_DRAWS: Final = 24


class FusionCases:
    """Draws chains that match a fusion."""

    def __init__(self, claims: Claims, fusion: Fusion, rng: random.Random) -> None:
        self._claims = claims
        self._fusion = fusion
        self._rng = rng
        self._numbers = np.random.default_rng(rng.getrandbits(64))
        self._sampler = {rule: LayerSampler(rule, rng) for rule in rules_of(fusion)}

    def cases(self, count: int) -> Iterator[Case]:
        """Chains that match, with and without each optional step. Some output an inner tensor."""
        optional = [isinstance(step, Maybe) for step in self._fusion.steps]
        # The whole chain comes first. Most others are short, as most matches in a model are.
        scale = max(sum(optional), 6)
        shares = [1.0, *(self._rng.choice((2, 3, 5)) / scale for _ in range(4 * count))]
        drawn = (tuple(not o or self._rng.random() < share for o in optional) for share in shares)
        forms = [form for form in dict.fromkeys(drawn) if sum(form) > 1]
        for turn in range(max(count, min(len(forms), 2 * count))):
            rules = list(itertools.compress(rules_of(self._fusion), forms[turn % len(forms)]))
            sizings = self._rng.choices((*sizes.IN_CHAINS, *sizes.FAST_PATHS), k=6)
            builders = (self._match(rules, sizing) for sizing in sizings)
            if (builder := next(filter(None, builders), None)) is None:
                continue
            trial = builder.finish()
            yield Case(Probe.DENSE, (trial,))
            if turn % 2 == 0:
                yield Case(Probe.CALLER_BUFFERS, (trial,))
            if turn % 8 == 0:
                yield Case(Probe.THREADS, (trial,))
                other = make_trial(reweighted(builder.nodes, self._numbers), self._numbers)
                yield Case(Probe.NETWORKS, (trial, other))
                if all(self._claims.name_for(node) for node in builder.nodes):
                    yield Case(Probe.DENSE, (builder.finish(builder.nodes[0].outputs),))
        yield from self._residual()
        shortest = list(itertools.compress(rules_of(self._fusion), min(forms, key=sum)))
        builders = (self._match(shortest, sizes.LARGE) for _ in range(3))
        if builder := next(filter(None, builders), None):
            yield Case(Probe.DENSE, (builder.finish(patterns=FEW_PATTERNS),))

    def _residual(self) -> Iterator[Case]:
        """A chain that reads its input again at a later step, as in `x + f(x)`."""
        steps = zip(self._fusion.steps, rules_of(self._fusion), strict=True)
        rules = [rule for step, rule in steps if _joins(rule) or not isinstance(step, Maybe)]
        for _ in range(_RESIDUAL_DRAWS if any(map(_joins, rules[1:])) else 0):
            builder = self._match(rules, sizes.CUBE, residual=True)
            if builder and any(builder.nodes[0].inputs[0] in n.inputs for n in builder.nodes[1:]):
                yield Case(Probe.DENSE, (builder.finish(),))
                return

    def _match(
        self, rules: Sequence[Supports], sizing: sizes.Sizing, *, residual: bool = False
    ) -> TrialBuilder | None:
        tested = self._claims.tested
        builder = TrialBuilder(tested, self._rng)
        for rule in rules:

            def rejection(node: Node, rule: Supports = rule) -> str | None:
                # Keep an ill-conditioned function only where the fusion's step asks for it.
                amplifies = builder.nodes and operation_of(node.layer) in ILL_CONDITIONED
                if amplifies and "operation" not in rule.fields:
                    return "it magnifies errors"
                return refusal(tested.backend.judge(node, rule))

            after = [node.output for node in builder.nodes[-1:]]
            after += [node.inputs[0] for node in builder.nodes[:1] if residual]
            self._sampler[rule].sizing = sizing.following if after else sizing
            if not builder.add(self._sampler[rule], rejection, after=after):
                return None
        return builder


def _joins(rule: Supports) -> bool:
    return rule.layer.input_names == ("a", "b")
