"""A check from start to end: cases run in a worker, and failures shrunk and saved."""

import contextlib
import functools
from pathlib import Path
from typing import Final, Self

from attrs import evolve

from nnplug.conformance.cases import Case, CaseFailedError, Finding, Kind, Probe
from nnplug.conformance.isolation import Worker
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.report import Failure, SubjectResult, describe_node
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.request import Request
from nnplug.conformance.running.shrinking import shrink
from nnplug.conformance.service import BackendSummary, Skipped, Suite
from nnplug.errors import BackendError
from nnplug.runtime import Runtime, reference_of
from nnplug_spec import BackendUnavailableError, Error

_STARTING: Final = "contract starting up"
_EXITING: Final = "contract closing the backend and exiting"
_ENOUGH_FAILURES: Final = dict.fromkeys(Kind, 8) | {Kind.HANG: 1, Kind.CRASH: 2}
_SHRINKING_BUDGET: Final = {Kind.HANG: 0, Kind.CRASH: 8}
"""Each hang costs the timeout, and each crash a new process."""


class Session:
    """Checks one backend, a subject at a time."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._worker = Worker(request)
        self._failed: set[str] = set()
        self._startup_failure: Failure | None = None

    @functools.cached_property
    def summary(self) -> BackendSummary:
        """What there is to check. Raises if the backend is unknown or unavailable."""
        try:
            summary: BackendSummary = self._worker.call("summary")
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"{self.request.backend} is unavailable: {error}"
            ) from None
        except (CaseFailedError, BackendError) as error:
            self._startup_failure = _failure_of(_STARTING, error)
            return BackendSummary(self.request.backend, "", {_STARTING: None}, False)
        return evolve(summary, subjects={**summary.subjects, _EXITING: None})

    @property
    def subjects(self) -> list[str]:
        """The subjects that were asked for, in order."""
        summary, words = self.summary, self.request.only
        if not words or self._startup_failure:
            return list(summary.subjects)
        texts = {name: f"{name} {text or ''}".lower() for name, text in summary.subjects.items()}
        for word in words:
            if not word or not any(word.lower() in text for text in texts.values()):
                kinds = ", ".join(dict.fromkeys(name.split()[0] for name in texts))
                raise Error(
                    f'nothing that {summary.backend} declares matches "{word}". Try the type of a '
                    f"layer that it takes, or one of: {kinds}."
                )
        return [name for name, text in texts.items() if any(w.lower() in text for w in words)]

    def check_subject(self, subject: str) -> SubjectResult:
        """Run all of one subject's cases."""
        return evolve(self._check_subject(subject), description=self.summary.subjects[subject])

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

    def _check_subject(self, subject: str) -> SubjectResult:
        if subject == _STARTING and self._startup_failure:
            return SubjectResult(subject=subject, failures=(self._startup_failure,))
        try:
            if subject == _EXITING:
                self._worker.call("summary")
                self._worker.finish()
                return SubjectResult(subject=subject, passed=1)
            suite = self._worker.call("suite", subject, self.request.seed, self.request.effort)
        except (CaseFailedError, BackendError) as error:
            return SubjectResult(subject=subject, failures=(_failure_of(subject, error),))
        if defect := suite.defect:
            failure = Failure(subject=subject, kind=defect.kind.value, message=defect.message)
            return SubjectResult(subject=subject, failures=(failure,))
        return self._run_suite(subject, suite)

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
        failures = tuple(self._shrink_and_save(subject, cases) for cases in found.values())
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

    def _shrink_and_save(self, subject: str, failing: list[tuple[Case, Finding]]) -> Failure:
        """Shrink the smallest of some cases that failed alike, and save it."""
        case, finding = min(failing, key=lambda pair: sum(t.size for t in pair[0].trials))
        with Runtime() as runtime:
            budget = _SHRINKING_BUDGET.get(finding.kind, 60)
            case, finding = shrink(case, finding, self.run, Oracle(reference_of(runtime)), budget)
        request, path = self.request, None
        if request.reproducers is not None:
            saved = Reproducer(
                backend=self.summary.backend,
                options=request.own_options,
                float_tolerance=request.float_tolerance,
                subject=subject,
                message=finding.message,
                case=case,
            )
            try:
                path = saved.save(Path(request.reproducers))
            except Error as error:  # The verdict is worth more than the file.
                finding = evolve(finding, message=f"{finding.message}\nnot saved: {error}")
        rules: tuple[str, ...] = ()
        with contextlib.suppress(CaseFailedError):  # The case may have damaged the process.
            names = self._worker.call("rules_in", case)
            rules = tuple(self.summary.subjects[name] or name for name in names)
        return evolve(
            failure_in(subject, case, finding), count=len(failing), rules=rules, reproducer=path
        )


def failure_in(subject: str, case: Case, finding: Finding) -> Failure:
    """Describe what a case found."""
    return Failure(
        subject=subject,
        kind=finding.kind.value,
        message=finding.message,
        probe=case.probe.value,
        layers=tuple(map(describe_node, case.nodes)),
        worst=finding.worst,
    )


def _failure_of(subject: str, error: CaseFailedError | BackendError) -> Failure:
    """The failure of a backend that went wrong outside any case."""
    kind = error.finding.kind if isinstance(error, CaseFailedError) else Kind.ERROR
    return Failure(subject=subject, kind=kind.value, message=str(error))
