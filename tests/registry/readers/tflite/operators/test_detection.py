"""The ends of detectors against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnplug
from nnplug.errors import ModelError
from support.litert import Graph, LiteRt, Op, Tensor, assert_matches_litert, const, feed, noise

ANCHORS, CLASSES = 200, 4
RNG = np.random.default_rng(0)
CENTRES, SIZES = RNG.uniform(0, 1, (ANCHORS, 2)), RNG.uniform(0.2, 0.5, (ANCHORS, 2))
SCORES = RNG.uniform(0, 1, (1, ANCHORS, CLASSES + 1)).astype(np.float32)


def post_process(*, quantized=False, **changes):
    settings = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.2,
        "num_classes": CLASSES,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    }
    anchors = np.concatenate([CENTRES, SIZES], axis=1, dtype=np.float32)
    inputs = [feed(noise(1, ANCHORS, 4)), feed(SCORES), anchors]
    if quantized:  # Many scores then tie.
        inputs = [
            feed(noise(1, ANCHORS, 4, dtype=np.uint8), 0.02, 128),
            feed((SCORES * 255).astype(np.uint8), 1 / 255),
            const((anchors * 255).astype(np.uint8), 1 / 255),
        ]
    table = bytes(flexbuffers.Dumps(settings | changes))
    return Op("TFLite_Detection_PostProcess", inputs, [Tensor() for _ in range(4)], table)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_classes": CLASSES + 1},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2},
    ],
)
def test_post_process(changes, quantized):
    assert_matches_litert(post_process(quantized=quantized, **changes))


def test_post_process_with_several_classes_for_each_box():
    assert_matches_litert(post_process(max_classes_per_detection=3))


@pytest.mark.parametrize("threshold", [0.995, 2.0])
def test_post_process_fills_spare_slots_with_zeros(threshold):
    graph = Graph(post_process(nms_score_threshold=threshold))
    *expected, (count,) = LiteRt(graph.file()).run(graph.feeds).values()
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        *actual, found = network.run(graph.feeds).values()
    assert found == count < 10
    for got, wanted in zip(actual, expected, strict=True):
        # LiteRT leaves its spare slots unwritten.
        np.testing.assert_allclose(got[:, : int(count)], wanted[:, : int(count)], atol=1e-6)
        assert not got[:, int(count) :].any()


def test_post_process_with_damaged_options_is_refused():
    op = post_process()
    op.options = op.options[:-2]
    with pytest.raises(ModelError, match="not a FlexBuffers map"):
        nnplug.load(Graph(op).file(), backends=["CpuRef"])


@pytest.mark.parametrize("threshold", [0.1, 0.98, 2.0])
@pytest.mark.parametrize("version", [4, 5])
def test_non_max_suppression(version, threshold):
    boxes = np.concatenate([CENTRES - SIZES / 2, CENTRES + SIZES / 2], axis=1, dtype=np.float32)
    inputs = [feed(boxes), feed(SCORES[0, :, 0].copy()), 8, 0.3, threshold, *[0.0] * (version - 4)]
    outputs = [Tensor(np.int32), *[Tensor()] * (version - 4), Tensor(np.int32)]
    assert_matches_litert(Op(f"NON_MAX_SUPPRESSION_V{version}", inputs, outputs))


@pytest.mark.parametrize(("overlap", "threshold"), [(1.0, 0.1), (0.3, 0.1), (0.6, 0.9), (0.5, 2.0)])
def test_soft_suppression_lowers_the_scores_of_overlapping_boxes(overlap, threshold):
    boxes = np.concatenate([CENTRES - SIZES / 2, CENTRES + SIZES / 2], axis=1, dtype=np.float32)
    inputs = [feed(boxes), feed(SCORES[0, :, 0].copy()), 20, overlap, threshold, 0.25]
    outputs = [Tensor(np.int32), Tensor(), Tensor(np.int32)]
    assert_matches_litert(Op("NON_MAX_SUPPRESSION_V5", inputs, outputs))
