"""The host's public Python API as JSON data, and how a later one could break its programs."""

import importlib
import inspect
import re
from pathlib import Path

REFERENCE = Path(__file__).parents[2] / "docs" / "reference" / "host.md"
# Of the other classes, programs get instances and make none.
CONSTRUCTED = {
    "nnplug.BackendError",
    "nnplug.Limits",
    "nnplug.Optimizations",
    "nnplug.PortableNetwork",
    "nnplug.Runtime",
    "nnplug.TensorHandleFactoryRegistry",
}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def public_modules():
    return re.findall(r"^::: (\S+)", REFERENCE.read_text(), re.MULTILINE)


def python_api():
    """Return each public name and member, with its parameters or its bases."""
    listing = {}
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            listing[path] = describe(value, path in CONSTRUCTED)
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                if base.__module__.startswith("nnplug"):
                    for member in {*vars(base), *inspect.get_annotations(base)}:
                        if not member.startswith("_") or member == "__enter__":
                            listing[f"{path}.{member}"] = describe(getattr(value, member, None))
    return dict(sorted(listing.items()))


def describe(value, is_constructed=False):
    entry = {}
    if inspect.isclass(value):
        entry["bases"] = [base.__name__ for base in value.__mro__[1:-1] if base.__name__[0] != "_"]
    if is_constructed or inspect.isfunction(value) or inspect.ismethod(value):
        entry["parameters"] = [
            [p.name, p.kind.name, p.default is p.empty and not p.kind.name.startswith("VAR")]
            for p in inspect.signature(value).parameters.values()
        ]
    return entry


def broken_promises(released, current):
    """Say how a program that worked under one `python_api()` could fail under another."""
    problems = [f"{path} is gone" for path in released if path not in current]
    for path in (path for path in released if path in current):
        before, after = released[path], current[path]
        lost = set(before.get("bases", ())) - set(after.get("bases", ()))
        problems += [f"{path} is no longer a {base}" for base in sorted(lost)]
        if ("parameters" in before) != ("parameters" in after):
            problems.append(f"{path} is or was called")
        elif "parameters" in before:
            problems += [f"{path}: {p}" for p in _calls(before["parameters"], after["parameters"])]
    return problems


def _calls(before, after):
    now = {name: (index, kind) for index, (name, kind, _) in enumerate(after)}
    required = {name for name, _, is_required in before if is_required}
    for index, (name, kind, _) in enumerate(before):
        if name not in now:
            yield f"{name} is gone"
        elif kind in _POSITIONAL and now[name] != (index, kind):
            yield f"{name} has moved"
    yield from (
        f"{name} is now required" for name, _, must in after if must and name not in required
    )
