"""Recipes for the TFLite operators that move or pick elements, and so are exact in every type."""

import numpy as np

from differential.tflite_graph import REAL, TfliteGraph
from differential.values import ANY, ORDERED, QUANTIZED, SIGNED

recipe = TfliteGraph.recipes
TYPES = (*REAL, *SIGNED, "uint8", "uint32", "bool", *QUANTIZED)


def data(g, ranks=(1, 4), domain=ANY, **more):
    return g.operand(TYPES, domain, ranks, **more)


def alike(g, x, shape):
    return g.new(x.type, shape, quantization=x.quantization)


def indices(g, length, shape):
    values = g.rng.integers(0, length, shape)
    return g.given(values, g.pick("int32", "int64"), g.pick("input", "constant"))


@recipe("SHAPE", table="Shape", outType=2)
@recipe("RANK")
def measure(g, name, **options):
    g.add(name, data(g, (0, 4)), to=[("int32", None)], **options)


@recipe("RESHAPE")
def reshape(g, name):
    x = data(g, (0, 4))
    g.add(name, x, g.pick([*x.shape[::-1], 1], [x.array.size]))


@recipe("EXPAND_DIMS")
def expand_and_squeeze(g, name):
    x = data(g, (0, 3))
    axis = g.integer(-x.rank - 1, x.rank)
    x = g.add(name, x, axis)
    if g.flag():
        g.add("SQUEEZE", x, table="Squeeze", squeezeDims=[axis])


@recipe("TRANSPOSE")
def transpose(g, name):
    for _ in range(g.integer(1, 2)):
        x = data(g)
        g.add(name, x, g.rng.permutation(x.rank))


@recipe("BROADCAST_TO")
def broadcast(g, name):
    x = data(g, (0, 3), empty=False)
    g.add(name, x, [2, *(g.pick(3, 1) if n == 1 else n for n in x.shape)])


@recipe("TILE")
def tile(g, name):
    x = data(g)
    g.add(name, x, [g.pick(2, 1, 1, 0) for _ in x.shape])


@recipe("FILL")
def fill(g, name):
    g.add(name, [g.length(), g.length(empty=True)], data(g, (0, 0)))


@recipe("CONCATENATION")
def concatenate(g, name):
    x = data(g)
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.length(empty=True)
    g.add(name, x, alike(g, x, shape), table="Concatenation", axis=axis)


@recipe("PACK")
def pack(g, name):
    x = data(g, (0, 3))
    axis = g.integer(-x.rank - 1, x.rank)
    x = g.add(name, x, alike(g, x, x.shape), table="Pack", valuesCount=2, axis=axis)
    if g.flag():
        g.add("UNPACK", x, to=g.like(x) * 2, table="Unpack", num=2, axis=axis)


@recipe("SPLIT_V")
def split(g, name):
    x = data(g)
    axis = g.axis(x)
    sizes = [g.integer(0, x.shape[axis]), -1]
    g.add(name, x, sizes, axis, to=g.like(x) * 2, table="SplitV", numSplits=2)


@recipe("SLICE")
def slices(g, name):
    x = data(g, empty=False)
    begin = [g.integer(0, n - 1) for n in x.shape]
    g.add(name, x, begin, [g.pick(-1, 1, 1, 0) for _ in begin])


@recipe("STRIDED_SLICE")
def strided_slice(g, name):
    x = data(g, empty=False)
    steps = [g.pick(1, -1, 2, -3) for _ in x.shape]
    begin = [g.pick(0, 1, -2, -100) if step > 0 else g.pick(-1, 1, 100) for step in steps]
    end = [g.pick(100, -1, 2) if step > 0 else g.pick(-100, 0, -3) for step in steps]
    masks = {key: g.integer(0, 2**x.rank - 1) for key in ("beginMask", "endMask")}
    g.add(name, x, begin, end, steps, table="StridedSlice", **masks)


@recipe("PAD PADV2")
def pad(g, name):
    x = data(g)
    padding = [[g.integer(0, 2), g.integer(0, 2)] for _ in x.shape]
    g.add(name, x, padding, *([alike(g, x, [])] if name == "PADV2" else []))


