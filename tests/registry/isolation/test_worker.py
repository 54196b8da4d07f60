"""What a worker carries, how it fails, and that it never outlives its host."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.isolation.worker import Worker, WorkerError
from support.isolated import eventually
from support.services import Note, Service

PATH = os.pathsep.join(sys.path)


@pytest.fixture
def worker():
    with contextlib.closing(Worker(Service, timeout=30, fork=True)) as worker:
        yield worker


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_graphs_arrays_and_records_cross_whatever_the_plugin_prints(worker):
    builder = spec.GraphBuilder()
    graph = builder.build({"y": builder.add(spec.Softmax(beta=2), builder.input("x", [2]))})
    array = np.arange(300_000, dtype=np.float32).reshape(3, -1).T
    first, second, back, note = worker.call("echo", graph, graph, array, Note("größe"))
    assert first is second and first.nodes[0].layer == graph.nodes[0].layer
    assert np.array_equal(back, array) and note == Note("größe")


def test_graphs_that_share_a_tensor_still_share_it(worker):
    constant = spec.Tensor("w", spec.TensorInfo([2]), np.ones(2, np.float32))
    first, second = worker.call("echo", *(spec.Graph([], [], {name: constant}) for name in "ab"))
    assert first.outputs["a"] is second.outputs["b"]


def test_a_command_may_print_before_it_starts_python():
    script = f'echo welcome; printf "no newline"; PYTHONPATH="$0" exec "{sys.executable}" "$@"'
    worker = Worker(Service, timeout=30, command=["sh", "-c", script, PATH])
    assert worker.call("echo", 1) == (1,)
    worker.call("fail_at_exit")
    with pytest.raises(WorkerError, match="status 3"):
        worker.finish()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", "echo 'nnplug worker, protocol 99'; cat >/dev/null"], "speaks version 99"),
        (["sh", "-c", "yes"], "does not start an nnplug worker"),
        (["sh", "-c", "echo no python here >&2; exit 127"], "status 127\nno python here"),
        ([sys.executable, "-I", "-S"], "Install this release of nnplug"),
        (["no-such-program"], "cannot be started with no-such-program"),
    ],
)
def test_a_command_that_starts_no_matching_worker_is_an_error(command, words):
    with pytest.raises(WorkerError, match=words):
        Worker(Service, timeout=30, command=command).call("pid")


def test_a_crash_names_its_signal_and_its_place_and_the_next_call_starts_afresh(worker):
    first = worker.call("pid")
    with pytest.raises(WorkerError, match=r"(?s)SIGABRT\ndriver: giving up.*in abort"):
        worker.call("abort")
    assert worker.call("pid") != first


def test_a_handler_in_the_host_does_not_hide_a_workers_crash(worker):
    earlier = signal.signal(signal.SIGABRT, lambda *_: None)
    try:
        worker.call("pid")
    finally:
        signal.signal(signal.SIGABRT, earlier or signal.SIG_DFL)
    with pytest.raises(WorkerError, match="SIGABRT"):
        worker.call("abort")


def test_a_trigger_may_be_quick_or_slow_or_fail_and_a_crash_gives_the_last_note(worker):
    first = worker.call("pid")
    for number in (0, 1, 0):
        worker.trigger(number)
    assert worker.call("pid") == first
    with pytest.raises(WorkerError, match="SIGABRT") as caught:
        worker.trigger(2)
    assert caught.value.note == "job 2" and not worker.is_running
    worker.call("pid")
    with pytest.raises(nnplug.BackendError, match="it broke"):
        worker.trigger(3)


def test_a_call_times_out_unless_it_sends_heartbeats(worker):
    worker.call("work_with_heartbeats", 1.5, timeout=1)
    with pytest.raises(WorkerError, match="in hang_holding_the_gil") as caught:
        worker.call("hang_holding_the_gil", timeout=0.5)
    assert caught.value.is_hang


def test_errors_arrive_as_the_hosts_own_classes(worker):
    with pytest.raises(nnplug.BackendError) as caught:
        worker.call("fail", "backend")
    assert (caught.value.backend, caught.value.call) == ("Acme", "execute")
    with pytest.raises(spec.BackendUnavailableError, match="plug it in") as caught:
        worker.call("fail", "own class")
    assert caught.type is spec.BackendUnavailableError
    with pytest.raises(RuntimeError, match=r"(?s)services\.py.*KeyError"):
        worker.call("fail", "bug")


def framed(body, arrays=None):
    text = json.dumps({"arrays": arrays or {}, "body": body}).encode()
    return len(text).to_bytes(8) + text


ARRAY = {"is": "array", "dtype": "FLOAT32", "shape": [9], "file": "a"}
MALFORMED = {
    "a pickle": pickle.dumps(Note("x")),
    "no JSON": (3).to_bytes(8) + b"{{{",
    "deep nesting": (100_000).to_bytes(8) + b"[" * 100_000,
    "a huge array": framed(["result", None], {"a": 1 << 50}),
    "a negative size": framed(["result", None], {"a": -1}),
    "a short array": framed(["result", ARRAY], {"a": 4}) + bytes(4),
    "an undeclared class": framed(["result", {"is": "Popen", "args": "true"}]),
    "a field of another type": framed(["result", {"is": "Note", "text": 5}]),
    "an error with no arguments": framed(["error", "BackendError"]),
    "an unknown kind": framed(["greetings"]),
    "nothing": framed(None),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_is_refused(worker, name):
    with pytest.raises(WorkerError, match="broke the protocol"):
        worker.call("write", MALFORMED[name])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("fork", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_hung_worker_and_its_helpers_end_when_the_host_is_killed(tmp_path, fork):
    script = f"""if True:
        from nnplug.isolation.worker import Worker
        from support.services import Service
        worker = Worker(Service, timeout=600, fork={fork})
        print(worker.call("pid"), worker.call("start_a_helper"), flush=True)
        worker.call("hang_holding_the_gil", {str(tmp_path / "hung")!r})
    """
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": PATH}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as host:
        pids = list(map(int, host.stdout.readline().split()))
        was_hung = eventually((tmp_path / "hung").exists) and all(map(is_running, pids))
        host.kill()
    assert was_hung and len(pids) == 2
    assert eventually(lambda: not any(map(is_running, pids)))
