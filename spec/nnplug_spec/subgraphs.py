"""Taking several layers at once: declared fusions, and whole partitions."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from attrs import define, field, frozen

from nnplug_spec.errors import DeclarationError, LayerValidationError
from nnplug_spec.graph import Graph, Node, Tensor, as_nodes
from nnplug_spec.layers.base import Infos, Layer, require
from nnplug_spec.memory import IDeviceResource
from nnplug_spec.support import Declined, Supports
from nnplug_spec.tensors import TensorInfo


@frozen(eq=False, repr=False)
class SubgraphView:
    """Some nodes of a graph, in running order, with the tensors that cross their boundary.

    `inputs` come in order of first use and leave out constants, whose values the nodes carry.
    `outputs` come in order of writing: all that is read outside, or leaves the network.
    """

    nodes: tuple[Node, ...] = field(converter=as_nodes)
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, graph: Graph, nodes: Iterable[Node]) -> Self:
        """Work out the boundary of these nodes, which must come in running order."""
        inside = dict.fromkeys(nodes)
        read = dict.fromkeys(tensor for node in inside for tensor in node.inputs)
        inputs = [t for t in read if not t.is_constant and graph.producer(t) not in inside]
        outputs = [
            tensor
            for node in inside
            for tensor in node.outputs
            if graph.is_output(tensor) or any(n not in inside for n in graph.consumers(tensor))
        ]
        return cls(inside, tuple(inputs), tuple(outputs))

    def part(self, nodes: Iterable[Node]) -> Self:
        """Return the view of some of these nodes, given in any order."""
        wanted = set(nodes)
        if strangers := wanted.difference(self.nodes):
            raise LayerValidationError(f"{strangers.pop()} is not in this subgraph")
        rest = {tensor for node in self.nodes if node not in wanted for tensor in node.inputs}
        rest.update(self.outputs)
        inside = [node for node in self.nodes if node in wanted]
        written = dict.fromkeys(tensor for node in inside for tensor in node.outputs)
        read = dict.fromkeys(tensor for node in inside for tensor in node.inputs)
        inputs = tuple(t for t in read if not t.is_constant and t not in written)
        return type(self)(inside, inputs, tuple(t for t in written if t in rest))

    def without(self, nodes: Iterable[Node]) -> list[Self]:
        """Return the other nodes as a few parts, in running order, that can each be substituted.

        One part would not do if a path left it, through one of `nodes`, and came back.
        """
        left_out = set(self.part(nodes).nodes)
        first_reader: dict[Tensor, int] = {}  # The first part that may read each tensor.
        in_a_part: set[Tensor] = set()
        parts: dict[int, list[Node]] = {}
        for node in self.nodes:
            # What a left-out node makes of a part's tensor can only go to a later part.
            waits = in_a_part if node in left_out else ()
            index = max((first_reader.get(t, 0) + (t in waits) for t in node.inputs), default=0)
            first_reader |= dict.fromkeys(node.outputs, index)
            if node not in left_out:
                parts.setdefault(index, []).append(node)
                in_a_part.update(node.outputs)
        return [self.part(parts[index]) for index in sorted(parts)]

    def __repr__(self) -> str:
        return f"<subgraph of {len(self.nodes)} layers>"


@frozen(kw_only=True, eq=False)
class _Substitute(Layer):
    input_names = None
    requantizes = False

    subgraph: SubgraphView
    """The layers that it stands for."""

    # What `Layer` would pass on compares no field, and so would call any two equal.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, *inputs: TensorInfo) -> Infos:
        expected = tuple(tensor.info for tensor in self.subgraph.inputs)
        require(inputs == expected, "its inputs are not those of the layers that it replaces")
        return tuple(tensor.info for tensor in self.subgraph.outputs)


@frozen(kw_only=True, eq=False)
class Fused(_Substitute):
    """The layers, in `subgraph`, that matched the backend's `Fusion` called `pattern`."""

    pattern: str


@frozen(kw_only=True, eq=False)
class PreCompiled(_Substitute):
    """The layers in `subgraph`, with whatever the backend compiled them to as `payload`.

    A caller may keep the plan, and so the payload, after the backend has closed. Let it be plain
    data that `WorkloadInfo.shared` loads on the device, or else an `IDeviceResource`.
    """

    payload: Any


