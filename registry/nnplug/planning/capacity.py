"""Making a plan fit the memory that its factories state, by splitting partitions or moving layers.

Each round looks at one factory that is too small, and restricts the next placement. The layers to
move are those that free enough bytes for the least arithmetic.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from nnplug.errors import PlanningError
from nnplug.graphs.work import count_operations
from nnplug.plan.arenas import Budget, MemoryPlan
from nnplug.plan.blueprint import Blueprint
from nnplug.plan.steps import Execute
from nnplug.planning.packing import round_up
from nnplug.planning.placement import Placement, members
from nnplug.planning.restrictions import Restrictions
from nnplug.plugins.factory_registry import BackendFactories
from nnplug.plugins.version_gate import member_of
from nnplug_spec import FactoryId, Node, Tensor

_LEVELS_TRIED: Final = 32


def budgets(placement: Placement, memory: MemoryPlan, registry: BackendFactories) -> list[Budget]:
    """Return what the plan needs of each factory that states a limit."""
    found = []
    for factory in registry.factories:
        total, largest = registry.limits(factory.id)
        if (total, largest) == (math.inf, math.inf):
            continue
        blocks = [arena.size for arena in memory.arenas if arena.factory == factory.id]
        blocks += [s.tensor.info.nbytes for s in memory.unpooled if s.factory == factory.id]
        weights = _weights(placement, factory.id, registry)
        found.append(
            Budget(
                factory=factory.id,
                backend=registry.owner(factory.id).id,
                total=total,
                largest_block=largest,
                working=sum(round_up(max(size, 1), factory.alignment) for size in blocks),
                weights={key: round_up(size, factory.alignment) for key, size in weights},
            )
        )
    return found


def restrict(plan: Blueprint, placement: Placement, restrictions: Restrictions) -> bool:
    """Add restrictions that bring the plan nearer to fitting. Return False if it fits already."""
    for budget in plan.budgets:
        shortage = _Shortage(plan, placement, budget, restrictions)
        before = restrictions.count
        if problem := shortage.remove_large_blocks() or shortage.remove_excess():
            if restrictions.count == before:
                raise PlanningError(f"{problem}, and no layer can be moved to make room.")
            return True
    return False


def _weights(
    placement: Placement, factory: FactoryId, registry: BackendFactories
) -> Iterator[tuple[Tensor | Node, int]]:
    for node in placement.graph.nodes:
        backend = placement.backends[node]
        if (home := registry.for_constants(backend)) is None or home.id != factory:
            continue
        with backend.guard("weight_bytes", node):
            version = backend.declaration.api_version
            stated = member_of(backend.instance, "weight_bytes", version)(node)
            size = None if stated is None else max(operator.index(stated), 0)
        if size is None:
            yield from ((t, t.info.nbytes) for t in _constants(*members(node)))
        else:
            yield node, size


def _constants(*layers: Node) -> set[Tensor]:
    return {tensor for layer in layers for tensor in layer.inputs if tensor.is_constant}


class _Shortage:
    """One factory's part in a plan. Its methods return the problem, if they found one."""

    def __init__(
        self, plan: Blueprint, placement: Placement, budget: Budget, restrictions: Restrictions
    ) -> None:
        self._plan = plan
        self._placement = placement
        self._budget = budget
        self._restrictions = restrictions
        self._touched: dict[Node, dict[Tensor, int]] = {}
        """For each node that uses this memory, the size of each of its tensors there."""
        for route in plan.routes.values():
            for slot in route.slots:
                if slot.factory == plan.storage.root(slot).factory == budget.factory:
                    for node in route.users(slot):
                        self._touched.setdefault(node, {})[slot.tensor] = slot.tensor.info.nbytes
        self._scratch = {
            node: slot.tensor.info.nbytes
            for node, slot in plan.scratch.items()
            if slot.factory == budget.factory
        }

    def remove_large_blocks(self) -> str | None:
        """Move the layers that need a single block which the factory cannot give."""
        budget, problem = self._budget, None
        most = min(budget.largest_block, budget.total)
        for node in self._plan.graph.nodes:
            tensors = [*self._touched.get(node, {}).items()]
            tensors += [(t, budget.weights.get(t, 0)) for t in _constants(*members(node))]
            for tensor, size in [*tensors, (None, self._scratch.get(node, 0))]:
                if size > most:
                    problem = (
                        f"it needs a block of {size:,} bytes, and the largest that "
                        f"{budget.factory} gives is {most:,}"
                    )
                    layers = self._layers_at(node, tensor) if tensor else self._split_or_all(node)
                    self._move(dict.fromkeys(layers, node), problem)
        return problem

    def remove_excess(self) -> str | None:
        """Lower the peak of working memory, or move weights, or both: whichever loses least."""
        budget = self._budget
        if budget.needed <= budget.total:
            return None
        problem = (
            f"with it the plan needs {budget.needed:,} bytes of {budget.factory} "
            f"({budget.working:,} to work in, {budget.needed - budget.working:,} of weights), "
            f"which has {budget.total:,}"
        )
        pressure, weights = self._pressure(), self._weights_by_layer()
        homes = {layer: node for node in self._plan.graph.nodes for layer in members(node)}
        by_worth = sorted(weights, key=lambda layer: self._loss([layer]) / weights[layer])
        levels = sorted({0, *pressure.values()}, reverse=True)
        options = []
        for level in [*levels[:: len(levels) // _LEVELS_TRIED + 1], 0]:
            crowded = [node for node, live in pressure.items() if live > level]
            layers = {layer: None for node in crowded for layer in self._to_relieve(node)}
            working = budget.working * level / levels[0] if levels[0] else 0
            excess = working + sum(n for each, n in weights.items() if each not in layers)
            excess -= budget.total
            for layer in by_worth:
                if layer not in layers and (excess > 0 or not layers):
                    layers[layer] = None
                    excess -= weights[layer]
            if layers:
                options.append(((excess > 0, self._loss([*layers])), crowded, layers))
        if options:
            _, crowded, layers = min(options, key=operator.itemgetter(0))
            if not [node for node in crowded if node in self._scratch and self._split(node)]:
                self._move({layer: homes[layer] for layer in layers}, problem)
        return problem

    def _pressure(self) -> dict[Node, int]:
        """The most bytes live in each node's step, or in the copies that lead up to it."""
        steps, memory = self._plan.steps, self._plan.memory
        changes = [0] * (len(steps) + 2)
        for arena in (arena for arena in memory.arenas if arena.factory == self._budget.factory):
            for block in arena.blocks.values():
                changes[block.start] += block.size
                changes[block.end + 1] -= block.size
        pressure: dict[Node, int] = {}
        peak = 0
        for step, live in zip(steps, itertools.accumulate(changes), strict=False):
            peak = max(peak, live)
            node = step.node if isinstance(step, Execute) else None
            if node and (node in self._touched or node in self._scratch):
                # Handles that allocate for themselves are in no arena.
                pressure[node], peak = peak or sum(self._touched.get(node, {}).values()), 0
        return pressure

    def _weights_by_layer(self) -> dict[Node, float]:
        """Share a constant among its readers, and a node's stated bytes among its layers."""
        stated, shares = self._budget.weights, dict[Node, float]()
        nodes = [n for n in self._plan.graph.nodes if n in self._touched or n in stated]
        readers = Counter(t for n in nodes for layer in members(n) for t in _constants(layer))
        for node in nodes:
            sizes = {m: 1 + sum(t.info.nbytes for t in _constants(m)) for m in members(node)}
            for layer, size in sizes.items():
                own = sum(stated.get(tensor, 0) / readers[tensor] for tensor in _constants(layer))
                shares[layer] = own + stated.get(node, 0) * size / sum(sizes.values())
        return {layer: share for layer, share in shares.items() if share}

    def _to_relieve(self, node: Node) -> list[Node]:
        """The layers of a node to move, so that less is live while it runs."""
        touched = self._touched.get(node)
        if node in self._scratch or not touched:
            return list(members(node))
        return self._layers_at(node, max(touched, key=touched.__getitem__))

    def _layers_at(self, node: Node, tensor: Tensor) -> list[Node]:
        layers = list(members(node))
        return [layer for layer in layers if tensor in layer.inputs + layer.outputs] or layers

    def _split_or_all(self, node: Node) -> list[Node]:
        return [] if self._split(node) else list(members(node))

    def _split(self, node: Node) -> bool:
        """Halve a compiled part, whose scratch may then shrink. Return whether that is new."""
        layers, cuts = self._placement.sources.get(node, ()), self._restrictions.cuts
        if len(layers) < 2 or (middle := layers[len(layers) // 2].name) in cuts:
            return False
        cuts.add(middle)
        return True

    def _loss(self, layers: Sequence[Node]) -> float:
        if any(layer.name in self._placement.immovable for layer in layers):
            return math.inf
        return sum(count_operations(layer) + 1 for layer in layers)

    def _move(self, homes: Mapping[Node, Node], reason: str) -> None:
        """Close to these layers the backend of the node that runs each."""
        for layer, node in homes.items():
            sources = [m for each in self._placement.sources.get(node, ()) for m in members(each)]
            # A layer that its backend wrote stands for all that it replaced.
            for moved in [layer] if layer in sources or not sources else sources:
                self._restrictions.exclude(moved.name, self._placement.backends[node], reason)
