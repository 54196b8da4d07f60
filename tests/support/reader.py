"""Someone who works through a page of the manual, in a folder with a model of each format."""

import builtins
import contextlib
import dis
import glob
import importlib.metadata
import io
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import click
import numpy as np
from PIL import Image

from nnplug import demo
from nnplug.cli.invocation import Invocation
from nnplug.cli.scaffold import create_project
from nnplug.cli.terminal import Terminal
from support import language_models, litert
from support.cli import commands, nnplug
from support.pages import DOCS, ROOT

_SHELL_SYNTAX = re.compile(r"[|&;<>$`]")


def command_lines(code):
    """Return the lines of a script, joined where they continue, without blanks and comments."""
    lines = code.replace("\\\n", " ").splitlines()
    return [re.sub(r"\s+#.*", "", line) for line in lines if shlex.split(line, comments=True)]


def find_command(words):
    """Return the command that these words call, with the words that are left for it."""
    known = dict(commands())
    count = max(n for n in (1, 2, 3) if " ".join(words[:n]) in known)
    command, rest = known[" ".join(words[:count])], words[count:]
    if isinstance(command, click.Group) and rest and re.fullmatch(r"[a-z]+", rest[0]):
        raise click.UsageError(f'there is no command "{rest[0]}"')
    return command, rest


def parse(line):
    """Put each `nnplug` command of a line through the real parser, and run none."""
    for part in re.split(r"\s[|&;<>]+\s", line):
        if "nnplug" in (words := shlex.split(part)) and words[0] != "cd":
            command, rest = find_command(words[words.index("nnplug") :])
            cli = Invocation(Terminal(io.StringIO(), io.StringIO()), json=False)
            command.make_context("nnplug", rest, obj=cli)


def shows(printed, expected):
    """Whether the expected lines were printed in that order. Spacing is free, and `...` skips."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for line in filter(None, (" ".join(line.split()) for line in expected.splitlines())):
        pattern = ".*".join(re.escape(piece.strip()) for piece in line.split("..."))
        if line != "..." and not any(re.fullmatch(pattern, candidate) for candidate in lines):
            return False
    return True


def small_classifier():
    """A TFLite file, from "image" float32[1, 32, 32, 3] to "scores" float32[1, 10]."""
    image = litert.feed(litert.noise(1, 32, 32, 3), name="image")
    wide, mixed, pooled, logits = (litert.Tensor() for _ in range(4))

    def convolution(x, y, kernel, channels, stride):
        weights = litert.noise(8, kernel, kernel, channels) / 4
        steps = {"strideW": stride, "strideH": stride, "fusedActivationFunction": litert.Fused.RELU}
        return litert.Op(
            "CONV_2D", [x, weights, litert.noise(8)], y, litert.options("Conv2D", **steps)
        )

    scores = litert.Tensor(name="scores", shape=(1, 10))
    return litert.Graph(
        convolution(image, wide, kernel=3, channels=3, stride=2),
        convolution(wide, mixed, kernel=1, channels=8, stride=1),
        litert.Op("MEAN", [mixed, [1, 2]], pooled, litert.options("Reducer")),
        litert.Op("FULLY_CONNECTED", [pooled, litert.noise(10, 8), litert.noise(10)], logits),
        litert.Op("SOFTMAX", [logits], scores, litert.options("Softmax", beta=1.0)),
    ).file()


def _globals_read(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)


class Reader:
    """Runs blocks in order. Python keeps its names, and a shell its variables and its folder.

    Plain `nnplug` commands run in this process, since starting one takes longer than most do.
    """

    def __init__(self, folder, monkeypatch):
        self._folder, self._patch, self._names = folder, monkeypatch, {"__name__": "example"}
        self._compiled = []
        monkeypatch.chdir(folder)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        Path("model.onnx").write_bytes(demo.model())
        Path("model.tflite").write_bytes(small_classifier())
        Path("labels.txt").write_text("".join(f"class {letter}\n" for letter in "abcdefghij"))
        Image.fromarray(litert.noise(40, 48, 3, dtype=np.uint8)).save("image.png")
        for name, target in {"nnplug": ROOT, "docs": DOCS}.items():
            Path(name).symlink_to(target)

    def assume_backends(self, code):
        """Install the tutorial's Acme or the README's Pointwise, if the code takes it as given."""
        if re.search(r"\bacme\b", code, re.IGNORECASE) and "nnplug new" not in code:
            self._install(create_project("Acme", "acme").folder)
        if "Pointwise" in code and "examples/pointwise" not in code:
            self._install(DOCS / "examples" / "pointwise")

    def assume_exports(self, code):
        """Write a small language model to `exported/`, if the code names that folder."""
        if "exported" in code:
            language_models.export(Path("exported"))

    def run(self, block):
        """Return what the block printed. It must end as its mark says."""
        if block.language == "python":
            return self._python(block)
        printed, lines = "", command_lines(block.code)
        for number, line in enumerate(lines, start=1):
            status, text = self._command(line)
            expected = block.status if number == len(lines) else 0
            assert status == expected, f"{block}: `{line}` ended with {status}:\n{text}"
            printed += text
        return printed

    def undefined_names(self):
        """What the page's functions would miss, though nothing on the page calls them."""
        known = self._names.keys() | vars(builtins).keys()
        return sorted({name for code in self._compiled for name in _globals_read(code)} - known)

    def forget(self):
        """Another page's project will have the same name."""
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self._folder)):
                del sys.modules[name]

    def _python(self, block):
        if re.search(r"^def test_", block.code, re.MULTILINE):
            Path("test_example.py").write_text(block.code)
            status, text = self._shell("python -m pytest -p no:cacheprovider test_example.py")
            assert status == block.status, f"{block}:\n{text}"
            return text
        # The blank lines make a traceback point into the page.
        self._compiled.append(compile("\n" * block.line + block.code, block.page, "exec"))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(self._compiled[-1], self._names)
        return printed.getvalue()

    def _command(self, line):
        match [] if _SHELL_SYNTAX.search(line) else shlex.split(line):
            case ["nnplug", *words]:
                expanded = (sorted(glob.glob(w)) if "*" in w else [w] for w in words)  # noqa: PTH207
                result = nnplug(*(word for matches in expanded for word in matches))
                return result.status, result.stderr + result.stdout
            case ["pip", "install", *words]:
                for word in words:
                    if Path(word, "pyproject.toml").is_file():
                        self._install(Path(word))
                    elif word not in ("-e", "--editable"):
                        importlib.metadata.distribution(word)  # pip would find it satisfied.
            case ["export", assignment]:
                self._patch.setenv(*assignment.split("=", 1))
            case ["cd", folder]:
                self._patch.chdir(folder)
            case _:
                return self._shell(line)
        return 0, ""

    def _install(self, project):
        """Stand in for pip, which would change the environment that the other tests run in."""
        assert project.resolve() != ROOT.resolve(), "a block that reinstalls nnplug needs a mark"
        self._patch.setenv("NNPLUG_PLUGIN_PATH", str(project.resolve()), prepend=os.pathsep)

    def _shell(self, line):
        assert not re.search(r"\b(pip|make)\b", line), f"`{line}` could change the environment"
        done = subprocess.run(["sh", "-ec", line], capture_output=True, text=True, timeout=300)
        return done.returncode, done.stderr + done.stdout
