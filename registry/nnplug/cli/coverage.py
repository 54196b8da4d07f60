"""`nnplug coverage`: how much of some models a backend takes, and what to add next."""

from pathlib import Path

import click
from attrs import evolve

from nnplug.cli.feeds.feed import grouped
from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.loading import load_network, read_inputs
from nnplug.cli.options import InputOptions, ModelOptions, input_options, model_options
from nnplug.cli.terminal import heading, table
from nnplug.cli.values import PATH
from nnplug.coverage import CoverageReport, measure_plans
from nnplug.graphs.signature import matching
from nnplug.output.wording import counted, printable
from nnplug.plan import Plan
from nnplug_spec import Error

_MOST_GAPS = 10


@subcommand("coverage")
@click.argument("backend_id", metavar="ID")
@click.argument(
    "models",
    metavar="MODEL...",
    nargs=-1,
    required=True,
    type=PATH,
)
@model_options
@input_options
def command(
    cli: Invocation,
    backend_id: str,
    models: tuple[Path, ...],
    options: ModelOptions,
    inputs: InputOptions,
) -> None:
    """Show the share of each MODEL that the backend ID takes, and the rules that it lacks.

    It plans with ID first, and runs nothing. With several models, a --shape or an --input goes to
    those that have an input of that name.
    """
    registry = cli.runtime._registry
    entry = registry.entry(backend_id)
    own = next((o for id, o in options.options.items() if registry.entry(id) is entry), None)
    backend = registry.backend(entry, own)  # Loading would only warn if it is unavailable.
    options = evolve(options, backends=f"{entry.id},{options.backends or ''}")
    plans = _plans(cli, list(dict.fromkeys(models)), options, inputs)
    report = measure_plans({name: (backend, plan) for name, plan in plans.items()})
    _show_models(cli, report)
    _show_gaps(cli, report)
    cli.emit(report.to_dict())


def _plans(
    cli: Invocation, models: list[Path], options: ModelOptions, inputs: InputOptions
) -> dict[str, Plan]:
    plans = {}
    names = _input_names(models, options, inputs)
    for model in models:
        foreign = set().union(*names.values()) - names.get(model, set())
        shapes = {
            pattern: shape
            for pattern, shape in options.shapes.items()
            if matching(pattern, names.get(model, ())) or not matching(pattern, foreign)
        }
        given = tuple(text for text in inputs.given if text.partition("=")[0] not in foreign)
        own_options, own_inputs = evolve(options, shapes=shapes), evolve(inputs, given=given)
        try:
            loaded = load_network(cli, model, own_options, own_inputs, bind=False, report=False)
        except Error as error:
            if len(models) > 1 and model.name not in str(error):
                error.add_note(f"The model is {model}.")
            raise
        for name, feed in grouped(loaded.feeds, lambda feed: feed.story):
            if feed.shape_is_assumed:
                cli.note(f'{model.name}: assumed {list(feed.array.shape)} for "{name}".')
        plans[str(model)] = loaded.plan
        loaded.network.close()
    return plans


def _input_names(
    models: list[Path], options: ModelOptions, inputs: InputOptions
) -> dict[Path, set[str]]:
    """Read the models an extra time only if there are flags to share out among them."""
    if len(models) == 1 or not (options.shapes or inputs.given):
        return {}
    return {model: {spec.name for spec in read_inputs(model, options)} for model in models}


def _show_models(cli: Invocation, report: CoverageReport) -> None:
    layers, arithmetic = _percent(report.layer_share), _percent(report.arithmetic_share)
    verdict = f"{report.backend} takes {layers} of the layers and {arithmetic} of the arithmetic"
    cli.print(heading(verdict + (", on average" if len(report.models) > 1 else "")))
    numeric = ("layers", "layer share", "operations", "arithmetic share")
    rows = table("model", *numeric, numeric=numeric)
    for model in report.models:
        rows.add_row(
            printable(model.name),
            f"{model.layers_taken} of {model.layers}",
            _percent(model.layer_share),
            f"{model.operations:,}",
            _percent(model.arithmetic_share),
        )
    cli.print(rows)


def _show_gaps(cli: Invocation, report: CoverageReport) -> None:
    if not report.gaps:
        return
    cli.section("What it leaves, by the arithmetic that it would gain")
    for gap in report.gaps[:_MOST_GAPS]:
        what = f"{gap.type}, {counted(gap.layers, 'layer')}"
        gain = _percent(gap.arithmetic_share)
        cli.print(printable(f"  {gain:>7}  {what}: {'; '.join(gap.reasons)}"))
        if gap.rule:
            cli.print(printable(f"           {gap.rule}"))
    if (more := len(report.gaps) - _MOST_GAPS) > 0:
        cli.print(f"  and {more} more, which --json lists")
    if report.best_rule:
        cli.section("The rule that would gain most", printable(f"  {report.best_rule}"))
        decorator = report.best_rule.replace("Supports", "@backend.implements", 1)
        cli.print("or, in the short form:")
        cli.print(printable(f"  {decorator}"))


def _percent(share: float) -> str:
    """Round, but never to all or nothing."""
    text = f"{share:.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < share < 1 else text
