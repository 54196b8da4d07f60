"""Recipes for the ONNX operators that move or pick elements, and so are exact in every type."""

import numpy as np

from differential.accuracy import SUMMED
from differential.onnx_graph import OnnxGraph, types_of
from differential.values import ANY, FLOATS, HALVES, MODERATE, ORDERED

recipe = OnnxGraph.recipes


def data(g, name, ranks=(1, 4), domain=ANY, **more):
    return g.operand(types_of(name), domain, ranks, **more)


def indices(g, length, shape, types=("int64", "int32")):
    values = g.rng.integers(-length, length, shape)
    return g.given(values, g.pick(*types), g.pick("input", "constant"))


@recipe("Shape Size")
def measure(g, name):
    g.add(name, data(g, name, (0, 4)))


@recipe("Reshape")
def reshape(g, name):
    x = data(g, name, (0, 4))
    g.add(name, x, g.pick([*x.shape[::-1], 1], [x.array.size], [1, *x.shape]), allowzero=1)


@recipe("Flatten")
def flatten(g, name):
    x = data(g, name)
    g.add(name, x, axis=g.axis(x))


@recipe("Unsqueeze")
def unsqueeze_and_squeeze(g, name):
    x = data(g, name, (0, 3))
    axis = g.integer(-x.rank - 1, x.rank)
    x = g.add(name, x, [axis])
    if g.flag():
        g.add("Squeeze", x, [axis])


@recipe("Transpose")
def transpose(g, name):
    for _ in range(g.integer(1, 2)):
        x = data(g, name)
        g.add(name, x, perm=g.rng.permutation(x.rank).tolist())


@recipe("Expand")
def expand(g, name):
    x = data(g, name, (0, 3))
    g.add(name, x, [g.pick(2, 1, 0), *(g.pick(3, 1) if n == 1 else g.pick(n, 1) for n in x.shape)])


@recipe("Tile")
def tile(g, name):
    x = data(g, name)
    g.add(name, x, [g.pick(2, 1, 1, 0) for _ in x.shape])


@recipe("Concat")
def concat(g, name):
    x = data(g, name)
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.length(empty=True)
    g.add(name, *[x, g.new(x.type, shape), x][g.flag() : g.integer(2, 3)], axis=axis)


@recipe("Split")
def split(g, name):
    x = data(g, name)
    axis = g.axis(x)
    first = g.integer(0, x.shape[axis])
    g.add(name, x, [first, x.shape[axis] - first], to=[None, None], axis=axis)


@recipe("Slice")
def slices(g, name):
    for _ in range(g.integer(1, 2)):
        x = data(g, name)
        axes = g.axes(x)
        steps = [g.pick(1, -1, 2, -3) for _ in axes]
        starts = [g.pick(0, 1, -2, -100) if step > 0 else g.pick(-1, 1, 100) for step in steps]
        ends = [g.pick(2**63 - 1, -1, 2, 0) if s > 0 else g.pick(-(2**63), 0, -3) for s in steps]
        g.add(name, x, starts, ends, axes, steps)


@recipe("Pad")
def pad(g, name):
    for _ in range(g.integer(1, 2)):
        mode = g.pick("constant", "edge", "reflect", "wrap")
        x = data(g, name, empty=mode == "constant")
        most = [2 if mode in ("constant", "edge") else min(n - 1, 2) for n in x.shape]
        pads = [g.integer(0, n) for n in most * 2]
        g.add(name, x, pads, g.pick(g.new(x.type, []), None), mode=mode)


@recipe("CenterCropPad")
def center_crop_pad(g, name):
    x = data(g, name, (1, 3), empty=False)
    g.add(name, x, [g.integer(1, 5) for _ in x.shape])


@recipe("Gather")
def gather(g, name):
    x = data(g, name, (1, 3), empty=False)
    axis = g.axis(x)
    g.add(name, x, indices(g, x.shape[axis], g.pick([3], [], [2, 2], [0])), axis=axis)


@recipe("GatherElements")
def gather_elements(g, name):
    x = data(g, name, empty=False)
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.length(empty=True)
    g.add(name, x, indices(g, x.shape[axis], shape), axis=axis)


@recipe("GatherND")
def gather_nd(g, name):
    x = data(g, name, empty=False)
    lengths = np.array(x.shape[: g.integer(1, x.rank)])
    g.add(name, x, indices(g, lengths, [g.pick(3, 1, 0), len(lengths)], ["int64"]))


