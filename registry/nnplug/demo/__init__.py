"""The demo's model and samples: handwritten digits. `NOTICE.md` credits the data."""

from importlib import resources

import numpy as np

from nnplug_spec import Array, ArrayBackend, FullyConnected, Softmax

__all__ = ["model", "sample"]

MODEL_FILE = "digits.onnx"
SAMPLES_FILE = "samples.npy"
INPUT, OUTPUT = "image", "probabilities"
DARKEST = 16
"""A pixel counts the inked dots in a 4 by 4 block of the scan."""
CREDIT = "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak (UCI, CC BY 4.0)"


def model() -> bytes:
    """Return the ONNX file."""
    return resources.files(__package__).joinpath(MODEL_FILE).read_bytes()


def sample(digit: int) -> Array:
    """Return an 8 by 8 image of this digit that training never saw, with ink from 0 to 1."""
    with resources.files(__package__).joinpath(SAMPLES_FILE).open("rb") as file:
        return np.asarray(np.load(file)[digit] / DARKEST, np.float32)


def toy_backend() -> ArrayBackend:
    """Return a whole backend that takes two kinds of layer, and leaves the rest to others."""
    backend = ArrayBackend("Toy", description="Two functions, registered by this demo")

    @backend.implements(FullyConnected)
    def fully_connected(layer: FullyConnected, x: Array, weights: Array, bias: Array) -> Array:
        return np.asarray(x @ weights.T + bias)

    @backend.implements(Softmax, beta=1.0)
    def softmax(layer: Softmax, x: Array) -> Array:
        powers = np.exp(x - x.max(layer.axis, keepdims=True))
        return np.asarray(powers / powers.sum(layer.axis, keepdims=True))

    return backend
