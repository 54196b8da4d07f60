"""Ordinary mistakes are found with no code run, and the right code that resembles them is not."""

import pytest

from support.contracts.plugins import verdict
from support.contracts.variants import MISTAKES, STYLES


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_error_with_its_line_and_fix(name, tmp_path):
    plugin = verdict(MISTAKES[name].write(tmp_path, name), "--api", "1.1")
    (error,) = [problem for problem in plugin["problems"] if problem["severity"] == "error"]
    assert error["kind"] == MISTAKES[name].kind
    assert error["line"] and error["fix"]


@pytest.mark.parametrize("name", STYLES)
def test_right_code_raises_no_alarm(name, tmp_path):
    plugin = verdict(STYLES[name].write(tmp_path, name))
    alarms = [
        p for p in plugin["problems"] if "only when the module is a script" not in p["message"]
    ]
    assert (plugin["required"], alarms) == ("1.0", [])
