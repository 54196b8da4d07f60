"""Where each tensor lies, and how it reaches its readers."""

from collections.abc import Mapping, Sequence

from attrs import frozen

from nnplug_spec import EdgeStrategy, FactoryId, MemorySource, Node, Tensor


@frozen(eq=False)
class Slot:
    """One tensor in one factory's memory. Each execution context has a handle for it."""

    tensor: Tensor
    factory: FactoryId
    backend: str
    """The backend that it is made for, and that makes a Legacy handle."""


@frozen
class Read:
    """How one backend gets at a tensor."""

    nodes: Sequence[Node]
    slot: Slot
    strategy: EdgeStrategy
    source: MemorySource = MemorySource.UNDEFINED
    """The form in which an export travels."""


@frozen
class Route:
    """Where a tensor is written, and how each backend that reads it does so."""

    producer: Node | None
    home: Slot
    """The slot that the producer, or for an input the caller, writes."""
    reads: Mapping[str, Read]
    """By backend id."""

    @property
    def slots(self) -> list[Slot]:
        """Each slot of the tensor, `home` first."""
        return list(dict.fromkeys([self.home, *(read.slot for read in self.reads.values())]))

    def users(self, slot: Slot) -> list[Node]:
        """The nodes that write or read the tensor through this slot."""
        writers = [self.producer] if self.producer and slot is self.home else []
        return writers + [
            n for read in self.reads.values() if read.slot is slot for n in read.nodes
        ]

    @property
    def copies(self) -> list[Slot]:
        """The slots that are filled by copying from `home`."""
        reads = self.reads.values()
        return list({r.slot: None for r in reads if r.strategy is EdgeStrategy.COPY_TO_TARGET})


@frozen
class End:
    """An input or output of the network. Its slot's factory is the fallback."""

    name: str
    tensor: Tensor
    slot: Slot | None
    """None if no layer reads this input, or writes this output."""
    importers: tuple[FactoryId, ...] = ()
    """The factories that may import the caller's buffer, for the slot and all views of it."""
    obstacle: str = ""
    """Why there are none."""
    is_resident: bool = False
    """Whether it lasts from run to run in the context's own memory. Such an input is filled only
    when it is given, and such an output is its input's bytes."""
