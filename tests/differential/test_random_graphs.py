"""Short random graphs give the peer's results, however nnplug runs them.

Each recipe starts some graphs, which go on with recipes drawn at random. The examples are the same
in every run, unless `NNPLUG_EXAMPLES` asks for a number of new ones for each recipe.
"""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, reject, settings
from hypothesis import strategies as st

import nnplug
from differential import (  # noqa: F401  (importing these registers their recipes)
    onnx_arithmetic,
    onnx_movement,
    onnx_networks,
    tflite_arithmetic,
    tflite_movement,
)
from differential.engines import ON_OPENCL, ON_THE_HOST, assert_engines_agree, register_parts
from differential.graphs import NoAnswerError
from differential.onnx_graph import OnnxGraph
from differential.tflite_graph import TfliteGraph

EXAMPLES = int(os.environ.get("NNPLUG_EXAMPLES", "0"))

on_every_recipe = pytest.mark.parametrize(
    ("kind", "first"),
    [
        pytest.param(kind, name, id=f"{kind.__name__.removesuffix('Graph')}-{name}")
        for kind in (OnnxGraph, TfliteGraph)
        for name in kind.recipes
    ],
)


def examples(count):
    return settings(
        max_examples=EXAMPLES or count,
        derandomize=not EXAMPLES,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(scope="module")
def runtime():
    with nnplug.Runtime() as runtime:
        register_parts(runtime)
        yield runtime


@np.errstate(all="ignore")
def check(runtime, graph, first, engines):
    try:
        graph.grow(first, most_followers=6)
    except NoAnswerError:
        reject()
    note(str(graph))
    assert_engines_agree(runtime, graph, engines)


@on_every_recipe
@examples(2)
@given(data=st.data())
def test_the_reference_and_lowered_parts_agree_with_the_peer(runtime, kind, first, data):
    check(runtime, kind(data, first), first, ON_THE_HOST)


@pytest.mark.slow
@on_every_recipe
@examples(2)
@given(data=st.data())
def test_opencl_agrees_with_the_peer(runtime, kind, first, data):
    check(runtime, kind(data, first), first, ON_OPENCL)
