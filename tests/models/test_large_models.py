"""MiniLM, ResNet-50 and Piper agree with ONNX Runtime. They are downloaded on first use."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support import hub
from support.models import model_path
from support.ort import OnnxRuntime, assert_matches, assert_runs_on, load

pytestmark = pytest.mark.slow
on_both_backends = pytest.mark.parametrize("backend", ["CpuRef", "OpenCL"])

HELLO_WORLD = [101, 7592, 2088, 102]
IMAGENET_CATS = range(281, 286)


def sentences():
    """Two lengths: a padded greeting, and a batch of seeded tokens."""
    seeded = np.random.default_rng(0).integers(1000, 30000, (2, 64))
    return [
        {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in (np.array([HELLO_WORLD + [0] * 4]), seeded)
    ]


def mean_embeddings(outputs, feed):
    total = (outputs["last_hidden_state"] * feed["attention_mask"][..., None]).sum(1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


@on_both_backends
def test_minilm_agrees_at_two_lengths(backend):
    for plan in assert_matches(hub.minilm(), *sentences(), backend=backend, tolerance=1e-4):
        assert_runs_on(backend, plan)


@on_both_backends
def test_quantized_minilm_gives_the_same_embeddings_at_two_lengths(backend):
    path = hub.minilm(quantized=True)
    peer = OnnxRuntime(path)
    with load(path, backend) as network:
        for feed in sentences():
            ours, theirs = (mean_embeddings(runner.run(feed), feed) for runner in (network, peer))
            assert (ours * theirs).sum(1).min() >= 0.99
            assert_runs_on(backend, network.plan)


@on_both_backends
def test_resnet50_agrees_and_sees_a_cat(backend):
    image = Image.open(model_path("samples/cat.bmp")).convert("RGB").resize((224, 224))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    seeded = np.random.default_rng(0).normal(size=(224, 224, 3))
    feeds = [{"pixel_values": np.float32(x.transpose(2, 0, 1)[None])} for x in (pixels, seeded)]
    plan, _ = assert_matches(hub.resnet50(), *feeds, backend=backend, tolerance=1e-4)
    assert_runs_on(backend, plan)
    with load(hub.resnet50(), backend) as network:
        assert network.run(feeds[0])["logits"].argmax() in IMAGENET_CATS


def test_a_piper_voice_agrees_when_its_noise_is_turned_off():
    phonemes = np.random.default_rng(0).integers(1, 60, (1, 12))
    feed = {"input": phonemes, "input_lengths": np.array([12]), "scales": np.float32([0, 1, 0])}
    (plan,) = assert_matches(hub.piper(), feed, tolerance=1e-4)
    assert "TransposeConvolution2d" in {layer.type for layer in plan.layers}


PEAK_OF_LOADING = """
import pathlib, re, sys, nnplug
nnplug.load(sys.argv[1], backends=["CpuRef"], shapes={"pixel_values": (1, 3, 224, 224)})
print(re.search(r"VmHWM:\\s+(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_resnet50_peaks_below_three_files_and_200_megabytes():
    path = hub.resnet50()
    kilobytes = subprocess.check_output([sys.executable, "-c", PEAK_OF_LOADING, path])
    assert int(kilobytes) * 1024 < 3 * path.stat().st_size + 200e6
