"""Trying each plugin in a process of its own, so that one that hangs or crashes harms no other."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from nnplug.arguments import Options
from nnplug.cli.report.backend import (
    TABLES,
    Details,
    describe_declaration,
    describe_entry,
    describe_instance,
)
from nnplug.errors import BackendError
from nnplug.plugins.backend import PLUGIN_FAULTS, describe
from nnplug.plugins.registry import BackendStatus, Entry
from nnplug.runtime import Runtime, registry_of
from nnplug_spec import BackendUnavailableError, Error

DEFAULT_TIMEOUT = 20.0

# The child must find the very packages that this process would.
_CHILD = (
    "import json, sys; request = json.load(sys.stdin); sys.path[:] = request.pop('path');"
    f"from {__name__} import _answer; _answer(**request)"
)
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
    with tempfile.TemporaryDirectory(prefix="nnplug-") as folder:
        answer = Path(folder, "answer.jsonl")
        answer.touch()
        request = {
            "path": sys.path,
            "backend_id": entry.id,
            "folders": folders,
            "options": options,
            "answer": answer,
        }
        ending = _ask(json.dumps(request, default=os.fspath), timeout)
        for line in answer.read_text().split("\n")[:-1]:
            report |= json.loads(line)
    if "bad_option" in report:
        raise Error(report["bad_option"])
    if report["status"] is None:
        stage = "being imported" if report["support"] is None else "being created"
        report |= {"status": BackendStatus.BROKEN, "reason": f"it {ending} while {stage}."}
    return report


def _ask(request: str, timeout: float) -> str:
    """Run the child, and say how it ended. It gets no pipe that a stray process could hold open."""
    try:
        code = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=request.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=timeout,
        ).returncode
    except subprocess.TimeoutExpired:
        return f"gave no answer in {timeout:g} s (see --timeout)"
    if -code in set(signal.Signals):
        return f"crashed with {signal.Signals(-code).name}"
    return f"ended the process with status {code}"


def _answer(backend_id: str, folders: list[str], options: dict[str, str], answer: str) -> NoReturn:
    """In the child: write each finding as it comes, so that a crash keeps the earlier ones."""

    def tell(**findings: Any) -> None:
        with Path(answer).open("a") as file:
            file.write(json.dumps(findings, default=str) + "\n")

    runtime = Runtime(plugin_folders=folders)
    entry = registry_of(runtime).entry(backend_id)
    try:
        tell(**describe_declaration(registry_of(runtime).declaration(entry)))
        backend = registry_of(runtime).backend(entry, options)
        tell(
            **describe_instance(backend), device=backend.device or None, status=BackendStatus.READY
        )
        runtime.close()
    except BackendUnavailableError as error:
        tell(status=BackendStatus.UNAVAILABLE, reason=str(error))
    except BackendError as error:
        status, reason = entry.refusal or (
            BackendStatus.BROKEN,
            f"in {error.call}: {error.problem}",
        )
        tell(status=status, reason=reason, traceback="".join(traceback.format_exception(error)))
    except PLUGIN_FAULTS as error:
        if options and type(error) is Error:
            tell(bad_option=str(error))
        tell(status=BackendStatus.BROKEN, reason=describe(error))
    os._exit(0)  # A plugin's threads and exit handlers must not hold up the listing.
