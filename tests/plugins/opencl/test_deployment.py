"""PoCL in awkward surroundings. Each test starts a process, since a driver starts only once."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nnplug_opencl import pocl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and folders")

LOAD = """
import os, nnplug, nnplug_spec as spec
builder = spec.GraphBuilder()
graph = builder.build({"y": builder.add(spec.Softmax(), builder.input("x", (2,)))})
network = nnplug.load(graph, ["OpenCL"], strict=True, options={"OpenCL": {"device": "portable"}})
"""
RUN = 'print(network.run({"x": [1.0, 1.0]})["y"].tolist())\n'


@pytest.fixture
def python(tmp_path):
    """Runs a script with a home that cannot be made, and its own cache and temporary folder."""
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    environment = {
        **{k: v for k, v in os.environ.items() if k not in ("POCL_CACHE_DIR", "XDG_CACHE_HOME")},
        "HOME": str(tmp_path / "file" / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
        "NNPLUG_CACHE_DIR": str(tmp_path / "cache"),
    }

    def python(script, **variables):
        command, env = [sys.executable, "-c", script], environment | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    return python


def test_a_warm_load_needs_no_home_and_no_linking_and_leaves_only_the_cache(python, tmp_path):
    linker = tmp_path / "bin" / "ld"
    linker.parent.mkdir()
    linker.write_text("#!/bin/sh\nexit 1\n")
    linker.chmod(0o755)
    for variables in {}, {"PATH": str(linker.parent)}:
        done = python(LOAD + RUN, **variables)
        assert (done.stdout, done.stderr) == ("[0.5, 0.5]\n", "")
    assert list((tmp_path / "tmp").iterdir()) == []
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".nnplug"]


def test_a_full_disk_gives_an_error_that_names_the_folder(python, tmp_path):
    done = python("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))" + LOAD)
    assert done.returncode == 1
    assert f"PoCL cannot compile in {tmp_path / 'tmp'}" in done.stderr


def test_a_chosen_folder_that_cannot_be_made_is_named(python, tmp_path):
    chosen = str(tmp_path / "file" / "pocl")
    done = python(
        LOAD.replace('"portable"', '"cpu"'), POCL_CACHE_DIR=chosen, OCL_ICD_VENDORS=str(tmp_path)
    )
    assert f"PoCL cannot compile in {chosen}" in done.stderr


def test_a_forked_child_exits_quietly_and_leaves_its_parent_the_folder(python):
    check = 'assert os.listdir(os.environ["TMPDIR"])\n'
    done = python(LOAD + f"if not os.fork(): raise SystemExit\nos.wait()\n{check}{RUN}")
    assert (done.stdout, done.stderr) == ("[0.5, 0.5]\n", "")


def test_a_temporary_folder_that_is_mounted_noexec_is_passed_over(monkeypatch, tmp_path):
    def statvfs(folder):
        return SimpleNamespace(f_flag=0 if folder == str(tmp_path) else os.ST_NOEXEC)

    monkeypatch.setattr(os, "statvfs", statvfs)
    monkeypatch.setenv("NNPLUG_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("POCL_CACHE_DIR")
    assert pocl._folder.__wrapped__().startswith(str(tmp_path))


def test_the_process_exits_while_a_daemon_thread_keeps_running_a_network(python):
    done = python(
        LOAD.replace("(2,)", "(64, 1024)")
        + """
import contextlib, threading, numpy as np
feed, has_run = {"x": np.ones((64, 1024), np.float32)}, threading.Event()
def serve():
    with contextlib.suppress(nnplug.Error):
        while network.run(feed):
            has_run.set()
threading.Thread(target=serve, daemon=True).start()
has_run.wait()
"""
    )
    assert (done.returncode, done.stderr) == (0, "")
