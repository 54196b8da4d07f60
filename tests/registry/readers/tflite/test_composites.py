"""A language model's composites become layers by what their decompositions do, not by name."""

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.litert import Graph, Op, Tensor, assert_matches_litert, feed, noise, options


class Body:
    """Writes a decomposition, operator by operator."""

    def __init__(self, *arrays):
        self.arrays, self.ops = arrays, []
        self.inputs = [Tensor(x.dtype, shape=x.shape) for x in arrays]

    def __call__(self, kind, *inputs, table=None):
        self.ops.append(Op(kind, inputs, Tensor(), table))
        return self.ops[-1].outputs[0]

    def computing_layers(self, name):
        """Check the composite against LiteRT, and return the types of its layers."""
        body = Graph(*self.ops, inputs=self.inputs)
        fields = {"name": name, "decompositionSubgraphIndex": body, "compositeAttributes": []}
        table = options("StableHLOComposite", **fields)
        graph = Graph(Op("STABLEHLO_COMPOSITE", map(feed, self.arrays), Tensor(), table))
        assert_matches_litert(graph)
        with nnplug.load(graph.file(), backends=["CpuRef"]) as network:
            return [x for x in network.plan.layers if x.type not in ("Reshape", "Transpose")]


def test_rms_norm():
    op = Body(noise(1, 3, 8), noise(8))
    x, scale = op.inputs
    total = op("SUM", op("MUL", x, x), [2], table=options("Reducer"))
    mean = op("RESHAPE", op("MUL", total, 1 / 8), [1, 3, 1])
    op("MUL", op("MUL", x, op("RSQRT", op("ADD", mean, 1e-6))), scale)
    assert [layer.type for layer in op.computing_layers("odml.rms_norm")] == ["RmsNormalization"]


def test_scaled_dot_product_attention():
    op = Body(noise(1, 3, 4, 8), noise(1, 5, 2, 8), noise(1, 5, 2, 8, seed=1), noise(1, 1, 3, 5))
    query, key, value = (op("TRANSPOSE", x, [0, 2, 1, 3]) for x in op.inputs[:3])
    key, value = (
        op("RESHAPE", op("BROADCAST_TO", op("RESHAPE", x, [2, 1, 5, 8]), [2, 2, 5, 8]), [4, 5, 8])
        for x in (key, value)
    )
    query = op("RESHAPE", op("MUL", query, 0.25), [4, 3, 8])
    scores = op("BATCH_MATMUL", query, key, table=options("BatchMatMul", adjY=True))
    scores = op("ADD", op("RESHAPE", scores, [1, 4, 3, 5]), op.inputs[3])
    shares = op("RESHAPE", op("SOFTMAX", scores, table=options("Softmax", beta=1)), [4, 3, 5])
    mixed = op("BATCH_MATMUL", shares, value, table=options("BatchMatMul"))
    op("TRANSPOSE", op("RESHAPE", mixed, [1, 4, 3, 8]), [0, 2, 1, 3])
    last = op.computing_layers("odml.scaled_dot_product_attention")[-1].node
    assert (last.layer, last.inputs[1].shape) == (spec.Attention(scale=0.25), (1, 2, 5, 8))


@pytest.mark.parametrize("start", [-1, 2, 9])
def test_update_kv_cache(start):
    op = Body(noise(1, 6, 2, 4), noise(1, 2, 2, 4), np.int32([0, start, 0, 0]))
    op("DYNAMIC_UPDATE_SLICE", *op.inputs)
    assert op.computing_layers("odml.update_kv_cache")[-1].type == "CacheUpdate"
