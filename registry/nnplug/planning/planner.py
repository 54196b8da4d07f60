"""From placed layers to a plan.

In order: a factory for each tensor, views and in-place layers, the network's inputs and outputs
(its *ends*), the steps of a run, and the arenas.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence, Set

from nnplug.plan.blueprint import Blueprint, Edge, PlannedLayer
from nnplug.plan.routes import End, Route, Slot
from nnplug.plan.steps import Copy, Execute, Map, Step, Unmap
from nnplug.planning.capacity import budgets
from nnplug.planning.edges import Router
from nnplug.planning.ends import EndPlanner
from nnplug.planning.memory import plan_memory
from nnplug.planning.placement import Placement, members
from nnplug.planning.schedule import schedule
from nnplug.planning.settings import Settings
from nnplug.planning.views import share_storage
from nnplug.plugins.factory_registry import BackendFactories
from nnplug_spec import Cast, DataType, EdgeStrategy, Graph, Node, Tensor, TensorInfo, Transpose


def lay_out(placement: Placement, settings: Settings, own_names: Set[str]) -> Blueprint:
    """Return the plan. A layer whose name is not in `own_names` was added by the host."""
    placed, backends = placement.graph, placement.used
    switches = settings.optimizations
    registry = BackendFactories(backends)
    ids = {node: backend.id for node, backend in placement.backends.items()}
    router = Router(placed, ids, {b.id: b.preferences for b in backends}, registry, switches)
    routes = router.routes()
    storage, views = share_storage(placement, routes, registry, settings)
    inputs, outputs = EndPlanner(placement, routes, storage, registry, settings).plan()
    steps = schedule(placement, routes, storage, views, registry)
    scratch = dict(_scratch(placement, views, router))
    uses = _uses(steps, inputs, outputs, routes, scratch)
    layers = tuple(_layers(placement, views, own_names))
    memory = plan_memory(uses, storage, registry, reuse=switches.reuse)
    return Blueprint(
        graph=placed,
        layers=layers,
        edges=tuple(_edges(placed, layers, routes)),
        inputs=inputs,
        outputs=outputs,
        routes=routes,
        scratch=scratch,
        storage=storage,
        steps=steps,
        memory=memory,
        budgets=tuple(budgets(placement, memory, registry)),
        owner=placement.owner,
    )


def _scratch(placement: Placement, views: Set[Node], router: Router) -> Iterator[tuple[Node, Slot]]:
    for node in placement.graph.nodes:
        backend = placement.backends[node]
        with backend.guard("scratch_bytes", node):
            size = 0 if node in views else operator.index(backend.instance.scratch_bytes(node))
        if size > 0:
            tensor = Tensor(f"{node.name}/scratch", TensorInfo([size], DataType.UNSIGNED8))
            yield node, router.working_slot(tensor, backend.id)


def _uses(
    steps: Sequence[Step],
    inputs: Sequence[End],
    outputs: Sequence[End],
    routes: Mapping[Tensor, Route],
    scratch: Mapping[Node, Slot],
) -> Iterator[tuple[Slot, int]]:
    yield from ((end.slot, 0) for end in inputs if end.slot)
    lasting = [*outputs, *(end for end in inputs if end.is_resident)]
    yield from ((end.slot, len(steps)) for end in lasting if end.slot)
    for index, step in enumerate(steps):
        if isinstance(step, Copy):
            yield from ((step.source, index), (step.target, index))
        elif isinstance(step, Map | Unmap):
            # Either may write the bytes, so they must not be another tensor's at the time.
            yield step.slot, index
        elif isinstance(step, Execute):
            node = step.node
            for tensor in node.inputs:
                if not tensor.is_constant:
                    yield routes[tensor].reads[step.backend].slot, index
            yield from ((routes[tensor].home, index) for tensor in node.outputs)
            if node in scratch:
                yield scratch[node], index


def _layers(placement: Placement, views: Set[Node], own_names: Set[str]) -> Iterator[PlannedLayer]:
    for whole in placement.graph.nodes:
        backend = placement.backends[whole].id
        for node in members(whole):
            declined = placement.declined.get(node.name, {})
            yield PlannedLayer(
                node=node,
                backend=backend,
                declined={id: reason for id, reason in declined.items() if id != backend},
                runs_as=whole,
                is_view=whole in views,
                is_conversion=isinstance(node.layer, Transpose | Cast)
                and node.name not in own_names,
                note=placement.notes.get(node.name),
            )


def _edges(
    graph: Graph, layers: Sequence[PlannedLayer], routes: Mapping[Tensor, Route]
) -> Iterator[Edge]:
    direct = EdgeStrategy.DIRECT_COMPATIBILITY
    writer = {tensor: layer.name for layer in layers for tensor in layer.node.outputs}
    copied: set[Slot] = set()
    for layer in layers:
        for tensor in dict.fromkeys(t for t in layer.node.inputs if not t.is_constant):
            # A tensor inside a substitute has no route: the host gives it no handle.
            read = routes[tensor].reads.get(layer.backend) if tensor in routes else None
            strategy = direct if read is None or read.slot in copied else read.strategy
            if read and strategy is EdgeStrategy.COPY_TO_TARGET:
                copied.add(read.slot)
            yield Edge(writer.get(tensor, tensor.name), layer.name, tensor, strategy)
    for name, tensor in graph.outputs.items():
        if not tensor.is_constant:
            yield Edge(writer.get(tensor, tensor.name), name, tensor, direct)
