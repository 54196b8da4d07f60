"""What the rules for padded layers build with: extents, run-time lengths and masks."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from attrs import define, field

from nnplug.graphs.composer import Composer
from nnplug.graphs.symbolic import LengthValues, Positions
from nnplug.graphs.symbols import Length, by_identity, lengths_in, substituted
from nnplug_spec import (
    ComparisonOperation,
    DataType,
    Dequantize,
    Layer,
    Node,
    Quantize,
    Shape,
    Tensor,
)
from nnplug_spec.graph import infer_outputs

_T = TypeVar("_T")

Results: TypeAlias = Tensor | Sequence[Tensor]


@define(eq=False)
class Padder(Composer):
    """Builds the static form of one node after another.

    Each symbolic axis becomes one of a static *extent*. Its first elements are the true ones, and
    the rest is padding that may hold anything, NaN included.
    """

    extent: Callable[[Length], int]
    run_time: dict[str, LengthValues] = field(factory=dict)
    """The inputs that it has added, which the host computes from the lengths of each run."""
    _made: dict[Hashable, Any] = field(factory=dict)

    def add_layer(self, layer: Layer, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if isinstance(layer, LengthValues):
            return (self.once([layer], lambda: self._input(layer)),)
        if isinstance(layer, Positions):
            return (self.constant(np.arange(self.static(layer.info).size), layer.info.dtype),)
        return super().add_layer(layer, inputs)

    def static(self, value: _T) -> _T:
        """Return a length, a shape, a `TensorInfo` or a layer with extents for true lengths."""
        return substituted(value, self.extent)

    def once(self, key: Iterable[object], make: Callable[[], _T]) -> _T:
        """Build a tensor once for all the layers that ask for it by this key."""
        plain = by_identity(key)
        if plain not in self._made:
            self._made[plain] = make()
        made: _T = self._made[plain]
        return made

    def apply(self, node: Node, layer: Layer, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add the layer that stands for the node. It keeps the node's names, so that pins hold."""
        infos = infer_outputs(node.name, layer, inputs)
        outputs = [
            Tensor(old.name, old.info.with_shape(info.shape))
            for old, info in zip(node.outputs, infos, strict=True)
        ]
        return self.builder.append(Node(node.name, layer, inputs, outputs, node.origin))

    def fit(self, x: Tensor, shape: Shape) -> Tensor:
        """Cut or extend the padding, so that the tensor has the extents of this true shape."""
        extents = self.static(shape)
        if x.shape == extents:
            return x
        return self.pad(x, [(0, new - old) for old, new in zip(x.shape, extents, strict=True)])

    def steps(self, length: int, axis: int = 0, rank: int = 1) -> Tensor:
        """Return `SIGNED32` positions that cover a length's extent, along one of `rank` axes."""
        return self.positions(self.static(length), axis, rank, DataType.SIGNED32)

    def valid(self, length: int, axis: int, rank: int) -> Tensor:
        """Return whether each position along an axis holds a true element."""
        positions = functools.partial(self.steps, length, axis, rank)
        return self.once(
            ("valid", length, axis, rank),
            lambda: self.compare(ComparisonOperation.LESS, positions(), length),
        )

    def masked(self, x: Tensor, shape: Shape, axes: Iterable[int], value: float) -> Tensor:
        """Return the tensor with `value` in the padding of these axes of its true shape."""
        for axis in padded_axes(shape, axes):
            valid = self.valid(shape[axis], axis, len(shape))
            mask = functools.partial(self.select, valid, x, value)
            x = self.once(("mask", x, axis, shape[axis], value), mask)
        return x

    def declare_masked(self, x: Tensor, shape: Shape, axis: int, value: float) -> None:
        """Note that a tensor holds `value` in the padding of this axis already."""
        self.once(("mask", x, axis, shape[axis], value), lambda: x)

    def converted(self, x: Tensor, like: Tensor) -> Tensor:
        """Return floats or quantized numbers in the quantization of another tensor."""
        if x.info.is_type_space_match(like.info):
            return x
        real = self.emit(Dequantize(), x) if x.dtype.is_quantized else x
        return self.emit(Quantize(like.dtype, like.require_quantization()), real)

    def refuse(self, holder: object, problem: str) -> NoReturn:
        """Give up on the first symbolic length in a shape or a layer."""
        length = next(lengths_in(holder))
        raise length.space.pin(length, problem.format(length))

    def _input(self, layer: LengthValues) -> Tensor:
        name = f"nnplug/lengths#{len(self.run_time)}"
        self.run_time[name] = layer
        return self.builder.input(name, layer.info.shape, layer.info.dtype)


def padded_axes(shape: Shape, among: Iterable[int] | None = None) -> list[int]:
    """Return the axes, of all or of some, whose length is symbolic."""
    axes = range(len(shape)) if among is None else among
    return [axis for axis in axes if isinstance(shape[axis], Length)]


@functools.singledispatch
def rule(layer: Layer, op: Padder, node: Node, *inputs: Tensor) -> Results:
    """Build a node's static form from its inputs' static forms. Each layer registers its own.

    The node has the true shapes. A result may have more or less padding than its extents ask.
    """
    if not layer.elementwise:
        infos = [tensor.info for tensor in node.inputs + node.outputs]
        op.refuse([layer, *infos], "it is not known how it treats the axis of {}")
    return op.apply(node, layer, *inputs)
