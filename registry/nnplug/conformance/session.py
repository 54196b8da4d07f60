"""A check from start to end: cases run in a worker, and failures shrunk and saved."""

import contextlib
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any, Final

from attrs import evolve

from nnplug.conformance.cases import Case, Finding, Kind, Passed, Skipped
from nnplug.conformance.onnx_cases import save_as_onnx
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.report import EXITING, STARTING, Failure, SubjectResult, describe_node
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.request import Request
from nnplug.conformance.running.shrinking import shrink
from nnplug.conformance.service import BackendSummary, CheckService, Suite
from nnplug.conformance.tally import Tally
from nnplug.errors import BackendError
from nnplug.isolation.entries import Isolate, commands_of
from nnplug.isolation.worker import Worker, WorkerError
from nnplug.runtime import Runtime
from nnplug_spec import BackendUnavailableError, Error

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
        self._failed: set[tuple[str, str]] = set()
        """Subjects, each with the type that it failed on, or with no name for any type."""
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
        tally, request = Tally(), self.request
        try:
            if subject == EXITING:
                self._ask("summary")
                self._worker.call("close")
                self._worker.finish()
                return evolve(result, passed=1)
            suite: Suite = self._ask("suite", subject, request.seed, request.effort)
            if suite.defect:
                return evolve(result, failures=(failure_in(subject, suite.defect),))
            self._run_suite(suite, tally)
            # Large layers cost the most, and would only repeat what small ones have found.
            if subject.startswith("rule ") and not tally.failing:
                self._run_suite(
                    self._ask("suite", subject, request.seed, request.effort, True), tally
                )
        except (WorkerError, BackendError) as error:
            return tally.into(evolve(result, failures=(failure_in(subject, _finding_of(error)),)))
        failures = tuple(self._shrink_and_save(subject, cases) for cases in tally.failing.values())
        if failures:
            self._failed |= {(subject, dtype) for _, dtype in tally.failing}
            self._worker.close()  # Whatever went wrong may have damaged the process.
        return tally.into(evolve(result, failures=failures, unexercised=tuple(suite.untried)))

    def run(self, case: Case) -> Passed | Finding | Skipped:
        """Run one case."""
        try:
            outcome: Passed | Finding | Skipped = self._worker.call("run", case)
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

    def _run_suite(self, suite: Suite, tally: Tally) -> None:
        tally.drawn += suite.drawn
        for planned in suite.cases:
            # A layer that is wrong by itself would only be wrong again in a chain or in a thread.
            dtypes = {"", *(t.dtype.name for node in planned.case.nodes for t in node.inputs)}
            has_failed = self._failed.intersection(itertools.product(planned.rules, dtypes))
            if has_failed or tally.would_fail_again(planned):
                tally.skip(planned.case)
            elif not tally.was_declined(planned.case):
                tally.add(planned, self.run(planned.case))

    def _shrink_and_save(self, subject: str, failing: list[tuple[Case, Finding]]) -> Failure:
        """Shrink the smallest of some cases that failed alike, and save it."""
        case, finding = min(failing, key=lambda pair: sum(t.size for t in pair[0].trials))
        request, path, onnx = self.request, None, None
        with Runtime() as runtime:
            budget = _SHRINKING_BUDGET.get(finding.kind, 60)
            oracle = Oracle(runtime._registry.reference(), request.float_tolerance)
            case, finding = shrink(case, finding, self.run, oracle, budget)
            saved = Reproducer(
                backend=self.summary.backend,
                options=request.own_options,
                float_tolerance=request.float_tolerance,
                subject=subject,
                message=finding.message,
                case=case,
            )
            try:
                if request.reproducers is not None:
                    path = saved.save(Path(request.reproducers))
                    onnx = save_as_onnx(case, oracle, path)
            except Error as error:  # The failure must be reported even if it cannot be saved.
                finding = evolve(finding, message=f"{finding.message}\nnot saved: {error}")
        rules: tuple[str, ...] = ()
        with contextlib.suppress(WorkerError):  # The case may have damaged the process.
            names = self._ask("rules_in", case)
            rules = tuple(self.summary.subjects[name] or name for name in names)
        failure = evolve(failure_in(subject, finding, case), count=len(failing), rules=rules)
        again = tuple(self.summary.replay_options)
        return evolve(failure, reproducer=path, onnx_model=onnx, replay_options=again)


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
