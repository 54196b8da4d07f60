"""`nnplug backends`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from nnplug.cli.invocation import Invocation, subcommand
from nnplug.cli.options import parse_backend_options
from nnplug.cli.probing import DEFAULT_TIMEOUT, probe
from nnplug.cli.report.backend import TABLES, markdown, sections
from nnplug.cli.terminal import heading, table
from nnplug.cli.values import timeout_option
from nnplug.output.wording import printable
from nnplug.plugins.registry import BackendStatus
from nnplug_spec import API_VERSION, Error

_STYLES: dict[str, str] = {BackendStatus.READY: "green", BackendStatus.BROKEN: "red"}


@subcommand("backends")
@click.argument("backend_id", metavar="[ID]", required=False)
@click.option("--markdown", "as_markdown", is_flag=True, help="Describe ID as a Markdown page.")
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="ID.KEY=VALUE",
    callback=parse_backend_options,
    help="Try the backend with one of its options set.",
)
@timeout_option(
    default=DEFAULT_TIMEOUT,
    help=f"How long a plugin may take to start. By default {DEFAULT_TIMEOUT:g}.",
)
def command(
    cli: Invocation,
    backend_id: str | None,
    as_markdown: bool,
    options: Mapping[str, Mapping[str, str]],
    timeout: float,
) -> None:
    """List the backends. For one ID, show its layers, fusions, options and factories.

    Each plugin is tried in a process of its own, so a broken one cannot spoil the list.
    """
    if as_markdown and (backend_id is None or cli.json):
        raise click.UsageError("--markdown needs the ID of one backend, and no --json.")
    registry = cli.runtime._registry
    entries = registry.entries
    if backend_id is not None:
        key = registry.entry(backend_id).id.lower()
        entries = [entry for entry in entries if entry.id.lower() == key]
    by_id = {registry.entry(id).id: values for id, values in options.items()}
    if others := sorted(by_id.keys() - {entry.id for entry in entries}):
        raise Error(f"only {backend_id} is tried here, so an option of {others[0]} has no effect.")
    with cli.terminal.progress("Trying the plugins"):
        reports = probe(entries, cli.plugin_folders, timeout, by_id)
    for report in reports:
        if (traceback := report.pop("traceback", None)) and cli.debug:
            cli.terminal.remark(traceback)

    if backend_id is None:
        cli.print(heading(f"Backends, for API {API_VERSION.dotted}"))
        cli.print(status_table(reports))
        # The listing stays small. A backend's tables come when it is asked for.
        reports = [{key: report[key] for key in report if key not in TABLES} for report in reports]
    elif as_markdown:
        cli.terminal.stdout.write(_page(reports[0]))
    else:
        for report in reports:
            _describe(cli, report)
    cli.emit({"api_version": API_VERSION.dotted, "backends": reports})


def status_table(reports: Sequence[Mapping[str, Any]]) -> Table:
    """One row for each backend, with its device or else what is wrong with it."""
    rows = table("id", "status", "API", "from", "device or reason")
    for report in reports:
        rows.add_row(
            printable(report["id"]),
            _status(report),
            report["api_version"] or "?",
            printable(report["distribution"] or ""),
            report["reason"] or report["device"] or report["description"] or "",
        )
    return rows


def _status(report: Mapping[str, Any]) -> Text:
    return Text(report["status"], style=_STYLES.get(report["status"], "yellow"))


def _describe(cli: Invocation, report: Mapping[str, Any]) -> None:
    cli.print(heading(": ".join(filter(None, [report["id"], report["description"]]))))
    facts = table()
    facts.add_row("status", _status(report))
    keys = {"reason": "reason", "device": "device", "API": "api_version", "from": "distribution"}
    for label, key in keys.items():
        if report[key]:
            facts.add_row(label, report[key])
    cli.print(facts)
    for section in sections(report) if report["support"] is not None else ():
        rows = table(*section.headers)
        for row in section.rows:
            rows.add_row(*map(printable, row))
        cli.section(section.title, rows if section.rows else f"  {section.when_empty}")


def _page(report: Mapping[str, Any]) -> str:
    if report["support"] is None:
        raise Error(f"{report['id']} is {report['status']}: {report['reason']}")
    origin = f"From {report['distribution']}, for nnplug's backend API {report['api_version']}."
    description = (report["description"] or "").rstrip(".")
    return markdown(
        report["id"], f"{description}. {origin}" if description else origin, sections(report)
    )
