"""Devices with small buffers, work groups or local memory."""

import math

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug_opencl import backend as backend_module
from nnplug_opencl.codegen.kernel import Packed, scratch_bytes
from nnplug_opencl.devices import describe
from nnplug_opencl.layers import generate
from nnplug_opencl.memory import SplitArena
from nnplug_opencl.target import Target
from support.models import assert_agrees
from support.opencl import disagreements, make_backend
from support.opencl_cases import ADD, F32, GROUPS, S8, Draft, single, weighted

LARGEST = 16384


def every_node():
    return [node for group in GROUPS.values() for case in group() for node in case.graph.nodes]


@pytest.fixture
def run(monkeypatch):
    """Runs a case on a device with small buffers, checks it, and returns the plan."""

    def small(*arguments, **options):
        return attrs.evolve(describe(*arguments, **options), max_buffer_bytes=LARGEST)

    monkeypatch.setattr(backend_module, "describe", small)

    def run(case, **options):
        options = {"OpenCL": {"kernels": "portable", **options}}
        with (
            nnplug.load(case.graph, ["OpenCL", "CpuRef"], options=options) as network,
            nnplug.load(case.graph, ["CpuRef"]) as reference,
        ):
            assert_agrees(network.run(case.inputs), reference.run(case.inputs))
            return network.plan

    return run


@pytest.mark.parametrize("shares", [True, False])
def test_an_arena_beyond_the_largest_buffer_is_cut_into_several(run, shares):
    draft = Draft()
    branches = [draft.data((25, 100))]
    for _ in range(5):
        branches.append(draft.add(spec.Softmax(), branches[-1]))
    y = branches.pop()
    for branch in branches:
        y = draft.add(spec.Softmax(), draft.add(ADD, y, branch))
    plan = run(draft.case(y), share_host_memory=shares)
    assert {layer.backend for layer in plan.layers} == {"OpenCL"}
    assert plan.memory.arena_bytes > 3 * LARGEST


def test_places_that_are_apart_in_an_arena_stay_apart_in_its_buffers():
    arena, random = SplitArena(10 * LARGEST, LARGEST, bytearray), np.random.default_rng(0)
    for _ in range(20):
        ends = np.cumsum(random.integers(1, LARGEST, 10, endpoint=True)).tolist()
        sizes = np.diff([0, *ends]).tolist()
        places = [
            (*arena.locate(e - size, size), size) for e, size in zip(ends, sizes, strict=True)
        ]
        for number, (block, start, size) in enumerate(places):
            assert start + size <= len(block) <= LARGEST
            block[start : start + size] = [number] * size
        for number, (block, start, size) in enumerate(places):
            assert set(block[start : start + size]) == {number}


def test_a_tensor_or_constant_beyond_the_largest_buffer_goes_to_the_next_backend(run):
    for case in single(ADD, F32, (5000,), (1,)), weighted(spec.FullyConnected(), F32, (1, 80), 80):
        (layer,) = run(case).layers
        assert layer.backend == "CpuRef"
        assert "largest buffer holds 16,384" in repr(layer)


def test_a_layer_whose_scratch_is_beyond_the_largest_buffer_goes_to_the_next_backend(run):
    draft = Draft()
    shapes = (1, 200, 2), (32, 2), (32, 8), (32,), (1, 8), (1, 8)
    sequence, *_ = draft.add_many(spec.Lstm(), *map(draft.data, shapes))
    lstm, softmax = run(draft.case(draft.add(spec.Softmax(), sequence))).layers
    assert (lstm.backend, softmax.backend) == ("CpuRef", "OpenCL")
    assert "scratch" in repr(lstm)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_weights_that_packing_would_make_too_large_are_not_packed_that_way(family):
    wide = weighted(spec.DepthwiseConvolution2d(kernel=3), S8, (1, 3, 3, 512), 512)
    for node in [*every_node(), *wide.graph.nodes]:
        largest = max(4096, *(tensor.info.nbytes for tensor in node.inputs + node.outputs))
        if not isinstance(node.layer, spec.Lstm):
            kernels = generate(node, Target(family=family, max_buffer_bytes=largest))
            packed = [a for k in kernels for a in k.arguments.values() if isinstance(a, Packed)]
            assert max([scratch_bytes(kernels), *(a.make().nbytes for a in packed)]) <= largest


@pytest.mark.parametrize(
    ("items", "local_bytes"), [(1, 1024), (16, 32768), (48, 4096), (256, 1024)]
)
def test_no_kernel_needs_more_than_the_devices_work_group_or_local_memory(items, local_bytes):
    target = Target(family="gpu", max_work_group_size=items, local_memory_bytes=local_bytes)
    for kernel in (kernel for node in every_node() for kernel in generate(node, target)):
        assert math.prod(kernel.local_size) <= items
        assert kernel.local_bytes <= local_bytes


def test_kernels_for_a_small_work_group_agree_with_the_reference():
    backend = make_backend(kernels="gpu")
    backend.target = attrs.evolve(backend.target, max_work_group_size=4)
    cases = [weighted(spec.FullyConnected(), F32, (9, 32), 7), single(spec.Softmax(), F32, (3, 70))]
    assert disagreements(backend, cases) == []
