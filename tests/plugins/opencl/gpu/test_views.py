"""Following rearranging layers with strides, which needs no device."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import nnplug_spec as spec
from nnplug_opencl.gpu.views import result_view, source_view

SHAPES = [(24,), (2, 12), (4, 6), (6, 4), (2, 3, 4), (3, 1, 2, 4), (4, 3, 2), (2, 2, 3, 2, 1)]


@st.composite
def rearrangements(draw):
    """Some reshapes and transposes, and what they make of the numbers up to 24."""
    builder = spec.GraphBuilder()
    y = builder.input("x", draw(st.sampled_from(SHAPES)))
    values = np.arange(24).reshape(y.shape)
    for _ in range(draw(st.integers(1, 3))):
        order = tuple(draw(st.permutations(range(values.ndim))))
        shape = draw(st.sampled_from(SHAPES))
        y = builder.add(spec.Reshape(shape), builder.add(spec.Transpose(order), y))
        values = values.transpose(order).reshape(shape)
    return builder.build({"y": y}), values


def seen_through(view, shape, values):
    flat, runs = np.ascontiguousarray(values).reshape(-1), sum(view.axes, ())
    strides = [flat.itemsize * stride for _, stride in runs]
    return as_strided(flat[view.start :], [length for length, _ in runs], strides).reshape(shape)


@given(rearrangements())
def test_a_view_holds_the_elements_that_the_layers_would_move(drawn):
    graph, values = drawn
    (x,), y = graph.inputs, graph.outputs["y"]
    if view := source_view(y, graph.nodes):
        np.testing.assert_array_equal(seen_through(view, y.shape, np.arange(24)), values)
    if view := result_view(x, graph.nodes):
        np.testing.assert_array_equal(seen_through(view, x.shape, values).ravel(), np.arange(24))


def test_slices_and_splits_move_the_start_of_a_view():
    builder = spec.GraphBuilder()
    halves = spec.Splitter(spec.ViewsDescriptor.along((5, 8), 1, [2, 6]))
    _, late = builder.add_many(halves, builder.input("x", (5, 8)))
    y = builder.add(spec.StridedSlice(begin=(4, 1), size=(2, 3), stride=(-3, 2)), late)
    view = source_view(y, builder.build({"y": y}).nodes)
    assert (view.start, view.axes) == (35, (((2, -24),), ((3, 2),)))
