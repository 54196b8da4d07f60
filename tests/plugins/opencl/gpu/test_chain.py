"""Brief layers that share a launch."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device

import nnplug
import nnplug_spec as spec
from nnplug_opencl.gpu import product
from nnplug_opencl.gpu.tiling import Tiling
from nnplug_opencl.launching import chain, gpu_chains
from nnplug_opencl.launching.phases import Access, phases
from nnplug_opencl.target import Target
from support.models import assert_agrees
from support.opencl import disagreements, make_backend
from support.opencl_cases import ADD, F32, MUL, Draft, weighted

OPTIONS = {"OpenCL": {"kernels": "gpu", "share_host_memory": False}}


class OneAtATime(ThreadPoolExecutor):
    """Oclgrind can crash when two threads build programs at once."""

    def submit(self, *call):
        wait([future := super().submit(*call)])
        return future


@pytest.fixture
def launched(monkeypatch):
    """Lists the kinds of the kernels that are launched."""
    backend = make_backend()
    if "Oclgrind" in backend.device_identity:
        monkeypatch.setattr(Target, "is_chained", True)
        # It knows of no order between work groups, so it would call every step a race.
        monkeypatch.setattr(chain, "GROUPS_IN_A_CHAIN", 1)
        monkeypatch.setattr(gpu_chains, "ThreadPoolExecutor", OneAtATime)
    elif not backend.target.is_chained:
        pytest.skip("needs an NVIDIA GPU, or Oclgrind, under which test_simulated.py runs it")
    monkeypatch.setattr(gpu_chains, "_FEWEST_WORKLOADS", 1)
    monkeypatch.setattr(gpu_chains, "_MOST_GROUPS_PER_UNIT", 32)
    kinds, enqueue = [], cl.enqueue_nd_range_kernel

    def record(queue, kernel, *sizes):
        kinds.append(kernel.function_name.rsplit("_", 1)[0])
        return enqueue(queue, kernel, *sizes)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", record)
    return kinds


def block(side=9):
    """A product, a depthwise convolution, a pool and a sum, each of several work groups."""
    draft = Draft()
    x = draft.data((1, side, side, 8))
    wide = draft.add(spec.Convolution2d(kernel=1), x, *draft.parameters(x, (40, 1, 1, 8)))
    depthwise = spec.DepthwiseConvolution2d(kernel=3, padding=1)
    y = draft.add(depthwise, wide, *draft.parameters(wide, (1, 3, 3, 40), 3))
    y = draft.add(spec.Pooling2d(algorithm=spec.PoolingAlgorithm.MAX, kernel=3, padding=1), y)
    return draft.case(draft.add(ADD, y, wide))


def assert_runs_agree(case, launched, **arguments):
    """Several runs on new inputs, since each launch must leave the counters ready for the next."""
    with (
        nnplug.load(case.graph, ["OpenCL"], options=OPTIONS, **arguments) as network,
        nnplug.load(case.graph, ["CpuRef"]) as reference,
    ):
        for shift in range(3):
            inputs = {name: np.roll(value, shift) for name, value in case.inputs.items()}
            launched.clear()
            assert_agrees(network.run(inputs), reference.run(inputs), 1e-5)


def test_brief_layers_take_one_launch(launched):
    assert_runs_agree(block(), launched)
    assert launched == ["run"]


def test_steps_share_a_phase_unless_one_writes_bytes_that_another_touches():
    def step(read, written):
        return [
            Access(0, read, read + 8, writes=False),
            Access(0, written, written + 8, writes=True),
        ]

    steps = [
        step(0, 8),
        step(0, 16),
        step(20, 32),
        step(0, 24),
        step(0, 28),
        [Access(1, 0, 99, True)],
    ]
    assert list(phases(steps)) == [range(2), range(2, 3), range(3, 4), range(4, 6)]


def test_layers_that_run_side_by_side_are_all_waited_for(launched):
    draft = Draft()
    x = draft.data((1, 13, 11, 8))
    windows = [{"kernel": size, "padding": size // 2} for size in (1, 3, 5)]
    pools = [draft.add(spec.Pooling2d(spec.PoolingAlgorithm.MAX, **each), x) for each in windows]
    assert_runs_agree(draft.case(draft.add(MUL, draft.add(ADD, *pools[:2]), pools[2])), launched)
    assert launched == ["run"]


def test_a_chain_of_many_buffers_launches_its_first_steps_ahead(launched, monkeypatch):
    monkeypatch.setattr(chain, "_HEAD_STEPS", 1)
    assert_runs_agree(block(), launched)
    assert launched == ["run", "run"]


def test_many_kinds_of_kernel_are_shared_among_a_few_chains(launched, monkeypatch):
    monkeypatch.setattr(gpu_chains, "_KERNELS_WORTH_A_PROGRAM", 2)
    assert_runs_agree(block(), launched)
    assert launched == ["run", "run"]


def test_a_long_layer_is_launched_between_those_around_it(launched, monkeypatch):
    def is_brief(self, workload):
        return not workload.launches[0].source.name.startswith("depthwise")

    monkeypatch.setattr(gpu_chains.ChainedWorkloadFactory, "_is_brief", is_brief)
    assert_runs_agree(block(), launched)
    assert launched == ["run", "depthwise", "run"]


def test_a_chain_stops_where_another_backend_takes_over(launched):
    assert_runs_agree(block(), launched, pins={"DepthwiseConvolution2d": "CpuRef"})
    assert launched == ["run", "run"]


def test_layers_with_more_buffers_than_a_kernel_takes_get_several_chains(launched, monkeypatch):
    monkeypatch.setattr(gpu_chains, "_MOST_PARAMETER_BYTES", 8 * (chain.OWN_PARAMETERS + 4))
    assert_runs_agree(block(), launched)
    assert launched == ["run", "run"]


def test_layers_may_each_have_scratch_memory_in_a_buffer_of_its_own(launched, monkeypatch):
    split = Tiling(4, 1, 2, 2, splits=2)
    monkeypatch.setattr(product, "choose_tiling", lambda *sizes, **limits: split)
    cases = [weighted(spec.FullyConnected(), F32, (3, 20), 8) for _ in range(2)]
    assert disagreements(make_backend(**OPTIONS["OpenCL"]), cases) == []
    assert launched == ["run"]


def test_workers_for_which_the_device_has_no_room_are_not_waited_for(launched, monkeypatch):
    if "Oclgrind" in make_backend().device_identity:
        pytest.skip("it has room for one work group, which the other tests cover")
    monkeypatch.setattr(chain, "GROUPS_IN_A_CHAIN", 32)
    draft, groups = Draft(), 16 * make_backend().target.compute_units
    x = draft.data((groups, 128))
    assert_runs_agree(draft.case(draft.add(ADD, draft.add(spec.Softmax(), x), x)), launched)
    assert launched == ["run"]


def test_chains_of_several_threads_share_the_device(launched):
    if "Oclgrind" in make_backend().device_identity:
        pytest.skip("it runs one kernel at a time")
    case = block(side=40)
    feeds = [{name: np.roll(x, shift) for name, x in case.inputs.items()} for shift in range(8)]
    with nnplug.load(case.graph, ["CpuRef"]) as reference:
        expected = [reference.run(inputs) for inputs in feeds]
    with (
        nnplug.load(case.graph, ["OpenCL"], options=OPTIONS) as network,
        ThreadPoolExecutor(8) as threads,
    ):
        for actual, wanted in zip(
            threads.map(network.run, feeds * 200), expected * 200, strict=True
        ):
            assert_agrees(actual, wanted, 1e-5)
    assert set(launched) == {"run"}


def test_a_chain_follows_the_callers_device_arrays(launched):
    case = block()
    ((name, values),) = case.inputs.items()
    queue = cl.CommandQueue(make_backend(**OPTIONS["OpenCL"]).context)
    with (
        nnplug.load(case.graph, ["OpenCL"], options=OPTIONS) as network,
        nnplug.load(case.graph, ["CpuRef"]) as reference,
    ):
        for shift, is_on_device in enumerate([True, True, False, True]):
            host = np.roll(values, shift)
            outputs = network.run({name: to_device(queue, host) if is_on_device else host})
            assert next(t.imported for t in outputs.transfers if t.name == name) == is_on_device
            assert_agrees(outputs, reference.run({name: host}), 1e-5)
