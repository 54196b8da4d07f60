import attrs
import numpy as np
import pytest

from nnplug.services.digest import digest
from nnplug_spec import (
    BinaryOperation,
    DataType,
    ElementwiseBinary,
    Error,
    GraphBuilder,
    Quantization,
    StandIn,
    SubgraphView,
)


def subgraph(
    name="x",
    shape=(2, 3),
    scale=0.5,
    weights=(1, 2, 3),
    operation=BinaryOperation.SUB,
    swapped=False,
    table=(0.0, 1.0),
    inner_output=False,
):
    builder = GraphBuilder()
    x = builder.input(name, shape, DataType.QASYMM_S8, Quantization(scale))
    constant = builder.constant(np.array(weights, np.int8), Quantization(1), name=f"{name}/weights")
    y = builder.add(ElementwiseBinary(operation), x, constant, name=f"{name}/first")
    custom = StandIn(domain="acme", name="Mix", attributes={"t": np.array(table)}, outputs=[x.info])
    z = builder.add(custom, *((y, x) if swapped else (x, y)), name=f"{name}/second")
    graph = builder.build({name: z, **({"inner": y} if inner_output else {})})
    return SubgraphView.of(graph, graph.nodes)


def test_names_play_no_part_in_a_subgraphs_digest():
    assert digest(subgraph(name="a")) == digest(subgraph(name="b"))


@pytest.mark.parametrize(
    "change",
    [
        {"shape": (1, 3)},
        {"scale": 0.25},
        {"weights": (1, 2, 4)},
        {"operation": BinaryOperation.ADD},
        {"swapped": True},
        {"table": (-0.0, 1.0)},
        {"inner_output": True},
    ],
    ids=str,
)
def test_all_else_about_a_subgraph_changes_its_digest(change):
    assert digest(subgraph(**change)) != digest(subgraph())


def test_values_that_would_print_or_join_alike_differ():
    values = [
        ("ab", "c"),
        ("a", "bc"),
        (b"ab", "c"),
        (("ab",), "c"),
        (1,),
        ("1",),
        (1.0,),
        ("\ud800",),
    ]
    arrays = [np.zeros(2, np.int32), np.zeros(2, np.float32), np.zeros((2, 1), np.int32)]
    assert len({digest(*value) for value in [*values, *zip(arrays)]}) == len(values) + len(arrays)


def test_an_object_with_no_stable_form_is_refused():
    with pytest.raises(Error, match="cannot be part of a cache key"):
        digest(object())


def test_a_field_at_its_default_plays_no_part():
    before = attrs.make_class("Layer", ["axis"])
    after = attrs.make_class("Layer", {"axis": attrs.field(), "fill": attrs.field(default=0.0)})
    assert digest(before(1)) == digest(after(1))
    assert len({digest(after(1, fill)) for fill in (0.0, -0.0, 0, False, 1.0)}) == 5
