"""Export decoders with the tools that users have, for the slow tests to read.

    python -P tests/support/exports.py optimum torch      # tiny seeded models of many families
    python -P tests/support/exports.py genai
    python -P tests/support/exports.py optimum --published

The models go under the folder that NNPLUG_DECODERS names, and those already there are kept. The
exporters need torch, and two of them need different releases of transformers, so `make decoders`
runs this script in an environment of its own. It imports nothing of the project's.
"""

import argparse
import os
import runpy
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
DENSE = SIZES | {"intermediate_size": 96}
GROUPED = DENSE | {"num_key_value_heads": 2, "head_dim": 16}
PAIRED = {"d_model": 64, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 96}.items()
}
DECODERS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "mistral": GROUPED | {"sliding_window": 8},
    "phi": DENSE | {"partial_rotary_factor": 0.5},
    "phi3": DENSE | {"num_key_value_heads": 2, "original_max_position_embeddings": 256},
    "granite": GROUPED | {"attention_multiplier": 0.2},
    "olmo2": DENSE,
    "stablelm": DENSE | {"num_key_value_heads": 2},
    "cohere": GROUPED,
    "gpt2": SIZES,
    "gpt_bigcode": SIZES,
    "gpt_neo": SIZES
    | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_neox": DENSE,
    "gptj": SIZES | {"rotary_dim": 8},
    "opt": SIZES | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": SIZES,
    "falcon": SIZES,
    "mpt": SIZES,
}
ENCODER_DECODERS = {
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0},
    "bart": PAIRED | {"max_position_embeddings": 256},
    "whisper": PAIRED
    | {"max_source_positions": 20, "max_target_positions": 256, "begin_suppress_tokens": None},
}
TASKS = {"t5": "text2text-generation", "bart": "text2text-generation"} | {
    "whisper": "automatic-speech-recognition"
}


def seeded(family):
    """A tiny model whose every weight matters, including those that start as ones and zeros."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **TOKENS, **(DECODERS | ENCODER_DECODERS)[family]
    )
    maker = transformers.AutoModelForCausalLM
    if family in ENCODER_DECODERS:
        is_speech = family == "whisper"
        maker = getattr(
            transformers, f"AutoModelFor{'SpeechSeq2Seq' if is_speech else 'Seq2SeqLM'}"
        )
    torch.manual_seed(0)
    model = maker.from_config(config).eval()
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.1 * torch.randn_like(weights)
    return model


def tiny_optimum(family, folder):
    from optimum.exporters.onnx import onnx_export_from_model

    task = f"{TASKS.get(family, 'text-generation')}-with-past"
    shapes = {"nb_max_frames": 40} if family == "whisper" else {}
    onnx_export_from_model(seeded(family), folder, task=task, do_validation=False, **shapes)


def published_optimum(name, task, folder):
    from optimum.exporters.onnx import main_export

    main_export(name, folder, task=f"{task}-with-past", do_validation=False)


def tiny_torch(family, opset, folder):
    import torch
    import transformers

    model = seeded(family)
    config = model.config

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = transformers.DynamicCache()
            for index in range(config.num_hidden_layers):
                cache.update(*past[2 * index : 2 * index + 2], index)
            logits = self.model(
                input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                past_key_values=cache,
            ).logits
            return logits, *(half for layer in cache.layers for half in (layer.keys, layer.values))

    names = [f"{n}.{half}" for n in range(config.num_hidden_layers) for half in ("key", "value")]
    groups = getattr(config, "num_key_value_heads", config.num_attention_heads)
    ids = torch.ones(2, 3, dtype=torch.int64)
    past = [torch.zeros(2, groups, 5, 16) for _ in names]
    new, old = {0: "batch", 1: "sequence"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        WithCache().eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids.cumsum(1) + 4, past),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{name}" for name in names],
        output_names=["logits"] + [f"present.{name}" for name in names],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [old] * len(names)),
        opset_version=opset,
        dynamo=True,
        external_data=False,
    )
    config.save_pretrained(folder)


def genai(source, precision, folder):
    with tempfile.TemporaryDirectory() as cache:
        arguments = [*source, "-p", precision, "-e", "cpu", "-o", folder, "-c", cache]
        # A cache of only the window's size is a calling convention of its own.
        options = ["--extra_options", "hf_token=false", "windowed_kv_cache=false"]
        with mock.patch("sys.argv", ["builder", *map(str, arguments), *options]):
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def tiny_genai(family, precision, folder):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(TOKENS["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    with tempfile.TemporaryDirectory() as source:
        seeded(family).save_pretrained(source)
        tokenizer.save_pretrained(source)
        genai(["-i", source], precision, folder)


TINY = {
    "optimum": {
        f"tiny/{family}-optimum": partial(tiny_optimum, family)
        for family in DECODERS | ENCODER_DECODERS
    },
    "torch": {
        f"tiny/{family}-torch{opset}": partial(tiny_torch, family, opset)
        for family in ("llama", "gpt2")
        for opset in (18, 23)
    },
    "genai": {
        f"tiny/{family}-genai-{precision}": partial(tiny_genai, family, precision)
        for family, precision in [
            ("llama", "fp32"),
            ("llama", "int4"),
            ("qwen3", "int4"),
            ("gemma2", "fp32"),
            ("qwen2", "fp32"),
        ]
    },
}
PUBLISHED = {
    "optimum": {
        "smollm2-optimum": partial(published_optimum, SMOLLM2, "text-generation"),
        "distilgpt2": partial(published_optimum, "distilbert/distilgpt2", "text-generation"),
        "t5-small": partial(published_optimum, "google-t5/t5-small", TASKS["t5"]),
        "whisper-tiny": partial(published_optimum, "openai/whisper-tiny", TASKS["whisper"]),
    },
    "torch": {},
    "genai": {
        "smollm2-int4": partial(genai, ["-m", SMOLLM2], "int4"),
        "smollm2-genai-fp32": partial(genai, ["-m", SMOLLM2], "fp32"),
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("exporters", nargs="+", choices=TINY)
    parser.add_argument("--published", action="store_true", help="trained models, from the hub")
    parser.add_argument("--only", default="", help="the models whose names contain this")
    arguments = parser.parse_args()
    root = Path(os.environ["NNPLUG_DECODERS"])
    for exporter in arguments.exporters:
        for name, export in (PUBLISHED if arguments.published else TINY)[exporter].items():
            folder = root / name
            if arguments.only in name and not folder.exists():
                # A folder under its final name is complete.
                unfinished = folder.with_name(f".{folder.name}")
                unfinished.mkdir(parents=True, exist_ok=True)
                export(unfinished)
                unfinished.rename(folder)


if __name__ == "__main__":
    main()
