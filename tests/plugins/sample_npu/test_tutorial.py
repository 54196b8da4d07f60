"""The tutorial shows all of the sample that meets the contract, and its commands work."""

import ast
import shlex

import pytest

from support.cli import nnplug
from support.models import model_path
from support.pages import code_blocks

BLOCKS = code_blocks("tutorial.md", "python") + code_blocks("tutorial.md", "toml")
QUOTES = [block[2:].split("\n", 1) for block in BLOCKS if block.startswith("# ")]
SCRIPTS = [block for block in BLOCKS if not block.startswith("# ")]


@pytest.fixture
def reader_s_folder(project, tmp_path, monkeypatch):
    (tmp_path / "kws_int8.tflite").symlink_to(model_path("kws_int8.tflite"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNPLUG_PLUGIN_PATH", str(project))


@pytest.mark.parametrize("module", ["__init__", "backend", "memory", "rules"])
def test_every_function_that_meets_the_contract_is_shown(project, module):
    path = f"sample_npu/{module}.py"
    source = (project / path).read_text()
    shown = "".join("".join(code.split()) for name, code in QUOTES if name == path)
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    texts = {f.name: "".join(ast.get_source_segment(source, f).split()) for f in functions}
    assert texts and [name for name, text in texts.items() if text not in shown] == []


def test_the_script_prints_what_the_tutorial_says(reader_s_folder, capsys):
    (script,) = SCRIPTS
    exec(script, {})
    assert capsys.readouterr().out in code_blocks("tutorial.md", "text")


def test_the_commands_succeed(reader_s_folder):
    lines = [line for block in code_blocks("tutorial.md", "sh") for line in block.splitlines()]
    # `check` is slow, and has a test of its own.
    commands = [line for line in lines if "SampleNpu" in line and "nnplug check" not in line]
    assert commands
    for command in commands:
        result = nnplug(*shlex.split(command, comments=True)[1:])
        assert result.status == 0, result.stderr
