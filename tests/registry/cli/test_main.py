import contextlib
import errno
import importlib.metadata
import io
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from nnplug import API_VERSION, ModelError
from nnplug.cli import main
from nnplug.runtime import Runtime
from support.cli import nnplug, nnplug_process, onnx_file, plugin_project, refusal

RELU = "relu (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"

NOISY = """
import atexit, ctypes, os, subprocess, sys
print("by print")
sys.__stdout__.write("by the original stream\\n")
os.write(1, b"by the descriptor\\n")
ctypes.CDLL(None).puts(b"by C, buffered")
subprocess.run(["echo", "by a child"])
atexit.register(print, "at exit")
"""


@pytest.fixture
def model(tmp_path):
    return onnx_file(tmp_path / "relu.onnx", RELU)


def test_help_imports_no_parser_and_no_device_library():
    code = "import sys, nnplug.cli; nnplug.cli.main(['--help']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "explain" in words
    assert not {"pyopencl", "onnx", "tflite", "PIL", "nnplug.cli.run"}.intersection(words)


def test_every_listed_command_has_help():
    listing = nnplug("--help").stdout.partition("Run models:")[2]
    names = [
        line.split()[0] for line in listing.splitlines() if line[:3].strip(" ") and line[0] == " "
    ]
    assert {"demo", "backends", "run", "explain", "cache"} <= set(names)
    for name in names:
        result = nnplug(name, "--help")
        assert (result.status, result.stderr) == (0, ""), name
        assert f"Usage: nnplug {name}" in result.stdout


def test_a_mistyped_command_gets_a_suggestion():
    assert 'Did you mean "explain"?' in refusal("explian")


def test_a_plugin_that_prints_in_any_way_leaves_the_document_valid(tmp_path, model):
    folder = plugin_project(tmp_path, "Noisy", NOISY)
    result = nnplug_process("run", model, "--plugin-folder", folder, "--backends=noisy", "--json")
    assert result.json["backends"] == [{"id": "Noisy", "layers": 1}]
    for words in ("by print", "original stream", "descriptor", "by C", "by a child", "at exit"):
        assert words in result.stderr


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (["run", "absent.onnx"], "ModelError"),
        (["run", "--nonsense"], "UsageError"),
        ([], "UsageError"),
    ],
)
def test_a_failure_is_a_document_too(arguments, kind):
    result = nnplug(*arguments, "--json")
    assert result.status == 2
    assert result.json["error"]["type"] == kind
    assert result.json["error"]["message"] in result.stderr


@pytest.mark.parametrize("arguments", [["--debug", "run", "absent"], ["run", "absent", "--debug"]])
def test_debug_shows_the_traceback_from_either_side_of_the_command(arguments):
    result = nnplug(*arguments)
    assert result.status == 2
    assert "Traceback (most recent call last)" in result.stderr


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (KeyError("k"), 2, "error: unexpected KeyError: 'k'\nAdd --debug"),
        (KeyboardInterrupt(), 130, "error: interrupted."),
        (MemoryError(), 2, "error: out of memory."),
    ],
)
def test_no_exception_shows_a_traceback(monkeypatch, model, fault, status, message):
    def load(*arguments, **keywords):
        raise fault

    monkeypatch.setattr(Runtime, "load", load)
    result = nnplug("run", model)
    assert result.status == status
    assert result.stderr.startswith(message)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (type("PrivateError", (ModelError,), {})(), "ModelError"),
        (PermissionError(), "OSError"),
        (KeyError("k"), "UnexpectedError"),
    ],
)
def test_an_error_s_type_is_one_of_the_documented_few(monkeypatch, model, fault, kind):
    monkeypatch.setattr(Runtime, "load", Mock(side_effect=fault))
    assert nnplug("run", model, "--json").json["error"]["type"] == kind


def test_a_long_error_is_cut_only_without_debug(monkeypatch, model):
    monkeypatch.setattr(Runtime, "load", Mock(side_effect=ModelError("log\n" * 50 + "the cause")))
    assert nnplug("run", model).stderr.endswith("(--debug shows the rest)\n")
    assert nnplug("run", model, "--debug").stderr.endswith("the cause\n")


def test_the_version_is_a_document_too():
    release = importlib.metadata.version("nnplug")
    assert nnplug("--version").stdout == f"nnplug {release}, backend API {API_VERSION.dotted}\n"
    assert nnplug("--version", "--json").json["version"] == release


def test_a_warning_is_one_line(tmp_path, model):
    prologue = (
        "import nnplug_spec\nraise nnplug_spec.BackendUnavailableError('no card.\\nFit one.')"
    )
    folder = plugin_project(tmp_path, "Absent", prologue)
    result = nnplug("--plugin-folder", folder, "explain", model, "--backends=Absent", "--json")
    assert result.status == 0
    assert result.stderr == "warning: Absent is unavailable: no card. Fit one.\n"
    assert result.json["warnings"] == ["Absent is unavailable: no card. Fit one."]


@pytest.mark.parametrize("command", [["run"], ["explain", "--slots"], ["run", "--input=z=1"]])
def test_names_are_neither_markup_nor_control_codes(tmp_path, command):
    names = {"x": "[/red]:smile:\x1b[2J", "y": "a\u202eb\rc\x07"}
    model = onnx_file(tmp_path / "odd.onnx", RELU, names)
    result = nnplug(*command, model, "--backends=CpuRef")
    text = result.stdout + result.stderr
    assert r"[/red]:smile:\x1b[2J" in text
    assert text.replace("\n", "").isprintable()


def test_a_reader_that_has_gone_is_no_error(model):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "nnplug", "explain", model, "--backends=CpuRef"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_stream_that_was_never_open_changes_no_status(monkeypatch, capsys, stream):
    monkeypatch.setattr(sys, stream, None)
    assert (main(["--version", "--json"]), main(["run", "absent"])) == (0, 2)
    assert "error" not in capsys.readouterr().out


def test_a_full_disk_under_stdout_is_an_error(capsys):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with contextlib.redirect_stdout(Full()):
        assert main(["cache", "--json"]) == 2
    assert capsys.readouterr().err == "error: cannot write the result: No space left on device.\n"


def test_stdout_is_given_back_to_a_caller():
    code = "import nnplug.cli; nnplug.cli.main(['cache', '--json']); print('\\nafter', end='')"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "folder" in json.loads(output.removesuffix("after"))
    assert output.endswith("after")
