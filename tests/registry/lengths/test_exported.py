"""What real exporters write decodes on padded plans, through `run` and through a session."""

import numpy as np
import pytest

import nnplug
from support import decoders, exports
from support.litert import noise
from support.ort import OnnxRuntime, load
from support.padding import assert_same, poisoned

pytestmark = pytest.mark.slow

PAIRED = [f"tiny/{family}-optimum" for family in exports.ENCODER_DECODERS]
DECODERS = [name for models in exports.TINY.values() for name in models if name not in PAIRED]


def assert_padded(network):
    assert network.plan.capacities and not network.plan.exact_reason, network.plan.exact_reason


def decoder_steps(name, counts, padding):
    model = decoders.load_exact(decoders.exported(name) / "model.onnx")
    chunks = [
        np.random.default_rng(i).integers(3, 128, (len(padding), n)) for i, n in enumerate(counts)
    ]
    names, cache = [x.name for x in model.graph.input], decoders.empty_cache(model, len(padding))
    return model, list(decoders.decode(OnnxRuntime(model).run, names, cache, chunks, padding))


def without_cache(feed):
    return {name: x for name, x in feed.items() if not name.startswith("past_key_values.")}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_agrees_across_a_growth_of_its_cache_and_a_second_prompt(name):
    # ONNX Runtime's attention takes a second prompt only for a batch of one.
    padding = [0] if "genai" in name else [0, 2]
    model, steps = decoder_steps(name, [125, 1, 1, 1, 1, 1, 5, 1], padding)
    with poisoned(inside=False), load(model) as network, network.session() as session:
        for index, (feed, expected) in enumerate(steps):
            wanted = {"logits": expected["logits"][:, -100:]}
            for run, given in ((network.run, feed), (session.run, without_cache(feed))):
                assert_same({"logits": run(given)["logits"][:, -100:]}, wanted, 3e-4)
                if index > 1:
                    assert_padded(network)


@pytest.mark.parametrize(
    "name", ["gpt2-optimum", "gpt2-torch23", "opt-optimum", "gptj-optimum", "llama-genai-int4"]
)
def test_a_table_of_positions_ends_the_context(name):
    model, steps = decoder_steps(f"tiny/{name}", [253, 1, 1, 1], [0])
    with load(model) as network, network.session() as session:
        for feed, expected in steps:
            with pytest.raises((nnplug.InputError, nnplug.ModelError), match="context"):
                session.run({"input_ids": np.full((1, 257 - session.length), 5)})
            results = session.run({"input_ids": feed["input_ids"]})
            assert_same(results, {"logits": expected["logits"]}, 3e-4)


def paired_steps(name, count):
    """Return the decoder, and the peer's feed and results for each step."""
    folder = decoders.exported(name)
    encoder, decoder = (
        decoders.load_exact(folder / f"{x}.onnx") for x in ("encoder_model", "decoder_model_merged")
    )
    mask = np.int64([[1] * 5, [1, 1, 1, 0, 0]])
    given = {"input_ids": 7 * mask, "attention_mask": mask, "input_features": noise(2, 80, 40)}
    encoded = OnnxRuntime(encoder).run({x.name: given[x.name] for x in encoder.graph.input})
    given = {"encoder_hidden_states": encoded["last_hidden_state"], "encoder_attention_mask": mask}
    peer, cache = OnnxRuntime(decoder), decoders.empty_cache(decoder, 2)
    return decoder, list(decoders.decode_merged(peer, given, cache, [[3], [9]], count))


def for_session(feed):
    supplied = ("use_cache_branch", "cache_position")
    return {name: x for name, x in without_cache(feed).items() if name not in supplied}


@pytest.mark.parametrize("name", PAIRED)
def test_both_branches_of_a_merged_decoder_agree_across_a_growth_of_its_cache(name):
    decoder, steps = paired_steps(name, 132)
    with poisoned(inside=False), load(decoder) as network, network.session() as session:
        for index, (feed, expected) in enumerate(steps):
            for run, given in ((network.run, feed), (session.run, for_session(feed))):
                assert_same({"logits": run(given)["logits"]}, {"logits": expected["logits"]}, 3e-4)
                if index > 1:
                    assert_padded(network)


@pytest.mark.parametrize("name", ["tiny/whisper-optimum", "tiny/bart-optimum"])
def test_a_merged_decoder_stops_at_its_last_position(name):
    decoder, steps = paired_steps(name, 256)
    with load(decoder) as network, network.session() as session:
        for feed, expected in steps:
            assert_same(session.run(for_session(feed)), {"logits": expected["logits"]}, 3e-4)
        for _ in range(2):
            with pytest.raises((nnplug.InputError, nnplug.ModelError), match="context"):
                session.run(for_session(feed))
        assert session.length == 256
