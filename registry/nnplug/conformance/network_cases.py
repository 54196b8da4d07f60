"""Cases of several layers: chains, and the shapes of graph that trip backends."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
from attrs import evolve

import nnplug_spec as spec
from nnplug.conformance.bench import Bench
from nnplug.conformance.cases import Case, Probe, Trial
from nnplug.conformance.claims import Claims
from nnplug.conformance.dice import Dice
from nnplug.conformance.drafting import Draft, make_trial
from nnplug.conformance.editing import reweighted, rewired, swapping
from nnplug.conformance.tolerances import TOUCHY, operation_of
from nnplug.plugins.backend import Backend
from nnplug_spec import (
    Error,
    Graph,
    Node,
    Supports,
    Tensor,
)

_TOUCHY_LAYERS: Final = (spec.ArgMinMax, spec.Cast, spec.Comparison, spec.Lstm, spec.StandIn)
"""These can turn a permitted error in their input into any error, so no chain feeds them."""

_MOST_BYTES: Final = 48_000
_MANY_LAYERS: Final = 140
"""More than a queue or a table of the usual sizes holds."""
_MANY_ENDS: Final = 12
"""Enough that names which end in a number sort differently as text."""


class NetworkCases:
    """Draws graphs whose layers the backend claims."""

    def __init__(self, bench: Bench, claims: Claims, rng: random.Random) -> None:
        self._bench = bench
        self._claims = claims
        self._rng = rng
        self._numbers = np.random.default_rng(rng.getrandbits(64))
        self._dice: dict[Supports, Dice] = {}
        self._rules = [r for r in claims.rules.values() if r.layer is not spec.StandIn]
        self._order: list[Supports] = []
        self._followed: Counter[tuple[Supports, str]] = Counter()

    def chains(self) -> Iterator[Case]:
        """Layers one after another, in the host's own memory plan and in the rig."""
        if draft := self._chain(self._rng.randint(2, 4)):
            yield from _both_ways(draft.finish())

    def branches(self) -> Iterator[Case]:
        """A tensor with two readers, whose results may be joined again."""
        if draft := self._chain(2):
            first, second = (node.output for node in draft.nodes[:2])
            third = self._follow(draft, [first])
            joining = [rule for rule in self._rules if rule.layer.input_names in (("a", "b"), None)]
            ends = [second, third.output if third else first, first]
            self._follow(draft, ends, joining)
            if self._rng.random() < 0.5:
                self._follow(draft, [first, first], joining)
            yield from _both_ways(draft.finish())

    def intermediate_outputs(self) -> Iterator[Case]:
        """A chain whose inner tensors leave the network too, named in any order."""
        if draft := self._chain(self._rng.randint(2, 3)):
            inner = [node.output for node in draft.nodes[:-1]]
            yield from _both_ways(draft.finish(self._rng.sample(inner, len(inner))))

    def shared_constants(self) -> Iterator[Case]:
        """Two layers on the same weights, in one partition and then in two."""
        if draft := self._chain(1, _has_constants):
            yield Case(
                Probe.CALLER_BUFFERS,
                (self._split(*draft.nodes, *self._clones(draft.nodes, "twin")),),
            )
        if draft := self._led(_has_constants) or draft:
            *lead, last = draft.nodes
            nodes = [*draft.nodes, *self._clones([last], "twin", lead)]
            yield Case(Probe.DENSE, (make_trial(nodes, (), self._numbers),))

    def many_ends(self) -> Iterator[Case]:
        """One partition with many inputs or outputs of one shape, which only order tells apart."""
        for draft in filter(None, map(self._led, (_has_two_variables, _has_constants))):
            lead, last = draft.nodes
            nodes = [lead]
            for suffix in self._rng.sample(range(_MANY_ENDS), _MANY_ENDS):
                nodes += self._clones(reweighted([last], self._numbers), str(suffix), [lead])
            trial = make_trial(nodes, (), self._numbers)
            outputs = dict(reversed(list(trial.graph.outputs.items())))
            graph = Graph(nodes, sorted(trial.graph.inputs, key=lambda t: t.name), outputs)
            yield from _both_ways(evolve(trial, graph=graph))

    def many_layers(self) -> Iterator[Case]:
        """One small layer many times over: side by side, and in a row if it can follow itself."""
        if draft := self._chain(1, lambda node: _bytes(node) * _MANY_LAYERS < 2 * _MOST_BYTES):
            wide = [
                clone for n in range(_MANY_LAYERS) for clone in self._clones(draft.nodes, str(n))
            ]
            yield Case(Probe.NETWORKS, (make_trial(wide, (), self._numbers),))
        if draft := self._chain(1, _can_follow_itself):
            deep, x = list(draft.nodes), draft.nodes[0].inputs[0]
            for n in range(_MANY_LAYERS):
                deep += rewired(draft.nodes, {x: deep[-1].output}, rename=f"{{}}.{n}".format)
            yield Case(Probe.NETWORKS, (make_trial(deep, (), self._numbers),))

    def neighbours(self) -> Iterator[Case]:
        """Layers that read from the reference backend, and that it reads from."""
        if draft := self._chain(self._rng.randint(1, 2)):
            trial = draft.finish()
            sources = {
                tensor: evolve(tensor, name=f"{tensor.name}.source")
                for tensor in trial.graph.inputs
            }
            before = [_copying(source, tensor) for tensor, source in sources.items()]
            after = [
                _copying(t, evolve(t, name=f"{t.name}.copy")) for t in trial.graph.outputs.values()
            ]
            outputs = {node.output.name: node.output for node in after}
            graph = Graph([*before, *draft.nodes, *after], sources.values(), outputs)
            feeds = tuple({f"{n}.source": x for n, x in feed.items()} for feed in trial.feeds)
            elsewhere = frozenset(node.name for node in before + after)
            yield Case(Probe.CALLER_BUFFERS, (Trial(graph, feeds, elsewhere),))

    def two_networks(self) -> Iterator[Case]:
        """Networks that are alike but for their weights or their wiring, and one that is unlike."""
        first, second = self._chain(2) or self._chain(1), self._chain(1)
        if first and second:
            other = make_trial(reweighted(first.nodes, self._numbers), (), self._numbers)
            yield Case(Probe.NETWORKS, (first.finish(), other, second.finish()))
        if draft := self._led(lambda node: bool(swapping(node))):
            lead, last = draft.nodes
            with contextlib.suppress(Error):
                nodes = [lead, *rewired([last], swapping(last))]
                if self._claims.name_for(nodes[1]):
                    yield Case(
                        Probe.NETWORKS, (draft.finish(), make_trial(nodes, (), self._numbers))
                    )

    def threads(self) -> Iterator[Case]:
        """A chain, run by several threads."""
        if draft := self._chain(3) or self._chain(1):
            yield Case(Probe.THREADS, (draft.finish(),))

    def lifetime(self) -> Iterator[Case]:
        """A chain, from its first load to the end of its runtime."""
        if draft := self._chain(2) or self._chain(1):
            yield Case(Probe.LIFETIME, (draft.finish(),))

    def dynamic_shapes(self) -> Iterator[Case]:
        """A layer whose first axis has another length in each run, and is empty in one."""
        for _ in range(_MANY_ENDS):
            draft = self._chain(1, lambda node: node.inputs[0].info.rank > 1)
            with contextlib.suppress(Error):
                if draft and (trial := self._with_rows_dropped(draft.finish())):
                    yield Case(Probe.DENSE, (trial,))
                    return

    def _with_rows_dropped(self, trial: Trial) -> Trial | None:
        """Put ONNX's Compress before a layer. Raises if the layer cannot follow it."""
        x = trial.nodes[0].inputs[0]
        keep = Tensor("keep", spec.TensorInfo(x.shape[:1], spec.DataType.BOOLEAN))
        rows = Tensor("rows", x.info.with_shape((spec.DYNAMIC, *x.shape[1:])))
        layer = spec.StandIn(
            domain="ai.onnx",
            name="Compress",
            version=11,
            attributes={"axis": 0},
            outputs=[rows.info],
        )
        (node,) = rewired(trial.nodes, {x: rows})
        if x.is_constant or x.shape[0] < 2 or not self._claims.name_for(node):
            return None
        nodes = [Node("drop rows", layer, [x, keep], [rows]), node]
        graph = Graph(nodes, [*trial.graph.inputs, keep], {t.name: t for t in node.outputs})
        counts = (1, x.shape[0], 0, x.shape[0] - 1)
        feeds = tuple(
            {**feed, keep.name: np.arange(x.shape[0]) < count}
            for feed, count in zip(trial.feeds, counts, strict=False)
        )
        for feed in feeds:
            self._bench.oracle.expect(graph, feed)
        return Trial(graph, feeds, frozenset(["drop rows"]))

    def _chain(self, length: int, suits: Callable[[Node], bool] = bool) -> Draft | None:
        """Draw a chain of up to `length` layers, and of two at least if more than one is asked."""
        for _ in range(min(2 * len(self._rules) + 2, 12) if self._rules else 0):
            self._order = self._order or self._rng.sample(self._rules, len(self._rules))
            draft, rule = Draft(self._bench, self._rng), self._order.pop()

            def objection(node: Node, rule: Supports = rule) -> str | None:
                is_real = node.output.dtype.is_float or node.output.dtype.is_quantized
                is_tame = is_real or len(rule.dtypes) < 4
                return self._objection(rule, node) or (
                    None if is_tame and suits(node) else "unsuitable"
                )

            node = draft.add(self._dice_for(rule), objection)
            while node and len(draft.nodes) < length:
                node = self._follow(draft, [node.output])
            if len(draft.nodes) >= min(length, 2):
                return draft
        return None

    def _led(self, suits: Callable[[Node], bool]) -> Draft | None:
        """Draw a layer with several inputs, after a lead that keeps its clones in one partition."""
        rules = [rule for rule in self._rules if rule.layer.input_names != ("input",)]
        for _ in range(8 if rules else 0):
            draft = self._chain(1)
            if draft and self._follow(draft, draft.nodes[0].outputs[:1], rules, suits):
                return draft
        return None

    def _follow(
        self,
        draft: Draft,
        after: Sequence[Tensor],
        rules: Sequence[Supports] | None = None,
        suits: Callable[[Node], bool] = bool,
    ) -> Node | None:
        fitting = [
            rule
            for rule in (self._rules if rules is None else rules)
            if after[0].dtype in rule.dtypes and not issubclass(rule.layer, _TOUCHY_LAYERS)
        ]
        # Each rule gets its turn to follow, and then its turn to follow each kind of layer.
        leader = draft.nodes[-1].type
        self._rng.shuffle(fitting)
        fitting.sort(key=lambda rule: (self._followed[rule, leader], self._followed[rule, ""]))
        for rule in fitting[:6]:
            self._followed.update([(rule, leader), (rule, "")])

            def objection(node: Node, rule: Supports = rule) -> str | None:
                return self._objection(rule, node) if suits(node) else "unsuitable"

            if node := draft.add(self._dice_for(rule), objection, after=after, attempts=15):
                return node
        return None

    def _objection(self, rule: Supports, node: Node) -> str | None:
        if operation_of(node.layer) in TOUCHY:
            return "it magnifies errors"
        if node.output.info.size < 4 or _bytes(node) > _MOST_BYTES // 3:
            return "it is tiny or large"
        if any(t.info.quantization and t.info.quantization.per_channel for t in node.outputs):
            return "no layer can follow it"
        return self._claims.objection(rule, node)

    def _dice_for(self, rule: Supports) -> Dice:
        return self._dice.get(rule) or self._dice.setdefault(rule, Dice(rule, self._rng))

    def _clones(self, nodes: Sequence[Node], suffix: str, lead: Sequence[Node] = ()) -> list[Node]:
        """Copy layers. Their inputs are new, but for constants and the results of `lead`."""
        kept = {tensor for node in lead for tensor in node.outputs}
        variable = [t for node in nodes for t in node.inputs if not (t.is_constant or t in kept)]
        tensors = {tensor: evolve(tensor, name=f"{tensor.name}.{suffix}") for tensor in variable}
        return rewired(nodes, tensors, rename=lambda name: f"{name}.{suffix}")

    def _split(self, first: Node, second: Node) -> Trial:
        """Put the reference backend between two layers, so that they are two partitions."""
        trial = make_trial([first, second], (), self._numbers)
        late = next(tensor for tensor in second.inputs if not tensor.is_constant)
        source = evolve(late, name=f"{late.name}.source")
        result = evolve(first.output, name=f"{first.output.name}.copy")
        between = [_copying(first.output, result), _copying(source, late)]
        inputs = [source if tensor is late else tensor for tensor in trial.graph.inputs]
        graph = Graph(
            [first, *between, second], inputs, {**trial.graph.outputs, result.name: result}
        )
        feeds = tuple(
            {source.name if name == late.name else name: array for name, array in feed.items()}
            for feed in trial.feeds
        )
        return Trial(graph, feeds, frozenset(node.name for node in between))


