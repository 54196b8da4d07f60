import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.plan.steps import Map
from support.graphs import ADD, NEG, RELU, assert_computes, chain
from support.mocks import Backend, Factory, Memory, WorkloadFactory, mock_backend


class Plain(spec.IBackendInternal):
    create_workload_factory = Backend.create_workload_factory
    late, rebinds, log = False, True, ()


def declare(id, *factories, create=Plain):
    def make(setup):
        backend = create(setup)
        backend.log = []
        return backend

    return attrs.evolve(mock_backend(id), tensor_handle_factories=factories, create=make)


class Private(spec.HostTensorHandleFactory):
    id = "Acme/Private"


def test_an_unknown_id_is_none_to_get_and_an_error_to_resolve():
    registry = nnplug.TensorHandleFactoryRegistry()
    assert registry.get("nnplug/Hots") is None
    with pytest.raises(spec.TensorHandleError, match='Did you mean "nnplug/Host"'):
        registry.resolve("nnplug/Hots")
    assert registry.get(spec.HOST_FACTORY_ID, spec.MemorySource.DMA_BUF) is None


@pytest.mark.parametrize("id", [spec.LEGACY_FACTORY_ID, spec.DEFERRED_FACTORY_ID])
def test_a_reserved_id_cannot_be_registered_or_resolved(id):
    with pytest.raises(nnplug.BackendError, match=f'Acme cannot register "{id}": it is reserved'):
        nnplug.load(chain(RELU), ["Acme"], plugins=[mock_backend("Acme", [Memory(id)])])
    with pytest.raises(spec.TensorHandleError, match="is no factory"):
        nnplug.TensorHandleFactoryRegistry().resolve(id)


def test_a_duplicate_id_names_both_backends():
    plugins = [declare("A", Private), declare("B", Private)]
    with pytest.raises(
        nnplug.BackendError, match='B registers the factory "Acme/Private", which A'
    ):
        nnplug.load(chain(RELU, NEG), ["A"], pins={"l1": "B"}, plugins=plugins)


def test_a_preference_that_nobody_registers_is_an_error_unless_another_serves():
    with pytest.raises(nnplug.PlanningError, match="A prefers Other/Memory, but none"):
        nnplug.load(chain(RELU), ["A"], plugins=[declare("A", "Other/Memory")])
    with nnplug.load(
        chain(RELU), ["A"], plugins=[declare("A", "Other/Memory", Private)]
    ) as network:
        assert network.plan.to_dict()["inputs"][0]["fallback_factory"] == Private.id


def test_a_legacy_backends_workload_factory_makes_its_handles_within_its_memory_manager():
    events = []

    class Manager(spec.IMemoryManager):
        def acquire(self):
            events.append("acquire")

        def release(self):
            events.append("release")

    class Workloads(WorkloadFactory):
        def create_tensor_handle(self, info):
            events.append("handle")
            return Factory(Memory("own", mappable=False, copyable=True)).create_tensor_handle(info)

    class Legacy(Plain):
        def create_memory_manager(self):
            return Manager()

        def create_workload_factory(self, registry):
            assert not self.supports_tensor_allocator_api
            assert isinstance(registry.get_memory_manager(self.id), Manager)
            return Workloads(self)

    graph = chain(NEG, RELU, NEG)
    plugins = [declare("Old", create=Legacy)]
    with nnplug.load(graph, ["CpuRef"], pins={"l1": "Old"}, plugins=plugins) as network:
        assert_computes(network, graph)
        assert network.plan.copied_bytes == 2 * 64
    assert events == ["acquire", "handle", "handle", "release"]


