"""Matching what the user gave to the model's inputs, and making up the rest."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from attrs import evolve

from nnplug.cli.feeds.arrays import fit_array, fit_numbers, fit_raw, fits
from nnplug.cli.feeds.feed import Feed, Preparation
from nnplug.cli.feeds.formats import Content, Picture, Tensors, read_file
from nnplug.cli.feeds.media import fit_picture, fit_sound
from nnplug.cli.feeds.wav import Sound
from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec, expand_wildcards, known_shapes, require_known
from nnplug.limits import Limits, require_within
from nnplug.readers.seeded import assumed_shapes, implied_inputs, seeded_array
from nnplug_spec import Shape

_ZEROS, _RANDOM = "zeros", "random"
_FOR_SOUNDS = {"resize": ("crop", "pad"), "channels": ("mono",), "layout": ()}


def gather_feeds(
    specs: Sequence[TensorSpec],
    given: Iterable[str] = (),
    *,
    shapes: Mapping[str, Shape] | None = None,
    preparation: Preparation | None = None,
    seed: int = 0,
    limits: Limits | None = None,
) -> list[Feed]:
    """Return a feed for each input, in the model's order.

    `given` holds `NAME=FILE`, `NAME=NUMBERS`, `NAME=zeros` or `NAME=random`. Inputs that it leaves
    out are random, unless a file was given: then they were more likely forgotten. A decoder's
    mask, positions and empty cache follow from its tokens.
    """
    shapes, limits = expand_wildcards(specs, shapes or {}), limits or Limits()
    preparation = preparation or Preparation()
    _require_fitting(specs, shapes)
    sources: dict[str, tuple[str, Content | None]] = {}
    for text in given:
        for name, source, content in _sources(text, specs, limits):
            if name in sources:
                raise InputError(f'the input "{name}" is given twice. Leave one out.')
            sources[name] = source, content
    _require_media(preparation, [content for _, content in sources.values()])

    feeds = {}
    for spec in specs:
        source, content = sources.get(spec.name, (_RANDOM, None))
        if content is not None or source not in (_ZEROS, _RANDOM):
            shape = shapes.get(spec.name)
            wanted = spec if shape is None else evolve(spec, shape=shape, default_shape=None)
            feeds[spec.name] = _fit(source, content, wanted, preparation, limits)
    shapes |= {name: feed.array.shape for name, feed in feeds.items()}
    assumed = assumed_shapes(specs, shapes, limits)
    implied = implied_inputs(specs, assumed)
    _require_complete([spec for spec in specs if spec.name not in implied], sources)
    for index, (spec, known) in enumerate(zip(specs, known_shapes(specs, shapes), strict=True)):
        if spec.name not in feeds:
            shape = assumed[spec.name]
            if spec.name in implied and spec.name not in sources:
                source, array = "implied by the tokens", implied[spec.name]
            elif sources.get(spec.name, (_RANDOM,))[0] == _ZEROS:
                source, array = _ZEROS, np.zeros(shape, spec.dtype.numpy)
            else:
                source = f"random values (seed {seed})"
                array = seeded_array(shape, spec.dtype, np.random.default_rng([seed, index]))
            steps = [f"shape {list(shape)} assumed for {spec} (see --shape)"] * (known is None)
            feeds[spec.name] = Feed(
                spec.name, array, source, steps, is_made_up=True, shape_is_assumed=known is None
            )
    return [evolve(feeds[spec.name], quantization=spec.quantization) for spec in specs]


def _sources(
    text: str, specs: Sequence[TensorSpec], limits: Limits
) -> Iterator[tuple[str, str, Content | None]]:
    """Yield each input that one argument gives, the words for its source, and a file's content."""
    name, value = _split(text, specs)
    is_literal = value in (_ZEROS, _RANDOM) or _numbers(value) is not None
    is_file = os.path.lexists(value) or not is_literal
    content = read_file(Path(value).expanduser(), limits) if is_file else None
    if not isinstance(content, Tensors):
        yield name or _only_input(specs, value), value, content
        return
    arrays, names = content.arrays, [spec.name for spec in specs]
    for key, reason in content.unusable.items():
        # Another array must not stand in for the one that was meant.
        if not arrays or key in ([name] if name else names):
            raise InputError(f'{value}, member "{key}": {reason}')
    if len(arrays) == 1 and (name or not arrays.keys() <= set(names)):
        yield name or _only_input(specs, value), value, content
        return
    chosen = [name] if name else [key for key in names if key in arrays]
    if not chosen or chosen[0] not in arrays:
        raise InputError(
            f"{value} holds {', '.join(arrays) or 'no array'}, but not "
            f"{name or ' or '.join(names)}. Save each array under its input's name."
        )
    for key in chosen:
        yield key, value, Tensors({key: arrays[key]})


