"""How a user learns what became of a compiled module: its networks, and the warnings."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nnplug.network import Network

_recorded: ContextVar[list[Network] | None] = ContextVar("recorded", default=None)


class FallbackWarning(UserWarning):
    """A graph runs in PyTorch and not on nnplug's backends. The message says why."""


class SlowParametersWarning(UserWarning):
    """Keeping a network up to date with a module's parameters is making its calls slow."""


def record_networks(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Network]:
    """Call a compiled module, or anything that calls one, and return the networks that ran.

    Each is listed once, in order of first use. Its `plan` is that of its last run.
    """
    recorded: list[Network] = []
    token = _recorded.set(recorded)
    try:
        function(*args, **kwargs)
    finally:
        _recorded.reset(token)
    return list(dict.fromkeys(recorded))


def record(network: Network) -> None:
    """Note that a network has run, if `record_networks` is asking."""
    if (recorded := _recorded.get()) is not None:
        recorded.append(network)
