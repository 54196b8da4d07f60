"""Running a model with every tensor kept, and comparing each unit with the reference.

A suspect subgraph or fusion is compiled again, one prefix after another. Each prefix's last layer
is compared on the inputs that the prefix before gave.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Final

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
from nnplug.execution.padded import cropped
from nnplug.graphs.stand_ins import is_random
from nnplug.network import Network
from nnplug.plan import Plan
from nnplug.runtime import Runtime
from nnplug_spec import Accepted, Array, DataType, Error, Graph, Shape, Tensor

_SHRINKING_BUDGET: Final = 40
_SHORT_UNIT: Final = 4
_REASONS_SHOWN: Final = 3
_Values = dict[Tensor, Array]
_Fault = tuple[Unit, Probe, Finding]


class Judge:
    """Observes one run after another. Its verdicts are about the last."""

    def __init__(self, runtime: Runtime, network: Network, float_tolerance: float | None) -> None:
        self._runtime = runtime
        self._settings = network._loaded.settings
        self._float_tolerance = float_tolerance
        self._oracle = Oracle(runtime._registry.reference(), float_tolerance)
        self._actual: _Values = {}
        """Each tensor between units, as the backends computed it."""
        self._expected: _Values = {}
        """The same tensors in a run wholly on the reference."""
        self._shapes: Mapping[str, Shape] = {}
        self._graph: Graph | None = None
        self._bound = contextlib.ExitStack()
        self._units: list[Unit] = []
        self._overrun: Finding | None = None
        self._faults: list[_Fault] = []
        self._results: list[UnitResult] = []
        self._drifts: list[OutputDrift] = []
        self._notes: list[str] = []

    @property
    def has_fault(self) -> bool:
        """Whether a unit has been found wrong."""
        return bool(self._faults)

    def observe(
        self,
        graph: Graph,
        feed: Mapping[str, Array],
        reference_feed: Mapping[str, Array],
        true_shapes: Mapping[str, Shape],
    ) -> None:
        """Run the graph, with no memory reused, and keep every tensor. It stays bound.

        `reference_feed` has what the reference would have carried over from earlier runs, and
        `true_shapes` the outputs' shapes without their padding.
        """
        if graph is not self._graph:
            self._bind(graph)
        guarded, placed = self._guarded, self._guarded.plan.graph
        self._results, self._drifts, self._overrun, self._shapes = [], [], None, true_shapes
        guarded.execute(feed, POISONS[0])
        self._expected = {tensor: reference_feed[tensor.name] for tensor in placed.inputs}
        self._actual = {tensor: feed[tensor.name] for tensor in placed.inputs}
        self._actual |= {t: guarded.read(t) for node in placed.nodes for t in node.outputs}
        try:
            guarded.inspect(feed, POISONS[0])
        except CaseFailedError as failed:
            self._overrun = failed.finding

    def release(self) -> None:
        """Free the memory that the graph is bound to."""
        self._graph = None
        self._bound.close()

    def outputs(self, *, of_reference: bool) -> dict[str, Array]:
        """Return the outputs without their padding, once the units have been compared."""
        values = self._expected if of_reference else self._actual
        whole = {name: values.get(tensor, tensor.value) for name, tensor in self._outputs.items()}
        return {
            name: cropped(array, self._shapes.get(name, array.shape))
            for name, array in whole.items()
            if array is not None
        }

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
                reasons = [layer.declined[id] for layer in plan.layers if id in layer.declined]
                # A rule that nearly fits tells more than the lack of one.
                reasons.sort(key=lambda reason: reason.startswith("no rule"))
                self._notes.append(f"{id} takes no layer: {[*reasons, 'it is offered none'][0]}.")
        if not compared:
            why = " ".join(self._notes[:_REASONS_SHOWN]) or f"Every layer runs on {reference.id}."
            raise Error(
                f"nothing was compared. {why} Name a backend that takes some of the model: "
                "`nnplug explain` shows where each layer goes, and why."
            )

    def compare_outputs(
        self, run: Callable[[], Mapping[str, Array]], widened: Collection[DataType] = ()
    ) -> None:
        """Run the model as users do. It must give what it gave with no memory shared.

        `widened` has the types to which a session does not round its cache at each step.
        """
        if any(is_random(node.layer) for unit in self._units for node in unit.nodes):
            self._notes.append("The model draws random numbers, so its outputs were not compared.")
            return
        is_changed = False
        wanted, observed = (self.outputs(of_reference=which) for which in (True, False))
        for name, result in run().items():
            tensor = self._outputs[name]
            if tensor not in self._expected:
                continue
            expected, info = wanted[name], tensor.info
            with np.errstate(all="ignore"):
                is_alike = result.shape == expected.shape
                gaps = np.abs(result.astype(float) - expected.astype(float)) if is_alike else np.inf
            largest = float(np.max(np.nan_to_num(gaps, posinf=np.inf), initial=0))
            error = relative_error(result, expected, info)
            self._drifts.append(OutputDrift(name=name, relative_drift=error, largest_drift=largest))
            allowed = max(self._oracle.relative.get(dtype, 0) for dtype in (tensor.dtype, *widened))
            is_changed |= relative_error(result, observed[name], info) > allowed
        if not self._faults and (is_changed or self._overrun):
            self._find_memory_fault()

    def report(self, folder: Path | None) -> DiffReport:
        """Describe the first fault, and save it."""
        return DiffReport(
            first_divergence=self._divergence(*self._faults[0], folder) if self._faults else None,
            units=tuple(self._results),
            outputs=tuple(self._drifts),
            notes=tuple(dict.fromkeys(self._notes)),
        )

    def _bind(self, graph: Graph) -> None:
        self.release()
        units: list[Unit] = []
        settings = evolve(self._settings, on_answer=lambda *answer: units.extend(units_in(*answer)))
        self._guarded = self._bound.enter_context(GuardedContext(graph, settings))
        placed = self._guarded.plan.graph
        written = (tensor for node in placed.nodes for tensor in node.outputs)
        position = {tensor: index for index, tensor in enumerate(written)}
        live = [unit for unit in units if unit.outputs]
        self._units = sorted(live, key=lambda unit: min(position[t] for t in unit.outputs))
        self._graph, self._outputs = graph, placed.outputs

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
