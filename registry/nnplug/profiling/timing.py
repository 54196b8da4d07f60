"""How long whole runs take, with profiling off."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import frozen

from nnplug.network import Network
from nnplug.profiling.contexts import borrow_context
from nnplug_spec import Error

_FEWEST_RUNS = 5


@frozen(kw_only=True)
class Timing:
    """How long whole runs took. `time_runs` makes one."""

    samples_ms: tuple[float, ...]
    """Each timed run, in order."""

    @property
    def runs(self) -> int:
        """How many were timed."""
        return len(self.samples_ms)

    @property
    def median_ms(self) -> float:
        """The typical run."""
        return self.percentile_ms(50)

    def percentile_ms(self, percent: float) -> float:
        """The time that this share of the runs stayed within. 0 is the fastest, 100 the slowest."""
        if not 0 <= percent <= 100:
            raise Error(f"a percentile is from 0 to 100, not {percent}.")
        return float(np.percentile(self.samples_ms, percent))

    def to_dict(self) -> dict[str, Any]:
        """The figures as `nnplug bench --json` gives them."""
        percents = {"median_ms": 50, "min_ms": 0, "p10_ms": 10, "p90_ms": 90, "max_ms": 100}
        figures = {name: self.percentile_ms(percent) for name, percent in percents.items()}
        return figures | {"runs": self.runs}


def time_runs(
    network: Network,
    inputs: Mapping[str, Any],
    *,
    runs: int | None = None,
    seconds: float | None = None,
    warmup: int = 3,
    step: int | None = None,
) -> Timing:
    """Time runs from the caller's inputs to finished outputs. The model's state does not advance.

    Args:
        network: What to run.
        inputs: As for `Network.run`.
        runs: How many runs to time.
        seconds: Instead, how long to go on for, and for at least 5 runs. By default 1.
        warmup: How many untimed runs come first.
        step: Time this step of a decoder's session. `inputs` are step 0, and each later step has
            one token.
    """
    if runs is not None and seconds is not None:
        raise Error("give runs or seconds, not both.")
    seconds = 1.0 if seconds is None else seconds
    if (runs is not None and runs < 1) or warmup < 0 or not 0 <= seconds < math.inf:
        raise Error("runs must be at least 1, and seconds and warmup finite and at least 0.")
    samples: list[float] = []
    with borrow_context(network, inputs, step, profiled=False) as (context, buffers):
        for _ in range(warmup):
            context.run(buffers, {})
        end = time.perf_counter()
        deadline = end if runs else end + seconds
        while len(samples) < (runs or _FEWEST_RUNS) or end < deadline:
            start = time.perf_counter()
            context.run(buffers, {})
            end = time.perf_counter()
            samples.append(1e3 * (end - start))
    return Timing(samples_ms=tuple(samples))
