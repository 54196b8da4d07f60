"""Every layer's ONNX form, in every type that the rules claim, against CpuRef."""

import itertools

import numpy as np
import onnx
import pytest
from attrs import evolve

import nnplug
import nnplug_spec as spec
from nnplug.services.onnx_export import OnnxExporter
from nnplug_onnxruntime.rules import RULES
from nnplug_spec import DataLayout, DataType, Quantization, TensorInfo
from nnplug_spec.layers.linear import parameter_types

WINDOW = {"kernel": (3, 2), "stride": (2, 1), "dilation": (1, 2), "padding": ((1, 0), (0, 1))}
BOX = (2, 3, 4)
LSTM = [(2, 3, 5), (16, 5), (16, 4), (16,), (2, 4), (2, 4)]
HEADS = [(2, 4, 3, 4), (2, 2, 9, 4), (2, 2, 9, 5), (2, 1, 3, 9), (2,), (2,)]
CODE = Quantization(0.5, 3)


def image_cases(layout):
    def on(channels, *rest):
        return [layout.join(2, 6, 7, channels), *rest]

    window = {**WINDOW, "data_layout": layout}
    yield spec.Convolution2d(**window), on(4, (6, 3, 2, 4), (6,))
    yield spec.Convolution2d(**window, groups=2), on(4, (6, 3, 2, 2), (6,))
    yield spec.DepthwiseConvolution2d(**window, multiplier=2), on(3, (1, 3, 2, 6), (6,))
    for groups, extra in (1, 0), (2, (1, 0)), (1, (3, 2)):
        layer = spec.TransposeConvolution2d(**window, groups=groups, output_padding=extra)
        yield layer, on(4, (6, 3, 2, 4 // groups), (6,))
    for algorithm in spec.PoolingAlgorithm:
        yield spec.Pooling2d(algorithm, **window), on(3)
        for counted in False, True:
            yield (
                spec.Pooling2d(algorithm, **window | {"dilation": 1}, count_padding=counted),
                on(3),
            )
        yield spec.Pooling2d(algorithm, kernel=(6, 7), data_layout=layout), on(3)
    for method, coordinates, size in itertools.product(
        spec.ResizeMethod, spec.ResizeCoordinates, [(12, 21), (9, 1)]
    ):
        fields = {"method": method, "coordinates": coordinates, "data_layout": layout}
        yield spec.Resize(size=size, **fields), on(2)


CASES = [
    *((spec.Activation(f, 0.25, 0.75), [(64,)]) for f in spec.ActivationFunction),
    (spec.Activation(spec.ActivationFunction.CLIP, -np.inf, 1), [(64,)]),
    *((spec.ElementwiseUnary(each), [(64,)]) for each in spec.UnaryOperation),
    *((spec.ElementwiseBinary(each), [(16, 1), (16,)]) for each in spec.BinaryOperation),
    (spec.ElementwiseBinary(spec.BinaryOperation.PRELU), [(4, 8), (8,)]),
    *((spec.Comparison(each), [(16, 1), (16,)]) for each in spec.ComparisonOperation),
    (spec.Select(), [(3, 1), BOX, (4,)]),
    *((spec.Cast(to), [BOX]) for to in (DataType.FLOAT32, DataType.BOOLEAN, DataType.SIGNED32)),
    *((spec.Quantize(DataType.QASYMM_S8, CODE, each), [(64,)]) for each in spec.Rounding),
    (spec.Quantize(DataType.QASYMM_U8, Quantization([1, 2, 3], [0, 5, 9], axis=1)), [BOX]),
    (spec.Dequantize(), [BOX]),
    (spec.Dequantize(DataType.FLOAT16), [BOX]),
    (spec.FullyConnected(), [(3, 8), (5, 8), (5,)]),
    (spec.FullyConnected(), [(2, 3, 8), (5, 8), (5,)]),
    (spec.FullyConnected(), [(8,), (5, 8), (5,)]),
    (spec.BatchMatMul(), [(2, 1, 3, 4), (3, 4, 5)]),
    (spec.Lstm(), LSTM),
    (spec.Lstm(cell_clip=0.5), LSTM),
    (spec.Reshape((4, 6)), [BOX]),
    (spec.Transpose((2, 0, 1)), [BOX]),
    (spec.BroadcastTo(BOX), [(3, 1)]),
    (spec.Concat(1), [BOX, (2, 1, 4)]),
    (spec.Splitter(spec.ViewsDescriptor.along(BOX, 2, [1, 3])), [BOX]),
    (spec.Splitter(spec.ViewsDescriptor([(0, 0, 0), (1, 1, 1)], [BOX, (1, 2, 2)])), [BOX]),
    (spec.StridedSlice(begin=(1, 2, 0), size=(1, 3, 2), stride=(1, -1, 3)), [BOX]),
    *((spec.Pad([(0, 0), (1, 2), (2, 0)], mode, 1), [BOX]) for mode in spec.PaddingMode),
    *((spec.Pad([(5, 0), (0, 0), (1, 9)], mode), [BOX]) for mode in spec.PaddingMode),
    (spec.Gather(1), [BOX, (2, 8)]),
    (spec.Softmax(axis=1, beta=0.5), [BOX]),
    (spec.Softmax(), [BOX]),
    (spec.LogSoftmax(axis=0), [BOX]),
    (spec.LayerNormalization(epsilon=0.1), [BOX, (4,), (4,)]),
    *((spec.Reduce(each, [0, 2], keep), [BOX]) for each in spec.ReduceOperation for keep in (0, 1)),
    *((spec.ArgMinMax(each, 1), [BOX]) for each in spec.ArgMinMaxFunction),
    (spec.RmsNormalization(epsilon=0.1), [BOX, (4,)]),
    (spec.RotaryEmbedding(), [BOX, (1, 3, 2), (1, 3, 2)]),
    (spec.RotaryEmbedding(interleaved=True), [(2, 3, 5), (2, 1, 2), (2, 1, 2)]),
    (spec.Attention(scale=0.5), HEADS),
    (spec.Attention(scale=1, causal=True, window=3, softcap=2), HEADS),
    (spec.CacheUpdate(1), [(2, 9, 4), BOX, (2,)]),
    (spec.BlockQuantizedFullyConnected(block_size=4), [(3, 8), (5, 2, 2), (5, 2), (1, 1), (5,)]),
    (spec.BlockQuantizedGather(bits=2, block_size=4), [(5, 2, 1), (5, 2), (5, 2), (2, 3)]),
    *image_cases(DataLayout.NHWC),
    *image_cases(DataLayout.NCHW),
]


def input_infos(layer, shapes, dtype):
    scale, zero = {DataType.QSYMM_S16: (2**-13, 0), DataType.QASYMM_U8: (0.03, 120)}.get(
        dtype, (0.03, -7)
    )
    code = Quantization(scale, zero) if dtype.is_quantized else None
    for name, shape in itertools.zip_longest(layer.input_names or (), shapes):
        if name in ("condition", "indices", "length", "start"):
            yield TensorInfo(shape, DataType.BOOLEAN if name == "condition" else DataType.SIGNED32)
        elif name == "weights" and isinstance(layer, spec.BlockQuantizedLayer):
            yield TensorInfo(shape, DataType.UNSIGNED8)
        elif code and name == "weights":
            axis = 3 if isinstance(layer, spec.DepthwiseConvolution2d) else 0
            scales = Quantization(np.linspace(1e-3, 3e-3, shape[axis]), axis=axis)
            yield TensorInfo(shape, parameter_types(dtype)[0], scales)
        elif code and name == "bias":
            yield TensorInfo(shape, parameter_types(dtype)[1])
        else:
            yield TensorInfo(shape, dtype, code)


def sample(info, rng):
    """Quantized tensors cover their range. Other numbers are small, with ties, 0 and -1."""
    if info.dtype.is_quantized:
        limits = np.iinfo(info.dtype.numpy)
        return rng.integers(limits.min, limits.max, info.shape, info.dtype.numpy, endpoint=True)
    numbers = rng.integers(-8, 9, info.shape)
    return (numbers / 4 if info.dtype.is_float else numbers).astype(info.dtype.numpy)


def one_layer(layer, shapes, dtype, constants):
    """Return the graph and its feeds, or None where the layer or the rules exclude the type."""
    rng, builder, feeds, inputs = np.random.default_rng(0), spec.GraphBuilder(), {}, []
    try:
        for index, info in enumerate(input_infos(layer, shapes, dtype)):
            if constants and index:
                inputs.append(builder.constant(sample(info, rng), info.quantization))
            else:
                inputs.append(builder.input(f"x{index}", info.shape, info.dtype, info.quantization))
                feeds[f"x{index}"] = sample(info, rng)
        code = inputs[0].info.quantization
        changes = code and layer.requantizes and not isinstance(layer, spec.Dequantize)
        keeps_type = not isinstance(layer, spec.Comparison | spec.ArgMinMax)
        codes = [evolve(code, scales=code.scale * 1.7)] if changes and keeps_type else []
        outputs = builder.add_many(layer, *inputs, quantizations=codes)
    except spec.LayerValidationError:
        return None
    graph = builder.build({tensor.name: tensor for tensor in outputs})
    claimed = isinstance(spec.RuleSupport(RULES).is_layer_supported(graph.nodes[0]), spec.Accepted)
    return (graph, feeds) if claimed else None


def compare(graph, feeds):
    model = OnnxExporter().export(spec.SubgraphView.of(graph, graph.nodes))
    onnx.checker.check_model(model, full_check=True)
    with (
        nnplug.load(graph, ["OnnxRuntime"], strict=True) as engine,
        nnplug.load(graph, ["CpuRef"]) as reference,
    ):
        actual, expected = engine.run(feeds), reference.run(feeds)
    layer = graph.nodes[0].layer
    is_exact = isinstance(layer, spec.Quantize) and graph.inputs[0].dtype.is_float
    for name, tensor in graph.outputs.items():
        relative = {DataType.FLOAT32: 2e-5, DataType.FLOAT16: 4e-3}.get(tensor.dtype, 0)
        steps = tensor.dtype.is_quantized and not is_exact
        pair = (result[name].astype(np.float64) for result in (actual, expected))
        np.testing.assert_allclose(*pair, rtol=relative, atol=relative + steps)


def claimed_cases():
    for index, (layer, shapes) in enumerate(CASES):
        for dtype, constants in itertools.product(DataType, [True, False][: len(shapes)]):
            if case := one_layer(layer, shapes, dtype, constants):
                kind = getattr(layer, "operation", None) or getattr(layer, "function", None)
                name = f"{index}-{kind or type(layer).__name__}-{dtype.name}-{constants}"
                is_usual = dtype in (DataType.FLOAT32, DataType.QASYMM_S8, DataType.SIGNED32)
                marks = [] if is_usual and constants else [pytest.mark.long]
                yield pytest.param(*case, id=name, marks=marks)


@pytest.mark.parametrize(("graph", "feeds"), list(claimed_cases()))
def test_a_claimed_layer_is_valid_onnx_and_agrees_with_the_reference(graph, feeds):
    compare(graph, feeds)


def test_the_cases_cover_every_layer_of_the_contract():
    tried = {type(case.values[0].nodes[0].layer) for case in claimed_cases()}
    assert tried | {spec.StandIn} == set(spec.LAYER_TYPES)


@pytest.mark.parametrize("name", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_the_integer_divisions_on_which_processors_trap_are_safe(name):
    layer = spec.ElementwiseBinary(spec.BinaryOperation[name])
    graph, _ = one_layer(layer, [(4, 1), (4,)], DataType.SIGNED32, constants=False)
    extremes = np.array([-(2**31), 2**31 - 1, 0, -1], np.int32)
    compare(graph, {"x0": extremes[:, None], "x1": extremes})


def test_a_quantized_constant_may_be_broadcast_against_its_slopes():
    builder, code = spec.GraphBuilder(), Quantization(0.25, 3)
    x = builder.constant(np.int8([[-9]]), code)
    slopes = builder.input("slopes", [2, 1], DataType.QASYMM_S8, code)
    y = builder.add(spec.ElementwiseBinary(spec.BinaryOperation.PRELU), x, slopes)
    compare(builder.build({"y": y}), {"slopes": np.int8([[7], [-5]])})
