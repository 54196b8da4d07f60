"""The most work and memory that a layer can take, for holding a model to its limits."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from attrs import frozen

from nnplug.graphs.stand_ins import STANDARD
from nnplug.graphs.work import count_operations
from nnplug_spec import (
    DYNAMIC,
    Array,
    Fused,
    LayerValidationError,
    Node,
    PreCompiled,
    Reshape,
    Shape,
    StandIn,
    StridedSlice,
    Tensor,
    TensorInfo,
)

ValueOf: TypeAlias = Callable[[Tensor], Array | None]


@frozen
class Demand:
    """What one layer takes."""

    operations: int
    outputs: Sequence[TensorInfo]
    """A length that cannot be known yet is `DYNAMIC`, and counts as nothing."""


def demand(
    node: Node,
    inputs: Sequence[TensorInfo] | None = None,
    value_of: ValueOf = lambda tensor: tensor.value,
) -> Demand:
    """Bound a layer, given its inputs' shapes in this run and such values as are at hand."""
    layer, outputs = node.layer, [tensor.info for tensor in node.outputs]
    infos = inputs or [tensor.info for tensor in node.inputs]
    if isinstance(layer, StandIn):
        shapes = [info.shape for info in infos]
        if any(info.is_dynamic for info in infos):
            return Demand(0, outputs)

        def value(index: int) -> Array | None:
            return value_of(node.inputs[index]) if index < len(infos) else None

        if inputs is None and layer.name == "NonMaxSuppression" and value(2) is None:
            return Demand(0, outputs)  # The run will know how many boxes are wanted.
        outputs = [_sized(layer, info, shapes, value) for info in outputs]
        sizes = [info.size for info in (*infos, *outputs)]
        return Demand(max(_searching(layer, shapes, value), *sizes, 0), outputs)
    if inputs is None or not node.is_dynamic or isinstance(layer, Fused | PreCompiled):
        return Demand(count_operations(node), outputs)
    if isinstance(layer, Reshape | StridedSlice):  # Their fields hold the unknown lengths.
        return Demand(0, [infos[0]])
    try:
        outputs = list(layer.infer(*infos))
    except LayerValidationError:
        return Demand(0, outputs)  # The backend will say what does not fit.
    sized = [[Tensor("", info) for info in side] for side in (infos, outputs)]
    return Demand(count_operations(Node(node.name, layer, sized[0], sized[1])), outputs)


def _sized(
    layer: StandIn, stated: TensorInfo, shapes: list[Shape], value: Callable[[int], Array | None]
) -> TensorInfo:
    """Return an output with as many elements as the operator can give."""
    if not stated.is_dynamic or not shapes or layer.domain != STANDARD:
        return stated
    size = math.prod(shapes[0])
    known = math.prod(length for length in stated.shape if length != DYNAMIC)
    match layer.name:
        case "Expand" if (shape := value(1)) is not None:
            rank = max(len(shapes[0]), shape.size)
            sides = [[1] * (rank - len(s)) + list(s) for s in (shapes[0], shape.ravel().tolist())]
            size = math.prod(b if a == 1 else a for a, b in zip(*sides, strict=True))
        case "Tile" if (repeats := value(1)) is not None:
            size *= math.prod(repeats.ravel().tolist())
        case "Range":
            bounds = [bound.item() for index in range(3) if (bound := value(index)) is not None]
            steps = (bounds[1] - bounds[0]) / bounds[2] if len(bounds) == 3 and bounds[2] else 0
            size = math.ceil(steps) if math.isfinite(steps) else 0
        case "NonZero":
            size = known * (size if (x := value(0)) is None else int(np.count_nonzero(x)))
        case "GatherElements":
            size = math.prod(shapes[1])
        case "GatherND":
            picked = layer.attributes["batch_dims"] + shapes[1][-1]
            size = math.prod(shapes[1][:-1] + shapes[0][picked:])
        case "GridSample":
            size = shapes[0][1] * math.prod(shapes[1][:-1])
        case "RoiAlign":
            size = shapes[1][0] * shapes[0][1] * math.prod(stated.shape[2:])
        case "NonMaxSuppression":
            size = known * math.prod(shapes[1][:2]) * _selections(shapes, value)
    return stated.with_shape([max(size, 0)])


def _searching(layer: StandIn, shapes: list[Shape], value: Callable[[int], Array | None]) -> int:
    """The work of the operators that take far more than one pass over their tensors."""
    match layer.name:
        case "NonMaxSuppression" if layer.domain == STANDARD:
            return math.prod(shapes[1]) * _selections(shapes, value)
        case "Det" if layer.domain == STANDARD:
            return math.prod(shapes[0]) * shapes[0][-1]
        case "TFLite_Detection_PostProcess" if len(shapes) > 1 and len(shapes[1]) == 3:
            most = min(int(layer.attributes.get("max_detections", 0)), shapes[1][1])
            return math.prod(shapes[1]) * most
    return 0


def _selections(shapes: list[Shape], value: Callable[[int], Array | None]) -> int:
    """The most boxes that NonMaxSuppression keeps of one class. Each is compared with all."""
    boxes, most = shapes[1][2], value(2)
    return boxes if most is None or most.size != 1 else min(boxes, max(int(most.item()), 0))
