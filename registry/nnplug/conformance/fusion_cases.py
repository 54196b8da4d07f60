"""The cases of one declared fusion."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from nnplug.conformance.bench import Bench, rules_of
from nnplug.conformance.cases import Case, Probe
from nnplug.conformance.claims import Claims
from nnplug.conformance.corners import CUBE
from nnplug.conformance.dice import Dice
from nnplug.conformance.drafting import Draft, make_trial, refusal
from nnplug.conformance.editing import reweighted
from nnplug.conformance.tolerances import TOUCHY, operation_of
from nnplug_spec import Fusion, Maybe, Node, Supports

_RESIDUAL_DRAWS: Final = 24


class FusionCases:
    """Draws chains that match a fusion."""

    def __init__(self, bench: Bench, claims: Claims, fusion: Fusion, rng: random.Random) -> None:
        self._bench = bench
        self._claims = claims
        self._fusion = fusion
        self._rng = rng
        self._numbers = np.random.default_rng(rng.getrandbits(64))
        self._dice = {rule: Dice(rule, rng) for rule in rules_of(fusion)}

    def cases(self, count: int) -> Iterator[Case]:
        """Chains that match, with and without each optional step. Some leak an inner tensor."""
        optional = [isinstance(step, Maybe) for step in self._fusion.steps]
        # The whole chain comes first. Most others are short, as most matches in a model are.
        shares = [
            1.0,
            *(self._rng.choice((2, 3, 5)) / max(sum(optional), 6) for _ in range(4 * count)),
        ]
        drawn = (tuple(not o or self._rng.random() < share for o in optional) for share in shares)
        forms = [form for form in dict.fromkeys(drawn) if sum(form) > 1]
        for turn in range(max(count, min(len(forms), 2 * count))):
            rules = list(itertools.compress(rules_of(self._fusion), forms[turn % len(forms)]))
            drafts = (self._match(rules) for _ in range(6))
            if (draft := next(filter(None, drafts), None)) is None:
                continue
            trial = draft.finish()
            yield Case(Probe.DENSE, (trial,))
            if turn % 2 == 0:
                yield Case(Probe.CALLER_BUFFERS, (trial,))
            if turn % 8 == 0:
                yield Case(Probe.THREADS, (trial,))
                other = make_trial(reweighted(draft.nodes, self._numbers), (), self._numbers)
                yield Case(Probe.NETWORKS, (trial, other))
                if all(self._claims.name_for(node) for node in draft.nodes):
                    yield Case(Probe.DENSE, (draft.finish(draft.nodes[0].outputs),))
        yield from self._residual()

    def _residual(self) -> Iterator[Case]:
        """A chain that reads its input again at a later step, as in `x + f(x)`."""
        steps = zip(self._fusion.steps, rules_of(self._fusion), strict=True)
        rules = [rule for step, rule in steps if _joins(rule) or not isinstance(step, Maybe)]
        for _ in range(_RESIDUAL_DRAWS if any(map(_joins, rules[1:])) else 0):
            draft = self._match(rules, residual=True)
            if draft and any(draft.nodes[0].inputs[0] in n.inputs for n in draft.nodes[1:]):
                yield Case(Probe.DENSE, (draft.finish(),))
                return

    def _match(self, rules: Sequence[Supports], *, residual: bool = False) -> Draft | None:
        draft, judge = Draft(self._bench, self._rng), self._bench.backend.judge
        for rule in rules:

            def objection(node: Node, rule: Supports = rule) -> str | None:
                # A step that names such a function gets it, with whatever slack that takes.
                is_touchy = draft.nodes and operation_of(node.layer) in TOUCHY
                if is_touchy and "operation" not in rule.fields:
                    return "it magnifies errors"
                return refusal(judge(node, rule))

            after = [node.output for node in draft.nodes[-1:]]
            after += [node.inputs[0] for node in draft.nodes[:1] if residual]
            self._dice[rule].sizing = CUBE if residual else None
            if not draft.add(self._dice[rule], objection, after=after):
                return None
        return draft


def _joins(rule: Supports) -> bool:
    return rule.layer.input_names == ("a", "b")
