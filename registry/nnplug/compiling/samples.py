"""Made-up runs that take a network through each plan that a bundle is to hold."""

import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, SupportsIndex, TypeAlias

import numpy as np
from attrs import evolve

from nnplug.arguments import require_names
from nnplug.decoding import Decoding
from nnplug.errors import BundleWarning, InputError, ModelError
from nnplug.graphs.decoder import Decoder
from nnplug.graphs.signature import TensorSpec, known_shapes, matching, require_known
from nnplug.network import Network
from nnplug.readers.seeded import assumed_shapes, seeded_inputs
from nnplug_spec import Array, Shape
from nnplug_spec.errors import did_you_mean

Shapes: TypeAlias = Mapping[str, Iterable[SupportsIndex]]
Capacities: TypeAlias = Mapping[str, SupportsIndex | Iterable[SupportsIndex]]

_NEW_TOKENS: Final = [64, 128]
_CACHED_TOKENS: Final = [512]
"""A decoder's capacities, unless others are asked for."""


class Samples:
    """Checks the shapes and capacities that are asked for, and fills in what they leave open."""

    def __init__(
        self,
        network: Network,
        shapes: Shapes | Sequence[Shapes] | None,
        capacities: Capacities | None,
        inputs: Mapping[str, Any],
    ) -> None:
        require_names("inputs", inputs, '{"INPUT": ARRAY}')
        require_names("capacities", capacities, '{"LENGTH": [32, 128]}')
        require_known(network.inputs, inputs, "input")
        self._network, self._loaded = network, network._loaded
        self._has_warned = False
        self._inputs = {name: np.asarray(value) for name, value in inputs.items()}
        self._lengths = {
            (source.name, axis): name
            for (source, axis), name in self._loaded.session_lengths.open_lengths.items()
        }
        self.asked = {key: _checked(key, each) for key, each in (capacities or {}).items()}
        # Each group of lengths is given one value at a time.
        self._groups = [(self._matching(pattern), each) for pattern, each in self.asked.items()]
        if self._groups and not self._loaded.settings.optimizations.padding:
            raise InputError("capacities need padding, which is switched off.")
        self.capacities = {name: each for names, each in self._groups for name in names}
        sets: list[Any] = (
            list(shapes) if isinstance(shapes, list | tuple) else [shapes] * bool(shapes)
        )
        for given in sets:
            require_names("shapes", given, '{"INPUT": (1, 3, 224, 224)}, or a list of such')
        self._decoding = self._as_decoder() if self._groups or not sets else None
        is_settled = None not in known_shapes(network.inputs, {})
        if not sets and (is_settled or not self.capacities):
            sets = [{}]  # Loading plans for settled shapes in any case.
        self.shapes = [self._completed(given) for given in sets]
        """Each set of all the inputs' shapes that is planned exactly."""

    def runs(self) -> list[Callable[[], object]]:
        """Return one call for each plan."""
        runs = [functools.partial(self._run, shapes) for shapes in self.shapes]
        if self._decoding:
            new, held = (self.capacities[name] for name in self._decoder_lengths(self._decoding))
            counts = sorted({1, *new})  # One token is never padded.
            steps = [(count, 0) for count in counts]
            steps += [(count, total - count) for total in held for count in counts if count < total]
            runs += [functools.partial(self._step, self._decoding, *step) for step in steps]
        elif self._groups:
            choices = itertools.product(*(each for _, each in self._groups))
            runs += [functools.partial(self._run_at, lengths) for lengths in choices]
        return list(runs)

    def require_representative(self) -> None:
        """Raise if a made-up value has decided a plan, which a real run would then not use."""
        for name in self._loaded.deciding:
            if name not in self._inputs and not self._decoding:
                raise _value_needed(name)

    def _matching(self, pattern: str) -> list[str]:
        known = list(dict.fromkeys(self._lengths.values()))
        if not (names := matching(pattern, known)):
            raise InputError(
                f'the model has no length "{pattern}" that can vary.{did_you_mean(pattern, known)} '
                f"Its open lengths: {', '.join(known) or 'none'}."
            )
        return names

    def _as_decoder(self) -> Decoding | None:
        """A session varies its new tokens and its cache. Give both of those capacities."""
        try:
            decoding = Decoding(self._network)
            new, held = self._decoder_lengths(decoding)
        except (InputError, KeyError):
            return None
        if others := self.capacities.keys() - {new, held}:
            raise InputError(f'a decoder has capacities for {new} and {held}, not "{min(others)}".')
        self.capacities = {new: _NEW_TOKENS, held: _CACHED_TOKENS} | self.capacities
        return decoding

    def _decoder_lengths(self, decoding: Decoding) -> tuple[str, str]:
        decoder = decoding.decoder
        return self._lengths[decoder.tokens, 1], self._lengths[min(decoder.caches.items())]

    def _completed(self, given: Shapes) -> dict[str, Shape]:
        specs = self._network.inputs
        known = known_shapes(specs, {n: x.shape for n, x in self._inputs.items()} | dict(given))
        settled = {s.name: each for s, each in zip(specs, known, strict=True) if each is not None}
        shapes = assumed_shapes(specs, settled, self._loaded.settings.limits)
        return {spec.name: shapes[spec.name] for spec in specs}

    def _run(self, shapes: Mapping[str, Shape]) -> None:
        feed = seeded_inputs(self._network.inputs, shapes, self._loaded.settings.limits)
        given = {name: x for name, x in self._inputs.items() if x.shape == shapes[name]}
        with self._blaming_made_up_values():
            self._network.run(feed | given)

    def _run_at(self, lengths: Sequence[int]) -> None:
        """Run with each group of lengths at one capacity, and the others as in the first shapes."""
        pairs = zip(self._groups, lengths, strict=True)
        chosen = {name: length for (names, _), length in pairs for name in names}
        base = self.shapes[0] if self.shapes else self._completed({})
        self._run(_with_lengths(self._network, base, chosen))
        self._warn_unless_padded()

    def _step(self, decoding: Decoding, count: int, past: int) -> None:
        """Take a session's step of `count` tokens after `past` others, whose cache is zeros."""
        spec = decoding.decoder.specs[decoding.decoder.tokens]

        def tokens(length: int) -> Array:
            return np.zeros((1, length), spec.dtype.numpy)

        feed = decoding.complete({**self._inputs, spec.name: tokens(count)})
        if past:
            feed = decoding.after(feed, past, tokens(count))
        with self._network.session() as session:
            session.run(feed)
        self._warn_unless_padded()

    def _warn_unless_padded(self) -> None:
        if (reason := self._network.plan.exact_reason) and not self._has_warned:
            self._has_warned = True
            message = f"the bundle's capacities will not serve every shorter length: {reason}"
            warnings.warn(message, BundleWarning, stacklevel=2)

    @contextlib.contextmanager
    def _blaming_made_up_values(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            for name in set(self._loaded.deciding) - self._inputs.keys():
                raise _value_needed(name) from error
            raise


def inputs_within_capacities(network: Network) -> Sequence[TensorSpec]:
    """Return the inputs, with default shapes that a bundle's capacities hold if they have none."""
    specs, settings = network.inputs, network._loaded.settings
    if not settings.capacities or settings.exact_shapes or Decoder.of(specs):
        return specs
    chosen = {name: max(each) for name, each in settings.capacities.items() if each}
    shapes = _with_lengths(network, assumed_shapes(specs, {}, settings.limits), chosen)
    return [evolve(spec, default_shape=shapes[spec.name]) for spec in specs]


def _with_lengths(
    network: Network, shapes: Mapping[str, Shape], lengths: Mapping[str, int]
) -> dict[str, Shape]:
    changed = {name: list(shape) for name, shape in shapes.items()}
    for (source, axis), label in network._loaded.session_lengths.open_lengths.items():
        changed[source.name][axis] = lengths.get(label, shapes[source.name][axis])
    return {name: tuple(shape) for name, shape in changed.items()}


def _checked(name: str, capacities: SupportsIndex | Iterable[SupportsIndex]) -> list[int]:
    try:
        each = capacities if isinstance(capacities, Iterable) else [capacities]
        numbers = sorted(set(map(operator.index, each)))
    except TypeError:
        numbers = []
    if not numbers or numbers[0] < 1:
        raise InputError(f'the capacities of "{name}" must be 1 or more, not {capacities!r:.60}.')
    return numbers


def _value_needed(name: str) -> InputError:
    return InputError(
        f'the value of "{name}" decides what runs. Give the real one, in inputs= or with '
        f"--input {name}=..."
    )
