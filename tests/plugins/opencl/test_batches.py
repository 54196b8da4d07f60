"""Layers that share a launch, which the calling thread works on too."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pyopencl as cl
import pytest

import nnplug_spec as spec
from nnplug_opencl import compiler
from nnplug_opencl.launching.calling_thread import NativeWorker
from support.opencl import Bench, disagreements, make_backend, read
from support.opencl_cases import ADD, F32, single, weighted


@pytest.fixture
def backend():
    made = make_backend()
    if not made.target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")
    return made


def counter(backend):
    """Return a function that adds 1 to a large tensor in place, and returns the tensor."""
    bench, (node,) = Bench(backend), single(ADD, F32, (300_000,), (1,)).graph.nodes
    total = bench.handle(node.output.info, np.zeros(300_000, np.float32))
    one = bench.handle(node.inputs[1].info, np.ones(1, np.float32))
    handles = {node.inputs[0]: total, node.inputs[1]: one, node.output: total}
    workload = bench.workload(node, handles)
    bench.workloads.after_workloads_created()

    def count():
        workload.execute()
        return read(total)

    return count


def test_helpers_that_start_late_repeat_no_work(backend):
    backend.target = attrs.evolve(backend.target, compute_units=9)
    count = counter(backend)
    for expected in range(1, 300):
        assert (count() == expected).all()


def test_runs_are_right_whenever_the_waiting_helpers_give_up(backend):
    backend.target = attrs.evolve(backend.target, compute_units=3)
    count = counter(backend)
    for expected, pause in enumerate(np.linspace(0, 1e-3, 400), 1):
        until = time.perf_counter() + pause
        while time.perf_counter() < until:
            pass
        assert (count() == expected).all()


def test_helpers_that_have_left_are_replaced(backend, monkeypatch):
    backend.target = attrs.evolve(backend.target, compute_units=2)
    count, launches, launch = counter(backend), [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: launches.append(launch(*a)))
    for expected in range(1, 6):
        assert (count() == expected).all() and len(launches) == expected
        launches[-1].wait()


def test_networks_that_take_turns_or_run_at_once_share_the_helpers(backend):
    backend.target = attrs.evolve(backend.target, compute_units=3)
    counts = [counter(backend) for _ in range(4)]

    def take_turns(pair):
        return all((count() == expected).all() for expected in range(1, 150) for count in pair)

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(take_turns, [counts[:2], counts[2:]]))


def test_a_run_that_is_interrupted_as_it_starts_leaves_no_helper_at_work(backend, monkeypatch):
    def interrupt(self, steps):
        if answers:
            return answers.pop()
        raise KeyboardInterrupt

    backend.target = attrs.evolve(backend.target, compute_units=3)
    count, answers = counter(backend), [False]  # That launches the helpers.
    with monkeypatch.context() as patch:
        patch.setattr(NativeWorker, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            count()
    for expected in range(1, 50):
        assert (count() == expected).all()


def test_a_thread_with_a_small_stack_can_run_a_kernel_that_needs_a_large_one(backend):
    case, found = weighted(spec.Convolution2d(kernel=(1, 7)), F32, (1, 1, 18, 2048), 8), []
    assert disagreements(backend, [case]) == []  # The compiler needs an ordinary stack.
    thread = threading.Thread(target=lambda: found.extend(Bench(backend).run([case])))
    usual = threading.stack_size(256 << 10)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert len(found) == 1


@pytest.mark.slow
def test_a_batch_still_runs_after_the_driver_has_closed_its_older_libraries(backend):
    count, names = counter(backend), [f"k{number}" for number in range(140)]
    source = "".join(f"kernel void {name}() {{}}" for name in names)
    program = compiler.from_source(backend.context, source, "")
    queue = cl.CommandQueue(backend.context)
    for name in names:
        cl.enqueue_nd_range_kernel(queue, cl.Kernel(program, name), (1,), (1,)).wait()
    assert (count() == 1).all()
