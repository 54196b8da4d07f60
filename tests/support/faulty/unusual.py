"""Backends that compute in unusual ways and are right. `check` must pass every one."""

import numpy as np

import nnplug_spec as spec
from support.faulty.arithmetic import (
    INT8,
    as_matrices,
    centred,
    fixed_point,
    multipliers,
    shifted,
    stored,
    windows,
)
from support.faulty.parts import ID

_ADD, _MUL = spec.BinaryOperation.ADD, spec.BinaryOperation.MUL


def _with_products(product):
    """Dense layers, convolutions and ReLU, where `product` does `x @ weights.T`."""
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.FullyConnected)
    @backend.implements(spec.Convolution2d, groups=1)
    def linear(layer, x, weights, bias):
        return product(*as_matrices(layer, x, weights)).astype(np.float32) + bias

    backend.implements(spec.Activation, function=spec.ActivationFunction.RELU)(
        lambda layer, x: np.maximum(x, 0)
    )
    return backend


def _in_order(terms, axis=-1):
    """Add as a plain C loop does, in the terms' own precision."""
    return np.cumsum(terms, axis, terms.dtype).take([-1], axis)


def tf32():
    """Tensor cores, which cut each operand to ten bits of mantissa."""

    def cut(x):
        return (np.ascontiguousarray(x).view(np.uint32) & 0xFFFFE000).view(np.float32)

    return _with_products(lambda x, weights: cut(x) @ cut(weights).T)


def float16_sums():
    """Products and sums in float16, a block of 16 at a time, with the blocks added in float32."""

    def product(x, weights):
        terms = x.astype(np.float16)[..., None, :] * weights.astype(np.float16)
        terms = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % 16)])
        return _in_order(terms.reshape(*terms.shape[:-1], -1, 16)).sum((-1, -2), np.float32)

    return _with_products(product)


def float16_storage():
    """A mobile GPU: every tensor is kept in float16, and each layer computes in float32."""

    def half(x):
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(np.float16).astype(np.float32)

    backend = _with_products(lambda x, weights: half(half(x) @ half(weights).T))

    @backend.implements(spec.ElementwiseBinary, operation=[_ADD, _MUL])
    def binary(layer, a, b):
        return half((np.add if layer.operation is _ADD else np.multiply)(half(a), half(b)))

    @backend.implements(spec.Softmax)
    def softmax(layer, x):
        powers = np.exp(layer.beta * (half(x) - half(x).max(layer.axis, keepdims=True)))
        return half(powers / powers.sum(layer.axis, keepdims=True))

    @backend.implements(spec.Pooling2d, algorithm=spec.PoolingAlgorithm.MAX)
    def pool(layer, x):
        return windows(layer, half(x), -np.inf).max((3, 4))

    backend.implements(spec.Reshape)(lambda layer, x: half(x).reshape(layer.shape))
    return backend


def plain_loops():
    """float32 throughout, with each sum taken from first to last."""
    backend = _with_products(lambda x, weights: _in_order(x[..., None, :] * weights)[..., 0])

    @backend.implements(spec.Reduce, operation=spec.ReduceOperation.SUM)
    def total(layer, x, *, info):
        ends = np.moveaxis(x, layer.axes, range(-len(layer.axes), 0))
        return _in_order(ends.reshape(info.node.output.info.size, -1)).reshape(
            info.node.output.shape
        )

    @backend.implements(spec.Softmax)
    def softmax(layer, x):
        powers = np.exp(np.float32(layer.beta) * (x - x.max(layer.axis, keepdims=True)))
        return powers * (1 / _in_order(powers, layer.axis))

    @backend.implements(spec.LayerNormalization)
    def normalize(layer, x, scale, bias):
        x = x - _in_order(x) / x.shape[-1]
        return x / np.sqrt(_in_order(x * x) / x.shape[-1] + layer.epsilon) * scale + bias

    return backend


