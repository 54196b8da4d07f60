"""`nnplug check`, `replay` and `diff`, as a backend's author uses them."""

import shlex

import pytest

from support.cli import nnplug, onnx_file, plugin_project, refusal


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return plugin_project(tmp_path, "Acme", "print('a plugin may print')")


def edit(project, old, new):
    (module,) = project.glob("*.py")
    module.write_text(module.read_text().replace(old, new))


def test_a_failure_is_saved_and_replays_until_it_is_mended(project):
    edit(project, "x.clip(0)", "x.clip(0, 6)")
    result = nnplug("check", "acme", "--plugin-folder", project, "-k", "activation", "--json")
    (failure,) = result.json["failures"]
    assert (result.status, failure["count"], failure["worst"]["actual"]) == (
        1,
        result.json["failed"],
        6,
    )
    again = nnplug("replay", failure["reproducer"], "--plugin-folder", project)
    assert again.status == 1 and "rule Activation: wrong" in again.stdout
    edit(project, "x.clip(0, 6)", "x.clip(0)")
    assert nnplug("replay", failure["reproducer"], "--plugin-folder", project).status == 0


def test_the_command_that_is_printed_replays_as_it_stands(project):
    edit(project, "x.clip(0)", "x.clip(0, 6)")
    flags = ["--plugin-folder", project, "--reproducers", "my failures", "--effort", "quick"]
    lines = nnplug("check", "Acme", "-k", "activation", *flags).stdout.splitlines()
    (command,) = (line for line in lines if "nnplug replay" in line)
    assert nnplug(*shlex.split(command)[1:]).status == 1


def test_a_sound_backend_conforms_and_leaves_no_files(project, tmp_path):
    result = nnplug("check", "Acme", "--plugin-folder", project, "--effort", "quick")
    assert result.status == 0 and "Acme conforms" in result.stdout
    assert list(tmp_path.iterdir()) == [project]


def test_diff_names_the_layer_and_exits_with_1(project, tmp_path):
    text = "g (float[50] x) => (float[50] y) { e = Exp(x) \n r = Relu(e) \n y = Sin(r) }"
    edit(project, "x.clip(0)", "x.clip(0, 1)")
    arguments = (
        onnx_file(tmp_path / "m.onnx", text),
        "--backends",
        "Acme",
        "--plugin-folder",
        project,
    )
    result = nnplug("diff", *arguments, "--json")
    assert (result.status, result.json["first_divergence"]["layer"]) == (1, "r")
    assert (
        "First wrong layer: r (Activation) on Acme" in nnplug("diff", *arguments, "--layers").stdout
    )


def test_a_backend_that_takes_no_layer_fails_diff_and_is_named_by_bench(project, tmp_path):
    model = onnx_file(tmp_path / "m.onnx", "g (float[50] x) => (float[50] y) { y = Sin(x) }")
    arguments = model, "--backends", "Acme", "--plugin-folder", project
    result = nnplug("diff", *arguments)
    assert result.status == 2 and "Acme takes no layer" in result.stderr
    assert "Acme runs no layer" in nnplug("bench", *arguments, "--runs", "1").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "CpuRaf"], 'Did you mean "CpuRef"?'),
        (["check", "CpuRef", "-k", "frobnicate"], "nothing that CpuRef declares matches"),
        (["check", "CpuRef", "-k", "Pad", "-k", "Sofmax"], 'matches "Sofmax"'),
        (["check", "CpuRef", "--float-tolerance", "4"], "between 0 and 1"),
        (["bench", "m.onnx", "--runs", "3", "--seconds", "2"], "not both"),
        (["check", "CpuRef", "--option", "CpuRef.speed=9"], 'no option "speed"'),
        (["check", "CpuRef", "--option", "OpenCL.tf32=1"], "has no effect"),
        (["check", "CpuRef", "--models", "missing.onnx"], "missing.onnx"),
        (["check", "CpuRef", "m.onnx"], "Put --models before m.onnx"),
        (["replay", "missing.zip"], "No such file"),
        (["replay", __file__], "not a reproducer"),
    ],
)
def test_bad_input_is_refused_with_the_reason(arguments, words):
    assert words in refusal(*arguments)
