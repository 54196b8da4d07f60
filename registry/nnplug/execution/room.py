"""Sharing a device's memory among the plans of a runtime, and telling when it has run out."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Self

from nnplug.errors import BackendError
from nnplug.execution.weights import SharedWeights
from nnplug.plan.arenas import Budget
from nnplug.plugins.backend import Backend


class SessionsHoldMemoryError(BackendError):
    """There is no room, and waiting could not help, since a session keeps its context."""

    @classmethod
    def of(cls, error: BackendError) -> Self:
        """Add the remedy to an allocation's error."""
        problem = f"{error.problem}. Open sessions hold some of that memory: close or reset one"
        return cls(problem, *error.args[1:])


def is_out_of_memory(error: BackendError) -> bool:
    """Whether the same call might succeed once memory is freed. An allocator may raise anything."""
    is_allocation = (error.call or "").startswith(("allocating", "storing a constant"))
    return is_allocation or isinstance(error.__cause__, MemoryError)


def reserve_working(
    budgets: Sequence[Budget], backends: Sequence[Backend], cleanup: contextlib.ExitStack
) -> None:
    """Count one context's working memory against its factories, until `cleanup` closes."""
    for budget in budgets:
        _reserve(budget, backends, budget.working, cleanup)


def reserve_weights(
    budgets: Sequence[Budget], backends: Sequence[Backend], weights: SharedWeights, user: object
) -> None:
    """Count a plan's weights. A constant that another plan of the network holds counts once."""
    for budget in budgets:
        for key, size in budget.weights.items():
            reserve = functools.partial(_reserve, budget, backends, size)
            weights.get(user, ("reserved", budget.factory, key), reserve)


def _reserve(
    budget: Budget, backends: Sequence[Backend], size: int, cleanup: contextlib.ExitStack
) -> None:
    backend = next(backend for backend in backends if backend.id == budget.backend)
    # A list of sizes, since appending and removing need no lock.
    reserved = backend.reserved.setdefault(budget.factory, [])
    reserved.append(size)
    if (used := sum(reserved)) > budget.total:
        reserved.remove(size)
        with backend.guard(f"allocating {size} bytes of {budget.factory}"):
            raise MemoryError(f"{used - size:,} of its {budget.total:,} bytes are in use")
    cleanup.callback(reserved.remove, size)
