"""The kinds of step that a run is made of."""

from typing import TypeAlias

from attrs import frozen

from nnplug.plan.routes import Slot
from nnplug_spec import Node


@frozen
class Execute:
    """Run a node's workload."""

    node: Node
    backend: str


@frozen
class Copy:
    """Copy a tensor into another backend's memory."""

    source: Slot
    target: Slot


@frozen
class Wait:
    """Wait until a backend has finished."""

    backend: str


@frozen
class Map:
    """Take a slot's bytes from its backend, because another is about to touch them."""

    slot: Slot


@frozen
class Unmap:
    """Return a mapped slot's bytes to its backend."""

    slot: Slot


Step: TypeAlias = Execute | Copy | Wait | Map | Unmap
