"""The layers of one translation, held back until it is known which are needed and their names."""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
from attrs import evolve, frozen

from nnplug.graphs.folding import FoldingBuilder
from nnplug.graphs.names import Names
from nnplug.graphs.probe import Probe, ProbeNeededError, is_small, unknown_value
from nnplug.graphs.stand_ins import is_foldable, standard
from nnplug.graphs.symbolic import Measured, holds_lengths, is_short, is_whole, length_values
from nnplug.graphs.symbols import hint
from nnplug.graphs.tracer import Tracer
from nnplug.limits import require_within
from nnplug.readers.onnx.limits import (
    MAX_RANK,
    require,
)
from nnplug_spec import (
    DYNAMIC,
    Array,
    DataType,
    Layer,
    Node,
    Quantization,
    Shape,
    StandIn,
    Tensor,
    TensorInfo,
)

_TAKE_LENGTHS: Final = {"Expand", "Range", "Reshape", "Slice", "Split", "Tile", "TopK"}
"""The stand-ins whose result has a shape that depends on the values of their parameters."""


@frozen(eq=False)
class PendingNode:
    """A layer that may become a node."""

    layer: Layer
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origin: str

    @property
    def node(self) -> Node:
        """The node, under its operator's name."""
        return Node(self.origin, self.layer, self.inputs, self.outputs)


