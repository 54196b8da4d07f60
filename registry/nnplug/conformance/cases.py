"""Test cases and their outcomes, as plain data."""

import enum
from collections.abc import Mapping
from typing import TypeAlias

from attrs import frozen

from nnplug_spec import Array, Graph, Node, Tensor

Feed: TypeAlias = Mapping[str, Array]
"""The inputs of one run, by name."""


class Probe(enum.StrEnum):
    """How a case is run. Reproducers store these values, so none may ever change."""

    DENSE = "dense"
    OFFSET = "offset"
    STRIDED = "strided"
    IN_PLACE = "in-place"
    CALLER_BUFFERS = "caller-buffers"
    THREADS = "threads"
    NETWORKS = "networks"
    LIFETIME = "lifetime"
    PREFIXES = "prefixes"

    COPY = "copy"
    MAP = "map"
    ARENA = "arena"
    IMPORT = "import"
    EXPORT = "export"
    SUB_TENSORS = "sub-tensors"
    RELEASE = "release"

    @property
    def is_for_factories(self) -> bool:
        """Whether it tests a factory, and runs no network."""
        order = list(Probe)
        return order.index(self) >= order.index(Probe.COPY)


class Kind(enum.StrEnum):
    """The ways in which a case fails. Reports give these values, so none may ever change."""

    WRONG = "wrong"
    BIASED = "biased"
    UNWRITTEN = "unwritten"
    OVERRUN = "overrun"
    INPUT_CHANGED = "input-changed"
    UNREPEATABLE = "unrepeatable"
    REFUSED = "refused"
    BROKEN_PROMISE = "broken-promise"
    UNREACHABLE = "unreachable"
    LEAK = "leak"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"


@frozen(eq=False)
class Trial:
    """A network, and the inputs of its runs in order."""

    graph: Graph
    feeds: tuple[Feed, ...]
    on_reference: tuple[str, ...] = ()
    """The names of the layers that run on the reference backend."""

    @property
    def nodes(self) -> list[Node]:
        """The layers that run on the backend under test."""
        return [node for node in self.graph.nodes if node.name not in self.on_reference]

    @property
    def size(self) -> int:
        """The bytes that the layers read and write."""
        return sum(t.info.nbytes for node in self.graph.nodes for t in node.inputs + node.outputs)

    def values(self, feed: Feed) -> dict[Tensor, Array]:
        """The inputs of one run, by tensor."""
        return {tensor: feed[tensor.name] for tensor in self.graph.inputs}


@frozen(eq=False)
class Case:
    """One test: networks to run, or a factory to exercise."""

    probe: Probe
    trials: tuple[Trial, ...] = ()
    factory: str | None = None

    @property
    def nodes(self) -> list[Node]:
        """The layers of all its networks that run on the backend under test."""
        return [node for trial in self.trials for node in trial.nodes]


@frozen(kw_only=True)
class Element:
    """One element of an output. Quantized values are given as they are stored."""

    tensor: str
    """The output's name."""
    index: tuple[int, ...]
    actual: float
    expected: float
    tolerance: float
    """How far apart the two may be."""


@frozen
class Finding:
    """What went wrong in one case."""

    kind: Kind
    message: str
    worst: Element | None = None
    tensor: str | None = None
    """The name of the tensor that is wrong, or that was overrun."""


@frozen
class Skipped:
    """The outcome of a case that does not apply."""

    reason: str
    is_too_large: bool = False
    is_declined: bool = False


@frozen
class Passed:
    """The outcome of a case that found nothing wrong."""

    error: float = 0.0
    """The largest error of any element, as a share of its tolerance."""


class CaseFailedError(Exception):
    """Ends a case with a finding."""

    def __init__(
        self, kind: Kind, message: str, worst: Element | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(message)
        self.finding = Finding(kind, message, worst, worst.tensor if worst else tensor)


class InapplicableError(Exception):
    """Ends a case that needs something that the backend does not declare, or does not take."""

    def __init__(
        self, reason: str, *, is_too_large: bool = False, is_declined: bool = False
    ) -> None:
        super().__init__(reason)
        self.outcome = Skipped(reason, is_too_large, is_declined)
