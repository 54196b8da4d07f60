"""Summaries of a plan, which both the terminal and the web page show."""

from collections import Counter
from collections.abc import Iterator, Mapping

from attrs import frozen

from nnplug.graphs.work import count_operations
from nnplug.plan.blueprint import Blueprint, PlannedLayer
from nnplug_spec import LEGACY_FACTORY_ID, EdgeStrategy, Fused, Tensor


@frozen
class Share:
    """How much of a plan one backend has."""

    id: str
    layers: int
    operations: int
    """The arithmetic of its layers, as `nnplug coverage` counts it."""
    workloads: int
    """What it executes in a run: fewer than its layers where they are fused, compiled or views."""
    partitions: int
    """How many times a run switches to this backend."""


@frozen
class Crossing:
    """A tensor that one backend hands to another, however many layers read it there."""

    tensor: Tensor
    source: str
    target: str
    writer: str
    """The name of the layer that writes it, or of the network's input."""
    strategy: EdgeStrategy

    @property
    def is_copy(self) -> bool:
        """Whether bytes move."""
        return self.strategy is EdgeStrategy.COPY_TO_TARGET


def shares(plan: Blueprint) -> list[Share]:
    """Return each backend's share, in order of first use."""
    ids = [layer.backend for layer in plan.layers]
    layers = Counter(ids)
    executed = {layer.runs_as: layer.backend for layer in plan.layers if not layer.is_view}
    workloads = Counter(executed.values())
    visits = Counter(id for before, id in zip([None, *ids], ids, strict=False) if before != id)
    operations: Counter[str] = Counter()
    for layer in plan.layers:
        operations[layer.backend] += count_operations(layer.node)
    return [Share(id, layers[id], operations[id], workloads[id], visits[id]) for id in layers]


def crossings(plan: Blueprint) -> list[Crossing]:
    """Return the hand-overs between backends, in running order."""
    found: dict[tuple[Tensor, str], Crossing] = {}
    copied = set()
    writers = {tensor: layer.name for layer in plan.layers for tensor in layer.node.outputs}
    for layer in plan.layers:
        for tensor in layer.node.inputs:
            route = plan.routes.get(tensor)
            if route is None or (tensor, layer.backend) in found:
                continue
            read = route.reads.get(layer.backend)
            if read is None or route.home.backend == layer.backend:
                continue
            # Backends with a factory in common share one copy.
            is_shared = read.strategy is EdgeStrategy.COPY_TO_TARGET and read.slot in copied
            strategy = EdgeStrategy.DIRECT_COMPATIBILITY if is_shared else read.strategy
            copied.add(read.slot)
            source, writer = route.home.backend, writers.get(tensor, tensor.name)
            found[tensor, layer.backend] = Crossing(tensor, source, layer.backend, writer, strategy)
    return list(found.values())


def refusals(plan: Blueprint) -> Mapping[tuple[str, str], list[PlannedLayer]]:
    """Group the declined layers by backend and reason."""
    groups: dict[tuple[str, str], list[PlannedLayer]] = {}
    for layer in plan.layers:
        for refusal in layer.declined.items():
            groups.setdefault(refusal, []).append(layer)
    return groups


def factories(plan: Blueprint) -> Iterator[tuple[str, int]]:
    """Yield each factory that has slots, with their number."""
    slots = [slot for route in plan.routes.values() for slot in route.slots]
    yield from Counter(
        f"{slot.factory} ({slot.backend})" if slot.factory == LEGACY_FACTORY_ID else slot.factory
        for slot in slots
    ).items()


def role(layer: PlannedLayer) -> str:
    """One word for a layer that has no workload of its own, or that the host added."""
    if layer.runs_as is not layer.node:
        return "fused" if isinstance(layer.runs_as.layer, Fused) else "compiled"
    if layer.is_view:
        return "view"
    return "added" if layer.is_conversion else ""


def spelt(tensor: Tensor) -> str:
    """A tensor's type and shape, such as `float32[1, 8]`. `q` marks a quantized type."""
    lengths = ", ".join("?" if length < 0 else str(length) for length in tensor.shape)
    return f"{'q' if tensor.dtype.is_quantized else ''}{tensor.dtype.numpy}[{lengths}]"
