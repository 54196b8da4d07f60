"""Many forms of each layer of API 1.0, valid and not. `forms.json` holds what 1.0 made of them.

A rule claims every form that it does not exclude. So a form that 1.0 refused must stay refused,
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
IMAGE, ROWS = (1, 4, 5, 2), (2, 3)
WINDOW = {"kernel": (2, 3), "stride": (2, 1), "padding": ((1, 0), (0, 2))}


def each(kind, names):
    return [(name, kind[name]) for name in names.split()]


def examples():
    """Yield a name, a layer and its inputs' shapes."""
    names = "RELU CLIP LEAKY_RELU ELU SIGMOID TANH HARD_SIGMOID HARD_SWISH GELU GELU_TANH SOFTPLUS"
    for name, function in each(s.ActivationFunction, names):
        yield name, s.Activation(function, 0.25, 0.75), [ROWS]
    names = "ABS NEG SIGN EXP LOG SQRT RSQRT SIN COS ERF FLOOR CEIL ROUND NOT"
    for name, operation in each(s.UnaryOperation, names):
        yield name, s.ElementwiseUnary(operation), [ROWS]
    names = "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POWER MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU"
    for name, operation in each(s.BinaryOperation, f"{names} AND OR XOR"):
        yield name, s.ElementwiseBinary(operation), [ROWS, (3,)]
    names = "EQUAL NOT_EQUAL LESS LESS_OR_EQUAL GREATER GREATER_OR_EQUAL"
    for name, operation in each(s.ComparisonOperation, names):
        yield name, s.Comparison(operation), [ROWS, (3,)]
    for name, operation in each(s.ReduceOperation, "SUM MEAN PROD MAX MIN"):
        yield f"reduce {name}", s.Reduce(operation, [1]), [ROWS]
    for name, function in each(s.ArgMinMaxFunction, "MIN MAX"):
        yield f"arg {name}", s.ArgMinMax(function), [ROWS]
    for name, mode in each(s.PaddingMode, "CONSTANT REFLECT SYMMETRIC EDGE WRAP"):
        yield f"pad {name}", s.Pad([(0, 1), (2, 0)], mode, 1), [ROWS]
    for name, rounding in each(s.Rounding, "HALF_AWAY_FROM_ZERO HALF_TO_EVEN"):
        yield name, s.Quantize(s.DataType.QASYMM_S8, s.Quantization(0.5, 3), rounding), [ROWS]
    for name, algorithm in each(s.PoolingAlgorithm, "MAX AVERAGE"):
        yield f"pool {name}", s.Pooling2d(algorithm, **WINDOW), [IMAGE]
    yield "pool with padding", s.Pooling2d(algorithm, **WINDOW, count_padding=True), [IMAGE]
    for name, method in each(s.ResizeMethod, "NEAREST BILINEAR"):
        for way, coordinates in each(s.ResizeCoordinates, "ASYMMETRIC HALF_PIXEL ALIGN_CORNERS"):
            layer = s.Resize(size=(3, 2), method=method, coordinates=coordinates)
            yield f"{name} {way}", layer, [IMAGE]
    nchw = s.Convolution2d(kernel=2, dilation=(1, 2), data_layout=s.DataLayout.NCHW)
    depthwise = s.DepthwiseConvolution2d(**WINDOW, multiplier=2)
    transposed = s.TransposeConvolution2d(**WINDOW, output_padding=(1, 0))
    yield "convolution", s.Convolution2d(**WINDOW, groups=2), [IMAGE, (2, 2, 3, 1), (2,)]
    yield "convolution NCHW", nchw, [(1, 2, 3, 4), (3, 2, 2, 2), (3,)]
    yield "depthwise", depthwise, [(1, 3, 3, 2), (1, 2, 3, 4), (4,)]
    yield "transposed", transposed, [(1, 2, 2, 2), (2, 2, 3, 2), (2,)]
    yield "dense", s.FullyConnected(), [ROWS, (4, 3), (4,)]
    yield "product", s.BatchMatMul(), [(2, 2, 3), (3, 2)]
    yield "lstm", s.Lstm(cell_clip=1), [(1, 2, 3), (8, 3), (8, 2), (8,), (1, 2), (1, 2)]
    yield "softmax", s.Softmax(axis=0, beta=0.5), [ROWS]
    yield "log softmax", s.LogSoftmax(), [ROWS]
    yield "normalization", s.LayerNormalization(epsilon=0.5), [ROWS, (3,), (3,)]
    yield "select", s.Select(), [ROWS, ROWS, (3,)]
    yield "cast", s.Cast(s.DataType.SIGNED32), [ROWS]
    yield "dequantize", s.Dequantize(), [ROWS]
    yield "reshape", s.Reshape([3, -1]), [ROWS]
    yield "transpose", s.Transpose([1, 0]), [ROWS]
    yield "broadcast", s.BroadcastTo([2, 2, 3]), [ROWS]
    yield "concat", s.Concat(1), [ROWS, (2, 2)]
    yield "split", s.Splitter(s.ViewsDescriptor.along(ROWS, 1, [1, 2])), [ROWS]
    yield "slice", s.StridedSlice(begin=[1, 2], size=[1, 2], stride=[1, -2]), [ROWS]
    yield "gather", s.Gather(1), [ROWS, (4,)]


