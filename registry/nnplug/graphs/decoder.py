"""The parts that a decoder's inputs play, told from the names that exporters give them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, Self

import numpy as np
from attrs import frozen

from nnplug.graphs.signature import TensorSpec
from nnplug_spec import Array, Shape

TOKENS: Final = ("input_ids", "decoder_input_ids", "inputs_embeds")
POSITIONS: Final = "position_ids"
SLOTS: Final = "cache_position"
BRANCH: Final = "use_cache_branch"
_PAST_LENGTH: Final = re.compile(r"\w*past\w*", re.IGNORECASE)


@frozen
class Decoder:
    """A model that takes new tokens, and a cache of the tokens before them."""

    specs: Mapping[str, TensorSpec]
    tokens: str
    caches: Mapping[str, int]
    """Each input that grows, with the axis along which it does."""
    mask: str
    """The input, if the model has it, that covers the earlier tokens and the new ones."""

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec]) -> Self | None:
        """Return None for any other model."""
        specs = {spec.name: spec for spec in inputs}
        tokens = next((n for n in TOKENS if n in specs and len(specs[n].shape or ()) > 1), None)
        caches = {spec.name: axis for spec in inputs if (axis := _growing_axis(spec))}
        if tokens is None or not caches:
            return None
        return cls(specs, tokens, caches, mask_name(specs))

    @property
    def per_step(self) -> tuple[str, ...]:
        """The inputs, if the model has them, that say where a step's tokens stand."""
        return self.mask, POSITIONS, SLOTS, BRANCH

    def past(self, shapes: Mapping[str, Shape]) -> int | None:
        """Return how many tokens the cache holds, if any of these shapes is a cache's."""
        held = (shapes[name][axis] for name, axis in self.caches.items() if name in shapes)
        return next(held, None)

    def lengths(self, shapes: Mapping[str, Shape], count: int) -> dict[str, dict[int, int]]:
        """Return lengths, by input and axis, that agree with these shapes and with each other.

        Where the shapes leave it open, the step is a first one with `count` tokens.
        """
        past = self.past(shapes)
        total = shapes[self.mask][-1] if shapes.get(self.mask) else None
        if self.tokens in shapes:
            count = shapes[self.tokens][1]
        elif total is not None:
            count = max(total - (past or 0), 1)
        if past is None:
            past = 0 if total is None else max(total - count, 0)
        lengths = {self.tokens: {1: count}, self.mask: {-1: past + count}}
        lengths |= {name: {-1: count} for name in (POSITIONS, SLOTS)}
        if self.mask in self.specs and len(self.specs[self.mask].shape or ()) > 2:
            lengths[self.mask][-2] = count
        for name, axis in self.caches.items():
            # Nothing tells an open depth, but readers take an empty cache of any shape.
            rank = len(self.specs[name].shape or ())
            lengths[name] = {axis: past} if past else dict.fromkeys(range(axis, rank), 0)
        return lengths

    def implied(self, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        """Return the inputs whose values follow from all the shapes, if no token is masked out."""
        past = self.past(shapes) or 0
        values: dict[str, Array | bool] = {BRANCH: past > 0}
        values[POSITIONS] = values[SLOTS] = past + np.arange(shapes[self.tokens][1])
        for name, spec in self.specs.items():
            if name.endswith("attention_mask"):
                # A mask of floats with an axis for the queries is added to the scores.
                values[name] = not (spec.dtype.is_float and len(shapes[name]) > 2)
            elif name in self.caches and not past:
                values[name] = False
        return {
            name: np.resize(np.asarray(value, self.specs[name].dtype.numpy), shapes[name])
            for name, value in values.items()
            if name in self.specs
        }


def mask_name(inputs: Iterable[str]) -> str:
    """Name the decoder's own mask. Beside an encoder's keys, `attention_mask` is the encoder's."""
    return "decoder_" * any(".encoder." in name for name in inputs) + "attention_mask"


def _growing_axis(spec: TensorSpec) -> int | None:
    """The open axis that is named for the past, or else the one where caches have their tokens."""
    shape = spec.shape or ()
    if len(shape) < 3 or ".encoder." in spec.name:
        return None
    for axis, length in enumerate(shape):
        if isinstance(length, str) and _PAST_LENGTH.fullmatch(length):
            return axis
    return len(shape) - 2 if spec.name.startswith("past") and isinstance(shape[-2], str) else None
