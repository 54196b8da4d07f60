"""Fitting images and sounds to an input. Steps and errors are worded as in `arrays`."""

from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve

from nnplug.cli.feeds.arrays import shape_holding, stored
from nnplug.cli.feeds.feed import Preparation
from nnplug.cli.feeds.formats import Picture
from nnplug.cli.feeds.wav import Sound
from nnplug.errors import InputError
from nnplug.graphs.signature import TensorSpec
from nnplug_spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_EXIF_ORIENTATION = 0x0112


def fit_picture(
    picture: Picture, spec: TensorSpec, preparation: Preparation, steps: list[str]
) -> Array:
    """Return the image as a batch of one, in the input's layout."""
    from PIL import ImageOps

    image = picture.image
    if length := _flat_length(spec):
        return _flattened(picture, length, spec, preparation, steps)
    if (frames := getattr(image, "n_frames", 1)) > 1:
        steps.append(f"the first of {frames:,} frames")
    axes = _image_axes(spec, preparation.layout)
    stated = {a: n for a, n in zip(axes, spec.shape or (), strict=False) if isinstance(n, int)}
    if stated.get("n", 1) != 1:
        raise InputError(f"it is one image, not {stated['n']}. Stack them in a .npy file.")
    if image.getexif().get(_EXIF_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
        steps.append("turned upright, as its EXIF tag says")
    count = _channel_count(stated.get("c") if "c" in axes else 1, preparation)
    image = _with_channels(image, count, preparation, steps)
    size = stated.get("w", image.width), stated.get("h", image.height)
    pixels = np.atleast_3d(np.asarray(_resized(image, size, preparation, steps), np.float64))
    brightest = 65535 if image.mode == "F" else 255
    if image.mode == "F":  # Pillow has no 16-bit colour, so gray is repeated here.
        opaque = [np.full_like(pixels, brightest)]
        pixels = np.dstack(([pixels] * 3 + opaque)[:count])
    if preparation.channels == "bgr":
        pixels[..., :3] = pixels[..., 2::-1].copy()
    order = (preparation.channels or "rgb").upper() if pixels.shape[2] > 1 else "gray"
    steps.append(f"{order} in {axes.upper()} order")
    pixels = _scaled(pixels, (0, brightest), preparation, steps)
    present = "".join(axis for axis in "nhwc" if axis in axes)
    array = pixels[None].squeeze(tuple(i for i, axis in enumerate("nhwc") if axis not in axes))
    array = np.ascontiguousarray(array.transpose([present.index(axis) for axis in axes]))
    return stored(array, spec, preparation, steps)


def fit_sound(sound: Sound, spec: TensorSpec, preparation: Preparation, steps: list[str]) -> Array:
    """Return the samples along the input's one long axis."""
    samples, channels = sound.samples.mean(axis=1), sound.samples.shape[1]
    steps.append(f"{len(samples):,} samples at {sound.rate:,} Hz, not resampled")
    if sound.is_cut_short:
        steps.append("the file ends sooner than its header says")
    if channels > 1:
        if preparation.channels != "mono":
            raise InputError(f"it has {channels} channels. Add --channels mono to average them.")
        steps.append(f"{channels} channels averaged")
    stated = spec.shape or (1, "?")
    long_axes = [axis for axis, length in enumerate(stated) if length != 1]
    if not long_axes or any(isinstance(stated[axis], int) for axis in long_axes[:-1]):
        raise InputError("it is a waveform, and the model takes features. Give those as .npy.")
    length = stated[long_axes[-1]]
    if isinstance(length, int) and length != len(samples):
        remedy, verb = ("crop", "cut") if length < len(samples) else ("pad", "padded with silence")
        if preparation.resize not in ("crop", "pad"):
            raise InputError(
                f"it has {len(samples):,} samples. Add --resize {remedy}, if the model takes a "
                "waveform and not features."
            )
        samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
        steps.append(f"{verb} to {length:,} samples")
    if spec.dtype.numpy == np.int16 and not (preparation.quantize or preparation.range):
        samples = np.clip(np.rint(samples * 32768), -32768, 32767)
        samples = _scaled(samples[:, None], (-32768, 32767), preparation, steps)
    else:
        samples = _scaled(samples[:, None], (-1, 1), preparation, steps)
    shape = [-1 if axis == long_axes[-1] else 1 for axis in range(len(stated))]
    return stored(samples.reshape(shape), spec, preparation, steps)


def _flat_length(spec: TensorSpec) -> int | None:
    """The length of an input that is a single vector, as a multi-layer perceptron's is."""
    match spec.shape:
        case (int(length),) | (1 | str(), int(length)) | (1, 1, int(length)):
            return length
    return None


def _flattened(
    picture: Picture, length: int, spec: TensorSpec, preparation: Preparation, steps: list[str]
) -> Array:
    width, height = picture.image.size
    channels, rest = divmod(length, width * height)
    if rest or channels not in _MODES:
        raise InputError(
            f"it has {width}x{height} pixels, and the input has no height and width to resize "
            f"them to. Give an image of {length:,} values, or a .npy file."
        )
    if not preparation.reshape:
        raise InputError("the input has no height and width. Add --reshape to flatten the image.")
    if channels > 1 and preparation.layout is None:
        raise InputError("its shape does not show where the channels are. Add --layout.")
    layout = preparation.layout or "nhwc"
    shape = tuple({"c": channels, "n": 1}.get(axis, axis) for axis in layout)
    whole = evolve(spec, shape=shape)
    array = fit_picture(picture, whole, evolve(preparation, layout=layout), steps)
    steps.append("flattened")
    return array.reshape(shape_holding(length, spec) or -1)


def _image_axes(spec: TensorSpec, layout: str | None) -> str:
    """Name each axis of the input with one of the letters of `nhwc`."""
    shape = spec.shape
    if shape is not None and len(shape) == 2:
        return "hw"
    if shape is not None and len(shape) not in (3, 4):
        raise InputError("it is an image, and the input has no height and width. Give a .npy file.")
    first = 0 if shape is not None and len(shape) == 3 else 1
    if layout is None and shape is not None:
        leading, trailing = shape[first] in _MODES, shape[-1] in _MODES
        if not first and not trailing and (shape[0] == 1 or isinstance(shape[0], str)):
            return "nhw"
        if leading != trailing:
            layout = "nchw" if leading else "nhwc"
    if layout is None:
        raise InputError("its shape does not show where the channels are. Add --layout.")
    return layout[1 - first :]


def _channel_count(stated: int | None, preparation: Preparation) -> int:
    asks_gray = preparation.channels in ("gray", "mono")
    count = stated or (1 if asks_gray else 3)
    if count not in _MODES or (preparation.channels and asks_gray != (count == 1)):
        raise InputError(
            f"the input has {count} channel(s), which {preparation.channels or 'an image'} does "
            "not. Check --channels and --layout."
        )
    return count


def _with_channels(
    image: "Image", count: int, preparation: Preparation, steps: list[str]
) -> "Image":
    """Return an 8-bit image with `count` channels, or 16-bit gray as one channel of floats."""
    if image.mode.startswith(("I", "F")):
        # Pillow opens a 16-bit PGM in the mode that elsewhere means 32 bits.
        if not image.mode.startswith("I;16") and (image.mode, image.format) != ("I", "PPM"):
            raise InputError(
                f"its pixels are neither 8-bit nor 16-bit (mode {image.mode}). Give a .npy file."
            )
        if count > 1:
            steps.append("gray repeated in each channel")
        return image.convert("F")
    rgba = np.asarray(image.convert("RGBA"))
    is_gray = bool((rgba[..., :3] == rgba[..., :1]).all())
    if count == 1 and not is_gray:
        if not preparation.channels:
            raise InputError("it is in colour, and the input has one channel. Add --channels gray.")
        steps.append("turned to gray")
    if count > 1 and is_gray:
        steps.append("gray repeated in each channel")
    if count < 4 and rgba[..., 3].min() < 255:
        steps.append("transparency dropped")
    return image.convert("RGBA").convert(_MODES[count])


def _resized(
    image: "Image", size: tuple[int, int], preparation: Preparation, steps: list[str]
) -> "Image":
    from PIL import Image, ImageOps

    if image.size == size:
        return image
    before, after = f"{image.width}x{image.height}", f"{size[0]}x{size[1]}"
    if preparation.resize is None:
        raise InputError(f"it has {before} pixels, not {after}. Add --resize stretch, crop or pad.")
    steps.append(f"resized from {before} to {after} ({preparation.resize}, bilinear)")
    resize = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}
    resized: Image.Image = resize[preparation.resize](image, size, Image.Resampling.BILINEAR)  # type: ignore[operator]
    if resized.mode == "F":  # Pillow rounds 8-bit pixels itself.
        return Image.fromarray(np.rint(np.asarray(resized)))
    return resized


def _scaled(
    values: Array, span: tuple[int, int], preparation: Preparation, steps: list[str]
) -> Array:
    """Apply `--range`, `--mean` and `--std` to values whose last axis is the channels."""
    if preparation.range is not None:
        low, high = preparation.range
        values = (values - span[0]) * ((high - low) / (span[1] - span[0])) + low
        steps.append(f"scaled from {span[0]}..{span[1]} to {low:g}..{high:g}")
    elif preparation.mean or preparation.std:
        steps.append(f"values {span[0]}..{span[1]} (see --range)")
    else:
        steps.append(f"values {span[0]}..{span[1]}, not scaled (see --range)")
    for flag, numbers, operation, words in (
        ("--mean", preparation.mean, np.subtract, "minus"),
        ("--std", preparation.std, np.divide, "divided by"),
    ):
        if numbers is not None:
            if len(numbers) not in (1, values.shape[-1]):
                raise InputError(f"{flag} needs one number, or one for each of its channels.")
            values = operation(values, numbers)
            steps.append(f"{words} {', '.join(f'{number:g}' for number in numbers)}")
    return values
