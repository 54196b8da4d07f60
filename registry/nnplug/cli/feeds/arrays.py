"""Fitting arrays, bytes and plain numbers to an input's shape and type.

Each function adds what it did to `steps`. Its errors complete "... does not fit the input: ".
"""

import math

import numpy as np

from nnplug.cli.feeds.feed import Preparation
from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec
from nnplug_spec import Array, Shape, TensorInfo


def fit_array(array: Array, spec: TensorSpec, preparation: Preparation, steps: list[str]) -> Array:
    """Check an array that has a shape and a type of its own, and change those only if asked."""
    array = _shaped(array, spec, preparation, steps)
    if array.dtype.newbyteorder("=") == spec.dtype.numpy:
        return array
    if preparation.cast or (preparation.quantize and spec.quantization):
        return stored(array, spec, preparation, steps)
    if spec.quantization:
        raise InputError(
            f"it is {array.dtype.name}. Add --quantize if it holds real values "
            f"({spec.quantization}), or --cast if they are quantized already."
        )
    raise InputError(f"it is {array.dtype.name}. Add --cast, or save it as {spec.dtype.numpy}.")


def fit_numbers(
    numbers: object, spec: TensorSpec, preparation: Preparation, steps: list[str]
) -> Array:
    """Give typed numbers the input's shape. One number fills it."""
    try:
        array = np.asarray(numbers)
    except ValueError:
        raise InputError("its rows differ in length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError("it is not a number that an array can hold.")
    shape = spec.static_shape
    if array.ndim == 0 and shape is not None and math.prod(shape) > 1:
        steps.append(f"repeated to fill {list(shape)}")
        array = np.full(shape, array)
    elif array.ndim < 2 and spec.shape is not None:
        array = array.reshape(shape_holding(array.size, spec) or array.shape)
    return stored(_shaped(array, spec, preparation, steps), spec, preparation, steps)


def fit_raw(data: bytes, spec: TensorSpec, steps: list[str]) -> Array:
    """Read bytes with no header as the input's own type."""
    dtype = spec.dtype.numpy
    count, rest = divmod(len(data), dtype.itemsize)
    shape = None if rest else shape_holding(count, spec)
    if shape is None:
        usual = spec.default_shape if spec.static_shape is None else spec.static_shape
        needed = "fits no shape that can be told without --shape"
        if usual is not None:
            needed = f"would have {math.prod(usual) * dtype.itemsize:,}"
        raise InputError(
            f"it is not .npy, .npz, .pb, an image or WAV, and has {len(data):,} bytes, where raw "
            f"{dtype} {needed}. Save it with numpy.save."
        )
    steps.append(f"read as raw {dtype} {list(shape)}")
    return np.frombuffer(data, dtype).reshape(shape)


def stored(values: Array, spec: TensorSpec, preparation: Preparation, steps: list[str]) -> Array:
    """Return numbers in the input's type. Integers must hold them exactly, unless a flag says."""
    dtype = spec.dtype.numpy
    if preparation.quantize and spec.quantization:
        info = TensorInfo(values.shape, spec.dtype, spec.quantization)
        array = info.quantize(values.astype(np.float64))
        scales, _ = spec.quantization.broadcast(values.ndim)
        clipped = np.count_nonzero(~(np.abs(info.dequantize(array) - values) <= scales))
        steps.append(f"quantized with {spec.quantization}")
        if clipped:
            steps.append(f"{clipped:,} of {values.size:,} values were out of range, and clipped")
        return array
    if preparation.cast and values.dtype.kind == "f" and not spec.dtype.is_float:
        values = np.rint(values)
    with np.errstate(invalid="ignore", over="ignore"):
        array = values.astype(dtype)
    if spec.dtype.is_float and (np.isfinite(values) & ~np.isfinite(array)).any():
        largest = np.abs(values[np.isfinite(values)]).max()
        raise InputError(f"{dtype} cannot hold {largest:g}. Scale the values into its range.")
    if not spec.dtype.is_float and not np.array_equal(array, values):
        remedy = "Add --cast to round them, if they are in its range."
        if spec.quantization:
            remedy = f"Add --quantize if they are real values ({spec.quantization})."
        elif preparation.cast:
            remedy = "Scale them into its range."
        raise InputError(
            f"{dtype} cannot hold its values, from {values.min():g} to {values.max():g}. {remedy}"
        )
    if preparation.cast and values.dtype != dtype:
        steps.append(f"cast to {dtype}")
    elif spec.quantization:
        steps.append("taken as quantized already (see --quantize)")
    return array


def shape_holding(count: int, spec: TensorSpec) -> Shape | None:
    """Return the input's shape for `count` elements. The last open axis takes up the slack."""
    if spec.shape is None:
        return None
    open_axes = [axis for axis, length in enumerate(spec.shape) if isinstance(length, str)]
    lengths = [length if isinstance(length, int) else 1 for length in spec.shape]
    if len([axis for axis in open_axes if axis > 0]) > 1:
        return None
    if open_axes and (fixed := math.prod(lengths)):
        lengths[open_axes[-1]] = count // fixed
    return tuple(lengths) if math.prod(lengths) == count else None


def fits(shape: Shape, spec: TensorSpec) -> bool:
    """Whether the input can have this shape."""
    return spec.shape is None or (
        len(shape) == len(spec.shape)
        and all(isinstance(n, str) or n == m for n, m in zip(spec.shape, shape, strict=True))
    )


def _shaped(array: Array, spec: TensorSpec, preparation: Preparation, steps: list[str]) -> Array:
    if fits(array.shape, spec):
        return array
    shape = (1, *array.shape) if fits((1, *array.shape), spec) else shape_holding(array.size, spec)
    if shape is not None and preparation.reshape:
        steps.append(f"reshaped from {list(array.shape)} to {list(shape)}")
        return array.reshape(shape)
    remedy = "Save an array of the input's shape."
    if shape is not None:
        ours, theirs = ([n for n in lengths if n != 1] for lengths in (array.shape, shape))
        is_permuted = ours != theirs and sorted(ours) == sorted(theirs)
        remedy = "Transpose it: the axes are in another order." if is_permuted else "Add --reshape."
    raise InputError(f"its shape is {list(array.shape)}. {remedy}")
