"""The order of the host's calls, which docs/plugins.md promises."""

import gc
import weakref

import numpy as np

import nnplug
import nnplug_spec as spec
from support.graphs import RELU, AnyBatch, chain, random_inputs


def spying(base, log, owner, *methods, **members):
    """A subclass of `base` that logs each call of these methods."""

    def spy(name):
        def method(self, *arguments):
            log.append(f"{owner}.{name}")
            own = members.get(name)
            return own(self, *arguments) if own else getattr(base, name)(self, *arguments)

        return method

    return type(owner, (base,), members | {name: spy(name) for name in methods})


def test_a_network_is_loaded_run_and_closed_in_the_documented_order():
    log = []

    def nothing(*arguments):
        return None

    manager = spying(
        spec.IMemoryManager, log, "manager", "acquire", "release", acquire=nothing, release=nothing
    )
    allocator = spying(spec.HostAllocator, log, "arena", "allocate", "free")
    workload = spying(
        spec.IWorkload, log, "workload", "rebind", "execute", rebind=nothing, execute=nothing
    )
    queue = spying(
        spec.IWorkloadFactory,
        log,
        "queue",
        *("create_workload", "after_workloads_created", "synchronize", "close"),
        create_workload=lambda *arguments: workload(),
    )
    backend = spying(
        spec.IBackendInternal,
        log,
        "backend",
        *("create_backend_context", "optimize_subgraph_view", "scratch_bytes", "close"),
        *("register_tensor_handle_factories", "create_memory_manager", "create_workload_factory"),
        create_memory_manager=lambda self: manager(),
        create_workload_factory=lambda self, registry: queue(),
    )
    memory = {"id": "Acme/Own", "allocator": allocator(), "import_flags": spec.MemorySource.MALLOC}
    plugin = spec.BackendDeclaration(
        id="Acme",
        api_version=spec.BackendVersion(1, 0),
        layer_support=[spec.Supports(spec.Activation)],
        tensor_handle_factories=[type("Own", (spec.HostTensorHandleFactory,), memory)],
        create=backend,
    )
    with nnplug.load(graph := chain(RELU), ["Acme"], plugins=[plugin]) as network:
        network.run(random_inputs(graph))
    assert log == [
        "backend.create_backend_context",
        "backend.optimize_subgraph_view",
        "backend.register_tensor_handle_factories",  # for the plan
        "backend.scratch_bytes",
        "backend.register_tensor_handle_factories",  # for its constants
        "backend.create_memory_manager",
        "backend.register_tensor_handle_factories",
        "manager.acquire",
        "backend.create_workload_factory",
        "arena.allocate",
        "queue.create_workload",
        "queue.after_workloads_created",
        "workload.rebind",
        "workload.execute",
        "queue.synchronize",
        "queue.synchronize",
        "arena.free",
        "queue.close",
        "manager.release",
        "backend.close",
    ]


def test_shared_values_go_with_their_plan_and_wait_for_no_collector():
    backend, alive = spec.ArrayBackend("Acme"), weakref.WeakSet()

    class Packed:
        def __init__(self):
            alive.add(self)

    @backend.implements(spec.ElementwiseUnary)
    def negate(layer, x, *, info):
        info.shared("weights", Packed)
        return -x

    gc.disable()
    try:
        with nnplug.load(AnyBatch(), ["Acme"], plugins=[backend], max_plans=1) as network:
            for batch in (1, 2, 3):
                network.run({"x": np.ones((batch, 8), np.float32)})
                assert len(alive) == 1
        assert not alive
    finally:
        gc.enable()


def test_a_buffer_can_be_imported_after_its_plan_made_way_for_another():
    x = np.ones((2, 8), np.float32)
    with nnplug.load(AnyBatch(), ["CpuRef"], shapes={"x": x.shape}, max_plans=1) as network:
        network.plan_for({"x": x[:1]})
        assert (network.run({"x": network.import_buffer("x", x)})["y"] == -1).all()
