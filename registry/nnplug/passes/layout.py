"""Giving each spatial layer the layout that its backend wants, with the fewest transposes.

Tensors that differ only by transposes are one *value* in several orders. A value costs one
transpose for each order in which it is needed, beyond the one in which it is written. Spatial
layers say which of a value's orders is NHWC and which NCHW, and that knowledge spreads through the
layers that can work in either. Choosing for those layers is then a minimum cut. Last, all the
model's own transposes are forgotten, and those still needed are written anew.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Set
from typing import Final, TypeAlias

from attrs import evolve, frozen

from nnplug.graphs.names import Names
from nnplug.passes.editing import inverse, permuted, reading
from nnplug.passes.mincut import Penalty, cheapest_sides
from nnplug.passes.reordering import (
    RANK,
    TOWARDS,
    Reordered,
    full_shape,
    other,
    reordered,
    reordered_tensor,
)
from nnplug_spec import (
    DataLayout,
    Graph,
    Layer,
    Node,
    Reshape,
    Shape,
    SpatialLayer,
    Tensor,
    Transpose,
)

_Form: TypeAlias = tuple[Tensor, Shape]
"""A value, known by the tensor that first holds it, and an order of that tensor's axes."""

_AS_IS: Final = tuple(range(RANK))


def with_layout(node: Node, layout: DataLayout) -> Node:
    """Return the same spatial layer in this layout, on tensors of its own, for asking a backend."""
    layer = node.layer
    if not isinstance(layer, SpatialLayer) or layer.data_layout is layout:
        return node
    image, output = (reordered_tensor(t, TOWARDS[layout]) for t in (node.inputs[0], node.output))
    layer = evolve(layer, data_layout=layout)
    return evolve(node, layer=layer, inputs=(image, *node.inputs[1:]), outputs=[output])


def adapt_layouts(
    graph: Graph, wanted: Mapping[Node, DataLayout], frozen: Set[Node] = frozenset()
) -> Graph:
    """Put each spatial node of `wanted` in its layout. Nodes in `frozen` stay the same objects."""
    values = _Values(graph, frozen)
    required = {}
    for node, layout in wanted.items():
        layer = node.layer
        if (
            isinstance(layer, SpatialLayer)
            and layer.data_layout is not layout
            and node not in frozen
        ):
            required[node] = _Move(layout, Reordered(evolve(layer, data_layout=layout)))
    if not required and not values.transposes:
        return graph
    optional = _optional_moves(graph, values, frozen)
    present = [move.layout is DataLayout.NCHW for move in optional.values()]
    sides = cheapest_sides(present, _penalties(graph, values, required, optional))
    chosen = {
        node: move
        for (node, move), before, after in zip(optional.items(), present, sides, strict=True)
        if before != after
    }
    return _Writer(graph, values, frozen).write(required | chosen)


@frozen
class _Move:
    """A node's change to `layout`."""

    layout: DataLayout
    result: Reordered

    def follows(self, node: Node) -> list[bool]:
        """For each input and then each output, whether its order changes."""
        inputs = set(self.result.inputs)
        outputs = [self.result.outputs_follow] * len(node.outputs)
        return [index in inputs for index in range(len(node.inputs))] + outputs


class _Values:
    """Maps each tensor to the value that it is a transpose of."""

    def __init__(self, graph: Graph, frozen: Set[Node]) -> None:
        self.transposes: set[Node] = set()
        self._forms: dict[Tensor, _Form] = {}
        for node in graph.nodes:
            if isinstance(node.layer, Transpose) and node not in frozen:
                source = node.inputs[0]
                if source.info.rank == RANK and not source.is_constant:
                    self.transposes.add(node)
                    self._forms[node.output] = self.form(source, node.layer.permutation)

    def form(self, tensor: Tensor, then: Shape = _AS_IS) -> _Form:
        """The form that the tensor has, or would have after one more transpose."""
        root, order = self._forms.get(tensor, (tensor, _AS_IS))
        return root, permuted(order, then)

    def forms(self, node: Node, move: _Move | None) -> list[_Form]:
        """The form of each input and then each output, once the node has made the move."""
        tensors = node.inputs + node.outputs
        if move is None:
            return list(map(self.form, tensors))
        return [
            self.form(tensor, TOWARDS[move.layout] if follows else _AS_IS)
            for tensor, follows in zip(tensors, move.follows(node), strict=True)
        ]


