"""Where data decides a length that layers must know, the backends still compute the model."""

import numpy as np
import pytest

import nnplug
from support.litert import Graph, LiteRt, Op, Tensor, feed, noise, options
from support.models import assert_agrees

X = noise(40, 4)


def after_a_selection(tail):
    """Picks the rows whose first number is positive, and applies `tail` to their tanh."""
    x, encoded, picked = feed(X, name="x"), Tensor(name="encoded"), Tensor()
    first, positive, where, rows = Tensor(), Tensor(bool), Tensor(np.int64), Tensor(np.int64)
    return Graph(
        Op("TANH", [x], encoded),
        Op("GATHER", [x, 0], first, options("Gather", axis=1)),
        Op("GREATER", [first, 0.0], positive),
        Op("WHERE", [positive], where),
        Op("RESHAPE", [where, [-1]], rows),
        Op("GATHER", [encoded, rows], picked, options("Gather")),
        *tail(picked),
    )


def product_with_itself(picked):
    return [Op("FULLY_CONNECTED", [picked, picked, None], Tensor(), options("FullyConnected"))]


def ones_of_its_shape(picked):
    shape, ones = Tensor(np.int32), Tensor()
    return [
        Op("SHAPE", [picked], shape, options("Shape", outType=2)),
        Op("FILL", [shape, 1.0], ones),
        Op("ADD", [picked, ones], Tensor()),
    ]


@pytest.mark.parametrize("tail", [product_with_itself, ones_of_its_shape])
def test_the_plan_for_each_input_keeps_the_layers_before_the_selection(tail):
    data = after_a_selection(tail).file()
    with nnplug.load(data, backends=["CpuRef"]) as network:
        for x in (X, X + 0.5):
            assert_agrees(network.run({"x": x}), LiteRt(data).run({"x": x}))
            assert "encoded" in [layer.name for layer in network.plan.layers]
