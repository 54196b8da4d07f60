"""The command line as a whole: one spelling for one idea, and a listing that shows any loss."""

import json
import re

import click
import pytest

from nnplug import demo
from support.cli import broken_promises, command_line, commands, key_paths, nnplug
from support.pages import DOCS, inline_code


def test_a_listing_survives_being_stored():
    stored = json.loads(json.dumps(command_line()))
    assert broken_promises(stored, command_line()) == []
    assert stored["nnplug api diff"]["argument 2"]["required"]
    assert [stored["nnplug run"][flag]["values"] for flag in ("--strict", "--pin")] == [0, 1]


@pytest.mark.parametrize(
    ("flag", "change", "problem"),
    [
        ("--pin", {"repeats": False}, "no longer repeats"),
        ("--strict", {"values": 1}, "takes another number of values"),
        ("--seed", {"required": True}, "is now required"),
        ("--resize", {"choices": ["crop", "pad"]}, "has fewer choices"),
        ("--signature", {"choices": ["main"]}, "has fewer choices"),
    ],
)
def test_a_flag_that_takes_less_is_a_broken_promise(flag, change, problem):
    later = command_line()
    later["nnplug run"][flag] |= change
    assert broken_promises(command_line(), later) == [f"nnplug run: {flag} {problem}"]


def test_a_removal_is_a_broken_promise_and_an_addition_is_not():
    fewer = command_line()
    del fewer["nnplug cache"], fewer["nnplug run"]["--top"]
    fewer["nnplug run"]["--resize"]["choices"].remove("pad")
    assert broken_promises(fewer, command_line()) == []
    assert len(broken_promises(command_line(), fewer)) == 3


def test_a_flag_has_one_form_in_every_command_and_has_help():
    forms = {}
    for name, command in commands():
        for flag in (p for p in command.params if isinstance(p, click.Option)):
            assert flag.help, f"{name} {flag.opts}"
            forms.setdefault(flag.opts[0], set()).add((flag.is_flag, flag.multiple, flag.metavar))
    assert {flag: seen for flag, seen in forms.items() if len(seen) > 1} == {}


@pytest.mark.parametrize("name", ["run", "explain", "bench", "diff", "coverage"])
def test_every_command_that_takes_a_model_takes_the_same_flags(name):
    flags = {"--backends", "--pin", "--shape", "--option", "--strict", "--input", "--json"}
    assert flags <= command_line()[f"nnplug {name}"].keys()


@pytest.mark.parametrize(
    "line",
    [
        "run digits.onnx --backends CpuRef --top 1",
        "explain digits.onnx --backends CpuRef",
        "backends CpuRef",
        "new Acme",
        "cache",
        "--version",
    ],
)
def test_the_manual_names_every_key(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits.onnx").write_bytes(demo.model())
    result = nnplug(*line.split(), "--json")
    assert result.status == 0
    paths = [path for path in key_paths(result.json) if ".capabilities." not in path]
    keys = {path.rpartition(".")[2] for path in paths}
    named = set(re.findall(r"\w+", " ".join(inline_code(DOCS / "cli.md"))))
    assert keys - named == set()
