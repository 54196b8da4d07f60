"""The layers that exist only while lengths are symbolic, and arithmetic on shapes held as data."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from attrs import field, frozen

from nnplug.graphs.symbols import Length, by_identity, is_symbolic, substituted
from nnplug_spec import (
    Array,
    BinaryOperation,
    BroadcastTo,
    Cast,
    Comparison,
    ComparisonOperation,
    Concat,
    DataType,
    ElementwiseBinary,
    ElementwiseUnary,
    Gather,
    Layer,
    Node,
    Reduce,
    ReduceOperation,
    Reshape,
    Select,
    Shape,
    StridedSlice,
    Tensor,
    TensorInfo,
    Transpose,
    UnaryOperation,
)
from nnplug_spec.layers.base import Infos

MOST_ELEMENTS: Final = 64
"""A longer tensor is data, and not a shape or a list of paddings."""


@frozen
class LengthValues(Layer):
    """A short tensor of numbers worked out from lengths. The host computes it for each run."""

    input_names = ()
    requantizes = False

    values: tuple[Any, ...] = field(eq=by_identity)
    info: TensorInfo

    def infer(self) -> Infos:
        return (self.info,)

    def array(self, number: Callable[[Length], int]) -> Array:
        """Return the tensor, given a number for each length. Integers wrap, as in any layer."""
        values = [number(n) if type(n) is Length else n for n in self.values]
        return np.array(values).astype(self.info.dtype.numpy).reshape(self.info.shape)


@frozen
class Positions(Layer):
    """The numbers from 0 up to a symbolic length."""

    input_names = ()
    requantizes = False

    info: TensorInfo = field(eq=lambda info: (info.dtype, by_identity(info.shape)))

    def infer(self) -> Infos:
        return (self.info,)


@frozen
class Measured(Layer):
    """A tensor whose shape depends on data, once the host has measured that shape."""

    requantizes = False

    shape: Shape

    def infer(self, x: TensorInfo) -> Infos:
        return (x.with_shape(self.shape),)


SYMBOLIC_LAYERS: Final = (LengthValues, Positions, Measured)


def length_values(elements: Array, dtype: DataType) -> LengthValues:
    """Return the layer that gives these numbers."""
    return LengthValues(tuple(elements.flat), TensorInfo(elements.shape, dtype))


def sized(node: Node, number: Callable[[Length], int]) -> Node:
    """Return a copy of the node, on tensors of its own, with a number for each symbolic length."""
    inputs, outputs = (
        [t if t.is_constant else Tensor(t.name, substituted(t.info, number)) for t in side]
        for side in (node.inputs, node.outputs)
    )
    return Node(node.name, substituted(node.layer, number), inputs, outputs, node.origin)


def is_static(layer: Layer) -> bool:
    """Whether a layer is the same for all lengths."""
    return not isinstance(layer, SYMBOLIC_LAYERS) and not is_symbolic(layer)


def holds_lengths(array: Array) -> bool:
    """Whether any element of the array is a symbolic length."""
    return array.dtype == object and any(isinstance(element, Length) for element in array.flat)


def divide_towards_zero(a: Any, b: Any) -> Any:
    """Divide whole numbers as layers do."""
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC: Final[dict[object, Callable[..., Any]]] = {
    BinaryOperation.ADD: operator.add,
    BinaryOperation.SUB: operator.sub,
    BinaryOperation.MUL: operator.mul,
    BinaryOperation.DIV: divide_towards_zero,
    BinaryOperation.FLOOR_DIV: lambda a, b: a // b if b != 0 else 0,
    BinaryOperation.FLOOR_MOD: lambda a, b: a % b if b != 0 else 0,
    BinaryOperation.MAXIMUM: max,
    BinaryOperation.MINIMUM: min,
    UnaryOperation.ABS: abs,
    UnaryOperation.NEG: operator.neg,
    ComparisonOperation.EQUAL: operator.eq,
    ComparisonOperation.NOT_EQUAL: operator.ne,
    ComparisonOperation.LESS: operator.lt,
    ComparisonOperation.LESS_OR_EQUAL: operator.le,
    ComparisonOperation.GREATER: operator.gt,
    ComparisonOperation.GREATER_OR_EQUAL: operator.ge,
}
_WIDE_INTEGERS: Final = (DataType.SIGNED32, DataType.SIGNED64)


def is_short(info: TensorInfo) -> bool:
    """Whether a tensor is small enough to be a shape, and is that in every run."""
    return not is_symbolic(info.shape) and 0 < info.size <= MOST_ELEMENTS


class Elements(dict[Tensor, Array]):
    """What is known of tensors that are not constants: arrays of numbers, lengths and None."""

    def of(self, tensor: Tensor) -> Array:
        """Return a short tensor's elements as objects, with None for each that is not known."""
        if tensor.value is not None:
            return tensor.value.astype(object)
        return self[tensor] if tensor in self else np.full(tensor.shape, None)

    def whole(self, tensor: Tensor) -> Array | None:
        """Return the elements if every one is known."""
        return self[tensor] if tensor in self and is_whole(self[tensor]) else None

    def follow(self, layer: Layer, inputs: Sequence[Tensor], output: TensorInfo) -> Array | None:
        """Work out a layer of the kind with which models compute shapes, as far as can be done."""
        if isinstance(layer, LengthValues):
            return np.array(layer.values, object).reshape(layer.info.shape)
        joins = isinstance(layer, Concat) and output.dtype.is_integer
        if not (joins or any(tensor in self for tensor in inputs)) or not is_static(layer):
            return None
        if not all(map(is_short, (output, *(tensor.info for tensor in inputs)))):
            return None
        # Lengths pass through floats unchanged, but float arithmetic would round them.
        is_exact = output.dtype is DataType.FLOAT32 and not layer.elementwise
        if isinstance(layer, Cast):
            whole = (n is None or type(n) in (int, Length) for n in self.of(inputs[0]).flat)
            is_exact = output.dtype in (*_WIDE_INTEGERS, DataType.FLOAT32) and all(whole)
        elif output.dtype in _WIDE_INTEGERS or isinstance(layer, Comparison):
            is_exact = True
        if not is_exact or (isinstance(layer, Reduce) and output.dtype.is_float):
            return None
        result = _follow(layer, [self.of(tensor) for tensor in inputs], output)
        wraps = layer.elementwise and result is not None and _may_wrap(result, output.dtype)
        return None if wraps else result


