"""This folder's kernels once more, on Oclgrind's simulated device."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NAMES = ["products", "attention", "chain", "merging", "decoding"]


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
@pytest.mark.parametrize(
    ("name", "marks"),
    [
        *(pytest.param(n, "not slow and not long", marks=pytest.mark.slow) for n in NAMES[:2]),
        *(pytest.param(n, "not long", marks=pytest.mark.slow) for n in NAMES[2:]),
        *(pytest.param(n, "slow or long", marks=pytest.mark.long) for n in NAMES[:2]),
    ],
)
def test_oclgrind_finds_no_bad_access_or_race(name, marks):
    path = Path(__file__).with_name(f"test_{name}.py")
    tests = [sys.executable, "-m", "pytest", "-q", "-s", "-m", marks, str(path)]
    tests += ["-k", "not wide or change_a_convolution"]  # Wide tiles take long to simulate.
    done = subprocess.run(["oclgrind", "--data-races", *tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout
    assert "Kernel:" not in done.stderr, done.stderr[:4000]  # Each of its reports names one.