def _optional_moves(graph: Graph, values: _Values, frozen: Set[Node]) -> dict[Node, _Move]:
    """Find the layers, connected to spatial ones, that could run in either layout."""
    touching: defaultdict[_Form, list[Node]] = defaultdict(list)
    known: deque[tuple[Tensor, DataLayout]] = deque()
    for node in graph.nodes:
        if isinstance(node.layer, SpatialLayer):
            known += [(tensor, node.layer.data_layout) for tensor in (node.inputs[0], node.output)]
        elif node not in frozen:
            for tensor in node.inputs + node.outputs:
                if tensor.info.rank == RANK and not tensor.is_constant:
                    touching[values.form(tensor)].append(node)
    moves: dict[Node, _Move] = {}
    while known:
        tensor, layout = known.popleft()
        for now, then in (layout, _AS_IS), (other(layout), TOWARDS[other(layout)]):
            for node in touching.pop(values.form(tensor, then), ()):
                if node not in moves and (result := reordered(node, other(now))):
                    moves[node] = move = _Move(other(now), result)
                    ports = zip(node.inputs + node.outputs, move.follows(node), strict=True)
                    known += [(t, now) for t, follows in ports if follows and t.info.rank == RANK]
    return moves


def _penalties(
    graph: Graph, values: _Values, required: Mapping[Node, _Move], optional: Mapping[Node, _Move]
) -> list[Penalty]:
    """Price each form that only optional choices ask for. True stands for NHWC.

    The count of transposes decides, then their bytes, then the count of reshapes. Last, an
    elementwise layer stays with the spatial layer before it, so that the two can be fused.
    """
    certain = set(map(values.form, (*graph.inputs, *graph.outputs.values())))
    for node in graph.nodes:
        if node not in optional and node not in values.transposes:
            certain.update(values.forms(node, required.get(node)))
    possible = [
        (form, side, item)
        for item, (node, move) in enumerate(optional.items())
        for side, choice in [
            (move.layout is DataLayout.NHWC, move),
            (move.layout is not DataLayout.NHWC, None),
        ]
        for form in values.forms(node, choice)
        if not form[0].is_constant
    ]
    per_byte = len(possible) + 1
    per_transpose = per_byte * (sum(form[0].info.nbytes for form, _, _ in possible) + 1)
    stored = set(map(_storage, certain))
    askers: defaultdict[tuple[_Form, bool, int], set[int]] = defaultdict(set)
    for form, side, item in possible:
        if form not in certain:
            askers[form, side, 1].add(item)
        if (storage := _storage(form)) not in stored:
            askers[storage, side, per_transpose + per_byte * form[0].info.nbytes].add(item)
    costs: Counter[tuple[bool, frozenset[int]]] = Counter()
    for (_, side, cost), items in askers.items():
        costs[side, frozenset(items)] += cost * (2 * len(optional) + 1)
    for item, node in enumerate(optional):
        for before in map(graph.producer, node.inputs[:2] if node.layer.elementwise else ()):
            if before and isinstance(before.layer, SpatialLayer):
                layout = required[before].layout if before in required else before.layer.data_layout
                costs[layout is not DataLayout.NHWC, frozenset([item])] += 1
    return [Penalty(cost, side, tuple(items)) for (side, items), cost in costs.items()]


def _storage(form: _Form) -> _Form:
    """Leave out axes of length 1: forms that are then equal are a mere reshape apart."""
    root, order = form
    shape = full_shape(root)
    if root.info.rank > RANK or root.info.is_dynamic:
        return form
    return root, tuple(axis for axis in order if shape[axis] != 1)


