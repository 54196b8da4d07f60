"""A check from start to end: cases run in a worker, and failures shrunk and saved."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any, Final

from attrs import evolve

from nnplug.conformance.cases import Case, Finding, Kind, Probe, Skipped
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.report import EXITING, STARTING, Failure, SubjectResult, describe_node
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.request import Request
from nnplug.conformance.running.shrinking import shrink
from nnplug.conformance.service import BackendSummary, CheckService, Suite
from nnplug.errors import BackendError
from nnplug.isolation.entries import Isolate, commands_of
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.runtime import Runtime
from nnplug_spec import BackendUnavailableError, Error

_ENOUGH_FAILURES: Final = dict.fromkeys(Kind, 8) | {Kind.HANG: 1, Kind.CRASH: 2}
_SHRINKING_BUDGET: Final = {Kind.HANG: 0, Kind.CRASH: 8}
"""Each hang costs the timeout, and each crash a new process."""


class Session(contextlib.AbstractContextManager["Session"]):
    """Checks one backend, a subject at a time."""

    def __init__(self, request: Request, isolate: Isolate | None = None) -> None:
        commands = {id.lower(): command for id, command in commands_of(isolate).items()}
        command = commands.pop(request.backend.lower(), None)
        if commands:
            raise Error(f"only {request.backend} is run, so {min(commands)} cannot be isolated.")
        self.request = request
        # The compile cache starts empty: what an earlier version compiled could hide a fault.
        self._cache = tempfile.TemporaryDirectory(prefix="nnplug-check-")
        self._worker = Worker(
            CheckService,
            evolve(request, options={request.backend: request.own_options}),
            self._cache.name,
            timeout=request.timeout,
            command=command,
            fork=not all(isinstance(plugin, str) for plugin in request.plugins),
        )
        self._failed: set[str] = set()
        self._startup_failure: Failure | None = None

    @functools.cached_property
    def summary(self) -> BackendSummary:
        """What there is to check. Raises if the backend is unknown or unavailable."""
        try:
            summary: BackendSummary = self._ask("summary")
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"{self.request.backend} is unavailable: {error}"
            ) from None
        except (WorkerError, BackendError) as error:
            self._startup_failure = failure_in(STARTING, _finding_of(error))
            return BackendSummary(self.request.backend, "", {STARTING: None}, False)
        return evolve(summary, subjects={**summary.subjects, EXITING: None})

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
        result = SubjectResult(subject=subject, description=self.summary.subjects[subject])
        if self._startup_failure:
            return evolve(result, failures=(self._startup_failure,))
        try:
            if subject == EXITING:
                self._ask("summary")
                self._worker.call("close")
                self._worker.finish()
                return evolve(result, passed=1)
            suite = self._ask("suite", subject, self.request.seed, self.request.effort)
        except (WorkerError, BackendError) as error:
            suite = Suite((), (), _finding_of(error))
        if suite.defect:
            return evolve(result, failures=(failure_in(subject, suite.defect),))
        return self._run_suite(result, suite)

    def run(self, case: Case) -> Finding | Skipped | None:
        """Run one case. None means that it passed."""
        try:
            outcome: Finding | Skipped | None = self._worker.call("run", case)
        except WorkerError as error:
            return _finding_of(error)
        return outcome

    def pause(self) -> None:
        """End the worker, which frees the device. The next case starts another."""
        self._worker.close()

    def close(self) -> None:
        """End the worker, and remove its files."""
        self._worker.close()
        self._cache.cleanup()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call a method that does the kit's own work, which the user's timeout is not meant for."""
        return self._worker.call(method, *arguments, timeout=self._worker.startup_timeout)

    def _run_suite(self, result: SubjectResult, suite: Suite) -> SubjectResult:
        passed = skipped = 0
        too_large = ""
        found: dict[Kind, list[tuple[Case, Finding]]] = {}
        reasons: dict[Probe, str] = {}
        tried = {Probe.OFFSET}  # No rule declares offsets, so they are never reported as untried.
        for case, rules in suite.cases:
            # A layer that is wrong by itself would only be wrong again in a chain or in a thread.
            graphs = [t.graph for cases in found.values() for c, _ in cases for t in c.trials]
            repeats = self._failed & set(rules) or any(t.graph in graphs for t in case.trials)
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
        failures = tuple(self._shrink_and_save(result.subject, cases) for cases in found.values())
        if failures:
            self._failed.add(result.subject)
            self._worker.close()  # Whatever went wrong may have damaged the process.
        untried = [*suite.untried]
        untried += [f"{probe} tensors: {reasons[probe]}" for probe in reasons if probe not in tried]
        untried += [f"large tensors: {too_large}"] if too_large else []
        counted = evolve(result, passed=passed, skipped=skipped)
        return evolve(counted, failures=failures, unexercised=tuple(untried))

    def _shrink_and_save(self, subject: str, failing: list[tuple[Case, Finding]]) -> Failure:
        """Shrink the smallest of some cases that failed alike, and save it."""
        case, finding = min(failing, key=lambda pair: sum(t.size for t in pair[0].trials))
        with Runtime() as runtime:
            budget = _SHRINKING_BUDGET.get(finding.kind, 60)
            oracle = Oracle(runtime._registry.reference())
            case, finding = shrink(case, finding, self.run, oracle, budget)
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
            except Error as error:  # The failure must be reported even if it cannot be saved.
                finding = evolve(finding, message=f"{finding.message}\nnot saved: {error}")
        rules: tuple[str, ...] = ()
        with contextlib.suppress(WorkerError):  # The case may have damaged the process.
            names = self._ask("rules_in", case)
            rules = tuple(self.summary.subjects[name] or name for name in names)
        return evolve(
            failure_in(subject, finding, case), count=len(failing), rules=rules, reproducer=path
        )


def failure_in(subject: str, finding: Finding, case: Case | None = None) -> Failure:
    """Describe what went wrong, in a case or outside any."""
    return Failure(
        subject=subject,
        kind=finding.kind.value,
        message=finding.message,
        probe=case.probe.value if case else None,
        layers=tuple(map(describe_node, case.nodes if case else ())),
        worst=finding.worst,
    )


def _finding_of(error: WorkerError | BackendError) -> Finding:
    if isinstance(error, BackendError):
        return Finding(Kind.ERROR, str(error))
    hint = ". If it is only slow, raise the timeout" if error.is_hang else ""
    kind = Kind.HANG if error.is_hang else Kind.CRASH
    return Finding(kind, f"it {error.reason}{hint}{error.output}")
