"""The inputs that say where a decoder's new tokens stand, which a session's feed may leave out."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from attrs import frozen

from nnplug.errors import InputError
from nnplug.graphs.decoder import BRANCH, POSITIONS, SLOTS, TOKENS, mask_name
from nnplug.graphs.signature import TensorSpec
from nnplug_spec import Array


@frozen(eq=False)
class Tokens:
    """The tokens that a session has been given so far."""

    specs: Mapping[str, TensorSpec]
    mask_name: str
    max_length: int | None
    batch: int = 0
    count: int = 0
    mask: Array | None = None
    """The latest that the caller gave. It is 1 for each token after that."""

    @classmethod
    def none(cls, specs: Mapping[str, TensorSpec], max_length: int | None) -> Self:
        """Start with none, for a model with these inputs."""
        return cls(specs, mask_name(specs), max_length)

    def restarted(self, count: int = 0) -> "Tokens":
        """Forget them, for a cache that is empty or that the caller has filled."""
        return self._after(0, count, None)

    def continued(self, arrays: dict[str, Array], held: int) -> "Tokens":
        """Complete and check a step's arrays, and return the tokens as they will be after it.

        `held` is the length of the cache. If that is not the number of tokens, as in a sliding
        window, the mask and the positions cannot be guessed, and are left to the caller.
        """
        new = next((arrays[name] for name in TOKENS if name in arrays), None)
        if new is None or new.ndim < 2:
            return self
        (batch, added), past = new.shape[:2], self.count
        self._require_room(batch, added)

        def supply(name: str, value: Any) -> None:
            if name in self.specs and name not in arrays:
                arrays[name] = np.asarray(value, self.specs[name].dtype.numpy)

        supply(BRANCH, [held > 0])
        if held != past:
            return self._after(batch, past + added, None)
        latest = self._latest_mask(arrays, batch, added)
        mask, slots = np.ones((batch, past + added), np.int64), np.arange(past, past + added)
        if latest is None:
            supply(POSITIONS, slots[None].repeat(batch, 0))
        else:
            mask[:, : latest.shape[1]] = latest
            supply(POSITIONS, np.maximum(mask.cumsum(1) - 1, 0)[:, past:])
        supply(self.mask_name, mask)
        supply(SLOTS, slots)
        return self._after(batch, past + added, latest)

    def _after(self, batch: int, count: int, mask: Array | None) -> "Tokens":
        return Tokens(self.specs, self.mask_name, self.max_length, batch, count, mask)

    def _latest_mask(self, arrays: Mapping[str, Array], batch: int, added: int) -> Array | None:
        given = arrays.get(self.mask_name)
        if given is None or given.ndim != 2:
            return self.mask
        if given.shape != (shape := (batch, self.count + added)):
            raise InputError(
                f'the input "{self.mask_name}" has the shape {list(given.shape)}, but it must '
                f"cover {self.count} earlier tokens and {added} new ones: {list(shape)}."
            )
        return given.copy()

    def _require_room(self, batch: int, added: int) -> None:
        if self.batch not in (0, batch):
            raise InputError(
                f"the step has a batch of {batch}, but the session's cache holds {self.batch}. "
                "Call reset() to start again."
            )
        if self.max_length is not None and self.count + added > self.max_length:
            raise InputError(
                f"{added} more tokens after {self.count} would run past the context, which "
                f"max_length puts at {self.max_length}. Call reset() to start again."
            )
