"""Plugins in many styles. Running each says whether it is right, and the verdict must agree."""

import pytest

from support.contracts.hosts import install
from support.contracts.plugins import verdict
from support.contracts.strangers import STRANGERS
from support.contracts.try_host import attempt


def runs_relu(project):
    return attempt(install(project))["failure"] is None


@pytest.mark.parametrize("name", STRANGERS)
def test_a_plugin_that_works_is_compatible(name, tmp_path):
    project = STRANGERS[name].write(tmp_path, faulty=False)
    plugin = verdict(project)
    assert (plugin["id"], plugin["compatible"], plugin["required"]) == ("Acme", True, "1.0")
    assert runs_relu(project)


@pytest.mark.parametrize("name", STRANGERS)
def test_a_fault_that_stops_a_plugin_is_named_and_nothing_else_is(name, tmp_path):
    project, words = STRANGERS[name].write(tmp_path, faulty=True), STRANGERS[name].words
    plugin = verdict(project)
    errors = [problem for problem in plugin["problems"] if problem["severity"] == "error"]
    (found,) = plugin["unseen"] if words.endswith("but") else errors
    assert words in f"{found['message']} {found['fix']}" and found["line"]
    assert not runs_relu(project)
