"""`nnplug replay`: run a saved failing case again."""

from collections.abc import Mapping
from pathlib import Path

import click
from rich.text import Text

from nnplug.cli.check import backend_option, hang_option, show_failure
from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, subcommand
from nnplug.cli.values import PATH
from nnplug.conformance import replay
from nnplug.conformance.reproducer import Reproducer


@subcommand("replay")
@click.argument("file", type=PATH)
@click.option("--backend", metavar="ID", help="Run it on another backend than the one that failed.")
@backend_option
@hang_option
@click.option(
    "--in-process",
    is_flag=True,
    help="Run it in this process, for a debugger. A crash or a hang is then not caught.",
)
def command(
    cli: Invocation,
    file: Path,
    backend: str | None,
    options: Mapping[str, Mapping[str, str]],
    timeout: float,
    in_process: bool,
) -> int | None:
    """Run a case that `nnplug check` or `nnplug diff` saved. Exit with 1 if it still fails."""
    backend = backend or Reproducer.load(file).backend
    failure = replay(
        file,
        backend=backend,
        options=options,
        plugin_folders=cli.plugin_folders,
        timeout=timeout,
        in_process=in_process,
    )
    if failure:
        show_failure(cli, failure)
    else:
        cli.print(Text.assemble(f"{backend} ", ("passes", "bold green"), " this case."))
    failures = [failure.to_dict()] if failure else []
    counts = {"passed": 1 - len(failures), "failed": len(failures)}
    cli.emit({"backend": backend, **counts, "failures": failures})
    return NEGATIVE_VERDICT if failure else None
