"""Which backends a runtime knows, what state each is in, and their instances."""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from attrs import define, frozen

from nnplug.errors import BackendError
from nnplug.plugins.backend import Backend
from nnplug.plugins.discovery import PluginSource
from nnplug.plugins.guard import describe, raise_if_interrupt
from nnplug.plugins.hooks import call_hook, load_declaration
from nnplug.plugins.reference import Reference
from nnplug.services.cache import CompileCache
from nnplug_spec import (
    API_VERSION,
    BackendDeclaration,
    BackendUnavailableError,
    BackendVersion,
    DeclarationError,
    Error,
)
from nnplug_spec.errors import did_you_mean

_HOST_PROJECT = "nnplug"
_UNSTATED_VERSION = BackendVersion(1, 0)
"""For a plugin with no entry point. Assuming the host's version would offer it newer layers."""


class BackendStatus(enum.StrEnum):
    """Whether a backend can be used."""

    READY = "ready"
    UNAVAILABLE = "unavailable"
    INCOMPATIBLE = "incompatible"
    BROKEN = "broken"
    DUPLICATE = "duplicate"


@frozen
class BackendInfo:
    """One line of `nnplug backends`."""

    id: str
    api_version: BackendVersion | None
    distribution: str | None
    """The name and version. None for a plugin registered in the process."""
    status: BackendStatus
    reason: str | None = None
    device: str = ""


@define(eq=False)
class Entry:
    """A backend that the registry knows of. Its plugin may not be imported yet."""

    id: str
    api_version: BackendVersion | None
    source: PluginSource | None = None
    declaration: BackendDeclaration | None = None
    refusal: tuple[BackendStatus, str] | None = None
    """The status and the reason, if the plugin cannot be used."""
    declare: Callable[[], BackendDeclaration] | None = None
    """For an isolated backend, what gives its declaration in place of an import."""

    @property
    def provider(self) -> str | None:
        """The distribution and its version."""
        return self.source.provider if self.source else None


class BackendRegistry:
    """Maps ids, in any letter case, to backends. A plugin is imported when first asked for."""

    def __init__(
        self, sources: Iterable[PluginSource], cache: CompileCache, reference: str
    ) -> None:
        self.reference_id = reference
        self.isolated: Mapping[str, Entry] = {}
        """Entries that stand in for the plugins' own, by id in lower case."""
        self.offline = False
        """Whether the backends that are created from now on may do without their devices."""
        self._cache = cache
        self._closed = False
        self._lock = threading.RLock()
        self._instances: dict[tuple[Entry, tuple[Any, ...]], Backend] = {}
        by_id: dict[str, list[PluginSource]] = {}
        for source in sources:
            by_id.setdefault(source.id.lower(), []).append(source)
        self._entries = {key: _entries_for(same_id) for key, same_id in by_id.items()}

    @property
    def entries(self) -> list[Entry]:
        """Every entry, usable or not, in order of id."""
        entries = self._entries | {key: [entry] for key, entry in self.isolated.items()}
        return [entry for key in sorted(entries) for entry in entries[key]]

    def register(self, plugin: object, backend_id: str | None = None) -> list[str]:
        """Add a plugin object's backends, all or none. They hide installed ones of the same id."""
        if isinstance(plugin, BackendDeclaration):
            declarations = [plugin]
        else:
            try:
                declarations = call_hook(plugin, backend_id, _UNSTATED_VERSION)
            except Error:
                raise
            except BaseException as error:
                raise_if_interrupt(error)
                name = backend_id or getattr(plugin, "__name__", type(plugin).__name__)
                raise BackendError(describe(error), name, call="nnplug_backends") from error
        with self._lock:
            added: dict[str, list[Entry]] = {}
            for declared in declarations:
                key = declared.id.lower()
                if not declared.api_version.is_compatible_with(API_VERSION):
                    raise DeclarationError(f"{declared.id}: {_incompatible(declared.api_version)}")
                if key in added or any(not entry.source for entry in self._entries.get(key, ())):
                    raise DeclarationError(f"a backend {declared.id} is already registered.")
                added[key] = [Entry(declared.id, declared.api_version, declaration=declared)]
            self._entries |= added
        return [declared.id for declared in declarations]

    def entry(self, backend_id: str, isolated: Mapping[str, Entry] | None = None) -> Entry:
        """Return the entry with this id, preferring a usable one. `isolated` is one network's."""
        stand_ins = {**self.isolated, **(isolated or {})}
        return stand_ins.get(backend_id.lower()) or self.own_entry(backend_id)

    def own_entry(self, backend_id: str) -> Entry:
        """Return the plugin's own entry, even if an isolated one stands in for it."""
        if entries := self._entries.get(backend_id.lower()):
            return entries[0]
        known = list(dict.fromkeys(entry.id for entry in self.entries))
        raise Error(
            f'there is no backend "{backend_id}".{did_you_mean(backend_id, known)} '
            f"Installed: {', '.join(known) or 'none'}. See `nnplug backends`. "
            "A plugin's project must be installed, or given as a plugin folder."
        )

    def declaration(self, entry: Entry) -> BackendDeclaration:
        """Return the entry's declaration, importing its plugin if the version allows."""
        with self._lock:
            cause = None
            if entry.declare and not entry.declaration:
                entry.declaration = entry.declare()
            if not entry.declaration and not entry.refusal and entry.source and entry.api_version:
                try:
                    entry.declaration = load_declaration(entry.source, entry.api_version)
                except BackendUnavailableError as error:
                    entry.refusal = BackendStatus.UNAVAILABLE, str(error)
                except BaseException as error:
                    raise_if_interrupt(error)
                    entry.refusal, cause = (BackendStatus.BROKEN, describe(error)), error
            if entry.declaration:
                return entry.declaration
            assert entry.refusal is not None
            status, reason = entry.refusal
            if status is BackendStatus.UNAVAILABLE:
                raise BackendUnavailableError(reason)
            raise BackendError(f"it is {status}: {reason}", entry.id, entry.provider) from cause

    def backend(self, entry: Entry, options: Mapping[str, object] | None = None) -> Backend:
        """Return the instance for these options, creating it on first use."""
        declaration = self.declaration(entry)
        values = parse_options(declaration, options or {})
        key = entry, tuple(values.values())
        with self._lock:
            self.require_open()
            if key not in self._instances:
                self._instances[key] = Backend(
                    declaration, entry.source, values, self._cache, self.offline
                )
            return self._instances[key]

    def named(self, entry: Entry, options: Mapping[Entry, Mapping[str, object]]) -> Backend:
        """Return the entry's backend, created with its part of `options`. Errors name it."""
        try:
            return self.backend(entry, options.get(entry))
        except BackendUnavailableError as error:
            raise BackendUnavailableError(f"{entry.id} is unavailable: {error}") from error

    def reference(self, options: Mapping[Entry, Mapping[str, object]] | None = None) -> Reference:
        """Return the reference backend, ready to compute single layers."""
        return Reference(self.named(self.own_entry(self.reference_id), options or {}))

    def status(self, entry: Entry) -> BackendInfo:
        """Try to create the backend, and say how that went."""
        status, reason, device = BackendStatus.READY, None, ""
        try:
            device = self.backend(entry).device
        except BackendUnavailableError as error:
            status, reason = BackendStatus.UNAVAILABLE, str(error)
        except BackendError as error:
            status, reason = entry.refusal or (
                BackendStatus.BROKEN,
                f"in {error.call}: {error.problem}",
            )
        return BackendInfo(entry.id, entry.api_version, entry.provider, status, reason, device)

    def require_open(self) -> None:
        """Raise if the registry's runtime is closed."""
        if self._closed:
            raise Error("the runtime is closed.")

    def close(self) -> None:
        """Close every instance, even if one of them fails to."""
        with self._lock, contextlib.ExitStack() as stack:
            self._closed = True
            for backend in self._instances.values():
                stack.callback(backend.close)
            self._instances = {}