@frozen
class Maybe:
    """A step of a `Fusion` that a match may leave out."""

    rule: Supports


@frozen(init=False)
class Fusion:
    """A chain of layers that the backend runs as one workload, whose layer is `Fused`.

    Each step reads the output of the step before, as any of its inputs. A match has at least two
    layers. The host refuses one whose inner tensors are read anywhere else. The first declared
    fusion that matches wins. A fused workload gets dense tensors that share no bytes, whatever its
    rules say of `strided` and `in_place`.
    """

    name: str
    steps: tuple[Supports | Maybe, ...]

    def __init__(self, name: str, *steps: Supports | Maybe) -> None:
        if not isinstance(name, str):
            raise DeclarationError('a fusion\'s name comes first: Fusion("name", rule, rule).')
        rules = [step.rule if isinstance(step, Maybe) else step for step in steps]
        if len(rules) < 2 or not all(isinstance(rule, Supports) for rule in rules):
            raise DeclarationError(f'the fusion "{name}" needs two or more Supports rules.')
        self.__attrs_init__(name, steps)


@frozen
class Substitution:
    """A part of a partition, and the graph that runs in its stead. Boundaries pair by position."""

    part: SubgraphView
    replacement: Graph


@frozen
class FailedPart:
    """A part of a partition that the backend cannot run after all."""

    part: SubgraphView
    reason: str


@define
class OptimizationViews:
    """A backend's answer about a partition. Each layer must be in exactly one part.

    The methods return the answer itself, so calls chain.
    """

    substitutions: list[Substitution] = field(factory=list)
    failed: list[FailedPart] = field(factory=list)
    untouched: list[SubgraphView] = field(factory=list)

    def add_precompiled(self, part: SubgraphView, payload: object) -> Self:
        """Run the part as one workload, whose layer is `PreCompiled` with this payload."""
        inputs = [Tensor(f"input {i}", tensor.info) for i, tensor in enumerate(part.inputs)]
        outputs = [Tensor(f"output {i}", tensor.info) for i, tensor in enumerate(part.outputs)]
        layer = PreCompiled(subgraph=part, payload=payload)
        node = Node(part.nodes[0].name, layer, inputs, outputs, part.nodes[0].origin)
        return self.add_substitution(part, Graph([node], inputs, {t.name: t for t in outputs}))

    def add_substitution(self, part: SubgraphView, replacement: Graph) -> Self:
        """Run other layers, all on this backend, in the part's stead."""
        self.substitutions.append(Substitution(part, replacement))
        return self

    def add_failed(self, part: SubgraphView, reason: str) -> Self:
        """Give the part back. Its layers, unfused, go to the backends that come after this one."""
        self.failed.append(FailedPart(part, reason))
        return self

    def add_untouched(self, part: SubgraphView) -> Self:
        """Run the part layer by layer."""
        self.untouched.append(part)
        return self


def precompile(
    subgraph: SubgraphView, build: Callable[[SubgraphView], object]
) -> OptimizationViews:
    """Answer `optimize_subgraph_view` for an engine that may refuse some of a partition.

    `build` returns a part's payload, or `Declined(reason)`. A declined part is halved until single
    layers are found at fault. Only those are given back, and the rest is built in as few parts as
    will do. Return a new `IDeviceResource` from each call, since those that go unused are released.
    """
    results: dict[tuple[Node, ...], object] = {}

    def pieces(part: SubgraphView) -> Iterator[SubgraphView]:
        if part.nodes not in results:
            results[part.nodes] = build(part)
        if isinstance(results[part.nodes], Declined) and (half := len(part.nodes) // 2):
            # No path leaves a stretch of the running order and comes back into it.
            yield from pieces(part.part(part.nodes[:half]))
            yield from pieces(part.part(part.nodes[half:]))
        else:
            yield part

    views = OptimizationViews()
    try:
        refused = [part for part in pieces(subgraph) if isinstance(results[part.nodes], Declined)]
        rest = subgraph.without(node for part in refused for node in part.nodes)
        for part in (*refused, *(piece for whole in rest for piece in pieces(whole))):
            if isinstance(result := results.pop(part.nodes), Declined):
                views.add_failed(part, result.reason)
            else:
                views.add_precompiled(part, result)
    finally:
        for unused in results.values():
            if isinstance(unused, IDeviceResource):
                unused.release()
    return views
