"""Branches, loops and resource variables against LiteRT."""

import numpy as np
import pytest

import nnplug
from nnplug.errors import ModelError
from nnplug_spec import ArrayBackend, StandIn
from support.litert import (
    Graph,
    LiteRt,
    Op,
    Tensor,
    assert_matches_litert,
    const,
    feed,
    noise,
    options,
)
from support.models import assert_agrees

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


def handle(name="sum"):
    return Op(
        "VAR_HANDLE", [], Tensor("resource"), options("VarHandle", container="", sharedName=name)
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


def taking_a_handle(body):
    """A subgraph from a handle and a vector to a vector, with the operators that `body` gives."""
    resource, x, y = Tensor("resource"), vector(), vector()
    return Graph(*body(resource, x, y), inputs=[resource, x], outputs=[y])


def accumulate(resource, x, y):
    before = vector()
    return [
        Op("READ_VARIABLE", [resource], before),
        Op("ADD", [before, x], y),
        Op("ASSIGN_VARIABLE", [resource, y], []),
    ]


def read(resource, x, y):
    return [Op("READ_VARIABLE", [resource], y)]


def in_branch(body):
    def wrapped(resource, x, y):
        first, positive = Tensor(), Tensor(bool, shape=[1])
        table = options(
            "If", thenSubgraphIndex=taking_a_handle(body), elseSubgraphIndex=taking_a_handle(read)
        )
        return [
            Op("SLICE", [x, [0], [1]], first),
            Op("GREATER", [first, 0.0], positive),
            Op("IF", [positive, resource, x], y, table),
        ]

    return wrapped


def in_composite(body):
    def wrapped(resource, x, y):
        table = composite(taking_a_handle(body), x).options
        return [Op("STABLEHLO_COMPOSITE", [resource, x], y, table)]

    return wrapped


def in_loop(body):
    def ends():
        return [Tensor(np.int32), Tensor("resource"), vector()]

    def wrapped(resource, x, y):
        tested, (i, inner, value), (next_i, _, next_value) = ends(), ends(), ends()
        condition = Graph(Op("LESS", [tested[0], 2], Tensor(bool)), inputs=tested)
        step = Graph(
            Op("ADD", [i, 1], next_i),
            *body(inner, value, next_value),
            inputs=[i, inner, value],
            outputs=[next_i, inner, next_value],
        )
        table = options("While", condSubgraphIndex=condition, bodySubgraphIndex=step)
        return [Op("WHILE", [0, resource, x], [*ends()[:2], y], table)]

    return wrapped


def initialize(name, body=None):
    """A `CALL_ONCE` that assigns a constant, and then applies `body` to the variable."""
    resource = handle(name)
    ops = [resource, Op("ASSIGN_VARIABLE", [*resource.outputs, [1.0, 2.0, 3.0]], [])]
    ops += body(*resource.outputs, const([4.0, 5.0, 6.0]), vector()) if body else []
    return Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=Graph(*ops, outputs=[])))


def assert_runs_match_litert(graph, inputs):
    data, (name,) = graph.file(), graph.feeds
    oracle = LiteRt(data)
    with nnplug.load(data, backends=["CpuRef"]) as network:
        for x in inputs:
            assert_agrees(network.run({name: x}), oracle.run({name: x}))


