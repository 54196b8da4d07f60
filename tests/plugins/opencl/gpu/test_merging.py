"""Layers that a GPU runs together, and the shares of its work items."""

import numpy as np
import pytest
from attrs import evolve

import nnplug
import nnplug_spec as spec
from nnplug_opencl.codegen import teams
from nnplug_opencl.layers.rearranging import MOST_READS
from nnplug_opencl.merging.gpu import merge
from nnplug_opencl.target import Target
from nnplug_spec import GraphBuilder, SubgraphView
from support.models import assert_agrees
from support.opencl import disagreements, make_backend
from support.opencl_cases import ADD, F32, GROUPS, MUL, RELU6, S8, Draft, single

SIGMOID = spec.Activation(spec.ActivationFunction.SIGMOID)


def heads(draft):
    """The queries, keys and values of an attention, as PyTorch's exporter takes them apart."""
    packed = draft.add(spec.Reshape((5, 2, 3, 12)), draft.data((5, 2, 36)))
    packed = draft.add(spec.Transpose((2, 0, 1, 3)), packed)
    results = []
    for index in 0, -2, 7:
        part = draft.add(spec.Gather(0), packed, np.array(index))
        part = draft.add(spec.Transpose((1, 0, 2)), draft.add(spec.Reshape((5, 6, 4)), part))
        results.append(draft.add(MUL, part, np.float32([0.5])))
    return results


def shuffle(draft):
    """Channels joined, interleaved and split, in a type that each step requantizes."""
    joined = draft.then(spec.Concat(1), draft.data((2, 4, 3), S8), draft.data((2, 2, 3), S8))
    mixed = draft.add(spec.Transpose((0, 2, 1, 3)), draft.add(spec.Reshape((2, 2, 3, 3)), joined))
    views = spec.ViewsDescriptor.along((2, 6, 3), 1, [1, 5])
    whole = draft.add(spec.Reshape((2, 6, 3)), mixed)
    return draft.add_many(spec.Splitter(views), whole, quantizations=[None, draft.code(S8)])


def roll(draft):
    """A rotation with one part reversed, a constant joined on, and a broadcast sum."""
    x = draft.data((7, 3))
    late = draft.add(spec.StridedSlice(begin=(6, 0), size=(2, 3), stride=(-1, 1)), x)
    early = draft.add(spec.StridedSlice(begin=(0, 0), size=(5, 3), stride=(1, 1)), x)
    rolled = draft.add(spec.Concat(0), late, draft.constant(draft.draw((1, 3), F32)), early)
    spread = draft.add(spec.BroadcastTo((2, 8, 3)), rolled)
    return [draft.add(RELU6, draft.add(ADD, spread, draft.data((8, 1))))]


def swish(draft):
    x = draft.data((1, 5, 5, 8))
    y = draft.add(spec.Convolution2d(kernel=3), x, *draft.parameters(x, (12, 3, 3, 8)))
    return [draft.add(MUL, y, draft.add(SIGMOID, y))]


def reshaped_sum(draft):
    x = draft.data((6, 8))
    y = draft.add(spec.FullyConnected(), x, *draft.parameters(x, (12, 8)))
    y = draft.add(spec.Reshape((2, 3, 12)), draft.add(MUL, y, draft.data((6, 1))))
    return [draft.add(ADD, y, draft.data((3, 12)))]


def run(case, monkeypatch):
    """Check the case against the reference, and return how many layers each merged one has."""
    answers = []

    def noting(partition, target):
        answers.append(merge(partition, target))
        return answers[-1]

    monkeypatch.setattr("nnplug_opencl.backend.merge", noting)
    with (
        nnplug.load(case.graph, ["OpenCL"], options={"OpenCL": {"kernels": "gpu"}}) as network,
        nnplug.load(case.graph, ["CpuRef"]) as reference,
    ):
        actual, expected = network.run(case.inputs), reference.run(case.inputs)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            assert_agrees({name: actual[name]}, {name: wanted}, 1e-5)
        else:
            assert np.abs(actual[name].astype(int) - wanted).max() <= 1
    return [len(change.part.nodes) for answer in answers for change in answer.substitutions]


def merged(graph):
    views = merge(SubgraphView.of(graph, graph.nodes), Target(family="gpu"))
    return [[node.type for node in change.part.nodes] for change in views.substitutions]


@pytest.mark.parametrize("layers", [heads, shuffle, roll, swish, reshaped_sum])
def test_neighbours_are_merged_into_one_layer_that_gives_their_results(layers, monkeypatch):
    draft = Draft()
    assert len(run(draft.case(*layers(draft)), monkeypatch)) == 1


