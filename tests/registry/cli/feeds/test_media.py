import struct
import wave

import numpy as np
import pytest
from PIL import Image

from nnplug import InputError, TensorSpec
from nnplug.cli.feeds.feed import Preparation
from nnplug.cli.feeds.gathering import gather_feeds
from nnplug_spec import DataType, Quantization

PIXELS = (np.arange(2 * 5 * 3) * 8).astype(np.uint8).reshape(2, 5, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("colour.png")
    Image.fromarray(PIXELS[..., 0]).save("gray.bmp")
    return tmp_path


def fed(shape, file, dtype=DataType.FLOAT32, quantization=None, **flags):
    spec = TensorSpec("x", shape, dtype, quantization)
    return gather_feeds([spec], [file], preparation=Preparation(**flags))[0]


@pytest.mark.parametrize(
    ("shape", "file", "expected"),
    [
        ((1, 2, 5, 3), "colour.png", PIXELS[None]),
        (("n", 3, "h", "w"), "colour.png", PIXELS.transpose(2, 0, 1)[None]),
        ((2, 5, 3), "colour.png", PIXELS),
        ((3, 2, 5), "colour.png", PIXELS.transpose(2, 0, 1)),
        ((1, 1, 2, 5), "gray.bmp", PIXELS[None, None, ..., 0]),
        ((1, 2, 5), "gray.bmp", PIXELS[None, ..., 0]),
        ((2, 5), "gray.bmp", PIXELS[..., 0]),
        ((1, 2, 5, 3), "gray.bmp", PIXELS[None, ..., [0, 0, 0]]),
    ],
)
def test_pixels_arrive_unscaled_in_the_layout_of_the_input(shape, file, expected):
    feed = fed(shape, file)
    assert (feed.array.tolist(), feed.array.dtype) == (expected.tolist(), np.float32)
    assert "not scaled" in feed.story


def test_order_range_mean_and_deviation_apply_in_turn_and_are_reported():
    flags = {"channels": "bgr", "range": (-1, 1), "mean": (1, 2, 3), "std": (2,)}
    feed = fed((1, 2, 5, 3), "colour.png", **flags)
    np.testing.assert_allclose(feed.array[0], (PIXELS[..., ::-1] / 127.5 - 1 - [1, 2, 3]) / 2, 1e-6)
    assert feed.story == (
        "colour.png; BGR in NHWC order; scaled from 0..255 to -1..1; minus 1, 2, 3; divided by 2"
    )


def test_pixels_are_quantized_with_the_scale_of_the_input():
    coded = DataType.QASYMM_S8, Quantization(1 / 255, -128)
    array = fed((2, 5, 3), "colour.png", *coded, range=(0, 1), quantize=True).array
    assert array.tolist() == (PIXELS.astype(int) - 128).tolist()
    with pytest.raises(InputError, match="--quantize"):
        fed((2, 5, 3), "colour.png", *coded, range=(0, 1))


@pytest.mark.parametrize(
    ("resize", "shape", "expected"),
    [
        ("crop", (2, 2), [[9, 9], [9, 9]]),
        ("pad", (4, 8), [[0] * 8, *[[90, 9, 9, 9, 9, 9, 9, 90]] * 2, [0] * 8]),
        ("stretch", (3, 8), [[90, 9, 9, 9, 9, 9, 9, 90]] * 3),
    ],
)
def test_each_way_of_resizing(resize, shape, expected):
    Image.fromarray(np.uint8([[90, 9, 9, 9, 9, 9, 9, 90]] * 2)).save("wide.png")
    feed = fed(shape, "wide.png", resize=resize)
    assert feed.array.tolist() == expected
    assert f"resized from 8x2 to {shape[1]}x{shape[0]} ({resize}" in feed.story


@pytest.mark.parametrize(
    ("shape", "flags", "words"),
    [
        ((1, 8, 8, 3), {}, "5x2 pixels, not 8x8. Add --resize"),
        ((1, 2, 5, 1), {}, "Add --channels gray"),
        ((1, 2, 5, 3), {"channels": "gray"}, "Check --channels"),
        ((1, 3, 5, 3), {}, "Add --layout"),
        ((2, 2, 5, 3), {}, "one image, not 2"),
        ((1, 1, 2, 5, 3), {}, "no height and width"),
        ((30,), {}, "Add --reshape"),
        ((1, 30), {"reshape": True}, "Add --layout"),
        ((1, 784), {"resize": "stretch", "channels": "gray"}, "no height and width to resize"),
        ((1, 2, 5, 3), {"mean": (1, 2)}, "--mean needs one number"),
    ],
)
def test_nothing_about_an_image_is_guessed(shape, flags, words):
    with pytest.raises(InputError, match=words):
        fed(shape, "colour.png", **flags)


def test_a_palette_and_sixteen_bits_keep_their_values():
    Image.fromarray(PIXELS).quantize(16).save("palette.png")
    assert fed((2, 5, 3), "palette.png").array.tolist() == PIXELS.tolist()
    Image.fromarray(np.uint16([[0, 13107, 65535]] * 2)).save("deep.png")
    np.testing.assert_allclose(fed((2, 3), "deep.png", range=(0, 1)).array[0], [0, 0.2, 1], 1e-6)


@pytest.mark.parametrize("file", ["deep.png", "deep.tiff", "big-endian.tiff", "deep.pgm"])
def test_sixteen_bit_gray_serves_any_number_of_channels(folder, file):
    gray = np.uint16([[0, 300, 1000, 13107, 65535]] * 2)
    if file.endswith("pgm"):
        (folder / file).write_bytes(b"P5 5 2 65535\n" + gray.astype(">u2").tobytes())
    else:
        Image.fromarray(gray.astype(">u2") if "big" in file else gray).save(file)
    planes = [gray, gray, gray, np.full_like(gray, 65535)]
    for count in (1, 3, 4):
        assert fed((1, 2, 5, count), file).array[0].tolist() == np.dstack(planes[:count]).tolist()
    wider = fed((2, 7), file, DataType.UNSIGNED16, resize="stretch").array
    assert (wider[0, 0], wider[0, -1]) == (0, 65535)


def test_pixels_of_32_bits_have_no_known_range_and_are_refused():
    Image.fromarray(np.int32([[1, 2, 3]] * 2)).save("wide.tiff")
    with pytest.raises(InputError, match="neither 8-bit nor 16-bit"):
        fed((2, 3), "wide.tiff")


def test_an_image_is_flattened_for_a_vector_when_asked():
    gray = fed(("batch", 10), "gray.bmp", reshape=True).array
    assert gray.tolist() == PIXELS[..., 0].reshape(1, 10).tolist()
    planes = fed((30,), "colour.png", reshape=True, layout="nchw").array
    assert planes.tolist() == PIXELS.transpose(2, 0, 1).ravel().tolist()


def test_frames_that_are_left_out_are_reported():
    Image.fromarray(PIXELS).save("two.tif", save_all=True, append_images=[Image.new("RGB", (5, 2))])
    feed = fed((2, 5, 3), "two.tif")
    assert feed.array.tolist() == PIXELS.tolist()
    assert "the first of 2 frames" in feed.story


def test_a_mean_with_no_range_says_what_it_was_taken_from():
    assert "values 0..255 (see --range); minus" in fed((2, 5, 3), "colour.png", mean=(0.5,)).story


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(PIXELS).save("turned.png", exif=exif)
    feed = fed((5, 2, 3), "turned.png")
    assert feed.array.tolist() == np.rot90(PIXELS, -1).tolist()
    assert "EXIF" in feed.story


def test_a_truncated_image_is_refused(folder):
    (folder / "cut.png").write_bytes((folder / "colour.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"cut\.png: it is damaged"):
        fed((2, 5, 3), "cut.png")


def write_wav(steps, width=2, channels=1):
    with wave.open("sound.wav", "wb") as file:
        file.setparams((channels, width, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(n.to_bytes(width, "little", signed=width > 1) for n in steps))
    return "sound.wav"


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_samples_of_any_width_span_minus_one_to_one(width):
    full, silence = 1 << (8 * width - 1), 128 * (width == 1)
    feed = fed(("batch", "time"), write_wav([silence - full, silence, silence + full // 2], width))
    assert feed.array.tolist() == [[-1, 0, 0.5]]
    assert "8,000 Hz" in feed.story


def test_float_samples_are_read_past_other_chunks(folder):
    header = struct.pack("<HHIIHHHHIH14x", 0xFFFE, 1, 8000, 32000, 4, 32, 22, 32, 4, 3)
    chunks = b"fmt \x28\0\0\0" + header + b"LIST\x03\0\0\0abc\0" + b"data\xff\xff\xff\xff"
    (folder / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVE" + chunks + struct.pack("<2f", 0.25, -2))
    assert fed((2,), "a.wav").array.tolist() == [0.25, -2]


def test_an_int16_input_gets_the_samples_as_stored():
    array = fed((3, 1), write_wav([-32768, 7, 32767]), DataType.SIGNED16).array
    assert array.tolist() == [[-32768], [7], [32767]]


def test_a_sound_is_mixed_cut_or_padded_only_when_asked():
    stereo = write_wav([0, 16384, 16384, 16384], channels=2)
    with pytest.raises(InputError, match="--channels mono"):
        fed((1, 2), stereo)
    with pytest.raises(InputError, match="--resize pad"):
        fed((1, 3), stereo, channels="mono")
    with pytest.raises(InputError, match="takes features"):
        fed((1, 2, 2), stereo, channels="mono")
    assert fed((1, 3), stereo, channels="mono", resize="pad").array.tolist() == [[0.25, 0.5, 0]]
    assert fed((1, "?"), stereo, channels="mono").array.tolist() == [[0.25, 0.5]]
    assert fed((2,), write_wav([0, 16384, 5]), resize="crop").array.tolist() == [0, 0.5]


def test_a_recording_that_was_cut_short_is_reported(folder):
    path = folder / write_wav([16384] * 4)
    assert "sooner" not in fed((1, "?"), path.name).story
    path.write_bytes(path.read_bytes()[:-3])
    feed = fed((1, "?"), path.name)
    assert feed.array.tolist() == [[0.5, 0.5]]
    assert "ends sooner than its header says" in feed.story


def test_samples_padded_to_a_wider_word_are_not_misread(folder):
    header = struct.pack("<HHIIHH", 1, 1, 8000, 32000, 4, 24)
    chunks = b"fmt \x10\0\0\0" + header + b"data\x0c\0\0\0" + bytes(12)
    (folder / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVE" + chunks)
    with pytest.raises(InputError, match="24-bit samples are padded"):
        fed((1, "?"), "a.wav")


@pytest.mark.parametrize("flag", [{"layout": "nchw"}, {"channels": "bgr"}, {"resize": "stretch"}])
def test_a_flag_for_images_is_not_ignored_for_a_sound(flag):
    with pytest.raises(InputError, match="applies to images, and no --input is one"):
        fed((1, "?"), write_wav([0, 1]), **flag)
