"""Plugins in many styles. Running each says whether it is right, and the verdict must agree."""

import contextlib
import importlib
import sys

import numpy as np
import pytest

import nnplug
from nnplug.versioning.compat.targets import find_plugins
from nnplug_spec import Activation, ActivationFunction, GraphBuilder
from support.contracts.plugins import verdict
from support.contracts.strangers import STRANGERS


def runs_relu(project, site):
    """Install the project as a link and an entry point, and run a model on it."""
    with contextlib.ExitStack() as cleanup:
        (found,) = find_plugins([str(project)], [], cleanup)
    (site / "acme-1.dist-info").mkdir()
    (site / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    points = f"[{found.source.group}]\n{found.source.id} = {found.source.target}\n"
    (site / "acme-1.dist-info/entry_points.txt").write_text(points)
    code = found.home if found.home.is_dir() else found.home.with_suffix(".py")
    (site / f"{project.name}{code.suffix}").symlink_to(code)
    importlib.invalidate_caches()
    builder = GraphBuilder()
    y = builder.add(Activation(ActivationFunction.RELU), builder.input("x", (2,)))
    try:
        with nnplug.load(builder.build({"y": y}), backends=["Acme"], strict=True) as network:
            return network.run({"x": np.array([-1, 2], np.float32)})["y"].tolist() == [0, 2]
    except nnplug.Error:
        return False
    finally:
        for module in [name for name in sys.modules if name.partition(".")[0] == project.name]:
            del sys.modules[module]


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("name", STRANGERS)
def test_a_plugin_that_works_is_compatible(name, tmp_path, site):
    project = STRANGERS[name].write(tmp_path, faulty=False)
    plugin = verdict(project)
    assert (plugin["id"], plugin["compatible"], plugin["required"]) == ("Acme", True, "1.0")
    assert runs_relu(project, site)


@pytest.mark.parametrize("name", STRANGERS)
def test_a_fault_that_stops_a_plugin_is_named_and_nothing_else_is(name, tmp_path, site):
    project, words = STRANGERS[name].write(tmp_path, faulty=True), STRANGERS[name].words
    plugin = verdict(project)
    errors = [problem for problem in plugin["problems"] if problem["severity"] == "error"]
    (found,) = plugin["unseen"] if words.endswith("but") else errors
    assert words in f"{found['message']} {found['fix']}" and found["line"]
    assert not runs_relu(project, site)
