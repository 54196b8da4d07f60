"""Cases of several layers: chains, and the shapes of graph that backends often get wrong."""

import contextlib
import functools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
from attrs import evolve

import nnplug_spec as spec
from nnplug.conformance.cases import Case, Feed, Probe, Trial
from nnplug.conformance.editing import reweighted, rewired, swapping, variants
from nnplug.conformance.generation import sizes
from nnplug.conformance.generation.builder import TrialBuilder, make_trial
from nnplug.conformance.generation.claims import Claims
from nnplug.conformance.generation.data import FEW_PATTERNS
from nnplug.conformance.generation.sampler import LayerSampler
from nnplug.conformance.tolerances import ILL_CONDITIONED, operation_of
from nnplug_spec import Error, Graph, Node, Supports, Tensor

_SENSITIVE: Final = (spec.ArgMinMax, spec.Cast, spec.Comparison, spec.Lstm, spec.StandIn)
"""These can magnify the error allowed in their input without bound, so no chain feeds them."""

_MOST_BYTES: Final = 48_000
_MANY_LAYERS: Final = 140
"""More than a queue or a table of the usual sizes holds."""
_MANY_TENSORS: Final = 12
"""Enough that names which end in a number sort differently as text."""


class NetworkCases:
    """Draws graphs whose layers the backend claims."""

    def __init__(self, claims: Claims, rng: random.Random) -> None:
        self._claims = claims
        self._rng = rng
        self._numbers = np.random.default_rng(rng.getrandbits(64))
        self._sampler = functools.cache(lambda rule: LayerSampler(rule, rng))
        self._rules = [r for r in claims.rules.values() if r.layer is not spec.StandIn]
        self._order: list[Supports] = []
        self._lives = 0
        self._sizings: Sequence[sizes.Sizing] = sizes.IN_CHAINS
        self._sizing = sizes.ORDINARY
        self._followed: Counter[tuple[Supports, str]] = Counter()

    def chains(self) -> Iterator[Case]:
        """Layers one after another, in the host's own memory plan and between guard bytes."""
        if builder := self._chain(self._rng.randint(2, 4)):
            yield from _guarded_and_planned(builder.finish())

    def large_chains(self) -> Iterator[Case]:
        """Layers whose tensors, between them, outgrow an on-chip memory."""
        self._sizings = (sizes.LARGE,)
        if builder := self._chain(3):
            yield Case(Probe.DENSE, (builder.finish(patterns=FEW_PATTERNS),))

    def branches(self) -> Iterator[Case]:
        """A tensor with two readers, whose results may be joined again."""
        if builder := self._chain(2):
            first, second = (node.output for node in builder.nodes[:2])
            third = self._follow(builder, [first])
            joining = [rule for rule in self._rules if rule.layer.input_names in (("a", "b"), None)]
            ends = [second, third.output if third else first, first]
            self._follow(builder, ends, joining)
            if self._rng.random() < 0.5:
                self._follow(builder, [first, first], joining)
            yield from _guarded_and_planned(builder.finish())

    def intermediate_outputs(self) -> Iterator[Case]:
        """A chain whose inner tensors leave the network too, named in any order."""
        if builder := self._chain(self._rng.randint(2, 3)):
            inner = [node.output for node in builder.nodes[:-1]]
            yield from _guarded_and_planned(builder.finish(self._rng.sample(inner, len(inner))))

    def shared_constants(self) -> Iterator[Case]:
        """Two layers on the same weights, in one partition and then in two."""
        if builder := self._chain(1, _has_constants):
            twins = self._clones(builder.nodes, "twin")
            yield Case(Probe.CALLER_BUFFERS, (self._split(*builder.nodes, *twins),))
        if builder := self._pair(_has_constants) or builder:
            *lead, last = builder.nodes
            nodes = [*builder.nodes, *self._clones([last], "twin", lead)]
            yield Case(Probe.DENSE, (make_trial(nodes, self._numbers),))

    def many_inputs_and_outputs(self) -> Iterator[Case]:
        """One partition with many inputs or outputs of one shape, which only order tells apart."""
        for builder in filter(None, map(self._pair, (_has_two_variables, _has_constants))):
            lead, last = builder.nodes
            nodes = [lead]
            for suffix in self._rng.sample(range(_MANY_TENSORS), _MANY_TENSORS):
                nodes += self._clones(reweighted([last], self._numbers), str(suffix), [lead])
            trial = make_trial(nodes, self._numbers)
            outputs = dict(reversed(list(trial.graph.outputs.items())))
            graph = Graph(nodes, sorted(trial.graph.inputs, key=lambda t: t.name), outputs)
            yield from _guarded_and_planned(evolve(trial, graph=graph))

    def many_layers(self) -> Iterator[Case]:
        """One small layer many times over: side by side, and in a row if it can follow itself."""
        if builder := self._chain(1, lambda node: _bytes(node) * _MANY_LAYERS < 2 * _MOST_BYTES):
            wide = [
                clone for n in range(_MANY_LAYERS) for clone in self._clones(builder.nodes, str(n))
            ]
            yield Case(Probe.NETWORKS, (make_trial(wide, self._numbers),))
        if builder := self._chain(1, _can_follow_itself):
            deep, x = list(builder.nodes), builder.nodes[0].inputs[0]
            for n in range(_MANY_LAYERS):
                deep += rewired(builder.nodes, {x: deep[-1].output}, rename=f"{{}}.{n}".format)
            yield Case(Probe.NETWORKS, (make_trial(deep, self._numbers),))

    def similar_layers(self) -> Iterator[Case]:
        """Layers that differ in one respect, and share all the tensors that do not."""
        if builder := self._chain(1, lambda node: _bytes(node) * _MANY_TENSORS < 2 * _MOST_BYTES):
            nodes, own = list(builder.nodes), builder.nodes[0].inputs
            for n, other in enumerate(variants(nodes[0], self._numbers)):
                new = {t: evolve(t, name=f"{t.name}.{n}") for t in other.inputs if t not in own}
                if self._claims.name_for(other):
                    nodes += rewired([other], new, rename=f"{{}}.{n}".format)
            yield Case(Probe.DENSE, (make_trial(nodes, self._numbers),))

    def neighbours(self) -> Iterator[Case]:
        """Layers that read from the reference backend, and that it reads from."""
        if builder := self._chain(self._rng.randint(1, 2)):
            trial = builder.finish()
            before, inputs, feeds = _through_the_reference(trial, trial.graph.inputs)
            after = list(map(_copy_out, trial.graph.outputs.values()))
            outputs = {node.output.name: node.output for node in after}
            graph = Graph([*before, *builder.nodes, *after], inputs, outputs)
            names = tuple(node.name for node in before + after)
            yield Case(Probe.CALLER_BUFFERS, (Trial(graph, feeds, names),))

    def two_networks(self) -> Iterator[Case]:
        """Networks that are alike but for their weights or their wiring, and one that is unlike."""
        first, second = self._chain(2) or self._chain(1), self._chain(1)
        if first and second:
            other = make_trial(reweighted(first.nodes, self._numbers), self._numbers)
            yield Case(Probe.NETWORKS, (first.finish(), other, second.finish()))
        if builder := self._pair(lambda node: bool(swapping(node))):
            lead, last = builder.nodes
            with contextlib.suppress(Error):
                nodes = [lead, *rewired([last], swapping(last))]
                if self._claims.name_for(nodes[1]):
                    yield Case(Probe.NETWORKS, (builder.finish(), make_trial(nodes, self._numbers)))

    def threads(self) -> Iterator[Case]:
        """A chain, run by several threads."""
        if builder := self._chain(3) or self._chain(1):
            yield Case(Probe.THREADS, (builder.finish(),))

    def lifetime(self) -> Iterator[Case]:
        """A chain that starts with each rule in turn, from its first load to its runtime's end."""
        self._lives += 1
        if self._lives <= len(self._rules) and (builder := self._chain(2) or self._chain(1)):
            yield Case(Probe.LIFETIME, (builder.finish(),))

    def dynamic_shapes(self) -> Iterator[Case]:
        """A layer whose first axis has another length in each run, and is empty in one."""
        for _ in range(_MANY_TENSORS):
            builder = self._chain(1, lambda node: node.inputs[0].info.rank > 1)
            with contextlib.suppress(Error):
                if builder and (trial := self._with_rows_dropped(builder.finish())):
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
        trial = Trial(graph, feeds, ("drop rows",))
        for feed in feeds:
            self._claims.tested.oracle.expect(nodes, trial.values(feed))
        return trial

    def _chain(self, length: int, suits: Callable[[Node], bool] = bool) -> TrialBuilder | None:
        """Draw a chain of up to `length` layers, and of two at least if more than one is asked."""
        for _ in range(min(2 * len(self._rules) + 2, 12) if self._rules else 0):
            self._order = self._order or self._rng.sample(self._rules, len(self._rules))
            builder, rule = TrialBuilder(self._claims.tested, self._rng), self._order.pop()
            rejection = functools.partial(self._rejection, rule, suits, is_first=True)
            self._sampler(rule).sizing = self._sizing = self._rng.choice(self._sizings)
            node = builder.add(self._sampler(rule), rejection)
            while node and len(builder.nodes) < length:
                node = self._follow(builder, [node.output])
            if len(builder.nodes) >= min(length, 2):
                return builder
        return None

    def _pair(self, suits: Callable[[Node], bool]) -> TrialBuilder | None:
        """Draw two layers. Clones of the second all read the first, so they share a partition."""
        rules = [rule for rule in self._rules if rule.layer.input_names != ("input",)]
        for _ in range(8 if rules else 0):
            builder = self._chain(1)
            if builder and self._follow(builder, builder.nodes[0].outputs[:1], rules, suits):
                return builder
        return None

    def _follow(
        self,
        builder: TrialBuilder,
        after: Sequence[Tensor],
        rules: Sequence[Supports] | None = None,
        suits: Callable[[Node], bool] = bool,
    ) -> Node | None:
        fitting = [
            rule
            for rule in (self._rules if rules is None else rules)
            if after[0].dtype in rule.dtypes and not issubclass(rule.layer, _SENSITIVE)
        ]
        # Prefer the rules that have least often followed this type of layer, then any layer.
        leader = builder.nodes[-1].type
        self._rng.shuffle(fitting)
        fitting.sort(key=lambda rule: (self._followed[rule, leader], self._followed[rule, ""]))
        for rule in fitting[:6]:
            self._followed.update([(rule, leader), (rule, "")])
            rejection = functools.partial(self._rejection, rule, suits)
            self._sampler(rule).sizing = self._sizing.following
            if node := builder.add(self._sampler(rule), rejection, after=after, attempts=15):
                return node
        return None

    def _rejection(
        self, rule: Supports, suits: Callable[[Node], bool], node: Node, is_first: bool = False
    ) -> str | None:
        is_real = node.output.dtype.is_float or node.output.dtype.is_quantized
        # Few layers can follow an integer, so a rule with many types starts a chain with a real.
        if not suits(node) or (is_first and not is_real and len(rule.dtypes) >= 4):
            return "unsuitable"
        if operation_of(node.layer) in ILL_CONDITIONED:
            return "it magnifies errors"
        is_large = _bytes(node) > _MOST_BYTES // 3 and not self._sizing.least_bytes
        if node.output.info.size < 4 or is_large:
            return "it is tiny or large"
        if any(t.info.quantization and t.info.quantization.per_channel for t in node.outputs):
            return "no layer can follow it"
        return self._claims.rejection(rule, node)

    def _clones(self, nodes: Sequence[Node], suffix: str, lead: Sequence[Node] = ()) -> list[Node]:
        """Copy layers. Their inputs are new, but for constants and the results of `lead`."""
        kept = {tensor for node in lead for tensor in node.outputs}
        variable = [t for node in nodes for t in node.inputs if not (t.is_constant or t in kept)]
        tensors = {tensor: evolve(tensor, name=f"{tensor.name}.{suffix}") for tensor in variable}
        return rewired(nodes, tensors, rename=lambda name: f"{name}.{suffix}")

    def _split(self, first: Node, second: Node) -> Trial:
        """Put the reference backend between two layers, so that they are two partitions."""
        trial = make_trial([first, second], self._numbers)
        late = next(tensor for tensor in second.inputs if not tensor.is_constant)
        (before,), inputs, feeds = _through_the_reference(trial, [late])
        after = _copy_out(first.output)
        outputs = {**trial.graph.outputs, after.output.name: after.output}
        graph = Graph([first, after, before, second], inputs, outputs)
        return Trial(graph, feeds, (after.name, before.name))


