"""Running one case in this process, and classifying what goes wrong."""

import traceback
from typing import Final

from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import (
    Case,
    CaseFailedError,
    Finding,
    InapplicableError,
    Kind,
    Skipped,
)
from nnplug.conformance.generation.claims import Claims
from nnplug.conformance.running.factories import try_factory
from nnplug.conformance.running.probes import run_networks
from nnplug.errors import BackendError, PlanningError
from nnplug.execution.room import is_out_of_memory
from nnplug.planning.placement import GIVEN_BACK
from nnplug.plugins.guard import describe, raise_if_interrupt

_MIN_CAPACITY_BYTES: Final = 128_000
"""The bytes of tensors up to which a refusal is a failure. No rule can state a capacity."""
_LOADING_CALLS: Final = ("create_workload", "optimize_subgraph_view", "scratch_bytes")


def run_case(tested: BackendUnderTest, case: Case) -> Finding | Skipped | None:
    """Run a case in this process. None means that it passed."""
    try:
        if case.factory is not None:
            rules = tested.backend.rules or Claims(tested).sampled
            try_factory(tested.backend, rules, case.factory, case.probe)
        elif all(map(tested.takes, case.trials)):
            run_networks(tested, case)
        else:
            return Skipped("the backend does not claim its layers")
    except CaseFailedError as failed:
        return failed.finding
    except InapplicableError as reason:
        return reason.outcome
    except BaseException as error:
        raise_if_interrupt(error)
        call = error.call if isinstance(error, BackendError) else None
        if isinstance(error, PlanningError) and tested.backend.capabilities.may_decline:
            return Skipped(_trace(error).rpartition(GIVEN_BACK)[2], is_declined=True)
        is_refusal = isinstance(error, PlanningError) or call in _LOADING_CALLS
        is_full = isinstance(error, BackendError) and is_out_of_memory(error)
        is_large = sum(trial.size for trial in case.trials) > _MIN_CAPACITY_BYTES
        if (is_refusal or is_full) and is_large:
            return Skipped(_trace(error), is_too_large=True)
        if is_refusal:
            return Finding(Kind.REFUSED, f"it claimed the layer, then refused it: {_trace(error)}")
        return Finding(Kind.ERROR, _trace(error))
    return None


def _trace(error: BaseException) -> str:
    """Describe an error, with the last line that was running outside nnplug and numpy."""
    lines = describe(error).splitlines()
    text = " ".join(
        map(str.strip, lines[1:-1] if isinstance(error, PlanningError) and lines[2:] else lines)
    )
    while error.__cause__ is not None:
        error = error.__cause__
    places = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0]
        not in ("nnplug", "nnplug_spec", "numpy", "contextlib", "concurrent")
    ]
    return text + "".join(places[-1:])
