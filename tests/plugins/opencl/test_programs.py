"""Building kernels, and what their source may depend on."""

import attrs
import numpy as np
import pyopencl as cl
import pytest

import nnplug_spec as spec
from nnplug_opencl import compiler, programs
from nnplug_opencl.codegen.program import KernelSource, render
from nnplug_opencl.layers import generate
from nnplug_opencl.target import Target
from support.opencl import Bench, MemoryCache, disagreements, make_backend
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
    with pytest.raises(compiler.KernelBuildError, match="no_such_variable") as caught:
        builder.build([broken])
    assert broken.text in caught.value.source


def test_a_binary_that_the_driver_rejects_is_built_again_once():
    cache, cases = MemoryCache(), [single(spec.Softmax(), F32, (2, 5))]
    assert disagreements(make_backend(cache), cases) == []
    ((key, binary),) = cache.entries.items()
    cache.entries[key] = binary[:8] + bytes(40) + binary[48:]
    for _ in range(2):
        assert disagreements(make_backend(cache), cases) == []
        assert len(cache.entries) == 2


def test_a_driver_that_rejects_all_its_binaries_does_not_fill_the_cache(monkeypatch):
    monkeypatch.setattr(programs, "from_binary", lambda *arguments: None)
    cache = MemoryCache()
    for _ in range(6):
        assert disagreements(make_backend(cache), [single(spec.Softmax(), F32, (2, 5))]) == []
    assert len(cache.entries) == 4


def test_a_build_log_raises_no_warning_and_the_binary_loads(recwarn):
    context, source = make_backend().context, '#warning "note"\nkernel void nothing() {}'
    binary = compiler.binary_of(compiler.from_source(context, source, ""))
    assert cl.Kernel(compiler.from_binary(context, binary, ""), "nothing").num_args == 0
    assert not recwarn


def test_needing_pocls_whole_header_is_logged(caplog):
    backend = make_backend()
    if not backend.target.is_batched:
        pytest.skip("needs PoCL on x86-64 Linux")
    builder = programs.Programs(backend.context, backend.target, MemoryCache())
    builder.build([KernelSource("k", "kernel void k(global float *x) { *x = cbrt(*x); }", "", ())])
    assert "whole header" in caplog.text
    assert "cbrt" in caplog.text


def test_the_identity_that_keys_the_cache_has_the_devices_version():
    backend = make_backend()
    assert backend.device.version.strip() in backend.device_identity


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
