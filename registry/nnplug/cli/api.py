"""`nnplug api`."""

import json
from pathlib import Path

import click
from rich.text import Text

from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, shared_options, subcommand
from nnplug.cli.terminal import table
from nnplug.cli.values import OutputFile
from nnplug.output.documents import document
from nnplug.output.files import writing
from nnplug.output.wording import counted, printable
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.diff import Bump, diff, required_bump
from nnplug.versioning.dump import dump

_STYLES = {Bump.NONE: "dim", Bump.MINOR: "green", Bump.MAJOR: "bold red"}


@subcommand("dump")
@click.option(
    "--output",
    "-o",
    type=OutputFile(".json"),
    metavar="FILE",
    help="Write to this file, not to stdout.",
)
def _dump(cli: Invocation, output: Path | None) -> None:
    """Write the installed contract as a snapshot."""
    snapshot = dump()
    text = snapshot.to_text()
    if output:
        with writing(output) as file:
            file.write(text.encode())
        cli.print(printable(f"Wrote API {snapshot.version.dotted} to {output}."))
    elif not cli.json:
        cli.terminal.stdout.write(text)
    cli.emit(json.loads(text))


@subcommand("diff")
@click.argument("old")
@click.argument("new")
def _diff(cli: Invocation, old: str, new: str) -> int | None:
    """Show what changed, and the bump it needs.

    OLD and NEW are versions, snapshot files, or `current` for the installed contract. The exit
    status is 1 if their version numbers differ by less than the changes need.
    """
    catalogue = Catalogue.shipped()
    before, after = (dump() if x == "current" else catalogue.resolve(x) for x in (old, new))
    changes = diff(before, after)
    needed, made = required_bump(changes), Bump.between(before.version, after.version)
    rows = table("symbol", "change", "implementer", "caller", elastic=("symbol", "change"))
    for change in changes:
        sides = [Text(str(bump), _STYLES[bump]) for bump in (change.implementer, change.caller)]
        rows.add_row(Text(printable(change.symbol)), Text(printable(change.detail)), *sides)
    if changes:
        cli.print(rows)
    cli.print(
        f"{before.version.dotted} to {after.version.dotted}: {counted(len(changes), 'change')}. "
        f"Required bump: {needed}." + " The version has not moved that far." * (needed > made)
    )
    cli.emit(
        {
            "old": before.version.dotted,
            "new": after.version.dotted,
            "changes": [
                document(c, implementer=str(c.implementer), caller=str(c.caller), bump=str(c.bump))
                for c in changes
            ],
            "required_bump": str(needed),
            "actual_bump": str(made),
        }
    )
    return NEGATIVE_VERDICT if needed > made else None


command = click.Group(
    "api",
    commands=[_dump, _diff],
    params=shared_options(),
    no_args_is_help=False,
    help="Write the backend API as data, or compare two versions of it.",
)
