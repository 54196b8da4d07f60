import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import nnplug
from nnplug_spec import (
    Activation,
    ActivationFunction,
    DataType,
    Dequantize,
    FullyConnected,
    GraphBuilder,
    Quantization,
    StandIn,
    StridedSlice,
    TensorInfo,
)

RELU, TANH = Activation(ActivationFunction.RELU), Activation(ActivationFunction.TANH)
X = np.linspace(-2, 2, 64, dtype=np.float32)


def chain(*layers):
    builder = GraphBuilder()
    y = builder.input("x", X.shape)
    for index, layer in enumerate(layers):
        y = builder.add(layer, y, name=f"layer {index}")
    return builder.build({"y": y})


def load(graph, **options):
    return nnplug.load(graph, ["OnnxRuntime"], options={"OnnxRuntime": options})


def calls_to(monkeypatch, owner, name):
    """Record the arguments of each call of a method, and let it go ahead."""
    calls, method = [], getattr(owner, name)

    def record(self, *arguments, **keywords):
        calls.append(arguments)
        return method(self, *arguments, **keywords)

    monkeypatch.setattr(owner, name, record)
    return calls


def test_a_partition_is_one_session_with_the_options_given(monkeypatch):
    sessions = calls_to(monkeypatch, onnxruntime.InferenceSession, "__init__")
    with load(chain(RELU, TANH, TANH), provider="cpu", threads=3) as net:
        np.testing.assert_allclose(net.run({"x": X})["y"], np.tanh(np.tanh(X.clip(0))), atol=1e-6)
    [(_, options, providers)] = sessions
    assert (options.intra_op_num_threads, providers) == (3, ["CPUExecutionProvider"])


def test_the_session_reads_and_writes_the_callers_arrays(monkeypatch):
    inputs = calls_to(monkeypatch, onnxruntime.IOBinding, "bind_input")
    outputs = calls_to(monkeypatch, onnxruntime.IOBinding, "bind_output")
    with load(chain(RELU)) as net:
        first, second = net.run({"x": -X})["y"], net.run({"x": X})["y"]
    assert (inputs[-1][-1], outputs[-1][-1]) == (X.ctypes.data, second.ctypes.data)
    assert (first.tolist(), second.tolist()) == ((-X).clip(0).tolist(), X.clip(0).tolist())


def test_threads_share_a_session_and_each_get_their_own_answer():
    with load(chain(RELU), threads=1) as net, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: net.run({"x": X + i})["y"], range(200)))
    np.testing.assert_array_equal(results, [(X + i).clip(0) for i in range(200)])


@pytest.mark.parametrize(
    ("name", "version", "function", "reason"),
    [
        ("Atan", 18, np.arctan, "ONNX Runtime refused it"),
        ("Log1p", 29, np.log1p, "cannot be written as ONNX"),
    ],
)
def test_only_the_layer_that_cannot_be_compiled_is_given_back(
    name, version, function, reason, monkeypatch
):
    def session_without_atan(model, *arguments, create=onnxruntime.InferenceSession, **keywords):
        if b"Atan" in model:
            raise RuntimeError("NOT_IMPLEMENTED")
        return create(model, *arguments, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session_without_atan)
    outputs = [TensorInfo(X.shape)]
    stand_in = StandIn(domain="ai.onnx", name=name, version=version, outputs=outputs)
    with load(chain(RELU, TANH, stand_in, TANH)) as net:
        np.testing.assert_allclose(
            net.run({"x": X})["y"], np.tanh(function(np.tanh(X.clip(0)))), atol=1e-6
        )
        [returned] = [layer for layer in net.plan.layers if layer.backend != "OnnxRuntime"]
    assert returned.name == "layer 2"
    assert reason in returned.declined["OnnxRuntime"]


def test_quantized_layers_may_share_their_weights():
    builder = GraphBuilder()
    y = builder.input("x", (1, 8), DataType.QASYMM_S8, Quantization(0.1))
    weights = builder.constant(np.eye(8, dtype=np.int8) * 127, Quantization(1 / 127))
    bias = builder.constant(np.zeros(8, np.int32))
    for _ in range(2):
        y = builder.add(FullyConnected(), y, weights, bias)
    x = np.arange(-120, 120, 30, np.int8)[None]
    with nnplug.load(builder.build({"y": y}), ["OnnxRuntime"], strict=True) as net:
        assert net.run({"x": x})["y"].tolist() == x.tolist()
        assert len({layer.runs_as for layer in net.plan.layers}) == 1


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"provider": "Abacus"}, "Choose one of .*CPUExecutionProvider"),
        ({"threads": -1}, "0 to 1024"),
        ({"threads": 2**40}, "0 to 1024"),
    ],
)
def test_a_bad_option_is_an_error_with_the_remedy(options, remedy):
    with pytest.raises(nnplug.Error, match=remedy):
        nnplug.load(chain(RELU), ["OnnxRuntime"], options={"OnnxRuntime": options}, strict=True)


def test_without_the_engine_the_backend_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(nnplug.Error, match=r"pip install onnxruntime"):
        nnplug.load(chain(RELU), ["OnnxRuntime"], strict=True)


def test_declaring_the_backend_imports_neither_the_engine_nor_the_host():
    program = (
        "import sys, nnplug_onnxruntime; nnplug_onnxruntime.nnplug_backends();"
        "sys.exit(bool({'onnxruntime', 'onnx', 'nnplug'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_slice_of_a_dequantized_output_is_compiled():
    builder = GraphBuilder()
    real = builder.add(
        Dequantize(), builder.input("x", (8,), DataType.QASYMM_S8, Quantization(0.5))
    )
    part = builder.add(StridedSlice(begin=[5], size=[3], stride=[-2]), real)
    with nnplug.load(
        builder.build({"real": real, "part": part}), ["OnnxRuntime"], strict=True
    ) as net:
        assert net.run({"x": np.arange(8, dtype=np.int8)})["part"].tolist() == [2.5, 1.5, 0.5]
