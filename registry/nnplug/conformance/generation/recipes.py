"""How to draw each kind of layer: a descriptor, and what its inputs look like.

A recipe may return a layer that is invalid or outside the rule. It is then called again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.generation.sampler import LayerSampler
from nnplug.conformance.generation.stand_ins import draw_stand_in
from nnplug.conformance.generation.transformers import TRANSFORMER_RECIPES
from nnplug.conformance.tolerances import DISCONTINUOUS
from nnplug.graphs.shapes import with_length
from nnplug_spec import ActivationFunction, DataType, Layer, Quantization, Shape, TensorInfo
from nnplug_spec.layers.base import require
from nnplug_spec.layers.linear import parameter_types

Sample: TypeAlias = tuple[Layer, Sequence[TensorInfo | spec.Array]]
"""A descriptor and its inputs. An array is a constant whose value matters."""
Recipe: TypeAlias = Callable[[LayerSampler], Sample]

RECIPES: Final[dict[type[Layer], Recipe]] = {spec.StandIn: draw_stand_in, **TRANSFORMER_RECIPES}

_COEFFICIENTS: Final = {
    ActivationFunction.CLIP: ((0.0, -1.0, -0.7, 0.4), (6.0, 1.0, 2.3)),
    ActivationFunction.LEAKY_RELU: ((0.1, 0.3, 1.5, -0.25), (0.0,)),
    ActivationFunction.ELU: ((1.0, 0.6, 1.7), (0.0,)),
    ActivationFunction.HARD_SIGMOID: ((1 / 6, 0.2, 0.45), (0.5, 0.3)),
}
_FLOATS: Final = (DataType.FLOAT32, DataType.FLOAT16, DataType.FLOAT64, DataType.BFLOAT16)
_QUANTIZED: Final = (DataType.QASYMM_S8, DataType.QASYMM_U8, DataType.QSYMM_S16)


def _recipe(layer: type[Layer]) -> Callable[[Recipe], Recipe]:
    return lambda recipe: RECIPES.setdefault(layer, recipe)


@_recipe(spec.Activation)
def _activation(sampler: LayerSampler) -> Sample:
    function = sampler.field("function", ActivationFunction)
    alphas, betas = _COEFFICIENTS.get(function, ((0.0,), (0.0,)))
    layer = spec.Activation(function, sampler.field("alpha", alphas), sampler.field("beta", betas))
    require(function is not ActivationFunction.CLIP or layer.alpha <= layer.beta, "an empty clip")
    return layer, [sampler.input()]


@_recipe(spec.ElementwiseUnary)
def _unary(sampler: LayerSampler) -> Sample:
    operation = sampler.field("operation", spec.UnaryOperation)
    sampler.dyadic = operation in DISCONTINUOUS
    return spec.ElementwiseUnary(operation), [sampler.input()]


@_recipe(spec.ElementwiseBinary)
def _binary(sampler: LayerSampler) -> Sample:
    operation = sampler.field("operation", spec.BinaryOperation)
    sampler.dyadic = operation in DISCONTINUOUS or operation is spec.BinaryOperation.POWER
    return spec.ElementwiseBinary(operation), _operands(sampler)


@_recipe(spec.Comparison)
def _comparison(sampler: LayerSampler) -> Sample:
    sampler.dyadic = True
    return spec.Comparison(sampler.field("operation", spec.ComparisonOperation)), _operands(sampler)


@_recipe(spec.Select)
def _select(sampler: LayerSampler) -> Sample:
    a, b = _operands(sampler)
    condition = TensorInfo(_broadcastable(sampler, a.shape), DataType.BOOLEAN)
    data = b if b is sampler.given else a
    a, b = (x if x is data else data.with_shape(x.shape) for x in (a, b))
    return spec.Select(), [condition, a, b]


def _operands(sampler: LayerSampler) -> list[TensorInfo]:
    x = sampler.input()
    other = sampler.tensor(_broadcastable(sampler, x.shape))
    if sampler.is_usual():
        other = x.with_shape(other.shape)
    is_free = not (sampler.given or sampler.rule.equal_shapes)
    if is_free and sampler.vary("both broadcast", (0, 0, 0, 1)):
        pairs = zip(x.shape, (1,) * (x.rank - other.rank) + other.shape, strict=True)
        x = x.with_shape(1 if m > 1 and sampler.rng.random() < 0.6 else n for n, m in pairs)
    return [other, x] if sampler.vary("swap", (False, False, True)) else [x, other]


def _broadcastable(sampler: LayerSampler, shape: Shape) -> Shape:
    ones = tuple(sampler.rng.choice((1, n)) for n in shape)
    column = (*shape[:-1], 1)[: len(shape)]
    row = (1,) * (len(shape) - 1) + shape[-1:]
    shapes = (shape, shape, shape, shape[-1:], (), ones, ones[1:], column, row)
    return shape if sampler.rule.equal_shapes else sampler.vary("broadcast", shapes)


@_recipe(spec.Cast)
def _cast(sampler: LayerSampler) -> Sample:
    to = sampler.field("to", DataType)
    return spec.Cast(to, sampler.quantization(to)), [sampler.input()]


@_recipe(spec.Quantize)
def _quantize(sampler: LayerSampler) -> Sample:
    sampler.dyadic = sampler.choose("ties", (True, False))
    to, x = sampler.field("to", _QUANTIZED), sampler.input()
    code = _perhaps_per_channel(sampler, sampler.tensor(x.shape, to)).quantization
    if code is None:
        raise spec.LayerValidationError(f"{to.name} is not quantized")
    return spec.Quantize(to, code, sampler.field("rounding", spec.Rounding)), [x]


@_recipe(spec.Dequantize)
def _dequantize(sampler: LayerSampler) -> Sample:
    x = sampler.given or _perhaps_per_channel(sampler, sampler.input())
    return spec.Dequantize(sampler.field("to", _FLOATS)), [x]


def _is_per_channel(sampler: LayerSampler, odds: Sequence[int]) -> bool:
    return not sampler.rule.per_tensor and bool(sampler.vary("per channel", odds))


def _perhaps_per_channel(sampler: LayerSampler, x: TensorInfo) -> TensorInfo:
    code = x.quantization
    if not (code and x.rank and _is_per_channel(sampler, (0, 0, 1))):
        return x
    axis = sampler.rng.randrange(x.rank)
    scales = [code.scale * sampler.rng.choice((0.5, 1, 2)) for _ in range(x.shape[axis])]
    zero_points = [code.zero_point + sampler.rng.randint(0, 9) for _ in scales]
    return TensorInfo(x.shape, x.dtype, Quantization(scales, zero_points, axis))


def _parameters(sampler: LayerSampler, shape: Shape, axis: int = 0) -> list[TensorInfo]:
    """Describe weights whose sums have about the input's size, and their bias."""
    dtype, bias_type = parameter_types(sampler.dtype)
    filters, code = shape[axis], None
    if dtype.is_quantized:
        rule, unsigned = sampler.rule, dtype is DataType.QASYMM_U8
        count = filters if _is_per_channel(sampler, (0, 0, 1) if unsigned else (0, 1, 1)) else 1
        step = math.sqrt(filters / math.prod(shape)) / 64
        scales = [step * sampler.rng.uniform(0.4, 1.6) for _ in range(count)]
        if len(scales) > 3 and sampler.rule.layer is not spec.Lstm and sampler.rarely("dead", 3):
            # Folding a batch normalization leaves some channels with scales that are nearly zero.
            for channel, shift in zip(
                sampler.rng.sample(range(filters), 3), (10, 20, 28), strict=True
            ):
                scales[channel] /= 2**shift
        middle = 128 if unsigned else 0
        shifted = [middle + sampler.rng.choice((-23, -6, 11, 19)) for _ in scales]
        zero_points = sampler.vary("weight zero point", ([middle], [middle], shifted[:1], shifted))
        is_symmetric = rule.symmetric_weights or sampler.dtype is DataType.QSYMM_S16
        code = Quantization(scales, [0] if is_symmetric else zero_points, axis)
    return [TensorInfo(shape, dtype, code), TensorInfo([filters], bias_type)]


