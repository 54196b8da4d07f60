"""OpenCL's tensor handles: views, imports, exports and copies."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import nnplug
import nnplug_spec as spec
from nnplug_spec import MemorySource, TensorInfo
from support.armnn import armnn_cases
from support.opencl import DEVICE, Bench, make_backend, read

NEG = spec.ElementwiseUnary(spec.UnaryOperation.NEG)
MODES = {
    "default": {},
    "portable": {"kernels": "portable"},
    "discrete": {"share_host_memory": False},
}


@pytest.fixture(scope="module", params=MODES)
def backend(request):
    return make_backend(**MODES[request.param])


@pytest.fixture
def bench(backend):
    return Bench(backend)


@pytest.fixture
def sharing(bench):
    if not bench.factory.export_flags:
        pytest.skip("the device does not share the host's memory")
    return bench


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def negation(bench, x, y):
    node = spec.Node("neg", NEG, [spec.Tensor("x", x.info)], [spec.Tensor("y", y.info)])
    workload = bench.workload(node, {node.inputs[0]: x, node.output: y})
    bench.workloads.after_workloads_created()
    return workload


def negate(bench, x, y):
    negation(bench, x, y).execute()
    bench.workloads.synchronize()


@pytest.mark.parametrize("case", armnn_cases("cl_sub_tensors"))
def test_every_view_that_fits_is_accepted_and_a_kernel_writes_just_that_box(case):
    """Arm NN also refuses views that cut the inner axes. Here strides make those work."""
    bench = Bench(make_backend())
    shape, origin = tuple(case["shape"]), tuple(case["view_origin"])
    expected = counting(*case["parent"])
    parent = bench.handle(TensorInfo(expected.shape), expected)
    box = tuple(slice(start, start + n) for start, n in zip(origin, shape, strict=True))
    fits = expected[box].shape == shape
    assert fits or not case["accepted"]
    for factory in (bench.importer, bench.factory):
        view = factory.create_sub_tensor_handle(parent, shape, origin)
        assert (view is not None) == fits
    if fits:
        negate(bench, view, view)
        expected[box] *= -1
        np.testing.assert_array_equal(read(parent), expected)


def test_copying_into_a_view_leaves_its_gaps_alone(bench):
    expected = counting(4, 5)
    parent = bench.handle(TensorInfo((4, 5)), expected)
    view = bench.factory.create_sub_tensor_handle(parent, (2, 3), (1, 1))
    view.copy_in_from(np.zeros((2, 3), np.float32))
    expected[1:3, 1:4] = 0
    np.testing.assert_array_equal(read(parent), expected)
    np.testing.assert_array_equal(read(view), 0)


def test_a_copy_out_sees_work_that_nobody_waited_for(bench):
    x, y = (bench.handle(TensorInfo((9,)), counting(9)) for _ in range(2))
    negation(bench, x, y).execute()
    np.testing.assert_array_equal(read(y), -counting(9))


def test_a_copy_of_another_shape_or_type_is_refused(bench):
    handle = bench.handle(TensorInfo((3,)))
    for array in (np.zeros(4, np.float32), np.zeros(3, np.int32)):
        with pytest.raises(spec.TensorHandleError, match="does not fit"):
            handle.copy_in_from(array)


def test_asking_the_first_factory_for_an_unmanaged_handle_warns(bench):
    with pytest.warns(UserWarning, match="managed handles only"):
        handle = bench.factory.create_tensor_handle(TensorInfo((3,)), managed=False)
    assert not handle.can_be_imported(counting(3), MemorySource.MALLOC)


def test_mapping_gives_the_exported_address(sharing):
    handle = sharing.handle(TensorInfo((7,)), counting(7))
    assert handle.map().ctypes.data == handle.export_memory(MemorySource.MALLOC).ctypes.data
    handle.unmap()


def test_kernels_work_on_imported_arrays_where_they_lie_and_follow_a_rebind(sharing):
    if not sharing.backend.target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")
    x, y = (sharing.importer.create_tensor_handle(TensorInfo((37,)), managed=False) for _ in "xy")
    workload = negation(sharing, x, y)
    for skew in (1, 2):
        source, target = counting(40)[skew:][:37], np.zeros(40, np.float32)
        source.flags.writeable = False
        x.import_memory(source, MemorySource.MALLOC)
        y.import_memory(target[3:], MemorySource.MALLOC)
        workload.rebind(workload._info)
        workload.execute()
        assert y.map().ctypes.data == target[3:].ctypes.data
        np.testing.assert_array_equal(target, [0, 0, 0, *-source])
        y.unmap()


def test_only_dense_arrays_of_the_right_type_and_context_can_be_imported(bench):
    handle = bench.importer.create_tensor_handle(TensorInfo((4,)), managed=False)
    for array in (counting(8)[::2], counting(5), np.zeros(4, np.int32), [1.0, 2.0, 3.0, 4.0]):
        assert not handle.can_be_imported(array, MemorySource.MALLOC)
    other = cl.Context([bench.backend.device])
    foreign = pyopencl.array.empty(cl.CommandQueue(other), 4, "f")
    with pytest.raises(spec.TensorHandleError, match="backend's context"):
        handle.import_memory(foreign, MemorySource.DEVICE)


def test_an_integrated_gpu_maps_memory_that_its_driver_allocated(monkeypatch):
    monkeypatch.setattr("nnplug_opencl.memory.kind_of", lambda device: "gpu")
    monkeypatch.setattr("nnplug_opencl.backend.shares_host_memory", lambda device: True)
    bench = Bench(make_backend(kernels="portable"))
    x, y = (bench.handle(TensorInfo((9,)), counting(9)) for _ in "xy")
    negate(bench, x, y)
    assert y.memory.buffer.flags & cl.mem_flags.ALLOC_HOST_PTR
    np.testing.assert_array_equal(y.map(), -counting(9))
    y.unmap()


def test_a_discrete_device_neither_imports_nor_exports_host_memory():
    bench = Bench(make_backend(share_host_memory=False))
    assert bench.importer.import_flags == MemorySource.DEVICE
    assert not bench.factory.export_flags | bench.importer.export_flags


@pytest.mark.parametrize("mode", MODES)
def test_a_network_reads_and_writes_pyopencl_arrays_with_no_copy(mode):
    builder = spec.GraphBuilder()
    graph = builder.build({"y": builder.add(NEG, builder.input("x", (8,)))})
    options = {"OpenCL": MODES[mode] | {"device": DEVICE}}
    with nnplug.load(graph, ["OpenCL"], strict=True, options=options) as network:
        queue = cl.CommandQueue(network.backend("OpenCL").context)
        x, y = (pyopencl.array.to_device(queue, counting(12)) for _ in "xy")
        results = network.run({"x": x[4:]}, {"y": y[4:]})
        assert [transfer.imported for transfer in results.transfers] == [True, True]
        np.testing.assert_array_equal(y.get(), [*counting(4), *-counting(12)[4:]])
