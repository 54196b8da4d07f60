"""The worker's side: it makes the service, and answers the host's calls one at a time."""

import faulthandler
import os
import pkgutil
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, Final

from nnplug.errors import BackendError
from nnplug.isolation.messages import Channel
from nnplug.plugins.guard import raise_if_interrupt
from nnplug_spec import BackendUnavailableError, Error

_HEARTBEAT_SECONDS: Final = 0.05

_channel: Channel | None = None
_last_heartbeat = 0.0


def heartbeat() -> None:
    """Restart the host's timeout, during a long call. Outside a worker it does nothing."""
    global _last_heartbeat
    if _channel and time.monotonic() - _last_heartbeat > _HEARTBEAT_SECONDS:
        _last_heartbeat = time.monotonic()
        _channel.write(_channel.encode("heartbeat"))


def main() -> None:
    """Serve from a new interpreter. The host first names the service, then sends its arguments."""
    channel = connect()
    service = pkgutil.resolve_name(*channel.receive())
    channel.types = getattr(service, "MESSAGE_TYPES", ())
    serve(channel, lambda: service(*channel.receive()))


def connect() -> Channel:
    """Take over the standard input and output. What a plugin or a driver prints goes to stderr."""
    global _channel
    calls, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    faulthandler.enable(2)
    if os.name == "posix":
        # A session of its own keeps Ctrl-C for the host, and groups what the plugin starts.
        if os.getpgrp() != os.getpid():
            os.setsid()
        _start_watchdog(calls)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.register(signal.SIGTERM, 2, chain=True)
    # The pipe stays open until the process ends, so that the host notices a hang at exit.
    _channel = Channel(os.fdopen(calls, "rb"), os.fdopen(answers, "wb", closefd=False))
    _channel.greet()
    return _channel


def serve(channel: Channel, create: Callable[[], object]) -> None:
    """Answer calls until the host says to exit."""
    services: list[object] = []
    _answer(channel, lambda: services.append(create()))
    while message := channel.receive():
        method, *arguments = message
        _answer(channel, getattr(services[0], method), *arguments)


def _answer(channel: Channel, function: Callable[..., object], *arguments: Any) -> None:
    try:
        answer = channel.encode("result", function(*arguments))
    except BaseException as error:
        raise_if_interrupt(error)
        answer = channel.encode("error", *_describe(error))
    channel.write(answer)


def _describe(error: BaseException) -> tuple[object, ...]:
    """Name the nearest class that the host knows. A plugin's own would need its import there."""
    if isinstance(error, BackendError):
        return "BackendError", *error.args
    if isinstance(error, BackendUnavailableError):
        return "BackendUnavailableError", str(error)
    if isinstance(error, Error):
        return "Error", str(error)
    return "bug", "".join(traceback.format_exception(error))


def _start_watchdog(calls: int) -> None:
    """Kill this process group when the host's end of the pipe closes, however the host ended.

    The watchdog is a process, because a thread could not run while a hung driver holds the GIL.
    """
    if os.fork() == 0:
        try:
            os.dup2(calls, 0)
            os.closerange(1, os.sysconf("SC_OPEN_MAX"))
            poll = select.poll()
            poll.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
            poll.poll()
        finally:
            os.killpg(0, signal.SIGKILL)
