"""The worker's side: it makes the service, and answers the host's calls one at a time."""

import faulthandler
import functools
import mmap
import os
import pkgutil
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Final

from nnplug.errors import BackendError
from nnplug.isolation.messages import DONE, Channel
from nnplug.output.wording import shortened
from nnplug.plugins.guard import raise_if_interrupt
from nnplug_spec import BackendUnavailableError, Error

NOTE_MARKER: Final = "\nnnplug worker was at: "

_HEARTBEAT_SECONDS: Final = 0.05
_NOTE_BYTES: Final = 256

_channel: Channel | None = None
_speaking = threading.Lock()
_is_host_waiting = False
_last_heartbeat = 0.0
_note: mmap.mmap
"""What the worker is doing. The watchdog shares it, and prints it when the worker is lost."""


def heartbeat() -> None:
    """Restart the host's timeout, during a long call. Outside a worker it does nothing."""
    global _last_heartbeat
    if _channel and time.monotonic() - _last_heartbeat > _HEARTBEAT_SECONDS:
        _last_heartbeat = time.monotonic()
        with _speaking:
            _channel.write(_channel.encode("heartbeat"))


def ask(*question: object) -> Any:
    """Return the host's answer, on any thread. Between the host's calls there is none."""
    with _speaking:
        if not (_channel and _is_host_waiting):
            return None
        _channel.write(_channel.encode("question", *question))
        return _channel.receive()


def note_writer(text: str) -> Callable[[], None]:
    """Return a quick call that makes this text the `note` of a `WorkerError` in the same call."""
    data = shortened(" ".join(text.split()), _NOTE_BYTES // 4).encode(errors="replace")
    return functools.partial(_note.__setitem__, slice(len(data) + 1), data + b"\0")


def main() -> None:
    """Serve from a new interpreter. The host first names the service, then sends its arguments."""
    channel = connect()
    service = pkgutil.resolve_name(*channel.receive())
    channel.types = getattr(service, "MESSAGE_TYPES", ())
    serve(channel, lambda: service(*channel.receive()))


def connect() -> Channel:
    """Take over the standard input and output. What a plugin or a driver prints goes to stderr."""
    global _channel, _note
    _note = mmap.mmap(-1, _NOTE_BYTES)
    calls, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    # A fork inherits the host's handlers, and those that LLVM installs swallow these signals.
    faulthandler.disable()
    for name in ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    faulthandler.enable(2)
    if os.name == "posix":
        # A session of its own keeps Ctrl-C for the host, and groups what the plugin starts.
        if os.getpgrp() != os.getpid():
            os.setsid()
        _start_watchdog(calls, answers)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.register(signal.SIGTERM, 2, chain=True)
    # The pipe stays open until the process ends, so that the host notices a hang at exit.
    _channel = Channel(os.fdopen(calls, "rb"), os.fdopen(answers, "wb", closefd=False))
    _channel.greet()
    return _channel


def serve(channel: Channel, create: Callable[[], object]) -> None:
    """Answer calls until the host says to exit."""
    services: list[Any] = []
    _answer(channel, lambda: services.append(create()))
    while (message := channel.receive()) != ():
        if isinstance(message, int):
            _answer(channel, services[0].trigger, message, is_trigger=True)
            channel.awaits(0)  # The next often follows at once.
        else:
            _answer(channel, getattr(services[0], message[0]), *message[1:])


def _answer(
    channel: Channel, function: Callable[..., object], *arguments: Any, is_trigger: bool = False
) -> None:
    global _is_host_waiting
    _is_host_waiting = True
    try:
        result = function(*arguments)
        answer: Sequence[bytes | memoryview] = (
            [DONE] if is_trigger else channel.encode("result", result)
        )
    except BaseException as error:
        raise_if_interrupt(error)
        answer = channel.encode("error", *_describe(error))
    _note[0] = 0
    with _speaking:
        _is_host_waiting = False
        channel.write(answer)


def _describe(error: BaseException) -> tuple[object, ...]:
    """Name the nearest class that the host knows. A plugin's own would need its import there."""
    if isinstance(error, BackendError) and isinstance(error.__cause__, BackendUnavailableError):
        error = error.__cause__  # The host names the call again, and must know of the absence.
    if isinstance(error, BackendError):
        return "BackendError", *error.args
    if isinstance(error, BackendUnavailableError):
        return "BackendUnavailableError", str(error)
    if isinstance(error, Error):
        return "Error", str(error)
    return "bug", "".join(traceback.format_exception(error))


def _start_watchdog(calls: int, answers: int) -> None:
    """Print the note and kill this process group, once the worker ends or the host hangs up.

    The watchdog is a process, because a thread could not run while a hung driver holds the GIL.
    """
    lifeline, _ = os.pipe()  # The worker holds the other end until it dies.
    if os.fork() == 0:
        try:
            # Holding the answers' pipe too lets the host wait for the note, by waiting for its end.
            for standard, descriptor in ((0, calls), (1, answers), (3, lifeline)):
                os.dup2(descriptor, standard)
            os.closerange(4, os.sysconf("SC_OPEN_MAX"))
            poll = select.poll()
            for descriptor in (0, 3):
                poll.register(descriptor, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
            poll.poll()
            if note := _note[:].partition(b"\0")[0]:
                os.write(2, b"%b%b\n" % (NOTE_MARKER.encode(), note))
        finally:
            os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
