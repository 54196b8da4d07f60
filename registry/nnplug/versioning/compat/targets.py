"""Finding the entry points and source files of the ids, archives and folders that are named."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from attrs import evolve, frozen

from nnplug.plugins.discovery import PluginSource, discover
from nnplug.versioning.compat.archives import unpack
from nnplug.versioning.compat.projects import METADATA, Project, is_project, may_build
from nnplug_spec import BackendVersion, Error
from nnplug_spec.errors import did_you_mean

_COMPILED = (".so", ".pyd", ".pyc")
_MAX_DEPTH = 3
_NOT_SOURCE = {"build", "dist", "node_modules", "site-packages"}


@frozen(slots=False)
class Plugin:
    """One entry point, with the location of its code."""

    source: PluginSource
    home: Path | None
    """Its top package or module, less any suffix. None if the module is nowhere to be found."""
    shown_from: Path | None = None
    """For an archive, the temporary folder, which is left out of the paths shown."""
    listed: tuple[str, ...] | None = None
    """The requirements in its project's or its archive's metadata, if they could be read."""

    @property
    def module(self) -> str:
        """The module that the entry point names."""
        return _module_of(self.source)

    @property
    def root(self) -> Path | None:
        """The folder that its module is imported from."""
        return self.home and self.home.parent

    @property
    def requirements(self) -> Sequence[str] | None:
        """What its distribution depends on, extras included. None if that is not known."""
        return (self.source.owner.requires or ()) if self.source.owner else self.listed

    def may_build(self, module: str) -> bool:
        """Whether this is source code, from which a build may make a module that is absent."""
        if self.home is None or not self.source.editable:
            return False
        top = self.source.folder
        folders = [top] if top else self.home.parents
        if not (project := next(filter(is_project, folders), None)):
            return False
        stem = self.home.joinpath(*module.split(".")[1:])
        return may_build(project, module) or any(stem.parent.glob(f"{stem.name}.*"))

    def loads_on(self, api: BackendVersion) -> bool:
        """Whether a host of this version accepts the entry point."""
        declared = self.source.api_version
        return bool(not self.source.problem and declared and declared.is_compatible_with(api))

    def locate(self, module: str) -> Path | None:
        """The file of one of the plugin's own modules, or the folder of a namespace package."""
        top, *rest = parts = module.split(".")
        if self.home is None or not all(part.isidentifier() for part in parts):
            return None
        if top == self.module.partition(".")[0]:
            return _locate(self.home.joinpath(*rest))
        return _locate(self.home.parent.joinpath(*parts)) if self._owns(top) else None

    def shown(self, path: Path) -> str:
        """Name a file as the user would look for it."""
        for base in (self.shown_from, Path.cwd()):
            if base and path.is_relative_to(base):
                return path.relative_to(base).as_posix()
        return str(path)

    def _owns(self, package: str) -> bool:
        """site-packages also holds other distributions, which must not be read as the plugin's."""
        return self.source.editable or package in self._packages

    @functools.cached_property
    def _packages(self) -> set[str]:
        return installed_packages(self.source.distribution)


def installed_packages(distribution: str) -> set[str]:
    """The top-level modules that a distribution put in this environment, if it is installed."""
    try:
        record = importlib.metadata.distribution(distribution).read_text("RECORD")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return set()
    return set(re.findall(r"^(?!__)\w+(?=/|\.(?!pth))", record or "", re.MULTILINE))


def find_plugins(
    targets: Sequence[str],
    folders: Iterable[Path],
    cleanup: contextlib.ExitStack,
    *,
    whole: bool = False,
) -> list[Plugin]:
    """Return the entry points of each id, archive or folder; with none, of all that is installed.

    Archives are unpacked, `whole` if they are to be imported, until `cleanup` closes.
    """
    known = discover(folders)
    plugins = [] if targets else [_located(source) for source in known]
    for target in targets:
        path = Path(target)
        if named := [source for source in known if source.id.lower() == target.lower()]:
            found = [_located(source) for source in named]
        elif path.is_dir() or (path.name in METADATA and path.is_file()):
            found = _in_projects((path if path.is_dir() else path.parent).resolve())
        elif path.is_file():
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nnplug-")))
            unpack(path, folder, whole=whole)
            found = [evolve(o, shown_from=folder.resolve()) for o in _in_archive(folder.resolve())]
        else:
            hint = did_you_mean(target, [source.id for source in known])
            raise Error(f'"{target}" is neither an installed backend, a file nor a folder.{hint}')
        if not found:
            raise Error(
                f'{target} holds no plugin: it has no entry point in a group "nnplug.api.X.Y". '
                "If its build computes them, give the wheel."
            )
        plugins += found
    return list(dict.fromkeys(plugins))


