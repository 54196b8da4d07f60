"""Single layers and fused chains at awkward shapes, for the OpenCL kernels' tests."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from attrs import frozen

import nnplug_spec as spec
from nnplug_spec import ActivationFunction, Array, DataType, GraphBuilder, Quantization, Tensor

F32, BOOL = DataType.FLOAT32, DataType.BOOLEAN
U8, S8, S16 = DataType.QASYMM_U8, DataType.QASYMM_S8, DataType.QSYMM_S16
RELU6 = spec.Activation(ActivationFunction.CLIP, 0, 6)
ADD = spec.ElementwiseBinary(spec.BinaryOperation.ADD)
MUL = spec.ElementwiseBinary(spec.BinaryOperation.MUL)


@frozen
class Case:
    """A graph of one layer, or of a chain that the backend fuses, with values for its inputs."""

    graph: spec.Graph
    inputs: dict[str, Array]

    def __str__(self) -> str:
        first = self.graph.nodes[0]
        layers = " + ".join(repr(node.layer) for node in self.graph.nodes)
        return f"{layers} on {', '.join(str(tensor.info) for tensor in first.inputs)}"


class Draft(GraphBuilder):
    """A builder that also draws seeded values for the inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.random = np.random.default_rng(0)
        self.values: dict[str, Array] = {}

    def code(self, dtype: DataType, reach: float = 4.0) -> Quantization | None:
        """A quantization that spans about `reach` on either side of 0."""
        if not dtype.is_quantized:
            return None
        half = 2 ** (8 * dtype.numpy.itemsize - 1)
        zero = 0 if dtype is S16 else self.random.integers(-20, 20) + (half if dtype is U8 else 0)
        return Quantization(reach / half * self.random.uniform(0.9, 1.1), zero)

    def draw(self, shape: Sequence[int], dtype: DataType) -> Array:
        if dtype.is_float or dtype is BOOL:
            real = self.random.normal(0, 1.5, shape)
            return np.asarray(real > 0 if dtype is BOOL else real, dtype.numpy)
        limits = np.iinfo(dtype.numpy)
        stored = self.random.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
        return np.asarray(stored)

    def given(self, value: Array, code: Quantization | None = None) -> Tensor:
        """An input that holds this value."""
        name = f"input{len(self.values)}"
        self.values[name] = value
        dtype = DataType.from_numpy(value.dtype, quantized=code is not None)
        return self.input(name, value.shape, dtype, code)

    def data(self, shape: Sequence[int], dtype: DataType = F32) -> Tensor:
        """An input of random values."""
        return self.given(self.draw(shape, dtype), self.code(dtype))

    def parameters(
        self, x: Tensor, shape: Sequence[int], axis: int = 0, *, constant: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Weights and a bias that keep the output about as large as the input."""
        filters = shape[axis]
        size = (np.prod(shape) / filters) ** -0.5
        make = self.constant if constant else self.given
        if x.dtype is F32:
            weights = (self.draw(shape, F32) * size / 1.5).astype(np.float32)
            return make(weights), make(self.draw([filters], F32))
        code = Quantization(self.random.uniform(0.5, 1, filters) * size / 100, 0, axis)
        if x.dtype is U8:
            code = Quantization(size / 100, 119)
        bias = self.random.integers(-3000, 3000, filters, np.int64 if x.dtype is S16 else np.int32)
        return make(self.draw(shape, U8 if x.dtype is U8 else S8), code), make(bias)

    def then(self, layer: spec.Layer, *inputs: Tensor | Array) -> Tensor:
        """Add a layer whose output has a quantization of its own."""
        first = inputs[0]
        assert isinstance(first, Tensor)
        is_free = layer.requantizes and not isinstance(layer, spec.Comparison | spec.ArgMinMax)
        return self.add(layer, *inputs, quantization=self.code(first.dtype) if is_free else None)

    def case(self, *outputs: Tensor) -> Case:
        return Case(self.build({f"output{i}": y for i, y in enumerate(outputs)}), self.values)


def single(layer: spec.Layer, dtype: DataType, *shapes: Sequence[int]) -> Case:
    """One layer on random inputs of these shapes."""
    draft = Draft()
    return draft.case(draft.then(layer, *(draft.data(shape, dtype) for shape in shapes)))


def _as_it_is(draft: Draft, y: Tensor) -> Tensor:
    return y


def weighted(
    layer: spec.Layer,
    dtype: DataType,
    shape: Sequence[int],
    filters: int,
    *,
    constant: bool = True,
    tail: Callable[[Draft, Tensor], Tensor] = _as_it_is,
) -> Case:
    """A layer with weights, and whatever `tail` adds after it."""
    draft = Draft()
    x, axis = draft.data(shape, dtype), 0
    weights: Sequence[int] = filters, shape[-1]
    if isinstance(layer, spec.DepthwiseConvolution2d):
        weights, axis = (1, *layer.kernel, filters), 3
    elif isinstance(layer, spec.Convolution2d | spec.TransposeConvolution2d):
        weights = filters, *layer.kernel, shape[-1] // layer.groups
    y = draft.then(layer, x, *draft.parameters(x, weights, axis, constant=constant))
    return draft.case(tail(draft, y))


def _residual(draft: Draft, y: Tensor) -> Tensor:
    return draft.then(RELU6, draft.then(ADD, draft.data(y.shape, y.dtype), y))


def convolutions() -> Iterator[Case]:
    conv = spec.Convolution2d
    strided = conv(kernel=(3, 2), stride=(2, 1), padding=((1, 0), (0, 2)))
    for dtype in (F32, U8, S8, S16):
        yield weighted(strided, dtype, (2, 7, 5, 3), 19)
        yield weighted(conv(kernel=1), dtype, (1, 5, 7, 10), 70)
    yield weighted(conv(kernel=3, dilation=2, padding=3), F32, (1, 5, 6, 5), 3)
    yield weighted(conv(kernel=1, stride=2), F32, (1, 5, 5, 16), 8)
    by_taps = conv(kernel=(2, 3), stride=(2, 1), dilation=(1, 2), padding=2, groups=2)
    yield weighted(by_taps, F32, (2, 3, 4, 34), 6)
    yield weighted(conv(kernel=1, padding=1), F32, (1, 2, 2, 4), 1)
    yield weighted(conv(kernel=3, padding=1), F32, (1, 6, 5, 4), 24, tail=_residual)
    yield weighted(conv(kernel=3, padding=1), F32, (1, 10, 11, 32), 32, tail=_residual)
    yield weighted(conv(kernel=3, padding=((0, 2), (1, 0))), F32, (2, 4, 3, 64), 48)
    for dtype in (F32, S8):
        yield weighted(conv(kernel=2, groups=3), dtype, (1, 4, 4, 9), 6)
        yield weighted(strided, dtype, (1, 4, 3, 2), 5, constant=False)
        transposed = spec.TransposeConvolution2d(
            kernel=(3, 2), stride=(2, 3), padding=((1, 0), (0, 1)), output_padding=(1, 0), groups=2
        )
        yield weighted(transposed, dtype, (1, 3, 4, 4), 6)
        overlapping = spec.TransposeConvolution2d(
            kernel=(4, 3), stride=2, dilation=(1, 2), padding=1
        )
        yield weighted(
            overlapping, dtype, (1, 3, 2, 5), 3, tail=_residual if dtype is F32 else _as_it_is
        )
    yield weighted(spec.TransposeConvolution2d(kernel=2, stride=2), F32, (2, 3, 4, 5), 3)


def depthwise_convolutions() -> Iterator[Case]:
    depthwise = spec.DepthwiseConvolution2d
    for dtype in (F32, U8, S8, S16):
        yield weighted(depthwise(kernel=3, padding=1), dtype, (2, 5, 7, 24), 24)
    yield weighted(depthwise(kernel=3, stride=2, padding=((0, 1), (0, 1))), F32, (1, 8, 8, 32), 32)
    yield weighted(depthwise(kernel=(2, 5), dilation=(3, 1), padding=4), F32, (1, 3, 2, 7), 7)
    yield weighted(depthwise(kernel=1, stride=3, padding=((0, 0), (4, 0))), F32, (1, 7, 1, 2), 2)
    yield weighted(depthwise(kernel=3, padding=1), F32, (1, 4, 4, 28), 28, tail=_residual)
    yield weighted(depthwise(kernel=2, multiplier=3), S8, (1, 4, 4, 2), 6)
    yield weighted(depthwise(kernel=3, multiplier=8), F32, (1, 5, 4, 1), 8)
    yield weighted(depthwise(kernel=2, multiplier=2), F32, (1, 3, 3, 3), 6, constant=False)


def matrix_products() -> Iterator[Case]:
    def gate(draft: Draft, y: Tensor) -> Tensor:
        scaled = draft.add(MUL, y, draft.draw((3, 1), F32))
        return draft.add(spec.Activation(ActivationFunction.GELU), scaled)

    for dtype in (F32, U8, S8, S16):
        yield weighted(spec.FullyConnected(), dtype, (1, 37), 11)
    yield weighted(spec.FullyConnected(), S16, (2, 1500), 3)
    yield weighted(
        spec.FullyConnected(), F32, (1, 4), 5, tail=lambda d, y: d.add(ADD, y, d.data((3, 1)))
    )
    yield weighted(spec.FullyConnected(), F32, (2, 3, 9), 33, tail=gate)
    yield weighted(spec.FullyConnected(), F32, (6,), 4, constant=False)
    for dtype in (F32, S8, DataType.SIGNED32, DataType.UNSIGNED64):
        yield single(spec.BatchMatMul(), dtype, (2, 1, 17, 3), (3, 3, 19))
    for dtype in (F32, U8, DataType.SIGNED32, DataType.UNSIGNED8):
        draft = Draft()
        right = draft.constant(draft.draw((5, 18), dtype), draft.code(dtype, 0.5))
        yield draft.case(draft.then(spec.BatchMatMul(), draft.data((2, 7, 5), dtype), right))


def recurrences() -> Iterator[Case]:
    for dtype, units, clip in ((F32, 5, 0.0), (F32, 35, 0.7), (S8, 19, 0.0), (S8, 4, 1.5)):
        draft = Draft()
        x, hidden = (
            draft.data((2, 4, 6), dtype),
            draft.given(draft.draw((2, units), dtype), draft.code(dtype, 1)),
        )
        weights, bias = draft.parameters(x, (4 * units, 6))
        recurrent, _ = draft.parameters(x, (4 * units, units), constant=not clip)
        if dtype is F32:
            cell = draft.data((2, units))
        else:
            cell = draft.given(draft.draw((2, units), S16) // 8, Quantization(2.0**-11))
        layer = spec.Lstm(cell_clip=clip)
        yield draft.case(*draft.add_many(layer, x, weights, recurrent, bias, hidden, cell))


_SPECIAL = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, 1e-6, 30, -30, 200, -200, np.inf, np.nan], "f")


def elementwise() -> Iterator[Case]:
    unary = [spec.Activation(function, 0.25, 0.75) for function in ActivationFunction]
    bitwise = spec.BinaryOperation.AND, spec.BinaryOperation.OR, spec.BinaryOperation.XOR
    of_reals = [op for op in spec.UnaryOperation if op is not spec.UnaryOperation.NOT]
    for layer in (*unary, *map(spec.ElementwiseUnary, of_reals)):
        draft = Draft()
        yield draft.case(draft.add(layer, draft.given(np.append(_SPECIAL, draft.draw([30], F32)))))
    yield single(spec.Activation(ActivationFunction.SIGMOID), S8, (3, 50))
    yield single(spec.ElementwiseUnary(spec.UnaryOperation.SQRT), U8, (41,))
    for operation in spec.BinaryOperation:
        binary = spec.ElementwiseBinary(operation)
        yield single(binary, BOOL if operation in bitwise else F32, (2, 1, 19), (3, 1))
        draft = Draft()
        edges = np.array([-(2**31), -7, -1, 0, 1, 3, 2**31 - 1], np.int32)
        yield draft.case(draft.add(binary, draft.given(edges[:, None]), draft.given(edges)))
    for dtype in (U8, S16, DataType.UNSIGNED16, DataType.SIGNED64):
        yield single(MUL, dtype, (4, 9), ())
    yield single(spec.ElementwiseUnary(spec.UnaryOperation.NOT), BOOL, (9,))
    yield single(spec.ElementwiseUnary(spec.UnaryOperation.ABS), DataType.SIGNED8, (300,))
    for comparison, dtype in zip(spec.ComparisonOperation, itertools.cycle([F32, S8, BOOL])):
        yield single(spec.Comparison(comparison), dtype, (5, 7), (7,))
    draft = Draft()
    operands = draft.data((4, 1), BOOL), draft.data((4, 5)), draft.data(())
    yield draft.case(draft.add(spec.Select(), *operands))
    draft = Draft()
    gate = draft.add(RELU6, draft.add(spec.Dequantize(), draft.data((1, 5), S8)))
    product = draft.add(MUL, draft.data((3, 5)), gate)
    yield draft.case(draft.add(spec.Quantize(U8, Quantization(0.1, 90)), product))


def conversions() -> Iterator[Case]:
    half, long = DataType.FLOAT16, DataType.SIGNED64
    for source, to in (
        (F32, half),
        (half, F32),
        (F32, long),
        (F32, BOOL),
        (U8, F32),
        (S8, long),
        (long, DataType.SIGNED8),
    ):
        yield single(spec.Cast(to), source, (3, 11))
    channels = Quantization([0.01, 0.02, 0.05], [1, -2, 3], 1)
    for code, rounding in zip((Quantization(0.5, -3), channels), spec.Rounding, strict=True):
        draft = Draft()
        x = draft.given(np.arange(-60, 60, dtype="f").reshape(2, 3, 20) / 4)
        yield draft.case(draft.add(spec.Quantize(S8, code, rounding), x))
        draft = Draft()
        yield draft.case(draft.add(spec.Dequantize(), draft.given(draft.draw((2, 3, 5), S8), code)))
    yield single(spec.Quantize(U8, Quantization(0.03, 100)), S8, (77,))


def movements() -> Iterator[Case]:
    yield single(spec.Reshape((6, 5)), DataType.SIGNED16, (2, 3, 5))
    yield single(spec.Transpose((0, 2, 3, 1)), F32, (2, 3, 5, 7))
    yield single(spec.Transpose((1, 0)), U8, (19, 35))
    yield single(spec.BroadcastTo((2, 3, 4)), BOOL, (3, 1))
    yield single(spec.StridedSlice(begin=(3, 1), size=(2, 3), stride=(-2, 3)), F32, (4, 9))
    for dtype in (F32, S8):
        yield single(spec.Concat(1), dtype, (2, 3, 4), (2, 1, 4), (2, 3, 4))
        yield single(spec.Pad(((0, 0), (2, 1), (0, 3)), value=0.7), dtype, (2, 3, 5))
        draft = Draft()
        views = spec.ViewsDescriptor([(0, 0), (1, 2)], [(2, 3), (3, 5)])
        x, codes = draft.data((4, 7), dtype), [None, draft.code(dtype)]
        yield draft.case(*draft.add_many(spec.Splitter(views), x, quantizations=codes))
    for mode in list(spec.PaddingMode)[1:]:
        yield single(spec.Pad(((7, 1), (2, 9), (1, 1)), mode), F32, (3, 4, 1))
    for kind, axis in ((np.int32, 0), (np.int64, 1)):
        draft, limits = Draft(), np.iinfo(kind)
        indices = np.array([[0, -1, 2], [limits.min, limits.max, -4]], kind)
        yield draft.case(draft.add(spec.Gather(axis), draft.data((3, 3, 5)), draft.given(indices)))


def reductions() -> Iterator[Case]:
    for dtype in (F32, S8):
        yield single(spec.Softmax(beta=0.7), dtype, (3, 77))
        yield single(spec.Softmax(axis=1), dtype, (2, 3, 5))
        yield single(spec.LogSoftmax(), dtype, (2, 21))
    for length in (5, 300):
        yield single(spec.LayerNormalization(), F32, (3, length), (length,), (length,))
    for operation in spec.ReduceOperation:
        yield single(spec.Reduce(operation, (0, 2)), F32, (2, 3, 19))
        yield single(spec.Reduce(operation, (1,), keep_dims=True), S8, (2, 3, 19))
        yield single(spec.Reduce(operation, (0, 1)), DataType.SIGNED16, (5, 7))
    yield single(spec.Reduce(spec.ReduceOperation.MIN, (1,)), BOOL, (9, 2))
    yield single(spec.Reduce(spec.ReduceOperation.MEAN, (1, 2)), F32, (2, 19, 17, 3))
    yield single(spec.Reduce(spec.ReduceOperation.MAX, (0,)), S8, (131, 5))
    for function, dtype in zip(spec.ArgMinMaxFunction, (F32, BOOL), strict=True):
        yield single(spec.ArgMinMax(function, 1), dtype, (3, 9, 2))


def resamplings() -> Iterator[Case]:
    window: dict[str, Any] = {"kernel": (3, 2), "stride": (2, 1), "dilation": (1, 2), "padding": 1}
    for algorithm, dtype in itertools.product(spec.PoolingAlgorithm, (F32, U8)):
        yield single(spec.Pooling2d(algorithm, **window), dtype, (2, 6, 5, 11))
    average = spec.PoolingAlgorithm.AVERAGE
    yield single(spec.Pooling2d(average, count_padding=True, **window), F32, (1, 4, 4, 300))
    for method, coordinates in itertools.product(spec.ResizeMethod, spec.ResizeCoordinates):
        dtype = S8 if coordinates is spec.ResizeCoordinates.ALIGN_CORNERS else F32
        layer = spec.Resize(size=(7, 3), method=method, coordinates=coordinates)
        yield single(layer, dtype, (2, 3, 5, 3))


def attend(
    shape: Sequence[int],
    *,
    length: Sequence[int] | None = None,
    start: Sequence[int] = (0,),
    mask: Array | None = None,
    **fields: Any,
) -> Case:
    """An attention in which all that lies beyond each length is NaN."""
    batch, heads, groups, queries, keys, depth, width = shape
    draft = Draft()
    key, value = (draft.draw((batch, groups, keys, size), F32) for size in (depth, width))
    lengths = np.array([keys] if length is None else length, np.int32)
    for item, valid in enumerate(np.broadcast_to(lengths, batch).clip(0)):
        key[item, :, valid:] = value[item, :, valid:] = np.nan
    inputs = map(draft.given, (draft.draw((batch, heads, queries, depth), F32), key, value))
    added = np.zeros((1, 1, 1, 1), np.float32) if mask is None else draft.given(mask)
    positions = draft.given(lengths), draft.given(np.array(start, np.int32))
    layer = spec.Attention(scale=depth**-0.5, **fields)
    return draft.case(draft.add(layer, *inputs, added, *positions))


def attentions() -> Iterator[Case]:
    most = 2**31 - 1
    for queries in (2, 19):
        shape = 3, 2, 1, queries, 75, 16, 32
        yield attend(shape, length=[most, 21, -most], start=[56, -3, 0], causal=True, window=40)
        yield attend(shape, start=[most, -most, 70], window=3, softcap=1.5)
        mask = Draft().draw((1, 2, queries, 40), F32)
        mask[0, 0, 0], mask[0, 0, 1], mask[0, 1, :, :35] = -np.inf, np.finfo("f").min, -np.inf
        mask[..., 38:] = np.nan
        yield attend((2, 2, 1, queries, 40, 16, 16), length=[38], mask=mask)
    yield attend((1, 6, 2, 37, 37, 5, 11), causal=True)
    yield attend((1, 2, 1, 2, 5, 3, 1030), length=[4], start=[-1], causal=True)


def block_product(
    rows: int, depth: int, columns: int, *, symmetric: bool = True, **fields: Any
) -> Case:
    """A product with block-quantized weights, and a residual sum."""
    draft, layer = Draft(), spec.BlockQuantizedFullyConnected(**fields)
    shape, codes = (columns, depth // layer.block_size), 2**layer.bits
    weights = draft.draw((*shape, layer.block_size * layer.bits // 8), DataType.UNSIGNED8)
    zeros = np.full((1, 1), codes / 2) if symmetric else draft.random.uniform(0, codes, shape)
    matrix = weights, draft.draw(shape, F32) / codes, zeros.astype(np.float32)
    y = draft.add(layer, draft.data((rows, depth)), *matrix, draft.draw([columns], F32))
    return draft.case(draft.add(ADD, y, draft.data(y.shape)))


def decoding() -> Iterator[Case]:
    for rows in (1, 3, 13):
        yield block_product(rows, 160, 37)
        yield block_product(rows, 320, 19, bits=2, block_size=16, symmetric=False)
    yield block_product(2, 256, 5, bits=8, block_size=128, symmetric=False)
    yield block_product(1, 48, 9, block_size=24)
    yield block_product(2, 18, 9, block_size=6, symmetric=False)
    for dtype, axis, starts in ((F32, 2, [-1, 5]), (S8, 1, [2**31 - 1]), (F32, 0, [1])):
        draft, shape = Draft(), [2, 3, 7, 5]
        cache = draft.data(shape, dtype)
        shape[axis] = 3
        update = draft.given(draft.draw(shape, dtype), cache.info.quantization)
        start = draft.given(np.array(starts, np.int32))
        yield draft.case(draft.add(spec.CacheUpdate(axis), cache, update, start))


GROUPS = {
    group.__name__: group
    for group in (
        convolutions,
        depthwise_convolutions,
        matrix_products,
        recurrences,
        elementwise,
        conversions,
        movements,
        reductions,
        resamplings,
        attentions,
        decoding,
    )
}
