"""Stand-ins, and layers whose shapes depend on data. Most run on tensors cut to their true size."""

from typing import Final

from nnplug.graphs.stand_ins import STANDARD, is_random
from nnplug.graphs.symbolic import Measured
from nnplug.graphs.symbols import is_symbolic, substituted, surely_equal
from nnplug.lengths.moving import row_major
from nnplug.lengths.padder import Padder, Results, padded_axes
from nnplug_spec import DYNAMIC, Node, Reshape, Shape, StandIn, StridedSlice, Tensor

_ELEMENTWISE: Final = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh"),
    *("BitCast", "BitShift"),
}


def ignores_padding(node: Node) -> bool:
    """Whether a stand-in's true results depend on true elements alone, and no padding fails it."""
    layer = node.layer
    if not isinstance(layer, StandIn) or layer.domain != STANDARD or node.is_dynamic:
        return False
    if layer.name in ("CumProd", "CumSum"):
        return not layer.attributes["reverse"]
    if is_random(layer):
        return "seed" not in layer.attributes  # Seeded numbers depend on the shape.
    return layer.name in _ELEMENTWISE


def without_padding(op: Padder, node: Node, *inputs: Tensor) -> Results:
    """Run the node with `DYNAMIC` for each symbolic length, and pad its results again.

    A tensor that has any `DYNAMIC` axis is never padded.
    """
    layer = node.layer
    exact = [_cut(op, x, true.shape) for x, true in zip(inputs, node.inputs, strict=True)]
    if isinstance(layer, Reshape | Measured) and not node.output.info.is_dynamic:
        return _padded(op, exact[0], node.output.shape)
    if isinstance(layer, Reshape) and is_symbolic(layer):
        info = substituted(node.output.info, lambda _: DYNAMIC)
        return op.at_run_time("Reshape", [exact[0], op.indices(layer.shape)], info, allowzero=1)
    is_whole = isinstance(layer, StridedSlice) and all(
        surely_equal([layer.begin[axis], layer.size[axis]], [0, node.inputs[0].shape[axis]])
        for axis in padded_axes(node.inputs[0].shape)
    )
    if is_symbolic(layer) and not (is_whole or isinstance(layer, StandIn)):
        op.refuse(layer, "it mixes {} with lengths that depend on data")
    results = op.apply(node, substituted(layer, lambda _: DYNAMIC), *exact)
    return [
        y if true.info.is_dynamic or not y.info.is_dynamic else _padded(op, y, true.shape)
        for y, true in zip(results, node.outputs, strict=True)
    ]


def _cut(op: Padder, x: Tensor, shape: Shape) -> Tensor:
    if x.info.is_dynamic or not (axes := padded_axes(shape)):
        return x
    bounds = [0] * len(axes), [shape[axis] for axis in axes], axes, [1] * len(axes)
    info = x.info.with_shape(substituted(shape, lambda _: DYNAMIC))
    key = "cut", x, *shape
    return op.once(key, lambda: op.at_run_time("Slice", [x, *map(op.indices, bounds)], info))


def _padded(op: Padder, y: Tensor, shape: Shape) -> Tensor:
    if not is_symbolic(shape):
        return op.emit(Reshape(shape), y)
    padded = op.gather(op.emit(Reshape([DYNAMIC]), y), row_major(op, shape))
    if surely_equal(y.shape, substituted(shape, lambda _: DYNAMIC)):
        op.once(("cut", padded, *shape), lambda: y)  # The next such layer needs no cutting.
    return padded
