"""The backend under test, opened in one runtime with the reference."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nnplug.conformance.cases import Feed, InapplicableError, Trial
from nnplug.conformance.oracle import Expectation, Oracle
from nnplug.errors import BackendError
from nnplug.isolation.serving import heartbeat
from nnplug.network import Network
from nnplug.planning.settings import Optimizations
from nnplug.plugins.backend import Backend
from nnplug.runtime import Runtime
from nnplug_spec import (
    Accepted,
    Fusion,
    Maybe,
    OptimizationViews,
    SubgraphView,
    Supports,
    Tensor,
)


class BackendUnderTest:
    """Loads trials on the backend, and computes what they should give on the reference."""

    def __init__(
        self,
        open_runtime: Callable[[], Runtime],
        backend_id: str,
        options: Mapping[str, object],
        float_tolerance: float | None = None,
    ) -> None:
        self._open_runtime = open_runtime
        self._id = backend_id
        self._options = options
        self._float_tolerance = float_tolerance
        self.largest_error = 0.0
        """Of the results scored since it was last reset, as a share of the tolerance."""
        self.pace: dict[tuple[str, bool], float] = {}
        """The fewest seconds that an operation has taken, by type of layer, quantized or not."""
        self._open()

    def _open(self) -> None:
        self.runtime = self._open_runtime()
        registry = self.runtime._registry
        self.backend: Backend = registry.backend(registry.entry(self._id), self._options)
        self.oracle = Oracle(self.runtime._registry.reference(), self._float_tolerance)

    def reopen(self) -> None:
        """Close the runtime with whatever it holds, and start another."""
        try:
            self.runtime.close()
        finally:
            self._open()

    def takes(self, trial: Trial) -> bool:
        """Whether the backend claims each of its layers, alone or as a step of a fusion."""
        fusions = self.backend.fusions if len(trial.nodes) > 1 else ()
        supports = [None, *(rule for fusion in fusions for rule in rules_of(fusion))]
        return all(
            any(isinstance(self.backend.judge(node, support), Accepted) for support in supports)
            for node in trial.nodes
        )

    def load(self, trial: Trial, contexts: int = 1) -> Network:
        """Load the trial as a user's model is, except that its layers stay as they are."""
        heartbeat()
        return self.runtime.load(
            trial.graph,
            [self.backend.id],
            pins={name: backend.id for name, backend in self.pins(trial).items()},
            options={self.backend.id: self._options},
            optimizations=Optimizations(simplify=False),
            max_contexts=contexts,
        )

    def open_model(self, path: Path) -> Network:
        """Load a user's model with the backend first, and plan nothing yet."""
        options = {self.backend.id: self._options}
        return self.runtime.load(path, [self.backend.id], options=options, lazy=True)

    def hear(self, backend: Backend, _: SubgraphView, views: OptimizationViews) -> None:
        """End the case if the backend declines any of it, before the host offers other forms."""
        if backend is self.backend and backend.capabilities.may_decline and views.failed:
            raise InapplicableError(str(views.failed[0].reason), is_declined=True)

    def expect(self, trial: Trial, feed: Feed) -> dict[Tensor, Expectation]:
        """Return what a run should give."""
        try:
            return self.oracle.expect(trial.graph.nodes, trial.values(feed))
        except BackendError as error:
            if self.backend is self.oracle.reference.backend:
                raise
            raise InapplicableError(f"the reference cannot compute it: {error}") from error

    def pins(self, trial: Trial) -> dict[str, Backend]:
        """The backend that each layer must run on, by the layer's name."""
        pins = dict.fromkeys((node.name for node in trial.nodes), self.backend)
        return pins | dict.fromkeys(trial.on_reference, self.oracle.reference.backend)


def rules_of(fusion: Fusion) -> Sequence[Supports]:
    """The rule of each step of a fusion."""
    return [step.rule if isinstance(step, Maybe) else step for step in fusion.steps]
