import numpy as np
import pytest

from support.cli import nnplug, onnx_file, refusal
from support.models import model_path

ADD = "add (float[1, 3] a, float[1, 3] b) => (float[1, 3] sum) { sum = Add(a, b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NNPLUG_BACKENDS", "CpuRef")
    monkeypatch.chdir(tmp_path)
    onnx_file(tmp_path / "add.onnx", ADD)
    np.save("a.npy", np.float32([[1, 5, 2]]))
    return tmp_path


def test_files_and_numbers_go_in_and_the_outputs_are_saved():
    result = nnplug("run", "add.onnx", "--input=a=a.npy", "--input=b=1,2,3", "--output=out.npz")
    assert result.status == 0
    assert "2 7 5" in result.stdout
    with np.load("out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {"sum": [[2, 7, 5]]}


def test_random_inputs_are_announced_and_follow_the_seed():
    first, again, other = (nnplug("run", "add.onnx", "--json", f"--seed={s}") for s in (7, 7, 8))
    assert 'input "a": random values (seed 7)' in first.stderr
    assert first.json["outputs"] == again.json["outputs"] != other.json["outputs"]


def test_values_that_json_lacks_become_null():
    result = nnplug("run", "add.onnx", "--input=a=nan,inf,1", "--input=b=1", "--json")
    assert result.json["outputs"][0]["values"] == [[None, None, 2]]


def test_labels_name_the_best_classes(folder):
    (folder / "labels.txt").write_text("ant\nbee\ncat\n")
    flags = "--input=a=a.npy", "--input=b=zeros", "--labels=labels.txt", "--top=2"
    assert nnplug("run", "add.onnx", *flags, "--json").json["classes"][0]["top"] == [
        {"index": 1, "label": "bee", "score": 5},
        {"index": 2, "label": "cat", "score": 2},
    ]
    assert len(nnplug("run", "add.onnx", "--top=0", "--json").json["classes"][0]["top"]) == 3
    assert "5.0000      1  bee" in nnplug("run", "add.onnx", *flags).stdout


@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        ("absent.onnx", "no such file", "Check the path"),
        ("cut.onnx", "cut.onnx", "again"),
        ("add.onnx --backends=CpuRf", 'no backend "CpuRf"', 'Did you mean "CpuRef"?'),
        ("add.onnx --input=c=a.npy", 'no input "c"', "Its inputs: a float32[1, 3], b"),
        ("add.onnx --input=runs/lr=3.npy", 'no input "runs/lr"', "Nor is there a file"),
        ("add.onnx --input=a.npy", "which input", "--input NAME=a.npy"),
        ("add.onnx --input=a=a.npy", "also needs b", "--input b=FILE"),
        ("add.onnx --input=a=absent.npy", "no such file", "Check the path"),
        ("add.onnx --input=b=0 --input=a=flat.npy", "its shape is [3]", "--reshape"),
        ("add.onnx --input=b=0 --input=a=double.npy", "it is float64", "--cast"),
        ("add.onnx --shape=a=3", "the shape [3] does not fit", "--shape every axis"),
        ("add.onnx --limit=tensor_bytes=4", "over the limit tensor_bytes", "--limit"),
        ("add.onnx --labels=two.txt", "2 labels fit none", "one label for each class"),
        ("add.onnx --output=absent/out.npz", "folder does not exist", "Make it"),
        ("add.onnx --range=0,1", "applies to images", "Leave it out"),
    ],
)
def test_bad_input_gets_its_cause_and_remedy(folder, arguments, cause, remedy):
    (folder / "cut.onnx").write_bytes((folder / "add.onnx").read_bytes()[:40])
    (folder / "two.txt").write_text("yes\nno\n")
    np.save("flat.npy", np.zeros(3, np.float32))
    np.save("double.npy", np.zeros((1, 3)))
    message = refusal("run", *arguments.split())
    assert cause in message
    assert remedy in message


@pytest.mark.parametrize(
    ("model", "sample", "flags", "expected"),
    [
        ("mnist.onnx", "digit4.png", "--range=0,1", 4),
        ("mnist_lstm_int8.tflite", "digit7.png", "--range=0,1 --quantize", 7),
        ("mnist_lstm_int8.tflite", "digit2.png", "--range=-128,127", 2),
        ("vww_f32.tflite", "no_person.bmp", "--range=0,1", 0),
        ("micro_speech_int8.tflite", "yes_features.npy", "", 2),
    ],
)
def test_public_models_give_their_known_answers(model, sample, flags, expected):
    sample = model_path(f"samples/{sample}")
    result = nnplug(
        "run", model_path(model), "--input", sample, *flags.split(), "--top=1", "--json"
    )
    assert result.json["classes"][0]["top"][0]["index"] == expected


def test_a_photograph_of_a_cat_is_labelled_a_cat():
    model, samples = model_path("mobilenet_v1_025_uint8.tflite"), model_path("samples")
    flags = "--input", samples / "cat.bmp", "--labels", samples / "imagenet_labels.txt"
    result = nnplug("run", model, *flags, "--resize=crop", "--json")
    assert "cat" in result.json["classes"][0]["top"][0]["label"]
    assert "resized from 512x341 to 128x128" in result.stderr
