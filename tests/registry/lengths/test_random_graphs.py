"""The differential test's graphs give the peer's results when their inputs' axes are padded."""

import os

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, note, reject, settings
from hypothesis import strategies as st

from differential import (  # noqa: F401  (importing these registers their recipes)
    onnx_arithmetic,
    onnx_movement,
    onnx_networks,
    tflite_arithmetic,
    tflite_movement,
)
from differential.engines import assert_within_versions
from differential.graphs import NoAnswerError
from differential.onnx_graph import OnnxGraph
from differential.tflite_graph import TfliteGraph
from nnplug.execution.staged import run_stages
from nnplug.execution.varying import VaryingLengths
from nnplug.lengths.tracing import Source
from support import litert
from support.padding import poisoned

EXAMPLES = int(os.environ.get("NNPLUG_EXAMPLES", "0"))


def with_open_axes(graph):
    if isinstance(graph, OnnxGraph):
        model = onnx.load_from_string(graph.file())
        for port in model.graph.input:
            for axis in port.type.tensor_type.shape.dim:
                axis.Clear()
        return model.SerializeToString()
    model = litert.unpack(graph.file())
    for index in model.subgraphs[0].inputs:
        tensor = model.subgraphs[0].tensors[index]
        tensor.shapeSignature = [-1] * len(tensor.shape)
    return litert.pack(model)


def run_padded(network, feed, length):
    """Run as if each axis of this length had been seen to vary. None if that cannot be padded."""
    loaded = network._loaded
    if (model := loaded._exact.model) is None:
        return None
    varying = VaryingLengths(model, loaded._exact, loaded.plans, for_sessions=False)
    shapes = ((Source(name), x.shape) for name, x in feed.items())
    varying.declare(
        {(s, i) for s, shape in shapes for i, n in enumerate(shape) if n == length}, set()
    )
    return run_stages(varying, varying.numbers(feed), feed, network.outputs, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first"),
    [
        pytest.param(kind, name, id=f"{kind.__name__.removesuffix('Graph')}-{name}")
        for kind in (OnnxGraph, TfliteGraph)
        for name in kind.recipes
    ],
)
@settings(
    max_examples=EXAMPLES or 2,
    derandomize=not EXAMPLES,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_poison_in_the_padding_changes_no_result(runtime, kind, first, data):
    graph = kind(data, first)
    try:
        with np.errstate(all="ignore"):
            graph.grow(first, most_followers=3)
    except NoAnswerError:
        reject()
    note(str(graph))
    with (
        poisoned(graph.flag(), graph.flag()),
        runtime.load(with_open_axes(graph), backends=["CpuRef"]) as network,
    ):
        for length in sorted({n for x in graph.feed.values() for n in x.shape if n > 1}):
            if results := run_padded(network, graph.feed, length):
                assert_within_versions(results, graph, f"with each axis of {length} padded")
