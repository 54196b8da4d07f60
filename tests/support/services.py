"""A service for workers, with a method for each thing that a plugin might do to one."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import time

import attrs

import nnplug
import nnplug_spec as spec
from nnplug.isolation import serving


@attrs.frozen
class Note:
    text: str


class DriverError(spec.BackendUnavailableError):
    pass


class Service:
    MESSAGE_TYPES = (Note,)

    def echo(self, *values):
        print("a driver's chatter")
        os.write(1, b"\xff" * 100_000)
        return values

    def trigger(self, number):
        serving.note_writer(f"job {number}")()
        [self.pid, lambda: time.sleep(0.2), self.abort, lambda: self.fail("backend")][number]()

    def pid(self):
        return os.getpid()

    def start_a_helper(self):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid

    def abort(self):
        print("driver: giving up")
        os.kill(os.getpid(), signal.SIGABRT)

    def hang_holding_the_gil(self, announce=None):
        if announce:
            os.mkdir(announce)  # noqa: PTH102
        ctypes.PyDLL(None).sleep(600)

    def work_with_heartbeats(self, seconds):
        for _ in range(int(10 * seconds)):
            serving.heartbeat()
            time.sleep(0.1)

    def fail_at_exit(self):
        atexit.register(os._exit, 3)

    def fail(self, kind):
        raise {
            "backend": nnplug.BackendError("it broke", "Acme", call="execute"),
            "own class": DriverError("plug it in"),
            "bug": KeyError("lost"),
        }[kind]

    def write(self, data):
        serving._channel.write([data])
