"""`nnplug new`: write a working plugin project."""

import shlex
from pathlib import Path

import click

from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.scaffold import TEMPLATES, create_project
from nnplug.cli.terminal import heading
from nnplug.cli.values import PATH
from nnplug.output.wording import printable


@subcommand("new")
@click.argument("backend_id", metavar="ID")
@click.option(
    "--dir",
    "folder",
    metavar="DIR",
    type=PATH,
    help="The project's folder. By default, one named ID. No file in it is overwritten.",
)
@click.option(
    "--template",
    type=click.Choice(list(TEMPLATES), case_sensitive=False),
    default="arrays",
    show_default=True,
    help=" ".join(f"{name}: {template.summary}." for name, template in TEMPLATES.items()),
)
def command(cli: Invocation, backend_id: str, folder: Path | None, template: str) -> None:
    """Write a plugin project for the backend ID. It installs and passes `nnplug check`."""
    project = create_project(backend_id, folder or Path(backend_id), template)
    # To pip, a bare word is a name to look up on an index.
    target = str(project.folder) if project.folder.is_absolute() else f"./{project.folder}"
    steps = [
        f"pip install --editable {shlex.quote(target)}",
        f"nnplug check {backend_id}",
        f"nnplug run MODEL --backends {backend_id}",
    ]
    cli.print(heading(f"Wrote {backend_id}: {TEMPLATES[template].summary}"))
    for path in project.files:
        cli.print(f"  {printable(str(path))}")
    cli.section("Next", *(f"  {printable(step)}" for step in steps))
    cli.emit(
        {
            "id": backend_id,
            "template": template,
            "folder": project.folder,
            "package": project.package,
            "files": project.files,
            "next": steps,
        }
    )
