"""A check's report as JUnit XML, with one test for each subject."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from nnplug.cli.report.scorecard import add, facts, pair_share, verdict
from nnplug.conformance import CheckReport, SubjectResult
from nnplug.conformance.report import describe_failure


def render_junit(report: CheckReport, plugin_folders: Iterable[Path] = ()) -> bytes:
    """Return the XML."""
    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name=f"nnplug check {report.backend}")
    properties = add(suite, "properties")
    for name, value in facts(report).items():
        add(properties, "property", name=name, value=value)
    for result in report.subjects:
        case = add(suite, "testcase", classname=report.backend, name=result.subject)
        if result.failures:
            text = "\n\n".join(describe_failure(f, plugin_folders) for f in result.failures)
            first = result.failures[0]
            add(case, "failure", text, type=first.kind, message=first.message)
        elif not result.passed:
            add(case, "skipped", message="declined" if result.declined else "no case ran")
        add(case, "system-out", "\n".join(_account(result)))
    if not report.conforms and not report.failures:  # A run that tested nothing is no pass.
        case = add(suite, "testcase", classname=report.backend, name="some layer ran")
        add(case, "failure", message=f"{report.backend} {verdict(report)}")
    for name, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(name, str(len(suite.findall(f".//{tag}"))))
    suite.set("errors", "0")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _account(result: SubjectResult) -> Iterator[str]:
    yield f"{result.passed} passed, {result.failed} failed, {result.declined} declined"
    if result.pairs_drawn:
        yield f"{pair_share(result)} of the pairs of traits covered"
    for each in result.dtypes:
        yield (
            f"{each.dtype}: {each.passed} passed, {each.failed} failed, {each.declined} declined, "
            f"worst error {each.worst_tolerance_share:.0%} of its tolerance"
        )
    yield from (f"declined in {d.count}: {d.reason}" for d in result.declines)
    yield from (f"not exercised: {claim}" for claim in result.unexercised)