class Draft:
    """Collects layers, folds those of constants, and tracks what is known of the others."""

    def __init__(self, builder: FoldingBuilder, inputs: Sequence[Tensor]) -> None:
        self.builder = builder
        self._probe = builder.probe
        self._tracer = builder.tracer
        self._labels: dict[Tensor, str] = {}
        self._entries: list[PendingNode] = []
        self._producers: dict[Tensor, PendingNode] = {}
        self._results: set[PendingNode] = set()
        self._sources = {
            t: frozenset([t]) for t in inputs if not t.is_constant and t not in builder.elements
        }
        self._names = Names(inputs)
        self._layers = self._operators = 0
        self._from_dynamic: set[Tensor] = set()
        self._elements = builder.elements
        self.exact_floats: dict[Tensor, Tensor] = {}
        """For an integer tensor, a float32 tensor that holds the very same numbers."""
        self.exact_biases: dict[Tensor, Array] = {}
        """For a float32 bias made from int32, its numbers in float64, which loses no digit."""
        self.transposed: weakref.WeakKeyDictionary[Tensor, dict[Shape, Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        """Each constant that has been transposed, by the permutation."""

    def add(
        self,
        layer: Layer,
        inputs: Sequence[Tensor],
        origin: str,
        quantization: Quantization | None = None,
    ) -> tuple[Tensor, ...]:
        """Add a layer for the operator `origin`, and return its outputs."""
        self._layers += 1
        require_within(self.builder.limits, "layers", self._layers, "the model")
        infos = [tensor.info for tensor in inputs]
        layer = layer.normalized(infos)
        name = self._names.fresh(f"{origin}/{_type_of(layer)}")
        outputs = []
        for index, info in enumerate(layer.infer(*infos)):
            require(info.rank <= MAX_RANK, f"it makes a tensor of rank {info.rank}")
            self.reserve(info, f'"{origin}"')
            info = evolve(info, quantization=quantization) if quantization else info
            outputs.append(Tensor(f"{name}:{index}" if index else name, info))
        if is_foldable(layer, inputs):
            with self.builder.operator(origin):
                return self.builder.append(Node(name, layer, inputs, outputs))
        entry = PendingNode(layer, tuple(inputs), tuple(outputs), origin)
        if outputs and (known := self._elements.follow(layer, inputs, outputs[0].info)) is not None:
            dtype = outputs[0].dtype
            if is_whole(known) and not holds_lengths(known):
                return (self.builder.constant(known.astype(dtype.numpy), name=name),)
            self._elements[outputs[0]] = known
            if is_whole(known):
                entry = evolve(entry, layer=length_values(known, dtype), inputs=())
        self._record(entry)
        if self._tracer and not self._tracer.deciders.isdisjoint(t.name for t in outputs):
            return tuple(self._measured(tensor, origin) for tensor in outputs)
        if any(tensor.info.is_dynamic for tensor in outputs):
            if self._probe:
                return tuple(self._probed(self._probe, tensor) for tensor in outputs)
            self.builder.has_dynamic_lengths = True
        return entry.outputs

    def mark_deciders(self, inputs: Iterable[Tensor]) -> None:
        """Have the next trace measure whatever makes these tensors' shapes depend on data."""
        pending, seen = list(inputs), set()
        while pending and self._tracer:
            tensor = pending.pop()
            if tensor in seen or not tensor.info.is_dynamic:
                continue
            seen.add(tensor)
            entry = self._producers[tensor]
            parameters = entry.inputs[_type_of(entry.layer) != "Range" :]
            takes_lengths = _type_of(entry.layer) in _TAKE_LENGTHS
            causes = [t for t in entry.inputs if t.info.is_dynamic]
            for parameter in parameters if takes_lengths else ():
                if not parameter.is_constant and self._elements.whole(parameter) is None:
                    causes += self._shapes_behind(parameter) or [parameter]
            deciders = [t for t in causes if not t.info.is_dynamic] if causes else [tensor]
            self._tracer.deciders.update(t.name for t in deciders)
            pending += causes

    def count_operator(self) -> None:
        """Count operators against the limit too, since a loop may repeat one that adds no layer."""
        self._operators += 1
        require_within(self.builder.limits, "layers", self._operators, "the model, written out,")

    def reserve(self, info: TensorInfo, what: str) -> None:
        """Check a tensor's size against the limits. An empty axis counts as 1."""
        elements = math.prod(max(hint(length), 1) for length in info.shape)
        self.builder.reserve(elements * info.dtype.numpy.itemsize, what)

    def producer(self, tensor: Tensor) -> PendingNode | None:
        """The layer that writes a tensor, unless that is an input or a constant."""
        return self._producers.get(tensor)

    def mark_result(self, tensor: Tensor, origin: str) -> None:
        """Give the operator's own name to the layer that writes this tensor, if it is its own."""
        entry = self.producer(tensor)
        if entry is not None and entry.origin == origin:
            self._results.add(entry)

    def label(self, tensor: Tensor, name: str) -> None:
        """Give a computed tensor the name that the file has for it. The first name holds."""
        if not tensor.is_constant:
            self._labels.setdefault(tensor, name)

    @contextlib.contextmanager
    def watch(self) -> Iterator[list[PendingNode]]:
        """Give a list that, after the block, holds the layers that were added in it."""
        start = len(self._entries)
        added: list[PendingNode] = []
        yield added
        added += self._entries[start:]

    def value(self, tensor: Tensor) -> Array:
        """Return a value that translation needs, or raise the error that asks the host for it."""
        if tensor.value is not None:
            return tensor.value
        if (elements := self._elements.whole(tensor)) is not None:
            return elements
        if self._probe is None:
            error = unknown_value(tensor, self._sources.get(tensor, ()))
            if self._tracer and isinstance(error, ProbeNeededError) and is_short(tensor.info):
                return self._measure(self._tracer, tensor)
            raise error
        return self._probed(self._probe, tensor).require_value()

    def known(self, tensor: Tensor) -> Array | None:
        """Return the value if it is constant or worth specialising on, and else None.

        Small integer inputs, such as a size or a rate, change rarely, so each value gets a plan.
        """
        if self._probe:
            return self.value(tensor)
        sources = self._sources.get(tensor, frozenset())
        settings = all(is_small(s) and not s.dtype.is_float for s in sources)
        # With no source, it is random or is worked out from symbolic lengths.
        is_decided = settings and (sources or self._tracer) and tensor not in self._from_dynamic
        if tensor.is_constant or self._elements.whole(tensor) is not None or is_decided:
            return self.value(tensor)
        return None

    def elements(self, tensor: Tensor) -> Array:
        """Return a short tensor's elements as objects, with None for each that is not known."""
        return self._elements.of(tensor)

    def know_elements(self, tensor: Tensor, elements: Sequence[int | None]) -> None:
        """Record part of a value, such as the static lengths in a dynamic tensor's shape."""
        self._elements[tensor] = np.array(elements, object)

    def commit(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Hand the builder the layers that the outputs need, and return its tensors for those."""
        final = dict(self._probe.choices) if self._probe else {}
        measured = self._tracer.outputs if self._tracer else {}
        needed = {*outputs.values(), *measured.values()}
        live = []
        for entry in reversed(self._entries):
            if any(tensor in needed and tensor not in final for tensor in entry.outputs):
                needed.update(entry.inputs)
                live.append(entry)
        uses: collections.Counter[str] = collections.Counter()
        for entry in reversed(live):
            is_result = entry in self._results
            name = self._names.fresh(entry.origin) if is_result else entry.outputs[0].name
            inputs, written = [final.get(tensor, tensor) for tensor in entry.inputs], []
            for tensor in entry.outputs:
                label = self._labels.get(tensor, tensor.name)
                # Each turn of a loop writes the same names again.
                written.append(
                    Tensor(f"{label}#{uses[label]}" if uses[label] else label, tensor.info)
                )
                uses[label] += 1
            with self.builder.operator(entry.origin):
                results = self.builder.append(
                    Node(name, entry.layer, inputs, written, entry.origin)
                )
            final.update(zip(entry.outputs, results, strict=True))
        measured |= {name: final.get(tensor, tensor) for name, tensor in measured.items()}
        return {name: final.get(tensor, tensor) for name, tensor in outputs.items()}

    def _measure(self, tracer: Tracer, tensor: Tensor) -> Array:
        def producer(written: Tensor) -> Node | None:
            entry = self._producers.get(written)
            return entry.node if entry else self.builder.producer(written)

        self._elements[tensor] = tracer.measure(tensor, self._elements.of(tensor), producer)
        return self._elements[tensor]

    def _measured(self, tensor: Tensor, origin: str) -> Tensor:
        """Return a tensor of symbolic lengths for a short one, or of a symbolic shape for any."""
        assert self._tracer is not None
        if not tensor.info.is_dynamic:
            elements = self._measure(self._tracer, tensor)
            return self.add(length_values(elements, tensor.dtype), (), origin)[0]
        info = TensorInfo([tensor.info.rank], DataType.SIGNED64)
        (shape,) = self.add(standard("Shape", [tensor.info], [info], {}), [tensor], origin)
        self.know_elements(shape, [None if n == DYNAMIC else n for n in tensor.shape])
        return self.add(Measured(tuple(self._measure(self._tracer, shape))), [tensor], origin)[0]

    def _shapes_behind(self, tensor: Tensor) -> list[Tensor]:
        """The dynamic tensors from whose shapes a short tensor is computed."""
        entry = self._producers.get(tensor)
        if entry is None or not is_short(tensor.info):
            return []
        if _type_of(entry.layer) == "Shape":
            return list(entry.inputs)
        return [found for source in entry.inputs for found in self._shapes_behind(source)]

    def _probed(self, probe: Probe, tensor: Tensor) -> Tensor:
        sources = self._sources.get(tensor, ())
        return probe.constant(tensor, sources, lambda written: self._producers[written].node)

    def _record(self, entry: PendingNode) -> None:
        self._entries.append(entry)
        sources = frozenset().union(*(self._sources.get(t, ()) for t in entry.inputs))
        for tensor in entry.outputs:
            self._producers[tensor] = entry
            self._sources[tensor] = sources
        if any(t.info.is_dynamic or t in self._from_dynamic for t in entry.inputs):
            self._from_dynamic.update(entry.outputs)


def _type_of(layer: Layer) -> str:
    return layer.name if isinstance(layer, StandIn) else type(layer).__name__
