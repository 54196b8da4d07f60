"""Inputs that nobody gave: their shapes where the model leaves those open, and their values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnplug.errors import InputError
from nnplug.graphs.decoder import Decoder
from nnplug.graphs.signature import TensorSpec, check_shapes, expand_wildcards, known_shapes
from nnplug.limits import Limits, require_within
from nnplug_spec import Array, DataType, Shape

# A multiple of the strides that image networks have, and a length that text models accept.
_ASSUMED_LENGTH = 256
# Short, so that a decoding has room to go on in any context.
_ASSUMED_PROMPT = 16


def seeded_inputs(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], limits: Limits
) -> dict[str, Array]:
    """Return a value for every input: the same that the commands make up with the seed 0."""
    shapes = assumed_shapes(specs, expand_wildcards(specs, shapes), limits)
    implied = implied_inputs(specs, shapes)
    return {
        spec.name: implied[spec.name]
        if spec.name in implied
        else seeded_array(shapes[spec.name], spec.dtype, np.random.default_rng([0, index]))
        for index, spec in enumerate(specs)
    }


def implied_inputs(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Return the inputs for which random values would make no sense, such as a decoder's mask."""
    decoder = Decoder.of(specs)
    return decoder.implied(shapes) if decoder else {}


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


def assumed_shapes(
    specs: Sequence[TensorSpec], given: Mapping[str, Shape], limits: Limits
) -> dict[str, Shape]:
    """Return every input's shape, with a guess for each length that nothing has settled."""
    symbols, known = check_shapes(specs, given), known_shapes(specs, given)
    settled = {s.name: shape for s, shape in zip(specs, known, strict=True) if shape is not None}
    decoder = Decoder.of(specs)
    related = decoder.lengths(settled, _ASSUMED_PROMPT) if decoder else {}
    shapes = dict(settled)
    # Related lengths come first, since other inputs may share their symbols.
    for spec in sorted(specs, key=lambda spec: spec.name not in related):
        if spec.name not in shapes:
            shapes[spec.name] = _assumed_shape(spec, symbols, related.get(spec.name, {}))
        shape = shapes[spec.name]
        if spec.name in related and 0 not in shape:
            symbols = check_shapes([spec], shapes) | symbols
        nbytes = math.prod(shape) * spec.dtype.numpy.itemsize
        require_within(limits, "tensor_bytes", nbytes, f'the input "{spec.name}"')
    return shapes


def _assumed_shape(
    spec: TensorSpec, symbols: Mapping[str, int], related: Mapping[int, int]
) -> Shape:
    if spec.shape is None:
        raise InputError(
            f'the model does not state the rank of "{spec.name}". '
            f"Give its shape with --shape {spec.name}=..."
        )
    rank = len(spec.shape)
    by_axis = {axis % max(rank, 1): length for axis, length in related.items()}
    return tuple(
        length
        if isinstance(length, int)
        else by_axis.get(axis, symbols.get(length, _assumed(length, axis, rank)))
        for axis, length in enumerate(spec.shape)
    )


def _assumed(symbol: str, axis: int, rank: int) -> int:
    if "batch" in symbol.lower() or (axis == 0 and rank > 1):
        return 1
    return 3 if "channel" in symbol.lower() else _ASSUMED_LENGTH
