"""One engine in a process of its own, so that its threads, memory and caches are its own too."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import engines
import numpy as np


class WorkerError(Exception):
    """The engine is missing, or it failed."""


class Worker:
    """The parent's end. Requests and replies are lines of JSON."""

    def __init__(self, engine, threads, environment):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [engine.python, __file__, engine.function, str(threads), json.dumps(engine.given)]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | environment,
                text=True,
            )
        except OSError as error:
            raise WorkerError(str(error)) from error

    def ask(self, request, **arguments):
        """Call a method of `Server`."""
        try:
            print(json.dumps([request, arguments]), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            status = self._process.wait()
            self._log.seek(0)
            raise WorkerError([f"exit status {status}", *self._log][-1].strip()) from None

    def close(self):
        self._process.communicate()
        self._log.close()


class Server:
    """The engine's end."""

    def __init__(self, function, threads, given):
        module, _, name = function.rpartition(".")
        engine = getattr(importlib.import_module(module or "engines"), name)
        self._distribution, self._load = engine(threads, **given)

    def version(self):
        try:
            return metadata.version(self._distribution)
        except metadata.PackageNotFoundError:
            return "unknown"

    def load(self, model, inputs, outputs):
        """Return the seconds to the first result, and save that."""
        self._inputs = dict(np.load(inputs))
        start = time.perf_counter()
        self._run = self._load(model, self._inputs)
        results = self._run(self._inputs)
        seconds = time.perf_counter() - start
        np.savez(outputs, **results)
        return seconds

    def time(self, seconds):
        # The other engines have had the caches and the clocks since the last turn.
        warming = engines.time_calls(self._run, self._inputs, seconds / 4)
        if warming[0] > 2 * seconds:
            return warming
        return engines.time_calls(self._run, self._inputs, seconds)

    def peak_bytes(self):
        """Return the most resident memory so far. Unlike getrusage, this ignores the parent's."""
        status = Path("/proc/self/status")
        lines = status.read_text().splitlines() if status.exists() else []
        return next((int(line.split()[1]) << 10 for line in lines if "VmHWM" in line), None)


def serve(function, threads, given):
    # Libraries print, so replies get a descriptor to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server(function, int(threads), json.loads(given))
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(getattr(server, request)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
