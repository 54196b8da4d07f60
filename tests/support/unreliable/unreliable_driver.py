"""A plugin for API 1.0 whose ReLU fails in the way that its first element asks for."""

import ctypes
import os
import resource
import signal

import numpy as np

import nnplug_spec as spec

backend = spec.ArrayBackend()


def _die(number):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)


FAULTS = {
    101: lambda: _die(signal.SIGSEGV),
    102: lambda: _die(signal.SIGABRT),
    103: lambda: _die(signal.SIGKILL),
    104: lambda: os._exit(7),
    105: lambda: 1 / 0,
    106: lambda: ctypes.PyDLL(None).sleep(600),  # It keeps the GIL.
}


@backend.implements(spec.FullyConnected)
def dense(layer, x, weights, bias):
    return x @ weights.T + bias


@backend.implements(spec.Activation, function=spec.ActivationFunction.RELU)
def relu(layer, x):
    os.write(1, b"driver: \xff ready\n")
    FAULTS.get(x.flat[0], int)()
    return np.maximum(x, 0)
