"""Trained decoders agree with ONNX Runtime for 200 steps, through `run` and through a session."""

import numpy as np
import pytest

from support import decoders
from support.litert import noise
from support.models import assert_agrees
from support.ort import OnnxRuntime, load

pytestmark = pytest.mark.long

STEPS = 200
SUPPLIED = ("past_key_values.", "use_cache_branch", "cache_position")


def follow(model, steps):
    """`steps` yields the peer's feed and results. Each side carries a cache of its own."""
    with load(model, "OpenCL") as network, network.session() as session:
        cache, plans = {}, set()
        for step, (feed, expected) in enumerate(steps):
            wanted, results = {"logits": expected["logits"]}, network.run(feed | cache)
            assert_agrees({"logits": results["logits"]}, wanted)
            plans.add(network.plan)
            for name in feed:
                if name.startswith("past_key_values.") and not (step and ".encoder." in name):
                    cache[name] = results[name.replace("past_key_values", "present")]
            given = {name: x for name, x in feed.items() if not name.startswith(SUPPLIED)}
            assert_agrees({"logits": session.run(given)["logits"]}, wanted)
            plans.add(network.plan)
    assert step == STEPS and len(plans) <= 12


@pytest.mark.parametrize(
    "name", ["smollm2-optimum", "smollm2-genai-fp32", "smollm2-int4", "distilgpt2"]
)
def test_a_decoder_follows_the_peers_likeliest_tokens(name):
    path = decoders.exported(name) / "model.onnx"
    model = decoders.load_exact(path) if "int4" in name else path
    peer, cache = OnnxRuntime(model), decoders.empty_cache(path, depth=64)
    chunks = [[[504, 3108, 314, 4461, 975]]]

    def steps():
        for feed, results in decoders.decode(peer.run, peer.inputs, cache, chunks):
            if len(chunks) <= STEPS:
                chunks.append(results["logits"][:, -1:].argmax(-1))
            yield feed, results

    follow(model, steps())


@pytest.mark.parametrize(("name", "token"), [("t5-small", 0), ("whisper-tiny", 50258)])
def test_a_merged_decoder_follows_the_peers_likeliest_tokens(name, token):
    folder = decoders.exported(name)
    source = np.int64([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]])
    mask = np.ones_like(source)
    given = {"input_ids": source, "attention_mask": mask, "input_features": noise(1, 80, 3000)}
    encoder = OnnxRuntime(folder / "encoder_model.onnx")
    feed = {name: given[name] for name in encoder.inputs}
    encoded = encoder.run(feed)
    with load(folder / "encoder_model.onnx", "OpenCL") as network:
        assert_agrees(network.run(feed), encoded)
    path = folder / "decoder_model_merged.onnx"
    given = {"encoder_hidden_states": encoded["last_hidden_state"], "encoder_attention_mask": mask}
    cache = decoders.empty_cache(path, depth=64)
    follow(path, decoders.decode_merged(OnnxRuntime(path), given, cache, [[token]], STEPS + 1))
