"""Trying each plugin in a process of its own, so that one that hangs or crashes harms no other."""

import contextlib
import os
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nnplug.arguments import Options
from nnplug.cli.report.backend import (
    TABLES,
    Details,
    describe_declaration,
    describe_entry,
    describe_instance,
)
from nnplug.errors import BackendError
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.output.documents import plain
from nnplug.plugins.guard import describe, raise_if_interrupt
from nnplug.plugins.registry import BackendStatus, Entry
from nnplug.runtime import Runtime
from nnplug_spec import BackendUnavailableError, Error

DEFAULT_TIMEOUT = 20.0

_MIN_WORKERS = 4


def probe(
    entries: Sequence[Entry],
    folders: Sequence[Path] = (),
    timeout: float = DEFAULT_TIMEOUT,
    options: Options | None = None,
) -> list[Details]:
    """Return each entry's status, and its description if its plugin could be imported."""

    def probe_one(entry: Entry) -> Details:
        return _probe(entry, folders, timeout, (options or {}).get(entry.id, {}))

    with ThreadPoolExecutor(max(os.cpu_count() or 1, _MIN_WORKERS)) as pool:
        return list(pool.map(probe_one, entries))


def _probe(
    entry: Entry, folders: Sequence[Path], timeout: float, options: Mapping[str, object]
) -> Details:
    report = describe_entry(entry) | dict.fromkeys(TABLES)
    if entry.refusal:
        return report | dict(zip(("status", "reason"), entry.refusal, strict=True))
    worker = Worker(_ProbeService, entry.id, folders, options, timeout=timeout)
    with contextlib.closing(worker):
        try:
            # One call for each stage, so that a crash keeps what the earlier ones found.
            for stage in ("declare", "create", "close"):
                report |= plain(worker.call("run", stage))
                if report["status"] not in (None, BackendStatus.READY):
                    break
        except WorkerError as error:
            if report["status"] is None:
                hung = f"gave no answer in {timeout:g} s (see --timeout)"
                doing = "being imported" if report["support"] is None else "being created"
                reason = f"it {hung if error.is_hang else error.reason} while {doing}."
                report |= {"status": BackendStatus.BROKEN, "reason": reason}
    return report


class _ProbeService:
    """Opens one backend in a worker."""

    def __init__(self, id: str, folders: Sequence[str], options: Mapping[str, object]) -> None:
        self._runtime = Runtime(plugin_folders=folders)
        self._registry = self._runtime._registry
        self._entry, self._options = self._registry.entry(id), options

    def run(self, stage: str) -> object:
        """Return what a stage finds, or the status and the reason if it fails."""
        try:
            return plain(self._run(stage))
        except BackendUnavailableError as error:
            return {"status": BackendStatus.UNAVAILABLE, "reason": str(error)}
        except BackendError as error:
            broken = BackendStatus.BROKEN, f"in {error.call}: {error.problem}"
            status, reason = self._entry.refusal or broken
            trace = "".join(traceback.format_exception(error))
            return {"status": status, "reason": reason, "traceback": trace}
        except BaseException as error:
            raise_if_interrupt(error)
            if self._options and type(error) is Error:
                raise  # A bad option is the user's mistake, and says nothing of the plugin.
            return {"status": BackendStatus.BROKEN, "reason": describe(error)}

    def _run(self, stage: str) -> Details:
        if stage == "declare":
            return describe_declaration(self._registry.declaration(self._entry))
        if stage == "create":
            backend = self._registry.backend(self._entry, self._options)
            ready = {"device": backend.device or None, "status": BackendStatus.READY}
            return describe_instance(backend) | ready
        self._runtime.close()
        return {}
