"""Saving copies and memory: layers that become views, and layers that work in place."""

import math
import operator
from collections.abc import Mapping

from nnplug.plan.routes import Route, Slot
from nnplug.plan.storage import Alias, Import, Storage, SubTensor
from nnplug.planning.placement import Placement
from nnplug.planning.settings import Settings
from nnplug.plugins.factory_registry import BackendFactories, is_copyable
from nnplug_spec import (
    Accepted,
    CacheUpdate,
    CapabilityClass,
    Concat,
    EdgeStrategy,
    ITensorHandleFactory,
    Node,
    Reshape,
    Select,
    Shape,
    Splitter,
    Tensor,
    ViewsDescriptor,
)
from nnplug_spec.tensors import dense_strides


def share_storage(
    placement: Placement,
    routes: Mapping[Tensor, Route],
    registry: BackendFactories,
    settings: Settings,
) -> tuple[Storage, frozenset[Node]]:
    """Return which slots share bytes, and the nodes that are left with nothing to do."""
    sharer = _Sharer(placement, routes, registry)
    if settings.optimizations.views:
        sharer.make_views()
    if settings.optimizations.in_place:
        sharer.work_in_place(settings.resident)
    return sharer.storage, frozenset(sharer.views)


def _may_overwrite(node: Node, tensor: Tensor) -> bool:
    if isinstance(node.layer, CacheUpdate):
        return tensor is node.inputs[0] and tensor not in node.inputs[1:]
    return node.layer.elementwise


