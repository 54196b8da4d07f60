"""Functions of numbers, of bits and of whole axes."""

from typing import Final

import numpy as np

from nnplug_ref.onnx_operators.registration import onnx_operator
from nnplug_spec import Array, StandIn

_FUNCTIONS: Final[dict[str, np.ufunc]] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
}


@onnx_operator(*_FUNCTIONS)
def special_function(layer: StandIn, x: Array) -> Array:
    return np.asarray(_FUNCTIONS[layer.name](x.astype(np.float64))).astype(x.dtype)


@onnx_operator("BitShift")
def bit_shift(layer: StandIn, x: Array, amount: Array) -> Array:
    # numpy, like ONNX, shifts every bit out when the amount is negative or too large.
    return np.asarray(x << amount if layer.attributes["direction"] == "LEFT" else x >> amount)


@onnx_operator("BitCast")
def bit_cast(layer: StandIn, x: Array) -> Array:
    dtype = layer.outputs[0].dtype.numpy
    return np.asarray(x.view(np.uint8) != 0) if dtype.kind == "b" else x.view(dtype)


@onnx_operator("CumSum", "CumProd")
def cumulative(layer: StandIn, x: Array, axis: Array) -> Array:
    operation = np.add if layer.name == "CumSum" else np.multiply
    order = slice(None, None, -1 if layer.attributes.get("reverse") else 1)
    terms = np.moveaxis(x, axis.item(), 0)[order]
    if layer.attributes.get("exclusive"):
        terms = np.concatenate([np.full_like(terms[:1], operation.identity), terms[:-1]])
    wide = x.dtype if x.dtype.kind in "iu" else np.float64
    totals = operation.accumulate(terms.astype(wide), dtype=wide)
    return np.moveaxis(totals[order], 0, axis.item()).astype(x.dtype)


@onnx_operator("Det")
def determinant(layer: StandIn, x: Array) -> Array:
    return np.asarray(np.linalg.det(x.astype(np.float64))).astype(x.dtype)


@onnx_operator("DFT")
def dft(layer: StandIn, x: Array, length: Array, along: Array) -> Array:
    axis, count = along.item(), length.item()
    parts = np.array([1, 1j], np.complex128 if x.dtype == np.float64 else np.complex64)
    signal = x.astype(parts.dtype) @ parts[: x.shape[-1]]
    if layer.attributes["inverse"] and layer.attributes["onesided"]:
        return np.fft.irfft(signal, count, axis)[..., None].astype(x.dtype)
    spectrum = (np.fft.ifft if layer.attributes["inverse"] else np.fft.fft)(signal, count, axis)
    spectrum = spectrum.take(range(layer.outputs[0].shape[axis]), axis)
    return np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


@onnx_operator("RandomNormalLike", "RandomUniformLike")
def random_numbers(layer: StandIn, like: Array) -> Array:
    settings = layer.attributes
    seed = np.float32(settings["seed"]).view(np.uint32) if "seed" in settings else None
    generator = np.random.default_rng(seed)
    if layer.name == "RandomNormalLike":
        numbers = settings["mean"] + settings["scale"] * generator.standard_normal(like.shape)
    else:
        numbers = generator.uniform(settings["low"], settings["high"], like.shape)
    return np.asarray(numbers).astype(layer.outputs[0].dtype.numpy)
