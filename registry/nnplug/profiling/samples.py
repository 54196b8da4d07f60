"""The raw measurements of profiled runs. Times are in milliseconds."""

import statistics
from collections.abc import Mapping

from attrs import frozen

from nnplug.plan.steps import Step


@frozen
class Sample:
    """One step in one run. `start_ms` counts from the start of the first run."""

    start_ms: float
    host_ms: float
    device_ms: float | None


@frozen
class TimedStep:
    """One step of the plan, with a sample from each run."""

    step: Step
    samples: list[Sample]

    @property
    def host_ms(self) -> float:
        """The median time that the host spent in the step."""
        return statistics.median(sample.host_ms for sample in self.samples)

    @property
    def device_ms(self) -> float | None:
        """The median time that the device spent on it, if the backend says."""
        known = [sample.device_ms for sample in self.samples if sample.device_ms is not None]
        return statistics.median(known) if known else None


@frozen
class Run:
    """One profiled run, and how much each backend's counters grew in it."""

    start_ms: float
    ms: float
    counters: Mapping[str, Mapping[str, float]]
