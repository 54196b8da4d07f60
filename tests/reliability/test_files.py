"""Files that are not models, and models that ask for too much."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from support.graphs import NEG, chain


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return buffer.getvalue()


IMPOSTORS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\xef\xbb\xbf\n\n<!DOCTYPE html><title>Sign in</title>",
    "zip archive": zipped("model.onnx"),
    "gzip archive": gzip.compress(b"x"),
    "tar archive": tarred(),
    "a PyTorch checkpoint. Export": zipped("archive/data.pkl"),
    "zip archive that is truncated": zipped("model.onnx")[:-30],
    r"torch.export \(.pt2\). Convert": zipped("m/data/sample_inputs/data.pkl", "m/archive_format"),
    "saved by torch.export": zipped("serialized_exported_program.json"),
    "TorchScript module. Export": zipped("m/data.pkl", "m/constants.pkl"),
    "Keras model. Convert": zipped("config.json", "model.weights.h5"),
    ".ort format. Give the .onnx": b"\x14\0\0\0ORTM" + bytes(20),
    "ExecuTorch program": b"\x08\0\0\0ET12" + bytes(20),
    "Python pickle": pickle.dumps({}, protocol=2),
    "safetensors": (9).to_bytes(8, "little") + b'{"a": {}}',
    "empty file": b"",
    "neither a TFLite nor an ONNX model": b"some notes",
}


@pytest.mark.parametrize("what", IMPOSTORS)
def test_a_file_that_is_no_model_is_called_what_it_is(tmp_path, what):
    (tmp_path / "model.onnx").write_bytes(IMPOSTORS[what])
    with pytest.raises(nnplug.ModelError, match=rf"model\.onnx: .*{what}"):
        nnplug.load(tmp_path / "model.onnx", ["CpuRef"])


def test_a_missing_file_a_folder_and_a_number_are_no_models(tmp_path):
    for source, message in [(tmp_path / "x", "no such file"), (tmp_path, "folder"), (3, "not int")]:
        with pytest.raises(nnplug.ModelError, match=message):
            nnplug.load(source, ["CpuRef"])


def folds_and_multiplies():
    builder = spec.GraphBuilder()
    weights = builder.add(spec.BroadcastTo((64, 64)), np.ones(1, np.float32))
    return builder.build(
        {"y": builder.add(spec.BatchMatMul(), builder.input("x", (2, 64)), weights)}
    )


@pytest.mark.parametrize(
    "limit",
    [
        {"tensor_bytes": 16_000},
        {"folded_bytes": 16_000},
        {"memory_bytes": 1000},
        {"layers": 1},
        {"operations": 8000},
    ],
    ids=str,
)
def test_each_limit_refuses_by_name_and_can_be_raised(limit):
    [(name, value)] = limit.items()
    with pytest.raises(nnplug.ModelError, match=f"over the limit {name}="):
        nnplug.load(folds_and_multiplies(), ["CpuRef"], limits=nnplug.Limits(**limit))
    nnplug.load(
        folds_and_multiplies(), ["CpuRef"], limits=nnplug.Limits(**{name: 2 * value})
    ).close()


def test_a_huge_shape_is_refused_before_anything_is_allocated():
    with pytest.raises(nnplug.ModelError, match="tensor_bytes"):
        nnplug.load(chain(NEG, shape=(1 << 40, 1 << 40)), ["CpuRef"])


def test_a_file_over_the_limit_is_not_read(tmp_path):
    (tmp_path / "model").write_bytes(bytes(100))
    with pytest.raises(nnplug.ModelError, match="file_bytes"):
        nnplug.load(tmp_path / "model", ["CpuRef"], limits=nnplug.Limits(file_bytes=99))