def _in_projects(folder: Path) -> list[Plugin]:
    """The folder is a project, or else each of its subfolders may be."""
    places = [folder] if is_project(folder) else sorted(filter(is_project, _subfolders(folder)))
    plugins = []
    for project in map(Project.read, places):
        for source in project.sources:
            if source.damage and source.folder == folder:
                raise Error(source.damage)
            plugin = _located(source, project.package_folders)
            plugins.append(evolve(plugin, listed=project.requirements))
    return plugins


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_dir())
    except OSError:
        return []


def _in_archive(folder: Path) -> list[Plugin]:
    """A wheel lists its entry points, and so does a setuptools sdist. Others have a pyproject."""
    patterns = ("*.dist-info", "*/*.egg-info", "*/*/*.egg-info")
    metadata = next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)
    if metadata is None:
        return _in_projects(folder)
    try:
        distribution = importlib.metadata.Distribution.at(metadata)
        points = [p for p in distribution.entry_points if p.group.lower().startswith("nnplug")]
        name, version = distribution.name or "unnamed", distribution.version or ""
        listed = tuple(distribution.requires or ())
    except (TypeError, ValueError, KeyError, OSError) as error:
        raise Error(f"the archive's {metadata.name} is damaged: {error}") from None
    top = folder / metadata.relative_to(folder).parts[0]
    top = folder if top == metadata else top
    moved = Project.read(top).package_folders if top != folder else {}
    sources = (
        PluginSource(p.name, p.group, p.value, name, version, top, editable=True) for p in points
    )
    return [evolve(_located(source, moved), listed=listed) for source in sources]


def _module_of(source: PluginSource) -> str:
    return re.split(r"[:\s\[]", source.target.strip())[0]


def _located(source: PluginSource, moved: Mapping[str, str] | None = None) -> Plugin:
    top, *rest = parts = _module_of(source).split(".")
    if not all(part.isidentifier() for part in parts):
        return Plugin(source, None)
    folder = source.folder
    homes = _project_homes(folder, top, moved or {}) if folder else _installed_homes(source, top)
    found = ((home, _locate(home.joinpath(*rest))) for home in homes)
    return Plugin(source, next((home for home, path in found if path and path.is_file()), None))


def _project_homes(folder: Path, package: str, moved: Mapping[str, str]) -> Iterator[Path]:
    """Where a package may be, shallowest first, as build tools configure this differently."""
    if package in moved and (home := (folder / moved[package]).resolve()).is_relative_to(folder):
        yield home
    yield folder / "src" / package
    level = [folder]
    for _ in range(_MAX_DEPTH + 1):
        yield from (root / package for root in level)
        level = [
            path
            for root in level
            for path in _subfolders(root)
            if path.name not in _NOT_SOURCE and not path.name.startswith(".")
            # What lies within a package is not imported by its own name.
            if not (path / "__init__.py").exists()
        ]


def _installed_homes(source: PluginSource, package: str) -> Iterator[Path]:
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)  # For a name with no dot, this imports nothing.
        if spec and spec.submodule_search_locations:
            yield from map(Path, spec.submodule_search_locations)
        elif spec and spec.origin:
            yield Path(spec.origin).with_name(package)
    # An editable namespace package has no path until it is imported, so search its project.
    with contextlib.suppress(ImportError, ValueError, KeyError):
        if source.editable:
            from urllib.request import url2pathname  # Slow to import, and rarely needed.

            distribution = importlib.metadata.distribution(source.distribution)
            url = json.loads(distribution.read_text("direct_url.json") or "")["url"]
            folder = Path(url2pathname(urlsplit(url).path))
            yield from _project_homes(folder, package, {})


def _locate(stem: Path) -> Path | None:
    try:
        for base in (stem / "__init__", stem):
            if (source := base.with_suffix(".py")).is_file():
                return source
            for path in sorted(base.parent.glob(f"{base.name}.*")):
                if path.suffix in _COMPILED:
                    return path
        return stem if stem.is_dir() else None
    except OSError:  # A name too long for any file, say.
        return None
