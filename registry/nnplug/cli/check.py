"""`nnplug check`: test a backend against what it declares."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, subcommand
from nnplug.cli.options import isolate_option, parse_backend_options
from nnplug.cli.report.junit import render_junit
from nnplug.cli.report.scorecard import pair_share, render_scorecard, verdict
from nnplug.cli.values import PATH, POSITIVE, OutputFile, timeout_option
from nnplug.conformance import CheckReport, Failure, SubjectResult, check
from nnplug.conformance.report import details
from nnplug.conformance.request import DEFAULT_FOLDER, DEFAULT_TIMEOUT, Effort
from nnplug.output.files import writing
from nnplug.output.wording import counted, printable

backend_option = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="ID.KEY=VALUE",
    callback=parse_backend_options,
    help="Set one of the backend's options.",
)
hang_option = timeout_option(
    default=DEFAULT_TIMEOUT,
    help=f"When a load or a run counts as hung. By default after {DEFAULT_TIMEOUT:g} s.",
)
tolerance_option = click.option(
    "--float-tolerance",
    type=POSITIVE,
    metavar="X",
    help="The relative error allowed in float32, such as 4e-3 for TF32 or float16 arithmetic.",
)
reproducers_option = click.option(
    "--reproducers",
    type=PATH,
    default=DEFAULT_FOLDER,
    metavar="DIR",
    help=f"Where failing cases are saved. By default in {DEFAULT_FOLDER}.",
)


@subcommand("check")
@click.argument("backend", metavar="ID")
@click.argument("more_models", nargs=-1, type=PATH, metavar="")
@backend_option
@click.option(
    "--only",
    "-k",
    multiple=True,
    metavar="WORD",
    help="Check only what has WORD in its name: a layer, a factory, `rule`, `fusion`, `contract`.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Chooses the cases.")
@click.option(
    "--effort",
    type=click.Choice([effort.value for effort in Effort], case_sensitive=False),
    default=Effort.NORMAL.value,
    help="How many cases to draw.",
)
@click.option("--fail-fast", "-x", is_flag=True, help="Stop after the first subject that fails.")
@isolate_option
@hang_option
@tolerance_option
@reproducers_option
@click.option(
    "--models",
    multiple=True,
    type=PATH,
    metavar="FILE...",
    help="Also check the layers of these TFLite or ONNX models, which follow ID.",
)
@click.option(
    "--html",
    type=OutputFile(".html", ".htm"),
    metavar="FILE",
    help="Also write a scorecard, as one offline web page.",
)
@click.option("--junit", type=OutputFile(".xml"), metavar="FILE", help="Also write JUnit XML.")
def command(
    cli: Invocation,
    backend: str,
    more_models: Sequence[Path],
    html: Path | None,
    junit: Path | None,
    **settings: Any,
) -> int | None:
    """Test a backend against what it declares: its rules, fusions and factories, and the contract.

    Each failure is shrunk and saved, for `nnplug replay`.
    """
    # An option takes one value, so the rest of `--models FILE...` arrives as arguments.
    if more_models and not settings["models"]:
        raise click.UsageError(f"give one backend's id. Put --models before {more_models[0]}.")
    settings["models"] += more_models
    report = check(
        backend,
        plugin_folders=cli.plugin_folders,
        on_result=lambda result: cli.print(_line(result)),
        **settings,
    )
    for failure in report.failures:
        cli.print()
        show_failure(cli, failure)
    if report.declined:
        cli.section("Declined", *_declines(report))
    if report.unexercised:
        cli.section("Not exercised", *(f"  {claim}" for claim in report.unexercised))
    for note in report.notes:
        cli.print(f"\n{note}")
    cli.print()
    cli.print(_verdict(report))
    for path, render in ((html, render_scorecard), (junit, render_junit)):
        if path:
            with writing(path) as file:
                file.write(render(report, cli.plugin_folders))
    cli.emit(report.to_dict() | {"html": html, "junit": junit})
    return None if report.conforms else NEGATIVE_VERDICT


def show_failure(cli: Invocation, failure: Failure) -> None:
    """Print a failure with all its details."""
    count = f" in {failure.count} cases" if failure.count > 1 else ""
    cli.print(
        Text.assemble((printable(failure.subject), "bold"), ": ", (failure.kind + count, "red"))
    )
    for line in details(failure, cli.plugin_folders):
        cli.print(printable(f"  {line}"))


def _declines(report: CheckReport) -> Iterator[str]:
    """Each message once, since an engine may give the same for many rules."""
    subjects: dict[str, list[str]] = {}
    for result in report.subjects:
        for decline in result.declines:
            subjects.setdefault(decline.reason, []).append(f"{result.subject} ({decline.count})")
    for message, names in subjects.items():
        yield from map(printable, (f"  {', '.join(names)}:", f"    {message}"))


def _line(result: SubjectResult) -> Text:
    word, style = ("FAIL", "bold red") if result.failed else ("ok", "green")
    if not result.passed and not result.failed:
        word, style = "skip", "yellow"
    count = f"{result.passed}/{result.passed + result.failed}"
    about = "".join((result.description or "").partition("(")[1:])
    return Text.assemble(
        (f"{word:<4}", style),
        (f"{count:>8} {pair_share(result):>4}  ", "dim"),
        printable(result.subject),
        (f", {result.declined} declined" * bool(result.declined), "yellow"),
        (f" {about}".rstrip(), "dim"),
    )


def _verdict(report: CheckReport) -> Text:
    counts = f"{counted(report.passed, 'case')} passed, {report.failed} failed"
    counts += f", {report.declined} declined" if report.declined else ""
    counts += f", {report.skipped} skipped until the failures are fixed" if report.skipped else ""
    rules = [result for result in report.subjects if result.subject.startswith("rule ")]
    if untested := sum(not (result.passed or result.failed or result.declined) for result in rules):
        counts += f", {counted(untested, 'rule')} not tested"
    if report.pair_share is not None:
        counts += f", {int(100 * report.pair_share)}% of the pairs of traits covered"
    style = "bold red" if report.failed else "bold green" if report.conforms else "bold yellow"
    rest = f": {counts} (seed {report.seed})."
    return Text.assemble(f"{report.backend} ", (verdict(report), style), rest)
