"""The loop that generates tokens, with planning and compiling timed apart from running."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
from attrs import define

from nnplug.decoding import Decoding
from nnplug.errors import ModelError
from nnplug.network import Network
from nnplug.session import Session
from nnplug_spec import Array

_CHUNK: Final = 128
"""The most tokens in one step. A model gives logits for each, and only the last's are needed."""


@define
class Stopwatch:
    """The time spent on one kind of work, and the tokens that went through."""

    seconds: float = 0.0
    tokens: int = 0

    @property
    def tokens_per_second(self) -> float | None:
        """None if no token did."""
        return self.tokens / self.seconds if self.tokens else None

    def add(self, start: float, tokens: int = 0) -> None:
        """Count the time since `start`."""
        self.seconds += time.perf_counter() - start
        self.tokens += tokens

    @contextlib.contextmanager
    def timing(self, tokens: int = 0) -> Iterator[None]:
        """Count the time that a block takes."""
        start = time.perf_counter()
        yield
        self.add(start, tokens)


class Generator:
    """Continues one prompt in a session of a decoder."""

    def __init__(self, network: Network, session: Session, choose: Callable[[Array], int]) -> None:
        self.planning, self.prefill, self.decode = Stopwatch(), Stopwatch(), Stopwatch()
        self._network = network
        self._session = session
        self._choose = choose
        self._decoding = Decoding(network)
        self._tokens = self._decoding.decoder.specs[self._decoding.decoder.tokens]
        self._encoded: Mapping[str, Array] = {}

    def encode(self, encoder: Network, prompt: Sequence[int]) -> None:
        """Run the prompt through an encoder, whose result every step then gets."""
        specs = {spec.name: spec for spec in encoder.inputs}
        if "input_ids" not in specs:
            raise ModelError(f"the encoder takes {', '.join(specs)}, and not the tokens of a text.")
        given = {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)))}
        feed = {
            name: x.astype(specs[name].dtype.numpy) for name, x in given.items() if name in specs
        }
        with self.planning.timing(), encoder._loaded.borrow_context(feed, profiled=False):
            pass
        with self.prefill.timing(len(prompt)):
            states = encoder.run(feed)[encoder.outputs[0].name]
        given = {"encoder_hidden_states": states, "encoder_attention_mask": given["attention_mask"]}
        specs = dict(self._decoding.decoder.specs)
        self._encoded = {n: x.astype(specs[n].dtype.numpy) for n, x in given.items() if n in specs}

    def start(self, prompt: Sequence[int]) -> int:
        """Give the decoder its prompt, and return the first new token."""
        decoding, inputs = self._decoding, None
        for at in range(0, len(prompt), _CHUNK):
            feed = self._feed(chunk := prompt[at : at + _CHUNK])
            with self.planning.timing():
                if inputs is None:
                    inputs = decoding.complete(feed)
                else:
                    cache = decoding.blank_results(inputs)
                    inputs = decoding.following(inputs, cache, feed[self._tokens.name])
                decoding.padded_run(inputs, bind=True)
            with self.prefill.timing(len(chunk)):
                token = self._run(feed)
        return token

    def next(self, token: int) -> int:
        """Return the token after this one. The first step on each plan counts as planning."""
        plan, start = self._network.plan, time.perf_counter()
        token = self._run(self._feed([token]))
        if self._network.plan is plan:
            self.decode.add(start, 1)
        else:
            self.planning.add(start)
        return token

    def _feed(self, tokens: Sequence[int]) -> dict[str, Array]:
        return {**self._encoded, self._tokens.name: np.array([tokens], self._tokens.dtype.numpy)}

    def _run(self, feed: Mapping[str, Array]) -> int:
        logits = self._session.run(feed)[self._decoding.logits]
        scores = logits.reshape(-1, logits.shape[-1])[-1]
        if np.isnan(scores).any():
            raise ModelError(
                f"the logits hold NaN after {self._session.length} tokens. If a backend is at "
                "fault, `nnplug diff --steps N` names the layer."
            )
        return self._choose(scores)


def sampler(temperature: float | None, seed: int) -> Callable[[Array], int]:
    """Return what picks a token by its logits: the best, or a draw at this temperature."""
    if not temperature:
        return lambda logits: int(logits.argmax())
    random = np.random.default_rng(seed)
    # The best of the scores plus Gumbel noise is a draw from their softmax.
    return lambda logits: int((logits + temperature * random.gumbel(size=logits.shape)).argmax())
