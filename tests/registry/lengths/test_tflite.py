"""TFLite models whose signatures leave axes open are padded, and agree with LiteRT."""

import numpy as np
import pytest

from support.litert import SAME, VALID, Graph, LiteRt, Op, Tensor, noise, options
from support.padding import Pair, poisoned


class Builder:
    """`self.ADD(a, b)` adds that operator. `x` is an image of open batch, height and width."""

    def __init__(self, dtype=np.float32, *code):
        self.ops, self._type = [], (dtype, *code)
        fields = {"shapeSignature": [-1, -1, -1, 2]}
        self.x = Tensor(*self._type, shape=(1, 1, 1, 2), name="x", fields=fields)

    def __getattr__(self, kind):
        def add(*inputs, table=None, to=None, **fields):
            y = Tensor(to) if to else Tensor(*self._type)
            self.ops.append(Op(kind, inputs, y, table and options(table, **fields)))
            return y

        return add

    def shape(self):
        return self.SHAPE(self.x, to=np.int32, table="Shape", outType=2)

    def length(self, axis):
        bounds = [axis], [axis + 1], [1]
        fields = {"table": "StridedSlice", "shrinkAxisMask": 1}
        return self.STRIDED_SLICE(self.shape(), *bounds, to=np.int32, **fields)

    def pack(self, *numbers):
        return self.PACK(*numbers, to=np.int32, table="Pack", valuesCount=len(numbers))

    def doubled(self, axis):
        return self.MUL(self.length(axis), 2, to=np.int32, table="Mul")

    def window(self, kind, table, *weights, padding=SAME, stride=2, **fields):
        fields |= {"padding": padding, "strideH": stride, "strideW": stride}
        return getattr(self, kind)(self.x, *weights, table=table, **fields)

    def pool(self, kind, **fields):
        return self.window(kind, "Pool2D", filterHeight=3, filterWidth=2, **fields)

    def conv(self, **fields):
        return self.window("CONV_2D", "Conv2D", noise(3, 3, 3, 2), noise(3), **fields)

    def resize(self, kind, table, **fields):
        size = self.pack(self.doubled(1), self.doubled(2))
        return getattr(self, kind)(self.x, size, table=table, **fields)


def transposed(g):
    shape = g.pack(g.length(0), g.doubled(1), g.doubled(2), 3)
    fields = {"padding": SAME, "strideH": 2, "strideW": 2}
    return g.TRANSPOSE_CONV(shape, noise(3, 3, 3, 2), g.x, table="TransposeConv", **fields)


def strided(begin, end, stride, **masks):
    bounds = [0, begin], [0, end], [1, stride]
    masks = {"beginMask": 1, "endMask": 1} | masks
    return lambda g: g.STRIDED_SLICE(g.x, *bounds, table="StridedSlice", **masks)


FLOATS = {
    "shape": Builder.shape,
    "reshape": lambda g: g.RESHAPE(g.x, g.pack(g.length(0), -1, g.length(1))),
    "slice": strided(1, -1, 1),
    "slice-backwards": strided(-1, 0, -2, endMask=3),
    "last-row": strided(-1, 0, 1, shrinkAxisMask=2),
    "slice-by-size": lambda g: g.SLICE(g.x, [0, 1, 0, 0], [-1, -1, 2, 1]),
    "reverse": lambda g: g.REVERSE_V2(g.x, [1]),
    "pack": lambda g: g.PACK(g.x, g.x, table="Pack", valuesCount=2, axis=2),
    "concat": lambda g: g.CONCATENATION(g.x, g.x, table="Concatenation", axis=1),
    "fill": lambda g: g.SUM(g.FILL(g.shape(), 1.5), [1], table="Reducer"),
    "range": lambda g: g.RANGE(1, g.length(1), 2, to=np.int32),
    "tile": lambda g: g.TILE(g.x, g.pack(1, 1, 1, g.length(1))),
    "mirror": lambda g: g.MIRROR_PAD(
        g.x, [[0, 0], [1, 2], [2, 0], [0, 0]], table="MirrorPad", mode=1
    ),
    "softmax": lambda g: g.SOFTMAX(g.TRANSPOSE(g.x, [0, 3, 2, 1]), table="Softmax", beta=0.5),
    "dense": lambda g: g.FULLY_CONNECTED(g.x, noise(3, 2), noise(3), table="FullyConnected"),
    "product": lambda g: g.BATCH_MATMUL(g.x, g.x, table="BatchMatMul", adjX=True),
    "conv-same": Builder.conv,
    "conv-valid": lambda g: g.conv(padding=VALID, stride=1),
    "depthwise": lambda g: g.window(
        "DEPTHWISE_CONV_2D", "DepthwiseConv2D", noise(1, 3, 3, 2), noise(2), depthMultiplier=1
    ),
    "transposed": transposed,
}
ANY_TYPE = {
    "mean": lambda g: g.MEAN(g.x, [1, 2], table="Reducer"),
    "max-pool": lambda g: g.pool("MAX_POOL_2D"),
    "average-pool": lambda g: g.pool("AVERAGE_POOL_2D"),
    "nearest": lambda g: g.resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "bilinear": lambda g: g.resize("RESIZE_BILINEAR", "ResizeBilinear", halfPixelCenters=True),
}


def assert_padded_and_right(runtime, g, tolerance):
    data = Graph(*g.ops, inputs=[g.x]).file()
    with poisoned(), (pair := Pair(runtime, data, LiteRt)).network:
        for count, shape in enumerate([(2, 19, 14), (3, 11, 6), (3, 14, 5), (1, 7, 9)]):
            x = noise(*shape, 2, dtype=g.x.dtype)
            plan = pair.compare({"x": x}, tolerance)
            assert not count or (plan.capacities and not plan.exact_reason), plan.exact_reason


@pytest.mark.parametrize("name", FLOATS | ANY_TYPE)
def test_a_float_operator_is_padded(runtime, name):
    (FLOATS | ANY_TYPE)[name](g := Builder())
    assert_padded_and_right(runtime, g, 1e-4)


@pytest.mark.parametrize("name", ANY_TYPE)
def test_a_quantized_operator_is_padded(runtime, name):
    ANY_TYPE[name](g := Builder(np.int8, 0.1, -5))
    assert_padded_and_right(runtime, g, 1)
