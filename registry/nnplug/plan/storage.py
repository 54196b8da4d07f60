"""Which slots are the same bytes."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from attrs import frozen

from nnplug.plan.routes import Slot
from nnplug_spec import MemorySource, Shape


@frozen
class Alias:
    """All of the parent, read as another tensor: a Reshape, or a layer that works in place."""

    parent: Slot


@frozen
class SubTensor:
    """A box inside the parent: a Splitter's output, or a Concat's input."""

    parent: Slot
    origin: Shape


@frozen
class Import:
    """The parent's bytes, seen through another factory. Such a slot has no children."""

    parent: Slot
    source: MemorySource

    @property
    def is_on_host(self) -> bool:
        """Whether the bytes are shared as host memory, which is what mapping hands over."""
        return self.source is MemorySource.MALLOC


Link: TypeAlias = Alias | SubTensor | Import


class Storage:
    """A forest of slots. Only a root has memory of its own."""

    def __init__(self) -> None:
        self.links: dict[Slot, Link] = {}
        self._children: dict[Slot, list[Slot]] = {}

    def link(self, slot: Slot, link: Link) -> None:
        """Make a root the child of another slot, whose bytes it then uses."""
        self.links[slot] = link
        self._children.setdefault(link.parent, []).append(slot)

    def with_links(self, links: Mapping[Slot, Link]) -> "Storage":
        """Return a copy in which these roots are also children of other slots."""
        storage = Storage()
        for slot, link in {**self.links, **links}.items():
            storage.link(slot, link)
        return storage

    def children(self, slot: Slot) -> list[Slot]:
        """The slots whose parent is this one."""
        return self._children.get(slot, [])

    def ancestry(self, slot: Slot) -> Iterator[Link]:
        """The links from this slot up to its root."""
        while link := self.links.get(slot):
            yield link
            slot = link.parent

    def root(self, slot: Slot) -> Slot:
        """The slot that has the memory."""
        while link := self.links.get(slot):
            slot = link.parent
        return slot

    def is_whole(self, slot: Slot) -> bool:
        """Whether the slot is all of its root, in the root's own factory."""
        return all(isinstance(link, Alias) for link in self.ancestry(slot))

    def family(self, slot: Slot) -> list[Slot]:
        """The slot and all below it, parents first."""
        found = [slot]
        for member in found:
            found += self.children(member)
        return found

    def make_root(self, slot: Slot) -> None:
        """Make a slot that covers all of its root the new root of that tree."""
        path = [slot, *(link.parent for link in self.ancestry(slot))]
        for child, parent in itertools.pairwise(path):
            del self.links[child]
            self._children[parent].remove(child)
        for child, parent in itertools.pairwise(path):
            self.link(parent, Alias(child))
