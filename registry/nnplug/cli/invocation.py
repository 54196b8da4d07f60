"""One run of the command: its flags, its runtime, its output, and how it ends."""

import contextlib
import functools
import json
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
from rich.console import RenderableType
from rich.text import Text

import nnplug
from nnplug.cli.terminal import Terminal, heading
from nnplug.cli.values import PATH
from nnplug.output.documents import plain
from nnplug.output.wording import printable
from nnplug.runtime import Runtime
from nnplug_spec import Error

NEGATIVE_VERDICT = 1
BAD_INPUT = 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141

_MAX_ERROR_LINES = 30


class Invocation:
    """What every subcommand gets as its first argument."""

    def __init__(self, terminal: Terminal, *, json: bool) -> None:
        self.terminal = terminal
        self.json = json
        self.debug = False
        self.plugin_folders: list[Path] = []
        self.isolate: Mapping[str, str | None] = {}
        self.timeout: float | None = None
        self.resources = contextlib.ExitStack()
        """Closed when the command ends."""
        self._document: Mapping[str, Any] | None = None
        self._warnings: list[str] = []

    @functools.cached_property
    def runtime(self) -> Runtime:
        """A runtime that knows the installed plugins and those of `--plugin-folder`."""
        return self.resources.enter_context(
            Runtime(plugin_folders=self.plugin_folders, isolate=self.isolate, timeout=self.timeout)
        )

    def print(self, content: RenderableType = "") -> None:
        """Show part of the result to a person. With `--json` it does nothing."""
        if not self.json:
            self.terminal.print(content)

    def section(self, title: str, *content: RenderableType) -> None:
        """Print a blank line, a heading and its content."""
        for part in ("", heading(title), *content):
            self.print(part)

    def emit(self, document: Mapping[str, Any]) -> None:
        """Give the result for `--json`. It is written only if the command raises nothing."""
        self._document = document

    def note(self, message: str) -> None:
        """Print a remark on stderr."""
        self.terminal.remark(Text.assemble(("note: ", "cyan"), printable(message)))

    def warn(self, message: str) -> None:
        """Warn once, in one line on stderr, and under `warnings` in the document."""
        line = " ".join(message.split())
        if line not in self._warnings:
            self._warnings.append(line)
            self.terminal.remark(Text.assemble(("warning: ", "yellow"), printable(line)))

    def supervise(self, command: Callable[[], int | None]) -> int:
        """Run the command, turn whatever it raises into a message, and return the exit status."""
        try:
            status = self._attempt(command)
            if self.json and self._document is not None:
                document = plain({"warnings": self._warnings, **self._document})
                self.terminal.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
            self.terminal.stdout.flush()
        except BrokenPipeError:
            return _PIPE_CLOSED
        except OSError as error:
            if status != BAD_INPUT:
                self._fail(error, f"cannot write the result: {error.strerror}.")
            return BAD_INPUT
        return status

    def _attempt(self, command: Callable[[], int | None]) -> int:
        try:
            with warnings.catch_warnings(), self.resources:
                warnings.showwarning = lambda message, *_, **__: self.warn(str(message))
                return command() or 0
        except click.exceptions.Exit as done:
            return done.exit_code
        except BrokenPipeError:
            raise
        except KeyboardInterrupt as error:
            self._fail(error, "interrupted.")
            return _INTERRUPTED
        except Exception as error:
            self._fail(error, _message(error))
            return BAD_INPUT

    def _fail(self, error: BaseException, message: str) -> None:
        if self.debug:
            self.terminal.remark("".join(traceback.format_exception(error)))
        lines = [printable(line) for line in message.strip().split("\n")]
        if len(lines) > _MAX_ERROR_LINES and not self.debug:
            lines[_MAX_ERROR_LINES:] = ["... (--debug shows the rest)"]
        self.terminal.remark(Text.assemble(("error: ", "bold red"), "\n".join(lines)))
        self._document = {"error": {"type": _type(error), "message": message}}


def subcommand(name: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """Like `click.command`, with the shared flags, and the `Invocation` as first argument.

    The function returns None, or `NEGATIVE_VERDICT`. For bad input it raises `nnplug.Error`.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def callback(**arguments: Any) -> int | None:
            cli: Invocation = click.get_current_context().obj
            # What a plugin prints must not mix with the result.
            with contextlib.redirect_stdout(sys.stderr), cli.resources:
                return function(cli, **arguments)

        command = click.command(name)(callback)
        command.params += shared_options()
        return command

    return decorate


def shared_options() -> list[click.Parameter]:
    """The flags that may stand before or after any subcommand."""

    def remember(ctx: click.Context, option: click.Parameter, value: Any) -> None:
        if value and option.name == "plugin_folders":
            ctx.obj.plugin_folders += value
        elif value:
            setattr(ctx.obj, str(option.name), True)

    option = functools.partial(click.Option, callback=remember, expose_value=False, is_eager=True)
    return [
        option(
            ["--plugin-folder", "plugin_folders"],
            multiple=True,
            metavar="DIR",
            type=PATH,
            help="Also find the plugin project in DIR, or the projects under it.",
        ),
        option(["--json"], is_flag=True, help="Write one JSON document to stdout."),
        option(["--debug"], is_flag=True, help="Show a traceback with an error."),
    ]


def _type(error: BaseException) -> str:
    """Scripts match on this, so it is one of a fixed few, and never the name of a private class."""
    if isinstance(error, click.ClickException):
        return "UsageError"
    public = [getattr(nnplug, name) for name in nnplug.__all__ if name.endswith("Error")]
    known = [*public, OSError, MemoryError, KeyboardInterrupt]
    return next((kind.__name__ for kind in type(error).__mro__ if kind in known), "UnexpectedError")


def _message(error: Exception) -> str:
    if isinstance(error, click.UsageError) and error.ctx is not None:
        return f"{error.format_message()}\nSee `{error.ctx.command_path} --help`."
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, Error):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, MemoryError):
        return "out of memory. Use smaller shapes, or a machine with more."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return f"unexpected {type(error).__name__}: {error}\nAdd --debug to see where it came from."
