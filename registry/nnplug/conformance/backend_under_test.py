"""One backend, opened beside the reference, with the ways to put a trial on it."""

from collections.abc import Callable, Mapping, Sequence

from nnplug.conformance.cases import Feed, InapplicableError, Probe, Trial
from nnplug.conformance.oracle import Expectation, Oracle
from nnplug.conformance.running.comparison import compare, compare_bias
from nnplug.conformance.running.guarded import GuardedContext
from nnplug.errors import BackendError
from nnplug.network import Network
from nnplug.planning.settings import Optimizations, Settings
from nnplug.plugins.backend import Backend
from nnplug.runtime import Runtime, reference_of, registry_of
from nnplug_spec import Accepted, Array, Fusion, Maybe, Node, Supports, Tensor

Expected = Mapping[Tensor, Expectation]


class BackendUnderTest:
    """Holds the runtime that cases run in."""

    def __init__(
        self,
        open_runtime: Callable[[], Runtime],
        backend_id: str,
        options: Mapping[str, object],
        float_tolerance: float | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self.heartbeat = heartbeat
        """Called at each step of progress, so that long work is not taken for a hang."""
        self._open_runtime = open_runtime
        self._id = backend_id
        self._options = options
        self._float_tolerance = float_tolerance
        self._open()

    def _open(self) -> None:
        self.runtime = self._open_runtime()
        registry = registry_of(self.runtime)
        self.backend: Backend = registry.backend(registry.entry(self._id), self._options)
        self.oracle = Oracle(reference_of(self.runtime), self._float_tolerance)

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

    def guarded(self, trial: Trial, probe: Probe) -> GuardedContext:
        """Bind the trial to memory that is laid out for inspection."""
        self.heartbeat()
        pins = {node.name: self._home(trial, node) for node in trial.graph.nodes}
        # The last resort is for the layers that the host adds to a backend's rewrite.
        spare = self.oracle.reference.backend
        return GuardedContext(
            trial.graph, Settings(preferred=(self.backend,), last_resort=spare, pins=pins), probe
        )

    def load(self, trial: Trial, contexts: int = 1) -> Network:
        """Load the trial as a user's model is, except that its layers stay as they are."""
        self.heartbeat()
        return self.runtime.load(
            trial.graph,
            [self.backend.id],
            pins={node.name: self._home(trial, node).id for node in trial.graph.nodes},
            options={self.backend.id: self._options},
            optimizations=Optimizations(simplify=False),
            max_contexts=contexts,
        )

    def expect(self, trial: Trial, feed: Feed) -> Expected:
        """Return what a run should give."""
        try:
            return self.oracle.expect(trial.graph, feed)
        except BackendError as error:
            if self.backend is self.oracle.reference.backend:
                raise
            raise InapplicableError(f"the reference cannot compute it: {error}") from error

    def _home(self, trial: Trial, node: Node) -> Backend:
        return self.oracle.reference.backend if node.name in trial.on_reference else self.backend


class Scorer:
    """Holds a trial's runs against their expectations, one by one and then together."""

    def __init__(self, tested: BackendUnderTest, trial: Trial) -> None:
        self._trial = trial
        self._heartbeat = tested.heartbeat
        self._expected = [tested.expect(trial, feed) for feed in trial.feeds]
        self._seen: dict[Tensor, dict[int, tuple[Array, Expectation]]] = {}

    def score(
        self, run: int, results: Mapping[str, Array], when: str = "", poison: int | None = None
    ) -> None:
        """Fail unless these are the results of the feed with this index."""
        self._heartbeat()
        names = {tensor: name for name, tensor in self._trial.graph.outputs.items()}
        for tensor, expected in self._expected[run].items():
            if tensor in names:
                actual = results[names[tensor]]
                compare(actual, expected, when, poison)
                self._seen.setdefault(tensor, {}).setdefault(run, (actual.copy(), expected))

    def first(self, run: int, tensor: Tensor) -> Array:
        """The result that this feed gave when it was first scored."""
        return self._seen[tensor][run][0]

    def score_bias(self) -> None:
        """Fail if the results so far lean one way."""
        for runs in self._seen.values():
            compare_bias(list(runs.values()))


def rules_of(fusion: Fusion) -> Sequence[Supports]:
    """The rule of each step of a fusion."""
    return [step.rule if isinstance(step, Maybe) else step for step in fusion.steps]