def _image(
    sampler: LayerSampler, sides: Sequence[int], channels: int
) -> tuple[spec.DataLayout, TensorInfo]:
    layout = sampler.field("data_layout", spec.DataLayout)
    batch = sampler.field("batch", (1, 1, 2, 1, 3, 1, 9))
    stretch = tuple(layout.split((0, 1, 2, 3))[1:3])
    x = sampler.input(lambda: layout.join(batch, sides[0], sides[1], channels), stretch=stretch)
    if "input" in sampler.pinned:
        x = x.with_shape(layout.join(*x.shape))
    require(x.rank == 4, "the input is not an image")
    return layout, x


def _window(
    sampler: LayerSampler, channels: int, *, spreads: bool = False
) -> tuple[dict[str, Any], TensorInfo, int]:
    """Return the fields of a `WindowLayer`, an image that fits them, and the image's channels."""
    usual = sampler.choose("usual kernel", (3, 3, 1))
    kernel = sampler.pair("kernel", (usual, usual, 1, 2, 3, 2, 4, 5, 7, 11, 25))
    stride = sampler.pair("stride", (sampler.choose("usual stride", (1, 1, 2)), 2, 1, 3, 1, 4, 9))
    dilation = sampler.pair("dilation", (1, 2, 1, 3, 2, 1, 9))
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = sampler.choose("padding style", ("same", "none", "any", "any"))
    sides = [(n // 2, n - n // 2) if padding == "same" else (0, 0) for n in reach]
    if padding == "any":
        draw = sampler.rng.randint
        sides = [(draw(0, min(n + 1, 4)), draw(0, min(n, 4))) for n in reach]
    if isinstance(edge := sampler.pinned.get("padding"), int):
        sides = [(edge, edge), (edge, edge)]
    size = [sampler.length() for _ in reach]
    if not spreads:
        size = [
            max(1, (n - 1) * step + 1 + span - sum(pad) + sampler.rng.randrange(step))
            for n, step, span, pad in zip(size, stride, reach, sides, strict=True)
        ]
    layout, x = _image(sampler, size, channels)
    fields = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": sides}
    return fields | {"data_layout": layout}, x, layout.split(x.shape)[3]


def _grouped(sampler: LayerSampler, *, spreads: bool) -> tuple[dict[str, Any], list[TensorInfo]]:
    groups = sampler.field("groups", (1, 1, 2, 1, 3, 1, 4, 17))
    fields, x, channels = _window(sampler, groups * sampler.channels(), spreads=spreads)
    shape = (groups * sampler.channels("filters"), *fields["kernel"], max(channels // groups, 1))
    return fields | {"groups": groups}, [x, *_parameters(sampler, shape)]


@_recipe(spec.Convolution2d)
def _convolution(sampler: LayerSampler) -> Sample:
    fields, inputs = _grouped(sampler, spreads=False)
    return spec.Convolution2d(**fields), inputs


@_recipe(spec.TransposeConvolution2d)
def _transpose_convolution(sampler: LayerSampler) -> Sample:
    fields, inputs = _grouped(sampler, spreads=True)
    wanted = zip(sampler.pair("output_padding", (0, 1, 0, 2)), fields["stride"], strict=True)
    extra = [min(n, step - 1) for n, step in wanted]
    return spec.TransposeConvolution2d(**fields, output_padding=extra), inputs


@_recipe(spec.DepthwiseConvolution2d)
def _depthwise(sampler: LayerSampler) -> Sample:
    multiplier = sampler.field("multiplier", (1, 2, 1, 3, 1, 9))
    fields, x, channels = _window(sampler, sampler.channels())
    parameters = _parameters(sampler, (1, *fields["kernel"], channels * multiplier), axis=3)
    return spec.DepthwiseConvolution2d(**fields, multiplier=multiplier), [x, *parameters]


@_recipe(spec.Pooling2d)
def _pooling(sampler: LayerSampler) -> Sample:
    fields, x, _ = _window(sampler, sampler.channels())
    sides = fields["data_layout"].split(x.shape)[1:3]
    if sampler.choose("whole image", (False, False, False, False, False, True)):
        fields |= {"kernel": sides, "dilation": (1, 1), "padding": ((0, 0), (0, 0))}
    # A dilated window could otherwise step over the whole image, and see nothing but padding.
    require(all(d <= n for d, n in zip(fields["dilation"], sides, strict=True)), "an empty window")
    algorithm = sampler.field("algorithm", spec.PoolingAlgorithm)
    is_average = algorithm is spec.PoolingAlgorithm.AVERAGE
    counts = is_average and sampler.field("count_padding", (False, True))
    return spec.Pooling2d(algorithm, **fields, count_padding=counts), [x]


@_recipe(spec.Resize)
def _resize(sampler: LayerSampler) -> Sample:
    layout, x = _image(sampler, (sampler.length(), sampler.length()), sampler.channels())
    sides = layout.split(x.shape)[1:3]
    size = [sampler.vary("size", (2 * n, sampler.length(), 2 * n + 1, (n + 1) // 2)) for n in sides]
    layer = spec.Resize(
        size=size,
        method=sampler.field("method", spec.ResizeMethod),
        coordinates=sampler.field("coordinates", spec.ResizeCoordinates),
        data_layout=layout,
    )
    return layer, [x]


@_recipe(spec.FullyConnected)
def _fully_connected(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    return spec.FullyConnected(), [
        x,
        *_parameters(sampler, (sampler.channels("filters"), x.shape[-1])),
    ]


@_recipe(spec.BatchMatMul)
def _matrix_product(sampler: LayerSampler) -> Sample:
    a = sampler.input(least_rank=2)
    batch = _broadcastable(sampler, a.shape[:-2])
    if "input" not in sampler.pinned and sampler.vary("a broadcasts", (False, False, True)):
        batch = tuple(n if n > 1 else 3 for n in a.shape[:-2]) or (2,)
    return spec.BatchMatMul(), [
        a,
        sampler.tensor((*batch, a.shape[-1], sampler.channels("filters"))),
    ]


@_recipe(spec.Lstm)
def _lstm(sampler: LayerSampler) -> Sample:
    # In a quantized one, a step of error must not be fed back for long.
    times = (3, 1, 2, 4) if sampler.dtype.is_quantized else (3, 1, 2, 4, 19)
    batch, time = sampler.field("batch", (1, 2, 3, 9)), sampler.field("time", times)
    x = sampler.input(lambda: (batch, time, sampler.channels()), stretch=(0,))
    require(x.rank == 3, "the input is not a sequence")
    units = sampler.channels("filters")
    weights, bias = _parameters(sampler, (4 * units, x.shape[2]))
    recurrent, _ = _parameters(sampler, (4 * units, units))
    hidden = cell = x.with_shape((x.shape[0], units))
    if x.quantization:
        hidden = TensorInfo(hidden.shape, x.dtype, Quantization(1 / 128, sampler.rng.randint(0, 5)))
        code = Quantization(2.0 ** -sampler.rng.randint(11, 13))
        cell = TensorInfo(cell.shape, DataType.QSYMM_S16, code)
    layer = spec.Lstm(cell_clip=sampler.field("cell_clip", (0.0, 0.75)))
    return layer, [x, weights, recurrent, bias, hidden, cell]


@_recipe(spec.Softmax)
def _softmax(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    axis, beta = sampler.axis(x.rank), sampler.field("beta", (1.0, 0.5, 1.0, 2.5))
    return spec.Softmax(axis=axis, beta=beta), [x]


@_recipe(spec.LogSoftmax)
def _log_softmax(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    return spec.LogSoftmax(axis=sampler.axis(x.rank)), [x]


@_recipe(spec.LayerNormalization)
def _layer_normalization(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    layer = spec.LayerNormalization(epsilon=sampler.field("epsilon", (1e-5, 1e-3, 0.1)))
    return layer, [x, x.with_shape(x.shape[-1:]), x.with_shape(x.shape[-1:])]


@_recipe(spec.Reduce)
def _reduce(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    every = range(x.rank)
    some = sorted(sampler.rng.sample(every, sampler.rng.randint(1, x.rank)))
    axes = sampler.vary("axes", (every[1:-1] or every, every[-1:], every[:1], some, some, every))
    operation = sampler.field("operation", spec.ReduceOperation)
    return spec.Reduce(operation, axes, sampler.field("keep_dims", (False, True))), [x]


@_recipe(spec.ArgMinMax)
def _arg_min_max(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    function = sampler.field("function", spec.ArgMinMaxFunction)
    return spec.ArgMinMax(function, sampler.axis(x.rank)), [x]


@_recipe(spec.Reshape)
def _reshape(sampler: LayerSampler) -> Sample:
    x = sampler.input()
    mixed = sampler.rng.sample(x.shape, x.rank)
    shapes = ((1, x.size), (x.size,), mixed, (math.prod(mixed[:2]), 1, *mixed[2:]))
    return spec.Reshape(sampler.vary("shape", shapes)), [x]


@_recipe(spec.Transpose)
def _transpose(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    axes = list(range(x.rank))
    # Unlike a swap, a rotation differs from its inverse, so it shows an inverted permutation.
    rotations = axes[:1] + axes[2:] + axes[1:2], axes[1:] + axes[:1]
    orders = (*rotations, sampler.rng.sample(axes, x.rank))
    return spec.Transpose(sampler.vary("permutation", orders)), [x]


@_recipe(spec.BroadcastTo)
def _broadcast_to(sampler: LayerSampler) -> Sample:
    x = sampler.input(lambda: tuple(sampler.rng.choice((1, n)) for n in sampler.shape()))
    new = sampler.vary("new axes", ((), (2,), (3, 1)))
    return spec.BroadcastTo([*new, *(n if n > 1 else sampler.length() for n in x.shape)]), [x]


@_recipe(spec.Concat)
def _concat(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    axis, parts = sampler.axis(x.rank), [x]
    requantizes = sampler.vary("requantizes", (False, True))
    for _ in range(sampler.vary("parts", (1, 2, 1, 4, 1, 18))):
        length = sampler.rng.choice((x.shape[axis], sampler.length()))
        shape = with_length(x.shape, axis, length)
        parts.append(sampler.tensor(shape) if requantizes else x.with_shape(shape))
    return spec.Concat(axis), parts


@_recipe(spec.Splitter)
def _splitter(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    if sampler.vary("boxes", (False, False, True)):
        origins = [[sampler.rng.randrange(n) for n in x.shape] for _ in range(2)]
        spaces = [np.subtract(x.shape, origin).tolist() for origin in origins]
        sizes = [[sampler.rng.randint(1, n) for n in space] for space in spaces]
        return spec.Splitter(spec.ViewsDescriptor(origins, sizes)), [x]
    axis = sampler.axis(x.rank)
    whole = x.shape[axis]
    cuts = sampler.rng.sample(range(1, whole), min(whole - 1, sampler.vary("cuts", (1, 2, 3, 18))))
    lengths = np.diff([0, *sorted(cuts), whole]).tolist()
    return spec.Splitter(spec.ViewsDescriptor.along(x.shape, axis, lengths)), [x]


@_recipe(spec.StridedSlice)
def _strided_slice(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    slices = []
    for length in x.shape:
        step: Any = sampler.field("stride", (1, 2, -1, 1, 3, -2))
        step = step if isinstance(step, int) else 1
        skipped = sampler.rng.randrange((length + 1) // 2)
        end = sampler.rng.choice((None, -1)) if step > 0 and length > 2 else None
        slices.append(slice(skipped if step > 0 else length - 1 - skipped, end, step))
    return spec.StridedSlice.from_slices(x.shape, slices), [x]


@_recipe(spec.Pad)
def _pad(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    mode = sampler.field("mode", spec.PaddingMode)
    is_constant = mode is spec.PaddingMode.CONSTANT
    is_image = x.rank == 4 and sampler.is_usual()
    padded = (1, 2) if is_image else sampler.rng.sample(range(x.rank), min(x.rank, 3))
    padding = []
    for axis, length in enumerate(x.shape):
        most = 3 if is_constant else min(length - 1, 3)
        padding.append([sampler.rng.randint(0, most) * (axis in padded) for _ in range(2)])
    values = (0.0, -1.3, 0.7) if x.dtype.is_float or x.quantization else (0.0, 1.0)
    return spec.Pad(padding, mode, sampler.field("value", values) if is_constant else 0.0), [x]


@_recipe(spec.Gather)
def _gather(sampler: LayerSampler) -> Sample:
    x = sampler.input(least_rank=1)
    indices = sampler.indices()
    return spec.Gather(sampler.axis(x.rank)), [x, indices]
