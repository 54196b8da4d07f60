"""`diff` follows a decoding, and names the step and the layer."""

import runpy

import numpy as np
import onnx
import pytest

import nnplug
from nnplug import demo
from nnplug.blame import diff
from nnplug_spec import ArrayBackend, Attention, BackendVersion, CacheUpdate, FullyConnected
from support import cli, decoders
from support.pages import DOCS

TILED = DOCS / "examples" / "attention"
attention = runpy.run_path(str(TILED / "tiled.py"))["attention"]
STYLES = pytest.mark.parametrize("build", [decoders.spelled_out, decoders.with_runtime_operators])


def attending(limit):
    """A backend whose attention reads as many keys as `limit(length, capacity)` says."""
    backend = ArrayBackend("Acme", api_version=BackendVersion(1, 1))

    @backend.implements(Attention)
    def attend(layer, query, key, value, mask, length, start):
        return attention(layer, query, key, value, mask, limit(length, key.shape[2]), start)

    return backend


def follow(build, backend, steps, **more):
    return diff(build().SerializeToString(), "Acme", plugins=[backend], steps=steps, **more)


@STYLES
def test_attention_that_forgets_keys_past_some_length_is_named_at_that_step(build):
    backend = attending(lambda length, _: np.minimum(length, 20))
    assert follow(build, backend, None).first_divergence is None
    report = follow(build, backend, 10)
    assert (report.step, report.past_tokens, report.first_divergence.type) == (5, 20, "Attention")
    assert report.first_divergence.layer == report.units[0].layers[0]


@STYLES
def test_a_right_backend_passes_while_the_cache_outgrows_its_capacity(build):
    report = follow(build, attending(lambda n, _: n), 3, shapes={"input_ids": (2, 126)})
    assert (report.first_divergence, report.step, report.past_tokens) == (None, 3, 128)
    assert report.notes == ()
    assert [(out.name, out.relative_drift < 1e-5) for out in report.outputs] == [("logits", True)]


def test_layers_are_judged_padded_as_a_session_runs_them():
    backend = attending(lambda length, capacity: length - (capacity > length))

    def has_fault(**more):
        return follow(decoders.spelled_out, backend, **more).first_divergence is not None

    assert not has_fault(steps=2, optimizations=nnplug.Optimizations(padding=False))
    assert has_fault(steps=2)


def test_a_cache_update_that_is_wrong_only_in_place_is_named():
    backend = ArrayBackend("Acme", api_version=BackendVersion(1, 1))

    @backend.implements(CacheUpdate, in_place=True, axis=2)
    def update(layer, cache, new, start, *, out):
        out[...] = 0
        out += cache
        out[:, :, start[0] : start[0] + new.shape[2]] = new

    report = follow(decoders.spelled_out, backend, 3)
    assert (report.step, report.first_divergence.type) == (1, "CacheUpdate")


def test_a_backend_that_takes_only_single_tokens_is_compared():
    backend = ArrayBackend("Acme", api_version=BackendVersion(1, 1))

    @backend.implements(FullyConnected, when=lambda node: node.inputs[0].shape[-2] == 1)
    def project(layer, x, weights, bias):
        return x @ weights.T + bias + 1

    assert follow(decoders.spelled_out, backend, 3).step == 1


def test_a_model_with_no_cache_cannot_be_followed():
    with pytest.raises(nnplug.InputError, match="cannot decode in steps"):
        diff(demo.model(), "CpuRef", steps=1)


def test_the_command_ends_on_its_verdict(tmp_path):
    onnx.save(decoders.spelled_out(layers=4), path := tmp_path / "model.onnx")
    arguments = "diff", path, "--plugin-folder", TILED, "--backends=Tiled"
    result = cli.nnplug(*arguments)
    assert result.stdout.splitlines()[-1] == "No layer departs: 4 layers on Tiled."
    assert len(result.stderr.splitlines()) == 4
    assert cli.nnplug(*arguments, "--steps=2").stdout.endswith("in the prompt and 2 steps.\n")
