"""The conformance kit as a plugin's own tests."""

import subprocess
import sys

from support.cli import plugin_project

TESTS = """
import sys
import pytest

HEAVY = {"nnplug.conformance", "nnplug_spec", "numpy"} & set(sys.modules)

def test_the_kit_is_not_imported_until_a_test_asks():
    assert not HEAVY

@pytest.mark.nnplug_check("Acme", plugin_folders="Acme", only=["rule", "chains", "exiting"])
def test_conformance(nnplug_check):
    nnplug_check()

@pytest.mark.nnplug_check("Acmi", plugin_folders="Acme")
def test_with_a_mistyped_id(nnplug_check):
    nnplug_check()
"""


def run_pytest(folder):
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--nnplug-effort=quick"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_a_marked_test_that_would_check_nothing_is_refused(tmp_path):
    (tmp_path / "test_acme.py").write_text(TESTS.replace("(nnplug_check):", "():"))
    done = run_pytest(tmp_path)
    assert done.returncode and "test_conformance checks nothing" in done.stdout


def test_each_subject_is_a_test_that_passes_fails_or_is_skipped(tmp_path):
    (module,) = plugin_project(tmp_path, "Acme").glob("*.py")
    module.write_text(module.read_text().replace("x.clip(0)", "x.clip(0, 6)"))
    (tmp_path / "test_acme.py").write_text(TESTS)
    done = run_pytest(tmp_path)
    assert "1 failed, 2 passed, 1 skipped, 1 error" in done.stdout, done.stdout + done.stderr
    assert 'Did you mean "Acme"?' in done.stdout
    assert "test_conformance[rule Activation]" in done.stdout
    assert "nnplug replay nnplug-failures" in done.stdout
