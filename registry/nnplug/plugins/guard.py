"""The guard around each call into a plugin, which names it in whatever goes wrong."""

import signal
import traceback
from types import TracebackType
from typing import TypeGuard, TypeVar

from attrs import frozen

from nnplug.errors import BackendError
from nnplug_spec import Error, Node

_T = TypeVar("_T")


def is_fault(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether to wrap this in a `BackendError`: it is not one already, nor an interrupt."""
    return error is not None and not isinstance(error, BackendError) and not is_interrupt(error)


def raise_if_interrupt(error: BaseException) -> None:
    """Re-raise an interrupt. Call this first in any `except BaseException` around a plugin."""
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """Whether the program is being stopped: by Ctrl-C, or by a signal handler that exits."""
    if isinstance(error, Exception):
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_interrupt, error.exceptions))
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in codes for frame in frames)


def describe(error: BaseException) -> str:
    """Put an exception in words. Our own errors need no class name."""
    try:
        text = f"it called exit({error.code!r})" if isinstance(error, SystemExit) else str(error)
    except Exception:
        return f"{type(error).__name__}, whose message cannot be shown"
    if isinstance(error, Error | SystemExit):
        return text
    return f"{type(error).__name__}: {text}".strip(": ")


def expect(value: object, kind: type[_T]) -> _T:
    """Return what a plugin returned, if it is of the type that the contract asks for."""
    if not isinstance(value, kind):
        raise Error(f"it gave {value!r:.80}, not an instance of {kind.__name__}")
    return value


@frozen
class Guard:
    """A `with` block that turns whatever a plugin raises into an error that names it."""

    backend: str
    provider: str | None
    call: str
    node: Node | None = None

    def blame(self, error: BaseException) -> BackendError:
        """Return a `BackendError` for `error`, which names the plugin, the call and the layer."""
        layer = str(self.node) if self.node else None
        return BackendError(describe(error), self.backend, self.provider, self.call, layer)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if is_fault(error):
            raise self.blame(error) from error
