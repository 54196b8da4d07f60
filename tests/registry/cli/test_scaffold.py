"""`nnplug new` writes projects that work, and harms nothing."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

import nnplug
from nnplug.cli.scaffold import TEMPLATES, create_project
from nnplug.coverage import measure
from support.cli import nnplug as cli
from support.litert import LiteRt, noise
from support.models import assert_agrees, model_path


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    root = tmp_path_factory.mktemp("projects")
    return {name: create_project(f"New{name.title()}", root / name, name) for name in TEMPLATES}


@pytest.fixture(params=TEMPLATES)
def project(request, projects):
    return projects[request.param]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tool(*arguments, cwd):
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("model", ["resnet8_f32", "vww_f32"])
def test_a_project_takes_most_of_a_real_model_and_agrees_with_litert(project, model):
    data = model_path(f"{model}.tflite").read_bytes()
    with nnplug.Runtime(plugin_folders=[project.folder]) as runtime:
        network = runtime.load(data, [project.id])
        inputs = {spec.name: noise(1, *spec.shape[1:]) for spec in network.inputs}
        assert_agrees(network.run(inputs), LiteRt(data).run(inputs))
        assert measure(project.id, {model: network}).arithmetic_share > 0.8


def workflow_commands(project):
    """The arguments of each `nnplug` command that the project's CI runs, by the command's name."""
    workflow = yaml.safe_load((project.folder / ".github/workflows/nnplug.yml").read_text())
    steps = workflow["jobs"]["check"]["steps"]
    lines = [line.split() for step in steps for line in step.get("run", "").splitlines()]
    return {words[1]: words[2:] for words in lines if words[0] == "nnplug"}


def test_a_projects_wheel_declares_the_lowest_version_that_it_needs(project, tmp_path):
    next(WheelBuilder(str(project.folder)).build(directory=str(tmp_path / "dist")))
    (pattern,) = workflow_commands(project)["compat"]
    (plugin,) = cli("compat", *tmp_path.glob(pattern), "--json").json["plugins"]
    assert (plugin["id"], plugin["problems"], plugin["unseen"]) == (project.id, [], [])
    assert plugin["declared"] == plugin["required"]


@pytest.mark.slow
def test_a_project_passes_the_check_of_its_workflow(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where any failure is saved.
    flags = ["--plugin-folder", project.folder, "--effort", "quick", "--json"]
    result = cli("check", *workflow_commands(project)["check"], *flags)
    assert (result.status, result.json["failures"]) == (0, [])
    assert result.json["passed"] > 0


def test_a_project_passes_its_own_test(project):
    tool("pytest", "-q", "-p", "no:cacheprovider", cwd=project.folder)


@pytest.mark.slow
def test_the_projects_are_typed_and_tidy(projects, monkeypatch):
    root = projects["arrays"].folder.parent
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[3] / "spec"))
    tool("mypy", "--strict", *(p.folder / p.package for p in projects.values()), cwd=root)
    tool("ruff", "check", "--select", "B,E,F,I,UP", cwd=root)
    tool("ruff", "format", "--check", cwd=root)


def test_a_project_never_asks_an_index_for_nnplug(project):
    metadata = tomllib.loads((project.folder / "pyproject.toml").read_text())
    assert metadata["project"]["dependencies"] == ["numpy>=2.0"]
    assert metadata["project"]["entry-points"] == {"nnplug.api.1.0": {project.id: project.package}}


@pytest.mark.parametrize(
    ("backend_id", "package"),
    [
        ("AcmeNPU", "acme_npu_backend"),
        ("GPUKernels2-lite", "gpu_kernels2_lite_backend"),
        ("MyBackend", "my_backend"),
        ("numpy", "numpy_backend"),
        ("class_", "class_backend"),
    ],
)
def test_any_id_gives_a_package_that_hides_no_other(tmp_path, backend_id, package):
    assert create_project(backend_id, tmp_path).package == package
    with nnplug.Runtime(plugin_folders=[tmp_path]) as runtime:
        assert runtime._registry.status(runtime._registry.entry(backend_id)).status == "ready"


def test_a_folder_s_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result = cli("new", "Acme", "--dir", tmp_path, "--json")
    assert set(contents(tmp_path)) == {*map(Path, result.json["files"]), tmp_path / "notes.txt"}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("taken", ["README.md", "tests", "acme_backend"])
def test_a_file_in_the_way_stops_everything(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    result = cli("new", "Acme", "--dir", tmp_path)
    assert result.status == 2
    assert taken in result.stderr and "Choose another folder" in result.stderr
    assert contents(tmp_path) == {tmp_path / taken: b"mine"}


@pytest.mark.parametrize(
    ("backend_id", "complaint"),
    [
        ("a b", "not a backend id"),
        ("../x", "not a backend id"),
        ("cpuref", "already has a backend"),
    ],
)
def test_an_id_that_could_not_work_is_refused(tmp_path, backend_id, complaint):
    result = cli("new", backend_id, "--dir", tmp_path)
    assert (result.status, contents(tmp_path)) == (2, {})
    assert complaint in result.stderr


def test_an_unknown_template_gets_a_suggestion(tmp_path):
    with pytest.raises(nnplug.Error, match='Did you mean "arrays"'):
        create_project("Acme", tmp_path, "array")


def test_the_suggested_install_names_a_path_and_not_a_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "pip install --editable ./Acme\n" in cli("new", "Acme").stdout
    assert (tmp_path / "Acme" / "README.md").is_file()
