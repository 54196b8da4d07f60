"""A check from start to end: cases run in a worker, and failures shrunk and saved."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Final, Self, TypeAlias

from attrs import evolve

from nnplug.conformance.cases import Case, CaseFailedError, Finding, Kind, Probe
from nnplug.conformance.examiner import Effort, Examiner, Skipped, Suite, Survey, Target
from nnplug.conformance.isolation import Worker
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.report import CheckReport, Failure, SubjectResult, describe_layers
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.shrinking import shrink
from nnplug.errors import BackendError
from nnplug.runtime import Runtime, reference_of
from nnplug_spec import BackendUnavailableError, Error

StrPath: TypeAlias = str | os.PathLike[str]

DEFAULT_TIMEOUT: Final = 20.0
DEFAULT_FOLDER: Final = "nnplug-failures"

_STARTING: Final = "contract starting up"
_EXITING: Final = "contract closing the backend and exiting"
_ENOUGH_FAILURES: Final = dict.fromkeys(Kind, 8) | {Kind.HANG: 1, Kind.CRASH: 2}
_SHRINKING_BUDGET: Final = {Kind.HANG: 0, Kind.CRASH: 8}
"""Each hang costs the timeout, and each crash a new process."""
_SELF_COMPARISON: Final = (
    "{0} is the reference, so its results were compared with its own. That shows that it keeps the "
    "contract (strides, in-place work, threads, guard bytes), and that its integer arithmetic is "
    "unbiased against its float64. It cannot show that {0} computes a layer as it is defined."
)


class Session:
    """Checks one backend, a subject at a time. `check` documents the arguments."""

    def __init__(
        self,
        backend: str,
        *,
        options: Mapping[str, object] | None = None,
        plugins: Iterable[object] = (),
        plugin_folders: Iterable[StrPath] = (),
        only: Iterable[str] | str = (),
        seed: int = 0,
        effort: str = Effort.NORMAL,
        timeout: float = DEFAULT_TIMEOUT,
        float_tolerance: float | None = None,
        reproducers: StrPath | None = None,
    ) -> None:
        if effort not in list(Effort):
            raise Error(f'the effort is one of {", ".join(Effort)}, not "{effort}".')
        if not timeout > 0 or not (float_tolerance is None or float_tolerance > 0):
            raise Error("the timeout and the float tolerance must be positive.")
        if isinstance(plugin_folders, str | os.PathLike):
            plugin_folders = [plugin_folders]
        self.target = Target(
            backend=backend,
            options=dict(options or {}),
            plugins=(plugins,) if isinstance(plugins, str) else tuple(plugins),
            plugin_folders=tuple(map(Path, plugin_folders)),
            float_tolerance=float_tolerance,
        )
        self._words = [word.lower() for word in ([only] if isinstance(only, str) else only)]
        self._seed = seed
        self._effort = Effort(effort)
        self._folder = None if reproducers is None else Path(reproducers)
        self._worker = Worker(self.target, timeout)
        self._failed: set[str] = set()
        self._stillborn: Failure | None = None

    @functools.cached_property
    def survey(self) -> Survey:
        """What there is to check. Raises if the backend is unknown or unavailable."""
        try:
            survey: Survey = self._worker.call("survey")
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"{self.target.backend} is unavailable: {error}"
            ) from None
        except (CaseFailedError, BackendError) as error:
            self._stillborn = _failure_of(_STARTING, error)
            return Survey(self.target.backend, None, "", (_STARTING,), False)
        return evolve(survey, subjects=(*survey.subjects, _EXITING))

    @property
    def subjects(self) -> list[str]:
        """The subjects that were asked for, in order."""
        survey, words = self.survey, self._words
        if not words or self._stillborn:
            return list(survey.subjects)
        if chosen := [s for s in survey.subjects if any(word in s.lower() for word in words)]:
            return chosen
        raise Error(
            f"nothing that {survey.backend} declares matches {' or '.join(words)}. Try a layer's "
            "type, a factory's id, or one of: rule, factory, fusion, contract."
        )

    def examine(self, subject: str) -> SubjectResult:
        """Run all of one subject's cases."""
        if subject == _STARTING and self._stillborn:
            return SubjectResult(subject=subject, failures=(self._stillborn,))
        try:
            if subject == _EXITING:
                self._worker.call("survey")
                self._worker.finish()
                return SubjectResult(subject=subject, passed=1)
            suite = self._worker.call("suite", subject, self._seed, self._effort)
        except (CaseFailedError, BackendError) as error:
            return SubjectResult(subject=subject, failures=(_failure_of(subject, error),))
        return self._run_suite(subject, suite)

    def run(self, case: Case) -> Finding | Skipped | None:
        """Run one case. None means that it passed."""
        try:
            outcome: Finding | Skipped | None = self._worker.call("run", case)
        except CaseFailedError as failed:
            return failed.finding
        return outcome

    def pause(self) -> None:
        """Let go of the backend until the next case."""
        self._worker.restart()

    def close(self) -> None:
        """End the worker."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_suite(self, subject: str, suite: Suite) -> SubjectResult:
        passed = skipped = 0
        too_large = ""
        found: dict[Kind, list[tuple[Case, Finding]]] = {}
        reasons: dict[Probe, str] = {}
        tried = {Probe.OFFSET}  # Nobody claims offsets: they follow from a factory's sub-tensors.
        for case, rules in suite.cases:
            # A layer that is wrong by itself would only be wrong again in a chain or in a thread.
            earlier = [trial for cases in found.values() for c, _ in cases for trial in c.trials]
            repeats = self._failed.intersection(rules) or set(case.trials).intersection(earlier)
            if repeats or any(len(found.get(k, ())) >= n for k, n in _ENOUGH_FAILURES.items()):
                skipped += 1
                tried.add(case.probe)
            elif isinstance(outcome := self.run(case), Skipped):
                reasons[case.probe] = outcome.reason
                too_large = outcome.reason if outcome.is_too_large else too_large
            else:
                tried.add(case.probe)
                passed += outcome is None
                if outcome is not None:
                    found.setdefault(outcome.kind, []).append((case, outcome))
        failures = tuple(self._settle(subject, cases) for cases in found.values())
        if failures:
            self._failed.add(subject)
            self._worker.restart()  # Whatever went wrong may have damaged the process.
        untried = [
            f"{probe} tensors: {why}" for probe, why in reasons.items() if probe not in tried
        ]
        untried += [f"large tensors: {too_large}"] if too_large else []
        return SubjectResult(
            subject=subject,
            passed=passed,
            skipped=skipped,
            failures=failures,
            unexercised=(*suite.untried, *untried),
        )

    def _settle(self, subject: str, failing: list[tuple[Case, Finding]]) -> Failure:
        """Shrink the smallest of some cases that failed alike, and save it."""
        case, finding = min(failing, key=lambda pair: sum(t.size for t in pair[0].trials))
        with Runtime() as runtime:
            budget = _SHRINKING_BUDGET.get(finding.kind, 60)
            case, finding = shrink(case, finding, self.run, Oracle(reference_of(runtime)), budget)
        target, path = self.target, None
        if self._folder is not None:
            path = Reproducer(
                backend=self.survey.backend,
                options=target.options,
                float_tolerance=target.float_tolerance,
                subject=subject,
                message=finding.message,
                case=case,
            ).save(self._folder)
        rules: tuple[str, ...] = ()
        with contextlib.suppress(CaseFailedError):  # The case may have damaged the process.
            rules = tuple(self._worker.call("rules_in", case))
        return evolve(
            _failure_in(subject, case, finding), count=len(failing), rules=rules, reproducer=path
        )


def check(
    backend: str,
    *,
    options: Mapping[str, object] | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[StrPath] = (),
    only: Iterable[str] | str = (),
    seed: int = 0,
    effort: str = Effort.NORMAL,
    timeout: float = DEFAULT_TIMEOUT,
    float_tolerance: float | None = None,
    reproducers: StrPath | None = None,
    fail_fast: bool = False,
    progress: Callable[[SubjectResult, int, int], None] | None = None,
) -> CheckReport:
    """Test a backend against all that it declares, in a child process.

    Args:
        backend: Its id.
        options: Values of its options.
        plugins: Plugins that are not installed: objects, or import paths such as `"acme:backend"`.
            Objects make the child a fork, so give a path if this process has opened a device.
        plugin_folders: Project folders of plugins that are not installed.
        only: Check only the subjects whose names hold one of these words, in any letter case.
        seed: Chooses the cases.
        effort: `quick`, `normal` or `thorough`.
        timeout: The seconds after which one load or one run counts as hung.
        float_tolerance: The relative error allowed in float32, for a backend that computes in less.
        reproducers: A folder in which to save each failure.
        fail_fast: Stop after the first subject that fails.
        progress: Called with each subject's result, the subjects done, and their total.
    """
    session = Session(
        backend,
        options=options,
        plugins=plugins,
        plugin_folders=plugin_folders,
        only=only,
        seed=seed,
        effort=effort,
        timeout=timeout,
        float_tolerance=float_tolerance,
        reproducers=reproducers,
    )
    results = []
    with session:
        survey, subjects = session.survey, session.subjects
        for subject in subjects:
            results.append(session.examine(subject))
            if progress:
                progress(results[-1], len(results), len(subjects))
            if fail_fast and results[-1].failures:
                break
    notes = [_SELF_COMPARISON.format(survey.backend)] if survey.is_reference else []
    if float_tolerance is not None:
        notes.append(f"float32 results were held to {float_tolerance:g}, not the usual tolerance.")
    return CheckReport(
        backend=survey.backend,
        device=survey.device,
        seed=seed,
        effort=str(effort),
        subjects=tuple(results),
        notes=tuple(notes),
    )


def replay(
    path: StrPath,
    *,
    backend: str | None = None,
    options: Mapping[str, object] | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[StrPath] = (),
    timeout: float = DEFAULT_TIMEOUT,
    in_process: bool = False,
) -> Failure | None:
    """Run a reproducer again, in a child process. Return how it fails, or None if it passes.

    `backend` runs it on another than the one that failed. `options` override the saved ones.
    `in_process` runs it here, where a debugger can follow. The rest is as for `check`.
    """
    saved = Reproducer.load(path)
    backend = backend or saved.backend
    inherited = saved.options if backend.lower() == saved.backend.lower() else {}
    session = Session(
        backend,
        options={**inherited, **(options or {})},
        plugins=plugins,
        plugin_folders=plugin_folders,
        timeout=timeout,
        float_tolerance=saved.float_tolerance,
    )
    with session, contextlib.ExitStack() as stack:
        run = session.run
        if in_process:
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            run = stack.enter_context(contextlib.closing(Examiner(session.target, cache))).run
        outcome = run(saved.case)
    if isinstance(outcome, Skipped):
        raise Error(f"{path} cannot be replayed on {backend}: {outcome.reason}.")
    return None if outcome is None else _failure_in(saved.subject, saved.case, outcome)


def _failure_in(subject: str, case: Case, finding: Finding) -> Failure:
    return Failure(
        subject=subject,
        kind=finding.kind.value,
        message=finding.message,
        probe=case.probe.value,
        layers=describe_layers(case),
        worst=finding.worst,
    )


def _failure_of(subject: str, error: CaseFailedError | BackendError) -> Failure:
    """The failure of a backend that went wrong outside any case."""
    kind = error.finding.kind if isinstance(error, CaseFailedError) else Kind.ERROR
    return Failure(subject=subject, kind=kind.value, message=str(error))