class _Sharer:
    def __init__(
        self,
        placement: Placement,
        routes: Mapping[Tensor, Route],
        registry: BackendFactories,
    ) -> None:
        self._placement = placement
        self._graph = placement.graph
        self._routes = routes
        self._registry = registry
        self._strided: set[Slot] = set()
        self.storage = Storage()
        self.views: set[Node] = set()
        for route in routes.values():
            for read in route.reads.values():
                is_export = read.strategy is EdgeStrategy.EXPORT_TO_TARGET
                if is_export and read.slot not in self.storage.links:
                    self.storage.link(read.slot, Import(route.home, read.source))

    def make_views(self) -> None:
        for node in self._graph.nodes:
            layer = node.layer
            if not isinstance(layer, Reshape | Splitter | Concat):
                continue
            if node.is_dynamic or any(tensor.is_constant for tensor in node.inputs):
                continue
            inputs = [self._read_by(node, tensor) for tensor in node.inputs]
            outputs = [self._routes[tensor].home for tensor in node.outputs]
            factory = self._common_factory(inputs + outputs)
            if factory is None or not factory.supports_sub_tensors:
                continue
            if not all(
                node.output.info.is_type_space_match(s.tensor.info) for s in inputs + outputs
            ):
                continue
            if isinstance(layer, Reshape):
                done = self._reshape(inputs[0], outputs[0])
            elif isinstance(layer, Splitter):
                done = self._split(node, layer.views, inputs[0], outputs)
            else:
                done = self._join(node, layer.axis, inputs, outputs[0])
            if done:
                self.views.add(node)

    def work_in_place(self, resident: Mapping[str, str | None]) -> None:
        """Give a layer that can work in place the bytes of an input that nobody reads later."""
        storage, graph = self.storage, self._graph
        position = {node: index for index, node in enumerate(graph.nodes)}
        roots: dict[Slot, Slot] = {}
        last_read: dict[Slot, float] = {}
        for route in self._routes.values():
            tensor = route.home.tensor
            is_end = graph.is_output(tensor) or (
                graph.producer(tensor) is None and not self._is_updated(tensor, resident)
            )
            last = max(map(position.__getitem__, graph.consumers(tensor)), default=0)
            for slot in route.slots:
                root = roots[slot] = storage.root(slot)
                last_read[root] = max(last_read.get(root, 0), math.inf if is_end else last)

        for index, node in enumerate(graph.nodes):
            if not self._accepted(node).in_place or node.is_dynamic:
                continue
            output = self._routes[node.output].home
            inputs = {self._read_by(node, t): None for t in node.inputs if not t.is_constant}
            for slot in () if output in storage.links else inputs:
                factory = self._common_factory([slot, output])
                if (
                    factory is not None
                    and _may_overwrite(node, slot.tensor)
                    and factory.supports_in_place_computation
                    and (slot.tensor.shape, slot.tensor.dtype)
                    == (node.output.shape, node.output.dtype)
                    and last_read[roots[slot]] == index
                    and not any(
                        roots[other] is roots[slot] for other in inputs if other is not slot
                    )
                    and self._is_whole_within(slot, roots[slot])
                ):
                    # Hang it from the tree's very root, so that long chains stay shallow.
                    storage.link(output, Alias(storage.root(slot)))
                    break

    def _is_updated(self, tensor: Tensor, resident: Mapping[str, str | None]) -> bool:
        """Whether only cache updates lead from this resident input to its own output.

        A `Select` may follow them, to clear the slots that are not in use.
        """
        graph, name = self._graph, resident.get(tensor.name)
        while name and len(readers := graph.consumers(tensor)) == 1 and not graph.is_output(tensor):
            layer, inputs = readers[0].layer, readers[0].inputs
            updates = isinstance(layer, CacheUpdate) and inputs[0] is tensor
            clears = isinstance(layer, Select) and inputs[2].is_constant and graph.producer(tensor)
            if not (updates or clears):
                return False
            tensor = readers[0].output
        return name is not None and graph.outputs[name] is tensor

    def _is_whole_within(self, slot: Slot, root: Slot) -> bool:
        while slot is not root:
            link = self.storage.links[slot]
            if not isinstance(link, Alias):
                return False
            slot = link.parent
        return True

    def _reshape(self, source: Slot, result: Slot) -> bool:
        if source in self._strided or not self._is_aligned(result, self._offset(source)):
            return False
        link = self.storage.links.get(source)
        self.storage.link(result, link if isinstance(link, Alias) else Alias(source))
        return True

    def _split(self, node: Node, views: ViewsDescriptor, whole: Slot, parts: list[Slot]) -> bool:
        if not self._all_fit(node, whole, parts, views):
            return False
        self._hang(whole, parts, views)
        return True

    def _join(self, node: Node, axis: int, parts: list[Slot], whole: Slot) -> bool:
        # Bytes can lie in one place only: no part may be, or share a tree with, another view.
        roots = {self.storage.root(part) for part in parts}
        if len(roots) < len(parts) or not all(map(self.storage.is_whole, parts)):
            return False
        lengths = [part.tensor.shape[axis] for part in parts]
        views = ViewsDescriptor.along(whole.tensor.shape, axis, lengths)
        if not self._all_fit(node, whole, parts, views):
            return False
        for part in parts:
            self.storage.make_root(part)
        self._hang(whole, parts, views)
        return True

    def _hang(self, whole: Slot, parts: list[Slot], views: ViewsDescriptor) -> None:
        for part, origin in zip(parts, views.origins, strict=True):
            if self._has_gaps(whole, part.tensor.shape):
                self._strided.update(self.storage.family(part))
            self.storage.link(part, SubTensor(whole, origin))

    def _all_fit(self, node: Node, whole: Slot, parts: list[Slot], views: ViewsDescriptor) -> bool:
        factory = self._registry.resolve(whole.factory)
        outer = whole.tensor.shape
        strides = dense_strides(outer, whole.tensor.dtype.numpy.itemsize)
        for part, origin, shape in zip(parts, views.origins, views.sizes, strict=True):
            with self._registry.guard(factory.id, "accepts_sub_tensor", node):
                if 0 in shape or not factory.accepts_sub_tensor(outer, shape, origin):
                    return False
            moved = self.storage.family(self.storage.root(part))
            offset = self._offset(whole) + sum(map(operator.mul, origin, strides))
            if not all(self._is_aligned(slot, offset) for slot in moved):
                return False
            if self._has_gaps(whole, shape) and not all(self._bears_gaps(s, node) for s in moved):
                return False
            if len(outer) >= 3 and shape[-2:] != outer[-2:] and self._wants_padding(part, node):
                return False
        return True

    def _has_gaps(self, whole: Slot, shape: Shape) -> bool:
        first = next((axis for axis, length in enumerate(shape) if length > 1), len(shape))
        return whole in self._strided or shape[first + 1 :] != whole.tensor.shape[first + 1 :]

    def _bears_gaps(self, slot: Slot, deciding: Node) -> bool:
        """Whether everyone who touches the slot honours strides. Boundaries are always dense."""
        route = self._routes[slot.tensor]
        users = route.users(slot)
        return (
            route.producer is not None
            and not self._graph.is_output(slot.tensor)
            and route.slots == [slot]
            and len({self._placement.backends[node] for node in users}) == 1
            and not any(isinstance(node.layer, Reshape) and node in self.views for node in users)
            and all(n is deciding or n in self.views or self._accepted(n).strided for n in users)
        )

    def _wants_padding(self, slot: Slot, deciding: Node) -> bool:
        return any(
            self._registry.reports(slot.factory, CapabilityClass.PADDING_REQUIRED, user, deciding)
            for user in self._routes[slot.tensor].users(slot)
            if user is not deciding
        )

    def _is_aligned(self, slot: Slot, offset: int) -> bool:
        """Whether those who import the slot still can, once it has moved by `offset` bytes."""
        return all(
            offset % self._registry.resolve(child.factory).alignment == 0
            for child in self.storage.children(slot)
            if isinstance(self.storage.links[child], Import)
        )

    def _offset(self, slot: Slot) -> int:
        """Where a dense slot lies in its root."""
        total = 0
        for link in self.storage.ancestry(slot):
            if isinstance(link, SubTensor):
                parent = link.parent.tensor
                strides = dense_strides(parent.shape, parent.dtype.numpy.itemsize)
                total += sum(map(operator.mul, link.origin, strides))
        return total

    def _common_factory(self, slots: list[Slot]) -> ITensorHandleFactory | None:
        if len({slot.factory for slot in slots}) > 1:
            return None
        if any(isinstance(self.storage.links.get(slot), Import) for slot in slots):
            return None
        factory = self._registry.get(slots[0].factory)
        # The host reaches the tensors of an import-only factory through whole blocks that it lends.
        if factory is None or (factory.allocator is None and not is_copyable(factory)):
            return None
        return factory

    def _read_by(self, node: Node, tensor: Tensor) -> Slot:
        return self._routes[tensor].reads[self._placement.backends[node].id].slot

    def _accepted(self, node: Node) -> Accepted:
        return self._placement.accepted.get(node) or Accepted()
