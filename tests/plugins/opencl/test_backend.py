"""The backend under the host: fusion, sharing with CpuRef, and profiling."""

import itertools
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.conformance import check
from nnplug_opencl.support import LAYER_SUPPORT
from support.models import assert_agrees, model_path
from support.opencl import Bench, make_backend, read
from support.opencl_cases import ADD, F32, MUL, RELU6, Draft, weighted


def run(case, backend, **arguments):
    with nnplug.load(case.graph, [backend], **arguments) as network:
        return network.run(case.inputs), network.plan


def test_declaring_the_backend_loads_no_driver():
    script = (
        "import sys, nnplug_opencl as m; m.nnplug_backends(); sys.exit('pyopencl' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_layer_of_the_contract_but_the_stand_in_has_a_rule():
    assert {rule.layer for rule in LAYER_SUPPORT.rules} == set(spec.LAYER_TYPES) - {spec.StandIn}


def test_a_tensor_beyond_32_bit_indices_is_declined():
    builder = spec.GraphBuilder()
    graph = builder.build({"y": builder.add(RELU6, builder.input("x", (2**16, 2**15)))})
    assert "32-bit" in LAYER_SUPPORT.is_layer_supported(graph.nodes[0]).reason


def test_a_residual_block_and_a_run_of_elementwise_layers_are_one_workload_each():
    def tail(draft, y):
        block = draft.add(RELU6, draft.add(ADD, y, draft.data(y.shape)))
        sine = draft.add(spec.ElementwiseUnary(spec.UnaryOperation.SIN), block)
        return draft.add(MUL, sine, draft.data((6,)))

    case = weighted(spec.Convolution2d(kernel=3), F32, (1, 5, 5, 4), 6, tail=tail)
    results, plan = run(case, "OpenCL", strict=True)
    patterns = [layer.runs_as.layer.pattern for layer in plan.layers]
    assert patterns == ["convolution"] * 3 + ["elementwise"] * 2
    assert_agrees(results, run(case, "CpuRef")[0])


@pytest.mark.parametrize("options", [{}, {"kernels": "portable"}, {"share_host_memory": False}])
def test_layers_that_alternate_with_the_reference_agree_and_no_buffers_overlap(
    options, monkeypatch
):
    wrapped, make_buffer = [], cl.Buffer

    def record(context, flags, size=0, hostbuf=None):
        if flags & cl.mem_flags.USE_HOST_PTR:
            wrapped.append(hostbuf)
        return make_buffer(context, flags, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", record)
    draft = Draft()
    y = draft.data((5, 9))
    for _ in range(3):
        y = draft.add(
            spec.Softmax(), draft.add(spec.FullyConnected(), y, *draft.parameters(y, (9, 9)))
        )
    case = draft.case(y)
    results, _ = run(case, "OpenCL", pins={"Softmax": "CpuRef"}, options={"OpenCL": options})
    assert_agrees(results, run(case, "CpuRef")[0])
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(wrapped, 2))


def test_a_model_split_with_the_reference_shares_every_crossing_tensor_by_address():
    if not make_backend().target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")

    def address(handle):
        with spec.ManagedConstTensorHandle(handle) as guard:
            return guard.map().ctypes.data

    pins, inputs = {"DepthwiseConvolution2d": "CpuRef"}, {"input_1": np.ones((1, 96, 96, 3), "f")}
    network = nnplug.load(model_path("vww_f32.tflite"), ["OpenCL"], pins=pins)
    with network, network._loaded.borrow_context(inputs, profiled=False) as (context, buffers):
        context.run(buffers, {})
        plan, handles = context.plan, context.table.handles
        backend = {layer.name: layer.backend for layer in plan.layers}
        crossing = [
            e
            for e in plan.edges
            if len({backend.get(e.source), backend.get(e.target)} - {None}) > 1
        ]
        assert (len(crossing), plan.copied_bytes) == (26, 0)
        for edge in crossing:
            assert edge.strategy is spec.EdgeStrategy.EXPORT_TO_TARGET
            writer, reader = (
                handles[plan.slot(edge.tensor, backend[n])] for n in (edge.source, edge.target)
            )
            assert writer.factory.id != reader.factory.id
            assert address(writer) == address(reader)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_a_profiled_workload_reports_the_devices_time_once_it_has_run(kernels):
    bench, draft = Bench(make_backend(kernels=kernels)), Draft()
    (node,) = draft.case(draft.add(RELU6, draft.data((100_000,)))).graph.nodes
    profiler = bench.workloads.create_profiling_context()
    handles = {node.inputs[0]: bench.handle(node.output.info, np.full(100_000, 7, np.float32))}
    workload = bench.workload(node, handles)
    bench.workloads.after_workloads_created()
    assert profiler.device_seconds(workload) is None
    workload.execute()
    bench.workloads.synchronize()
    assert profiler.device_seconds(workload) > 0
    np.testing.assert_array_equal(read(handles[node.output]), 6)


@pytest.mark.long
def test_the_backend_passes_the_conformance_kit(tmp_path):
    report = check("OpenCL", effort="quick", reproducers=tmp_path)
    assert [str(failure) for failure in report.failures] == []
    assert report.passed > 100
