"""Networks in a long-lived program: threads, teardown and memory."""

import ctypes
import functools
import gc
import itertools
import linecache
import mmap
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.graphs import ADD, NEG, RELU, AnyBatch, chain, random_inputs
from support.mocks import Memory, mock_backend

WEIGHTS = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def dense_graph():
    builder = spec.GraphBuilder()
    x = builder.input("x", (2, 8))
    hidden = builder.add(spec.FullyConnected(), x, WEIGHTS, np.zeros(8, np.float32))
    return builder.build({"y": builder.add(ADD, builder.add(NEG, hidden), x)})


GRAPH = dense_graph()
INPUTS = random_inputs(GRAPH)
PLACEMENTS = {
    "CpuRef": {"backends": ["CpuRef"]},
    "split": {"backends": ["OpenCL"], "pins": {"ElementwiseUnary": "CpuRef"}},
}


def assert_right(results, x):
    np.testing.assert_allclose(results["y"], x - x @ WEIGHTS.T, atol=1e-5)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_eight_threads_make_ten_thousand_right_runs(placement):
    def work(seed):
        xs = np.random.default_rng(seed).standard_normal((1250, 2, 8)).astype(np.float32)
        assert_right({"y": np.stack([network.run({"x": x})["y"] for x in xs])}, xs)

    with nnplug.load(GRAPH, max_contexts=4, **PLACEMENTS[placement]) as network:
        assert len(list(ThreadPoolExecutor(8).map(work, range(8)))) == 8


def test_concurrent_runs_are_bounded_and_prepare_their_weights_once():
    backend, pair = spec.ArrayBackend("Slow"), threading.Barrier(2, timeout=30)
    prepared, workloads = [], set()

    @backend.implements(spec.Activation)
    def relu(layer, x, *, info):
        workloads.add(info)
        info.shared("weights", lambda: prepared.append(time.sleep(0.02)))
        pair.wait()
        return np.maximum(x, 0)

    with nnplug.load(chain(RELU), ["Slow"], plugins=[backend], max_contexts=2) as network:
        list(ThreadPoolExecutor(6).map(network.run, [INPUTS] * 6))
    assert (len(workloads), prepared) == (2, [None])


def test_plans_are_kept_within_their_bound_while_threads_bring_new_shapes():
    def work(batch):
        x = np.full((batch, 8), batch, np.float32)
        np.testing.assert_array_equal(network.run({"x": x})["y"], -x)

    live = set()
    plugins = [mock_backend("M", [Memory("m")], live=live)]
    with nnplug.load(AnyBatch(), ["M"], plugins=plugins, max_plans=2, max_contexts=1) as network:
        with pytest.raises(nnplug.InputError, match="no plan yet"):
            _ = network.plan
        list(ThreadPoolExecutor(4).map(work, [1, 2, 3, 4, 5] * 20))
        assert len(live) == 2
    assert not live


def test_closing_waits_for_a_run_in_progress_and_refuses_later_ones():
    backend, started, finish = spec.ArrayBackend("Slow"), threading.Event(), threading.Event()

    @backend.implements(spec.Activation)
    def relu(layer, x):
        started.set()
        finish.wait(30)
        return np.maximum(x, 0)

    network, threads = nnplug.load(chain(RELU), ["Slow"], plugins=[backend]), ThreadPoolExecutor(2)
    running = threads.submit(network.run, INPUTS)
    started.wait(30)
    closing = threads.submit(network.close)
    with pytest.raises(TimeoutError):
        closing.result(0.05)
    finish.set()
    closing.result(30)
    np.testing.assert_array_equal(running.result()["y"], np.maximum(INPUTS["x"], 0))
    with pytest.raises(nnplug.Error, match="closed"):
        network.run(INPUTS)


@pytest.mark.parametrize("order", list(itertools.permutations(["network", "runtime"])))
@pytest.mark.parametrize("how", ["close", "forget"])
def test_results_outlive_any_order_of_teardown(order, how):
    live = set()
    things = {"runtime": nnplug.Runtime(plugins=[mock_backend("M", [Memory("m")], live=live)])}
    things["network"] = things["runtime"].load(GRAPH, ["OpenCL"], pins={"ElementwiseUnary": "M"})
    results = things["network"].run(INPUTS)
    for name in order * (2 if how == "close" else 1):
        things[name].close() if how == "close" else things.pop(name)
        gc.collect()
    assert not live
    assert_right(results, INPUTS["x"])


