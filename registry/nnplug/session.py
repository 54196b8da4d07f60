"""Steps of a model that build on each other, such as the tokens of a conversation."""

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from nnplug.errors import InputError, ModelError
from nnplug.execution.buffers import as_buffer, gather_inputs, on_host
from nnplug.execution.carried import Carried
from nnplug.execution.context import Outputs
from nnplug.execution.loaded import LoadedModel
from nnplug.execution.pairs import checked_pairs, fed_lengths, first_value, growing_axes
from nnplug.execution.pool import PoolClosedError
from nnplug.execution.tokens import Tokens
from nnplug.graphs.decoder import TOKENS
from nnplug.graphs.signature import check_shapes, require_known
from nnplug.lengths.tracing import Source, Trace
from nnplug_spec import Array, Error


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
        if max_length is not None and not (self._cache_axis and specs.keys() & TOKENS):
            raise InputError(
                "max_length counts a decoder's tokens, and this model has no cache that grows with "
                f"an input {' or '.join(TOKENS)}. Leave it out."
            )
        self._tokens = Tokens.none(specs, max_length)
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
            feed: The inputs that are not carried. `attention_mask`, `position_ids`,
                `cache_position` and `use_cache_branch` may be left out, and then go on from the
                steps before. A carried input that is given replaces what the session holds.
        """
        with self._loaded.activity, self._lock:
            if not self._finalizer.alive:
                raise Error("the session is closed. Start another with network.session().")
            self._loaded.plans.require_open()
            self._carried.require_whole()
            arrays, tokens = self._arrays(feed)
            while True:
                try:
                    results = self._step(arrays)
                    break
                except PoolClosedError:
                    self._loaded.plans.require_open()
            self._tokens = tokens
            return results

    def reset(self) -> None:
        """Forget all the steps so far."""
        with self._loaded.activity, self._lock:
            self._carried.clear()
            self._tokens = self._tokens.restarted()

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

    def _arrays(self, feed: Mapping[str, Any]) -> tuple[dict[str, Array], Tokens]:
        """Return the feed with all that it may leave out, and the tokens after this step."""
        if not isinstance(feed, Mapping):
            gather_inputs(self._fed, feed)  # It raises, with an example.
        if not feed.keys() <= self._specs.keys():
            require_known(self._loaded.inputs, feed, "input")
        arrays = {n: on_host(as_buffer(x, self._specs[n], "input")) for n, x in feed.items()}
        check_shapes([self._specs[n] for n in arrays], {n: x.shape for n, x in arrays.items()})
        tokens = self._continued(arrays)
        gather_inputs(self._fed, {n: x for n, x in arrays.items() if n not in self._growing})
        if not self._carried.shapes:
            lengths = fed_lengths(self._fed, arrays)
            for name, growing in self._growing.items():
                if name not in arrays:
                    arrays[name] = first_value(self._specs[name], growing, lengths)
            arrays |= {state.input: state.initial for state in self._loaded.states}
        return arrays, tokens

    def _continued(self, arrays: dict[str, Array]) -> Tokens:
        if self._cache_axis is None:
            return self._tokens
        cache, axis = self._cache_axis
        if cache not in arrays:
            return self._tokens.continued(arrays, self.length)
        held = arrays[cache].shape[axis]
        return self._tokens.restarted(held).continued(arrays, held)

    def _step(self, arrays: dict[str, Array]) -> Outputs:
        loaded, carried = self._loaded, self._carried
        varying = loaded.session_lengths
        if found := varying.step(varying.numbers(arrays, carried.shapes), arrays, self._carry):
            trace, run = found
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
