"""Plugin projects for `nnplug compat` to judge."""

import textwrap
import uuid

from support.cli import nnplug

PROLOGUE = "import nnplug_spec as spec\nbackend = spec.ArrayBackend()\n"


def project(folder, code="", api="1.0", *, name="Acme", prologue=PROLOGUE, others=(), needs=()):
    """Write a project. `others` gives further pairs of an API version and its module's code."""
    root = folder / name
    root.mkdir()
    toml = f'[project]\nname = "{name.lower()}"\nversion = "1"\ndependencies = {list(needs)}\n'
    for declared, text in [(api, code), *others]:
        module = f"plugin_{uuid.uuid4().hex}"
        toml += f'[project.entry-points."nnplug.api.{declared}"]\n{name} = "{module}"\n'
        (root / f"{module}.py").write_text(prologue + textwrap.dedent(text))
    (root / "pyproject.toml").write_text(toml)
    return root


def verdict(*arguments):
    """The entry of the one plugin judged, whose verdict the exit status must agree with."""
    result = nnplug("compat", *arguments, "--json")
    assert result.status in (0, 1), result.stderr
    (plugin,) = result.json["plugins"]
    assert result.status == (0 if plugin["compatible"] else 1)
    return plugin