def run_script(body):
    prelude = (
        "import os, numpy as np, nnplug\nfrom support.graphs import *\n"
        "network = nnplug.load(chain(NEG), ['OpenCL'], strict=True)\n"
        "inputs = {'x': np.ones((2, 8), 'f')}\nresults = network.run(inputs)\n"
    )
    tests = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, "-c", prelude + body],
        cwd=tests,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_interpreter_exits_cleanly_with_a_network_open_and_in_a_cycle():
    done = run_script("network.cycle = network, results")
    assert (done.returncode, done.stderr) == (0, "")


def test_after_a_fork_opencl_gives_an_error_and_the_child_can_exit():
    done = run_script(
        "if os.fork() == 0:\n"
        "    try: network.run(inputs)\n"
        "    except nnplug.Error as error: print(error)\n"
        "else:\n"
        "    print(os.wait()[1], network.run(inputs)['y'].sum())\n"
    )
    child, parent = done.stdout.splitlines()
    assert "fork" in child
    assert (parent, done.returncode) == ("0 -16.0", 0)


def resident_bytes():
    gc.collect()
    # Python moves its table of interned strings now and then, and glibc keeps the old 2 MB.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_load_leaves_no_generated_source_behind():
    nnplug.load(GRAPH, **PLACEMENTS["split"]).close()
    before = set(linecache.cache)
    nnplug.load(GRAPH, **PLACEMENTS["split"]).close()
    assert set(linecache.cache) <= before


def growth(what, placement, count):
    def load():
        return nnplug.load(GRAPH, **PLACEMENTS[placement])

    def load_and_close():
        with load() as network:
            network.run(INPUTS)

    work = functools.partial(load().run, INPUTS) if what == "runs" else load_and_close
    for _ in range(count // 10):
        work()
    before = resident_bytes()
    for _ in range(count):
        work()
    return resident_bytes() - before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc to read the resident size")
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("what", "count"), [("runs", 100_000), ("loads", 1000)])
def test_memory_stays_level(what, count, placement):
    # In a process of its own, as what earlier tests left behind moves this one's resident size.
    call = f"['growth']({what!r}, {placement!r}, {count})"
    command = [sys.executable, "-c", f"import runpy; print(runpy.run_path({__file__!r}){call})"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert int(done.stdout) < 5e6


def test_a_slow_compile_holds_up_no_run_whose_plan_is_ready():
    compiling, finish = threading.Event(), threading.Event()

    def optimize(subgraph):
        if subgraph.inputs[0].shape[0] == 2:
            compiling.set()
            finish.wait(30)
        return spec.OptimizationViews().add_untouched(subgraph)

    one, two = ({"x": np.ones((batch, 8), np.float32)} for batch in (1, 2))
    with nnplug.load(AnyBatch(), ["M"], plugins=[mock_backend("M", optimize=optimize)]) as network:
        network.run(one)
        slow = ThreadPoolExecutor(1).submit(network.run, two)
        compiling.wait(30)
        assert network.run(one)["y"].sum() == -8
        assert not slow.done()
        finish.set()
        assert slow.result(30)["y"].sum() == -16


def test_an_interrupt_between_any_two_lines_of_a_run_leaves_the_network_usable():
    def interrupt_at(target):
        lines = itertools.count()

        def trace(frame, event, argument):
            # Leaving a `with` block is a line event too, but no signal is handled just before it.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
            if event == "line" and not text.startswith("with ") and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        return trace

    with nnplug.load(chain(NEG), ["CpuRef"], max_contexts=1) as network:
        threads, previous = ThreadPoolExecutor(1), sys.gettrace()
        for target in itertools.count():
            sys.settrace(interrupt_at(target))
            try:
                network.run(INPUTS)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(previous)
            results = threads.submit(network.run, INPUTS).result(30)
            np.testing.assert_array_equal(results["y"], -INPUTS["x"])
    assert target > 50
