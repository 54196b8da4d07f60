"""Finding room in SRAM for a part's tensors, and cutting a partition where there is none."""

from collections.abc import Iterator
from typing import Final

from attrs import frozen

from nnplug_spec import Activation, Node, SubgraphView, Tensor
from sample_npu.simulator.commands import CHANNEL
from sample_npu.simulator.heap import Heap

_TABLE_BYTES: Final = 256


@frozen
class Stage:
    """Where one layer's tensors lie in SRAM while it runs."""

    node: Node
    addresses: dict[Tensor, int]
    """Where its operands and its output lie."""
    loads: list[Tensor]
    """The operands that are not there yet."""
    parameters: int
    """Where its weights or its table go."""


def operands(node: Node) -> tuple[Tensor, ...]:
    """The inputs that are feature maps, which is all but weights and biases."""
    return node.inputs[:1] if _is_weighted(node) else node.inputs


def stages(part: SubgraphView, capacity: int) -> list[Stage]:
    """Place as many of the part's layers as fit. A tensor stays until its last reader has run."""
    last_reader = {tensor: node for node in part.nodes for tensor in operands(node)}
    heap, placed = Heap(capacity), []
    resident: dict[Tensor, int] = {}
    for node in part.nodes:
        tensors = dict.fromkeys([*operands(node), node.output])
        loads = [t for t in tensors if t not in resident and t is not node.output]
        try:
            resident |= {t: heap.allocate(t.info.nbytes) for t in [*loads, node.output]}
            parameters = heap.allocate(size) if (size := _parameter_bytes(node)) else 0
        except MemoryError:
            break
        placed.append(Stage(node, {t: resident[t] for t in tensors}, loads, parameters))
        if size:
            heap.free(parameters)
        for tensor in tensors:
            if last_reader.get(tensor, node) is node:
                heap.free(resident.pop(tensor))
    return placed


def cut(partition: SubgraphView, capacity: int) -> Iterator[tuple[SubgraphView, bool]]:
    """Yield runs of layers, each with whether it fits. A run that does not fit has one layer.

    Neighbours in running order can always be one part: no path leaves them and comes back.
    """
    nodes = partition.nodes
    while nodes:
        part = partition.part(nodes)
        # A shorter part frees its tensors at other times, so it is placed again.
        while 0 < (fitting := len(stages(part, capacity))) < len(part.nodes):
            part = partition.part(nodes[:fitting])
        part = part if fitting else partition.part(nodes[:1])
        yield part, fitting > 0
        nodes = nodes[len(part.nodes) :]


def _is_weighted(node: Node) -> bool:
    return "weights" in (node.layer.input_names or ())


def _parameter_bytes(node: Node) -> int:
    if _is_weighted(node):
        _, weights, bias = node.inputs
        return bias.info.size * CHANNEL.itemsize + weights.info.nbytes
    return _TABLE_BYTES if isinstance(node.layer, Activation) else 0