def oddities():
    """Yield a name, a way to make a layer with odd fields, and its inputs' shapes."""
    largest, total = s.PoolingAlgorithm.MAX, s.ReduceOperation.SUM
    weighted = [IMAGE, (2, 1, 1, 2), (2,)]
    for name, make, shapes in [
        ("negative padding", lambda: s.Convolution2d(kernel=1, padding=-1), weighted),
        ("stride 0", lambda: s.Convolution2d(kernel=1, stride=0), weighted),
        ("dilation 0", lambda: s.Convolution2d(kernel=1, dilation=0), weighted),
        ("groups 0", lambda: s.Convolution2d(kernel=1, groups=0), weighted),
        ("three window axes", lambda: s.Convolution2d(kernel=(1, 1, 1)), weighted),
        ("cropped output", lambda: s.TransposeConvolution2d(kernel=1, output_padding=-1), weighted),
        ("kernel 0", lambda: s.Pooling2d(largest, kernel=0), [IMAGE]),
        ("window in the padding", lambda: s.Pooling2d(largest, kernel=2, padding=2), [IMAGE]),
        ("window past the image", lambda: s.Pooling2d(largest, kernel=9), [IMAGE]),
        ("size 0", lambda: s.Resize(size=0), [IMAGE]),
        ("cropping", lambda: s.Pad([(0, 0), (-1, 0)]), [ROWS]),
        ("reflecting twice", lambda: s.Pad([(0, 0), (5, 0)], s.PaddingMode.REFLECT), [ROWS]),
        ("no axes", lambda: s.Reduce(total, []), [ROWS]),
        ("an axis twice", lambda: s.Reduce(total, [0, 0]), [ROWS]),
        ("negative beta", lambda: s.Softmax(beta=-1), [ROWS]),
        ("beta 0", lambda: s.Softmax(beta=0), [ROWS]),
        ("no such axis", lambda: s.Softmax(axis=2), [ROWS]),
        ("two free lengths", lambda: s.Reshape([-1, -1]), [ROWS]),
        ("a copied length", lambda: s.Reshape([0, 3]), [ROWS]),
        ("a short permutation", lambda: s.Transpose([0]), [ROWS]),
        ("a negative start", lambda: s.StridedSlice(begin=[-1], size=[1], stride=[1]), [(3,)]),
        ("a slice past the end", lambda: s.StridedSlice(begin=[2], size=[2], stride=[1]), [(3,)]),
        (
            "overlapping views",
            lambda: s.Splitter(s.ViewsDescriptor([[0], [1]], [[2], [2]])),
            [(3,)],
        ),
        ("nothing to join", lambda: s.Concat(0), []),
    ]:
        try:
            yield name, make(), shapes
        except s.LayerValidationError:
            continue


