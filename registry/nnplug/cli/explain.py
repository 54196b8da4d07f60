"""`nnplug explain`."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import attrs
import click
import numpy as np

from nnplug.cli.feeds.feed import grouped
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
from nnplug.cli.values import OutputFile, step_option
from nnplug.decoding import Decoding
from nnplug.errors import InputError
from nnplug.graphs.decoder import Decoder
from nnplug.output.files import writing
from nnplug.output.wording import counted, printable
from nnplug_spec import Array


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
@click.option("--unfold", is_flag=True, help="Show every copy of a block of rows that repeats.")
@step_option
@model_options
@input_options
def command(
    cli: Invocation,
    model: Path,
    html: Path | None,
    slots: bool,
    wide: bool,
    unfold: bool,
    step: int | None,
    options: ModelOptions,
    inputs: InputOptions,
) -> None:
    """Show where each layer of a model runs and why, what is copied, and the memory it takes.

    The model is not run. Inputs matter only where their shapes or values decide the plan.
    """
    loaded = load_network(cli, model, options, inputs, bind=False, report=False)
    plan = loaded.plan
    if step is not None:
        decoding = Decoding(loaded.network)
        plan = decoding.plan(decoding.at_step(loaded.inputs, step))
    assumptions = list(_assumptions(loaded))
    with cli.terminal.progress("Following the open lengths"):
        survey = loaded.network._loaded.survey_lengths(_with_a_past(loaded))
    for assumption in assumptions:
        cli.note(assumption)
    if html:
        with writing(html) as file:
            file.write(render_page(plan, model.name, assumptions).encode())
        cli.note(f"wrote {html}")
    shares = summary.shares(plan._blueprint)
    if cli.json:
        lengths = [{"name": n, "padded": why is None, "reason": why} for n, why in survey.items()]
        about = {"model": model, "step": step, "assumptions": assumptions, "lengths": lengths}
        backends = [attrs.asdict(share) for share in shares]
        cli.emit({**about, "backends": backends, **plan.to_dict(), "html": html})
        return
    title = model.name if step is None else f"{model.name}, step {step}"
    where = ", ".join(plan.backends) or "no backend"
    cli.print(heading(printable(f"{title}: {counted(len(plan.layers), 'layer')} on {where}")))
    for name, content in PlanView(plan, wide=wide, unfold=unfold).sections(survey, slots=slots):
        cli.section(name, content)


def _with_a_past(loaded: Loaded) -> dict[str, Array]:
    """An empty cache has no length to follow, so a decoder is surveyed on a second prompt."""
    inputs, decoder = loaded.inputs, Decoder.of(loaded.network.inputs)
    if decoder is None or decoder.past({name: array.shape for name, array in inputs.items()}):
        return inputs
    try:
        decoding = Decoding(loaded.network)
    except InputError:
        return inputs
    outputs = loaded.plan.graph.outputs
    cache = {out: np.zeros(outputs[out].shape, outputs[out].dtype.numpy) for out in decoding.pairs}
    return decoding.following(inputs, cache, inputs[decoder.tokens][:, :3])


def _assumptions(loaded: Loaded) -> Iterator[str]:
    for name, feed in grouped(loaded.feeds, lambda feed: (feed.array.shape, feed.shape_is_assumed)):
        if feed.shape_is_assumed:
            flag = shlex.quote(f"{name}={','.join(map(str, feed.array.shape))}")
            yield f'the shape of "{name}" is open. Assumed --shape {flag}'
    for feed in loaded.feeds:
        if feed.is_made_up and feed.name in loaded.network._loaded.deciding:
            flag = shlex.quote(f"{feed.name}={','.join(map(str, feed.array.ravel().tolist()))}")
            yield f'the value of "{feed.name}" decides the plan. Assumed --input {flag}'
