"""The layers of a decoding step on the GPU family, against CpuRef."""

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug_opencl.gpu import matrix_vector
from nnplug_opencl.gpu.matrix_vector import Sharing
from nnplug_opencl.layers.rearranging import MOST_READS
from support.opencl import Bench, make_backend, read
from support.opencl_cases import ADD, F32, MUL, S8, Draft, single, weighted
from support.opencl_gpu import AlignedBench, assert_merged, assert_right, in_half

SIGMOID = spec.Activation(spec.ActivationFunction.SIGMOID)


def plain(draft, x, columns):
    return draft.add(spec.FullyConnected(), x, *draft.parameters(x, (columns, x.shape[-1])))


def blocks(draft, columns, depth, bits, size, zeros):
    """The weights, scales and zero points of a matrix, whose zero points are `zeros` if given."""
    shape = columns, depth // size
    codes = draft.draw((*shape, size * bits // 8), spec.DataType.UNSIGNED8)
    if zeros is None:
        zeros = draft.random.uniform(0, 2**bits, shape)
    return codes, draft.draw(shape, F32) / 2**bits, np.float32(zeros)


def packed(draft, x, columns, bits=4, size=16, zeros=((8,),)):
    layer = spec.BlockQuantizedFullyConnected(bits=bits, block_size=size)
    matrix = blocks(draft, columns, x.shape[-1], bits, size, zeros)
    return draft.add(layer, x, *matrix, draft.draw([columns], F32))


def packed_case(rows, depth, *arguments):
    draft = Draft()
    y = packed(draft, draft.data((rows, depth)), 13, *arguments)
    return draft.case(draft.add(ADD, y, draft.data(y.shape)))


def normalized(draft, shape):
    return draft.add(spec.RmsNormalization(), draft.data(shape), draft.draw(shape[-1:], F32))


@pytest.mark.parametrize(
    ("sharing", "bench"),
    [
        (Sharing(8, 4, 2), AlignedBench),
        pytest.param(Sharing(32, 1, 1), Bench, marks=pytest.mark.slow),
    ],
)
def test_the_sharing_does_not_change_a_product_of_few_rows(monkeypatch, sharing, bench):
    monkeypatch.setattr(matrix_vector, "choose_sharing", lambda *sizes: sharing)
    case = weighted(spec.FullyConnected(), F32, (3, 168), 67)
    assert_right([case, in_half(case), in_half(packed_case(1, 288))], bench=bench)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 9])
def test_codes_of_each_width_are_read_as_they_are_packed(rows):
    cases = [packed_case(rows, 96, *form) for form in [(2, 32, None), (4, 48, None), (8, 16, None)]]
    odd = packed_case(rows, 15, 8, 3, [[128]])
    assert_right([*cases, in_half(cases[1]), odd, in_half(odd)])


@pytest.mark.parametrize("project", [plain, pytest.param(packed, marks=pytest.mark.slow)])
def test_a_gate_and_the_norm_before_it_are_one_kernel(project):
    draft = Draft()
    x = normalized(draft, (2, 48))
    gate, up = project(draft, x, 21), project(draft, x, 21)
    y = draft.add(MUL, draft.add(MUL, gate, draft.add(SIGMOID, gate)), up)
    assert_merged(in_half(draft.case(y)), [6])


def test_projections_take_their_shared_norm_and_their_rotations():
    draft = Draft()
    x, results = normalized(draft, (2, 1, 16)), []
    for heads, pairs, interleaved in (3, 4, False), (2, 3, False), (1, 3, True):
        y = draft.add(spec.Reshape((2, heads, 1, 8)), plain(draft, x, heads * 8))
        cos, sin = (draft.add(SIGMOID, draft.data((2, 1, 1, pairs))) for _ in range(2))
        results.append(draft.add(spec.RotaryEmbedding(interleaved=interleaved), y, cos, sin))
    assert_merged(draft.case(*results, plain(draft, x, 5)), [11])


def test_products_stay_apart_if_one_needs_what_is_made_of_the_other():
    draft = Draft()
    x = draft.data((1, 8))
    shares = draft.add(spec.Softmax(), plain(draft, x, 6))
    assert_merged(draft.case(draft.add(MUL, plain(draft, x, 6), shares)), [])


def test_arithmetic_that_doubles_its_source_at_each_step_is_cut_short():
    draft = Draft()
    y = plain(draft, draft.data((1, 8)), 8)
    for _ in range(14):
        y = draft.add(ADD, y, draft.add(SIGMOID, y))
    with nnplug.load(
        draft.case(y).graph, ["OpenCL"], options={"OpenCL": {"kernels": "gpu"}}, lazy=True
    ) as network:
        layers = [node.layer for node in network.plan.graph.nodes]
    sizes = [len(layer.payload.nodes) for layer in layers if isinstance(layer, spec.PreCompiled)]
    assert sizes and 2 ** (max(sizes) // 2) <= 2 * MOST_READS


def test_a_norm_that_others_read_is_stored():
    draft = Draft()
    x = normalized(draft, (1, 8))
    assert_merged(draft.case(draft.add(ADD, plain(draft, x, 8), x)), [])


@pytest.mark.slow
def test_norms_rotations_and_lookups_agree_on_their_own():
    draft = Draft()
    matrix, indices = blocks(draft, 5, 24, 4, 8, None), draft.given(np.int64([[4, -2], [9, -9]]))
    cases = [
        draft.case(draft.add(spec.BlockQuantizedGather(block_size=8), *matrix, indices)),
        *(single(spec.RmsNormalization(), F32, (3, n), (n,)) for n in (7, 200)),
        single(spec.RotaryEmbedding(), F32, (2, 3, 9), (1, 3, 4), (1, 3, 4)),
        single(spec.RotaryEmbedding(interleaved=True), F32, (2, 3, 8), (2, 1, 3), (2, 1, 3)),
    ]
    assert_right([*cases, *map(in_half, cases)], bench=Bench)


def cache_case(axis, update, starts):
    draft = Draft()
    code = draft.code(S8)
    cache, new = (draft.given(draft.draw(shape, S8), code) for shape in ((3, 2, 50, 5), update))
    return draft.case(draft.add(spec.CacheUpdate(axis), cache, new, draft.given(np.int32(starts))))


def test_a_cache_update_leaves_out_what_falls_beyond_the_cache():
    cases = [cache_case(2, (3, 2, 4, 5), [-1, 48, 2**31 - 1]), cache_case(0, (2, 2, 50, 5), [2])]
    assert_right(cases)


def test_a_cache_may_be_updated_where_it_lies():
    case, bench = cache_case(2, (3, 2, 4, 5), [7]), Bench(make_backend(kernels="gpu"))
    (node,), (cache, update, _) = case.graph.nodes, case.inputs.values()
    handles = {x: bench.handle(x.info, case.inputs[x.name]) for x in node.inputs}
    handles[node.output] = handles[node.inputs[0]]
    workload = bench.workload(node, handles)
    bench.workloads.after_workloads_created()
    workload.execute()
    expected = np.concatenate([cache[:, :, :7], update, cache[:, :, 11:]], 2)
    np.testing.assert_array_equal(read(handles[node.output]), expected)
