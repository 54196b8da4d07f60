"""An exported language model's folder, as Optimum and onnxruntime-genai lay it out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from attrs import frozen

from nnplug.bundles.bundle import TEXT, Bundle
from nnplug.bundles.text import TEXT_FILES, TOKENIZER, text_folder
from nnplug.errors import ModelError

_DECODERS: Final = ("model.onnx", "decoder_model_merged.onnx")
_CONTEXT_KEYS: Final = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


@frozen(kw_only=True)
class ModelFolder:
    """The files to load, and what the configuration says about generating."""

    path: Path
    """Where the tokenizer and the configuration are."""
    decoder: Path
    encoder: Path | None
    start_tokens: list[int]
    """What a decoder beside an encoder begins with."""
    end_tokens: list[int]
    context: int | None
    """The most tokens that the model can attend to."""


def unpack_folder(bundle: Bundle, scratch: Path) -> ModelFolder:
    """Read the tokenizer and the configuration that a bundle holds, by way of an empty folder."""
    files = bundle.folder(TEXT)
    if TOKENIZER not in files:
        raise ModelError(
            f"{bundle.name} holds no {TOKENIZER}. Compile a decoder that has its tokenizer "
            "beside it."
        )
    for name in files.keys() & TEXT_FILES:
        (scratch / name).write_bytes(files[name])
    if (folder := _configured(scratch, Path(bundle.name))).encoder:
        raise ModelError(f"{bundle.name} holds a decoder without its encoder. Give their folder.")
    return folder


def read_folder(model: Path) -> ModelFolder:
    """Read a folder, or the one that holds an .onnx file, directly or in a subfolder."""
    if not model.exists():
        raise ModelError(f"{model}: there is no such folder or file. Check the path.")
    near = model if model.is_dir() else model.parent
    if (path := text_folder(near)) is None:
        raise ModelError(
            f"{model} has no {TOKENIZER} {'in' if model.is_dir() else 'beside'} it. "
            "If it is a language model, save its tokenizer there."
        )
    return _configured(path, model)


def _configured(path: Path, model: Path) -> ModelFolder:
    genai = read_json(path / "genai_config.json")
    configs = [read_json(path / name) for name in ("generation_config.json", "config.json")]
    configs += [_section(genai, "model"), _section(configs[1], "text_config")]

    def numbers(*keys: str) -> list[int]:
        stated = ((key, each[key]) for each in configs for key in keys if key in each)
        return [number for key, value in stated for number in _whole_numbers(path, key, value)]

    named = _section(_section(genai, "model"), "decoder").get("filename")
    decoder = (
        _find_decoder(model, [str(named)] if named else _DECODERS) if model.is_dir() else model
    )
    encoder, start = None, []
    if any(each.get("is_encoder_decoder") for each in configs):
        encoder = decoder.with_name("encoder_model.onnx")
        if not (start := numbers("decoder_start_token_id")[:1]):
            raise ModelError(f"{path}: the configuration has no decoder_start_token_id. Add it.")
    return ModelFolder(
        path=path,
        decoder=decoder,
        encoder=encoder,
        start_tokens=start + numbers("forced_bos_token_id")[:1],
        end_tokens=numbers("eos_token_id"),
        context=next(iter(numbers(*_CONTEXT_KEYS)), None),
    )


def read_json(path: Path) -> dict[str, Any]:
    """Return a configuration file's object, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}. Mend it, or export again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object. Mend it, or export again.")
    return content


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}


def _whole_numbers(path: Path, key: str, value: object) -> list[int]:
    values: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(each) is int for each in values):
        raise ModelError(f"{path}: {key} is {json.dumps(value)}, but must be a whole number.")
    return values


def _find_decoder(folder: Path, names: Sequence[str]) -> Path:
    for path in (place / name for place in (folder, folder / "onnx") for name in names):
        if path.is_file():
            return path
    raise ModelError(f"{folder} has no {' or '.join(names)}. Give the decoder's .onnx file.")
