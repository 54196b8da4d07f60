"""`nnplug diff`: find the first layer of a model that departs from the reference."""

from pathlib import Path

import attrs
import click
from rich.text import Text

from nnplug.blame import DiffReport, Divergence, diff
from nnplug.cli.check import reproducers_option, tolerance_option
from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, subcommand
from nnplug.cli.loading import load_network
from nnplug.cli.options import (
    InputOptions,
    ModelOptions,
    input_options,
    model_argument,
    model_options,
)
from nnplug.cli.terminal import table
from nnplug.conformance.report import describe_tensor, replay_command
from nnplug.output.wording import counted, printable, shortened

_LONGEST_NAME = 60
_MOST_ROWS = 5
_STYLES = {"agrees": "green", "drifts": "yellow", "wrong": "bold red", "skipped": "dim"}


@subcommand("diff")
@model_argument
@model_options
@input_options
@click.option("--layers", is_flag=True, help="Show the error and the drift at every layer.")
@click.option(
    "--steps",
    type=click.IntRange(0),
    metavar="N",
    help="Follow a decoder's session: the prompt, then N tokens.",
)
@tolerance_option
@reproducers_option
def command(
    cli: Invocation,
    model: Path,
    options: ModelOptions,
    inputs: InputOptions,
    layers: bool,
    steps: int | None,
    float_tolerance: float | None,
    reproducers: Path,
) -> int | None:
    """Give each layer, fusion or subgraph the same inputs as CpuRef, and name the first to depart.

    Rounding that only builds up is reported as drift, and is no failure.
    """
    loaded = load_network(cli, model, options, inputs, bind=False)
    cli.runtime.close()  # A device may allow only one runtime at a time.
    with cli.terminal.progress("Comparing layers") as progress:
        report = diff(
            model,
            inputs=loaded.inputs,
            steps=steps,
            plugin_folders=cli.plugin_folders,
            float_tolerance=float_tolerance,
            reproducers=reproducers,
            progress=progress,
            **attrs.asdict(options, recurse=False),
        )
    if layers:
        _show_units(cli, report)
    _show_outputs(cli, report)
    for note in report.notes[:_MOST_ROWS]:
        cli.print(printable(note))
    if (more := len(report.notes) - _MOST_ROWS) > 0:
        cli.print(f"And {counted(more, 'more note')}, which --json gives.")
    if report.first_divergence:
        _show_divergence(cli, report.first_divergence, report)
    else:
        compared = [unit for unit in report.units if unit.verdict != "skipped"]
        count = counted(sum(len(unit.layers) for unit in compared), "layer")
        backends = ", ".join(dict.fromkeys(unit.backend for unit in compared))
        where = f": {count} on {backends}"
        if report.step is not None:
            where += f", in the prompt and {counted(report.step, 'step')}"
        cli.print(Text.assemble(("No layer departs", "bold green"), f"{where}."))
    cli.emit({"model": model, **report.to_dict()})
    return NEGATIVE_VERDICT if report.first_divergence else None


def _show_units(cli: Invocation, report: DiffReport) -> None:
    rows = table(
        "layer", "backend", "verdict", "own error", "drift", numeric=("own error", "drift")
    )
    for unit in report.units:
        more = f" and {len(unit.layers) - 1} more" if len(unit.layers) > 1 else ""
        verdict = Text(unit.verdict, _STYLES[unit.verdict])
        errors = (
            "-" if n is None else f"{n:.1e}" for n in (unit.relative_error, unit.relative_drift)
        )
        rows.add_row(_short(unit.layers[0]) + more, unit.backend, verdict, *errors)
    cli.print(rows)
    cli.print()


def _show_divergence(cli: Invocation, found: Divergence, report: DiffReport) -> None:
    title = f"{_short(found.layer)} ({printable(found.type)}) on {found.backend}"
    if report.step is not None:
        title += f", at step {report.step}, after {counted(report.past_tokens or 0, 'token')}"
    cli.print(Text.assemble(("First wrong layer: ", "bold red"), (title, "bold")))
    facts = table()
    message = found.message
    for name in sorted({found.layer, *(t.name for t in found.outputs)}, key=len, reverse=True):
        message = message.replace(name, _short(name))
    facts.add_row(found.kind, printable(message))
    if found.parameters:
        facts.add_row("parameters", ", ".join(f"{k}={v}" for k, v in found.parameters.items()))
    facts.add_row("inputs", "\n".join(map(describe_tensor, found.inputs)))
    facts.add_row("outputs", "\n".join(map(describe_tensor, found.outputs)))
    if found.within:
        position = found.within.index(found.layer) + 1
        facts.add_row("within", f"layer {position} of {len(found.within)} that run as one")
    if (later := sum(unit.verdict == "wrong" for unit in report.units) - 1) > 0:
        facts.add_row("later", f"{later} more are wrong too (see --layers)")
    cli.print(facts)
    if found.reproducer:
        cli.print(f"  {replay_command(found.reproducer, cli.plugin_folders)}")


def _short(name: str) -> str:
    """Converters join the names of all that they fused. `--json` has the whole name."""
    return printable(shortened(name, _LONGEST_NAME))


def _show_outputs(cli: Invocation, report: DiffReport) -> None:
    if not report.outputs:
        return
    if not any(output.largest_drift for output in report.outputs):
        cli.print("The outputs are the same as the reference's.")
        return
    cause = "" if report.first_divergence else ", by rounding that builds up and no wrong layer"
    cli.print(f"The outputs differ from the reference's{cause}:")
    rows = table("output", "relative L2", "largest", numeric=("relative L2", "largest"))
    worst = sorted(report.outputs, key=lambda output: -output.relative_drift)
    for output in worst[:_MOST_ROWS]:
        errors = f"{output.relative_drift:.1e}", f"{output.largest_drift:.3g}"
        rows.add_row(printable(output.name), *errors)
    if len(worst) > _MOST_ROWS:
        rows.add_row(f"and {len(worst) - _MOST_ROWS} that drift no more")
    cli.print(rows)
