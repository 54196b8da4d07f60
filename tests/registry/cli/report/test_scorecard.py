"""`nnplug check --html` and `--junit`."""

from xml.etree import ElementTree

import pytest
from attrs import evolve

from nnplug.cli.report.junit import render_junit
from nnplug.cli.report.scorecard import render_scorecard
from nnplug.conformance import CheckReport, DataTypeResult, DeclinedCases, Failure, SubjectResult
from support.browser import browser_page
from support.cli import nnplug, plugin_project

MARKUP = '"><script>document.title = 1</script><img src=x> & ]]> \x00\x1b\ud800\uffff'
SHOWN = MARKUP.encode("unicode_escape").decode()

FAILED = SubjectResult(
    subject=f"rule {MARKUP}",
    description=MARKUP,
    passed=2,
    failures=(Failure(subject=f"rule {MARKUP}", kind="wrong", message=MARKUP),),
    dtypes=(DataTypeResult(dtype="FLOAT32", passed=2, failed=1, worst_tolerance_share=0.25),),
    unexercised=(MARKUP,),
    pairs_covered=199,
    pairs_drawn=200,
)
DECLINED = SubjectResult(
    subject="rule Pad", declines=(DeclinedCases(reason=MARKUP, count=3, example=""),)
)
REPORT = CheckReport(
    backend="Acme",
    device=MARKUP,
    options={"key": MARKUP},
    seed=0,
    effort="normal",
    float_tolerance=None,
    subjects=(FAILED, DECLINED, SubjectResult(subject="contract chains", passed=1)),
)


def test_junit_has_a_test_for_each_subject_and_keeps_a_plugin_s_text():
    (suite,) = ElementTree.fromstring(render_junit(REPORT))
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find(".//failure").get("message") == SHOWN
    assert f"declined in 3: {SHOWN}" in suite.findall(".//system-out")[1].text


def test_junit_fails_a_check_in_which_no_layer_ran():
    (suite,) = ElementTree.fromstring(render_junit(evolve(REPORT, subjects=(DECLINED,))))
    assert suite.find(".//failure").get("message") == "Acme was not tested"


@pytest.mark.slow
def test_the_page_shows_a_plugin_s_text_as_text_and_fetches_nothing(tmp_path):
    (path := tmp_path / "page.html").write_bytes(render_scorecard(REPORT))
    with browser_page() as page:
        page.open(path)
        assert page.texts("script, img") == []
        assert len(page.reported("Network.requestWillBeSent")) == 1
        assert page.texts("#facts dd")[0] == SHOWN
        assert page.texts("#totals dd") == ["3", "1", "3", "0", "99%"]
        assert page.texts(".chip") == ["FLOAT32 2 ✗1 · 25%"]


def test_the_command_writes_both_files_with_the_way_to_reproduce_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = plugin_project(tmp_path, "Acme")
    (module,) = project.glob("*.py")
    module.write_text(module.read_text().replace("x.clip(0)", "x.clip(0, 6)"))
    flags = "--html", "a.html", "--junit", "a.xml", "-k", "rule", "--effort", "quick", "--json"
    result = nnplug("check", "Acme", "--plugin-folder", project, *flags)
    command = f"nnplug replay {result.json['failures'][0]['reproducer']} --plugin-folder"
    assert all(command in (tmp_path / name).read_text("utf-8") for name in ("a.html", "a.xml"))