@recipe("MIRROR_PAD")
def mirror_pad(g, name):
    x, mode = data(g, empty=False), g.flag()
    padding = [[g.integer(0, min(n - 1 + mode, 2)) for _ in range(2)] for n in x.shape]
    g.add(name, x, padding, table="MirrorPad", mode=mode)


@recipe("REVERSE_V2")
def reverse(g, name):
    x = data(g, empty=False)  # LiteRT crashes on an empty one.
    g.add(name, x, [g.axis(x)])


@recipe("REVERSE_SEQUENCE")
def reverse_sequence(g, name):
    x = data(g, (2, 4), empty=False)
    lengths = indices(g, x.shape[1] + 1, x.shape[0])
    g.add(name, x, lengths, table="ReverseSequence", batchDim=0, seqDim=1)


@recipe("GATHER")
def gather(g, name):
    x = data(g, (1, 3), empty=False)
    axis = g.axis(x)
    g.add(
        name, x, indices(g, x.shape[axis], g.pick([3], [], [2, 2], [0])), table="Gather", axis=axis
    )


@recipe("GATHER_ND")
def gather_nd(g, name):
    x = data(g, empty=False)
    lengths = np.array(x.shape[: g.integer(1, x.rank)])
    g.add(name, x, indices(g, lengths, [g.pick(3, 1, 0), len(lengths)]))


@recipe("DYNAMIC_UPDATE_SLICE")
def update_slice(g, name):
    x = data(g, empty=False)
    update = alike(g, x, [g.integer(1, n) for n in x.shape])
    g.add(name, x, update, g.new(g.pick("int32", "int64"), [x.rank]))


@recipe("SELECT SELECT_V2")
def select(g, name):
    """LiteRT does not work out the shape of a result that has one element."""
    x = data(g, (0, 4))
    spec = np.where if x.array.size == 1 else None
    condition = g.partner(x, type_name="bool", broadcast=name == "SELECT_V2")
    g.add(name, condition, x, alike(g, x, x.shape), to=g.like(x), spec=spec)


@recipe("ONE_HOT")
def one_hot(g, name):
    on, hot = data(g, (0, 0)), indices(g, 6, [g.length(), g.length()])
    g.add(name, hot, 4, on, alike(g, on, []), to=g.like(on), table="OneHot", axis=g.pick(-1, 0, 1))


@recipe("MATRIX_DIAG")
def diagonal(g, name):
    """LiteRT takes any other type for float32, and fills a quantized matrix with a stored 0."""
    x = g.operand((*REAL, "int32", "int64", "int8", "uint8"), ranks=(1, 3), empty=False)
    square = g.add(name, x)
    if g.flag():
        g.add("MATRIX_SET_DIAG", square, alike(g, x, x.shape))


@recipe("DEPTH_TO_SPACE")
def depth_to_space_and_back(g, name):
    x = g.new(g.pick(*TYPES), [g.pick(1, 2), g.length(), 2, 8], role="input")
    x = g.add(name, x, table="DepthToSpace", blockSize=2)
    if g.flag():
        g.add("SPACE_TO_DEPTH", x, table="SpaceToDepth", blockSize=2)


@recipe("SPACE_TO_BATCH_ND")
def space_to_batch_and_back(g, name):
    x = data(g, (4, 4), empty=False)
    padding = [[n % 2, 2 * g.flag()] for n in x.shape[1:3]]
    x = g.add(name, x, [2, 2], padding)
    if g.flag():
        g.add("BATCH_TO_SPACE_ND", x, [2, 2], padding)


@recipe("TOPK_V2")
def top_k(g, name):
    x = data(g, domain=ORDERED, empty=False, certain=True)
    g.add(name, x, g.integer(1, x.shape[-1]), to=[*g.like(x), ("int32", None)])


@recipe("UNIQUE")
def unique(g, name):
    x = data(g, (1, 1), ORDERED, empty=False, certain=True)
    g.add(name, x, to=[*g.like(x), ("int32", None)], table="Unique", idxOutType=2)


@recipe("WHERE")
def where(g, name):
    x = g.operand(("bool", *REAL, *SIGNED), ranks=(1, 4), certain=True)
    g.add(name, x, to=[("int64", None)])
