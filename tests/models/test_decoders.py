"""What real exporters write is recognised, and decodes as it does on ONNX Runtime."""

import numpy as np
import pytest

from nnplug_spec import UnaryOperation
from support import decoders, exports
from support.litert import noise
from support.ort import OnnxRuntime, assert_matches

pytestmark = pytest.mark.slow

NAMES = [name for models in exports.TINY.values() for name in models]
PAIRED = [f"tiny/{family}-optimum" for family in exports.ENCODER_DECODERS]
# Cohere's tables are doubled along another axis and then transposed, which no pass follows.
NO_ROTATION = {"bloom", "cohere", "gpt2", "gpt_bigcode", "gpt_neo", "mpt", "opt"}


def assert_recognised(plans, attentions, rotations=0):
    for plan in plans:
        counts = decoders.layer_counts(plan)
        found = counts["Attention"], counts["RotaryEmbedding"], counts["Softmax"]
        assert found == (attentions, rotations, 0)
        operations = {getattr(layer.node.layer, "operation", None) for layer in plan.layers}
        assert operations.isdisjoint({UnaryOperation.SQRT, UnaryOperation.RSQRT})


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PAIRED])
def test_a_decoder_takes_a_prompt_a_token_and_a_second_prompt(name):
    model = decoders.load_exact(decoders.exported(name) / "model.onnx")
    # ONNX Runtime's attention takes a second prompt only for a batch of one.
    padding = [0] if "genai" in name else [0, 2]
    tokens = np.random.default_rng(0).integers(3, 128, (len(padding), 15))
    cache = decoders.empty_cache(model, len(padding))
    names, chunks = [port.name for port in model.graph.input], np.split(tokens, [11, 12], 1)
    steps = decoders.decode(OnnxRuntime(model).run, names, cache, chunks, padding)
    plans = assert_matches(model, *(feed for feed, _ in steps))
    family = name.removeprefix("tiny/").split("-")[0]
    assert_recognised(plans, 2, 0 if family in NO_ROTATION else 4)


@pytest.mark.parametrize("name", PAIRED)
def test_an_encoder_and_both_branches_of_its_decoder(name):
    folder = decoders.exported(name)
    encoder, decoder = (
        decoders.load_exact(folder / f"{x}.onnx") for x in ("encoder_model", "decoder_model_merged")
    )
    mask = np.int64([[1] * 5, [1, 1, 1, 0, 0]])
    given = {"input_ids": 7 * mask, "attention_mask": mask, "input_features": noise(2, 80, 40)}
    feed = {port.name: given[port.name] for port in encoder.graph.input}
    assert_recognised(assert_matches(encoder, feed), 2)

    given = {
        "encoder_hidden_states": OnnxRuntime(encoder).run(feed)["last_hidden_state"],
        "encoder_attention_mask": mask,
    }
    peer, cache = OnnxRuntime(decoder), decoders.empty_cache(decoder, 2)
    feeds = [feed for feed, _ in decoders.decode_merged(peer, given, cache, [[3], [9]], 2)]
    assert_recognised(assert_matches(decoder, *feeds), 4)
