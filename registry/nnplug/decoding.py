"""A decoder's steps as a session plans them, for the tools that examine one step at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnplug.errors import InputError
from nnplug.execution.buffers import gather_inputs, on_host
from nnplug.execution.padded import PaddedRun
from nnplug.execution.pairs import cache_pairs
from nnplug.graphs.decoder import POSITIONS, Decoder
from nnplug.network import Network
from nnplug.plan import Plan
from nnplug.readers.seeded import assumed_shapes
from nnplug_spec import Array

Inputs = Mapping[str, Array]
"""All the inputs of one step, the cache included."""


class Decoding:
    """Makes the inputs of each step from those of the step before, and finds their plan."""

    def __init__(self, network: Network) -> None:
        decoder, self.pairs = (
            Decoder.of(network.inputs),
            cache_pairs(network.inputs, network.outputs),
        )
        if not (
            decoder
            and decoder.specs[decoder.tokens].dtype.is_integer
            and decoder.caches.keys() <= set(self.pairs.values())
        ):
            raise InputError(
                "the model cannot decode in steps. That takes the inputs input_ids and "
                "past_key_values.* with open lengths, and the outputs present.*. Export it with "
                "its cache."
            )
        self.decoder = decoder
        self._network = network
        self.logits = next(spec.name for spec in network.outputs if spec.name not in self.pairs)
        network.session().close()  # A session declares which lengths vary.

    def complete(self, given: Inputs) -> dict[str, Array]:
        """Add the inputs that these imply, and blank ones for the rest."""
        known = {name: array.shape for name, array in given.items()}
        shapes = assumed_shapes(self._network.inputs, known, self._network._loaded.settings.limits)
        specs = self.decoder.specs
        blank = {name: np.zeros(shape, specs[name].dtype.numpy) for name, shape in shapes.items()}
        return blank | self.decoder.implied(shapes) | dict(given)

    def following(self, before: Inputs, results: Inputs, tokens: Array) -> dict[str, Array]:
        """Return the inputs of the step that gives these tokens, after one with these results."""
        decoder = self.decoder
        inputs = {**before, decoder.tokens: tokens.astype(before[decoder.tokens].dtype)}
        # An empty output leaves its input as it was, as exporters do with an encoder's keys.
        inputs |= {name: results[out] for out, name in self.pairs.items() if results[out].size}
        kept = {name: array for name, array in inputs.items() if name not in decoder.per_step}
        inputs = self.complete(kept)
        if (mask := before.get(decoder.mask)) is not None and mask.ndim == 2:
            inputs[decoder.mask][:, : mask.shape[1]] = mask
        if (positions := before.get(POSITIONS)) is not None:
            steps = np.arange(1, tokens.shape[1] + 1, dtype=positions.dtype)
            inputs[POSITIONS] = positions[..., -1:] + steps
        return inputs

    def at_step(self, first: Inputs, step: int) -> Inputs:
        """Return inputs for the step so many tokens after the first, with zeros in the cache."""
        if step < 0:
            raise InputError(f"steps are counted from 0, so there is no step {step}.")
        if not step:
            return first
        tokens = first[self.decoder.tokens]
        held = self.decoder.past({name: array.shape for name, array in first.items()}) or 0
        return self.after(first, held + tokens.shape[1] + step - 1, tokens[:, -1:])

    def after(self, first: Inputs, past: int, tokens: Array) -> dict[str, Array]:
        """Return inputs for a later step that gives these tokens, with `past` zeros cached."""
        cache = self.blank_results(first)
        for output, name in self.pairs.items():
            if (axis := self.decoder.caches.get(name)) is not None:
                shape = list(cache[output].shape)
                shape[axis] = past
                cache[output] = np.broadcast_to(cache[output].dtype.type(0), shape)
        return self.following(first, cache, tokens)

    def blank_results(self, inputs: Inputs) -> dict[str, Array]:
        """Return zeros in the shapes of the cache that a step would give."""
        if run := self.padded_run(inputs):
            shapes = run.true_shapes()
        else:
            outputs = self._network.plan_for(inputs).graph.outputs
            shapes = {output: outputs[output].shape for output in self.pairs}
        return {out: np.zeros(shapes[out], inputs[name].dtype) for out, name in self.pairs.items()}

    def padded_run(self, inputs: Inputs, *, bind: bool = False) -> PaddedRun | None:
        """Return the padded plan that a session uses for the step, or None if it plans exactly."""
        varying, carry = self._network._loaded.session_lengths, frozenset(self.pairs.items())
        with self._network._loaded.activity:
            found = varying.step(varying.numbers(inputs), inputs, carry, bind=bind)
        return found[1] if found else None

    def plan(self, inputs: Inputs) -> Plan:
        """Return the plan that a session uses for the step."""
        run = self.padded_run(inputs)
        return run.pool.plan if run else self._network.plan_for(inputs)


def host_copies(network: Network, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Return whatever `Network.run` takes as plain arrays."""
    buffers = zip(network.inputs, gather_inputs(network.inputs, inputs), strict=True)
    return {spec.name: np.array(on_host(buffer)) for spec, buffer in buffers}
