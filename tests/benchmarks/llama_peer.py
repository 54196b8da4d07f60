"""llama.cpp as a peer of the language rows.

It needs llama-cpp-python, gguf, safetensors, ml_dtypes and huggingface_hub.
Its model is written from the published checkpoint, with no tokenizer, since the rows give tokens.
"""

import json
import re
import tempfile
from pathlib import Path

import language
import numpy as np


def engine(threads, work, checkpoint, quantization):
    """`quantization` is F32 or Q4_0, which is symmetric in blocks of 32 as the 4-bit export is."""
    import llama_cpp

    folder = tempfile.TemporaryDirectory()
    _write_gguf(checkpoint, Path(folder.name, "model.gguf"), quantization)
    llama_cpp.llama_backend_init()

    def load(path, inputs):
        file = bytes(Path(folder.name, "model.gguf"))
        model = llama_cpp.llama_model_load_from_file(file, llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_ctx = language.PROMPT + language.STEPS
        context = llama_cpp.llama_init_from_model(model, settings)
        words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        def step(tokens):
            ids = (llama_cpp.llama_token * tokens.size)(*tokens.ravel().tolist())
            status = llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(ids)))
            assert status == 0, f"llama_decode gave {status}"
            logits = llama_cpp.llama_get_logits_ith(context, -1)
            return np.ctypeslib.as_array(logits, [words]).copy()

        def start(tokens):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            return step(tokens)

        return language.calls(work, start, step)

    return "llama-cpp-python", load


def _write_gguf(checkpoint, path, quantization):
    import gguf
    import ml_dtypes  # noqa: F401 - it teaches numpy the checkpoint's bfloat16
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(checkpoint, "config.json")).read_text())
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(checkpoint, "model.safetensors")).items():
        value = stored.astype(np.float32)
        if rotated := re.search(r"([qk])_proj", name):  # llama.cpp rotates neighbouring pairs.
            halves = value.reshape(heads[rotated[1]], 2, -1, value.shape[1])
            value = halves.swapaxes(1, 2).reshape(value.shape)
        kind = gguf.GGMLQuantizationType[quantization if value.ndim == 2 else "F32"]
        data = gguf.quants.quantize(value, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
