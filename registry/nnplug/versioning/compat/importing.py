"""Settling what the source left open, by importing the plugin in a child process.

The child imports the plugin and calls its hook. It creates no backend, so no device is needed.
"""

import contextlib
import inspect
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from attrs import evolve

import nnplug_spec
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.plugins.deprecations import subclasses, warn_of_deprecated
from nnplug.plugins.discovery import PluginSource
from nnplug.plugins.guard import describe, raise_if_interrupt
from nnplug.plugins.hooks import load_declaration
from nnplug.versioning.catalogue import snapshot_path
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.implementation import format_member
from nnplug.versioning.compat.scopes import CONTRACT, HOST
from nnplug.versioning.compat.verdict import Verdict
from nnplug.versioning.signatures import PASSING, override_mismatch
from nnplug.versioning.snapshot import Parameter, Role, Snapshot
from nnplug_spec import API_VERSION, BackendUnavailableError
from nnplug_spec.deprecation import DeprecatedApiWarning

# Code that runs only later, in a function, stays unseen.
_SETTLED = ("missing-hook", "missing-method", "hidden-signature")


def settle(verdict: Verdict, timeout: float) -> Verdict:
    """Add what importing shows. A plugin that this host refuses is never imported."""
    plugin = verdict.plugin
    if verdict.api != API_VERSION or not plugin.loads_on(API_VERSION):
        return verdict
    if plugin.source.folder and plugin.home and plugin.home.name != plugin.module.partition(".")[0]:
        problem = "its build renames a folder, so it cannot be imported where it lies"
        finding = Finding(Severity.UNSEEN, "import", problem, "Install it, or give its wheel.")
        return evolve(verdict, findings=(*verdict.findings, finding))
    found = [
        evolve(f, file=f.file and plugin.shown(Path(f.file)))
        for f in _ask(evolve(plugin.source, folder=plugin.source.folder and plugin.root), timeout)
    ]
    is_through = not any(f.kind == "import" for f in found)
    kept = [
        f
        for f in verdict.findings
        if not (is_through and f.severity is Severity.UNSEEN and f.kind in _SETTLED)
    ]
    known = {(f.kind, f.symbol) for f in kept if f.symbol}
    added = [f for f in found if (f.kind, f.symbol) not in known]
    return evolve(verdict, findings=(*kept, *added), imported=True)


def _ask(source: PluginSource, timeout: float) -> list[Finding]:
    with contextlib.closing(Worker(_ImportService, timeout=timeout)) as worker:
        try:
            return list(worker.call("findings", attrs.asdict(source)))
        except WorkerError as error:
            ending = f"did not finish in {timeout:g} s" if error.is_hang else error.reason
    fix = "Do no work at import: open the device in the backend's constructor."
    return [Finding(Severity.ERROR, "import", f"importing it {ending}", fix)]


class _ImportService:
    MESSAGE_TYPES = (Finding, Severity)

    def findings(self, source: dict[str, Any]) -> list[Finding]:
        sys.dont_write_bytecode = True  # The plugin's folder is the user's, and stays as it was.
        folder = source.pop("folder")
        return list(_import(PluginSource(**source, folder=folder and Path(folder))))


def _import(source: PluginSource) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            declaration = load_declaration(source, source.api_version or API_VERSION)
            warn_of_deprecated(source.id, declaration.layer_support.rules, declaration.fusions)
        except BackendUnavailableError as error:
            yield Finding(Severity.UNSEEN, "import", f"it cannot be imported here: {error}")
            return
        except BaseException as error:
            raise_if_interrupt(error)
            frames = [
                (frame.f_code.co_filename, line)
                for frame, line in traceback.walk_tb(error.__traceback__)
                if _is_the_plugins(frame.f_globals.get("__name__", ""))
            ]
            message = f"importing it fails: {describe(error).rstrip('.')}"
            fix = "Correct it, or install what it needs."
            yield Finding(Severity.ERROR, "import", message, fix, *(frames[-1] if frames else ()))
            return
    for warning in caught or ():
        if warning.category is DeprecatedApiWarning:
            message, _, use = str(warning.message).partition(": ")[2].partition(". Use ")
            path = message.partition(" ")[0]
            yield Finding(Severity.WARNING, "deprecated", message, f"Use {use}", symbol=path)
    snapshot = Snapshot.read(snapshot_path(API_VERSION))
    for name, symbol in snapshot.members("").items():
        if symbol.role is Role.INTERFACE and not symbol.bases:
            for cls in subclasses(getattr(nnplug_spec, name)):
                if _is_the_plugins(cls.__module__):
                    yield from _judge_class(cls, name, snapshot)


def _is_the_plugins(module: str) -> bool:
    return module.partition(".")[0] not in (HOST, CONTRACT, "pluggy", *sys.stdlib_module_names)


def _judge_class(cls: type, interface: str, snapshot: Snapshot) -> Iterator[Finding]:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    gaps: frozenset[str] = getattr(cls, "__abstractmethods__", frozenset())
    members = snapshot.members(interface)
    is_concrete = gaps <= members.keys() and not type.__subclasses__(cls)
    for name, symbol in members.items():
        path, fix = f"{interface}.{name}", f"Write `{format_member(name, symbol)}`."
        method = inspect.getattr_static(cls, name, None)
        if name in gaps and is_concrete:
            message = f"{cls.__name__} lacks {path}, which the API requires"
            yield Finding(Severity.ERROR, "missing-method", message, fix, file, symbol=path)
        elif inspect.isfunction(method) and symbol.parameters is not None and name != "__init__":
            own = [
                Parameter(p.name, PASSING[p.kind], default=None if p.default is p.empty else "...")
                for p in inspect.signature(method.__get__(cls)).parameters.values()
            ]
            if mismatch := override_mismatch(own, symbol.parameters):
                code = inspect.unwrap(method).__code__
                message = f"{cls.__name__}.{name} {mismatch}, unlike {path}"
                place = code.co_filename, code.co_firstlineno
                yield Finding(Severity.ERROR, "wrong-signature", message, fix, *place, path)
