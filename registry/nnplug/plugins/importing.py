"""Importing a plugin, and refusing one whose module name already belongs to other code."""

import contextlib
import filecmp
import importlib
import pkgutil
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType

from attrs import frozen

from nnplug.plugins.discovery import PluginSource
from nnplug.services.digest import digest
from nnplug_spec import DeclarationError

# A module keeps running the code that it was imported with, whatever becomes of its files.
_state_at_import: weakref.WeakKeyDictionary[ModuleType, object] = weakref.WeakKeyDictionary()
_from_folders: weakref.WeakSet[ModuleType] = weakref.WeakSet()
_importing = threading.RLock()


@contextlib.contextmanager
def own_modules(source: PluginSource) -> Iterator[None]:
    """Import a plugin in this block. Raise if one of its modules has another module's name.

    Python would silently reuse the module that is already imported. So modules that may conflict
    are taken out of `sys.modules` during the block. It is a conflict only if the plugin then
    imports one of those names from a file with different contents.
    """
    folder, package = source.folder, _package(source)
    roots = [str(root) for root in (folder / "src", folder) if root.is_dir()] if folder else []
    offered = {module.name for module in pkgutil.iter_modules(roots)} - sys.stdlib_module_names
    offered |= {package for root in roots if Path(root, package).is_dir()}

    def loaded() -> dict[str, ModuleType]:
        names = {package, *offered}
        return {n: m for n, m in list(sys.modules.items()) if n.partition(".")[0] in names}

    def may_conflict(name: str, module: ModuleType) -> bool:
        if (file := _file(module)) is None or (folder and file.is_relative_to(folder)):
            return False
        return name.partition(".")[0] in offered or module in _from_folders

    with _importing:
        importlib.invalidate_caches()
        before = loaded()
        hidden = {
            name: sys.modules.pop(name) for name in before if may_conflict(name, before[name])
        }
        sys.path[:0] = roots
        try:
            yield
        finally:
            for root in roots:
                with contextlib.suppress(ValueError):
                    sys.path.remove(root)
            new = {name: m for name, m in loaded().items() if m is not before.get(name)}
            clashes = [n for n in hidden if n in new and not _same_file(hidden[n], new[n])]
            _from_folders.update(m for n, m in new.items() if n.partition(".")[0] in offered)
            for name in new if clashes else ():
                del sys.modules[name]
            sys.modules.update(hidden)
    if clashes:
        raise DeclarationError(
            f'the module "{min(clashes)}" is already imported from {_file(hidden[min(clashes)])}, '
            "and a process can hold only one of a name. Use another process, or rename one."
        )


def load_target(source: PluginSource, point: EntryPoint) -> object:
    """Return what the entry point names, if it is the file that the distribution installed."""
    target = point.load()
    module, path = sys.modules[point.module], point.module.replace(".", "/")
    if source.owner and not source.editable and (imported := _file(module)):
        for file in (f"{path}.py", f"{path}/__init__.py"):
            installed = Path(str(source.owner.locate_file(file)))
            if installed.is_file() and not filecmp.cmp(installed, imported):
                raise DeclarationError(
                    f'the module "{point.module}" comes from {imported}, which hides the installed '
                    f"{installed}. Rename it, or give its folder as a plugin folder."
                )
    return target


def code_identity(source: PluginSource) -> str:
    """Identify the plugin's code for cache keys: its version and, if editable, its files' times."""
    package = sys.modules.get(_package(source))
    if not source.editable or package is None:
        return source.provider
    if package not in _state_at_import:
        _state_at_import[package] = _state(package)
    return f"{source.provider} {_state_at_import[package]}"


@frozen
class Code:
    """A plugin's code, in terms that hold on any machine."""

    provider: str
    editable: bool
    sha256: str | None
    """Of the package's files. None if it was not asked for, since the version stands for them."""


def describe_code(source: PluginSource | None, with_digest: bool) -> Code | None:
    """Describe an imported plugin, unless it has no version. An editable one gets its digest."""
    if source is None:
        return None
    package = sys.modules.get(_package(source))
    if package is None or not (with_digest or source.editable):
        return Code(source.provider, source.editable, None)
    contents: object = [(name, digest(path.read_bytes())) for name, path in _files(package).items()]
    if package in _state_at_import and _state_at_import[package] != _state(package):
        contents = contents, code_identity(source)  # The code that runs is no longer the files'.
    return Code(source.provider, source.editable, digest(contents))


def _state(package: ModuleType) -> list[tuple[str, int, int]]:
    return [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in _files(package).values()]


def _files(package: ModuleType) -> dict[str, Path]:
    """By their paths inside the package."""
    roots = map(Path, getattr(package, "__path__", ()))
    found = {path.relative_to(root).as_posix(): path for root in roots for path in root.rglob("*")}
    return {
        name: path
        for name, path in sorted((found or {"": Path(package.__file__ or "")}).items())
        if path.is_file() and path.suffix != ".pyc"
    }


def _package(source: PluginSource) -> str:
    return re.split(r"[.:\s]", source.target)[0]


def _file(module: ModuleType) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def _same_file(first: ModuleType, second: ModuleType) -> bool:
    a, b = _file(first), _file(second)
    return a == b or bool(a and b and a.is_file() and filecmp.cmp(a, b))
