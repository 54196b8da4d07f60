"""Every kernel against CpuRef."""

import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_opencl import devices
from support.opencl import Bench, disagreements, make_backend
from support.opencl_cases import (
    ADD,
    F32,
    GROUPS,
    S8,
    Draft,
    attend,
    block_product,
    single,
    weighted,
)


# A CPU takes minutes to compile a GPU's attentions, of which gpu/test_attention.py tries fewer.
@pytest.mark.parametrize(
    ("kernels", "group"),
    [
        *(("cpu", group) for group in GROUPS),
        *(pytest.param("gpu", g, marks=pytest.mark.slow) for g in GROUPS if g != "attentions"),
    ],
)
def test_each_family_agrees_with_the_reference(kernels, group, caplog):
    assert disagreements(make_backend(kernels=kernels), GROUPS[group]()) == []
    assert "whole header" not in caplog.text, "pocl_builtins.cl lacks a declaration"


@pytest.mark.parametrize(
    "group",
    [
        "matrix_products",
        *(pytest.param(g, marks=pytest.mark.slow) for g in ("attentions", "decoding")),
        *(pytest.param(g, marks=pytest.mark.slow) for g in GROUPS if "convol" in g),
    ],
)
def test_products_agree_without_special_instructions(group):
    assert disagreements(make_backend(kernels="portable"), GROUPS[group]()) == []


@pytest.mark.parametrize(
    "features", [{"avx2", "fma"}, {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}]
)
def test_products_agree_on_older_processors(features, monkeypatch):
    if not features < make_backend(kernels="cpu").target.x86_features:
        pytest.skip("needs a processor with more extensions than these")
    monkeypatch.setattr(devices, "_x86_features", lambda: frozenset(features))
    cases = [*GROUPS["matrix_products"](), *GROUPS["decoding"]()]
    assert disagreements(make_backend(kernels="cpu"), cases) == []


def test_layers_large_enough_to_be_shared_among_many_cores_agree():
    backend = make_backend(kernels="cpu")
    backend.target = attrs.evolve(backend.target, compute_units=7)
    conv, depthwise = spec.Convolution2d, spec.DepthwiseConvolution2d
    cases = [
        weighted(conv(kernel=3, stride=2, padding=1), F32, (2, 61, 47, 3), 40),
        weighted(conv(kernel=3, padding=1), F32, (1, 37, 29, 48), 144),
        weighted(conv(kernel=1), S8, (1, 5, 5, 301), 1001),
        weighted(conv(kernel=1), F32, (1, 45, 43, 130), 20),
        weighted(depthwise(kernel=5, stride=2, padding=2), F32, (1, 61, 59, 96), 96),
        single(spec.Softmax(), F32, (301, 130)),
        attend((1, 4, 2, 1, 250, 16, 16), length=[200], start=[199], causal=True),
        block_product(1, 256, 1001),
        single(ADD, F32, (70001,), (70001,)),
    ]
    assert disagreements(backend, cases) == []


def test_requantization_has_no_bias():
    case = weighted(spec.FullyConnected(), S8, (200, 64), 100)
    ((actual,),) = Bench(make_backend()).run([case])
    x, weights, bias = case.graph.nodes[0].inputs
    real = x.info.dequantize(case.inputs[x.name]) @ weights.info.dequantize(weights.value).T
    real += bias.value * x.info.quantization.scale * np.array(weights.info.quantization.scales)
    code = case.graph.nodes[0].output.info.quantization
    errors = actual - np.clip(real / code.scale + code.zero_point, -128, 127)
    assert np.abs(errors).max() < 0.501
    assert abs(errors.mean()) < 0.01


def test_log_softmax_keeps_a_tiny_log_probability():
    draft = Draft()
    case = draft.case(draft.add(spec.LogSoftmax(), draft.given(np.float32([40, 0, 0]))))
    ((actual,),) = Bench(make_backend()).run([case])
    np.testing.assert_allclose(actual, [-2 * np.exp(-40), -40, -40], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind: apt install oclgrind")
@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_oclgrind_finds_no_bad_access_or_race(kernels):
    # Unoptimised, so that every access is made, and LLVM uses no intrinsic that Oclgrind lacks.
    checker = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable"]
    command = [*checker, sys.executable, "-m", "support.opencl", kernels, *GROUPS]
    tests = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=600)
    assert "Oclgrind" in done.stdout
    findings = [line for line in done.stderr.splitlines() if not line.endswith(" generated.")]
    assert (done.returncode, findings[:20]) == (0, [])
