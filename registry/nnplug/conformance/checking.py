"""The kit's two entry points: checking a backend, and replaying one saved case."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Final

from attrs import evolve

from nnplug.conformance.cases import Passed, Skipped
from nnplug.conformance.report import CheckReport, Failure, SubjectResult
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.request import DEFAULT_TIMEOUT, Request
from nnplug.conformance.service import CheckService
from nnplug.conformance.session import Session, failure_in
from nnplug.isolation.entries import Isolate
from nnplug_spec import Error

_SELF_COMPARISON: Final = (
    "{0} is the reference, so its results were compared with its own. That shows that it keeps the "
    "contract (strides, in-place work, threads, guard bytes), and that its integer arithmetic is "
    "unbiased against its float64. It cannot show that {0} computes a layer as it is defined."
)


def check(
    backend: str,
    *,
    options: Mapping[str, Mapping[str, object]] | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[str | os.PathLike[str]] = (),
    only: Iterable[str] | str = (),
    seed: int = 0,
    effort: str = "normal",
    timeout: float = DEFAULT_TIMEOUT,
    float_tolerance: float | None = None,
    reproducers: str | os.PathLike[str] | None = None,
    isolate: Isolate | None = None,
    models: Iterable[str | os.PathLike[str]] = (),
    fail_fast: bool = False,
    on_result: Callable[[SubjectResult], None] | None = None,
) -> CheckReport:
    """Test a backend against all that it declares, in a child process.

    Args:
        backend: Its id.
        options: As for `nnplug.load`: `{"ID": {"KEY": VALUE}}`.
        plugins: Plugins that are not installed: objects, or import paths such as `"acme:backend"`.
            Objects make the child a fork, so give a path if this process has opened a device.
        plugin_folders: Project folders of plugins that are not installed.
        only: Check only the subjects whose name or description holds one of these words, in any
            letter case. A word that matches nothing is an error.
        seed: Chooses the cases.
        effort: `quick`, `normal` or `thorough`.
        timeout: The seconds after which one load or one run counts as hung.
        float_tolerance: The relative error allowed in float32, for a backend that computes in less.
        reproducers: A folder in which to save each failure.
        isolate: As for `nnplug.load`. A command starts the child's Python, which runs the cases.
        models: TFLite or ONNX files, whose layers are checked too.
        fail_fast: Stop after the first subject that fails.
        on_result: Called with each subject's result as soon as it is known.
    """
    request = Request(
        backend,
        options,
        plugins,
        plugin_folders,
        only,
        seed,
        effort,
        timeout,
        float_tolerance,
        reproducers,
        models,
    )
    results = []
    with Session(request, isolate) as session:
        summary = session.summary
        for subject in session.subjects:
            results.append(session.check_subject(subject))
            if on_result:
                on_result(results[-1])
            if fail_fast and results[-1].failures:
                break
    notes = [_SELF_COMPARISON.format(summary.backend)] if summary.is_reference else []
    if float_tolerance is not None:
        notes.append(f"float32 results had a tolerance of {float_tolerance:g}, not the usual.")
    return CheckReport(
        backend=summary.backend,
        device=summary.device or None,
        plugin=summary.plugin,
        options=request.own_options,
        seed=seed,
        effort=request.effort.value,
        float_tolerance=float_tolerance,
        subjects=tuple(results),
        notes=tuple(notes),
    )


def replay(
    path: str | os.PathLike[str],
    *,
    backend: str | None = None,
    options: Mapping[str, Mapping[str, object]] | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[str | os.PathLike[str]] = (),
    timeout: float = DEFAULT_TIMEOUT,
    in_process: bool = False,
) -> Failure | None:
    """Run a reproducer again, in a child process. Return how it fails, or None if it passes.

    Args:
        path: A file that `check` or `diff` saved.
        backend: Another id than the one that failed.
        options: As for `check`. They override the saved ones.
        plugins: As for `check`.
        plugin_folders: As for `check`.
        timeout: As for `check`.
        in_process: Run it here, where a debugger can follow. A crash or a hang is not caught.
    """
    saved = Reproducer.load(path)
    backend = backend or saved.backend
    request = Request(backend, options, plugins, plugin_folders, timeout=timeout)
    request = evolve(request, float_tolerance=saved.float_tolerance)
    if backend.lower() == saved.backend.lower():
        request = evolve(request, saved_options={k: str(v) for k, v in saved.options.items()})
    with tempfile.TemporaryDirectory() as cache:
        runner = CheckService(request, cache) if in_process else Session(request)
        with contextlib.closing(runner):
            outcome = runner.run(saved.case)
    if isinstance(outcome, Skipped):
        raise Error(f"{path} cannot be replayed on {backend}: {outcome.reason}.")
    return None if isinstance(outcome, Passed) else failure_in(saved.subject, outcome, saved.case)
