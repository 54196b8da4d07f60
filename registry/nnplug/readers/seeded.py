"""Inputs that nobody gave: their shapes where the model leaves those open, and their values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec, check_shapes, known_shapes
from nnplug.limits import Limits, require_within
from nnplug_spec import Array, DataType, Shape

# A multiple of the strides that image networks have, and a length that text models accept.
_ASSUMED_LENGTH = 256


def seeded_inputs(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], limits: Limits
) -> dict[str, Array]:
    """Return a value for every input: the same that the commands make up with the seed 0."""
    symbols, inputs = check_shapes(specs, shapes), {}
    for index, (spec, known) in enumerate(zip(specs, known_shapes(specs, shapes), strict=True)):
        shape = assumed_shape(spec, symbols) if known is None else known
        nbytes = math.prod(shape) * spec.dtype.numpy.itemsize
        require_within(limits, "tensor_bytes", nbytes, f'the input "{spec.name}"')
        inputs[spec.name] = seeded_array(shape, spec.dtype, np.random.default_rng([0, index]))
    return inputs


def seeded_array(shape: Shape, dtype: DataType, generator: np.random.Generator) -> Array:
    """Return values that are valid for most models.

    Floats lie in [0, 1). Quantized and 8-bit types span their range. Wider integers are 0 or 1,
    since they are usually indices or masks.
    """
    stored = dtype.numpy
    if dtype.is_float:
        return np.asarray(generator.random(shape, np.float32), stored)
    if dtype.is_quantized or (dtype.is_integer and stored.itemsize == 1):
        bounds = np.iinfo(stored)
        return np.asarray(generator.integers(bounds.min, bounds.max, shape, stored, endpoint=True))
    return np.asarray(generator.integers(0, 2, shape), stored)


def assumed_shape(spec: TensorSpec, symbols: Mapping[str, int]) -> Shape:
    """Fill in the lengths that the model leaves open and no other input has settled."""
    if spec.shape is None:
        raise InputError(
            f'the model does not state the rank of "{spec.name}". '
            f"Give its shape with --shape {spec.name}=..."
        )
    rank = len(spec.shape)
    return tuple(
        length if isinstance(length, int) else symbols.get(length, _assumed(length, axis, rank))
        for axis, length in enumerate(spec.shape)
    )


def _assumed(symbol: str, axis: int, rank: int) -> int:
    if "batch" in symbol.lower() or (axis == 0 and rank > 1):
        return 1
    return 3 if "channel" in symbol.lower() else _ASSUMED_LENGTH
