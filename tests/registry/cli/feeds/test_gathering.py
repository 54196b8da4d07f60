import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest

from nnplug import Error, InputError, Limits, TensorSpec
from nnplug.cli.feeds.feed import Preparation
from nnplug.cli.feeds.gathering import gather_feeds
from nnplug_spec import DataType, Quantization

X = TensorSpec("x", (2, 3), DataType.FLOAT32)
CODED = TensorSpec("x", (3,), DataType.QASYMM_S8, Quantization(0.5, -1))
VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def fed(spec, given, **flags):
    return gather_feeds([spec], [given], preparation=Preparation(**flags))[0]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def with_member(data, name):
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        archive.writestr(name, "no array")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.npy", npy(VALUES)),
        ("no=suffix", npy(VALUES)),
        ("swapped.npy", npy(np.asfortranarray(VALUES.astype(">f4")))),
        ("only.npz", npz(arr_0=VALUES)),
        ("named.npz", npz(label=np.zeros(1), x=VALUES)),
        ("classes.npz", npz(x=VALUES, classes=np.array(["cat"]), settings={"size": 3})),
        ("only-numbers.npz", npz(data=VALUES, classes=np.array(["cat"]))),
        ("notes.npz", with_member(npz(x=VALUES), "README.txt")),
        ("macos.npz", with_member(npz(x=VALUES), "__MACOSX/._x.npy")),
        ("a.pb", onnx.numpy_helper.from_array(VALUES).SerializeToString()),
        ("a.raw", VALUES.tobytes()),
        ("bare", VALUES.tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_gives_the_same_array(folder, name, data):
    (folder / name).write_bytes(data)
    for given in (name, f"x={name}"):
        assert fed(X, given).array.tolist() == VALUES.tolist()


def test_one_archive_serves_several_inputs(folder):
    (folder / "all.npz").write_bytes(npz(**{"a=b": -VALUES, "x": VALUES}))
    specs = [X, TensorSpec("a=b", ("rows", 3), DataType.FLOAT32)]
    for given in (["all.npz"], ["a=b=all.npz", "x=all.npz"]):
        assert [feed.array[0, 0] for feed in gather_feeds(specs, given)] == [1, -1]
    with pytest.raises(InputError, match="given twice"):
        gather_feeds(specs, ["all.npz", "x=1"])


@pytest.mark.parametrize(
    ("shape", "dtype", "text", "expected"),
    [
        ((), DataType.SIGNED64, "16000", 16000),
        ((1,), DataType.BOOLEAN, "True", [True]),
        ((2,), DataType.FLOAT16, "-.5", [-0.5, -0.5]),
        (("batch", "length"), DataType.SIGNED32, "101,7,102", [[101, 7, 102]]),
        ((2, 1), DataType.UNSIGNED8, "[[1], [2]]", [[1], [2]]),
        ((4,), DataType.FLOAT32, "+1, 2., 007, 5E-1", [1, 2, 7, 0.5]),
        ((1,), DataType.SIGNED64, str(2**62 + 1), [2**62 + 1]),
    ],
)
def test_numbers_take_the_shape_and_type_of_the_input(shape, dtype, text, expected):
    array = fed(TensorSpec("x", shape, dtype), f"x={text}").array
    assert (array.tolist(), array.dtype) == (expected, dtype.numpy)


@pytest.mark.parametrize("text", ["256", "-1", "1.5", "nan", "[[1], [2, 3]]", "1,2", "9" * 30])
def test_numbers_that_do_not_fit_are_refused(text):
    with pytest.raises(InputError, match="does not fit"):
        fed(TensorSpec("x", (1,), DataType.UNSIGNED8), f"x={text}")


def test_a_finite_number_never_becomes_an_infinity():
    with pytest.raises(InputError, match="float16 cannot hold 70000"):
        fed(TensorSpec("x", (2,), DataType.FLOAT16), "inf,70000")


def test_real_values_are_quantized_only_when_asked_and_clipping_is_reported():
    np.save("real.npy", np.float32([1.3, -2, 100]))
    with pytest.raises(InputError, match=r"Add --quantize .*scale 0.5, zero point -1"):
        fed(CODED, "real.npy")
    feed = fed(CODED, "real.npy", quantize=True)
    assert feed.array.tolist() == [2, -5, 127]
    assert "1 of 3 values were out of range" in feed.story
    assert fed(CODED, "real.npy", cast=True).array.tolist() == [1, -2, 100]


def test_an_array_is_reshaped_and_cast_only_when_asked():
    np.save("flat.npy", np.arange(1, 7))
    feed = fed(X, "flat.npy", reshape=True, cast=True)
    assert (feed.array.tolist(), feed.array.dtype) == (VALUES.tolist(), np.float32)
    assert feed.steps == ("reshaped from [6] to [2, 3]", "cast to float32")
    np.save("turned.npy", VALUES.T)
    with pytest.raises(InputError, match="Transpose it"):
        fed(X, "turned.npy")


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pkl", "plain.npy"])
def test_nothing_is_unpickled(folder, name):
    trap = np.array([Trap()])
    data = {"a.npy": npy(trap), "a.npz": npz(x=trap)}.get(name, pickle.dumps(trap))
    (folder / name).write_bytes(data)
    with pytest.raises(InputError):
        fed(X, name)
    assert not (folder / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("cut.npy", npy(VALUES)[:-5], "damaged"),
        ("cut.npz", npz(x=VALUES)[:-30], "damaged"),
        ("other.npz", npz(a=VALUES, b=VALUES), "holds a, b, but not x"),
        ("words.npy", npy(np.array(["a"])), "not real numbers"),
        ("words.npz", npz(x=np.array(["a"]), y=VALUES), 'member "x": .*not real numbers'),
        ("junk.pb", b"\xff" * 9, "damaged"),
        ("named.pb", onnx.TensorProto(name="x").SerializeToString(), "not an ONNX TensorProto"),
        ("empty.raw", b"", "it is empty"),
        ("song.mp3", b"ID3" + bytes(21), ".mp3 files are not read"),
        ("page.png", b"<html>" * 4, "not a valid .png"),
        ("short.bin", bytes(20), "has 20 bytes, where raw float32 would have 24"),
        ("numbers.csv", b"1.0,2.0,3.0\n4.0,5.0,6.0\n", "text is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(folder, name, data, words):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=f"^{name}.*{words}"):
        fed(X, name)


def test_sizes_are_checked_before_anything_is_allocated():
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(Error, match="over the limit tensor_bytes"):
        fed(X, "huge.npz")
    with pytest.raises(Error, match="over the limit tensor_bytes"):
        gather_feeds([X], limits=Limits(tensor_bytes=23))


def test_made_up_inputs_share_the_lengths_of_given_ones():
    specs = [TensorSpec(name, ("batch", "length"), DataType.SIGNED64) for name in ("ids", "mask")]
    ids, mask = gather_feeds(specs, ["ids=5,6,7"])
    assert ids.array.shape == mask.array.shape == (1, 3)
    assert (mask.is_made_up, mask.shape_is_assumed) == (True, False)
    assert set(mask.array.flat) <= {0, 1}


@pytest.mark.parametrize("dtype", DataType)
@pytest.mark.parametrize("shape", [(), (0, 2), (64,)])
def test_every_type_can_be_made_up(dtype, shape):
    spec = TensorSpec("x", shape, dtype, Quantization(1) if dtype.is_quantized else None)
    array = gather_feeds([spec])[0].array
    assert (type(array), array.shape, array.dtype) == (np.ndarray, shape, dtype.numpy)
    assert array.size < 64 or len(set(array.tolist())) > 1