def winograd():
    """F(4x4, 3x3), whose transforms magnify float32's rounding."""
    backend, points = spec.ArrayBackend(ID), np.array([0, 1, -1, 2, -2])

    def evaluating(terms):
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    outward, filtering = (evaluating(n).astype(np.float32) for n in (4, 3))
    inward = np.linalg.inv(evaluating(6)).astype(np.float32)

    @backend.implements(spec.Convolution2d, kernel=3, stride=1, dilation=1, groups=1)
    def convolve(layer, x, weights, bias, *, info):
        batch, height, width, filters = info.node.output.shape
        x = np.pad(x, ((0, 0), *layer.padding, (0, 0)))
        x = np.pad(x, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
        tiles = inward.T @ np.moveaxis(windows(spec.Convolution2d(kernel=6, stride=4), x), 5, 3)
        kernels = filtering @ np.moveaxis(weights, 3, 1) @ filtering.T
        sums = np.einsum("nyxcij,fcij->nyxfij", tiles @ inward, kernels)
        y = (outward.T @ sums @ outward).transpose(0, 1, 4, 2, 5, 3)
        return y.reshape(batch, y.shape[1] * 4, -1, filters)[:, :height, :width] + bias

    return backend


def identities():
    """Functions by way of other functions, and divisions by way of reciprocals."""
    backend, functions = spec.ArrayBackend(ID), spec.ActivationFunction
    formulas = {
        functions.SIGMOID: lambda layer, x: np.tanh(x / 2) / 2 + 0.5,
        functions.TANH: lambda layer, x: 2 / (1 + np.exp(-2 * x.clip(-20, 20))) - 1,
        functions.ELU: lambda layer, x: x.clip(0) + layer.alpha * (np.exp(x.clip(None, 0)) - 1),
        functions.SOFTPLUS: lambda layer, x: x.clip(0) + np.log(1 + np.exp(-abs(x))),
        functions.HARD_SWISH: lambda layer, x: x * (x * np.float32(1 / 6) + 0.5).clip(0, 1),
    }
    for function, formula in formulas.items():
        backend.implements(spec.Activation, function=function)(formula)

    @backend.implements(spec.ElementwiseBinary, operation=spec.BinaryOperation.DIV)
    def divide(layer, a, b):
        with np.errstate(all="ignore"):
            return a * (1 / b)

    return backend


def _with_requantizing(scale):
    """Integer layers, where `scale(sums, multiplier)` gives whole steps of the output."""
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.FullyConnected, dtypes=[INT8, spec.DataType.QASYMM_U8])
    @backend.implements(spec.Convolution2d, dtypes=INT8, groups=1)
    def linear(layer, x, weights, bias, *, info):
        x, weights = as_matrices(layer, *map(centred, info.node.inputs[:2], (x, weights)))
        return stored(info.node, scale(x @ weights.T + bias, multipliers(info.node)))

    @backend.implements(spec.ElementwiseBinary, dtypes=INT8, operation=[_ADD, _MUL])
    def binary(layer, a, b, *, info):
        node = info.node
        a, b = map(centred, node.inputs, (a, b))
        first, second, last = (t.info.quantization.scale for t in (*node.inputs, node.output))
        if layer.operation is _MUL:
            return stored(node, scale(a * b, first * second / last))
        common = 2 * max(first, second)
        sums = scale(a << 20, first / common) + scale(b << 20, second / common)
        return stored(node, scale(sums, common / last / 2**20))

    @backend.implements(spec.Activation, dtypes=INT8, function=spec.ActivationFunction.RELU)
    def relu(layer, x, *, info):
        source, target = info.node.inputs[0], info.node.output
        ratio = source.info.quantization.scale / target.info.quantization.scale
        return stored(info.node, scale(centred(source, x).clip(0), ratio))

    return backend


def rounding_twice():
    """gemmlowp's way: a rounded high product, then a shift whose halves go away from zero."""

    def scale(sums, multiplier):
        mantissa, shift = fixed_point(multiplier)
        high = shifted((sums << np.maximum(31 - shift, 0)) * mantissa, 31)
        return np.sign(high) * shifted(abs(high), np.maximum(shift - 31, 0))

    return _with_requantizing(scale)


def short_multipliers():
    """An NPU with 15-bit multipliers and one shift, whose halves always go up."""

    def scale(sums, multiplier):
        mantissa, shift = fixed_point(multiplier, 15)
        return shifted(sums * mantissa, shift)

    return _with_requantizing(scale)


def float32_requantizing():
    """XNNPACK's way: the sum as a float32, whose halves go to the even step."""
    return _with_requantizing(
        lambda sums, multiplier: np.rint(np.float32(sums) * np.float32(multiplier))
    )


NARROW = (tf32, float16_sums, float16_storage)
"""These state their precision, with the tolerance that the manual gives for it."""
FULL = (plain_loops, winograd, identities, rounding_twice, short_multipliers, float32_requantizing)
