"""Limits hold where data decides the shapes, before the memory or the time is spent."""

import tracemalloc

import numpy as np
import onnx.parser
import pytest

import nnplug

SELECTED = "n = NonZero(x)  f = Cast<to=1>(n)  g = Transpose(f)  count = Size(n)"
GROWING = {
    "broadcast": "big = Add(f, g)",
    "product": "big = MatMul(g, f)",
    "gather": "zeros = Sub(n, n)  big = Gather<axis=0>(f, zeros)",
    "expand": "s = Shape(g)  big = Expand(f, s)",
    "tile": "s = Shape(g)  big = Tile(f, s)",
    "range": "square = Mul(count, count)  one = Constant<value_int=1>()"
    "  steps = Range(one, square, one)  big = Cast<to=1>(steps)",
}


def load(signature, body, **limits):
    text = f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{ {body} }}'
    model = onnx.parser.parse_model(text).SerializeToString()
    return nnplug.load(model, "CpuRef", limits=nnplug.Limits(**limits))


@pytest.mark.parametrize("growth", GROWING)
@pytest.mark.parametrize("limit", ["tensor_bytes", "memory_bytes", "operations"])
def test_a_tensor_that_data_makes_large_is_refused_before_it_is_made(growth, limit):
    if (growth, limit) == ("gather", "operations"):
        limit = "tensor_bytes"  # Moving elements counts as no arithmetic.
    body = f"{SELECTED}  {GROWING[growth]}  y = ReduceMax<keepdims=0>(big)"
    with load("(float[3000] x) => (float y)", body, **{limit: 1 << 20}) as network:
        few = (np.arange(3000) < 20).astype(np.float32)
        first = network.run({"x": few})["y"]
        tracemalloc.start()
        with pytest.raises(nnplug.ModelError, match=f"over the limit {limit}"):
            network.run({"x": np.ones(3000, np.float32)})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 << 20
        for _ in range(300):  # Each run starts afresh.
            assert network.run({"x": few})["y"] == first


@pytest.mark.parametrize(("most", "is_refused"), [(10, False), (2000, True)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_suppression_counts_boxes_times_selections(most, is_refused, is_constant):
    inputs = "float[1, 2000, 4] boxes, float[1, 1, 2000] scores"
    count = f"most = Constant<value_ints=[{most}]>()"
    if not is_constant:
        count = f"""wanted = Constant<value_floats=[{most}.0]>()
            best = ReduceMax<keepdims=0>(scores)
            up = Ceil(best)  real = Mul(wanted, up)  most = Cast<to=7>(real)"""
    body = f"{count}  y = NonMaxSuppression(boxes, scores, most)"
    random = np.random.default_rng(0).random
    feed = {"boxes": random((1, 2000, 4), np.float32), "scores": random((1, 1, 2000), np.float32)}

    def run():
        return load(f"({inputs}) => (int64[N, 3] y)", body, operations=10**6).run(feed)

    if is_refused:
        with pytest.raises(nnplug.ModelError, match="over the limit operations"):
            run()
    else:
        assert len(run()["y"]) <= most
