"""A model for the unreliable plugin, and what a process holds."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec

FOLDER = Path(__file__).parent / "unreliable"
FAULTS = {
    101: "crashed with SIGSEGV",
    102: "crashed with SIGABRT",
    103: "crashed with SIGKILL",
    104: "status 7",
    105: "ZeroDivisionError",
    106: "made no progress",
}
HANG = 106


def model(width=4):
    """Two dense layers that change nothing, around a ReLU."""
    builder = spec.GraphBuilder()
    weights = builder.constant(np.eye(width, dtype=np.float32))
    bias = builder.constant(np.zeros(width, np.float32))
    x = builder.add(spec.FullyConnected(), builder.input("x", [1, width]), weights, bias)
    x = builder.add(spec.Activation(spec.ActivationFunction.RELU), x, name="middle")
    return builder.build({"y": builder.add(spec.FullyConnected(), x, weights, bias)})


def feed(first, width=4):
    return {"x": np.array([[first, *range(-1, width - 2)]], np.float32)}


def assert_runs(network, first=3, width=4):
    inputs = feed(first, width)
    assert np.array_equal(network.run(inputs)["y"], np.maximum(inputs["x"], 0))


def assert_survives(network, fault):
    with pytest.raises(nnplug.BackendError, match=FAULTS[fault]) as caught:
        network.run(feed(fault))
    assert (caught.value.backend, caught.value.layer) == ("Unreliable", "middle (Activation)")
    assert_runs(network)


def worker_of(network, backend="Unreliable"):
    return network.backend(backend)._remote._worker


def pid_of(network):
    return worker_of(network)._connection._process.pid


def holdings():
    """This process's descriptors, threads and shared mappings."""
    segments = Path("/proc/self/maps").read_text().count("memfd:nnplug")
    return *(len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")), segments  # noqa: PTH208


def members_of(groups):
    """The living processes in these process groups."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
            found += [path.parent.name] if state != "Z" and int(group) in groups else []
    return found


def eventually(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False
