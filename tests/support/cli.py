"""Running the `nnplug` command in this process."""

import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import uuid

import click
from attrs import frozen

from nnplug.cli import _group, main


@frozen
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.stdout, parse_constant=refuse)


def nnplug(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return Result(status, stdout.getvalue(), stderr.getvalue())


def refusal(*arguments):
    """Return the message of a command that must fail as bad input does."""
    result = nnplug(*arguments)
    assert (result.status, result.stdout) == (2, ""), result
    assert "Traceback" not in result.stderr and "unexpected" not in result.stderr, result.stderr
    message = result.stderr[result.stderr.index("error: ") :]
    assert len(message.splitlines()) <= 5, message
    return message


def nnplug_process(*arguments, **environment):
    """The same as `nnplug`, for what only shows in a process of its own."""
    command = [sys.executable, "-m", "nnplug", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=300
    )
    return Result(done.returncode, done.stdout, done.stderr)


def commands(group=_group, words=("nnplug",)):
    """Yield every command, groups included, with the words that call it."""
    yield " ".join(words), group
    if isinstance(group, click.Group):
        context = click.Context(group)
        for name in group.list_commands(context):
            yield from commands(group.get_command(context, name), (*words, name))


def command_line():
    """Return each command's arguments and flags as JSON data, for `broken_promises`."""
    listing = {}
    for name, command in commands():
        listing[name] = parameters = {}
        arguments = (f"argument {number}" for number in itertools.count(1))
        for parameter in command.params:
            is_flag = isinstance(parameter, click.Option)
            for spelling in (
                [*parameter.opts, *parameter.secondary_opts] if is_flag else [next(arguments)]
            ):
                parameters[spelling] = {
                    "values": 0 if is_flag and parameter.is_flag else parameter.nargs,
                    "repeats": parameter.multiple,
                    "required": parameter.required,
                    "choices": list(getattr(parameter.type, "choices", ())) or None,
                }
    return listing


def broken_promises(released, current):
    """Say how a command that worked under one `command_line()` could fail under another."""
    problems = [f"{name} is gone" for name in released if name not in current]
    for name in (name for name in released if name in current):
        before, after = released[name], current[name]
        problems += [f"{name}: {key} is gone" for key in before if key not in after]
        for key, new in after.items():
            old = before.get(key, new | {"required": False})
            faults = {
                "is now required": new["required"] > old["required"],
                "takes another number of values": new["values"] != old["values"],
                "no longer repeats": new["repeats"] < old["repeats"],
                "has fewer choices": new["choices"]
                and not (old["choices"] and set(old["choices"]) <= set(new["choices"])),
            }
            problems += [f"{name}: {key} {fault}" for fault, holds in faults.items() if holds]
    return problems


def key_paths(document, path=""):
    """Return every key of a JSON document, as in `layers[].name`."""
    if isinstance(document, list):
        return {found for item in document for found in key_paths(item, f"{path}[]")}
    if not isinstance(document, dict):
        return set()
    paths = {f"{path}.{key}".removeprefix("."): item for key, item in document.items()}
    return set(paths).union(*(key_paths(item, inner) for inner, item in paths.items()))


def plugin_project(folder, backend_id, prologue="", api="1.0"):
    """Write a project whose backend takes ReLU, and whose module begins with `prologue`."""
    project, module = folder / backend_id, f"plugin_{uuid.uuid4().hex}"
    project.mkdir()
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "{backend_id.lower()}"\nversion = "0.3"\n'
        f'[project.entry-points."nnplug.api.{api}"]\n{backend_id} = "{module}"\n'
    )
    (project / f"{module}.py").write_text(
        f"{prologue}\n"
        "from nnplug_spec import Activation, ActivationFunction, ArrayBackend\n"
        "backend = ArrayBackend(description='Takes ReLU | only')\n"
        "@backend.implements(Activation, function=ActivationFunction.RELU)\n"
        "def relu(layer, x):\n"
        "    return x.clip(0)\n"
    )
    return project


def onnx_file(path, text, rename=None):
    """Save a graph given in ONNX's text syntax. `rename` gives names that the syntax cannot."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    graph, rename = model.graph, rename or {}
    for value in [*graph.input, *graph.output]:
        value.name = rename.get(value.name, value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename.get(name, name) for name in names]
        node.name = node.output[0]
    onnx.save(model, path)
    return path
