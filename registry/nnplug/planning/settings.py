"""What the caller decides about a plan."""

import abc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from attrs import evolve, field, frozen

from nnplug.limits import Limits
from nnplug.plan.blueprint import Blueprint
from nnplug.planning.assignment import Link
from nnplug.plugins.backend import Backend
from nnplug_spec import Accepted, Node, OptimizationViews, Shape, SubgraphView, TensorInfo


@frozen(kw_only=True)
class Optimizations:
    """Switches for narrowing down a fault. All are on by default, and none changes the meaning."""

    simplify: bool = True
    """Fold and merge layers before placing them. Those that nobody reads go in any case."""
    fusion: bool = True
    """Match the backends' declared fusions."""
    imports: bool = True
    """Read the caller's inputs, and other backends' tensors, where they lie."""
    exports: bool = True
    """Write outputs straight into the buffers that the caller gets."""
    views: bool = True
    """Turn Splitter, Concat and Reshape into views."""
    in_place: bool = True
    """Let an elementwise layer write over an input that is spent."""
    reuse: bool = True
    """Let tensors that are never live together share bytes of an arena."""
    padding: bool = True
    """Plan lengths that vary at a few capacities, and not each one exactly."""


class NoRoomError(Exception):
    """A plan could not be timed, since a device's memory ran out."""

    def __init__(self, problem: str, *, is_held_by_sessions: bool) -> None:
        super().__init__(problem)
        self.is_held_by_sessions = is_held_by_sessions


class IStopwatch(abc.ABC):
    """Runs things for the planner, which cannot. All times are in seconds."""

    @abc.abstractmethod
    def time(
        self, plan: Blueprint, backends: Sequence[Backend], settings: "Settings"
    ) -> tuple[float, dict[Node, float]]:
        """Return the time of a run and of each workload, and release the plan.

        Raises:
            NoRoomError: The plan does not fit, though other plans have given back what they can.
        """

    @abc.abstractmethod
    def link(self, backend: Backend, infos: Sequence[TensorInfo]) -> Link:
        """Time copies to and from the backend's memory, of tensors such as these."""

    @abc.abstractmethod
    def cached(self, key: object, backends: Sequence[Backend], measure: Callable[[], Any]) -> Any:
        """Return the plain data that `measure` gives, or gave for this key on these devices."""


class Neighbours:
    """The context pools of one runtime, which share its devices' memory.

    Only `execution` uses it. It is here because `Settings` carries it, through the planner to the
    pools of timed trials too, and `planning` may not import `execution`.
    """

    def __init__(self) -> None:
        self.turn = threading.Lock()
        """Held by the one thread that is having others give memory back."""
        self._pools: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, pool: object) -> None:
        """Count a pool for as long as it lives."""
        self._pools[id(pool)] = pool

    def __iter__(self) -> Iterator[Any]:
        """Yield the pools, oldest first. Other threads may add more meanwhile."""
        return filter(None, (reference() for reference in self._pools.valuerefs()))


@frozen(kw_only=True)
class Settings:
    """The backends that a plan may use, and how."""

    preferred: tuple[Backend, ...]
    last_resort: Backend | None = None
    pins: Mapping[str, Backend] = field(factory=dict)
    """By a layer's name or type."""
    unavailable: Mapping[str, str] = field(factory=dict)
    """Backends that were asked for and cannot work here, with the reasons."""
    optimizations: Optimizations = field(factory=Optimizations)
    limits: Limits = field(factory=Limits)
    dispensable: Backend | None = None
    """The default backend, which the caller did not name. If it fails, loading goes on without."""
    max_plans: int = 16
    max_contexts: int = 2
    progress: Callable[[int, int], None] | None = None
    announcer: Callable[[Node], Callable[[], None]] | None = None
    """Gives the call to make before a node's workload is made, and each time before it runs."""
    exact_shapes: Sequence[Sequence[Shape]] = ()
    """Sets of the inputs' shapes that a bundle has compiled as they are. They are never padded."""
    capacities: Mapping[str, Sequence[int]] = field(factory=dict)
    """For each length that a bundle has compiled by capacity: those to prefer to the ladder's."""
    stopwatch: IStopwatch | None = None
    """Given one, placement goes by measured time."""
    neighbours: Neighbours = field(factory=Neighbours)
    resident: Mapping[str, str | None] = field(factory=dict)
    """Inputs that stay in a context's own memory, each with the output that may overwrite it."""
    on_answer: Callable[[Backend, SubgraphView, OptimizationViews], None] | None = None
    """Called with each backend's answer to a partition. A plan keeps only what replaced a part."""

    def without(self, backend: Backend, reason: str) -> Self:
        """Return these settings, with the dispensable backend counted as unavailable."""
        return evolve(
            self,
            preferred=tuple(other for other in self.preferred if other is not backend),
            unavailable={**self.unavailable, backend.id: reason},
            dispensable=None,
        )

    @property
    def backends(self) -> list[Backend]:
        """Every backend that may get a layer, best first."""
        everyone = [*self.preferred, *self.pins.values(), self.last_resort]
        return [backend for backend in dict.fromkeys(everyone) if backend]

    def needs_static(self, node: Node) -> bool:
        """Whether a backend takes the layer, and would not if its shapes depended on data."""
        static = (backend for backend in self.backends if not backend.capabilities.dynamic_shapes)
        return any(isinstance(backend.judge(node), Accepted) for backend in static)

    def is_claimed(self, node: Node, rival: Node | None = None) -> bool:
        """Whether any of the backends takes the layer as it is.

        A rival is a newer layer for the same work. It wins if a backend as good takes it.
        """
        is_pinned = node.type.lower() in map(str.lower, self.pins)
        for backend in dict.fromkeys([*self.pins.values(), *self.backends]):
            if rival and not is_pinned and isinstance(backend.judge(rival), Accepted):
                return False
            if isinstance(backend.judge(node), Accepted):
                return True
        return False
