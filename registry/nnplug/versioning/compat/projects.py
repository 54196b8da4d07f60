"""The entry points of a source folder, wherever its build tool keeps them. Nothing is built."""

import ast
import configparser
import re
import textwrap
import tomllib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import field, frozen

from nnplug.plugins.discovery import PluginSource, read_project
from nnplug.versioning.compat.scopes import last_name

METADATA = ("pyproject.toml", "setup.cfg", "setup.py")

_BUILD_SCRIPTS = ("CMakeLists.txt", "Cargo.toml", "build.py", "hatch_build.py", "meson.build")
_BUILD_SETTINGS = r"cffi_modules|cmdclass|ext[-_]modules|maturin|scikit[-_]build"
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, SyntaxError, configparser.Error)


@frozen
class Project:
    """What a folder's metadata says."""

    sources: list[PluginSource]
    package_folders: Mapping[str, str] = field(factory=dict)
    """setuptools' `package_dir`: where a package lies, or under "" where all of them do."""
    requirements: tuple[str, ...] | None = None
    """What it depends on, extras included. None if the build computes that."""

    @classmethod
    def read(cls, folder: Path) -> "Project":
        """Read it. As in discovery, metadata that cannot be read gives one damaged source."""
        standard = read_project(folder) if (folder / "pyproject.toml").is_file() else []
        settings: dict[str, Any] = {}
        requirements: tuple[str, ...] | None = ()
        try:
            for reader, name in zip((_pyproject, _setup_cfg, _setup_py), METADATA, strict=True):
                if (folder / name).is_file():
                    found = reader(folder / name)
                    settings = {k: v for k, v in found.items() if v} | settings
                    listed = found["requirements"]
                    requirements = (
                        None if listed is None or requirements is None else (*requirements, *listed)
                    )
            folders = {str(k): str(v) for k, v in settings.get("package_dir", {}).items()}
            provider = str(settings.get("name", folder.name)), str(settings.get("version", ""))
            others = [
                PluginSource(backend_id, group, str(target), *provider, folder, editable=True)
                for group, points in _sections(settings.get("entry_points", {})).items()
                if group.lower().startswith("nnplug")
                for backend_id, target in _pairs(points).items()
            ]
        except (*_DAMAGE, RecursionError) as error:
            damage = f"cannot read the plugin project {folder}: {' '.join(str(error).split())}"
            damaged = PluginSource(folder.name, "", "", folder.name, "", folder, damage)
            return cls(standard or [damaged])
        return cls(standard or others, folders, requirements)


def is_project(folder: Path) -> bool:
    """Whether the folder holds a project's metadata."""
    return any((folder / name).is_file() for name in METADATA)


def may_build(folder: Path, module: str) -> bool:
    """Whether the project's build may make this module: it compiles something, or names it."""
    if any((folder / name).is_file() for name in _BUILD_SCRIPTS):
        return True
    pattern = rf"{_BUILD_SETTINGS}|[./]{re.escape(module.rpartition('.')[2])}\b".encode()
    paths = (folder / name for name in METADATA)
    return any(path.is_file() and re.search(pattern, path.read_bytes()) for path in paths)


def _pyproject(path: Path) -> dict[str, Any]:
    document = tomllib.loads(path.read_text("utf-8-sig"))
    poetry, setuptools = (
        document.get("tool", {}).get(tool, {}) for tool in ("poetry", "setuptools")
    )
    files = setuptools.get("dynamic", {}).get("entry-points", {}).get("file", [])
    listed = [(path.parent / name).read_text("utf-8-sig") for name in _lines(files)]
    named = {key: (poetry | document.get("project", {})).get(key) for key in ("name", "version")}
    points = poetry.get("plugins") or "\n".join(listed)
    project = document.get("project", {})
    lists = [project.get("dependencies", ()), poetry.get("dependencies", ())]
    lists += project.get("optional-dependencies", {}).values()
    is_computed = any(key.endswith("dependencies") for key in project.get("dynamic", ()))
    return named | {
        "entry_points": points,
        "package_dir": setuptools.get("package-dir"),
        "requirements": None if is_computed else [str(item) for each in lists for item in each],
    }


def _setup_cfg(path: Path) -> dict[str, Any]:
    sections = _sections(path.read_text("utf-8-sig"))
    metadata = sections.get("metadata", {})
    version = metadata.get("version", "")
    lists = [sections.get("options", {}).get("install_requires", "")]
    lists += sections.get("options.extras_require", {}).values()
    return {
        "requirements": None if "file:" in "".join(lists) else "\n".join(lists).splitlines(),
        "name": metadata.get("name"),
        "version": None if ":" in version else version,  # `attr:` and `file:` point elsewhere.
        "entry_points": sections.get("options.entry_points"),
        "package_dir": _pairs(sections.get("options", {}).get("package_dir", "")),
    }


def _setup_py(path: Path) -> dict[str, Any]:
    """The arguments of `setup` that are literals, given directly or through a variable."""
    with warnings.catch_warnings(action="ignore"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    assigned = {last_name(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    found: dict[str, Any] = {}
    computed = set()
    for call in (n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) == "setup"):
        for keyword in call.keywords:
            name = keyword.value.id if isinstance(keyword.value, ast.Name) else ""
            try:
                found[str(keyword.arg)] = ast.literal_eval(assigned.get(name, keyword.value))
            except ValueError:
                computed.add(keyword.arg)
    lists = [found.get("install_requires", []), *found.get("extras_require", {}).values()]
    is_computed = computed & {"install_requires", "extras_require", None}
    return found | {
        "requirements": None if is_computed else [n for each in lists for n in _lines(each)]
    }


def _sections(given: str | Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(given, str):
        return given
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    parser.read_string(textwrap.dedent(given))
    return {name: dict(parser[name]) for name in parser.sections()}


def _pairs(given: str | list[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    """Read lines of `key = value`."""
    if isinstance(given, Mapping):
        return given
    parts = (line.partition("=") for line in _lines(given))
    return {key.strip(): value.strip() for key, equals, value in parts if equals}


def _lines(given: str | list[str]) -> Iterator[str]:
    yield from given.splitlines() if isinstance(given, str) else given