def is_whole(elements: Array) -> bool:
    """Whether every element is known."""
    return not any(element is None for element in elements.flat)


def _may_wrap(elements: Array, dtype: DataType) -> bool:
    """Lengths are held exactly here. Near the end of a type's range a layer would not do that."""
    most = {DataType.SIGNED32: 2**30, DataType.SIGNED64: 2**62}.get(dtype, 2**23)
    return any(isinstance(n, int | Length) and not -most <= n <= most for n in elements.flat)


def _follow(layer: Layer, inputs: Sequence[Array], output: TensorInfo) -> Array | None:
    x = inputs[0]
    result: Any = None
    is_known = all(map(is_whole, inputs))
    match layer:
        case Concat(axis=axis):
            result = np.concatenate(inputs, axis)
        case Reshape() | Cast():
            result = x.reshape(output.shape)
        case BroadcastTo():
            result = np.broadcast_to(x, output.shape)
        case Transpose(permutation=order):
            result = x.transpose(order)
        case StridedSlice():
            result = x[layer.slices]
        case Gather(axis=axis) if all(isinstance(index, int) for index in inputs[1].flat):
            count = x.shape[axis]
            result = x.take(inputs[1].astype(np.int64).clip(-count, count - 1), axis)
        case Select() if is_whole(x):
            result = np.where(x.astype(bool), inputs[1], inputs[2])
        case Reduce(operation=ReduceOperation.PROD | ReduceOperation.SUM) if is_known:
            total = np.prod if layer.operation is ReduceOperation.PROD else np.sum
            result = total(x, layer.axes, keepdims=layer.keep_dims)
        case ElementwiseBinary() | ElementwiseUnary() | Comparison() if is_known:
            if function := _ARITHMETIC.get(layer.operation):
                result = np.frompyfunc(function, len(inputs), 1)(*inputs)
    return None if result is None else np.asarray(result, object)
