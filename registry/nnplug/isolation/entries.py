"""Registry entries for isolated backends. Their declarations come from a worker."""

import functools
import math
import os
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final, TypeAlias

from nnplug.errors import BackendError
from nnplug.isolation.hosting import Declared, PluginService
from nnplug.isolation.proxy import ProxyBackend
from nnplug.isolation.remote import Remote
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.plugins.guard import expect
from nnplug.plugins.registry import BackendRegistry, Entry
from nnplug_spec import HOST_FACTORY_ID, BackendDeclaration, BackendSetup, Error

DEFAULT_TIMEOUT: Final = 60.0

Isolate: TypeAlias = Iterable[str] | str | Mapping[str, str | Sequence[str] | None]
"""Ids, or for each id the command that starts its Python. None stands for this Python."""


def commands_of(isolate: Isolate | None) -> dict[str, tuple[str, ...]]:
    """Return each id with the words of its command, which are none for this Python."""
    try:
        ids = [isolate] if isinstance(isolate, str) else isolate or ()
        given = ids if isinstance(ids, Mapping) else dict.fromkeys(ids)
        commands = {expect(id, str): _words(command) for id, command in given.items()}
    except (TypeError, ValueError, Error) as error:
        raise Error(
            f'isolate takes the form ["ID"] or {{"ID": "COMMAND"}}, not {isolate!r:.60}: {error}.'
        ) from None
    return commands


def _words(command: str | Sequence[str] | None) -> tuple[str, ...]:
    if command is None:
        return ()
    words = [command] if isinstance(command, os.PathLike) else command
    if not (words := shlex.split(words) if isinstance(words, str) else words):
        raise ValueError("a command is empty")
    return tuple(map(os.fspath, words))


class IsolatedEntries:
    """Makes a runtime's entry for each way in which a backend is isolated, once."""

    def __init__(
        self, registry: BackendRegistry, folders: Sequence[Path], cache_folder: Path | None
    ) -> None:
        self._registry = registry
        self._folders = [folder.absolute() for folder in folders]
        self._cache_folder = cache_folder
        self._entries: dict[object, Entry] = {}
        self._launchers: list[_Launcher] = []
        self._lock = threading.Lock()

    def entries(self, isolate: Isolate | None, timeout: float | None) -> dict[str, Entry]:
        """Return the entries by id in lower case. No worker starts until one is used."""
        timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise Error(f"timeout takes a positive number of seconds, not {timeout!r:.60}.")
        found = {}
        with self._lock:
            for backend_id, command in commands_of(isolate).items():
                if (key := (backend_id.lower(), command, timeout)) not in self._entries:
                    self._entries[key] = self._entry(backend_id, command, timeout)
                found[backend_id.lower()] = self._entries[key]
        return found

    def close(self) -> None:
        """End the workers that gave a declaration and were asked for no backend."""
        for launcher in self._launchers:
            launcher.close()

    def _entry(self, backend_id: str, command: Sequence[str], timeout: float) -> Entry:
        # With a command, the plugin need not be installed here.
        own = Entry(backend_id, None) if command else self._registry.own_entry(backend_id)
        registered = None if own.source else own.declaration
        worker = functools.partial(
            Worker,
            PluginService,
            own.id,
            self._folders,
            self._registry.reference_id,
            None if command else self._cache_folder,
            registered,
            timeout=timeout,
            command=command,
            fork=registered is not None,  # An object cannot be sent.
        )
        self._launchers.append(launcher := _Launcher(own, worker))
        return Entry(own.id, own.api_version, own.source, declare=launcher.declare)


class _Launcher:
    """Starts a worker for each set of options. The first is the one that gave the declaration."""

    def __init__(self, entry: Entry, make_worker: Callable[[], Worker]) -> None:
        self._entry = entry
        self._make_worker = make_worker
        self._spare: Worker | None = None

    def declare(self) -> BackendDeclaration:
        worker = self._spare = self._make_worker()
        try:
            found = expect(worker.call("declare", timeout=worker.startup_timeout), Declared)
        except WorkerError as error:
            who = self._entry.id, self._entry.provider
            raise BackendError(str(error), *who, "starting its worker") from error
        return BackendDeclaration(
            id=found.id,
            api_version=found.api_version,
            description=found.description,
            options=found.options,
            layer_support=[],
            tensor_handle_factories=[HOST_FACTORY_ID],
            create=functools.partial(self._create, found),
        )

    def close(self) -> None:
        if self._spare:
            self._spare.close()

    def _create(self, declared: Declared, setup: BackendSetup) -> ProxyBackend:
        worker, self._spare = self._spare or self._make_worker(), None
        return ProxyBackend(setup, Remote(worker, declared, setup))
