"""Folders as exporters write them, around the small decoders, and tokens from ONNX Runtime."""

import json

import numpy as np
import onnx

from support import decoders

END = "<end>"
LETTERS = ["\x1b", "\n", *map(chr, range(32, 125))]
"""Each is a token. The last of the vocabulary is `END`."""
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}A:"


def export(folder, *, genai=False, **config):
    """Write a decoder with a tokenizer of single letters, and return its folder."""
    import tokenizers

    folder.mkdir()
    if genai:
        name, model = "decoder.onnx", decoders.with_runtime_operators()
        stated = {"context_length": decoders.CONTEXT, "decoder": {"filename": name}} | config
        (folder / "genai_config.json").write_text(json.dumps({"model": stated}))
    else:
        name, model = "model.onnx", decoders.spelled_out()
        stated = {"max_position_embeddings": decoders.CONTEXT} | config
        (folder / "config.json").write_text(json.dumps(stated))
    onnx.save(model, folder / name)
    vocabulary = {letter: id for id, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def greedy_tokens(path, prompt, count):
    """What ONNX Runtime finds likeliest after these tokens, with all of them given at each step."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names, tokens = [port.name for port in session.get_inputs()], list(prompt)
    cache = decoders.empty_cache(path)

    def run(feed):
        return dict(
            zip((o.name for o in session.get_outputs()), session.run(None, feed), strict=True)
        )

    for _ in range(count):
        _, results = next(decoders.decode(run, names, cache, [[tokens]]))
        tokens.append(int(np.argmax(results["logits"][0, -1])))
    return tokens[len(prompt) :]
