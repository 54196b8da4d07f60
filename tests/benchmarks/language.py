"""Rows for language models and for lengths that vary, and the engines that run them.

A decoding call gives one token, after a prompt of 128 and at most 100 tokens more. When that is
used up the call starts again, which the median passes over. This file also runs under other
Pythons, so it imports nothing but numpy at the top.
"""

import itertools
import os
import sys
from pathlib import Path

import engines
import numpy as np

PROMPT, STEPS = 128, 100


def decoding(start, step, prompt=PROMPT, steps=STEPS):
    """Make a call that gives the next token's logits. `start` takes the prompt."""
    counter = itertools.count()

    def run(inputs):
        if (index := next(counter) % steps) == 0:
            start(inputs["tokens"][:, :prompt])
        return {"logits": step(inputs["tokens"][:, prompt + index : prompt + index + 1])}

    return run


def calls(work, start, step, **lengths):
    if work == "token":
        return decoding(start, step, **lengths)
    return lambda inputs: {"logits": start(inputs["tokens"][:, :PROMPT])}


def nnplug(threads, work, device="cpu", **lengths):
    import nnplug

    def load(path, inputs):
        session = nnplug.load(path, ["OpenCL"], options={"OpenCL": {"device": device}}).session()

        def step(tokens):
            return session.run({"input_ids": tokens})["logits"][0, -1]

        def start(tokens):
            session.reset()
            return step(tokens)

        return calls(work, start, step, **lengths)

    return "nnplug", load


def onnxruntime(threads, work):
    """The cache stays in ONNX Runtime's own values, so numpy never copies it."""
    import onnxruntime

    def load(path, inputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        shapes = {each.name: each.shape for each in session.get_inputs()}
        pasts = [name for name in shapes if name.startswith("past_key_values")]
        names = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
        value, cache = onnxruntime.OrtValue.ortvalue_from_numpy, {}

        def step(tokens):
            total = cache[pasts[0]].shape()[2] + tokens.shape[1]
            given = {
                "input_ids": np.ascontiguousarray(tokens),
                "attention_mask": np.ones((1, total), np.int64),
                "position_ids": np.arange(total - tokens.shape[1], total)[None],
            }
            feed = {name: value(array) for name, array in given.items() if name in shapes}
            logits, *presents = session.run_with_ort_values(names, feed | cache)
            cache.update(zip(pasts, presents, strict=True))
            return logits.numpy()[0, -1].copy()

        def start(tokens):
            empty = np.zeros((1, shapes[pasts[0]][1], 0, inputs["depth"]), np.float32)
            cache.update({name: value(empty) for name in pasts})
            return step(tokens)

        return calls(work, start, step)

    return "onnxruntime", load


def genai(threads, work):
    import onnxruntime_genai as og

    def load(path, inputs):
        config = og.Config(str(Path(path).parent))
        options = f'{{"intra_op_num_threads": {threads}}}'
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {options}}}}}}}')
        model = og.Model(config)
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=PROMPT + STEPS + 1)
        generator = og.Generator(model, parameters)

        def step(tokens):
            generator.append_tokens(tokens[0].astype(np.int32))
            return generator.get_logits()[0, -1]

        def start(tokens):
            generator.rewind_to(0)
            return step(tokens)

        return calls(work, start, step)

    return "onnxruntime-genai", load


def varying(threads, engine):
    """A call runs every sentence once. The inputs' names end with the sentence's number."""
    if engine == "nnplug":
        import nnplug

        def plain(path, inputs):
            return nnplug.load(path, ["OpenCL"], options={"OpenCL": {"device": "cpu"}}).run
    else:
        plain = engines.onnxruntime(threads)[1]

    def load(path, inputs):
        run, feeds = plain(path, inputs), {}
        for name, array in inputs.items():
            name, number = name.split("/")
            feeds.setdefault(number, {})[name] = array
        # The first is run alone, so that no timed sentence has the exact plan of a first shape.
        run(feeds.pop("0"))
        return lambda _: {n: next(iter(run(feed).values())) for n, feed in feeds.items()}

    return engine, load


def rows():
    """Return the rows. The decoders come from `make decoders`, through NNPLUG_DECODERS."""
    from rows import Engine, Row

    from support import hub
    from support.exports import SMOLLM2

    def decoder(name, work, folder, tolerance):
        def prepare(_):
            if "NNPLUG_DECODERS" not in os.environ:
                raise FileNotFoundError("set NNPLUG_DECODERS to the folder of exported decoders")
            tokens = np.random.default_rng(0).integers(100, 30000, (1, PROMPT + STEPS))
            path = Path(os.environ["NNPLUG_DECODERS"], folder, "model.onnx")
            return path, {"tokens": tokens, "depth": np.array(64)}

        given = {"work": work}
        peers = [Engine("ONNX Runtime", "language.onnxruntime", given)]
        if "optimum" not in folder:
            python = os.environ.get("NNPLUG_GENAI_PYTHON", sys.executable)
            peers.append(Engine("onnxruntime-genai", "language.genai", given, python))
            kind = "Q4_0" if name == "int4" else "F32"
            converted = given | {"checkpoint": SMOLLM2, "quantization": kind}
            python = os.environ.get("NNPLUG_LLAMA_PYTHON", sys.executable)
            # Its cache is in float16.
            peers.append(Engine("llama.cpp", "llama_peer.engine", converted, python, 1e-2))
        return Row(
            name=f"language/smollm2-{name}-{work}",
            prepare=prepare,
            ours=Engine("nnplug OpenCL", "language.nnplug", given),
            peers=tuple(peers),
            goal=0.9 if work == "token" else 1.1,
            tolerance=tolerance,
        )

    def sentences(name, find, lengths, feed, goal, tolerance):
        def prepare(_):
            random = np.random.default_rng(0)
            feeds = enumerate(feed(random, length) for length in lengths)
            return find(), {f"{key}/{n}": array for n, one in feeds for key, array in one.items()}

        ours, peer = (
            Engine(label, "language.varying", {"engine": engine})
            for label, engine in (("nnplug OpenCL", "nnplug"), ("ONNX Runtime", "onnxruntime"))
        )
        name = f"lengths/{name}"
        return Row(
            name=name, prepare=prepare, ours=ours, peers=(peer,), goal=goal, tolerance=tolerance
        )

    def words(random, length):
        tokens = random.integers(1000, 30000, (1, length))
        ones = np.ones_like(tokens)
        return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}

    def phonemes(random, length):
        # With no noise, both engines give the same sound.
        tokens, scales = random.integers(1, 100, (1, length)), np.float32([0, 1, 0])
        return {"input": tokens, "input_lengths": np.array([length]), "scales": scales}

    # The 4-bit export lets ONNX Runtime round activations to 8 bits, which moves its logits.
    exports = (
        ("int4", "smollm2-int4", 0.1),
        ("float", "smollm2-genai-fp32", 1e-4),
        ("optimum", "smollm2-optimum", 1e-4),
    )
    return (
        *(decoder(name, work, *rest) for name, *rest in exports for work in ("token", "prompt")),
        sentences("minilm", hub.minilm, [4, *range(5, 129, 7)], words, 1.3, 1e-4),
        sentences("piper", hub.piper, [12, 41, 58, 77, 103, 135], phonemes, 1.5, 1e-3),
    )
