"""An `Examiner` in a child process, so that a plugin's crash or hang costs one case.

The child is a new interpreter, since device drivers do not survive a fork. Only plugin objects,
which cannot be sent to one, make it a fork of this process.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import IO, Any, Final, NoReturn

from nnplug.conformance.cases import CaseFailedError, Kind
from nnplug.conformance.request import Request
from nnplug.conformance.service import CheckService
from nnplug.plugins.backend import PLUGIN_FAULTS
from nnplug_spec import BackendUnavailableError, Error

# The child must find the very packages that this process would.
_CHILD: Final = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _main; _main()"
_PATIENCE: Final = 60.0
_MOST_EXCUSED: Final = 20
"""How many timeouts a starved child may take at most."""
_LAST_WORDS: Final = 6
_PULSE: Final = (False, None)
_PULSE_SECONDS: Final = 0.05


class Worker:
    """Calls an examiner's methods. After a crash or a hang, the next call starts a new child."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._timeout = request.timeout
        # Compiled artefacts from before the plugin's last edit must not hide a fault.
        self._folder = tempfile.TemporaryDirectory(prefix="nnplug-check-")
        self._child: _Child | None = None

    def call(self, method: str, *arguments: object) -> Any:
        """Return a method's result. Raises `CaseFailedError` if the child dies or hangs."""
        patience = max(self._timeout, _PATIENCE)
        try:
            if self._child is None:
                self._child = _Child(self._request, Path(self._folder.name))
                self._child.receive(patience)
            self._child.send((method, arguments))
            # Drawing cases is the kit's own work, and a short timeout is not meant for it.
            return self._child.receive(self._timeout if method in ("run", "close") else patience)
        except BaseException:
            self.restart()
            raise

    def restart(self) -> None:
        """End the child at once, with whatever damage a case has done in it."""
        child, self._child = self._child, None
        if child is not None:
            child.kill()

    def finish(self) -> None:
        """Have the child close the backend and exit. Raises `CaseFailedError` if it cannot."""
        if (child := self._child) is not None:
            self.call("close")
            try:
                child.await_exit(self._timeout)
            finally:
                self.restart()

    def close(self) -> None:
        """End the child and remove its files."""
        self.restart()
        self._folder.cleanup()


class _Child:
    def __init__(self, request: Request, folder: Path) -> None:
        self._log = folder / "output.txt"
        self._answers: queue.SimpleQueue[tuple[bool, Any] | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | _Fork
        with self._log.open("wb") as log:
            if all(isinstance(plugin, str) for plugin in request.plugins):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _CHILD, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
                self.send((request, folder))
            else:
                self._process = _Fork(request, folder, log)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # If the child is dead, `receive` says how it died.
            _write(self._process.stdin, message)

    def receive(self, timeout: float) -> Any:
        while (answer := self._next(timeout)) == _PULSE:
            pass
        if answer is None:
            raise self._died(self._process.wait())
        succeeded, value = answer
        if not succeeded:
            raise value
        return value

    def await_exit(self, timeout: float) -> None:
        self._next(timeout)
        if status := self._process.wait():
            raise self._died(status)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._listener.join(1)
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()

    def _next(self, timeout: float) -> tuple[bool, Any] | None:
        """Wait for a message. Time that the child spent waiting for a core is not counted."""
        start, starved = time.monotonic(), _starved_seconds(self._process.pid)
        left = timeout
        while left > 0:
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=max(left, _PULSE_SECONDS))
            excused = max(_starved_seconds(self._process.pid) - starved, 0)
            left = min(timeout + excused, _MOST_EXCUSED * timeout) - (time.monotonic() - start)
        raise self._hung(timeout)

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as answers, contextlib.suppress(EOFError, pickle.PickleError):
            while True:
                self._answers.put(pickle.load(answers))
        self._answers.put(None)

    def _hung(self, timeout: float) -> CaseFailedError:
        if os.name == "posix":  # On this signal the child writes where it is, and ends.
            self._process.send_signal(signal.SIGTERM)
            self._listener.join(1)
        message = f"it made no progress for {timeout:g} s. If it is only slow, raise the timeout"
        return CaseFailedError(Kind.HANG, message + self._last_words())

    def _died(self, status: int) -> CaseFailedError:
        is_signal = -status in set(signal.Signals)
        how = (
            f"crashed with {signal.Signals(-status).name}" if is_signal else f"exited with {status}"
        )
        return CaseFailedError(Kind.CRASH, f"the process {how}{self._last_words()}")

    def _last_words(self) -> str:
        """The innermost frames of the stack that the child dumped, or else its last output."""
        output = self._log.read_text(errors="replace")
        before, dumped, stack = output.rpartition("Current thread")
        frames = (
            [line for line in stack.splitlines() if line.startswith('  File "')] if dumped else []
        )
        printed = (before if dumped else output).partition("Fatal Python error")[0]
        lines = printed.partition("Thread 0x")[0].strip().splitlines()[-_LAST_WORDS:] + frames[:3]
        return "".join(f"\n{line.strip()}" for line in lines)


