"""From a prompt to tokens and from tokens to text. It needs the `generate` extra."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jinja2.sandbox
import tokenizers

from nnplug.bundles.text import TOKENIZER
from nnplug.cli.text.folder import read_json
from nnplug.errors import ModelError


class Tokenizer:
    """A folder's tokenizer, with its chat template if it has one."""

    def __init__(self, folder: Path) -> None:
        try:
            self._compiled = tokenizers.Tokenizer.from_file(folder / TOKENIZER).compile()
        except ValueError as error:
            raise ModelError(f"cannot read {folder / TOKENIZER}: {error}") from None
        self._folder = folder
        self._config = read_json(folder / "tokenizer_config.json")
        self._special = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in self._config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def end_token(self) -> int | None:
        """The token that ends a turn, which a chat model's other files may not name."""
        token = self._special.get("eos_token")
        return self._compiled.token_to_id(token) if token else None

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """Return the prompt's tokens. With `chat` and a template, it is a user's message."""
        wrapped = self._as_message(prompt) if chat else None
        return self._compiled.encode(
            prompt if wrapped is None else wrapped,
            add_special_tokens=wrapped is None,  # A template writes its own.
            padding=None,
            truncation=None,
        ).ids

    def stream(self, before: list[int]) -> Callable[[int], str | None]:
        """Return what gives each next token's text, or None while a character is incomplete."""
        return self._compiled.decode_stream(before, skip_special_tokens=True).step

    def _as_message(self, prompt: str) -> str | None:
        # The template comes with the model, so it runs in the sandbox.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            if not (template := self._template()):
                return None
            return sandbox.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=time.strftime,
                **self._special,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(
                f"the chat template in {self._folder} failed: {error}. Add --raw to go without it."
            ) from None

    def _template(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").is_file():
            return file.read_text("utf-8-sig")
        template = self._config.get("chat_template")
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
