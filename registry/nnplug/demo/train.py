"""Train the demo's model in plain numpy: `python -m nnplug.demo.train [FOLDER]`.

It needs scikit-learn, for the copy of the digits that it bundles and for nothing else.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from nnplug import demo
from nnplug_spec import Array

Weights: TypeAlias = Mapping[str, Array]

SHAPES = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "dense": (10, 16 * 4 * 4)}
HELD_OUT = 360
EPOCHS = 40
BATCH = 32
RATE = 0.05
MOMENTUM = 0.9
DECAY = 1e-3


def initial_weights(generator: np.random.Generator) -> dict[str, Array]:
    """He's initialisation."""
    weights = {}
    for name, shape in SHAPES.items():
        weights[f"{name}.weight"] = generator.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        weights[f"{name}.bias"] = np.zeros(shape[0])
    return weights


def forward(weights: Weights, images: Array) -> dict[str, Array]:
    """Return each stage's result for images `[N, 1, 8, 8]`."""
    first = np.maximum(_convolve(images, weights["conv1.weight"], weights["conv1.bias"]), 0)
    second = np.maximum(_convolve(first, weights["conv2.weight"], weights["conv2.bias"]), 0)
    features = second.reshape(-1, 16, 4, 2, 4, 2).mean((3, 5)).reshape(len(images), -1)
    scores = features @ weights["dense.weight"].T + weights["dense.bias"]
    powers = np.exp(scores - scores.max(1, keepdims=True))
    probabilities = powers / powers.sum(1, keepdims=True)
    return {"first": first, "second": second, "features": features, demo.OUTPUT: probabilities}


def gradients(weights: Weights, images: Array, digits: Array) -> dict[str, Array]:
    """Return the gradient of the mean cross-entropy with respect to each weight."""
    stages = forward(weights, images)
    slope = (stages[demo.OUTPUT] - np.eye(10)[digits]) / len(images)
    found = {"dense.weight": slope.T @ stages["features"], "dense.bias": slope.sum(0)}
    slope = (slope @ weights["dense.weight"]).reshape(-1, 16, 4, 4).repeat(2, 2).repeat(2, 3) / 4
    for name, read, written in (
        ("conv2", stages["first"], stages["second"]),
        ("conv1", images, stages["first"]),
    ):
        slope = slope * (written > 0)
        found[f"{name}.weight"] = np.tensordot(slope, _windows(read), ((0, 2, 3), (0, 2, 3)))
        found[f"{name}.bias"] = slope.sum((0, 2, 3))
        mirrored = weights[f"{name}.weight"][..., ::-1, ::-1].swapaxes(0, 1)
        slope = _convolve(slope, mirrored, np.zeros(len(mirrored)))
    return found


def train(images: Array, digits: Array, epochs: int = EPOCHS) -> dict[str, Array]:
    """Descend with momentum, at a rate that falls to nothing."""
    generator = np.random.default_rng(0)
    weights = initial_weights(generator)
    velocity = {name: np.zeros_like(value) for name, value in weights.items()}
    for epoch in range(epochs):
        for batch in np.array_split(generator.permutation(len(images)), len(images) // BATCH):
            for name, slope in gradients(weights, images[batch], digits[batch]).items():
                velocity[name] = MOMENTUM * velocity[name] + slope + DECAY * weights[name]
                weights[name] -= RATE * (1 - epoch / epochs) * velocity[name]
    return weights


def to_onnx(weights: Weights) -> onnx.ModelProto:
    """Return `forward` as a model of one image."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17], producer_name: "nnplug.demo.train">
        digits (float[1, 1, 8, 8] {demo.INPUT}) => (float[1, 10] {demo.OUTPUT}) {{
            [conv1] conv1 = Conv<pads = [1, 1, 1, 1]>({demo.INPUT}, "conv1.weight", "conv1.bias")
            [relu1] relu1 = Relu(conv1)
            [conv2] conv2 = Conv<pads = [1, 1, 1, 1]>(relu1, "conv2.weight", "conv2.bias")
            [relu2] relu2 = Relu(conv2)
            [pool] pool = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(relu2)
            [flatten] flatten = Flatten(pool)
            [dense] dense = Gemm<transB = 1>(flatten, "dense.weight", "dense.bias")
            [softmax] {demo.OUTPUT} = Softmax(dense)
        }}"""
    )
    model.doc_string = f"Trained on {demo.CREDIT}."
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32), name))
    return model


def main(folder: Path) -> None:
    """Write the model, and the first held-out image of each digit."""
    try:
        from sklearn.datasets import load_digits  # type: ignore[import-not-found,import-untyped,unused-ignore]
    except ImportError:
        sys.exit("The digits come with scikit-learn: pip install scikit-learn")
    pixels, digits = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 1, 8, 8) / demo.DARKEST
    weights = train(images[:-HELD_OUT], digits[:-HELD_OUT])
    answers = forward(weights, images[-HELD_OUT:])[demo.OUTPUT].argmax(1)
    print(f"{np.sum(answers == digits[-HELD_OUT:])} of {HELD_OUT} held-out digits are read right.")
    firsts = [list(digits[-HELD_OUT:]).index(digit) for digit in range(10)]
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(to_onnx(weights), folder / demo.MODEL_FILE)
    np.save(
        folder / demo.SAMPLES_FILE, pixels[-HELD_OUT:][firsts].reshape(10, 8, 8).astype(np.uint8)
    )


def _windows(images: Array) -> Array:
    return sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


def _convolve(images: Array, kernels: Array, bias: Array) -> Array:
    products = np.tensordot(_windows(images), kernels, ((1, 4, 5), (1, 2, 3)))
    return np.asarray(products + bias).transpose(0, 3, 1, 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
