"""How to draw each kind of layer: a descriptor, and what its inputs look like.

A recipe may come up with something invalid, or outside the rule. It is then asked again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

import nnplug_spec as spec
from nnplug.conformance.dice import Dice
from nnplug.conformance.stand_ins import draw_stand_in
from nnplug.conformance.tolerances import JUMPS
from nnplug_spec import ActivationFunction, DataType, Layer, Quantization, Shape, TensorInfo
from nnplug_spec.layers.base import require
from nnplug_spec.layers.linear import parameter_types

Sketch: TypeAlias = tuple[Layer, Sequence[TensorInfo | spec.Array]]
"""A descriptor and its inputs. An array is a constant whose value matters."""
Recipe: TypeAlias = Callable[[Dice], Sketch]

RECIPES: Final[dict[type[Layer], Recipe]] = {spec.StandIn: draw_stand_in}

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
def _activation(dice: Dice) -> Sketch:
    function = dice.field("function", list(ActivationFunction))
    alphas, betas = _COEFFICIENTS.get(function, ((0.0,), (0.0,)))
    layer = spec.Activation(function, dice.field("alpha", alphas), dice.field("beta", betas))
    require(function is not ActivationFunction.CLIP or layer.alpha <= layer.beta, "an empty clip")
    return layer, [dice.input()]


@_recipe(spec.ElementwiseUnary)
def _unary(dice: Dice) -> Sketch:
    operation = dice.field("operation", list(spec.UnaryOperation))
    dice.dyadic = operation in JUMPS
    return spec.ElementwiseUnary(operation), [dice.input()]


@_recipe(spec.ElementwiseBinary)
def _binary(dice: Dice) -> Sketch:
    operation = dice.field("operation", list(spec.BinaryOperation))
    dice.dyadic = operation in JUMPS or operation is spec.BinaryOperation.POWER
    return spec.ElementwiseBinary(operation), _operands(dice)


@_recipe(spec.Comparison)
def _comparison(dice: Dice) -> Sketch:
    dice.dyadic = True
    return spec.Comparison(dice.field("operation", list(spec.ComparisonOperation))), _operands(dice)


@_recipe(spec.Select)
def _select(dice: Dice) -> Sketch:
    a, b = _operands(dice)
    condition = TensorInfo(_broadcastable(dice, a.shape), DataType.BOOLEAN)
    data = b if b is dice.given else a
    return spec.Select(), [
        condition,
        *(x if x is data else data.with_shape(x.shape) for x in (a, b)),
    ]


def _operands(dice: Dice) -> list[TensorInfo]:
    x = dice.input()
    other = dice.tensor(_broadcastable(dice, x.shape))
    if dice.plain():
        other = x.with_shape(other.shape)
    if not (dice.given or dice.rule.equal_shapes) and dice.vary("both broadcast", (0, 0, 0, 1)):
        pairs = zip(x.shape, (1,) * (x.rank - other.rank) + other.shape, strict=True)
        x = x.with_shape(1 if m > 1 and dice.rng.random() < 0.6 else n for n, m in pairs)
    return [other, x] if dice.vary("swap", (False, False, True)) else [x, other]


def _broadcastable(dice: Dice, shape: Shape) -> Shape:
    ones = tuple(dice.rng.choice((1, n)) for n in shape)
    column = (*shape[:-1], 1)[: len(shape)]
    shapes = (shape, shape, shape, shape[-1:], (), ones, ones[1:], column)
    return shape if dice.rule.equal_shapes else dice.vary("broadcast", shapes)


@_recipe(spec.Cast)
def _cast(dice: Dice) -> Sketch:
    to = dice.field("to", list(DataType))
    return spec.Cast(to, dice.quantization(to)), [dice.input()]


@_recipe(spec.Quantize)
def _quantize(dice: Dice) -> Sketch:
    dice.dyadic = dice.deal("ties", (True, False))
    to, x = dice.field("to", _QUANTIZED), dice.input()
    code = _perhaps_per_channel(dice, dice.tensor(x.shape, to)).quantization
    if code is None:
        raise spec.LayerValidationError(f"{to.name} is not quantized")
    return spec.Quantize(to, code, dice.field("rounding", list(spec.Rounding))), [x]


@_recipe(spec.Dequantize)
def _dequantize(dice: Dice) -> Sketch:
    x = dice.given or _perhaps_per_channel(dice, dice.input())
    return spec.Dequantize(dice.field("to", _FLOATS)), [x]


def _perhaps_per_channel(dice: Dice, x: TensorInfo) -> TensorInfo:
    code = x.quantization
    if not (code and x.rank and not dice.rule.per_tensor and dice.vary("per channel", (0, 0, 1))):
        return x
    axis = dice.rng.randrange(x.rank)
    scales = [code.scale * dice.rng.choice((0.5, 1, 2)) for _ in range(x.shape[axis])]
    zero_points = [code.zero_point + dice.rng.randint(0, 9) for _ in scales]
    return TensorInfo(x.shape, x.dtype, Quantization(scales, zero_points, axis))


def _parameters(dice: Dice, shape: Shape, axis: int = 0) -> list[TensorInfo]:
    """Describe weights whose sums have about the input's size, and their bias."""
    dtype, bias_type = parameter_types(dice.dtype)
    filters, code = shape[axis], None
    if dtype.is_quantized:
        rule, unsigned = dice.rule, dtype is DataType.QASYMM_U8
        per_channel = not rule.per_tensor and dice.vary(
            "per channel", (0, 1, 1) if not unsigned else (0, 0, 1)
        )
        step = math.sqrt(filters / math.prod(shape)) / 64
        scales = [step * dice.rng.uniform(0.4, 1.6) for _ in range(filters if per_channel else 1)]
        middle = 128 if unsigned else 0
        shifted = [middle + dice.rng.choice((-23, -6, 11, 19)) for _ in scales]
        zero_points = dice.vary("weight zero point", ([middle], [middle], shifted[:1], shifted))
        is_symmetric = rule.symmetric_weights or dice.dtype is DataType.QSYMM_S16
        code = Quantization(scales, [0] if is_symmetric else zero_points, axis)
    return [TensorInfo(shape, dtype, code), TensorInfo([filters], bias_type)]


