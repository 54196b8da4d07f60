"""The verdict on versions: declared, needed, and best fitting."""

import pytest

from support.cli import nnplug, refusal
from support.contracts import READ_BY_WITNESS, WITNESS, snapshot, version
from support.contracts.plugins import project, verdict


@pytest.fixture
def every_version():
    """The arguments that ask about this host, its next two minors and 2.0."""
    versions = version(), version(1), version(2), "2.0"
    return [word for each in versions for word in ("--api", snapshot(each))]


@pytest.mark.parametrize("declared", ["0.9", "1.99", "2.0"])
def test_another_version_is_refused_with_none_of_its_code_run(declared, tmp_path):
    root = project(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')", declared)
    plugin = verdict(root, "--import")
    assert (plugin["declared"], plugin["compatible"]) == (declared, False)
    assert [problem["kind"] for problem in plugin["problems"]] == ["version"]
    listed = nnplug("backends", "Acme", "--plugin-folder", root, "--json").json["backends"]
    assert [backend["status"] for backend in listed] == ["incompatible"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("code", "minors_on"),
    [
        ("spec.Softmax", 0),
        ("class W(spec.IWorkload):\n    def execute(self): ...\n    def warm_up(self): ...", 0),
        ("spec.Swish", 1),
        ("spec.Supports(spec.Activation, gain=1)", 1),
        ("spec.Activation(spec.ActivationFunction.RELU, gain=2)", 1),
        ("spec.Swish, spec.DataType.COMPLEX64", 2),
        ("def f(info: spec.WorkloadInfo): return info.node.cost()", 2),
    ],
)
def test_the_lowest_version_needed_follows_from_the_code(code, minors_on, tmp_path):
    plugin = verdict(project(tmp_path, code, version(2)), "--api", snapshot(version(2)))
    assert plugin["compatible"]
    assert plugin["required"] == (version(minors_on) if minors_on else "1.0")


@pytest.mark.parametrize(
    ("flags", "severity"),
    [([], "error"), (["--api", "1.0"], "error"), (["--api", "1.1"], "warning")],
)
def test_a_claim_that_is_too_low_passes_only_for_a_host_that_has_the_name(
    flags, severity, tmp_path
):
    plugin = verdict(project(tmp_path, "spec.precompile"), *flags)
    (problem,) = plugin["problems"]
    assert (problem["severity"], problem["message"]) == (severity, "precompile is not in API 1.0")
    assert plugin["compatible"] == (severity == "warning")
    assert 'declare "nnplug.api.1.1"' in problem["fix"]


def test_a_field_that_only_a_newer_layer_has_needs_that_version(tmp_path):
    plugin = verdict(project(tmp_path, "def f(node: spec.Node): return node.layer.causal"))
    assert (plugin["compatible"], plugin["required"]) == (False, "1.1")


def test_a_method_named_like_a_later_optional_one_is_only_a_warning(tmp_path):
    code = "class W(spec.IWorkload):\n    def execute(self): ...\n    def warm_up(self, n): ..."
    plugin = verdict(project(tmp_path, code), "--api", snapshot(version(1)))
    assert plugin["compatible"]
    assert [problem["kind"] for problem in plugin["problems"]] == ["newer-member"]


def test_each_host_is_judged_on_the_entry_point_it_would_take(every_version, tmp_path):
    root = project(tmp_path, others=[(version(1), "spec.Swish"), ("2.0", "")])
    matrix = verdict(root, *every_version)["matrix"].values()
    assert [cell["declared"] for cell in matrix] == ["1.0", version(1), version(1), "2.0"]
    assert all(cell["compatible"] for cell in matrix)


def test_the_matrix_shows_deprecations_and_what_a_port_must_change(every_version):
    matrix = verdict(WITNESS, *every_version)["matrix"]
    assert [cell["compatible"] for cell in matrix.values()] == [True, True, True, False]
    assert {(p["kind"], p["symbol"]) for p in matrix[version(1)]["problems"]} == {
        ("deprecated", path)
        for path in ("IWorkloadFactory.close", "Tensor.is_constant", *READ_BY_WITNESS)
    }
    assert "IWorkload.cancel" in [problem["symbol"] for problem in matrix["2.0"]["problems"]]
    markdown = nnplug("compat", WITNESS, *every_version, "--markdown").stdout
    assert "| Witness | witness 1 | 1.0 | 1.0 | yes | yes | yes | no |" in markdown
    assert "Witness witness 1 1.0 1.0 yes yes yes no" in " ".join(
        nnplug("compat", WITNESS, *every_version).stdout.split()
    )


def test_flags_that_contradict_each_other_are_refused(tmp_path):
    assert "not both" in nnplug("compat", "--markdown", "--json").stderr
    other = tmp_path / "a,b.json"
    other.write_text(snapshot(version(2)).read_text().replace("Node.cost", "Node.price"))
    assert "both hold API" in refusal("compat", "--api", snapshot(version(2)), "--api", other)


def test_a_version_with_no_snapshot_is_judged_by_the_rule_and_says_so():
    plugin = verdict(WITNESS, "--api", "1.99")
    assert plugin["compatible"] and [each["kind"] for each in plugin["unseen"]] == ["no-snapshot"]
    assert not verdict(WITNESS, "--api", "2.0")["compatible"]
