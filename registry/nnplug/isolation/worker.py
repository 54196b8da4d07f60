"""The host's side: starting a worker, calling it with a timeout, and saying how it failed."""

import contextlib
import gc
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, TypeAlias

from nnplug.errors import BackendError
from nnplug.graphs.stored import StoredFormError
from nnplug.isolation import serving
from nnplug.isolation.messages import DONE, TRIGGER, Channel
from nnplug_spec import BackendUnavailableError, Error

# A local worker takes the host's `sys.path`, so that both find the same packages.
_BOOTSTRAP: Final = "import sys; sys.path[:] = sys.argv[1:]; import nnplug.isolation.__main__"
_POLL_SECONDS: Final = 0.05
_MAX_TIMEOUTS_WHILE_STARVED: Final = 20
_LOG_TAIL_BYTES: Final = 1 << 20
_LINES_SHOWN: Final = 6
_FRAMES_SHOWN: Final = 3
_FATAL_ERRORS: Final = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
"""`faulthandler`'s words. A command such as ssh does not pass on the signal that ended Python."""

_Reply: TypeAlias = Callable[..., tuple[object, ...]]


class WorkerError(Error):
    """A worker crashed, hung or broke the protocol."""

    def __init__(
        self, reason: str, output: str = "", is_hang: bool = False, note: str = ""
    ) -> None:
        super().__init__(f"the worker {reason}{output}")
        self.reason = reason
        """Such as `crashed with SIGSEGV`."""
        self.output = output
        """The last lines that it printed and its innermost frames, each after a newline."""
        self.is_hang = is_hang
        self.note = note
        """What it last said that it was doing, through `serving.note_writer`."""


