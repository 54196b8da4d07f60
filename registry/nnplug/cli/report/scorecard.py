"""A check's report as one web page that needs no network, and has no script.

The page is built as a tree, so whatever a plugin says can only ever be text in it.
"""

import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nnplug.conformance import CheckReport, DataTypeResult, SubjectResult
from nnplug.conformance.report import details
from nnplug.output.wording import counted, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (
    "Each type shows its cases that passed, failed (✗) and were declined (⊘), then the worst error "
    "of those that passed, as a share of its tolerance. Pairs is the share covered of the pairs "
    "of traits, such as a stride with a class of size, that met in the layers drawn for the rule."
)


def add(parent: Element, tag: str, text: object = "", /, **attributes: str) -> Element:
    """Append an element. What a terminal or an XML parser would not take as text is escaped."""
    values = {name.rstrip("_"): _plain(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, values)
    element.text = _plain(str(text))
    return element


def _plain(text: str) -> str:
    lines = "\n".join(map(printable, text.split("\n")))
    return lines.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def verdict(report: CheckReport) -> str:
    """The verdict, as words that follow the backend's id."""
    if report.failed:
        return "does not conform"
    return "conforms" if report.conforms else "was not tested"


def facts(report: CheckReport) -> dict[str, str]:
    """What was checked, and how."""
    stated = {
        "Device": report.device,
        "Plugin": report.plugin,
        "Options": ", ".join(f"{name}={value}" for name, value in report.options.items()),
        "Host": f"nnplug {importlib.metadata.version('nnplug')}, Python "
        f"{platform.python_version()}, {platform.system()} {platform.machine()}",
        "Cases": f"{report.effort} effort, seed {report.seed}",
    }
    return {name: value for name, value in stated.items() if value}


def pair_share(result: SubjectResult) -> str:
    """A rule's coverage, rounded down so that 100% means all."""
    return f"{100 * result.pairs_covered // result.pairs_drawn}%" if result.pairs_drawn else ""


def render_scorecard(report: CheckReport, plugin_folders: Sequence[Path] = ()) -> bytes:
    """Return the HTML."""
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"})
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", f"{report.backend} - nnplug check")
    add(head, "style", resources.files(__package__).joinpath("scorecard.css").read_text("utf-8"))
    _masthead(add(body, "header"), report)
    rules = [result for result in report.subjects if result.subject.startswith("rule ")]
    _table(body, "Layers", rules, ("Pairs", "Types"))
    _table(
        body, "Memory, fusions, networks and models", [r for r in report.subjects if r not in rules]
    )
    _failures(body, report, plugin_folders)
    _declines(body, report)
    if report.unexercised:
        add(body, "h2", "Not exercised")
        claims = add(body, "ul", class_="card")
        for claim in report.unexercised:
            add(claims, "li", claim)
    return b"<!doctype html>\n" + bytes(ElementTree.tostring(page, "utf-8", method="html"))


def _masthead(header: Element, report: CheckReport) -> None:
    add(header, "p", "nnplug check", class_="faint")
    title = add(header, "h1", f"{report.backend} ")
    add(title, "span", verdict(report), class_=_state(report.conforms, report.failed))
    totals = {
        "Passed": f"{report.passed:,}",
        "Failed": f"{report.failed:,}",
        "Declined": f"{report.declined:,}",
        "Skipped until fixed": f"{report.skipped:,}",
    }
    if report.pair_share is not None:
        totals["Pairs covered"] = f"{int(100 * report.pair_share)}%"
    for name, terms in (("totals", totals), ("facts", facts(report))):
        listing = add(header, "dl", id=name)
        for term, value in terms.items():
            entry = add(listing, "div")
            add(entry, "dt", term)
            add(entry, "dd", value)
    for note in report.notes:
        add(header, "p", note, class_="faint")


def _table(
    body: Element, title: str, results: Sequence[SubjectResult], more: Iterable[str] = ()
) -> None:
    if not results:
        return
    add(body, "h2", title)
    if more:
        add(body, "p", _LEGEND, class_="faint")
    table = add(add(body, "div", class_="card"), "table")
    names = add(table, "tr")
    for name in ("Subject", "Passed", "Failed", "Declined", *more):
        add(names, "th", name)
    for result in results:
        row = add(table, "tr", class_=_state(result.passed, result.failed))
        cell = add(row, "td", title=result.description or "")
        link = {"href": f"#{result.subject}"} if result.failures else {}
        add(cell, "a", result.subject.removeprefix("rule "), **link)
        for count in (result.passed, result.failed, result.declined):
            add(row, "td", count or "", class_="number")
        if more:
            add(row, "td", pair_share(result), class_="number")
            types = add(row, "td")
            for each in result.dtypes:
                _chip(types, each)


def _chip(cell: Element, result: DataTypeResult) -> None:
    counts = (("", result.passed), ("✗", result.failed), ("⊘", result.declined))
    chip = add(cell, "span", class_=f"chip {_state(result.passed, result.failed)}")
    add(chip, "b", result.dtype).tail = "".join(f" {mark}{n}" for mark, n in counts if n)
    if result.passed:
        add(chip, "small", f" · {result.worst_tolerance_share:.0%}")


def _failures(body: Element, report: CheckReport, plugin_folders: Sequence[Path]) -> None:
    if report.failures:
        add(body, "h2", "Failures")
    for result in (result for result in report.subjects if result.failures):
        card = add(body, "section", class_="card", id=result.subject)
        for failure in result.failures:
            heading = add(card, "h3", f"{failure.subject}: ")
            add(
                heading,
                "span",
                f"{failure.kind} in {counted(failure.count, 'case')}",
                class_="failed",
            )
            add(card, "pre", "\n".join(details(failure, plugin_folders)))


def _declines(body: Element, report: CheckReport) -> None:
    if report.declined:
        add(body, "h2", "Declined")
    for result in (result for result in report.subjects if result.declines):
        card = add(body, "details", class_="card")
        add(card, "summary", f"{result.subject}: {counted(result.declined, 'case')}")
        for decline in result.declines:
            example = f"in {counted(decline.count, 'case')}, such as {decline.example}"
            add(card, "pre", f"{decline.reason}\n{example}")


def _state(passed: int, failed: int) -> str:
    return "failed" if failed else "passed" if passed else "untested"