def _image(dice: Dice, sides: Sequence[int], channels: int) -> tuple[spec.DataLayout, TensorInfo]:
    layout = dice.field("data_layout", list(spec.DataLayout))
    batch = dice.field("batch", (1, 1, 2, 3))
    x = dice.input(lambda: layout.join(batch, sides[0], sides[1], channels))
    require(x.rank == 4, "the input is not an image")
    return layout, x


def _window(
    dice: Dice, channels: int, *, spreads: bool = False
) -> tuple[dict[str, Any], TensorInfo, int]:
    """Return the fields of a `WindowLayer`, an image that fits them, and the image's channels."""
    form = dice.deal("form", ("any", "any", "any", "3x3", "1x1"))
    kernel = dice.pair("kernel", {"3x3": (3,), "1x1": (1,)}.get(form, (3, 1, 2, 3, 2, 4, 5, 7)))
    stride = dice.pair("stride", (1, 2, 1, 3, 2) if form == "any" else (1, 1, 2))
    dilation = dice.pair("dilation", (1, 2, 1, 3) if form == "any" else (1,))
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = dice.deal("padding style", ("same", "none", "any", "any"))
    sides = [(n // 2, n - n // 2) if padding == "same" else (0, 0) for n in reach]
    if padding == "any":
        sides = [
            (dice.rng.randint(0, min(n + 1, 4)), dice.rng.randint(0, min(n, 4))) for n in reach
        ]
    if isinstance(edge := dice.pinned.get("padding"), int):
        sides = [(edge, edge), (edge, edge)]
    size = [dice.extent() for _ in reach]
    if not spreads:
        size = [
            max(1, (n - 1) * step + 1 + span - sum(pad) + dice.rng.randrange(step))
            for n, step, span, pad in zip(size, stride, reach, sides, strict=True)
        ]
    layout, x = _image(dice, size, channels)
    fields = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": sides}
    return fields | {"data_layout": layout}, x, layout.split(x.shape)[3]


def _grouped(dice: Dice, *, spreads: bool) -> tuple[dict[str, Any], list[TensorInfo]]:
    groups = dice.field("groups", (1, 1, 2, 1, 3, 1, 4))
    fields, x, channels = _window(dice, groups * dice.channels(), spreads=spreads)
    shape = (groups * dice.channels(), *fields["kernel"], max(channels // groups, 1))
    return fields | {"groups": groups}, [x, *_parameters(dice, shape)]


@_recipe(spec.Convolution2d)
def _convolution(dice: Dice) -> Sketch:
    fields, inputs = _grouped(dice, spreads=False)
    return spec.Convolution2d(**fields), inputs


@_recipe(spec.TransposeConvolution2d)
def _transpose_convolution(dice: Dice) -> Sketch:
    fields, inputs = _grouped(dice, spreads=True)
    wanted = zip(dice.pair("output_padding", (0, 1, 0, 2)), fields["stride"], strict=True)
    extra = [min(n, step - 1) for n, step in wanted]
    return spec.TransposeConvolution2d(**fields, output_padding=extra), inputs


@_recipe(spec.DepthwiseConvolution2d)
def _depthwise(dice: Dice) -> Sketch:
    multiplier = dice.field("multiplier", (1, 2, 1, 3))
    fields, x, channels = _window(dice, dice.channels())
    parameters = _parameters(dice, (1, *fields["kernel"], channels * multiplier), axis=3)
    return spec.DepthwiseConvolution2d(**fields, multiplier=multiplier), [x, *parameters]


@_recipe(spec.Pooling2d)
def _pooling(dice: Dice) -> Sketch:
    fields, x, _ = _window(dice, dice.channels())
    sides = fields["data_layout"].split(x.shape)[1:3]
    if dice.deal("global", (False, False, False, False, False, True)):
        fields |= {"kernel": sides, "dilation": (1, 1), "padding": ((0, 0), (0, 0))}
    # A dilated window could otherwise step over the whole image, and see nothing but padding.
    require(all(d <= n for d, n in zip(fields["dilation"], sides, strict=True)), "an empty window")
    algorithm = dice.field("algorithm", list(spec.PoolingAlgorithm))
    counts = algorithm is spec.PoolingAlgorithm.AVERAGE and dice.field(
        "count_padding", (False, True)
    )
    return spec.Pooling2d(algorithm, **fields, count_padding=counts), [x]


@_recipe(spec.Resize)
def _resize(dice: Dice) -> Sketch:
    layout, x = _image(dice, (dice.extent(), dice.extent()), dice.channels())
    sides = layout.split(x.shape)[1:3]
    layer = spec.Resize(
        size=[dice.vary("size", (2 * n, dice.length(), 2 * n + 1, (n + 1) // 2)) for n in sides],
        method=dice.field("method", list(spec.ResizeMethod)),
        coordinates=dice.field("coordinates", list(spec.ResizeCoordinates)),
        data_layout=layout,
    )
    return layer, [x]


@_recipe(spec.FullyConnected)
def _fully_connected(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    return spec.FullyConnected(), [x, *_parameters(dice, (dice.channels(), x.shape[-1]))]


@_recipe(spec.BatchMatMul)
def _matrix_product(dice: Dice) -> Sketch:
    a = dice.input(least_rank=2)
    batch = _broadcastable(dice, a.shape[:-2])
    if dice.vary("a broadcasts", (False, False, True)):
        batch = tuple(n if n > 1 else 3 for n in a.shape[:-2]) or (2,)
    return spec.BatchMatMul(), [a, dice.tensor((*batch, a.shape[-1], dice.channels()))]


@_recipe(spec.Lstm)
def _lstm(dice: Dice) -> Sketch:
    batch, time = dice.field("batch", (1, 2, 3)), dice.field("time", (3, 1, 2, 4))
    x = dice.input(lambda: (batch, time, dice.channels()))
    require(x.rank == 3, "the input is not a sequence")
    units = dice.channels()
    weights, bias = _parameters(dice, (4 * units, x.shape[2]))
    recurrent, _ = _parameters(dice, (4 * units, units))
    hidden = cell = x.with_shape((x.shape[0], units))
    if x.quantization:
        hidden = TensorInfo(hidden.shape, x.dtype, Quantization(1 / 128, dice.rng.randint(0, 5)))
        cell = TensorInfo(
            cell.shape, DataType.QSYMM_S16, Quantization(2.0 ** -dice.rng.randint(11, 13))
        )
    layer = spec.Lstm(cell_clip=dice.field("cell_clip", (0.0, 0.75)))
    return layer, [x, weights, recurrent, bias, hidden, cell]


@_recipe(spec.Softmax)
def _softmax(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    return spec.Softmax(axis=dice.axis(x.rank), beta=dice.field("beta", (1.0, 0.5, 1.0, 2.5))), [x]


@_recipe(spec.LogSoftmax)
def _log_softmax(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    return spec.LogSoftmax(axis=dice.axis(x.rank)), [x]


@_recipe(spec.LayerNormalization)
def _layer_normalization(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    layer = spec.LayerNormalization(epsilon=dice.field("epsilon", (1e-5, 1e-3, 0.1)))
    return layer, [x, x.with_shape(x.shape[-1:]), x.with_shape(x.shape[-1:])]


@_recipe(spec.Reduce)
def _reduce(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    every = range(x.rank)
    some = sorted(dice.rng.sample(every, dice.rng.randint(1, x.rank)))
    axes = dice.vary("axes", (every[1:-1] or every, every[-1:], every[:1], some, some, every))
    operation = dice.field("operation", list(spec.ReduceOperation))
    return spec.Reduce(operation, axes, dice.field("keep_dims", (False, True))), [x]


@_recipe(spec.ArgMinMax)
def _arg_min_max(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    function = dice.field("function", list(spec.ArgMinMaxFunction))
    return spec.ArgMinMax(function, dice.axis(x.rank)), [x]


@_recipe(spec.Reshape)
def _reshape(dice: Dice) -> Sketch:
    x = dice.input()
    mixed = dice.rng.sample(x.shape, x.rank)
    shapes = ((1, x.size), (x.size,), mixed, (math.prod(mixed[:2]), 1, *mixed[2:]))
    return spec.Reshape(dice.vary("shape", shapes)), [x]


@_recipe(spec.Transpose)
def _transpose(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    axes = list(range(x.rank))
    # A rotation is not its own inverse, as a swap is.
    orders = (axes[:1] + axes[2:] + axes[1:2], axes[1:] + axes[:1], dice.rng.sample(axes, x.rank))
    return spec.Transpose(dice.vary("permutation", orders)), [x]


@_recipe(spec.BroadcastTo)
def _broadcast_to(dice: Dice) -> Sketch:
    x = dice.input(lambda: tuple(dice.rng.choice((1, n)) for n in dice.shape()))
    new = dice.vary("new axes", ((), (2,), (3, 1)))
    return spec.BroadcastTo([*new, *(n if n > 1 else dice.length() for n in x.shape)]), [x]


@_recipe(spec.Concat)
def _concat(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    axis, parts = dice.axis(x.rank), [x]
    requantizes = dice.vary("requantizes", (False, True))
    for _ in range(dice.vary("parts", (1, 2, 1, 4))):
        length = dice.rng.choice((x.shape[axis], dice.length()))
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        parts.append(dice.tensor(shape) if requantizes else x.with_shape(shape))
    return spec.Concat(axis), parts


@_recipe(spec.Splitter)
def _splitter(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    if dice.vary("boxes", (False, False, True)):
        origins = [[dice.rng.randrange(n) for n in x.shape] for _ in range(2)]
        rooms = [np.subtract(x.shape, origin).tolist() for origin in origins]
        sizes = [[dice.rng.randint(1, n) for n in room] for room in rooms]
        return spec.Splitter(spec.ViewsDescriptor(origins, sizes)), [x]
    axis = dice.axis(x.rank)
    whole = x.shape[axis]
    cuts = dice.rng.sample(range(1, whole), min(whole - 1, dice.rng.randint(1, 3)))
    lengths = np.diff([0, *sorted(cuts), whole]).tolist()
    return spec.Splitter(spec.ViewsDescriptor.along(x.shape, axis, lengths)), [x]


@_recipe(spec.StridedSlice)
def _strided_slice(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    slices = []
    for length in x.shape:
        step: Any = dice.field("stride", (1, 2, -1, 1, 3, -2))
        step = step if isinstance(step, int) else 1
        skipped = dice.rng.randrange((length + 1) // 2)
        end = dice.rng.choice((None, -1)) if step > 0 and length > 2 else None
        slices.append(slice(skipped if step > 0 else length - 1 - skipped, end, step))
    return spec.StridedSlice.from_slices(x.shape, slices), [x]


@_recipe(spec.Pad)
def _pad(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    mode = dice.field("mode", list(spec.PaddingMode))
    is_constant = mode is spec.PaddingMode.CONSTANT
    padded = (
        (1, 2) if x.rank == 4 and dice.plain() else dice.rng.sample(range(x.rank), min(x.rank, 3))
    )
    padding = [
        [dice.rng.randint(0, 3 if is_constant else min(n - 1, 3)) * (axis in padded) for _ in "ab"]
        for axis, n in enumerate(x.shape)
    ]
    values = (0.0, -1.3, 0.7) if x.dtype.is_float or x.quantization else (0.0, 1.0)
    return spec.Pad(padding, mode, dice.field("value", values) if is_constant else 0.0), [x]


@_recipe(spec.Gather)
def _gather(dice: Dice) -> Sketch:
    x = dice.input(least_rank=1)
    shape = dice.vary("indices", ((5,), (), (2, 3), (11,)))
    indices = TensorInfo(shape, dice.vary("index type", (DataType.SIGNED32, DataType.SIGNED64)))
    return spec.Gather(dice.axis(x.rank)), [x, indices]