def _both_ways(trial: Trial) -> Iterator[Case]:
    yield Case(Probe.DENSE, (trial,))
    yield Case(Probe.CALLER_BUFFERS, (trial,))


def _has_constants(node: Node) -> bool:
    is_small = _bytes(node) * _MANY_ENDS < _MOST_BYTES
    return is_small and any(tensor.is_constant for tensor in node.inputs)


def _has_two_variables(node: Node) -> bool:
    is_small = _bytes(node) * _MANY_ENDS < _MOST_BYTES
    return is_small and sum(not tensor.is_constant for tensor in node.inputs) > 1


def _can_follow_itself(node: Node) -> bool:
    x = node.inputs[0]
    is_alike = x.info == node.output.info and not x.is_constant
    return is_alike and node.layer.elementwise and _bytes(node) * _MANY_LAYERS < 2 * _MOST_BYTES


def _bytes(node: Node) -> int:
    return sum(tensor.info.nbytes for tensor in node.inputs + node.outputs)


def _copying(source: Tensor, target: Tensor) -> Node:
    """A layer that only copies, and that the host cannot turn into a view."""
    layer = spec.Cast(source.dtype, source.info.quantization)
    return Node(f"to {target.name}", layer, [source], [target])


CLAUSES: Final[Mapping[str, tuple[Callable[[NetworkCases], Iterator[Case]], int]]] = {
    "chains": (NetworkCases.chains, 14),
    "branches": (NetworkCases.branches, 8),
    "an output that is also an intermediate": (NetworkCases.intermediate_outputs, 14),
    "shared constants": (NetworkCases.shared_constants, 4),
    "the order of inputs and outputs": (NetworkCases.many_ends, 1),
    "many layers": (NetworkCases.many_layers, 2),
    "tensors to and from another backend": (NetworkCases.neighbours, 4),
    "two networks at once": (NetworkCases.two_networks, 2),
    "threads": (NetworkCases.threads, 2),
    "dynamic shapes": (NetworkCases.dynamic_shapes, 16),
    "long life and teardown": (NetworkCases.lifetime, 1),
}
"""The parts of the contract that need whole graphs, each with its number of graphs."""


def applies(clause: str, backend: Backend) -> bool:
    """Whether a backend is bound by this part of the contract."""
    return (
        CLAUSES[clause][0] is not NetworkCases.dynamic_shapes or backend.capabilities.dynamic_shapes
    )
