"""nnplug and its plugins, installed with pip outside the checkout.

The tests share one throwaway environment. It borrows this one's third-party packages, and so needs
no package index, but it cannot see this one's nnplug.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from nnplug.cli.scaffold import TEMPLATES
from support.litert import LiteRt, noise
from support.models import assert_agrees, model_path
from support.pages import code_blocks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the environment is made of symlinks"),
]

CHECKOUT = Path(__file__).parent.parent
EXAMPLE = "docs/examples/pointwise"


class Environment:
    """A virtual environment, and a working folder with a copy of the project as `nnplug`."""

    def __init__(self, root):
        self.folder, self.home = root / "work", root / "venv"
        venv.create(self.home, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.home}))
        borrowed = root / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "nnplug" not in path.name:
                (borrowed / path.name).symlink_to(path)
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")

        copy, litter = self.folder / "nnplug", shutil.ignore_patterns("__pycache__")
        for name in ("spec", "registry", "plugins", EXAMPLE):
            shutil.copytree(CHECKOUT / name, copy / name, ignore=litter)
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(CHECKOUT / name, copy)

    def run(self, program, *arguments):
        """Return what a command printed. It must succeed."""
        programs = {"python": [self.home / "bin/python"], "nnplug": [self.home / "bin/nnplug"]}
        programs["pip"] = [*programs["python"], "-m", "pip"]
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
        # pip reads "no" here as "no build isolation".
        variables |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "no"}
        command = [*programs.get(program, [program]), *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def replace_nnplug(self, source):
        self.run("pip", "install", "--force-reinstall", "--no-deps", source)

    def layers_on(self, backend, model):
        plan = self.run("nnplug", "explain", model, "--backends", backend, "--json")
        return [layer for layer in json.loads(plan)["layers"] if layer["backend"] == backend]

    def assert_demo_runs(self):
        where = self.run("python", "-c", "import nnplug; print(nnplug.__file__)")
        assert Path(where.strip()).is_relative_to(self.packages)
        assert "CpuRef" in self.run("nnplug", "demo")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("install"))
    environment.run("python", "-m", "build", "--no-isolation", "--outdir", "dist", "nnplug")
    return environment


@pytest.fixture
def installed(environment):
    """The environment, with nnplug in it from whichever source came last."""
    if not (environment.packages / "nnplug").exists():
        environment.replace_nnplug(*environment.folder.glob("dist/*.whl"))
    return environment


def test_the_demo_runs_from_a_wheel_built_from_the_sdist(environment):
    environment.replace_nnplug(*environment.folder.glob("dist/*.whl"))
    environment.assert_demo_runs()


def test_the_demo_runs_from_a_git_url(environment):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        environment.run("git", "-C", "nnplug", *author, *step)
    environment.replace_nnplug(f"git+{(environment.folder / 'nnplug').as_uri()}")
    environment.assert_demo_runs()


def test_the_short_example_is_found_once_installed_and_takes_its_layers(installed):
    assert len((CHECKOUT / EXAMPLE / "pointwise.py").read_text().splitlines()) <= 25
    installed.run("pip", "install", f"./nnplug/{EXAMPLE}")
    installed.run("nnplug", "check", "Pointwise", "--effort", "quick")
    demo = installed.packages / "nnplug" / "demo" / "digits.onnx"
    types = {layer["type"] for layer in installed.layers_on("Pointwise", demo)}
    assert {"Activation", "FullyConnected"} <= types

    model, inputs = model_path("vww_f32.tflite"), {"input_1": noise(1, 96, 96, 3)}
    types = [layer["type"] for layer in installed.layers_on("Pointwise", model)]
    assert (types.count("Convolution2d"), types.count("Activation")) == (13, 27)
    np.save(installed.folder / "x.npy", inputs["input_1"])
    flags = ["--backends", "Pointwise", "--input", "input_1=x.npy", "--output", "y.npz"]
    installed.run("nnplug", "run", model, *flags)
    with np.load(installed.folder / "y.npz") as outputs:
        assert_agrees(dict(outputs), LiteRt(model.read_bytes()).run(inputs))


def test_the_tutorial_s_five_commands_give_a_checked_backend_running_a_real_model(environment):
    (environment.folder / "model.tflite").symlink_to(model_path("resnet8_f32.tflite"))
    commands = code_blocks("tutorial.md", "sh")[0].splitlines()
    assert len(commands) == 5
    for command in commands:
        environment.run(*shlex.split(command))
    assert len(environment.layers_on("Acme", "model.tflite")) == 20


def test_each_template_and_the_sample_npu_install_and_take_layers(installed):
    for template in TEMPLATES:
        installed.run("nnplug", "new", f"My-{template}", "--template", template)
    projects = [f"./My-{template}" for template in TEMPLATES]
    installed.run("pip", "install", *projects, "./nnplug/plugins/sample_npu")
    for template in TEMPLATES:
        assert installed.layers_on(f"My-{template}", model_path("resnet8_f32.tflite"))
    assert installed.layers_on("SampleNpu", model_path("kws_int8.tflite"))
