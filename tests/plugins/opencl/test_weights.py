"""Packed weights: one copy for all of a network's plans, and no wider than they need be."""

import numpy as np
import onnx
import pytest

import nnplug
import nnplug_spec as spec
from nnplug_opencl.memory import ClAllocator
from support.opencl import disagreements, make_backend
from support.opencl_cases import F32, Draft


@pytest.fixture
def stored(monkeypatch):
    """The bytes of each packed array that reaches the device."""
    sizes, store = [], ClAllocator.store
    monkeypatch.setattr(
        ClAllocator, "store", lambda self, x: sizes.append(x.nbytes) or store(self, x)
    )
    return sizes


def test_a_prompt_and_a_token_read_the_same_packed_weights(stored):
    draft = Draft()
    weights = draft.draw((144, 50), F32)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        product (float[rows, 50] x) => (float[rows, 144] y) { y = Gemm <transB = 1> (x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with nnplug.load(
        model.SerializeToString(), ["OpenCL"], options={"OpenCL": {"kernels": "cpu"}}
    ) as network:
        for rows in (40, 1):
            x = draft.draw((rows, 50), F32)
            np.testing.assert_allclose(network.run({"x": x})["y"], x @ weights.T, atol=1e-4)
    assert stored == [weights.nbytes]


def test_weights_take_half_the_room_only_if_bfloat16_holds_every_one(stored):
    def product(rows, last_bit):
        draft = Draft()
        bits = draft.draw((300, 256), F32).view(np.uint32) & 0xFFFF0000
        bits[-1, -1] |= last_bit
        x = draft.data((rows, 256))
        return draft.case(draft.add(spec.FullyConnected(), x, bits.view("f"), np.zeros(300, "f")))

    cases = [product(1, 0), product(50, 0), product(1, 1)]
    assert disagreements(make_backend(kernels="cpu"), cases) == []
    assert [size // (304 * 256) for size in stored] == [2, 2, 4]
