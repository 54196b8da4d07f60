"""One run on padded plans: each stage in turn, and the lengths that the host reads between them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from nnplug.execution.buffers import gather_outputs, memory_of, store
from nnplug.execution.context import Outputs
from nnplug.execution.padded import PADDED
from nnplug.execution.pool import PoolClosedError
from nnplug.execution.varying import VaryingLengths
from nnplug.graphs.signature import TensorSpec
from nnplug.lengths.evaluation import Evaluator
from nnplug.lengths.tracing import Numbers, Trace
from nnplug_spec import Array, Tensor


def run_stages(
    varying: VaryingLengths,
    numbers: Numbers,
    arrays: Mapping[str, Array],
    specs: Sequence[TensorSpec],
    outputs: Mapping[str, Any] | None,
) -> Outputs | None:
    """Return the results, or None if the run must be planned exactly."""
    for trace, symbols in varying.traces(numbers, arrays):
        while True:
            with contextlib.suppress(PoolClosedError):
                results = _run_trace(varying, trace, list(symbols), dict(arrays))
                break
        if results is not None:
            if outputs is not None:
                _store(results, trace, specs, outputs)
            return results
    return None


def _run_trace(
    varying: VaryingLengths, trace: Trace, symbols: list[int], arrays: dict[str, Array]
) -> Outputs | None:
    for stage in trace.stages:
        if (run := varying.plan(trace, stage, symbols)) is None:
            return None
        results = run.results(run.pool.run(run.inputs(arrays), {}), arrays)
        if stage.measures:
            name, pattern = stage.measures
            found = results[name].ravel().tolist()
            space = trace.symbols.space
            for element, number in zip(pattern, found, strict=True):
                if any(element is new for new in space.symbols[len(symbols) : len(symbols) + 1]):
                    symbols.append(int(number) if math.isfinite(number) else 0)
            values = space.resolve(symbols)
            if values is None or Evaluator(values).all(pattern) != tuple(found):
                return None
            arrays |= results
    return results


def _store(
    results: Outputs, trace: Trace, specs: Sequence[TensorSpec], outputs: Mapping[str, Any]
) -> None:
    """Copy results into the buffers that the caller gave for them."""
    tensors = {
        name: y if y.info.is_dynamic else Tensor(name, y.info.with_shape(results[name].shape))
        for name, y in trace.stages[-1].graph.outputs.items()
    }
    for name, buffer in gather_outputs(specs, outputs, tensors).items():
        store(results[name], buffer)
        results[name] = memory_of(buffer)  # type: ignore[assignment]
    results.transfers = [
        evolve(each, imported=False, reason=PADDED) if each.name in outputs else each
        for each in results.transfers
    ]
