"""The compile cache: one checksummed file for each artefact, in a folder of bounded size.

Processes need no lock between them. A file appears whole, by renaming, and two writers of one key
write the same thing. Nothing is synced to disk, since the checksum catches what a crash leaves.
"""

import abc
import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Final

import platformdirs
from attrs import Factory, define, frozen

from nnplug.services.digest import digest
from nnplug_spec import Error, ICompileCache

DEFAULT_MAX_BYTES: Final = 2 << 30

_MAGIC: Final = b"nnplug cache 1\n"
_HEADER_BYTES: Final = len(_MAGIC) + hashlib.sha256().digest_size
_FILE_NAME: Final = re.compile(r"(?P<backend>[\w-]+)\.[0-9a-f]{64}\.nnplug(\.[0-9a-f]{16}\.tmp)?")
_ABANDONED_SECONDS: Final = 600

_log = logging.getLogger(__name__)


@frozen
class CacheEntry:
    """One stored artefact. `last_used` is in seconds since the epoch."""

    backend: str
    path: Path
    nbytes: int
    last_used: float


class IOverlay(abc.ABC):
    """Lies over one backend's view of the cache, as a bundle does. Keys are the plugin's own."""

    @property
    def is_asking(self) -> bool:
        """Whether the present lookup is on behalf of this overlay's network."""
        return True

    @abc.abstractmethod
    def find(self, key: str) -> bytes | None:
        """Return the artefact, or None to leave it to the cache. It raises to forbid that."""

    keep: Callable[[str, bytes], None] | None = None
    """If the overlay records, this is given each artefact that it has left to the cache."""


class CompileCache:
    """Stores what backends compile. `hits` and `misses` count this object's lookups."""

    def __init__(self, folder: Path | None = None, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        chosen = folder or os.environ.get("NNPLUG_CACHE_DIR")
        self.folder = Path(chosen).absolute() if chosen else _user_folder()
        """None if the user has no home folder. Nothing is stored then."""
        self.max_bytes = max_bytes
        self.hits = 0
        self.misses = 0
        self._lock = threading.Lock()
        self._building: weakref.WeakValueDictionary[Path, threading.RLock]
        self._building = weakref.WeakValueDictionary()

    def scoped(self, backend_id: str, identity: Callable[[], str] | None) -> "ScopedCache":
        """Return one backend's view. `identity` joins every key, and is called at first use.

        Without one, nothing is stored.
        """
        return ScopedCache(self, backend_id, identity and functools.cache(identity))

    def entries(self) -> list[CacheEntry]:
        """Return what is stored, least recently used first."""
        return [file for file in self._files() if not _is_partial(file)]

    def clear(self) -> int:
        """Delete the cache's own files, leaving any others, and return how many entries went."""
        files = self._files()
        for file in files:
            try:
                file.path.unlink(missing_ok=True)
            except OSError as error:
                raise Error(
                    f"cannot clear the cache in {self.folder}: {error.strerror}. "
                    "Check the folder's permissions."
                ) from error
        return sum(not _is_partial(file) for file in files)

    def fetch(self, backend_id: str, key: str, build: Callable[[], bytes]) -> bytes:
        """Return the entry for a finished digest. Threads that miss together build it once."""
        backend = re.sub(r"[^\w-]", "_", backend_id, flags=re.ASCII)[:64]
        path = Path(self.folder or "", f"{backend}.{key}.nnplug")
        with self._lock:
            building = self._building.setdefault(path, threading.RLock())
        with building:
            payload = _read(path) if self.folder else None
            with self._lock:
                self.hits += payload is not None
                self.misses += payload is None
            if payload is None:
                payload = build()
                if not isinstance(payload, bytes):
                    raise Error(f"the cache stores bytes, but build gave {type(payload).__name__}")
                self._store(path, payload)
            return payload

    def _store(self, path: Path, payload: bytes) -> None:
        if self.folder is None:
            _log.info("not caching, as there is no home folder: set NNPLUG_CACHE_DIR")
            return
        if _HEADER_BYTES + len(payload) > self.max_bytes:
            return
        partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
        try:
            # Entries are code that backends will run, so other users get no say in them.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with partial.open("xb") as file:
                file.write(_header(path, payload))
                file.write(payload)
            partial.replace(path)
        except OSError as error:
            _log.info("not caching in %s: %s", self.folder, error)
        finally:
            _discard(partial)
        _touch(path)
        self._evict()

    def _evict(self) -> None:
        total = 0
        for file in reversed(self._files()):
            if _is_partial(file):
                if time.time() - file.last_used > _ABANDONED_SECONDS:
                    _discard(file.path)
            elif (total := total + file.nbytes) > self.max_bytes:
                _discard(file.path)

    def _files(self) -> list[CacheEntry]:
        if self.folder is None:
            return []
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for item in listing:
                # Another process may delete any file at any moment.
                with contextlib.suppress(OSError):
                    if (name := _FILE_NAME.fullmatch(item.name)) and item.is_file():
                        stat, path = item.stat(), Path(item.path)
                        files.append(CacheEntry(name["backend"], path, stat.st_size, stat.st_mtime))
        return sorted(files, key=lambda file: file.last_used)


@define(eq=False)
class ScopedCache(ICompileCache):
    """One backend's view of the cache, under the overlays of the networks that share it."""

    cache: CompileCache
    backend_id: str
    identity: Callable[[], str] | None
    overlays: list[IOverlay] = Factory(list)

    def get_or_build(self, key: object, build: Callable[[], bytes]) -> bytes:
        if self.identity is None and not self.overlays:
            return build()
        own_key = digest(key)
        if (payload := self.find(own_key)) is not None:
            return payload
        if self.identity is None:
            payload = build()
        else:
            full_key = digest(self.backend_id, self.identity(), own_key)
            payload = self.cache.fetch(self.backend_id, full_key, build)
        self.keep(own_key, payload)
        return payload

    def find(self, key: str) -> bytes | None:
        """Look in the overlay of the network that is asking, or else in all of them."""
        overlays = list(self.overlays)
        found = (each.find(key) for each in [o for o in overlays if o.is_asking] or overlays)
        return next((payload for payload in found if payload is not None), None)

    def keep(self, key: str, payload: bytes) -> None:
        """Hand an artefact to the overlays that record."""
        for overlay in list(self.overlays):
            if overlay.keep:
                overlay.keep(key, payload)


def _user_folder() -> Path | None:
    # With no home folder, new versions of platformdirs raise, and old ones leave "~" in the path.
    try:
        folder = platformdirs.user_cache_path("nnplug", False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def _header(path: Path, payload: bytes) -> bytes:
    """The checksum covers the name too, so a file under the wrong key counts as damaged."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return _MAGIC + checksum.digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            header, payload = file.read(_HEADER_BYTES), file.readall()
    except OSError:
        return None
    if header != _header(path, payload):
        _log.info("rebuilding the damaged cache entry %s", path)
        return None
    _touch(path)
    return payload


def _touch(path: Path) -> None:
    # The file system's own clock is too coarse to order uses that follow closely.
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _is_partial(file: CacheEntry) -> bool:
    return file.path.suffix == ".tmp"
