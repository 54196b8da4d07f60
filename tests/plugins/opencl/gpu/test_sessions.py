"""Whole decoders on the GPU family, with their caches in its memory."""

import numpy as np
import onnxruntime
import pytest

import nnplug
from support import decoders
from support.models import assert_agrees

MODELS = {
    "spelled out": decoders.spelled_out,
    "in 4 bits": lambda: decoders.with_runtime_operators(packed=True),
}


@pytest.mark.long
@pytest.mark.parametrize("style", MODELS)
def test_a_session_decodes_as_onnx_runtime_does(style):
    model = MODELS[style]()
    serialized = model.SerializeToString()
    peer = onnxruntime.InferenceSession(serialized)
    inputs, outputs = (
        [port.name for port in ports] for ports in (model.graph.input, model.graph.output)
    )

    def run_peer(feed):
        return dict(zip(outputs, peer.run(outputs, feed), strict=True))

    tokens = np.random.default_rng(0).integers(0, decoders.VOCABULARY, (1, 12))
    steps = decoders.decode(
        run_peer, inputs, decoders.empty_cache(model), np.split(tokens, [9, 10, 11], 1)
    )
    options = {"OpenCL": {"kernels": "gpu"}}
    with (
        nnplug.load(serialized, ["OpenCL"], options=options, strict=True) as network,
        network.session() as session,
    ):
        for feed, expected in steps:
            actual = session.run({"input_ids": feed["input_ids"]})
            assert_agrees(actual, {"logits": expected["logits"]}, 1e-4)
