"""Running a model with every tensor kept, and comparing each unit with the reference.

A suspect subgraph or fusion is compiled again, one prefix after another. Each prefix's last layer
is compared on the inputs that the prefix before gave.
"""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Final, SupportsIndex

import numpy as np
from attrs import evolve

from nnplug.blame.report import DiffReport, Divergence, OutputDrift, UnitResult
from nnplug.blame.units import Unit, units_in
from nnplug.conformance.backend_under_test import BackendUnderTest
from nnplug.conformance.cases import CaseFailedError, Finding, Probe, Skipped
from nnplug.conformance.oracle import Oracle
from nnplug.conformance.report import parameters
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.running.comparison import compare_all, relative_error
from nnplug.conformance.running.guarded import POISONS, GuardedContext
from nnplug.conformance.running.runner import run_case
from nnplug.conformance.running.shrinking import shrink
from nnplug.conformance.tolerances import require_float_tolerance
from nnplug.execution.buffers import on_host
from nnplug.graphs.stand_ins import is_random
from nnplug.limits import Limits
from nnplug.network import Network
from nnplug.plan import Plan
from nnplug.planning.placement import members
from nnplug.planning.settings import Optimizations
from nnplug.readers import ModelSource
from nnplug.readers.seeded import seeded_inputs
from nnplug.runtime import Runtime
from nnplug_spec import Accepted, Array, BackendUnavailableError, Error, Graph, Tensor
from nnplug_spec.tensors import as_shape

_SHRINKING_BUDGET: Final = 40
_SHORT_UNIT: Final = 4
_REASONS_SHOWN: Final = 3
_Values = dict[Tensor, Array]
_Fault = tuple[Unit, Probe, Finding]


def diff(
    model: ModelSource,
    backends: Iterable[str] | str | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[SupportsIndex]] | None = None,
    pins: Mapping[str, str] | None = None,
    strict: bool = False,
    options: Mapping[str, Mapping[str, object]] | None = None,
    signature: str | None = None,
    optimizations: Optimizations | None = None,
    limits: Limits | None = None,
    plugins: Iterable[object] = (),
    plugin_folders: Iterable[str | os.PathLike[str]] = (),
    float_tolerance: float | None = None,
    reproducers: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> DiffReport:
    """Find the first layer that departs from the reference when both get the same inputs.

    It loads the model in a runtime of its own, in this process, so a stateful one starts from its
    initial state. The arguments that are not listed here are those of `nnplug.load`.

    Args:
        inputs: As for `Network.run`. By default, seeded random values.
        float_tolerance: The relative error allowed in float32, for a backend that computes in less.
        reproducers: A folder in which to save the layer, shrunk.
        progress: Called with the units compared and their total.

    Raises:
        BackendUnavailableError: One of the backends cannot work here.
        Error: No layer could be compared, so a report with no divergence would mean nothing.
    """
    require_float_tolerance(float_tolerance)
    arguments: dict[str, Any] = {
        "shapes": shapes,
        "strict": strict,
        "options": options,
        "signature": signature,
        "optimizations": optimizations,
        "limits": limits,
        "lazy": True,
    }
    with Runtime(plugins=plugins, plugin_folders=plugin_folders) as runtime:
        network = runtime.load(model, backends, pins=pins, **arguments)
        for id, reason in network._loaded.settings.unavailable.items():
            raise BackendUnavailableError(f"nothing was compared, because {id} is {reason}")
        search = _Search(runtime, network, float_tolerance)
        if inputs is None:
            known = {name: as_shape(shape) for name, shape in (shapes or {}).items()}
            inputs = seeded_inputs(network.inputs, known, limits or Limits())
        search.observe(*_as_read(runtime, model, network, inputs, arguments))
        search.compare_units(progress)
        search.require_compared(network.plan_for(inputs))
        search.compare_outputs(inputs)
        return search.report(None if reproducers is None else Path(reproducers))


def _as_read(
    runtime: Runtime,
    model: ModelSource,
    network: Network,
    inputs: Mapping[str, Any],
    arguments: Mapping[str, Any],
) -> tuple[Graph, dict[str, Array]]:
    """Return the graph before any backend has adapted it, and its inputs, the state included."""
    ids = [runtime._registry.reference().backend.id, *network.plan_for(inputs).backends]
    with (
        runtime.load(model, ids, **arguments) as plain,
        plain._loaded.borrow_context(inputs, profiled=False) as (context, buffers),
    ):
        graph = context.plan.graph
        nodes = [layer for node in graph.nodes for layer in members(node)]
        feed = {
            tensor.name: np.array(on_host(buffer), tensor.dtype.numpy, order="C")
            for tensor, buffer in zip(graph.inputs, buffers, strict=True)
        }
    return Graph(nodes, graph.inputs, graph.outputs), feed


