"""Branches, loops and resource variables against LiteRT."""

import numpy as np
import pytest

import nnplug
from nnplug.errors import ModelError
from support.litert import Graph, Op, Tensor, assert_matches_litert, feed, noise, options

VALUES = noise(3)


def vector():
    return Tensor(shape=[3])


def function(kind, *operands):
    x = vector()
    return Graph(Op(kind, [x, *operands], vector()), inputs=[x])


def branch(condition):
    table = options(
        "If", thenSubgraphIndex=function("TANH"), elseSubgraphIndex=function("MUL", 3.0)
    )
    return Op("IF", [condition, feed(VALUES)], vector(), table)


@pytest.mark.parametrize("taken", [True, False])
def test_if_on_an_input(taken):
    assert_matches_litert(branch(feed([taken])))


@pytest.mark.parametrize("level", [-1.0, 1.0])
def test_if_on_real_data(level):
    condition = Tensor(bool, shape=[1])
    assert_matches_litert(Graph(Op("GREATER", [feed([level]), 0.0], condition), branch(condition)))


def loop(start, limit, step=1):
    """Apply tanh until a counter reaches the limit."""

    def counter():
        return Tensor(start.dtype)

    i, x = counter(), vector()
    condition = Graph(Op("LESS", [i, limit], Tensor(bool)), inputs=[i, x])
    i, x, next_i, next_x = counter(), vector(), counter(), vector()
    body = Graph(
        Op("ADD", [i, step], next_i),
        Op("TANH", [x], next_x),
        inputs=[i, x],
        outputs=[next_i, next_x],
    )
    table = options("While", condSubgraphIndex=condition, bodySubgraphIndex=body)
    return Op("WHILE", [start, feed(VALUES)], [counter(), vector()], table)


@pytest.mark.parametrize("start", [0, 3, 9])
def test_while_is_unrolled_for_its_counter(start):
    assert_matches_litert(loop(feed(start), 4))


def test_while_on_real_data_is_unrolled_for_its_value():
    assert_matches_litert(loop(feed(0.5), 4.0, 1.0))


def test_an_endless_loop_is_refused():
    empty = Graph(inputs=[], outputs=[])
    forever = Graph(inputs=[], outputs=[Tensor(bool, value=np.array(True))])
    table = options("While", condSubgraphIndex=forever, bodySubgraphIndex=empty)
    graph = Graph(Op("WHILE", [], [], table), Op("TANH", [feed(VALUES)], vector()))
    with pytest.raises(ModelError, match=r"unrolling.*over the limit layers"):
        nnplug.load(graph.file(), backends=["CpuRef"])


def composite(decomposition, x):
    table = options(
        "StableHLOComposite",
        name="acme.op",
        decompositionSubgraphIndex=decomposition,
        compositeAttributes=[],
    )
    return Op("STABLEHLO_COMPOSITE", [x], vector(), table)


def test_composite_runs_as_its_decomposition():
    assert_matches_litert(composite(function("TANH"), feed(VALUES)))


def test_a_subgraph_that_calls_itself_is_refused():
    with pytest.raises(ModelError, match="nest"):
        nnplug.load(Graph(composite(0, feed(VALUES))).file(), backends=["CpuRef"])


def handle():
    return Op(
        "VAR_HANDLE", [], Tensor("resource"), options("VarHandle", container="", sharedName="sum")
    )


def running_sum(*, computed_start=False, assigned=True):
    start, resource = vector(), handle()
    setup = [Op("DEQUANTIZE", [np.float16([1, 2, 3])], start)] if computed_start else []
    assign = Op("ASSIGN_VARIABLE", [*resource.outputs, start if setup else [1.0, 2.0, 3.0]], [])
    initializer = Graph(resource, *setup, assign)
    resource, before, after = handle(), vector(), vector()
    return Graph(
        Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=initializer)),
        resource,
        Op("READ_VARIABLE", resource.outputs, before),
        Op("ADD", [before, feed(VALUES)], after),
        *[Op("ASSIGN_VARIABLE", [*resource.outputs, after], [])] * assigned,
        outputs=[after],
    )


@pytest.mark.parametrize("assigned", [True, False])
@pytest.mark.parametrize("computed_start", [True, False])
def test_a_resource_variable_is_initialized_once_and_carried(computed_start, assigned):
    assert_matches_litert(running_sum(computed_start=computed_start, assigned=assigned), runs=3)


@pytest.mark.parametrize("computed_start", [True, False])
def test_resetting_returns_a_variable_to_its_initial_value(computed_start):
    graph = running_sum(computed_start=computed_start)
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        network.run(graph.feeds)
        network.reset_state()
        (total,) = network.run(graph.feeds).values()
    np.testing.assert_array_equal(total, VALUES + np.float32([1, 2, 3]))