def _entries_for(same_id: list[PluginSource]) -> list[Entry]:
    """Give each distribution that offers this id one entry. A usable entry comes first."""
    by_project: dict[str, list[Entry]] = {}
    for source in same_id:
        by_project.setdefault(source.project, []).append(_entry(source))
    entries = [
        max(offers, key=lambda e: (e.refusal is None, e.api_version or BackendVersion()))
        for offers in by_project.values()
    ]
    usable = [entry for entry in entries if entry.refusal is None]
    for entry in usable:
        # A bundled backend keeps its id, so merely installing a plugin cannot disable it.
        if len(usable) > 1 and entry.source and entry.source.project != _HOST_PROJECT:
            others = " and ".join(str(other.provider) for other in usable if other is not entry)
            entry.refusal = BackendStatus.DUPLICATE, f"{others} offers the same id. Uninstall one."
    return sorted(entries, key=lambda entry: (entry.refusal is not None, entry not in usable))


def _entry(source: PluginSource) -> Entry:
    entry = Entry(source.id, source.api_version, source)
    if source.problem:
        entry.refusal = BackendStatus.BROKEN, source.problem
    elif entry.api_version and not entry.api_version.is_compatible_with(API_VERSION):
        entry.refusal = BackendStatus.INCOMPATIBLE, _incompatible(entry.api_version)
    return entry


def _incompatible(version: BackendVersion) -> str:
    remedy = "Upgrade nnplug" if version > API_VERSION else "Upgrade the plugin"
    return f"it was written for API {version}, and this host offers {API_VERSION}. {remedy}."


def parse_options(declaration: BackendDeclaration, given: Mapping[str, object]) -> dict[str, Any]:
    """Return a checked value for each of the backend's options."""
    known = {option.name: option for option in declaration.options}
    values = {name: option.default for name, option in known.items()}
    for name, value in given.items():
        if name not in known:
            raise Error(
                f'{declaration.id} has no option "{name}".{did_you_mean(name, known)} '
                f"Its options: {', '.join(known) or 'none'}."
            )
        try:
            values[name] = known[name].parse(value)
        except Error as error:
            raise Error(f"{declaration.id}: {error}") from None
    return values