@recipe("ScatterND ScatterElements")
def scatter(g, name):
    """No element is written twice, since the order of writes is left open."""
    x = data(g, name, domain=ORDERED, empty=False)
    rows = g.rng.permutation(x.shape[0])[: g.pick(2, 1, 0)] - x.shape[0] * g.flag()
    updates = g.new(x.type, [len(rows), *x.shape[1:]], ORDERED)
    where = rows[:, None]
    if name == "ScatterElements":
        where = np.broadcast_to(rows.reshape(-1, *[1] * (x.rank - 1)), updates.shape)
    reduction = "none" if x.type == "bool" else g.pick("none", "max", "min")
    g.add(name, x, g.given(where, "int64", "input"), updates, reduction=reduction)


@recipe("OneHot")
def one_hot(g, name):
    hot = indices(g, 5, [g.length(), g.length(empty=True)], ["int64", "int32", "float32"])
    values = g.new(g.pick(*types_of(name, 2)), [2])
    g.add(name, hot, 4, values, to=[(values.type, None)], axis=g.pick(-1, 0, 1))


@recipe("EyeLike")
def eye(g, name):
    g.add(name, g.operand(("float32", "int32", "int64"), ranks=(2, 2)), k=g.integer(-2, 2))


@recipe("Range")
def integer_range(g, name):
    """ONNX Runtime counts the elements in float64, which cannot tell large bounds apart."""
    start = g.new(g.pick("int32", "int64", "int16"), [])
    step = g.pick(1, 3) * (-1 if start.array > 0 else 1)
    stop = int(start.array) + g.pick(5, 1, 0) * step
    bounds = g.given(stop, start.type), g.given(step, start.type)

    def spec(*arrays):
        return np.array(range(*map(int, arrays)), start.type)

    g.add(name, start, *bounds, spec=spec)


@recipe("Trilu")
def trilu(g, name):
    g.add(name, data(g, name, (2, 4)), g.integer(-3, 3), upper=g.flag())


@recipe("ReverseSequence")
def reverse_sequence(g, name):
    x = data(g, name, (2, 4), empty=False)
    lengths = g.given(g.rng.integers(1, x.shape[1] + 1, x.shape[0]), "int64", "input")
    g.add(name, x, lengths, batch_axis=0, time_axis=1)


@recipe("DepthToSpace")
def depth_to_space_and_back(g, name):
    x = g.new(g.pick(*types_of(name)), [g.pick(1, 2), 8, g.length(), 2], role="input")
    x = g.add(name, x, blocksize=2, mode=g.pick("DCR", "CRD"))
    if g.flag():
        g.add("SpaceToDepth", x, blocksize=2)


@recipe("TopK")
def top_k(g, name):
    x = data(g, name, domain=ORDERED, empty=False, certain=True)
    axis = g.axis(x)
    g.add(name, x, [g.integer(1, x.shape[axis])], to=[None, None], axis=axis, largest=g.flag())


@recipe("NonZero")
def nonzero(g, name):
    g.add(name, data(g, name, certain=True))


@recipe("Compress")
def compress(g, name):
    x = data(g, name)
    axis = g.axis(x)
    g.add(name, x, g.new("bool", [x.shape[axis]]), axis=axis)


@recipe("Unique")
def unique(g, name):
    g.add(name, data(g, name, domain=ORDERED, certain=True), to=[None] * 4, sorted=g.flag())


@recipe("Resize")
def resize(g, name):
    """Sizes change by powers of two, so that rounding in a position cannot pick another pixel."""
    mode = g.pick("nearest", "linear", "cubic")
    if mode == "nearest":
        x = g.operand(("float32", *HALVES, "int32", "int8", "uint8"), ranks=(4, 4), empty=False)
    else:
        x = g.operand(FLOATS, MODERATE, (4, 4), empty=False)
    scales = [1, 1, *(g.pick(2, 1, 0.5 if n % 2 == 0 and n > 2 else 4) for n in x.shape[2:])]
    g.add(
        name,
        x,
        None,
        np.float32(scales),
        **({} if mode == "nearest" else {"error": SUMMED}),
        mode=mode,
        coordinate_transformation_mode=g.pick("half_pixel", "asymmetric", "pytorch_half_pixel"),
        nearest_mode=g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    )
