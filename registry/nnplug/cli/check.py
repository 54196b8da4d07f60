"""`nnplug check`: test a backend against what it declares."""

from typing import Any

import click
from rich.text import Text

from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, subcommand
from nnplug.cli.options import isolate_option, parse_backend_options
from nnplug.cli.values import PATH, POSITIVE, timeout_option
from nnplug.conformance import CheckReport, Failure, SubjectResult, check
from nnplug.conformance.report import details
from nnplug.conformance.request import DEFAULT_FOLDER, DEFAULT_TIMEOUT, Effort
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
def command(cli: Invocation, backend: str, **settings: Any) -> int | None:
    """Test a backend against what it declares: its rules, fusions and factories, and the contract.

    Each failure is shrunk and saved, for `nnplug replay`.
    """
    report = check(
        backend,
        plugin_folders=cli.plugin_folders,
        on_result=lambda result: cli.print(_line(result)),
        **settings,
    )
    for failure in report.failures:
        cli.print()
        show_failure(cli, failure)
    if report.unexercised:
        cli.section("Not exercised", *(f"  {claim}" for claim in report.unexercised))
    for note in report.notes:
        cli.print(f"\n{note}")
    cli.print()
    cli.print(_verdict(report))
    cli.emit(report.to_dict())
    return None if report.conforms else NEGATIVE_VERDICT


def show_failure(cli: Invocation, failure: Failure) -> None:
    """Print a failure with all its details."""
    count = f" in {failure.count} cases" if failure.count > 1 else ""
    cli.print(
        Text.assemble((printable(failure.subject), "bold"), ": ", (failure.kind + count, "red"))
    )
    for line in details(failure, cli.plugin_folders):
        cli.print(printable(f"  {line}"))


def _line(result: SubjectResult) -> Text:
    word, style = ("FAIL", "bold red") if result.failed else ("ok", "green")
    if not result.passed and not result.failed:
        word, style = "skip", "yellow"
    count = f"{result.passed}/{result.passed + result.failed}"
    about = "".join((result.description or "").partition("(")[1:])
    return Text.assemble(
        (f"{word:<4}", style),
        (f"{count:>8}  ", "dim"),
        result.subject,
        (f" {about}".rstrip(), "dim"),
    )


def _verdict(report: CheckReport) -> Text:
    counts = f"{counted(report.passed, 'case')} passed, {report.failed} failed"
    counts += f", {report.skipped} skipped until the failures are fixed" if report.skipped else ""
    rules = [result for result in report.subjects if result.subject.startswith("rule ")]
    if untested := sum(not (result.passed or result.failed) for result in rules):
        counts += f", {counted(untested, 'rule')} not tested"
    verdict = ("conforms", "bold green") if report.conforms else ("was not tested", "bold yellow")
    if report.failed:
        verdict = ("does not conform", "bold red")
    return Text.assemble(f"{report.backend} ", verdict, f": {counts} (seed {report.seed}).")