SIGNS = [abs(VALUES), abs(VALUES), -abs(VALUES), abs(VALUES)]
CALLERS = {
    "if": in_branch(accumulate),
    "while": in_loop(accumulate),
    "composite": in_composite(accumulate),
    "nested": in_loop(in_composite(in_branch(accumulate))),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_variable_assigned_through_a_passed_handle_is_carried(caller):
    resource, y = handle(), vector()
    ops = CALLERS[caller](*resource.outputs, feed(VALUES), y)
    assert_runs_match_litert(Graph(initialize("sum"), resource, *ops, outputs=[y]), SIGNS)


@pytest.mark.parametrize("caller", CALLERS)
def test_each_initializer_runs_once_with_all_that_it_calls(caller):
    a, b, between, y = handle("a"), handle("b"), vector(), vector()
    graph = Graph(
        *(initialize(name, CALLERS[caller]) for name in "ab"),
        a,
        b,
        *accumulate(*a.outputs, feed(VALUES), between),
        *accumulate(*b.outputs, between, y),
        outputs=[y],
    )
    assert_runs_match_litert(graph, SIGNS)


def guarded(body):
    """Run `body` on the indices of the positive inputs, but only if there are any."""
    x, positive, any_ = feed(VALUES), Tensor(bool), Tensor(bool)
    found, inner, unused = (Tensor(np.int64, shape=[3, 1]) for _ in range(3))
    table = options(
        "If",
        thenSubgraphIndex=Graph(body(inner), inputs=[inner]),
        elseSubgraphIndex=Graph(Op("NEG", [np.int64([1])], Tensor(np.int64)), inputs=[unused]),
    )
    return Graph(
        Op("GREATER", [x, 0.0], positive),
        Op("WHERE", [positive], found),
        Op("REDUCE_ANY", [positive, [0]], any_),
        Op("IF", [any_, found], Tensor(np.int64, shape=[1]), table),
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda found: Op("ARG_MAX", [found, 0], Tensor(np.int64)),
        lambda found: Op("RESHAPE", [np.int64([1, 2]), [5]], Tensor(np.int64)),
        lambda found: Op("HASHTABLE_SIZE", [found], Tensor(np.int64, shape=[1])),
        lambda found: Op("Acme", [found], Tensor(np.int64, shape=[1]), b""),
    ],
    ids=["fails on no elements", "malformed", "unsupported", "unclaimed"],
)
def test_a_branch_that_is_not_taken_need_not_be_able_to_run(body):
    graph = guarded(body)
    with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
        (result,) = network.run(dict.fromkeys(graph.feeds, -abs(VALUES))).values()
    assert result.tolist() == [-1]


def test_an_unsupported_operator_is_refused_when_its_branch_is_taken():
    graph = guarded(lambda found: Op("HASHTABLE_SIZE", [found], Tensor(np.int64)))
    with (
        nnplug.load(graph.file(), backends=["CpuRef"]) as network,
        pytest.raises(ModelError, match=r"HASHTABLE_SIZE.*Convert the model without it"),
    ):
        network.run(dict.fromkeys(graph.feeds, abs(VALUES)))


def count_positives(x, y):
    positive, found, shape = Tensor(bool), Tensor(np.int64), Tensor(np.int32)
    count = Tensor()
    return [
        Op("GREATER", [x, 0.0], positive),
        Op("WHERE", [positive], found),
        Op("SHAPE", [found], shape),
        Op("CAST", [shape], count),
        Op("PAD", [count, [[0, 1]]], y),
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, y: [Op("SCATTER_ND", [[[2], [0], [1]], x, [3]], y)], [-2, 3, 1]),
        (lambda x, y: [Op("AcmeDouble", [x], y, b"")], [2, -4, 6]),
        (count_positives, [2, 1, 0]),
    ],
    ids=["scatter", "custom", "dynamic length"],
)
def test_both_branches_run_where_a_plugin_computes_the_condition(body, expected):
    plugin = ArrayBackend("Acme")
    plugin.implements(StandIn, name="AcmeDouble")(lambda layer, x: 2 * x)
    level, doubled, condition = (
        feed([0.0], name="level"),
        Tensor(shape=[1]),
        Tensor(bool, shape=[1]),
    )
    x, y = vector(), vector()
    then = Graph(*body(x, y), inputs=[x], outputs=[y])
    table = options("If", thenSubgraphIndex=then, elseSubgraphIndex=function("NEG"))
    graph = Graph(
        Op("AcmeDouble", [level], doubled, b""),
        Op("GREATER", [doubled, 0.0], condition),
        Op("IF", [condition, feed([1.0, -2.0, 3.0])], Tensor(shape=[3], name="y"), table),
    )
    with nnplug.load(graph.file(), backends=["Acme"], plugins=[plugin]) as network:
        for value, wanted in [(1, expected), (-1, [-1, 2, -3])]:
            assert network.run(graph.feeds | {"level": np.float32([value])})["y"].tolist() == wanted


def test_if_on_an_integer_state():
    setup, resource = handle(), handle()
    initializer = Graph(setup, Op("ASSIGN_VARIABLE", [*setup.outputs, [0]], []))
    count, following = (Tensor(np.int32, shape=[1]) for _ in range(2))
    is_early = Tensor(bool, shape=[1])
    graph = Graph(
        Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=initializer)),
        resource,
        Op("READ_VARIABLE", resource.outputs, count),
        Op("ADD", [count, [1]], following),
        Op("ASSIGN_VARIABLE", [*resource.outputs, following], []),
        Op("LESS", [count, [2]], is_early),
        branch(is_early),
    )
    assert_matches_litert(graph, runs=4)