@pytest.mark.slow
def test_any_run_of_reshapes_transposes_and_slices_gives_its_result(monkeypatch):
    draft, results = Draft(), []
    random = draft.random
    for _ in range(12):
        y = draft.data((4, 6, 10))
        for _ in range(3):
            y = draft.add(spec.Transpose(random.permutation(y.info.rank).tolist()), y)
            size, lengths = y.info.size, []
            for _ in range(random.integers(1, 4)):
                lengths.append(int(random.choice([n for n in range(1, 13) if size % n == 0])))
                size //= lengths[-1]
            y = draft.add(spec.Reshape((size, *lengths)), y)
            rank = y.info.rank
            begin, stride = (size - 1, *[0] * (rank - 1)), (-1, *[1] * (rank - 1))
            kept = max(size - 1, 1), *lengths
            y = draft.add(spec.StridedSlice(begin=begin, size=kept, stride=stride), y)
        results.append(y)
    assert len(run(draft.case(*results), monkeypatch)) >= len(results)


def test_a_product_whose_result_is_needed_elsewhere_keeps_it(monkeypatch):
    draft = Draft()
    (y,) = swish(draft)
    case = draft.case(y)
    assert run(draft.case(y, case.graph.nodes[0].output), monkeypatch) == []


def test_reshapes_at_either_end_stay_views():
    builder = GraphBuilder()
    y = builder.add(spec.Reshape((4, 6)), builder.input("x", (24,), F32))
    y = builder.add(spec.Reshape((3, 8)), builder.add(spec.Transpose((1, 0)), y))
    y = builder.add(spec.Reshape((24,)), builder.add(spec.Transpose((1, 0)), y))
    assert merged(builder.build({"y": y})) == [["Transpose", "Reshape", "Transpose"]]


def test_layers_that_would_take_as_many_passes_together_stay_apart():
    builder = GraphBuilder()
    first = builder.add(RELU6, builder.input("x", (4, 6), F32))
    second = builder.add(spec.Transpose((1, 0)), first)
    assert merged(builder.build({"first": first, "second": second})) == []


def test_layers_whose_results_nobody_reads_are_left_alone():
    builder = GraphBuilder()
    x = builder.input("x", (4, 6), F32)
    builder.add(RELU6, builder.add(spec.Transpose((1, 0)), x))
    assert merged(builder.build({"y": builder.add(spec.Softmax(), x)})) == []


def test_a_kernel_does_not_grow_with_the_paths_through_its_layers():
    builder = GraphBuilder()
    y = builder.input("x", (4, 4), F32)
    for _ in range(40):
        y = builder.add(ADD, y, builder.add(spec.Transpose((1, 0)), y))
    groups = merged(builder.build({"y": y}))
    assert groups
    assert all(2 ** types.count("ElementwiseBinary") <= MOST_READS for types in groups)


def test_a_join_of_more_parts_than_a_kernel_takes_is_copied_part_by_part():
    parts = [(2, 1 + number % 2) for number in range(MOST_READS + 1)]
    cases = [single(spec.Concat(1), F32, *parts), single(spec.Concat(1), F32, *parts[1:])]
    assert disagreements(make_backend(kernels="gpu"), cases) == []


def test_work_items_that_take_several_elements_cover_them_all(monkeypatch):
    monkeypatch.setattr(Target, "items_to_fill", 100)
    cases = [
        single(ADD, F32, (3, 211), (211,)),
        single(MUL, S8, (512,), (512,)),
        single(spec.Transpose((1, 0)), F32, (19, 11)),
        single(spec.Concat(1), S8, (5, 70), (5, 33)),
    ]
    assert disagreements(make_backend(kernels="gpu"), cases) == []


@pytest.mark.slow
@pytest.mark.parametrize("team", [8, 32])
def test_teams_that_share_a_work_group_keep_to_their_own_rows(monkeypatch, team):
    monkeypatch.setattr(teams, "choose_team", lambda rows, length, target: team)
    cases = [
        single(spec.Softmax(), F32, (19, 49)),
        single(spec.LayerNormalization(), F32, (5, 300), (300,), (300,)),
        single(spec.Reduce(spec.ReduceOperation.MAX, (1,)), S8, (17, 20)),
        *list(GROUPS["recurrences"]())[1:3],
    ]
    assert disagreements(make_backend(kernels="gpu"), cases) == []


def test_many_short_rows_get_small_teams_and_a_lone_row_a_whole_group():
    target = Target(family="gpu", compute_units=100)
    assert teams.choose_team(50_000, 49, target) == 8
    assert teams.choose_team(50_000, 4096, target) == teams.choose_team(1, 200, target) == 128
    assert teams.choose_team(1, 200, evolve(target, max_work_group_size=48)) == 32