def _split(text: str, specs: Sequence[TensorSpec]) -> tuple[str | None, str]:
    """Names and paths may both hold `=`, so the model's own names decide where to split."""
    names = [spec.name for spec in specs if text.startswith(f"{spec.name}=")]
    if names:
        name = max(names, key=len)
        if not (value := text[len(name) + 1 :]):
            raise InputError(f'"{text}" gives nothing. Put a file or numbers after the "=".')
        return name, value
    if "=" in text and not os.path.lexists(text):
        try:
            require_known(specs, {text.partition("=")[0]: None}, "input")
        except InputError as error:
            error.add_note(f'Nor is there a file "{text}".')
            raise
    return None, text


def _only_input(specs: Sequence[TensorSpec], value: str) -> str:
    if len(specs) != 1:
        raise InputError(
            f"say which input {value} is for, as --input NAME={value}. The model's inputs: "
            f"{', '.join(f'{spec.name} {spec}' for spec in specs) or 'none'}."
        )
    return specs[0].name


def _numbers(text: str) -> object | None:
    """Parse `3`, `1,2.5`, `true` or `[[1, 2], [3, 4]]`."""

    def as_json(match: re.Match[str]) -> str:
        if (word := match[0]) in ("true", "false"):
            return word
        return json.dumps(int(word) if word.lstrip("+-").isdecimal() else float(word))

    try:
        items = json.loads("[" + re.sub(r"[^][,\s]+", as_json, text.lower()) + "]")
    except (ValueError, RecursionError):
        return None
    return items[0] if len(items) == 1 else items or None


def _require_fitting(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> None:
    for spec in specs:
        if spec.name in shapes and not fits(shapes[spec.name], spec):
            raise InputError(
                f'the shape {list(shapes[spec.name])} does not fit the input "{spec.name}", '
                f"{spec}. Give --shape every axis, and keep the lengths that the model fixes."
            )


def _require_complete(
    specs: Sequence[TensorSpec], sources: Mapping[str, tuple[str, Content | None]]
) -> None:
    missing = [spec for spec in specs if spec.name not in sources]
    if missing and any(content is not None for _, content in sources.values()):
        raise InputError(
            f"the model also needs {', '.join(f'{spec.name} {spec}' for spec in missing)}. "
            f"Add --input {missing[0].name}=FILE, or =zeros, =random or numbers."
        )


def _require_media(preparation: Preparation, contents: Sequence[Content | None]) -> None:
    """A flag that would be ignored means that the user expects something that will not happen."""
    kinds = {type(content) for content in contents}
    if not kinds & {Picture, Sound}:
        for flag in ("resize", "channels", "layout", "range", "mean", "std"):
            if getattr(preparation, flag) is not None:
                raise InputError(
                    f"--{flag} applies to images and sounds, and no --input is one. Leave it out."
                )
    if Picture not in kinds:
        for flag, for_sounds in _FOR_SOUNDS.items():
            if (value := getattr(preparation, flag)) not in (None, *for_sounds):
                raise InputError(
                    f"--{flag} {value} applies to images, and no --input is one. Leave it out."
                )


def _fit(
    source: str, content: Content | None, spec: TensorSpec, preparation: Preparation, limits: Limits
) -> Feed:
    steps: list[str] = []
    lengths = [length for length in spec.shape or () if isinstance(length, int)]
    require_within(
        limits, "tensor_bytes", math.prod(lengths) * spec.dtype.numpy.itemsize, spec.name
    )
    try:
        match content:
            case None:
                array = fit_numbers(_numbers(source), spec, preparation, steps)
            case Tensors(arrays):
                array = fit_array(next(iter(arrays.values())), spec, preparation, steps)
            case bytes():
                array = fit_raw(content, spec, steps)
            case Picture():
                array = fit_picture(content, spec, preparation, steps)
            case Sound():
                array = fit_sound(content, spec, preparation, steps)
    except InputError as error:
        raise InputError(
            f'{source} does not fit the input "{spec.name}", {spec}: {error}'
        ) from None
    return Feed(spec.name, array, source, steps)
