"""`nnplug compat`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
from rich.text import Text

from nnplug.arguments import Request
from nnplug.bundles import fit
from nnplug.bundles.bundle import SUFFIX, is_bundle, open_bundle
from nnplug.cli.invocation import NEGATIVE_VERDICT, Invocation, subcommand
from nnplug.cli.options import backend_option, isolate_option
from nnplug.cli.terminal import table
from nnplug.cli.values import timeout_option
from nnplug.errors import ModelError
from nnplug.limits import Limits
from nnplug.output.wording import printable
from nnplug.plugins.discovery import with_plugin_path
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.importing import settle
from nnplug.versioning.compat.targets import find_plugins
from nnplug.versioning.compat.verdict import Verdict, judge
from nnplug_spec import API_VERSION, BackendVersion

_STYLES = dict(zip(Severity, ("bold red", "yellow", "cyan", "green"), strict=True))


@subcommand("compat")
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option(
    "--api",
    "apis",
    multiple=True,
    metavar="X.Y|FILE",
    help="Judge against this version or snapshot, not this host. Repeat it for a matrix.",
)
@click.option("--matrix", is_flag=True, help="Judge against every known version too.")
@click.option("--markdown", is_flag=True, help="Write the result as Markdown.")
@click.option(
    "--import",
    "importing",
    is_flag=True,
    help="Also import each plugin in a child process. This runs its code.",
)
@timeout_option(help="How long an import may take (20 s), or a call to an isolated backend (60 s).")
@backend_option
@isolate_option
def command(
    cli: Invocation,
    targets: tuple[str, ...],
    apis: tuple[str, ...],
    matrix: bool,
    markdown: bool,
    importing: bool,
    timeout: float | None,
    options: dict[str, dict[str, str]],
    isolate: dict[str, str | None],
) -> int | None:
    """Judge plugins against the backend API, without running their code.

    A TARGET is an installed id, a wheel, an sdist or a source folder. With none, it is everything
    installed. The exit status is 1 if a plugin is incompatible with a version asked for.

    A TARGET may instead be one bundle. Its backends are then created, with any --option and
    --isolate, and the exit status is 1 unless all of them fit.
    """
    if markdown and cli.json:
        raise click.UsageError("Give --markdown or --json, not both.")
    if any(is_bundle(target) or target.lower().endswith(SUFFIX) for target in targets):
        if len(targets) > 1 or apis or matrix or importing:
            raise click.UsageError("Give a bundle alone, without --api, --matrix or --import.")
        cli.isolate, cli.timeout = isolate, timeout
        return _judge_bundle(cli, targets[0], Request.of(options=options), markdown)
    if options or isolate:
        raise click.UsageError("--option and --isolate are for a bundle.")
    catalogue = Catalogue.shipped()
    words = [word for api in apis for word in ([api] if Path(api).is_file() else api.split(","))]
    asked = {catalogue.add(word.strip()) for word in words} or {API_VERSION}
    versions = sorted(asked.union(catalogue.versions if matrix else ()))
    folders = with_plugin_path(cli.plugin_folders)
    plugins = find_plugins(targets, folders, cli.resources, whole=importing)
    rows = judge(plugins, versions, catalogue, as_declared=not apis)
    if importing and API_VERSION not in versions:
        cli.note(f"--import can test only this host's version, {API_VERSION.dotted}.")
    elif importing:
        rows = [[settle(verdict, timeout or 20.0) for verdict in row] for row in rows]
    # A plugin's top-level verdict is its first failure, or else that of the latest version.
    chosen = [
        next((v for v in among if not v.compatible), among[-1])
        for among in ([verdict for verdict in row if verdict.api in asked] for row in rows)
    ]
    headers = ["plugin", "distribution", "declares", "needs", *(v.dotted for v in versions)]
    cells = [_cells(verdict, row) for verdict, row in zip(chosen, rows, strict=True)]
    if markdown:
        cli.terminal.stdout.write("".join(f"{line}\n" for line in _markdown(headers, cells, rows)))
    else:
        _show(cli, headers, cells, rows)
    cli.emit(
        {
            "api_version": API_VERSION.dotted,
            "versions": [version.dotted for version in versions],
            "plugins": list(map(_plugin_document, chosen, rows)),
        }
    )
    return None if all(verdict.compatible for verdict in chosen) else NEGATIVE_VERDICT


def _judge_bundle(cli: Invocation, path: str, request: Request, markdown: bool) -> int | None:
    if (bundle := open_bundle(path, Limits())) is None:
        raise ModelError(f"{path}: there is no such file, or it cannot be read. Check the path.")
    verdicts = fit.Fit(bundle, request, cli.runtime._registry, {}).verdicts()
    headers = ["backend", "verdict", "reason"]
    cells = [[each.id, each.verdict, each.reason] for each in verdicts]
    if markdown:
        cli.terminal.stdout.write("".join(f"{line}\n" for line in _markdown_table(headers, cells)))
    else:
        rows = table(*headers)
        for id, verdict, reason in cells:
            style = "green" if verdict == fit.Verdict.FITS else "yellow"
            rows.add_row(Text(printable(id)), Text(verdict, style), Text(printable(reason)))
        cli.print(rows)
    backends = list(map(attrs.asdict, verdicts))
    cli.emit({"path": path, "version": bundle.manifest.nnplug, "backends": backends})
    return None if all(each.verdict is fit.Verdict.FITS for each in verdicts) else NEGATIVE_VERDICT


def _dotted(version: BackendVersion | None) -> str | None:
    return version.dotted if version else None


def _plugin_document(chosen: Verdict, row: Sequence[Verdict]) -> dict[str, Any]:
    source, matrix = chosen.plugin.source, {each.api.dotted: _document(each) for each in row}
    return {"id": source.id, "distribution": source.provider, **_document(chosen), "matrix": matrix}


def _document(verdict: Verdict) -> dict[str, Any]:
    findings = [attrs.asdict(f) | {"fix": f.fix or None} for f in verdict.findings]
    return {
        "api_version": verdict.api.dotted,
        "declared": _dotted(verdict.plugin.source.api_version),
        "required": _dotted(verdict.required),
        "compatible": verdict.compatible,
        "imported": verdict.imported,
        "problems": [f for f in findings if f["severity"] in (Severity.ERROR, Severity.WARNING)],
        "unseen": [f for f in findings if f["severity"] is Severity.UNSEEN],
        "notes": [f for f in findings if f["severity"] is Severity.NOTE],
    }


def _cells(chosen: Verdict, row: Sequence[Verdict]) -> list[str]:
    source = chosen.plugin.source
    declared = dict.fromkeys(_dotted(verdict.plugin.source.api_version) or "?" for verdict in row)
    required = dict.fromkeys(_dotted(verdict.required) or "?" for verdict in row)
    answers = ["yes" if verdict.compatible else "no" for verdict in row]
    names = [printable(source.id), printable(source.provider)]
    return [*names, ", ".join(declared), ", ".join(required), *answers]


def _findings(row: Sequence[Verdict]) -> list[Finding]:
    """Each finding once, however many versions share it."""
    first: dict[object, Finding] = {}
    for f in (finding for verdict in row for finding in verdict.findings):
        first.setdefault((f.severity, f.kind, f.place, f.symbol or f.message), f)
    return list(first.values())


def _show(
    cli: Invocation, headers: list[str], cells: list[list[str]], rows: list[list[Verdict]]
) -> None:
    matrix = table(*headers)
    for line in cells:
        answers = [Text(cell, "green" if cell == "yes" else "bold red") for cell in line[4:]]
        matrix.add_row(*map(Text, line[:4]), *answers)
    cli.print(matrix if rows else "No plugin is installed.")
    for line, row in zip(cells, rows, strict=True):
        if findings := _findings(row):
            cli.section(line[0])
        for f in findings:
            place = f"{printable(f.place)}: " if f.place else ""
            label = f"{f.severity}: ", _STYLES[f.severity]
            cli.print(Text.assemble("  ", place, label, printable(f.message), "."))
            if f.fix:
                cli.print(Text(f"    {printable(f.fix)}", "dim"))


def _escaped(text: str) -> str:
    return printable(text).replace("|", r"\|").replace("<", "&lt;")


def _markdown_table(headers: list[str], cells: list[list[str]]) -> Iterable[str]:
    for line in (headers, ["---"] * len(headers), *cells):
        yield f"| {' | '.join(map(_escaped, line))} |"


def _markdown(
    headers: list[str], cells: list[list[str]], rows: list[list[Verdict]]
) -> Iterable[str]:
    yield from _markdown_table(headers, cells)
    for line, row in zip(cells, rows, strict=True):
        if findings := _findings(row):
            yield f"\n**{_escaped(line[0])}**\n"
        for f in findings:
            place = f"`{f.place}` " if f.place else ""
            yield _escaped(f"- {place}{f.severity}: {f.message}. {f.fix}".rstrip())
