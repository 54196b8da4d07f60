"""The outcomes of one subject's cases, gathered into its result."""

from collections import Counter, defaultdict
from typing import Final

from attrs import evolve

from nnplug.conformance.cases import Case, Finding, Kind, Passed, Probe, Skipped
from nnplug.conformance.pairs import Traits, pairs_of
from nnplug.conformance.report import DataTypeResult, DeclinedCases, SubjectResult, describe_node
from nnplug.conformance.service import PlannedCase
from nnplug_spec import Graph

_ENOUGH_FAILURES: Final = 6
"""For one type of data. The other types are still tried, since they have kernels of their own."""
_ENOUGH_FOR_ALL_TYPES: Final = {Kind.HANG: 1, Kind.CRASH: 2}


class Tally:
    """Counts cases as they run, and says which would only repeat an outcome."""

    def __init__(self) -> None:
        self.failing: dict[tuple[Kind, str], list[tuple[Case, Finding]]] = {}
        """By the kind of failure and the type of the data."""
        self.drawn: list[Traits] = []
        """The layers that the cases were chosen from."""
        self._ran: list[Traits] = []
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        """By the type of the data. Cases of no single type are under the empty name."""
        self._errors: dict[str, float] = defaultdict(float)
        self._declines: dict[str, list[Case]] = defaultdict(list)
        self._declined: set[Graph] = set()
        self._reasons: dict[str, str] = {}
        # No rule declares offsets, so they are never reported as untried.
        self._tried: set[str] = {Probe.OFFSET}

    def was_declined(self, case: Case) -> bool:
        """Whether the backend has already declined one of the case's networks."""
        return any(trial.graph in self._declined for trial in case.trials)

    def would_fail_again(self, planned: PlannedCase) -> bool:
        """Whether one of its networks has failed, or so many cases that more would add nothing."""
        graphs = {trial.graph for trial in planned.case.trials}
        for (kind, dtype), cases in self.failing.items():
            enough = _ENOUGH_FOR_ALL_TYPES.get(kind, _ENOUGH_FAILURES)
            if len(cases) >= enough and dtype in ("", planned.dtype):
                return True
            if any(trial.graph in graphs for case, _ in cases for trial in case.trials):
                return True
        return False

    def skip(self, case: Case) -> None:
        """Count a case that is left out until a failure is fixed."""
        self._counts[""]["skipped"] += 1
        self._tried.add(case.probe)

    def add(self, planned: PlannedCase, outcome: Passed | Finding | Skipped) -> None:
        """Count a case that was run."""
        case, counts = planned.case, self._counts[planned.dtype]
        if isinstance(outcome, Skipped):
            if outcome.is_declined:
                counts["declined"] += 1
                self._declines[outcome.reason].append(case)
                self._declined.update(trial.graph for trial in case.trials[:1])
            else:
                self._reasons["large" if outcome.is_too_large else case.probe] = outcome.reason
            return
        self._tried.add(case.probe)
        self._ran += [planned.traits] if planned.traits else []
        if isinstance(outcome, Finding):
            counts["failed"] += 1
            dtype = "" if outcome.kind in _ENOUGH_FOR_ALL_TYPES else planned.dtype
            self.failing.setdefault((outcome.kind, dtype), []).append((case, outcome))
        else:
            counts["passed"] += 1
            self._errors[planned.dtype] = max(self._errors[planned.dtype], outcome.error)

    def into(self, result: SubjectResult) -> SubjectResult:
        """Return a subject's result with the counts added."""
        total = sum(self._counts.values(), Counter[str]())
        untried = [
            f"{how} tensors: {why}" for how, why in self._reasons.items() if how not in self._tried
        ]
        return evolve(
            result,
            passed=total["passed"],
            skipped=total["skipped"],
            unexercised=(*result.unexercised, *untried),
            declines=tuple(map(_decline, self._declines.items())),
            dtypes=tuple(
                DataTypeResult(dtype=dtype, worst_tolerance_share=self._errors[dtype], **counts)
                for dtype, counts in sorted(self._counts.items())
                if dtype and counts
            ),
            pairs_covered=len(pairs_of(self._ran)),
            pairs_drawn=len(pairs_of(self.drawn)),
        )


def _decline(alike: tuple[str, list[Case]]) -> DeclinedCases:
    message, cases = alike
    smallest = min(cases, key=lambda case: sum(trial.size for trial in case.trials))
    return DeclinedCases(reason=message, count=len(cases), example=describe_node(smallest.nodes[0]))
