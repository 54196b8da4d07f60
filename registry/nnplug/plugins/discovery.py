"""Finding plugins from their metadata. Nothing here runs a plugin's code."""

import importlib.metadata
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from attrs import field, frozen

from nnplug_spec import API_VERSION, BackendVersion, DeclarationError, Error
from nnplug_spec.declaration import validate_backend_id

GROUP_PREFIX = "nnplug.api."


@frozen
class PluginSource:
    """One entry point: where a backend's declaration is to be found."""

    id: str
    group: str
    target: str
    """`module` or `module:object`."""
    distribution: str
    version: str
    folder: Path | None = None
    """The project folder, for a plugin that is not installed."""
    damage: str | None = None
    """Why the entry points could not be read. The id is then the project's name."""
    editable: bool = False
    """Whether its code can change while its version does not."""
    owner: importlib.metadata.Distribution | None = field(default=None, eq=False, repr=False)
    """The installed distribution, whose records say which files are the plugin's."""

    @property
    def api_version(self) -> BackendVersion | None:
        """The version that the group names, unless the group is malformed."""
        if re.fullmatch(re.escape(GROUP_PREFIX) + r"[0-9]+\.[0-9]+", self.group):
            return BackendVersion.parse(self.group.removeprefix(GROUP_PREFIX))
        return None

    @property
    def problem(self) -> str | None:
        """What is wrong with the entry point itself."""
        if self.damage:
            return self.damage
        if self.api_version is None:
            return (
                f'its entry-point group "{self.group}" names no API version. Write '
                f'[project.entry-points."{GROUP_PREFIX}{API_VERSION.dotted}"], quotes included.'
            )
        try:
            validate_backend_id(self.id)
        except DeclarationError as error:
            return str(error)
        return None

    @property
    def project(self) -> str:
        """The distribution's name, normalised for comparison."""
        return re.sub(r"[-_.]+", "-", self.distribution).lower()

    @property
    def provider(self) -> str:
        """The distribution and its version, as errors name them."""
        return f"{self.distribution} {self.version}".strip()


def with_plugin_path(folders: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return these plugin folders, and then those in `NNPLUG_PLUGIN_PATH`."""
    listed = os.environ.get("NNPLUG_PLUGIN_PATH", "").split(os.pathsep)
    return [Path(folder) for folder in (*folders, *listed) if folder]


def discover(folders: Iterable[Path] = ()) -> list[PluginSource]:
    """Return the plugins of these folders, then the installed ones.

    As with imports, the first copy of a distribution hides later ones. So a working copy stands in
    for its installed release.
    """
    unique_folders = dict.fromkeys(folder.resolve() for folder in folders)
    found: dict[str, list[PluginSource]] = {}
    projects = [project for folder in unique_folders for project in _projects_in(folder)]
    offers = [read_project(project) for project in projects]
    for project, sources in zip(projects, offers, strict=True):
        if project in unique_folders:
            _require_plugin(project, sources)
    for sources in [*offers, *map(_read_installed, importlib.metadata.distributions())]:
        if sources:
            earlier = found.setdefault(sources[0].project, sources)
            # An interrupted upgrade can leave damaged metadata before the good copy.
            if earlier[0].damage and not earlier[0].folder:
                found[sources[0].project] = sources
    return [source for sources in found.values() for source in sources]


def _require_plugin(project: Path, sources: list[PluginSource]) -> None:
    """Raise unless a project that the caller named itself offers a backend."""
    if not sources:
        raise Error(
            f"{project / 'pyproject.toml'} declares no backend. Add the table "
            f'[project.entry-points."{GROUP_PREFIX}{API_VERSION.dotted}"], or install the project.'
        )
    if sources[0].damage:
        raise Error(sources[0].damage)


def _read_installed(distribution: importlib.metadata.Distribution) -> list[PluginSource]:
    """Return a distribution's entry points. Damaged metadata is reported, and never raises."""
    try:
        points = [point for point in distribution.entry_points if _is_nnplug_group(point.group)]
    except Exception as error:
        text = (
            error.object
            if isinstance(error, UnicodeDecodeError)
            else _entry_points_text(distribution)
        )
        name = _identity(distribution)[0]
        if not name or GROUP_PREFIX not in str(text):
            return []
        damage = f"its entry_points.txt cannot be read ({error}). Reinstall it."
        return [PluginSource(name, "", "", name, "", damage=damage)]
    if not points:
        return []
    name, version, editable = _identity(distribution)
    name = name or re.split(r"[.:]", points[0].value)[0]
    return [
        PluginSource(p.name, p.group, p.value, name, version, editable=editable, owner=distribution)
        for p in points
    ]


def _entry_points_text(distribution: importlib.metadata.Distribution) -> str | None:
    try:
        return distribution.read_text("entry_points.txt")
    except OSError:
        return None


def _identity(distribution: importlib.metadata.Distribution) -> tuple[str, str, bool]:
    """The name, the version, and whether the code can change while the version does not."""
    try:
        origin = distribution.read_text("direct_url.json") or ""
        name, version = distribution.name or "", distribution.version or ""
    except Exception:
        return "", "", True
    return name, version, not version or re.search(r'"editable":\s*true', origin) is not None


def _is_nnplug_group(group: str) -> bool:
    # Wider than `GROUP_PREFIX`, so that a misspelt group is reported instead of ignored.
    return group.lower().startswith("nnplug")


def _projects_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise Error(f"the plugin folder {folder} does not exist")
    if (folder / "pyproject.toml").is_file():
        return [folder]
    projects = sorted(path.parent for path in folder.glob("*/pyproject.toml"))
    if not projects:
        raise Error(f"the plugin folder {folder} holds no pyproject.toml, nor do its subfolders")
    return projects


def read_project(folder: Path) -> list[PluginSource]:
    """Return the entry points in a project folder's `pyproject.toml`."""
    path = folder / "pyproject.toml"
    try:
        project = tomllib.loads(path.read_text("utf-8-sig")).get("project", {})
        name, version = str(project.get("name", folder.name)), str(project.get("version", ""))
        return [
            PluginSource(backend_id, group, target, name, version, folder, editable=True)
            for table, points in project.get("entry-points", {}).items()
            if _is_nnplug_group(table)
            for group, backend_id, target in _flattened(table, points)
        ]
    except (OSError, ValueError, AttributeError) as error:
        damage = f"cannot read the plugin project {path}: {error}"
        return [PluginSource(folder.name, "", "", folder.name, "", folder, damage)]


def _flattened(group: str, points: dict[str, object]) -> Iterator[tuple[str, str, str]]:
    """Yield each entry point's group, id and target.

    TOML reads an unquoted `nnplug.api.1.0` as nested tables. Installers take its group to be just
    `nnplug`, and so does this, so that `PluginSource.problem` reports the missing quotes.
    """
    for key, value in points.items():
        if isinstance(value, dict):
            yield from ((group, name, target) for _, name, target in _flattened(group, value))
        else:
            yield group, key, str(value)
