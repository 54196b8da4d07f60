"""Names that a graph does not have yet."""

from collections.abc import Iterable

from nnplug_spec import Node, Tensor


class Names:
    """Hands out names that differ from those of some layers or tensors, and from each other."""

    def __init__(self, taken: Iterable[Node | Tensor]) -> None:
        self._repeats = dict.fromkeys((each.name for each in taken), 0)

    def fresh(self, wish: str) -> str:
        """Return `wish`, with a number added if it is taken."""
        name = wish
        while name in self._repeats:
            self._repeats[wish] += 1
            name = f"{wish}#{self._repeats[wish]}"
        self._repeats[name] = 0
        return name
