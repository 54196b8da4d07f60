"""Dividing one of Dynamo's graphs into what a network computes and an epilogue in PyTorch.

A network's results are fresh, contiguous arrays. The code after a graph break may rely on more: on
an output's strides, or on its being a view of an input or of another output. The epilogue restores
those, and works out the outputs that are not tensors.
"""

import collections
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from nnplug.errors import ModelError


@frozen
class Split:
    """The two parts of a graph."""

    body: GraphModule
    """Takes the graph's arguments, and returns a flat tuple of results."""
    dtypes: Sequence[torch.dtype]
    """The type of each result."""
    devices: Sequence[torch.device | None]
    """The device of each result, or None for the CPU."""
    epilogue: Callable[..., Any]
    """Takes the graph's arguments and then the results, and returns the graph's outputs."""
    replays: bool
    """Whether the epilogue repeats any of the graph's operations on tensors."""


def example(node: Node) -> Any:
    """Return the fake tensor, symbolic number or container that Dynamo traced the node with."""
    return node.meta.get("example_value")


def split(module: GraphModule) -> Split:
    """Divide a graph, or raise `ModelError` if its inputs or outputs rule a network out."""
    nodes = list(module.graph.nodes)
    arguments = [node for node in nodes if node.op == "placeholder"]
    output = module.graph.output_node()
    for node in arguments + output.all_input_nodes:
        for tensor in _tensors(node):
            _require_plain(node.name, tensor)
    aliases = _Aliases(nodes, arguments + output.all_input_nodes)

    # A graph may end with autograd switched, which only PyTorch can do.
    switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
    wanted = {*output.all_input_nodes, *switches}
    computed: list[Node] = []
    for node in reversed(nodes):
        if node in wanted and node.op != "placeholder":
            if (original := aliases.original(node)) is not node:
                wanted.add(original)
            elif isinstance(example(node), torch.Tensor) and not aliases.is_shared_view(node):
                computed.insert(0, node)
            else:
                wanted.update(node.all_input_nodes)

    body, in_body = Graph(), dict[Node, Node]()
    for node in nodes:
        if node is not output and node not in switches:
            in_body[node] = body.node_copy(node, in_body.__getitem__)
    body.output(tuple(_permuted(in_body[node], _memory_order(node)) for node in computed))

    epilogue = Graph()
    copies = {node: epilogue.placeholder(node.name) for node in arguments + computed}
    replays = False
    for node in nodes:
        if node in computed:
            order = _memory_order(node)
            copies[node] = _permuted(copies[node], [order.index(axis) for axis in sorted(order)])
        elif node in wanted and node not in copies:
            if (original := aliases.original(node)) is not node:
                copies[node] = copies[original]
            else:
                copies[node] = epilogue.node_copy(node, copies.__getitem__)
                replays |= any(map(_tensors, node.all_input_nodes))
    epilogue.node_copy(output, copies.__getitem__)

    if any(t.requires_grad for node in computed for t in _tensors(node)):
        raise ModelError(
            "its outputs need gradients, and nnplug only runs inference. Call the module under "
            "torch.no_grad()."
        )
    results = [example(node) for node in computed]
    return Split(
        body=GraphModule(module, body),
        dtypes=[tensor.dtype for tensor in results],
        devices=[None if tensor.device.type == "cpu" else tensor.device for tensor in results],
        epilogue=GraphModule(module, epilogue).forward,
        replays=replays,
    )


class _Aliases:
    """Which nodes share memory, as their fake tensors show."""

    def __init__(self, nodes: Sequence[Node], ends: Sequence[Node]) -> None:
        self._originals: dict[int, Node] = {}
        self._allocators: dict[Hashable, Node] = {}
        for node in nodes:
            if isinstance(example(node), torch.Tensor):
                self._originals.setdefault(id(example(node)), node)
            for storage in _storages(node):
                self._allocators.setdefault(storage, node)
        self._holders = collections.Counter(s for node in ends for s in _storages(node))

    def original(self, node: Node) -> Node:
        """The first node to give this very tensor. An operation in place returns its operand."""
        return self._originals.get(id(example(node)), node)

    def is_shared_view(self, node: Node) -> bool:
        """Whether the node is a view of memory that several inputs and outputs hold."""
        for storage in _storages(node):
            allocator = self._allocators[storage]
            is_unpacked = (
                node.target is operator.getitem
                and node.args[0] is allocator
                and not isinstance(example(allocator), torch.Tensor)
            )
            if self._holders[storage] > 1 and allocator is not node and not is_unpacked:
                return True
        return False


def _tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def _storages(node: Node) -> list[Hashable]:
    dense = (tensor for tensor in _tensors(node) if tensor.layout is torch.strided)
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in dense]


def _require_plain(name: str, tensor: torch.Tensor) -> None:
    is_plain = isinstance(tensor, torch._subclasses.FakeTensor) and not tensor.is_nested
    if not is_plain or tensor.layout is not torch.strided or tensor.device.type == "meta":
        raise ModelError(f"{name} is not a plain, dense tensor with data.")
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize == 1):
        raise ModelError(f"{name} is of the type {tensor.dtype}, which a network cannot be given.")


def _memory_order(node: Node) -> list[int]:
    """The node's axes, from the outermost in memory to the innermost."""
    tensor = example(node)
    # Comparing symbolic strides would add guards to Dynamo's graph, so this goes by their examples.
    shape, strides = (
        [n if isinstance(n, int) else n.node.hint for n in numbers]
        for numbers in (tensor.shape, tensor.stride())
    )
    order = list(range(len(shape)))
    if None not in strides:
        places = [axis for axis in order if shape[axis] != 1 and strides[axis]]
        for place, axis in zip(places, sorted(places, key=lambda a: -strides[a]), strict=True):
            order[place] = axis
    return order


def _permuted(node: Node, order: list[int]) -> Node:
    return node if order == sorted(order) else node.graph.call_method("permute", (node, order))