class _Writer:
    """Writes the graph again, making each form of a value when it is first read."""

    def __init__(self, graph: Graph, values: _Values, frozen: Set[Node]) -> None:
        self._graph, self._values, self._frozen = graph, values, frozen
        self._names = Names(graph.nodes)
        self._nodes: list[Node] = []
        self._made: defaultdict[Tensor, dict[Shape, Tensor]] = defaultdict(dict)
        self._written = set(graph.inputs)
        # Where the model already had a tensor for a form, using it keeps its readers unchanged.
        self._own = {
            values.form(node.output): node.output
            for node in reversed(graph.nodes)
            if node in values.transposes
        }

    def write(self, moves: Mapping[Node, _Move]) -> Graph:
        for tensor in self._graph.inputs:
            self._made[tensor][_AS_IS] = tensor
        for node in self._graph.nodes:
            if node not in self._values.transposes:
                self._write_node(node, moves.get(node))
        outputs = {}
        for name, tensor in self._graph.outputs.items():
            outputs[name] = self._read(self._values.form(tensor), self._graph.producer(tensor))
        if set(self._nodes) == set(self._graph.nodes):
            return self._graph
        return Graph(self._nodes, self._graph.inputs, outputs)

    def _write_node(self, node: Node, move: _Move | None) -> None:
        forms = self._values.forms(node, move)
        read, written = forms[: len(node.inputs)], forms[len(node.inputs) :]
        outputs = list(map(self._tensor, written))
        if node in self._frozen:
            for tensor, form in zip(node.inputs, read, strict=True):
                if not tensor.is_constant and tensor not in self._written:
                    self._convert(form, tensor, node)
        elif move is not None:
            inputs = [self._read(form, node) for form in read]
            node = evolve(node, layer=move.result.layer, inputs=inputs, outputs=outputs)
        elif isinstance(node.layer, Reshape) and not node.inputs[0].is_constant:
            node = reading(node, [self._stored_as(read[0]) or self._read(read[0], node)])
        else:
            node = reading(node, [self._read(form, node) for form in read])
        self._nodes.append(node)
        self._written.update(outputs)
        for (root, order), tensor in zip(written, outputs, strict=True):
            self._made[root][order] = tensor

    def _tensor(self, form: _Form) -> Tensor:
        root, order = form
        return root if order == _AS_IS else self._own.get(form) or reordered_tensor(root, order)

    def _read(self, form: _Form, reader: Node | None) -> Tensor:
        root, order = form
        made = self._made[root]
        if order not in made:
            if root.is_constant:
                made[order] = self._tensor(form)
            else:
                self._convert(form, self._tensor(form), reader)
        return made[order]

    def _stored_as(self, form: _Form) -> Tensor | None:
        """A tensor, if there is one yet, whose elements lie as this form's do."""
        root, order = form
        made = self._made[root]
        alike = (tensor for its, tensor in made.items() if _storage((root, its)) == _storage(form))
        return made.get(order) or next(alike, None)

    def _convert(self, form: _Form, target: Tensor, reader: Node | None) -> None:
        """Add what writes `target`, which holds this form."""
        root, order = form
        own = self._graph.producer(target)
        served = reader or own
        assert served is not None
        steps = list(self._steps(form, target))
        for index, (layer, source, result) in enumerate(steps):
            if own in self._values.transposes and own and index == len(steps) - 1:
                unchanged = own.inputs == (source,)
                node = own if unchanged else evolve(own, layer=layer, inputs=[source])
            else:
                name = self._names.fresh(f"{served.name}/{type(layer).__name__.lower()}")
                node = Node(name, layer, [source], [result], served.origin)
            self._nodes.append(node)
        self._written.add(target)
        self._made[root].setdefault(order, target)

    def _steps(self, form: _Form, target: Tensor) -> Iterator[tuple[Layer, Tensor, Tensor]]:
        root, order = form
        first_order, source = next(iter(self._made[root].items()))
        permutation = permuted(inverse(first_order), order)
        if not root.info.is_dynamic and (alike := self._stored_as(form)):
            yield Reshape(target.shape), alike, target
            return
        if source.info.rank < RANK:
            image = reordered_tensor(source, _AS_IS)
            yield Reshape(image.shape), source, image
            source = image
        yield Transpose(permutation), source, target