class Worker:
    """Calls the methods of `service(*arguments)`, which lives in another process.

    The first call starts the process, and so does the next after a `WorkerError` or `close`.

    Args:
        service: A class that the worker can import.
        arguments: For its constructor.
        timeout: The seconds for which a call may go without a result or a `heartbeat`.
        command: What starts the worker's Python. By default it is this one.
        fork: Fork this process instead, for arguments that cannot be sent. Device drivers that
            are already open do not survive a fork.
    """

    def __init__(
        self,
        service: type,
        *arguments: object,
        timeout: float,
        command: Sequence[str] | None = None,
        fork: bool = False,
    ) -> None:
        self.timeout = timeout
        self.startup_timeout = max(timeout, 60.0)
        """Starting Python is slow, and a short timeout is not meant for it."""
        self.answer: _Reply | None = None
        """Answers what the service asks with `serving.ask`."""
        self._service, self._arguments = service, arguments
        self._command, self._fork = command, fork
        self._connection: _Connection | None = None

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Return a method's result, or raise its error. The worker ends if the call raises."""
        try:
            connection = self._connection or self._start()
            return connection.call([(method, *arguments)], timeout or self.timeout, self.answer)
        except BaseException:
            self.close()
            raise

    def trigger(self, number: int) -> None:
        """Call the service's `trigger(number)`, much more quickly. The worker must be running."""
        assert self._connection is not None
        try:
            self._connection.trigger(number, self.timeout, self.answer)
        except BaseException:
            self.close()
            raise

    @property
    def is_running(self) -> bool:
        """False if the next call would start a new process."""
        return self._connection is not None

    def finish(self) -> None:
        """Let the worker exit as a program does. Raises `WorkerError` if that fails."""
        with contextlib.closing(self):
            if self._connection:
                self._connection.call([()], self.timeout, exits=True)

    def close(self) -> None:
        """Kill the worker, and whatever it started."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _start(self) -> "_Connection":
        service, arguments = self._service, self._arguments
        types = getattr(service, "MESSAGE_TYPES", ())
        command = [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, sys.path)]
        if self._command:
            command = [*self._command, "-m", "nnplug.isolation"]

        def serve() -> None:
            channel = serving.connect()
            channel.types = types
            serving.serve(channel, lambda: service(*arguments))

        self._connection = _Connection(serve if self._fork else command, types, bool(self._command))
        opening = [(f"{service.__module__}:{service.__qualname__}",), arguments]
        self._connection.call([] if self._fork else opening, self.startup_timeout)
        return self._connection


class _Connection:
    """One worker process. A thread uses the pipes, so that the caller can always time out."""

    def __init__(
        self, start: Sequence[str] | Callable[[], None], types: Sequence[type], is_indirect: bool
    ) -> None:
        self._is_indirect = is_indirect
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | _Fork
        if callable(start):
            self._process = _Fork(start, self._log.fileno())
        else:
            pipe = subprocess.PIPE
            try:
                self._process = subprocess.Popen(start, stdin=pipe, stdout=pipe, stderr=self._log)
            except OSError as error:
                self._log.close()
                raise WorkerError(f"cannot be started with {start[0]}: {error.strerror}") from error
        self._channel = Channel(self._process.stdout, self._process.stdin, types)
        self._outbox: queue.SimpleQueue[list[bytes | memoryview] | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def trigger(self, number: int, timeout: float, reply: _Reply | None) -> None:
        """Use the pipes on this thread, unless the answer is slow or is not success."""
        reader = self._channel.reader
        with contextlib.suppress(BrokenPipeError):
            self._channel.writer.raw.write((TRIGGER + number).to_bytes(8))
        if self._channel.awaits(_POLL_SECONDS) and reader.peek(8) == DONE:
            reader.read(8)
        else:
            self.call([], timeout, reply)

    def call(
        self,
        messages: list[tuple[object, ...]],
        timeout: float,
        reply: _Reply | None = None,
        exits: bool = False,
    ) -> Any:
        self._outbox.put([piece for each in messages for piece in self._channel.encode(*each)])
        while True:
            match answer := self._next(timeout):
                case ("question", *question) if reply:
                    self._outbox.put(self._channel.encode(*reply(*question)))
                case _ if answer != ("heartbeat",):
                    break
        match answer:
            case 0 if not messages:
                return None
            case ("result", value):
                return value
            case ("error", "BackendError", str(), str(), _, _, _):
                raise BackendError(*answer[2:])
            case ("error", "BackendUnavailableError", str(message)):
                raise BackendUnavailableError(message)
            case ("error", "Error" | "bug" as kind, str(message)):
                raise (Error if kind == "Error" else RuntimeError)(message)
            case None if exits and not self._process.wait():
                return None
            case None:
                raise self._failure(_describe_exit(self._process.wait()))
        problem = answer if isinstance(answer, Exception) else "it sent an unknown message"
        raise self._failure(f"broke the protocol: {problem}")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return  # A fork of the host must leave the host's worker alone.
        self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        # On this the worker's watchdog kills all that is left, on this machine or another.
        self._channel.writer.raw.close()
        self._thread.join(1)
        self._log.close()

    def _exchange(self) -> None:
        with self._channel.reader, contextlib.suppress(EOFError, OSError, ValueError):
            try:
                self._channel.await_greeting()
                while (pieces := self._outbox.get()) is not None:
                    self._channel.write(pieces)
                    while (answer := self._channel.receive()) == ("heartbeat",):
                        self._inbox.put(answer)
                    self._inbox.put(() if answer is None else answer)
            except (StoredFormError, MemoryError) as error:
                self._inbox.put(error)

    def _next(self, timeout: float) -> Any:
        """Return the next answer, or None if the process has ended."""
        tasks = self._process.pid, self._thread.native_id
        start, starved = time.monotonic(), sum(map(_starved_seconds, tasks))
        allowed, most = timeout, _MAX_TIMEOUTS_WHILE_STARVED * timeout
        # Linux counts a wait for a core only once it is over, so the thread's state matters too.
        while (waited := time.monotonic() - start) < allowed or (
            waited < most and (_is_runnable(self._thread.native_id) or not self._inbox.empty())
        ):
            has_ended = self._process.poll() is not None
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=_POLL_SECONDS)
            if has_ended:
                return None
            # On a busy machine, time that either side spent waiting for a core does not count.
            allowed = min(timeout + max(sum(map(_starved_seconds, tasks)) - starved, 0), most)
        if not self._is_indirect:  # Else the signal would end a command such as ssh.
            self._process.send_signal(signal.SIGTERM)  # The worker then prints its stack, and ends.
            self._thread.join(1)
        raise self._failure(f"made no progress for {timeout:g} s", is_hang=True)

    def _failure(self, reason: str, is_hang: bool = False) -> WorkerError:
        """Hang up, so that the watchdog prints the worker's note, and read what was printed."""
        self._outbox.put(None)
        self._channel.writer.raw.close()
        self._thread.join(1)
        if self._is_indirect and isinstance(self._process, subprocess.Popen):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # It may still be passing on the worker's stderr.
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        output = self._log.read().decode(errors="replace")
        output, _, note = output.partition(serving.NOTE_MARKER)
        fatal = re.search(f"^Fatal Python error: ({'|'.join(_FATAL_ERRORS)})", output, re.MULTILINE)
        if fatal and reason.startswith("ended"):
            reason = f"crashed with {_FATAL_ERRORS[fatal[1]]}"
        # These markers are those of the stack that `faulthandler` prints.
        printed, _, stack = output.partition("Current thread")
        printed = printed.partition("Fatal Python error")[0].partition("Thread 0x")[0]
        frames = [line for line in stack.splitlines() if line.startswith('  File "')]
        lines = printed.strip().splitlines()[-_LINES_SHOWN:] + frames[:_FRAMES_SHOWN]
        if re.search("No module named '?nnplug", printed):
            lines.append("Install this release of nnplug, and the plugin, for that Python.")
        shown = "".join(f"\n{line.strip()}" for line in lines)
        return WorkerError(reason, shown, is_hang, note.partition("\n")[0])


class _Fork:
    """A fork of this process that runs a function, with the parts of `Popen` that are needed."""

    def __init__(self, function: Callable[[], None], log: int) -> None:
        calls, answers = os.pipe(), os.pipe()
        self._status: int | None = None
        # The child must not collect this process's garbage: an engine's session, for one, would
        # wait for ever for threads that a fork does not have.
        gc.freeze()
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                for standard, descriptor in enumerate((calls[0], answers[1], log)):
                    os.dup2(descriptor, standard)
                for descriptor in (*calls, *answers):
                    os.close(descriptor)
                function()
                status = 0
            finally:
                os._exit(status)  # Skips the parent's exit handlers.
        gc.unfreeze()
        os.close(calls[0])
        os.close(answers[1])
        self.stdin, self.stdout = os.fdopen(calls[1], "wb"), os.fdopen(answers[0], "rb")

    def send_signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def poll(self) -> Any:
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> Any:
        if self._status is None and (ended := os.waitpid(self.pid, flags))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status


def _describe_exit(status: int) -> str:
    if -status in set(signal.Signals):
        return f"crashed with {signal.Signals(-status).name}"
    return f"ended the process with status {status}"


def _is_runnable(task: int | None) -> bool:
    try:
        return Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[0] == "R"
    except (OSError, IndexError):
        return False


def _starved_seconds(task: int | None) -> float:
    """How long a thread has been ready to run with no core free. Only Linux says."""
    try:
        return int(Path(f"/proc/{task}/schedstat").read_text().split()[1]) * 1e-9
    except (OSError, IndexError, ValueError):
        return 0.0
