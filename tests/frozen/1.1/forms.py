"""Many forms of each layer that API 1.1 adds, valid and not. `forms.json` holds what 1.1 made.

A rule claims every form that it does not exclude. So a form that 1.1 refused must stay refused,
and one that it took must keep its outputs and its meaning.
"""

import math

import attrs
import numpy as np

import nnplug
import nnplug_spec as s

TYPES = "FLOAT16 BFLOAT16 FLOAT32 FLOAT64 BOOLEAN QASYMM_U8 QASYMM_S8 QSYMM_S16".split()  # noqa: SIM905
TYPES += [f"{sign}SIGNED{bits}" for sign in ("", "UN") for bits in (8, 16, 32, 64)]
CODE = s.Quantization(0.0625)
QUERY, KEY, VALUE, MASK = (2, 4, 2, 3), (2, 2, 5, 3), (2, 2, 5, 2), (2, 1, 2, 5)
ROWS = (2, 3)


def ints(*values):
    return np.int32(values)


def attention(length=(5,), start=(3,), mask=MASK):
    return [QUERY, KEY, VALUE, mask, ints(*length), ints(*start)]


def matrix(bits, block_size, zero_points=(3, 2)):
    size = max(block_size * bits // 8, 0)
    weights = (np.arange(3 * 2 * size) * 73 + 41) % 256
    return [np.uint8(weights).reshape(3, 2, size), (3, 2), zero_points]


def dense(bits, block_size, zero_points=(3, 2)):
    return [(2, 2 * block_size), *matrix(bits, block_size, zero_points), (3,)]


def examples():
    """Yield a name, a layer and its inputs. A shape stands for data, and an array for itself."""
    yield "attention", s.Attention(scale=0.5), attention(length=(5, 3))
    yield "rotation", s.RotaryEmbedding(), [(2, 3, 5), (1, 3, 2), (1, 3, 2)]
    yield "update", s.CacheUpdate(1), [(2, 4, 2), (2, 2, 2), ints(0, 2)]
    yield "normalization", s.RmsNormalization(epsilon=0.5), [ROWS, (3,)]
    yield "dense", s.BlockQuantizedFullyConnected(block_size=4), dense(4, 4)
    yield "gather", s.BlockQuantizedGather(block_size=4), [*matrix(4, 4), ints(2, 0)]


def meanings():
    """The same, for each field and each corner of the layers' definitions."""
    causal, hidden = s.Attention(scale=0.5, causal=True), np.zeros(MASK, np.float32)
    hidden[0, 0, 0], hidden[1, 0, :, 1] = -np.inf, -np.inf
    unseen = [np.where(np.arange(5)[:, None] < 3, values(x, 1), np.nan) for x in (KEY, VALUE)]
    yield "causal", causal, attention(start=(3, 1))
    yield "causal before the first key", causal, attention(start=(-1,))
    yield "a window", s.Attention(scale=0.5, window=2), attention()
    yield "a causal window", attrs.evolve(causal, window=2), attention(start=(3, 0))
    yield "a cap", s.Attention(scale=2, softcap=1.5), attention()
    yield "lengths out of range", causal, attention(length=(-1, 9))
    yield "a mask of minus infinity", causal, attention(mask=hidden)
    yield "no mask", causal, attention(mask=np.zeros((1, 1, 1, 1), np.float32))
    yield "NaN past the length", causal, [QUERY, *unseen, MASK, ints(3), ints(3)]
    yield "interleaved", s.RotaryEmbedding(interleaved=True), [(2, 5), (2, 2), (2, 2)]
    yield "an update past both ends", s.CacheUpdate(1), [(2, 4), (2, 3), ints(-1, 2)]
    yield "an update outside", s.CacheUpdate(1), [(2, 4), (2, 3), ints(-(2**31), 2**31 - 1)]
    yield "an update longer than the cache", s.CacheUpdate(0), [(2, 2), (4, 2), ints(-1)]
    yield "the default epsilon", s.RmsNormalization(), [np.float32([[0.001, 0.002]]), (2,)]
    yield "the default blocks", s.BlockQuantizedFullyConnected(), dense(4, 32, (1, 1))
    for bits in (2, 8):
        form = {"bits": bits, "block_size": 4}
        yield f"dense of {bits} bits", s.BlockQuantizedFullyConnected(**form), dense(bits, 4)
        indices = np.int64([[-1, 7], [-9, 1]])
        yield f"gather of {bits} bits", s.BlockQuantizedGather(**form), [*matrix(bits, 4), indices]


def oddities():
    """Yield a name, a way to make a layer with odd fields, and its inputs."""
    blocks = s.BlockQuantizedFullyConnected
    for name, make, inputs in [
        ("scale 0", lambda: s.Attention(scale=0), attention()),
        ("a negative scale", lambda: s.Attention(scale=-1), attention()),
        ("an infinite scale", lambda: s.Attention(scale=math.inf), attention()),
        ("a negative window", lambda: s.Attention(scale=1, window=-1), attention()),
        ("a negative cap", lambda: s.Attention(scale=1, softcap=-1), attention()),
        ("no pairs", s.RotaryEmbedding, [(2, 4), (2, 0), (2, 0)]),
        ("too many pairs", s.RotaryEmbedding, [(2, 5), (2, 3), (2, 3)]),
        ("tables of a lower rank", s.RotaryEmbedding, [(2, 4), (2,), (2,)]),
        ("a negative axis", lambda: s.CacheUpdate(-1), [(2, 4), (2, 1), ints(0)]),
        ("no such axis", lambda: s.CacheUpdate(2), [(2, 4), (2, 4), ints(0)]),
        ("starts along the axis", lambda: s.CacheUpdate(0), [(2, 4), (1, 4), ints(0, 1)]),
        ("epsilon 0", lambda: s.RmsNormalization(epsilon=0), [ROWS, (3,)]),
        ("a negative epsilon", lambda: s.RmsNormalization(epsilon=-1), [ROWS, (3,)]),
        ("1 bit", lambda: blocks(bits=1, block_size=8), dense(1, 8)),
        ("3 bits", lambda: blocks(bits=3, block_size=8), dense(3, 8)),
        ("16 bits", lambda: blocks(bits=16, block_size=8), dense(16, 8)),
        ("blocks of 0", lambda: blocks(block_size=0), dense(4, 0)),
        ("blocks of 6", lambda: blocks(block_size=6), dense(4, 6)),
        ("half a byte", lambda: blocks(block_size=3), dense(4, 3)),
        ("a zero point a row", lambda: blocks(block_size=4), dense(4, 4, (3, 1))),
    ]:
        try:
            yield name, make(), inputs
        except s.LayerValidationError:
            continue


def typed(given, name):
    if isinstance(given, np.ndarray):
        return s.GraphBuilder().constant(given).info
    return s.TensorInfo(given, s.DataType[name], CODE if name.startswith("Q") else None)


def variants(info):
    """Yield ways to change one input."""
    for name in TYPES:
        yield name, typed(info.shape, name)
    yield "rank + 1", info.with_shape((1, *info.shape))
    yield "rank - 1", info.with_shape(info.shape[1:])
    for axis, length in enumerate(info.shape):
        for word, other in (("dynamic", s.DYNAMIC), ("0", 0), ("1", 1), ("longer", length + 1)):
            shape = (*info.shape[:axis], other, *info.shape[axis + 1 :])
            yield f"axis {axis} {word}", info.with_shape(shape)
        if info.quantization and length > 1:
            code = s.Quantization(np.arange(1, length + 1) / 16, 0, axis)
            yield f"scales {axis}", attrs.evolve(info, quantization=code)


def forms():
    """Yield a name, a layer, its inputs' infos, and the inputs if its results are on record too."""
    for name, layer, inputs in oddities():
        yield name, layer, [typed(x, "FLOAT32") for x in inputs], None
    for name, layer, inputs in meanings():
        yield name, layer, [typed(x, "FLOAT32") for x in inputs], inputs
    for example, layer, inputs in examples():
        for name in TYPES:
            infos = [typed(x, name) for x in inputs]
            has_results = name in ("FLOAT32", "QASYMM_S8", "SIGNED32")
            yield f"{example}, {name}", layer, infos, inputs if has_results else None
            for index, info in enumerate(infos) if name in ("FLOAT32", "QASYMM_S8") else ():
                for change, other in variants(info):
                    changed = [*infos[:index], other, *infos[index + 1 :]]
                    yield f"{example}, {name}, input {index} {change}", layer, changed, None


def graph_of(layer, infos):
    """The layer alone in a graph, or None if it refuses these inputs."""
    builder = s.GraphBuilder()
    inputs = [builder.input(f"x{i}", x.shape, x.dtype, x.quantization) for i, x in enumerate(infos)]
    try:
        return builder.build({"y": builder.add(layer, *inputs)})
    except s.LayerValidationError:
        return None


def values(shape, index):
    """Small numbers in quarters, so that sums are exact in any order."""
    steps = (np.arange(math.prod(shape)) * (5 + 2 * index) + index) % 17 - 8
    return np.float32(steps / 4).reshape(shape)


def feed(inputs, infos):
    arrays = {}
    for index, (given, info) in enumerate(zip(inputs, infos, strict=True)):
        if not isinstance(given, np.ndarray):
            given = values(given, index) * (1 if info.dtype.is_float else 4)
        arrays[f"x{index}"] = given.astype(info.dtype.numpy)
    return arrays


def record():
    """By name, for each valid form: its output's type and shape, and for some its values."""
    found = {}
    with nnplug.Runtime() as runtime:
        for name, layer, infos, inputs in forms():
            if (graph := graph_of(layer, infos)) is None:
                continue
            output = [graph.outputs["y"].dtype.name, list(graph.outputs["y"].shape)]
            if inputs:
                with runtime.load(graph, ["CpuRef"], strict=True) as network:
                    result = network.run(feed(inputs, infos))["y"]
                output.append([float(f"{value:.7g}") for value in result.astype(float).flat])
            found[name] = [output]
    return found
