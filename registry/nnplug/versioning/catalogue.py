"""The available snapshots, and which of them to use for a version."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Self

import nnplug_spec
from nnplug.versioning.snapshot import Snapshot
from nnplug_spec import BackendVersion, Error

SNAPSHOTS: Final = Path(nnplug_spec.__file__).with_name("snapshots")


def snapshot_path(version: BackendVersion, folder: Path = SNAPSHOTS) -> Path:
    """Where this version's snapshot lies."""
    return folder / f"{version.dotted}.json"


def as_version(text: str) -> BackendVersion | None:
    """Return the version that an argument spells, if it is not a file's name."""
    return BackendVersion.parse(text) if re.fullmatch(r"[0-9]+\.[0-9]+", text) else None


@functools.lru_cache
def _read(path: Path, contents: bytes) -> Snapshot:
    """Decode a file once for as long as it has these contents."""
    return Snapshot.read(path)


class Catalogue:
    """Snapshots by version."""

    def __init__(self, snapshots: Iterable[Snapshot] = ()) -> None:
        self._snapshots = {snapshot.version: snapshot for snapshot in snapshots}
        self._given: dict[BackendVersion, Snapshot] = {}
        self._derived: dict[BackendVersion, Snapshot] = {}

    @classmethod
    def shipped(cls, folder: Path = SNAPSHOTS) -> Self:
        """The snapshots that come with the contract."""
        return cls(_read(path, path.read_bytes()) for path in sorted(folder.glob("*.json")))

    @property
    def versions(self) -> list[BackendVersion]:
        """The versions that have a snapshot, or in which something in a snapshot arrived."""
        known = set(self._snapshots)
        for version, snapshot in self._snapshots.items():
            arrivals = {symbol.since for symbol in snapshot.symbols.values()}
            known |= {since for since in arrivals if since.is_compatible_with(version)}
        return sorted(known)

    def add(self, text: str) -> BackendVersion:
        """Return the version that an argument means. A file replaces that version's snapshot."""
        if version := as_version(text):
            return version
        snapshot = self.resolve(text)
        if self._given.setdefault(snapshot.version, snapshot) != snapshot:
            raise Error(
                f"{text} and another file both hold API {snapshot.version.dotted}. Give one."
            )
        self._snapshots[snapshot.version] = snapshot
        self._derived.clear()
        return snapshot.version

    def resolve(self, text: str) -> Snapshot:
        """Return the snapshot that an argument means: a version's, or a file's."""
        version = as_version(text)
        if version in self._snapshots and version:
            return self._snapshots[version]
        if version or not Path(text).exists():
            known = ", ".join(version.dotted for version in sorted(self._snapshots))
            raise Error(
                f'there is no snapshot "{text}". Give a version ({known}), or a file written by '
                "`nnplug api dump`."
            )
        return Snapshot.read(Path(text))

    def before(self, version: BackendVersion) -> Snapshot | None:
        """The latest snapshot of an earlier version."""
        earlier = [known for known in self._snapshots if known < version]
        return self._snapshots[max(earlier)] if earlier else None

    def contract(self, version: BackendVersion) -> Snapshot | None:
        """Return this version's snapshot: exact, cut down from a later minor, or an earlier one."""
        if version in self._snapshots:
            return self._snapshots[version]
        if later := [known for known in self._snapshots if version.is_compatible_with(known)]:
            if version not in self._derived:
                self._derived[version] = self._snapshots[min(later)].as_of(version)
            return self._derived[version]
        earlier = self.before(version)
        return earlier if earlier and earlier.version.major == version.major else None
