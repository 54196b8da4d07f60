"""Finding the neighbouring steps of a chain that can run side by side."""

from collections.abc import Iterator, Sequence

from attrs import frozen

_MOST_STEPS = 8
"""Each step is compared with all the others of its phase."""


@frozen
class Access:
    """The bytes from `start` to `end` of a buffer, which a step reads and perhaps writes."""

    buffer: int
    start: int
    end: int
    writes: bool

    def conflicts(self, other: "Access") -> bool:
        """Whether the order of the two matters."""
        return (
            (self.writes or other.writes)
            and self.buffer == other.buffer
            and max(self.start, other.start) < min(self.end, other.end)
        )


def phases(steps: Sequence[Sequence[Access]]) -> Iterator[range]:
    """Cut the steps wherever one conflicts with another since the last cut.

    This goes by bytes and not by tensors, since tensors take turns in the arena.
    """
    first = 0
    for index, own in enumerate(steps):
        earlier = (access for step in steps[first:index] for access in step)
        if index - first == _MOST_STEPS or any(a.conflicts(b) for a in earlier for b in own):
            yield range(first, index)
            first = index
    yield range(first, len(steps))
