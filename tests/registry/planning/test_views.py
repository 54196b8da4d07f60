"""Splitter, Concat and Reshape as views, and layers that work in place."""

import attrs
import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.plan.steps import Execute
from support.graphs import (
    ADD,
    AS_WRITTEN,
    NEG,
    RELU,
    assert_computes,
    chain,
    random_inputs,
    split,
)
from support.mocks import Factory, Memory, mock_backend

VIEWING = Memory("m", views=True)


def split_and_join(axis, shape=(4, 6, 3, 4)):
    builder = spec.GraphBuilder()
    x = builder.add(NEG, builder.input("x", shape), name="first")
    a, b = split(builder, x, axis, [1, shape[axis] - 1])
    parts = builder.add(RELU, b, name="relu"), builder.add(NEG, a, name="neg")
    joined = builder.add(spec.Concat(axis), *parts, name="join")
    return builder.build({"y": builder.add(NEG, joined, name="last")})


def views(graph, backend, **arguments):
    """The names of the layers that have nothing to run. The results must be right too."""
    plugins, id = ([], backend) if isinstance(backend, str) else ([backend], backend.id)
    arguments.setdefault("optimizations", AS_WRITTEN)
    with nnplug.load(graph, [id], plugins=plugins, **arguments) as network:
        assert_computes(network, graph)
        executed = {
            step.node.name for step in network.plan._blueprint.steps if isinstance(step, Execute)
        }
        return {node.name for node in graph.nodes} - executed


@pytest.mark.parametrize("backend", ["CpuRef", "OpenCL"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_splitter_and_a_concat_on_an_outer_axis_move_no_byte(backend, axis):
    assert views(split_and_join(axis), backend, strict=True) == {"split", "join"}


def test_views_are_the_same_bytes_by_address():
    log, graph = [], split_and_join(0)
    with nnplug.load(graph, ["M"], plugins=[mock_backend("M", [VIEWING], log=log)]) as network:
        network.run(random_inputs(graph))
    address = {
        name: (inputs[0].ctypes.data, outputs[0].ctypes.data) for name, inputs, outputs in log
    }
    row = 6 * 3 * 4 * 4
    assert (address["neg"][0], address["relu"][0]) == (
        address["first"][1],
        address["first"][1] + row,
    )
    assert (address["relu"][1], address["neg"][1]) == (
        address["last"][0],
        address["last"][0] + 3 * row,
    )


@pytest.mark.parametrize(
    ("memory", "strided", "axis", "expected"),
    [
        (VIEWING, False, 1, set()),
        (VIEWING, True, 1, {"split", "join"}),
        (VIEWING, True, 3, {"split", "join"}),
        (Memory("m"), True, 0, set()),
        (attrs.evolve(VIEWING, padded_for=("Activation",)), True, 3, set()),
        (attrs.evolve(VIEWING, padded_for=("Activation",)), True, 0, {"split", "join"}),
    ],
)
def test_a_view_needs_the_factorys_and_the_workloads_consent(memory, strided, axis, expected):
    assert views(split_and_join(axis), mock_backend("M", [memory], strided=strided)) == expected


def test_one_refused_view_makes_the_whole_layer_copy(monkeypatch):
    monkeypatch.setattr(Factory, "accepts_sub_tensor", lambda self, parent, shape, at: at[0] != 1)
    assert views(split_and_join(0), mock_backend("M", [VIEWING])) == {"join"}


def test_a_concat_of_another_factorys_tensor_copies():
    memory = attrs.evolve(VIEWING, exports=spec.MemorySource.MALLOC)
    pins = {"join": "CpuRef"}
    assert views(split_and_join(0), mock_backend("M", [memory]), pins=pins) == {"split"}


@pytest.mark.parametrize("backend", ["CpuRef", "OpenCL"])
def test_parts_of_another_quantization_are_copied_and_requantized(backend):
    builder, s8 = spec.GraphBuilder(), spec.DataType.QASYMM_S8
    fine, coarse = spec.Quantization(1), spec.Quantization(2)
    a, b = builder.input("a", (2,), s8, fine), builder.input("b", (2,), s8, coarse)
    splitter = spec.Splitter(spec.ViewsDescriptor.along((4,), 0, [3, 1]))
    head, tail = builder.add_many(
        splitter, builder.add(spec.Concat(0), a, b), quantizations=[fine, coarse]
    )
    with nnplug.load(
        builder.build({"head": head, "tail": tail}), [backend], strict=True
    ) as network:
        assert not any(layer.is_view for layer in network.plan.layers)
        results = network.run({"a": np.int8([1, 2]), "b": np.int8([3, 4])})
        assert (results["head"].tolist(), results["tail"].tolist()) == ([1, 2, 6], [4])


def test_views_nest_through_reshapes_and_along_different_axes():
    builder = spec.GraphBuilder()
    x = builder.input("x", (2, 4))
    flat = builder.add(spec.Reshape((1, 8)), builder.add(RELU, x), name="flat")
    other = builder.add(spec.Reshape((1, 8)), builder.add(NEG, x), name="other")
    row = builder.add(spec.Concat(1), flat, other, name="row")
    rows = builder.add(spec.Concat(0), row, builder.add(NEG, row), name="rows")
    left, _ = split(builder, split(builder, rows, 0, [1, 1], "outer")[1], 1, [5, 11], "inner")
    graph = builder.build({"y": builder.add(NEG, left)})
    assert views(graph, "CpuRef") == {"flat", "other", "row", "rows", "outer", "inner"}
    assert views(graph, "CpuRef", optimizations=attrs.evolve(AS_WRITTEN, views=False)) == set()


def test_a_tensor_cannot_lie_in_two_places():
    builder = spec.GraphBuilder()
    x = builder.add(NEG, builder.input("x", (2, 4)))
    assert views(builder.build({"y": builder.add(spec.Concat(0), x, x)}), "CpuRef") == set()


def in_place_layers(graph, memory):
    log = []
    plugins = [mock_backend("M", [memory], log=log)]
    with nnplug.load(graph, ["M"], plugins=plugins, optimizations=AS_WRITTEN) as network:
        assert_computes(network, graph, seeds=[0])
    return [n for n, inputs, [output] in log if any(np.shares_memory(x, output) for x in inputs)]


def test_a_layer_works_in_place_only_on_a_spent_intermediate_where_the_factory_allows():
    assert in_place_layers(chain(NEG, RELU, NEG), Memory("m")) == []
    assert in_place_layers(chain(NEG, RELU, NEG), Memory("m", in_place=True)) == ["l1", "l2"]
    builder = spec.GraphBuilder()
    kept = builder.add(NEG, builder.input("x", (4,)))
    y = builder.add(ADD, kept, builder.add(RELU, kept), name="add")
    assert in_place_layers(builder.build({"y": y}), Memory("m", in_place=True)) == ["add"]
