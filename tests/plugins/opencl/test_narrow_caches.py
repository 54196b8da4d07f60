"""The CPU family computes in float32, and keeps a float16 model's cache in that type."""

import numpy as np
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import nnplug
import nnplug_spec as spec
from nnplug.blame import diff
from support import decoders
from support.models import assert_agrees
from support.ort import OnnxRuntime, as_source


@pytest.mark.parametrize("in_place", [True, False])
def test_a_float16_cache_is_never_cast_whole(in_place):
    exact = decoders.with_runtime_operators(1)
    tokens = np.random.default_rng(0).integers(3, decoders.VOCABULARY, (1, 130))
    names, chunks = [x.name for x in exact.graph.input], np.split(tokens, [127, 128, 129], 1)
    steps = decoders.decode(OnnxRuntime(exact).run, names, decoders.empty_cache(exact), chunks)
    half = convert_float_to_float16(decoders.with_runtime_operators(1), disable_shape_infer=True)
    network = nnplug.load(
        as_source(half),
        ["OpenCL"],
        options={"OpenCL": {"device": "cpu"}},
        optimizations=nnplug.Optimizations(in_place=in_place),
    )
    with network, network.session() as session:
        for feed, expected in steps:  # The cache outgrows its first capacity on the way.
            logits = session.run({"input_ids": feed["input_ids"]})["logits"]
            assert logits.dtype == np.float16
            assert_agrees({"logits": np.float32(logits)}, {"logits": expected["logits"]}, 1e-2)
        plan = network.plan._blueprint
        casts = [node for node in plan.graph.nodes if isinstance(node.layer, spec.Cast)]
        assert not [node for node in casts if 256 in node.output.shape]
        caches = [end for end in plan.outputs if end.name.startswith("present.")]
        assert [end.is_resident for end in caches] == [in_place] * 2
        held = session._carried.to_host().values()
        assert [(x.dtype, x.shape[2]) for x in held] == [(np.float16, 130)] * 2


def test_diff_allows_for_the_rounding_that_a_session_skips():
    half = convert_float_to_float16(
        decoders.with_runtime_operators(1), keep_io_types=["logits"], disable_shape_infer=True
    )
    report = diff(as_source(half), ["OpenCL"], options={"OpenCL": {"device": "cpu"}}, steps=2)
    assert (report.first_divergence, report.notes) == (None, ())
