"""All that the planner decides, as plain data. It holds no backend and no device."""

from collections.abc import Mapping

from attrs import field, frozen

from nnplug.graphs.symbolic import LengthValues
from nnplug.plan.arenas import Budget, MemoryPlan
from nnplug.plan.routes import End, Route, Slot
from nnplug.plan.steps import Copy, Step
from nnplug.plan.storage import Storage
from nnplug_spec import EdgeStrategy, Graph, Node, Tensor


@frozen(kw_only=True)
class PlannedLayer:
    """One layer of the model, and what became of it."""

    node: Node
    backend: str
    declined: Mapping[str, str]
    """Why each better backend did not get it."""
    runs_as: Node
    """The node that has the workload: this one, or a `Fused` or `PreCompiled` one."""
    is_view: bool
    """Whether its outputs share its inputs' bytes, so that it has no workload."""
    is_conversion: bool
    """Whether the host added it, to adapt a layout or a type."""
    note: str | None

    @property
    def name(self) -> str:
        """The layer's name, as pins take it."""
        return self.node.name

    @property
    def type(self) -> str:
        """The layer's type, as pins take it."""
        return self.node.type


@frozen
class Edge:
    """A tensor on its way from a layer or an input to a layer or an output.

    Where several layers read one copy, the first edge is the copy and the rest are direct.
    """

    source: str
    target: str
    tensor: Tensor
    strategy: EdgeStrategy

    @property
    def bytes(self) -> int:
        """The tensor's size."""
        return self.tensor.info.nbytes


@frozen(kw_only=True, eq=False, repr=False)
class Blueprint:
    """How one specialisation of a model runs. Users see it through a `Plan`."""

    graph: Graph
    """What runs, in order, after fusion and substitution."""
    layers: tuple[PlannedLayer, ...]
    edges: tuple[Edge, ...]
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]
    routes: Mapping[Tensor, Route]
    scratch: Mapping[Node, Slot]
    storage: Storage
    steps: tuple[Step, ...]
    memory: MemoryPlan
    owner: object
    """What the backends hold its payloads for. Whoever is done with the plan releases them."""
    budgets: tuple[Budget, ...] = ()
    capacities: Mapping[str, int] = field(factory=dict)
    """The lengths that are padded, by name."""
    run_time: Mapping[str, LengthValues] = field(factory=dict)
    """The inputs that the host computes from those lengths."""
    exact_reason: str | None = None
    """Why a length that varies is planned exactly here."""

    @property
    def backends(self) -> list[str]:
        """The ids of the backends that have layers, in order of first use."""
        return list(dict.fromkeys(layer.backend for layer in self.layers))

    @property
    def is_dynamic(self) -> bool:
        """Whether data decides the shape of any tensor."""
        return any(node.is_dynamic for node in self.graph.nodes)

    @property
    def copied_bytes(self) -> int:
        """The bytes copied between backends in one run."""
        return sum(step.source.tensor.info.nbytes for step in self.steps if isinstance(step, Copy))

    @property
    def converted_bytes(self) -> int:
        """The bytes written in one run by the transposes and casts that the host added."""
        added = [layer.node for layer in self.layers if layer.is_conversion and not layer.is_view]
        return sum(node.output.info.nbytes for node in added)

    def slot(self, tensor: Tensor, backend: str) -> Slot:
        """The slot through which a backend reads or writes a tensor."""
        route = self.routes[tensor]
        return route.reads[backend].slot if backend in route.reads else route.home