class _Fork:
    """A forked child, with as much of `Popen` as is needed."""

    def __init__(self, request: Request, folder: Path, log: IO[bytes]) -> None:
        if not hasattr(os, "fork"):
            raise Error('this system cannot fork. Give the plugin as text: "module:attribute".')
        calls, answers = os.pipe(), os.pipe()
        self._status: int | None = None
        # The child must never collect this process's garbage: an engine's session, say, would wait
        # for ever for threads that a fork does not have.
        gc.freeze()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(calls[1])
            os.close(answers[0])
            _serve_forked(request, folder, calls[0], answers[1], log.fileno())
        gc.unfreeze()
        os.close(calls[0])
        os.close(answers[1])
        self.stdin, self.stdout = os.fdopen(calls[1], "wb"), os.fdopen(answers[0], "rb")

    def send_signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def _starved_seconds(pid: int) -> float:
    """How long a process has been ready to run with no core free, where the system says."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) * 1e-9
    except (OSError, IndexError, ValueError):
        return 0.0


def _serve_forked(request: Request, folder: Path, calls: int, answers: int, log: int) -> NoReturn:
    status = 1
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        _serve(request, folder, os.fdopen(calls, "rb"), os.fdopen(answers, "wb"))
        status = 0
    finally:
        os._exit(status)  # The parent's exit handlers are not this process's to run.


def _main() -> None:
    """In a new interpreter: keep the pipes private, so that a plugin may print what it likes."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    request, folder = pickle.load(calls)
    # The pipe stays open until the process ends, so that the parent sees a hang at exit.
    _serve(request, folder, calls, os.fdopen(answers, "wb", closefd=False))


def _serve(request: Request, folder: Path, calls: IO[bytes], answers: IO[bytes]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    faulthandler.enable(2)
    if os.name == "posix":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.register(signal.SIGTERM, 2, chain=True)
    last = time.monotonic()

    def heartbeat() -> None:
        nonlocal last
        if time.monotonic() - last > _PULSE_SECONDS:
            last = time.monotonic()
            _write(answers, _PULSE)

    try:
        service = CheckService(request, folder / "cache", heartbeat)
    except PLUGIN_FAULTS as error:
        _write(answers, (False, _sendable(error)))
        return
    _write(answers, (True, None))
    method = None
    while method != "close":
        try:
            method, arguments = pickle.load(calls)
        except EOFError:
            return
        try:
            answer = True, getattr(service, method)(*arguments)
        except PLUGIN_FAULTS as error:
            answer = False, _sendable(error)
        _write(answers, answer)


def _sendable(error: BaseException) -> Exception:
    """Our own errors travel as they are. Unpickling a plugin's would import the plugin."""
    if isinstance(error, Error) and type(error).__module__.startswith(("nnplug.", "nnplug_spec.")):
        return error
    if isinstance(error, Error):
        is_absent = isinstance(error, BackendUnavailableError)
        return (BackendUnavailableError if is_absent else Error)(str(error))
    return RuntimeError("".join(traceback.format_exception(error)))


def _write(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
