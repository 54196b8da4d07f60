"""`nnplug.onnx_backend` behaves as `onnx.backend.base` describes."""

import numpy as np
import pytest
from onnx import helper

import nnplug
from nnplug import onnx_backend
from support.ort import make_model

MODEL = make_model("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_inputs_go_by_position_or_name_and_so_do_outputs(inputs):
    outputs = onnx_backend.run_model(MODEL, inputs, backends=["CpuRef"])
    assert outputs[0].tolist() == outputs["y"].tolist() == [4, 5]


def test_one_node_runs_without_a_model():
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    values, indices = onnx_backend.run_node(node, [A, np.array([1])], backends=["CpuRef"])
    assert (values.tolist(), indices.tolist()) == ([7], [1])


def test_too_few_inputs_are_refused():
    with pytest.raises(nnplug.InputError, match="takes 2 inputs, not 1"):
        onnx_backend.run_model(MODEL, [A], backends=["CpuRef"])


def test_the_only_device_is_the_cpu():
    assert onnx_backend.supports_device("CPU")
    with pytest.raises(nnplug.InputError, match="backends="):
        onnx_backend.prepare(MODEL, "CUDA")


def test_a_model_that_cannot_be_read_is_not_compatible():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(
        make_model("(string x) => (string y) { y = Identity(x) }")
    )


def test_a_node_takes_its_inputs_as_a_model_does():
    node = helper.make_node("Sub", ["a", "b"], ["y"])
    assert onnx_backend.run_node(node, {"b": B, "a": A}, backends=["CpuRef"])[0].tolist() == [4, 5]
    with pytest.raises(nnplug.InputError, match="takes 2 inputs, not 1"):
        onnx_backend.run_node(node, [A])


def test_a_keyword_that_would_do_nothing_is_refused():
    prepared = onnx_backend.prepare(MODEL, backends=["CpuRef"])
    with prepared.network, pytest.raises(nnplug.InputError, match="Give backends= to prepare"):
        prepared.run([A, B], backends=["OpenCL"])
