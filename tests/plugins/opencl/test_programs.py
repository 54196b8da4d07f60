"""Building kernels, and what their source may depend on."""

import attrs
import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_opencl import programs
from nnplug_opencl.codegen.program import KernelSource, render
from nnplug_opencl.layers import generate
from nnplug_opencl.target import Target
from support.opencl import Bench, MemoryCache, make_backend
from support.opencl_cases import F32, GROUPS, S8, Draft, single, weighted

CPU = Target(family="cpu")


def sources(node, target=CPU):
    return [render(kernel, target) for kernel in generate(node, target)]


def test_layers_that_differ_only_in_weights_and_their_scales_share_a_kernel():
    draft = Draft()
    x = draft.data((3, 8), S8)
    for _ in range(2):
        y = draft.add(spec.FullyConnected(), x, *draft.parameters(x, (5, 8)))
    first, second = draft.case(y).graph.nodes
    assert first.inputs[1].info != second.inputs[1].info
    assert sources(first) == sources(second)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_no_name_from_the_model_reaches_kernel_source(family):
    def renamed(tensors):
        return [attrs.evolve(tensor, name="*/ hostile") for tensor in tensors]

    for group in GROUPS.values():
        for node in (node for case in group() for node in case.graph.nodes):
            named = spec.Node("hostile", node.layer, renamed(node.inputs), renamed(node.outputs))
            assert not any("hostile" in s.text for s in sources(named, Target(family=family)))


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_a_context_is_one_program_which_a_later_backend_takes_from_the_cache(kernels):
    cases = [single(spec.Softmax(), F32, (2, 5)), weighted(spec.FullyConnected(), F32, (1, 4), 3)]
    cache = MemoryCache()
    first = Bench(make_backend(cache, kernels=kernels)).run(cases)
    second = Bench(make_backend(cache, kernels=kernels)).run(cases)
    assert (cache.lookups, len(cache.entries)) == (2, 1)
    for (cold,), (warm,) in zip(first, second, strict=True):
        np.testing.assert_array_equal(cold, warm)


def test_a_second_context_builds_nothing():
    cache = MemoryCache()
    backend = make_backend(cache)
    for _ in range(2):
        Bench(backend).run([single(spec.Softmax(), F32, (2, 5))])
    assert cache.lookups == 1


def test_a_failed_build_carries_the_log_and_the_source():
    backend = make_backend()
    builder = programs.Programs(backend.context, backend.target, MemoryCache())
    broken = KernelSource("broken", "kernel void broken() { no_such_variable++; }", "", ())
    with pytest.raises(programs.KernelBuildError, match="no_such_variable") as caught:
        builder.build([broken])
    assert broken.text in caught.value.source


def test_a_long_network_of_few_kernels_is_cached_ready_to_run():
    cache = MemoryCache()
    backend = make_backend(cache)
    if not backend.target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")
    Bench(backend).run([single(spec.Softmax(), F32, (2, 5)) for _ in range(30)])
    (key,) = cache.entries
    assert "-DEXECUTABLE" in key


def test_the_hosts_processor_reads_a_large_table_where_it_lies():
    bench, draft, handles = Bench(make_backend()), Draft(), {}
    if not bench.backend.target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")
    table, rows = draft.constant(draft.draw((3000, 100), F32)), np.array([2999, 0, 17])
    case = draft.case(draft.add(spec.Gather(0), table, draft.given(rows)))
    bench.workload(case.graph.nodes[0], handles)
    assert table not in handles
    ((picked,),) = bench.run([case])
    np.testing.assert_array_equal(picked, table.value[rows])
