"""Plans fit the memory that a factory states, and runs share what there is."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.execution import stopwatch
from support import mocks

ROW = 1024
RELU = spec.Activation(spec.ActivationFunction.RELU)
ADD = spec.ElementwiseBinary(spec.BinaryOperation.ADD)
X = np.linspace(-9, 9, ROW // 4, dtype=np.float32)


class Heap(spec.HostAllocator):
    """Notes its peak. It refuses what does not fit only if `enforced`."""

    def __init__(self, size, largest=None, enforced=False):
        self.size, self.largest, self.enforced = size, largest, enforced
        self.blocks, self.peak, self.biggest, self.lock = {}, 0, 0, threading.Lock()

    def allocate(self, size, alignment):
        with self.lock:
            if self.enforced and sum(self.blocks.values()) + size > self.size:
                raise RuntimeError("the driver returned NULL")
            block = super().allocate(size, alignment)
            self.blocks[id(block)] = size
            self.peak, self.biggest = (
                max(self.peak, sum(self.blocks.values())),
                max(self.biggest, size),
            )
        return block

    def free(self, memory):
        with self.lock:
            del self.blocks[id(memory)]


def device(heap, minor=1, compiles=False):
    class Memory(spec.HostTensorHandleFactory):
        id = "Small/Heap"
        allocator = heap
        capacity_bytes, largest_block_bytes = heap.size, heap.largest

    class Backend(mocks.Backend):
        register_tensor_handle_factories = spec.IBackendInternal.register_tensor_handle_factories

        def scratch_bytes(self, node):
            return ROW * len(node.layer.subgraph.nodes) if compiles else 0

    def whole(subgraph):
        return spec.OptimizationViews().add_precompiled(subgraph, None)

    options = dict(own=[], pairs=(), late=False, rebinds=True, log=[], live=set())  # noqa: C408
    return spec.BackendDeclaration(
        id="Small",
        api_version=spec.BackendVersion(1, minor),
        layer_support=mocks.mock_backend("Small").layer_support,
        tensor_handle_factories=[Memory],
        create=functools.partial(Backend, optimize=whole if compiles else None, **options),
    )


def sums(count):
    """x + 1 + 2 + ..., with a row of weights for each term."""
    builder = spec.GraphBuilder()
    y = builder.input("x", X.shape)
    for term in range(1, count + 1):
        y = builder.add(ADD, y, builder.constant(np.full_like(X, term)), name=f"add{term}")
    return builder.build({"y": y})


def load(runtime, graph, **more):
    return runtime.load(
        graph, ["Small"], optimizations=nnplug.Optimizations(simplify=False), **more
    )


def assert_sums(network, count):
    np.testing.assert_allclose(network.run({"x": X})["y"], X + sum(range(count + 1)), atol=1e-4)


def test_a_device_with_half_the_memory_keeps_some_layers_and_the_plan_says_why_in_bytes():
    heap = Heap(5 * ROW)
    with nnplug.Runtime(plugins=[device(heap)]) as runtime:
        network = load(runtime, sums(8))
        assert_sums(network, 8)
        moved = [layer for layer in network.plan.layers if layer.backend != "Small"]
        assert 4 <= len(moved) <= 5
        assert "8,192 of weights), which has 5,120" in moved[0].declined["Small"]
        [budget] = network.plan.to_dict()["memory"]["budgets"]
        assert heap.peak == budget["working_bytes"] + budget["weight_bytes"] <= heap.size
    assert not heap.blocks


def test_a_pinned_layer_stays_while_others_can_go():
    with nnplug.Runtime(plugins=[device(Heap(4 * ROW))]) as runtime:
        network = load(runtime, sums(8), pins={"add1": "Small"})
        assert network.plan.layers[0].backend == "Small"
        assert_sums(network, 8)
        with pytest.raises(nnplug.PlanningError, match="which has 4,096"):
            load(runtime, sums(8), strict=True)


def fan(width):
    """Many tensors that are live together, and then one that is as large as all of them."""
    builder = spec.GraphBuilder()
    x = builder.input("x", X.shape)
    rows = [builder.add(RELU, x) for _ in range(width)]
    joined = builder.add(spec.Concat(0), *rows, name="join")
    return builder.build({"y": joined})


def test_the_arena_is_split_at_the_largest_block_and_only_a_larger_tensor_leaves():
    heap = Heap(None, largest=2 * ROW)
    with nnplug.Runtime(plugins=[device(heap)]) as runtime:
        network = load(runtime, fan(5))
        assert np.array_equal(network.run({"x": X})["y"], np.tile(np.maximum(X, 0), 5))
        [moved] = [layer for layer in network.plan.layers if layer.backend != "Small"]
    assert moved.name == "join" and "a block of 5,120 bytes" in moved.declined["Small"]
    assert heap.biggest <= 2 * ROW < heap.peak


def test_a_compiled_partition_is_split_before_any_layer_leaves():
    builder = spec.GraphBuilder()
    y = builder.input("x", X.shape)
    for _ in range(16):
        y = builder.add(RELU, y)
    heap = Heap(7 * ROW)
    with nnplug.Runtime(plugins=[device(heap, compiles=True)]) as runtime:
        network = load(runtime, builder.build({"y": y}), strict=True)
        assert np.array_equal(network.run({"x": X})["y"], np.maximum(X, 0))
        assert len(network.plan.graph.nodes) == 4 and heap.peak <= heap.size


@pytest.mark.parametrize("minor", [0, 1])
@pytest.mark.parametrize("networks", [1, 3])
def test_threads_and_networks_take_turns_in_the_room_for_one(minor, networks):
    heap = Heap(7 * ROW, enforced=not minor)
    with nnplug.Runtime(plugins=[device(heap, minor)]) as runtime, ThreadPoolExecutor(4) as pool:
        loaded = [load(runtime, sums(4), max_contexts=4, strict=True) for _ in range(networks)]
        list(pool.map(lambda i: assert_sums(loaded[i % networks], 4), range(300)))
    assert heap.peak <= heap.size and not heap.blocks


def test_a_run_waits_while_the_only_context_is_in_use():
    heap = Heap(6 * ROW)
    with nnplug.Runtime(plugins=[device(heap)]) as runtime, ThreadPoolExecutor(1) as pool:
        network = load(runtime, sums(4))
        with network._loaded.borrow_context({"x": X}, profiled=False):
            waiting = pool.submit(assert_sums, network, 4)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        waiting.result()
        with network._loaded.borrow_context({"x": X}, profiled=True):
            assert heap.peak <= heap.size


def test_a_session_keeps_its_room_and_the_error_says_so():
    with nnplug.Runtime(plugins=[device(Heap(6 * ROW))]) as runtime:
        network = load(runtime, sums(4))
        pool = network._loaded.plans.latest
        context = pool.lease()
        with pytest.raises(nnplug.BackendError, match=r"2048 bytes of Small/Heap.*Open sessions"):
            network.run({"x": X})
        pool.end_lease(context, is_sound=True)
        assert_sums(network, 4)


def test_an_older_plugin_s_own_capacity_is_not_read_and_its_failure_gives_the_bytes():
    plugin = device(Heap(ROW // 2, enforced=True), minor=0)
    with pytest.raises(nnplug.BackendError, match=r"allocating 2048 bytes of Small/Heap.*NULL"):
        nnplug.load(sums(1), ["Small"], plugins=[plugin])


@pytest.fixture
def small_is_quicker(monkeypatch):
    """Run each trial, but count only the layers that it leaves to other backends."""
    time = stopwatch.Stopwatch.time

    def rigged(self, plan, backends, settings):
        steps = dict.fromkeys(time(self, plan, backends, settings)[1], 0.0)
        return 1.0 + sum(layer.backend != "Small" for layer in plan.layers), steps

    monkeypatch.setattr(stopwatch, "_SECONDS", 0)
    monkeypatch.setattr(stopwatch.Stopwatch, "time", rigged)


def load_measured(runtime, backends, **more):
    switches = nnplug.Optimizations(simplify=False)
    return runtime.load(sums(4), backends, placement="measured", optimizations=switches, **more)


@pytest.mark.usefixtures("small_is_quicker")
@pytest.mark.parametrize("backends", [["Small"], ["CpuRef", "Small"]], ids=",".join)
def test_measured_placement_avoids_a_device_only_while_a_session_fills_it(backends):
    with nnplug.Runtime(plugins=[device(Heap(6 * ROW))]) as runtime:
        first = load(runtime, sums(4))
        pool = first._loaded.plans.latest
        context = pool.lease()
        network = load_measured(runtime, backends)
        assert_sums(network, 4)
        assert {layer.backend for layer in network.plan.layers} == {"CpuRef"}
        pool.end_lease(context, is_sound=True)
        again = load_measured(runtime, backends)
        assert {layer.backend for layer in again.plan.layers} == {"Small"}


@pytest.mark.usefixtures("small_is_quicker")
def test_measured_placement_leaves_a_device_whose_allocator_refuses_and_says_why():
    heap = Heap(3 * ROW, enforced=True)
    with nnplug.Runtime(plugins=[device(heap, minor=0)]) as runtime:
        network = load_measured(runtime, ["Small"])
        assert_sums(network, 4)
        [reason] = {layer.declined["Small"] for layer in network.plan.layers}
        assert "no room" in reason and "NULL" in reason and not heap.blocks
        with pytest.raises(nnplug.BackendError, match="NULL"):
            load_measured(runtime, ["Small", "CpuRef"], pins={"ElementwiseBinary": "Small"})
