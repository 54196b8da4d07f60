"""The kinds of value that flags take, so that every command reads them alike."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import click


class _Path(click.Path):
    """A shell expands no `~` after `--flag=`, and an unset variable must not mean this folder."""

    def __init__(self) -> None:
        super().__init__(readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty.", param, ctx)
        if value in ("-", "/dev/stdout"):  # The command keeps stdout for its own result.
            self.fail(f'"{value}" does not stand for a stream here. Give a file.', param, ctx)
        return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises on `~nobody`)


class OutputFile(_Path):
    """A file to write, with one of these suffixes or none. It is checked before any work is done.

    Requiring the suffix stops a typo from overwriting the model, and reserves other suffixes.
    """

    def __init__(self, *suffixes: str) -> None:
        super().__init__()
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        if path.is_dir():
            self.fail(f"{path} is a folder. Name a file.", param, ctx)
        if not path.parent.is_dir():
            self.fail(f"cannot write {path}: its folder does not exist. Make it first.", param, ctx)
        if path.suffix.lower() not in ("", *self._suffixes):
            self.fail(f"the name of {path} must end in {' or '.join(self._suffixes)}.", param, ctx)
        return path


class _Positive(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """`click.FloatRange` lets NaN through."""

    name = "number"
    _MOST = 1e6  # Waits much longer than this overflow the system's timers.

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not 0 < number <= self._MOST:
            self.fail(f'"{value}" is not a number above 0 and up to {self._MOST:,.0f}.', param, ctx)
        return number


PATH = _Path()
POSITIVE = _Positive()

timeout_option = functools.partial(click.option, "--timeout", type=POSITIVE, metavar="SECONDS")
step_option = click.option(
    "--step",
    type=click.IntRange(0),
    metavar="N",
    help="Take step N of a decoder's session: 0 is the prompt, and each later one a token.",
)