class _Search:
    def __init__(self, runtime: Runtime, network: Network, float_tolerance: float | None) -> None:
        self._runtime = runtime
        self._network = network
        self._settings = network._loaded.settings
        self._float_tolerance = float_tolerance
        self._oracle = Oracle(runtime._registry.reference(), float_tolerance)
        self._actual: _Values = {}
        """Each tensor between units, as the backends computed it."""
        self._expected: _Values = {}
        """The same tensors in a run wholly on the reference."""
        self._outputs: Mapping[str, Tensor] = {}
        self._units: list[Unit] = []
        self._overrun: Finding | None = None
        self._faults: list[_Fault] = []
        self._results: list[UnitResult] = []
        self._drifts: list[OutputDrift] = []
        self._notes: list[str] = []

    def observe(self, graph: Graph, feed: Mapping[str, Array]) -> None:
        """Run the model once, with no memory reused, and keep every tensor."""
        units: list[Unit] = []
        settings = evolve(self._settings, on_answer=lambda *answer: units.extend(units_in(*answer)))
        with GuardedContext(graph, settings) as guarded:
            guarded.execute(feed, POISONS[0])
            placed = guarded.plan.graph
            written = [tensor for node in placed.nodes for tensor in node.outputs]
            self._expected = {tensor: feed[tensor.name] for tensor in placed.inputs}
            self._actual = self._expected | {tensor: guarded.read(tensor) for tensor in written}
            try:
                guarded.inspect(feed, POISONS[0])
            except CaseFailedError as failed:
                self._overrun = failed.finding
        position = {tensor: index for index, tensor in enumerate(written)}
        live = [unit for unit in units if unit.outputs]
        self._units = sorted(live, key=lambda unit: min(position[t] for t in unit.outputs))
        self._outputs = placed.outputs

    def compare_units(self, progress: Callable[[int, int], None] | None) -> None:
        """Give each unit a verdict."""
        reference = self._oracle.reference.backend
        for done, unit in enumerate(self._units, start=1):
            names = tuple(node.name for node in unit.nodes)
            result = functools.partial(UnitResult, layers=names, backend=unit.backend.id)
            if reason := self._why_incomparable(unit):
                self._expected |= {tensor: self._actual[tensor] for tensor in unit.outputs}
                if unit.backend is not reference:
                    skipped = result(verdict="skipped", relative_error=None, relative_drift=None)
                    self._results.append(skipped)
                    self._notes.append(f"{reason}, so it was not compared.")
                continue
            expected = self._oracle.values(unit.nodes, {t: self._expected[t] for t in unit.inputs})
            self._expected |= {tensor: expected[tensor] for tensor in unit.outputs}
            if unit.backend is not reference:
                alike = self._oracle.values(unit.nodes, {t: self._actual[t] for t in unit.inputs})
                error, drift = (self._error(unit, values) for values in (alike, expected))
                verdict = self._judge(unit, alike, error)
                self._results.append(
                    result(verdict=verdict, relative_error=error, relative_drift=drift)
                )
            if progress:
                progress(done, len(self._units))

    def require_compared(self, plan: Plan) -> None:
        """Raise if no unit was compared. Note each backend of which none was."""
        reference = self._oracle.reference.backend
        compared = {unit.backend for unit in self._results if unit.verdict != "skipped"}
        for id in (b.id for b in self._settings.backends if b is not reference):
            if id not in plan.backends:
                reasons = (layer.declined[id] for layer in plan.layers if id in layer.declined)
                self._notes.append(f"{id} takes no layer: {next(reasons, 'it is offered none')}.")
        if not compared:
            why = " ".join(self._notes[:_REASONS_SHOWN]) or f"Every layer runs on {reference.id}."
            raise Error(
                f"nothing was compared. {why} Name a backend that takes some of the model: "
                "`nnplug explain` shows where each layer goes, and why."
            )

    def compare_outputs(self, inputs: Mapping[str, Any]) -> None:
        """Run the model as users do. It must give what it gave with no memory shared."""
        if any(is_random(node.layer) for unit in self._units for node in unit.nodes):
            self._notes.append("The model draws random numbers, so its outputs were not compared.")
            return
        is_changed = False
        copies = {
            name: np.array(value) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
        for name, result in self._network.run(copies).items():
            tensor = self._outputs[name]
            if tensor not in self._expected:
                continue
            expected, info = self._expected[tensor], tensor.info
            with np.errstate(all="ignore"):
                is_alike = result.shape == expected.shape
                gaps = np.abs(result.astype(float) - expected.astype(float)) if is_alike else np.inf
            largest = float(np.max(np.nan_to_num(gaps, posinf=np.inf), initial=0))
            error = relative_error(result, expected, info)
            self._drifts.append(OutputDrift(name=name, relative_drift=error, largest_drift=largest))
            allowed = self._oracle.relative.get(tensor.dtype, 0)
            is_changed |= relative_error(result, self._actual[tensor], info) > allowed
        if not self._faults and (is_changed or self._overrun):
            self._find_memory_fault()

    def report(self, folder: Path | None) -> DiffReport:
        """Describe the first fault, and save it."""
        return DiffReport(
            first_divergence=self._divergence(*self._faults[0], folder) if self._faults else None,
            units=tuple(self._results),
            outputs=tuple(self._drifts),
            notes=tuple(self._notes),
        )

    def _why_incomparable(self, unit: Unit) -> str | None:
        reference = self._oracle.reference.backend
        for node in unit.nodes:
            if is_random(node.layer):
                return f"{node} draws random numbers"
            if not isinstance(reference.judge(node), Accepted):
                return f"{reference.id} lacks {node}"
        return None

    def _error(self, unit: Unit, values: _Values) -> float:
        return max(relative_error(self._actual[t], values[t], t.info) for t in unit.outputs)

    def _judge(self, unit: Unit, values: _Values, error: float) -> str:
        finding, probe = self._compare(unit, values), Probe.DENSE
        verdict = "agrees" if finding is None else "drifts"
        if len(unit.nodes) > 1 and not any(node.is_dynamic for node in unit.nodes):
            allowed = min(self._oracle.relative.get(t.dtype, 0) for t in unit.outputs)
            # Saturation can hide an integer error before the end of a long subgraph.
            may_hide = not allowed and len(unit.nodes) > _SHORT_UNIT
            if not may_hide and (finding is None or error <= allowed):
                return verdict
            outcome = run_case(self._tested(unit), unit.case(self._actual, Probe.PREFIXES))
            if not isinstance(outcome, Skipped):
                finding, probe = outcome, Probe.PREFIXES
        if finding is None:
            return verdict
        self._faults.append((unit, probe, finding))
        return "wrong"

    def _compare(self, unit: Unit, values: _Values) -> Finding | None:
        """Compare the unit's outputs, with the tolerance of their last layers alone."""
        actual = {tensor: self._actual[tensor] for tensor in unit.outputs}
        try:
            for node in (node for node in unit.nodes if set(node.outputs) & set(unit.outputs)):
                compare_all(actual, self._oracle.expect([node], values))
        except CaseFailedError as failed:
            return failed.finding
        return None

    def _find_memory_fault(self) -> None:
        """Each unit was right in memory of its own, so look for one that fails when sharing."""
        reference = self._oracle.reference.backend
        units = [unit for unit in self._units if unit.backend is not reference]
        for unit in (u for u in units if not any(node.is_dynamic for node in u.nodes)):
            verdict = unit.backend.judge(unit.nodes[0]) if len(unit.nodes) == 1 else None
            promised = verdict if isinstance(verdict, Accepted) else Accepted()
            probes = [Probe.IN_PLACE] * promised.in_place + [Probe.STRIDED] * promised.strided
            for probe in (Probe.DENSE, *probes, Probe.OFFSET, Probe.CALLER_BUFFERS):
                outcome = run_case(self._tested(unit), unit.case(self._actual, probe))
                if isinstance(outcome, Finding):
                    self._faults.append((unit, probe, outcome))
                    return
        if self._overrun and units:
            near = [u for u in units if self._overrun.tensor in [t.name for t in u.outputs]]
            self._faults.append(((near or units)[0], Probe.DENSE, self._overrun))
        else:
            self._notes.append(
                "The outputs change when tensors share memory, but no single layer shows it. "
                "Either the device adds floats in no fixed order, or --disable reuse, views or "
                "in-place will narrow it down."
            )

    def _tested(self, unit: Unit) -> BackendUnderTest:
        backend = unit.backend
        return BackendUnderTest(
            lambda: self._runtime, backend.id, backend.options, self._float_tolerance
        )

    def _divergence(
        self, unit: Unit, probe: Probe, finding: Finding, folder: Path | None
    ) -> Divergence:
        writers = (n for n in unit.nodes if finding.tensor in [t.name for t in n.outputs])
        node = next(writers, unit.nodes[-1])
        path = None
        if folder is not None and not node.is_dynamic:
            saved = unit.up_to(node) if probe is Probe.PREFIXES else unit
            try:
                path = self._save(saved, probe, finding, folder)
            except Error as error:  # The fault must be reported even if it cannot be saved.
                self._notes.append(f"No reproducer was written: {error}")
        return Divergence(
            layer=node.name,
            type=node.type,
            origin=node.origin,
            backend=unit.backend.id,
            parameters=parameters(node.layer),
            inputs=node.inputs,
            outputs=node.outputs,
            within=tuple(inner.name for inner in unit.nodes) if len(unit.nodes) > 1 else (),
            kind=finding.kind.value,
            message=finding.message,
            worst=finding.worst,
            reproducer=path,
        )

    def _save(self, unit: Unit, probe: Probe, finding: Finding, folder: Path) -> Path:
        case = unit.case(self._actual, probe)
        run = functools.partial(run_case, self._tested(unit))
        if isinstance(alone := run(case), Finding):
            case, finding = shrink(case, alone, run, self._oracle, _SHRINKING_BUDGET)
        else:
            self._notes.append("The saved case passes: the layer is wrong only within the model.")
        declared = {option.name: option.default for option in unit.backend.declaration.options}
        return Reproducer(
            backend=unit.backend.id,
            options={k: v for k, v in unit.backend.options.items() if v != declared[k]},
            float_tolerance=self._float_tolerance,
            subject=f"layer {unit.nodes[-1].name}",
            message=finding.message,
            case=case,
        ).save(folder)
