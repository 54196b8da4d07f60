"""Which outputs a session carries to which inputs, and what those inputs are at the start."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from nnplug.errors import InputError
from nnplug.graphs.signature import UNNAMED, TensorSpec, require_known
from nnplug_spec import Array

_PAST: Final = "past_key_values."
_PRESENT: Final = "present."


def is_placeholder(output: str, value: Array) -> bool:
    """Whether this is the empty output by which exporters say that a cache stays as it is."""
    return value.size == 0 and output.startswith(_PRESENT)


def cache_pairs(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Pair each `present.*` output with its `past_key_values.*` input, as exporters name them."""
    names = {spec.name for spec in inputs}
    presents = (spec.name for spec in outputs if spec.name.startswith(_PRESENT))
    pairs = {name: _PAST + name.removeprefix(_PRESENT) for name in presents}
    return {output: name for output, name in pairs.items() if name in names}


def checked_pairs(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], carry: Mapping[str, str]
) -> dict[str, str]:
    """Return the cache's pairs and the caller's. Raise for any that cannot be carried."""
    require_known(outputs, carry, "output")
    require_known(inputs, dict.fromkeys(carry.values()), "input")
    named = cache_pairs(inputs, outputs)
    pairs = {out: name for out, name in named.items() if name not in carry.values()} | dict(carry)
    if len(set(pairs.values())) < len(pairs):
        raise InputError("carry leads two outputs to one input. Give each input one.")
    before, after = ({spec.name: spec for spec in specs} for specs in (inputs, outputs))
    for output, name in pairs.items():
        if after[output].dtype is not before[name].dtype:
            raise InputError(
                f'the output "{output}" is {after[output]}, and cannot be carried to the input '
                f'"{name}", which is {before[name]}.'
            )
    return pairs


def growing_axes(before: TensorSpec, after: TensorSpec) -> list[int]:
    """The axes past the first that an input leaves open and its output names otherwise."""
    later = dict(enumerate(after.shape or ()))
    return [
        axis
        for axis, length in enumerate(before.shape or ())
        if axis and isinstance(length, str) and (length == UNNAMED or later.get(axis) != length)
    ]


def fed_lengths(specs: Sequence[TensorSpec], arrays: Mapping[str, Array]) -> dict[object, int]:
    """Return the lengths that a feed gives to the model's names, and its batch under 0."""
    lengths: dict[object, int] = {}
    for spec in reversed(specs):
        shape = arrays[spec.name].shape
        stated = zip(spec.shape or (), shape, strict=False)
        lengths |= {name: n for name, n in stated if isinstance(name, str) and name != UNNAMED}
        if shape and spec.static_shape is None:
            lengths[0] = shape[0]
    return lengths


def first_value(spec: TensorSpec, growing: Sequence[int], lengths: Mapping[object, int]) -> Array:
    """Return zeros for a carried input. `lengths` comes from `fed_lengths`.

    An open length that the feed does not tell is 0. Readers take an empty cache of any shape.
    """
    if spec.shape is None:
        raise InputError(f'the model gives no shape for "{spec.name}". Put it in the first feed.')
    shape = [
        length
        if isinstance(length, int)
        else 0
        if axis in growing
        else lengths.get(length, lengths.get(axis, 0))
        for axis, length in enumerate(spec.shape)
    ]
    zero = spec.quantization.zero_point if spec.quantization else 0
    return np.full(shape, zero, spec.dtype.numpy) if zero else np.zeros(shape, spec.dtype.numpy)
