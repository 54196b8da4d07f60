"""The files beside a decoder that `nnplug generate` reads, and that its bundle holds."""

from pathlib import Path
from typing import Final

TOKENIZER: Final = "tokenizer.json"
TEXT_FILES: Final = (
    TOKENIZER,
    "tokenizer_config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "genai_config.json",
)


def text_folder(near: Path) -> Path | None:
    """Return the folder that has a language model's tokenizer: this one, or the one above."""
    return next((p for p in (near, near.absolute().parent) if (p / TOKENIZER).is_file()), None)


def read_text_files(decoder: Path) -> dict[str, bytes]:
    """Return those of the files that this decoder has, by name."""
    folder = text_folder(decoder.parent)
    paths = [folder / name for name in TEXT_FILES] if folder else []
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
