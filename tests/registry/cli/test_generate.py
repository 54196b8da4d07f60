import json
import sys
from pathlib import Path

import onnx
import pytest

from support import decoders
from support.cli import nnplug, refusal
from support.language_models import END, LETTERS, TEMPLATE, export, greedy_tokens

pytest.importorskip("tokenizers")


def generate(model, prompt="Hello", *more):
    result = nnplug("generate", model, "--backends=CpuRef", "--prompt", prompt, "--json", *more)
    assert result.status == 0, result.stderr
    return result.json


def ids(text):
    return [LETTERS.index(letter) for letter in text]


@pytest.fixture
def folder(tmp_path):
    return export(tmp_path / "model")


@pytest.mark.parametrize("prompt", ["Hello", "A prompt of more than one chunk. " * 5])
@pytest.mark.parametrize("genai", [False, True])
def test_greedy_tokens_are_onnx_runtimes(tmp_path, genai, prompt):
    result = generate(export(tmp_path / "model", genai=genai), prompt, "--max-tokens=12")
    assert result["tokens"] == greedy_tokens(result["model"], ids(prompt), 12)
    assert result["text"] == "".join(LETTERS[id] for id in result["tokens"] if id < len(LETTERS))
    assert result["finish_reason"] == "max_tokens"
    assert min(result["prefill_tokens_per_second"], result["decode_tokens_per_second"]) > 0


def test_a_file_in_a_subfolder_finds_its_tokenizer(folder):
    (folder / "onnx").mkdir()
    moved = (folder / "model.onnx").rename(folder / "onnx" / "model.onnx")
    assert {generate(path, "Hi", "--max-tokens=1")["model"] for path in (folder, moved)} == {
        str(moved)
    }


def test_it_stops_at_any_end_token_and_leaves_that_out_of_the_text(folder):
    tokens = greedy_tokens(folder / "model.onnx", ids("Hello"), 3)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, tokens[2]]}))
    result = generate(folder)
    assert result["tokens"] == tokens[: tokens.index(tokens[2]) + 1]
    assert (result["finish_reason"], len(result["text"])) == ("end", len(result["tokens"]) - 1)


def test_it_stops_when_the_context_is_full(tmp_path):
    folder = export(tmp_path / "model", genai=True, context_length=8)
    result = generate(folder)
    assert (len(result["tokens"]), result["finish_reason"]) == (3, "context")
    assert "context of 8" in refusal("generate", folder, "--prompt=Too long for it")


@pytest.mark.parametrize("in_config", [False, True])
def test_the_chat_template_wraps_the_prompt_unless_it_is_raw(folder, in_config):
    config = {"eos_token": {"content": END}}
    if in_config:
        config["chat_template"] = [{"name": "default", "template": TEMPLATE}]
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("A:", "A:\r\n"), "utf-8-sig")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    wrapped = [*ids("[user]{{ 1"), len(LETTERS), *ids("A:")]
    assert generate(folder, "{{ 1", "--max-tokens=1")["prompt_tokens"] == wrapped
    assert generate(folder, "Hi", "--max-tokens=1", "--raw")["prompt_tokens"] == ids("Hi")


def test_a_template_cannot_reach_python(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    message = refusal("generate", folder, "--prompt=Hi")
    assert "unsafe" in message and "--raw" in message


def test_a_seed_fixes_the_draws(folder):
    first, again, other = (
        generate(folder, "Hi", "--max-tokens=8", "--temperature=2", f"--seed={seed}")["tokens"]
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_models_control_characters_stay_text(folder):
    (first,) = greedy_tokens(folder / "model.onnx", ids("Hello"), 1)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["\x1b[2J[bold]\n"] = vocabulary.pop(LETTERS[first])
    (folder / "tokenizer.json").write_text(json.dumps(content))
    result = nnplug("generate", folder, "--backends=CpuRef", "--prompt=Hello", "--max-tokens=1")
    assert result.stdout == "\\x1b[2J[bold]\n\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{", "cannot read"),
        ("model.onnx", None, "has no model.onnx"),
        ("config.json", "{", "config.json is not JSON"),
        ("config.json", '{"eos_token_id": "2"}', "must be a whole number"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, words):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert words in refusal("generate", folder, "--prompt=Hi")


def test_a_prompt_with_no_tokens_is_refused(folder):
    assert "no tokens" in refusal("generate", folder, "--prompt=")


def test_without_the_extra_it_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, "nnplug.cli.text.tokenizer", raising=False)
    assert "pip install jinja2 tokenizers" in refusal("generate", folder, "--prompt=Hi")


@pytest.mark.slow
def test_an_encoder_and_a_decoder_translate():
    prompt = "translate English to German: The house is wonderful."
    assert generate(decoders.exported("t5-small"), prompt)["text"] == "Das Haus ist wunderbar."


@pytest.mark.parametrize(("backend", "is_told"), [("CpuRef", False), ("Pointwise", True)])
def test_it_says_when_packed_weights_become_floats(tmp_path, backend, is_told):
    folder = export(tmp_path / "model", genai=True)
    onnx.save(decoders.with_runtime_operators(packed=True), folder / "decoder.onnx")
    plugins = f"--plugin-folder={Path(__file__).parents[3] / 'docs' / 'examples' / 'pointwise'}"
    flags = "--prompt=Hi", "--max-tokens=1", f"--backends={backend}", plugins, "--json"
    warnings = nnplug("generate", folder, *flags).json["warnings"]
    assert any("became floats" in each for each in warnings) == is_told


def test_another_command_names_the_model_in_a_folder(folder):
    assert f"such as {folder / 'model.onnx'}" in refusal("explain", folder)
