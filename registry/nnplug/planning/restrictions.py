"""What a placement must respect, besides the caller's settings."""

from attrs import field, frozen

from nnplug.plugins.backend import Backend


@frozen
class Restrictions:
    """What earlier placements of the same graph have shown to be too large or too slow."""

    excluded: dict[str, dict[str, str]] = field(factory=dict)
    """By layer name: the ids of the backends that may not have it, with the reasons."""
    cuts: set[str] = field(factory=set)
    """The layers, by name, at which a partition must end and another begin."""
    favoured: dict[str, tuple[Backend, dict[str, str]]] = field(factory=dict)
    """By operator: the backend to ask first, and why each of those that it passes is slower."""

    @property
    def count(self) -> int:
        """How many there are."""
        return len(self.cuts) + sum(map(len, self.excluded.values()))

    def exclude(self, layer: str, backend: Backend, reason: str) -> None:
        """Keep a layer off a backend."""
        self.excluded.setdefault(layer, {}).setdefault(backend.id, reason)
