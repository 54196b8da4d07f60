"""Larger ONNX models: downloaded by name, or written once into the user's cache folder.

Each function returns a path. The image models take `pixel_values`, `[batch, 3, 224, 224]`, and give
`logits`. They keep their BatchNormalization nodes, as an exporter that folds nothing would.
"""

import json
import os
import struct
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from platformdirs import user_cache_path

# Expansion, output channels, repeats and first stride, from the paper's table 2.
MOBILENET_V2_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
NORMALIZATION = ("weight", "bias", "running_mean", "running_var")


def minilm(quantized=False):
    """all-MiniLM-L6-v2, a text encoder, in float32 or with dynamic quantisation."""
    name = "model_quantized.onnx" if quantized else "model.onnx"
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}"))


def piper():
    """An English voice of Piper, a speech synthesiser that predicts the length of its sound."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", name))


def resnet50():
    """ResNet-50 v1.5 with Microsoft's ImageNet weights."""
    return _cached("resnet50-1.onnx", _resnet50)


def mobilenet_v2():
    """MobileNetV2 in float32 with seeded weights: good for timings, not for answers."""
    return _cached("mobilenet_v2-1.onnx", _mobilenet_v2)


def _cached(name, make):
    path = user_cache_path("nnplug-tests", ensure_exists=True) / name
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(make().SerializeToString())
        partial.replace(path)
    return path


class _Classifier:
    def __init__(self):
        self.nodes, self.initializers = [], []

    def add(self, operator, name, *inputs, **attributes):
        names = []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if not isinstance(value, str):
                array = np.asarray(value, np.float32)
                self.initializers.append(numpy_helper.from_array(array, names[-1]))
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def convolve(self, name, x, weights, normalization, stride=1, group=1):
        kernel = weights.shape[-1]
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        x = self.add("Conv", f"{name}.convolution", x, weights, group=group, **window)
        return self.add("BatchNormalization", f"{name}.normalization", x, *normalization)

    def finish(self, name, x, weights, bias):
        x = self.add("Flatten", "flatten", self.add("GlobalAveragePool", "pool", x))
        self.add("Gemm", "logits", x, weights, bias, transB=1)
        graph = helper.make_graph(
            self.nodes,
            name,
            [
                helper.make_tensor_value_info(
                    "pixel_values", TensorProto.FLOAT, ["batch", 3, 224, 224]
                )
            ],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(bias)])],
            self.initializers,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.checker.check_model(model)
        return model


def _read_safetensors(path):
    data = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    return {
        name: np.frombuffer(
            data, "<f4", np.prod(entry["shape"]), start + entry["data_offsets"][0]
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if entry.get("dtype") == "F32"
    }


def _resnet50():
    stored = _read_safetensors(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    net = _Classifier()

    def unit(name, x, stride=1, relu=True):
        normalization = [stored[f"resnet.{name}.normalization.{key}"] for key in NORMALIZATION]
        x = net.convolve(
            name, x, stored[f"resnet.{name}.convolution.weight"], normalization, stride
        )
        return net.add("Relu", f"{name}.relu", x) if relu else x

    x = unit("embedder.embedder", "pixel_values", stride=2)
    x = net.add("MaxPool", "embedder.pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate([3, 4, 6, 3]):
        for index in range(depth):
            block = f"encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage and not index else 1
            shortcut = x if index else unit(f"{block}.shortcut", x, stride, relu=False)
            x = unit(f"{block}.layer.1", unit(f"{block}.layer.0", x), stride)
            x = net.add("Add", f"{block}.add", unit(f"{block}.layer.2", x, relu=False), shortcut)
            x = net.add("Relu", f"{block}.relu", x)
    return net.finish("resnet50", x, stored["classifier.1.weight"], stored["classifier.1.bias"])


def _mobilenet_v2():
    rng = np.random.default_rng(0)
    net = _Classifier()

    def unit(name, x, shape, stride=1, group=1, relu6=True):
        # Scaled so that activations neither vanish nor saturate on the way down.
        weights = rng.normal(0, np.sqrt((1 + relu6) / np.prod(shape[1:])), shape)
        ranges = [(0.8, 1.2), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2)]
        normalization = [rng.uniform(low, high, shape[0]) for low, high in ranges]
        x = net.convolve(name, x, weights, normalization, stride, group)
        return net.add("Clip", f"{name}.relu6", x, 0, 6) if relu6 else x

    x, channels = unit("stem", "pixel_values", (32, 3, 3, 3), stride=2), 32
    for stage, (expansion, filters, repeats, stride) in enumerate(MOBILENET_V2_STAGES):
        for index in range(repeats):
            block, wide = f"stage{stage}.block{index}", channels * expansion
            y = x if expansion == 1 else unit(f"{block}.expand", x, (wide, channels, 1, 1))
            y = unit(f"{block}.depthwise", y, (wide, 1, 3, 3), 1 if index else stride, wide)
            y = unit(f"{block}.project", y, (filters, wide, 1, 1), relu6=False)
            x, channels = net.add("Add", f"{block}.add", x, y) if index else y, filters
    x = unit("head", x, (1280, channels, 1, 1))
    weights, bias = rng.normal(0, 0.03, (1000, 1280)), rng.normal(0, 0.03, 1000)
    return net.finish("mobilenet_v2", x, weights, bias)