def _through_the_reference(
    trial: Trial, tensors: Sequence[Tensor]
) -> tuple[list[Node], list[Tensor], tuple[Feed, ...]]:
    """Return layers that copy into some of a trial's inputs, with its new inputs and feeds."""
    new = {t: evolve(t, name=f"{t.name}.source") if t in tensors else t for t in trial.graph.inputs}
    feeds = tuple({new[t].name: feed[t.name] for t in new} for feed in trial.feeds)
    return [_copying(new[tensor], tensor) for tensor in tensors], list(new.values()), feeds


def _copy_out(tensor: Tensor) -> Node:
    return _copying(tensor, evolve(tensor, name=f"{tensor.name}.copy"))


def _guarded_and_planned(trial: Trial) -> Iterator[Case]:
    yield Case(Probe.DENSE, (trial,))
    yield Case(Probe.CALLER_BUFFERS, (trial,))


def _has_constants(node: Node) -> bool:
    is_small = _bytes(node) * _MANY_TENSORS < _MOST_BYTES
    return is_small and any(tensor.is_constant for tensor in node.inputs)


def _has_two_variables(node: Node) -> bool:
    is_small = _bytes(node) * _MANY_TENSORS < _MOST_BYTES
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


CONTRACT_CHECKS: Final[Mapping[str, tuple[Callable[[NetworkCases], Iterator[Case]], int]]] = {
    "chains": (NetworkCases.chains, 14),
    "branches": (NetworkCases.branches, 8),
    "an output that is also an intermediate": (NetworkCases.intermediate_outputs, 14),
    "shared constants": (NetworkCases.shared_constants, 4),
    "the order of inputs and outputs": (NetworkCases.many_inputs_and_outputs, 1),
    "many layers": (NetworkCases.many_layers, 2),
    "similar layers in one network": (NetworkCases.similar_layers, 16),
    "large tensors": (NetworkCases.large_chains, 4),
    "tensors to and from another backend": (NetworkCases.neighbours, 4),
    "two networks at once": (NetworkCases.two_networks, 2),
    "threads": (NetworkCases.threads, 2),
    "dynamic shapes": (NetworkCases.dynamic_shapes, 16),
    "long life and teardown": (NetworkCases.lifetime, 8),
}
"""The parts of the contract that need whole graphs, each with its number of graphs."""
