"""The `nnplug` command. A subcommand is `command` in the module of its name, imported on use."""

import importlib.metadata
import sys
from collections.abc import Sequence

import click

from nnplug.cli.invocation import Invocation, shared_options
from nnplug.cli.terminal import open_terminal
from nnplug_spec import API_VERSION
from nnplug_spec.errors import did_you_mean

__all__ = ["main"]

# The summaries are here so that `nnplug --help` imports no subcommand.
_SECTIONS = {
    "Run models": {
        "demo": "Read a handwritten digit across backends, offline.",
        "backends": "List the plugins, or show what one of them supports.",
        "run": "Run a model on files or on seeded random inputs.",
        "generate": "Stream text from an exported language model.",
        "explain": "Show where each layer runs, why, and what is copied.",
        "bench": "Time a model, whole and per layer.",
        "compile": "Write a bundle: a model and what its backends compile, in one file.",
        "cache": "Show or clear the compile cache.",
    },
    "Write a backend": {
        "new": "Write a working plugin project.",
        "check": "Test a backend against what it declares.",
        "diff": "Find the first layer that departs from the reference.",
        "replay": "Run a saved failing case again.",
        "coverage": "Show how much of some models a backend takes.",
        "compat": "Judge plugins against the API version, or a bundle against this machine.",
        "api": "Write the backend API as data, or compare two versions of it.",
    },
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in _SECTIONS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            if ctx.resilient_parsing:
                return None
            ctx.fail(f'there is no command "{cmd_name}".{did_you_mean(cmd_name, names)}')
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(list(summaries.items()))


@click.group(cls=_LazyGroup, params=shared_options(), invoke_without_command=True)
@click.option("--version", is_flag=True, help="Show the version and exit.")
@click.pass_context
def _group(ctx: click.Context, version: bool) -> None:
    """Run TFLite and ONNX models on pluggable backends. Start with `nnplug demo`."""
    cli: Invocation = ctx.obj
    if version:
        release = importlib.metadata.version("nnplug")
        cli.print(f"nnplug {release}, backend API {API_VERSION.dotted}")
        cli.emit({"version": release, "api_version": API_VERSION.dotted})
        ctx.exit()
    if ctx.invoked_subcommand is None:
        if cli.json:
            ctx.fail("Missing command.")
        click.echo(ctx.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line. Return 0 for success, 1 for a negative verdict, 2 for bad input.

    Without `arguments` it takes the process's own, and keeps stdout to itself until the exit.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    with open_terminal(until_exit=arguments is None) as terminal:
        # A usage error can come before the flag is parsed, and must be a document all the same.
        invocation = Invocation(terminal, json="--json" in words)
        return invocation.supervise(lambda: _dispatch(words, invocation))


def _dispatch(words: list[str], invocation: Invocation) -> int | None:
    with _group.make_context(
        "nnplug", words, obj=invocation, help_option_names=["-h", "--help"], max_content_width=100
    ) as ctx:
        status: int | None = _group.invoke(ctx)
    return status