def typed(shape, name):
    return s.TensorInfo(shape, s.DataType[name], CODE if name.startswith("Q") else None)


def usual_types(layer, name, count):
    """The inputs' types that go best with data of this type."""
    if isinstance(layer, s.Select):
        return ["BOOLEAN", name, name]
    if isinstance(layer, s.Gather):
        return [name, "SIGNED32"]
    if name.startswith("Q") and "weights" in (layer.input_names or ()):
        weights, bias = ("QASYMM_S8", "SIGNED64") if name == "QSYMM_S16" else (name, "SIGNED32")
        is_lstm = isinstance(layer, s.Lstm)
        return (
            [name, weights, weights, bias, name, "QSYMM_S16"] if is_lstm else [name, weights, bias]
        )
    return [name] * count


def variants(info):
    """Yield ways to change one input."""
    for name in TYPES:
        yield name, typed(info.shape, name)
    yield "rank + 1", info.with_shape((1, *info.shape))
    yield "rank - 1", info.with_shape(info.shape[1:])
    for axis, length in enumerate(info.shape):
        for word, other in (("dynamic", s.DYNAMIC), ("empty", 0), ("longer", length + 1)):
            shape = (*info.shape[:axis], other, *info.shape[axis + 1 :])
            yield f"{word} {axis}", info.with_shape(shape)
        if info.quantization and length > 1:
            code = s.Quantization(np.arange(1, length + 1) / 16, 0, axis)
            yield f"scales {axis}", attrs.evolve(info, quantization=code)


def forms():
    """Yield a name, a layer, its inputs' infos, and whether its results are on record too."""
    for name, layer, shapes in oddities():
        yield name, layer, [typed(shape, "FLOAT32") for shape in shapes], False
    for example, layer, shapes in examples():
        for name in TYPES:
            infos = list(map(typed, shapes, usual_types(layer, name, len(shapes))))
            yield f"{example}, {name}", layer, infos, name in ("FLOAT32", "QASYMM_S8", "SIGNED32")
            for index, info in enumerate(infos) if name in ("FLOAT32", "QASYMM_S8") else ():
                for change, other in variants(info):
                    changed = [*infos[:index], other, *infos[index + 1 :]]
                    yield f"{example}, {name}, input {index} {change}", layer, changed, False


def graph_of(layer, infos):
    """The layer alone in a graph, or None if it refuses these inputs."""
    builder = s.GraphBuilder()
    inputs = [builder.input(f"x{i}", x.shape, x.dtype, x.quantization) for i, x in enumerate(infos)]
    try:
        outputs = builder.add_many(layer, *inputs)
    except s.LayerValidationError:
        return None
    return builder.build({f"y{i}": tensor for i, tensor in enumerate(outputs)})


def values(info, index, is_positive):
    """Small numbers in quarters, none 0, so that ties in rounding occur and nothing overflows."""
    steps = (np.arange(math.prod(info.shape)) * (5 + 2 * index) + index) % 12 - 6
    steps = np.where(steps < 0, steps, steps + 1).reshape(info.shape)
    steps = abs(steps) if is_positive else steps
    if info.dtype is s.DataType.BOOLEAN:
        return steps > 0
    return (steps if info.dtype.is_integer else info.quantize(steps / 4)).astype(info.dtype.numpy)


def record():
    """By name, for each valid form: its outputs' types and shapes, and for some their values."""
    found = {}
    with nnplug.Runtime() as runtime:
        for name, layer, infos, has_results in forms():
            if (graph := graph_of(layer, infos)) is None:
                continue
            found[name] = [[y.dtype.name, list(y.shape)] for y in graph.outputs.values()]
            if has_results:
                is_positive = name.split(",")[0] in ("LOG", "SQRT", "RSQRT", "POWER")
                inputs = {f"x{i}": values(info, i, is_positive) for i, info in enumerate(infos)}
                with runtime.load(graph, ["CpuRef"], strict=True) as network:
                    results = network.run(inputs).values()
                for output, result in zip(found[name], results, strict=True):
                    output.append([float(f"{value:.7g}") for value in result.astype(float).flat])
    return found
