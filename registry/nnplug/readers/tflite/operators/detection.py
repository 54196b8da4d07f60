"""Detectors' post-processing: box decoding and non-maximum suppression."""

import functools
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from nnplug.readers.tflite.custom_options import read_map
from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.table import reads
from nnplug_spec import (
    DYNAMIC,
    ArgMinMax,
    ArgMinMaxFunction,
    BinaryOperation,
    ComparisonOperation,
    DataType,
    ReduceOperation,
    StandIn,
    Tensor,
    TensorInfo,
    UnaryOperation,
)

_POST_PROCESS_OPTIONS: Final[Mapping[str, Any]] = {
    "max_detections": 0,
    "max_classes_per_detection": 0,
    "detections_per_class": 100,
    "use_regular_nms": False,
    "nms_score_threshold": 0.0,
    "nms_iou_threshold": 0.0,
    "num_classes": 0,
    "y_scale": 0.0,
    "x_scale": 0.0,
    "h_scale": 0.0,
    "w_scale": 0.0,
}


@reads("TFLite_Detection_PostProcess", custom=True, note="a `StandIn`, which CpuRef runs")
def detection_post_process(op: Operation) -> tuple[Tensor, ...]:
    boxes, scores, anchors = (op.real(index) for index in range(3))
    options = read_map(op.operator.custom_options, _POST_PROCESS_OPTIONS)
    count = anchors.shape[0]
    op.require(
        anchors.shape == (count, 4)
        and boxes.info.rank == scores.info.rank == 3
        and boxes.shape[:2] == scores.shape[:2] == (1, count)
        and boxes.shape[2] >= 4
        and all(x.dtype is DataType.FLOAT32 for x in (boxes, scores, anchors)),
        f"boxes {boxes.info}, scores {scores.info} and anchors {anchors.info} do not go together",
    )
    op.require(
        scores.shape[2] - options["num_classes"] in (0, 1),
        f"it has {scores.shape[2]} scores for {options['num_classes']} classes",
    )
    counts = "max_detections", "max_classes_per_detection", "detections_per_class", "num_classes"
    for name in counts:
        op.require(options[name] >= 1, f"{name} must be at least 1")
    slots = options["max_detections"] * options["max_classes_per_detection"]
    layer = StandIn(
        domain="tflite.custom",
        name=op.kind,
        version=op.operator.version,
        attributes={"options": op.operator.custom_options, **options},
        outputs=tuple(map(TensorInfo, [(1, slots, 4), (1, slots), (1, slots), (1,)])),
    )
    return op.main_many(layer, boxes, scores, anchors)


@reads(
    "NON_MAX_SUPPRESSION_V4",
    "NON_MAX_SUPPRESSION_V5",
    note="as ONNX's NonMaxSuppression; the soft form is unrolled",
)
def non_max_suppression(op: Operation) -> list[Tensor]:
    boxes, scores, limit = op.input(0), op.input(1), op.scalar(2)
    with_scores = op.kind.endswith("V5")
    op.require(
        scores.info.rank == 1 and boxes.shape == (*scores.shape, 4) and limit >= 0,
        f"it cannot take {limit} of boxes {list(boxes.shape)} with scores {list(scores.shape)}",
    )
    if with_scores and (sigma := op.scalar(5)) != 0:
        op.require(sigma > 0, "sigma is negative")
        return _soft_nms(op, boxes, scores, limit, sigma)
    inputs = [
        op.reshape(boxes, (1, *boxes.shape)),
        op.reshape(scores, (1, 1, *scores.shape)),
        op.indices([limit]),
        *(op.reshape(op.input(index), [1]) for index in (3, 4)),
    ]
    (chosen,) = op.onnx("NonMaxSuppression", inputs, [TensorInfo((DYNAMIC, 3), DataType.SIGNED64)])
    chosen = op.gather(chosen, op.constant(np.int32(2)), 1)

    # TFLite's outputs always have `limit` slots, with zeros in those left over.
    slots = op.positions(limit)
    chosen = op.gather(op.concat([chosen, op.full([limit + 1], chosen, -1)], 0), slots)
    used = op.compare(ComparisonOperation.GREATER_OR_EQUAL, chosen, 0)
    count = op.reduce(ReduceOperation.SUM, op.cast(used, DataType.SIGNED32), [0])
    indices = op.maximum(chosen, 0)
    if not with_scores:
        return [indices, count]
    # The spare score gives the gather something to read when there is no box at all.
    spare = op.concat([scores, op.like(scores, [0])], 0)
    return [indices, op.select(used, op.gather(spare, indices), 0), count]


def _soft_nms(
    op: Operation, boxes: Tensor, scores: Tensor, limit: int, sigma: float
) -> list[Tensor]:
    """Take the best box `limit` times, each time lowering the scores of those that it overlaps."""
    op.require(limit > 0 and scores.shape[0] > 0, "it needs a known number of boxes, and a slot")
    greater = functools.partial(op.compare, ComparisonOperation.GREATER)

    def area(sides: Tensor) -> Tensor:
        return op.reduce(ReduceOperation.PROD, op.maximum(sides, 0), [1])

    corners = [op.take(boxes, 1, slice(first, first + 2)) for first in (0, 2)]
    low, high = op.minimum(*corners), op.maximum(*corners)
    areas, positions = area(op.sub(high, low)), op.positions(scores.shape[0])
    max_overlap, min_score, suppressed = op.input(3), op.input(4), op.like(scores, -np.inf)
    taken, best_scores = [], []
    for _ in range(limit):
        scores = op.select(greater(scores, min_score), scores, suppressed)
        best = op.emit(ArgMinMax(ArgMinMaxFunction.MAX, 0), scores)
        best = op.reshape(op.cast(best, DataType.SIGNED32), [1])
        own_low, own_high, own_area, own_score = (
            op.gather(x, best) for x in (low, high, areas, scores)
        )
        taken.append(best)
        best_scores.append(own_score)
        shared = area(op.sub(op.minimum(high, own_high), op.maximum(low, own_low)))
        union = op.maximum(op.sub(op.add(areas, own_area), shared), np.finfo(np.float32).tiny)
        overlap = op.div(shared, union)
        decay = op.unary(UnaryOperation.EXP, op.mul(op.mul(overlap, overlap), -0.5 / sigma))
        stays = op.binary(
            BinaryOperation.AND,
            greater(max_overlap, overlap),
            op.compare(ComparisonOperation.NOT_EQUAL, positions, best),
        )
        scores = op.select(stays, op.mul(scores, decay), suppressed)
    indices, scores = (op.concat(parts, 0) for parts in (taken, best_scores))
    used = greater(scores, suppressed)
    count = op.reduce(ReduceOperation.SUM, op.cast(used, DataType.SIGNED32), [0])
    return [*(op.select(used, x, 0) for x in (indices, scores)), count]