@pytest.mark.parametrize(
    ("offsets", "problem"),
    [
        (lambda blocks: [4096 * i for i in range(len(blocks))], None),
        (lambda blocks: [0] * len(blocks), "overlap"),
        (lambda blocks: [0], "1 offsets for 3 blocks"),
        (lambda blocks: [65 * i for i in range(len(blocks))], "not a multiple of 16"),
    ],
)
def test_a_backends_own_strategy_is_used_and_validated(offsets, problem):
    class Strategy(spec.IMemoryOptimizerStrategy):
        def optimize(self, blocks, alignment):
            return offsets(blocks)

    class Strategic(Private):
        memory_strategy = Strategy()

    graph, plugins = chain(spec.Softmax(), spec.Softmax()), [declare("A", Strategic)]
    if problem:
        with pytest.raises(nnplug.BackendError, match=f"A failed in memory_strategy.*{problem}"):
            nnplug.load(graph, ["A"], plugins=plugins)
    else:
        with nnplug.load(graph, ["A"], plugins=plugins) as network:
            assert network.plan.memory.arena_bytes == 2 * 4096 + 64
            assert_computes(network, graph)


class Remembering(spec.HostAllocator):
    def __init__(self):
        self.blocks = []

    def __len__(self):
        return len(self.blocks)  # So it is false at first, and must be used even so.

    def allocate(self, size, alignment):
        self.blocks.append(super().allocate(size, alignment))
        return self.blocks[-1]


def arrays_seen_through(factory):
    """The input, the constant and the output of an addition, as its function gets them."""
    backend, seen = spec.ArrayBackend("Acme"), []

    @backend.implements(spec.ElementwiseBinary)
    def add(layer, a, b, *, out):
        seen.extend([a, b, np.add(a, b, out=out)])

    [declared] = backend.nnplug_backends(None, spec.BackendVersion(1, 0))
    plugin = attrs.evolve(declared, tensor_handle_factories=[factory])
    builder = spec.GraphBuilder()
    odd = spec.HostAllocator().allocate(36, 64)[4:].view(np.float32)
    odd[:] = range(8)
    graph = builder.build({"y": builder.add(ADD, builder.input("x", (8,)), odd)})
    with nnplug.load(graph, ["Acme"], plugins=[plugin], strict=True) as network:
        results = network.run({"x": odd})
        assert results["y"].tolist() == list(range(0, 16, 2))
        [output] = [transfer for transfer in results.transfers if transfer.name == "y"]
        assert output.imported == bool(factory.import_flags)
    return seen


def test_a_host_factory_of_a_backends_own_keeps_its_alignment_when_it_imports():
    class Paged(spec.HostTensorHandleFactory):
        id, alignment = "Acme/Paged", 4096

    assert [array.ctypes.data % 4096 for array in arrays_seen_through(Paged)] == [0, 0, 0]


def test_a_host_factory_with_its_own_allocator_keeps_every_tensor_in_that_memory():
    class Pinned(spec.HostTensorHandleFactory):
        id, allocator, alignment = "Acme/Pinned", Remembering(), 4

    seen = arrays_seen_through(Pinned)
    inside = [any(np.shares_memory(a, block) for block in Pinned.allocator.blocks) for a in seen]
    assert inside == [True] * 3


def test_nothing_can_be_registered_once_the_managers_are_acquired():
    class Late(Plain):
        def create_workload_factory(self, registry):
            registry.register_factory(Private())

    with pytest.raises(nnplug.BackendError, match="too late to register"):
        nnplug.load(chain(RELU), ["A"], plugins=[declare("A", spec.HOST_FACTORY_ID, create=Late)])


@pytest.mark.parametrize(
    ("source", "strategy", "is_mapped"),
    [
        (spec.MemorySource.MALLOC, spec.EdgeStrategy.EXPORT_TO_TARGET, True),
        (spec.MemorySource.DMA_BUF, spec.EdgeStrategy.EXPORT_TO_TARGET, False),
        (spec.MemorySource.DEVICE, spec.EdgeStrategy.COPY_TO_TARGET, False),
    ],
)
def test_only_host_memory_is_mapped_to_be_shared_and_device_arrays_are_not_shared(
    source, strategy, is_mapped
):
    plugins = [
        mock_backend("A", [Memory("a", exports=source)], layers=[spec.ElementwiseUnary]),
        mock_backend("B", [Memory("b", imports=source)]),
    ]
    with nnplug.load(chain(NEG, RELU), ["A", "B"], plugins=plugins, lazy=True) as network:
        assert network.plan.edges[1].strategy is strategy
        steps = network.plan._blueprint.steps
        assert any(isinstance(step, Map) for step in steps) == is_mapped
