"""`nnplug explain`."""

from collections.abc import Iterator
from pathlib import Path

import attrs
import click

from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.loading import Loaded, load_network
from nnplug.cli.options import (
    InputOptions,
    ModelOptions,
    input_options,
    model_argument,
    model_options,
)
from nnplug.cli.plan_view import PlanView
from nnplug.cli.report import summary
from nnplug.cli.report.page import render_page
from nnplug.cli.terminal import heading
from nnplug.cli.values import OutputFile
from nnplug.output.files import writing
from nnplug.output.wording import counted, printable


@subcommand("explain")
@model_argument
@click.option(
    "--html",
    metavar="FILE",
    type=OutputFile(".html", ".htm"),
    help="Also write the plan as one offline web page.",
)
@click.option("--slots", is_flag=True, help="List every tensor's slots and their factories.")
@click.option("--wide", is_flag=True, help="Show long names whole, as --pin takes them.")
@model_options
@input_options
def command(
    cli: Invocation,
    model: Path,
    html: Path | None,
    slots: bool,
    wide: bool,
    options: ModelOptions,
    inputs: InputOptions,
) -> None:
    """Show where each layer of a model runs and why, what is copied, and the memory it takes.

    The model is not run. Inputs matter only where their shapes or values decide the plan.
    """
    loaded = load_network(cli, model, options, inputs, bind=False, report=False)
    plan, assumptions = loaded.plan, list(_assumptions(loaded))
    if html:
        with writing(html) as file:
            file.write(render_page(plan, model.name, assumptions).encode())
    if cli.json:
        shares = [attrs.asdict(share) for share in summary.shares(plan._blueprint)]
        about = {"model": model, "assumptions": assumptions, "backends": shares}
        cli.emit({**about, **plan.to_dict(), "html": html})
    else:
        where = ", ".join(plan.backends) or "no backend"
        cli.print(
            heading(printable(f"{model.name}: {counted(len(plan.layers), 'layer')} on {where}"))
        )
        for title, content in PlanView(plan, wide=wide).sections(slots=slots):
            cli.section(title, content)
    for assumption in assumptions:
        cli.note(assumption)
    if html:
        cli.note(f"wrote {html}")


def _assumptions(loaded: Loaded) -> Iterator[str]:
    for feed in loaded.feeds:
        if feed.shape_is_assumed:
            shape = ",".join(map(str, feed.array.shape))
            yield f'the shape of "{feed.name}" is open. Assumed --shape {feed.name}={shape}'
        if feed.is_made_up and feed.name in loaded.network._loaded.deciding:
            values = ",".join(map(str, feed.array.ravel().tolist()))
            flag = f"--input {feed.name}={values}"
            yield f'the value of "{feed.name}" decides the plan. Assumed {flag}'
