"""Steps of a model that build on each other, such as the tokens of a conversation."""

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Final, Self

import numpy as np

from nnplug.errors import InputError, ModelError
from nnplug.execution.buffers import as_buffer, gather_inputs, on_host
from nnplug.execution.carried import Carried
from nnplug.execution.context import Outputs
from nnplug.execution.loaded import LoadedModel
from nnplug.execution.pairs import checked_pairs, first_value, growing_axes
from nnplug.execution.pool import PoolClosedError
from nnplug.graphs.signature import check_shapes, require_known
from nnplug.lengths.tracing import UNNAMED, Source, Trace
from nnplug_spec import Array, Error

_TOKENS: Final = ("input_ids", "decoder_input_ids", "inputs_embeds")
_POSITIONS: Final = "position_ids"
_BRANCH: Final = "use_cache_branch"


class Session:
    """Carries a decoder's cache, or other outputs, from each run to the next.

    `Network.session` makes one. The cache stays in the backend's memory. Any number of sessions may
    run at once on a network's weights. A step that fails leaves the session as it was.
    """

    def __init__(
        self, loaded: LoadedModel, network: object, carry: Mapping[str, str], max_length: int | None
    ) -> None:
        self._loaded = loaded
        self._network = network  # It closes when it is dropped.
        self._max_length = max_length
        self._specs = specs = {spec.name: spec for spec in loaded.inputs}
        results = {spec.name: spec for spec in loaded.outputs}
        pairs = checked_pairs(loaded.inputs, loaded.outputs, carry)
        self._growing = {
            name: growing_axes(specs[name], results[out]) for out, name in pairs.items()
        }
        pairs |= {state.output: state.input for state in loaded.states}
        self._carry = frozenset(pairs.items())
        self._carried = Carried(pairs)
        self._fed = [spec for spec in loaded.inputs if spec.name not in self._growing]
        self._cache_axis = next(((n, axes[0]) for n, axes in self._growing.items() if axes), None)
        # Beside an encoder's keys, `attention_mask` is the encoder's.
        is_pair = any(".encoder." in name for name in self._growing)
        self._mask_name = "decoder_attention_mask" if is_pair else "attention_mask"
        self._mask: Array | None = None
        self._batch = 0
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, loaded.activity.when_idle, self._carried.clear)
        self._declare_lengths()

    @property
    def length(self) -> int:
        """How many tokens the cache holds."""
        if self._cache_axis is None or not self._carried.shapes:
            return 0
        name, axis = self._cache_axis
        return self._carried.shapes[name][axis]

    def run(self, feed: Mapping[str, Any]) -> Outputs:
        """Run one step, and return the outputs that are not carried.

        Args:
            feed: The inputs that are not carried. `attention_mask`, `position_ids` and
                `use_cache_branch` may be left out, and then go on from the steps before. A carried
                input that is given replaces what the session holds.
        """
        with self._loaded.activity, self._lock:
            if not self._finalizer.alive:
                raise Error("the session is closed. Start another with network.session().")
            self._loaded.plans.require_open()
            self._carried.require_whole()
            arrays = self._arrays(feed)
            while True:
                try:
                    results = self._step(arrays)
                    break
                except PoolClosedError:
                    self._loaded.plans.require_open()
            if self._mask_name in arrays:
                self._mask = arrays[self._mask_name].copy()
            if (tokens := _tokens(arrays)) is not None:
                self._batch = len(tokens)
            return results

    def reset(self) -> None:
        """Forget all the steps so far."""
        with self._loaded.activity, self._lock:
            self._carried.clear()
            self._mask = None

    def close(self) -> None:
        """Free the cache. Results stay valid."""

        def close() -> None:
            with self._lock:
                self._carried.clear()
                self._finalizer.detach()

        self._loaded.activity.when_idle(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<session of {self.length} tokens>"

    def _declare_lengths(self) -> None:
        """Every open length but the batch is taken to vary, so that no plan is made for one."""
        axes = [
            (spec.name, axis, length)
            for spec in self._specs.values()
            for axis, length in enumerate(spec.shape or ())
            if axis and isinstance(length, str)
        ]
        names = {length for name, _, length in axes if name not in self._growing}
        varying = {(Source(name), axis) for name, axis, length in axes if length in names}
        growing = {(Source(name), axis) for name, axes in self._growing.items() for axis in axes}
        self._loaded.session_lengths.declare(varying, growing)

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Return the feed with all that it may leave out, and the first step's carried values."""
        if not isinstance(feed, Mapping):
            gather_inputs(self._fed, feed)  # It raises, with an example.
        require_known(self._loaded.inputs, feed, "input")
        arrays = {n: on_host(as_buffer(x, self._specs[n], "input")) for n, x in feed.items()}
        check_shapes(self._loaded.inputs, {name: x.shape for name, x in arrays.items()})
        self._continue_sequence(arrays)
        gather_inputs(self._fed, {n: x for n, x in arrays.items() if n not in self._growing})
        if not self._carried.shapes:
            lengths: dict[object, int] = {}
            for spec in reversed(self._fed):
                stated = zip(spec.shape or (), arrays[spec.name].shape, strict=False)
                lengths |= {n: m for n, m in stated if isinstance(n, str) and n != UNNAMED}
                lengths |= dict(
                    enumerate(arrays[spec.name].shape[:1] if spec.static_shape is None else ())
                )
            for name, growing in self._growing.items():
                if name not in arrays:
                    arrays[name] = first_value(self._specs[name], growing, lengths)
            arrays |= {state.input: state.initial for state in self._loaded.states}
        return arrays

    def _continue_sequence(self, arrays: dict[str, Array]) -> None:
        """Add and check the inputs that say where a decoder's new tokens stand."""
        if self._cache_axis is None or (tokens := _tokens(arrays)) is None:
            return
        (cache, axis), (batch, count) = self._cache_axis, tokens.shape[:2]
        held = arrays[cache].shape if cache in arrays else self._carried.shapes.get(cache, ())
        past = held[axis] if axis < len(held) else 0
        if past and cache not in arrays and batch != self._batch:
            raise InputError(
                f"the step has a batch of {batch}, but the session's cache holds {self._batch}. "
                "Call reset() to start again."
            )
        if self._max_length is not None and past + count > self._max_length:
            raise InputError(
                f"{count} more tokens after {past} would run past the context, which max_length "
                f"puts at {self._max_length}. Call reset() to start again."
            )

        def supply(name: str, value: Any) -> None:
            if name in self._specs and name not in arrays:
                arrays[name] = np.asarray(value, self._specs[name].dtype.numpy)

        supply(_BRANCH, [past > 0])
        mask = np.ones((batch, past + count), np.int64)
        if self._mask is not None and self._mask.shape == (batch, past):
            mask[:, :past] = self._mask
        supply(self._mask_name, mask)
        if (given := arrays.get(self._mask_name)) is not None and given.ndim == 2:
            if given.shape != mask.shape:
                raise InputError(
                    f'the input "{self._mask_name}" has the shape {list(given.shape)}, but it must '
                    f"cover {past} earlier tokens and {count} new ones: {list(mask.shape)}."
                )
            mask = given
        supply(_POSITIONS, np.maximum(mask.cumsum(1) - 1, 0)[:, past:])

    def _step(self, arrays: dict[str, Array]) -> Outputs:
        loaded, carried = self._loaded, self._carried
        varying = loaded.session_lengths
        numbers = varying.numbers(arrays, carried.shapes)
        for trace, symbols in varying.traces(numbers, arrays):
            if len(trace.stages) > 1:
                break
            if run := varying.plan(trace, trace.stages[0], symbols, self._carry):
                return carried.step(run, arrays, functools.partial(self._check, trace))
        everything = {**carried.to_host(), **arrays}
        buffers = [everything[spec.name] for spec in loaded.inputs]
        state = [everything[state.input] for state in loaded.states]
        try:
            results = loaded.run_exactly(buffers, state, None, varying)
        except ModelError as error:
            if self.length:
                error.args = (
                    f"the model cannot take this step after {self.length} tokens. That may be past "
                    f"its context: {error}",
                )
            raise
        carried.advance(arrays, results, {})
        return results

    def _check(self, trace: Trace, results: Outputs) -> None:
        """Raise if the step has looked beyond the end of a table."""
        for name, table in trace.tables.items():
            indices = results.pop(name)
            if indices.size and (last := int(indices.max())) >= table.rows:
                raise InputError(
                    f"the step needs row {last} of the table in {table.layer}, which has only "
                    f"{table.rows}. Either it runs past the model's context, with {self.length} "
                    "tokens held so far, or a token is not in the vocabulary."
                )


def _tokens(arrays: Mapping[str, Array]) -> Array | None:
    return next((arrays[n] for n in _TOKENS if n in arrays and arrays[n].ndim >= 2), None)
