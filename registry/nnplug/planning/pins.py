"""The backends that the caller demands for some layers."""

import re
from collections.abc import Iterable, Mapping

from nnplug.errors import PlanningError
from nnplug.passes.splitting import SPLITTABLE, split
from nnplug.plugins.backend import Backend
from nnplug_spec import LAYER_TYPES, Graph, Node
from nnplug_spec.errors import did_you_mean


class Pins:
    """Each pin is a layer's name, a layer type, or the name of one of the model's operators."""

    def __init__(self, graph: Graph, pins: Mapping[str, Backend]) -> None:
        self._by_name: dict[str, Backend] = {}
        self._by_type: dict[str, Backend] = {}
        names = {node.name for node in graph.nodes}
        types = {layer.__name__ for layer in LAYER_TYPES} | {node.type for node in graph.nodes}
        for key, backend in pins.items():
            if key in names:
                self._by_name[key] = backend
            if key.lower() in map(str.lower, types):
                self._by_type[key.lower()] = backend
            elif key not in names:
                meant = [node.name for node in graph.nodes if node.origin == key]
                if not (meant := meant or _parts_named(graph, key) or _owned(graph, key)):
                    raise PlanningError(
                        f'the pin "{key}" is neither a layer\'s name nor a layer type.'
                        f"{did_you_mean(key, names | types)} `nnplug explain` lists both."
                    )
                self._by_name = dict.fromkeys(meant, backend) | self._by_name

    def __bool__(self) -> bool:
        return bool(self._by_name or self._by_type)

    def of(self, node: Node) -> Backend | None:
        """The backend that the caller demands for this node."""
        return self._by_name.get(node.name) or self.of_type(node)

    def of_type(self, node: Node) -> Backend | None:
        """The backend that the caller demands for every node of this one's type."""
        kinds = node.type, type(node.layer).__name__
        return next(filter(None, (self._by_type.get(kind.lower()) for kind in kinds)), None)

    def add(self, parts: Iterable[Node], backend: Backend) -> None:
        """Pin the parts of a pinned layer."""
        self._by_name |= {part.name: backend for part in parts}


def _owned(graph: Graph, key: str) -> list[str]:
    """The names of parts change between releases, so `operator/anything` means the operator."""
    origins = {node.origin for node in graph.nodes}
    owners = (name for name in origins if key.startswith((f"{name}/", f"{name}#")))
    operator = max(owners, key=len, default=None)
    return [node.name for node in graph.nodes if node.origin == operator]


def _parts_named(graph: Graph, key: str) -> list[str]:
    """Find what `operator/Softmax#2` means, where the operator's softmax is inside a layer."""
    if not (match := re.fullmatch(r"(.+)/(\w+)(#\d+)?", key)):
        return []
    wholes = (n for n in graph.nodes if n.origin == match[1] and isinstance(n.layer, SPLITTABLE))
    parts = [part for whole in wholes for part in split(whole, graph.producer) or ()]
    exact = [part.name for part in parts if part.name == key]
    return exact or [part.name for part in parts if part.type == match[2]]
