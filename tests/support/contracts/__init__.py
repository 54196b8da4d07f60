"""Changed copies of the contract, made afresh from the real one so that they never go stale."""

import ast
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import nnplug
import nnplug_spec

WITNESS = Path(__file__).with_name("witness")
# Deprecated in the fixture 1.1: a constant, an enum's member, a field and an attribute of each.
READ_BY_WITNESS = ("DYNAMIC", "MemorySource.GRALLOC", "Softmax.beta", "ITensorHandle.info")
NOT_READ_BY_WITNESS = (
    *("LEGACY_FACTORY_ID", "DataType.FLOAT16", "Activation.beta"),
    *("ITensorHandleFactory.alignment", "Layer.elementwise"),
)


class Copy:
    """A copy of the contract to edit, and of the host once an edit needs that too."""

    def __init__(self, folder):
        self.folder = folder
        self.spec = self._copied(nnplug_spec)
        self.snapshots = self.spec / "snapshots"

    def _copied(self, package):
        target = self.folder / package.__name__
        if not target.exists():
            shutil.copytree(Path(package.__file__).parent, target)
        return target

    def _find(self, path, root):
        """The file, its lines and the syntax of `Name` or `Class.member`."""
        name, _, member = path.partition(".")
        for file in sorted(root.rglob("*.py")):
            text = file.read_text()
            if re.search(rf"^(class |def )?{name}\b", text, re.MULTILINE):
                node = _child(ast.parse(text), name)
                if node and (node := _child(node, member) if member else node):
                    return file, text.splitlines(keepends=True), node
        raise AssertionError(f"{path} is no longer defined")

    def edit(self, path, change, *, host=False):
        """Replace a definition, decorators included, by what `change` makes of its text."""
        file, lines, node = self._find(path, self._copied(nnplug) if host else self.spec)
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) - 1
        old = textwrap.dedent("".join(lines[first : node.end_lineno]))
        new = change(old)
        assert new != old, f"the edit to {path} changes nothing"
        lines[first : node.end_lineno] = [textwrap.indent(new + "\n", " " * node.col_offset)]
        file.write_text("".join(lines))
        if "deprecated(" in new:
            file.write_text("from nnplug_spec.deprecation import deprecated\n" + file.read_text())
        return self

    def sub(self, path, pattern, new):
        return self.edit(path, lambda text: re.sub(pattern, new, text, count=1))

    def add(self, cls, code, *, host=False):
        return self.edit(cls, lambda text: f"{text}\n{textwrap.indent(code, '    ')}", host=host)

    def remove(self, path):
        return self.edit(path, lambda text: "")

    def deprecate(self, path, since):
        mark = f'@deprecated(since="{since}", use="something newer")\n'
        return self.sub(path, r"(?m)^(?=def |@frozen|class )", mark)

    def mark_deprecated(self, since, *paths):
        self.append("from nnplug_spec.deprecation import mark_deprecated")
        for path in paths:
            self.append(f"mark_deprecated({path!r}, since={since!r}, use='something newer')")
        return self

    def append(self, code, module="__init__"):
        with (self.spec / f"{module}.py").open("a") as file:
            file.write(f"\n{code}\n")
        return self

    def add_layer(self, name):
        layer = f"@frozen\nclass {name}(Layer):\n    def infer(self, x):\n        return (x,)"
        self.append(
            f"from attrs import frozen\n{layer}\nLAYER_TYPES += ({name},)", "layers/__init__"
        )
        return self.append(f"from nnplug_spec.layers import {name}\n__all__.append({name!r})")

    def everywhere(self, pattern, new, *, spec=True):
        """Substitute throughout the host, and the contract."""
        count = 0
        for root in [self._copied(nnplug), *[self.spec] * spec]:
            for file in root.rglob("*.py"):
                text, found = re.subn(pattern, new, file.read_text())
                if found:
                    file.write_text(text)
                count += found
        assert count, f"nothing matches {pattern}"
        return self

    def version(self, dotted):
        return self.sub("API_VERSION", r"\(\d+, \d+\)", f"({dotted.replace('.', ', ')})")

    def python(self, *arguments):
        """Run Python with this copy in place of the installed packages."""
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    def evaluate(self, script, *arguments):
        """Run a script beside this file, and return the JSON that it prints."""
        done = self.python("-P", Path(__file__).with_name(script), *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def update(self):
        done = self.python("-m", "nnplug.api", "update")
        assert done.returncode == 0, done.stderr
        return self


def _child(parent, name):
    for node in parent.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if name in (getattr(node, "name", None), *(getattr(t, "id", None) for t in targets)):
            return node
    return None


def version(minors_on=0):
    """The host's version, or one that many minors later."""
    return f"1.{nnplug_spec.API_VERSION.minor + minors_on}"


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="contracts-")


@functools.cache
def future():
    """The contract two minors on (1.2, from 1.0), with snapshots of that, 1.1 and 2.0."""
    folder = Path(_scratch().name)
    copy = Copy(folder / "minor").version(version(1)).add_layer("Swish")
    copy.add("Activation", "gain: float = 1.0").add("ActivationFunction", 'MISH = "mish(x)"')
    copy.add("IWorkload", "def warm_up(self) -> None: ...")
    copy.deprecate("Graph.is_output", version(1)).deprecate("IWorkloadFactory.close", version(1))
    copy.deprecate("Tensor.is_constant", version(1))
    copy.mark_deprecated(version(1), *READ_BY_WITNESS, *NOT_READ_BY_WITNESS).update()
    copy.version(version(2)).add("DataType", 'COMPLEX64 = "complex64"')
    copy.add("Node", "def cost(self) -> int:\n    return 1").update()
    major = Copy(folder / "major")
    shutil.copytree(copy.spec, major.spec, dirs_exist_ok=True)
    major.version("2.0").remove("Graph.is_output")
    major.add("IWorkload", "@abc.abstractmethod\ndef cancel(self) -> None: ...").update()
    return copy, major


def snapshot(dotted):
    """The file of a fixture snapshot."""
    return future()[1].snapshots / f"{dotted}.json"
